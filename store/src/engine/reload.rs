//! Replacing an open dataset's files: after a command has changed its tree, or to give up its uncommitted changes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::{ArcRwLockWriteGuard, RawRwLock};

use super::Engine;
use super::commit::Cut;
use super::handle::is_modified;
use super::head::{Head, Log};
use super::state::{State, Unsealed};
use crate::crypto::{MasterKey, Seal};
use crate::dataset::catalog::Catalog;
use crate::dataset::log;
use crate::format::health::LossCause;
use crate::format::ids::{Ino, ObjectId};
use crate::format::inode::{FileType, Kind};
use crate::fs::Fs;
use crate::space::{Freed, Priority};
use crate::tree::{Difference, NodeReader, diff_past_damage};
use crate::txn::{Txn, User, View};
use crate::{Error, Result};

/// A head's `requests` and `gate`, taken whole.
type Gates = [ArcRwLockWriteGuard<RawRwLock, ()>; 2];

/// Holds back changes to open datasets while a command works on their committed trees. Reads go on,
/// and see the files as they were. Drop it after the transaction: it then takes up the new trees.
pub(crate) struct Pause<'a> {
    engine: &'a Engine,
    heads: Vec<(Arc<Head>, Gates)>,
    /// Keeps the old trees readable.
    view: Option<View>,
    /// Set if the command may re-encrypt the datasets: to their new key, or to `None` if they become plain.
    pub new_key: Option<Option<Arc<MasterKey>>>,
}

impl Engine {
    /// Commits those of `datasets` that are open, holds back their changes, and starts a transaction.
    pub(crate) fn begin_paused(&self, priority: Priority, datasets: &[ObjectId]) -> Result<(Pause<'_>, Txn)> {
        // Gates are taken in the order of the ids, so two pauses cannot deadlock.
        let open = || self.writable_heads_of(datasets);
        loop {
            let heads = open();
            let gates = heads
                .iter()
                .map(|head| (head.clone(), [head.requests.write_arc(), head.gate.write_arc()]))
                .collect();
            let mut pause = Pause { engine: self, heads: gates, view: None, new_key: None };
            let txn = self.begin_after(datasets, priority, Freed::GoesBack)?;
            if !heads.is_empty() {
                pause.view = Some(self.store.view()?);
            }
            // Another dataset may have been opened during the wait.
            if open().iter().all(|now| heads.iter().any(|head| Arc::ptr_eq(head, now))) {
                return Ok((pause, txn));
            }
        }
    }

    /// Starts a transaction that may take free space away. Every accepted write is committed first, and none is admitted meanwhile.
    pub(crate) fn begin_shrinking(&self, priority: Priority) -> Result<(Pause<'_>, Txn)> {
        self.flush_kernel_caches();
        let open: Vec<_> =
            self.writable_heads().iter().filter(|head| head.check().is_ok()).map(|head| head.id).collect();
        let (pause, mut txn) = self.begin_paused(priority, &open)?;
        txn.set_aside(self.kept_for_replay(&txn)?);
        Ok((pause, txn))
    }

    /// Commits datasets as they are at one instant. Those that there is no room for lose their changes.
    pub(super) fn commit_or_lose(&self, slot: &mut Option<Txn>, heads: &[Arc<Head>]) -> Result<()> {
        match self
            .commit_group(slot, heads, Cut::Same)
            .and_then(|()| heads.iter().try_for_each(|head| head.check()))
        {
            Err(error) if error.is_out_of_space() => {
                self.end_transaction(slot);
                for head in
                    heads.iter().filter(|head| head.state().is_ok_and(|state| state.has_own_changes()))
                {
                    self.list_as_lost(head);
                    self.reset(head);
                }
                Ok(())
            }
            Err(Error::Aborted) if let Some(cause) = heads.iter().find_map(|head| head.failure()) => {
                Err(Error::Busy { reason: format!("its mount cannot commit: {cause}") })
            }
            committed => committed,
        }
    }

    /// Has the next commit list the files whose changes are about to be given up.
    pub(super) fn list_as_lost(&self, head: &Head) {
        let Ok(state) = head.state() else { return };
        if state.has_own_changes() {
            let files: Vec<_> = state.written.union(&state.committing).copied().collect();
            files.iter().for_each(|&ino| self.note_loss(head.id, Some(ino), LossCause::NoSpace));
            if files.is_empty() {
                self.note_loss(head.id, None, LossCause::NoSpace);
            }
        }
    }

    /// Discards a transaction that cannot be committed. The datasets that have blocks in it go back to
    /// their last commit or `fsync`. After a failed write or flush, nothing can be written, and they fail.
    pub(super) fn abort(&self, slot: &mut Option<Txn>, cause: &Error) {
        ::log::error!("a commit has failed: {cause}");
        let is_fatal = self.store.vdev.check_usable().is_err();
        for head in self.writable_heads().iter().filter(|head| is_fatal || head.is_in_transaction()) {
            if is_fatal {
                head.fail(cause);
            } else if self.store.users.of(head.id).into_iter().any(User::is_served) {
                self.list_as_lost(head);
            }
            self.reset(head);
        }
        self.has_leaked.store(false, SeqCst);
        *slot = None;
    }

    /// Gets the blocks of a dataset that is being closed out of the shared transaction.
    pub(super) fn take_out(&self, slot: &mut Option<Txn>, head: &Arc<Head>) {
        if self.writable_heads().iter().all(|other| Arc::ptr_eq(other, head) || !other.is_in_transaction()) {
            self.has_leaked.store(false, SeqCst);
            *slot = None;
        } else {
            self.end_transaction(slot);
        }
    }

    /// Gives up a dataset's uncommitted changes, but for those in its log.
    fn reset(&self, head: &Arc<Head>) {
        head.resets.fetch_add(1, SeqCst);
        if let Err(error) = self.reload(head, None) {
            head.fail(&error);
            head.disown();
        }
        head.tell_kernel_soon();
    }

    /// Takes up a dataset's committed tree. After a `pause` its changes were all committed before.
    pub(super) fn reload(&self, head: &Head, pause: Option<&Pause<'_>>) -> Result<()> {
        let view = self.store.view()?;
        let tree = self.store.pool_tree(view.root.catalog.clone());
        let (catalog, mut log) = (Catalog(&tree), head.log.lock());
        let (record, old) = (catalog.dataset(head.id)?, head.state()?);
        let has_log = log::of(catalog, head.id)?.is_some();
        if pause.is_some() && record.version.root == old.base && (has_log || !old.has_replayed) {
            // The command may have dropped the log, as a rollback does.
            (log.cursor, log.has_area) = (log.cursor.take().filter(|_| has_log), has_log && log.has_area);
            return Ok(());
        }
        let is_recrypted = !old.dataset.fits(&record);
        let seal = match (pause.and_then(|pause| pause.new_key.clone()), record.encryption) {
            _ if !is_recrypted => old.dataset.seal.clone(),
            (Some(None), None) => Seal::PLAIN,
            (Some(Some(master)), Some(now)) => Seal::keyed(master, now.suite),
            _ => return Err(Error::Busy { reason: "its encryption was changed under its mount".into() }),
        };
        let mut new = State::load(old.context.clone(), catalog, Unsealed::new(head.id, &record, seal))?;
        // The kernel or a writer may know inode numbers that the new tree has never used.
        if let Ok(next) = old.files.fs.next_ino() {
            new.files.fs.skip_inos(next)?;
        }
        let changed = match pause {
            Some(Pause { new_key: Some(_), .. }) => Some(BTreeSet::new()),
            Some(_) if !old.has_replayed => Some(self.differing_files(&old, &new, head)?),
            _ => None,
        };
        drop(old);

        let mut state = head.state_mut()?;
        let mut inodes = head.inodes.lock();
        let changed = changed.unwrap_or_else(|| {
            let is_file = |ino| state.files.fs.regular_file(ino).is_ok();
            let changed_at = |state: &State, ino| Some(state.files.fs.try_inode(ino).ok()??.changed);
            let is_written = |ino| {
                state.written.contains(&ino)
                    || state.committing.contains(&ino)
                    || (state.has_replayed && is_file(ino))
                    || (!head.is_writable()
                        && is_file(ino)
                        && changed_at(&state, ino) != changed_at(&new, ino))
            };
            inodes.all_held().into_iter().map(|ino| (ino, is_written(ino))).collect()
        });
        for (ino, is_rewritten) in changed {
            let (before, after) = (&state.files.fs, &new.files.fs);
            let names = before.names_of(ino).unwrap_or_default();
            // With its write-back cache, the kernel trusts its own idea of these for as long as it knows the file.
            let trusted = |fs: &Fs| {
                let inode =
                    fs.try_inode(ino).ok().flatten().filter(|inode| inode.file_type == FileType::File);
                inode.map(|inode| (inode.size, inode.attributes.modified))
            };
            let kept = after.names_of(ino).unwrap_or_default();
            // After a receive, an inode with none of its old names may be another file or directory altogether.
            let identity =
                |fs: &Fs| fs.try_inode(ino).ok().flatten().map(|inode| (inode.file_type, inode.generation()));
            let is_other = identity(before) != identity(after)
                || (ino != Ino::ROOT && !kept.is_empty() && !names.iter().any(|name| kept.contains(name)));
            if is_other || is_rewritten || trusted(before) != trusted(after) {
                inodes.expire_contents(ino, names);
            } else {
                names
                    .iter()
                    .filter(|slot| !kept.contains(slot))
                    .for_each(|slot| inodes.expire_name(slot, ino));
                inodes.expire_attributes(ino);
            }
        }
        inodes.forget_orphans(is_modified(catalog, &new)?);
        *log = Log {
            has_area: has_log && !new.has_replayed,
            wanted_bytes: log.wanted_bytes,
            last_used: log.last_used,
            ..Log::default()
        };
        *state = new;
        state.report_load();
        Ok(())
    }

    /// The inodes in use that differ between two committed trees, each with whether its records do.
    fn differing_files(&self, old: &State, new: &State, head: &Head) -> Result<BTreeSet<(Ino, bool)>> {
        let (reader, mut changed) =
            (NodeReader::new(self.store.vdev.clone(), Some(new.dataset.seal.clone())), BTreeSet::new());
        diff_past_damage(&reader, Some(&old.base), Some(&new.base), |_, difference, _| {
            if let Difference::Item(item) = difference
                && head.inodes.lock().is_held(Ino(item.key.object))
            {
                changed.insert((Ino(item.key.object), item.key.kind == Kind::Record as u64));
            }
            Ok(())
        })?;
        Ok(changed)
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        for (head, _) in self.heads.iter().filter(|_| self.view.is_some()) {
            if let Err(error) = self.engine.reload(head, Some(self)) {
                head.fail(&error);
            }
        }
        if self.view.take().is_some() {
            // No change may be admitted against the free space that there was before.
            self.engine.refresh();
        }
        // The kernel takes locks for this that a waiting program may hold, so the gates open first.
        let heads: Vec<_> = self.heads.drain(..).map(|(head, _)| head).collect();
        heads.iter().for_each(|head| head.tell_kernel());
    }
}
