//! The public face of the store: a pool, and readers and writers of its datasets.

mod bucket;
mod changes;
mod channel;
mod datasets;
mod devices;
mod dispatch;
mod file;
#[cfg(test)]
mod fips_tests;
mod growth;
mod health;
mod keys;
mod lifecycle;
mod members;
mod membership;
mod mounts;
mod moving;
mod operations;
mod placements;
mod reader;
mod recrypt;
mod replication;
mod routing;
mod serving;
mod shares;
mod slots;
mod snapshots;
mod split;
#[cfg(test)]
mod tests;
mod uncommitted;
mod unmount;
mod volume;
mod writer;

use std::num::NonZero;
use std::sync::Arc;

pub use changes::{Change, ChangeKind};
pub use file::{File, FileWriter};
#[cfg(test)]
pub(crate) use growth::NewGroup;
pub use health::Activity;
pub use lifecycle::{HistoryEntry, PoolOptions, PoolStatus};
pub use members::{GroupStatus, Identity, Layout, MemberState, MemberStatus, Members};
pub use membership::ResilverReport;
pub use mounts::Mount;
#[cfg(test)]
pub(crate) use operations::Purpose;
pub use placements::{Placement, ServerGuard};
pub use reader::{Block, DirEntry, Metadata, Reader};
pub use replication::Outgoing;
pub use serving::Serving;
pub use shares::{Share, ShareStatus};
pub use slots::{KeyOptions, KeySlot, Proof, SlotCopy, SlotState};
pub use snapshots::Hold;
pub use unmount::{MountState, Servers, Urgency};
pub use volume::Volume;
pub use writer::Writer;

use crate::dataset::catalog::Catalog;
use crate::dataset::keyring::Unlocked;
use crate::dataset::{cleanup, history, reclaim};
use crate::engine::Engine;
use crate::space::{Freed, Priority};
use crate::txn::{RootStatus, Store, Txn, View};
use crate::user::UserIds;
use crate::{DatasetName, Error, Result, scrub};

/// More workers than this only add memory: the disk is the limit well before.
const MAX_DEFAULT_THREADS: usize = 8;

/// An open pool.
///
/// It caches nothing but unlocked keys: every call works on the newest
/// committed state, whichever process committed it. Calls that change the pool
/// queue for its one write lock, or go to its server if it has one, and are durable when they return.
pub struct Pool {
    pub(crate) store: Arc<Store>,
    pub(crate) engine: Arc<Engine>,
    pub(crate) unlocked: Unlocked,
    pub(crate) threads: usize,
    name: DatasetName,
    root_status: RootStatus,
    /// If a server has made it for a client's call: that client's user and group.
    client_ids: Option<UserIds>,
    alternate_root: Option<std::path::PathBuf>,
}

impl Pool {
    pub(crate) fn from_store(store: Arc<Store>, unlocked: Unlocked) -> Result<Self> {
        let view = store.view()?;
        let name = Catalog(&store.pool_tree(view.root.catalog.clone())).pool_name();
        // A pool that has lost its tail has usually lost its catalog, so name the cause.
        let name = name.map_err(|error| store.vdev.check_length(&view.root).err().unwrap_or(error))?;
        store.vdev.set_name(name.as_str());
        let threads = std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_DEFAULT_THREADS);
        Ok(Self {
            engine: Engine::new(store.clone()),
            store,
            unlocked,
            threads,
            name,
            root_status: view.root_status,
            client_ids: None,
            alternate_root: None,
        })
    }

    /// The pool's name, which is its root dataset's.
    pub fn name(&self) -> &DatasetName {
        &self.name
    }

    /// Caps the worker threads of a copy. With one, the caller's thread does all the work.
    pub fn set_threads(&mut self, threads: usize) {
        self.threads = threads.clamp(1, 64);
    }

    /// Calls `notify` whenever a write has to queue, with the id of the process in its way.
    pub fn on_wait(&mut self, notify: impl Fn(Option<u32>) + Send + Sync + 'static) {
        *self.store.locks.on_wait.lock() = Some(Box::new(notify));
    }

    /// Calls `notify` when a call has waited for two seconds, with what it is waiting for.
    #[doc(hidden)]
    pub fn on_long_wait(&mut self, notify: impl Fn(&str) + Send + Sync + 'static) {
        *self.store.locks.on_long_wait.lock() = Some(Box::new(notify));
    }

    /// Something about how the pool opened that its user must be told.
    pub fn warning(&self) -> Option<String> {
        let consequence = match self.root_status {
            RootStatus::Confirmed | RootStatus::Unconfirmed => return None,
            RootStatus::Fallback => "the one before it is in use, so the last change may be missing",
            RootStatus::Stale => {
                "a much older one is in use, read-only, so changes are missing and data may be damaged"
            }
        };
        Some(format!("the newest root record of '{}' is unreadable; {consequence}", self.name))
    }

    /// Why the pool can only be read, if a newer cenote has added a feature that writers must know.
    pub fn feature_warning(&self) -> Option<String> {
        self.store.vdev.check_features().err().map(|error| format!("'{}': {error}", self.name))
    }

    /// Reads the catalog as of the newest commit.
    pub(crate) fn inspect<T>(&self, read: impl FnOnce(Catalog<'_>, &View) -> Result<T>) -> Result<T> {
        let view = self.store.view()?;
        read(Catalog(&self.store.pool_tree(view.root.catalog.clone())), &view)
    }

    /// Takes the write lock, and first finishes the freeing and erasing that an earlier writer left.
    pub(crate) fn begin(&self, priority: Priority) -> Result<Txn> {
        self.engine.begin(priority, Freed::GoesBack)
    }

    /// Makes one administrative change, logs it as `command`, and commits.
    pub(crate) fn change<T>(
        &self,
        priority: Priority,
        command: &str,
        change: impl FnOnce(&mut Txn) -> Result<T>,
    ) -> Result<T> {
        self.conclude(self.begin(priority)?, priority, command, change)
    }

    /// The same, in a transaction that has begun.
    fn conclude<T>(
        &self,
        mut txn: Txn,
        priority: Priority,
        command: &str,
        change: impl FnOnce(&mut Txn) -> Result<T>,
    ) -> Result<T> {
        txn.client = self.client_ids;
        let outcome = change(&mut txn)?;
        history::record(&mut txn.catalog, command)?;
        if priority == Priority::Destroy && txn.root.needs_recount {
            // This may take away the last snapshot with the lost node that held the recount up.
            txn.note_leak();
        }
        self.finish(txn).map(|()| outcome)
    }

    /// Commits, and sees to the freeing and erasing that the transaction has made due.
    pub(crate) fn finish(&self, mut txn: Txn) -> Result<()> {
        let is_finished = reclaim::work(&mut txn)? && cleanup::is_done(&txn)?;
        txn.commit()?;
        if !is_finished {
            match self.begin(Priority::Destroy) {
                // The change has been made, and a server that has started since does the rest.
                Err(Error::Served { .. }) => {}
                txn => self.unlocked.unload_unused(Catalog(&txn?.catalog))?,
            }
        }
        scrub::recount_if_due(&self.engine);
        Ok(())
    }
}
