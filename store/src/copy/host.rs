//! Files on the host: their identities, attributes and extended attributes.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self as sys, AtFlags, Gid, Mode, OFlags, Stat, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use crate::device::{Vdev, descriptor_path};
use crate::error::as_path;
use crate::format::inode::{Attributes, FileType, MAX_XATTR_BYTES, Timestamp};
use crate::fs::{ACCESS_ACL, DEFAULT_ACL, Xattr, acl_in_step, is_acl, mode_without_acl};
use crate::session::Identity;
use crate::{Error, Result};

const SET_ID_BITS: u32 = 0o6000;

pub(super) fn identity(stat: &Stat) -> Identity {
    (stat.st_dev as _, stat.st_ino as _)
}

/// The files that the pool itself is made of.
pub(crate) fn members(vdev: &Vdev) -> Vec<Identity> {
    vdev.members().filter_map(|member| member.identity()).collect()
}

pub(super) fn attributes(stat: &Stat) -> Attributes {
    Attributes {
        mode: stat.st_mode & 0o7777,
        uid: stat.st_uid,
        gid: stat.st_gid,
        accessed: Timestamp { seconds: stat.st_atime as _, nanos: stat.st_atime_nsec as _ },
        modified: Timestamp { seconds: stat.st_mtime as _, nanos: stat.st_mtime_nsec as _ },
    }
}

/// Opens a directory, and never a symlink to one.
pub(super) fn open_directory(parent: impl AsFd, name: &[u8]) -> rustix::io::Result<OwnedFd> {
    sys::openat(
        parent,
        name,
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

/// Opens for reading a name that was listed as a regular file. It waits for the holder of a lease,
/// such as Samba, to give way, but not for the writer of a FIFO that has taken the name since.
pub(super) fn open_source(parent: BorrowedFd<'_>, name: &[u8]) -> rustix::io::Result<OwnedFd> {
    let open = |flags| sys::openat(parent, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
    let pinned = match open(OFlags::RDONLY | OFlags::NONBLOCK) {
        Err(Errno::WOULDBLOCK) => open(OFlags::PATH)?,
        opened => return opened,
    };
    if !sys::FileType::from_raw_mode(sys::fstat(&pinned)?.st_mode).is_file() {
        return Err(Errno::WOULDBLOCK);
    }
    match sys::open(descriptor_path(pinned.as_fd()), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) {
        // Without /proc, only the name leads to the file.
        Err(Errno::NOENT) => open(OFlags::RDONLY),
        opened => opened,
    }
}

/// Reports what closing a file would, and leaves it open. NFS and FUSE may report a failed write
/// no sooner, and they write the file back whenever any descriptor of it is closed.
pub(super) fn check_close(file: impl AsFd) -> Result<()> {
    nix::unistd::close(file.as_fd().try_clone_to_owned().map_err(Error::host)?).map_err(Error::host)
}

/// Gives the file at `first` another name, however long its path is.
pub(super) fn link(first: &Path, directory: BorrowedFd<'_>, name: &[u8]) -> rustix::io::Result<()> {
    match sys::linkat(sys::CWD, first, directory, name, AtFlags::empty()) {
        Err(Errno::NAMETOOLONG) => {}
        linked => return linked,
    }
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let (mut parent, mut names) = (sys::open(".", flags, Mode::empty())?, first.iter());
    let last = names.next_back().ok_or(Errno::NOENT)?;
    for name in names {
        parent = sys::openat(&parent, name, flags, Mode::empty())?;
    }
    sys::linkat(&parent, last, directory, name, AtFlags::empty())
}

/// The paths of the directories that a walk is in. Each extends the one before, so only the last is kept whole.
pub(super) struct PathStack {
    deepest: PathBuf,
    lengths: Vec<usize>,
}

impl PathStack {
    pub(super) fn new(top: &Path) -> Self {
        Self { deepest: top.into(), lengths: vec![top.as_os_str().len()] }
    }

    pub(super) fn last(&self) -> Option<&PathBuf> {
        self.lengths.last().map(|_| &self.deepest)
    }

    pub(super) fn push(&mut self, path: PathBuf) {
        self.lengths.push(path.as_os_str().len());
        self.deepest = path;
    }

    pub(super) fn pop(&mut self) {
        self.lengths.pop();
        let length = self.lengths.last().copied().unwrap_or_default();
        self.deepest = as_path(&self.deepest.as_os_str().as_bytes()[..length]).into();
    }
}

/// A host file, reached without following a symlink.
#[derive(Clone, Copy)]
pub(super) enum Handle<'a> {
    Open(BorrowedFd<'a>),
    /// A symlink or special file, which cannot be opened, by directory and name.
    Named(BorrowedFd<'a>, &'a [u8]),
}

impl Handle<'_> {
    /// The extended attribute calls have no form that takes a directory.
    fn path(directory: BorrowedFd<'_>, name: &[u8]) -> PathBuf {
        descriptor_path(directory).join(as_path(name))
    }

    pub(super) fn xattrs(self) -> Result<Vec<Xattr>> {
        let list = |buffer: &mut [u8]| match self {
            Self::Open(fd) => sys::flistxattr(fd, buffer),
            Self::Named(directory, name) => sys::llistxattr(Self::path(directory, name), buffer),
        };
        // Rustix clamps the length to the buffer's, so an empty one would always find none.
        if matches!(list(&mut [0]), Ok(0) | Err(Errno::NOTSUP | Errno::NOENT)) {
            return Ok(Vec::new());
        }
        let (mut names, mut value) = (vec![0; MAX_XATTR_BYTES], vec![0; MAX_XATTR_BYTES]);
        let length = list(&mut names)?;
        let mut xattrs = Vec::new();
        for xattr in names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
            let read = match self {
                Self::Open(fd) => sys::fgetxattr(fd, xattr, &mut value[..]),
                Self::Named(directory, name) => {
                    sys::lgetxattr(Self::path(directory, name), xattr, &mut value[..])
                }
            };
            match read {
                Err(Errno::NODATA) => {}
                Err(Errno::RANGE | Errno::TOOBIG) => {
                    return Err(Error::Limit { what: "an extended attribute", limit: "64 KiB" });
                }
                length => xattrs.push((xattr.into(), value[..length?].into())),
            }
        }
        Ok(xattrs)
    }

    fn set_xattr(self, xattr: &[u8], value: &[u8]) -> rustix::io::Result<()> {
        match self {
            Self::Open(fd) => sys::fsetxattr(fd, xattr, value, XattrFlags::empty()),
            Self::Named(directory, name) => {
                sys::lsetxattr(Self::path(directory, name), xattr, value, XattrFlags::empty())
            }
        }
    }

    /// Removes a list that the file has inherited on the host, or had before the copy.
    fn clear_acl(self, acl: &[u8]) -> rustix::io::Result<()> {
        // Few files have one, and looking costs less than removing, which the host journals.
        let found = match self {
            Self::Open(fd) => sys::fgetxattr(fd, acl, &mut [0u8][..]),
            Self::Named(directory, name) => sys::lgetxattr(Self::path(directory, name), acl, &mut [0u8][..]),
        };
        match (found, self) {
            (Err(Errno::NODATA | Errno::NOTSUP | Errno::NOENT), _) => Ok(()),
            (_, Self::Open(fd)) => sys::fremovexattr(fd, acl),
            (_, Self::Named(directory, name)) => sys::lremovexattr(Self::path(directory, name), acl),
        }
    }

    /// Gives the file exactly the access control lists among `xattrs`. Returns the mode that it
    /// is to have, which is narrower than `mode` where it is left with the wrong access list.
    fn restore_acls(
        self,
        file_type: FileType,
        mut mode: u32,
        xattrs: &[Xattr],
        warnings: &mut Vec<String>,
    ) -> u32 {
        let acls: &[_] = match file_type {
            FileType::Symlink => &[],
            FileType::Directory => &[(DEFAULT_ACL, "default ACL"), (ACCESS_ACL, "ACL")],
            _ => &[(ACCESS_ACL, "ACL")],
        };
        for &(acl, noun) in acls {
            let is_access = acl == ACCESS_ACL;
            if let Some((_, value)) = xattrs.iter().find(|(name, _)| **name == *acl) {
                let value = if is_access { acl_in_step(value, mode) } else { value.clone() };
                let Err(errno) = self.set_xattr(acl, &value) else { continue };
                let mut warning = format!("cannot keep its {noun}: {}", Error::from(errno));
                if is_access {
                    mode = mode_without_acl(&value, mode);
                    warning += &format!("; its mode is {mode:04o}, so that nobody gains access");
                }
                warnings.push(warning);
            }
            if let Err(errno) = self.clear_acl(acl) {
                warnings.push(format!(
                    "cannot remove the {noun} that it has on the host: {}",
                    Error::from(errno)
                ));
                // The group's bits are the mask of the list that stays.
                mode &= if is_access { !0o070 } else { !0 };
            }
        }
        mode
    }

    /// Gives the file its owner where that is permitted, then its extended
    /// attributes, access control lists, mode and times. Returns a warning for each attribute refused.
    pub(super) fn restore(
        self,
        file_type: FileType,
        attributes: &Attributes,
        xattrs: &[Xattr],
    ) -> Result<Vec<String>> {
        let chown = |uid: Option<u32>, gid: u32| {
            let uid = uid.filter(|&uid| uid != u32::MAX).map(Uid::from_raw);
            let gid = Some(gid).filter(|&gid| gid != u32::MAX).map(Gid::from_raw);
            match self {
                Self::Open(fd) => sys::fchown(fd, uid, gid),
                Self::Named(directory, name) => {
                    sys::chownat(directory, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)
                }
            }
        };
        let mut mode = attributes.mode;
        if chown(Some(attributes.uid), attributes.gid).is_err() {
            // Under another owner, set-id would grant what the original never did.
            mode &= if file_type == FileType::Directory { !0 } else { !SET_ID_BITS };
            let _ = chown(None, attributes.gid);
        }

        let mut warnings = Vec::new();
        // A list sets the mode too, which may take away the right to set other attributes.
        for (xattr, value) in xattrs.iter().filter(|(name, _)| !is_acl(name)) {
            let refused = |errno| {
                format!(
                    "cannot keep the extended attribute '{}': {}",
                    xattr.escape_ascii(),
                    Error::from(errno)
                )
            };
            warnings.extend(self.set_xattr(xattr, value).err().map(refused));
        }
        let mode = self.restore_acls(file_type, mode, xattrs, &mut warnings);

        let time = |time: Timestamp| Timespec { tv_sec: time.seconds, tv_nsec: time.nanos.into() };
        let times = Timestamps {
            last_access: time(attributes.accessed),
            last_modification: time(attributes.modified),
        };
        let mode = Mode::from_raw_mode(mode);
        let (moded, timed) = match self {
            Self::Open(fd) => (sys::fchmod(fd, mode), sys::futimens(fd, &times)),
            Self::Named(directory, name) => {
                // `chmod` follows a symlink, so it goes through a descriptor that cannot be one.
                let chmod = || {
                    let fd = sys::openat(
                        directory,
                        name,
                        OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                        Mode::empty(),
                    )?;
                    sys::chmod(descriptor_path(fd.as_fd()), mode)
                };
                let moded = if file_type == FileType::Symlink { Ok(()) } else { chmod() };
                (moded, sys::utimensat(directory, name, &times, AtFlags::SYMLINK_NOFOLLOW))
            }
        };
        for (what, outcome) in [("mode", moded), ("times", timed)] {
            match outcome {
                Err(errno @ (Errno::PERM | Errno::NOTSUP)) => {
                    warnings.push(format!("cannot keep its {what}: {}", Error::from(errno)))
                }
                outcome => outcome?,
            }
        }
        Ok(warnings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_cannot_take_its_acl_is_not_opened_to_its_group() {
        // user::rw- user:4000:r-- group::--- mask::r-- other::---
        let entries = [(1, 6, !0), (2, 4, 4000), (4, 0, !0), (0x10, 4, !0), (0x20, 0, !0)];
        let words = entries
            .into_iter()
            .flat_map(|(tag, permissions, id): (u32, u32, u32)| [tag | permissions << 16, id]);
        let acl = [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect();
        // A pipe has a mode, and no extended attributes.
        let (pipe, _) = std::io::pipe().unwrap();
        let warnings = Handle::Open(pipe.as_fd()).restore(
            FileType::File,
            &Attributes::own(0o640),
            &[(ACCESS_ACL.into(), acl)],
        );
        assert_eq!(
            warnings.unwrap(),
            ["cannot keep its ACL: operation not supported; its mode is 0600, so that nobody gains access"]
        );
        assert_eq!(sys::fstat(&pipe).unwrap().st_mode & 0o777, 0o600);
    }
}
