//! Carrying files' contents into a dataset, and naming each file once it is whole.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::host::Identity;
use super::{Copy, WINDOW_BYTES, batch_bytes};
use crate::block::{Buffer, Pipeline};
use crate::dataset::head::Head;
use crate::format::ids::Ino;
use crate::format::inode::{Attributes, Inode, MAX_INLINE_BYTES};
use crate::format::padded;
use crate::format::pointer::Pointer;
use crate::fs::{Slot, Xattr, keys_of};
use crate::tree::Value;
use crate::{Error, Result};

/// A batch is sent off with this many steps, however few its bytes.
const STEPS_PER_BATCH: usize = 1024;
/// A long copy commits, between files, after this much.
const COMMIT_BYTES: u64 = 4 << 30;
const COMMIT_FILES: u64 = 250_000;

/// A file on its way in.
pub(super) struct Incoming {
    pub path: PathBuf,
    pub slot: Slot,
    pub ino: Ino,
    pub inode: Inode,
    pub xattrs: Vec<Xattr>,
    /// Its identity on the host and how many more names it has there, if any.
    pub links: Option<(Identity, u64)>,
}

/// A change to the tree, made in its turn once the batch's records are stored.
pub(super) enum Step {
    Begin(Box<Incoming>),
    /// The batch's next `count` records belong to the current file.
    Records {
        first: u64,
        count: usize,
    },
    Inline(Box<[u8]>),
    /// The current file is complete at this size, or cannot be.
    End(Result<u64>),
    /// Another name for a file that came earlier.
    Link {
        path: PathBuf,
        slot: Slot,
        identity: Identity,
    },
    /// A directory's entries are all in, so its times will stay.
    Close {
        ino: Ino,
        attributes: Attributes,
    },
}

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

struct Stored {
    buffer: Buffer,
    steps: Vec<Step>,
    /// The steps whose read failed.
    unread: HashMap<usize, io::Error>,
    pointers: Result<Vec<Option<Pointer>>>,
    lengths: Vec<usize>,
}

pub(super) struct Ingest<'a, 'c> {
    pub head: &'a mut Head,
    pub copy: &'a mut Copy<'c>,
    pipeline: Pipeline<Stored>,
    batch: Batch,
    spare: Vec<Buffer>,
    /// The file that steps apply to, and what has gone wrong with it.
    current: Option<(Box<Incoming>, Option<Error>)>,
    /// Files that have more names to come.
    linked: HashMap<Identity, (Ino, u64)>,
    /// Whether so little room is left that batches go one at a time, so that a
    /// file that does not fit cannot fail the ones before it.
    is_tight: bool,
    /// Bytes and files since the last commit.
    uncommitted: (u64, u64),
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

impl<'a, 'c> Ingest<'a, 'c> {
    /// Runs `feed`, and sees all that it queued through. Whatever happens, no file is left half made.
    pub(super) fn run(
        head: &'a mut Head,
        threads: usize,
        copy: &'a mut Copy<'c>,
        feed: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let bytes = batch_bytes(head.settings.record_bytes);
        let mut ingest = Self {
            is_tight: head.room()? < 2 * WINDOW_BYTES as u64,
            head,
            copy,
            pipeline: Pipeline::new(threads.min(WINDOW_BYTES / 2 / bytes)),
            batch: Batch::new(Buffer::new(bytes)?),
            spare: Vec::new(),
            current: None,
            linked: HashMap::new(),
            uncommitted: (0, 0),
            is_halted: false,
        };
        feed(&mut ingest).and_then(|()| ingest.drain()).inspect_err(|_| ingest.abandon())
    }

    /// Reports one source's failure, unless the copy cannot go on.
    pub(super) fn tolerate(&mut self, path: &Path, outcome: Result<()>) -> Result<()> {
        if self.is_halted { outcome } else { self.copy.tolerate(path, outcome) }
    }

    pub(super) fn record_bytes(&self) -> usize {
        self.head.settings.record_bytes as usize
    }

    pub(super) fn push(&mut self, step: Step) {
        self.batch.steps.push(step);
    }

    /// Marks a point between files, where a batch may be sent off or a commit made.
    pub(super) fn between_files(&mut self) -> Result<()> {
        self.copy.progress.check_cancelled()?;
        self.head.check_usable()?;
        if self.is_tight {
            self.drain()?;
        } else if self.batch.steps.len() >= STEPS_PER_BATCH {
            self.submit()?;
        }
        let (bytes, files) = self.uncommitted;
        if bytes >= COMMIT_BYTES || files >= COMMIT_FILES || (files > 0 && self.head.is_cramped()) {
            self.drain()?;
            self.uncommitted = (0, 0);
            self.head.checkpoint()?;
        }
        Ok(())
    }

    /// Queues a byte range of a file, starting at a record boundary, for the workers to read.
    pub(super) fn add_range(&mut self, file: &Arc<File>, mut range: Range<u64>) -> Result<()> {
        let record = self.record_bytes();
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
        let (record, mut size) = (self.record_bytes(), 0);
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
        if self.batch.buffer.len() - self.batch.filled < self.record_bytes() {
            self.submit()?;
        }
        Ok(self.batch.buffer.len() - self.batch.filled)
    }

    fn submit(&mut self) -> Result<()> {
        self.send_batch().inspect_err(|_| self.is_halted = true)
    }

    fn send_batch(&mut self) -> Result<()> {
        self.copy.progress.check_cancelled()?;
        while (self.pipeline.is_full() || self.is_tight) && self.apply_next()? {}
        let buffer = self.spare.pop().map_or_else(|| Buffer::new(self.batch.buffer.len()), Ok)?;
        let mut batch = std::mem::replace(&mut self.batch, Batch::new(buffer));
        let is_slight = batch.filled < batch.buffer.len() / 8;
        let (blocks, encoding, birth) =
            (self.head.txn.blocks.clone(), self.head.fs.tree.encoding().clone(), self.head.txn.txg());
        let job = move || {
            let unread = batch.fetch();
            let pointers = blocks.write_records(&encoding, birth, &mut batch.buffer, &batch.lengths);
            Stored { buffer: batch.buffer, steps: batch.steps, unread, pointers, lengths: batch.lengths }
        };
        if is_slight {
            self.pipeline.run_here(job)
        } else {
            self.pipeline.submit(job)
        }
        Ok(())
    }

    /// Applies everything that is queued.
    pub(super) fn drain(&mut self) -> Result<()> {
        if !self.batch.steps.is_empty() {
            self.submit()?;
        }
        while self.apply_next().inspect_err(|_| self.is_halted = true)? {}
        Ok(())
    }

    fn apply_next(&mut self) -> Result<bool> {
        let Some(Stored { buffer, steps, mut unread, pointers, lengths }) = self.pipeline.next() else {
            return Ok(false);
        };
        self.spare.push(buffer);
        let mut records = pointers?.into_iter().zip(lengths);
        let applied = steps.into_iter().enumerate().try_for_each(|(at, step)| {
            if let (Some(error), Some((_, failure))) = (unread.remove(&at), &mut self.current) {
                failure.get_or_insert(Error::host(error));
            }
            self.apply(step, &mut records)
        });
        self.free(records.map(|(pointer, _)| pointer));
        applied?;
        if self.current.is_some() {
            self.check_room()?;
        }
        Ok(true)
    }

    fn check_room(&mut self) -> Result<()> {
        self.is_tight = self.head.room()? < 2 * WINDOW_BYTES as u64;
        Ok(())
    }

    fn apply(
        &mut self,
        step: Step,
        records: &mut impl Iterator<Item = (Option<Pointer>, usize)>,
    ) -> Result<()> {
        match step {
            Step::Begin(incoming) => self.current = Some((incoming, None)),
            Step::Records { first, count } => {
                for (number, (pointer, length)) in (first..).zip(records.take(count)) {
                    self.put_record(number, pointer.map(|pointer| Value::Record(Box::new(pointer))), length)?;
                }
            }
            Step::Inline(bytes) => {
                let length = bytes.len();
                self.put_record(0, Some(Value::Bytes(bytes)), length)?;
            }
            Step::End(size) => self.end(size)?,
            Step::Link { path, slot, identity } => {
                let linked = self.link(&slot, identity);
                self.copy.tolerate(&path, linked)?;
            }
            Step::Close { ino, attributes } => {
                self.head.change(|fs| fs.update_inode(ino, |inode| inode.attributes = attributes))?
            }
        }
        Ok(())
    }

    fn put_record(&mut self, number: u64, value: Option<Value>, length: usize) -> Result<()> {
        self.copy.progress.add_bytes(length as u64);
        self.uncommitted.0 += length as u64;
        let (Some((file, _)), Some(_)) = (&mut self.current, &value) else { return Ok(()) };
        // Were this to fail harmlessly, the block would belong to nobody.
        self.head.guard(|head| head.change(|fs| fs.put_record(file.ino, &mut file.inode, number, value)))
    }

    fn end(&mut self, size: Result<u64>) -> Result<()> {
        let Some((mut file, failure)) = self.current.take() else { return Ok(()) };
        let named = failure.map_or(size, Err).and_then(|size| {
            file.inode.size = size;
            self.head.change(|fs| file.xattrs.iter().try_for_each(|xattr| fs.set_xattr(file.ino, xattr)))?;
            self.check_room()?;
            self.head.link(&file.slot, file.ino, file.inode.clone())
        });
        if named.is_ok() {
            self.linked.extend(file.links.map(|(identity, more)| (identity, (file.ino, more))));
            self.uncommitted.1 += 1;
            self.copy.progress.add_file();
        } else if self.head.check_usable().is_ok() {
            self.head.remove(keys_of(file.ino))?;
        }
        self.copy.tolerate(&file.path, named)
    }

    fn link(&mut self, slot: &Slot, identity: Identity) -> Result<()> {
        let missing = Error::InvalidPath { reason: "it is a hard link to a file that could not be copied" };
        let (ino, more) = self.linked.remove(&identity).ok_or(missing)?;
        self.linked.extend((more > 1).then_some((identity, (ino, more - 1))));
        self.check_room()?;
        self.head.link(slot, ino, self.head.fs.inode(ino)?)?;
        self.copy.progress.add_file();
        Ok(())
    }

    /// Frees records that were stored and will not be used.
    fn free(&mut self, pointers: impl Iterator<Item = Option<Pointer>>) {
        for pointer in pointers.flatten() {
            let _ = self.head.guard(|head| head.txn.blocks.free(&pointer.local.placement, pointer.birth()));
        }
    }

    /// Takes back all that belongs to unfinished files. If that fails, the head refuses to commit.
    fn abandon(&mut self) {
        while let Some(stored) = self.pipeline.next() {
            self.free(stored.pointers.into_iter().flatten());
        }
        if let Some((file, _)) = self.current.take() {
            let _ = self.head.remove(keys_of(file.ino));
        }
        // What the file took may be all that the host had left.
        let mut allocator = self.head.txn.blocks.allocator();
        if let Some(touched) = allocator.touched() {
            let _ = allocator.give_back(touched);
        }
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
