//! Opening and closing datasets.

use std::sync::Arc;

use parking_lot::{ArcRwLockReadGuard, RawRwLock};
use rustix::io::Errno;
use smallvec::SmallVec;

use super::Engine;
use super::commit::Cut;
use super::head::{Head, Protection};
use super::state::{Context, State, Unsealed};
use crate::dataset::catalog::Catalog;
use crate::dataset::users;
use crate::format::ids::{Ino, ObjectId};
use crate::fs::Fs;
use crate::space::{Freed, Priority};
use crate::txn::{Registration, Txn, User, View};
use crate::{Condition, Error, Result};

/// What a dataset is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Write,
    /// Reading, which also works in a pool that cannot be written.
    Read,
    /// Reading one of its snapshots.
    Snapshot(ObjectId),
}

/// Keeps commands from replacing a dataset's tree.
pub(crate) type Gate = ArcRwLockReadGuard<RawRwLock, ()>;

/// One user's hold on an open dataset. Dropping the last without [`Handle::close`]
/// discards the uncommitted changes, unless other datasets' commits depend on them.
pub(crate) struct Handle {
    pub engine: Arc<Engine>,
    pub head: Arc<Head>,
    /// The dataset's name when it was opened, for messages.
    pub name: String,
    registration: parking_lot::Mutex<Option<Registration>>,
}

/// Whether a dataset differs from its newest snapshot. If it does not, removing its orphans
/// frees nothing, and would make a replica refuse the next increment.
pub(super) fn is_modified(catalog: Catalog<'_>, state: &State) -> Result<bool> {
    let record = catalog.dataset(state.dataset.id)?;
    let previous = record.previous.map(|id| catalog.snapshot(id)).transpose()?;
    Ok(state.has_replayed || previous.is_none_or(|snapshot| snapshot.version.root != record.version.root))
}

impl Engine {
    /// Opens a dataset or snapshot, and replays the log that a crash may have left.
    pub(crate) fn open_dataset(
        self: &Arc<Self>,
        dataset: Unsealed,
        access: Access,
        user: User,
    ) -> Result<Handle> {
        let snapshot = if let Access::Snapshot(id) = access { Some(id) } else { None };
        let id = snapshot.unwrap_or(dataset.id);
        // No command is between its checks and its commit while this is held and the transaction is open.
        let mut slot = self.txn.write();
        let locked = self.store.lock_file().and_then(|lock| self.open(&mut slot).map(|_| lock));
        let (protection, view) = match locked {
            Ok(lock) => (Protection::Lock(lock), self.store.view()?),
            Err(error @ (Error::Busy { .. } | Error::Served { .. })) => return Err(error),
            Err(error) if access == Access::Write => return Err(error),
            Err(_) => {
                let view = self.store.view()?;
                (Protection::Pin(Box::new(view.clone())), view)
            }
        };
        let tree = self.store.pool_tree(view.root.catalog.clone());
        let opened =
            self.find_or_load(Catalog(&tree), dataset, snapshot, protection).and_then(|(head, name)| {
                if user == User::Mount && snapshot.is_none() && self.store.users.of(id).contains(&User::Mount)
                {
                    return Err(Error::Busy { reason: Condition::AlreadyMounted.text().into() });
                }
                self.check_volume_is_free(Catalog(&tree), &head, user)?;
                let registration = Some(self.store.users.register(id, user)).into();
                Ok(Handle { engine: self.clone(), head, name, registration })
            });
        if self.writable_heads().is_empty() {
            *slot = None;
        }
        opened
    }

    /// Refuses a second user of a volume, since a disk has no way to tell one user of another's changes.
    fn check_volume_is_free(&self, catalog: Catalog<'_>, head: &Head, user: User) -> Result<()> {
        let is_in_the_way = |other: &User| match head.is_snapshot {
            true => user == User::Share && *other == User::Share,
            false => ![user, *other].contains(&User::Replay),
        };
        match self.store.users.of(head.id).into_iter().find(is_in_the_way) {
            Some(other) if head.is_snapshot => Err(users::busy(catalog.snapshot_name(head.id)?, other)),
            Some(other) if catalog.dataset(head.id)?.volume.is_some() => {
                Err(users::busy(catalog.name_of(head.id)?, other))
            }
            _ => Ok(()),
        }
    }

    fn find_or_load(
        &self,
        catalog: Catalog<'_>,
        dataset: Unsealed,
        snapshot: Option<ObjectId>,
        protection: Protection,
    ) -> Result<(Arc<Head>, String)> {
        dataset.check(catalog)?;
        let name = catalog.name_of(dataset.id)?.to_string();
        if let Some(head) = self.head(snapshot.unwrap_or(dataset.id)) {
            let failed =
                |cause| Error::Busy { reason: format!("its mount has failed ({cause}); unmount it first") };
            return head.failure().map_or(Ok((head.clone(), name)), |cause| Err(failed(cause)));
        }
        let context = Context {
            store: self.store.clone(),
            account: self.account.clone(),
            cache: self.nodes.for_new_user(),
            snapshot,
        };
        let state = State::load(context, catalog, dataset)?;
        let has_strays = is_modified(catalog, &state)?;
        let head = Arc::new(Head::new(state, protection, has_strays));
        if head.is_writable() {
            self.account.open(head.id);
            head.state()?.report_load();
        }
        self.heads.lock().insert(head.id, head.clone());
        Ok((head, name))
    }

    /// Forgets a dataset that nobody has open.
    fn remove(&self, slot: &mut Option<Txn>, head: &Head) {
        self.heads.lock().remove(&head.id);
        self.account.close(head.id);
        let cache = head.cache();
        cache.clear();
        self.records.lock().clear(cache.user());
        if self.writable_heads().is_empty() {
            *slot = None;
        }
    }

    /// Ends [`Self::serve_within`], and gives the host back the space that datasets have freed and not reused.
    pub(crate) fn stop_serving(&self) -> Result<()> {
        self.account.drop_ballast();
        if !self.store.has_committed.load(std::sync::atomic::Ordering::Relaxed) {
            return Ok(());
        }
        let txn = self.begin(Priority::Destroy, Freed::GoesBack)?;
        // A bucket has been told of each free as it happened.
        if self.store.vdev.bucket().is_none() {
            txn.blocks.allocator().give_back_all()?;
        }
        txn.commit()
    }
}

impl Handle {
    /// Keeps commands from replacing the dataset's tree, for a change that outlasts one call.
    pub(crate) fn pass_gate(&self) -> Gate {
        self.head.gate.read_arc()
    }

    /// Keeps commands from replacing inodes that the kernel has named in a request. It fails with `ESTALE` if one has
    /// been, and its number may be another file's. The kernel then looks the path up again.
    pub(crate) fn pin_inodes(&self, inos: &[Ino]) -> Result<Gate> {
        let (before, gate) = (self.known_generations(inos)?, self.head.requests.read_arc());
        if before == self.known_generations(inos)? { Ok(gate) } else { Err(Errno::STALE.into()) }
    }

    /// The generations that the kernel means by these numbers. It fails with `ESTALE` if a command has replaced one.
    pub(crate) fn known_generations(&self, inos: &[Ino]) -> Result<SmallVec<[u64; 2]>> {
        let inodes = self.head.inodes.lock();
        inos.iter().map(|&ino| Ok(inodes.known_generation(ino).ok_or(Errno::STALE)?)).collect()
    }

    /// Commits what the dataset's log has been replayed into, and removes the orphans that a crash has left.
    pub(crate) fn recover(&self) -> Result<()> {
        if !self.head.is_writable() || self.engine.store.users.of(self.head.id).len() > 1 {
            return Ok(());
        }
        self.engine.remove_orphans(&self.head)?;
        let is_changed = self.head.state()?.is_changed();
        match is_changed.then(|| self.commit()) {
            // The log keeps its changes, and removing files may be what makes room for them.
            Some(Err(error)) if error.is_out_of_space() => Ok(()),
            committed => committed.unwrap_or(Ok(())),
        }
    }

    /// Removes the orphans that nothing holds, and gives the host the space of those that were never committed.
    pub(crate) fn drop_orphans(&self) -> Result<()> {
        if self.head.inodes.lock().unused.is_empty() {
            return Ok(());
        }
        self.engine.remove_unused(&self.head)?;
        let (_gate, txn) = (self.pass_gate(), self.engine.join()?);
        self.change_in(&txn, |_| Ok(()))?;
        // What a file that did not fit has taken may be all that the host had left.
        let mut allocator = txn.blocks.allocator();
        allocator.touched().map_or(Ok(()), |touched| allocator.give_back(touched))
    }

    /// A copy of the dataset's tree to try changes on, and the pin that keeps its stored nodes readable.
    pub(crate) fn fork(&self) -> Result<(Fs, View)> {
        loop {
            let (txn, state) = (self.engine.join()?, self.head.state()?);
            // A pin protects only what has been committed.
            if !state.has_spilled {
                return Ok((state.files.fs.fork(), self.engine.store.view()?));
            }
            drop((state, txn));
            self.commit()?;
        }
    }

    /// About the space that the uncommitted contents of its files take.
    pub(crate) fn uncommitted_bytes(&self) -> Result<u64> {
        let state = self.head.state()?;
        Ok(state.files.record_bytes() as u64 + state.files.fs.tree.changes().born.allocated)
    }

    /// The number of inodes. The first calls count a large dataset's a part at a time, and overestimate the rest.
    pub(crate) fn count_files(&self) -> Result<u64> {
        const INODES_PER_STEP: usize = 256;
        const STEPS_PER_CALL: usize = 1024;
        for _ in 0..STEPS_PER_CALL {
            if !self
                .engine
                .attempt(&self.head, None, |state| Ok(state.files.fs.count_inodes(INODES_PER_STEP)))
                .0?
            {
                break;
            }
        }
        self.read(|state| state.files.fs.inode_count())
    }

    /// Commits, and lets go of the dataset. If this is its last user and there is no room, its changes are lost.
    pub(crate) fn close(&self) -> Result<()> {
        if !self.head.is_writable() {
            return self.leave(|_| Ok(()));
        }
        if self.registration.lock().is_none() {
            return Ok(());
        }
        // A user who comes after this check holds no inode until the lock is released.
        let mut inodes = self.head.inodes.lock();
        let is_last = self.engine.store.users.of(self.head.id).len() == 1;
        is_last.then(|| inodes.release_all());
        drop(inodes);
        if is_last {
            self.head.log.lock().wanted_bytes = 0;
        }
        // A failure to remove orphans loses nothing, and the commit meets whatever else it means.
        let _ = self.engine.remove_orphans(&self.head);
        let _ = self.engine.store_records(&self.head);
        let heads = std::slice::from_ref(&self.head);
        self.leave(|slot| self.engine.commit_group(slot, heads, Cut::Any).and_then(|()| self.head.check()))
    }

    /// Runs `finish` with the shared transaction, and then closes the dataset if it has no other user.
    fn leave(&self, finish: impl FnOnce(&mut Option<Txn>) -> Result<()>) -> Result<()> {
        let (engine, head) = (&self.engine, &self.head);
        let mut slot = engine.txn.write();
        let Some(registration) = self.registration.lock().take() else { return Ok(()) };
        let is_mount = registration.user().is_served();
        // Nothing is lost if all that finds no room is a replayed log, which stays.
        let is_harmless = |error: &Error| {
            is_mount && error.is_out_of_space() && head.state().is_ok_and(|state| !state.has_own_changes())
        };
        let outcome =
            finish(&mut slot).or_else(|error| if is_harmless(&error) { Ok(()) } else { Err(error) });
        drop(registration);
        if engine.store.users.of(head.id).is_empty() {
            // Only a mount or a share has told anybody that its uncommitted changes succeeded.
            if head.is_writable() && is_mount && outcome.as_ref().is_err_and(Error::is_out_of_space) {
                engine.list_as_lost(head);
            }
            if head.is_in_transaction() {
                engine.take_out(&mut slot, head);
            }
            if !engine.losses.lock().is_empty() {
                engine.heads.lock().remove(&head.id);
                engine.end_transaction(&mut slot);
            }
            engine.remove(&mut slot, head);
        }
        if !engine.writable_heads().is_empty() {
            let _ = engine.open(&mut slot);
        }
        outcome
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let _ = self.leave(|_| Ok(()));
    }
}
