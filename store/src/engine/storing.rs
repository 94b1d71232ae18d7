//! Moving a dataset's changed records from memory to the pool, while programs go on writing.

use std::sync::Arc;

use super::Engine;
use super::head::Head;
use super::transaction::Joined;
use super::write_queue::{BatchBuffer, Ticket};
use crate::Result;
use crate::block::Encoding;
use crate::device::Route;
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::fs::Batch;
use crate::sharing::Prepared;
use crate::txn::Txn;

/// How many records a batch takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Size {
    Full,
    /// No more than those beyond what is to be kept in memory.
    Excess,
}

/// Keeps other threads from storing the records of a batch, until it is dropped.
struct Underway(Arc<Head>, Key);

impl Drop for Underway {
    fn drop(&mut self) {
        self.0.storing.lock().batches.retain(|(keys, _)| keys.start != self.1);
        self.0.has_stored.notify_all();
    }
}

/// Puts a batch's pointers in the place of its records.
fn install(head: &Head, txn: &Joined, batch: Batch, pointers: Vec<Option<Pointer>>) -> Result<()> {
    let mut state = head.state_mut().inspect_err(|_| txn.note_unowned())?;
    let installed = state.files.install(batch, pointers).and_then(|unused| {
        unused.iter().try_for_each(|pointer| txn.blocks.free(&pointer.local.placement, pointer.birth()))?;
        txn.recycle(&mut state)
    });
    installed.inspect_err(|error| head.fail(error)).inspect_err(|_| txn.note_unowned())?;
    state.report_load();
    drop(state);
    txn.blocks.settle(txn.txg()).map(drop)
}

impl Engine {
    /// Compresses and seals a batch, in a buffer of the write queue.
    pub(super) fn prepare(
        &self,
        txn: &Txn,
        batch: &Batch,
        encoding: &Encoding,
    ) -> Result<(Prepared, BatchBuffer)> {
        let mut buffer = self.queue.buffer(batch.buffer_bytes())?;
        let lengths = batch.copy_to(&mut buffer);
        Ok((txn.blocks.prepare(encoding, txn.txg(), &mut buffer, &lengths)?, buffer))
    }

    /// Seals a batch of the records that nobody is storing, if those are more than `kept_bytes`,
    /// and sends it off. Returns its bytes and its ticket. A lack of room changes nothing.
    pub(super) fn start_batch(
        &self,
        head: &Arc<Head>,
        kept_bytes: usize,
        size: Size,
    ) -> Result<Option<(usize, Ticket<Result<()>>)>> {
        if head.state()?.files.record_count() == 0 {
            return Ok(None);
        }
        let txn = self.join()?;
        let (batch, encoding, route) = {
            let (mut storing, state) = (head.storing.lock(), head.state()?);
            let underway_bytes: usize = storing.batches.iter().map(|(_, bytes)| bytes).sum();
            let excess_bytes = state.files.record_bytes().saturating_sub(kept_bytes + underway_bytes);
            if kept_bytes > 0 && excess_bytes == 0 {
                return Ok(None);
            }
            let enough_bytes = if size == Size::Excess { excess_bytes } else { usize::MAX };
            let Some(batch) = storing.gaps().find_map(|keys| state.files.batch(keys, enough_bytes)) else {
                return Ok(None);
            };
            storing.next = batch.keys().end;
            storing.batches.push((batch.keys(), batch.bytes()));
            // No kernel caches a volume, so a block that a busy guest has rewritten would next be read from the disk.
            let is_hot = size == Size::Excess && state.settings.volume.is_some();
            (
                batch,
                state.files.fs.tree.encoding().clone(),
                if is_hot { Route::Cached } else { Route::Fastest },
            )
        };
        let (underway, bytes) = (Underway(head.clone(), batch.keys().start), batch.bytes().max(1));
        let mut prepared = self.prepare(&txn, &batch, &encoding);
        if let Ok((prepared, _)) = &mut prepared {
            prepared.route = route;
        }
        let ticket = self.queue.write(txn, prepared, move |txn, pointers| {
            let (underway, pointers) = (underway, pointers?);
            // What has gone to the page cache is then written by the time of the commit.
            txn.blocks.vdev().start_flush();
            install(&underway.0, &txn, batch, pointers)
        });
        Ok(Some((bytes, ticket)))
    }

    /// Sends off records of a dataset until about `kept_bytes` of those that it has now are left.
    pub(super) fn start_storing(
        &self,
        head: &Arc<Head>,
        kept_bytes: usize,
    ) -> Result<Vec<Ticket<Result<()>>>> {
        let mut left = head.state()?.files.record_bytes().saturating_sub(kept_bytes);
        let mut tickets = Vec::new();
        while left > 0
            && let Some((bytes, ticket)) = self.start_batch(head, kept_bytes, Size::Full)?
        {
            left = left.saturating_sub(bytes);
            if ticket.is_ready() { ticket.wait()? } else { tickets.push(ticket) }
        }
        Ok(tickets)
    }

    /// Stores the records that a dataset has now, but for those that other threads are storing.
    pub(super) fn store_records(&self, head: &Arc<Head>) -> Result<()> {
        self.start_storing(head, 0)?.into_iter().map(Ticket::wait).fold(Ok(()), Result::and)
    }

    /// Stores one batch of a dataset's records, or waits for one that another thread is storing. False if there is neither.
    pub(super) fn store_batch(&self, head: &Arc<Head>) -> Result<bool> {
        if let Some((_, ticket)) = self.start_batch(head, 0, Size::Full)? {
            return ticket.wait().map(|()| true);
        }
        let mut storing = head.storing.lock();
        let is_any_underway = !storing.batches.is_empty();
        is_any_underway.then(|| head.has_stored.wait(&mut storing));
        Ok(is_any_underway)
    }
}
