//! Giving inodes names, and taking them away.

use super::{DirEntry, Fs};
use crate::format::Wire;
use crate::format::ids::Ino;
use crate::format::inode::{Entry, FileType, Inode, Kind, Link, Timestamp};
use crate::format::node::Key;
use crate::{Error, Result};

impl Fs {
    pub(crate) fn link_key(&self, ino: Ino, link: Link) -> Key {
        Kind::Link.of(ino).at(self.hasher.hash(ino.0, Kind::Link as u64, &link.encode()))
    }

    /// Checks that something of `file_type` may take `dirent`, and returns what is there.
    pub(crate) fn occupant(&self, dirent: &DirEntry, file_type: FileType) -> Result<Option<Entry>> {
        let occupant = self.lookup(dirent.directory, &dirent.name)?;
        match occupant.map(|entry| [entry.file_type, file_type].map(|kind| kind == FileType::Directory)) {
            Some([true, false]) => Err(Error::IsADirectory),
            Some([false, true]) => Err(Error::NotADirectory),
            _ => Ok(occupant),
        }
    }

    /// Gives an inode the name `dirent`, and stores the inode. No file may have that name yet.
    pub(crate) fn link(&mut self, dirent: &DirEntry, ino: Ino, mut inode: Inode) -> Result<()> {
        let mut directory = self.named_inode(dirent.directory)?;
        let entry = Entry { ino, file_type: inode.file_type };
        let index = self.directory(dirent.directory).set(&mut self.tree, &dirent.name, &entry)?;
        directory.size = directory.size.saturating_add(1);
        directory.links = directory.links.saturating_add((inode.file_type == FileType::Directory).into());
        directory.touch();
        self.put_inode(dirent.directory, &directory)?;

        let link = Link { directory: dirent.directory, index };
        match inode.first_link {
            None => inode.first_link = Some(link),
            Some(_) => self.tree.put(self.link_key(ino, link), &link)?,
        }
        inode.links = inode.links.saturating_add(1);
        inode.changed = directory.changed;
        self.put_inode(ino, &inode)
    }

    /// Removes a name. Returns its inode if that has no name left, and so is due for removal.
    pub(crate) fn unlink(&mut self, dirent: &DirEntry) -> Result<Option<Ino>> {
        let mut directory = self.inode(dirent.directory)?;
        let entry =
            self.directory(dirent.directory).remove(&mut self.tree, &dirent.name)?.ok_or(Error::NotFound)?;
        let Entry { ino, file_type } = entry.value;
        directory.size = directory.size.saturating_sub(1);
        directory.links = directory.links.saturating_sub((file_type == FileType::Directory).into());
        directory.touch();
        self.put_inode(dirent.directory, &directory)?;

        // A name must be removable even when its inode is lost.
        let mut inode = match self.inode(ino) {
            Err(error) if error.is_damage() => return Ok(Some(ino)),
            inode => inode?,
        };
        let link = Link { directory: dirent.directory, index: entry.index };
        if inode.first_link != Some(link) {
            self.tree.remove(self.link_key(ino, link))?;
        } else if inode.links > 1 && file_type != FileType::Directory {
            let next = self.tree.first(Kind::Link.of(ino).onwards())?;
            inode.first_link = next.as_ref().map(|item| item.value.decode()).transpose()?;
            next.map(|item| self.tree.remove(item.key)).transpose()?;
        } else {
            inode.first_link = None;
        }
        inode.links = inode.links.saturating_sub(1);
        inode.changed = Timestamp::for_files();
        self.put_inode(ino, &inode)?;
        Ok(inode.first_link.is_none().then_some(ino))
    }

    /// Refuses a directory that has entries.
    pub(crate) fn check_empty(&self, entry: Entry) -> Result<()> {
        match entry.file_type == FileType::Directory && self.entries(entry.ino, 0).next().is_some() {
            true => Err(Error::DirectoryNotEmpty),
            false => Ok(()),
        }
    }

    /// Checks beforehand all that could make a move fail between removing the old name of
    /// `moved` and adding `to`.
    fn check_move(&self, moved: Entry, to: &DirEntry) -> Result<()> {
        self.inode(moved.ino)?;
        self.named_inode(to.directory)?;
        let is_within =
            || Ok::<_, Error>(self.ancestry(to.directory)?.iter().any(|link| link.directory == moved.ino));
        if moved.file_type == FileType::Directory && (to.directory == moved.ino || is_within()?) {
            return Err(Error::InvalidPath { reason: "a directory cannot be moved into itself" });
        }
        Ok(())
    }

    /// Swaps what two names stand for.
    pub(crate) fn exchange(&mut self, first: &DirEntry, second: &DirEntry) -> Result<()> {
        let entry = |dirent: &DirEntry| self.lookup(dirent.directory, &dirent.name)?.ok_or(Error::NotFound);
        let moves = [(entry(first)?, second), (entry(second)?, first)];
        if moves[0].0 == moves[1].0 {
            return Ok(());
        }
        moves.iter().try_for_each(|(moved, to)| self.check_move(*moved, to))?;
        moves.iter().try_for_each(|(_, dirent)| self.unlink(dirent).map(drop))?;
        moves.iter().try_for_each(|(moved, to)| self.link(to, moved.ino, self.inode(moved.ino)?))
    }

    /// Moves a name, as `rename(2)` does. Returns an inode that has lost its last name.
    pub(crate) fn rename(&mut self, from: &DirEntry, to: &DirEntry) -> Result<Option<Ino>> {
        let moved = self.lookup(from.directory, &from.name)?.ok_or(Error::NotFound)?;
        let replaced = self.occupant(to, moved.file_type)?;
        if replaced == Some(moved) {
            return Ok(None);
        }
        self.check_move(moved, to)?;
        replaced.map_or(Ok(()), |entry| self.check_empty(entry))?;
        let orphan = if replaced.is_some() { self.unlink(to)? } else { None };
        self.unlink(from)?;
        self.link(to, moved.ino, self.inode(moved.ino)?)?;
        Ok(orphan)
    }
}
