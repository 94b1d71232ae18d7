//! Removing the inodes that have no name and that nothing holds.
//!
//! An orphan is listed in the tree until the last of its items is gone, so any step may be committed.

use std::ops::Range;
use std::sync::Arc;

use super::Engine;

use super::head::Head;
use super::state::State;
use crate::Result;
use crate::format::ids::Ino;
use crate::format::node::Key;
use crate::fs::{Removal, keys_of};

/// How many of the orphans that a crash has left are taken on at a time.
const STRAYS_PER_ROUND: usize = 4096;

impl Head {
    /// Whether there are orphans to remove.
    pub(crate) fn has_orphans(&self) -> Result<bool> {
        let state = self.state()?;
        let mut inodes = self.inodes.lock();
        if inodes.has_strays && inodes.unused.is_empty() {
            for ino in state.files.fs.orphans(Ino::ROOT).map_while(Result::ok) {
                inodes.orphan(ino);
                if inodes.unused.len() == STRAYS_PER_ROUND {
                    return Ok(true);
                }
            }
            inodes.has_strays = false;
        }
        Ok(!inodes.unused.is_empty() || state.met_damage)
    }
}

impl Engine {
    /// Removes a dataset's orphans, and commits along the way if memory or room calls for that.
    pub(crate) fn remove_orphans(&self, head: &Arc<Head>) -> Result<()> {
        while head.has_orphans()? {
            // The caller may have passed the gate already. If a command has closed it, this can wait.
            let Some(_gate) = head.gate.try_read() else { break };
            self.remove_unused(head)?;
            if head.state()?.met_damage {
                self.remove_unnamed(head)?;
            }
        }
        Ok(())
    }

    /// The same, for those orphans alone that are known to be unused.
    pub(crate) fn remove_unused(&self, head: &Arc<Head>) -> Result<()> {
        while let Some(_gate) = head.gate.try_read()
            && let Some(ino) = { head.inodes.lock().unused.pop() }
        {
            self.remove_orphan(head, ino).inspect_err(|error| {
                head.inodes.lock().unused.extend(error.is_out_of_space().then_some(ino))
            })?;
        }
        Ok(())
    }

    fn remove_orphan(&self, head: &Arc<Head>, ino: Ino) -> Result<()> {
        let is_listed = self.step(head, |state| {
            if !state.files.fs.is_orphan(ino)? {
                return Ok(false);
            }
            // An inode in a leaf that is lost is left to the removal, which passes over damage.
            state
                .files
                .fs
                .remove_inode(ino)
                .or_else(|error| if error.is_damage() { Ok(()) } else { Err(error) })?;
            state.files.discard(keys_of(ino));
            state.written.remove(&ino);
            Ok(true)
        })?;
        if !is_listed {
            return Ok(());
        }
        self.remove_keys(head, keys_of(ino))?;
        self.step(head, |state| state.files.fs.remove_orphan(ino))
    }

    /// Removes what only a lost leaf or directory has kept: many files share a leaf, and it can go once all of them have.
    fn remove_unnamed(&self, head: &Arc<Head>) -> Result<()> {
        let state = head.state()?;
        let ranges = state.files.fs.unnamed_ranges();
        // Others may be making inodes, and a writer's have their numbers before they are in the tree.
        let is_alone = self.store.users.of(head.id).len() == 1 && !head.is_mounted();
        let end = if is_alone { Key::MAX } else { keys_of(state.files.fs.next_ino()?).start };
        drop(state);
        for range in ranges.into_iter().flatten() {
            self.remove_keys(head, range.start..range.end.min(end))?;
        }
        head.state_mut().map(|mut state| state.met_damage = false)
    }

    /// Removes a range of keys, a leaf at a time.
    fn remove_keys(&self, head: &Arc<Head>, keys: Range<Key>) -> Result<()> {
        let mut removal = Removal::new(keys);
        while self.step(head, |state| {
            removal.step(&mut state.files.fs).inspect(|_| state.met_damage |= removal.met_damage)
        })? {}
        Ok(())
    }

    /// Makes one edit, which changes nothing if it fails. It is not journalled, since a replay leaves the orphan listed.
    fn step<T>(&self, head: &Arc<Head>, edit: impl FnMut(&mut State) -> Result<T>) -> Result<T> {
        self.commit_if_needed(head)?;
        self.attempt(head, None, edit).0
    }
}
