//! Visiting every block of a stored tree, with or without its key.

use super::node::{NodeReader, Place};
use crate::block::read_block;
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::{Error, Result};

/// What to do about a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    Descend,
    Skip,
    /// End the walk, without calling [`Visitor::leave`] for the nodes above this one.
    Stop,
}

/// Sees a tree in key order, and each node after all that is beneath it.
pub(crate) trait Visitor {
    /// Decides about a node before it is read.
    fn enter(&mut self, pointer: &Pointer, place: &Place) -> Result<Flow>;

    /// A record that an entered leaf points to.
    fn record(&mut self, key: Key, pointer: &Pointer) -> Result<()>;

    /// Leaves an entered node. `block` is its verified stored bytes.
    fn leave(&mut self, pointer: &Pointer, block: &[u8]) -> Result<()>;

    /// An entered node cannot be read. The walk goes on if this succeeds.
    fn lost(&mut self, _pointer: &Pointer, _place: &Place, error: Error) -> Result<()> {
        Err(error)
    }
}

/// Walks the tree at `root`. Returns false if the visitor stopped it.
pub(crate) fn walk(reader: &NodeReader, root: &Pointer, visitor: &mut impl Visitor) -> Result<bool> {
    walk_from(reader, root, &Place::ROOT, visitor)
}

fn walk_from(
    reader: &NodeReader,
    pointer: &Pointer,
    place: &Place,
    visitor: &mut impl Visitor,
) -> Result<bool> {
    match visitor.enter(pointer, place)? {
        Flow::Descend => {}
        flow => return Ok(flow == Flow::Skip),
    }
    let read = read_block(reader.vdev(), &pointer.local)
        .and_then(|block| Ok((reader.decode(&block, pointer, place)?, block)));
    let (node, block) = match read {
        Ok(read) => read,
        Err(error) => return visitor.lost(pointer, place, error).map(|()| true),
    };
    for item in &node.items {
        if let Some(record) = item.value.pointer() {
            visitor.record(item.key, record)?;
        }
    }
    for (at, child) in node.children.iter().enumerate() {
        if !walk_from(reader, child.link.stored(), &node.place_of(at, place), visitor)? {
            return Ok(false);
        }
    }
    visitor.leave(pointer, &block).map(|()| true)
}
