//! The memory that an engine may use for all of its datasets together, and its shares.

use crate::format::log::{MAX_FRAME_BYTES, MAX_REPLAY_BYTES};
use crate::parse_size;
use crate::tree::Limits;

const MIN_BYTES: u64 = 16 << 20;

/// Parses the size of a server's memory budget, or says what it must be.
pub fn parse_memory(text: &str) -> Result<u64, &'static str> {
    parse_size(text).filter(|&bytes| bytes >= MIN_BYTES).ok_or("must be a size of at least 16M")
}

/// A number of bytes. The shares add up to less, because nodes take a few times their stored size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Budget(pub usize);

impl Budget {
    pub(crate) const DEFAULT: Self = Self(256 << 20);

    /// The budget of a server that has been asked to stay within `bytes`.
    pub(crate) fn asked(bytes: u64) -> Self {
        Self(bytes.max(MIN_BYTES).try_into().unwrap_or(usize::MAX))
    }

    /// The budget of a command that works in its own process.
    pub(super) fn within(limits: Limits) -> Self {
        Self(10 * limits.dirty_bytes)
    }

    /// What is left beside a bucket's uploads and read-ahead, which are seldom at their bounds together.
    pub(super) fn beside_bucket(self) -> Self {
        Self(self.0 - (self.0 / 3).min(96 << 20))
    }

    /// Changed records. Past this, a writer stores some before it goes on.
    pub(super) fn record_bytes(self) -> usize {
        self.0 / 4
    }

    /// Past this, changed records are stored in the background.
    pub(super) fn eager_bytes(self) -> usize {
        (self.0 / 16).min(4 << 20)
    }

    /// The batches that are being sealed, or wait in the write queue.
    pub(super) fn queue_bytes(self) -> usize {
        (self.0 / 8).min(Self::DEFAULT.0 / 8)
    }

    /// The changed nodes of one dataset.
    pub(super) fn dirty_bytes(self) -> usize {
        self.0 / 10
    }

    /// The changed nodes and the journals of all datasets. Past this, all are committed.
    pub(super) fn metadata_bytes(self) -> usize {
        self.0 / 5
    }

    pub(super) fn node_cache_bytes(self) -> usize {
        self.0 / 10
    }

    pub(super) fn record_cache_bytes(self) -> usize {
        (self.0 / 8).min(64 << 20)
    }

    /// The largest log of a dataset. It takes no memory until it is replayed.
    pub(super) fn log_bytes(self) -> u64 {
        (self.0.min(MAX_REPLAY_BYTES) / 2) as u64
    }

    /// The most edits that one `fsync` logs.
    pub(super) fn journal_bytes(self) -> usize {
        (self.0 / 32).min(MAX_FRAME_BYTES)
    }
}
