//! The root record, whose write is the commit, and its commit marker.

use super::feature::Features;
use super::frame::{Rejected, frame, frame_with, unframe};
use super::ids::{Generation, Guid, Txg};
use super::members::{MemberEntry, is_valid_table};
use super::pointer::Pointer;
use super::sharing::SharingRoot;
use super::spacemap::SpaceRoot;
use super::wire::{Wire, wire_struct};

const ROOT_MAGIC: &[u8; 8] = b"CENOTE\0R";
const MARKER_MAGIC: &[u8; 8] = b"CENOTE\0W";
/// How many earlier roots a root keeps the fingerprints of, to recognise its ancestors.
const ANCESTORS: usize = 32;

wire_struct! {
    /// One committed state of the whole pool.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Root {
        pub pool: Guid,
        pub generation: Generation,
        /// The fingerprints of the roots before it, latest first.
        pub ancestors: Vec<[u8; 4]>,
        pub members: Vec<MemberEntry>,
        /// The next txg: every committed reference and object has an earlier one.
        pub txg: Txg,
        /// The cap on each member's length, in bytes.
        pub size: Option<u64>,
        pub space: SpaceRoot,
        /// Set when a damaged node was removed. The blocks beneath it could not be found, so they are still
        /// allocated and still charged to their dataset.
        pub needs_recount: bool,
        pub catalog: Option<Pointer>,
        pub dead_lists: Option<Pointer>,
        pub sharing: SharingRoot,
        /// The features that a build must know to write the pool. Those that it needs to
        /// read it are in the frame too.
        pub write_features: Features,
    }
    valid = |r| r.ancestors.len() <= ANCESTORS && is_valid_table(&r.members);
}

impl Root {
    fn fingerprint(&self) -> [u8; 4] {
        crc32fast::hash(&self.encode()).to_le_bytes()
    }

    /// The same state, as the next generation.
    pub(crate) fn successor(&self) -> Self {
        let ancestors =
            [self.fingerprint()].into_iter().chain(self.ancestors.iter().copied()).take(ANCESTORS);
        Self { generation: self.generation.next(), ancestors: ancestors.collect(), ..self.clone() }
    }

    /// Whether `older` is one of its last few ancestors.
    pub(crate) fn descends_from(&self, older: &Self) -> bool {
        let steps = self.generation.0.checked_sub(older.generation.0 + 1);
        steps.and_then(|steps| self.ancestors.get(usize::try_from(steps).ok()?)) == Some(&older.fingerprint())
    }

    pub(crate) fn entry(&self, member: Guid) -> Option<&MemberEntry> {
        self.members.iter().find(|entry| entry.member == member)
    }

    /// Whether this root lists `member` as current.
    pub(crate) fn counts_on(&self, member: Guid) -> bool {
        self.entry(member).is_some_and(MemberEntry::is_current)
    }

    /// `None` if the trees' roots lie in so many extents that the record overflows.
    pub(crate) fn to_unit(&self) -> Option<Vec<u8>> {
        frame_with(ROOT_MAGIC, &self.write_features.for_reading(), self, 1)
    }

    pub(crate) fn from_unit(unit: &[u8]) -> Result<Self, Rejected> {
        unframe(ROOT_MAGIC, unit)
    }
}

wire_struct! {
    /// Written after a root's flush has succeeded, so it proves that root durable.
    /// It is never flushed itself, and losing it loses nothing.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct CommitMarker {
        pub pool: Guid,
        pub generation: Generation,
    }
}

impl CommitMarker {
    pub(crate) fn to_unit(&self) -> Vec<u8> {
        frame(MARKER_MAGIC, self, 1).expect("a marker is far smaller than a unit")
    }

    pub(crate) fn from_unit(unit: &[u8]) -> Result<Self, Rejected> {
        unframe(MARKER_MAGIC, unit)
    }
}
