//! The dedup index, which finds a counted block by a hash of its contents.
//!
//! Hashes scatter, so each edit rewrites a leaf. To keep that cheap, an index entry is a bare key, a leaf is
//! one unit, and edits wait in memory to be applied in order.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use smallvec::SmallVec;

use crate::Result;
use crate::block::{BlockWriter, Contents};
use crate::format::UNIT;
use crate::format::ids::{Address, Txg};
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::format::sharing::Handle;
use crate::tree::{Limits, Tree};

/// Several blocks have one handle only where one is damaged, or they came from different pools.
const MAX_CANDIDATES: usize = 8;
/// What an entry weighs in a node.
const ENTRY_BYTES: usize = 16;

pub(super) type Candidates = SmallVec<[Address; 2]>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Edit {
    Insert,
    Remove,
}

pub(super) struct Index {
    pub tree: Tree,
    waiting: BTreeMap<Key, Edit>,
    limits: Limits,
    pub has_met_damage: bool,
}

impl Index {
    pub(super) fn open(open: impl FnOnce(Contents, Limits) -> Tree, pool: Limits) -> Self {
        // In memory an entry takes several times its weight.
        let limits =
            Limits { node_bytes: pool.node_bytes.min(UNIT - 96), dirty_bytes: pool.dirty_bytes / 4, ..pool };
        Self { tree: open(Contents::Index, limits), waiting: BTreeMap::new(), limits, has_met_damage: false }
    }

    /// The blocks that have been listed under `handle` since the last flush.
    pub(super) fn recent(&self, handle: Handle) -> impl Iterator<Item = Address> {
        let inserted = self.waiting.range(handle.keys()).filter(|(_, edit)| **edit == Edit::Insert);
        inserted.map(|(key, _)| Address(key.kind)).take(MAX_CANDIDATES)
    }

    /// The blocks under `handle`, less those that damage hides.
    pub(super) fn find(&self, handle: Handle) -> Candidates {
        let stored = self.tree.range(handle.keys()).take(MAX_CANDIDATES).flatten();
        let stored = stored.filter(|item| !self.waiting.contains_key(&item.key));
        self.recent(handle).chain(stored.map(|item| Address(item.key.kind))).collect()
    }

    pub(super) fn replace(&mut self, old: Option<Key>, new: Option<Key>) {
        let edits = [(old, Edit::Remove), (new, Edit::Insert)].into_iter().filter(|_| old != new);
        for (key, edit) in edits.filter_map(|(key, edit)| Some((key?, edit))) {
            match self.waiting.entry(key) {
                Entry::Occupied(opposite) if *opposite.get() != edit => drop(opposite.remove()),
                entry => drop(entry.or_insert(edit)),
            }
        }
    }

    pub(super) fn is_over_budget(&self) -> bool {
        self.waiting.len() > self.limits.dirty_bytes / 4
    }

    /// About the most space that a flush could take, if the index then has `entries`.
    pub(super) fn flush_cost_bytes(&self, entries: u64) -> u64 {
        let edits = self.waiting.len() as u64;
        let per_leaf = (self.limits.node_bytes / 3 / ENTRY_BYTES).max(1) as u64;
        let nodes = (entries.saturating_add(edits) / per_leaf + 1).min(2 * edits);
        nodes * (UNIT * Contents::Index.copies()) as u64
    }

    /// A failure leaves the edits that were not applied waiting.
    pub(super) fn flush(&mut self, writer: &BlockWriter, birth: Txg) -> Result<Option<Pointer>> {
        while let Some((&key, &edit)) = self.waiting.first_key_value() {
            let applied = match edit {
                Edit::Insert => self.tree.put(key, &()),
                Edit::Remove => self.tree.remove_range(key..key.successor()),
            };
            match applied {
                Err(error) if error.is_damage() => self.has_met_damage = true,
                applied => applied?,
            }
            self.waiting.pop_first();
            if self.tree.is_over_budget() {
                flush_tree(&mut self.tree, writer, birth)?;
            }
        }
        flush_tree(&mut self.tree, writer, birth)
    }
}

/// Frees the nodes that a tree has replaced, and writes their successors.
pub(super) fn flush_tree(tree: &mut Tree, writer: &BlockWriter, birth: Txg) -> Result<Option<Pointer>> {
    for old in tree.take_changes().released {
        writer.free_unshared(&old.local.placement, old.birth())?;
    }
    tree.flush(writer, birth)
}
