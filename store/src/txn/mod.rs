//! Commit, the root ring, locks, the intent log, and taking turns with mounts.
//!
//! A commit writes its blocks, flushes, writes a root record, and flushes. The
//! blocks of the newest root, of the one before it, and of any root that a
//! reader has pinned are never overwritten.

mod commit;
mod election;
mod locks;
mod log;
mod peer;
pub(crate) mod protocol;
mod ring;
mod users;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub(crate) use commit::{Freed, Txn};
pub(crate) use locks::{Claim, Mark, WriteLock};
pub(crate) use log::{Chain, Next};
pub(crate) use peer::Pause;
pub(crate) use protocol::NextKey;
pub(crate) use ring::{Standing, has_history, survey};
pub(crate) use users::{TURN, Token};

use self::locks::Locks;
use crate::Result;
use crate::block::{Compression, Contents, Encoding};
use crate::crypto::Seal;
use crate::device::{Repair, Volume};
use crate::format::pointer::Pointer;
use crate::format::root::Root;
use crate::format::sharing::SharingRoot;
use crate::sharing::Table;
use crate::space::Allocator;
use crate::tree::{Limits, Tree};

/// Every command rewrites several paths through the catalog for a few items each, so its nodes are small.
const CATALOG_NODE_BYTES: usize = 8 << 10;

/// An open pool, beneath datasets.
pub(crate) struct Store {
    pub volume: Arc<Volume>,
    pub limits: Limits,
    pub locks: Locks,
    /// Set when a change through this handle may have made a recount necessary, or possible.
    pub is_recount_due: AtomicBool,
    pub has_committed: AtomicBool,
}

/// A committed state of the pool that stays readable for as long as this lives.
pub(crate) struct View {
    pub root: Root,
    pub standing: Standing,
    _pin: Mark,
}

impl Store {
    pub(crate) fn new(volume: Volume, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            volume: Arc::new(volume),
            limits,
            locks: Locks::default(),
            is_recount_due: false.into(),
            has_committed: false.into(),
        })
    }

    /// Pins the newest root. It never waits for a writer.
    pub(crate) fn view(self: &Arc<Self>) -> Result<View> {
        // A writer may pass the first root read before the pin lands. Whatever is
        // newest after that is safe, since a pin also protects all later roots.
        let pin = self.pin(ring::newest(&self.volume)?.0.generation)?;
        let (root, standing) = ring::newest(&self.volume)?;
        Ok(View { root, standing, _pin: pin })
    }

    /// Verifies every copy of the labels, the ring and the space map of the newest
    /// `root`, and says how each fared. The caller must keep writers out.
    pub(crate) fn repair_fixed(&self, root: &Root) -> Vec<Result<Repair>> {
        let volume = &self.volume;
        let mut outcomes = vec![volume.repair_labels()];
        outcomes.extend(ring::repair(volume));
        let mut map = Allocator::open(volume.clone(), root.space, root.generation.next(), root.size);
        map.repair(&mut |outcome| outcomes.push(outcome));
        outcomes
    }

    pub(crate) fn sharing_table(&self, root: &SharingRoot) -> Table {
        Table::open(&self.volume, root, self.limits)
    }

    /// Opens one of the pool's own trees.
    pub(crate) fn pool_tree(&self, root: Option<Pointer>) -> Tree {
        pool_tree(&self.volume, root, self.limits)
    }

    /// Opens the catalog, to be changed.
    fn writable_catalog(&self, root: Option<Pointer>) -> Tree {
        let node_bytes = self.limits.node_bytes.min(CATALOG_NODE_BYTES);
        pool_tree(&self.volume, root, Limits { node_bytes, ..self.limits })
    }
}

fn pool_tree(volume: &Arc<Volume>, root: Option<Pointer>, limits: Limits) -> Tree {
    let encoding = Encoding::new(Seal::PLAIN, Compression::Lz4);
    Tree::open(volume.clone(), root, encoding, Contents::PoolMetadata, limits)
}

/// The catalog of the newest root. The caller has a view, whose pin protects later roots too.
pub(crate) fn newest_catalog(volume: &Arc<Volume>) -> Result<Tree> {
    Ok(pool_tree(volume, ring::newest(volume)?.0.catalog, Limits::default()))
}
