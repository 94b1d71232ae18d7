//! A dataset that is being written: its tree, and the accounting of what that gains and loses.

use std::ops::Range;

use super::accounting::{self, Allowance};
use super::catalog::Catalog;
use super::dead;
use super::settings::{Reduction, Settings};
use crate::block::Contents;
use crate::crypto::Seal;
use crate::format::Malformed;
use crate::format::catalog::{Dataset, Kind, Version};
use crate::format::ids::{Ino, ObjectId, Txg};
use crate::format::inode::{Attributes, FileType, Inode};
use crate::format::node::Key;
use crate::format::pointer::{Pointer, Usage};
use crate::fs::{Fs, Removal, Slot, keys_of};
use crate::space::Priority;
use crate::tree::Tree;
use crate::txn::{Store, Txn};
use crate::{Error, Fault, Result};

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

/// A dataset's file system, open for writing within a transaction.
pub(crate) struct Head {
    pub txn: Txn,
    pub fs: Fs,
    pub settings: Settings,
    ledger: Ledger,
    /// The totals, of `used` and of `referenced`, that quotas allow.
    quota: Option<Allowance>,
    refquota: Option<Allowance>,
    reserved_by_others: u64,
    priority: Priority,
    /// Set when an operation failed halfway. Nothing can be committed after that.
    is_broken: bool,
    /// Set when a removal passed a node that it could not read.
    met_damage: bool,
}

impl Head {
    pub(crate) fn open(txn: Txn, id: ObjectId, seal: Seal, priority: Priority) -> Result<Self> {
        let catalog = Catalog(&txn.catalog);
        let (lineage, ledger) = (catalog.lineage(id)?, Ledger::open(catalog, id)?);
        super::partial::check_complete(catalog, id)?;
        let settings = Settings::of(catalog, &lineage)?;
        if settings.is_read_only {
            return Err(Error::ReadOnly { dataset: catalog.name_of(id)?.to_string() });
        }
        let on_top = |usage: Usage| {
            move |left: Allowance| Allowance { bytes: left.bytes.saturating_add(usage.allocated), ..left }
        };
        Ok(Self {
            fs: open_fs(txn.store(), &ledger.record.version, seal, settings.reduction)?,
            quota: accounting::quota_allowance(&lineage).map(on_top(ledger.record.used())),
            refquota: accounting::refquota_allowance(&lineage).map(on_top(ledger.record.version.referenced)),
            reserved_by_others: accounting::reserved_by_others(&lineage),
            txn,
            settings,
            ledger,
            priority,
            is_broken: false,
            met_damage: false,
        })
    }

    /// Runs an operation on the file system, and accounts for it. If it fails
    /// after changing something, the transaction can no longer be committed.
    pub(crate) fn change<T>(&mut self, operation: impl FnOnce(&mut Fs) -> Result<T>) -> Result<T> {
        self.check_usable()?;
        let edits = self.fs.tree.edits();
        let outcome = operation(&mut self.fs);
        self.is_broken = outcome.is_err() && self.fs.tree.edits() != edits;
        let outcome = outcome?;
        self.guard(
            |head| if head.fs.tree.is_over_budget() { head.spill().map(drop) } else { head.settle() },
        )?;
        Ok(outcome)
    }

    /// Runs a step that leaves the transaction inconsistent if it fails.
    pub(crate) fn guard<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.check_usable()?;
        step(self).inspect_err(|_| self.is_broken = true)
    }

    pub(crate) fn check_usable(&self) -> Result<()> {
        if self.is_broken { Err(Error::Aborted) } else { self.txn.store().volume.check_usable() }
    }

    fn settle(&mut self) -> Result<()> {
        let changes = self.fs.tree.take_changes();
        if changes.dropped_unseen {
            self.txn.note_leak();
        }
        self.ledger.gain(changes.born);
        changes.released.iter().try_for_each(|pointer| self.ledger.lose(&mut self.txn, pointer))?;
        self.txn.settle()
    }

    fn spill(&mut self) -> Result<Pointer> {
        self.settle()?;
        let root = self.fs.tree.flush(&self.txn.blocks, self.txn.txg())?.ok_or(Malformed("empty dataset"))?;
        self.settle().map(|()| root)
    }

    /// The bytes that may still be added before the pool is full or a quota is met,
    /// or which of those has happened, were the tree written out at `flush_cost`.
    fn room_at(&self, flush_cost: u64) -> Result<u64> {
        let in_pool = self
            .txn
            .room_bytes(Priority::Data)
            .checked_sub(self.reserved_by_others.saturating_add(flush_cost));
        let mut room = in_pool.filter(|&room| room > 0).ok_or(Error::PoolFull)?;
        let record = &self.ledger.record;
        for (allowance, usage) in [(&self.quota, record.used()), (&self.refquota, record.version.referenced)]
        {
            if let Some(allowance) = allowance {
                let left = allowance.bytes.checked_sub(usage.allocated.saturating_add(flush_cost));
                room = room.min(
                    left.filter(|&left| left > 0)
                        .ok_or_else(|| allowance.exceeded(Catalog(&self.txn.catalog)))?,
                );
            }
        }
        Ok(room)
    }

    /// The bytes that may still be added. Fails, harmlessly, when there are none.
    pub(crate) fn room(&mut self) -> Result<u64> {
        // The cost of a flush is an overestimate, so before refusing, find out.
        self.room_at(self.fs.tree.flush_cost_bytes()).or_else(|error| {
            if self.fs.tree.flush_cost_bytes() == 0 {
                return Err(error);
            }
            self.guard(Self::spill)?;
            self.room_at(0)
        })
    }

    /// Removes a range of keys, in bounded memory.
    pub(crate) fn remove(&mut self, range: Range<Key>) -> Result<()> {
        let mut removal = Removal::new(range);
        self.guard(|head| {
            while head.change(|fs| removal.step(fs))? {}
            Ok(())
        })?;
        self.met_damage |= removal.met_damage;
        Ok(())
    }

    /// Removes a name, and its inode if that has no other.
    pub(crate) fn unlink(&mut self, slot: &Slot) -> Result<()> {
        let orphan = self.change(|fs| fs.unlink(slot))?;
        orphan.map_or(Ok(()), |ino| self.remove(keys_of(ino)))
    }

    /// Names an inode, in the place of any file that has the name.
    pub(crate) fn link(&mut self, slot: &Slot, ino: Ino, inode: Inode) -> Result<()> {
        match self.fs.occupant(slot, inode.file_type)? {
            None => self.change(|fs| fs.link(slot, ino, inode)),
            Some(same) if same.ino == ino => Ok(()),
            Some(_) if inode.file_type == FileType::Directory => Err(Error::Exists),
            Some(_) => self
                .guard(|head| head.unlink(slot).and_then(|()| head.change(|fs| fs.link(slot, ino, inode)))),
        }
    }

    /// Makes an empty file or directory, in the place of any file that has the name.
    pub(crate) fn create(&mut self, slot: &Slot, file_type: FileType, attributes: Attributes) -> Result<Ino> {
        self.room()?;
        let ino = self.fs.allocate_ino()?;
        self.link(slot, ino, Inode::new(file_type, attributes, self.settings.record_bytes)).map(|()| ino)
    }

    /// Notes that a removal has passed over something unreadable.
    pub(crate) fn note_damage(&mut self) {
        self.met_damage = true;
    }

    /// Whether to commit now, so that the next commit fits and freed space comes back.
    pub(crate) fn is_cramped(&self) -> bool {
        let cost = self.fs.tree.flush_cost_bytes() + self.txn.flush_cost_bytes();
        let room = self.txn.room_bytes(self.priority);
        cost > room / 2 || self.txn.blocks.allocator().pending_bytes() > room.max(1 << 20)
    }

    /// Puts the tree's new root in the catalog.
    fn store(&mut self) -> Result<()> {
        if std::mem::take(&mut self.met_damage) {
            self.fs.unnamed_ranges().into_iter().flatten().try_for_each(|range| self.remove(range))?;
        }
        self.fs.sync()?;
        let root = self.spill()?;
        self.ledger.record.version.mac = self.fs.tree.encoding().seal.root_mac(&root.portable);
        self.ledger.record.version.root = root;
        self.ledger.save(&mut self.txn)
    }

    /// Commits, and stays open. No file may be half made.
    pub(crate) fn checkpoint(&mut self) -> Result<()> {
        self.guard(|head| head.store().and_then(|()| head.txn.checkpoint()))
    }

    /// Commits, unless nothing has changed.
    pub(crate) fn commit(mut self) -> Result<()> {
        self.check_usable()?;
        if self.fs.tree.edits() == 0 {
            return Ok(());
        }
        self.guard(Self::store)?;
        self.txn.commit()
    }
}
