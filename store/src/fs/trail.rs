//! The directories along the path that was walked last.
//!
//! Listing or comparing a tree asks for one path after another, each close to the one before.
//! Starting every walk at the root would take lookups in proportion to the square of the tree's depth.

use std::collections::HashMap;

use crate::format::ids::Ino;

/// A chain of directories that starts beneath the root.
#[derive(Default)]
pub(super) struct Trail {
    /// The tree's count of edits when the chain was read. Any edit may have broken it.
    edits: u64,
    directories: Vec<(Ino, Box<[u8]>)>,
    depths: HashMap<Ino, usize>,
}

impl Trail {
    /// This trail if the tree has had no edit since it was read, and otherwise an empty one.
    pub(super) fn unless_stale(self, edits: u64) -> Self {
        if self.edits == edits { self } else { Self { edits, ..Self::default() } }
    }

    /// The deepest directory.
    pub(super) fn end(&self) -> Ino {
        self.directories.last().map_or(Ino::ROOT, |(ino, _)| *ino)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.directories.iter().map(|(_, name)| &**name)
    }

    /// How far beneath the root a directory is, if it is on the trail.
    pub(super) fn depth_of(&self, ino: Ino) -> Option<usize> {
        if ino == Ino::ROOT { Some(0) } else { self.depths.get(&ino).copied() }
    }

    pub(super) fn descend(&mut self, ino: Ino, name: Box<[u8]>) {
        self.directories.push((ino, name));
        self.depths.insert(ino, self.directories.len());
    }

    /// Goes up one level, unless the trail ends at the root.
    pub(super) fn ascend(&mut self) {
        if let Some((ino, _)) = self.directories.pop() {
            self.depths.remove(&ino);
        }
    }

    pub(super) fn truncate(&mut self, depth: usize) {
        (depth..self.directories.len()).for_each(|_| self.ascend());
    }
}
