//! POSIX access control lists, which are extended attributes in Linux's encoding.
//!
//! Nothing here enforces a list; the kernel does that. A file's mode and its access list say three
//! things twice: what the owner may do, the mask, and what others may do. Where they differ, the mode is right.

use rustix::io::Errno;

use super::Fs;
use crate::Result;
use crate::format::Malformed;
use crate::format::ids::Ino;
use crate::format::inode::{FileType, Inode, MAX_XATTR_BYTES, Timestamp};

/// The attribute that says who may use a file.
pub(crate) const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
/// The attribute of a directory that new files in it inherit.
pub(crate) const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";

const VERSION: [u8; 4] = 2u32.to_le_bytes();
const NO_ID: u32 = u32::MAX;
const PERMISSION_BITS: u32 = 0o777;

/// Whom an ACL entry is for. A list has its entries in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tag {
    Owner = 0x01,
    User = 0x02,
    OwningGroup = 0x04,
    Group = 0x08,
    Mask = 0x10,
    Other = 0x20,
}

impl Tag {
    const ALL: [Self; 6] = [Self::Owner, Self::User, Self::OwningGroup, Self::Group, Self::Mask, Self::Other];

    fn is_named(self) -> bool {
        matches!(self, Self::User | Self::Group)
    }
}

#[derive(Clone, Copy, Debug)]
struct AclEntry {
    tag: Tag,
    permissions: u32,
    id: u32,
}

impl AclEntry {
    fn decode(&[t0, t1, p0, p1, id @ ..]: &[u8; 8]) -> Option<Self> {
        let tag = Tag::ALL.into_iter().find(|&tag| tag as u16 == u16::from_le_bytes([t0, t1]))?;
        let permissions = u16::from_le_bytes([p0, p1]).into();
        let id = if tag.is_named() { u32::from_le_bytes(id) } else { NO_ID };
        (permissions <= 0o7 && tag.is_named() == (id != NO_ID)).then_some(Self { tag, permissions, id })
    }

    fn encode(&self) -> impl Iterator<Item = u8> + use<> {
        let halves = [self.tag as u16, self.permissions as u16];
        halves.into_iter().flat_map(u16::to_le_bytes).chain(self.id.to_le_bytes())
    }
}

/// A list that the kernel would accept.
#[derive(Clone, Debug)]
struct Acl(Vec<AclEntry>);

impl Acl {
    /// Like the kernel, this accepts named users and groups in any order of their ids.
    fn decode(value: &[u8]) -> Option<Self> {
        let (entries, []) = value.strip_prefix(&VERSION)?.as_chunks() else { return None };
        let acl = Self(entries.iter().map(AclEntry::decode).collect::<Option<_>>()?);
        let is_ordered = acl.0.is_sorted_by(|a, b| a.tag < b.tag || (a.tag == b.tag && a.tag.is_named()));
        let is_complete = [Tag::Owner, Tag::OwningGroup, Tag::Other].into_iter().all(|tag| acl.has(tag));
        let lacks_mask = (acl.has(Tag::User) || acl.has(Tag::Group)) && !acl.has(Tag::Mask);
        (is_ordered && is_complete && !lacks_mask && value.len() <= MAX_XATTR_BYTES).then_some(acl)
    }

    fn encode(&self) -> Box<[u8]> {
        VERSION.into_iter().chain(self.0.iter().flat_map(AclEntry::encode)).collect()
    }

    fn has(&self, tag: Tag) -> bool {
        self.0.iter().any(|entry| entry.tag == tag)
    }

    /// Whether it says more than a mode can.
    fn is_extended(&self) -> bool {
        self.has(Tag::Mask)
    }

    /// The permissions that every entry with `tag` grants.
    fn common(&self, tag: Tag) -> u32 {
        self.0.iter().filter(|entry| entry.tag == tag).fold(0o7, |all, entry| all & entry.permissions)
    }

    /// The three ACL entries that the mode repeats, each with the position of its bits in the mode.
    fn classes(&self) -> [(Tag, u32); 3] {
        [(Tag::Owner, 6), (if self.is_extended() { Tag::Mask } else { Tag::OwningGroup }, 3), (Tag::Other, 0)]
    }

    fn mode(&self) -> u32 {
        self.classes().into_iter().map(|(tag, shift)| self.common(tag) << shift).sum()
    }

    fn with_mode(mut self, mode: u32) -> Self {
        for (tag, shift) in self.classes() {
            for entry in self.0.iter_mut().filter(|entry| entry.tag == tag) {
                entry.permissions = (mode >> shift) & 0o7;
            }
        }
        self
    }
}

/// Whether an extended attribute is an access control list.
pub(crate) fn is_acl(name: &[u8]) -> bool {
    name == ACCESS_ACL || name == DEFAULT_ACL
}

/// An access list as it reads for a file with `mode`. A value that is no list is returned as it is.
pub(crate) fn acl_in_step(value: &[u8], mode: u32) -> Box<[u8]> {
    Acl::decode(value).map_or_else(|| value.into(), |acl| acl.with_mode(mode).encode())
}

/// The most open mode that gives nobody more than `mode` and an access list did together.
pub(crate) fn mode_without_acl(value: &[u8], mode: u32) -> u32 {
    let Some(acl) = Acl::decode(value).map(|acl| acl.with_mode(mode)) else { return mode & !0o077 };
    let granted = |tag| if acl.has(tag) { acl.common(tag) & acl.common(Tag::Mask) } else { 0o7 };
    // Without the list, a named user counts as one of the group or of the others, and a named group as others.
    let group = granted(Tag::OwningGroup) & granted(Tag::User);
    let other = acl.common(Tag::Other) & granted(Tag::User) & granted(Tag::Group);
    (mode & !0o077) | (group << 3) | other
}

impl Fs {
    /// Gives a new inode, which is not stored yet, the default list of its parent, limited by the mode
    /// that was asked for. Where the parent has none, the mode is limited by `umask`.
    pub(crate) fn inherit_acls(
        &mut self,
        parent: Ino,
        ino: Ino,
        inode: &mut Inode,
        umask: u32,
    ) -> Result<()> {
        self.inherit_list(self.xattr(parent, DEFAULT_ACL)?, ino, inode, umask)
    }

    /// The same, given the parent's default list.
    pub(crate) fn inherit_list(
        &mut self,
        default: Option<Box<[u8]>>,
        ino: Ino,
        inode: &mut Inode,
        umask: u32,
    ) -> Result<()> {
        if inode.file_type == FileType::Symlink {
            return Ok(());
        }
        let mode = &mut inode.attributes.mode;
        let Some(default) = default else {
            *mode &= !(umask & PERMISSION_BITS);
            return Ok(());
        };
        let acl = Acl::decode(&default).ok_or(Malformed("default access control list"))?;
        *mode &= acl.mode() | !PERMISSION_BITS;
        if acl.is_extended() {
            self.set_xattr(ino, &(ACCESS_ACL.into(), acl.with_mode(*mode).encode()))?;
        }
        if inode.file_type == FileType::Directory {
            self.set_xattr(ino, &(DEFAULT_ACL.into(), default))?;
        }
        Ok(())
    }

    /// Sets a list, or removes it if `value` is `None` or has no entries. A refusal changes nothing.
    /// The caller stores the inode, whose mode follows an access list.
    pub(crate) fn set_acl(
        &mut self,
        ino: Ino,
        inode: &mut Inode,
        name: &[u8],
        value: Option<&[u8]>,
    ) -> Result<()> {
        if !is_acl(name) || inode.file_type == FileType::Symlink {
            return Err(Errno::NOTSUP.into());
        }
        let value = value.filter(|value| !value.is_empty() && *value != VERSION);
        if name == DEFAULT_ACL && inode.file_type != FileType::Directory {
            return value.map_or(Ok(()), |_| Err(Errno::ACCESS.into()));
        }
        let acl = value.map(|value| Acl::decode(value).ok_or(Errno::INVAL)).transpose()?;
        match acl.as_ref().filter(|acl| name == DEFAULT_ACL || acl.is_extended()) {
            Some(acl) => self.set_xattr(ino, &(name.into(), acl.encode()))?,
            None => self.remove_xattr(ino, name)?,
        }
        if let Some(acl) = acl.filter(|_| name == ACCESS_ACL) {
            inode.attributes.mode = (inode.attributes.mode & !PERMISSION_BITS) | acl.mode();
        }
        inode.changed = Timestamp::for_files();
        Ok(())
    }

    /// Makes a file's access list, if it has one, agree with a new mode.
    pub(crate) fn chmod_acl(&mut self, ino: Ino, mode: u32) -> Result<()> {
        let Some(old) = self.xattr(ino, ACCESS_ACL)? else { return Ok(()) };
        let new = acl_in_step(&old, mode);
        if new == old { Ok(()) } else { self.set_xattr(ino, &(ACCESS_ACL.into(), new)) }
    }
}

#[cfg(test)]
mod tests;
