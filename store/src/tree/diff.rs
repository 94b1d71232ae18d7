//! Comparing two stored trees, in time that follows their difference.

use std::cmp::{Ordering, Reverse};

use super::node::{Item, NodeReader, Place};
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::{Error, Result};

/// One of the two trees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Old,
    New,
}

/// Something that only one of the trees has. A changed item is one from each
/// side, old first. Items come in key order.
#[derive(Debug)]
pub(crate) enum Difference<'a> {
    Node(&'a Pointer),
    Item(&'a Item),
}

impl Difference<'_> {
    /// The reference that it holds, if any.
    pub(crate) fn pointer(&self) -> Option<&Pointer> {
        match self {
            Self::Node(pointer) => Some(pointer),
            Self::Item(item) => item.value.pointer(),
        }
    }
}

enum Entry {
    Node(Box<Pointer>, Place),
    Item(Item),
}

impl Entry {
    /// The order in which the two trees' nodes and items are compared. A parent holds each node's exact first
    /// key, so a node that sorts before everything left in the other tree cannot be in that tree.
    fn rank(&self) -> (Key, Reverse<Option<u32>>) {
        match self {
            Self::Node(_, place) => (place.first, Reverse(place.level)),
            Self::Item(item) => (item.key, Reverse(None)),
        }
    }

    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Node(own, _), Self::Node(other, _)) => own == other,
            (Self::Item(own), Self::Item(other)) => own == other,
            _ => false,
        }
    }
}

/// Reports every node and item that is in just one of two trees.
pub(crate) fn diff(
    reader: &NodeReader,
    old: Option<&Pointer>,
    new: Option<&Pointer>,
    mut report: impl FnMut(Side, Difference<'_>) -> Result<()>,
) -> Result<()> {
    diff_past_damage(reader, old, new, |side, difference, error| {
        error.map_or_else(|| report(side, difference), Err)
    })
}

/// Like [`diff`], and reports a node that cannot be read with its error. What
/// the other tree shares with such a node is then reported as a difference.
pub(crate) fn diff_past_damage(
    reader: &NodeReader,
    old: Option<&Pointer>,
    new: Option<&Pointer>,
    mut report: impl FnMut(Side, Difference<'_>, Option<Error>) -> Result<()>,
) -> Result<()> {
    compare(reader, old, new, Key::MIN, |side, difference, error| {
        report(side, difference, error).map(|()| true)
    })
}

/// Like [`diff`], from a key on, and for as long as `report` returns true.
pub(crate) fn diff_from(
    reader: &NodeReader,
    old: Option<&Pointer>,
    new: Option<&Pointer>,
    from: Key,
    mut report: impl FnMut(Side, Difference<'_>) -> Result<bool>,
) -> Result<()> {
    compare(reader, old, new, from, |side, difference, error| {
        error.map_or_else(|| report(side, difference), Err)
    })
}

fn compare(
    reader: &NodeReader,
    old: Option<&Pointer>,
    new: Option<&Pointer>,
    from: Key,
    mut report: impl FnMut(Side, Difference<'_>, Option<Error>) -> Result<bool>,
) -> Result<()> {
    if old == new {
        return Ok(());
    }
    // Each stack holds what is left of its tree, with the least entry on top.
    let mut stack_of = |side, root: Option<&Pointer>| -> Result<Vec<Entry>> {
        let Some(root) = root else { return Ok(Vec::new()) };
        let node = match reader.read(root, &Place::ROOT) {
            Ok(node) => node,
            Err(error) => return report(side, Difference::Node(root), Some(error)).map(|_| Vec::new()),
        };
        let place = Place { level: Some(node.level), first: node.first_key(), end: Key::MAX };
        Ok(vec![Entry::Node(Box::new(root.clone()), place)])
    };
    let (mut old, mut new) = (stack_of(Side::Old, old)?, stack_of(Side::New, new)?);
    loop {
        let (side, stack) = match (old.last(), new.last()) {
            (None, None) => return Ok(()),
            (Some(a), Some(b)) if a.is_same(b) => {
                old.pop();
                new.pop();
                continue;
            }
            (Some(a), Some(b)) if a.rank().cmp(&b.rank()) == Ordering::Greater => (Side::New, &mut new),
            (Some(_), _) => (Side::Old, &mut old),
            (None, Some(_)) => (Side::New, &mut new),
        };
        let goes_on = match stack.pop() {
            Some(Entry::Node(pointer, place)) if place.end > from => match reader.read(&pointer, &place) {
                Ok(node) => {
                    let child = |at: usize| {
                        Entry::Node(
                            Box::new(node.children[at].link.stored().clone()),
                            node.place_of(at, &place),
                        )
                    };
                    stack.extend((0..node.children.len()).rev().map(child));
                    stack.extend(node.items.into_iter().rev().map(Entry::Item));
                    report(side, Difference::Node(&pointer), None)?
                }
                Err(error) => report(side, Difference::Node(&pointer), Some(error))?,
            },
            Some(Entry::Item(item)) if item.key >= from => report(side, Difference::Item(&item), None)?,
            _ => true,
        };
        if !goes_on {
            return Ok(());
        }
    }
}
