//! Records that were read lately, or ahead of need.
//!
//! The kernel asks for a record's worth at a time, or less. The cipher wants many records at once, so
//! they are read in windows. A record is known by its pointer, so no entry is ever out of date.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::block::read_records;
use crate::format::node::Key;
use crate::format::padded;
use crate::format::pointer::{Identity, Pointer};
use crate::fs::Fs;

/// Smaller buffers are left to the allocator.
const REUSED_BYTES: usize = 256 << 10;
const MAX_SPARE: usize = 4;

/// Records that are read together.
pub(super) struct Window {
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

pub(super) struct Cache {
    records: HashMap<Identity, Cached>,
    windows: VecDeque<Arc<Window>>,
    bytes: usize,
    budget: usize,
    spare: Vec<Vec<u8>>,
}

impl Window {
    /// Reads it, or waits for whoever is. Whoever added it must call this before its blocks can be freed.
    pub(super) fn load(&self, fs: &Fs, cache: &Mutex<Cache>) -> &(Vec<u8>, Vec<bool>) {
        self.loaded.get_or_init(|| {
            let mut buffer =
                (self.bytes >= REUSED_BYTES).then(|| cache.lock().spare.pop()).flatten().unwrap_or_default();
            buffer.resize(self.bytes, 0);
            let outcomes =
                read_records(fs.tree.volume(), &fs.tree.encoding().seal, &self.pointers, &mut buffer);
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
    pub(super) fn bytes(&self, fs: &Fs, cache: &Mutex<Cache>) -> Option<&[u8]> {
        let (buffer, is_good) = self.window.load(fs, cache);
        let length = self.window.pointers[self.position].portable.logical_bytes as usize;
        is_good[self.position].then(|| &buffer[self.offset..][..length])
    }
}

impl Cache {
    pub(super) fn new(budget: usize) -> Self {
        Self { records: HashMap::new(), windows: VecDeque::new(), bytes: 0, budget, spare: Vec::new() }
    }

    pub(super) fn get(&self, pointer: &Pointer) -> Option<Cached> {
        self.records.get(&pointer.identity()).cloned()
    }

    /// Adds a window, not yet loaded, of those `pointers` that the cache lacks.
    pub(super) fn add(&mut self, mut pointers: Vec<Pointer>, next: Option<Key>) -> Arc<Window> {
        pointers.retain(|pointer| !self.records.contains_key(&pointer.identity()));
        let size = |pointer: &Pointer| padded(pointer.portable.logical_bytes as usize);
        let bytes = pointers.iter().map(size).sum();
        let window =
            Arc::new(Window { pointers, bytes, loaded: OnceLock::new(), next, is_followed: false.into() });
        let mut offset = 0;
        for (position, pointer) in window.pointers.iter().enumerate() {
            self.records.insert(pointer.identity(), Cached { window: window.clone(), position, offset });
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
            window.pointers.iter().for_each(|pointer| drop(self.records.remove(&pointer.identity())));
            let buffer = Arc::into_inner(window)
                .and_then(|window| window.loaded.into_inner())
                .map(|(buffer, _)| buffer);
            self.spare.extend(buffer.filter(|buffer| buffer.len() >= REUSED_BYTES));
            self.spare.truncate(MAX_SPARE);
        }
    }
}
