//! Files as `Read`, `Write` and `Seek`, a record at a time.

use std::io::{self, Read, Seek, SeekFrom, Write};

use super::channel::Channel;
use crate::copy::Destination;
use crate::format::ids::Ino;
use crate::format::inode::{Inode, MAX_FILE_BYTES};
use crate::fs::Fs;
use crate::session::{Reply, Request, expect_reply};
use crate::{Error, Result};

const TOO_LARGE: Error = Error::Limit { what: "the file's size", limit: "2^63-1 bytes" };

/// Reads a file's record by its number.
type ReadRecord<'a> = &'a mut dyn FnMut(Ino, &Inode, u64) -> Result<Vec<u8>>;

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

    fn load(&mut self, read: ReadRecord<'_>, number: u64) -> Result<&mut Vec<u8>> {
        let bytes = match self.record.take() {
            Some((held, bytes)) if held == number => bytes,
            _ if number * u64::from(self.inode.record_bytes) >= self.inode.size => Vec::new(),
            _ => read(self.ino, &self.inode, number)?,
        };
        Ok(&mut self.record.insert((number, bytes)).1)
    }

    fn read(&mut self, read: ReadRecord<'_>, buffer: &mut [u8]) -> Result<usize> {
        let (number, start) = self.split(self.position);
        let in_record = buffer.len().min(self.inode.record_bytes as usize - start);
        let length = self.inode.size.saturating_sub(self.position).min(in_record as u64) as usize;
        if length > 0 {
            let held = self.load(read, number)?.get(start..).unwrap_or_default();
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
        Ok(self.cursor.read(&mut |ino, inode, number| self.fs.read_record(ino, inode, number), buffer)?)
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
    channel: &'a mut Channel,
    /// The writer's flag for that.
    has_failed: &'a mut bool,
    cursor: Cursor,
    is_dirty: bool,
}

fn read_record(channel: &mut Channel, ino: Ino, number: u64) -> Result<Vec<u8>> {
    expect_reply!(channel.ask(Request::ReadRecord { ino, number })?, Reply::Bytes(bytes) => bytes)
}

impl<'a> FileWriter<'a> {
    pub(super) fn new(channel: &'a mut Channel, has_failed: &'a mut bool, ino: Ino, inode: Inode) -> Self {
        Self {
            channel,
            has_failed,
            cursor: Cursor { ino, inode, position: 0, record: None },
            is_dirty: false,
        }
    }

    /// Truncates the file, or extends it with a hole.
    pub fn set_len(&mut self, size: u64) -> Result<()> {
        if size > MAX_FILE_BYTES {
            return Err(TOO_LARGE);
        }
        self.store()?;
        self.channel.ask(Request::SetLength { ino: self.cursor.ino, size })?;
        (self.cursor.record, self.cursor.inode.size) = (None, size);
        Ok(())
    }

    /// Stores the buffered record, if it has changed.
    fn store(&mut self) -> Result<()> {
        if let Some((number, bytes)) = self.cursor.record.as_ref().filter(|_| self.is_dirty) {
            self.channel.ask(Request::WriteRecord {
                ino: self.cursor.ino,
                number: *number,
                bytes: bytes.clone(),
            })?;
            self.is_dirty = false;
        }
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
        Ok(self.cursor.read(&mut |ino, _, number| read_record(self.channel, ino, number), buffer)?)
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
        let record =
            self.cursor.load(&mut |ino, _, number| read_record(self.channel, ino, number), number)?;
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
        *self.has_failed |= self.store().is_err();
    }
}
