//! Taking a turn with the write lock: storing records, removing orphans, and committing.

use std::time::Instant;

use rustix::io::Errno;

use super::Live;
use super::state::State;
use crate::block::Pipeline;
use crate::dataset::books::Books;
use crate::dataset::catalog::Catalog;
use crate::dataset::{log, tidy};
use crate::format::ids::{Address, Ino};
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::fs::{Batch, Removal, keys_of};
use crate::space::Priority;
use crate::txn::{Chain, Freed, Txn};
use crate::{Error, Result};

/// A log starts at this size, and grows by this factor each time that it fills.
const FIRST_LOG_BYTES: u64 = 4 << 20;
const LOG_GROWTH: u64 = 6;
/// The orphans that are taken on at a time, of those that others have left.
const STRAYS_PER_ROUND: usize = 4096;
/// A dataset that has shrunk by this much gives the space back to the host.
const SHRUNK_BYTES: u64 = 1 << 20;

/// The write lock, from the first block written to the commit.
pub(super) struct Turn {
    pub txn: Txn,
    pub books: Books,
    /// What the dataset referenced at the start.
    referenced_bytes: u64,
}

pub(super) struct Keeper {
    /// Empty between calls, so no worker outlives a turn.
    pipeline: Pipeline<(Batch, Result<Vec<Option<Pointer>>>)>,
    /// Where the next batch starts. It goes round, so a record that is often rewritten is seldom stored.
    next: Key,
    pub turn: Option<Turn>,
    /// When it was first seen that there is something to commit.
    pub due_since: Option<Instant>,
    /// The size that the log should have, as far as there is room.
    pub log_bytes: u64,
    /// Whether freed space has been kept from the host.
    has_kept_space: bool,
}

impl Keeper {
    pub(super) fn new(threads: usize) -> Self {
        // The threads that take the kernel's requests, and the programs that make them, need cores too.
        let pipeline = Pipeline::new(threads / 2);
        Self {
            pipeline,
            next: Key::MIN,
            turn: None,
            due_since: None,
            log_bytes: FIRST_LOG_BYTES,
            has_kept_space: false,
        }
    }

    pub(super) fn grow_log(&mut self, capacity_bytes: u64) {
        self.log_bytes = capacity_bytes.saturating_mul(LOG_GROWTH);
    }
}

impl Turn {
    pub(super) fn shrunk_bytes(&self) -> u64 {
        self.referenced_bytes.saturating_sub(self.books.ledger.record.version.referenced.allocated)
    }

    /// The bytes that may still be added once `due` more are used, or why none may.
    fn room(&self, due: u64) -> Result<u64> {
        let free = self
            .txn
            .store()
            .volume
            .geometry()
            .in_records_of(self.books.settings.record_bytes, self.free_bytes());
        let left = free.checked_sub(due).ok_or(Error::PoolFull)?;
        Ok(left.min(self.books.quota_room(Catalog(&self.txn.catalog), due)?))
    }

    /// The pool's free space that the host has room for, and that is not kept for others.
    fn free_bytes(&self) -> u64 {
        self.books.pool_room(&self.txn, 0).unwrap_or(0).min(self.txn.blocks.sure_room_bytes(Priority::Data))
    }
}

impl Live {
    /// Makes the first commit, which sets the log aside.
    pub(super) fn start(&self, txn: Txn) -> Result<()> {
        let mut keeper = self.keeper.lock();
        let turn = keeper.turn.insert(self.turn_in(txn)?);
        self.nodes.lock().has_strays = turn.books.is_modified(Catalog(&turn.txn.catalog))?;
        self.commit_all(&mut keeper).map_err(|error| self.failure.lock().take().unwrap_or(error))
    }

    fn turn_in(&self, txn: Txn) -> Result<Turn> {
        let books = Books::open(Catalog(&txn.catalog), self.dataset)?;
        let version = &books.ledger.record.version;
        let mut state = self.state.write();
        if version.root != state.base {
            return Err(
                self.fail(Error::Busy { reason: "something changed it without pausing its mount".into() })
            );
        }
        state.configure(&self.store, books.settings);
        let turn = Turn { referenced_bytes: version.referenced.allocated, txn, books };
        state.room_bytes = turn.room(0).unwrap_or(0);
        Ok(turn)
    }

    /// Takes the write lock, unless it is held.
    fn turn<'a>(&self, turn: &'a mut Option<Turn>) -> Result<&'a mut Turn> {
        self.check()?;
        if let Some(turn) = turn {
            return Ok(turn);
        }
        let _waiting = self.store.mark_mount_waiting()?;
        // Changes that can never be committed must not go on being accepted.
        let txn = tidy::begin(&self.store, Priority::Remove, Freed::Stays)
            .map_err(|error| if error.bars_writing() { self.fail(error) } else { error })?;
        let taken = self.turn_in(txn)?;
        // From now on somebody may be waiting for it.
        self.wake();
        Ok(turn.insert(taken))
    }

    /// Runs a step that leaves the books wrong if it fails.
    fn account<T>(
        &self,
        turn: &mut Turn,
        step: impl FnOnce(&mut State, &mut Turn) -> Result<T>,
    ) -> Result<T> {
        let mut state = self.state.write();
        self.check()?;
        let outcome = step(&mut state, turn).map_err(|error| self.fail(error))?;
        state.room_bytes = turn.room(0).unwrap_or(0);
        Ok(outcome)
    }

    /// Stores the records that are in memory now, while others go on writing.
    pub(super) fn write_out(&self, keeper: &mut Keeper) -> Result<()> {
        keeper.next = Key::MIN;
        self.write_down_to(keeper, 0)
    }

    /// Stores records until about `kept_bytes` of those there now are left, and sends them on their
    /// way to the disk, so that the next `fsync` need not wait for them. If there is no room for some
    /// after all, they stay in memory, and nothing else is admitted.
    pub(super) fn write_down_to(&self, keeper: &mut Keeper, kept_bytes: usize) -> Result<()> {
        let (mut left, encoding) = {
            let files = &self.state()?.files;
            if files.records(keeper.next..Key::MAX).next().is_none() {
                keeper.next = Key::MIN;
            }
            (files.record_bytes().saturating_sub(kept_bytes), files.fs.tree.encoding().clone())
        };
        if left == 0 {
            return Ok(());
        }
        let (turn, pipeline, next) = (self.turn(&mut keeper.turn)?, &mut keeper.pipeline, &mut keeper.next);
        let mut outcome = Ok(());
        loop {
            if left > 0
                && outcome.is_ok()
                && !pipeline.is_full()
                && let Some(batch) = { self.state.read().files.batch(*next) }
            {
                (*next, left) = (batch.end(), left.saturating_sub(batch.bytes()));
                let (blocks, encoding, birth) = (turn.txn.blocks.clone(), encoding.clone(), turn.txn.txg());
                pipeline.submit(move || {
                    let pointers = batch.store(&blocks, &encoding, birth);
                    (batch, pointers)
                });
                continue;
            }
            let Some((batch, pointers)) = pipeline.next() else { break };
            self.store.volume.start_flush();
            let installed = pointers.and_then(|pointers| {
                self.account(turn, |state, turn| {
                    turn.books.install(&mut turn.txn, &mut state.files, batch, pointers)
                })
            });
            outcome = outcome.and(installed);
        }
        outcome.map_err(|error| self.stall(error))
    }

    /// Deals with a failure to store records, which has changed nothing.
    fn stall(&self, error: Error) -> Error {
        if !error.is_out_of_space() {
            return self.fail(error);
        }
        self.state.write().room_bytes = 0;
        error
    }

    /// Whether there are orphans to remove.
    pub(super) fn has_orphans(&self) -> Result<bool> {
        let state = self.state()?;
        let mut nodes = self.nodes.lock();
        // A copy that has stepped aside has a file among them.
        if nodes.has_strays && nodes.due.is_empty() && !self.store.is_copied_into(self.dataset)? {
            for ino in state.files.fs.orphans(Ino::ROOT).map_while(Result::ok) {
                nodes.orphan(ino);
                if nodes.due.len() == STRAYS_PER_ROUND {
                    return Ok(true);
                }
            }
            nodes.has_strays = false;
        }
        Ok(!nodes.due.is_empty())
    }

    /// Removes orphans, until none is left or a commit is needed.
    pub(super) fn reap(&self, keeper: &mut Keeper) -> Result<()> {
        while self.has_orphans()? {
            let turn = self.turn(&mut keeper.turn)?;
            let Some(ino) = self.nodes.lock().due.pop() else { break };
            let (mut removal, mut is_left, mut is_cramped) = (Removal::new(keys_of(ino)), true, false);
            while is_left && !is_cramped {
                (is_left, is_cramped) = self.account(turn, |state, turn| {
                    state.files.discard(keys_of(ino));
                    let fs = &mut state.files.fs;
                    let is_left = removal.step(fs)?;
                    if !is_left {
                        fs.remove_orphan(ino)?;
                    }
                    turn.books.settle(&mut turn.txn, fs)?;
                    let cost = fs.tree.flush_cost_bytes() + turn.txn.flush_cost_bytes();
                    Ok((
                        is_left,
                        fs.tree.is_over_budget() || cost > turn.txn.room_bytes(Priority::Remove) / 2,
                    ))
                })?;
            }
            self.nodes.lock().due.extend(is_left.then_some(ino));
            if is_cramped {
                self.commit(keeper)?;
            }
        }
        Ok(())
    }

    /// Commits every change so far, and lets go of the write lock.
    pub(super) fn commit(&self, keeper: &mut Keeper) -> Result<()> {
        if !self.can_commit || (keeper.turn.is_none() && !self.state()?.is_changed()) {
            return self.check();
        }
        self.write_out(keeper)?;
        let turn = self.turn(&mut keeper.turn)?;
        if !self.is_read_only {
            let bytes = keeper.log_bytes.min(self.budget.log_bytes()).min(turn.free_bytes() / 32);
            log::extend(&mut turn.txn, self.dataset, bytes).map_err(|error| self.fail(error))?;
        }

        let mut chain = self.log.lock();
        let mut state = self.state.write();
        if let Err(error) = turn.books.store_records(&mut turn.txn, &mut state.files) {
            drop(state);
            return Err(self.stall(error));
        }
        let next_chain = self.cut(&mut state, turn).map_err(|error| self.fail(error))?;
        drop(state);

        let Some(mut turn) = keeper.turn.take() else { return Ok(()) };
        turn.txn.freed = if turn.shrunk_bytes() >= SHRUNK_BYTES { Freed::GoesBack } else { Freed::Stays };
        keeper.has_kept_space |= turn.txn.blocks.allocator().pending_bytes() >= SHRUNK_BYTES;
        keeper.due_since = None;
        // Should this fail, the blocks that the tree names are gone, so no read may be under way.
        turn.txn.conclude().map_err(|error| {
            let _exclusive = self.state.write();
            self.fail(error)
        })?;
        *chain = next_chain;
        Ok(())
    }

    /// Writes the tree, and starts afresh on it. Returns the log that goes on from there.
    fn cut(&self, state: &mut State, turn: &mut Turn) -> Result<Option<Chain>> {
        self.check()?;
        turn.books.store(&mut turn.txn, &mut state.files.fs)?;
        (state.base, state.base_edits) =
            (turn.books.ledger.record.version.root.clone(), state.files.fs.tree.edits());
        state.files.begin_journal(self.budget.journal_bytes());
        let promised_bytes = (turn.free_bytes() / 8).min(self.budget.record_bytes() as u64);
        log::promise(&mut turn.txn, self.dataset, promised_bytes)?;
        state.room_bytes = promised_bytes.min(turn.room(0).unwrap_or(0));
        log::chain(Catalog(&turn.txn.catalog), self.dataset)
    }

    /// Removes the orphans that can be, and commits.
    pub(super) fn commit_all(&self, keeper: &mut Keeper) -> Result<()> {
        if self.can_commit {
            self.reap(keeper)?;
        }
        self.commit(keeper)
    }

    /// Commits if the tree needs that.
    pub(super) fn relieve(&self) -> Result<()> {
        let mut keeper = self.keeper.lock();
        if self.state()?.needs_commit() { self.commit_all(&mut keeper) } else { Ok(()) }
    }

    /// Finds room in memory and in the pool for `bytes` more, or says why there is none.
    pub(super) fn make_room(&self, bytes: u64) -> Result<()> {
        let mut keeper = self.keeper.lock();
        if self.state()?.is_memory_full() {
            self.reap(&mut keeper)?;
            self.write_out(&mut keeper)?;
        }
        let fits = |keeper: &mut Keeper| {
            let turn = self.turn(&mut keeper.turn)?;
            self.account(turn, |state, turn| Ok(turn.room(state.due_bytes().saturating_add(bytes))))?
                .map(drop)
        };
        fits(&mut keeper).or_else(|error| {
            // What is due is an overestimate, and what has been freed comes back only after a commit.
            if !self.state()?.is_changed() && !self.has_orphans()? {
                return Err(error);
            }
            self.commit_all(&mut keeper)?;
            fits(&mut keeper)
        })
    }

    /// Makes a change that needs the write lock.
    pub(super) fn change_in_turn<T>(
        &self,
        change: impl FnOnce(&mut State, &mut Turn) -> Result<T>,
    ) -> Result<T> {
        let _entered = self.enter()?;
        if self.is_read_only() {
            return Err(Errno::ROFS.into());
        }
        self.relieve()?;
        let mut keeper = self.keeper.lock();
        self.write_out(&mut keeper)?;
        self.account(self.turn(&mut keeper.turn)?, |state, turn| {
            let outcome = change(state, turn);
            if std::mem::take(&mut state.is_half_changed) {
                return outcome.map(Ok);
            }
            turn.books.settle(&mut turn.txn, &mut state.files.fs).map(|()| outcome)
        })?
    }

    /// Commits for the last time, and frees the log. The kernel must have let go of the mount.
    pub(crate) fn close(&self) -> Result<()> {
        let _waiting = self.store.mark_mount_waiting()?;
        let (_closed, mut keeper) = (self.gate.write(), self.keeper.lock());
        let closed = self.finish(&mut keeper);
        keeper.turn = None;
        self.has_failed.store(true, std::sync::atomic::Ordering::SeqCst);
        closed.map_err(|error| self.failure.lock().take().unwrap_or(error))
    }

    fn finish(&self, keeper: &mut Keeper) -> Result<()> {
        self.snapshots.lock().expire(true);
        self.nodes.lock().forget_all();
        self.commit_all(keeper)?;
        if self.is_read_only {
            return Ok(());
        }
        let mut txn = tidy::begin(&self.store, Priority::Destroy, Freed::GoesBack)?;
        log::discard(&mut txn, self.dataset)?;
        if keeper.has_kept_space {
            txn.blocks.allocator().give_back(Address(0)..txn.root.space.end)?;
        }
        txn.commit()
    }
}
