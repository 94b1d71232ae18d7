//! Changing a file's attributes on a writer's behalf, so that a mount of the dataset learns of it.

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::engine::{Head, State};
use crate::format::ids::Ino;
use crate::format::inode::{FileType, Inode, Timestamp};
use crate::fs::{Fs, check_namespace, check_xattr, is_acl};

/// One change to the attributes of a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum AttributeChange {
    Mode(u32),
    Owner {
        uid: Option<u32>,
        gid: Option<u32>,
    },
    Times {
        accessed: Option<Timestamp>,
        modified: Option<Timestamp>,
    },
    /// Sets an extended attribute or, without a value, removes it.
    Xattr {
        name: Box<[u8]>,
        value: Option<Box<[u8]>>,
    },
}

fn set_xattr(fs: &mut Fs, ino: Ino, inode: &mut Inode, name: &[u8], value: Option<&[u8]>) -> Result<()> {
    let xattr = (name.into(), value.unwrap_or_default().into());
    check_xattr(&xattr)?;
    match value {
        _ if is_acl(name) => fs.set_acl(ino, inode, name, value),
        None if fs.xattr(ino, name)?.is_none() => Err(Errno::NODATA.into()),
        None => fs.remove_xattr(ino, name),
        // The kernel would hide it from a mount.
        Some(_)
            if name.starts_with(b"user.")
                && !matches!(inode.file_type, FileType::File | FileType::Directory) =>
        {
            Err(Errno::PERM.into())
        }
        Some(_) => check_namespace(name).and_then(|()| fs.set_xattr(ino, &xattr)),
    }
}

impl AttributeChange {
    /// About the space that it takes, in all copies.
    pub(super) fn bytes(&self) -> u64 {
        match self {
            Self::Xattr { name, value: Some(value) } => 2 * (name.len() + value.len()) as u64,
            _ => 0,
        }
    }

    /// Makes the change, or refuses it before anything has been touched.
    pub(super) fn make(&self, fs: &mut Fs, ino: Ino) -> Result<()> {
        let mut inode = Inode { changed: Timestamp::for_files(), ..fs.named_inode(ino)? };
        fs.check_unprotected(ino)?;
        let old = inode.attributes;
        match *self {
            Self::Mode(0o10000..) => return Err(Errno::INVAL.into()),
            Self::Mode(_) if inode.file_type == FileType::Symlink => return Err(Errno::NOTSUP.into()),
            Self::Mode(mode) => fs.chmod_acl(ino, mode).map(|()| inode.attributes.mode = mode)?,
            // The kernel takes this number for no user or group at all.
            Self::Owner { uid, gid } if [uid, gid].contains(&Some(u32::MAX)) => {
                return Err(Errno::INVAL.into());
            }
            Self::Owner { uid, gid } => {
                (inode.attributes.uid, inode.attributes.gid) =
                    (uid.unwrap_or(old.uid), gid.unwrap_or(old.gid));
            }
            Self::Times { accessed, modified } => {
                inode.attributes.accessed = accessed.unwrap_or(old.accessed);
                inode.attributes.modified = modified.unwrap_or(old.modified);
            }
            Self::Xattr { ref name, ref value } => set_xattr(fs, ino, &mut inode, name, value.as_deref())?,
        }
        fs.put_inode(ino, &inode)
    }

    /// Makes the change in an open dataset.
    pub(super) fn apply(&self, head: &Head, state: &mut State, ino: Ino) -> Result<()> {
        state.edit(|fs| self.make(fs, ino))?;
        let fs = &state.files.fs;
        if !head.is_mounted() {
            return Ok(());
        }
        // The kernel trusts its own idea of when a regular file was modified, as it does of its length.
        if matches!(self, Self::Times { modified: Some(_), .. }) && fs.inode(ino)?.file_type == FileType::File
        {
            head.inodes.lock().expire_contents(ino, fs.names_of(ino)?);
        } else {
            head.inodes.lock().expire_attributes(ino);
        }
        Ok(())
    }
}
