//! A bounded cache of unchanged nodes, which several trees can share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::unsync::Cache;

use super::node::Node;
use crate::format::pointer::{Identity, Pointer};

/// The user that has added a node, and the identity of the pointer to it.
type CacheKey = (u64, Identity);

#[derive(Clone)]
struct ByWeight;

impl Weighter<CacheKey, Arc<Node>> for ByWeight {
    fn weight(&self, _: &CacheKey, node: &Arc<Node>) -> u64 {
        node.weight.max(1) as u64
    }
}

/// One user's view of a cache. Nodes are cached decrypted, so a user finds only those that it
/// has added: a forged pointer in a plain dataset must not reach an encrypted dataset's node.
#[derive(Clone)]
pub(crate) struct NodeCache {
    nodes: Arc<Mutex<Cache<CacheKey, Arc<Node>, ByWeight>>>,
    user: u64,
}

impl NodeCache {
    pub(crate) fn new(bytes: usize) -> Self {
        let nodes = Cache::with_weighter(bytes as u64, ByWeight);
        Self { nodes: Arc::new(Mutex::new(nodes)), user: 0 }
    }

    /// The same cache, for another user.
    pub(crate) fn for_new_user(&self) -> Self {
        static USERS: AtomicU64 = AtomicU64::new(1);
        Self { nodes: self.nodes.clone(), user: USERS.fetch_add(1, Relaxed) }
    }

    /// A number that no other user has.
    pub(crate) fn user(&self) -> u64 {
        self.user
    }

    pub(crate) fn set_capacity(&self, bytes: usize) {
        self.nodes.lock().set_capacity(bytes as u64);
    }

    /// Drops all that this user has added.
    pub(crate) fn clear(&self) {
        self.nodes.lock().retain(|(user, _), _| *user != self.user);
    }

    pub(super) fn get(&self, pointer: &Pointer) -> Option<Arc<Node>> {
        self.nodes.lock().get(&(self.user, pointer.identity())).cloned()
    }

    pub(super) fn insert(&self, pointer: &Pointer, node: Arc<Node>) {
        self.nodes.lock().insert((self.user, pointer.identity()), node);
    }

    pub(super) fn remove(&self, pointer: &Pointer) {
        self.nodes.lock().remove(&(self.user, pointer.identity()));
    }
}
