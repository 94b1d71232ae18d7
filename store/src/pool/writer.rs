//! Changing the files of a dataset.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::reader::regular_file;
use super::{FileWriter, Metadata, Pool};
use crate::copy::{self, Copier};
use crate::dataset::lease::Lease;
use crate::format::inode::{Attributes, FileType};
use crate::fs::{Follow, Slot, check_depth};
use crate::space::Priority;
use crate::{DatasetName, Error, Result, scrub};

/// A dataset that is open for writing. It holds the pool's write lock.
///
/// Nothing is durable until [`Writer::commit`], and dropping it discards what
/// is uncommitted. Copies and [`Writer::remove_all`] may commit along the way,
/// between files. A mount of the dataset stands still meanwhile, and other mounts cannot
/// commit; a copy takes turns with them, and commits each time. A call that fails changes nothing, unless it leaves every
/// later call failing with [`Error::Aborted`].
pub struct Writer {
    lease: Lease,
    threads: usize,
}

impl Pool {
    /// Opens a dataset for writing, once other writers are done. An encrypted one must be unlocked.
    pub fn write(&self, name: &DatasetName) -> Result<Writer> {
        self.writer(name, Priority::Grow)
    }

    /// Like [`Pool::write`], with a claim on the pool's reserve, so that
    /// removing and renaming work in a pool that is full.
    pub fn write_to_remove(&self, name: &DatasetName) -> Result<Writer> {
        self.writer(name, Priority::Remove)
    }

    fn writer(&self, name: &DatasetName, priority: Priority) -> Result<Writer> {
        let dataset = self.inspect(|catalog, _| self.unsealed(catalog, catalog.find(name)?))?;
        Ok(Writer { lease: Lease::take(self.store.clone(), dataset, priority)?, threads: self.threads })
    }
}

impl Writer {
    /// The attributes of a file. A symlink at the end of the path is not followed.
    pub fn metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        Metadata::of(&self.lease.held().ok_or(Error::Aborted)?.fs, path.as_ref())
    }

    /// Makes a directory.
    pub fn create_dir(&mut self, path: impl AsRef<Path>) -> Result<()> {
        match self.lease.head()?.fs.resolve(path.as_ref(), Follow::No) {
            Ok(_) => return Err(Error::Exists),
            Err(Error::NotFound) => {}
            Err(error) => return Err(error),
        }
        let slot = self.lease.head()?.fs.resolve_slot(path.as_ref())?;
        self.lease.head()?.create(&slot, FileType::Directory, Attributes::own(0o755)).map(drop)
    }

    /// Makes a directory, and those above it, where they are missing.
    pub fn create_dir_all(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let mut missing = Vec::new();
        for ancestor in path.as_ref().ancestors() {
            match self.lease.head()?.fs.resolve(&ancestor.join(""), Follow::Yes) {
                Ok(_) => break,
                Err(Error::NotFound) => missing.push(ancestor),
                Err(error) => return Err(error),
            }
        }
        missing.iter().rev().filter(|path| !path.ends_with("..")).try_for_each(|path| self.create_dir(path))
    }

    /// Makes an empty regular file, in the place of any file that has the name.
    pub fn create(&mut self, path: impl AsRef<Path>) -> Result<FileWriter<'_>> {
        let slot = self.lease.head()?.fs.resolve_slot(path.as_ref())?;
        let ino = self.lease.head()?.create(&slot, FileType::File, Attributes::own(0o644))?;
        let inode = self.lease.head()?.fs.inode(ino)?;
        Ok(FileWriter::new(self.lease.head()?, ino, inode))
    }

    /// Opens a regular file, to read and write it in place.
    pub fn open(&mut self, path: impl AsRef<Path>) -> Result<FileWriter<'_>> {
        let (ino, inode) = regular_file(&self.lease.head()?.fs, path.as_ref())?;
        Ok(FileWriter::new(self.lease.head()?, ino, inode))
    }

    /// A name that exists, and the type of what it names.
    fn occupied(&mut self, path: &Path) -> Result<(Slot, FileType)> {
        self.lease.head()?.fs.resolve(path, Follow::No)?;
        let slot = self.lease.head()?.fs.resolve_slot(path)?;
        let entry = self.lease.head()?.fs.lookup(slot.directory, &slot.name)?.ok_or(Error::NotFound)?;
        Ok((slot, entry.file_type))
    }

    /// Removes a name that is not a directory's.
    pub fn remove(&mut self, path: impl AsRef<Path>) -> Result<()> {
        match self.occupied(path.as_ref())? {
            (_, FileType::Directory) => Err(Error::IsADirectory),
            (slot, _) => self.unlink(&slot),
        }
    }

    fn unlink(&mut self, slot: &Slot) -> Result<()> {
        if self.lease.head()?.is_cramped() {
            self.lease.head()?.checkpoint()?;
        }
        self.lease.head()?.unlink(slot)
    }

    /// Removes a file, or a directory and all beneath it, damaged or not.
    pub fn remove_all(&mut self, path: impl AsRef<Path>) -> Result<()> {
        // Each name on the way down, with the index of its next entry if it is a directory.
        let mut stack = vec![(self.occupied(path.as_ref())?.0, 0)];
        while let Some((slot, from)) = stack.last_mut() {
            let entry = self.lease.head()?.fs.lookup(slot.directory, &slot.name)?.ok_or(Error::NotFound)?;
            let next = match entry.file_type {
                // A directory whose own inode is lost cannot be emptied name by name.
                FileType::Directory => {
                    let fs = &self.lease.head()?.fs;
                    fs.inode(entry.ino).and_then(|_| fs.entries(entry.ino, *from).next().transpose())
                }
                _ => Ok(None),
            };
            match next {
                Ok(Some(next)) => {
                    *from = next.index + 1;
                    check_depth(stack.len() / 16)?;
                    stack.push((Slot { directory: entry.ino, name: next.name }, 0));
                    continue;
                }
                Ok(None) => {}
                // What it named is left without a name, and is swept up at the commit.
                Err(error) if error.is_damage() => self.lease.head()?.note_damage(),
                Err(error) => return Err(error),
            }
            let slot = slot.clone();
            self.unlink(&slot)?;
            stack.pop();
        }
        Ok(())
    }

    /// Gives a file or directory another name, replacing what has it, as `rename(2)` does.
    pub fn rename(&mut self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let (from, to) = (self.occupied(from.as_ref())?.0, self.lease.head()?.fs.resolve_slot(to.as_ref())?);
        let orphan = self.lease.head()?.change(|fs| fs.rename(&from, &to))?;
        self.lease.head()?.dispose(orphan)
    }

    /// Copies files and trees from the host, as `cp -a` would. Each file is replaced whole or not at all.
    pub fn copy_in(
        &mut self,
        sources: &[PathBuf],
        destination: impl AsRef<Path>,
        copy: &mut Copier<'_>,
    ) -> Result<()> {
        copy::import(&mut self.lease, self.threads, sources, destination.as_ref(), copy)
    }

    /// Stores all that a stream yields as one file.
    pub fn copy_from_stream(
        &mut self,
        stream: &mut dyn Read,
        destination: impl AsRef<Path>,
        copy: &mut Copier<'_>,
    ) -> Result<()> {
        copy::import_stream(&mut self.lease, self.threads, stream, destination.as_ref(), copy)
    }

    /// Makes every change durable, and lets go of the write lock.
    pub fn commit(self) -> Result<()> {
        let store = self.lease.store().clone();
        self.lease.commit().inspect(|()| scrub::recount_if_due(&store))
    }
}
