//! The advisory locks through which the processes that share one device agree.

use std::io;
use std::ops::Range;

/// The lock that a pool's one writer holds. On a block device it also keeps other programs out.
pub(crate) const WRITER_LOCK: u64 = 1 << 61;

/// The kinds of advisory lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lock {
    Shared,
    Exclusive,
    Released,
}

/// One handle's locks on a device. Each has a number, and ends with the handle.
pub(crate) trait Locking: Send + Sync {
    /// Sets a lock. Returns false if another handle's lock is in the way.
    fn try_lock(&self, number: u64, lock: Lock) -> io::Result<bool>;

    /// Waits for an exclusive lock.
    fn wait_lock(&self, number: u64) -> io::Result<()>;

    /// The lowest of `numbers` that another handle has locked.
    fn lowest_lock(&self, numbers: Range<u64>) -> io::Result<Option<u64>>;
}
