//! How a long job is watched and stopped from another thread.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::{Error, Result};

#[cfg(test)]
thread_local! {
    /// What the simulator runs between two steps of a job on this thread.
    pub(crate) static BETWEEN_STEPS: std::cell::Cell<Option<Box<dyn FnMut()>>> = const { std::cell::Cell::new(None) };
}

/// Lets the simulator's other actors take steps. The jobs that they start are not interrupted in turn.
#[cfg(test)]
pub(crate) fn between_steps() {
    if let Some(mut others) = BETWEEN_STEPS.take() {
        others();
        BETWEEN_STEPS.set(Some(others));
    }
}

/// Counters that a job advances, and a flag that asks it to stop.
#[derive(Debug, Default)]
pub struct Progress {
    bytes: AtomicU64,
    total_bytes: AtomicU64,
    files: AtomicU64,
    cancelled: AtomicBool,
}

impl Progress {
    /// The bytes done.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// The bytes known to be due, done or not. It grows as a copy finds more files.
    pub fn total_bytes(&self) -> u64 {
        self.total_bytes.load(Relaxed)
    }

    /// The files done, directories aside.
    pub fn files(&self) -> u64 {
        self.files.load(Relaxed)
    }

    /// Makes the job clean up and return [`Error::Interrupted`].
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    pub(crate) fn expect_bytes(&self, bytes: u64) {
        self.total_bytes.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn add_bytes(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn add_file(&self) {
        self.add_files(1);
    }

    pub(crate) fn add_files(&self, files: u64) {
        self.files.fetch_add(files, Relaxed);
    }

    /// Its bytes, total bytes and files.
    pub(crate) fn counters(&self) -> [u64; 3] {
        [self.bytes(), self.total_bytes(), self.files()]
    }

    /// Advances the three [`Self::counters`].
    pub(crate) fn add_all(&self, [bytes, total_bytes, files]: [u64; 3]) {
        self.add_bytes(bytes);
        self.expect_bytes(total_bytes);
        self.add_files(files);
    }

    pub(crate) fn check_cancelled(&self) -> Result<()> {
        #[cfg(test)]
        between_steps();
        if self.cancelled.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }
}
