//! What a pool remembers of its health: a scrub's outcome, and lost writes. None of it holds a file name.

use std::fmt;

use super::feature::{Feature, LOSSES};
use super::ids::{Address, Checksum, Guid, Ino, ObjectId};
use super::node::Key;
use super::root::Root;
use super::wire::{Wire, wire_enum, wire_struct};

/// The most losses that are listed. At up to 20 bytes each, they fit in a root beside a full set of members.
pub(crate) const MAX_LOSSES: usize = 32;

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct LastScrub {
        /// Seconds since the epoch.
        pub finished: i64,
        pub scanned_bytes: u64,
        pub repaired_bytes: u64,
        /// Damaged blocks that have no [`DamagedBlock`].
        pub unlisted_blocks: u64,
        pub decrypted: bool,
    }
}

wire_struct! {
    /// A block with no good copy.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct DamagedBlock {
        /// The lineage of the datasets that may have the block. `None` for the pool's own blocks.
        pub lineage: Option<Guid>,
        /// A record's key, or the first that a node covers.
        pub key: Key,
        pub address: Address,
        pub checksum: Checksum,
        /// True if the block's checksum is right, so that it may take a key to see the damage.
        pub has_checksum: bool,
    }
}

wire_enum! {
    /// Why writes that had been accepted were not kept.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[non_exhaustive]
    pub enum LossCause {
        /// A quota, the pool or the host's disk had no room for them.
        0 => NoSpace,
        /// They changed part of a record that was damaged.
        1 => DamagedRecord,
        /// They were in the intent log, in or after a damaged frame.
        2 => DamagedLog,
    }
}

impl fmt::Display for LossCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NoSpace => "out of space",
            Self::DamagedRecord => "damaged record",
            Self::DamagedLog => "damaged intent log",
        })
    }
}

wire_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct LossEntry {
        pub dataset: ObjectId,
        /// `None` if it is not known which files are affected.
        pub file: Option<Ino>,
        pub cause: LossCause,
    }
}

wire_struct! {
    /// The data of the [`LOSSES`] feature.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub(crate) struct LossList {
        pub entries: Vec<LossEntry>,
        /// Whether there were losses that the list had no room for.
        pub has_overflowed: bool,
    }
    valid = |list| list.entries.len() <= MAX_LOSSES;
}

impl LossList {
    /// The list in `root`. A malformed one still shows that something was lost.
    pub(crate) fn of(root: &Root) -> Self {
        let Some(feature) = root.write_features.all.iter().find(|feature| feature.name == LOSSES) else {
            return Self::default();
        };
        Self::decode(&feature.data).unwrap_or(Self { entries: Vec::new(), has_overflowed: true })
    }

    /// Replaces the list in `root`. An empty list removes the feature, so that older builds can write again.
    pub(crate) fn store_in(&self, root: &mut Root) {
        root.write_features.all.retain(|feature| feature.name != LOSSES);
        if *self != Self::default() {
            root.write_features.all.push(Feature { name: LOSSES.into(), data: self.encode().into() });
        }
    }
}
