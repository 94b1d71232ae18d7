//! Inodes that have no name and are not yet removed: still open, or not yet whole.
//!
//! They are listed in the tree, so that a commit may include them and a crash leaks nothing.

use super::Fs;
use crate::Result;
use crate::format::ids::Ino;
use crate::format::inode::Kind;
use crate::format::node::Key;

fn key(ino: Ino) -> Key {
    Kind::Orphan.of(Ino(0)).at(ino.0)
}

impl Fs {
    pub(crate) fn add_orphan(&mut self, ino: Ino) -> Result<()> {
        self.tree.put(key(ino), &())
    }

    /// Takes an inode off the list, once it has a name or is removed.
    pub(crate) fn remove_orphan(&mut self, ino: Ino) -> Result<()> {
        self.tree.remove(key(ino)).map(drop)
    }

    pub(crate) fn is_orphan(&self, ino: Ino) -> Result<bool> {
        Ok(self.tree.get(key(ino))?.is_some())
    }

    /// The orphans that come after `ino`.
    pub(crate) fn orphans(&self, ino: Ino) -> impl Iterator<Item = Result<Ino>> {
        let first = key(ino.max(Ino::ROOT)).successor();
        self.tree.range(first..key(Ino(1 << 60))).map(|item| Ok(Ino(item?.key.index)))
    }
}
