//! Reading ranges of a tree.

use std::ops::Range;
use std::sync::Arc;

use super::Tree;
use super::node::{Item, Link, Node, Place};
use crate::Result;
use crate::format::node::Key;

/// The items of a range, in order. An unreadable node yields one error, and
/// then the items beyond it follow.
pub(crate) struct Cursor<'a> {
    tree: &'a Tree,
    range: Range<Key>,
    root: Option<&'a Link>,
    /// The nodes from the root down, each with the entry that comes next.
    path: Vec<(Arc<Node>, Place, usize)>,
}

impl Cursor<'_> {
    fn descend(&mut self, link: &Link, place: Place) -> Result<()> {
        let node = self.tree.nodes.load(link, &place)?;
        let next = match node.level {
            0 => node.position(self.range.start).unwrap_or_else(|at| at),
            _ => node.child_for(self.range.start),
        };
        self.path.push((node, place, next));
        Ok(())
    }

    fn advance(&mut self) -> Result<Option<Item>> {
        if let Some(root) = self.root.take() {
            self.descend(root, Place::ROOT)?;
        }
        while let Some((node, place, next)) = self.path.last_mut() {
            let at = *next;
            *next += 1;
            if at >= node.len() || node.key(at) >= self.range.end {
                self.path.pop();
            } else if node.level == 0 {
                return Ok(Some(node.items[at].clone()));
            } else {
                let (place, node) = (node.place_of(at, place), node.clone());
                self.descend(&node.children[at].link, place)?;
            }
        }
        Ok(None)
    }
}

impl Iterator for Cursor<'_> {
    type Item = Result<Item>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().transpose()
    }
}

impl Tree {
    pub(crate) fn range(&self, range: Range<Key>) -> Cursor<'_> {
        Cursor { tree: self, root: self.root.as_ref().filter(|_| !range.is_empty()), range, path: Vec::new() }
    }

    pub(crate) fn first(&self, range: Range<Key>) -> Result<Option<Item>> {
        self.range(range).advance()
    }

    pub(crate) fn last(&self, range: Range<Key>) -> Result<Option<Item>> {
        let Some(root) = &self.root else { return Ok(None) };
        let mut place = Place::ROOT;
        let mut node = self.nodes.load(root, &place)?;
        while node.level > 0 {
            let Some(at) = node.children.partition_point(|child| child.key < range.end).checked_sub(1) else {
                return Ok(None);
            };
            place = node.place_of(at, &place);
            node = self.nodes.load(&node.children[at].link, &place)?;
        }
        let before = &node.items[..node.items.partition_point(|item| item.key < range.end)];
        Ok(before.last().filter(|item| item.key >= range.start).cloned())
    }
}
