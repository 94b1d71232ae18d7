//! Nodes in memory, and reading them.

use std::sync::Arc;

use crate::block::{decompress, read_block};
use crate::crypto::{Envelope, Seal};
use crate::device::Vdev;
use crate::format::node::{Key, StoredNode, take_value};
use crate::format::pointer::Pointer;
use crate::format::wire::{Decoded, ensure};
use crate::format::{Malformed, Wire};
use crate::{Fault, Result};

/// Roughly what a key and a pointer take when stored.
const KEY_WEIGHT: usize = 16;
const POINTER_WEIGHT: usize = 80;
pub(super) const CHILD_WEIGHT: usize = KEY_WEIGHT + POINTER_WEIGHT + 16;

/// What a key maps to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    /// Sealed inside the leaf.
    Bytes(Box<[u8]>),
    /// A record in a block of its own.
    Record(Box<Pointer>),
}

impl Value {
    pub(crate) fn bytes(&self) -> Decoded<&[u8]> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Record(_) => Err(Malformed("item")),
        }
    }

    pub(crate) fn decode<T: Wire>(&self) -> Result<T> {
        Ok(T::decode(self.bytes()?)?)
    }

    pub(crate) fn pointer(&self) -> Option<&Pointer> {
        match self {
            Self::Bytes(_) => None,
            Self::Record(pointer) => Some(pointer),
        }
    }

    /// Its length as a file's record.
    pub(crate) fn record_bytes(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Record(pointer) => pointer.portable.logical_bytes as usize,
        }
    }

    /// The space that it takes outside its leaf.
    pub(crate) fn allocated_bytes(&self) -> u64 {
        self.pointer().map_or(0, |pointer| pointer.usage().allocated)
    }

    pub(super) fn weight(&self) -> usize {
        KEY_WEIGHT + self.bytes().map_or(POINTER_WEIGHT, <[u8]>::len)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Item {
    pub key: Key,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub(super) enum Link {
    Stored(Box<Pointer>),
    Dirty(Arc<Node>),
}

#[derive(Clone, Debug)]
pub(super) struct Child {
    pub key: Key,
    pub link: Link,
}

/// A leaf has only items, and a branch only children.
#[derive(Clone, Debug, Default)]
pub(super) struct Node {
    pub level: u32,
    pub items: Vec<Item>,
    pub children: Vec<Child>,
    /// The sum of its entries' weights.
    pub weight: usize,
}

impl Node {
    pub(super) fn len(&self) -> usize {
        self.items.len() + self.children.len()
    }

    pub(super) fn key(&self, at: usize) -> Key {
        if self.level == 0 { self.items[at].key } else { self.children[at].key }
    }

    pub(super) fn first_key(&self) -> Key {
        self.key(0)
    }

    pub(super) fn weight_at(&self, at: usize) -> usize {
        if self.level == 0 { self.items[at].value.weight() } else { CHILD_WEIGHT }
    }

    /// Where `key` is, or belongs, in a leaf.
    pub(super) fn position(&self, key: Key) -> std::result::Result<usize, usize> {
        self.items.binary_search_by_key(&key, |item| item.key)
    }

    /// The child of a branch that holds, or would hold, `key`.
    pub(super) fn child_for(&self, key: Key) -> usize {
        self.children.partition_point(|child| child.key <= key).saturating_sub(1)
    }

    pub(super) fn place_of(&self, at: usize, own: &Place) -> Place {
        own.child(self.level, self.children[at].key, self.children.get(at + 1).map(|next| next.key))
    }
}

/// Where a node stands in its tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    /// `None` for a root, which has no parent to say what its level and first key must be.
    pub level: Option<u32>,
    pub first: Key,
    /// Every key beneath the node is less than this.
    pub end: Key,
}

impl Place {
    pub(crate) const ROOT: Self = Self { level: None, first: Key::MIN, end: Key::MAX };

    /// The place of a child of the branch at this place, which has `level`.
    pub(crate) fn child(&self, level: u32, first: Key, next: Option<Key>) -> Self {
        Self { level: Some(level - 1), first, end: next.unwrap_or(self.end) }
    }

    /// Checks that a node with this level, first key and last key belongs here.
    pub(crate) fn admits(&self, level: u32, first: Key, last: Key) -> Decoded<()> {
        let fits = self.level.is_none_or(|expected| level == expected && first == self.first);
        ensure(fits && last < self.end, "tree structure")
    }

    pub(super) fn check(&self, node: &Node) -> Decoded<()> {
        self.admits(node.level, node.first_key(), node.key(node.len() - 1))
    }
}

/// Reads the nodes of one tree, with or without its key.
#[derive(Clone)]
pub(crate) struct NodeReader {
    vdev: Arc<Vdev>,
    seal: Option<Seal>,
}

impl NodeReader {
    /// Without a seal the reader authenticates nothing, and every value but a pointer reads as empty.
    pub(crate) fn new(vdev: Arc<Vdev>, seal: Option<Seal>) -> Self {
        Self { vdev, seal }
    }

    pub(crate) fn vdev(&self) -> &Arc<Vdev> {
        &self.vdev
    }

    pub(super) fn read(&self, pointer: &Pointer, place: &Place) -> Result<Node> {
        self.decode(&read_block(&self.vdev, &pointer.local)?, pointer, place)
    }

    /// Decodes a node's verified block.
    pub(super) fn decode(&self, block: &[u8], pointer: &Pointer, place: &Place) -> Result<Node> {
        self.open(block, pointer, place).map_err(|fault| self.vdev.damaged(fault, &pointer.local.placement))
    }

    fn open(&self, block: &[u8], pointer: &Pointer, place: &Place) -> Result<Node, Fault> {
        let stored = StoredNode::decode(block, &pointer.portable)?;
        let payload = self.seal.as_ref().map(|seal| open_payload(seal, &stored, pointer)).transpose()?;
        let mut values = payload.as_deref();

        let mut node = Node { level: stored.level, ..Node::default() };
        for (key, pointer) in stored.entries {
            match (pointer, &mut values) {
                (Some(pointer), _) if node.level > 0 => {
                    node.children.push(Child { key, link: Link::Stored(pointer) })
                }
                (Some(pointer), _) => node.items.push(Item { key, value: Value::Record(pointer) }),
                (None, Some(values)) => {
                    node.items.push(Item { key, value: Value::Bytes(take_value(values)?.into()) })
                }
                (None, None) => node.items.push(Item { key, value: Value::Bytes(Box::default()) }),
            }
            node.weight += node.weight_at(node.len() - 1);
        }
        ensure(values.is_none_or(<[u8]>::is_empty), "node values")?;
        place.check(&node)?;
        Ok(node)
    }
}

fn open_payload(seal: &Seal, stored: &StoredNode<'_>, pointer: &Pointer) -> Result<Vec<u8>, Fault> {
    let (mut payload, mut portable) = (stored.payload.to_vec(), pointer.portable.clone());
    if !seal.open(&mut [Envelope {
        portable: &mut portable,
        associated: stored.shape,
        payload: &mut payload,
    }])[0]
    {
        return Err(Fault::Authentication);
    }
    let mut values = vec![0; portable.logical_bytes as usize];
    decompress(portable.codec, &payload, &mut values)?;
    Ok(values)
}
