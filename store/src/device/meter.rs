//! Counting the reads and writes that a handle makes on each member.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::format::ids::Guid;

/// One member's reads, writes, bytes read and bytes written.
#[derive(Default)]
pub(super) struct Counters([AtomicU64; 4]);

impl Counters {
    pub(super) fn count_read(&self, bytes: usize) {
        self.0[0].fetch_add(1, Relaxed);
        self.0[2].fetch_add(bytes as u64, Relaxed);
    }

    pub(super) fn count_write(&self, bytes: usize) {
        self.0[1].fetch_add(1, Relaxed);
        self.0[3].fetch_add(bytes as u64, Relaxed);
    }
}

/// The I/O of one handle on a pool. It outlives the handle, and keeps no file open.
#[derive(Clone, Default)]
pub struct IoMeter(Arc<Mutex<Vec<Metered>>>);

type Metered = (Guid, Arc<Counters>);

impl IoMeter {
    pub(super) fn watch(&self, member: Guid, counters: &Arc<Counters>) {
        self.0.lock().push((member, counters.clone()));
    }

    /// The guid of each member that has had I/O since the last call, with its reads, writes, bytes read and bytes written.
    pub fn take(&self) -> Vec<(u64, [u64; 4])> {
        let take = |(member, counters): &Metered| {
            (member.number(), counters.0.each_ref().map(|counter| counter.swap(0, Relaxed)))
        };
        self.0.lock().iter().map(take).filter(|(_, counts)| *counts != [0; 4]).collect()
    }
}
