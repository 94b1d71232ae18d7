//! Filling batches with files' contents, and handing them to a writer's session.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self as sys, SeekFrom, Stat};
use rustix::io::Errno;

use super::Copier;
use crate::block::batch_bytes;
use crate::device::Source;
use crate::format::padded;
use crate::fs::is_inline;
use crate::session::{Fetch, Reply, Report, Request, Step, expect_reply};
use crate::{Error, Result};

/// Up to this size a file is read at once, so that few are ever open.
pub(super) const SMALL_FILE_BYTES: u64 = 128 << 10;
/// A batch is sent off with this many steps, however few its bytes.
const STEPS_PER_BATCH: usize = 1024;
/// It is also sent off once its steps carry this many bytes of small files and attributes.
const STEP_BYTES_PER_BATCH: usize = 2 << 20;

/// A writer's session, in this process or in the pool's server.
pub(crate) trait Destination {
    fn ask(&mut self, request: Request) -> Result<Reply>;

    /// The buffer that the next batch is to be put in.
    fn buffer(&mut self) -> Result<&mut [u8]>;

    /// Sends off that batch, once `fetches` have filled the rest of its buffer.
    fn submit(&mut self, steps: Vec<Step>, lengths: Vec<usize>, fetches: Vec<Fetch>) -> Result<Reply>;
}

#[derive(Default)]
struct Batch {
    /// How much of the buffer is taken.
    filled: usize,
    lengths: Vec<usize>,
    fetches: Vec<Fetch>,
    steps: Vec<Step>,
    step_bytes: usize,
}

pub(super) struct Batches<'i, 'c> {
    pub destination: &'i mut dyn Destination,
    pub copy: &'i mut Copier<'c>,
    batch: Batch,
    pub record_bytes: u32,
    /// Set once the session has said that the copy cannot go on.
    is_halted: bool,
}

/// Runs `feed`, and sees all that it queued through. Whatever happens, no file is left half made.
pub(super) fn run<'c>(
    destination: &mut dyn Destination,
    copy: &mut Copier<'c>,
    feed: impl FnOnce(&mut Batches<'_, 'c>) -> Result<()>,
) -> Result<()> {
    let record_bytes = expect_reply!(destination.ask(Request::BeginImport)?, Reply::Import { record_bytes, .. } => record_bytes)?;
    let mut batches = Batches { destination, copy, batch: Batch::default(), record_bytes, is_halted: false };
    let fed = feed(&mut batches).and_then(|()| batches.drain());
    fed.and(destination.ask(Request::EndImport).map(drop))
}

impl Batches<'_, '_> {
    /// Reports one source's failure, unless the copy cannot go on.
    pub(super) fn tolerate(&mut self, path: &Path, outcome: Result<()>) -> Result<()> {
        match outcome {
            // The files before it are kept, if there is room for them.
            Err(error) if error.is_out_of_space() && !self.is_halted => self.drain().and(Err(error)),
            outcome if self.is_halted => outcome,
            outcome => self.copy.tolerate(path, outcome),
        }
    }

    pub(super) fn push(&mut self, step: Step) {
        self.batch.step_bytes += match &step {
            Step::Inline(bytes) => bytes.len(),
            Step::Begin(file) => {
                file.path.len() + file.xattrs.iter().map(|(_, value)| value.len()).sum::<usize>()
            }
            Step::Link { path, .. } => path.len(),
            _ => 0,
        };
        self.batch.steps.push(step);
    }

    /// Ends the current file, at its size or with the reason why it could not be read.
    pub(super) fn end_file(&mut self, size: Result<u64>) {
        let size = size.map_err(|error| self.push(Step::Unreadable(error)));
        self.push(Step::End(size.unwrap_or(0)));
    }

    /// Marks a point between files, where a batch may be sent off.
    pub(super) fn between_files(&mut self) -> Result<()> {
        self.copy.progress.check_cancelled()?;
        if self.batch.steps.len() >= STEPS_PER_BATCH || self.batch.step_bytes >= STEP_BYTES_PER_BATCH {
            self.submit()
        } else {
            Ok(())
        }
    }

    /// Queues a regular file's contents. The inner result is its size, or why it could not be read.
    pub(super) fn add_file(&mut self, file: File, stat: &Stat) -> Result<Result<u64>> {
        let size = stat.st_size as u64;
        self.copy.progress.expect_bytes(size);
        if size <= SMALL_FILE_BYTES {
            // Files such as those in /proc claim to be empty, and are not.
            let mut file = file.take(if size == 0 { u64::MAX } else { size });
            return Ok(self.add_stream(&mut file)?.map_err(Error::host));
        }

        let (source, record) = (Arc::new(Source::new(file)), u64::from(self.record_bytes));
        let is_sparse = (stat.st_blocks as u64) < size / 512;
        let mut done = 0;
        while done < size {
            let seek = |to| if is_sparse { sys::seek(&source.file, to) } else { Err(Errno::NOTSUP) };
            let (start, end) = match seek(SeekFrom::Data(done)) {
                Ok(data) => (
                    data / record * record,
                    seek(SeekFrom::Hole(data))
                        .map_or(size, |hole| hole.max(data + 1).next_multiple_of(record)),
                ),
                Err(Errno::NXIO) => (size, size),
                Err(_) => (done, size),
            };
            self.copy.progress.add_bytes(start.min(size) - done);
            done = end.min(size);
            self.add_range(&source, start..done)?;
        }
        Ok(Ok(size))
    }

    /// Queues a byte range of a file, starting at a record boundary, to be read with its batch.
    pub(super) fn add_range(&mut self, source: &Arc<Source>, mut range: Range<u64>) -> Result<()> {
        let record = self.record_bytes as usize;
        while !range.is_empty() {
            let room = self.make_room()? / record * record;
            let (batch, length) = (&mut self.batch, (range.end - range.start).min(room as u64) as usize);
            let into = batch.filled..batch.filled + length;
            batch.fetches.push(Fetch {
                source: source.clone(),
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
            let slot = &mut self.destination.buffer()?[self.batch.filled..][..record];
            let length = match read_up_to(stream, slot) {
                Ok(length) => length,
                Err(error) => return Ok(Err(error)),
            };
            let number = size / record as u64;
            if is_inline(number, length) {
                let bytes = slot[..length].into();
                self.push(Step::Inline(bytes));
            } else if length > 0 {
                self.push(Step::Records { first: number, count: 1 });
                self.batch.lengths.push(length);
                self.batch.filled += padded(length);
            }
            size += length as u64;
            if length < record {
                return Ok(Ok(size));
            }
        }
    }

    /// Makes room in the batch for a whole record, and says how much there is.
    fn make_room(&mut self) -> Result<usize> {
        let capacity = batch_bytes(self.record_bytes);
        if capacity - self.batch.filled < self.record_bytes as usize {
            self.submit()?;
        }
        Ok(capacity - self.batch.filled)
    }

    fn submit(&mut self) -> Result<()> {
        self.copy.progress.check_cancelled()?;
        let Batch { steps, lengths, fetches, .. } = std::mem::take(&mut self.batch);
        let reply = self.destination.submit(steps, lengths, fetches);
        self.take_report(reply)
    }

    fn take_report(&mut self, reply: Result<Reply>) -> Result<()> {
        let was_halted = std::mem::replace(&mut self.is_halted, true);
        let Report { bytes, files, failures, halt, .. } =
            expect_reply!(reply?, Reply::Report(report) => report)?;
        self.copy.progress.add_bytes(bytes);
        self.copy.progress.add_files(files);
        failures.into_iter().for_each(|(path, error)| self.copy.fail(path.as_ref(), error));
        self.is_halted = was_halted || halt.is_some();
        halt.or(was_halted.then_some(Error::Aborted)).map_or(Ok(()), Err)
    }

    /// Waits until everything that is queued has been applied.
    pub(super) fn drain(&mut self) -> Result<()> {
        if !self.batch.steps.is_empty() {
            self.submit()?;
        }
        let reply = self.destination.ask(Request::Drain);
        self.take_report(reply)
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
