//! The queue between the threads that seal batches of records and the disk.
//!
//! A direct write returns only once the disk has the bytes, so a thread that made its own would leave its core idle
//! meanwhile, and the disk idle while it seals. Sealed batches therefore wait here for one thread that writes them
//! in order. Each keeps its share in the transaction until it has been written, and hears of its own failure.
//!
//! Where writes go through the host's page cache, that is the queue, and a batch is written by whoever sealed it.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use parking_lot::{Condvar, Mutex};

use super::transaction::Joined;
use crate::Result;
use crate::device::{Buffer, Route};
use crate::format::pointer::Pointer;
use crate::sharing::Prepared;

/// A disk that has been waiting for batches is given a flush to get on with, once it has taken this much since its
/// last. That shortens the flush of the commit, during which the cores have nothing to do.
const EARLY_FLUSH_BYTES: u64 = 64 << 20;

/// A job is told whether it is the only one in the queue.
type Job = Box<dyn FnOnce(bool) + Send>;

#[derive(Default)]
struct Memory {
    spare: Vec<Buffer>,
    lent_bytes: usize,
    limit_bytes: usize,
}

#[derive(Default)]
struct Buffers {
    memory: Mutex<Memory>,
    has_returned: Condvar,
}

/// One of the queue's buffers, which goes back to it on drop.
pub(crate) struct BatchBuffer {
    buffer: Option<Buffer>,
    owner: Arc<Buffers>,
}

impl Deref for BatchBuffer {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        self.buffer.as_ref().expect("only dropping takes the buffer")
    }
}

impl DerefMut for BatchBuffer {
    fn deref_mut(&mut self) -> &mut Buffer {
        self.buffer.as_mut().expect("only dropping takes the buffer")
    }
}

impl Drop for BatchBuffer {
    fn drop(&mut self) {
        let mut memory = self.owner.memory.lock();
        memory.lent_bytes -= self.len();
        memory.spare.extend(self.buffer.take());
        self.owner.has_returned.notify_all();
    }
}

/// The outcome of a batch that may still be in the queue.
pub(crate) struct Ticket<T>(Receiver<T>);

impl<T> Ticket<T> {
    pub(crate) fn wait(self) -> T {
        self.0.recv().expect("writing a batch has panicked")
    }

    /// Whether the outcome is there.
    pub(crate) fn is_ready(&self) -> bool {
        !self.0.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct WriteQueue {
    buffers: Arc<Buffers>,
    /// The way to its thread, which starts with the first batch and ends with the queue.
    jobs: OnceLock<Option<Sender<Job>>>,
}

fn start_thread() -> Option<Sender<Job>> {
    let (jobs, queue) = unbounded::<Job>();
    // A job that panics leaves its ticket unanswered, which tells whoever waits for it.
    let work =
        move || queue.iter().for_each(|job| _ = catch_unwind(AssertUnwindSafe(|| job(queue.is_empty()))));
    std::thread::Builder::new().name("writer".into()).spawn(work).ok().map(|_| jobs)
}

impl WriteQueue {
    /// Bounds the memory of the batches that are being sealed or wait in the queue, and so its length.
    pub(super) fn set_limit(&self, bytes: usize) {
        self.buffers.memory.lock().limit_bytes = bytes;
    }

    /// Frees the buffers that are not in use.
    pub(super) fn trim(&self) {
        self.buffers.memory.lock().spare.clear();
    }

    /// A buffer for a batch, once the queue has room. The caller must have joined the transaction or
    /// hold it whole, so that a commit never waits for a buffer whose holder waits for the commit.
    pub(crate) fn buffer(&self, bytes: usize) -> Result<BatchBuffer> {
        let mut memory = self.buffers.memory.lock();
        let is_full = |it: &mut Memory| it.lent_bytes > 0 && it.lent_bytes + bytes > it.limit_bytes;
        self.buffers.has_returned.wait_while(&mut memory, is_full);
        let spare = memory.spare.pop().filter(|spare| spare.len() == bytes);
        let buffer = spare.map_or_else(|| Buffer::new(bytes), Ok)?;
        memory.lent_bytes += bytes;
        Ok(BatchBuffer { buffer: Some(buffer), owner: self.buffers.clone() })
    }

    /// Writes the batch that has been prepared in `buffer`, and gives `then` its pointers, perhaps on another thread.
    pub(crate) fn write<T: Send + 'static>(
        &self,
        txn: Joined,
        batch: Result<(Prepared, BatchBuffer)>,
        then: impl FnOnce(Joined, Result<Vec<Option<Pointer>>>) -> T + Send + 'static,
    ) -> Ticket<T> {
        let is_queued = batch.as_ref().is_ok_and(|(batch, _)| {
            batch.route == Route::Fastest && txn.blocks.vdev().is_direct(batch.bytes())
        });
        let (done, outcome) = bounded(1);
        let job = move |is_alone: bool| {
            let pointers = batch.and_then(|(prepared, buffer)| {
                if is_alone && txn.blocks.vdev().unflushed_direct_bytes() >= EARLY_FLUSH_BYTES {
                    txn.blocks.vdev().flush()?;
                }
                txn.blocks.write_prepared(prepared, &buffer)
            });
            drop(done.send(then(txn, pointers)));
        };
        match is_queued.then(|| self.jobs.get_or_init(start_thread).as_ref()).flatten() {
            Some(jobs) => jobs.send(Box::new(job)).expect("the thread outlives the queue"),
            None => job(false),
        }
        Ticket(outcome)
    }
}
