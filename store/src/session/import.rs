//! Storing the batches of an import.
//!
//! A worker reads and seals a batch, and passes it to the engine's write queue. Whichever thread has written the
//! oldest batch applies it, with any later ones that are ready. So a batch's share in the transaction ends without
//! the help of the thread that submitted it, which may be stuck on a pipe.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::draft::NAME_BYTES;
use super::import_steps::{Applier, Records, xattr_bytes};
use super::request::{Report, Step};
use crate::block::{Pipeline, batch_bytes};
use crate::device::{Buffer, Source};
use crate::engine::{Admission, Gate, Handle, Joined, Need, Ticket};
use crate::format::inode::{FileType, MAX_INLINE_BYTES};
use crate::format::padded;
use crate::fs::check_xattr;
use crate::{Error, Result};

/// The most that the batches of a copy hold while workers have them, or they wait for a worker.
pub(crate) const WINDOW_BYTES: usize = 48 << 20;
/// A long copy commits after this much.
const COMMIT_BYTES: u64 = 4 << 30;
const COMMIT_STEPS: u64 = 750_000;

/// A read from a host file, straight into a batch.
pub(crate) struct Fetch {
    pub source: Arc<Source>,
    pub offset: u64,
    pub into: Range<usize>,
    /// The position of its `Records` step.
    pub step: usize,
}

impl Fetch {
    /// Does a batch's reads, and adds a step for each that fails.
    pub(crate) fn all(fetches: Vec<Self>, buffer: &mut [u8], steps: &mut Vec<Step>) {
        let failed = fetches.into_iter().filter_map(|Self { source, offset, into, step }| {
            let error = source.read(offset, &mut buffer[into.clone()]).err()?;
            buffer[into].fill(0);
            let has_shrunk = error.kind() == io::ErrorKind::UnexpectedEof;
            Some((
                step,
                if has_shrunk { io::Error::other("it shrank while it was being read") } else { error },
            ))
        });
        for (step, error) in failed.collect::<Vec<_>>().into_iter().rev() {
            steps.insert(step, Step::Unreadable(Error::host(error)));
        }
    }
}

/// A batch whose records have been written, with all that keeps it valid until it is applied.
struct Stored {
    steps: Vec<Step>,
    records: Result<Records>,
    txn: Joined,
    _held: (Admission, Gate),
}

/// The work that stores and applies a batch. It is given the reads that are still due,
/// the buffer and, if the batch is only a piece of what that holds, where the piece starts.
trait Job: FnOnce(Vec<Fetch>, &mut Buffer, Option<usize>) -> Ticket<()> {}

impl<F: FnOnce(Vec<Fetch>, &mut Buffer, Option<usize>) -> Ticket<()>> Job for F {}

struct Queue {
    applier: Applier,
    /// The number of the batch that is applied next.
    next: u64,
    ready: BTreeMap<u64, Stored>,
}

pub(super) struct Import {
    /// Comes first, so that no worker outlives the rest.
    pipeline: Pipeline<(usize, Buffer, Ticket<()>)>,
    /// The batches that have left the workers, and may not have been applied yet.
    tickets: VecDeque<Ticket<()>>,
    queue: Arc<Mutex<Queue>>,
    handle: Arc<Handle>,
    /// The buffers that no worker has, with their numbers. The last is the current one.
    spare: Vec<(usize, Buffer)>,
    submitted: u64,
    /// Bytes and steps since the last commit.
    uncommitted: (u64, u64),
    pub record_bytes: u32,
    pub buffer_count: usize,
}

impl Import {
    pub(super) fn new(
        handle: &Arc<Handle>,
        threads: usize,
        make_buffers: impl FnOnce(usize, usize) -> Result<Vec<Buffer>>,
    ) -> Result<Self> {
        handle.check_writable()?;
        let record_bytes = handle.head.state()?.settings.record_bytes;
        let threads = threads.clamp(1, WINDOW_BYTES / 2 / batch_bytes(record_bytes));
        let buffer_count = if threads > 1 { 2 * threads + 1 } else { 1 };
        let queue = Queue { applier: Applier::new(handle.clone()), next: 0, ready: BTreeMap::new() };
        Ok(Self {
            pipeline: Pipeline::new(threads),
            tickets: VecDeque::new(),
            queue: Arc::new(Mutex::new(queue)),
            handle: handle.clone(),
            spare: make_buffers(buffer_count, batch_bytes(record_bytes))?
                .into_iter()
                .enumerate()
                .rev()
                .collect(),
            submitted: 0,
            uncommitted: (0, 0),
            record_bytes,
            buffer_count,
        })
    }

    pub(super) fn buffer(&mut self) -> &mut [u8] {
        &mut self.spare.last_mut().expect("a buffer is current between two batches").1
    }

    /// Refuses a batch that no correct client sends.
    fn check(&mut self, steps: &[Step], lengths: &[usize]) -> Result<()> {
        let record = self.record_bytes;
        let is_valid = |step: &Step| match step {
            Step::Begin(file) => {
                file.inode.record_bytes == record
                    && file.inode.file_type != FileType::Directory
                    && file.xattrs.iter().all(|xattr| check_xattr(xattr).is_ok())
            }
            Step::Inline(bytes) => (1..=MAX_INLINE_BYTES).contains(&bytes.len()),
            Step::Records { first, count } => *count <= lengths.len() && *first < 1 << 60,
            _ => true,
        };
        let counts = steps.iter().map(|step| if let Step::Records { count, .. } = step { *count } else { 0 });
        let is_sound = steps.iter().all(is_valid)
            && counts.sum::<usize>() == lengths.len()
            && lengths.iter().all(|length| (1..=record as usize).contains(length))
            && lengths.iter().map(|&length| padded(length)).sum::<usize>() <= self.buffer().len();
        if is_sound { Ok(()) } else { Err(Error::InvalidPath { reason: "a copy's batch is malformed" }) }
    }

    fn need(&self, steps: &[Step], lengths: &[usize]) -> Result<Need> {
        let state = self.handle.head.state()?;
        let in_tree = steps.iter().map(|step| match step {
            Step::Begin(file) => NAME_BYTES + xattr_bytes(&file.xattrs),
            Step::Link { .. } => NAME_BYTES,
            Step::Inline(bytes) => 2 * bytes.len() as u64,
            _ => 0,
        });
        Ok(Need::bytes(in_tree.chain(lengths.iter().map(|&length| state.record_cost(length as u64))).sum()))
    }

    /// Sends off the batch in the current buffer, and makes another buffer current.
    pub(super) fn submit(
        &mut self,
        steps: Vec<Step>,
        lengths: Vec<usize>,
        fetches: Vec<Fetch>,
    ) -> Result<Report> {
        self.check(&steps, &lengths)?;
        let is_halted = self.queue.lock().applier.is_halted;
        if !is_halted && let Err(error) = self.store(steps, lengths, fetches) {
            self.wait();
            self.queue.lock().applier.halt(error);
        }
        if self.spare.is_empty() {
            self.take_buffer();
        }
        Ok(self.report())
    }

    fn store(&mut self, mut steps: Vec<Step>, lengths: Vec<usize>, fetches: Vec<Fetch>) -> Result<()> {
        self.handle.engine.remove_unused(&self.handle.head)?;
        let need = self.need(&steps, &lengths)?;
        self.handle.engine.yield_to_syncs(self.handle.head.id, need.pool_bytes);
        self.uncommitted = (self.uncommitted.0 + need.pool_bytes, self.uncommitted.1 + steps.len() as u64);
        if self.uncommitted.0 >= COMMIT_BYTES || self.uncommitted.1 >= COMMIT_STEPS {
            self.uncommitted = (0, 0);
            self.handle.commit()?;
        }
        let room = match self.handle.find_room(need)? {
            Some(room) => room,
            None => {
                self.wait();
                match self.handle.make_room(need) {
                    Err(error) if error.is_out_of_space() => {
                        Fetch::all(fetches, self.buffer(), &mut steps);
                        return self.store_piecemeal(steps, &lengths);
                    }
                    room => room?,
                }
            }
        };
        let is_slight = lengths.iter().sum::<usize>() < self.buffer().len() / 8;
        let job = self.job(steps, lengths, room)?;
        let (number, mut buffer) = self.spare.pop().expect("a buffer is current between two batches");
        let job = move || {
            let ticket = job(fetches, &mut buffer, None);
            (number, buffer, ticket)
        };
        if is_slight {
            self.pipeline.run_here(job)
        } else {
            self.pipeline.submit(job)
        }
        Ok(())
    }

    /// Stores a batch that may not fit one record at a time, so that a file which does not fit cannot fail those before it.
    fn store_piecemeal(&mut self, steps: Vec<Step>, mut lengths: &[usize]) -> Result<()> {
        let pieces = steps.into_iter().flat_map(|step| match step {
            Step::Records { first, count } => {
                (first..first + count as u64).map(|first| Step::Records { first, count: 1 }).collect()
            }
            step => vec![step],
        });
        let mut offset = 0;
        for step in pieces {
            let own =
                lengths.split_off(..usize::from(matches!(step, Step::Records { .. }))).unwrap_or_default();
            let (steps, start) = (vec![step], offset);
            offset += own.iter().map(|&length| padded(length)).sum::<usize>();
            // A record of zeros takes no room.
            let is_hole = !own.is_empty() && crate::block::is_zero(&self.buffer()[start..][..own[0]]);
            let room =
                self.handle.make_room(if is_hole { Need::bytes(0) } else { self.need(&steps, own)? })?;
            let job = self.job(steps, own.to_vec(), room)?;
            let (_, buffer) = self.spare.last_mut().expect("a buffer is current between two batches");
            job(Vec::new(), buffer, Some(start)).wait();
            if self.queue.lock().applier.is_halted {
                break;
            }
        }
        Ok(())
    }

    /// Takes a share in the transaction for a batch, and returns the work that stores and applies it.
    fn job(
        &mut self,
        mut steps: Vec<Step>,
        lengths: Vec<usize>,
        room: Admission,
    ) -> Result<impl Job + use<>> {
        let gate = self.handle.pass_gate();
        self.handle.check_writable()?;
        let txn = self.handle.engine.join()?;
        let encoding = self.handle.head.state()?.files.fs.tree.encoding().clone();
        let (engine, queue, number) = (self.handle.engine.clone(), self.queue.clone(), self.submitted);
        self.submitted += 1;
        Ok(move |fetches, filled: &mut Buffer, piece: Option<usize>| {
            Fetch::all(fetches, filled, &mut steps);
            let prepared = engine.queue.buffer(filled.len()).and_then(|mut own| {
                if filled.is_shared() || piece.is_some() {
                    let bytes = lengths.iter().copied().map(padded).sum();
                    own[..bytes].copy_from_slice(&filled[piece.unwrap_or(0)..][..bytes]);
                } else {
                    std::mem::swap(filled, &mut own);
                }
                Ok((txn.blocks.prepare(&encoding, txn.txg(), &mut own, &lengths)?, own))
            });
            engine.queue.write(txn, prepared, move |txn, pointers| {
                // If there is no room for the dedup table now, the commit says so.
                let _ = txn.blocks.settle(txn.txg());
                let records = pointers.map(|pointers| pointers.into_iter().zip(lengths));
                let queue = &mut *queue.lock();
                queue.ready.insert(number, Stored { steps, records, txn, _held: (room, gate) });
                while let Some(Stored { steps, records, txn, _held }) = queue.ready.remove(&queue.next) {
                    queue.applier.apply(&txn, steps, records);
                    queue.next += 1;
                }
            })
        })
    }

    /// Waits for the buffer of the oldest batch that a worker has. False if there is none.
    fn take_buffer(&mut self) -> bool {
        let Some((number, buffer, ticket)) = self.pipeline.next() else { return false };
        self.spare.insert(0, (number, buffer));
        self.tickets.push_back(ticket);
        while let Some(ticket) = self.tickets.pop_front_if(|ticket| ticket.is_ready()) {
            ticket.wait();
        }
        true
    }

    fn wait(&mut self) {
        while self.take_buffer() {}
        self.tickets.drain(..).for_each(Ticket::wait);
    }

    /// Waits until every batch has been applied.
    pub(super) fn drain(&mut self) -> Report {
        self.wait();
        self.report()
    }

    fn report(&mut self) -> Report {
        let buffer = self.spare.last().map_or(0, |(number, _)| *number);
        Report { buffer, ..std::mem::take(&mut self.queue.lock().applier.report) }
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        self.queue.lock().applier.is_halted = true;
        if std::thread::panicking() {
            self.handle.engine.note_leak();
        } else {
            self.wait();
        }
    }
}
