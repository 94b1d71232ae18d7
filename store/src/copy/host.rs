//! Files on the host: their identities, attributes and extended attributes.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::fs::{self as sys, AtFlags, Gid, Mode, OFlags, Stat, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use crate::device::Volume;
use crate::error::as_path;
use crate::format::inode::{Attributes, FileType, MAX_XATTR_BYTES, Timestamp};
use crate::fs::Xattr;
use crate::{Error, Result};

const SET_ID_BITS: u32 = 0o6000;

/// A host file's device and inode number.
pub(super) type Identity = (u64, u64);

pub(super) fn identity(stat: &Stat) -> Identity {
    (stat.st_dev as _, stat.st_ino as _)
}

/// The files that the pool itself is made of.
pub(super) fn members(volume: &Volume) -> Vec<Identity> {
    volume.members().filter_map(|member| member.identity()).collect()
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

/// The path under which this process sees an open descriptor.
pub(super) fn descriptor_path(fd: BorrowedFd<'_>) -> PathBuf {
    match fd.as_raw_fd() {
        libc::AT_FDCWD => ".".into(),
        fd => format!("/proc/self/fd/{fd}").into(),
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

    /// Gives the file its owner where that is permitted, then its extended
    /// attributes, mode and times. Returns a warning for each attribute refused.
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
        for (xattr, value) in xattrs {
            let set = match self {
                Self::Open(fd) => sys::fsetxattr(fd, &**xattr, value, XattrFlags::empty()),
                Self::Named(directory, name) => {
                    sys::lsetxattr(Self::path(directory, name), &**xattr, value, XattrFlags::empty())
                }
            };
            let refused = |errno| {
                format!(
                    "cannot keep the extended attribute '{}': {}",
                    xattr.escape_ascii(),
                    Error::from(errno)
                )
            };
            warnings.extend(set.err().map(refused));
        }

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
