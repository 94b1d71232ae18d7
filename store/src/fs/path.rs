//! From paths to inodes, and back.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Fs;
use super::trail::Trail;
use crate::error::as_path;
use crate::format::Malformed;
use crate::format::ids::Ino;
use crate::format::inode::{Entry, FileType, Kind, Link, MAX_NAME_BYTES, MAX_PATH_DEPTH, is_file_name};
use crate::tree::{Item, Named};
use crate::{Error, Result};

const MAX_SYMLINKS: usize = 40;

/// Whether a symlink at the end of a path is followed. Those before it always are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Follow {
    Yes,
    No,
}

/// A directory and a name in it. No file need have that name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "(Ino, Box<[u8]>)")]
pub(crate) struct DirEntry {
    pub directory: Ino,
    pub name: Box<[u8]>,
}

impl TryFrom<(Ino, Box<[u8]>)> for DirEntry {
    type Error = Error;

    fn try_from((directory, name): (Ino, Box<[u8]>)) -> Result<Self> {
        Self::new(directory, &name)
    }
}

impl DirEntry {
    pub(crate) fn new(directory: Ino, name: &[u8]) -> Result<Self> {
        check_name(name)?;
        Ok(Self { directory, name: name.into() })
    }
}

fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

fn check_name(name: &[u8]) -> Result<()> {
    if name.len() > MAX_NAME_BYTES {
        Err(Error::Limit { what: "the file name", limit: "255 bytes" })
    } else if !is_file_name(name) {
        Err(Error::InvalidPath { reason: "the path does not end in a valid file name" })
    } else {
        Ok(())
    }
}

/// Refuses a depth, counted in directories from the root, that is over the limit.
pub(crate) fn check_depth(depth: usize) -> Result<()> {
    match depth {
        0..=MAX_PATH_DEPTH => Ok(()),
        _ => Err(Error::Limit { what: "the path's depth", limit: "4096 levels" }),
    }
}

impl Fs {
    /// Lends the trail to a walk. Threads that walk at once do not wait for each other.
    fn with_trail<T>(&self, walk: impl FnOnce(&mut Trail) -> T) -> T {
        let mut trail = std::mem::take(&mut *self.trail.lock()).unless_stale(self.tree.edits());
        let outcome = walk(&mut trail);
        *self.trail.lock() = trail;
        outcome
    }

    /// What `path` names. It starts at the dataset's root, with or without a leading slash.
    pub(crate) fn resolve(&self, path: &Path, follow: Follow) -> Result<Entry> {
        let path = path.as_os_str().as_bytes();
        check_depth(components(path).filter(|name| !name.is_empty()).count())?;
        self.with_trail(|trail| {
            let mut due = components(path).peekable();
            let is_next = |known: &&[u8]| {
                while due.next_if(|name| matches!(*name, b"" | b".")).is_some() {}
                due.next_if_eq(known).is_some()
            };
            trail.truncate(trail.names().take_while(is_next).count());
            self.walk(trail, due.rev().map(Box::from).collect(), follow)
        })
    }

    /// Walks down from the end of `trail` through the names in `due`, which is a stack
    /// with the next name last.
    fn walk(&self, trail: &mut Trail, mut due: Vec<Box<[u8]>>, follow: Follow) -> Result<Entry> {
        let mut symlinks = 0;
        while let Some(name) = due.pop() {
            if matches!(&*name, b"" | b".") {
                continue;
            } else if *name == *b".." {
                trail.ascend();
                continue;
            }
            check_name(&name)?;
            let entry = self.lookup(trail.end(), &name)?.ok_or(Error::NotFound)?;
            match entry.file_type {
                FileType::Directory => trail.descend(entry.ino, name),
                FileType::Symlink if !due.is_empty() || follow == Follow::Yes => {
                    symlinks += 1;
                    let target = self.symlink_target(entry.ino)?;
                    if symlinks > MAX_SYMLINKS {
                        return Err(Error::InvalidPath { reason: "too many levels of symbolic links" });
                    } else if target.starts_with(b"/") {
                        return Err(Error::InvalidPath {
                            reason: "a symbolic link points outside the dataset",
                        });
                    }
                    due.extend(components(&target).rev().map(Box::from));
                }
                _ if due.is_empty() => return Ok(entry),
                _ => return Err(Error::NotADirectory),
            }
        }
        Ok(Entry { ino: trail.end(), file_type: FileType::Directory })
    }

    /// The directory that holds the last name in `path`, and that name.
    pub(crate) fn resolve_dirent(&self, path: &Path) -> Result<DirEntry> {
        let mut path = path.as_os_str().as_bytes();
        while let Some(trimmed) = path.strip_suffix(b"/") {
            path = trimmed;
        }
        check_depth(components(path).filter(|name| !name.is_empty()).count())?;
        let (parent, name) =
            path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1));
        if path.is_empty() {
            return Err(Error::InvalidPath { reason: "it is the dataset's root directory" });
        }
        DirEntry::new(self.resolve(as_path(parent), Follow::Yes)?.ino, name)
    }

    /// The target of the symlink at `path`.
    pub(crate) fn read_link(&self, path: &Path) -> Result<Box<[u8]>> {
        match self.resolve(path, Follow::No)? {
            link if link.file_type == FileType::Symlink => self.symlink_target(link.ino),
            _ => Err(Error::InvalidPath { reason: "not a symbolic link" }),
        }
    }

    /// The names of the extended attributes of what is at `path`, in order.
    pub(crate) fn xattr_names_at(&self, path: &Path) -> Result<Vec<Box<[u8]>>> {
        let xattrs = self.xattrs(self.resolve(path, Follow::No)?.ino)?;
        let mut names: Vec<_> = xattrs.into_iter().map(|(name, _)| name).collect();
        names.sort();
        Ok(names)
    }

    /// One extended attribute of what is at `path`.
    pub(crate) fn xattr_at(&self, path: &Path, name: &[u8]) -> Result<Option<Box<[u8]>>> {
        self.visible_xattr(self.resolve(path, Follow::No)?.ino, name)
    }

    /// The links from `ino` up to the root, nearest first.
    pub(crate) fn ancestry(&self, ino: Ino) -> Result<Vec<Link>> {
        self.links_up_to(&Trail::default(), ino)
    }

    /// The links from `ino` up to the root or to a directory on `trail`, nearest first.
    fn links_up_to(&self, trail: &Trail, mut ino: Ino) -> Result<Vec<Link>> {
        let mut links = Vec::new();
        while trail.depth_of(ino).is_none() {
            let link = self.inode(ino)?.first_link.ok_or(Error::NotFound)?;
            // Renames can nest directories deeper than any one path may be, but not without end.
            if links.len() > 16 * MAX_PATH_DEPTH {
                return Err(Malformed("directory cycle").into());
            }
            links.push(link);
            ino = link.directory;
        }
        Ok(links)
    }

    /// The name in the directory entry at `link`.
    pub(crate) fn name_at(&self, link: Link) -> Result<Box<[u8]>> {
        let key = Kind::Entry.of(link.directory).at(link.index);
        let value = self.tree.get(key)?.ok_or(Malformed("link"))?;
        Ok(Named::<Entry>::decode(&Item { key, value })?.name)
    }

    /// Every name of an inode.
    pub(crate) fn names_of(&self, ino: Ino) -> Result<Vec<DirEntry>> {
        let first = self.try_inode(ino)?.and_then(|inode| inode.first_link);
        let others = self.tree.range(Kind::Link.of(ino).onwards()).map(|item| item?.value.decode());
        let dirent = |link: Link| Ok(DirEntry { directory: link.directory, name: self.name_at(link)? });
        first.map(Ok).into_iter().chain(others).map(|link| dirent(link?)).collect()
    }

    /// One path of an inode, from the dataset's root.
    pub(crate) fn path_of(&self, ino: Ino) -> Result<PathBuf> {
        let link = (ino != Ino::ROOT).then(|| self.inode(ino)?.first_link.ok_or(Error::NotFound));
        self.path_to(link.transpose()?)
    }

    /// The path of the directory entry at `link`, or of the root.
    pub(crate) fn path_to(&self, link: Option<Link>) -> Result<PathBuf> {
        self.with_trail(|trail| {
            let above = link.map(|link| self.links_up_to(trail, link.directory)).transpose()?;
            let links: Vec<_> = link.into_iter().chain(above.into_iter().flatten()).collect();
            let top = links.last().map_or(Ino::ROOT, |link| link.directory);
            trail.truncate(trail.depth_of(top).unwrap_or_default());
            for pair in links.windows(2).rev() {
                trail.descend(pair[0].directory, self.name_at(pair[1])?);
            }
            let last = links.first().map(|&link| self.name_at(link)).transpose()?;
            let names: Vec<_> = trail.names().chain(last.as_deref()).collect();
            Ok(Path::new("/").join(as_path(&names.join(&b'/'))))
        })
    }
}
