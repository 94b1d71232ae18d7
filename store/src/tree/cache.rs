//! A bounded cache of unchanged nodes.

use std::collections::HashMap;
use std::sync::Arc;

use super::node::Node;
use crate::format::pointer::{Identity, Pointer};

/// Two generations: when the young one is full, the old one goes, less
/// whatever was used in the meantime.
pub(super) struct Cache {
    young: HashMap<Identity, Arc<Node>>,
    old: HashMap<Identity, Arc<Node>>,
    young_weight: usize,
    pub budget: usize,
}

impl Cache {
    pub(super) fn new(budget: usize) -> Self {
        Self { young: HashMap::new(), old: HashMap::new(), young_weight: 0, budget }
    }

    pub(super) fn get(&mut self, pointer: &Pointer) -> Option<Arc<Node>> {
        if let Some(node) = self.young.get(&pointer.identity()) {
            return Some(node.clone());
        }
        let node = self.old.remove(&pointer.identity())?;
        self.insert(pointer, node.clone());
        Some(node)
    }

    pub(super) fn insert(&mut self, pointer: &Pointer, node: Arc<Node>) {
        if self.young_weight > self.budget / 2 {
            self.old = std::mem::take(&mut self.young);
            self.young_weight = 0;
        }
        self.young_weight += node.weight;
        self.young.insert(pointer.identity(), node);
    }

    pub(super) fn remove(&mut self, pointer: &Pointer) {
        self.young.remove(&pointer.identity());
        self.old.remove(&pointer.identity());
    }
}
