//! Block pointers, and the space that they account for.

use std::ops::{Add, AddAssign, Sub, SubAssign};

use smallvec::SmallVec;

use super::ids::{Address, Checksum, Salt, Txg};
use super::wire::{Decoded, Wire, ensure, wire_enum, wire_struct};
use super::{bytes_in, units_for};

/// The most bytes that a record, or a node's values, hold before compression.
pub(crate) const MAX_LOGICAL_BYTES: usize = 1 << 20;
/// The most bytes that one copy of a block takes.
pub(crate) const MAX_BLOCK_BYTES: usize = 4 << 20;
const MAX_COPIES: u32 = 3;
/// Added to the encoded length of a record that has several copies.
const COPIED_RECORD: u32 = 1 << 23;

/// How many times a block is stored, from 1 to 3. It is the value of the `copies` property.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Copies(u8);

impl Copies {
    pub(crate) const ONE: Self = Self(1);
    pub(crate) const TWO: Self = Self(2);
    pub(crate) const THREE: Self = Self(3);
    pub(crate) const ALL: [Self; 3] = [Self::ONE, Self::TWO, Self::THREE];

    pub(crate) fn parse(value: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|copies| value == copies.0.to_string())
    }

    pub(crate) fn count(self) -> usize {
        self.0.into()
    }

    /// What `bytes` take in all copies.
    pub(crate) fn of(self, bytes: u64) -> u64 {
        bytes.saturating_mul(self.0.into())
    }

    /// What one copy takes, of `bytes` in all.
    pub(crate) fn each(self, bytes: u64) -> u64 {
        bytes / u64::from(self.0)
    }

    /// The most copies, up to these, for which `fits` holds, or else one.
    pub(crate) fn most_that(self, mut fits: impl FnMut(Self) -> bool) -> Self {
        Self::ALL.into_iter().rev().find(|&copies| copies <= self && fits(copies)).unwrap_or(Self::ONE)
    }
}

impl Default for Copies {
    fn default() -> Self {
        Self::ONE
    }
}

wire_enum! {
    /// How a payload is compressed.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) enum Codec {
        0 => None,
        1 => Lz4,
        2 => Zstd,
    }
}

wire_struct! {
    /// The half of a pointer that the parent authenticates and that travels in a stream.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Portable {
        pub codec: Codec,
        /// The payload's length before compression.
        pub logical_bytes: u32,
        /// The payload's length as stored. Sealing does not change it.
        pub payload_bytes: u32,
        /// Zero in a plain dataset, as is the nonce.
        pub salt: Salt,
        pub nonce: [u8; 12],
        /// The cipher's tag; in a plain dataset, a checksum of what the cipher would cover.
        pub tag: [u8; 16],
    }
    valid = |p| p.logical_bytes as usize <= MAX_LOGICAL_BYTES
        && p.payload_bytes <= p.logical_bytes
        && (p.codec != Codec::None || p.payload_bytes == p.logical_bytes);
}

wire_struct! {
    /// A run of units that holds part or all of one copy of a block.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Extent {
        pub address: Address,
        /// Units of content. Parity, where the layout has it, comes on top.
        pub units: u32,
    }
    valid = |e| (1..=units_for(MAX_BLOCK_BYTES)).contains(&e.units);
}

pub(crate) type Extents = SmallVec<[Extent; 2]>;

/// Where the copies of a block lie. A copy is one extent, or several where
/// free space was fragmented.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    /// The length of one copy, without padding.
    pub bytes: u32,
    /// The first copy's extents, then the second's.
    pub extents: Extents,
    /// Whether it is a record, and so may be shared. Every other kind of block has several copies.
    pub is_record: bool,
}

impl Placement {
    pub(crate) fn copy_count(&self) -> Copies {
        Copies(self.copies().count() as u8)
    }

    /// The extents of each copy in turn.
    pub(crate) fn copies(&self) -> impl Iterator<Item = &[Extent]> {
        let units = units_for(self.bytes as usize);
        let mut filled = 0;
        self.extents.split_inclusive(move |extent| {
            filled += extent.units;
            filled % units == 0
        })
    }

    /// The first address, which identifies the block while it is allocated.
    pub(crate) fn address(&self) -> Address {
        self.extents[0].address
    }

    /// Bytes taken by all copies, parity aside.
    pub(crate) fn allocated_bytes(&self) -> u64 {
        bytes_in(self.extents.iter().map(|e| u64::from(e.units)).sum())
    }
}

impl Wire for Placement {
    fn put(&self, out: &mut Vec<u8>) {
        let is_marked = self.is_record && self.copy_count() > Copies::ONE;
        (self.bytes + if is_marked { COPIED_RECORD } else { 0 }).put(out);
        (self.extents.len() as u32).put(out);
        self.extents.iter().for_each(|extent| extent.put(out));
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        let (length, count) = (u32::take(input)?, u32::take(input)?);
        let (bytes, is_marked) = (length & !COPIED_RECORD, length & COPIED_RECORD != 0);
        ensure((1..=MAX_BLOCK_BYTES).contains(&(bytes as usize)), "block size")?;
        let units = units_for(bytes as usize);
        let (mut extents, mut filled) = (Extents::new(), 0);
        for _ in 0..count {
            let extent = Extent::take(input)?;
            let fits = filled % units + extent.units <= units;
            filled += extent.units;
            ensure(fits && filled <= MAX_COPIES * units, "extents")?;
            extents.push(extent);
        }
        ensure(filled > 0 && filled % units == 0 && !(is_marked && filled == units), "extents")?;
        Ok(Self { bytes, extents, is_record: is_marked || filled == units })
    }
}

wire_struct! {
    /// The half of a pointer that only means something in this pool.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Local {
        /// When this reference, not the block, was made.
        pub birth: Txg,
        pub checksum: Checksum,
        pub placement: Placement,
    }
}

wire_struct! {
    /// A reference to a record or a node.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Pointer {
        pub portable: Portable,
        pub local: Local,
    }
    valid = |p| p.portable.payload_bytes <= p.local.placement.bytes;
}

/// What tells one block's contents from all others. It includes the tag, so a hit in a cache is as authentic
/// as a read. It includes the codec, since equal stored bytes may expand differently.
pub(crate) type Identity = (Checksum, [u8; 16], u8, u32);

impl Pointer {
    pub(crate) fn identity(&self) -> Identity {
        (self.local.checksum, self.portable.tag, self.portable.codec as u8, self.portable.logical_bytes)
    }

    pub(crate) fn birth(&self) -> Txg {
        self.local.birth
    }

    /// The space that a dataset is charged for this reference.
    pub(crate) fn usage(&self) -> Usage {
        let placement = &self.local.placement;
        let saved = self.portable.logical_bytes - self.portable.payload_bytes;
        let logical = u64::from(placement.bytes) + u64::from(saved);
        let stored = logical.min(bytes_in(units_for(placement.bytes as usize).into()));
        Usage { allocated: placement.allocated_bytes(), logical, stored }
    }
}

wire_struct! {
    /// The space that a set of references takes, in bytes.
    ///
    /// Arithmetic saturates: the totals come from disk, and a wrong one is for
    /// `pool check` to report.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Usage {
        /// Whole units, in all copies.
        pub allocated: u64,
        /// One copy, before compression.
        pub logical: u64,
        /// One copy, after compression, which saves only whole units.
        pub stored: u64,
    }
}

impl Usage {
    fn zip(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            allocated: combine(self.allocated, other.allocated),
            logical: combine(self.logical, other.logical),
            stored: combine(self.stored, other.stored),
        }
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Usage {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}
