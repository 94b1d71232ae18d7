//! Opening a dataset's tree, and charging the dataset for what changes in it.

use super::catalog::Catalog;
use super::inherited::Reduction;
use super::{accounting, dead};
use crate::block::Contents;
use crate::crypto::Seal;
use crate::format::Malformed;
use crate::format::catalog::{Dataset, Kind, Version};
use crate::format::ids::{ObjectId, Txg};
use crate::format::pointer::{Pointer, Usage};
use crate::fs::Fs;
use crate::tree::Tree;
use crate::txn::{Store, Txn};
use crate::{Fault, Result};

/// Opens one version of a dataset's tree, once its root is shown to be authentic.
pub(crate) fn open_fs(store: &Store, version: &Version, seal: Seal, reduction: Reduction) -> Result<Fs> {
    if !seal.is_root(&version.root.portable, &version.mac) {
        return Err(Fault::Authentication.into());
    }
    let (root, encoding) = (Some(version.root.clone()), reduction.with(seal));
    Ok(Fs::new(Tree::open(store.vdev.clone(), root, encoding, Contents::DatasetNode, store.limits)))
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

    /// Accounts for the references that the tree has gained and lost. It allocates nothing.
    fn settle(&mut self, txn: &mut Txn, fs: &mut Fs) -> Result<()> {
        let changes = fs.tree.take_changes();
        if changes.dropped_unseen {
            txn.note_leak();
        }
        self.gain(changes.born);
        changes.released.iter().try_for_each(|pointer| self.lose(txn, pointer))
    }

    /// Accounts for the tree's changes, and writes out the changed nodes of trees that have grown large.
    pub(crate) fn keep_up(&mut self, txn: &mut Txn, fs: &mut Fs) -> Result<()> {
        self.settle(txn, fs)?;
        if fs.tree.is_over_budget() {
            fs.tree.flush(&txn.blocks, txn.txg())?;
        }
        txn.settle()
    }

    /// Writes the tree's changed nodes, and puts its new root in the catalog. If there is no
    /// room for the nodes, it fails before it has touched the catalog, and can be called again.
    pub(crate) fn store(&mut self, txn: &mut Txn, fs: &mut Fs) -> Result<()> {
        fs.sync()?;
        let root = fs.tree.flush(&txn.blocks, txn.txg())?.ok_or(Malformed("empty dataset"))?;
        self.settle(txn, fs)?;
        self.record.version.mac = fs.tree.encoding().seal.root_mac(&root.portable);
        self.record.version.root = root;
        self.save(txn)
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
