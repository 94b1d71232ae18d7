//! Storage: the one trait that all pool I/O passes through, and the vdev over it.

mod ballast;
mod buffer;
mod capacity;
mod direct;
mod extents;
mod file;
mod file_locks;
mod fixed;
mod held_locks;
mod host;
#[cfg(test)]
mod host_tests;
mod locking;
mod locks;
mod member_set;
mod membership;
#[cfg(test)]
pub(crate) mod memory;
mod meter;
mod mirrored;
mod notes;
mod parity;
mod repair;
mod source;
#[cfg(test)]
mod tests;
mod vdev;

use std::any::Any;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub(crate) use buffer::{Buffer, HUGE_PAGE_BYTES};
pub(crate) use extents::{Located, Route};
pub(crate) use file::FileDevice;
pub(crate) use fixed::ALL_COLUMNS;
pub(crate) use host::{descriptor_path, is_stored_in};
pub(crate) use locking::{Lock, Locking, WRITER_LOCK};
pub(crate) use member_set::{Member, read_label};
pub(crate) use membership::Joining;
pub use meter::IoMeter;
pub(crate) use repair::Repair;
pub(crate) use source::Source;
pub(crate) use vdev::Vdev;

use crate::Error;

/// One member of a pool.
///
/// Until `flush` returns, any part of an earlier write, resize or discard may
/// be lost, in any order. The methods with defaults are hints and host
/// services: the pool's integrity does not rest on them.
pub(crate) trait Device: Any + Send + Sync {
    /// Fills `buffer`, or fails with `UnexpectedEof` past the end.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// Writes all of `bytes`, growing the device if it can.
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;

    fn flush(&self) -> io::Result<()>;

    /// Sets the length. A device of fixed size ignores it.
    fn resize(&self, bytes: u64) -> io::Result<()>;

    /// Lets the host take a range back. Its content is unspecified afterwards.
    fn discard(&self, range: Range<u64>) -> io::Result<()>;

    fn length(&self) -> io::Result<u64>;

    /// What to call it in messages.
    fn path(&self) -> &Path;

    /// The locks through which it is shared with other handles.
    fn locking(&self) -> &dyn Locking;

    /// Fills `parts`, which follow each other on the device.
    fn read_vectored(&self, offset: u64, parts: &mut [&mut [u8]]) -> io::Result<()> {
        read_each(self, offset, parts)
    }

    /// Writes `parts`, one after the other.
    fn write_vectored(&self, offset: u64, parts: &[&[u8]]) -> io::Result<()> {
        write_each(self, offset, parts)
    }

    /// Whether [`Self::read_direct`] and [`Self::write_direct`] can do anything.
    fn has_direct_io(&self) -> bool {
        false
    }

    /// Fills `buffer` past the host's cache. It does nothing and returns false if it cannot.
    fn read_direct(&self, _offset: u64, _buffer: &mut [u8]) -> io::Result<bool> {
        Ok(false)
    }

    /// Writes `bytes` past the host's cache. It does nothing and returns false if it cannot.
    fn write_direct(&self, _offset: u64, _bytes: &[u8]) -> io::Result<bool> {
        Ok(false)
    }

    /// Writes `parts` and makes them durable, but perhaps no other write. It does nothing and returns false if it cannot.
    fn write_durably(&self, _offset: u64, _parts: &[&[u8]]) -> io::Result<bool> {
        Ok(false)
    }

    /// Makes a range read as zeros, and leaves nothing of what it held.
    fn zero(&self, range: Range<u64>) -> io::Result<()> {
        write_zeros(self, range)
    }

    /// Overwrites a secret with zeros, in place.
    fn erase(&self, range: Range<u64>) -> io::Result<()> {
        write_zeros(self, range)
    }

    /// Why reads may have failed, or have returned other bytes than they should, although nothing is damaged.
    fn excuse(&self) -> Option<Error> {
        None
    }

    /// The first offset, from `offset` on, that may not lie in a hole.
    fn next_data(&self, offset: u64) -> Option<u64> {
        self.length().is_ok_and(|length| offset < length).then_some(offset)
    }

    /// The space that it takes on the host.
    fn held_bytes(&self) -> u64 {
        self.length().unwrap_or(0)
    }

    /// Opens the device at another path, as the same kind of device as this one.
    fn open_peer(&self, _path: &Path) -> Option<Arc<dyn Device>> {
        None
    }

    /// The user who owns its file.
    fn owner(&self) -> Option<u32> {
        None
    }

    /// Opens its file afresh, so that the new descriptor shares no lock with this handle.
    fn reopen(&self) -> Option<File> {
        None
    }

    /// Whether a flush may take long enough to be worth a thread.
    fn is_slow_to_flush(&self) -> bool {
        false
    }

    fn is_writable(&self) -> bool {
        true
    }

    /// Why it is not writable, if that is not for its file's sake.
    fn why_read_only(&self) -> Option<String> {
        None
    }

    /// Its present length, if writes cannot make it grow. Its administrator still can.
    fn fixed_length(&self) -> Option<u64> {
        None
    }

    /// Names the host's disk that it takes its space from.
    fn host_disk(&self) -> Option<u64> {
        None
    }

    /// The bytes that it could hold if it took its part of the host's free space, as one of `sharers`.
    fn host_capacity(&self, _sharers: u64) -> Option<u64> {
        None
    }

    /// The host's device and inode numbers, so that copies can steer clear of it.
    fn identity(&self) -> Option<(u64, u64)> {
        None
    }

    /// Makes the host set space aside, so that writes to `range` cannot run out.
    fn preallocate(&self, _range: Range<u64>) -> io::Result<()> {
        Ok(())
    }

    /// Makes the host keep `bytes` for later writes anywhere in it, as one of `sharers` of the host's disk.
    /// Returns false if the host has no room for that.
    fn set_ballast(&self, _bytes: u64, _sharers: u64) -> bool {
        true
    }

    /// Starts writing `range` out, so that the next flush has less to wait for.
    fn start_flush(&self, _range: Range<u64>) {}

    /// Drops what the host has cached, so that reads come from the medium.
    fn forget_cached(&self) {}
}

fn read_each(device: &(impl Device + ?Sized), offset: u64, parts: &mut [&mut [u8]]) -> io::Result<()> {
    parts
        .iter_mut()
        .try_fold(offset, |at, part| device.read(at, part).map(|()| at + part.len() as u64))
        .map(drop)
}

fn write_each(device: &(impl Device + ?Sized), offset: u64, parts: &[&[u8]]) -> io::Result<()> {
    parts
        .iter()
        .try_fold(offset, |at, part| device.write(at, part).map(|()| at + part.len() as u64))
        .map(drop)
}

fn write_zeros(device: &(impl Device + ?Sized), range: Range<u64>) -> io::Result<()> {
    let zeros = vec![0; (range.end - range.start).min(1 << 20) as usize];
    let mut starts = range.clone().step_by(zeros.len().max(1));
    starts.try_for_each(|at| device.write(at, &zeros[..zeros.len().min((range.end - at) as usize)]))
}
