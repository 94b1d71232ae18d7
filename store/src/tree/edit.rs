//! Inserting into and removing from a tree.
//!
//! An edit reads its whole path before it changes a key, so one that fails
//! leaves the items as they were.

use std::ops::Range;
use std::sync::Arc;

use super::miss::start_changing;
use super::node::{CHILD_WEIGHT, Child, Item, Link, Node, Place, Value};
use super::{Nodes, Tree};
use crate::Result;
use crate::format::node::Key;

/// What a removal does about a node that cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lost {
    Fail,
    /// Drops the node if the range covers all of it. Otherwise the node stays, because its other keys must go
    /// on reading as damaged, not as absent.
    Pass,
}

/// The outcome of one bounded step of a removal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Removal {
    /// Where the next step starts, unless the range is done.
    pub resume: Option<Key>,
    pub met_damage: bool,
}

impl Tree {
    /// Sets `key`, and returns what it held.
    pub(crate) fn insert(&mut self, key: Key, value: Value) -> Result<Option<Value>> {
        start_changing()?;
        let nodes = &mut self.nodes;
        let root = self.root.get_or_insert_with(|| nodes.adopt(Node::default()));
        let (old, split) = nodes.insert(root, &Place::ROOT, Item { key, value })?;
        self.edits += 1;
        self.watched.iter_mut().for_each(|keys| keys.push(key));
        if let (Some(right), Link::Dirty(left)) = (split, &*root) {
            let (level, key) = (left.level + 1, left.first_key());
            let children = vec![Child { key, link: root.clone() }, right];
            nodes.dirty_bytes += 2 * CHILD_WEIGHT;
            *root = nodes.adopt(Node { level, children, items: Vec::new(), weight: 2 * CHILD_WEIGHT });
        }
        Ok(old)
    }

    /// Removes `key`, and returns what it held.
    pub(crate) fn remove(&mut self, key: Key) -> Result<Option<Value>> {
        let old = self.get(key)?;
        if old.is_some() {
            self.remove_step(key..key.successor(), Lost::Fail)?;
            self.watched.iter_mut().for_each(|keys| keys.push(key));
        }
        Ok(old)
    }

    /// Removes a range that is known to be small.
    pub(crate) fn remove_range(&mut self, mut range: Range<Key>) -> Result<()> {
        while let Some(resume) = self.remove_step(range.clone(), Lost::Fail)?.resume {
            range.start = resume;
        }
        Ok(())
    }

    /// Removes the part of `range` that one leaf holds.
    pub(crate) fn remove_step(&mut self, range: Range<Key>, lost: Lost) -> Result<Removal> {
        let mut removal = Removal { resume: None, met_damage: false };
        let Some(root) = &self.root else { return Ok(removal) };

        // Look before dirtying anything: the leaf may hold nothing of the range.
        let (mut place, mut path) = (Place::ROOT, Vec::new());
        let mut node = self.nodes.load(root, &place)?;
        let has_work = loop {
            if node.level == 0 {
                let at = node.position(range.start).unwrap_or_else(|at| at);
                break node.items.get(at).is_some_and(|item| item.key < range.end);
            }
            let at = node.child_for(range.start);
            place = node.place_of(at, &place);
            path.push(at);
            if place.first >= range.end {
                break false;
            }
            node = match self.nodes.load(&node.children[at].link, &place) {
                Err(error) if error.is_damage() && lost == Lost::Pass => {
                    removal.met_damage = true;
                    break range.start <= place.first && place.end <= range.end;
                }
                loaded => loaded?,
            };
        };
        drop(node);
        removal.resume = Some(place.end).filter(|end| *end < range.end);
        if has_work && let Some(root) = &mut self.root {
            start_changing()?;
            self.nodes.remove(root, &Place::ROOT, &path, &range, removal.met_damage)?;
            self.edits += 1;
            self.shrink_root();
        }
        Ok(removal)
    }

    fn shrink_root(&mut self) {
        while let Some(Link::Dirty(root)) = &self.root
            && (root.len() == 0 || root.children.len() == 1)
        {
            self.nodes.dirty_bytes -= root.weight;
            self.nodes.dirty_nodes -= 1;
            self.root = root.children.first().map(|only| only.link.clone());
        }
    }
}

impl Nodes {
    /// Links a new node, whose entries are already counted as dirty.
    fn adopt(&mut self, node: Node) -> Link {
        self.dirty_nodes += 1;
        Link::Dirty(Arc::new(node))
    }

    /// The node behind `link`, made changeable. Its stored version is released.
    fn dirty<'a>(&mut self, link: &'a mut Link, place: &Place) -> Result<&'a mut Node> {
        if let Link::Stored(pointer) = &*link {
            let node = self.load(link, place)?;
            self.cache.remove(pointer);
            self.changes.released.push((**pointer).clone());
            self.dirty_bytes += node.weight;
            self.dirty_nodes += 1;
            *link = Link::Dirty(node);
        }
        match link {
            Link::Dirty(node) => Ok(Arc::make_mut(node)),
            Link::Stored(_) => unreachable!("it was just replaced"),
        }
    }

    fn gain(&mut self, node: &mut Node, weight: usize) {
        node.weight += weight;
        self.dirty_bytes += weight;
    }

    fn lose(&mut self, node: &mut Node, weight: usize) {
        node.weight -= weight;
        self.dirty_bytes -= weight;
    }

    /// Returns the old value, and the new right half if the node split.
    fn insert(
        &mut self,
        link: &mut Link,
        place: &Place,
        item: Item,
    ) -> Result<(Option<Value>, Option<Child>)> {
        let node = self.dirty(link, place)?;
        let (old, at);
        if node.level == 0 {
            self.gain(node, item.value.weight());
            self.changes.born += item.value.pointer().map(|pointer| pointer.usage()).unwrap_or_default();
            (old, at) = match node.position(item.key) {
                Ok(at) => (Some(std::mem::replace(&mut node.items[at], item).value), at),
                Err(at) => {
                    node.items.insert(at, item);
                    (None, at)
                }
            };
            if let Some(old) = &old {
                self.lose(node, old.weight());
                self.changes.released.extend(old.pointer().cloned());
            }
        } else {
            let (key, below) = (item.key, node.child_for(item.key));
            let place = node.place_of(below, place);
            let child = &mut node.children[below];
            let split;
            (old, split) = self.insert(&mut child.link, &place, item)?;
            child.key = child.key.min(key);
            at = below + 1;
            if let Some(right) = split {
                node.children.insert(at, right);
                self.gain(node, CHILD_WEIGHT);
            }
        }
        Ok((old, self.split(node, at)))
    }

    /// Splits an overfull node whose entry `at` is new.
    fn split(&mut self, node: &mut Node, at: usize) -> Option<Child> {
        if node.weight <= self.limits.node_bytes || node.len() < 2 {
            return None;
        }
        // After an append the left node stays full, since more appends are likely. Otherwise the
        // halves are of equal weight.
        let (mut from, mut weight) = (node.len() - 1, node.weight_at(node.len() - 1));
        while at < node.len() - 1 && from > 1 && 2 * weight < node.weight {
            from -= 1;
            weight += node.weight_at(from);
        }
        let mut right = Node { level: node.level, weight, ..Node::default() };
        match node.level {
            0 => right.items = node.items.split_off(from),
            _ => right.children = node.children.split_off(from),
        }
        node.items.shrink_to_fit();
        node.weight -= weight;
        Some(Child { key: right.first_key(), link: self.adopt(right) })
    }

    /// Follows `path`, and removes the items in `range` from the leaf at its
    /// end, or with `drop_lost` the unreadable node there.
    fn remove(
        &mut self,
        link: &mut Link,
        place: &Place,
        path: &[usize],
        range: &Range<Key>,
        drop_lost: bool,
    ) -> Result<()> {
        let node = self.dirty(link, place)?;
        let Some((&at, deeper)) = path.split_first() else {
            let [start, end] = [range.start, range.end].map(|key| node.position(key).unwrap_or_else(|at| at));
            let mut weight = 0;
            for Item { value, .. } in node.items.drain(start..end) {
                weight += value.weight();
                self.changes.released.extend(value.pointer().cloned());
            }
            self.lose(node, weight);
            return Ok(());
        };
        if !(drop_lost && deeper.is_empty()) {
            let below = node.place_of(at, place);
            self.remove(&mut node.children[at].link, &below, deeper, range, drop_lost)?;
        }
        match &node.children[at].link {
            Link::Dirty(child) if child.len() > 0 => {
                node.children[at].key = child.first_key();
                // Merging would be wasted if the rest of the range is about to empty
                // this child or its neighbour.
                if node.place_of(at, place).end >= range.end {
                    self.merge(node, at, place);
                }
                return Ok(());
            }
            Link::Dirty(_) => self.dirty_nodes -= 1,
            Link::Stored(lost) => {
                self.changes.released.push((**lost).clone());
                self.changes.dropped_unseen = true;
            }
        }
        node.children.remove(at);
        self.lose(node, CHILD_WEIGHT);
        Ok(())
    }

    /// Joins a light child with a neighbour, if one can be read and both fit in a node.
    fn merge(&mut self, node: &mut Node, at: usize, place: &Place) {
        let weight = |at: usize| {
            let child = self.load(&node.children.get(at)?.link, &node.place_of(at, place));
            child.ok().map(|child| child.weight)
        };
        let Some(own) = weight(at).filter(|&own| own < self.limits.node_bytes / 4) else { return };
        let fits = |&other: &usize| weight(other).is_some_and(|other| own + other <= self.limits.node_bytes);
        let Some(other) = at.checked_sub(1).into_iter().chain([at + 1]).find(fits) else { return };
        let other_place = node.place_of(other, place);
        if self.dirty(&mut node.children[other].link, &other_place).is_err() {
            return;
        }
        let right = node.children.remove(at.max(other));
        self.lose(node, CHILD_WEIGHT);
        self.dirty_nodes -= 1;
        let (Link::Dirty(left), Link::Dirty(right)) = (&mut node.children[at.min(other)].link, right.link)
        else {
            unreachable!("both were made dirty");
        };
        let (left, right) = (Arc::make_mut(left), Arc::unwrap_or_clone(right));
        left.items.extend(right.items);
        left.children.extend(right.children);
        left.weight += right.weight;
    }
}
