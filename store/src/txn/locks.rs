//! One writer and many readers, across threads and processes.
//!
//! Between processes these are advisory byte-range locks, far beyond the end of
//! the file, which die with their holder. A handle does not see its own, so
//! its threads keep the same books in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::{Condvar, Mutex};

use super::Store;
use crate::device::Lock;
use crate::format::ids::{Generation, ObjectId};
use crate::{DatasetName, Error, Result};

const WRITER: u64 = 1 << 61;
/// Held while waiting for `WRITER`, so a job that lets go between commits
/// cannot take it straight back from under a waiter.
const TURNSTILE: u64 = WRITER + 1;
/// Marked while a mount is held up.
pub(super) const MOUNT_WAITING: u64 = WRITER + 2;
/// The writer also locks this plus its process id, to be named by those who wait.
const WRITER_IDS: u64 = WRITER + (1 << 32);
/// A running receive locks this plus the id of its saved state.
const CLAIMS: u64 = WRITER + (1 << 60);
/// A reader locks this plus the generation that it pins.
const PINS: u64 = 1 << 62;
/// From here on, the users of each dataset mark it.
pub(super) const USERS: u64 = PINS + (1 << 61);

type WaitNotice = Box<dyn Fn(Option<u32>) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Locks {
    is_writing: Mutex<bool>,
    writer_left: Condvar,
    /// The threads that are waiting to write.
    queued: AtomicUsize,
    marks: Mutex<BTreeMap<u64, usize>>,
    claims: Mutex<BTreeSet<ObjectId>>,
    pub on_wait: Mutex<Option<WaitNotice>>,
}

/// The right to write.
pub(crate) struct WriteLock(pub(super) Arc<Store>);

/// A shared lock, which tells others of something for as long as it lives.
pub(crate) struct Mark(Arc<Store>, u64);

/// Shows that a job which lets go of the write lock between commits is still alive.
pub(crate) struct Claim(Arc<Store>, ObjectId);

fn own_id() -> u64 {
    WRITER_IDS + u64::from(std::process::id())
}

impl Store {
    /// Waits for the right to write.
    pub(crate) fn lock(self: &Arc<Self>) -> Result<WriteLock> {
        self.volume.check_writable()?;
        let mut is_writing = self.locks.is_writing.lock();
        self.locks.queued.fetch_add(1, Relaxed);
        self.locks.writer_left.wait_while(&mut is_writing, |is_writing| *is_writing);
        self.locks.queued.fetch_sub(1, Relaxed);
        *is_writing = true;
        drop(is_writing);
        let lock = WriteLock(self.clone());
        self.volume.locks(|device| {
            let mut notice = Some(&self.locks.on_wait);
            for number in [TURNSTILE, WRITER] {
                if !device.try_lock(number, Lock::Exclusive)? {
                    let holder = device.lowest_lock(WRITER_IDS..WRITER_IDS + (1 << 32))?;
                    if let Some(notify) = notice.take().map(Mutex::lock).as_deref().and_then(Option::as_ref) {
                        notify(holder.map(|id| (id - WRITER_IDS) as u32));
                    }
                    device.wait_lock(number)?;
                }
            }
            device.try_lock(own_id(), Lock::Exclusive)?;
            device.try_lock(TURNSTILE, Lock::Released)
        })?;
        Ok(lock)
    }

    /// Takes the right to write, unless that means waiting.
    pub(crate) fn try_lock(self: &Arc<Self>) -> Result<Option<WriteLock>> {
        if !self.volume.is_writable() || std::mem::replace(&mut *self.locks.is_writing.lock(), true) {
            return Ok(None);
        }
        let lock = WriteLock(self.clone());
        let is_taken = self.volume.locks(|device| {
            Ok(device.try_lock(TURNSTILE, Lock::Exclusive)?
                && device.try_lock(WRITER, Lock::Exclusive)?
                && device.try_lock(own_id(), Lock::Exclusive)?
                && device.try_lock(TURNSTILE, Lock::Released)?)
        })?;
        Ok(is_taken.then_some(lock))
    }

    /// Takes the right to write, if nobody is reading or writing.
    pub(crate) fn lock_unshared(self: &Arc<Self>, pool: &DatasetName) -> Result<WriteLock> {
        self.await_unmounted()?;
        if !self.in_use()?.is_empty() {
            return Err(Error::refused(pool, "pool is busy: a dataset is mounted or being copied into"));
        } else if self.is_written()? || self.oldest_pin()?.is_some() {
            return Err(Error::refused(pool, "pool is busy: another command is using its file"));
        }
        self.lock()
    }

    /// Whether another handle has the write lock.
    pub(crate) fn is_written(&self) -> Result<bool> {
        Ok(self.volume.locks(|device| device.lowest_lock(WRITER..WRITER + 1))?.is_some())
    }

    /// Whether somebody is waiting for the write lock.
    pub(crate) fn is_writer_waiting(&self) -> bool {
        let elsewhere = || self.volume.locks(|device| device.lowest_lock(TURNSTILE..TURNSTILE + 1));
        self.locks.queued.load(Relaxed) > 0 || elsewhere().is_ok_and(|lock| lock.is_some())
    }

    pub(super) fn mark(self: &Arc<Self>, number: u64) -> Result<Mark> {
        let mut marks = self.locks.marks.lock();
        if !self.volume.locks(|device| device.try_lock(number, Lock::Shared))? {
            let locked = std::io::Error::other("another program has locked the whole file");
            return self.volume.locks(|_| Err(locked));
        }
        *marks.entry(number).or_default() += 1;
        Ok(Mark(self.clone(), number))
    }

    /// The lowest of `numbers` that this handle or another has marked.
    pub(super) fn lowest_mark(&self, numbers: Range<u64>) -> Result<Option<u64>> {
        let own = self.locks.marks.lock().range(numbers.clone()).next().map(|(number, _)| *number);
        Ok(own.into_iter().chain(self.volume.locks(|device| device.lowest_lock(numbers.clone()))?).min())
    }

    /// Keeps the blocks of one generation, and of all later ones, from reuse.
    pub(super) fn pin(self: &Arc<Self>, generation: Generation) -> Result<Mark> {
        self.mark(PINS + generation.0)
    }

    /// Claims a job's saved state, unless somebody has.
    pub(crate) fn claim(self: &Arc<Self>, id: ObjectId) -> Result<Option<Claim>> {
        let mut claims = self.locks.claims.lock();
        if claims.contains(&id)
            || !self.volume.locks(|device| device.try_lock(CLAIMS + id.0, Lock::Exclusive))?
        {
            return Ok(None);
        }
        claims.insert(id);
        Ok(Some(Claim(self.clone(), id)))
    }

    /// The oldest generation that any reader has pinned.
    pub(super) fn oldest_pin(&self) -> Result<Option<Generation>> {
        Ok(self.lowest_mark(PINS..USERS)?.map(|number| Generation(number - PINS)))
    }

    /// An unlock that fails is made good when the file is closed.
    fn unlock(&self, number: u64) {
        let _ = self.volume.locks(|device| device.try_lock(number, Lock::Released));
    }
}

impl Drop for WriteLock {
    fn drop(&mut self) {
        [own_id(), WRITER, TURNSTILE].into_iter().for_each(|number| self.0.unlock(number));
        *self.0.locks.is_writing.lock() = false;
        self.0.locks.writer_left.notify_one();
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        let Self(store, number) = self;
        let mut marks = store.locks.marks.lock();
        let count = marks.entry(*number).or_insert(1);
        *count -= 1;
        if *count == 0 {
            marks.remove(number);
            store.unlock(*number);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut claims = self.0.locks.claims.lock();
        claims.remove(&self.1);
        self.0.unlock(CLAIMS + self.1.0);
    }
}
