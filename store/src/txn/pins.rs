//! Pins: the locks with which a reader keeps a writer from reusing the blocks that it may read.
//!
//! A reader locks the generation and the txg of the root that it reads. The space map knows only in
//! which generation a block was freed, so by default a writer reuses nothing that was freed after the
//! oldest pinned generation. Of the blocks that it has freed itself it also knows the births, and
//! reuses those that no pinned root can reach.
//!
//! A reader can narrow its pin to the snapshots or the dataset that it reads. As long as those are
//! unchanged, none of their blocks is freed, and the pin holds back only the pool's own trees.

use std::ops::Range;
use std::sync::Arc;

use super::Store;
use super::locks::SharedLock;
use super::ring::{self, RootStatus};
use crate::Result;
use crate::format::catalog::{Dataset, Kind, Snapshot};
use crate::format::ids::{Generation, ObjectId, Txg};
use crate::format::root::Root;
use crate::space::Free;
use crate::tree::Tree;

/// The first release (commit b7eba19) pins a generation here, and knows no other pins. Every reader locks generation 0,
/// which no root has, so that a writer of that release reuses nothing.
const OLD_PINS: u64 = 1 << 62;
const RANGE_LENGTH: u64 = 1 << 56;

/// The kinds of lock that make up a pin. Each has a range of numbers.
#[derive(Clone, Copy)]
enum Pinned {
    Generation,
    /// The txg of a root, all of which may be read.
    Txg,
    /// The txg of a root, of which only the pool's trees and some objects may be read.
    NarrowTxg,
    /// The id of such a snapshot or dataset.
    Object,
    /// The address of its tree's root.
    Tree,
}

impl Pinned {
    fn numbers(self) -> Range<u64> {
        let first = OLD_PINS + (1 << 60) + self as u64 * RANGE_LENGTH;
        first..first + RANGE_LENGTH
    }

    fn lock(self, store: &Arc<Store>, value: u64) -> Result<SharedLock> {
        store.lock_shared(self.numbers().start + value.min(RANGE_LENGTH - 1))
    }
}

/// A committed state of the pool that stays readable for as long as this lives.
#[derive(Clone)]
pub(crate) struct View {
    pub root: Root,
    pub root_status: RootStatus,
    txg_lock: SharedLock,
    other_locks: Vec<SharedLock>,
}

impl View {
    /// Promises to read no dataset's blocks but those of `objects`, which are snapshots or datasets.
    pub(crate) fn narrow(&mut self, store: &Arc<Store>, catalog: &Tree, objects: &[ObjectId]) -> Result<()> {
        for &object in objects {
            let Some(address) = tree_address(catalog, object)? else { return Ok(()) };
            self.other_locks
                .extend([Pinned::Object.lock(store, object.0)?, Pinned::Tree.lock(store, address)?]);
        }
        self.txg_lock = Pinned::NarrowTxg.lock(store, self.root.txg.0)?;
        Ok(())
    }
}

/// Where the root of a snapshot's or dataset's tree is. No other block can be there while that is pinned.
fn tree_address(catalog: &Tree, object: ObjectId) -> Result<Option<u64>> {
    let version = match catalog.get_as::<Snapshot>(Kind::Snapshot.of(object))? {
        Some(snapshot) => Some(snapshot.version),
        None => catalog.get_as::<Dataset>(Kind::Dataset.of(object))?.map(|dataset| dataset.version),
    };
    Ok(version.map(|version| version.root.local.placement.address().0))
}

/// What the pool's readers may still read.
pub(super) struct Pins {
    /// Readers of the first release may read this generation and any later one.
    old_generation: Option<Generation>,
    txgs: Vec<Txg>,
    narrow_txgs: Vec<Txg>,
}

impl Pins {
    /// Whether a reader may reach a block that a commit has freed.
    pub(super) fn reach(&self, free: &Free) -> bool {
        let narrow = self.narrow_txgs.iter().filter(|_| free.is_pool_metadata);
        self.old_generation.is_some_and(|pinned| pinned < free.generation)
            || self.txgs.iter().chain(narrow).any(|&txg| free.birth < txg && txg <= free.last_txg)
    }
}

impl Store {
    /// Pins the newest root. It never waits for a writer.
    pub(crate) fn view(self: &Arc<Self>) -> Result<View> {
        if let Some(bucket) =
            self.vdev.bucket().filter(|_| self.lowest_own_lock(Pinned::Generation.numbers()).is_none())
        {
            bucket.refresh()?;
        }
        let mut seen = ring::newest(&self.vdev)?.0;
        loop {
            let other_locks =
                vec![self.lock_shared(OLD_PINS)?, Pinned::Generation.lock(self, seen.generation.0)?];
            let txg_lock = Pinned::Txg.lock(self, seen.txg.0)?;
            // The pin counts only if it has landed before the next commit.
            let (root, root_status) = ring::newest(&self.vdev)?;
            if root.txg == seen.txg {
                return Ok(View { root, root_status, txg_lock, other_locks });
            }
            seen = root;
        }
    }

    fn oldest_old_pin(&self) -> Result<Option<Generation>> {
        Ok(self.lowest_shared_lock(OLD_PINS + 1..OLD_PINS + (1 << 60))?.map(|number| Generation(number + 1)))
    }

    /// The oldest generation that any reader has pinned.
    pub(crate) fn oldest_pin(&self) -> Result<Option<Generation>> {
        let oldest = self.lowest_shared_lock(Pinned::Generation.numbers())?.map(Generation);
        Ok(oldest.into_iter().chain(self.oldest_old_pin()?).min())
    }

    pub(super) fn has_readers(&self) -> Result<bool> {
        Ok(self.oldest_pin()?.is_some())
    }

    /// Every pin. `catalog` is the newest committed one.
    pub(super) fn pins(&self, catalog: &Tree) -> Result<Pins> {
        let txgs = |kind: Pinned| {
            Ok::<Vec<_>, crate::Error>(self.shared_locks(kind.numbers())?.into_iter().map(Txg).collect())
        };
        // A reader that narrows its pin takes its locks in the opposite order, so none is missed.
        let (mut wide, mut narrow_txgs) = (txgs(Pinned::Txg)?, txgs(Pinned::NarrowTxg)?);
        let trees = self.shared_locks(Pinned::Tree.numbers())?;
        let objects = self.shared_locks(Pinned::Object.numbers())?.into_iter().map(ObjectId);
        let present: Vec<_> = objects.filter_map(|object| tree_address(catalog, object).ok()?).collect();
        if !trees.iter().all(|address| present.contains(address)) {
            wide.append(&mut narrow_txgs);
        }
        Ok(Pins { old_generation: self.oldest_old_pin()?, txgs: wide, narrow_txgs })
    }
}
