//! The locks that let one process write a pool while many read it.
//!
//! Between processes they are advisory locks on single bytes, far beyond the end of each member,
//! and they end with their holder. A handle cannot see its own, so it also counts them in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{ArcMutexGuard, Mutex, RawMutex};

use super::Store;
use crate::crypto::random_guid;
use crate::device::{Lock, WRITER_LOCK as WRITER};
use crate::format::ids::ObjectId;
use crate::space::Free;
use crate::{Condition, DatasetName, Error, Result};

/// A process holds this while it waits for `WRITER`, so that a job which unlocks between its
/// commits cannot lock again ahead of it.
const TURNSTILE: u64 = WRITER + 1;
/// A running scrub shares this.
const SCRUB: u64 = WRITER + 3;
/// The writer also locks this plus its process id, so that those who wait can name it.
const WRITER_IDS: u64 = WRITER + (1 << 32);
/// A server locks this plus its [`ServerId`].
const SERVERS: u64 = WRITER + (1 << 59);
/// It also locks this plus its id while it is ending.
const ENDING_SERVERS: u64 = SERVERS + (1 << 58);
/// A running job locks this plus the id of its saved state.
const CLAIMS: u64 = WRITER + (1 << 60);
/// The first release (commit b7eba19) runs a process for each mount, which locks a byte from here on. Such a process
/// expects to be asked before its dataset is changed, so nothing is written beside one.
const OLD_MOUNTS: Range<u64> = (1 << 62) + (1 << 61)..i64::MAX as u64;

/// A command that has waited this long says what it is waiting for.
pub(crate) const LONG_WAIT: Duration = Duration::from_secs(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(10);

type Notice<T> = Mutex<Option<Box<T>>>;

#[derive(Default)]
pub(crate) struct Locks {
    /// Keeps this handle's threads from writing at the same time.
    writing: Arc<Mutex<()>>,
    /// How many threads are waiting for `writing`.
    queued: AtomicUsize,
    /// How many [`FileLock`]s there are.
    file_locks: Mutex<usize>,
    /// The blocks that this process has freed since it took the file lock, and that are still pending.
    pub(super) recent_frees: Mutex<Vec<Free>>,
    shared: Mutex<BTreeMap<u64, usize>>,
    claims: Mutex<BTreeSet<ObjectId>>,
    pub on_wait: Notice<dyn Fn(Option<u32>) + Send + Sync>,
    pub on_long_wait: Notice<dyn Fn(&str) + Send + Sync>,
}

/// Keeps other processes from writing. The threads of one handle share it.
pub(crate) struct FileLock(Arc<Store>);

/// The right to write, which one thread of one process has at a time.
pub(crate) struct WriteLock {
    file: FileLock,
    _writing: ArcMutexGuard<RawMutex, ()>,
}

/// A lock that any number of handles can hold, to tell others of something.
pub(crate) struct SharedLock(Arc<Store>, u64);

/// Shows that a job which unlocks between its commits is still alive.
pub(crate) struct Claim(Arc<Store>, ObjectId);

/// Tells one server from all others, in 55 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ServerId(pub u64);

impl ServerId {
    const READ_ONLY: u64 = 1 << 54;
    const PROCESS_BITS: u32 = 22;

    pub(crate) fn new(is_read_only: bool) -> Self {
        let random = u64::from(random_guid().number() as u32) << Self::PROCESS_BITS;
        Self(random | u64::from(std::process::id()) | if is_read_only { Self::READ_ONLY } else { 0 })
    }

    /// The id of its process, in that process's own namespace.
    pub(crate) fn process(self) -> u32 {
        (self.0 % (1 << Self::PROCESS_BITS)) as u32
    }

    /// Whether it serves a pool that it cannot write, and so does not hold the write lock.
    pub(crate) fn is_read_only(self) -> bool {
        self.0 & Self::READ_ONLY != 0
    }
}

impl WriteLock {
    pub(crate) fn store(&self) -> &Arc<Store> {
        &self.file.0
    }
}

fn own_id() -> u64 {
    WRITER_IDS + u64::from(std::process::id())
}

impl Store {
    /// Waits for the right to write. It fails with [`Error::Served`] if another handle serves the pool.
    pub(crate) fn lock(self: &Arc<Self>) -> Result<WriteLock> {
        self.vdev.check_writable()?;
        self.locks.queued.fetch_add(1, Relaxed);
        let _writing = self.locks.writing.lock_arc();
        self.locks.queued.fetch_sub(1, Relaxed);
        Ok(WriteLock { file: self.lock_file()?, _writing })
    }

    /// Waits until no other process writes, and keeps it so.
    pub(crate) fn lock_file(self: &Arc<Self>) -> Result<FileLock> {
        self.vdev.check_writable()?;
        let mut count = self.locks.file_locks.lock();
        if *count == 0 {
            self.take_file_lock().inspect_err(|_| self.release_file_lock())?;
        }
        *count += 1;
        Ok(FileLock(self.clone()))
    }

    /// This polls, because the holder may turn into a server, which never unlocks.
    fn take_file_lock(&self) -> Result<()> {
        let (start, mut interval, mut has_told) = (Instant::now(), Duration::ZERO, false);
        for number in [TURNSTILE, WRITER] {
            while !self.vdev.locks(|locks| locks.try_lock(number, Lock::Exclusive))? {
                if let Some(server) = self.servers()?.into_iter().find(|server| !server.is_read_only()) {
                    return Err(Error::Served { process: server.process() });
                }
                let holder = self.writer_process()?;
                if holder == Some(std::process::id()) {
                    self.check_holders(start, None)?;
                }
                if interval.is_zero() {
                    self.locks.on_wait.lock().iter().for_each(|notify| notify(holder));
                }
                if !has_told && start.elapsed() >= LONG_WAIT {
                    let who = holder.map_or("another process".into(), |id| format!("process {id}"));
                    self.tell_of_wait(&format!("{who}, which is writing to the pool"));
                    has_told = true;
                }
                interval = (2 * interval).clamp(MAX_POLL_INTERVAL / 32, MAX_POLL_INTERVAL);
                std::thread::sleep(interval);
            }
        }
        self.vdev.locks(|locks| {
            locks.try_lock(own_id(), Lock::Exclusive)?;
            locks.try_lock(TURNSTILE, Lock::Released)
        })?;
        self.check_no_old_mounts()?;
        let tell = || self.tell_of_wait("another process, which is filling the pool's cache");
        self.vdev.bucket().map_or(Ok(()), |bucket| bucket.begin_writing(LONG_WAIT, tell))
    }

    /// Fails while the first release has a dataset mounted.
    pub(crate) fn check_no_old_mounts(&self) -> Result<()> {
        let reason = "an older cenote has a dataset of the pool mounted or open; unmount that first";
        self.vdev
            .locks(|locks| locks.lowest_lock(OLD_MOUNTS))?
            .map_or(Ok(()), |_| Err(Error::Busy { reason: reason.into() }))
    }

    /// The id of the other process that holds the write lock, in that process's own namespace.
    pub(crate) fn writer_process(&self) -> Result<Option<u32>> {
        let holder = self.vdev.locks(|locks| locks.lowest_lock(WRITER_IDS..WRITER_IDS + (1 << 32)))?;
        Ok(holder.map(|number| (number - WRITER_IDS) as u32))
    }

    fn release_file_lock(&self) {
        self.vdev.bucket().inspect(|bucket| bucket.end_writing());
        *self.locks.recent_frees.lock() = Vec::new();
        [own_id(), WRITER, TURNSTILE].into_iter().for_each(|number| self.unlock(number));
    }

    /// Tells the handle's user what a call has long been waiting for.
    pub(crate) fn tell_of_wait(&self, what: &str) {
        self.locks.on_long_wait.lock().iter().for_each(|notify| notify(what));
    }

    /// Takes the right to write, if nobody is reading or writing.
    pub(crate) fn lock_unshared(self: &Arc<Self>, pool: &DatasetName) -> Result<WriteLock> {
        let has_old_mount = self.vdev.locks(|locks| locks.lowest_lock(OLD_MOUNTS))?.is_some();
        if has_old_mount || !self.servers()?.is_empty() || !self.users.all().is_empty() {
            return Err(Error::refused(pool, Condition::PoolInUse.text()));
        } else if self.is_written()? || self.has_readers()? {
            return Err(Error::refused(pool, Condition::PoolFileInUse.text()));
        }
        self.lock()
    }

    /// Whether another handle has the write lock.
    pub(crate) fn is_written(&self) -> Result<bool> {
        Ok(self.vdev.locks(|locks| locks.lowest_lock(WRITER..WRITER + 1))?.is_some())
    }

    /// Whether a thread of this handle has the write lock.
    #[cfg(test)]
    pub(crate) fn is_locked(&self) -> bool {
        self.locks.writing.is_locked()
    }

    /// Whether a thread of this handle is waiting for the write lock. In a server, a mount may be.
    pub(crate) fn is_thread_waiting(&self) -> bool {
        self.locks.queued.load(Relaxed) > 0
    }

    /// Whether any thread or process is waiting for the write lock.
    pub(crate) fn is_writer_waiting(&self) -> bool {
        let elsewhere = || self.vdev.locks(|locks| locks.lowest_lock(TURNSTILE..TURNSTILE + 1));
        self.is_thread_waiting() || elsewhere().is_ok_and(|lock| lock.is_some())
    }

    /// Announces a server. Unless it is read-only, the caller must hold a [`FileLock`] for longer.
    pub(crate) fn announce(self: &Arc<Self>, server: ServerId) -> Result<SharedLock> {
        self.lock_shared(SERVERS + server.0)
    }

    /// Says that a server takes no more connections, and is about to unlock.
    pub(crate) fn announce_ending(self: &Arc<Self>, server: ServerId) -> Result<SharedLock> {
        self.lock_shared(ENDING_SERVERS + server.0)
    }

    pub(crate) fn is_ending(&self, server: ServerId) -> Result<bool> {
        Ok(self.lowest_shared_lock(ENDING_SERVERS + server.0..ENDING_SERVERS + server.0 + 1)?.is_some())
    }

    /// The pool's servers: first the one that writes, if there is one, and then any that only read.
    pub(crate) fn servers(&self) -> Result<Vec<ServerId>> {
        let numbers = self.shared_locks(SERVERS..SERVERS + 2 * ServerId::READ_ONLY)?;
        Ok(numbers.into_iter().map(ServerId).collect())
    }

    pub(super) fn lock_shared(self: &Arc<Self>, number: u64) -> Result<SharedLock> {
        let mut shared = self.locks.shared.lock();
        if !shared.contains_key(&number) && !self.vdev.locks(|locks| locks.try_lock(number, Lock::Shared))? {
            let locked = std::io::Error::other("another program has locked the whole file");
            return self.vdev.locks(|_| Err(locked));
        }
        *shared.entry(number).or_default() += 1;
        Ok(SharedLock(self.clone(), number))
    }

    /// The lowest of `numbers` that this handle has locked.
    pub(super) fn lowest_own_lock(&self, numbers: Range<u64>) -> Option<u64> {
        self.locks.shared.lock().range(numbers).next().map(|(number, _)| *number)
    }

    /// The lowest of `numbers` that this handle or another has locked, counted from the start of the range.
    pub(super) fn lowest_shared_lock(&self, numbers: Range<u64>) -> Result<Option<u64>> {
        let own = self.lowest_own_lock(numbers.clone());
        let other = self.vdev.locks(|locks| locks.lowest_lock(numbers.clone()))?;
        Ok(own.into_iter().chain(other).min().map(|number| number - numbers.start))
    }

    /// All such numbers, in order. A program that has locked the whole file would make them endless.
    pub(super) fn shared_locks(&self, numbers: Range<u64>) -> Result<Vec<u64>> {
        const MAX_LOCKS: usize = 1 << 16;
        let (mut found, mut next) = (Vec::new(), numbers.start);
        while let Some(offset) = self.lowest_shared_lock(next..numbers.end)? {
            if found.len() == MAX_LOCKS {
                return self
                    .vdev
                    .locks(|_| Err(std::io::Error::other("another program has locked the whole file")));
            }
            found.push(next + offset - numbers.start);
            next += offset + 1;
        }
        Ok(found)
    }

    /// Claims a job's saved state, unless somebody has.
    pub(crate) fn claim(self: &Arc<Self>, id: ObjectId) -> Result<Option<Claim>> {
        let mut claims = self.locks.claims.lock();
        if claims.contains(&id) || !self.vdev.locks(|locks| locks.try_lock(CLAIMS + id.0, Lock::Exclusive))? {
            return Ok(None);
        }
        claims.insert(id);
        Ok(Some(Claim(self.clone(), id)))
    }

    /// Whether this handle or another has claimed a job's state.
    pub(crate) fn is_claimed(&self, id: ObjectId) -> Result<bool> {
        let number = CLAIMS + id.0;
        Ok(self.locks.claims.lock().contains(&id)
            || self.vdev.locks(|locks| locks.lowest_lock(number..number + 1))?.is_some())
    }

    /// Shows that a scrub is running.
    pub(crate) fn announce_scrub(self: &Arc<Self>) -> Result<SharedLock> {
        self.lock_shared(SCRUB)
    }

    pub(crate) fn is_scrubbed(&self) -> Result<bool> {
        Ok(self.lowest_shared_lock(SCRUB..SCRUB + 1)?.is_some())
    }

    /// An unlock that fails is made good when the file is closed.
    fn unlock(&self, number: u64) {
        let _ = self.vdev.locks(|locks| locks.try_lock(number, Lock::Released));
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        let mut count = self.0.locks.file_locks.lock();
        *count -= 1;
        if *count == 0 {
            self.0.release_file_lock();
        }
    }
}

impl Clone for SharedLock {
    fn clone(&self) -> Self {
        *self.0.locks.shared.lock().entry(self.1).or_default() += 1;
        Self(self.0.clone(), self.1)
    }
}

impl Drop for SharedLock {
    fn drop(&mut self) {
        let Self(store, number) = self;
        let mut shared = store.locks.shared.lock();
        let count = shared.entry(*number).or_insert(1);
        *count -= 1;
        if *count == 0 {
            shared.remove(number);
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
