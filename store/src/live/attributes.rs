//! A file's attributes, and its extended ones.

use rustix::io::Errno;

use super::nodes::inode_of;
use super::{Live, Node, Stat};
use crate::Result;
use crate::format::inode::{Inode, MAX_NAME_BYTES, MAX_XATTR_BYTES, Timestamp};

/// Nothing would enforce an access control list, so none is accepted or shown.
const ACL_PREFIX: &[u8] = b"system.posix_acl_";

/// The attributes to set.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Changes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<Timestamp>,
    pub modified: Option<Timestamp>,
    pub changed: Option<Timestamp>,
    pub drops_privileges: bool,
}

/// What must be so of an extended attribute for it to be set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Existence {
    Either,
    Absent,
    Present,
}

/// Clears the set-user-ID bit, and the set-group-ID bit of a file that its group can run.
pub(super) fn drop_privileges(inode: &mut Inode) {
    let mode = &mut inode.attributes.mode;
    *mode &= if *mode & 0o010 == 0 { !0o4000 } else { !0o6000 };
}

impl Changes {
    pub(super) fn apply(&self, inode: &mut Inode) {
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
        if self.drops_privileges {
            drop_privileges(inode);
        }
    }
}

impl Live {
    pub(crate) fn stat(&self, node: Node) -> Result<Stat> {
        if node == Node::SNAPSHOTS {
            self.stat_snapshots()
        } else {
            self.with_files(node, |files| Stat::of(files, node))
        }
    }

    pub(crate) fn set_attributes(&self, node: Node, changes: &Changes) -> Result<Stat> {
        let ino = node.writable()?;
        match changes.size {
            Some(size) => self.resize(ino, size, changes)?,
            None => self.change(|state| {
                let mut inode = inode_of(&state.files, ino)?;
                changes.apply(&mut inode);
                state.edit(|fs| fs.put_inode(ino, &inode))
            })?,
        }
        self.stat(node)
    }

    pub(crate) fn xattr(&self, node: Node, name: &[u8]) -> Result<Box<[u8]>> {
        let value = self.with_files(node, |files| files.fs.xattr(node.ino(), name))?;
        Ok(value.filter(|_| !name.starts_with(ACL_PREFIX)).ok_or(Errno::NODATA)?)
    }

    /// The names, each ended by a zero byte.
    pub(crate) fn xattr_names(&self, node: Node, is_privileged: bool) -> Result<Vec<u8>> {
        if node == Node::SNAPSHOTS {
            return Ok(Vec::new());
        }
        let xattrs = self.with_files(node, |files| files.fs.xattrs(node.ino()))?;
        let names = xattrs.iter().map(|(name, _)| name).filter(|name| !name.starts_with(ACL_PREFIX));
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
    ) -> Result<()> {
        let ino = node.writable()?;
        if name.starts_with(ACL_PREFIX) {
            return Err(Errno::NOTSUP.into());
        } else if name.len() > MAX_NAME_BYTES || value.is_some_and(|value| value.len() > MAX_XATTR_BYTES) {
            return Err(Errno::RANGE.into());
        }
        self.change(|state| {
            value.map_or(Ok(()), |value| state.admit(2 * (name.len() + value.len()) as u64))?;
            let inode = Inode { changed: Timestamp::for_files(), ..inode_of(&state.files, ino)? };
            match (existence, state.files.fs.xattr(ino, name)?) {
                (Existence::Absent, Some(_)) => return Err(Errno::EXIST.into()),
                (Existence::Present, None) => return Err(Errno::NODATA.into()),
                _ => {}
            }
            state.edit(|fs| {
                match value {
                    Some(value) => fs.set_xattr(ino, &(name.into(), value.into()))?,
                    None => fs.remove_xattr(ino, name)?,
                }
                fs.put_inode(ino, &inode)
            })
        })
    }
}
