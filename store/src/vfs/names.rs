//! Finding, listing, making and removing names.

use rustix::io::Errno;

use super::{Node, Stat, Vfs, snapshots};
use crate::dataset::inherited::SnapDir;
use crate::engine::{Need, State, inode_of};
use crate::format::UNIT;
use crate::format::ids::Ino;
use crate::format::inode::{Attributes, FileType, Inode, Kind, MAX_NAME_BYTES, MAX_TARGET_BYTES};
use crate::fs::{DirEntry, Fs};
use crate::tree::Value;
use crate::{Error, Result};

const SET_GROUP_ID: u32 = 0o2000;
/// The offsets of `.` and `..` come before those of entries.
const DOTS: u64 = 2;
/// The offset of a listed `.zfs`, or of the one entry in it, which comes after those of entries.
const LAST: u64 = i64::MAX as u64;

/// A file to make.
pub(crate) struct Creation<'a> {
    pub file_type: FileType,
    pub mode: u32,
    /// The bits of `mode` to clear, unless the directory has a default access control list.
    pub umask: u32,
    pub uid: u32,
    pub gid: u32,
    /// A device node's major and minor number.
    pub device: (u32, u32),
    /// A symlink's target.
    pub target: &'a [u8],
}

/// What a rename does about a file that has the new name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rename {
    Replace,
    Refuse,
    Exchange,
}

fn check_length(name: &[u8], limit: usize) -> Result<()> {
    if name.len() > limit { Err(Errno::NAMETOOLONG.into()) } else { Ok(()) }
}

fn dirent(directory: Node, name: &[u8]) -> Result<DirEntry> {
    check_length(name, MAX_NAME_BYTES)?;
    DirEntry::new(directory.writable()?, name)
}

fn check_vacant(fs: &Fs, dirent: &DirEntry) -> Result<()> {
    fs.lookup(dirent.directory, &dirent.name)?.map_or(Ok(()), |_| Err(Error::Exists))
}

fn parent_of(directory: &Stat) -> Result<Node> {
    match directory.inode.first_link {
        Some(link) => Node::new(directory.node.view(), link.directory),
        None => Ok(Vfs::hidden_parent(directory.node)),
    }
}

/// The attributes of a new file in a directory, which passes on its group if it has the set-group-ID bit.
fn attributes_within(fs: &Fs, parent: Ino, new: &Creation<'_>) -> Result<Attributes> {
    let (above, mut attributes) =
        (fs.named_inode(parent)?.attributes, Attributes::of(new.mode, new.uid, new.gid));
    if above.mode & SET_GROUP_ID != 0 {
        attributes.gid = above.gid;
        attributes.mode |= if new.file_type == FileType::Directory { SET_GROUP_ID } else { 0 };
    }
    Ok(attributes)
}

impl Vfs {
    fn hand_out_inode(&self, state: &State, ino: Ino) -> Result<Stat> {
        Ok(self.hand_out(Stat::of(&state.files, Node::new(0, ino)?)?))
    }

    pub(crate) fn lookup(&self, directory: Node, name: &[u8]) -> Result<Stat> {
        check_length(name, MAX_NAME_BYTES)?;
        if name == b"." {
            return self.find_again(directory);
        } else if name == b".." {
            return self.find_again(parent_of(&self.stat(directory)?)?);
        } else if directory.lists_snapshots() {
            return Ok(self.hand_out(self.stat(self.find_snapshot(directory, name)?)?));
        } else if directory.is_hidden() {
            return self.find_hidden(directory, name);
        }
        let found = self.with_files(directory, |files| {
            let Some(entry) = files.fs.lookup(directory.ino(), name)? else { return Ok(None) };
            let stat = Stat::of(files, Node::new(directory.view(), entry.ino)?)?;
            Ok(Some(self.hand_out(stat)))
        })?;
        found.map_or_else(|| self.find_hidden(directory, name), Ok)
    }

    /// Looks up the node in a file handle, which the kernel may have had from an earlier mount.
    fn find_again(&self, node: Node) -> Result<Stat> {
        self.check_present(node)?;
        if node.is_hidden() {
            return self.stat_hidden(node);
        }
        self.with_files(node, |files| {
            // A file that has no name may be half made, or half removed.
            files.fs.named_inode(node.ino())?;
            Ok(self.hand_out(Stat::of(files, node)?))
        })
    }

    /// Visits a directory's entries after `offset`, each with its own offset, until `visit` returns
    /// false. With `hands_out`, each one that it accepts counts as looked up, but for `.` and `..`.
    ///
    /// An offset follows from the entry's name, so entries that come and go do not move the others.
    pub(crate) fn list(
        &self,
        directory: Node,
        offset: u64,
        hands_out: bool,
        mut visit: impl FnMut(u64, &[u8], &Stat) -> bool,
    ) -> Result<()> {
        let own = self.stat(directory)?;
        let dots = [(1, &b"."[..], directory), (DOTS, b"..", parent_of(&own)?)];
        if !dots
            .into_iter()
            .all(|(at, name, node)| at <= offset || visit(at, name, &Stat { node, ..own.clone() }))
        {
            return Ok(());
        }
        let first = offset.saturating_sub(DOTS);
        if offset == LAST {
            return Ok(());
        } else if directory.lists_snapshots() {
            return self.list_snapshots(directory, first, |id, name, node| {
                let stat =
                    if hands_out { self.hand_out(self.stat(node)?) } else { Stat { node, ..own.clone() } };
                Ok(visit(id.saturating_add(DOTS + 1), name, &stat))
            });
        } else if directory.is_hidden() {
            visit(LAST, snapshots::ZFS_SNAPSHOTS, &self.stat_hidden(Node::ZFS_SNAPSHOTS)?);
            return Ok(());
        }
        // A node that is not cached makes the lookup start again, and it must go on after the last entry that it gave.
        let mut first = first;
        let is_at_end = self.with_files(directory, |files| {
            for entry in files.fs.entries(directory.ino(), first) {
                let entry = entry?;
                let node = Node::new(directory.view(), entry.value.ino)?;
                let stat = match hands_out {
                    true => Stat::of(files, node).map(|stat| self.hand_out(stat))?,
                    false => Stat {
                        node,
                        generation: 0,
                        inode: Inode { file_type: entry.value.file_type, ..own.inode.clone() },
                    },
                };
                if !visit(entry.index + DOTS + 1, &entry.name, &stat) {
                    self.forget(node, hands_out.into());
                    return Ok(false);
                }
                first = entry.index + 1;
            }
            Ok(true)
        })?;
        if is_at_end
            && directory == Node::ROOT
            && self.snapdir()? == SnapDir::Visible
            && self.with_files(directory, |files| files.fs.lookup(Ino::ROOT, snapshots::ZFS))?.is_none()
        {
            visit(LAST, snapshots::ZFS, &self.stat_hidden(Node::ZFS)?);
        }
        Ok(())
    }

    pub(crate) fn read_link(&self, node: Node) -> Result<Box<[u8]>> {
        self.with_files(node, |files| files.fs.symlink_target(node.ino()))
    }

    /// Makes a file. Without a name it is an orphan until it is linked.
    pub(crate) fn create(&self, directory: Node, name: Option<&[u8]>, new: &Creation<'_>) -> Result<Stat> {
        let (parent, dirent) = (directory.writable()?, name.map(|name| dirent(directory, name)).transpose()?);
        check_length(new.target, MAX_TARGET_BYTES)?;
        self.change(|state| {
            state.admit(Need::bytes((UNIT + 2 * new.target.len()) as u64))?;
            let (fs, record_bytes) = (&state.files.fs, state.settings.record_bytes);
            dirent.as_ref().map_or(Ok(()), |dirent| check_vacant(fs, dirent))?;
            fs.check_mutable(parent)?;
            let attributes = attributes_within(fs, parent, new)?;
            let mut inode = Inode {
                size: new.target.len() as u64,
                ..Inode::new(new.file_type, attributes, record_bytes)
            };
            (inode.device_major, inode.device_minor) = new.device;
            let ino = state.edit(|fs| {
                let ino = fs.allocate_ino(&mut inode)?;
                fs.inherit_acls(parent, ino, &mut inode, new.umask)?;
                match &dirent {
                    Some(dirent) => fs.link(dirent, ino, inode)?,
                    None => fs.put_inode(ino, &inode).and_then(|()| fs.add_orphan(ino))?,
                }
                if new.file_type == FileType::Symlink {
                    fs.tree.insert(Kind::Record.of(ino), Value::Bytes(new.target.into()))?;
                }
                fs.sync().map(|()| ino)
            })?;
            let stat = self.hand_out_inode(state, ino)?;
            if dirent.is_none() {
                self.handle.head.inodes.lock().orphan(ino);
            }
            Ok(stat)
        })
    }

    /// Gives a file another name.
    pub(crate) fn link(&self, node: Node, directory: Node, name: &[u8]) -> Result<Stat> {
        let (dirent, ino) = (dirent(directory, name)?, node.writable().map_err(|_| Errno::XDEV)?);
        self.change(|state| {
            state.admit(Need::bytes(UNIT as u64))?;
            check_vacant(&state.files.fs, &dirent)?;
            state.files.fs.check_mutable(dirent.directory)?;
            state.files.fs.check_unprotected(ino)?;
            let inode = inode_of(&state.files.fs, ino)?;
            if inode.file_type == FileType::Directory {
                return Err(Errno::PERM.into());
            }
            state.edit(|fs| fs.link(&dirent, ino, inode).and_then(|()| fs.remove_orphan(ino)))?;
            self.handle.head.inodes.lock().adopt(ino);
            self.hand_out_inode(state, ino)
        })
    }

    /// Runs a change that may take a file's last name. With `adds_inode`, it needs room for another file.
    fn displace(
        &self,
        adds_inode: bool,
        mut change: impl FnMut(&mut Fs) -> Result<Option<Ino>>,
    ) -> Result<()> {
        self.change(|state| {
            if adds_inode {
                state.admit(Need::bytes(UNIT as u64))?;
            }
            let orphan =
                state.edit(|fs| change(fs)?.map(|ino| fs.add_orphan(ino).map(|()| ino)).transpose())?;
            orphan.into_iter().for_each(|ino| self.handle.head.inodes.lock().orphan(ino));
            Ok(())
        })
    }

    /// Removes the name of an empty directory, or of anything else.
    pub(crate) fn remove(&self, directory: Node, name: &[u8], is_directory: bool) -> Result<()> {
        let dirent = dirent(directory, name)?;
        self.displace(false, |fs| {
            fs.check_may_change_name(&dirent)?;
            let entry =
                fs.occupant(&dirent, if is_directory { FileType::Directory } else { FileType::File })?;
            fs.check_empty(entry.ok_or(Error::NotFound)?)?;
            fs.unlink(&dirent)
        })
    }

    /// Moves a name. overlayfs has a `whiteout` made under the old name in the same step.
    pub(crate) fn rename(
        &self,
        from: (Node, &[u8]),
        to: (Node, &[u8]),
        how: Rename,
        whiteout: Option<&Creation<'_>>,
    ) -> Result<()> {
        let (from, to) = (dirent(from.0, from.1)?, dirent(to.0, to.1)?);
        self.displace(whiteout.is_some(), |fs| {
            [&from, &to].into_iter().try_for_each(|dirent| fs.check_may_change_name(dirent))?;
            let inode_of = |new: &Creation<'_>| {
                attributes_within(fs, from.directory, new)
                    .map(|it| Inode::new(new.file_type, it, UNIT as u32))
            };
            let whiteout = whiteout.map(inode_of).transpose()?;
            let orphan = match how {
                Rename::Replace => fs.rename(&from, &to),
                Rename::Refuse => check_vacant(fs, &to).and_then(|()| fs.rename(&from, &to)),
                Rename::Exchange => fs.exchange(&from, &to).map(|()| None),
            }?;
            // The old name stays if both names are of one file.
            if let Some(mut inode) = whiteout
                && fs.lookup(from.directory, &from.name)?.is_none()
            {
                let ino = fs.allocate_ino(&mut inode)?;
                fs.link(&from, ino, inode)?;
                fs.sync()?;
            }
            Ok(orphan)
        })
    }
}
