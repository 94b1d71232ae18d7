//! Entering stored batches in a dataset's tree, and naming each file once it is whole.
//!
//! Nothing here waits for the host's files. So whoever has it can bring it to a point where a
//! commit is possible, even while the copy's own thread is stuck on a pipe or on a mount.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;

use super::host::Identity;
use super::{Notice, WINDOW_BYTES, ends_copy};
use crate::block::{Buffer, Pipeline};
use crate::dataset::head::Head;
use crate::dataset::lease::Lease;
use crate::format::ids::Ino;
use crate::format::inode::{Attributes, Inode};
use crate::format::pointer::Pointer;
use crate::fs::{Slot, Xattr, keys_of};
use crate::tree::Value;
use crate::{Error, Progress, Result};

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

/// A batch whose records have been written.
pub(super) struct Stored {
    pub buffer: Buffer,
    pub steps: Vec<Step>,
    /// The steps whose read failed.
    pub unread: HashMap<usize, io::Error>,
    pub pointers: Result<Vec<Option<Pointer>>>,
    pub lengths: Vec<usize>,
}

/// The file that steps apply to.
struct Current {
    file: Box<Incoming>,
    failure: Option<Error>,
    /// Whether part of it has been committed.
    is_orphan: bool,
}

pub(super) struct Intake<'a> {
    /// Before the lease, so that no worker outlives the write lock.
    pub pipeline: Pipeline<Stored>,
    pub lease: &'a mut Lease,
    progress: &'a Progress,
    pub spare: Vec<Buffer>,
    /// Files that failed, for the copy's own thread to report.
    pub notices: Vec<Notice>,
    current: Option<Current>,
    /// Files that have more names to come.
    linked: HashMap<Identity, (Ino, u64)>,
    /// Whether so little room is left that batches go one at a time, so that a
    /// file that does not fit cannot fail the ones before it.
    pub is_tight: bool,
    /// Bytes and files since the last commit.
    uncommitted: (u64, u64),
    /// Why stepping aside failed, which ends the copy.
    pub failure: Option<Error>,
}

impl<'a> Intake<'a> {
    pub(super) fn new(lease: &'a mut Lease, threads: usize, progress: &'a Progress) -> Result<Self> {
        let mut intake = Self {
            pipeline: Pipeline::new(threads),
            lease,
            progress,
            spare: Vec::new(),
            notices: Vec::new(),
            current: None,
            linked: HashMap::new(),
            is_tight: false,
            uncommitted: (0, 0),
            failure: None,
        };
        intake.check_room().map(|()| intake)
    }

    pub(super) fn is_commit_due(&mut self) -> Result<bool> {
        let (bytes, files) = self.uncommitted;
        Ok(bytes >= COMMIT_BYTES || files >= COMMIT_FILES || (files > 0 && self.lease.head()?.is_cramped()))
    }

    /// Commits. No file may be half made.
    pub(super) fn checkpoint(&mut self) -> Result<()> {
        self.uncommitted = (0, 0);
        self.lease.head()?.checkpoint()
    }

    /// Commits all that is queued, and lets a mount have its turn.
    pub(super) fn step_aside(&mut self) {
        if self.lease.held().is_some() && self.failure.is_none() {
            self.failure = self.commit_so_far().err();
        }
    }

    fn commit_so_far(&mut self) -> Result<()> {
        while self.apply_next()? {}
        if let Some(current) = &mut self.current {
            self.lease.head()?.change(|fs| fs.add_orphan(current.file.ino))?;
            current.is_orphan = true;
        }
        self.uncommitted = (0, 0);
        self.lease.step_aside()
    }

    /// Applies the oldest batch. False if there is none.
    pub(super) fn apply_next(&mut self) -> Result<bool> {
        let Some(Stored { buffer, steps, mut unread, pointers, lengths }) = self.pipeline.next() else {
            return Ok(false);
        };
        self.spare.push(buffer);
        let mut records = pointers?.into_iter().zip(lengths);
        let applied = steps.into_iter().enumerate().try_for_each(|(at, step)| {
            if let (Some(error), Some(current)) = (unread.remove(&at), &mut self.current) {
                current.failure.get_or_insert(Error::host(error));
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
        self.is_tight = self.lease.head()?.room()? < 2 * WINDOW_BYTES as u64;
        Ok(())
    }

    /// Notes one file's failure, unless it is the kind that ends the whole copy.
    fn tolerate(&mut self, path: PathBuf, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if !ends_copy(&error) => self.notices.push(Notice::Failed { path, error }),
            outcome => outcome?,
        }
        Ok(())
    }

    fn apply(
        &mut self,
        step: Step,
        records: &mut impl Iterator<Item = (Option<Pointer>, usize)>,
    ) -> Result<()> {
        match step {
            Step::Begin(file) => self.current = Some(Current { file, failure: None, is_orphan: false }),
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
                self.tolerate(path, linked)?;
            }
            Step::Close { ino, attributes } => {
                self.lease.head()?.change(|fs| match fs.try_inode(ino)? {
                    Some(inode) => fs.put_inode(ino, &Inode { attributes, ..inode }),
                    None => Ok(()),
                })?
            }
        }
        Ok(())
    }

    fn put_record(&mut self, number: u64, value: Option<Value>, length: usize) -> Result<()> {
        self.progress.add_bytes(length as u64);
        self.uncommitted.0 += length as u64;
        let (Some(Current { file, .. }), Some(_)) = (&mut self.current, &value) else { return Ok(()) };
        // Were this to fail harmlessly, the block would belong to nobody.
        self.lease
            .head()?
            .guard(|head| head.change(|fs| fs.put_record(file.ino, &mut file.inode, number, value)))
    }

    fn end(&mut self, size: Result<u64>) -> Result<()> {
        let Some(Current { mut file, failure, is_orphan }) = self.current.take() else { return Ok(()) };
        if is_orphan {
            self.lease.head()?.guard(|head| head.change(|fs| fs.remove_orphan(file.ino)))?;
        }
        let named = failure.map_or(size, Err).and_then(|size| {
            file.inode.size = size;
            self.lease
                .head()?
                .change(|fs| file.xattrs.iter().try_for_each(|xattr| fs.set_xattr(file.ino, xattr)))?;
            self.check_room()?;
            self.lease.head()?.link(&file.slot, file.ino, file.inode.clone())
        });
        let head = self.lease.head()?;
        if named.is_ok() {
            self.linked.extend(file.links.map(|(identity, more)| (identity, (file.ino, more))));
            self.uncommitted.1 += 1;
            self.progress.add_file();
        } else if head.check_usable().is_ok() {
            head.remove(keys_of(file.ino))?;
        }
        self.tolerate(file.path, named)
    }

    fn link(&mut self, slot: &Slot, identity: Identity) -> Result<()> {
        let missing = Error::InvalidPath { reason: "it is a hard link to a file that could not be copied" };
        let (ino, more) = self.linked.remove(&identity).ok_or(missing)?;
        self.linked.extend((more > 1).then_some((identity, (ino, more - 1))));
        self.check_room()?;
        let head = self.lease.head()?;
        head.link(slot, ino, head.fs.named_inode(ino)?)?;
        self.progress.add_file();
        Ok(())
    }

    /// Frees records that were stored and will not be used.
    fn free(&mut self, pointers: impl Iterator<Item = Option<Pointer>>) {
        for pointer in pointers.flatten() {
            let free = |head: &mut Head| head.txn.blocks.free(&pointer.local.placement, pointer.birth());
            let _ = self.lease.head().and_then(|head| head.guard(free));
        }
    }

    /// Takes back all that belongs to unfinished files. If that fails, the head refuses to commit.
    pub(super) fn abandon(&mut self) {
        while let Some(stored) = self.pipeline.next() {
            self.free(stored.pointers.into_iter().flatten());
        }
        let Ok(head) = self.lease.head() else { return };
        if let Some(Current { file, .. }) = self.current.take() {
            let _ = head.remove_orphan(file.ino);
        }
        // What the file took may be all that the host had left.
        let mut allocator = head.txn.blocks.allocator();
        if let Some(touched) = allocator.touched() {
            let _ = allocator.give_back(touched);
        }
    }
}
