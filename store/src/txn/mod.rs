//! Commit, the root ring, locks, the intent log, and readers' pins.
//!
//! A commit writes its blocks, flushes, writes a root record, and flushes. The
//! blocks of the newest root, of the one before it, and of any root that a
//! reader has pinned are never overwritten.

mod commit;
mod election;
mod holders;
mod locks;
mod log;
mod pins;
mod ring;
mod users;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub(crate) use commit::Txn;
pub(crate) use holders::Holder;
pub(crate) use locks::{Claim, FileLock, LONG_WAIT, ServerId, WriteLock};
pub(crate) use log::{LogCursor, Next};
pub(crate) use pins::View;
pub(crate) use ring::{RootStatus, copy_ring, fill_ring, has_history, own_root, survey};
pub(crate) use users::{Registration, User, Users};

use self::locks::Locks;
use crate::Result;
use crate::block::{Compression, Contents, Encoding};
use crate::crypto::Seal;
use crate::device::{Repair, Vdev};
use crate::format::pointer::Pointer;
use crate::format::root::Root;
use crate::format::sharing::SharingRoot;
use crate::sharing::Table;
use crate::space::Allocator;
use crate::tree::{Limits, Tree, without_reads};

/// Every command rewrites several paths through the catalog for a few items each, so its nodes are small.
const CATALOG_NODE_BYTES: usize = 8 << 10;

/// How long a job goes on with one transaction while a mount waits for the write lock.
pub(crate) const TIME_SLICE: std::time::Duration = std::time::Duration::from_millis(100);

/// An open pool, beneath datasets.
pub(crate) struct Store {
    pub vdev: Arc<Vdev>,
    pub limits: Limits,
    pub locks: Locks,
    pub users: Users,
    /// Set when a change through this handle may have made a recount necessary, or possible.
    pub is_recount_due: AtomicBool,
    pub has_committed: AtomicBool,
}

impl Store {
    pub(crate) fn new(vdev: Vdev, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            vdev: Arc::new(vdev),
            limits,
            locks: Locks::default(),
            users: Users::default(),
            is_recount_due: false.into(),
            has_committed: false.into(),
        })
    }

    /// Verifies every copy of the labels, the ring and the space map of the newest
    /// `root`, and says how each fared. The caller must keep writers out.
    pub(crate) fn repair_fixed(&self, root: &Root) -> Vec<Result<Repair>> {
        let vdev = &self.vdev;
        let mut outcomes = vec![vdev.repair_labels()];
        outcomes.extend(ring::repair(vdev));
        let mut map = Allocator::open(vdev, root);
        map.repair(&mut |outcome| outcomes.push(outcome));
        outcomes
    }

    pub(crate) fn sharing_table(&self, root: &SharingRoot) -> Table {
        Table::open(&self.vdev, root, self.limits)
    }

    /// Opens one of the pool's own trees.
    pub(crate) fn pool_tree(&self, root: Option<Pointer>) -> Tree {
        pool_tree(&self.vdev, root, self.limits)
    }

    /// Opens the catalog, to be changed.
    fn writable_catalog(&self, root: Option<Pointer>) -> Tree {
        let node_bytes = self.limits.node_bytes.min(CATALOG_NODE_BYTES);
        pool_tree(&self.vdev, root, Limits { node_bytes, ..self.limits })
    }
}

fn pool_tree(vdev: &Arc<Vdev>, root: Option<Pointer>, limits: Limits) -> Tree {
    let encoding = Encoding::new(Seal::PLAIN, Compression::Lz4);
    Tree::open(vdev.clone(), root, encoding, Contents::PoolMetadata, limits)
}

/// Looks something up in the catalog of the newest root, which nobody has pinned. A commit may
/// overwrite that meanwhile, so nothing is repaired, and `None` means that it could not be read.
pub(crate) fn peek_at_catalog<T>(vdev: &Arc<Vdev>, read: impl Fn(&Tree) -> Result<T>) -> Option<T> {
    const MAX_NODES: usize = 64;
    let catalog = pool_tree(vdev, ring::newest(vdev).ok()?.0.catalog, Limits::default());
    for _ in 0..MAX_NODES {
        match without_reads(|| read(&catalog)) {
            Ok(outcome) => return outcome.ok(),
            Err(miss) => miss.load().then_some(())?,
        }
    }
    None
}
