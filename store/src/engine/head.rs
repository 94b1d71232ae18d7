//! An open dataset or snapshot: the one place where its files are changed, whoever asks.

use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Condvar, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::inodes::{Inodes, Stale};
use super::state::State;
use crate::format::ids::ObjectId;
use crate::format::node::Key;
use crate::tree::NodeCache;
use crate::txn::{FileLock, LogCursor, View};
use crate::{Error, Result};

/// What an engine needs of the kernel that has a dataset mounted.
pub(crate) trait Kernel: Send + Sync {
    /// Makes it forget what is out of date. This may wait for programs that wait for the engine.
    fn invalidate(&self, stale: Stale);
    /// Makes it pass on its cached writes, and ask before it accepts more. This does not wait.
    fn stop_caching(&self);
}

/// A dataset's intent log, which `fsync` appends to.
#[derive(Default)]
pub(super) struct Log {
    /// `None` while there is no log that continues the committed tree.
    pub cursor: Option<LogCursor>,
    /// Whether the committed catalog gives the dataset a log.
    pub has_area: bool,
    /// The space that is kept for its replay.
    pub promised_bytes: u64,
    /// The size that the next commit is to give it. It has none until the first `fsync`.
    pub wanted_bytes: u64,
    pub last_used: Option<Instant>,
}

/// Which of a dataset's changed records are being stored.
pub(super) struct Storing {
    /// The record that is stored next. It goes round, so a record that is often rewritten is seldom stored.
    pub next: Key,
    /// The keys and the bytes of the batches that are under way. They do not overlap.
    pub batches: Vec<(Range<Key>, usize)>,
}

impl Storing {
    /// The ranges of keys that no batch covers, in the order in which they are to be stored.
    pub(super) fn gaps(&self) -> impl Iterator<Item = Range<Key>> + use<> {
        let mut taken: Vec<_> = self.batches.iter().map(|(keys, _)| keys.clone()).collect();
        taken.sort_by_key(|keys| keys.start);
        let starts = [Key::MIN].into_iter().chain(taken.iter().map(|keys| keys.end));
        let gaps: Vec<_> = starts.zip(taken.iter().map(|keys| keys.start).chain([Key::MAX])).collect();
        let ahead: Vec<_> = gaps.iter().map(|&(start, end)| start.max(self.next)..end).collect();
        ahead
            .into_iter()
            .chain(gaps.into_iter().map(|(start, end)| start..end))
            .filter(|keys| !keys.is_empty())
    }
}

/// What keeps a head's blocks from being freed by another process.
pub(super) enum Protection {
    /// No other process writes.
    Lock(#[expect(dead_code, reason = "it is held, not read")] FileLock),
    /// The pool cannot be written from here, and is read as it was.
    Pin(#[expect(dead_code, reason = "it is held, not read")] Box<View>),
}

/// Locks are taken in the order of its fields. The engine's transaction comes after `gate`.
pub(crate) struct Head {
    /// Shared by a request of the kernel from checking its inodes to its end, and taken whole with `gate`.
    pub(super) requests: Arc<RwLock<()>>,
    /// Shared by every change, and taken whole while a command replaces the tree.
    pub(super) gate: Arc<RwLock<()>>,
    /// Held from taking the journal until that is durable, and during a commit.
    pub(super) log: Mutex<Log>,
    pub(super) storing: Mutex<Storing>,
    /// Notified whenever a batch leaves `storing`.
    pub(super) has_stored: Condvar,
    /// Set by an `fsync`, after which the disk is idle for a moment.
    pub(super) may_trickle: AtomicBool,
    /// Whether `sync` was `always` at the last change. Every request looks at this, and takes no lock for it.
    pub(super) syncs_always: AtomicBool,
    state: RwLock<State>,
    /// How many threads are waiting for `state`.
    waiters: AtomicU64,
    pub inodes: Mutex<Inodes>,
    pub(super) kernel: Mutex<Option<Arc<dyn Kernel>>>,
    /// The process that has a `Writer` open. A second one waits until that has ended.
    pub write_guard: Mutex<Option<u32>>,
    /// Why nothing works any more. The dataset then stays at its last commit, with its log.
    failure: OnceLock<String>,
    /// How often uncommitted changes have been given up.
    pub(super) resets: AtomicU64,
    /// How often it has been committed.
    pub(super) commits: AtomicU64,
    /// The dataset's id, or the snapshot's.
    pub id: ObjectId,
    pub(super) protection: Protection,
    pub is_snapshot: bool,
    /// Its number in the engine's caches.
    pub(super) cache_user: u64,
}

/// A head's state, locked for a change. A panic while it is held fails the head, so that the
/// half of a change that the panic has left is never committed.
pub(super) struct Changing<'a> {
    head: &'a Head,
    state: RwLockWriteGuard<'a, State>,
    /// Set if it was taken to clean up after a panic elsewhere, which has interrupted no change to this head.
    was_panicking: bool,
}

impl Deref for Changing<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Changing<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Changing<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.was_panicking {
            self.head.fail(&"cenote has met an internal error");
        }
    }
}

impl Head {
    pub(super) fn new(state: State, protection: Protection, has_strays: bool) -> Self {
        let mut inodes = Inodes::default();
        inodes.has_strays = has_strays;
        Self {
            requests: Arc::default(),
            gate: Arc::default(),
            log: Mutex::default(),
            storing: Mutex::new(Storing { next: Key::MIN, batches: Vec::new() }),
            has_stored: Condvar::new(),
            may_trickle: false.into(),
            syncs_always: false.into(),
            inodes: Mutex::new(inodes),
            kernel: Mutex::default(),
            write_guard: Mutex::default(),
            failure: OnceLock::new(),
            waiters: 0.into(),
            resets: 0.into(),
            commits: 0.into(),
            id: state.context.snapshot.unwrap_or(state.dataset.id),
            is_snapshot: state.context.snapshot.is_some(),
            cache_user: state.context.cache.user(),
            state: RwLock::new(state),
            protection,
        }
    }

    /// Whether it can be changed and committed.
    pub(crate) fn is_writable(&self) -> bool {
        !self.is_snapshot && matches!(self.protection, Protection::Lock(_))
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.failure.get().is_some() { Err(Error::Aborted) } else { Ok(()) }
    }

    pub(crate) fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// Gives up, after an error that leaves memory and pool at odds.
    pub(super) fn fail(&self, cause: &dyn std::fmt::Display) {
        if self.failure.set(cause.to_string()).is_ok() {
            log::error!(
                "dataset {} has failed, and stays as it was at its last commit or fsync: {cause}",
                self.id.0
            );
        }
    }

    pub(crate) fn commits(&self) -> u64 {
        self.commits.load(SeqCst)
    }

    pub(crate) fn is_mounted(&self) -> bool {
        self.kernel.lock().is_some()
    }

    pub(crate) fn resets(&self) -> u64 {
        self.resets.load(SeqCst)
    }

    /// Whether a thread is waiting to read or change it.
    pub(super) fn is_awaited(&self) -> bool {
        self.waiters.load(SeqCst) > 0
    }

    fn wait_for<T>(&self, lock: impl FnOnce() -> T) -> T {
        self.waiters.fetch_add(1, SeqCst);
        let guard = lock();
        self.waiters.fetch_sub(1, SeqCst);
        guard
    }

    pub(crate) fn state(&self) -> Result<RwLockReadGuard<'_, State>> {
        let state = self.state.try_read().unwrap_or_else(|| self.wait_for(|| self.state.read()));
        self.check().map(|()| state)
    }

    pub(super) fn state_mut(&self) -> Result<Changing<'_>> {
        let state = self.state.try_write().unwrap_or_else(|| self.wait_for(|| self.state.write()));
        self.check().map(|()| Changing { head: self, state, was_panicking: std::thread::panicking() })
    }

    /// Whether the open transaction holds blocks of it, even if it has failed.
    pub(super) fn is_in_transaction(&self) -> bool {
        self.state.read().is_in_transaction()
    }

    /// Forgets the blocks of a head that has failed, once they have been committed as leaked or discarded.
    pub(super) fn disown(&self) {
        let mut state = self.state.write();
        state.files.fs.tree.take_changes();
        state.is_committing = false;
        state.context.account.close(self.id);
    }

    pub(crate) fn cache(&self) -> NodeCache {
        self.state.read().context.cache.clone()
    }

    pub(crate) fn set_kernel(&self, kernel: Option<Arc<dyn Kernel>>) {
        *self.kernel.lock() = kernel;
    }

    /// Tells the kernel what has changed behind its back. The caller must hold no lock, and serve no request.
    pub(crate) fn tell_kernel(&self) {
        let (stale, kernel) = (std::mem::take(&mut self.inodes.lock().stale), self.kernel.lock().clone());
        kernel.inspect(|kernel| kernel.invalidate(stale));
    }

    /// The same, for any caller.
    pub(crate) fn tell_kernel_soon(self: &Arc<Self>) {
        if self.is_mounted() {
            let head = self.clone();
            drop(std::thread::Builder::new().spawn(move || head.tell_kernel()));
        }
    }
}

#[test]
fn records_that_are_being_stored_lie_in_no_gap() {
    let key = |index| Key::new(5, 1, index);
    let storing = Storing { next: key(25), batches: vec![(key(30)..key(40), 0), (key(10)..key(20), 0)] };
    let ahead = [key(25)..key(30), key(40)..Key::MAX];
    let round = [Key::MIN..key(10), key(20)..key(30), key(40)..Key::MAX];
    assert_eq!(storing.gaps().collect::<Vec<_>>(), [&ahead[..], &round].concat());
}
