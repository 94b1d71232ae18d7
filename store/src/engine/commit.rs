//! The group commit: putting the new roots of several datasets into the catalog, and making that durable.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::MutexGuard;

use super::Engine;
use super::head::{Head, Log};
use super::state::State;
use crate::dataset::catalog::Catalog;
use crate::dataset::ledger::Ledger;
use crate::dataset::{accounting, log, losses};
use crate::format::feature::FILE_FLAGS;
use crate::format::health::LossCause;
use crate::format::ids::{Ino, ObjectId};
use crate::format::node::Key;
use crate::space::Freed;
use crate::txn::Txn;
use crate::{Error, Result};

/// A commit that makes the datasets smaller by this much gives the space back to the host.
const SHRUNK_BYTES: i64 = 1 << 20;
/// A log is promised this many times its size for its replay, since a small write may change a whole record.
const PROMISE_FACTOR: u64 = 4;

/// When the datasets of a commit are taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    /// Each is taken as it is when its turn comes.
    Any,
    /// All are taken as they are at one instant.
    Same,
}

/// One dataset of a commit.
struct Member<'a> {
    head: &'a Arc<Head>,
    log: MutexGuard<'a, Log>,
    /// Whether its root has been put in the catalog.
    is_entered: bool,
}

/// Why a dataset could not be entered in the catalog.
enum Obstacle {
    /// There is no room. The transaction is sound, and the dataset can be tried again.
    Room(Error),
    /// The transaction is spoilt.
    Fault(Error),
}

impl From<Error> for Obstacle {
    fn from(error: Error) -> Self {
        if error.is_out_of_space() { Self::Room(error) } else { Self::Fault(error) }
    }
}

impl Engine {
    /// Commits all changes so far to `heads`. If there is no room for some, they go on waiting in memory.
    pub(crate) fn commit(&self, heads: &[Arc<Head>], cut: Cut) -> Result<()> {
        for head in heads.iter().filter(|head| head.is_writable()) {
            // Most records are stored before anything is locked. An error here comes up again below.
            let _ = self.store_records(head);
        }
        let mut slot = self.txn.write();
        let committed = self.commit_group(&mut slot, heads, cut);
        if !self.writable_heads().is_empty() {
            // This renews the account. The commit stands whether or not it works.
            let _ = self.open(&mut slot);
        }
        committed.and_then(|()| heads.iter().try_for_each(|head| head.check()))
    }

    /// Removes the orphans that can be removed, and commits every dataset.
    pub(crate) fn commit_all(&self) -> Result<()> {
        let mut heads = self.writable_heads();
        heads.retain(|head| head.check().is_ok());
        heads.iter().for_each(|head| drop(self.remove_orphans(head)));
        self.commit(&heads, Cut::Any)
    }

    /// Ends the shared transaction whatever it takes. If that cannot be committed, the datasets
    /// that have blocks in it lose their changes since their last commit or `fsync`.
    pub(super) fn end_transaction(&self, slot: &mut Option<Txn>) {
        if let Err(error) = self.commit_group(slot, &[], Cut::Any)
            && slot.is_some()
        {
            self.abort(slot, &error);
        }
    }

    /// Commits `wanted` and the datasets that have blocks in the transaction. Unless that
    /// fails for lack of room and can be tried again, no transaction is open afterwards.
    pub(super) fn commit_group(&self, slot: &mut Option<Txn>, wanted: &[Arc<Head>], cut: Cut) -> Result<()> {
        let is_wanted = |head: &Arc<Head>| wanted.iter().any(|other| Arc::ptr_eq(head, other));
        let mut heads = self.writable_heads();
        heads.retain(|head| match (head.check(), head.is_in_transaction()) {
            (Ok(()), is_in_transaction) => is_in_transaction || is_wanted(head),
            (Err(_), is_in_transaction) => {
                self.has_leaked.fetch_or(is_in_transaction, SeqCst);
                head.disown();
                false
            }
        });
        let is_changed = |head: &Head| head.state().is_ok_and(|state| state.is_changed());
        if !heads.iter().any(|head| is_changed(head) || head.log.lock().is_due())
            && self.losses.lock().is_empty()
            && !(slot.is_some() && self.has_leaked.load(SeqCst))
        {
            *slot = None;
            return Ok(());
        }
        // This may wait for a job that needs the logs, so they are locked only afterwards.
        let txn = self.open(slot)?;
        let mut group: Vec<_> =
            heads.iter().map(|head| Member { head, log: head.log.lock(), is_entered: false }).collect();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let left_out = self.enter_group(txn, &mut group, cut)?;
            self.conclude(txn, &mut group).map(|()| left_out)
        }));
        drop(group);
        let outcome = outcome.unwrap_or_else(|panic| {
            // The catalog and the space map may be half changed, and the next commit must not take them up.
            self.abort(slot, &Error::Aborted);
            resume_unwind(panic)
        });
        match outcome {
            Ok(left_out) => {
                *slot = None;
                left_out.map_or(Ok(()), Err)
            }
            Err(Obstacle::Room(error)) => Err(error),
            Err(Obstacle::Fault(error)) => {
                self.abort(slot, &error);
                Err(error)
            }
        }
    }

    /// Enters each changed dataset in the catalog. Returns why some that have no blocks in the transaction were left out.
    fn enter_group(
        &self,
        txn: &mut Txn,
        group: &mut [Member<'_>],
        cut: Cut,
    ) -> Result<Option<Error>, Obstacle> {
        for member in group.iter_mut() {
            self.resize_log(txn, member.head.id, &mut member.log)?;
        }
        let heads: Vec<_> = group.iter().map(|member| member.head).collect();
        let lock_early = |at: usize| (at, (cut == Cut::Same).then(|| heads[at].state_mut()));
        let mut due: VecDeque<_> = (0..heads.len()).map(lock_early).collect();
        let (mut left_out, mut growth) = (None, 0);
        // A dataset is free to go on once it has been entered, so one that a program waits for goes first.
        let next = |due: &VecDeque<(usize, Option<_>)>| {
            due.iter().position(|(at, _)| cut == Cut::Same && heads[*at].is_awaited()).unwrap_or(0)
        };
        while let Some((at, state)) = due.remove(next(&due)) {
            let (member, mut state) =
                (&mut group[at], state.unwrap_or_else(|| heads[at].state_mut()).map_err(Obstacle::Fault)?);
            if !state.is_changed() && !member.log.is_due() {
                continue;
            }
            match self.enter(txn, &mut state, &mut member.log) {
                Ok(bytes) => (member.is_entered, growth) = (true, growth + bytes),
                Err(error) if error.is_out_of_space() && !state.is_in_transaction() => left_out = Some(error),
                Err(error) => {
                    state.report_load();
                    if !error.is_out_of_space() {
                        member.head.fail(&error);
                    }
                    return Err(error.into());
                }
            }
        }
        txn.freed =
            if growth <= -SHRUNK_BYTES { self.beside_syncs(Freed::GoesBack) } else { self.freed_space() };
        Ok(left_out)
    }

    /// The free space that a dataset's log may take a share of. No dataset is charged for a log, so that excludes what is reserved.
    fn room_for_log(&self, txn: &Txn, id: ObjectId) -> Result<u64> {
        let reserved = accounting::reserved_by_others(&Catalog(&txn.catalog).lineage(id)?);
        Ok(self.account.spare_bytes().saturating_sub(reserved))
    }

    /// Gives a dataset the log that it wants, as far as there is room.
    fn resize_log(&self, txn: &mut Txn, id: ObjectId, log: &mut Log) -> Result<()> {
        let wanted_bytes = log.wanted_bytes.min(self.budget().log_bytes());
        if wanted_bytes <= log.capacity_bytes() {
            return Ok(());
        }
        let bytes = wanted_bytes.min(self.room_for_log(txn, id)? / 32);
        if bytes > log.capacity_bytes() {
            self.account.spend(self.store.vdev.groups()[0].geometry.content_bytes(bytes >> 12));
            log::extend(txn, id, bytes)?;
        }
        Ok(())
    }

    /// Writes what a dataset has in memory, and puts its root in the catalog. Returns by how many bytes it has grown.
    fn enter(&self, txn: &mut Txn, state: &mut State, log: &mut Log) -> Result<i64> {
        let id = state.dataset.id;
        while let Some(batch) = state.files.batch(Key::MIN..Key::MAX, usize::MAX) {
            let (prepared, buffer) = self.prepare(txn, &batch, state.files.fs.tree.encoding())?;
            let pointers = txn.blocks.write_prepared(prepared, &buffer)?;
            for unused in state.files.install(batch, pointers)? {
                txn.blocks.free(&unused.local.placement, unused.birth())?;
            }
        }
        let mut ledger = Ledger::open(Catalog(&txn.catalog), id)?;
        if ledger.record.version.root != state.base {
            return Err(Error::Busy { reason: "something changed it without pausing its mount".into() });
        }
        let before = ledger.record.version.referenced.allocated;
        if state.is_changed() {
            // A log is retired by a new root, so there must be one even if only holes were written.
            state.files.fs.skip_inos(Ino::ROOT)?;
            state.has_spilled = true;
            ledger.store(txn, &mut state.files.fs)?;
            if state.files.fs.is_known_to_use_flags() {
                txn.root.write_features.add(FILE_FLAGS);
            }
        }
        (state.base, state.base_edits) = (ledger.record.version.root.clone(), state.files.fs.tree.edits());
        (state.is_committing, log.cursor) = (true, None);
        state.committing = std::mem::take(&mut state.written)
            .into_iter()
            .chain(std::mem::take(&mut state.committing))
            .collect();
        self.account.hand_over(id);
        for &(file, cause) in &state.losses {
            ::log::error!("damage has cost dataset {} changes that were in its log: {cause:?}", id.0);
            losses::record(&mut txn.root, id, file, cause);
        }
        if std::mem::take(&mut state.has_replayed) || log.wanted_bytes == 0 {
            log::discard(txn, id)?;
        }
        match log::of(Catalog(&txn.catalog), id)? {
            Some(own) => {
                let capacity = u64::from(self.store.vdev.mirrored_units(&own.area)) << 12;
                log.promised_bytes = (PROMISE_FACTOR * capacity).min(self.room_for_log(txn, id)? / 8);
                log::promise(txn, id, log.promised_bytes)?;
                state.files.begin_journal(self.budget().journal_bytes());
            }
            None => state.files.abandon_journal(),
        }
        Ok(ledger.record.version.referenced.allocated as i64 - before as i64)
    }

    /// Makes the transaction durable, and lets each dataset's log go on from its new root.
    fn conclude(&self, txn: &mut Txn, group: &mut [Member<'_>]) -> Result<(), Obstacle> {
        let listed = self.losses.lock().clone();
        listed.iter().for_each(|&(dataset, file, cause)| losses::record(&mut txn.root, dataset, file, cause));
        if self.has_leaked.load(SeqCst) {
            txn.note_leak();
        }
        let entered = group.iter().filter(|member| member.is_entered);
        let cursors = entered
            .map(|member| log::cursor(Catalog(&txn.catalog), member.head.id))
            .collect::<Result<Vec<_>>>()?;
        txn.conclude()
            .map_err(|error| if txn.can_retry() { error.into() } else { Obstacle::Fault(error) })?;
        self.has_leaked.store(false, SeqCst);
        self.losses.lock().drain(..listed.len());
        for (member, cursor) in group.iter_mut().filter(|member| member.is_entered).zip(cursors) {
            member.log.cursor = cursor;
            member.log.has_area = member.log.cursor.is_some();
            if let Ok(mut state) = member.head.state_mut() {
                (state.is_committing, state.has_spilled, state.changed_since) = (false, false, None);
                member.head.commits.fetch_add(1, SeqCst);
                state.losses.clear();
                state.committing.clear();
            }
        }
        Ok(())
    }

    /// Has the next commit list a file, or with `None` unknown files of a dataset, as having lost writes.
    pub(crate) fn note_loss(&self, dataset: ObjectId, file: Option<Ino>, cause: LossCause) {
        let (mut losses, loss) = (self.losses.lock(), (dataset, file, cause));
        if !losses.contains(&loss) {
            match file {
                Some(ino) => {
                    ::log::error!("writes to inode {} of dataset {} are lost: {cause}", ino.0, dataset.0)
                }
                None => ::log::error!("changes to dataset {} are lost: {cause}", dataset.0),
            }
            losses.push(loss);
        }
        self.wake_all();
    }
}
