//! An open volume or snapshot of one as a disk: reads and writes by offset, on top of the engine.
//!
//! Nothing above this caches a volume's contents. So a write that has returned is in the next snapshot,
//! and a read finds what a rollback or a change of size has left.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use rustix::io::Errno;

use crate::engine::{Gate, Handle, Origin, Seek, Source};
use crate::format::ids::Ino;
use crate::format::inode::{Inode, Kind};
use crate::{Error, Result};

/// A long write is admitted in pieces of this size, so that a reserved volume always has room for one.
const PIECE_BYTES: usize = 1 << 20;
/// How long a write to a reserved volume waits for a reader to let go of the space that it needs.
const PINNED_SPACE_TIMEOUT: Duration = Duration::from_secs(2);
/// The most stored blocks that one call of [`Volume::extents`] looks at.
const BLOCKS_PER_SEARCH: usize = 4096;

/// A run of a volume's bytes that are all stored, or all a hole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub bytes: u64,
    pub is_hole: bool,
}

pub(crate) struct Volume {
    pub handle: Handle,
    /// Whether it was opened read-only. The `readonly` property is apart from this.
    is_read_only: bool,
    /// Shared by every write, and taken whole by one that must have all the room there is.
    writers: RwLock<()>,
    /// How many flushes have begun, and the number of the last that has succeeded.
    flushes_begun: AtomicU64,
    flushed: Mutex<u64>,
}

/// The image, which no command replaces or resizes while this lives.
struct Pinned {
    ino: Ino,
    inode: Inode,
    _gate: Gate,
}

impl Pinned {
    /// A range that must lie within the volume, or fail with `beyond`.
    fn range(&self, offset: u64, length: u64, beyond: Errno) -> Result<Range<u64>> {
        Ok(offset..offset.checked_add(length).filter(|&end| end <= self.inode.size).ok_or(beyond)?)
    }
}

impl Volume {
    pub(crate) fn new(handle: Handle, is_read_only: bool) -> Result<Self> {
        // If there is no room for that yet, the log stays, and the volume shows what it holds.
        handle.recover()?;
        let (writers, flushes_begun, flushed) = Default::default();
        let volume = Self { handle, is_read_only, writers, flushes_begun, flushed };
        volume.image().map(|_| volume)
    }

    fn pin(&self) -> Result<Pinned> {
        let gate = self.handle.pin_inodes(&[])?;
        let (ino, inode) = self.handle.read(|state| state.files.fs.image())?;
        Ok(Pinned { ino, inode, _gate: gate })
    }

    /// Its present size, block size and times.
    pub(crate) fn image(&self) -> Result<Inode> {
        self.pin().map(|image| image.inode)
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.is_read_only {
            return Err(Error::ReadOnly { dataset: self.handle.name.clone() });
        }
        self.handle.check_writable()
    }

    /// Whether a failed commit has cost it writes that had returned.
    pub(crate) fn has_lost_writes(&self) -> bool {
        self.handle.head.resets() > 0
    }

    /// Later writes would build on the lost ones, so they fail until the volume is opened again.
    pub(crate) fn check_nothing_lost(&self) -> Result<()> {
        if self.has_lost_writes() { Err(Errno::IO.into()) } else { Ok(()) }
    }

    /// Gives `deliver` a range, which must lie within the volume. `deliver` may wait, and holds nothing up.
    pub(crate) fn read(&self, offset: u64, length: u64, deliver: impl FnOnce(&[IoSlice<'_>])) -> Result<()> {
        let image = self.pin()?;
        image.range(offset, length, Errno::INVAL)?;
        self.handle.read_at(Source::Head, image.ino, offset, length, |slices| {
            drop(image);
            deliver(slices);
        })
    }

    /// Writes within the volume. Beyond its end it fails with `ENOSPC`, as a disk does.
    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let image = self.pin_for_change()?;
        let offsets = image.range(offset, bytes.len() as u64, Errno::NOSPC)?.step_by(PIECE_BYTES);
        offsets.zip(bytes.chunks(PIECE_BYTES)).try_for_each(|(offset, piece)| {
            self.change(|| self.handle.write(image.ino, offset, piece, Origin::Program, |_, _| Ok(())))
        })?;
        self.finish_change(image)
    }

    /// Makes a range read as zeros, and frees the blocks that lie wholly within it.
    pub(crate) fn zero(&self, offset: u64, length: u64, beyond: Errno) -> Result<()> {
        let image = self.pin_for_change()?;
        let range = image.range(offset, length, beyond)?;
        if range.is_empty() {
            return Ok(());
        }
        let touch = |_: &mut _, inode: &mut Inode| {
            inode.touch();
            Ok(())
        };
        self.change(|| self.handle.clear(image.ino, range.clone(), Origin::Program, touch))?;
        self.finish_change(image)
    }

    fn finish_change(&self, image: Pinned) -> Result<()> {
        drop(image);
        if self.handle.syncs_always() { self.flush() } else { Ok(()) }
    }

    fn pin_for_change(&self) -> Result<Pinned> {
        self.check_writable().and_then(|()| self.check_nothing_lost()).and_then(|()| self.pin())
    }

    /// Makes a change that can be repeated. A reserved volume lacks room only for a moment: another write
    /// has taken what a commit had freed, or a reader such as `list` has pinned that.
    fn change(&self, change: impl Fn() -> Result<()>) -> Result<()> {
        let lacks_room = |outcome: &Result<()>| outcome.as_ref().is_err_and(Error::is_out_of_space);
        let shared = self.writers.read();
        let outcome = change();
        drop(shared);
        if !lacks_room(&outcome) || !self.handle.head.state()?.settings.is_reserved {
            return outcome;
        }
        let deadline = Instant::now() + PINNED_SPACE_TIMEOUT;
        let _alone = self.writers.write();
        loop {
            match change() {
                outcome if lacks_room(&outcome) && Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                outcome => return outcome,
            }
        }
    }

    /// Makes every change that has returned durable. Callers that wait together share one flush.
    pub(crate) fn flush(&self) -> Result<()> {
        let begun_before = self.flushes_begun.load(SeqCst);
        let mut flushed = self.flushed.lock();
        if *flushed <= begun_before {
            let number = self.flushes_begun.fetch_add(1, SeqCst) + 1;
            self.handle.sync()?;
            *flushed = number;
        }
        self.check_nothing_lost()
    }

    /// The first extents of a range that is not empty: at least one, and at most `most`.
    pub(crate) fn extents(&self, offset: u64, length: u64, most: usize) -> Result<Vec<Extent>> {
        let image = self.pin()?;
        let (range, block) =
            (image.range(offset, length, Errno::INVAL)?, u64::from(image.inode.record_bytes));
        let key = |number| Kind::Record.of(image.ino).at(number);
        let keys = key(range.start / block)..key(range.end.div_ceil(block));
        self.handle.read(|state| {
            let mut stored =
                state.files.fs.tree.range(keys.clone()).map(|item| item.map(|item| item.key.index));
            let mut in_memory = state.files.records(keys.clone()).map(|(key, _)| key.index).peekable();
            let (mut next_stored, mut at) = (stored.next().transpose()?, range.start);
            let mut extents: Vec<Extent> = Vec::new();
            for _ in 0..BLOCKS_PER_SEARCH {
                // A block is in memory or in the tree, never both.
                let number = match in_memory.next_if(|&number| next_stored.is_none_or(|next| number < next)) {
                    Some(number) => Some(number),
                    None => std::mem::replace(&mut next_stored, stored.next().transpose()?),
                };
                let data = number.map_or(range.end..range.end, |number| number * block..(number + 1) * block);
                for (end, is_hole) in [(data.start, true), (data.end.min(range.end), false)] {
                    let bytes = end.saturating_sub(at);
                    at += bytes;
                    match extents.last_mut() {
                        _ if bytes == 0 => {}
                        Some(last) if last.is_hole == is_hole => last.bytes += bytes,
                        _ => extents.push(Extent { bytes, is_hole }),
                    }
                }
                if at == range.end || extents.len() > most {
                    break;
                }
            }
            extents.truncate(most);
            Ok(extents)
        })
    }

    /// The first offset from `offset` on that is in a stored block, or in none.
    pub(crate) fn seek(&self, offset: u64, sought: Seek) -> Result<u64> {
        let image = self.pin()?;
        self.handle.seek(Source::Head, image.ino, offset, sought)
    }
}
