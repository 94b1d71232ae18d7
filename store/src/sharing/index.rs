//! The dedup index, which finds a counted block by a hash of its contents.
//!
//! Hashes scatter, so each edit rewrites a leaf. To keep that cheap, an index entry is a bare key, a leaf is
//! one unit, and edits wait in memory to be applied in order.

use std::collections::BTreeSet;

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

pub(super) struct Index {
    pub tree: Tree,
    inserted: BTreeSet<Key>,
    /// The handles and addresses of stored keys that are to go, before `inserted` are added. Nothing looks
    /// them up, so they take little memory, and freeing millions of records rewrites the index only a few times.
    removed: Vec<(u64, u64)>,
    limits: Limits,
    pub has_met_damage: bool,
}

impl Index {
    pub(super) fn open(open: impl FnOnce(Contents, Limits) -> Tree, pool: Limits) -> Self {
        // In memory an entry takes several times its weight.
        let limits =
            Limits { node_bytes: pool.node_bytes.min(UNIT - 96), dirty_bytes: pool.dirty_bytes / 4, ..pool };
        Self {
            tree: open(Contents::Index, limits),
            inserted: BTreeSet::new(),
            removed: Vec::new(),
            limits,
            has_met_damage: false,
        }
    }

    /// The blocks that have been listed under `handle` since the last flush.
    pub(super) fn recent(&self, handle: Handle) -> impl Iterator<Item = Address> {
        self.inserted.range(handle.keys()).map(|key| Address(key.kind)).take(MAX_CANDIDATES)
    }

    /// The blocks under `handle`, less those that damage hides. Some may have been freed since the last flush.
    pub(super) fn find(&self, handle: Handle) -> Candidates {
        let stored = self.tree.range(handle.keys()).take(MAX_CANDIDATES).flatten();
        let stored = stored.filter(|item| !self.inserted.contains(&item.key));
        self.recent(handle).chain(stored.map(|item| Address(item.key.kind))).collect()
    }

    pub(super) fn replace(&mut self, old: Option<Key>, new: Option<Key>) {
        if old != new {
            self.removed
                .extend(old.filter(|key| !self.inserted.remove(key)).map(|key| (key.object, key.kind)));
            self.inserted.extend(new);
        }
    }

    pub(super) fn is_over_budget(&self) -> bool {
        4 * self.inserted.len() + self.removed.len() * 2 / 3 > self.limits.dirty_bytes
    }

    /// About the most space that a flush could take, if the index then has `entries`.
    pub(super) fn flush_cost_bytes(&self, entries: u64) -> u64 {
        let edits = (self.inserted.len() + self.removed.len()) as u64;
        let per_leaf = (self.limits.node_bytes / 3 / ENTRY_BYTES).max(1) as u64;
        let nodes = (entries.saturating_add(edits) / per_leaf + 1).min(2 * edits);
        nodes * (UNIT * Contents::Index.copies().count()) as u64
    }

    /// A failure leaves the edits that were not applied waiting.
    pub(super) fn flush(&mut self, writer: &BlockWriter, birth: Txg) -> Result<Option<Pointer>> {
        self.removed.sort_unstable_by(|a, b| b.cmp(a));
        loop {
            let removal = self.removed.last().map(|&(handle, address)| Key::new(handle, address, 0));
            let insertion = self.inserted.first().copied().filter(|&key| removal.is_none_or(|it| key < it));
            let applied = match (insertion, removal) {
                (Some(key), _) => self.tree.put(key, &()),
                (None, Some(key)) => self.tree.remove_range(key..key.successor()),
                (None, None) => break,
            };
            match applied {
                Err(error) if error.is_damage() => self.has_met_damage = true,
                applied => applied?,
            }
            if insertion.is_some() {
                self.inserted.pop_first();
            } else {
                self.removed.pop();
            }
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
