//! Finding, listing, making and removing names.

use rustix::io::Errno;

use super::nodes::inode_of;
use super::state::State;
use super::{Live, Node, Stat, snapshots};
use crate::format::UNIT;
use crate::format::ids::Ino;
use crate::format::inode::{Attributes, FileType, Inode, Kind, MAX_NAME_BYTES, MAX_TARGET_BYTES};
use crate::fs::{Fs, Slot};
use crate::tree::Value;
use crate::{Error, Result};

const SET_GROUP_ID: u32 = 0o2000;
/// The offsets of `.` and `..` come before those of entries.
const DOTS: u64 = 2;

/// A file to make.
pub(crate) struct Creation<'a> {
    pub file_type: FileType,
    pub mode: u32,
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

fn slot(directory: Node, name: &[u8]) -> Result<Slot> {
    check_length(name, MAX_NAME_BYTES)?;
    Slot::new(directory.writable()?, name)
}

fn check_vacant(fs: &Fs, slot: &Slot) -> Result<()> {
    fs.lookup(slot.directory, &slot.name)?.map_or(Ok(()), |_| Err(Error::Exists))
}

impl Live {
    fn hand_out(&self, state: &State, ino: Ino) -> Result<Stat> {
        Ok(self.nodes.lock().hand_out(Stat::of(&state.files, Node::new(0, ino)?)?))
    }

    pub(crate) fn lookup(&self, directory: Node, name: &[u8]) -> Result<Stat> {
        check_length(name, MAX_NAME_BYTES)?;
        if directory == Node::SNAPSHOTS {
            return self.stat(self.find_snapshot(name)?);
        }
        let found = self.with_files(directory, |files| {
            let Some(entry) = files.fs.lookup(directory.ino(), name)? else { return Ok(None) };
            let stat = Stat::of(files, Node::new(directory.view(), entry.ino)?)?;
            Ok(Some(self.nodes.lock().hand_out(stat)))
        })?;
        match found {
            None if directory == Node::ROOT && name == snapshots::DIRECTORY && self.snapshot.is_none() => {
                self.stat_snapshots()
            }
            found => found.ok_or(Error::NotFound),
        }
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
        let parent = match own.inode.first_link {
            Some(link) => Node::new(directory.view(), link.directory)?,
            None if directory.is_live() || directory == Node::SNAPSHOTS => Node::ROOT,
            None => Node::SNAPSHOTS,
        };
        let dots = [(1, &b"."[..], directory), (DOTS, b"..", parent)];
        if !dots
            .into_iter()
            .all(|(at, name, node)| at <= offset || visit(at, name, &Stat { node, ..own.clone() }))
        {
            return Ok(());
        }
        let first = offset.saturating_sub(DOTS);
        if directory == Node::SNAPSHOTS {
            return self.list_snapshots(first, |id, name, node| {
                let stat = if hands_out { self.stat(node)? } else { Stat { node, ..own.clone() } };
                Ok(visit(id + DOTS + 1, name, &stat))
            });
        }
        self.with_files(directory, |files| {
            for entry in files.fs.entries(directory.ino(), first) {
                let entry = entry?;
                let node = Node::new(directory.view(), entry.value.ino)?;
                let stat = match hands_out {
                    true => Stat::of(files, node).map(|stat| self.nodes.lock().hand_out(stat))?,
                    false => Stat {
                        node,
                        generation: 0,
                        inode: Inode { file_type: entry.value.file_type, ..own.inode.clone() },
                    },
                };
                if !visit(entry.index + DOTS + 1, &entry.name, &stat) {
                    self.forget(node, hands_out.into());
                    break;
                }
            }
            Ok(())
        })
    }

    pub(crate) fn read_link(&self, node: Node) -> Result<Box<[u8]>> {
        self.with_files(node, |files| files.fs.symlink_target(node.ino()))
    }

    /// Makes a file. Without a name it is an orphan until it is linked.
    pub(crate) fn create(&self, directory: Node, name: Option<&[u8]>, new: &Creation<'_>) -> Result<Stat> {
        let (parent, slot) = (directory.writable()?, name.map(|name| slot(directory, name)).transpose()?);
        check_length(new.target, MAX_TARGET_BYTES)?;
        self.change(|state| {
            state.admit((UNIT + 2 * new.target.len()) as u64)?;
            let (fs, record_bytes) = (&state.files.fs, state.settings.record_bytes);
            slot.as_ref().map_or(Ok(()), |slot| check_vacant(fs, slot))?;
            let (above, mut attributes) =
                (fs.named_inode(parent)?.attributes, Attributes::of(new.mode, new.uid, new.gid));
            if above.mode & SET_GROUP_ID != 0 {
                attributes.gid = above.gid;
                attributes.mode |= if new.file_type == FileType::Directory { SET_GROUP_ID } else { 0 };
            }
            let mut inode = Inode {
                size: new.target.len() as u64,
                ..Inode::new(new.file_type, attributes, record_bytes)
            };
            (inode.device_major, inode.device_minor) = new.device;
            let ino = state.edit(|fs| {
                let ino = fs.allocate_ino()?;
                match &slot {
                    Some(slot) => fs.link(slot, ino, inode)?,
                    None => fs.put_inode(ino, &inode).and_then(|()| fs.add_orphan(ino))?,
                }
                if new.file_type == FileType::Symlink {
                    fs.tree.insert(Kind::Record.of(ino), Value::Bytes(new.target.into()))?;
                }
                fs.sync().map(|()| ino)
            })?;
            let stat = self.hand_out(state, ino)?;
            if slot.is_none() {
                self.nodes.lock().orphan(ino);
            }
            Ok(stat)
        })
    }

    /// Gives a file another name.
    pub(crate) fn link(&self, node: Node, directory: Node, name: &[u8]) -> Result<Stat> {
        let (slot, ino) = (slot(directory, name)?, node.writable().map_err(|_| Errno::XDEV)?);
        self.change(|state| {
            state.admit(UNIT as u64)?;
            check_vacant(&state.files.fs, &slot)?;
            let inode = inode_of(&state.files, ino)?;
            if inode.file_type == FileType::Directory {
                return Err(Errno::PERM.into());
            }
            state.edit(|fs| fs.link(&slot, ino, inode).and_then(|()| fs.remove_orphan(ino)))?;
            self.nodes.lock().known.entry(ino).or_default().is_orphan = false;
            self.hand_out(state, ino)
        })
    }

    /// Runs a change that may take a file's last name.
    fn displace(&self, mut change: impl FnMut(&mut Fs) -> Result<Option<Ino>>) -> Result<()> {
        self.change(|state| {
            let orphan =
                state.edit(|fs| change(fs)?.map(|ino| fs.add_orphan(ino).map(|()| ino)).transpose())?;
            orphan.into_iter().for_each(|ino| self.nodes.lock().orphan(ino));
            Ok(())
        })
    }

    /// Removes the name of an empty directory, or of anything else.
    pub(crate) fn remove(&self, directory: Node, name: &[u8], is_directory: bool) -> Result<()> {
        let slot = slot(directory, name)?;
        self.displace(|fs| {
            let entry =
                fs.occupant(&slot, if is_directory { FileType::Directory } else { FileType::File })?;
            fs.check_empty(entry.ok_or(Error::NotFound)?)?;
            fs.unlink(&slot)
        })
    }

    pub(crate) fn rename(&self, from: (Node, &[u8]), to: (Node, &[u8]), how: Rename) -> Result<()> {
        let (from, to) = (slot(from.0, from.1)?, slot(to.0, to.1)?);
        self.displace(|fs| match how {
            Rename::Replace => fs.rename(&from, &to),
            Rename::Refuse => check_vacant(fs, &to).and_then(|()| fs.rename(&from, &to)),
            Rename::Exchange => fs.exchange(&from, &to).map(|()| None),
        })
    }
}
