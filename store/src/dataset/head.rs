//! Changing a dataset's files within one transaction, so that a step that fails halfway is never committed.

use std::ops::Range;

use super::books::{Books, absorb_log};
use super::catalog::Catalog;
use crate::crypto::Seal;
use crate::format::ids::{Ino, ObjectId};
use crate::format::inode::{Attributes, FileType, Inode};
use crate::format::node::Key;
use crate::fs::{Fs, Removal, Slot, keys_of};
use crate::space::Priority;
use crate::txn::Txn;
use crate::{Error, Result};

/// A dataset's file system, open for writing within a transaction. Its mount, if any, must be paused.
pub(crate) struct Head {
    pub txn: Txn,
    pub fs: Fs,
    pub books: Books,
    priority: Priority,
    /// A mount may have a file open, so one that loses its last name is left for the mount to remove.
    is_mounted: bool,
    /// Set when an operation failed halfway. Nothing can be committed after that.
    is_broken: bool,
    /// Set when a removal passed a node that it could not read.
    met_damage: bool,
}

impl Head {
    pub(crate) fn open(mut txn: Txn, id: ObjectId, seal: Seal, priority: Priority) -> Result<Self> {
        absorb_log(&mut txn, id, &seal)?;
        let (catalog, store) = (Catalog(&txn.catalog), txn.store());
        let books = Books::open(catalog, id)?;
        if books.settings.is_read_only {
            return Err(Error::ReadOnly { dataset: catalog.name_of(id)?.to_string() });
        }
        let (fs, is_mounted) = (books.open_fs(store, seal)?, store.server_of(id)?.is_some());
        let owns_orphans = !is_mounted && !store.is_copied_into(id)? && books.is_modified(catalog)?;
        let mut head = Self { txn, fs, books, priority, is_mounted, is_broken: false, met_damage: false };
        if owns_orphans {
            head.remove_orphans()?;
        }
        Ok(head)
    }

    /// Removes what a crash has left without a name.
    fn remove_orphans(&mut self) -> Result<()> {
        while let Some(Ok(ino)) = { self.fs.orphans(Ino::ROOT).next() } {
            self.remove_orphan(ino)?;
            if self.is_cramped() {
                self.checkpoint()?;
            }
        }
        if self.fs.tree.edits() > 0 { self.checkpoint() } else { Ok(()) }
    }

    /// Removes an inode that has no name, and may be listed as an orphan.
    pub(crate) fn remove_orphan(&mut self, ino: Ino) -> Result<()> {
        self.remove(keys_of(ino))?;
        self.guard(|head| head.change(|fs| fs.remove_orphan(ino)))
    }

    /// Runs an operation on the file system, and accounts for it. If it fails
    /// after changing something, the transaction can no longer be committed.
    pub(crate) fn change<T>(&mut self, operation: impl FnOnce(&mut Fs) -> Result<T>) -> Result<T> {
        self.check_usable()?;
        let edits = self.fs.tree.edits();
        let outcome = operation(&mut self.fs);
        self.is_broken = outcome.is_err() && self.fs.tree.edits() != edits;
        let outcome = outcome?;
        self.guard(|head| head.books.keep_up(&mut head.txn, &mut head.fs))?;
        Ok(outcome)
    }

    /// Runs a step that leaves the transaction inconsistent if it fails.
    pub(crate) fn guard<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.check_usable()?;
        step(self).inspect_err(|_| self.is_broken = true)
    }

    pub(crate) fn check_usable(&self) -> Result<()> {
        if self.is_broken { Err(Error::Aborted) } else { self.txn.store().volume.check_usable() }
    }

    /// The bytes that may still be added. Fails, harmlessly, when there are none.
    pub(crate) fn room(&mut self) -> Result<u64> {
        // The cost of a flush is an overestimate, so before refusing, find out.
        self.books.room(&self.txn, self.fs.tree.flush_cost_bytes()).or_else(|error| {
            if self.fs.tree.flush_cost_bytes() == 0 {
                return Err(error);
            }
            self.guard(|head| head.books.spill(&mut head.txn, &mut head.fs))?;
            self.books.room(&self.txn, 0)
        })
    }

    /// Removes a range of keys, in bounded memory.
    pub(crate) fn remove(&mut self, range: Range<Key>) -> Result<()> {
        let mut removal = Removal::new(range);
        self.guard(|head| {
            while head.change(|fs| removal.step(fs))? {}
            Ok(())
        })?;
        self.met_damage |= removal.met_damage;
        Ok(())
    }

    /// Removes a name, and its inode if that has no other.
    pub(crate) fn unlink(&mut self, slot: &Slot) -> Result<()> {
        let orphan = self.change(|fs| fs.unlink(slot))?;
        self.dispose(orphan)
    }

    /// Sees to an inode that has lost its last name.
    pub(crate) fn dispose(&mut self, orphan: Option<Ino>) -> Result<()> {
        match orphan {
            Some(ino) if self.is_mounted => self.guard(|head| head.change(|fs| fs.add_orphan(ino))),
            Some(ino) => self.remove(keys_of(ino)),
            None => Ok(()),
        }
    }

    /// Names an inode, in the place of any file that has the name.
    pub(crate) fn link(&mut self, slot: &Slot, ino: Ino, inode: Inode) -> Result<()> {
        match self.fs.occupant(slot, inode.file_type)? {
            None => self.change(|fs| fs.link(slot, ino, inode)),
            Some(same) if same.ino == ino => Ok(()),
            Some(_) if inode.file_type == FileType::Directory => Err(Error::Exists),
            Some(_) => self
                .guard(|head| head.unlink(slot).and_then(|()| head.change(|fs| fs.link(slot, ino, inode)))),
        }
    }

    /// Makes an empty file or directory, in the place of any file that has the name.
    pub(crate) fn create(&mut self, slot: &Slot, file_type: FileType, attributes: Attributes) -> Result<Ino> {
        self.room()?;
        let ino = self.fs.allocate_ino()?;
        self.link(slot, ino, Inode::new(file_type, attributes, self.books.settings.record_bytes))
            .map(|()| ino)
    }

    /// Notes that a removal has passed over something unreadable.
    pub(crate) fn note_damage(&mut self) {
        self.met_damage = true;
    }

    /// Whether to commit now, so that the next commit fits and freed space comes back.
    pub(crate) fn is_cramped(&self) -> bool {
        let cost = self.fs.tree.flush_cost_bytes() + self.txn.flush_cost_bytes();
        let room = self.txn.room_bytes(self.priority);
        cost > room / 2 || self.txn.blocks.allocator().pending_bytes() > room.max(1 << 20)
    }

    /// Puts the tree's new root in the catalog.
    fn store(&mut self) -> Result<()> {
        if std::mem::take(&mut self.met_damage) {
            self.fs.unnamed_ranges().into_iter().flatten().try_for_each(|range| self.remove(range))?;
        }
        self.books.store(&mut self.txn, &mut self.fs)
    }

    /// Commits, and stays open. No file may be half made.
    pub(crate) fn checkpoint(&mut self) -> Result<()> {
        self.guard(|head| head.store().and_then(|()| head.txn.checkpoint()))
    }

    /// Commits, unless nothing has changed.
    pub(crate) fn commit(mut self) -> Result<()> {
        self.check_usable()?;
        if self.fs.tree.edits() == 0 {
            return Ok(());
        }
        self.guard(Self::store)?;
        self.txn.commit()
    }
}
