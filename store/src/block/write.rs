//! Writing blocks: compress, seal, checksum, place.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::Compression;

use crate::crypto::{Envelope, Seal};
use crate::device::{HUGE_PAGE_BYTES, Route, Vdev};
use crate::format::ids::{Address, Checksum, Salt, Txg};
use crate::format::pointer::{
    Codec, Copies, Extent, Extents, Local, MAX_BLOCK_BYTES, Placement, Pointer, Portable,
};
use crate::format::{UNIT, padded, units_for};
use crate::space::{Allocator, Priority, Stream};
use crate::{Error, Result};

thread_local! {
    static COMPRESSED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// The fewest records that a batch has room for, so that they fill the cipher.
const MIN_BATCH_RECORDS: usize = 8;

/// The size of a batch of records that have up to `record_bytes` each.
pub(crate) fn batch_bytes(record_bytes: u32) -> usize {
    (MIN_BATCH_RECORDS * record_bytes as usize).max(1).next_multiple_of(HUGE_PAGE_BYTES)
}

/// A batch of records that is ready to be written. Their blocks lie in its buffer, each at the next unit boundary.
pub(crate) struct Sealed {
    /// One for each record, and `None` for those that get no block.
    portables: Vec<Option<Portable>>,
    sizes: Vec<usize>,
    checksums: Vec<Checksum>,
    copies: Copies,
}

impl Sealed {
    /// How much of its buffer is to be written.
    pub(crate) fn bytes(&self) -> usize {
        self.sizes.iter().copied().map(padded).sum()
    }
}

/// How a tree's payloads are stored.
#[derive(Clone)]
pub(crate) struct Encoding {
    pub seal: Seal,
    pub compression: Compression,
    /// Whether a record that the pool has already is shared, and not written again.
    pub dedup: bool,
    /// How often each record is stored, and each node at least.
    pub copies: Copies,
}

impl Encoding {
    /// Without deduplication, or more copies than a block needs.
    pub(crate) fn new(seal: Seal, compression: Compression) -> Self {
        Self { seal, compression, dedup: false, copies: Copies::ONE }
    }

    /// Compresses, seals and checksums each record that `is_wanted`, unless it is all zeros. The
    /// records lie in `buffer`, each at the next unit boundary, and their blocks take their place.
    pub(crate) fn seal_records(
        &self,
        buffer: &mut [u8],
        lengths: &[usize],
        is_wanted: impl Fn(usize) -> bool,
    ) -> Sealed {
        let mut sealed =
            Sealed { portables: Vec::new(), sizes: Vec::new(), checksums: Vec::new(), copies: self.copies };
        // Where the next record lies, and where its block goes. Closing the gaps lets the batch go out in one write.
        let (mut from, mut to) = (0, 0);
        while let first = sealed.portables.len()
            && first < lengths.len()
        {
            let (start, group) = (to, first..first + self.seal.group(lengths[first..].iter().copied()));
            for at in group {
                let portable =
                    is_wanted(at).then(|| self.pack(buffer, from..from + lengths[at], to)).flatten();
                from += padded(lengths[at]);
                to += portable.as_ref().map_or(0, |portable| padded(portable.payload_bytes as usize));
                sealed.portables.push(portable);
            }
            let mut blocks = &mut buffer[start..to];
            let envelopes = sealed.portables[first..].iter_mut().flatten().map(|portable| {
                let size = portable.payload_bytes as usize;
                let slot = blocks.split_off_mut(..padded(size)).expect("the buffer holds the batch");
                Envelope { portable, associated: &[], payload: &mut slot[..size] }
            });
            let mut envelopes: Vec<_> = envelopes.collect();
            self.seal.seal(&mut envelopes);
            for Envelope { portable, payload, .. } in envelopes {
                sealed.sizes.push(payload.len());
                sealed.checksums.push(if self.seal.is_plain() {
                    Checksum(portable.tag)
                } else {
                    Checksum::of(payload)
                });
            }
        }
        sealed
    }

    /// Compresses a record where that saves a unit, and moves it down to `to`. `None` for a record of zeros.
    fn pack(&self, buffer: &mut [u8], record: Range<usize>, to: usize) -> Option<Portable> {
        if is_zero(&buffer[record.clone()]) {
            return None;
        }
        let portable = self.compress(&mut buffer[record.clone()], padded(record.len()) - UNIT);
        let size = portable.payload_bytes as usize;
        if record.start != to {
            buffer.copy_within(record.start..record.start + size, to);
        }
        // The padding goes to disk too, and may hold leftover cleartext.
        buffer[to + size..to + padded(size)].fill(0);
        Some(portable)
    }

    /// Compresses a payload in place if it shrinks to `worthwhile` bytes or
    /// fewer, and returns its portable half, yet to be sealed.
    pub(crate) fn compress(&self, payload: &mut [u8], worthwhile: usize) -> Portable {
        let (codec, length) = COMPRESSED.with_borrow_mut(|scratch| {
            match self.compression.compress(payload, worthwhile, scratch) {
                Some((codec, compressed)) => {
                    payload[..compressed.len()].copy_from_slice(compressed);
                    (codec, compressed.len())
                }
                None => (Codec::None, payload.len()),
            }
        });
        Portable {
            codec,
            logical_bytes: payload.len() as u32,
            payload_bytes: length as u32,
            salt: Salt::default(),
            nonce: [0; 12],
            tag: [0; 16],
        }
    }
}

/// What a block holds, which decides its copies and its claim on the reserve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Contents {
    Record,
    /// A node of a dataset's tree.
    DatasetNode,
    /// A node of one of the pool's trees, or key slots: much depends on each.
    PoolMetadata,
    /// A node of the dedup index, which is rewritten often and can be rebuilt.
    Index,
}

impl Contents {
    /// The fewest copies that such a block has.
    pub(crate) fn copies(self) -> Copies {
        match self {
            Self::Record => Copies::ONE,
            Self::DatasetNode | Self::Index => Copies::TWO,
            Self::PoolMetadata => Copies::THREE,
        }
    }
}

/// Allocates and writes the blocks of one transaction. Worker threads share it.
pub(crate) struct BlockWriter {
    vdev: Arc<Vdev>,
    allocator: Mutex<Allocator>,
    pub priority: Priority,
    /// Whether its records were promised their space. Metadata that nothing has accounted
    /// for may have taken that since, so they may have the first quarter of the reserve.
    pub has_promised_records: bool,
    /// No committed root reaches a block that was born at or after this.
    first_txg: Txg,
}

impl BlockWriter {
    pub(crate) fn new(vdev: Arc<Vdev>, allocator: Allocator, priority: Priority, first_txg: Txg) -> Self {
        Self { vdev, allocator: Mutex::new(allocator), priority, has_promised_records: false, first_txg }
    }

    pub(crate) fn allocator(&self) -> MutexGuard<'_, Allocator> {
        self.allocator.lock()
    }

    pub(crate) fn vdev(&self) -> &Arc<Vdev> {
        &self.vdev
    }

    /// The bytes that `priority` has room for, in the pool and on the host's disk alike.
    pub(crate) fn sure_room_bytes(&self, priority: Priority) -> u64 {
        self.allocator().sure_room_bytes(priority)
    }

    /// The same, for each group.
    pub(crate) fn sure_rooms(&self, priority: Priority) -> Vec<u64> {
        self.allocator().sure_rooms(priority).collect()
    }

    /// Stores each record of a sealed batch in a block of its own.
    pub(crate) fn write_sealed(
        &self,
        sealed: Sealed,
        birth: Txg,
        buffer: &[u8],
        route: Route,
    ) -> Result<Vec<Option<Pointer>>> {
        let Sealed { portables, sizes, checksums, copies } = sealed;
        let placements = self.place(Contents::Record, copies, buffer, &sizes, route)?;
        let mut locals = checksums.into_iter().zip(placements).map(|(checksum, placement)| Local {
            birth,
            checksum,
            placement,
        });
        let pointer =
            |portable: Option<Portable>| Some(Pointer { portable: portable?, local: locals.next()? });
        Ok(portables.into_iter().map(pointer).collect())
    }

    /// Stores finished blocks, which lie in `buffer` each at the next unit boundary. Each gets
    /// `copies`, or more if its contents call for that.
    pub(crate) fn write_blocks(
        &self,
        contents: Contents,
        copies: Copies,
        birth: Txg,
        buffer: &[u8],
        sizes: &[usize],
    ) -> Result<Vec<Local>> {
        if sizes.iter().any(|&size| size > MAX_BLOCK_BYTES) {
            // Only a node whose children each lie in hundreds of pieces gets this large.
            return Err(Error::PoolFull);
        }
        let mut offset = 0;
        let placements = self.place(contents, copies, buffer, sizes, Route::Fastest)?;
        let locals = sizes.iter().zip(placements).map(|(&size, placement)| {
            let checksum = Checksum::of(&buffer[offset..][..size]);
            offset += padded(size);
            Local { birth, checksum, placement }
        });
        Ok(locals.collect())
    }

    /// Allocates and writes every copy. On failure nothing stays allocated.
    fn place(
        &self,
        contents: Contents,
        copies: Copies,
        buffer: &[u8],
        sizes: &[usize],
        route: Route,
    ) -> Result<Vec<Placement>> {
        let is_record = contents == Contents::Record;
        let empty = |&size: &usize| Placement { bytes: size as u32, extents: Extents::new(), is_record };
        let mut placements: Vec<Placement> = sizes.iter().map(empty).collect();
        for copy in 0..contents.copies().max(copies).count() {
            let write = |stream, priority| self.write_copy(stream, priority, buffer, &placements, route);
            let written = match contents {
                Contents::Record => write(Stream::Copy(copy), Priority::Data),
                _ => write(Stream::Copy(copy), self.priority).or_else(|error| match error {
                    Error::PoolFull | Error::HostFull { .. } => match write(Stream::Reserve, self.priority) {
                        Err(Error::PoolFull) => Err(error),
                        written => written,
                    },
                    _ => Err(error),
                }),
            };
            match written {
                Ok(copies) => placements
                    .iter_mut()
                    .zip(copies)
                    .for_each(|(placement, copy)| placement.extents.extend(copy)),
                Err(error) => {
                    return self
                        .unallocate(placements.iter().flat_map(|placement| &placement.extents), error);
                }
            }
        }
        Ok(placements)
    }

    /// Writes one more copy of each block. If the host finds one group's disk full, the other groups are tried.
    fn write_copy(
        &self,
        stream: Stream,
        priority: Priority,
        buffer: &[u8],
        blocks: &[Placement],
        route: Route,
    ) -> Result<Vec<Extents>> {
        let mut turns = 0;
        loop {
            match self.try_write_copy(stream, priority, buffer, blocks, route) {
                Err(Error::HostFull { path }) if turns < self.allocator().shun(&path) => turns += 1,
                written => return written,
            }
        }
    }

    fn try_write_copy(
        &self,
        stream: Stream,
        priority: Priority,
        buffer: &[u8],
        blocks: &[Placement],
        route: Route,
    ) -> Result<Vec<Extents>> {
        let units = |block: &Placement| units_for(block.bytes as usize);
        let mut copies = Vec::with_capacity(blocks.len());
        let allocated = {
            let mut allocator = self.allocator();
            if stream == Stream::Copy(0) {
                allocator.begin_batch(blocks.iter().map(|block| u64::from(units(block))).sum());
            }
            blocks.iter().try_for_each(|block| {
                let mut allocate =
                    |stream, priority| allocator.allocate(&block.extents, units(block), stream, priority);
                let copy = match allocate(stream, priority) {
                    Err(Error::PoolFull) if priority == Priority::Data && self.has_promised_records => {
                        allocate(stream, Priority::Grow)
                            .or_else(|_| allocate(Stream::Reserve, Priority::Grow))
                    }
                    copy => copy,
                };
                copy.map(|copy| copies.push(copy))
            })
        };
        let extents: Vec<Extent> = copies.iter().flatten().copied().collect();
        match allocated.and_then(|()| self.vdev.write_extents(&extents, buffer, route)) {
            Ok(()) => Ok(copies),
            Err(error) => self.unallocate(&extents, error),
        }
    }

    fn unallocate<'a, T>(&self, extents: impl IntoIterator<Item = &'a Extent>, cause: Error) -> Result<T> {
        let mut allocator = self.allocator();
        extents.into_iter().try_for_each(|&extent| allocator.free_now(extent))?;
        Err(cause)
    }

    /// Allocates an area of at least `units`, to be rewritten in place through
    /// [`Vdev::write_mirrored`]. Its extents are marked and freed like any others.
    /// If it is to continue the area `before`, it lies in the same group.
    pub(crate) fn allocate_mirrored(&self, before: &[Extent], mut units: u32) -> Result<Extents> {
        let group =
            before.first().map_or_else(|| self.allocator().roomiest(), |extent| extent.address.group());
        let geometry = self.vdev.groups().at(Address(0).in_group(group))?.geometry;
        let largest = units_for(MAX_BLOCK_BYTES).min(geometry.units_in_span(geometry.region_units));
        let mut area = Extents::new();
        while units > 0 {
            let wanted = geometry.units_in_span(units.saturating_mul(geometry.span(1))).min(largest);
            let allocated = self.allocator().allocate_in(group, wanted, Stream::Copy(0), Priority::Data);
            match allocated {
                Ok(extents) => {
                    units = units.saturating_sub(self.vdev.mirrored_units(&extents));
                    area.extend(extents);
                }
                Err(error) => return self.unallocate(&area, error),
            }
        }
        Ok(area)
    }

    /// Frees a block that was written at `birth` or later, whatever its count says.
    pub(crate) fn free_unshared(&self, placement: &Placement, birth: Txg) -> Result<()> {
        // The nodes of a dataset with `copies=3` pass for that too, which only keeps them pending for longer.
        let is_pool_metadata =
            !placement.is_record && placement.copy_count() == Contents::PoolMetadata.copies();
        let mut allocator = self.allocator();
        placement.extents.iter().try_for_each(|&extent| match birth >= self.first_txg {
            true => allocator.free_now(extent),
            false => allocator.free_block_later(extent, birth..self.first_txg, is_pool_metadata),
        })
    }
}

pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(256).all(|chunk| chunk.iter().fold(0, |bits, byte| bits | byte) == 0)
}
