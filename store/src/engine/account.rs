//! The one account of space that has been promised and not yet committed.
//!
//! A change is admitted only if committing it is sure to find room: in the pool, under every quota
//! above its dataset, and on the host's disk. Each open dataset has a claim, which overestimates
//! what it will take. The figures that claims are held against are renewed after every commit, so
//! a change that is refused is tried once more after one.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::budget::Budget;
use crate::dataset::accounting::usable_bytes;
use crate::device::Vdev;
use crate::format::ids::ObjectId;
use crate::format::pointer::Copies;
use crate::{Error, Result};

/// How far writes that the kernel has already accepted may take a dataset past a quota, besides
/// what the kernel's cache holds. It is the most that a single `write` call can carry.
const MAX_WRITE_BYTES: u64 = 2 << 30;
/// Changes that remove things are not admitted, and may claim this much more than there is.
/// The pool's reserve takes that.
const OVERDRAFT_BYTES: u64 = 512 << 10;
/// The host is asked for space in steps of this.
const BALLAST_STEP_BYTES: u64 = 8 << 20;

/// Where a write comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// Straight from a program, which can be told that there is no room.
    Program,
    /// The kernel's cache, after the program was told that it succeeded. The kernel sees to the times.
    Cache,
    /// The same, once room has run short. The write may take the room that was kept
    /// for the kernel's cache, and overshoot a quota.
    CacheFlush,
}

/// What a change may add.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub pool_bytes: u64,
    pub quota_bytes: u64,
    pub origin: Origin,
    /// Whether nothing is about to be written, so that the host need not set anything aside.
    pub is_estimate: bool,
}

impl Need {
    pub(crate) fn bytes(bytes: u64) -> Self {
        Self { pool_bytes: bytes, quota_bytes: bytes, origin: Origin::Program, is_estimate: false }
    }
}

/// A `quota` or `refquota` that bears on a dataset.
#[derive(Clone, Debug)]
pub(super) struct Quota {
    /// The dataset that it is set on, and the property.
    pub key: (ObjectId, &'static str),
    pub dataset_name: String,
    /// What it left at the last commit. It is negative after an overshoot.
    pub left_bytes: i64,
}

/// What the committed catalog says of how far a dataset may grow.
#[derive(Clone, Debug, Default)]
pub(super) struct Terms {
    /// The account's epoch when they were read.
    pub epoch: u64,
    pub quotas: Vec<Quota>,
    pub reserved_by_others: u64,
    pub record_bytes: u32,
    pub copies: Copies,
}

/// What a dataset's uncommitted changes take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Load {
    /// Space that has been written to.
    pub stored_bytes: u64,
    /// Space that what is still in memory will take.
    pub due_bytes: u64,
    pub record_memory: u64,
    pub metadata_memory: u64,
}

#[derive(Default)]
struct Claim {
    terms: Terms,
    load: Load,
    /// Admitted for changes that are under way, and not yet part of `load`.
    admitted_bytes: u64,
    /// Taken by a commit that the figures do not include yet.
    committing_bytes: u64,
    /// Kept for the writes that may be in the kernel's cache.
    cache_bytes: u64,
}

impl Claim {
    fn bytes(&self) -> u64 {
        self.load.stored_bytes + self.load.due_bytes + self.admitted_bytes + self.committing_bytes
    }
}

/// Sums over all claims.
#[derive(Default)]
pub(super) struct Totals {
    pub claimed_bytes: u64,
    /// The part of that which has not been written yet.
    unwritten_bytes: u64,
    pub cache_bytes: u64,
    pub record_memory: u64,
    pub metadata_memory: u64,
    by_quota: HashMap<(ObjectId, &'static str), u64>,
}

impl Totals {
    fn count(&mut self, claim: &Claim, add_or_subtract: fn(u64, u64) -> u64) {
        for quota in &claim.terms.quotas {
            let total = self.by_quota.entry(quota.key).or_default();
            *total = add_or_subtract(*total, claim.bytes());
        }
        for (total, part) in [
            (&mut self.claimed_bytes, claim.bytes()),
            (&mut self.unwritten_bytes, claim.load.due_bytes + claim.admitted_bytes),
            (&mut self.cache_bytes, claim.cache_bytes),
            (&mut self.record_memory, claim.load.record_memory),
            (&mut self.metadata_memory, claim.load.metadata_memory),
        ] {
            *total = add_or_subtract(*total, part);
        }
    }
}

#[derive(Default)]
struct Figures {
    claims: HashMap<ObjectId, Claim>,
    totals: Totals,
    /// The pool's free space at the last commit, as far as the host had room for it.
    free_bytes: u64,
    /// What each group had of that.
    rooms: Vec<u64>,
    /// The rest of the free space, while a command's transaction has that. It holds the reservations too.
    lent_bytes: u64,
    /// What the host has been asked to set aside. `None` for an engine that accepts no write
    /// before it is stored.
    ballast_bytes: Option<u64>,
}

impl Figures {
    fn update(&mut self, id: ObjectId, change: impl FnOnce(&mut Claim)) {
        let Some(claim) = self.claims.get_mut(&id) else { return };
        self.totals.count(claim, u64::wrapping_sub);
        change(claim);
        self.totals.count(claim, u64::wrapping_add);
    }
}

pub(super) struct Account {
    vdev: Arc<Vdev>,
    figures: Mutex<Figures>,
    /// Rises whenever the catalog may have changed, so that every dataset reads its terms again.
    epoch: AtomicU64,
}

/// What is so much that something must be done before the next change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pressure {
    /// Records must be stored.
    Records,
    /// Datasets must be committed.
    Commit,
}

/// Space that has been admitted. It is given back on drop, by when the dataset's load includes the change.
pub(crate) struct Admission(Arc<Account>, ObjectId, u64);

impl Admission {
    pub(super) fn covers(&self, need: Need) -> bool {
        self.2 >= need.pool_bytes
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.0
            .figures
            .lock()
            .update(self.1, |claim| claim.admitted_bytes = claim.admitted_bytes.saturating_sub(self.2));
    }
}

impl Account {
    pub(super) fn new(vdev: Arc<Vdev>) -> Arc<Self> {
        Arc::new(Self { vdev, figures: Mutex::default(), epoch: 1.into() })
    }

    pub(super) fn is_serving(&self) -> bool {
        self.figures.lock().ballast_bytes.is_some()
    }

    pub(super) fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    pub(super) fn totals<T>(&self, read: impl FnOnce(&Totals) -> T) -> T {
        read(&self.figures.lock().totals)
    }

    pub(super) fn open(&self, id: ObjectId) {
        self.figures.lock().claims.entry(id).or_default();
    }

    pub(super) fn close(&self, id: ObjectId) {
        let mut figures = self.figures.lock();
        figures.update(id, |claim| *claim = Claim::default());
        figures.claims.remove(&id);
    }

    /// Returns the copies that the dataset's records are to get. Its claim was admitted for `present` copies, so
    /// it gets more only if the pool has room for more of all that is unwritten. If not, the next commit asks again.
    pub(super) fn set_terms(&self, id: ObjectId, terms: Terms, present: Copies) -> Copies {
        let mut figures = self.figures.lock();
        let spare = self
            .room_bytes(&figures, &terms)
            .saturating_sub(figures.totals.claimed_bytes + figures.totals.cache_bytes);
        let mut copies = present;
        figures.update(id, |claim| {
            let unwritten = claim.load.due_bytes + claim.admitted_bytes + claim.cache_bytes;
            let scaled = |copies: Copies, bytes: u64| present.each(copies.of(bytes));
            copies =
                terms.copies.most_that(|copies| scaled(copies, unwritten).saturating_sub(unwritten) <= spare);
            claim.load.due_bytes = scaled(copies.max(present), claim.load.due_bytes);
            claim.cache_bytes = scaled(copies, claim.cache_bytes);
            claim.terms = Terms { copies, ..terms };
        });
        copies
    }

    /// The free space that a dataset with `terms` may claim, along with all the others.
    fn room_bytes(&self, figures: &Figures, terms: &Terms) -> u64 {
        let reserved = terms.reserved_by_others.saturating_sub(figures.lent_bytes);
        self.vdev.groups().in_records_of(terms.record_bytes, figures.free_bytes.saturating_sub(reserved))
    }

    pub(super) fn set_load(&self, id: ObjectId, load: Load) {
        self.figures.lock().update(id, |claim| claim.load = load);
    }

    /// Notes that all of a dataset's load has gone into the open transaction.
    pub(super) fn hand_over(&self, id: ObjectId) {
        self.figures.lock().update(id, |claim| {
            let load = std::mem::take(&mut claim.load);
            claim.committing_bytes += load.stored_bytes + load.due_bytes;
        });
    }

    /// Takes in how the free space lies in the groups, before [`Self::renew`] or [`Self::share_out`].
    pub(super) fn set_rooms(&self, rooms: Vec<u64>) {
        self.figures.lock().rooms = rooms;
    }

    /// Takes in the pool's free space, at a time when no claim has any block in a transaction.
    pub(super) fn renew(&self, free_bytes: u64) {
        self.renew_figures(&mut self.figures.lock(), free_bytes);
    }

    fn renew_figures(&self, figures: &mut Figures, free_bytes: u64) {
        let committed: Vec<_> = figures
            .claims
            .iter()
            .filter(|(_, claim)| claim.committing_bytes > 0)
            .map(|(id, _)| *id)
            .collect();
        committed.into_iter().for_each(|id| figures.update(id, |claim| claim.committing_bytes = 0));
        (figures.free_bytes, figures.lent_bytes) = (usable_bytes(free_bytes), 0);
        self.epoch.fetch_add(1, SeqCst);
    }

    /// Has every dataset read its terms again.
    pub(super) fn expire_terms(&self) {
        self.epoch.fetch_add(1, SeqCst);
    }

    /// Divides `free_bytes` between the datasets and a transaction that they take no part in. Returns their share.
    pub(super) fn share_out(&self, free_bytes: u64, budget: Budget) -> u64 {
        let mut figures = self.figures.lock();
        if figures.claims.is_empty() {
            return 0;
        }
        self.renew_figures(&mut figures, free_bytes);
        let promised = figures.totals.claimed_bytes + figures.totals.cache_bytes;
        let share = promised + (free_bytes.saturating_sub(promised) / 8).min(budget.record_bytes() as u64);
        figures.lent_bytes = figures.free_bytes.saturating_sub(share);
        figures.free_bytes -= figures.lent_bytes;
        share
    }

    /// The free space that nothing has claimed.
    pub(super) fn spare_bytes(&self) -> u64 {
        let figures = self.figures.lock();
        figures.free_bytes.saturating_sub(figures.totals.claimed_bytes + figures.totals.cache_bytes)
    }

    /// Takes bytes out of the free space for something other than a dataset's files.
    pub(super) fn spend(&self, bytes: u64) {
        let mut figures = self.figures.lock();
        figures.free_bytes = figures.free_bytes.saturating_sub(bytes);
    }

    pub(super) fn pressure(&self, budget: Budget) -> Option<Pressure> {
        let Figures { totals, free_bytes, .. } = &*self.figures.lock();
        // Records that wait for room do not count, so that they can still be removed.
        let is_overdrawn = totals.claimed_bytes.saturating_sub(totals.record_memory)
            > free_bytes.saturating_sub(totals.record_memory) + OVERDRAFT_BYTES;
        if is_overdrawn || totals.metadata_memory > budget.metadata_bytes() as u64 {
            Some(Pressure::Commit)
        } else {
            (totals.record_memory >= budget.record_bytes() as u64).then_some(Pressure::Records)
        }
    }

    /// Promises space to a change. [`Error::Interrupted`] means that the dataset's terms are out of date.
    pub(super) fn admit(self: &Arc<Self>, id: ObjectId, need: Need) -> Result<Admission> {
        let mut figures = self.figures.lock();
        self.check(&mut figures, id, need)?;
        figures.update(id, |claim| claim.admitted_bytes += need.pool_bytes);
        Ok(Admission(self.clone(), id, need.pool_bytes))
    }

    fn check(&self, figures: &mut Figures, id: ObjectId, need: Need) -> Result<()> {
        let (terms, totals) = (&figures.claims.get(&id).ok_or(Error::Aborted)?.terms, &figures.totals);
        if terms.epoch != self.epoch() {
            return Err(Error::Interrupted);
        }
        let (overshoot, kept) = match need.origin == Origin::CacheFlush {
            true => (terms.copies.of(MAX_WRITE_BYTES) + figures.claims[&id].cache_bytes, 0),
            false => (0, totals.cache_bytes),
        };
        for quota in &terms.quotas {
            let claimed = totals.by_quota.get(&quota.key).copied().unwrap_or(0);
            if need.quota_bytes > 0
                && claimed.saturating_add(need.quota_bytes)
                    > overshoot.saturating_add_signed(quota.left_bytes)
            {
                return Err(Error::QuotaExceeded {
                    dataset: quota.dataset_name.clone(),
                    property: quota.key.1,
                });
            }
        }
        let free = self.room_bytes(figures, terms);
        if need.pool_bytes > 0 && (totals.claimed_bytes + kept).saturating_add(need.pool_bytes) > free {
            return Err(Error::PoolFull);
        }
        let unwritten = (totals.unwritten_bytes + kept).saturating_add(need.pool_bytes);
        // A write that has been accepted can wait in memory until the host has room.
        if need.is_estimate || self.hold_on_host(figures, unwritten) || need.origin == Origin::CacheFlush {
            Ok(())
        } else {
            Err(Error::PoolFull)
        }
    }

    /// Has the host set aside at least `bytes`, so that other programs cannot take them.
    fn hold_on_host(&self, figures: &mut Figures, bytes: u64) -> bool {
        let Some(held) = &mut figures.ballast_bytes else { return true };
        // What has been written since the last commit has taken some of the rooms, and nobody knows whose.
        let due =
            figures.totals.claimed_bytes.saturating_sub(figures.totals.unwritten_bytes).saturating_add(bytes);
        let is_held = |size: &u64| self.vdev.set_ballast(*size, &figures.rooms) >= due.max(1);
        let sizes = [bytes.next_multiple_of(BALLAST_STEP_BYTES).max(*held), bytes];
        sizes.into_iter().find(is_held).inspect(|size| *held = *size).is_some()
    }

    /// Has the host set aside what is promised from now on, and no more than that at present.
    pub(super) fn trim_ballast(&self) {
        let mut figures = self.figures.lock();
        let promised = figures.totals.unwritten_bytes + figures.totals.cache_bytes;
        figures.ballast_bytes = Some(0);
        self.hold_on_host(&mut figures, promised);
    }

    pub(super) fn drop_ballast(&self) {
        self.figures.lock().ballast_bytes = None;
        self.vdev.set_ballast(0, &[]);
    }

    /// Keeps `bytes` for what the kernel may cache of a dataset's writes, if there is ample room.
    pub(super) fn keep_for_cache(&self, id: ObjectId, bytes: u64) -> bool {
        let mut figures = self.figures.lock();
        if figures.claims.get(&id).is_some_and(|claim| claim.cache_bytes > 0) {
            return true;
        }
        let bytes = figures.claims.get(&id).map_or(bytes, |claim| claim.terms.copies.of(bytes));
        let ample = bytes.saturating_mul(3) + figures.totals.claimed_bytes + figures.totals.cache_bytes;
        let has_room =
            figures.free_bytes >= ample && self.check(&mut figures, id, Need::bytes(bytes)).is_ok();
        if has_room {
            figures.update(id, |claim| claim.cache_bytes = bytes);
        }
        has_room
    }

    pub(super) fn release_cache(&self, id: ObjectId) {
        self.figures.lock().update(id, |claim| claim.cache_bytes = 0);
    }

    /// The datasets for whose cached writes space is kept.
    pub(super) fn caching(&self) -> Vec<ObjectId> {
        self.figures
            .lock()
            .claims
            .iter()
            .filter(|(_, claim)| claim.cache_bytes > 0)
            .map(|(id, _)| *id)
            .collect()
    }
}
