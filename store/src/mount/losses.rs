//! Cached writes that found no room, and telling the programs that made them.
//!
//! Such a write returned long ago. Left to the kernel, a quota would show as `EIO`, whoever closed the
//! file first would take the error away, and a program that only writes would never be stopped. So the
//! kernel is told that all is well, and the error is given to `write`, `fsync` and `close` from here.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fuser::{Errno, FileHandle, INodeNo};
use parking_lot::Mutex;

/// The latest loss of one file.
struct Loss {
    errno: Errno,
    /// Handles below this were open at the time, or before it.
    handles: u64,
    /// Those whose `fsync` has reported it.
    synced: HashSet<u64>,
    has_stopped_a_write: bool,
}

#[derive(Default)]
pub(super) struct Losses {
    opened: AtomicU64,
    files: Mutex<HashMap<INodeNo, Loss>>,
}

pub(super) fn is_for_writing(handle: FileHandle) -> bool {
    handle.0 & 1 == 1
}

impl Losses {
    /// Handles rise, and say in their lowest bit whether they are for writing.
    pub(super) fn new_handle(&self, is_for_writing: bool) -> FileHandle {
        FileHandle(self.opened.fetch_add(2, Relaxed) | u64::from(is_for_writing))
    }

    pub(super) fn note(&self, file: INodeNo, errno: Errno) {
        let loss = Loss {
            errno,
            handles: self.opened.load(Relaxed),
            synced: HashSet::new(),
            has_stopped_a_write: false,
        };
        self.files.lock().insert(file, loss);
    }

    /// For a file that has been emptied or forgotten.
    pub(super) fn clear(&self, file: INodeNo) {
        self.files.lock().remove(&file);
    }

    fn report(&self, file: INodeNo, is_due: impl FnOnce(&mut Loss) -> bool) -> Result<(), Errno> {
        self.files
            .lock()
            .get_mut(&file)
            .and_then(|loss| is_due(loss).then_some(loss.errno))
            .map_or(Ok(()), Err)
    }

    /// Whether the next `write` is still to be stopped. The kernel must then not cache the file's attributes.
    pub(super) fn is_untold(&self, file: INodeNo) -> bool {
        self.report(file, |loss| !loss.has_stopped_a_write).is_err()
    }

    /// Before a `write`, the kernel fetches attributes that it does not have, and names the handle.
    pub(super) fn on_write(&self, file: INodeNo, handle: FileHandle) -> Result<(), Errno> {
        self.report(file, |loss| {
            is_for_writing(handle)
                && handle.0 < loss.handles
                && !std::mem::replace(&mut loss.has_stopped_a_write, true)
        })
    }

    /// As on Linux's own file systems: once to each handle that was open, and to a later one if nobody has heard.
    pub(super) fn on_sync(&self, file: INodeNo, handle: FileHandle) -> Result<(), Errno> {
        self.report(file, |loss| {
            (handle.0 < loss.handles || loss.synced.is_empty()) && loss.synced.insert(handle.0)
        })
    }

    pub(super) fn on_close(&self, file: INodeNo, handle: FileHandle) -> Result<(), Errno> {
        self.report(file, |loss| {
            is_for_writing(handle) && handle.0 < loss.handles && !loss.synced.contains(&handle.0)
        })
    }
}
