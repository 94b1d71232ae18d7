//! A file's records.

use super::Fs;
use crate::block::read_records;
use crate::format::ids::Ino;
use crate::format::inode::{FileType, Inode, Kind, MAX_TARGET_BYTES};
use crate::format::wire::ensure;
use crate::format::{Malformed, padded};
use crate::tree::{Item, Value};
use crate::{Error, Result};

/// One record that is not a hole.
pub(crate) struct Record {
    pub offset: u64,
    pub length: usize,
    pub value: Value,
}

impl Record {
    /// Checks that an item lies within its file.
    fn new(inode: &Inode, Item { key, value }: Item) -> Result<Self> {
        let length = value.record_bytes();
        let offset = key.index.saturating_mul(inode.record_bytes.into());
        ensure(
            length <= inode.record_bytes as usize && offset.saturating_add(length as u64) <= inode.size,
            "record",
        )?;
        Ok(Self { offset, length, value })
    }
}

impl Fs {
    /// An inode that must be a regular file.
    pub(crate) fn regular_file(&self, ino: Ino) -> Result<Inode> {
        let inode = self.inode(ino)?;
        match inode.file_type {
            FileType::File => Ok(inode),
            FileType::Directory => Err(Error::IsADirectory),
            _ => Err(Error::InvalidPath { reason: "not a regular file" }),
        }
    }

    /// A file's records, in order.
    pub(crate) fn records<'a>(&'a self, ino: Ino, inode: &'a Inode) -> impl Iterator<Item = Result<Record>> {
        self.tree.range(Kind::Record.of(ino).onwards()).map(|item| Record::new(inode, item?))
    }

    /// The bytes of one record. A hole has none.
    pub(crate) fn read_record(&self, ino: Ino, inode: &Inode, number: u64) -> Result<Vec<u8>> {
        let key = Kind::Record.of(ino).at(number);
        let Some(value) = self.tree.get(key)? else { return Ok(Vec::new()) };
        self.contents(Record::new(inode, Item { key, value })?.value)
    }

    /// The bytes of a record's item.
    pub(crate) fn contents(&self, value: Value) -> Result<Vec<u8>> {
        let length = value.record_bytes();
        match value {
            Value::Bytes(bytes) => Ok(bytes.into()),
            Value::Record(pointer) => {
                let mut bytes = vec![0; padded(length)];
                let (vdev, seal) = (self.tree.vdev(), &self.tree.encoding().seal);
                read_records(vdev, seal, &[*pointer], &mut bytes).into_iter().collect::<Result<()>>()?;
                bytes.truncate(length);
                Ok(bytes)
            }
        }
    }

    pub(crate) fn symlink_target(&self, ino: Ino) -> Result<Box<[u8]>> {
        match self.tree.get(Kind::Record.of(ino))? {
            Some(Value::Bytes(target)) if (1..=MAX_TARGET_BYTES).contains(&target.len()) => Ok(target),
            _ => Err(Malformed("symbolic link").into()),
        }
    }
}
