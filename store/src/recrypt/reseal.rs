//! Moving batches of records from one key to another, on a worker.

use std::cell::RefCell;

use crate::Result;
use crate::block::{Compression, Encoding, read_records};
use crate::crypto::Seal;
use crate::dataset::inherited::Reduction;
use crate::device::Buffer;
use crate::format::ids::Txg;
use crate::format::node::Key;
use crate::format::padded;
use crate::format::pointer::{Codec, Copies, Pointer};
use crate::sharing::Blocks;
use crate::tree::Value;

thread_local! {
    static RECORDS: RefCell<Option<Buffer>> = const { RefCell::new(None) };
}

/// An item that differs between two versions of a tree.
pub(super) struct Change {
    pub key: Key,
    pub old: Option<Value>,
    pub new: Option<Value>,
    /// Whether the new value is a record that has, or may get, other references.
    pub is_shared: bool,
}

impl Change {
    pub(super) fn record(&self) -> Option<&Pointer> {
        self.new.as_ref()?.pointer()
    }

    /// What decides how its record is stored. It keeps its copies, and so takes the space that it took.
    fn class(&self) -> Option<(Codec, bool, Copies)> {
        self.record()
            .map(|pointer| (pointer.portable.codec, self.is_shared, pointer.local.placement.copy_count()))
    }
}

#[derive(Clone)]
pub(super) struct Resealer {
    pub old: Seal,
    pub new: Seal,
    /// The dataset's properties.
    pub reduction: Reduction,
}

impl Resealer {
    /// A record keeps its codec, whatever the property is now, and so takes the space that it took.
    fn compression_like(&self, codec: Codec) -> Compression {
        match (codec, self.reduction.compression) {
            (Codec::None, _) => Compression::Off,
            (Codec::Lz4, _) => Compression::Lz4,
            (Codec::Zstd, level @ Compression::Zstd { .. }) => level,
            (Codec::Zstd, _) => Compression::ZSTD,
        }
    }

    /// Stores every new record under the new key, and points its change at the new block.
    ///
    /// Shared records go through the dedup index of the new key. A later reference to the same record, in any
    /// batch or commit, thus finds the block that the first one stored, for as long as that block exists.
    pub(super) fn run(&self, blocks: &Blocks, birth: Txg, mut changes: Vec<Change>) -> Result<Vec<Change>> {
        let mut due: Vec<&mut Change> =
            changes.iter_mut().filter(|change| change.class().is_some()).collect();
        while let Some(class) = due.first().and_then(|first| first.class()) {
            let alike: Vec<_> = due.extract_if(.., |change| change.class() == Some(class)).collect();
            let pointers: Vec<Pointer> = alike.iter().filter_map(|change| change.record().cloned()).collect();
            let lengths: Vec<_> =
                pointers.iter().map(|pointer| pointer.portable.logical_bytes as usize).collect();
            let encoding = Encoding {
                seal: self.new.clone(),
                compression: self.compression_like(class.0),
                dedup: class.1,
                copies: class.2,
            };
            let stored = RECORDS.with_borrow_mut(|buffer| {
                let buffer = Buffer::reuse(buffer, lengths.iter().copied().map(padded).sum())?;
                read_records(blocks.vdev(), &self.old, &pointers, buffer)
                    .into_iter()
                    .collect::<Result<()>>()?;
                blocks.write_records(&encoding, birth, buffer, &lengths)
            })?;
            for (change, pointer) in alike.into_iter().zip(stored) {
                change.new = pointer.map(|pointer| Value::Record(Box::new(pointer)));
            }
        }
        Ok(changes)
    }
}
