//! Locks on a file or block device, which hold however another process has reached it.
//!
//! They are open file description locks on single bytes. Those belong to an inode, so each is also
//! taken on the device's aliases. The writer of a block device claims it with `O_EXCL` besides,
//! which the kernel enforces across all nodes and against `mkfs` and `mount`.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use parking_lot::Mutex;

use super::host;
use super::locking::{Lock, Locking, WRITER_LOCK};

/// The kernel offers no way to wait for a claim, so it is tried this often.
const CLAIM_INTERVAL: Duration = Duration::from_millis(10);

fn request(kind: i32, numbers: Range<u64>) -> libc::flock {
    libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: numbers.start as _,
        l_len: (numbers.end - numbers.start) as _,
        l_pid: 0,
    }
}

/// One inode that locks are taken on.
struct LockedFile {
    file: Arc<File>,
    /// The lock type that stands for an exclusive lock. An alias that is open only for reading cannot take
    /// one, and takes a shared lock instead, which other processes still see.
    exclusive_kind: i32,
}

impl LockedFile {
    fn set(&self, number: u64, lock: Lock, waits: bool) -> io::Result<bool> {
        let kind = match lock {
            Lock::Shared => libc::F_RDLCK,
            Lock::Exclusive => self.exclusive_kind,
            Lock::Released => libc::F_UNLCK,
        };
        let request = request(kind, number..number + 1);
        loop {
            let call = if waits { FcntlArg::F_OFD_SETLKW(&request) } else { FcntlArg::F_OFD_SETLK(&request) };
            match fcntl(&self.file, call) {
                Ok(_) => return Ok(true),
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN | Errno::EACCES) if !waits => return Ok(false),
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

pub(super) struct FileLocks {
    /// The device itself, and then its aliases. Every process locks them in this order.
    files: Vec<LockedFile>,
    path: PathBuf,
    /// The descriptor that holds a block device exclusively.
    claim: Mutex<Option<File>>,
    has_dropped_cache: Once,
}

impl FileLocks {
    pub(super) fn new(file: Arc<File>, path: &Path) -> io::Result<Self> {
        let aliases = host::open_aliases(&file)?;
        let mut files = vec![LockedFile { file, exclusive_kind: libc::F_WRLCK }];
        for alias in aliases {
            let exclusive_kind =
                if host::is_open_for_writing(&alias)? { libc::F_WRLCK } else { libc::F_RDLCK };
            files.push(LockedFile { file: alias.into(), exclusive_kind });
        }
        Ok(Self { files, path: path.into(), claim: Mutex::default(), has_dropped_cache: Once::new() })
    }

    fn device(&self) -> &File {
        &self.files[0].file
    }

    /// Numbers that are the same for every way to reach the device.
    pub(super) fn disk_identity(&self) -> Option<(u64, u64)> {
        let innermost = self.files.last()?.file.metadata().ok()?;
        let is_block = innermost.file_type().is_block_device();
        Some(if is_block { (innermost.rdev(), 0) } else { host::identity(&innermost) })
    }

    /// Opens a block device exclusively. Returns `None` if something else has claimed it.
    pub(super) fn open_exclusively(&self) -> io::Result<Option<File>> {
        let open = |path: &Path| File::options().read(true).custom_flags(libc::O_EXCL).open(path);
        match host::reopen(self.device(), &self.path, open) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(None),
            opened => opened.map(Some),
        }
    }

    /// Becomes the device's only writer. Returns false while another program is, and fails if waiting would not help.
    fn try_claim(&self) -> io::Result<bool> {
        let busy = |reason: String| Err(io::Error::new(ErrorKind::ResourceBusy, reason));
        let (mut claim, metadata) = (self.claim.lock(), self.device().metadata()?);
        if let Some(node) = host::rival_loop(self.device()) {
            return busy(format!(
                "'{}' is a loop device over the same file; use only that, or detach it",
                node.display()
            ));
        }
        if claim.is_some() || !metadata.file_type().is_block_device() {
            return Ok(true);
        }
        *claim = self.open_exclusively()?;
        if claim.is_none() && host::is_used_by_kernel(metadata.rdev()) {
            return busy("it is mounted, or otherwise in use".into());
        }
        if claim.is_some() && self.files.len() > 1 {
            // A loop device may have cached blocks that an earlier writer of its backing file has since changed.
            self.has_dropped_cache.call_once(|| {
                let _ = rustix::fs::fadvise(self.device(), 0, None, rustix::fs::Advice::DontNeed);
            });
        }
        Ok(claim.is_some())
    }

    fn take(&self, number: u64, lock: Lock, waits: bool) -> io::Result<bool> {
        for file in &self.files {
            if !file.set(number, lock, waits)? {
                return Ok(false);
            }
        }
        while (number, lock) == (WRITER_LOCK, Lock::Exclusive) && !self.try_claim()? {
            if !waits {
                return Ok(false);
            }
            std::thread::sleep(CLAIM_INTERVAL);
        }
        Ok(true)
    }

    /// Takes a lock on every file or on none.
    fn take_whole(&self, number: u64, lock: Lock, waits: bool) -> io::Result<bool> {
        let outcome = self.take(number, lock, waits);
        if !matches!(outcome, Ok(true)) {
            self.release(number)?;
        }
        outcome
    }

    fn release(&self, number: u64) -> io::Result<()> {
        if number == WRITER_LOCK {
            *self.claim.lock() = None;
        }
        let outcomes: Vec<_> =
            self.files.iter().map(|file| file.set(number, Lock::Released, false)).collect();
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
    }
}

impl Locking for FileLocks {
    fn try_lock(&self, number: u64, lock: Lock) -> io::Result<bool> {
        match lock {
            Lock::Released => self.release(number).map(|()| true),
            lock => self.take_whole(number, lock, false),
        }
    }

    fn wait_lock(&self, number: u64) -> io::Result<()> {
        self.take_whole(number, Lock::Exclusive, true).map(drop)
    }

    fn lowest_lock(&self, mut numbers: Range<u64>) -> io::Result<Option<u64>> {
        let mut lowest = None;
        for LockedFile { file, .. } in &self.files {
            // The kernel reports any one conflicting lock, so the range is narrowed until none is left.
            while !numbers.is_empty() {
                let mut found = request(libc::F_WRLCK, numbers.clone());
                fcntl(file, FcntlArg::F_OFD_GETLK(&mut found))?;
                if i32::from(found.l_type) == libc::F_UNLCK {
                    break;
                }
                numbers.end = (found.l_start as u64).max(numbers.start);
                lowest = Some(numbers.end);
            }
        }
        Ok(lowest)
    }
}
