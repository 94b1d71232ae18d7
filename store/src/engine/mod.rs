//! The engine: the open datasets of a pool, with one transaction, one cache and one account of space.
//!
//! A command that works alone has an engine of its own for as long as it runs. A server has one for
//! all of its mounts and clients. Either way, a [`Handle`] changes a dataset's files in memory.
//! Records and nodes are written into the *shared transaction* as memory fills, and a *group commit*
//! puts the new roots of all datasets that took part into the catalog. Any other change to the pool
//! takes a transaction of its own, with [`Engine::begin`], between two group commits.
//!
//! Invariants:
//!
//! 1. Until its commit, a dataset only allocates in the shared transaction. What it has dropped is
//!    freed by the commit, so a dataset that has allocated nothing can be left out of one.
//! 2. Nothing is admitted that the next commit might have no room for.
//! 3. No lock is held while a client is waited for, and none on a dataset while its blocks are read.

mod account;
mod background;
mod budget;
mod cache;
mod change;
mod commit;
mod contents;
mod follow;
mod handle;
mod head;
mod inodes;
mod orphans;
mod pace;
mod reading;
mod reload;
mod state;
mod storing;
mod sync;
mod transaction;
mod write_queue;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crossbeam_channel::{Receiver, Sender, bounded};
use parking_lot::{Mutex, RwLock};

pub(crate) use account::{Admission, Need, Origin};
pub(crate) use budget::Budget;
pub use budget::parse_memory;
pub(crate) use commit::Cut;
pub(crate) use contents::{RECORDS_PER_STEP, Shared, end_of, file_of, inode_of};
pub(crate) use handle::{Access, Gate, Handle};
pub(crate) use head::{Head, Kernel};
pub(crate) use inodes::Stale;
pub(crate) use pace::Pace;
pub(crate) use reading::{Seek, Source};
pub(crate) use reload::Pause;
pub(crate) use state::{State, Unsealed};
pub(crate) use transaction::Joined;
pub(crate) use write_queue::Ticket;

use self::account::Account;
use self::cache::RecordCache;
use self::pace::Foreground;
use self::write_queue::WriteQueue;
use crate::format::health::LossCause;
use crate::format::ids::{Generation, Ino, ObjectId, Serial};
use crate::tree::NodeCache;
use crate::txn::{Store, Txn};

pub(crate) struct Engine {
    pub store: Arc<Store>,
    /// The shared transaction. Whoever stores blocks in it holds this shared, and a commit holds it whole.
    txn: Arc<RwLock<Option<Txn>>>,
    heads: Mutex<BTreeMap<ObjectId, Arc<Head>>>,
    account: Arc<Account>,
    /// Losses that the next commit is to list.
    losses: Mutex<Vec<(ObjectId, Option<Ino>, LossCause)>>,
    /// Set when blocks have been stored that no dataset will own.
    has_leaked: Arc<AtomicBool>,
    /// The generation of the last root that was committed only to release pending space.
    retired: Mutex<Generation>,
    /// The head that the open datasets were last brought up to, on a host that follows another.
    followed: Mutex<Serial>,
    budget: AtomicUsize,
    pub queue: WriteQueue,
    foreground: Foreground,
    nodes: NodeCache,
    records: Mutex<RecordCache>,
    /// Wakes a thread that stores records.
    records_alarm: (Sender<()>, Receiver<()>),
    /// Wakes the thread that commits.
    commit_alarm: (Sender<()>, Receiver<()>),
}

impl Engine {
    pub(crate) fn new(store: Arc<Store>) -> Arc<Self> {
        let (budget, queue) = (Budget::within(store.limits), WriteQueue::default());
        queue.set_limit(Budget::DEFAULT.queue_bytes());
        Arc::new(Self {
            txn: Arc::default(),
            heads: Mutex::default(),
            account: Account::new(store.vdev.clone()),
            losses: Mutex::default(),
            has_leaked: Arc::default(),
            retired: Mutex::default(),
            followed: Mutex::default(),
            budget: budget.0.into(),
            queue,
            foreground: Foreground::default(),
            nodes: NodeCache::new(store.limits.cache_bytes),
            records: Mutex::new(RecordCache::new(budget.record_cache_bytes())),
            records_alarm: bounded(1),
            commit_alarm: bounded(1),
            store,
        })
    }

    fn budget(&self) -> Budget {
        Budget(self.budget.load(Relaxed))
    }

    /// Makes it fit to serve mounts within `budget`. From now on the host is asked to set aside the
    /// space that writes are promised, since programs take them for done long before they are stored.
    pub(crate) fn serve_within(&self, budget: Budget) {
        let budget = if self.store.vdev.bucket().is_some() { budget.beside_bucket() } else { budget };
        if self.budget.swap(budget.0, Relaxed) != budget.0 {
            self.queue.set_limit(budget.queue_bytes());
            self.nodes.set_capacity(budget.node_cache_bytes());
            self.records.lock().budget = budget.record_cache_bytes();
            self.account.expire_terms();
        }
        if !self.is_serving() {
            self.account.trim_ballast();
        }
    }

    /// Whether it is a server's, so that no other process writes the pool.
    pub(crate) fn is_serving(&self) -> bool {
        self.account.is_serving()
    }

    pub(crate) fn head(&self, id: ObjectId) -> Option<Arc<Head>> {
        self.heads.lock().get(&id).cloned()
    }

    /// The open datasets that can be committed, in the order of their ids.
    pub(crate) fn writable_heads(&self) -> Vec<Arc<Head>> {
        self.heads.lock().values().filter(|head| head.is_writable()).cloned().collect()
    }

    /// Those of them that are among `datasets`.
    fn writable_heads_of(&self, datasets: &[ObjectId]) -> Vec<Arc<Head>> {
        self.writable_heads().into_iter().filter(|head| datasets.contains(&head.id)).collect()
    }

    /// Has the background threads look for work at once.
    pub(crate) fn wake_all(&self) {
        let _ = (self.records_alarm.0.try_send(()), self.commit_alarm.0.try_send(()));
    }
}
