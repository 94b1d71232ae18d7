//! What a host keeps of a pool in a bucket: the state in its link, and the tables in its cache.

use super::bucket::{Head, IMAGE_UNITS};
use super::frame::{Rejected, frame, frame_unpadded, unframe};
use super::ids::{Guid, Serial};
use super::wire::{wire_enum, wire_struct};
use super::{UNIT, padded};

const STATE_MAGIC: &[u8; 8] = b"CENOTE\0Y";
const CACHE_MAGIC: &[u8; 8] = b"CENOTE\0C";

/// The first bytes of a link.
pub(crate) const LINK_MAGIC: &[u8] = b"cenote: this file links a host to a pool in a bucket\n";

wire_struct! {
    /// How a host reaches a pool. It holds no secret.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Settings {
        pub url: String,
        pub endpoint: Option<String>,
        pub region: Option<String>,
        /// The `credentials` property.
        pub credentials: String,
        /// The path of the bucket key.
        pub key_file: Option<Box<[u8]>>,
        pub cache_directory: Box<[u8]>,
        pub cache_bytes: u64,
    }
}

wire_enum! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) enum Role {
        0 => Owner,
        /// It only reads, and follows the owner's heads.
        1 => Follower,
        /// It was the owner until another host took the pool.
        2 => Fenced { by: Option<String> },
        /// The link only remembers the newest head that the host has seen.
        3 => Exported,
    }
}

wire_struct! {
    /// Says that the cache may hold changes which the bucket lacks.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Work {
        /// The handle that has them listed in memory.
        pub handle: Guid,
        /// All that was written before this time has been published. Seconds since the Unix epoch.
        pub since: i64,
    }
}

wire_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct UnitRange {
        pub start: u64,
        pub end: u64,
    }
    valid = |r| r.start < r.end && r.end <= IMAGE_UNITS;
}

wire_struct! {
    /// Repacking that is due, and that no head records yet.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Erasures {
        /// The segments that hold the earlier contents of these units must go.
        pub units: Vec<UnitRange>,
        /// So must all segments that are less full than this.
        pub below: u32,
    }
}

impl Erasures {
    pub(crate) fn add(&mut self, other: &Self) {
        self.units.extend(&other.units);
        self.below = self.below.max(other.below);
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct LinkState {
        pub settings: Settings,
        pub role: Role,
        /// Names the cache's directory. It changes whenever the cache is begun afresh.
        pub cache: Guid,
        /// The newest head that this host has seen. Its serial is 0 until a new pool has been published.
        pub head: Head,
        /// The [`Head::attempt`] of each successor of `head` that this host may have sent.
        pub attempts: Vec<Guid>,
        pub work: Option<Work>,
        pub erasures: Erasures,
        /// Set while the map may list units that the pool's space map counts as free.
        pub needs_free_space: bool,
        /// When the bucket was last searched for objects that no head reaches. `None` if that is due.
        pub swept: Option<i64>,
        /// What the next head is to say.
        pub syncs_to_bucket: bool,
        /// Why the writer's requests are failing.
        pub trouble: Option<String>,
    }
}

impl LinkState {
    /// The bytes before the frame in a slot: the revision and the frame's length.
    pub(crate) const PREFIX_BYTES: usize = 12;

    /// The whole units that a slot of the link starts with.
    pub(crate) fn to_slot(&self, revision: u64) -> Vec<u8> {
        let frame = frame_unpadded(STATE_MAGIC, &Revised { revision, state: self.clone() });
        let mut slot = [&revision.to_le_bytes()[..], &(frame.len() as u32).to_le_bytes(), &frame].concat();
        slot.resize(padded(slot.len()), 0);
        slot
    }

    /// The revision and the length that the first unit of a slot claims.
    pub(crate) fn peek(unit: &[u8; UNIT]) -> (u64, usize) {
        let length = u32::from_le_bytes(std::array::from_fn(|at| unit[8 + at]));
        (u64::from_le_bytes(std::array::from_fn(|at| unit[at])), Self::PREFIX_BYTES + length as usize)
    }

    /// The revision and the state in a slot, which has been cut to its length.
    pub(crate) fn from_slot(slot: &[u8]) -> Result<(u64, Self), Rejected> {
        unframe(STATE_MAGIC, &slot[Self::PREFIX_BYTES..]).map(|it: Revised| (it.revision, it.state))
    }
}

wire_struct! {
    struct Revised {
        revision: u64,
        state: LinkState,
    }
    valid = |r| r.revision < 1 << 60;
}

/// The first unit of a cache, which names the newest head that the cache agrees with.
pub(crate) fn cache_header(serial: Serial) -> Vec<u8> {
    frame(CACHE_MAGIC, &serial, 1).expect("a number is far smaller than a unit")
}

pub(crate) fn serial_in_cache_header(unit: &[u8]) -> Option<Serial> {
    unframe(CACHE_MAGIC, unit).ok()
}

/// The units of the image that one table describes.
pub(crate) const TABLE_UNITS: u64 = 510;

/// A checksum of one unit's contents, in 56 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct UnitSum(u64);

impl UnitSum {
    pub(crate) fn of(unit: &[u8]) -> Self {
        Self(twox_hash::XxHash3_64::oneshot(unit) >> 8)
    }
}

/// What a cache holds of one unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cached {
    Absent,
    /// The same as the bucket has.
    Clean(UnitSum),
    /// Something that the bucket lacks.
    Dirty(UnitSum),
    /// Part of an intent log that the bucket lacks. It has no checksum, so that `fsync` need not rewrite the table.
    Logged,
}

impl Cached {
    fn to_number(self) -> u64 {
        match self {
            Self::Absent => 0,
            Self::Clean(sum) => sum.0 << 8 | 1,
            Self::Dirty(sum) => sum.0 << 8 | 2,
            Self::Logged => 3,
        }
    }

    fn from_number(number: u64) -> Self {
        match (number as u8, UnitSum(number >> 8)) {
            (1, sum) => Self::Clean(sum),
            (2, sum) => Self::Dirty(sum),
            (3, _) => Self::Logged,

            _ => Self::Absent,
        }
    }

    pub(crate) fn is_unpublished(self) -> bool {
        matches!(self, Self::Dirty(_) | Self::Logged)
    }
}

/// One unit of a cache that describes [`TABLE_UNITS`] others: a checksum, a revision, and a number for each.
#[derive(Clone)]
pub(crate) struct Table([u8; UNIT]);

impl Table {
    pub(crate) const EMPTY: Self = Self([0; UNIT]);

    fn word(&self, at: usize) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[at])
    }

    fn set_word(&mut self, at: usize, word: u64) {
        self.0.as_chunks_mut().0[at] = word.to_le_bytes();
    }

    fn checksum(&self, number: u64) -> u64 {
        twox_hash::XxHash3_64::oneshot(&self.0[8..]) ^ number
    }

    /// `None` unless `unit` is a whole table with this `number`.
    pub(crate) fn from_unit(number: u64, unit: &[u8; UNIT]) -> Option<Self> {
        Some(Self(*unit)).filter(|table| table.word(0) == table.checksum(number))
    }

    /// Moves on to the next revision, and returns the unit to store.
    pub(crate) fn revise(&mut self, number: u64) -> &[u8] {
        self.set_word(1, self.revision().wrapping_add(1));
        self.set_word(0, self.checksum(number));
        &self.0
    }

    pub(crate) fn revision(&self) -> u64 {
        self.word(1)
    }

    /// `unit` is a position in the image.
    pub(crate) fn get(&self, unit: u64) -> Cached {
        Cached::from_number(self.word(2 + (unit % TABLE_UNITS) as usize))
    }

    pub(crate) fn set(&mut self, unit: u64, cached: Cached) {
        self.set_word(2 + (unit % TABLE_UNITS) as usize, cached.to_number());
    }
}
