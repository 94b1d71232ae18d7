//! A file's attributes, and its extended ones.

use rustix::fs::IFlags;
use rustix::io::Errno;

use super::{Node, Stat, Vfs};
use crate::Result;
use crate::engine::{Need, State, inode_of};
use crate::format::ids::Ino;
use crate::format::inode::{FileType, Inode, Timestamp};
use crate::fs::{ACCESS_ACL, Fs, check_namespace, check_xattr, is_acl};

const CAPABILITIES: &[u8] = b"security.capability";
const SET_USER_ID: u32 = 0o4000;
const SET_GROUP_ID: u32 = 0o2000;

/// The process that makes a call. The kernel checks its permissions, but leaves set-ID bits to the file system.
pub(crate) struct Caller {
    pub uid: u32,
    pub gid: u32,
    pub process: u32,
}

impl Caller {
    /// Whether it may keep the set-group-ID bit of a file of this group. Its other groups are not part of a request.
    fn is_in_group(&self, gid: u32) -> bool {
        let groups =
            || procfs::process::Process::new(self.process as i32)?.status().map(|status| status.groups);
        self.uid == 0 || self.gid == gid || groups().is_ok_and(|groups| groups.contains(&gid))
    }
}

/// The attributes to set.
#[derive(Clone, Copy, Default)]
pub(crate) struct Changes<'a> {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<Timestamp>,
    pub modified: Option<Timestamp>,
    pub changed: Option<Timestamp>,
    /// Who makes the change, if it is to clear the set-ID bits.
    pub unprivileged: Option<&'a Caller>,
    pub cause: Cause,
}

/// Why attributes change, which decides whether the file's flags allow it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Cause {
    /// A program has chosen the new values.
    #[default]
    Choice,
    /// A program sets both times to the present.
    Touch,
    /// The kernel makes the change as part of a write.
    Write,
}

/// What must be so of an extended attribute for it to be set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Existence {
    Either,
    Absent,
    Present,
}

/// Takes away a file's capabilities and, for an `unprivileged` caller, its set-ID bits. As on ext4,
/// the set-group-ID bit stays if the group cannot run the file and the caller is in that group.
pub(super) fn drop_privileges(
    fs: &mut Fs,
    ino: Ino,
    inode: &mut Inode,
    unprivileged: Option<&Caller>,
) -> Result<()> {
    let attributes = &mut inode.attributes;
    if let Some(caller) = unprivileged.filter(|_| attributes.mode & (SET_USER_ID | SET_GROUP_ID) != 0) {
        let keeps_group = attributes.mode & 0o010 == 0 && caller.is_in_group(attributes.gid);
        attributes.mode &= !if keeps_group { SET_USER_ID } else { SET_USER_ID | SET_GROUP_ID };
    }
    fs.remove_xattr(ino, CAPABILITIES)
}

impl Changes<'_> {
    fn apply_within_flags(&self, fs: &mut Fs, ino: Ino, inode: &mut Inode) -> Result<()> {
        match self.cause {
            Cause::Choice => fs.check_unprotected(ino)?,
            Cause::Touch => fs.check_mutable(ino)?,
            // The time is that of a write from before the file became immutable, or of one that was refused.
            Cause::Write if fs.flags(ino)?.contains(IFlags::IMMUTABLE) => {
                let earlier = self.modified.filter(|modified| *modified <= inode.changed);
                inode.attributes.modified = earlier.unwrap_or(inode.attributes.modified);
                return Ok(());
            }
            Cause::Write => {}
        }
        self.apply(fs, ino, inode)
    }

    pub(super) fn apply(&self, fs: &mut Fs, ino: Ino, inode: &mut Inode) -> Result<()> {
        if let Some(mode) = self.mode {
            fs.chmod_acl(ino, mode & 0o7777)?;
        }
        if self.unprivileged.is_some() && inode.file_type != FileType::Directory {
            drop_privileges(fs, ino, inode, self.unprivileged)?;
        }
        if self.size.is_some_and(|size| size != inode.size) {
            inode.touch();
        }
        let attributes = &mut inode.attributes;
        attributes.mode = self.mode.map_or(attributes.mode, |mode| mode & 0o7777);
        attributes.uid = self.uid.unwrap_or(attributes.uid);
        attributes.gid = self.gid.unwrap_or(attributes.gid);
        attributes.accessed = self.accessed.unwrap_or(attributes.accessed);
        attributes.modified = self.modified.unwrap_or(attributes.modified);
        inode.size = self.size.unwrap_or(inode.size);
        inode.changed = self.changed.unwrap_or_else(Timestamp::for_files);
        Ok(())
    }
}

impl Vfs {
    pub(crate) fn stat(&self, node: Node) -> Result<Stat> {
        if node.is_hidden() {
            self.stat_hidden(node)
        } else {
            self.with_files(node, |files| Stat::of(files, node))
        }
    }

    pub(crate) fn set_attributes(&self, node: Node, changes: &Changes<'_>) -> Result<Stat> {
        let ino = node.writable()?;
        match changes.size {
            Some(size) => {
                self.handle.read(|state| state.files.fs.check_unprotected(ino))?;
                self.resize(ino, size, changes)?
            }
            None => {
                let change = |state: &mut State| {
                    let mut inode = inode_of(&state.files.fs, ino)?;
                    state.edit(|fs| {
                        changes.apply_within_flags(fs, ino, &mut inode)?;
                        fs.put_inode(ino, &inode)
                    })
                };
                // The kernel passes on the times of a cached write after it, and `readonly` may have been set since.
                let is_of_write = changes.changed.is_some()
                    && (changes.mode, changes.uid, changes.gid, changes.accessed) == (None, None, None, None);
                if is_of_write { self.handle.change_accepted(change)? } else { self.change(change)? }
            }
        }
        self.stat(node)
    }

    pub(crate) fn xattr(&self, node: Node, name: &[u8]) -> Result<Box<[u8]>> {
        check_namespace(name)?;
        if node.is_hidden() {
            return Err(Errno::NODATA.into());
        }
        self.with_files(node, |files| Ok(files.fs.visible_xattr(node.ino(), name)?.ok_or(Errno::NODATA)?))
    }

    /// The names, each ended by a zero byte.
    pub(crate) fn xattr_names(&self, node: Node, is_privileged: bool) -> Result<Vec<u8>> {
        if node.is_hidden() {
            return Ok(Vec::new());
        }
        let xattrs = self.with_files(node, |files| files.fs.xattrs(node.ino()))?;
        let names = xattrs.iter().map(|(name, _)| name).filter(|name| check_namespace(name).is_ok());
        let names = names.filter(|name| is_privileged || !name.starts_with(b"trusted."));
        Ok(names.flat_map(|name| name.iter().copied().chain([0])).collect())
    }

    /// Sets or, with `None`, removes an extended attribute.
    pub(crate) fn set_xattr(
        &self,
        node: Node,
        name: &[u8],
        value: Option<&[u8]>,
        existence: Existence,
        caller: &Caller,
    ) -> Result<()> {
        let (ino, xattr) = (node.writable()?, (name.into(), value.unwrap_or_default().into()));
        check_namespace(name).and_then(|()| check_xattr(&xattr))?;
        self.change(|state| {
            state.files.fs.check_unprotected(ino)?;
            value.map_or(Ok(()), |value| state.admit(Need::bytes(2 * (name.len() + value.len()) as u64)))?;
            let mut inode = Inode { changed: Timestamp::for_files(), ..inode_of(&state.files.fs, ino)? };
            match (existence, state.files.fs.xattr(ino, name)?) {
                _ if is_acl(name) => {}
                (Existence::Absent, Some(_)) => return Err(Errno::EXIST.into()),
                (Existence::Present, None) => return Err(Errno::NODATA.into()),
                _ => {}
            }
            let attributes = &mut inode.attributes;
            // Setting an access list sets the mode, with the same effect on this bit as `chmod`.
            if name == ACCESS_ACL
                && value.is_some()
                && attributes.mode & SET_GROUP_ID != 0
                && !caller.is_in_group(attributes.gid)
            {
                attributes.mode &= !SET_GROUP_ID;
            }
            state.edit(|fs| {
                match value {
                    _ if is_acl(name) => fs.set_acl(ino, &mut inode, name, value)?,
                    Some(_) => fs.set_xattr(ino, &xattr)?,
                    None => fs.remove_xattr(ino, name)?,
                }
                fs.put_inode(ino, &inode)
            })
        })
    }
}
