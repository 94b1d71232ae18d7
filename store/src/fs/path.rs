//! From paths to inodes, and back.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::Fs;
use crate::error::as_path;
use crate::format::Malformed;
use crate::format::ids::Ino;
use crate::format::inode::{Entry, FileType, Kind, Link, MAX_NAME_BYTES, MAX_PATH_DEPTH, is_file_name};
use crate::tree::{Item, Named};
use crate::{Error, Result};

const MAX_SYMLINKS: usize = 40;
const ROOT: Entry = Entry { ino: Ino::ROOT, file_type: FileType::Directory };

/// Whether a symlink at the end of a path is followed. Those before it always are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Follow {
    Yes,
    No,
}

/// A name in a directory, whether or not anything has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    pub directory: Ino,
    pub name: Box<[u8]>,
}

impl Slot {
    pub(crate) fn new(directory: Ino, name: &[u8]) -> Result<Self> {
        check_name(name)?;
        Ok(Self { directory, name: name.into() })
    }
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
    /// What `path` names. It starts at the dataset's root, with or without a leading slash.
    pub(crate) fn resolve(&self, path: &Path, follow: Follow) -> Result<Entry> {
        let reversed =
            |path: &[u8]| path.rsplit(|&byte| byte == b'/').map(Box::<[u8]>::from).collect::<Vec<_>>();
        let mut due = reversed(path.as_os_str().as_bytes());
        check_depth(due.iter().filter(|name| !name.is_empty()).count())?;
        let (mut above, mut at, mut symlinks) = (Vec::new(), ROOT, 0);
        while let Some(name) = due.pop() {
            if at.file_type != FileType::Directory {
                return Err(Error::NotADirectory);
            }
            match &*name {
                b"" | b"." => {}
                b".." => at = above.pop().unwrap_or(ROOT),
                name => {
                    check_name(name)?;
                    let entry = self.lookup(at.ino, name)?.ok_or(Error::NotFound)?;
                    if entry.file_type != FileType::Symlink || (due.is_empty() && follow == Follow::No) {
                        above.push(std::mem::replace(&mut at, entry));
                        continue;
                    }
                    symlinks += 1;
                    let target = self.symlink_target(entry.ino)?;
                    if symlinks > MAX_SYMLINKS {
                        return Err(Error::InvalidPath { reason: "too many levels of symbolic links" });
                    } else if target.starts_with(b"/") {
                        return Err(Error::InvalidPath {
                            reason: "a symbolic link points outside the dataset",
                        });
                    }
                    due.extend(reversed(&target));
                }
            }
        }
        Ok(at)
    }

    /// The directory that holds the last name in `path`, and that name.
    pub(crate) fn resolve_slot(&self, path: &Path) -> Result<Slot> {
        let mut path = path.as_os_str().as_bytes();
        while let Some(trimmed) = path.strip_suffix(b"/") {
            path = trimmed;
        }
        check_depth(path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()).count())?;
        let (parent, name) =
            path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1));
        if path.is_empty() {
            return Err(Error::InvalidPath { reason: "it is the dataset's root directory" });
        }
        Slot::new(self.resolve(as_path(parent), Follow::Yes)?.ino, name)
    }

    /// The links from `ino` up to the root, nearest first.
    pub(crate) fn ancestry(&self, mut ino: Ino) -> Result<Vec<Link>> {
        let mut links = Vec::new();
        while ino != Ino::ROOT {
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
    pub(crate) fn names_of(&self, ino: Ino) -> Result<Vec<Slot>> {
        let first = self.try_inode(ino)?.and_then(|inode| inode.first_link);
        let others = self.tree.range(Kind::Link.of(ino).onwards()).map(|item| item?.value.decode());
        let slot = |link: Link| Ok(Slot { directory: link.directory, name: self.name_at(link)? });
        first.map(Ok).into_iter().chain(others).map(|link| slot(link?)).collect()
    }

    /// One path of an inode, from the dataset's root.
    pub(crate) fn path_of(&self, ino: Ino) -> Result<PathBuf> {
        let mut path = PathBuf::from("/");
        for link in self.ancestry(ino)?.iter().rev() {
            path.push(as_path(&self.name_at(*link)?));
        }
        Ok(path)
    }
}
