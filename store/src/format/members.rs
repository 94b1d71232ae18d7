//! The table of members in a root, and the notes that are kept about them.

use super::frame::{Rejected, frame, unframe};
use super::geometry::NOTES_UNITS;
use super::ids::{Generation, Guid, Txg};
use super::layout::MAX_MEMBERS;
use super::wire::wire_struct;

const NOTES_MAGIC: &[u8; 8] = b"CENOTE\0N";
/// The table has room for a full set of members, and for the replacement of one.
pub(crate) const MAX_ENTRIES: usize = MAX_MEMBERS + 1;
/// The longest path that is noted. At this length, a path for every member still fits in the notes.
pub(crate) const MAX_NOTED_PATH_BYTES: usize = 900;

wire_struct! {
    /// A member's place in the pool.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct MemberEntry {
        pub member: Guid,
        pub column: u32,
        /// A block device's size, which the pool must not outgrow while it is away.
        pub fixed_length: Option<u64>,
        /// The generation of the root that last made the member stale, or current.
        pub since: Generation,
        /// Set while it is stale: it may lack the blocks born in this txg or later.
        /// Otherwise it is current, and was given all that the root reaches.
        pub lacks_from: Option<Txg>,
        /// The member that is to leave once this one is current.
        pub replaces: Option<Guid>,
    }
}

impl MemberEntry {
    /// The entry of a member that the pool is created with.
    pub(crate) fn founding(member: Guid, column: u32, fixed_length: Option<u64>) -> Self {
        Self { member, column, fixed_length, since: Generation(0), lacks_from: None, replaces: None }
    }

    pub(crate) fn is_current(&self) -> bool {
        self.lacks_from.is_none()
    }
}

/// Whether a root may hold this table.
pub(super) fn is_valid_table(entries: &[MemberEntry]) -> bool {
    let is_unique =
        |(at, entry): (usize, &MemberEntry)| entries[..at].iter().all(|other| other.member != entry.member);
    (1..=MAX_ENTRIES).contains(&entries.len()) && entries.iter().enumerate().all(is_unique)
}

wire_struct! {
    /// How many errors a member has had.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[non_exhaustive]
    pub struct ErrorCounts {
        /// Reads that failed.
        pub read: u64,
        /// Writes and flushes that failed.
        pub write: u64,
        /// Reads that returned other bytes than were written.
        pub checksum: u64,
    }
}

impl ErrorCounts {
    /// Whether all three are zero.
    pub fn is_zero(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            read: self.read.saturating_add(other.read),
            write: self.write.saturating_add(other.write),
            checksum: self.checksum.saturating_add(other.checksum),
        }
    }
}

wire_struct! {
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Note {
        pub member: Guid,
        /// The path at which the member was last seen, or empty.
        pub path: Box<[u8]>,
        pub errors: ErrorCounts,
    }
}

wire_struct! {
    /// What is worth knowing about the members, and safe to lose. It is outside
    /// the root, so that a reader can update it without a commit.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Notes {
        pub pool: Guid,
        /// Each member has a copy of the notes, and the one with the highest revision is used.
        pub revision: Generation,
        pub members: Vec<Note>,
    }
    valid = |n| n.members.len() <= MAX_ENTRIES
        && n.members.iter().all(|note| note.path.len() <= MAX_NOTED_PATH_BYTES);
}

impl Notes {
    pub(crate) fn of(&self, member: Guid) -> Note {
        let found = self.members.iter().find(|note| note.member == member);
        found.cloned().unwrap_or(Note { member, ..Note::default() })
    }

    pub(crate) fn to_units(&self) -> Vec<u8> {
        frame(NOTES_MAGIC, self, NOTES_UNITS).expect("their number and lengths are bounded")
    }

    pub(crate) fn from_units(units: &[u8]) -> Result<Self, Rejected> {
        unframe(NOTES_MAGIC, units)
    }
}
