//! Finding, in the base snapshot, the pointers that an increment leaves out.

use std::sync::Arc;

use crate::Result;
use crate::block::read_block;
use crate::device::Vdev;
use crate::format::Malformed;
use crate::format::node::{Key, StoredNode};
use crate::format::pointer::Pointer;
use crate::tree::Place;

struct Node {
    pointer: Pointer,
    place: Place,
    level: u32,
    entries: Vec<(Key, Option<Box<Pointer>>)>,
}

impl Node {
    fn child(&self, at: usize) -> Result<(Pointer, Place)> {
        let (key, pointer) = &self.entries[at];
        let place = self.place.child(self.level, *key, self.entries.get(at + 1).map(|(next, _)| *next));
        Ok((pointer.as_deref().ok_or(Malformed("branch entry"))?.clone(), place))
    }

    /// The position of the node's last key that is not after `key`.
    fn entry_for(&self, key: Key) -> usize {
        self.entries.partition_point(|(first, _)| *first <= key).saturating_sub(1)
    }
}

pub(super) struct BaseTree {
    vdev: Arc<Vdev>,
    root: Pointer,
    /// The node that was last read at each depth. Lookups mostly ascend, so these are asked for again.
    path: Vec<Node>,
}

impl BaseTree {
    pub(super) fn new(vdev: Arc<Vdev>, root: Pointer) -> Self {
        Self { vdev, root, path: Vec::new() }
    }

    /// The node on the way to `key` that has `level`, or the root if that is lower.
    fn descend(&mut self, level: u32, key: Key) -> Result<&Node> {
        let (mut pointer, mut place, mut depth) = (self.root.clone(), Place::ROOT, 0);
        loop {
            if self.path.get(depth).is_none_or(|node| node.pointer != pointer) {
                let block = read_block(&self.vdev, &pointer.local)?;
                let StoredNode { level, entries, .. } = StoredNode::decode(&block, &pointer.portable)?;
                place.admits(level, entries[0].0, entries[entries.len() - 1].0)?;
                self.path.truncate(depth);
                self.path.push(Node { pointer, place, level, entries });
            }
            let node = &self.path[depth];
            if node.level <= level {
                return Ok(&self.path[depth]);
            }
            (pointer, place) = node.child(node.entry_for(key))?;
            depth += 1;
        }
    }

    pub(super) fn record(&mut self, key: Key) -> Result<Option<Pointer>> {
        let leaf = self.descend(0, key)?;
        let (found, pointer) = &leaf.entries[leaf.entry_for(key)];
        Ok(pointer.as_deref().filter(|_| *found == key).cloned())
    }

    /// The pointer to the node that has `level` and starts at `first`, and a key above
    /// all that are beneath it.
    pub(super) fn node(&mut self, level: u32, first: Key) -> Result<Option<(Pointer, Key)>> {
        let above = self.descend(level.saturating_add(1), first)?;
        let at = above.entry_for(first);
        if above.entries[at].0 != first {
            Ok(None)
        } else if above.level > level {
            above.child(at).map(|(pointer, place)| Some((pointer, place.end)))
        } else {
            Ok((above.level == level && at == 0).then(|| (above.pointer.clone(), Key::MAX)))
        }
    }

    /// The greatest key of the node that comes just before the one that starts at `end`.
    pub(super) fn last_before(&mut self, end: Key) -> Result<Key> {
        let leaf = self.descend(0, predecessor(end))?;
        Ok(leaf.entries[leaf.entries.len() - 1].0)
    }
}

/// The greatest key that is less.
pub(super) fn predecessor(key: Key) -> Key {
    match (key.index.checked_sub(1), key.kind.checked_sub(1)) {
        (Some(index), _) => key.at(index),
        (_, Some(kind)) => Key::new(key.object, kind, u64::MAX),
        _ => Key::new(key.object.saturating_sub(1), u64::MAX, u64::MAX),
    }
}
