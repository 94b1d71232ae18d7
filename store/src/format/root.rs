//! The root record, whose write is the commit, and its commit marker.

use super::feature::{Features, GROUPS};
use super::frame::{Rejected, frame, frame_with, unframe};
use super::geometry::Geometry;
use super::group::{AddedGroup, MAX_GROUPS};
use super::ids::{Generation, Guid, Txg};
use super::members::{MemberEntry, is_valid_table};
use super::pointer::Pointer;
use super::sharing::SharingRoot;
use super::spacemap::SpaceRoot;
use super::wire::{Decoded, Wire, ensure, wire_struct};

const ROOT_MAGIC: &[u8; 8] = b"CENOTE\0R";
const MARKER_MAGIC: &[u8; 8] = b"CENOTE\0W";
/// How many earlier roots a root keeps the fingerprints of, to recognise its ancestors.
const ANCESTORS: usize = 32;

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
    /// The space map of the first group.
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
    /// The groups after the first. They are encoded only with the feature [`GROUPS`].
    pub added_groups: Vec<AddedGroup>,
}

fn has_groups(features: &Features) -> bool {
    features.all.iter().any(|feature| feature.name == GROUPS)
}

impl Wire for Root {
    fn put(&self, out: &mut Vec<u8>) {
        self.pool.put(out);
        self.generation.put(out);
        self.ancestors.put(out);
        self.members.put(out);
        self.txg.put(out);
        self.size.put(out);
        self.space.put(out);
        self.needs_recount.put(out);
        self.catalog.put(out);
        self.dead_lists.put(out);
        self.sharing.put(out);
        self.write_features.put(out);
        if has_groups(&self.write_features) {
            self.added_groups.put(out);
        }
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        let mut root = Self {
            pool: Wire::take(input)?,
            generation: Wire::take(input)?,
            ancestors: Wire::take(input)?,
            members: Wire::take(input)?,
            txg: Wire::take(input)?,
            size: Wire::take(input)?,
            space: Wire::take(input)?,
            needs_recount: Wire::take(input)?,
            catalog: Wire::take(input)?,
            dead_lists: Wire::take(input)?,
            sharing: Wire::take(input)?,
            write_features: Wire::take(input)?,
            added_groups: Vec::new(),
        };
        if has_groups(&root.write_features) {
            root.added_groups = Wire::take(input)?;
        }
        ensure(root.ancestors.len() <= ANCESTORS && is_valid_table(&root.members), "Root")?;
        ensure(root.added_groups.len() < MAX_GROUPS, "groups").map(|()| root)
    }
}

impl Root {
    /// The space map of each group.
    pub(crate) fn spaces(&self) -> impl Iterator<Item = &SpaceRoot> {
        [&self.space].into_iter().chain(self.added_groups.iter().map(|group| &group.space))
    }

    pub(crate) fn spaces_mut(&mut self) -> impl Iterator<Item = &mut SpaceRoot> {
        [&mut self.space].into_iter().chain(self.added_groups.iter_mut().map(|group| &mut group.space))
    }

    pub(crate) fn add_group(&mut self, geometry: Geometry, space: SpaceRoot) {
        self.write_features.add(GROUPS);
        self.added_groups.push(AddedGroup { geometry, space });
    }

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
