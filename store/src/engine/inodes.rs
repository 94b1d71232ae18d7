//! Which inodes of an open dataset are in use, and which orphans can therefore be removed.
//!
//! An orphan is an inode without a name: a file that is open and unlinked, or not yet whole.

use std::collections::HashMap;

use crate::format::ids::Ino;
use crate::fs::DirEntry;

#[derive(Default)]
struct Held {
    references: u64,
    generation: u64,
    /// Set while the kernel has not been told of this generation, and so can only mean an earlier one.
    is_stale: bool,
    is_orphan: bool,
}

#[derive(Default)]
pub(crate) struct Inodes {
    /// The inodes that the kernel or a writer holds.
    held: HashMap<Ino, Held>,
    /// Orphans that nothing holds any more.
    pub(super) unused: Vec<Ino>,
    /// Whether the tree may list orphans that a crash has left.
    pub(super) has_strays: bool,
    /// What the kernel has yet to be told.
    pub(super) stale: Stale,
}

/// What the kernel may have cached, and is no longer so.
#[derive(Debug, Default)]
pub(crate) struct Stale {
    pub attributes: Vec<Ino>,
    pub contents: Vec<Ino>,
    pub names: Vec<DirEntry>,
}

impl Inodes {
    /// Counts one more reference, and returns the inode's generation. The caller must
    /// have the dataset's state locked, so that the inode cannot be removed meanwhile.
    pub(crate) fn hold(&mut self, ino: Ino) -> u64 {
        let held = self.held.entry(ino).or_default();
        held.references += 1;
        held.is_stale = false;
        held.generation
    }

    /// Takes references back.
    pub(crate) fn release(&mut self, ino: Ino, references: u64) {
        let Some(held) = self.held.get_mut(&ino) else { return };
        held.references = held.references.saturating_sub(references);
        if held.references > 0 || ino == Ino::ROOT {
            return;
        }
        self.unused.extend(held.is_orphan.then_some(ino));
        self.held.remove(&ino);
    }

    /// Takes back every reference.
    pub(super) fn release_all(&mut self) {
        self.unused.extend(self.held.drain().filter(|(_, held)| held.is_orphan).map(|(ino, _)| ino));
    }

    pub(crate) fn is_held(&self, ino: Ino) -> bool {
        ino == Ino::ROOT || self.held.contains_key(&ino)
    }

    pub(crate) fn is_orphan(&self, ino: Ino) -> bool {
        self.held.get(&ino).is_some_and(|held| held.is_orphan)
    }

    pub(super) fn all_held(&self) -> Vec<Ino> {
        self.held.keys().copied().chain([Ino::ROOT]).collect()
    }

    /// Has an orphan removed once nothing holds it.
    pub(crate) fn orphan(&mut self, ino: Ino) {
        match self.held.get_mut(&ino) {
            Some(held) => held.is_orphan = true,
            None => self.unused.push(ino),
        }
    }

    /// Notes that an orphan has been given a name.
    pub(crate) fn adopt(&mut self, ino: Ino) {
        self.held.entry(ino).and_modify(|held| held.is_orphan = false);
    }

    /// Forgets which inodes are orphans, because the tree has been replaced.
    pub(super) fn forget_orphans(&mut self, has_strays: bool) {
        self.held.values_mut().for_each(|held| held.is_orphan = false);
        (self.unused, self.has_strays) = (Vec::new(), has_strays);
    }

    pub(crate) fn generation(&self, ino: Ino) -> u64 {
        self.held.get(&ino).map_or(0, |held| held.generation)
    }

    /// The generation that the kernel means by an inode's number. `None` if that has been replaced.
    pub(crate) fn known_generation(&self, ino: Ino) -> Option<u64> {
        self.held.get(&ino).map_or(Some(0), |held| (!held.is_stale).then_some(held.generation))
    }

    /// Notes that an inode's attributes have changed without the kernel's knowledge.
    pub(crate) fn expire_attributes(&mut self, ino: Ino) {
        if self.is_held(ino) && self.stale.attributes.last() != Some(&ino) {
            self.stale.attributes.push(ino);
        }
    }

    /// Notes that a name no longer stands for `ino`.
    pub(crate) fn expire_name(&mut self, dirent: &DirEntry, ino: Ino) {
        if self.is_held(ino) {
            self.stale.names.push(dirent.clone());
        }
        self.expire_attributes(ino);
    }

    /// Notes that a file with these names has other contents than the kernel thinks. The kernel trusts
    /// its own idea of a file's length for as long as it knows the inode, so the file gets a new generation.
    pub(crate) fn expire_contents(&mut self, ino: Ino, names: Vec<DirEntry>) {
        if let Some(held) = self.held.get_mut(&ino) {
            held.generation += 1;
            held.is_stale = true;
            self.stale.contents.push(ino);
            self.stale.names.extend(names);
        }
    }
}
