//! A pool member that is a regular file or a block device.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::ballast::{Ballast, free_bytes};
use super::direct::Direct;
use super::file_locks::FileLocks;
use super::{Device, Locking, WRITER_LOCK, host, read_each, write_each, write_zeros};

/// The most that one system call writes. Given more, the kernel caches it in huge folios, which are
/// slow to come by, above all in a virtual machine; a copy to ext4 then takes several times as long.
const WRITE_BYTES: usize = 128 << 10;

pub(crate) struct FileDevice {
    file: Arc<File>,
    path: PathBuf,
    /// The same path, for use after the working directory has changed.
    absolute_path: PathBuf,
    identity: (u64, u64),
    writable: bool,
    /// Set if it was opened for reading by choice.
    is_protected: bool,
    is_block_device: bool,
    locks: FileLocks,
    ballast: Ballast,
    /// It is opened when it is first needed.
    direct: OnceLock<Option<Direct>>,
}

impl FileDevice {
    /// Opens for writing where that is allowed, else for reading.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        Self::from_file(host::open(path)?, path)
    }

    /// Opens for reading, so that nothing can be written through it.
    pub(crate) fn open_read_only(path: &Path) -> io::Result<Self> {
        Ok(Self {
            is_protected: true,
            ..Self::from_file(host::open_with(&mut File::options(), path)?, path)?
        })
    }

    /// Opens for writing, and creates the file, durably, if it is missing. Only its owner may read a new
    /// file, because whoever can read the pool can read every plain file in it, whatever that file's mode.
    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        let file = host::open_with(File::options().write(true).create(true).mode(0o600), path)?;
        let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        File::open(directory.unwrap_or(Path::new(".")))?.sync_all()?;
        Self::from_file(file, path)
    }

    /// Takes a file that is open already, and that messages are to call `path`. The device
    /// shares its locks with every duplicate of the descriptor, in whichever process.
    pub(crate) fn from_file(file: File, path: &Path) -> io::Result<Self> {
        let (metadata, file) = (file.metadata()?, Arc::new(file));
        let is_block_device = metadata.file_type().is_block_device();
        if !is_block_device && !metadata.is_file() {
            return Err(io::Error::other("not a regular file or block device"));
        }
        let absolute_path = std::path::absolute(path).unwrap_or(path.into());
        Ok(Self {
            writable: host::is_open_for_writing(&file)?,
            is_protected: false,
            locks: FileLocks::new(file.clone(), &absolute_path)?,
            file,
            path: path.into(),
            absolute_path,
            identity: host::identity(&metadata),
            is_block_device,
            ballast: Ballast::default(),
            direct: OnceLock::new(),
        })
    }

    /// Whether something other than a pool's writer has claimed it, such as a mounted file system or swap.
    pub(crate) fn is_claimed(&self) -> bool {
        self.is_block_device
            && matches!(self.locks.open_exclusively(), Ok(None))
            && !matches!(self.locks.lowest_lock(WRITER_LOCK..WRITER_LOCK + 1), Ok(Some(_)))
    }

    /// Numbers that are the same for every node of a block device, and for a loop device and its backing file.
    pub(crate) fn disk_identity(&self) -> (u64, u64) {
        self.locks.disk_identity().unwrap_or(self.identity)
    }

    fn direct(&self) -> Option<&Direct> {
        self.direct.get_or_init(|| Direct::new(&self.file, || self.reopen())).as_ref()
    }

    /// Runs a write through the page cache.
    fn buffered<T>(&self, write: impl FnOnce() -> T) -> T {
        let _alone = self.direct().map(Direct::exclude);
        write()
    }

    /// `fallocate`, where a file system without it counts as success.
    fn allocate(&self, flags: FallocateFlags, range: Range<u64>) -> io::Result<()> {
        if self.is_block_device {
            return Ok(());
        }
        match rustix::fs::fallocate(&self.file, flags, range.start, range.end - range.start) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => Ok(()),
            result => Ok(result?),
        }
    }
}

impl Device for FileDevice {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut pieces = bytes.chunks(WRITE_BYTES).zip((offset..).step_by(WRITE_BYTES));
        pieces.try_for_each(|(piece, offset)| {
            self.ballast.spend_on(|| self.buffered(|| self.file.write_all_at(piece, offset)))
        })
    }

    fn read_vectored(&self, offset: u64, parts: &mut [&mut [u8]]) -> io::Result<()> {
        let length: usize = parts.iter().map(|part| part.len()).sum();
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
            match (group.len() > 1)
                .then(|| self.buffered(|| rustix::io::pwritev(&self.file, &slices, offset)))
            {
                Some(Ok(written)) if written == length => {}
                None | Some(Ok(_) | Err(Errno::INTR | Errno::NOSPC | Errno::DQUOT)) => {
                    write_each(self, offset, group)?
                }
                Some(Err(error)) => return Err(error.into()),
            }
            offset += length as u64;
        }
        Ok(())
    }

    fn has_direct_io(&self) -> bool {
        self.direct().is_some()
    }

    fn read_direct(&self, offset: u64, buffer: &mut [u8]) -> io::Result<bool> {
        self.direct().map_or(Ok(false), |direct| direct.read(offset, buffer))
    }

    fn write_direct(&self, offset: u64, bytes: &[u8]) -> io::Result<bool> {
        self.direct().map_or(Ok(false), |direct| self.ballast.spend_on(|| direct.write(offset, bytes)))
    }

    fn write_durably(&self, offset: u64, parts: &[&[u8]]) -> io::Result<bool> {
        self.direct()
            .map_or(Ok(false), |direct| self.ballast.spend_on(|| direct.write_durably(offset, parts)))
    }

    fn zero(&self, range: Range<u64>) -> io::Result<()> {
        // On a block device too, this succeeds only if the range then reads as zeros.
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&self.file, punch, range.start, range.end - range.start)
            .or_else(|_| write_zeros(self, range))
    }

    fn open_peer(&self, path: &Path) -> Option<Arc<dyn Device>> {
        Some(Arc::new(if self.is_protected { Self::open_read_only(path) } else { Self::open(path) }.ok()?))
    }

    fn is_slow_to_flush(&self) -> bool {
        true
    }

    fn flush(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        if self.is_block_device { Ok(()) } else { self.ballast.spend_on(|| self.file.set_len(bytes)) }
    }

    fn discard(&self, range: Range<u64>) -> io::Result<()> {
        self.allocate(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, range)
    }

    fn length(&self) -> io::Result<u64> {
        // All I/O gives its own offset, so moving the descriptor's disturbs nothing.
        if self.is_block_device {
            (&*self.file).seek(SeekFrom::End(0))
        } else {
            Ok(self.file.metadata()?.len())
        }
    }

    fn path(&self) -> &Path {
        &self.path
    }

    fn locking(&self) -> &dyn Locking {
        &self.locks
    }

    fn reopen(&self) -> Option<File> {
        let open = |path: &Path| host::open_with(File::options().write(self.writable), path);
        host::reopen(&self.file, &self.absolute_path, open).ok()
    }

    fn is_writable(&self) -> bool {
        self.writable
    }

    fn why_read_only(&self) -> Option<String> {
        self.is_protected.then(|| "it was imported with readonly=on".into())
    }

    fn fixed_length(&self) -> Option<u64> {
        self.is_block_device.then(|| self.length().unwrap_or(0))
    }

    fn host_disk(&self) -> Option<u64> {
        (!self.is_block_device).then_some(self.identity.0)
    }

    fn host_capacity(&self, sharers: u64) -> Option<u64> {
        if self.is_block_device {
            return None;
        }
        let held = self.held_bytes() + self.ballast.bytes();
        Some((free_bytes(&self.file)? / sharers).saturating_add(held))
    }

    fn held_bytes(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.blocks() * 512)
    }

    fn next_data(&self, offset: u64) -> Option<u64> {
        match rustix::fs::seek(&self.file, rustix::fs::SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => None,
            found => Some(found.unwrap_or(offset)),
        }
    }

    fn owner(&self) -> Option<u32> {
        self.file.metadata().ok().map(|metadata| metadata.uid())
    }

    fn identity(&self) -> Option<(u64, u64)> {
        Some(self.identity)
    }

    fn preallocate(&self, range: Range<u64>) -> io::Result<()> {
        self.ballast.spend_on(|| self.allocate(FallocateFlags::empty(), range.clone()))
    }

    fn set_ballast(&self, bytes: u64, sharers: u64) -> bool {
        self.is_block_device || self.ballast.set(&self.file, &self.absolute_path, bytes, sharers)
    }

    #[expect(unsafe_code, reason = "no crate in use wraps sync_file_range")]
    fn start_flush(&self, range: Range<u64>) {
        let (offset, length) = (range.start as _, (range.end - range.start) as _);
        // SAFETY: the descriptor is open, and the call touches no memory of ours.
        // It does not wait, so it leaves any write error for `flush` to report.
        unsafe { libc::sync_file_range(self.file.as_raw_fd(), offset, length, libc::SYNC_FILE_RANGE_WRITE) };
    }

    fn forget_cached(&self) {
        let _ = rustix::fs::fadvise(&self.file, 0, None, rustix::fs::Advice::DontNeed);
    }
}
