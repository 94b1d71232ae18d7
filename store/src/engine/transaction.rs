//! Sharing one transaction among datasets, and making way for the transactions of commands.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::{ArcRwLockReadGuard, ArcRwLockWriteGuard, RawRwLock};

use super::Engine;
use super::head::Head;
use super::state::State;
use crate::Result;
use crate::dataset::catalog::Catalog;
use crate::dataset::{cleanup, log};
use crate::format::ids::ObjectId;

use crate::space::{Freed, Priority};
use crate::txn::{Txn, WriteLock};

/// A share in the open transaction, which is not committed while this lives. Blocks that
/// are stored under it must be in their dataset's tree, or freed, before it is dropped.
pub(crate) struct Joined {
    slot: ArcRwLockReadGuard<RawRwLock, Option<Txn>>,
    has_leaked: Arc<AtomicBool>,
}

impl Joined {
    /// As [`Engine::note_leak`].
    pub(super) fn note_unowned(&self) {
        self.has_leaked.store(true, SeqCst);
    }
}

/// A panic may come between storing a block and putting it in a tree.
impl Drop for Joined {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.note_unowned();
        }
    }
}

impl Deref for Joined {
    type Target = Txn;

    fn deref(&self) -> &Txn {
        self.slot.as_ref().expect("only an open transaction is joined")
    }
}

impl Txn {
    /// Frees the blocks that a dataset has both stored and dropped within this transaction.
    pub(super) fn recycle(&self, state: &mut State) -> Result<()> {
        let dropped = state.files.fs.tree.take_short_lived(self.base().txg);
        dropped.iter().try_for_each(|pointer| self.blocks.free(&pointer.local.placement, pointer.birth()))
    }
}

impl Engine {
    /// Opens the shared transaction if there is none, and renews the account with what it finds.
    pub(super) fn open<'a>(&self, slot: &'a mut Option<Txn>) -> Result<&'a mut Txn> {
        if let Some(txn) = slot {
            return Ok(txn);
        }
        let mut txn = Txn::begin(self.store.lock()?, Priority::Remove, self.freed_space())?;
        txn.promise_records();
        self.account.renew(self.measure_room(&txn).saturating_sub(self.kept_for_replay(&txn)?));
        Ok(slot.insert(txn))
    }

    /// The bytes that data has room for as `txn` begins. The account is told in which groups they lie.
    fn measure_room(&self, txn: &Txn) -> u64 {
        let rooms = txn.blocks.sure_rooms(Priority::Data);
        let bytes = rooms.iter().sum();
        self.account.set_rooms(rooms);
        bytes
    }

    /// A server keeps freed space, since punching holes and refilling them makes the host commit its own journal at the next `fsync`.
    pub(crate) fn freed_space(&self) -> Freed {
        if self.account.is_serving() { Freed::Stays } else { Freed::GoesBack }
    }

    /// The free space that the logs of a crashed server need. A dataset that is open claims its own.
    pub(super) fn kept_for_replay(&self, txn: &Txn) -> Result<u64> {
        match log::promised(Catalog(&txn.catalog), |id| self.head(id).is_none()) {
            // A pool whose catalog is damaged must still let a command get as far as it can.
            Err(error) if error.is_damage() => Ok(0),
            promised => promised,
        }
    }

    pub(crate) fn join(&self) -> Result<Joined> {
        let shared = self.txn.read_arc();
        if shared.is_some() {
            return Ok(Joined { slot: shared, has_leaked: self.has_leaked.clone() });
        }
        drop(shared);
        let mut whole = self.txn.write_arc();
        self.open(&mut whole)?;
        Ok(Joined { slot: ArcRwLockWriteGuard::downgrade(whole), has_leaked: self.has_leaked.clone() })
    }

    /// Commits the shared transaction, and takes the write lock. Datasets go on changing in memory.
    pub(crate) fn lock(&self) -> Result<WriteLock> {
        self.lock_after(&[])
    }

    /// The same, once `datasets` have been committed as they are at one instant. No other commit comes between.
    fn lock_after(&self, datasets: &[ObjectId]) -> Result<WriteLock> {
        // Most records are stored before anything is locked. An error here comes up again in the commit.
        self.writable_heads_of(datasets).iter().for_each(|head| drop(self.store_records(head)));
        let mut slot = self.txn.write();
        // From here on, no dataset can be opened or closed.
        let heads = self.writable_heads_of(datasets);
        if !heads.is_empty() {
            self.commit_or_lose(&mut slot, &heads)?;
        }
        self.end_transaction(&mut slot);
        self.store.lock()
    }

    /// Whether a change or a commit could have to wait for a job that is under way.
    #[cfg(test)]
    pub(crate) fn is_held_up(&self) -> bool {
        self.txn.try_write().is_none_or(|slot| slot.is_none() && self.store.is_locked())
            || self.writable_heads().iter().any(|head| head.gate.is_locked())
    }

    /// Runs `work` while no dataset appends to its log.
    pub(crate) fn with_logs_idle<T>(&self, work: impl FnOnce() -> T) -> T {
        let heads = self.writable_heads();
        let _idle: Vec<_> = heads.iter().map(|head| head.log.lock()).collect();
        work()
    }

    /// Starts a transaction of a command's own, once the deferred clean-up has been done.
    pub(crate) fn begin(&self, priority: Priority, freed: Freed) -> Result<Txn> {
        self.begin_after(&[], priority, freed)
    }

    /// The same, and the transaction finds `datasets` as they all were at one instant during the call.
    pub(crate) fn begin_after(&self, datasets: &[ObjectId], priority: Priority, freed: Freed) -> Result<Txn> {
        loop {
            #[cfg(test)]
            crate::progress::between_steps();
            let mut txn = Txn::begin(self.lock_after(datasets)?, priority, self.beside_syncs(freed))?;
            let for_replay = self.kept_for_replay(&txn)?;
            let free = self.measure_room(&txn).saturating_sub(for_replay);
            txn.set_aside(for_replay + self.account.share_out(free, self.budget()));
            if cleanup::is_done(&txn)? {
                return Ok(txn);
            }
            cleanup::step(txn)?;
        }
    }

    /// Has the open datasets take up what commands have committed: properties, quotas and free space.
    pub(crate) fn refresh(&self) {
        self.account.expire_terms();
        if !self.writable_heads().is_empty() {
            // Should this fail, the next write finds out why.
            let _ = self.join();
        }
        for head in self.account.caching().into_iter().filter_map(|id| self.head(id)) {
            let kernel = head.kernel.lock().clone();
            if self.update_terms(&head).is_err() || !self.has_room_to_cache(&head) {
                kernel.inspect(|kernel| kernel.stop_caching());
            }
        }
    }

    /// Writes a dataset's changed nodes without committing, so that they leave memory.
    pub(super) fn spill(&self, head: &Head) -> Result<()> {
        let txn = self.join()?;
        let mut state = head.state_mut()?;
        state.has_spilled = true;
        let flushed = state.files.fs.tree.flush(&txn.blocks, txn.txg());
        txn.recycle(&mut state).inspect_err(|error| head.fail(error))?;
        state.report_load();
        flushed.map(drop)
    }

    /// Notes that blocks have been stored which no dataset will own, so that the next commit asks for a recount.
    pub(crate) fn note_leak(&self) {
        self.has_leaked.store(true, SeqCst);
    }
}
