//! Records that were read lately, or ahead of need.
//!
//! The kernel asks for a record's worth at a time, or less. The cipher wants many records at once, so
//! they are read in windows. A record is known by its pointer, so no entry is ever out of date.

use std::collections::{HashMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::block::read_unpinned_records;
use crate::crypto::Seal;
use crate::device::{Buffer, HUGE_PAGE_BYTES, Vdev};
use crate::format::node::Key;
use crate::format::padded;
use crate::format::pointer::{Identity, Pointer};

/// A window of this size or more gets a buffer that can be read into directly, and is used again.
const REUSED_BYTES: usize = HUGE_PAGE_BYTES / 2;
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

/// The memory of a window.
enum Memory {
    Small(Vec<u8>),
    Large(Buffer),
}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Small(bytes) => bytes,
            Self::Large(buffer) => buffer,
        }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Small(bytes) => bytes,
            Self::Large(buffer) => buffer,
        }
    }
}

/// Records that are read together.
pub(super) struct Window {
    reader: Reader,
    pointers: Vec<Pointer>,
    /// The memory that it takes.
    bytes: usize,
    /// The buffer, and which records in it are good.
    loaded: OnceLock<(Memory, Vec<bool>)>,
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
    spare: Vec<Buffer>,
}

impl Window {
    /// Reads it, or waits for whoever is.
    pub(super) fn load(&self, cache: &Mutex<RecordCache>) {
        self.contents(cache);
    }

    fn contents(&self, cache: &Mutex<RecordCache>) -> &(Memory, Vec<bool>) {
        self.loaded.get_or_init(|| {
            let large = || {
                let spare = cache.lock().spare.pop().filter(|spare| spare.len() == self.bytes);
                spare.or_else(|| Buffer::new(self.bytes).ok())
            };
            let large = (self.bytes >= REUSED_BYTES).then(large).flatten();
            let mut buffer = large.map_or_else(|| Memory::Small(vec![0; self.bytes]), Memory::Large);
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
        let (buffer, is_good) = self.window.contents(cache);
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
        let bytes: usize = pointers.iter().map(size).sum();
        let bytes = if bytes < REUSED_BYTES { bytes } else { bytes.next_multiple_of(HUGE_PAGE_BYTES) };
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
            if let Some((Memory::Large(buffer), _)) =
                Arc::into_inner(window).and_then(|it| it.loaded.into_inner())
            {
                self.spare.push(buffer);
            }
            self.spare.truncate(MAX_SPARE);
        }
    }
}
