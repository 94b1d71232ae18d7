//! Changing a file's contents.
//!
//! A file grows before its records do, and shrinks after them, so that a failure in between leaves no
//! record beyond the end.

use std::ops::Range;

use rustix::io::Errno;

use super::attributes::drop_privileges;
use super::keeper::Turn;
use super::nodes::inode_of;
use super::state::{POINTER_BYTES, State};
use super::{Changes, Live, Node};
use crate::dataset::catalog::Catalog;
use crate::format::ids::Ino;
use crate::format::inode::{FileType, Inode, Kind, MAX_FILE_BYTES};
use crate::format::node::Key;
use crate::fs::Staged;
use crate::tree::Value;
use crate::{Error, Result};

/// To remove more records than this takes the write lock, so that they can be freed along the way.
const MAX_UNSETTLED_RECORDS: usize = 16 << 10;
/// The most that one call of [`Live::share`] does.
const MAX_SHARED_BYTES: u64 = 1 << 30;
const MAX_SHARED_RECORDS: u64 = 8 << 10;
const CAPABILITIES: &[u8] = b"security.capability";

/// Where a write comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The kernel's cache, some time after the fact. The kernel sees to times and privileges.
    Cache,
    /// Straight from a program.
    Program { drops_privileges: bool },
}

pub(super) fn file_of(files: &Staged, ino: Ino) -> Result<Inode> {
    match inode_of(files, ino)? {
        inode if inode.file_type == FileType::File => Ok(inode),
        inode if inode.file_type == FileType::Directory => Err(Error::IsADirectory),
        _ => Err(Errno::INVAL.into()),
    }
}

/// The records that a range of bytes touches, each with its part of the range.
pub(super) fn parts(
    ino: Ino,
    inode: &Inode,
    range: Range<u64>,
) -> impl Iterator<Item = (Key, Range<usize>)> + use<> {
    let record = u64::from(inode.record_bytes);
    let numbers = range.start / record..if range.is_empty() { 0 } else { range.end.div_ceil(record) };
    numbers.map(move |number| {
        let within = |offset: u64| offset.saturating_sub(number * record).min(record) as usize;
        (Kind::Record.of(ino).at(number), within(range.start)..within(range.end))
    })
}

fn end_of(offset: u64, length: u64) -> Result<u64> {
    Ok(offset.checked_add(length).filter(|&end| end <= MAX_FILE_BYTES).ok_or(Errno::FBIG)?)
}

/// Removes whole records. With a turn, it frees them as it goes.
fn punch(state: &mut State, mut turn: Option<&mut Turn>, ino: Ino, numbers: Range<u64>) -> Result<()> {
    let settle = |fs: &mut _| turn.as_mut().map_or(Ok(()), |turn| turn.books.keep_up(&mut turn.txn, fs));
    let punched = state.files.punch(Kind::Record.of(ino).at(numbers.start), numbers.end, settle);
    punched.inspect_err(|_| state.is_half_changed = true)
}

/// Makes a range read as zeros.
fn clear(
    state: &mut State,
    turn: Option<&mut Turn>,
    ino: Ino,
    inode: &Inode,
    range: Range<u64>,
) -> Result<()> {
    let record = u64::from(inode.record_bytes);
    let end = if range.end >= inode.size { inode.size.next_multiple_of(record) } else { range.end };
    let whole = range.start.div_ceil(record)..end / record;
    let before = range.start..end.min(whole.start * record);
    let after = (whole.end * record).max(before.end)..end;
    let mut edges = Vec::new();
    for (key, part) in parts(ino, inode, before).chain(parts(ino, inode, after)) {
        let length = state.files.length_of(key)?;
        edges.extend((part.start < length).then_some((key, part, length)));
    }
    if !edges.is_empty() && turn.is_none() {
        state.admit(edges.iter().map(|(.., length)| *length as u64).sum())?;
    }
    for (key, part, length) in edges {
        match part.end >= length {
            true => state.files.cut(key, part.start)?,
            false => state.files.write(key, part.start, &vec![0; part.len()])?,
        }
    }
    if whole.is_empty() { Ok(()) } else { punch(state, turn, ino, whole) }
}

impl Live {
    pub(crate) fn write(&self, node: Node, offset: u64, bytes: &[u8], origin: Origin) -> Result<()> {
        let (ino, end) = (node.writable()?, end_of(offset, bytes.len() as u64)?);
        self.change(|state| {
            let old = file_of(&state.files, ino)?;
            let mut inode = Inode { size: old.size.max(end), ..old.clone() };
            let record_cost = inode.size.min(inode.record_bytes.into()) + POINTER_BYTES;
            state.admit(parts(ino, &inode, offset..end).count() as u64 * record_cost)?;
            if let Origin::Program { drops_privileges } = origin {
                inode.touch();
                state.edit(|fs| fs.remove_xattr(ino, CAPABILITIES))?;
                if drops_privileges {
                    drop_privileges(&mut inode);
                }
            }
            if inode != old {
                state.edit(|fs| fs.put_inode(ino, &inode))?;
            }
            let mut rest = bytes;
            parts(ino, &inode, offset..end).try_for_each(|(key, part)| {
                state.files.write(
                    key,
                    part.start,
                    rest.split_off(..part.len()).expect("the parts fill the range"),
                )
            })
        })
    }

    /// Clears a range, and then changes the inode.
    fn clear(&self, ino: Ino, range: Range<u64>, update: impl Fn(&mut Inode)) -> Result<()> {
        // This also finds a lost leaf while nothing has changed.
        let state = self.state()?;
        let record = u64::from(file_of(&state.files, ino)?.record_bytes);
        let [first, end] =
            [range.start / record, range.end.div_ceil(record)].map(|number| Kind::Record.of(ino).at(number));
        let records =
            state.files.fs.tree.range(first..end).try_fold(0, |count, item| item.map(|_| count + 1))?;
        drop(state);

        let change = |state: &mut State, turn: Option<&mut Turn>| {
            let inode = file_of(&state.files, ino)?;
            if range.start < inode.size {
                clear(state, turn, ino, &inode, range.clone())?;
            }
            state.edit(|fs| fs.update_inode(ino, &update))
        };
        match records {
            ..=MAX_UNSETTLED_RECORDS => self.change(|state| change(state, None)),
            _ => self.change_in_turn(|state, turn| change(state, Some(turn))),
        }
    }

    pub(super) fn resize(&self, ino: Ino, size: u64, changes: &Changes) -> Result<()> {
        self.clear(ino, end_of(size, 0)?..MAX_FILE_BYTES, |inode| changes.apply(inode))
    }

    /// Makes a range read as zeros, and gives up its space.
    pub(crate) fn zero(&self, node: Node, offset: u64, length: u64, keeps_size: bool) -> Result<()> {
        let end = end_of(offset, length)?;
        self.clear(node.writable()?, offset..end, |inode| {
            inode.size = inode.size.max(if keeps_size { 0 } else { end });
            inode.touch();
        })
    }

    /// Checks that a range could be written now. Every write takes new space, so none can be set aside.
    pub(crate) fn allocate(&self, node: Node, offset: u64, length: u64, keeps_size: bool) -> Result<()> {
        let (ino, end) = (node.writable()?, end_of(offset, length)?);
        self.change(|state| {
            let mut inode = file_of(&state.files, ino)?;
            state.admit(length.min(end.saturating_sub(inode.allocated_bytes)))?;
            if keeps_size || end <= inode.size {
                return Ok(());
            }
            inode.size = end;
            inode.touch();
            state.edit(|fs| fs.put_inode(ino, &inode))
        })
    }

    /// Copies the start of a range by sharing its records, and says how many bytes that was.
    /// It is none where the records do not line up.
    pub(crate) fn share(&self, from: (Node, u64), to: (Node, u64), length: u64) -> Result<u64> {
        let ((source, start), (target, at)) = (from, (to.0.writable()?, to.1));
        let shareable = |files: &Staged| -> Result<u64> {
            let (from, to) = (file_of(files, source.ino())?, file_of(files, target)?);
            let record = u64::from(from.record_bytes);
            let most = MAX_SHARED_BYTES.min(MAX_SHARED_RECORDS * record);
            let length = length.min(from.size.saturating_sub(start)).min(most);
            let has_tail = start + length == from.size && end_of(at, length)? >= to.size;
            let lines_up = from.record_bytes == to.record_bytes && start % record == 0 && at % record == 0;
            Ok(if lines_up && length >= record {
                length - if has_tail { 0 } else { length % record }
            } else {
                0
            })
        };
        if !source.is_live() || shareable(&self.state()?.files)? == 0 {
            return Ok(0);
        }
        self.change_in_turn(|state, turn| {
            let (length, mut inode) = (shareable(&state.files)?, file_of(&state.files, target)?);
            let record = u64::from(inode.record_bytes);
            let (first, numbers) = (
                Kind::Record.of(source.ino()).at(start / record),
                at / record..(at + length).div_ceil(record),
            );
            let keys = first..first.at(first.index + numbers.end - numbers.start);
            turn.books.store_records(&mut turn.txn, &mut state.files)?;
            let items: Vec<_> = state.files.fs.tree.range(keys).collect::<Result<_>>()?;
            let charge =
                items.iter().filter_map(|item| item.value.pointer()).map(|it| it.usage().allocated).sum();
            turn.books.quota_room(Catalog(&turn.txn.catalog), charge)?;
            turn.books.pool_room(&turn.txn, state.due_bytes() + 2 * POINTER_BYTES * items.len() as u64)?;

            inode.size = inode.size.max(end_of(at, length)?);
            inode.touch();
            state.edit(|fs| fs.put_inode(target, &inode))?;
            punch(state, Some(turn), target, numbers.clone())?;
            for item in items {
                let key = Kind::Record.of(target).at(numbers.start + item.key.index - first.index);
                match item.value {
                    Value::Bytes(bytes) => state.files.write(key, 0, &bytes)?,
                    Value::Record(pointer) => {
                        let shared = turn.txn.share(&pointer, item.key)?;
                        state.files.point(key, shared).inspect_err(|_| state.is_half_changed = true)?;
                    }
                }
            }
            Ok(length)
        })
    }
}
