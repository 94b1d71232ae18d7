//! A mount's files as they are now, and how much more may be asked of memory and of the pool.

use crate::dataset::books::{Books, open_fs};
use crate::dataset::catalog::Catalog;
use crate::dataset::lease::Unsealed;
use crate::dataset::log;
use crate::dataset::settings::Settings;
use crate::format::ids::ObjectId;
use crate::format::log::{MAX_FRAME_BYTES, MAX_REPLAY_BYTES};
use crate::format::pointer::Pointer;
use crate::fs::{Fs, Staged};
use crate::tree::Limits;
use crate::txn::{Store, View};
use crate::{Error, Result};

/// What a record adds to the nodes above it, in all copies.
pub(super) const POINTER_BYTES: u64 = 256;
/// The metadata that may be dirty beyond the room for it. The pool's reserve takes that.
const OVERDRAFT_BYTES: u64 = 512 << 10;

/// The memory that a mount may use, and its shares. Nodes take a few times their stored size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget(pub usize);

impl Budget {
    /// Changed records. Past this, writers store them before they go on.
    pub(super) fn record_bytes(self) -> usize {
        self.0 / 4
    }

    /// Past this they are stored in the background.
    pub(super) fn eager_bytes(self) -> usize {
        (self.0 / 16).min(4 << 20)
    }

    /// The largest log. It takes no memory until it is replayed.
    pub(super) fn log_bytes(self) -> u64 {
        (self.0.min(MAX_REPLAY_BYTES) / 2) as u64
    }

    pub(super) fn read_bytes(self) -> usize {
        (self.0 / 16).min(64 << 20)
    }

    pub(super) fn journal_bytes(self) -> usize {
        (self.0 / 32).min(MAX_FRAME_BYTES)
    }

    pub(super) fn limits(self, store: &Store) -> Limits {
        Limits { dirty_bytes: self.0 / 10, cache_bytes: self.0 / 10, ..store.limits }
    }
}

pub(super) struct State {
    pub files: Staged,
    pub dataset: Unsealed,
    pub settings: Settings,
    /// The committed root, and the tree's edits when it was that.
    pub base: Pointer,
    pub base_edits: u64,
    /// Keeps the blocks from reuse where writers cannot be relied on to pause the mount.
    pub pin: Option<View>,
    /// The space that is sure to be there for what is in memory.
    pub room_bytes: u64,
    /// What [`Self::admit`] has just turned away.
    pub wanted_bytes: Option<u64>,
    /// Set by a change that has failed after it began.
    pub is_half_changed: bool,
    budget: Budget,
}

impl State {
    /// Opens the committed files, with whatever their log holds.
    pub(super) fn load(
        store: &Store,
        catalog: Catalog<'_>,
        dataset: Unsealed,
        snapshot: Option<ObjectId>,
        budget: Budget,
    ) -> Result<Self> {
        let Books { settings, ledger, .. } = Books::open(catalog, dataset.id)?;
        let version =
            snapshot.map_or(Ok(ledger.record.version), |id| catalog.snapshot(id).map(|it| it.version))?;
        let mut files = Staged::new(open_fs(store, &version, dataset.seal.clone(), settings.reduction)?);
        if snapshot.is_none() {
            log::replay(catalog, dataset.id, &mut files)?;
        }
        let mut state = Self {
            base_edits: files.fs.tree.edits(),
            files,
            dataset,
            settings,
            base: version.root,
            pin: None,
            room_bytes: 0,
            wanted_bytes: None,
            is_half_changed: false,
            budget,
        };
        state.configure(store, settings);
        Ok(state)
    }

    pub(super) fn configure(&mut self, store: &Store, settings: Settings) {
        self.settings = settings;
        let encoding = settings.reduction.with(self.dataset.seal.clone());
        self.files.fs.tree.reconfigure(encoding, self.budget.limits(store));
    }

    pub(super) fn is_changed(&self) -> bool {
        self.files.fs.tree.edits() != self.base_edits || self.files.record_count() > 0
    }

    /// The most space that committing what is in memory could take.
    pub(super) fn due_bytes(&self) -> u64 {
        let files = &self.files;
        files.record_bytes() as u64
            + files.record_count() as u64 * POINTER_BYTES
            + files.fs.tree.flush_cost_bytes()
    }

    /// Whether the tree must be committed before it changes further. Records that have
    /// found no room do not count, so that they can still be removed.
    pub(super) fn needs_commit(&self) -> bool {
        let (tree, left) =
            (&self.files.fs.tree, self.room_bytes.saturating_sub(self.files.record_bytes() as u64));
        tree.is_over_budget() || tree.flush_cost_bytes() > left.saturating_add(OVERDRAFT_BYTES)
    }

    pub(super) fn is_memory_full(&self) -> bool {
        self.files.record_bytes() >= self.budget.record_bytes()
    }

    /// Checks that `bytes` more would fit. It must come before the change has touched anything.
    pub(super) fn admit(&mut self, bytes: u64) -> Result<()> {
        if !self.is_memory_full() && self.due_bytes().saturating_add(bytes) <= self.room_bytes {
            return Ok(());
        }
        self.wanted_bytes = Some(bytes);
        Err(Error::PoolFull)
    }

    /// Changes anything but a file's records, in steps that must all succeed once one has.
    pub(super) fn edit<T>(&mut self, change: impl FnOnce(&mut Fs) -> Result<T>) -> Result<T> {
        let edits = self.files.fs.tree.edits();
        let outcome = self.files.edit(change);
        self.is_half_changed |= outcome.is_err() && self.files.fs.tree.edits() != edits;
        outcome
    }
}
