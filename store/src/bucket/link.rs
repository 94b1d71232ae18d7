//! The link: the small file that stands for a pool in a bucket on one host.
//!
//! It holds the pool's settings and the newest head that the host has seen, and it takes the pool's
//! locks. It lies outside the cache, so deleting that loses neither.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::device::{Device, Lock, WRITER_LOCK};
use crate::format::frame::Rejected;
use crate::format::link::{LINK_MAGIC, LinkState};
use crate::format::{UNIT, padded};
use crate::{Error, Result};

/// Revisions of the state take turns in two slots, so a crash leaves one whole.
pub(crate) const SLOT_OFFSETS: [u64; 2] = [UNIT as u64, UNIT as u64 + SLOT_BYTES as u64];
const SLOT_BYTES: usize = 1 << 20;
/// So much of each slot is preallocated, so that a full disk cannot stop a publication.
const PREALLOCATED_BYTES: u64 = 64 << 10;

/// Its holder alone may change the state or the cache. A writer has it throughout, and a reader for a moment.
const KEEPER_LOCK: u64 = (1 << 60) + 1;

pub(super) struct Link {
    pub file: Arc<dyn Device>,
    known: Mutex<Option<(u64, Arc<LinkState>)>>,
    updating: Mutex<()>,
    is_kept: AtomicBool,
}

/// Whether a file is a link, and not a member.
pub(crate) fn is_link(file: &dyn Device) -> bool {
    let mut unit = vec![0; UNIT];
    file.read(0, &mut unit).is_ok() && unit.starts_with(LINK_MAGIC)
}

impl Link {
    pub(super) fn new(file: Arc<dyn Device>) -> Self {
        Self { file, known: Mutex::default(), updating: Mutex::default(), is_kept: false.into() }
    }

    fn error(&self, source: io::Error) -> Error {
        Error::of_device(self.file.path(), source)
    }

    /// Becomes the keeper, unless another handle is.
    pub(super) fn try_keep(&self) -> Result<bool> {
        let lock = || self.file.locking().try_lock(KEEPER_LOCK, Lock::Exclusive);
        let is_kept = self.file.is_writable() && lock().map_err(|source| self.error(source))?;
        self.is_kept.store(is_kept, Relaxed);
        Ok(is_kept)
    }

    /// Whether this handle is the keeper.
    pub(super) fn is_kept(&self) -> bool {
        self.is_kept.load(Relaxed)
    }

    fn is_locked(&self, numbers: Range<u64>) -> bool {
        self.file.locking().lowest_lock(numbers).is_ok_and(|lock| lock.is_some())
    }

    /// Whether another handle has the pool's write lock.
    pub(super) fn has_writer(&self) -> bool {
        self.is_locked(WRITER_LOCK..WRITER_LOCK + 1)
    }

    /// Whether another handle reads, writes or serves the pool.
    pub(super) fn is_used(&self) -> bool {
        self.is_locked(KEEPER_LOCK..i64::MAX as u64)
    }

    pub(super) fn stop_keeping(&self) {
        self.is_kept.store(false, Relaxed);
        // An unlock that fails is made good when the file is closed.
        let _ = self.file.locking().try_lock(KEEPER_LOCK, Lock::Released);
    }

    /// The newest whole state, if there is one.
    fn read(&self) -> Result<Option<(u64, Arc<LinkState>)>> {
        let peek = |offset| {
            let mut unit = [0; UNIT];
            self.file.read(offset, &mut unit).ok().map(|()| (LinkState::peek(&unit), offset))
        };
        let mut slots = SLOT_OFFSETS.map(peek);
        slots.sort();
        for ((revision, length), offset) in slots.into_iter().rev().flatten() {
            if let Some(known) = self.known.lock().clone().filter(|(known, _)| *known == revision) {
                return Ok(Some(known));
            }
            let mut slot = vec![0; padded(length.min(SLOT_BYTES))];
            if length > SLOT_BYTES || self.file.read(offset, &mut slot).is_err() {
                continue;
            }
            match LinkState::from_slot(&slot[..length]) {
                Ok((own, state)) if own == revision => {
                    return Ok(Some(self.known.lock().insert((revision, Arc::new(state))).clone()));
                }
                Err(Rejected::Newer(newer)) => return Err(newer.into()),
                _ => {}
            }
        }
        Ok(None)
    }

    /// The state, unless the file has never had one.
    pub(super) fn try_state(&self) -> Result<Option<Arc<LinkState>>> {
        // Two updates during one read can hide both slots.
        let read = (0..3).find_map(|_| self.read().transpose()).transpose()?;
        Ok(read.map(|(_, state)| state))
    }

    pub(super) fn state(&self) -> Result<Arc<LinkState>> {
        let damaged = || self.error(io::Error::other("the link is damaged; import the pool again"));
        self.try_state()?.ok_or_else(damaged)
    }

    /// The state as of this handle's last look.
    pub(super) fn last_state(&self) -> Arc<LinkState> {
        self.known.lock().as_ref().expect("a link is read when it is opened").1.clone()
    }

    fn store(&self, state: LinkState) -> Result<()> {
        let revision = self.read()?.map_or(1, |(revision, _)| revision + 1);
        let slot = state.to_slot(revision);
        if slot.len() > SLOT_BYTES {
            return Err(Error::Limit { what: "the state of the pool's link", limit: "1M" });
        }
        let written = self.file.write(SLOT_OFFSETS[revision as usize % 2], &slot);
        written.and_then(|()| self.file.flush()).map_err(|source| self.error(source))?;
        *self.known.lock() = Some((revision, Arc::new(state)));
        Ok(())
    }

    /// Makes the file a link with this state, durably. The caller must be the keeper.
    pub(super) fn begin(&self, state: LinkState) -> Result<()> {
        let mut unit = LINK_MAGIC.to_vec();
        unit.resize(UNIT, 0);
        let prepared =
            SLOT_OFFSETS.iter().try_for_each(|&at| self.file.preallocate(at..at + PREALLOCATED_BYTES));
        let marked =
            prepared.and_then(|()| if is_link(&*self.file) { Ok(()) } else { self.file.write(0, &unit) });
        marked.map_err(|source| self.error(source))?;
        self.store(state)
    }

    /// Changes the state durably. The caller must be the keeper.
    pub(super) fn update(&self, change: impl FnOnce(&mut LinkState)) -> Result<()> {
        let _alone = self.updating.lock();
        let old = self.state()?;
        let mut new = LinkState::clone(&old);
        change(&mut new);
        if new == *old { Ok(()) } else { self.store(new) }
    }
}
