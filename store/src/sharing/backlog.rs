//! Deleting in a full pool.
//!
//! Lowering a count rewrites a leaf of the count tree and one of the index, and one file can touch more
//! leaves than the reserve holds. So when room is short, a dropped reference is only noted in a backlog, in
//! about a byte. Later commits apply the backlog, each in the room that the one before it freed.

use super::table::{Lookup, Table};
use crate::Result;
use crate::block::{BlockWriter, Contents};
use crate::format::ids::Address;
use crate::format::node::Key;
use crate::format::sharing::Releases;
use crate::format::{Malformed, padded};
use crate::space::Priority;

impl Table {
    /// The cost of a flush after one more release, which may dirty a path of each tree.
    fn next_cost_bytes(&self) -> u64 {
        let path = 4 * padded(self.backlog.node_bytes) * Contents::PoolMetadata.copies().count();
        self.flush_cost_bytes() + path as u64
    }

    /// Whether one more release leaves untouched the part of the reserve that is for removals.
    pub(super) fn has_room(&mut self, writer: &BlockWriter) -> bool {
        let cost = self.next_cost_bytes();
        if cost > self.backlog.room_bytes / 2 {
            self.backlog.room_bytes = writer.sure_room_bytes(Priority::Grow);
        }
        cost <= self.backlog.room_bytes
    }

    pub(super) fn postpone(&mut self, address: Address) -> Result<()> {
        self.backlog.postponed.push(address);
        if self.backlog.postponed.len() >= self.backlog.node_bytes / 2 {
            self.store_postponed()?;
        }
        Ok(())
    }

    /// Returns the number of items that the backlog then has.
    pub(super) fn store_postponed(&mut self) -> Result<u32> {
        let backlog = &mut self.backlog;
        if !backlog.postponed.is_empty() {
            let items = backlog.items.checked_add(1).ok_or(Malformed("backlog"))?;
            backlog.postponed.sort_unstable();
            match self.counts.put(Releases::key(backlog.items), &Releases(backlog.postponed.clone())) {
                Err(error) if error.is_damage() => self.note_leak(),
                stored => stored.map(|()| backlog.items = items)?,
            }
            self.backlog.postponed.clear();
        }
        Ok(self.backlog.items)
    }

    /// Applies as much of the backlog as half the room allows. False if that is none.
    pub(crate) fn work_off_backlog(&mut self, writer: &BlockWriter) -> Result<bool> {
        let room = writer.sure_room_bytes(Priority::Destroy) / 2;
        let mut has_worked = false;
        while self.next_cost_bytes() <= room && !self.is_over_budget() {
            if let Some(address) = self.backlog.postponed.pop() {
                match self.get_to_release(address)? {
                    Lookup::Counted(count) => self.lower(writer, &count, 1)?,
                    Lookup::Uncounted | Lookup::Unknown => self.note_leak(),
                }
            } else if let Some(last) = self.backlog.items.checked_sub(1) {
                let taken = self.counts.remove(Releases::key(last));
                match taken.and_then(|value| value.ok_or(Malformed("backlog"))?.decode::<Releases>()) {
                    Ok(releases) => (self.backlog.items, self.backlog.postponed) = (last, releases.0),
                    Err(error) if error.is_damage() => {
                        self.backlog.items = 0;
                        self.note_leak();
                        return Ok(true);
                    }
                    Err(error) => return Err(error),
                }
                continue;
            } else {
                break;
            }
            has_worked = true;
        }
        Ok(has_worked)
    }

    /// Drops the backlog, for a recount that sets every count anew.
    pub(crate) fn forget_backlog(&mut self) -> Result<()> {
        self.backlog.items = 0;
        self.counts.remove_range(Releases::key(0)..Key::MAX)
    }
}
