//! Changing a file's contents: writing, clearing, and sharing another file's records.
//!
//! A file grows before its records do and shrinks after them, so no record ever lies beyond its end.

use std::ops::Range;

use rustix::io::Errno;

use super::account::{Need, Origin};
use super::handle::Handle;
use super::state::State;
use crate::format::ids::Ino;
use crate::format::inode::{FileType, Inode, Kind, MAX_FILE_BYTES};
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::fs::{Fs, Preread, Staged, parts};
use crate::tree::{Item, Value};
use crate::txn::Txn;
use crate::{Error, Result};

/// The most records that one step of clearing or sharing takes.
pub(crate) const RECORDS_PER_STEP: usize = 8 << 10;

/// An inode that was there when its number was learnt.
pub(crate) fn inode_of(fs: &Fs, ino: Ino) -> Result<Inode> {
    Ok(fs.try_inode(ino)?.ok_or(Errno::STALE)?)
}

/// The same, for an inode that must be a regular file.
pub(crate) fn file_of(fs: &Fs, ino: Ino) -> Result<Inode> {
    match inode_of(fs, ino)? {
        inode if inode.file_type == FileType::File => Ok(inode),
        inode if inode.file_type == FileType::Directory => Err(Error::IsADirectory),
        _ => Err(Errno::INVAL.into()),
    }
}

pub(crate) fn end_of(offset: u64, length: u64) -> Result<u64> {
    Ok(offset.checked_add(length).filter(|&end| end <= MAX_FILE_BYTES).ok_or(Errno::FBIG)?)
}

/// How an attempt at a change has ended.
enum Attempt {
    Done,
    /// It keeps part of this record, which is to be read without the lock.
    Read(Key, Pointer),
}

/// The first record among `edges` that is needed and has not been read.
fn unread(
    files: &Staged,
    edges: impl Iterator<Item = (Key, Range<usize>)>,
    preread: &Preread,
) -> Result<Option<Attempt>> {
    for (key, part) in edges {
        let needed = files.record_to_read(key, &part)?;
        if needed.as_ref().is_some_and(|needed| preread.iter().all(|(pointer, _)| pointer != needed)) {
            return Ok(needed.map(|pointer| Attempt::Read(key, pointer)));
        }
    }
    Ok(None)
}

impl Handle {
    /// Runs a change that rewrites parts of records, and reads those for it.
    fn change_records(
        &self,
        origin: Origin,
        mut attempt: impl FnMut(&mut State, &Preread) -> Result<Attempt>,
    ) -> Result<()> {
        let mut preread = Vec::new();
        loop {
            let attempt = |state: &mut State| attempt(state, &preread);
            let outcome =
                if origin == Origin::Program { self.change(attempt) } else { self.change_accepted(attempt) };
            let Attempt::Read(key, pointer) = outcome? else { return Ok(()) };
            // A record that has been replaced meanwhile is not read, and the next attempt asks for its successor.
            preread.extend(self.read_record(&pointer, key)?.map(|bytes| (pointer, bytes)));
        }
    }

    /// Writes to a file. `prepare` may change its inode first, in the same step.
    pub(crate) fn write(
        &self,
        ino: Ino,
        offset: u64,
        bytes: &[u8],
        origin: Origin,
        prepare: impl Fn(&mut Fs, &mut Inode) -> Result<()>,
    ) -> Result<()> {
        self.engine.yield_to_syncs(self.head.id, bytes.len() as u64);
        let _timed = self.engine.foreground.time();
        let (end, is_accepted) = (end_of(offset, bytes.len() as u64)?, origin == Origin::CacheFlush);
        // A write that has been accepted waits in memory, however little there is of that.
        self.free_memory()
            .or_else(|error| if is_accepted && error.is_out_of_space() { Ok(()) } else { Err(error) })?;
        self.change_records(origin, |state, preread| {
            let old = file_of(&state.files.fs, ino)?;
            let mut inode = Inode { size: old.size.max(end), ..old.clone() };
            if let Some(read) = unread(&state.files, parts(ino, &inode, offset..end), preread)? {
                return Ok(read);
            }
            let mut cost = 0;
            for (key, part) in parts(ino, &inode, offset..end) {
                let in_memory =
                    state.files.record(key).map_or(0, |bytes| state.record_cost(bytes.len() as u64));
                let length = state.files.length_of(key)?.max(part.end);
                cost += state.record_cost(length as u64).saturating_sub(in_memory);
            }
            state.admit(Need { origin, ..Need::bytes(cost.max(1)) })?;
            if origin == Origin::Program {
                inode.touch();
            }
            state.edit(|fs| {
                prepare(fs, &mut inode)?;
                if inode == old { Ok(()) } else { fs.put_inode(ino, &inode) }
            })?;
            state.edit_contents(ino, |files| files.write_at(ino, &inode, offset, bytes, preread))?;
            Ok(Attempt::Done)
        })
    }

    /// Makes a range of a file read as zeros, and then has `update` change its inode. A long
    /// range is cleared in steps from its end, and a file that is cut short shrinks with each.
    pub(crate) fn clear(
        &self,
        ino: Ino,
        mut range: Range<u64>,
        origin: Origin,
        update: impl Fn(&mut Fs, &mut Inode) -> Result<()>,
    ) -> Result<()> {
        let is_truncation = range.end == MAX_FILE_BYTES;
        for start in self.steps_of(ino, &range)?.into_iter().rev() {
            self.clear_step(ino, start..range.end, origin, &|_, inode| {
                inode.size = if is_truncation { inode.size.min(start) } else { inode.size };
                Ok(())
            })?;
            range.end = if is_truncation { range.end } else { start };
        }
        self.clear_step(ino, range, origin, &update)
    }

    /// The offsets that cut a range into steps. This also finds a lost leaf while nothing has changed.
    fn steps_of(&self, ino: Ino, range: &Range<u64>) -> Result<Vec<u64>> {
        let record = u64::from(self.read(|state| file_of(&state.files.fs, ino))?.record_bytes);
        let [mut next, end] =
            [range.start / record, range.end.div_ceil(record)].map(|number| Kind::Record.of(ino).at(number));
        let mut starts = Vec::new();
        loop {
            let after_step = |state: &State| {
                let mut items = state.files.fs.tree.range(next..end).take(RECORDS_PER_STEP + 1).enumerate();
                items.try_fold(None, |_, (at, item)| Ok(Some(item?.key).filter(|_| at == RECORDS_PER_STEP)))
            };
            let Some(key) = self.read(after_step)? else { return Ok(starts) };
            starts.push(key.index * record);
            next = key;
        }
    }

    fn clear_step(
        &self,
        ino: Ino,
        range: Range<u64>,
        origin: Origin,
        update: &dyn Fn(&mut Fs, &mut Inode) -> Result<()>,
    ) -> Result<()> {
        self.change_records(origin, |state, preread| {
            let inode = file_of(&state.files.fs, ino)?;
            if range.start < inode.size {
                let hole = state.files.plan_hole(ino, &inode, range.clone())?;
                let edges = hole.edges.iter().map(|(key, part, _)| (*key, part.clone()));
                if let Some(read) = unread(&state.files, edges, preread)? {
                    return Ok(read);
                }
                let stored = hole.edges.iter().filter(|(key, ..)| state.files.record(*key).is_none());
                let cost: u64 = stored.map(|(.., length)| state.record_cost(*length as u64)).sum();
                if cost > 0 {
                    // Making a file shorter must work at its quota.
                    state.admit(Need { quota_bytes: 0, origin: Origin::CacheFlush, ..Need::bytes(cost) })?;
                }
                state.edit_contents(ino, |files| files.make_hole(&hole, preread))?;
            }
            state.edit(|fs| {
                let mut inode = fs.inode(ino)?;
                update(fs, &mut inode)?;
                fs.put_inode(ino, &inode)
            })?;
            Ok(Attempt::Done)
        })
    }
}

/// A file's records from the one numbered `first` on, to be given to another file.
pub(crate) struct Shared {
    first: u64,
    items: Vec<Item>,
}

impl Shared {
    pub(crate) fn of(files: &Staged, ino: Ino, numbers: Range<u64>) -> Result<Self> {
        let keys = Kind::Record.of(ino).at(numbers.start)..Kind::Record.of(ino).at(numbers.end);
        let in_memory = files
            .records(keys.clone())
            .map(|(key, bytes)| Ok(Item { key, value: Value::Bytes(bytes.into()) }));
        Ok(Self {
            first: numbers.start,
            items: files.fs.tree.range(keys).chain(in_memory).collect::<Result<_>>()?,
        })
    }

    /// Whether each stored record has as many copies as the dataset asks for.
    pub(crate) fn has_enough_copies(&self, state: &State) -> bool {
        let mut pointers = self.items.iter().filter_map(|item| item.value.pointer());
        pointers.all(|pointer| pointer.local.placement.copy_count() >= state.settings.reduction.copies)
    }

    /// The room that another reference to each takes. A quota is charged for all of it.
    pub(crate) fn need(&self, state: &State) -> Need {
        let copied: u64 = self
            .items
            .iter()
            .map(|item| state.record_cost(item.value.bytes().map_or(0, |bytes| bytes.len() as u64)))
            .sum();
        let shared: u64 = self.items.iter().map(|item| item.value.allocated_bytes()).sum();
        Need { quota_bytes: copied + shared, ..Need::bytes(2 * copied) }
    }

    /// Puts them in the place of a range of a file's records. The file's size must cover them.
    pub(crate) fn give_to(self, state: &mut State, txn: &Txn, ino: Ino, numbers: Range<u64>) -> Result<()> {
        state.edit_contents(ino, |files| {
            files.punch(Kind::Record.of(ino).at(numbers.start), numbers.end)?;
            for item in self.items {
                let key = Kind::Record.of(ino).at(numbers.start + item.key.index - self.first);
                match item.value {
                    Value::Bytes(bytes) => files.write(key, 0, &bytes, &[])?,
                    Value::Record(pointer) => {
                        files.adopt(key, Value::Record(txn.share(&pointer, item.key)?.into()))?
                    }
                }
            }
            Ok(())
        })
    }
}

impl Handle {
    /// Stores the records that are in memory, so that they can be shared.
    pub(crate) fn store_records(&self) -> Result<()> {
        self.engine.store_records(&self.head)
    }
}
