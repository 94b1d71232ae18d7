//! Records that were read lately, or ahead of need.
//!
//! The kernel asks for a record's worth at a time, or less. The cipher wants many records at once, so
//! they are read in windows. A record is known by its pointer, so no entry is ever out of date.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::block::read_unpinned_records;
use crate::crypto::Seal;
use crate::device::Vdev;
use crate::format::node::Key;
use crate::format::padded;
use crate::format::pointer::{Identity, Pointer};

/// Smaller buffers are left to the allocator.
const REUSED_BYTES: usize = 256 << 10;
const MAX_SPARE: usize = 4;

/// What it takes to read one dataset's records.
#[derive(Clone)]
pub(super) struct Reader {
    pub vdev: Arc<Vdev>,
    pub seal: Seal,
    /// Records are cached decrypted, so each open dataset finds only its own.
    pub user: u64,
}

impl Reader {
    /// One record, past the cache. `None` if its block does not hold it.
    pub(super) fn read_one(&self, pointer: &Pointer) -> Option<Vec<u8>> {
        let length = pointer.portable.logical_bytes as usize;
        let mut bytes = vec![0; padded(length)];
        read_unpinned_records(&self.vdev, &self.seal, std::slice::from_ref(pointer), &mut bytes)
            .pop()?
            .ok()?;
        bytes.truncate(length);
        Some(bytes)
    }
}

/// Records that are read together.
pub(super) struct Window {
    reader: Reader,
    pointers: Vec<Pointer>,
    bytes: usize,
    /// The buffer, and which records in it are good.
    loaded: OnceLock<(Vec<u8>, Vec<bool>)>,
    /// Where the next window starts, if the file is being read in order.
    next: Option<Key>,
    is_followed: AtomicBool,
}

/// One record of a window.
#[derive(Clone)]
pub(super) struct Cached {
    pub window: Arc<Window>,
    position: usize,
    offset: usize,
}

pub(super) struct RecordCache {
    records: HashMap<(u64, Identity), Cached>,
    windows: VecDeque<Arc<Window>>,
    bytes: usize,
    pub budget: usize,
    spare: Vec<Vec<u8>>,
}

impl Window {
    /// Reads it, or waits for whoever is.
    pub(super) fn load(&self, cache: &Mutex<RecordCache>) -> &(Vec<u8>, Vec<bool>) {
        self.loaded.get_or_init(|| {
            let mut buffer =
                (self.bytes >= REUSED_BYTES).then(|| cache.lock().spare.pop()).flatten().unwrap_or_default();
            buffer.resize(self.bytes, 0);
            let outcomes =
                read_unpinned_records(&self.reader.vdev, &self.reader.seal, &self.pointers, &mut buffer);
            (buffer, outcomes.iter().map(Result::is_ok).collect())
        })
    }

    /// Where to read ahead from. Only the first caller is told.
    pub(super) fn take_next(&self) -> Option<Key> {
        self.next.filter(|_| !self.is_followed.swap(true, Relaxed))
    }
}

impl Cached {
    /// `None` if it could not be read.
    pub(super) fn bytes(&self, cache: &Mutex<RecordCache>) -> Option<&[u8]> {
        let (buffer, is_good) = self.window.load(cache);
        let length = self.window.pointers[self.position].portable.logical_bytes as usize;
        is_good[self.position].then(|| &buffer[self.offset..][..length])
    }
}

impl RecordCache {
    pub(super) fn new(budget: usize) -> Self {
        Self { records: HashMap::new(), windows: VecDeque::new(), bytes: 0, budget, spare: Vec::new() }
    }

    pub(super) fn get(&self, user: u64, pointer: &Pointer) -> Option<Cached> {
        self.records.get(&(user, pointer.identity())).cloned()
    }

    /// Drops the records of a dataset that has been closed.
    pub(super) fn clear(&mut self, user: u64) {
        self.records.retain(|(own, _), _| *own != user);
        self.windows.retain(|window| window.reader.user != user);
        self.bytes = self.windows.iter().map(|window| window.bytes).sum();
        self.spare.clear();
    }

    /// Adds a window, not yet loaded, of those `pointers` that the cache lacks.
    pub(super) fn add(
        &mut self,
        reader: &Reader,
        mut pointers: Vec<Pointer>,
        next: Option<Key>,
    ) -> Arc<Window> {
        pointers.retain(|pointer| !self.records.contains_key(&(reader.user, pointer.identity())));
        let size = |pointer: &Pointer| padded(pointer.portable.logical_bytes as usize);
        let bytes = pointers.iter().map(size).sum();
        let window = Arc::new(Window {
            reader: reader.clone(),
            pointers,
            bytes,
            loaded: OnceLock::new(),
            next,
            is_followed: false.into(),
        });
        let mut offset = 0;
        for (position, pointer) in window.pointers.iter().enumerate() {
            self.records.insert(
                (reader.user, pointer.identity()),
                Cached { window: window.clone(), position, offset },
            );
            offset += size(pointer);
        }
        self.bytes += bytes;
        self.windows.extend((bytes > 0).then(|| window.clone()));
        window
    }

    /// Drops the oldest windows that are over the budget.
    pub(super) fn trim(&mut self) {
        while self.bytes > self.budget
            && self.windows.len() > 2
            && let Some(window) = self.windows.pop_front()
        {
            self.bytes -= window.bytes;
            window
                .pointers
                .iter()
                .for_each(|pointer| drop(self.records.remove(&(window.reader.user, pointer.identity()))));
            let buffer = Arc::into_inner(window)
                .and_then(|window| window.loaded.into_inner())
                .map(|(buffer, _)| buffer);
            self.spare.extend(buffer.filter(|buffer| buffer.len() >= REUSED_BYTES));
            self.spare.truncate(MAX_SPARE);
        }
    }
}
