//! Reading a file's contents, and finding its holes.
//!
//! The records' pointers are looked up under the dataset's lock, and their blocks are read without it.
//! A block may have been freed and reused by then. Its checksum shows that, and the lookup is made again.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use rustix::io::Errno;

use super::cache::{Cached, Reader};
use super::contents::file_of;
use super::handle::Handle;
use crate::Result;
use crate::format::ids::Ino;
use crate::format::inode::Kind;
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::fs::{Staged, parts};
use crate::tree::Value;

/// How much is read at once from a file that is being read in order.
const WINDOW_BYTES: u64 = 2 << 20;
/// How many windows are read ahead, so that the disk reads one while a core opens another.
const WINDOWS_AHEAD: u64 = 2;
/// The kernel's own read-ahead asks for at least this much. Less is taken for random access.
const SEQUENTIAL_BYTES: u64 = 64 << 10;

static ZEROS: [u8; 16 << 10] = [0; _];

/// What [`Handle::seek`] looks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Seek {
    Data,
    Hole,
}

/// Whose files are read: the open dataset's, or those of a snapshot that the caller has pinned.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Head,
    Snapshot(&'a Staged),
}

/// Where a record's bytes are.
enum Record {
    Memory(Arc<Vec<u8>>),
    Stored(Box<Pointer>),
    Cache(Cached),
}

/// The pointers of a range of records, as far as their leaves can be read.
fn pointers(files: &Staged, keys: Range<Key>) -> Vec<Pointer> {
    files.fs.tree.range(keys).map_while(Result::ok).filter_map(|item| item.value.pointer().cloned()).collect()
}

impl Handle {
    /// As [`Handle::read`], on either source.
    pub(crate) fn read_files<T>(
        &self,
        source: Source<'_>,
        mut read: impl FnMut(&Staged) -> Result<T>,
    ) -> Result<T> {
        match source {
            Source::Head => self.read(|state| read(&state.files)),
            Source::Snapshot(files) => read(files),
        }
    }

    fn reader(&self, files: &Staged) -> Reader {
        Reader {
            vdev: files.fs.tree.vdev().clone(),
            seal: files.fs.tree.encoding().seal.clone(),
            user: self.head.cache_user,
        }
    }

    /// The bytes of a stored record, or `None` if `key` has been given another since it was looked up.
    pub(super) fn read_record(&self, pointer: &Pointer, key: Key) -> Result<Option<Vec<u8>>> {
        let reader = self.reader(&self.head.state()?.files);
        let cached = self.engine.records.lock().get(reader.user, pointer);
        match cached
            .and_then(|cached| cached.bytes(&self.engine.records).map(<[u8]>::to_vec))
            .or_else(|| reader.read_one(pointer))
        {
            Some(bytes) => Ok(Some(bytes)),
            None => self.repair_record(Source::Head, pointer, key),
        }
    }

    /// Reads a record that has failed its checksum again, under the lock. That repairs it or says what is wrong with it.
    fn repair_record(&self, source: Source<'_>, pointer: &Pointer, key: Key) -> Result<Option<Vec<u8>>> {
        self.read_files(source, |files| {
            let present = files.fs.tree.get(key)?.filter(|value| value.pointer() == Some(pointer));
            present.map(|value| files.fs.contents(value)).transpose()
        })
    }

    /// Gives `deliver` up to `length` bytes of a file, and then reads ahead.
    pub(crate) fn read_at(
        &self,
        source: Source<'_>,
        ino: Ino,
        offset: u64,
        length: u64,
        deliver: impl FnOnce(&[IoSlice<'_>]),
    ) -> Result<()> {
        let (cache, _timed) = (&self.engine.records, self.engine.foreground.time());
        let (records, reader, window_records) = 'lookup: loop {
            let (mut records, reader, window_records) = self.read_files(source, |files| {
                let inode = file_of(&files.fs, ino)?;
                let find = |(key, part)| {
                    let record = match files
                        .shared_record(key)
                        .map_or_else(|| files.fs.tree.get(key).map(Err), |bytes| Ok(Ok(bytes)))?
                    {
                        Ok(bytes) => Record::Memory(bytes),
                        Err(Some(Value::Record(pointer))) => Record::Stored(pointer),
                        Err(Some(Value::Bytes(bytes))) => Record::Memory(Arc::new(bytes.into())),
                        Err(None) => Record::Memory(Arc::default()),
                    };
                    Ok((key, part, record))
                };
                let records =
                    parts(ino, &inode, offset..offset.saturating_add(length).min(inode.size)).map(find);
                Ok((
                    records.collect::<Result<Vec<_>>>()?,
                    self.reader(files),
                    (WINDOW_BYTES / u64::from(inode.record_bytes)).max(4),
                ))
            })?;
            let asked = records.last().map_or(Key::MIN, |(key, ..)| key.successor());
            let is_random = records.len() == 1 && length < SEQUENTIAL_BYTES;
            for (key, part, record) in &mut records {
                let Record::Stored(pointer) = record else { continue };
                // Little of such a record is left for a later read, and filling the cache costs more than it saves.
                if is_random
                    && 2 * part.len() >= pointer.portable.logical_bytes as usize
                    && cache.lock().get(reader.user, pointer).is_none()
                    && let Some(bytes) = reader.read_one(pointer)
                {
                    *record = Record::Memory(Arc::new(bytes));
                    continue;
                }
                let ahead =
                    (length >= SEQUENTIAL_BYTES).then(|| asked.max(key.at(key.index + window_records)));
                *record = match self.fetch(source, &reader, (*key, pointer), asked, ahead)? {
                    Some(cached) => Record::Cache(cached),
                    None => match self.repair_record(source, pointer, *key)? {
                        Some(bytes) => Record::Memory(Arc::new(bytes)),
                        None => continue 'lookup,
                    },
                };
            }
            break (records, reader, window_records);
        };

        let mut slices = Vec::new();
        for (_, part, record) in &records {
            let bytes = match record {
                Record::Memory(bytes) => &bytes[..],
                Record::Cache(cached) => cached.bytes(cache).unwrap_or_default(),
                Record::Stored(_) => unreachable!("every stored record has been read"),
            };
            let held = &bytes[part.start.min(bytes.len())..part.end.min(bytes.len())];
            slices.push(IoSlice::new(held));
            let zeros = (held.len()..part.len()).step_by(ZEROS.len());
            slices.extend(zeros.map(|done| IoSlice::new(&ZEROS[..(part.len() - done).min(ZEROS.len())])));
        }
        deliver(&slices);

        if let Some((_, _, Record::Cache(cached))) = records.last()
            && let Some(first) = cached.window.take_next()
        {
            let add = |at: u64| {
                let [start, end] = [at, at + 1].map(|at| first.at(first.index + at * window_records));
                let ahead =
                    self.read_files(source, |files| Ok(pointers(files, start..end))).unwrap_or_default();
                cache.lock().add(&reader, ahead, Some(end))
            };
            (0..WINDOWS_AHEAD).map(add).collect::<Vec<_>>().iter().for_each(|window| window.load(cache));
        }
        cache.lock().trim();
        Ok(())
    }

    /// A stored record, unless it cannot be read. If it is not cached, those up to `asked`
    /// are read with it. So are those up to `ahead`, if the record before it is cached.
    fn fetch(
        &self,
        source: Source<'_>,
        reader: &Reader,
        (key, pointer): (Key, &Pointer),
        asked: Key,
        ahead: Option<Key>,
    ) -> Result<Option<Cached>> {
        let cache = &self.engine.records;
        let mut found = cache.lock().get(reader.user, pointer);
        if found.is_none() {
            let (wanted, ahead) = match ahead.is_some() || key.successor() < asked {
                false => (vec![pointer.clone()], None),
                true => self.read_files(source, |files| {
                    let previous = || pointers(files, key.at(key.index.saturating_sub(1))..key).pop();
                    let ahead = ahead.filter(|_| {
                        previous().is_some_and(|previous| cache.lock().get(reader.user, &previous).is_some())
                    });
                    Ok((pointers(files, key..ahead.unwrap_or(asked)), ahead))
                })?,
            };
            let mut cache = cache.lock();
            cache.add(reader, wanted, ahead);
            found = cache.get(reader.user, pointer);
        }
        Ok(found.filter(|cached| cached.bytes(cache).is_some()))
    }

    /// The first offset from `offset` on that is in a record, or in none.
    pub(crate) fn seek(&self, source: Source<'_>, ino: Ino, offset: u64, sought: Seek) -> Result<u64> {
        self.read_files(source, |files| {
            let inode = file_of(&files.fs, ino)?;
            let record = u64::from(inode.record_bytes);
            let first = Kind::Record.of(ino).at(offset / record);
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
