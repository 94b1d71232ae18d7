//! Carrying records out of a dataset in batches, and handing them on in order.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::block::{Pipeline, batch_bytes, read_records};
use crate::device::Buffer;
use crate::format::inode::RECORD_BYTES;
use crate::format::padded;
use crate::format::pointer::Pointer;
use crate::fs::Fs;
use crate::session::WINDOW_BYTES;
use crate::{Error, Result};

/// Each step may hold a file open, so a batch is sent off with this many.
const STEPS_PER_BATCH: usize = 16;

/// Records that are neighbours in their file, and so in the batch.
pub(super) struct Run {
    /// The file that a worker writes them to. Without one, the consumer gets the bytes.
    file: Option<Arc<File>>,
    pub offset: u64,
    within: Range<usize>,
    records: usize,
}

enum Queued<S> {
    Run(Run),
    Step(S),
}

/// Takes what comes out, in the order that it was queued.
pub(super) trait Consumer {
    type Step: Send + 'static;

    /// A run has been read and, if it has a file, written.
    fn run(&mut self, run: &Run, bytes: Result<&[u8]>) -> Result<()>;

    fn step(&mut self, step: Self::Step) -> Result<()>;
}

struct Batch<S> {
    pointers: Vec<Pointer>,
    filled: usize,
    queue: Vec<Queued<S>>,
}

impl<S> Default for Batch<S> {
    fn default() -> Self {
        Self { pointers: Vec::new(), filled: 0, queue: Vec::new() }
    }
}

type Done<S> = (Buffer, Vec<(Queued<S>, Result<()>)>);

pub(super) struct Batches<'a, C: Consumer> {
    pub consumer: C,
    fs: &'a Fs,
    pipeline: Pipeline<Done<C::Step>>,
    batch: Batch<C::Step>,
    steps: usize,
    spare: Vec<Buffer>,
    /// The host lets one thread at a time write to a file, and the others spin. Here they sleep.
    writing: Arc<Mutex<()>>,
    /// The batches in flight, times the largest of them, bounds their memory.
    in_flight: usize,
    largest_batch: usize,
}

impl<'a, C: Consumer> Batches<'a, C> {
    pub(super) fn new(fs: &'a Fs, threads: usize, consumer: C) -> Self {
        let (pipeline, batch) = (Pipeline::for_reading(threads), Batch::default());
        Self {
            consumer,
            fs,
            pipeline,
            batch,
            steps: 0,
            spare: Vec::new(),
            writing: Arc::default(),
            in_flight: 0,
            largest_batch: 0,
        }
    }

    /// Queues the record at `offset` of a file with records of `record_bytes`.
    pub(super) fn add_record(
        &mut self,
        file: Option<&Arc<File>>,
        offset: u64,
        pointer: Pointer,
        record_bytes: u32,
    ) -> Result<()> {
        let length = pointer.portable.logical_bytes as usize;
        if self.batch.filled + padded(length) > batch_bytes(record_bytes) {
            self.submit()?;
        }
        let batch = &mut self.batch;
        let within = batch.filled..batch.filled + length;
        batch.filled += padded(length);
        batch.pointers.push(pointer);
        match batch.queue.last_mut() {
            Some(Queued::Run(run))
                if run.within.end == within.start && run.offset + run.within.len() as u64 == offset =>
            {
                run.within.end = within.end;
                run.records += 1;
            }
            _ => batch.queue.push(Queued::Run(Run { file: file.cloned(), offset, within, records: 1 })),
        }
        Ok(())
    }

    /// Queues a step. One must separate each file's records from the next file's.
    pub(super) fn add_step(&mut self, step: C::Step) -> Result<()> {
        if self.in_flight == 0 && self.batch.queue.is_empty() {
            return self.consumer.step(step);
        }
        self.batch.queue.push(Queued::Step(step));
        self.steps += 1;
        if self.steps >= STEPS_PER_BATCH { self.submit() } else { Ok(()) }
    }

    fn submit(&mut self) -> Result<()> {
        self.largest_batch = self.largest_batch.max(self.batch.filled);
        while (self.pipeline.is_full() || self.in_flight * self.largest_batch >= WINDOW_BYTES)
            && self.consume_next()?
        {}
        let mut buffer =
            self.spare.pop().map_or_else(|| Buffer::new(batch_bytes(*RECORD_BYTES.end())), Ok)?;
        let Batch { pointers, filled, queue } = std::mem::take(&mut self.batch);
        let (vdev, seal) = (self.fs.tree.vdev().clone(), self.fs.tree.encoding().seal.clone());
        let writing = (queue.len() == 1).then(|| self.writing.clone());
        let job = move || {
            let mut outcomes = read_records(&vdev, &seal, &pointers, &mut buffer).into_iter();
            let done = queue.into_iter().map(|queued| {
                let Queued::Run(run) = &queued else { return (queued, Ok(())) };
                // Each record's outcome is taken, whether or not one before it failed.
                let read = outcomes.by_ref().take(run.records).reduce(Result::and).unwrap_or(Ok(()));
                let write = |file: &Arc<File>| {
                    let _alone = writing.as_ref().map(|writing| writing.lock());
                    file.write_all_at(&buffer[run.within.clone()], run.offset).map_err(Error::host)
                };
                let outcome = read.and_then(|()| run.file.as_ref().map_or(Ok(()), write));
                (queued, outcome)
            });
            let done = done.collect();
            (buffer, done)
        };
        (self.steps, self.in_flight) = (0, self.in_flight + 1);
        if filled < batch_bytes(0) / 8 {
            self.pipeline.run_here(job)
        } else {
            self.pipeline.submit(job)
        }
        Ok(())
    }

    fn consume_next(&mut self) -> Result<bool> {
        let Some((buffer, done)) = self.pipeline.next() else { return Ok(false) };
        self.in_flight -= 1;
        for (queued, outcome) in done {
            match queued {
                Queued::Run(run) => self.consumer.run(&run, outcome.map(|()| &buffer[run.within.clone()]))?,
                Queued::Step(step) => self.consumer.step(step)?,
            }
        }
        self.spare.push(buffer);
        Ok(true)
    }

    /// Hands on everything that is queued.
    pub(super) fn drain(&mut self) -> Result<()> {
        if !self.batch.queue.is_empty() {
            self.submit()?;
        }
        while self.consume_next()? {}
        Ok(())
    }
}
