//! What ties a dataset's tree to one transaction: its ledger, its settings and the limits on its growth.

use super::accounting::{self, Allowance};
use super::catalog::Catalog;
use super::settings::{Reduction, Settings};
use super::{dead, log, losses, partial};
use crate::block::Contents;
use crate::crypto::Seal;
use crate::format::Malformed;
use crate::format::catalog::{Dataset, Kind, Version};
use crate::format::ids::{ObjectId, Txg};
use crate::format::node::Key;
use crate::format::pointer::{Pointer, Usage};
use crate::fs::{Batch, Fs, Staged};
use crate::space::Priority;
use crate::tree::Tree;
use crate::txn::{Store, Txn};
use crate::{Error, Fault, LossCause, Result};

/// Opens one version of a dataset's tree, once its root is shown to be authentic.
pub(crate) fn open_fs(store: &Store, version: &Version, seal: Seal, reduction: Reduction) -> Result<Fs> {
    if !seal.is_root(&version.root.portable, &version.mac) {
        return Err(Fault::Authentication.into());
    }
    let (root, encoding) = (Some(version.root.clone()), reduction.with(seal));
    Ok(Fs::new(Tree::open(store.volume.clone(), root, encoding, Contents::DatasetNode, store.limits)))
}

/// Charges a dataset for the references that it gains, and disposes of those that it loses.
pub(crate) struct Ledger {
    pub id: ObjectId,
    pub record: Dataset,
    /// The txg of the snapshot before `record.previous`.
    before_previous: Txg,
    /// Bytes that have become unique to `record.previous`.
    newly_unique: u64,
}

impl Ledger {
    pub(crate) fn open(catalog: Catalog<'_>, id: ObjectId) -> Result<Self> {
        let record = catalog.dataset(id)?;
        let previous = record.previous.map(|id| catalog.snapshot(id)).transpose()?;
        Ok(Self {
            id,
            record,
            before_previous: Txg::of(previous.and_then(|snapshot| snapshot.previous)),
            newly_unique: 0,
        })
    }

    pub(crate) fn gain(&mut self, usage: Usage) {
        self.record.version.referenced += usage;
        self.record.used_by_dataset += usage;
    }

    /// Frees a block, or lists it as dead if a snapshot still has it.
    pub(crate) fn lose(&mut self, txn: &mut Txn, pointer: &Pointer) -> Result<()> {
        let (record, birth, usage) = (&mut self.record, pointer.birth(), pointer.usage());
        record.version.referenced -= usage;
        let is_own = birth > Txg::of(record.origin);
        if is_own {
            record.used_by_dataset -= usage;
        }
        if birth > Txg::of(record.previous) {
            return txn.blocks.free(&pointer.local.placement, birth);
        }
        record.dead.total += usage;
        if is_own {
            record.used_by_snapshots += usage;
            self.newly_unique += if birth > self.before_previous { usage.allocated } else { 0 };
        }
        dead::add(&mut txn.dead_lists, record.dead.id, pointer)
    }

    /// Writes the record back to the catalog.
    pub(crate) fn save(&mut self, txn: &mut Txn) -> Result<()> {
        if let Some(id) = self.record.previous.filter(|_| self.newly_unique > 0) {
            let mut previous = Catalog(&txn.catalog).snapshot(id)?;
            previous.unique_bytes =
                previous.unique_bytes.saturating_add(std::mem::take(&mut self.newly_unique));
            txn.catalog.put(Kind::Snapshot.of(id), &previous)?;
        }
        accounting::save(txn, self.id, &self.record)
    }
}

/// A dataset's ledger, with what decides how it is written and how far it may grow.
pub(crate) struct Books {
    pub settings: Settings,
    pub ledger: Ledger,
    /// The totals, of `used` and of `referenced`, that quotas allow.
    quota: Option<Allowance>,
    refquota: Option<Allowance>,
    /// The pool's free bytes that are reserved by other datasets, or promised to their mounts.
    kept_for_others: u64,
}

impl Books {
    pub(crate) fn open(catalog: Catalog<'_>, id: ObjectId) -> Result<Self> {
        let (lineage, ledger) = (catalog.lineage(id)?, Ledger::open(catalog, id)?);
        partial::check_complete(catalog, id)?;
        let on_top = |usage: Usage| {
            move |left: Allowance| Allowance { bytes: left.bytes.saturating_add(usage.allocated), ..left }
        };
        Ok(Self {
            settings: Settings::of(catalog, &lineage)?,
            quota: accounting::quota_allowance(&lineage).map(on_top(ledger.record.used())),
            refquota: accounting::refquota_allowance(&lineage).map(on_top(ledger.record.version.referenced)),
            kept_for_others: accounting::kept_for_others(catalog, &lineage)?,
            ledger,
        })
    }

    pub(crate) fn open_fs(&self, store: &Store, seal: Seal) -> Result<Fs> {
        open_fs(store, &self.ledger.record.version, seal, self.settings.reduction)
    }

    /// Whether the dataset differs from its newest snapshot. If not, removing anything frees
    /// nothing, and would make a replica refuse the next increment.
    pub(crate) fn is_modified(&self, catalog: Catalog<'_>) -> Result<bool> {
        let record = &self.ledger.record;
        record.previous.map_or(Ok(true), |id| Ok(catalog.snapshot(id)?.version.root != record.version.root))
    }

    /// Accounts for the references that the tree has gained and lost.
    pub(crate) fn settle(&mut self, txn: &mut Txn, fs: &mut Fs) -> Result<()> {
        let changes = fs.tree.take_changes();
        if changes.dropped_unseen {
            txn.note_leak();
        }
        self.ledger.gain(changes.born);
        changes.released.iter().try_for_each(|pointer| self.ledger.lose(txn, pointer))?;
        txn.settle()
    }

    /// Writes the tree's changed nodes, and returns its root.
    pub(crate) fn spill(&mut self, txn: &mut Txn, fs: &mut Fs) -> Result<Pointer> {
        self.settle(txn, fs)?;
        let root = fs.tree.flush(&txn.blocks, txn.txg())?.ok_or(Malformed("empty dataset"))?;
        self.settle(txn, fs).map(|()| root)
    }

    /// Settles, and spills a tree that has grown large.
    pub(crate) fn keep_up(&mut self, txn: &mut Txn, fs: &mut Fs) -> Result<()> {
        if fs.tree.is_over_budget() { self.spill(txn, fs).map(drop) } else { self.settle(txn, fs) }
    }

    /// Puts the tree's new root in the catalog.
    pub(crate) fn store(&mut self, txn: &mut Txn, fs: &mut Fs) -> Result<()> {
        fs.sync()?;
        let root = self.spill(txn, fs)?;
        self.ledger.record.version.mac = fs.tree.encoding().seal.root_mac(&root.portable);
        self.ledger.record.version.root = root;
        self.ledger.save(txn)
    }

    /// Enters a batch of records that has been stored.
    pub(crate) fn install(
        &mut self,
        txn: &mut Txn,
        files: &mut Staged,
        batch: Batch,
        pointers: Vec<Option<Pointer>>,
    ) -> Result<()> {
        for unused in files.install(batch, pointers)? {
            txn.blocks.free(&unused.local.placement, unused.birth())?;
        }
        self.settle(txn, &mut files.fs)
    }

    /// Stores every record that is in memory.
    pub(crate) fn store_records(&mut self, txn: &mut Txn, files: &mut Staged) -> Result<()> {
        while let Some(batch) = files.batch(Key::MIN) {
            let pointers = batch.store(&txn.blocks, files.fs.tree.encoding(), txn.txg())?;
            self.install(txn, files, batch, pointers)?;
        }
        Ok(())
    }

    /// The bytes that quotas leave once `due` more are used, or the quota that is then met.
    pub(crate) fn quota_room(&self, catalog: Catalog<'_>, due: u64) -> Result<u64> {
        let (record, mut room) = (&self.ledger.record, u64::MAX);
        for (allowance, usage) in [(&self.quota, record.used()), (&self.refquota, record.version.referenced)]
        {
            if let Some(allowance) = allowance {
                let left = allowance.bytes.checked_sub(usage.allocated.saturating_add(due));
                room = room.min(left.filter(|&left| left > 0).ok_or_else(|| allowance.exceeded(catalog))?);
            }
        }
        Ok(room)
    }

    /// The same for the pool, whatever the quotas.
    pub(crate) fn pool_room(&self, txn: &Txn, due: u64) -> Result<u64> {
        let left = txn.room_bytes(Priority::Data).checked_sub(self.kept_for_others.saturating_add(due));
        left.filter(|&left| left > 0).ok_or(Error::PoolFull)
    }

    /// The bytes that may still be added once `due` more are used, or why none may.
    pub(crate) fn room(&self, txn: &Txn, due: u64) -> Result<u64> {
        Ok(self.pool_room(txn, due)?.min(self.quota_room(Catalog(&txn.catalog), due)?))
    }
}

/// Makes the log that a dead server has left part of its dataset's tree, and commits that. Any mount must be paused.
pub(crate) fn absorb_log(txn: &mut Txn, id: ObjectId, seal: &Seal) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    if !log::is_pending(catalog, id)? {
        return Ok(());
    }
    let mut books = Books::open(catalog, id)?;
    let mut files = Staged::new(books.open_fs(txn.store(), seal.clone())?);
    if !log::replay(catalog, id, &mut files)? {
        losses::record(&mut txn.root, id, None, LossCause::DamagedLog);
    }
    books.store_records(txn, &mut files)?;
    books.store(txn, &mut files.fs)?;
    log::discard(txn, id)?;
    txn.checkpoint()
}
