//! Storage: the one trait that all pool I/O passes through, and the volume over it.

mod file;
#[cfg(test)]
pub(crate) mod memory;
#[allow(dead_code, reason = "the intent log is its user")]
mod mirrored;
mod volume;

use std::io;
use std::ops::Range;
use std::path::Path;

pub(crate) use file::FileDevice;
pub(crate) use volume::{Repair, Volume};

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

    fn is_writable(&self) -> bool {
        true
    }

    /// The length that it can never exceed, if it has one.
    fn fixed_length(&self) -> Option<u64> {
        None
    }

    /// The bytes that it could hold if it took all the host's free space.
    fn host_capacity(&self) -> Option<u64> {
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
