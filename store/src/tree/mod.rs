//! The copy-on-write B+tree.
//!
//! Invariants: keys ascend strictly; a branch holds the exact first key of each
//! child; all leaves are at level 0; no node is empty. Loading checks each node
//! against its place, so hostile bytes cannot make a walk loop or repeat.
//!
//! Changing a tree only reads. Changed nodes stay in memory until
//! [`Tree::flush`], and the references gained and lost gather in [`Changes`]
//! for the owner to account for.

mod cache;
mod cursor;
mod diff;
mod edit;
mod flush;
mod miss;
mod named;
mod node;
#[cfg(test)]
mod tests;
mod walk;

use std::sync::Arc;

pub(crate) use cache::NodeCache;
pub(crate) use diff::{Difference, Side, diff, diff_from, diff_past_damage};
pub(crate) use edit::Lost;
pub(crate) use miss::{has_missed, start_changing, without_reads};
#[cfg(test)]
pub(crate) use named::HASH_MASK;
pub(crate) use named::{Named, Names};
pub(crate) use node::{Item, NodeReader, Place, Value};
pub(crate) use walk::{Flow, Visitor, walk};

use self::miss::Miss;
use self::node::{Link, Node};
use crate::block::{Contents, Encoding};
use crate::device::Vdev;
use crate::format::ids::Txg;
use crate::format::node::Key;
use crate::format::pointer::{Pointer, Usage};
use crate::format::{UNIT, Wire};
use crate::{Error, Result};

/// The sizes that a tree works with. None of them is part of the format.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// A node larger than this splits.
    pub node_bytes: usize,
    /// With more changed bytes than this in memory, the owner should flush.
    pub dirty_bytes: usize,
    /// Unchanged nodes are cached up to about this.
    pub cache_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { node_bytes: 32 << 10, dirty_bytes: 8 << 20, cache_bytes: 4 << 20 }
    }
}

/// The references, to nodes and records alike, that a tree has gained and lost.
#[derive(Debug, Default)]
pub(crate) struct Changes {
    pub born: Usage,
    pub released: Vec<Pointer>,
    /// How many of `released` [`Tree::take_short_lived`] has looked at.
    long_lived: usize,
    /// True if an unreadable node was released. The references in it are then missing from `released`.
    pub dropped_unseen: bool,
}

pub(crate) struct Tree {
    nodes: Nodes,
    root: Option<Link>,
    edits: u64,
    /// The keys that have been set or removed singly, while a caller is collecting them for a journal.
    watched: Option<Vec<Key>>,
}

/// All of a tree but its root, so that an edit can borrow the two apart.
struct Nodes {
    reader: NodeReader,
    encoding: Encoding,
    contents: Contents,
    limits: Limits,
    cache: NodeCache,
    changes: Changes,
    dirty_bytes: usize,
    dirty_nodes: usize,
}

impl Nodes {
    fn load(&self, link: &Link, place: &Place) -> Result<Arc<Node>> {
        let pointer = match link {
            Link::Dirty(node) => return Ok(node.clone()),
            Link::Stored(pointer) => pointer,
        };
        if let Some(node) = self.cache.get(pointer) {
            place.check(&node)?;
            return Ok(node);
        }
        let (reader, cache) = (&self.reader, &self.cache);
        let miss = || Miss {
            reader: reader.clone(),
            cache: cache.clone(),
            pointer: (**pointer).clone(),
            place: *place,
        };
        if miss::is_put_off(miss) {
            return Err(Error::Interrupted);
        }
        let node = Arc::new(self.reader.read(pointer, place)?);
        self.cache.insert(pointer, node.clone());
        Ok(node)
    }
}

impl Tree {
    pub(crate) fn open(
        vdev: Arc<Vdev>,
        root: Option<Pointer>,
        encoding: Encoding,
        contents: Contents,
        limits: Limits,
    ) -> Self {
        let nodes = Nodes {
            reader: NodeReader::new(vdev, Some(encoding.seal.clone())),
            encoding,
            contents,
            limits,
            cache: NodeCache::new(limits.cache_bytes),
            changes: Changes::default(),
            dirty_bytes: 0,
            dirty_nodes: 0,
        };
        Self { nodes, root: root.map(|pointer| Link::Stored(Box::new(pointer))), edits: 0, watched: None }
    }

    pub(crate) fn vdev(&self) -> &Arc<Vdev> {
        self.nodes.reader.vdev()
    }

    pub(crate) fn encoding(&self) -> &Encoding {
        &self.nodes.encoding
    }

    pub(crate) fn get(&self, key: Key) -> Result<Option<Value>> {
        let Some(root) = &self.root else { return Ok(None) };
        let mut place = Place::ROOT;
        let mut node = self.nodes.load(root, &place)?;
        while node.level > 0 {
            if key < node.first_key() {
                return Ok(None);
            }
            let at = node.child_for(key);
            place = node.place_of(at, &place);
            node = self.nodes.load(&node.children[at].link, &place)?;
        }
        Ok(node.position(key).ok().map(|at| node.items[at].value.clone()))
    }

    /// The value at `key`, decoded.
    pub(crate) fn get_as<T: Wire>(&self, key: Key) -> Result<Option<T>> {
        self.get(key)?.map(|value| value.decode()).transpose()
    }

    /// Sets `key` to the encoding of `value`.
    pub(crate) fn put(&mut self, key: Key, value: &impl Wire) -> Result<()> {
        self.insert(key, Value::Bytes(value.encode().into())).map(drop)
    }

    /// Rises with every edit, so a caller can tell whether a failed operation changed anything.
    pub(crate) fn edits(&self) -> u64 {
        self.edits
    }

    pub(crate) fn watch(&mut self) {
        self.watched = Some(Vec::new());
    }

    /// Stops watching, and returns each key that [`Self::insert`] or [`Self::remove`] has changed.
    pub(crate) fn take_watched(&mut self) -> Vec<Key> {
        let mut keys = self.watched.take().unwrap_or_default();
        keys.sort_unstable();
        keys.dedup();
        keys
    }

    /// Changes how new blocks are stored, and the memory that it may take. The key must stay the same.
    pub(crate) fn reconfigure(&mut self, encoding: Encoding, limits: Limits) {
        (self.nodes.encoding, self.nodes.limits) = (encoding, limits);
    }

    /// Has it keep its unchanged nodes in a cache that other trees use too.
    pub(crate) fn use_cache(&mut self, cache: NodeCache) {
        self.nodes.cache = cache;
    }

    /// A copy that shares its nodes, to try changes on. It must never be flushed.
    pub(crate) fn fork(&self) -> Self {
        let nodes = Nodes {
            reader: self.nodes.reader.clone(),
            encoding: self.nodes.encoding.clone(),
            cache: self.nodes.cache.clone(),
            changes: Changes::default(),
            ..self.nodes
        };
        Self { nodes, root: self.root.clone(), edits: 0, watched: None }
    }

    pub(crate) fn changes(&self) -> &Changes {
        &self.nodes.changes
    }

    /// Removes and returns the released references that were born in `first` or later.
    pub(crate) fn take_short_lived(&mut self, first: Txg) -> Vec<Pointer> {
        let Changes { born, released, long_lived, .. } = &mut self.nodes.changes;
        let lost: Vec<_> = released.extract_if(*long_lived.., |pointer| pointer.birth() >= first).collect();
        lost.iter().for_each(|pointer| *born -= pointer.usage());
        *long_lived = released.len();
        lost
    }

    /// The memory that its changed nodes take, in stored bytes.
    pub(crate) fn dirty_bytes(&self) -> usize {
        self.nodes.dirty_bytes
    }

    pub(crate) fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.nodes.changes)
    }

    pub(crate) fn is_over_budget(&self) -> bool {
        let released_bytes = self.nodes.changes.released.len() * size_of::<Pointer>();
        self.nodes.dirty_bytes + released_bytes / 2 > self.nodes.limits.dirty_bytes
    }

    /// About the most space that a flush could take now.
    pub(crate) fn flush_cost_bytes(&self) -> u64 {
        let one_copy = self.nodes.dirty_bytes + self.nodes.dirty_nodes * UNIT;
        self.nodes.contents.copies().max(self.encoding().copies).of(one_copy as u64)
    }
}
