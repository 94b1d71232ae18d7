//! Putting off the read of a node, so that whoever holds a lock on a tree need not wait for the disk.
//!
//! Within [`without_reads`], a lookup that misses the cache fails. The caller unlocks, loads the node
//! with [`Miss::load`] and starts again. That is safe only while nothing has been changed, so the
//! first edit turns reading back on.

use std::cell::RefCell;
use std::sync::Arc;

use super::cache::NodeCache;
use super::node::{NodeReader, Place};
use crate::block::read_unpinned_block;
use crate::format::pointer::Pointer;

/// A node that was not in the cache.
pub(crate) struct Miss {
    pub(super) reader: NodeReader,
    pub(super) cache: NodeCache,
    pub(super) pointer: Pointer,
    pub(super) place: Place,
}

enum Mode {
    Read,
    PutOff,
    Missed(Box<Miss>),
}

thread_local! {
    static MODE: RefCell<Mode> = const { RefCell::new(Mode::Read) };
}

/// Runs `operation` on cached nodes alone. After a miss its result is worthless, even if it is no error.
pub(crate) fn without_reads<T>(operation: impl FnOnce() -> T) -> Result<T, Box<Miss>> {
    /// Turns reading back on after a panic too.
    struct Restore;
    impl Drop for Restore {
        fn drop(&mut self) {
            MODE.set(Mode::Read);
        }
    }
    let _restore = Restore;
    MODE.set(Mode::PutOff);
    let outcome = operation();
    match MODE.replace(Mode::Read) {
        Mode::Missed(miss) => Err(miss),
        _ => Ok(outcome),
    }
}

/// Whether a node that is not cached must not be read now. The first such node is remembered.
pub(super) fn is_put_off(miss: impl FnOnce() -> Miss) -> bool {
    MODE.with_borrow_mut(|mode| {
        if matches!(mode, Mode::PutOff) {
            *mode = Mode::Missed(Box::new(miss()));
        }
        !matches!(mode, Mode::Read)
    })
}

/// Whether a lookup has failed for want of a node that is yet to be read.
pub(crate) fn has_missed() -> bool {
    MODE.with_borrow(|mode| matches!(mode, Mode::Missed(_)))
}

/// Turns reading back on, because something is about to change that cannot be done twice.
/// It fails if there has been a miss, after which nothing may change.
pub(crate) fn start_changing() -> crate::Result<()> {
    MODE.with_borrow_mut(|mode| {
        if matches!(mode, Mode::PutOff) {
            *mode = Mode::Read;
        }
        if matches!(mode, Mode::Read) { Ok(()) } else { Err(crate::Error::Interrupted) }
    })
}

impl Miss {
    /// Reads the node into the cache. Without the lock its block may have been freed and reused, so
    /// nothing is repaired. If this returns false, the caller reads it under the lock.
    pub(crate) fn load(&self) -> bool {
        let block = read_unpinned_block(self.reader.vdev(), &self.pointer.local);
        let node = block.and_then(|block| self.reader.decode(&block, &self.pointer, &self.place).ok());
        node.map(|node| self.cache.insert(&self.pointer, Arc::new(node))).is_some()
    }
}
