//! The files of an open dataset as they are now, with the changes that are not yet committed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use super::account::{Account, Admission, Load, Need};
use crate::crypto::Seal;
use crate::dataset::catalog::Catalog;
use crate::dataset::inherited::Settings;
use crate::dataset::ledger::open_fs;
use crate::dataset::{accounting, log, partial};
use crate::format::Suite;
use crate::format::UNIT;
use crate::format::catalog::Dataset;
use crate::format::health::LossCause;
use crate::format::ids::{Ino, KeyId, ObjectId};
use crate::format::pointer::Pointer;
use crate::fs::{Fs, Staged};
use crate::tree::{NodeCache, start_changing};
use crate::txn::Store;
use crate::{Error, Result};

/// What a record adds to the nodes above it, in all copies.
const POINTER_BYTES: u64 = 256;
/// What it adds to the dedup table.
const DEDUP_BYTES: u64 = 1024;
/// What a block that a snapshot keeps adds to a dead list.
const DEAD_BYTES: u64 = 192;

/// A dataset, and how it was sealed when its key was asked for.
#[derive(Clone)]
pub(crate) struct Unsealed {
    pub id: ObjectId,
    pub seal: Seal,
    pub suite: Option<(KeyId, Suite)>,
}

impl Unsealed {
    pub(crate) fn new(id: ObjectId, dataset: &Dataset, seal: Seal) -> Self {
        Self { id, seal, suite: dataset.encryption.map(|encryption| (encryption.key, encryption.suite)) }
    }

    /// Whether the seal still fits. What was unlocked must not turn into a plain dataset unnoticed.
    pub(super) fn fits(&self, dataset: &Dataset) -> bool {
        self.suite == dataset.encryption.map(|encryption| (encryption.key, encryption.suite))
    }

    pub(super) fn check(&self, catalog: Catalog<'_>) -> Result<()> {
        match catalog.try_dataset(self.id)? {
            Some(dataset) if self.fits(&dataset) => Ok(()),
            _ => Err(Error::Busy { reason: "it was destroyed or re-encrypted in the meantime".into() }),
        }
    }
}

/// What stays the same while a dataset is open.
#[derive(Clone)]
pub(super) struct Context {
    pub store: Arc<Store>,
    pub account: Arc<Account>,
    pub cache: NodeCache,
    /// The snapshot that is open, if it is not the dataset itself.
    pub snapshot: Option<ObjectId>,
}

pub(crate) struct State {
    pub files: Staged,
    pub dataset: Unsealed,
    pub settings: Settings,
    pub(super) context: Context,
    /// The root that was last put in the catalog, and the tree's edits at that time.
    pub(super) base: Pointer,
    pub(super) base_edits: u64,
    /// Set from then until that transaction has been committed.
    pub(super) is_committing: bool,
    /// Set while the dataset has a log that a crash has left, and that the next commit is to remove.
    pub(super) has_replayed: bool,
    /// Set while the tree has nodes that were written ahead of its commit.
    pub(super) has_spilled: bool,
    pub(super) has_snapshot: bool,
    /// What the next commit is to list as lost.
    pub(super) losses: Vec<(Option<Ino>, LossCause)>,
    /// The files whose contents have changed since the last commit.
    pub(super) written: BTreeSet<Ino>,
    /// Those that had, and are in a transaction that is yet to be committed.
    pub(super) committing: BTreeSet<Ino>,
    /// Set when a removal has passed over a node that it could not read.
    pub met_damage: bool,
    /// When the background thread first saw that there is something to commit.
    pub(super) changed_since: Option<Instant>,
    /// The account's epoch when `settings` were read.
    pub(super) epoch: u64,

    // The rest is about the change that is under way.
    pub(super) admissions: Vec<Admission>,
    /// Room that has been made for it since it was last refused.
    pub(super) granted: Option<Admission>,
    /// What [`Self::admit`] has refused.
    pub(super) refused: Option<Need>,
    /// Set if the change has failed after it began.
    pub(super) is_half_changed: bool,
}

impl State {
    /// Opens the committed files, with whatever their log holds.
    pub(super) fn load(context: Context, catalog: Catalog<'_>, dataset: Unsealed) -> Result<Self> {
        dataset.check(catalog)?;
        partial::check_complete(catalog, dataset.id)?;
        let lineage = catalog.lineage(dataset.id)?;
        let (record, mut settings) = (&lineage[0].1, Settings::of(catalog, &lineage)?);
        let version = match context.snapshot {
            Some(id) => {
                catalog
                    .try_snapshot(id)?
                    .ok_or(Error::Busy { reason: "it was destroyed in the meantime".into() })?
                    .version
            }
            None => record.version.clone(),
        };
        let mut fs = open_fs(&context.store, &version, dataset.seal.clone(), settings.reduction)?;
        fs.tree.use_cache(context.cache.clone());
        let mut files = Staged::new(fs);
        let has_replayed = context.snapshot.is_none() && log::is_pending(catalog, dataset.id)?;
        let losses = if has_replayed { log::replay(catalog, dataset.id, &mut files)? } else { Vec::new() };
        if has_replayed && let Some(log) = log::of(catalog, dataset.id)? {
            // If `copies` has risen since the crash, the log was promised too little for that.
            let spare =
                context.account.spare_bytes().saturating_sub(accounting::reserved_from_writes(&lineage));
            let (room, reduction) = (spare.saturating_add(log.promised_bytes), &mut settings.reduction);
            reduction.copies =
                reduction.copies.most_that(|copies| copies.of(files.record_bytes() as u64) <= room);
            files.fs.tree.reconfigure(reduction.with(dataset.seal.clone()), context.store.limits);
        }
        Ok(Self {
            base_edits: files.fs.tree.edits(),
            files,
            dataset,
            settings,
            context,
            base: version.root,

            is_committing: false,
            has_replayed,
            has_spilled: false,
            has_snapshot: record.previous.is_some(),
            losses,
            written: BTreeSet::new(),
            committing: BTreeSet::new(),
            met_damage: false,
            changed_since: None,
            epoch: 0,
            admissions: Vec::new(),
            granted: None,
            refused: None,
            is_half_changed: false,
        })
    }

    /// Whether it differs from the committed tree.
    pub(super) fn is_changed(&self) -> bool {
        self.has_replayed || self.has_own_changes()
    }

    /// Whether it has changes besides those of a log that it has replayed.
    pub(super) fn has_own_changes(&self) -> bool {
        let has_records = !self.written.is_empty() || (!self.has_replayed && self.files.record_count() > 0);
        self.is_committing || has_records || self.files.fs.tree.edits() != self.base_edits
    }

    /// Whether the open transaction holds blocks of it. That can then not be committed without it.
    pub(super) fn is_in_transaction(&self) -> bool {
        self.is_committing || self.files.fs.tree.changes().born.allocated > 0
    }

    /// The most space that a record of `length` bytes can take.
    pub(crate) fn record_cost(&self, length: u64) -> u64 {
        self.settings.reduction.copies.of(length.next_multiple_of(UNIT as u64) + POINTER_BYTES)
            + if self.settings.reduction.dedup { DEDUP_BYTES } else { 0 }
    }

    /// Tells the account what the uncommitted changes take now.
    pub(super) fn report_load(&self) -> Load {
        let (files, tree) = (&self.files, &self.files.fs.tree);
        let released = tree.changes().released.len() as u64;
        let load = Load {
            stored_bytes: tree.changes().born.allocated,
            due_bytes: self.settings.reduction.copies.of(files.record_bytes() as u64)
                + files.record_count() as u64 * self.record_cost(0)
                + tree.flush_cost_bytes()
                + if self.has_snapshot { released * DEAD_BYTES } else { 0 },
            record_memory: files.record_bytes() as u64,
            metadata_memory: (tree.dirty_bytes() + files.journal_bytes()) as u64
                + released * size_of::<Pointer>() as u64 / 2,
        };
        if self.context.snapshot.is_none() {
            self.context.account.set_load(self.dataset.id, load);
        }
        load
    }

    /// Makes sure of room for a change, which must not have touched anything yet. If this fails, the
    /// change must return the error, and is then run again once room has been made, if any can be.
    pub(crate) fn admit(&mut self, need: Need) -> Result<()> {
        let admission = match self.granted.take().filter(|granted| granted.covers(need)) {
            Some(granted) => granted,
            None => self
                .context
                .account
                .admit(self.dataset.id, need)
                .inspect_err(|_| self.refused = Some(need))?,
        };
        self.admissions.push(admission);
        Ok(())
    }

    /// Changes anything but a file's records, in steps that must all succeed once one has.
    pub(crate) fn edit<T>(&mut self, change: impl FnOnce(&mut Fs) -> Result<T>) -> Result<T> {
        self.all_or_nothing(|state| state.files.edit(change))
    }

    /// Changes the records of a file, which is then named if the change is lost.
    pub(crate) fn edit_contents<T>(
        &mut self,
        ino: Ino,
        change: impl FnOnce(&mut Staged) -> Result<T>,
    ) -> Result<T> {
        start_changing()?;
        self.written.insert(ino);
        self.all_or_nothing(|state| change(&mut state.files))
    }

    /// Runs steps of which none may fail once the first has changed the tree.
    pub(crate) fn all_or_nothing<T>(&mut self, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let edits = self.files.fs.tree.edits();
        let outcome = change(self);
        self.is_half_changed |= outcome.is_err() && self.files.fs.tree.edits() != edits;
        outcome
    }
}
