//! Files as `Read`, `Write` and `Seek`, a record at a time.

use std::io::{self, Read, Seek, SeekFrom, Write};

use crate::dataset::head::Head;
use crate::format::ids::Ino;
use crate::format::inode::{Inode, Kind, MAX_FILE_BYTES, MAX_INLINE_BYTES};
use crate::format::padded;
use crate::fs::Fs;
use crate::tree::Value;
use crate::{Error, Result};

const TOO_LARGE: Error = Error::Limit { what: "the file's size", limit: "2^63-1 bytes" };

/// A position in a file, and the record around it.
struct Cursor {
    ino: Ino,
    inode: Inode,
    position: u64,
    /// A record's number and bytes.
    record: Option<(u64, Vec<u8>)>,
}

impl Cursor {
    /// The number of the record that holds `offset`, and the offset within it.
    fn split(&self, offset: u64) -> (u64, usize) {
        let record_bytes = u64::from(self.inode.record_bytes);
        (offset / record_bytes, (offset % record_bytes) as usize)
    }

    fn holds(&self, number: u64) -> bool {
        self.record.as_ref().is_some_and(|(held, _)| *held == number)
    }

    fn load(&mut self, fs: &Fs, number: u64) -> Result<&mut Vec<u8>> {
        let bytes = match self.record.take() {
            Some((held, bytes)) if held == number => bytes,
            _ => fs.read_record(self.ino, &self.inode, number)?,
        };
        Ok(&mut self.record.insert((number, bytes)).1)
    }

    fn read(&mut self, fs: &Fs, buffer: &mut [u8]) -> Result<usize> {
        let (number, start) = self.split(self.position);
        let in_record = buffer.len().min(self.inode.record_bytes as usize - start);
        let length = self.inode.size.saturating_sub(self.position).min(in_record as u64) as usize;
        if length > 0 {
            let held = self.load(fs, number)?.get(start..).unwrap_or_default();
            let (stored, zeros) = buffer[..length].split_at_mut(held.len().min(length));
            stored.copy_from_slice(&held[..stored.len()]);
            zeros.fill(0);
        }
        self.position += length as u64;
        Ok(length)
    }

    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(delta) => self.inode.size.checked_add_signed(delta),
            SeekFrom::Current(delta) => self.position.checked_add_signed(delta),
        };
        self.position =
            position.filter(|&position| position <= MAX_FILE_BYTES).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// A regular file, open for reading.
pub struct File<'a> {
    fs: &'a Fs,
    cursor: Cursor,
}

impl<'a> File<'a> {
    pub(super) fn new(fs: &'a Fs, ino: Ino, inode: Inode) -> Self {
        Self { fs, cursor: Cursor { ino, inode, position: 0, record: None } }
    }
}

impl Read for File<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.cursor.read(self.fs, buffer)?)
    }
}

impl Seek for File<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.cursor.seek(to)
    }
}

/// A regular file, open for reading and writing.
///
/// It buffers one record. Call `flush` to see whether storing that fails; if it
/// fails on drop, the [`Writer`](super::Writer) refuses to commit.
pub struct FileWriter<'a> {
    head: &'a mut Head,
    cursor: Cursor,
    is_dirty: bool,
}

impl<'a> FileWriter<'a> {
    pub(super) fn new(head: &'a mut Head, ino: Ino, inode: Inode) -> Self {
        Self { head, cursor: Cursor { ino, inode, position: 0, record: None }, is_dirty: false }
    }

    /// Truncates the file, or extends it with a hole.
    pub fn set_len(&mut self, size: u64) -> Result<()> {
        if size > MAX_FILE_BYTES {
            return Err(TOO_LARGE);
        }
        self.store()?;
        let (ino, (last, kept)) = (self.cursor.ino, self.cursor.split(size));
        if size < self.cursor.inode.size {
            if kept > 0 && self.cursor.load(&self.head.fs, last)?.len() > kept {
                self.head.room()?;
                self.cursor.load(&self.head.fs, last)?.truncate(kept);
                self.is_dirty = true;
                self.store()?;
            }
            self.cursor.record = None;
            let cut = Kind::Record.of(ino).at(last + u64::from(kept > 0)).onwards();
            let mut freed = 0;
            for item in self.head.fs.tree.range(cut.clone()) {
                freed += item?.value.pointer().map_or(0, |pointer| pointer.usage().allocated);
            }
            self.head.remove(cut)?;
            self.cursor.inode.allocated_bytes = self.cursor.inode.allocated_bytes.saturating_sub(freed);
        }
        self.cursor.inode.size = size;
        self.cursor.inode.touch();
        let inode = &self.cursor.inode;
        self.head.guard(|head| head.change(|fs| fs.put_inode(ino, inode)))
    }

    /// Stores the buffered record, if it has changed.
    fn store(&mut self) -> Result<()> {
        let Cursor { ino, inode, record: Some((number, bytes)), .. } = &mut self.cursor else {
            return Ok(());
        };
        if !self.is_dirty {
            return Ok(());
        }
        self.head.room()?;
        let value = if inode.size <= MAX_INLINE_BYTES as u64 {
            Some(Value::Bytes(bytes.as_slice().into()))
        } else {
            let (txn, mut buffer) = (&self.head.txn, bytes.clone());
            buffer.resize(padded(bytes.len()), 0);
            let pointer = txn
                .blocks
                .write_records(self.head.fs.tree.encoding(), txn.txg(), &mut buffer, &[bytes.len()])?
                .remove(0);
            pointer.map(|pointer| Value::Record(Box::new(pointer)))
        };
        inode.touch();
        self.head.guard(|head| {
            head.change(|fs| {
                fs.put_record(*ino, inode, *number, value).and_then(|()| fs.put_inode(*ino, inode))
            })
        })?;
        self.is_dirty = false;
        Ok(())
    }

    /// Stores the buffered record if the position has left it.
    fn leave_record(&mut self) -> Result<()> {
        if self.cursor.holds(self.cursor.split(self.cursor.position).0) { Ok(()) } else { self.store() }
    }
}

impl Read for FileWriter<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.leave_record()?;
        Ok(self.cursor.read(&self.head.fs, buffer)?)
    }
}

impl Write for FileWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (number, start) = self.cursor.split(self.cursor.position);
        let length = bytes.len().min(self.cursor.inode.record_bytes as usize - start);
        let end = self.cursor.position + length as u64;
        if length == 0 {
            return Ok(0);
        } else if end > MAX_FILE_BYTES {
            return Err(TOO_LARGE.into());
        }
        self.leave_record()?;
        let record = self.cursor.load(&self.head.fs, number)?;
        record.resize(record.len().max(start + length), 0);
        record[start..][..length].copy_from_slice(&bytes[..length]);
        (self.cursor.position, self.cursor.inode.size, self.is_dirty) =
            (end, self.cursor.inode.size.max(end), true);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(self.store()?)
    }
}

impl Seek for FileWriter<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.cursor.seek(to)
    }
}

impl Drop for FileWriter<'_> {
    fn drop(&mut self) {
        let stored = self.store();
        let _ = self.head.guard(|_| stored);
    }
}
