//! Direct I/O: reading and writing a file past the host's page cache.
//!
//! The page cache costs a copy and a fresh page for every 4 KiB, which is more than the cipher costs. Small I/O
//! still goes through it, in this process and in others. Linux keeps the two kinds coherent as long as a direct
//! write is synchronous and no buffered write runs beside it, which [`Direct::exclude`] sees to.

use std::fs::File;
use std::io::{self, IoSlice, Read};
use std::os::unix::fs::FileExt;

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use rustix::fs::{AtFlags, OFlags, StatxFlags};
use rustix::io::ReadWriteFlags;

use super::buffer::{Buffer, HUGE_PAGE_BYTES};
use crate::format::UNIT;

/// Transfers at least this long go past the host's cache where they can. Other writes of this length, over all
/// columns, are sent on their way at once, to keep the disks busy. Both have their space allocated in one step.
pub(super) const BULK_BYTES: usize = 256 << 10;
/// The most buffers that are kept for durable writes, which are short and seldom overlap.
const MAX_SPARE: usize = 2;

/// A file's second descriptor, which has `O_DIRECT`.
pub(super) struct Direct {
    file: File,
    /// Shared by direct writes, and taken whole by a buffered one.
    writing: RwLock<()>,
    spare: Mutex<Vec<Buffer>>,
}

fn is_aligned(bytes: &[u8]) -> bool {
    bytes.as_ptr().addr().is_multiple_of(UNIT)
}

/// Turns the outcome of a call into whether it was done. The kernel refuses some for their shape.
fn unless_refused(outcome: io::Result<()>) -> io::Result<bool> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

impl Direct {
    /// `reopen` must give a descriptor of its own for `file`. It is `None` unless the host says that it does direct
    /// I/O in units, as ext4 and XFS do from Linux 6.1 on. Some others take the flag, and are slower with it.
    pub(super) fn new(file: &File, reopen: impl FnOnce() -> Option<File>) -> Option<Self> {
        let status = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok()?;
        let alignments = [status.stx_dio_mem_align, status.stx_dio_offset_align];
        alignments.iter().all(|&bytes| (1..=UNIT).contains(&(bytes as usize))).then_some(())?;
        let file = reopen()?;
        rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).ok()?;
        Some(Self { file, writing: RwLock::default(), spare: Mutex::default() })
    }

    /// Holds back direct writes, during a buffered one. A page that turns dirty while a direct write
    /// covers part of its folio cannot be dropped afterwards, and the next flush would fail.
    pub(super) fn exclude(&self) -> RwLockWriteGuard<'_, ()> {
        self.writing.write()
    }

    /// Fills `buffer`. It returns false if the caller must use the page cache instead, as the writes do.
    pub(super) fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<bool> {
        if is_aligned(buffer) { unless_refused(self.file.read_exact_at(buffer, offset)) } else { Ok(false) }
    }

    pub(super) fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<bool> {
        let _writing = self.writing.read();
        if is_aligned(bytes) { unless_refused(self.file.write_all_at(bytes, offset)) } else { Ok(false) }
    }

    fn write_all_durably(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let _writing = self.writing.read();
        let write =
            || rustix::io::pwritev2(&self.file, &[IoSlice::new(bytes)], offset, ReadWriteFlags::DSYNC);
        match rustix::io::retry_on_intr(write)? {
            written if written == bytes.len() => Ok(()),
            // The caller writes it all again through the page cache, which says what the obstacle is.
            _ => Err(io::ErrorKind::InvalidInput.into()),
        }
    }

    /// Writes `parts` and makes them durable, without waiting for what else is dirty in the page cache.
    pub(super) fn write_durably(&self, mut offset: u64, parts: &[&[u8]]) -> io::Result<bool> {
        let spare = self.spare.lock().pop();
        let Some(mut buffer) = spare.or_else(|| Buffer::new(HUGE_PAGE_BYTES).ok()) else { return Ok(false) };
        let empty: Box<dyn Read> = Box::new(io::empty());
        let mut source = parts.iter().fold(empty, |source, &part| Box::new(source.chain(part)));
        let end = offset + parts.iter().map(|part| part.len() as u64).sum::<u64>();
        let mut outcome = Ok(());
        while outcome.is_ok() && offset < end {
            let piece = &mut buffer[..HUGE_PAGE_BYTES.min((end - offset) as usize)];
            outcome = source.read_exact(piece).and_then(|()| self.write_all_durably(offset, piece));
            offset += piece.len() as u64;
        }
        let mut spare = self.spare.lock();
        spare.push(buffer);
        spare.truncate(MAX_SPARE);
        unless_refused(outcome)
    }
}
