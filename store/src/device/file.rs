//! A pool member that is a regular file or a block device.
#![expect(unsafe_code, reason = "no safe wrapper offers open-file-description locks or sync_file_range")]

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::{Device, Lock, read_each, write_each, write_zeros};

/// The most that one system call writes. Given more, the kernel caches it in huge folios, which are
/// slow to come by, above all in a virtual machine; a copy to ext4 then takes several times as long.
const WRITE_BYTES: usize = 128 << 10;

pub(crate) struct FileDevice {
    file: File,
    path: PathBuf,
    writable: bool,
    /// A block device's size.
    fixed_length: Option<u64>,
}

impl FileDevice {
    /// Opens for writing where that is allowed, else for reading.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        match Self::options().write(true).open(path) {
            Ok(file) => Self::new(file, path, true),
            Err(error)
                if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) =>
            {
                Self::new(Self::options().open(path)?, path, false)
            }
            Err(error) => Err(error),
        }
    }

    /// Opens for writing, and creates the file, durably, if it is missing.
    /// Plain datasets hold their files' permissions in name only, so it is private.
    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        let file = Self::options().write(true).create(true).mode(0o600).open(path)?;
        let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        File::open(directory.unwrap_or(Path::new(".")))?.sync_all()?;
        Self::new(file, path, true)
    }

    /// Whether the kernel has it for a mounted file system, swap or the like.
    pub(crate) fn is_claimed(&self) -> bool {
        let claim = || OpenOptions::new().read(true).custom_flags(libc::O_EXCL).open(&self.path);
        self.fixed_length.is_some() && claim().is_err_and(|error| error.kind() == ErrorKind::ResourceBusy)
    }

    fn options() -> OpenOptions {
        let mut options = OpenOptions::new();
        // A FIFO given by mistake must be refused, not waited for.
        options.read(true).custom_flags(libc::O_NONBLOCK);
        options
    }

    fn new(mut file: File, path: &Path, writable: bool) -> io::Result<Self> {
        let fixed_length = match file.metadata()?.file_type() {
            kind if kind.is_file() => None,
            kind if kind.is_block_device() => Some(file.seek(SeekFrom::End(0))?),
            _ => return Err(io::Error::other("not a regular file or block device")),
        };
        Ok(Self { file, path: path.into(), writable, fixed_length })
    }

    /// `fallocate`, where a file system without it counts as success.
    fn allocate(&self, flags: FallocateFlags, range: Range<u64>) -> io::Result<()> {
        if self.fixed_length.is_some() {
            return Ok(());
        }
        match rustix::fs::fallocate(&self.file, flags, range.start, range.end - range.start) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => Ok(()),
            result => Ok(result?),
        }
    }

    fn fcntl_lock(&self, command: i32, kind: i32, numbers: Range<u64>) -> io::Result<libc::flock> {
        // SAFETY: `flock` is plain integers, for which zero is valid.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        lock.l_type = kind as _;
        lock.l_whence = libc::SEEK_SET as _;
        lock.l_start = numbers.start as _;
        lock.l_len = (numbers.end - numbers.start) as _;
        // SAFETY: the descriptor is open, and the lock commands take a pointer to a `flock`.
        while unsafe { libc::fcntl(self.file.as_raw_fd(), command, &raw mut lock) } != 0 {
            let error = io::Error::last_os_error();
            if error.kind() != ErrorKind::Interrupted {
                return Err(error);
            }
        }
        Ok(lock)
    }
}

impl Device for FileDevice {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut pieces = bytes.chunks(WRITE_BYTES).zip((offset..).step_by(WRITE_BYTES));
        pieces.try_for_each(|(piece, offset)| self.file.write_all_at(piece, offset))
    }

    fn read_vectored(&self, offset: u64, parts: &mut [&mut [u8]]) -> io::Result<()> {
        let length = parts.iter().map(|part| part.len()).sum();
        let mut slices: Vec<_> = parts.iter_mut().map(|part| IoSliceMut::new(part)).collect();
        match rustix::io::preadv(&self.file, &mut slices, offset) {
            Ok(read) if read == length => Ok(()),
            // The plain call goes on after a short read, or says why it cannot.
            _ => read_each(self, offset, parts),
        }
    }

    fn write_vectored(&self, mut offset: u64, parts: &[&[u8]]) -> io::Result<()> {
        let longest = parts.iter().map(|part| part.len()).fold(1, usize::max);
        for group in parts.chunks((WRITE_BYTES / longest).max(1)) {
            let length: usize = group.iter().map(|part| part.len()).sum();
            let slices: Vec<_> = group.iter().map(|part| IoSlice::new(part)).collect();
            match (group.len() > 1).then(|| rustix::io::pwritev(&self.file, &slices, offset)) {
                Some(Ok(written)) if written == length => {}
                None | Some(Ok(_) | Err(Errno::INTR)) => write_each(self, offset, group)?,
                Some(Err(error)) => return Err(error.into()),
            }
            offset += length as u64;
        }
        Ok(())
    }

    fn zero(&self, range: Range<u64>) -> io::Result<()> {
        // On a block device too, this succeeds only if the range then reads as zeros.
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&self.file, punch, range.start, range.end - range.start)
            .or_else(|_| write_zeros(self, range))
    }

    fn open_peer(&self, path: &Path) -> Option<Arc<dyn Device>> {
        Some(Arc::new(Self::open(path).ok()?))
    }

    fn is_slow_to_flush(&self) -> bool {
        true
    }

    fn flush(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        match self.fixed_length {
            Some(_) => Ok(()),
            None => self.file.set_len(bytes),
        }
    }

    fn discard(&self, range: Range<u64>) -> io::Result<()> {
        self.allocate(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, range)
    }

    fn length(&self) -> io::Result<u64> {
        self.fixed_length.map_or_else(|| Ok(self.file.metadata()?.len()), Ok)
    }

    fn path(&self) -> &Path {
        &self.path
    }

    fn is_writable(&self) -> bool {
        self.writable
    }

    fn fixed_length(&self) -> Option<u64> {
        self.fixed_length
    }

    fn host_disk(&self) -> Option<u64> {
        self.identity().filter(|_| self.fixed_length.is_none()).map(|(disk, _)| disk)
    }

    fn host_capacity(&self, sharers: u64) -> Option<u64> {
        if self.fixed_length.is_some() {
            return None;
        }
        // Some file systems, such as an unbounded tmpfs, report no size at all.
        let host = rustix::fs::fstatvfs(&self.file).ok().filter(|host| host.f_blocks > 0)?;
        Some(
            host.f_bavail.saturating_mul(host.f_frsize) / sharers + self.file.metadata().ok()?.blocks() * 512,
        )
    }

    fn identity(&self) -> Option<(u64, u64)> {
        self.file.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
    }

    fn back(&self, range: Range<u64>) -> io::Result<()> {
        self.allocate(FallocateFlags::empty(), range)
    }

    fn start_flush(&self, range: Range<u64>) {
        let (offset, length) = (range.start as _, (range.end - range.start) as _);
        // SAFETY: the descriptor is open, and the call touches no memory of ours.
        // It does not wait, so it leaves any write error for `flush` to report.
        unsafe { libc::sync_file_range(self.file.as_raw_fd(), offset, length, libc::SYNC_FILE_RANGE_WRITE) };
    }

    fn forget_cached(&self) {
        let _ = rustix::fs::fadvise(&self.file, 0, None, rustix::fs::Advice::DontNeed);
    }

    fn try_lock(&self, number: u64, lock: Lock) -> io::Result<bool> {
        let kind = match lock {
            Lock::Shared => libc::F_RDLCK,
            Lock::Exclusive => libc::F_WRLCK,
            Lock::Released => libc::F_UNLCK,
        };
        match self.fcntl_lock(libc::F_OFD_SETLK, kind, number..number + 1) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
            result => result.map(|_| true),
        }
    }

    fn wait_lock(&self, number: u64) -> io::Result<()> {
        self.fcntl_lock(libc::F_OFD_SETLKW, libc::F_WRLCK, number..number + 1).map(drop)
    }

    fn lowest_lock(&self, mut numbers: Range<u64>) -> io::Result<Option<u64>> {
        let mut lowest = None;
        // The kernel reports any one conflicting lock, so narrow until none is left.
        while !numbers.is_empty() {
            let found = self.fcntl_lock(libc::F_OFD_GETLK, libc::F_WRLCK, numbers.clone())?;
            if i32::from(found.l_type) == libc::F_UNLCK {
                break;
            }
            numbers.end = (found.l_start as u64).max(numbers.start);
            lowest = Some(numbers.end);
        }
        Ok(lowest)
    }
}
