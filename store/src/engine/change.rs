//! Running one change or one lookup on an open dataset, and making room for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Engine;
use super::account::{Admission, Need, Origin, Pressure, Quota, Terms};
use super::commit::Cut;
use super::handle::Handle;
use super::head::Head;
use super::state::State;
use super::transaction::Joined;
use crate::dataset::accounting;
use crate::dataset::catalog::Catalog;
use crate::dataset::inherited::{Settings, SyncMode};
use crate::format::pointer::Pointer;
use crate::tree::{Limits, start_changing, without_reads};
use crate::{Error, Result};

/// After this many misses of the cache, an operation reads its other nodes under the lock.
const MAX_MISSES: usize = 32;
/// How long a change waits for the kernel to pass on the cached writes that space is kept for.
const CACHE_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

impl Engine {
    /// Reads a dataset's properties and quotas again, if a commit may have changed them.
    pub(super) fn update_terms(&self, head: &Head) -> Result<()> {
        let epoch = self.account.epoch();
        if !head.is_writable() || head.state()?.epoch == epoch {
            return Ok(());
        }
        let view = self.store.view()?;
        let tree = self.store.pool_tree(view.root.catalog.clone());
        let catalog = Catalog(&tree);
        let lineage = catalog.lineage(head.id)?;
        let quotas = accounting::quota_allowances(&lineage)
            .chain(accounting::refquota_allowance(&lineage))
            .map(|allowance| {
                Ok(Quota {
                    key: (allowance.dataset, allowance.property),
                    dataset_name: catalog.name_of(allowance.dataset)?.to_string(),
                    left_bytes: allowance.bytes.min(i64::MAX as u64) as i64
                        - allowance.excess_bytes.min(i64::MAX as u64) as i64,
                })
            });
        let (quotas, mut settings) = (quotas.collect::<Result<_>>()?, Settings::of(catalog, &lineage)?);
        let mut state = head.state_mut()?;
        if state.epoch < epoch {
            let (reserved_by_others, Settings { record_bytes, reduction, .. }) =
                (accounting::reserved_from_writes(&lineage), settings);
            let terms = Terms { epoch, quotas, reserved_by_others, record_bytes, copies: reduction.copies };
            settings.reduction.copies =
                self.account.set_terms(head.id, terms, state.settings.reduction.copies);
            let encoding = settings.reduction.with(state.dataset.seal.clone());
            state.files.fs.tree.reconfigure(
                encoding,
                Limits { dirty_bytes: self.budget().dirty_bytes(), ..self.store.limits },
            );
            (state.settings, state.epoch, state.has_snapshot) =
                (settings, epoch, lineage[0].1.previous.is_some());
            head.syncs_always.store(settings.sync == SyncMode::Always, Relaxed);
        }
        Ok(())
    }

    /// Stores or commits what has piled up, so that memory stays within the budget.
    pub(super) fn commit_if_needed(&self, head: &Arc<Head>) -> Result<()> {
        if head.state()?.files.fs.tree.is_over_budget() {
            self.spill(head)?;
            // What is left is the list of dropped blocks, which only a commit empties.
            let left = head.state()?.files.fs.tree.changes().released.len() * size_of::<Pointer>();
            if left > self.budget().dirty_bytes() {
                self.commit(std::slice::from_ref(head), Cut::Any)?;
            }
        }
        if self.account.pressure(self.budget()) == Some(Pressure::Commit) {
            self.commit(
                &self.writable_heads().into_iter().filter(|head| head.check().is_ok()).collect::<Vec<_>>(),
                Cut::Any,
            )?;
        }
        Ok(())
    }

    /// Stores records, of this dataset or of others, until there is memory for more.
    fn free_memory(&self, head: &Arc<Head>) -> Result<()> {
        while self.account.pressure(self.budget()) == Some(Pressure::Records) {
            let record_bytes = |head: &Arc<Head>| head.state().map_or(0, |state| state.files.record_bytes());
            let is_large = record_bytes(head) >= self.budget().eager_bytes();
            let largest = if is_large {
                Some(head.clone())
            } else {
                self.writable_heads().into_iter().max_by_key(record_bytes)
            };
            if !largest.map_or(Ok(false), |largest| self.store_batch(&largest))? {
                break;
            }
        }
        Ok(())
    }

    /// Promises space to a change of a dataset, or says why there is none. The caller must hold no lock but the gate.
    pub(super) fn make_room(&self, head: &Arc<Head>, need: Need) -> Result<Admission> {
        let admit = || loop {
            self.update_terms(head)?;
            match self.account.admit(head.id, need) {
                Err(Error::Interrupted) => {}
                outcome => return outcome,
            }
        };
        let after_commit = |error: Error| {
            if !error.is_out_of_space() {
                return Err(error);
            }
            // Claims are overestimates, and what has been freed comes back only after a commit.
            let committed = self.commit_all();
            admit().map_err(|refusal| committed.err().filter(Error::is_out_of_space).unwrap_or(refusal))
        };
        let outcome = admit().or_else(after_commit).or_else(|error| match error {
            // Space that the commit has freed is pending until the one after it.
            Error::PoolFull if self.release_pending()? => admit(),
            error => Err(error),
        });
        match outcome {
            Err(Error::PoolFull) if need.origin == Origin::Program && self.flush_kernel_caches() => {
                admit().or_else(after_commit)
            }
            outcome => outcome,
        }
        .map_err(|error| self.blame_host(error))
    }

    /// Names the host's disk where that, and not the pool's size, is what has run out.
    fn blame_host(&self, error: Error) -> Error {
        let (vdev, Error::PoolFull) = (&self.store.vdev, &error) else { return error };
        let path = self.store.view().ok().and_then(|view| vdev.bound_by_host(view.root.size));
        path.map_or(error, |path| Error::HostFull { path })
    }

    /// Makes all pending space usable that no reader holds. False if there was none.
    fn release_pending(&self) -> Result<bool> {
        let mut slot = self.txn.write();
        let is_idle = self.writable_heads().iter().all(|head| !head.is_in_transaction());
        let Some(txn) = slot.as_mut().filter(|_| is_idle) else { return Ok(false) };
        if txn.blocks.allocator().pending_bytes() == 0 || txn.base().generation == *self.retired.lock() {
            return Ok(false);
        }
        txn.retire_fallback()?;
        *self.retired.lock() = txn.base().generation;
        *slot = None;
        self.open(&mut slot).map(|_| true)
    }

    /// Has the kernel pass on its cached writes to every mount, and stop caching. False if it cached none.
    pub(super) fn flush_kernel_caches(&self) -> bool {
        let (caching, start) = (self.account.caching(), Instant::now());
        for head in caching.iter().filter_map(|&id| self.head(id)) {
            head.kernel.lock().clone().inspect(|kernel| kernel.stop_caching());
        }
        while !self.account.caching().is_empty() && start.elapsed() < CACHE_FLUSH_TIMEOUT {
            std::thread::sleep(Duration::from_millis(2));
        }
        !caching.is_empty()
    }

    /// Runs a change with the dataset locked, and unlocks it whenever a node must be read before the first
    /// edit. `room` is what has been made for the change. Also returns what it has been refused, if anything.
    pub(super) fn attempt<T>(
        &self,
        head: &Head,
        mut room: Option<Admission>,
        mut change: impl FnMut(&mut State) -> Result<T>,
    ) -> (Result<T>, Option<Need>) {
        let mut misses = 0;
        loop {
            let mut state = match head.state_mut() {
                Ok(state) => state,
                Err(error) => return (Err(error), None),
            };
            state.granted = room.take();
            let outcome = if misses < MAX_MISSES {
                without_reads(|| change(&mut state))
            } else {
                Ok(change(&mut state))
            };
            if std::mem::take(&mut state.is_half_changed) {
                head.fail(
                    outcome
                        .as_ref()
                        .ok()
                        .and_then(|outcome| outcome.as_ref().err())
                        .unwrap_or(&Error::Aborted),
                );
            }
            if state.report_load().record_memory > self.budget().eager_bytes() as u64 {
                let _ = self.records_alarm.0.try_send(());
            }
            room = state.granted.take().or(state.admissions.pop());
            state.admissions.clear();
            let refused = state.refused.take();
            drop(state);
            match outcome {
                Ok(outcome) => return (outcome, refused),
                Err(miss) => misses = if miss.load() { misses + 1 } else { MAX_MISSES },
            }
        }
    }

    /// Whether the kernel may go on accepting writes to a dataset without asking.
    pub(super) fn has_room_to_cache(&self, head: &Head) -> bool {
        head.state().is_ok_and(|state| !state.settings.is_read_only)
            && matches!(self.account.admit(head.id, Need::bytes(1)), Ok(_) | Err(Error::Interrupted))
    }
}

impl Handle {
    /// Looks something up. `read` is run again if it needs a node that is not cached, so it must change nothing.
    pub(crate) fn read<T>(&self, mut read: impl FnMut(&State) -> Result<T>) -> Result<T> {
        for _ in 0..MAX_MISSES {
            let state = self.head.state()?;
            let miss = match without_reads(|| read(&state)) {
                Ok(outcome) => return outcome,
                Err(miss) => miss,
            };
            drop(state);
            if !miss.load() {
                break;
            }
        }
        read(&*self.head.state()?)
    }

    /// Makes a change. It is run again if, before its first edit, it needs a node that is
    /// not cached or [`State::admit`] refuses it. It is refused if `readonly` is on.
    pub(crate) fn change<T>(&self, change: impl FnMut(&mut State) -> Result<T>) -> Result<T> {
        let _gate = self.head.gate.read();
        self.check_writable()?;
        self.change_past_gate(change)
    }

    /// The same, for a change that was accepted before, and is made even if `readonly` has been set since.
    pub(crate) fn change_accepted<T>(&self, change: impl FnMut(&mut State) -> Result<T>) -> Result<T> {
        let _gate = self.head.gate.read();
        self.change_past_gate(change)
    }

    fn change_past_gate<T>(&self, mut change: impl FnMut(&mut State) -> Result<T>) -> Result<T> {
        let mut room = None;
        self.engine.update_terms(&self.head)?;
        self.engine.commit_if_needed(&self.head)?;
        loop {
            match self.engine.attempt(&self.head, room.take(), &mut change) {
                (_, Some(need)) => room = Some(self.engine.make_room(&self.head, need)?),
                (outcome, None) => return outcome,
            }
        }
    }

    /// The same, under a share in the transaction and past the gate. The change must have been admitted before.
    pub(crate) fn change_in<T>(
        &self,
        txn: &Joined,
        mut change: impl FnMut(&mut State) -> Result<T>,
    ) -> Result<T> {
        let (outcome, _) = self.engine.attempt(&self.head, None, |state| {
            let outcome = change(state)?;
            start_changing()?;
            txn.recycle(state).inspect_err(|_| state.is_half_changed = true).map(|()| outcome)
        });
        outcome
    }

    /// The dataset's properties, as the last command has left them.
    pub(crate) fn settings(&self) -> Result<Settings> {
        let state = self.head.state()?;
        if state.epoch == self.engine.account.epoch() {
            return Ok(state.settings);
        }
        drop(state);
        self.engine.update_terms(&self.head)?;
        Ok(self.head.state()?.settings)
    }

    /// Fails unless the dataset takes changes.
    pub(crate) fn check_writable(&self) -> Result<()> {
        self.engine.update_terms(&self.head)?;
        if self.head.is_writable() && !self.head.state()?.settings.is_read_only {
            return Ok(());
        }
        Err(Error::ReadOnly { dataset: self.name.clone() })
    }

    /// Waits until there is memory for more records.
    pub(super) fn free_memory(&self) -> Result<()> {
        self.engine.free_memory(&self.head)
    }

    /// Promises space for blocks that the caller is about to store itself, or says why there is none.
    pub(crate) fn make_room(&self, need: Need) -> Result<Admission> {
        self.engine.commit_if_needed(&self.head)?;
        self.engine.make_room(&self.head, need)
    }

    /// The same, if that takes no commit.
    pub(crate) fn find_room(&self, need: Need) -> Result<Option<Admission>> {
        self.engine.commit_if_needed(&self.head)?;
        self.engine.update_terms(&self.head)?;
        Ok(self.engine.account.admit(self.head.id, need).ok())
    }

    /// Keeps room for `bytes` of writes in the kernel's cache. False if room is too short for that.
    pub(crate) fn start_caching(&self, bytes: u64) -> bool {
        self.check_writable().is_ok() && self.engine.account.keep_for_cache(self.head.id, bytes)
    }

    /// Notes that the kernel's cache holds no writes that room must be kept for.
    pub(crate) fn stop_caching(&self) {
        self.engine.account.release_cache(self.head.id);
    }
}
