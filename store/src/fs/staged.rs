//! A file system whose changed records are in memory, and which can keep a journal of its changes.
//!
//! A record is in memory or in the tree, never both, so the tree is complete only once every record has
//! been stored. The first write to a record changes the leaf that will point to it, so the space for that
//! leaf is counted from then on.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::Fs;
use crate::Result;
use crate::block::batch_bytes;
use crate::format::ids::Ino;
use crate::format::inode::{Inode, Kind, MAX_INLINE_BYTES};
use crate::format::log::{Edit, MAX_REPLAY_BYTES};
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::format::wire::ensure;
use crate::format::{Wire, padded};

use crate::tree::Value;

/// The records that one step of a removal takes.
const RECORDS_PER_STEP: usize = 1024;

pub(crate) struct Staged {
    pub fs: Fs,
    records: BTreeMap<Key, Arc<Vec<u8>>>,
    /// The space that `records` would take.
    bytes: usize,
    /// The encoded edits that are not yet in the intent log. `None` once an edit has been left out, after
    /// which only a commit can make the changes durable.
    journal: Option<Vec<u8>>,
    journal_limit: usize,
    /// By how much records have grown since the journal began, and so the most that its replay holds.
    grown_bytes: usize,
}

/// Stored records that were read in advance, for a change that overwrites only part of each.
pub(crate) type Preread = [(Pointer, Vec<u8>)];

/// Records that are being stored. The file may overwrite or drop them in the meantime.
pub(crate) struct Batch(Vec<(Key, Arc<Vec<u8>>)>);

/// Whether a record of `length` bytes is kept in its leaf, and not in a block of its own.
pub(crate) fn is_inline(number: u64, length: usize) -> bool {
    number == 0 && (1..=MAX_INLINE_BYTES).contains(&length)
}

impl Batch {
    /// The range from its first record to its last.
    pub(crate) fn keys(&self) -> Range<Key> {
        self.0[0].0..self.0[self.0.len() - 1].0.successor()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.iter().map(|(_, bytes)| padded(bytes.len())).sum()
    }

    /// The size of a buffer for it.
    pub(crate) fn buffer_bytes(&self) -> usize {
        batch_bytes(self.0.iter().map(|(_, bytes)| padded(bytes.len()) as u32).max().unwrap_or(0))
    }

    /// Puts the records that need a block of their own in `buffer`, each at the next unit boundary. Returns their lengths.
    pub(crate) fn copy_to(&self, mut buffer: &mut [u8]) -> Vec<usize> {
        let records = self.0.iter().filter(|(key, bytes)| !is_inline(key.index, bytes.len()));
        let copy = |(_, bytes): &(Key, Arc<Vec<u8>>)| {
            let slot = buffer.split_off_mut(..padded(bytes.len())).expect("the buffer holds the batch");
            slot[..bytes.len()].copy_from_slice(bytes);
            bytes.len()
        };
        records.map(copy).collect()
    }
}

impl Staged {
    pub(crate) fn new(fs: Fs) -> Self {
        Self { fs, records: BTreeMap::new(), bytes: 0, journal: None, journal_limit: 0, grown_bytes: 0 }
    }

    /// Starts an empty journal, which gives up past `limit` bytes.
    pub(crate) fn begin_journal(&mut self, limit: usize) {
        (self.journal, self.journal_limit, self.grown_bytes) = (Some(Vec::new()), limit, 0);
    }

    /// Notes that only a commit can make the changes durable.
    pub(crate) fn abandon_journal(&mut self) {
        self.journal = None;
    }

    /// The memory that the journal takes.
    pub(crate) fn journal_bytes(&self) -> usize {
        self.journal.as_ref().map_or(0, Vec::len)
    }

    /// The edits since the last call, unless the journal has given up.
    pub(crate) fn take_journal(&mut self) -> Option<Vec<u8>> {
        self.journal.as_mut().map(|journal| std::mem::replace(journal, Vec::with_capacity(journal.len())))
    }

    fn note(&mut self, edit: impl FnOnce() -> Edit) {
        let Some(journal) = &mut self.journal else { return };
        edit().put(journal);
        if journal.len() > self.journal_limit || self.grown_bytes > MAX_REPLAY_BYTES / 2 {
            self.journal = None;
        }
    }

    /// Changes anything but a file's records.
    pub(crate) fn edit<T>(&mut self, change: impl FnOnce(&mut Fs) -> Result<T>) -> Result<T> {
        if self.journal.is_none() {
            return change(&mut self.fs);
        }
        self.fs.tree.watch();
        let outcome = change(&mut self.fs);
        for key in self.fs.tree.take_watched() {
            match self.fs.tree.get(key) {
                Ok(Some(Value::Bytes(value))) => self.note(|| Edit::Put { key, value }),
                Ok(None) => self.note(|| Edit::Delete { key }),
                _ => self.abandon_journal(),
            }
        }
        outcome
    }

    pub(crate) fn record(&self, key: Key) -> Option<&[u8]> {
        self.records.get(&key).map(|bytes| &bytes[..])
    }

    /// A record in memory, which stays as it is for as long as the caller keeps it.
    pub(crate) fn shared_record(&self, key: Key) -> Option<Arc<Vec<u8>>> {
        self.records.get(&key).cloned()
    }

    /// The records in memory within `range`.
    pub(crate) fn records(&self, range: Range<Key>) -> impl Iterator<Item = (Key, &[u8])> {
        self.records.range(range).map(|(key, bytes)| (*key, &bytes[..]))
    }

    pub(crate) fn record_count(&self) -> usize {
        self.records.len()
    }

    pub(crate) fn record_bytes(&self) -> usize {
        self.bytes
    }

    fn reallocate(&mut self, ino: Ino, gained: u64, lost: u64) -> Result<()> {
        if gained == lost {
            return Ok(());
        }
        self.fs.update_inode(ino, |inode| {
            inode.allocated_bytes = inode.allocated_bytes.saturating_add(gained).saturating_sub(lost);
        })
    }

    /// Changes a record in memory. `covered` leading bytes are about to be overwritten, and need not be read.
    fn change_record(
        &mut self,
        key: Key,
        covered: usize,
        preread: &Preread,
        change: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        let is_new = !self.records.contains_key(&key);
        if is_new {
            let stored = self.fs.tree.get(key)?;
            let kept = stored.as_ref().filter(|value| value.record_bytes() > covered);
            let known = preread.iter().find(|(pointer, _)| kept.and_then(Value::pointer) == Some(pointer));
            let bytes = match known {
                Some((_, bytes)) => bytes.clone(),
                None => kept.map(|value| self.fs.contents(value.clone())).transpose()?.unwrap_or_default(),
            };
            if stored.is_some() {
                self.fs.tree.remove(key)?;
            }
            self.bytes += padded(bytes.len());
            self.grown_bytes += padded(bytes.len());
            self.records.insert(key, Arc::new(bytes));
            self.reallocate(Ino(key.object), 0, stored.as_ref().map_or(0, Value::allocated_bytes))?;
        }
        let record = Arc::make_mut(self.records.entry(key).or_default());
        let before = padded(record.len());
        change(record);
        self.bytes = self.bytes - before + padded(record.len());
        self.grown_bytes += padded(record.len()).saturating_sub(before);
        Ok(())
    }

    /// Overwrites part of a record. A failure changes nothing that can be read.
    pub(crate) fn write(&mut self, key: Key, start: usize, bytes: &[u8], preread: &Preread) -> Result<()> {
        self.change_record(key, if start == 0 { bytes.len() } else { 0 }, preread, |record| {
            record.resize(record.len().max(start), 0);
            let (over, beyond) = bytes.split_at(bytes.len().min(record.len() - start));
            record[start..][..over.len()].copy_from_slice(over);
            record.extend_from_slice(beyond);
        })?;
        self.note(|| Edit::Write { key, start: start as u32, bytes: bytes.into() });
        Ok(())
    }

    /// The bytes that a record holds. The rest of it reads as zeros.
    pub(crate) fn length_of(&self, key: Key) -> Result<usize> {
        match self.records.get(&key) {
            Some(bytes) => Ok(bytes.len()),
            None => Ok(self.fs.tree.get(key)?.map_or(0, |value| value.record_bytes())),
        }
    }

    /// Shortens a record. A failure changes nothing that can be read.
    pub(crate) fn cut(&mut self, key: Key, length: usize, preread: &Preread) -> Result<()> {
        if self.length_of(key)? > length {
            self.change_record(key, 0, preread, |record| *record = record[..length].to_vec())?;
            self.note(|| Edit::Cut { key, length: length as u32 });
        }
        Ok(())
    }

    /// Forgets the records in memory within `range`.
    pub(crate) fn discard(&mut self, range: Range<Key>) {
        let freed: usize =
            self.records.extract_if(range, |_, _| true).map(|(_, bytes)| padded(bytes.len())).sum();
        self.bytes -= freed;
    }

    /// Removes a file's records from `first` up to the one numbered `end`.
    pub(crate) fn punch(&mut self, first: Key, end: u64) -> Result<()> {
        self.discard(first..first.at(end));
        loop {
            let (mut last, mut lost) = (None, 0);
            for item in self.fs.tree.range(first..first.at(end)).take(RECORDS_PER_STEP) {
                let item = item?;
                (last, lost) = (Some(item.key), lost + item.value.allocated_bytes());
            }
            let Some(last) = last else { break };
            self.fs.tree.remove_range(first..last.successor())?;
            self.reallocate(Ino(first.object), 0, lost)?;
        }
        self.note(|| Edit::Punch { key: first, end });
        Ok(())
    }

    /// Sets a record that is a hole to a stored block, or to bytes in its leaf, without the journal.
    pub(crate) fn adopt(&mut self, key: Key, value: Value) -> Result<()> {
        self.put_record(key, value).inspect(|()| self.abandon_journal())
    }

    fn put_record(&mut self, key: Key, value: Value) -> Result<()> {
        let gained = value.allocated_bytes();
        self.fs.tree.insert(key, value)?;
        self.reallocate(Ino(key.object), gained, 0)
    }

    /// The first records within `keys`, as many as make a batch or `enough_bytes`.
    pub(crate) fn batch(&self, keys: Range<Key>, enough_bytes: usize) -> Option<Batch> {
        let (mut records, mut total, mut largest) = (Vec::new(), 0, 0);
        for (key, bytes) in self.records.range(keys) {
            let size = padded(bytes.len().max(1));
            (total, largest) = (total + size, largest.max(size));
            if total > batch_bytes(largest as u32) || total - size >= enough_bytes {
                break;
            }
            records.push((*key, bytes.clone()));
        }
        (!records.is_empty()).then_some(Batch(records))
    }

    /// Moves a stored batch from memory to the tree. Returns the blocks of the records that have changed
    /// since the batch was taken, which the caller must free.
    pub(crate) fn install(&mut self, batch: Batch, pointers: Vec<Option<Pointer>>) -> Result<Vec<Pointer>> {
        let (mut pointers, mut unused) = (pointers.into_iter(), Vec::new());
        for (key, bytes) in batch.0 {
            let value = match is_inline(key.index, bytes.len()) {
                true => Some(Value::Bytes(bytes[..].into())),
                false => pointers.next().flatten().map(|pointer| Value::Record(Box::new(pointer))),
            };
            if self.records.get(&key).is_some_and(|now| Arc::ptr_eq(now, &bytes)) {
                self.discard(key..key.successor());
                value.map_or(Ok(()), |value| self.put_record(key, value))?;
            } else if let Some(Value::Record(pointer)) = value {
                unused.push(*pointer);
            }
        }
        Ok(unused)
    }

    /// Applies the edits of a log frame. An edit of a record or leaf that is damaged is left
    /// out, so that those bytes go on reading as damaged, and its file is added to `damaged`.
    pub(crate) fn replay(&mut self, mut edits: &[u8], damaged: &mut BTreeSet<Ino>) -> Result<()> {
        while !edits.is_empty() {
            let edit = Edit::take(&mut edits)?;
            edit.check()?;
            let (Edit::Put { key, .. }
            | Edit::Delete { key }
            | Edit::Write { key, .. }
            | Edit::Cut { key, .. }
            | Edit::Punch { key, .. }) = edit;
            match self.apply(edit) {
                Err(error) if error.is_damage() => drop(damaged.insert(Ino(key.object))),
                applied => applied?,
            }
            ensure(self.bytes <= MAX_REPLAY_BYTES, "log size")?;
        }
        Ok(())
    }

    fn apply(&mut self, edit: Edit) -> Result<()> {
        match edit {
            Edit::Put { key, value } if key.kind == Kind::Inode as u64 && key.object > 0 => {
                let allocated_bytes = self.fs.tree.get_as::<Inode>(key)?.map_or(0, |old| old.allocated_bytes);
                self.fs.tree.put(key, &Inode { allocated_bytes, ..Inode::decode(&value)? })
            }
            Edit::Put { key, value } => self.fs.tree.insert(key, Value::Bytes(value)).map(drop),
            Edit::Delete { key } => self.fs.tree.remove(key).map(drop),
            Edit::Write { key, start, bytes } => self.write(key, start as usize, &bytes, &[]),
            Edit::Cut { key, length } => self.cut(key, length as usize, &[]),
            Edit::Punch { key, end } => self.punch(key, end),
        }
    }

    /// The file system with every record in its tree. That can be read, and must not be stored.
    pub(crate) fn into_readable(mut self) -> Result<Fs> {
        for (key, bytes) in self.records {
            self.fs.tree.insert(key, Value::Bytes(Arc::unwrap_or_clone(bytes).into()))?;
        }
        Ok(self.fs)
    }
}
