//! Reading a file's contents, and finding its holes.

use std::io::IoSlice;
use std::ops::Range;

use rustix::io::Errno;

use super::cache::Cached;
use super::data::{file_of, parts};
use super::{Live, Node};
use crate::Result;
use crate::format::inode::Kind;
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::fs::Staged;
use crate::tree::Value;

/// How much is read at once from a file that is being read in order.
const WINDOW_BYTES: u64 = 2 << 20;
/// The kernel's own read-ahead asks for at least this much. Less is taken for random access.
const SEQUENTIAL_BYTES: u64 = 64 << 10;

static ZEROS: [u8; 16 << 10] = [0; _];

/// What [`Live::seek`] looks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Seek {
    Data,
    Hole,
}

/// Where a record's bytes are.
enum Source<'a> {
    Memory(&'a [u8]),
    Owned(Vec<u8>),
    Cache(Cached),
}

/// The pointers of a range of records, as far as their leaves can be read.
fn pointers(files: &Staged, keys: Range<Key>) -> Vec<Pointer> {
    files.fs.tree.range(keys).map_while(Result::ok).filter_map(|item| item.value.pointer().cloned()).collect()
}

impl Live {
    /// Gives `deliver` up to `length` bytes, and then reads ahead.
    pub(crate) fn read(
        &self,
        node: Node,
        offset: u64,
        length: u64,
        deliver: impl FnOnce(&[IoSlice<'_>]),
    ) -> Result<()> {
        self.with_files(node, |files| {
            let (fs, inode) = (&files.fs, file_of(files, node.ino())?);
            let range = offset..offset.saturating_add(length).min(inode.size);
            let window_records = (WINDOW_BYTES / u64::from(inode.record_bytes)).max(4);
            let parts: Vec<_> = parts(node.ino(), &inode, range).collect();
            let mut sources = Vec::with_capacity(parts.len());
            for &(key, _) in &parts {
                sources.push(match files.record(key) {
                    Some(bytes) => Source::Memory(bytes),
                    None => match fs.tree.get(key)? {
                        Some(Value::Record(pointer)) => {
                            let asked = parts[parts.len() - 1].0.successor();
                            let ahead = (length >= SEQUENTIAL_BYTES)
                                .then(|| asked.max(key.at(key.index + window_records)));
                            self.fetch(files, key, pointer, asked, ahead)?
                        }
                        Some(Value::Bytes(bytes)) => Source::Owned(bytes.into()),
                        None => Source::Memory(&[]),
                    },
                });
            }

            let mut slices = Vec::new();
            for (source, (_, part)) in sources.iter().zip(&parts) {
                let record = match source {
                    Source::Memory(bytes) => bytes,
                    Source::Owned(bytes) => &bytes[..],
                    Source::Cache(cached) => cached.bytes(fs, &self.cache).unwrap_or_default(),
                };
                let held = &record[part.start.min(record.len())..part.end.min(record.len())];
                slices.push(IoSlice::new(held));
                let zeros = (held.len()..part.len()).step_by(ZEROS.len());
                slices.extend(zeros.map(|done| IoSlice::new(&ZEROS[..(part.len() - done).min(ZEROS.len())])));
            }
            deliver(&slices);

            if let Some(Source::Cache(cached)) = sources.last()
                && let Some(first) = cached.window.take_next()
            {
                let end = first.at(first.index + window_records);
                let ahead = pointers(files, first..end);
                let window = self.cache.lock().add(ahead, Some(end));
                window.load(fs, &self.cache);
            }
            self.cache.lock().trim();
            Ok(())
        })
    }

    /// A stored record. If it must be read, so are those up to `asked`; or up to `ahead`, if the one before it was.
    fn fetch<'a>(
        &self,
        files: &Staged,
        key: Key,
        pointer: Box<Pointer>,
        asked: Key,
        ahead: Option<Key>,
    ) -> Result<Source<'a>> {
        let mut found = self.cache.lock().get(&pointer);
        if found.is_none() {
            let previous = || pointers(files, key.at(key.index.saturating_sub(1))..key).pop();
            let ahead = ahead
                .filter(|_| previous().is_some_and(|previous| self.cache.lock().get(&previous).is_some()));
            let wanted = pointers(files, key..ahead.unwrap_or(asked));
            let mut cache = self.cache.lock();
            let window = cache.add(wanted, ahead);
            found = cache.get(&pointer);
            drop(cache);
            window.load(&files.fs, &self.cache);
        }
        match found.filter(|cached| cached.bytes(&files.fs, &self.cache).is_some()) {
            Some(cached) => Ok(Source::Cache(cached)),
            // Reading it alone says what is wrong with it, or finds that nothing is any more.
            None => files.fs.contents(Value::Record(pointer)).map(Source::Owned),
        }
    }

    /// The first offset from `offset` on that is in a record, or in none.
    pub(crate) fn seek(&self, node: Node, offset: u64, sought: Seek) -> Result<u64> {
        self.with_files(node, |files| {
            let inode = file_of(files, node.ino())?;
            let record = u64::from(inode.record_bytes);
            let first = Kind::Record.of(node.ino()).at(offset / record);
            let mut stored = files.fs.tree.range(first.onwards()).map(|item| item.map(|item| item.key.index));
            let mut next_stored = stored.next().transpose()?;
            let number = match sought {
                Seek::Data => files
                    .records(first.onwards())
                    .next()
                    .map(|(key, _)| key.index)
                    .into_iter()
                    .chain(next_stored)
                    .min(),
                Seek::Hole => {
                    let mut number = first.index;
                    while next_stored == Some(number) || files.record(first.at(number)).is_some() {
                        if next_stored == Some(number) {
                            next_stored = stored.next().transpose()?;
                        }
                        number += 1;
                    }
                    Some(number)
                }
            };
            let found = number.map(|number| number.saturating_mul(record).min(inode.size).max(offset));
            Ok(found.filter(|_| offset < inode.size).ok_or(Errno::NXIO)?)
        })
    }
}
