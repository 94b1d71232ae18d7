//! Writing, clearing and reading ranges of a file's bytes. Every write in place goes through here.

use std::ops::Range;

use super::staged::{Preread, Staged};
use crate::Result;
use crate::format::ids::Ino;
use crate::format::inode::{Inode, Kind};
use crate::format::node::Key;
use crate::format::pointer::Pointer;

/// The records that a range of bytes touches, each with its part of the range.
pub(crate) fn parts(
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

/// A range that is to read as zeros, cut into whole records and the parts of at most two others.
pub(crate) struct Hole {
    ino: Ino,
    pub whole: Range<u64>,
    /// The records that are cleared in part: each one's key, the part, and the number of bytes that it holds.
    pub edges: Vec<(Key, Range<usize>, usize)>,
}

impl Staged {
    /// The stored record that must be read before `part` of it can be changed, if there is one.
    pub(crate) fn record_to_read(&self, key: Key, part: &Range<usize>) -> Result<Option<Pointer>> {
        let stored = if self.record(key).is_some() { None } else { self.fs.tree.get(key)? };
        let kept = stored.filter(|value| part.start > 0 || part.end < value.record_bytes());
        Ok(kept.as_ref().and_then(|value| value.pointer()).cloned())
    }

    /// Writes bytes within a file whose size covers them already.
    pub(crate) fn write_at(
        &mut self,
        ino: Ino,
        inode: &Inode,
        offset: u64,
        mut bytes: &[u8],
        preread: &Preread,
    ) -> Result<()> {
        parts(ino, inode, offset..offset + bytes.len() as u64).try_for_each(|(key, part)| {
            let piece = bytes.split_off(..part.len()).expect("the parts fill the range");
            self.write(key, part.start, piece, preread)
        })
    }

    /// Works out what it takes to make a range of a file read as zeros.
    pub(crate) fn plan_hole(&self, ino: Ino, inode: &Inode, range: Range<u64>) -> Result<Hole> {
        let record = u64::from(inode.record_bytes);
        let end = if range.end >= inode.size { inode.size.next_multiple_of(record) } else { range.end };
        let whole = range.start.div_ceil(record)..end / record;
        let before = range.start..end.min(whole.start * record);
        let after = (whole.end * record).max(before.end)..end;
        let mut edges = Vec::new();
        for (key, part) in parts(ino, inode, before).chain(parts(ino, inode, after)) {
            let length = self.length_of(key)?;
            edges.extend((part.start < length).then_some((key, part, length)));
        }
        Ok(Hole { ino, whole, edges })
    }

    pub(crate) fn make_hole(&mut self, hole: &Hole, preread: &Preread) -> Result<()> {
        for (key, part, length) in &hole.edges {
            match part.end >= *length {
                true => self.cut(*key, part.start, preread)?,
                false => self.write(*key, part.start, &vec![0; part.len()], preread)?,
            }
        }
        if hole.whole.is_empty() {
            return Ok(());
        }
        self.punch(Kind::Record.of(hole.ino).at(hole.whole.start), hole.whole.end)
    }
}
