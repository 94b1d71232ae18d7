//! Filling batches with files' contents, and sending them off to be stored.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use crossbeam_channel::{RecvTimeoutError, bounded};
use parking_lot::Mutex;

use super::intake::{Intake, Step, Stored};
use super::{Copier, WINDOW_BYTES, batch_bytes};
use crate::block::Buffer;
use crate::dataset::head::Head;
use crate::dataset::lease::Lease;
use crate::format::inode::MAX_INLINE_BYTES;
use crate::format::padded;
use crate::txn::TURN;
use crate::{Error, Result};

/// A batch is sent off with this many steps, however few its bytes.
const STEPS_PER_BATCH: usize = 1024;

/// A read that a worker does, straight into the batch.
struct Fetch {
    file: Arc<File>,
    offset: u64,
    into: Range<usize>,
    /// The position of its `Records` step.
    step: usize,
}

struct Batch {
    buffer: Buffer,
    filled: usize,
    lengths: Vec<usize>,
    fetches: Vec<Fetch>,
    steps: Vec<Step>,
}

pub(super) struct Ingest<'i, 'a, 'c> {
    /// Shared with the thread that steps aside for mounts.
    intake: &'i Mutex<Intake<'a>>,
    pub copy: &'i mut Copier<'c>,
    batch: Batch,
    pub record_bytes: u32,
    /// Set once a source may itself be waiting for this copy, which no worker may then wait for.
    pub reads_here: bool,
    /// Set once a batch has been lost or half applied, after which no later one may be.
    is_halted: bool,
}

impl Batch {
    fn new(buffer: Buffer) -> Self {
        Self { buffer, filled: 0, lengths: Vec::new(), fetches: Vec::new(), steps: Vec::new() }
    }

    fn fetch(&mut self) -> HashMap<usize, io::Error> {
        let failures = self.fetches.drain(..).filter_map(|Fetch { file, offset, into, step }| {
            let error = file.read_exact_at(&mut self.buffer[into.clone()], offset).err()?;
            self.buffer[into].fill(0);
            Some(match error.kind() {
                io::ErrorKind::UnexpectedEof => (step, io::Error::other("it shrank while it was being read")),
                _ => (step, error),
            })
        });
        failures.collect()
    }
}

/// Runs `feed`, and sees all that it queued through. Whatever happens, no file is left half made.
pub(super) fn ingest<'c>(
    lease: &mut Lease,
    threads: usize,
    copy: &mut Copier<'c>,
    feed: impl FnOnce(&mut Ingest<'_, '_, 'c>) -> Result<()>,
) -> Result<()> {
    let (store, record_bytes) = (lease.store().clone(), lease.head()?.books.settings.record_bytes);
    let bytes = batch_bytes(record_bytes);
    let intake = &Mutex::new(Intake::new(lease, threads.min(WINDOW_BYTES / 2 / bytes), copy.progress)?);
    let batch = Batch::new(Buffer::new(bytes)?);
    let mut ingest = Ingest { intake, copy, batch, record_bytes, reads_here: false, is_halted: false };
    let fed = thread::scope(|scope| {
        let (_running, ended) = bounded::<()>(0);
        let _ = thread::Builder::new().spawn_scoped(scope, move || {
            while ended.recv_timeout(TURN) == Err(RecvTimeoutError::Timeout) {
                if store.is_mount_waiting() {
                    intake.lock().step_aside();
                }
            }
        });
        // After a failure, what is queued must not be applied by a step aside.
        feed(&mut ingest).and_then(|()| ingest.drain()).inspect_err(|_| intake.lock().abandon())
    });
    fed.and_then(|()| ingest.with_head(|_| Ok(())))
}

impl<'a> Ingest<'_, 'a, '_> {
    /// Runs a step whose failure ends the copy.
    fn with_intake<T>(&mut self, step: impl FnOnce(&mut Intake<'a>) -> Result<T>) -> Result<T> {
        let mut intake = self.intake.lock();
        let outcome = intake.failure.take().map_or_else(|| step(&mut intake), Err);
        if outcome.is_err() {
            self.is_halted = true;
            intake.failure = Some(Error::Aborted);
        }
        let notices = std::mem::take(&mut intake.notices);
        drop(intake);
        notices.into_iter().for_each(&mut self.copy.report);
        outcome
    }

    /// Runs a step on the dataset. It must not touch the host's files.
    pub(super) fn with_head<T>(&mut self, step: impl FnOnce(&mut Head) -> Result<T>) -> Result<T> {
        self.with_intake(|intake| intake.lease.head().map(step))?
    }

    /// Reports one source's failure, unless the copy cannot go on.
    pub(super) fn tolerate(&mut self, path: &Path, outcome: Result<()>) -> Result<()> {
        if self.is_halted { outcome } else { self.copy.tolerate(path, outcome) }
    }

    pub(super) fn push(&mut self, step: Step) {
        self.batch.steps.push(step);
    }

    /// Marks a point between files, where a batch may be sent off or a commit made.
    pub(super) fn between_files(&mut self) -> Result<()> {
        self.copy.progress.check_cancelled()?;
        if self.with_intake(|intake| intake.lease.head()?.check_usable().map(|()| intake.is_tight))? {
            self.drain()?;
        } else if self.batch.steps.len() >= STEPS_PER_BATCH {
            self.submit()?;
        }
        if self.with_intake(Intake::is_commit_due)? {
            self.drain()?;
            self.with_intake(Intake::checkpoint)?;
        }
        Ok(())
    }

    /// Queues a byte range of a file, starting at a record boundary, for the workers to read.
    pub(super) fn add_range(&mut self, file: &Arc<File>, mut range: Range<u64>) -> Result<()> {
        let record = self.record_bytes as usize;
        while !range.is_empty() {
            let room = self.make_room()? / record * record;
            let (batch, length) = (&mut self.batch, (range.end - range.start).min(room as u64) as usize);
            let into = batch.filled..batch.filled + length;
            batch.fetches.push(Fetch {
                file: file.clone(),
                offset: range.start,
                into,
                step: batch.steps.len(),
            });
            batch
                .steps
                .push(Step::Records { first: range.start / record as u64, count: length.div_ceil(record) });
            batch.lengths.extend((0..length).step_by(record).map(|start| record.min(length - start)));
            batch.filled += padded(length);
            range.start += length as u64;
        }
        Ok(())
    }

    /// Reads a whole file here and now. The inner result is its size, or why it could not be read.
    pub(super) fn add_stream(&mut self, stream: &mut dyn Read) -> Result<io::Result<u64>> {
        let (record, mut size) = (self.record_bytes as usize, 0);
        loop {
            self.make_room()?;
            let batch = &mut self.batch;
            let slot = &mut batch.buffer[batch.filled..][..record];
            let length = match read_up_to(stream, slot) {
                Ok(length) => length,
                Err(error) => return Ok(Err(error)),
            };
            if size == 0 && (1..record.min(MAX_INLINE_BYTES + 1)).contains(&length) {
                batch.steps.push(Step::Inline(slot[..length].into()));
            } else if length > 0 {
                batch.steps.push(Step::Records { first: size / record as u64, count: 1 });
                batch.lengths.push(length);
                batch.filled += padded(length);
            }
            size += length as u64;
            if length < record {
                return Ok(Ok(size));
            }
        }
    }

    /// Makes room in the batch for a whole record, and says how much there is.
    fn make_room(&mut self) -> Result<usize> {
        if self.batch.buffer.len() - self.batch.filled < self.record_bytes as usize {
            self.submit()?;
        }
        Ok(self.batch.buffer.len() - self.batch.filled)
    }

    fn submit(&mut self) -> Result<()> {
        let (progress, bytes) = (self.copy.progress, self.batch.buffer.len());
        let buffer = self.with_intake(|intake| {
            progress.check_cancelled()?;
            while (intake.pipeline.is_full() || intake.is_tight) && intake.apply_next()? {}
            intake.spare.pop().map_or_else(|| Buffer::new(bytes), Ok)
        })?;
        let mut batch = std::mem::replace(&mut self.batch, Batch::new(buffer));
        let unread = self.reads_here.then(|| batch.fetch());
        self.with_intake(|intake| {
            let (head, is_slight) = (intake.lease.head()?, batch.filled < bytes / 8);
            let (blocks, encoding, birth) =
                (head.txn.blocks.clone(), head.fs.tree.encoding().clone(), head.txn.txg());
            let job = move || {
                let unread = unread.unwrap_or_else(|| batch.fetch());
                let pointers = blocks.write_records(&encoding, birth, &mut batch.buffer, &batch.lengths);
                Stored { buffer: batch.buffer, steps: batch.steps, unread, pointers, lengths: batch.lengths }
            };
            if is_slight {
                intake.pipeline.run_here(job)
            } else {
                intake.pipeline.submit(job)
            }
            Ok(())
        })
    }

    /// Applies everything that is queued.
    pub(super) fn drain(&mut self) -> Result<()> {
        if !self.batch.steps.is_empty() {
            self.submit()?;
        }
        while self.with_intake(Intake::apply_next)? {}
        Ok(())
    }
}

/// Fills `buffer`, unless the stream ends first.
fn read_up_to(stream: &mut dyn Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match stream.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}
