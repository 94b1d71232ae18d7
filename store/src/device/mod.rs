//! Storage: the one trait that all pool I/O passes through, and the volume over it.

mod extents;
mod file;
mod fixed;
mod locks;
mod membership;
#[cfg(test)]
pub(crate) mod memory;
mod mirrored;
mod notes;
mod parity;
mod repair;
mod roster;
#[cfg(test)]
mod tests;
mod volume;

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub(crate) use extents::Located;
pub(crate) use file::FileDevice;
pub(crate) use membership::Joining;
pub(crate) use repair::Repair;
pub(crate) use roster::{Member, read_label};
pub(crate) use volume::Volume;

/// The kinds of advisory lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lock {
    Shared,
    Exclusive,
    Released,
}

/// One member of a pool.
///
/// Until `flush` returns, any part of an earlier write, resize or discard may
/// be lost, in any order. The methods with defaults are hints and host
/// services: the pool's integrity does not rest on them.
pub(crate) trait Device: Send + Sync {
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

    /// Fills `parts`, which follow each other on the device.
    fn read_vectored(&self, offset: u64, parts: &mut [&mut [u8]]) -> io::Result<()> {
        read_each(self, offset, parts)
    }

    /// Writes `parts`, one after the other.
    fn write_vectored(&self, offset: u64, parts: &[&[u8]]) -> io::Result<()> {
        write_each(self, offset, parts)
    }

    /// Makes a range read as zeros, and leaves nothing of what it held.
    fn zero(&self, range: Range<u64>) -> io::Result<()> {
        write_zeros(self, range)
    }

    /// Opens another device of its kind.
    fn open_peer(&self, _path: &Path) -> Option<Arc<dyn Device>> {
        None
    }

    /// Whether a flush may take long enough to be worth a thread.
    fn is_slow_to_flush(&self) -> bool {
        false
    }

    fn is_writable(&self) -> bool {
        true
    }

    /// The length that it can never exceed, if it has one.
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
    fn back(&self, _range: Range<u64>) -> io::Result<()> {
        Ok(())
    }

    /// Starts writing `range` out, so that the next flush has less to wait for.
    fn start_flush(&self, _range: Range<u64>) {}

    /// Drops what the host has cached, so that reads come from the medium.
    fn forget_cached(&self) {}

    /// Sets an advisory lock, shared with other processes, that ends with this
    /// handle. Returns false if another handle's lock is in the way.
    fn try_lock(&self, _number: u64, _lock: Lock) -> io::Result<bool> {
        Ok(true)
    }

    /// Waits for an exclusive lock.
    fn wait_lock(&self, _number: u64) -> io::Result<()> {
        Ok(())
    }

    /// The lowest of `numbers` that another handle has locked.
    fn lowest_lock(&self, _numbers: Range<u64>) -> io::Result<Option<u64>> {
        Ok(None)
    }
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
