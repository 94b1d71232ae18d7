//! A transaction: everything between taking the write lock and a new root.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::locks::WriteLock;
use super::pins::Pins;
use super::ring::{self, Newest, RootStatus};
use super::{Store, TIME_SLICE};
use crate::block::BlockWriter;
use crate::device::Repair;
use crate::format::feature::Features;
use crate::format::geometry::RING_SLOTS;
use crate::format::ids::{Generation, Txg};
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::format::root::Root;
use crate::format::sharing::SharingRoot;
use crate::format::spacemap::SpaceRoot;
use crate::format::wire::ensure;
use crate::sharing::Blocks;
use crate::space::{Allocator, Free, Freed, MAX_FREES, Priority};
use crate::tree::Tree;
use crate::user::UserIds;
use crate::{Error, Result};

/// Freed space goes back to the host once there is this much of it.
const GIVE_BACK_BYTES: u64 = 1 << 20;

/// Changes that are not yet committed. Dropping it discards them.
pub(crate) struct Txn {
    /// The root that it will commit. Its trees and space are filled in then.
    pub root: Root,
    /// The root that it builds on.
    base: Root,
    pub blocks: Arc<Blocks>,
    pub catalog: Tree,
    pub dead_lists: Tree,
    priority: Priority,
    pub freed: Freed,
    /// Cleared once a root that names its blocks may have reached the disk.
    is_discardable: bool,
    /// The blocks that this process has freed in earlier commits, and that are still pending.
    recent_frees: Vec<Free>,
    /// The user and group that a server makes it for, who own the datasets that it creates.
    pub client: Option<UserIds>,
    /// The free bytes that it must leave to others.
    set_aside_bytes: u64,
    lock: WriteLock,
}

impl Txn {
    /// The first transaction of a new pool.
    pub(crate) fn create(lock: WriteLock, size: Option<u64>) -> Result<Self> {
        let vdev = lock.store().vdev.clone();
        let mut base = Root {
            pool: vdev.label().pool,
            generation: Generation(0),
            ancestors: Vec::new(),
            members: vdev.member_set().table(),
            txg: Txg(1),
            size,
            space: SpaceRoot::default(),
            needs_recount: false,
            catalog: None,
            dead_lists: None,
            sharing: SharingRoot::default(),
            write_features: Features::default(),
            added_groups: Vec::new(),
        };
        vdev.groups()[1..].iter().for_each(|group| base.add_group(group.geometry, SpaceRoot::default()));
        let mut txn = Self::on(lock, base, Allocator::create(vdev, size)?, Priority::Grow);
        txn.is_discardable = false;
        Ok(txn)
    }

    /// Commits a new pool's first transaction, fills the ring, and only then labels the pool.
    pub(crate) fn commit_new_pool(mut self) -> Result<()> {
        self.write()?;
        let vdev = &self.store().vdev.clone();
        (1..RING_SLOTS).try_for_each(|_| ring::republish(vdev, &mut self.root))?;
        vdev.update_notes(true);
        vdev.write_labels()?;
        vdev.flush()
    }

    /// Starts on the newest root.
    pub(crate) fn begin(lock: WriteLock, priority: Priority, freed: Freed) -> Result<Self> {
        let mut txn = Self::begin_unreleased(lock, priority)?;
        txn.freed = freed;
        txn.release()?;
        if let Some(bucket) = txn.store().vdev.bucket().filter(|bucket| bucket.needs_free_space()) {
            txn.blocks.allocator().give_back_all().and_then(|()| bucket.note_free_space())?;
        }
        txn.work_off_backlog()?;
        Ok(txn)
    }

    /// Starts without touching the space map, which may then be damaged.
    pub(crate) fn begin_unreleased(lock: WriteLock, priority: Priority) -> Result<Self> {
        let vdev = lock.store().vdev.clone();
        vdev.check_usable()?;
        let Newest { root: mut base, root_status, behind } = ring::survey(&vdev, true)?;
        if vdev.take_lock_gap() {
            let store = lock.store().clone();
            drop(lock);
            return Self::begin_unreleased(store.lock()?, priority);
        }
        vdev.check_features()?;
        vdev.check_quorum()?;
        vdev.check_length(&base)?;
        // Rebuilding the map takes memory for each region, so the members must have them all.
        for (group, space) in vdev.groups().with_spaces(&base) {
            ensure(group.geometry.join(space.regions - 1, 0) < space.end, "space map")?;
        }
        let mut marked = base.successor();
        let has_unsound = vdev.mark_unsound(&mut marked, &behind);
        match root_status {
            RootStatus::Confirmed => {}
            // Its writer may have died, or seen its flush fail. Nothing may be
            // reused on the strength of a root that a power cut could take away.
            RootStatus::Unconfirmed | RootStatus::Fallback => ring::confirm(&vdev, &base)?,
            RootStatus::Stale => {
                return Err(Error::PoolReadOnly {
                    reason: "its newest root records are lost; copy the data out".into(),
                });
            }
        }
        ring::erase_remnants(&vdev, &base)?;
        // A member that is away may hold a newer root, whose blocks are about to be reused.
        if vdev.mark_absent(&mut marked, base.txg) || has_unsound {
            ring::publish(&vdev, &mut marked, base.txg)?;
            base = marked;
        }
        vdev.update_notes(true);
        // Drop whatever a killed writer left beyond the end.
        vdev.fit(&base)?;
        let allocator = Allocator::open(&vdev, &base);
        Ok(Self::on(lock, base, allocator, priority))
    }

    fn on(lock: WriteLock, base: Root, allocator: Allocator, priority: Priority) -> Self {
        let store = &lock.store().clone();
        Self {
            root: base.successor(),
            blocks: blocks_on(store, &base, allocator, priority),
            catalog: store.writable_catalog(base.catalog.clone()),
            dead_lists: store.pool_tree(base.dead_lists.clone()),
            base,
            priority,
            freed: Freed::GoesBack,
            is_discardable: true,
            recent_frees: store.locks.recent_frees.lock().clone(),
            client: None,
            set_aside_bytes: 0,
            lock,
        }
    }

    /// Makes pending space usable. If much of the room is held for the fallback
    /// root, or the host is short of space, that root is retired first.
    fn release(&mut self) -> Result<()> {
        self.release_unreachable()?;
        let (pending, room) = {
            let allocator = self.blocks.allocator();
            let totals = allocator.totals();
            // A bucket is never short of room, but is paid for by what it holds.
            let in_bucket =
                self.store().vdev.bucket().map_or(u64::MAX, |_| (totals.used * 8).max(GIVE_BACK_BYTES / 64));
            (totals.pending, allocator.free_addresses().min(in_bucket))
        };
        if pending > room / 64 {
            self.retire_fallback()?;
        }
        Ok(())
    }

    fn release_unreachable(&mut self) -> Result<()> {
        let fallback = Generation(self.base.generation.0.saturating_sub(1));
        let through = self.store().oldest_pin()?.map_or(fallback, |pin| pin.min(fallback));
        self.recent_frees.retain(|free| free.generation > through);
        let mut unreachable = Vec::new();
        if through < fallback && !self.recent_frees.is_empty() {
            let pins = self.pins()?;
            let is_unreachable = |free: &mut Free| free.generation <= fallback && !pins.reach(free);
            unreachable.extend(self.recent_frees.extract_if(.., is_unreachable));
        }
        let mut allocator = self.blocks.allocator();
        let freed = if allocator.pending_bytes() >= GIVE_BACK_BYTES { self.freed } else { Freed::Stays };
        allocator.release(through, freed)?;
        allocator.release_early(&unreachable, freed)?;
        allocator.set_aside(self.set_aside_bytes);
        Ok(())
    }

    fn pins(&self) -> Result<Pins> {
        self.store().pins(&self.store().pool_tree(self.base.catalog.clone()))
    }

    /// Leaves `bytes` of free space to others, in this commit and in those that follow it.
    pub(crate) fn set_aside(&mut self, bytes: u64) {
        self.set_aside_bytes = bytes;
        self.blocks.allocator().set_aside(bytes);
    }

    /// Commits the base once more, so that nothing older can be opened, and
    /// releases what that frees. Only for a transaction that has freed nothing yet.
    pub(crate) fn retire_fallback(&mut self) -> Result<()> {
        ring::republish(&self.store().vdev.clone(), &mut self.base)?;
        self.follow_base();
        self.release_unreachable()
    }

    /// Makes its root the successor of a base that has been committed again.
    fn follow_base(&mut self) {
        let Root { generation, ancestors, members, .. } = self.base.successor();
        (self.root.generation, self.root.ancestors, self.root.members) = (generation, ancestors, members);
        self.blocks.allocator().set_generation(generation);
    }

    /// The committed root that it builds on.
    pub(crate) fn base(&self) -> &Root {
        &self.base
    }

    /// Changes how much of the reserve its metadata may take.
    pub(crate) fn set_priority(&mut self, priority: Priority) {
        self.priority = priority;
        Arc::get_mut(&mut self.blocks).expect("no worker has started yet").set_priority(priority);
    }

    /// Notes that an account has promised space to every record that it will store.
    pub(crate) fn promise_records(&mut self) {
        Arc::get_mut(&mut self.blocks).expect("no worker has started yet").promise_records();
    }

    pub(crate) fn store(&self) -> &Arc<Store> {
        self.lock.store()
    }

    /// Counts the steps of a walk over free space, and says when it is to let go of the write lock.
    pub(crate) fn slice(&self) -> impl FnMut() -> bool + use<> {
        let (start, mut steps) = (Instant::now(), self.store().vdev.groups()[0].geometry.region_units / 16);
        move || {
            steps = steps.saturating_sub(1);
            steps == 0 || start.elapsed() >= TIME_SLICE
        }
    }

    /// The birth of whatever is written now.
    pub(crate) fn txg(&self) -> Txg {
        self.root.txg
    }

    /// Uses up the current txg, as the identity of something new.
    pub(crate) fn take_txg(&mut self) -> Txg {
        let taken = self.root.txg;
        self.root.txg = taken.next();
        taken
    }

    /// Makes one more reference, born now, to the record of a live one, which hangs at `source`
    /// in its tree. It must stay under the same key and cipher. A failure changes nothing.
    pub(crate) fn share(&self, pointer: &Pointer, source: Key) -> Result<Pointer> {
        let local = self.blocks.share(&pointer.local, Some(source), self.txg())?;
        Ok(Pointer { portable: pointer.portable.clone(), local })
    }

    /// The bytes of content that `priority` has room for, once the pool's trees are written.
    pub(crate) fn room_bytes(&self, priority: Priority) -> u64 {
        let room = self.blocks.allocator().room_bytes(priority);
        room.saturating_sub(self.flush_cost_bytes())
    }

    pub(crate) fn flush_cost_bytes(&self) -> u64 {
        self.catalog.flush_cost_bytes() + self.dead_lists.flush_cost_bytes() + self.blocks.flush_cost_bytes()
    }

    /// Frees the nodes that the pool's trees have replaced, and spills the trees if they have grown large.
    pub(crate) fn settle(&mut self) -> Result<()> {
        for tree in [&mut self.catalog, &mut self.dead_lists] {
            if tree.is_over_budget() {
                tree.flush(&self.blocks, self.root.txg)?;
            }
            for old in tree.take_changes().released {
                self.blocks.free(&old.local.placement, old.birth())?;
            }
        }
        if self.blocks.settle(self.root.txg)? {
            self.note_leak();
        }
        Ok(())
    }

    fn write(&mut self) -> Result<()> {
        self.root.sharing = self.blocks.table().flush(&self.blocks, self.root.txg)?;
        self.settle()?;
        self.root.catalog = self.catalog.flush(&self.blocks, self.root.txg)?;
        self.root.dead_lists = self.dead_lists.flush(&self.blocks, self.root.txg)?;
        let saved = self.blocks.allocator().save()?;
        self.root.spaces_mut().zip(saved).for_each(|(space, saved)| *space = saved);
        self.take_txg();
        let vdev = &self.lock.store().vdev;
        vdev.fit(&self.root)?;
        vdev.flush()?;
        self.is_discardable = false;
        self.lock.store().has_committed.store(true, Relaxed);
        ring::publish(vdev, &mut self.root, self.base.txg)?;
        self.recent_frees.extend(self.blocks.allocator().take_frees());
        self.recent_frees.drain(..self.recent_frees.len().saturating_sub(MAX_FREES));
        self.lock.store().locks.recent_frees.lock().clone_from(&self.recent_frees);
        Ok(())
    }

    /// Whether it can be committed again after [`Self::conclude`] has failed for lack of space.
    pub(crate) fn can_retry(&self) -> bool {
        self.is_discardable
    }

    /// Commits, and goes on with a fresh transaction under the same lock.
    pub(crate) fn checkpoint(&mut self) -> Result<()> {
        self.write()?;
        self.restart();
        self.release()?;
        self.work_off_backlog()
    }

    /// Lowers the counts that a full pool had no room to, in commits of their own and as far
    /// as there is room now. Only for a transaction that has changed nothing yet.
    fn work_off_backlog(&mut self) -> Result<()> {
        let (priority, mut goes_on) = (self.priority, true);
        while goes_on && self.base.sharing.backlog > 0 {
            self.set_priority(Priority::Destroy);
            let has_worked = self.blocks.table().work_off_backlog(&self.blocks);
            goes_on = match has_worked.and_then(|has_worked| has_worked.then(|| self.write()).transpose()) {
                // What a reader pins does not come back, so more rounds would only drain the reserve.
                Ok(Some(())) => self.store().oldest_pin()?.is_none(),
                Err(error) if !error.is_out_of_space() || !self.is_discardable => return Err(error),
                Ok(None) | Err(_) => {
                    self.root = self.base.clone();
                    false
                }
            };
            self.priority = priority;
            self.restart();
            self.release()?;
        }
        Ok(())
    }

    fn restart(&mut self) {
        let (store, base) = (self.store().clone(), self.root.clone());
        self.root = base.successor();
        let allocator = Allocator::open(&store.vdev, &base);
        self.blocks = blocks_on(&store, &base, allocator, self.priority);
        (self.base, self.is_discardable) = (base, true);
        self.recent_frees.clone_from(&store.locks.recent_frees.lock());
    }

    /// Commits and lets go of the lock. If much was freed, gives it back to the host.
    pub(crate) fn commit(mut self) -> Result<()> {
        self.conclude()
    }

    /// Commits, for a caller that must act on a failure before the blocks are discarded. Unless it
    /// [`Self::can_retry`], it can only be dropped then.
    pub(crate) fn conclude(&mut self) -> Result<()> {
        self.write()?;
        if self.root.sharing.backlog > 0 {
            self.restart();
            // The change is durable. Should this fail, the next writer goes on with it.
            if self.release().and_then(|()| self.work_off_backlog()).and_then(|()| self.write()).is_err() {
                return Ok(());
            }
        }
        if self.freed != Freed::Stays && self.is_worth_releasing().unwrap_or(false) {
            self.restart();
            // The change is durable. Should this fail, the next writer gives the space back.
            let _ = self.retire_fallback().and_then(|()| self.write());
        }
        Ok(())
    }

    /// Whether to spend another commit on releasing what has just been freed. Beside a reader that is
    /// urgent, since only this process knows which of those blocks the reader cannot reach.
    fn is_worth_releasing(&self) -> Result<bool> {
        const BESIDE_READER_BYTES: u64 = 64 << 10;
        if self.store().oldest_pin()?.is_none() {
            return Ok(self.blocks.allocator().pending_bytes() >= GIVE_BACK_BYTES);
        }
        let pins = self.store().pins(&self.catalog)?;
        let unreachable = self.recent_frees.iter().filter(|free| !pins.reach(free));
        Ok(unreachable.map(Free::bytes).sum::<u64>() >= BESIDE_READER_BYTES)
    }

    /// Commits the base again until no slot of the ring is empty, since an empty
    /// one could pass for a lost commit. Only for a transaction that has changed nothing yet.
    pub(crate) fn refill_ring(&mut self) -> Result<Repair> {
        let repair = ring::refill(&self.store().vdev.clone(), &mut self.base)?;
        self.follow_base();
        Ok(repair)
    }

    /// Notes that an unreadable node has gone, and what was beneath it has leaked.
    pub(crate) fn note_leak(&mut self) {
        self.root.needs_recount = true;
        self.store().is_recount_due.store(true, Relaxed);
    }
}

fn blocks_on(store: &Store, base: &Root, allocator: Allocator, priority: Priority) -> Arc<Blocks> {
    let writer = BlockWriter::new(store.vdev.clone(), allocator, priority, base.txg);
    Arc::new(Blocks::new(writer, store.sharing_table(&base.sharing)))
}

/// What a discarded transaction wrote is free already. This returns it to the host.
impl Drop for Txn {
    fn drop(&mut self) {
        let Some(touched) = self.blocks.allocator().touched().filter(|_| self.is_discardable) else { return };
        let vdev = self.store().vdev.clone();
        let _ = vdev.fit(&self.base);
        let _ = Allocator::open(&vdev, &self.base).give_back(touched);
    }
}
