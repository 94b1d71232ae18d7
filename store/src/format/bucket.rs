//! The objects that hold a pool in a bucket: the head, the pages of the map, and the names of segments.
//!
//! Together they describe an *image*, which has the layout of a member. Positions in it count units.

use std::fmt;
use std::ops::Range;

use super::UNIT;
use super::frame::{Rejected, frame_unpadded, unframe};
use super::ids::{Guid, Serial};
use super::wire::{wire_enum, wire_struct};

const HEAD_MAGIC: &[u8; 8] = b"CENOTE\0H";
const ENVELOPE_MAGIC: &[u8; 8] = b"CENOTE\0B";

/// The length of every image: 1 PiB, which is what a space map can cover.
pub(crate) const IMAGE_UNITS: u64 = 1 << 38;
/// Objects are checked, and sealed, in chunks of this many units. Each chunk is followed by its tag.
pub(crate) const CHUNK_UNITS: u64 = 16;
/// 16 bytes that check the chunk, and 12 for the nonce of a sealed one.
pub(crate) const TAG_BYTES: usize = 28;
pub(crate) const CHUNK_BYTES: usize = CHUNK_UNITS as usize * UNIT;
pub(crate) const STORED_CHUNK_BYTES: usize = CHUNK_BYTES + TAG_BYTES;
/// The most units in a segment.
pub(crate) const SEGMENT_UNITS: u64 = 2048;
/// The part of the image that one leaf of extents covers: 256 MiB.
pub(crate) const LEAF_UNITS: u64 = 1 << 16;
/// The segment numbers that one leaf of the segment table covers.
pub(crate) const LEAF_SEGMENTS: u64 = 1024;
/// The leaves that one index page covers.
pub(crate) const INDEX_LEAVES: u64 = 2048;
/// No page or head is longer.
pub(crate) const MAX_PAGE_BYTES: u64 = 16 << 20;
/// The fullness of a segment that has no dead units.
pub(crate) const FULL: u32 = 1000;

wire_struct! {
    /// Names a segment or a page. The salt is random, so no name is ever used for other contents.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub(crate) struct ObjectName {
        /// The head that it was written for.
        pub serial: Serial,
        /// A segment's place in the segment table. Pages have none.
        pub segment: Option<u64>,
        pub salt: [u8; 16],
    }
    valid = |n| n.segment < Some(1 << 60);
}

impl ObjectName {
    /// The folders, beneath a pool's prefix, that segments and pages are in.
    pub(crate) const FOLDERS: [&str; 2] = ["data", "map"];

    /// Takes only what [`fmt::Display`] writes.
    pub(crate) fn parse(key: &str) -> Option<Self> {
        let mut parts = key.split_once('/')?.1.rsplit('-');
        let salt = u128::from_str_radix(parts.next()?, 16).ok()?.to_be_bytes();
        let serial = Serial(u64::from_str_radix(parts.next()?, 16).ok()?);
        let segment = parts.next().and_then(|number| u64::from_str_radix(number, 16).ok());
        Some(Self { serial, segment, salt }).filter(|name| name.to_string() == key)
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.segment {
            Some(number) => write!(f, "{}/{number:012x}-", Self::FOLDERS[0]),
            None => write!(f, "{}/", Self::FOLDERS[1]),
        }?;
        write!(f, "{:012x}-{:032x}", self.serial.0, u128::from_be_bytes(self.salt))
    }
}

wire_struct! {
    /// A page, as its parent holds it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Child {
        /// The number of the leaf or of the index page.
        pub key: u64,
        pub name: ObjectName,
        pub bytes: u32,
        /// The least [`Segment::fullness`] beneath it, or [`FULL`] above extents.
        pub emptiest: u32,
    }
    valid = |c| c.key < 1 << 50;
}

fn ascend(children: &[Child]) -> bool {
    children.is_sorted_by(|a, b| a.key < b.key)
}

wire_struct! {
    /// Consecutive units of the image that are consecutive in one segment.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct MapExtent {
        /// Counted from the start of its leaf.
        pub first: u32,
        pub units: u32,
        /// A position in the leaf's list of segments.
        pub segment: u32,
        /// Its first unit in that segment.
        pub offset: u32,
    }
    valid = |e| e.units > 0
        && e.range().end <= LEAF_UNITS
        && u64::from(e.offset) + u64::from(e.units) <= SEGMENT_UNITS;
}

impl MapExtent {
    pub(crate) fn range(&self) -> Range<u64> {
        self.first.into()..u64::from(self.first) + u64::from(self.units)
    }
}

wire_struct! {
    /// Where one part of the image is stored. A unit that it does not list holds zeros.
    #[derive(Debug, Default, PartialEq, Eq)]
    pub(crate) struct Extents {
        pub segments: Vec<ObjectName>,
        pub extents: Vec<MapExtent>,
    }
    valid = |l| l.extents.is_sorted_by(|a, b| a.range().end <= b.range().start)
        && l.extents.iter().all(|extent| (extent.segment as usize) < l.segments.len())
        && l.segments.iter().all(|name| name.segment.is_some());
}

wire_struct! {
    /// A row of the segment table.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Segment {
        pub name: ObjectName,
        pub units: u32,
        /// How many of them the map still refers to.
        pub live: u32,
        /// The leaves that referred to it when it was new.
        pub leaves: Vec<u64>,
        /// Set once repacking has failed to read it. Only an erasure tries again.
        pub is_damaged: bool,
    }
    valid = |s| s.name.segment.is_some()
        && (1..=s.units).contains(&s.live)
        && u64::from(s.units) <= SEGMENT_UNITS
        && s.leaves.iter().all(|&leaf| leaf < IMAGE_UNITS / LEAF_UNITS);
}

impl Segment {
    pub(crate) fn number(&self) -> u64 {
        self.name.segment.unwrap_or_default()
    }

    /// Its live part, in thousandths. A damaged segment counts as nearly full.
    pub(crate) fn fullness(&self) -> u32 {
        (self.live * FULL / self.units).max(if self.is_damaged { FULL - 1 } else { 0 })
    }
}

wire_struct! {
    #[derive(Debug, PartialEq, Eq)]
    pub(crate) struct Index {
        pub leaves: Vec<Child>,
    }
    valid = |i| ascend(&i.leaves);
}

wire_enum! {
    #[derive(Debug, PartialEq, Eq)]
    pub(crate) enum Page {
        0 => Index { index: Index },
        1 => Extents { leaf: Extents },
        2 => Segments { rows: Vec<Segment> },
    }
}

wire_struct! {
    /// An object that the map no longer reaches, and that is kept a while for readers on other hosts.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Retired {
        pub name: ObjectName,
        pub bytes: u32,
        /// Seconds since the Unix epoch.
        pub time: i64,
    }
}

wire_struct! {
    /// Repacking that an erasure or a trim has asked for. Until it is done, no retired object is kept.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Chore {
        /// Segments of this head and earlier ones are repacked if they are less full than `below`.
        pub through: Serial,
        pub below: u32,
        /// These segments are repacked however full they are.
        pub segments: Vec<u64>,
    }
}

wire_struct! {
    /// The one object that is overwritten. Replacing it publishes a new state of the image.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Head {
        /// Tells the pool from any other that the prefix has held.
        pub bucket_pool: Guid,
        pub name: String,
        pub serial: Serial,
        /// Random, so that a writer who has had no reply can tell whether this head is its own.
        pub attempt: Guid,
        /// The name of the host that has imported the pool for writing.
        pub owner: Option<String>,
        /// Whether `fsync` waits for the bucket.
        pub syncs_to_bucket: bool,
        /// The index pages above the leaves of extents.
        pub extents: Vec<Child>,
        /// The index pages above the leaves of the segment table.
        pub segments: Vec<Child>,
        pub next_segment: u64,
        /// No unit from this one on has ever been stored.
        pub end: u64,
        /// The units of all segments in the table.
        pub stored_units: u64,
        pub live_units: u64,
        /// Oldest first.
        pub retired: Vec<Retired>,
        pub chore: Option<Chore>,
    }
    valid = |h| ascend(&h.extents)
        && ascend(&h.segments)
        && h.end <= IMAGE_UNITS
        && h.next_segment < 1 << 59
        && h.live_units <= h.stored_units
        && h.stored_units < 1 << 48;
}

impl Head {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        frame_unpadded(HEAD_MAGIC, self)
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self, Rejected> {
        unframe(HEAD_MAGIC, bytes)
    }
}

wire_struct! {
    /// The head as it is stored. Its own fields are in clear.
    #[derive(Debug, PartialEq, Eq)]
    pub(crate) struct HeadEnvelope {
        /// Whether the pool's objects are sealed under a bucket key.
        pub is_keyed: bool,
        pub salt: [u8; 16],
        pub chunks: Box<[u8]>,
    }
}

impl HeadEnvelope {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        frame_unpadded(ENVELOPE_MAGIC, self)
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self, Rejected> {
        unframe(ENVELOPE_MAGIC, bytes)
    }
}
