//! Reading the files of a dataset or snapshot.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{File, Pool};
use crate::copy::{self, Copier};
use crate::dataset::catalog::Catalog;
use crate::dataset::inherited::Reduction;
use crate::dataset::ledger::open_fs;
use crate::dataset::{log, partial};
use crate::error::as_path;
use crate::format::ids::Ino;
use crate::format::inode::{FileType, Inode};
use crate::fs::{Follow, Fs, Staged};
use crate::txn::View;
use crate::{Error, Name, Result};

/// What `stat` tells of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// Its type.
    pub file_type: FileType,
    /// Its length in bytes; for a directory, its entries.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// Its hard links.
    pub links: u32,
    /// When its contents last changed.
    pub modified: SystemTime,
    /// When it was last read, as far as its dataset keeps that.
    pub accessed: SystemTime,
    /// Its number, which no other file of the dataset has had.
    pub inode: u64,
    /// The space that its records take. A small file has none of its own.
    pub allocated_bytes: u64,
    /// A device node's major and minor number.
    pub device: (u32, u32),
}

impl Metadata {
    pub(super) fn of(ino: Ino, inode: &Inode) -> Self {
        Self {
            file_type: inode.file_type,
            size: inode.size,
            mode: inode.attributes.mode,
            uid: inode.attributes.uid,
            gid: inode.attributes.gid,
            links: inode.links,
            modified: inode.attributes.modified.into(),
            accessed: inode.attributes.accessed.into(),
            inode: ino.0,
            allocated_bytes: inode.allocated_bytes,
            device: inode.device(),
        }
    }
}

pub(super) fn to_names(names: Vec<Box<[u8]>>) -> Vec<OsString> {
    names.into_iter().map(|name| OsString::from_vec(name.into())).collect()
}

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DirEntry {
    /// The name.
    pub name: OsString,
    /// The type of what it names.
    pub file_type: FileType,
}

/// Where one stored piece of a file's record lies.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// Where the record starts in the file.
    pub file_offset: u64,
    /// The record's length in the file.
    pub length: u64,
    /// The pool member that holds the piece.
    pub member: PathBuf,
    /// Where the piece starts in that member.
    pub member_offset: u64,
    /// The piece's length there, without padding.
    pub stored: u64,
}

/// A dataset or snapshot as of one commit. Writers neither wait for it nor disturb it.
///
/// Paths start at the dataset's root. The space of what it can read is
/// not reused until it is dropped. A volume has one path, `/`, which is its raw image.
pub struct Reader {
    pub(crate) fs: Fs,
    /// For a volume, the name that its image gets in a directory of the host.
    image_name: Option<String>,
    threads: usize,
    _view: View,
}

impl Pool {
    /// Opens a dataset or snapshot for reading. An encrypted one must be unlocked.
    pub fn read(&self, name: &Name) -> Result<Reader> {
        if let Name::Dataset(name) = name {
            self.commit_mount(name)?;
        }
        loop {
            let mut view = self.store.view()?;
            let tree = self.store.pool_tree(view.root.catalog.clone());
            let catalog = Catalog(&tree);
            let (id, snapshot) = catalog.find_files(name)?;
            partial::check_complete(catalog, id)?;
            let dataset = catalog.dataset(id)?;
            let seal = self.unlocked.seal(catalog, id, &dataset)?;
            let version =
                snapshot.map_or(Ok(dataset.version), |id| catalog.snapshot(id).map(|it| it.version))?;
            let mut files = Staged::new(open_fs(&self.store, &version, seal, Reduction::NONE)?);
            if snapshot.is_none() && log::of(catalog, id)?.is_some() {
                log::replay(catalog, id, &mut files)?;
                // After a commit a server starts its log afresh, over what was being read.
                if self
                    .inspect(|now, _| now.try_dataset(id))?
                    .is_none_or(|now| now.version.root != version.root)
                {
                    continue;
                }
            }
            view.narrow(&self.store, &tree, &[snapshot.unwrap_or(id)])?;
            let image_name = dataset.volume.and(name.to_string().rsplit('/').next().map(Into::into));
            return Ok(Reader { fs: files.into_readable()?, image_name, threads: self.threads, _view: view });
        }
    }
}

impl Reader {
    /// The files of a file system.
    fn files(&self) -> Result<&Fs> {
        if self.image_name.is_some() { Err(Error::NO_FILES) } else { Ok(&self.fs) }
    }

    /// The regular file at `path`.
    fn regular_file(&self, path: &Path) -> Result<(Ino, Inode)> {
        if self.image_name.is_some() {
            return copy::check_is_whole(path).and_then(|()| self.fs.image());
        }
        let ino = self.fs.resolve(path, Follow::Yes)?.ino;
        self.fs.regular_file(ino).map(|inode| (ino, inode))
    }

    /// The attributes of a file. A symlink at the end of the path is not followed.
    pub fn metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        let ino = self.files()?.resolve(path.as_ref(), Follow::No)?.ino;
        Ok(Metadata::of(ino, &self.fs.inode(ino)?))
    }

    /// A directory's entries, in no order. Past an error, those that can still be read follow.
    pub fn read_dir(&self, path: impl AsRef<Path>) -> Result<impl Iterator<Item = Result<DirEntry>> + '_> {
        let directory = self.files()?.resolve(&path.as_ref().join(""), Follow::Yes)?.ino;
        let entries = self.fs.entries(directory, 0);
        Ok(entries.map(|entry| {
            entry.map(|entry| DirEntry {
                name: OsString::from_vec(entry.name.into()),
                file_type: entry.value.file_type,
            })
        }))
    }

    /// A symlink's target.
    pub fn read_link(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        Ok(as_path(&self.files()?.read_link(path.as_ref())?).into())
    }

    /// The names of a file's extended attributes, in order. A symlink at the end of the path is not followed.
    pub fn xattr_names(&self, path: impl AsRef<Path>) -> Result<Vec<OsString>> {
        self.files()?.xattr_names_at(path.as_ref()).map(to_names)
    }

    /// An extended attribute's value, if the file has it. A symlink at the end of the path is not followed.
    pub fn xattr(&self, path: impl AsRef<Path>, name: impl AsRef<OsStr>) -> Result<Option<Vec<u8>>> {
        Ok(self.files()?.xattr_at(path.as_ref(), name.as_ref().as_bytes())?.map(Into::into))
    }

    /// Opens a regular file.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<File<'_>> {
        let (ino, inode) = self.regular_file(path.as_ref())?;
        Ok(File::new(&self.fs, ino, inode))
    }

    /// Visits the stored pieces of a file's records on every member, parity last.
    /// Holes, and bytes kept in the tree, have none.
    pub fn blocks(&self, path: impl AsRef<Path>, mut visit: impl FnMut(Block) -> Result<()>) -> Result<()> {
        let (ino, inode) = self.regular_file(path.as_ref())?;
        for record in self.fs.records(ino, &inode) {
            let record = record?;
            let Some(placement) = record.value.pointer().map(|pointer| &pointer.local.placement) else {
                continue;
            };
            let (file_offset, length) = (record.offset, record.length as u64);
            for piece in placement.copies().flat_map(|copy| self.fs.tree.vdev().locate(copy)) {
                let left = |at| u64::from(placement.bytes).saturating_sub(at);
                let stored = piece.content_offset.map_or(piece.bytes, |at| piece.bytes.min(left(at)));
                visit(Block {
                    file_offset,
                    length,
                    member: piece.member,
                    member_offset: piece.offset,
                    stored,
                })?;
            }
        }
        Ok(())
    }

    /// Copies files and trees to the host, as `cp -a` would. Each file appears whole or not at all.
    pub fn copy_out(
        &self,
        sources: &[PathBuf],
        destination: impl AsRef<Path>,
        copy: &mut Copier<'_>,
    ) -> Result<()> {
        match &self.image_name {
            Some(name) => {
                copy::export_image(&self.fs, self.threads, (sources, name), destination.as_ref(), copy)
            }
            None => copy::export(&self.fs, self.threads, sources, destination.as_ref(), copy),
        }
    }

    /// Writes one file's contents to a stream. It stops at the first damaged record.
    pub fn copy_to_stream(
        &self,
        path: impl AsRef<Path>,
        stream: &mut dyn Write,
        copy: &mut Copier<'_>,
    ) -> Result<()> {
        let (ino, inode) = self.regular_file(path.as_ref())?;
        copy::export_stream(&self.fs, self.threads, ino, &inode, stream, copy.progress)
    }
}
