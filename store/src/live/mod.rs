//! A mounted dataset or snapshot: a POSIX file system that many threads use at once.
//!
//! Changes gather in memory. `fsync` appends them to the intent log, and a commit every few seconds
//! makes them part of the tree. The write lock is held only from the first block written to that
//! commit, so other commands run in between; one that changes this dataset first pauses the mount.
//!
//! Locks are taken in the order of [`Live`]'s fields.

mod attributes;
mod cache;
mod data;
mod durability;
mod keeper;
mod names;
mod nodes;
mod pause;
mod reading;
mod snapshots;
mod state;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crossbeam_channel::{Receiver, Sender, bounded};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use rustix::io::Errno;

pub(crate) use attributes::{Changes, Existence};
pub(crate) use data::Origin;
pub(crate) use names::{Creation, Rename};
pub(crate) use nodes::{Node, Stat};
pub(crate) use pause::Stale;
pub(crate) use reading::Seek;
pub(crate) use state::Budget;

use self::cache::Cache;
use self::keeper::Keeper;
use self::nodes::Nodes;
use self::snapshots::Snapshots;
use self::state::State;
use crate::dataset::books::absorb_log;
use crate::dataset::catalog::Catalog;
use crate::dataset::lease::Unsealed;
use crate::dataset::tidy;
use crate::format::ids::ObjectId;
use crate::space::Priority;
use crate::txn::{Chain, Freed, Mark, Store, Token, Txn};
use crate::{Error, Result};

/// What to mount, and how.
pub(crate) struct Subject {
    pub dataset: Unsealed,
    pub snapshot: Option<ObjectId>,
    pub is_read_only: bool,
    pub budget: Budget,
    pub threads: usize,
}

impl Subject {
    pub(crate) fn id(&self) -> ObjectId {
        self.snapshot.unwrap_or(self.dataset.id)
    }
}

pub(crate) struct Live {
    /// Shared by every change, and taken whole for a pause.
    gate: RwLock<()>,
    keeper: Mutex<Keeper>,
    /// Held from taking the journal until it is durable. `None` if there is no log.
    log: Mutex<Option<Chain>>,
    /// Held while blocks are read, so that none of them is freed meanwhile.
    state: RwLock<State>,
    nodes: Mutex<Nodes>,
    snapshots: Mutex<Snapshots>,
    cache: Mutex<Cache>,
    /// Why nothing works any more. The pool then stays at the last commit, with its log.
    failure: Mutex<Option<Error>>,
    has_failed: AtomicBool,
    /// Whether a change has had to wait for the latest pause.
    was_held_up: AtomicBool,
    alarm: (Sender<()>, Receiver<()>),
    store: Arc<Store>,
    dataset: ObjectId,
    snapshot: Option<ObjectId>,
    is_read_only: bool,
    /// Whether it may write to the pool, if only to remove what others have orphaned.
    can_commit: bool,
    budget: Budget,
    _mounted: Mark,
}

/// Starts the transaction that readies a dataset for mounting.
fn prepare(store: &Arc<Store>, dataset: &Unsealed) -> Result<Txn> {
    let mut txn = tidy::begin(store, Priority::Remove, Freed::GoesBack)?;
    dataset.check(Catalog(&txn.catalog))?;
    if store.server_of(dataset.id)?.is_some() {
        return Err(Error::Busy { reason: "it is already mounted".into() });
    }
    absorb_log(&mut txn, dataset.id, &dataset.seal).map(|()| txn)
}

impl Live {
    pub(crate) fn open(store: Arc<Store>, subject: Subject, token: Token) -> Result<Self> {
        let waiting = store.mark_mount_waiting()?;
        let txn = match subject.snapshot.is_none().then(|| prepare(&store, &subject.dataset)) {
            Some(Err(error)) if subject.is_read_only && !matches!(error, Error::Busy { .. }) => None,
            prepared => prepared.transpose()?,
        };
        // Under the write lock, no destroy can have found it unmounted and be yet to commit.
        let lock = txn.is_none().then(|| store.lock().ok()).flatten();
        let _mounted = store.mark_mounted(subject.id(), token)?;
        drop(waiting);

        let view = store.view()?;
        let tree = store.pool_tree(view.root.catalog.clone());
        subject.dataset.check(Catalog(&tree))?;
        let mut state =
            State::load(&store, Catalog(&tree), subject.dataset.clone(), subject.snapshot, subject.budget)?;
        let is_guarded = txn.is_some() || (lock.is_some() && subject.snapshot.is_some());
        state.pin = (!is_guarded).then_some(view);
        let live = Self {
            gate: RwLock::new(()),
            keeper: Mutex::new(Keeper::new(subject.threads)),
            log: Mutex::new(None),
            nodes: Mutex::default(),
            snapshots: Mutex::default(),
            cache: Mutex::new(Cache::new(subject.budget.read_bytes())),
            failure: Mutex::new(None),
            has_failed: false.into(),
            was_held_up: false.into(),
            alarm: bounded(1),
            dataset: subject.dataset.id,
            snapshot: subject.snapshot,
            is_read_only: subject.is_read_only || state.settings.is_read_only || txn.is_none(),
            can_commit: txn.is_some(),
            state: RwLock::new(state),
            store,
            budget: subject.budget,
            _mounted,
        };
        txn.map_or(Ok(()), |txn| live.start(txn)).map(|()| live)
    }

    /// Whether changes are refused at present.
    pub(crate) fn is_read_only(&self) -> bool {
        self.is_read_only || self.state.read().settings.is_read_only
    }

    fn check(&self) -> Result<()> {
        if self.has_failed.load(SeqCst) { Err(Error::Aborted) } else { Ok(()) }
    }

    /// Gives up, after an error that leaves memory and pool at odds.
    fn fail(&self, error: Error) -> Error {
        let errno = if error.is_out_of_space() { Errno::NOSPC } else { Errno::IO };
        self.failure.lock().get_or_insert(error);
        self.has_failed.store(true, SeqCst);
        self.wake();
        errno.into()
    }

    /// What to tell somebody whose request has failed with `error`.
    pub(crate) fn explain(&self, error: &Error) -> String {
        self.failure.lock().as_ref().unwrap_or(error).to_string()
    }

    fn state(&self) -> Result<RwLockReadGuard<'_, State>> {
        let state = self.state.read();
        self.check().map(|()| state)
    }

    /// Waits for any pause to end, and keeps the next from beginning.
    fn enter(&self) -> Result<RwLockReadGuard<'_, ()>> {
        if let Some(entered) = self.gate.try_read() {
            return Ok(entered);
        }
        let _waiting = self.store.mark_mount_waiting()?;
        self.was_held_up.store(true, SeqCst);
        Ok(self.gate.read())
    }

    /// Has [`Self::tend`] look at once.
    pub(crate) fn wake(&self) {
        let _ = self.alarm.0.try_send(());
    }

    /// Makes a change. It is tried again, after a commit, if [`State::admit`] has turned it away.
    fn change<T>(&self, mut change: impl FnMut(&mut State) -> Result<T>) -> Result<T> {
        let _entered = self.enter()?;
        loop {
            let mut state = self.state.write();
            self.check()?;
            if self.is_read_only || state.settings.is_read_only {
                return Err(Errno::ROFS.into());
            } else if state.needs_commit() {
                drop(state);
                self.relieve()?;
                continue;
            }
            let outcome = change(&mut state);
            if std::mem::take(&mut state.is_half_changed) {
                return outcome.map_err(|error| self.fail(error));
            } else if state.files.record_bytes() > self.budget.eager_bytes() {
                self.wake();
            }
            let Some(wanted_bytes) = state.wanted_bytes.take() else { return outcome };
            drop(state);
            self.make_room(wanted_bytes)?;
        }
    }
}
