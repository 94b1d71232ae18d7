//! Making host files out of sight, and giving each its name once it is whole.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustix::fs::{self as sys, AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

use crate::Result;
use crate::crypto::random_guid;
use crate::device::descriptor_path;

/// A file without a name can be given one only through /proc.
static HAS_PROC: LazyLock<bool> = LazyLock::new(|| Path::new("/proc/self/fd").exists());

/// A name in a host directory. Nothing is reached by path, so no symlink can redirect a write.
#[derive(Clone)]
pub(super) struct Spot {
    pub directory: Arc<OwnedFd>,
    pub name: Box<[u8]>,
}

fn temporary_name() -> Box<[u8]> {
    format!(".cenote-{:016x}", random_guid().number()).into_bytes().into()
}

impl Spot {
    /// Runs `make` for this name or, if it is taken, for another that then replaces it.
    pub(super) fn publish(
        &self,
        make: impl Fn(BorrowedFd<'_>, &[u8]) -> rustix::io::Result<()>,
    ) -> Result<()> {
        match make(self.directory.as_fd(), &self.name) {
            Err(Errno::EXIST) => {
                let temporary = Temporary(Spot { name: temporary_name(), ..self.clone() });
                make(self.directory.as_fd(), &temporary.0.name)?;
                temporary.replace(self)
            }
            made => Ok(made?),
        }
    }
}

/// A name that is removed when dropped.
struct Temporary(Spot);

impl Temporary {
    fn replace(self, spot: &Spot) -> Result<()> {
        Ok(sys::renameat(&self.0.directory, &*self.0.name, &spot.directory, &*spot.name)?)
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let _ = sys::unlinkat(&self.0.directory, &*self.0.name, AtFlags::empty());
    }
}

/// A regular file that has no name yet. Where the file system allows, it has
/// none at all, so that not even a kill leaves a part of it behind.
pub(super) struct Draft {
    pub file: Arc<File>,
    spot: Spot,
    temporary: Option<Temporary>,
}

impl Draft {
    pub(super) fn new(spot: Spot) -> Result<Self> {
        let open = |name: &[u8], flags| {
            sys::openat(
                &spot.directory,
                name,
                flags | OFlags::WRONLY | OFlags::CLOEXEC,
                Mode::RUSR | Mode::WUSR,
            )
        };
        let (fd, temporary) = match HAS_PROC.then(|| open(b".", OFlags::TMPFILE)) {
            None | Some(Err(Errno::NOTSUP | Errno::ISDIR)) => {
                let name = temporary_name();
                (open(&name, OFlags::CREATE | OFlags::EXCL)?, Some(Temporary(Spot { name, ..spot.clone() })))
            }
            Some(opened) => (opened?, None),
        };
        Ok(Self { file: Arc::new(fd.into()), spot, temporary })
    }

    pub(super) fn publish(self) -> Result<()> {
        if let Some(temporary) = self.temporary {
            return temporary.replace(&self.spot);
        }
        let path = descriptor_path(self.file.as_fd());
        self.spot.publish(|directory, name| sys::linkat(CWD, &path, directory, name, AtFlags::SYMLINK_FOLLOW))
    }
}
