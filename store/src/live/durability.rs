//! When changes are made durable: on request, and in the background.

use std::time::{Duration, Instant};

use super::Live;
use super::keeper::Keeper;
use crate::dataset::accounting;
use crate::dataset::catalog::Catalog;
use crate::{Error, Result};

/// How long a change may wait for its commit.
const COMMIT_DELAY: Duration = Duration::from_secs(3);
/// How often to look for work while holding the write lock, which another may want, and otherwise.
const BUSY_INTERVAL: Duration = Duration::from_millis(20);
const IDLE_INTERVAL: Duration = Duration::from_millis(250);
/// This much freed space is committed without delay.
const FREED_BYTES: u64 = 32 << 20;

impl Live {
    /// Makes every change so far durable. Callers that arrive together share a frame.
    pub(crate) fn sync(&self) -> Result<()> {
        if self.is_read_only {
            return self.check();
        }
        let mut chain = self.log.lock();
        let mut state = self.state.write();
        self.check()?;
        let (edits, seal) = (state.files.take_journal(), state.dataset.seal.clone());
        drop(state);
        let full_bytes = match (edits, chain.as_mut()) {
            (Some(edits), _) if edits.is_empty() => return Ok(()),
            (Some(edits), Some(chain)) => {
                match chain.append(&seal, edits).map_err(|error| self.fail(error))? {
                    true => return Ok(()),
                    false => Some(chain.capacity_bytes()),
                }
            }
            _ => None,
        };
        self.state.write().files.abandon_journal();
        drop(chain);

        let _entered = self.enter()?;
        let mut keeper = self.keeper.lock();
        full_bytes.into_iter().for_each(|bytes| keeper.grow_log(bytes));
        self.commit(&mut keeper)
    }

    /// Commits every change so far.
    pub(crate) fn commit_now(&self) -> Result<()> {
        if !self.state()?.is_changed() {
            // A commit that has begun has the log until it is durable.
            drop(self.log.lock());
            return self.check();
        }
        let _entered = self.enter()?;
        self.commit(&mut self.keeper.lock())
    }

    /// Lets a reader in another process see every change so far, without waiting for a writer if it can.
    pub(crate) fn publish(&self) -> Result<()> {
        if self.store.is_written()? { self.sync() } else { self.commit_now() }
    }

    /// The bytes that the files take, and those that are sure to fit besides.
    pub(crate) fn space(&self) -> Result<(u64, u64)> {
        if self.can_commit
            && !self.store.is_written()?
            && let Some(_entered) = self.gate.try_read()
        {
            let mut keeper = self.keeper.lock();
            if keeper.turn.is_some() || self.has_orphans()? || self.state()?.files.record_bytes() >= 1 << 20 {
                // If there is no room for this, that is what the figures will say.
                let _ = self.commit_all(&mut keeper);
            }
        }
        let (view, due_bytes) = (self.store.view()?, self.state()?.files.record_bytes() as u64);
        let tree = self.store.pool_tree(view.root.catalog.clone());
        let catalog = Catalog(&tree);
        if let Some(id) = self.snapshot {
            return Ok((catalog.snapshot(id)?.version.referenced.allocated, 0));
        }
        let lineage = catalog.lineage(self.dataset)?;
        let (_, free) = accounting::capacity(&self.store.volume, &view.root);
        let available = accounting::available(catalog, &lineage, free, view.root.sharing.listed.blocks)?;
        Ok((
            lineage[0].1.version.referenced.allocated.saturating_add(due_bytes),
            available.saturating_sub(due_bytes),
        ))
    }

    /// Does the background work that is due, and then waits for more.
    pub(crate) fn tend(&self) {
        self.snapshots.lock().expire(false);
        if let Some(Some(chain)) = self.log.try_lock().as_deref_mut() {
            // Every frame is durable whether or not this succeeds.
            let _ = chain.confirm_end();
        }
        let mut is_busy = false;
        if self.can_commit
            && let Some(_entered) = self.gate.try_read()
        {
            let mut keeper = self.keeper.lock();
            // Records that do not fit can wait for room, but must not keep the pool from others.
            if let Err(error) = self.work(&mut keeper)
                && keeper.turn.is_some()
                && self.store.is_writer_waiting()
            {
                self.fail(error);
            }
            if self.check().is_err() {
                drop(self.state.write());
                keeper.turn = None;
            }
            is_busy = keeper.turn.is_some();
        }
        let _ = self.alarm.1.recv_timeout(if is_busy { BUSY_INTERVAL } else { IDLE_INTERVAL });
    }

    fn work(&self, keeper: &mut Keeper) -> Result<(), Error> {
        self.reap(keeper)?;
        if !self.state()?.is_changed() && keeper.turn.is_none() {
            return Ok(());
        }
        let is_urgent = keeper
            .turn
            .as_ref()
            .is_some_and(|turn| turn.shrunk_bytes() >= FREED_BYTES || self.store.is_writer_waiting());
        if is_urgent || keeper.due_since.get_or_insert_with(Instant::now).elapsed() >= COMMIT_DELAY {
            self.commit(keeper)
        } else {
            self.write_down_to(keeper, self.budget.eager_bytes())
        }
    }
}
