//! What the catalog holds of a `recrypt` that is under way.

use super::catalog::Encryption;
use super::ids::ObjectId;
use super::node::Key;
use super::wire::{wire_enum, wire_struct};

wire_enum! {
    /// Where the master key comes from.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) enum Rekey {
        /// It stays, and only the cipher changes.
        0 => Keep,
        /// It is the parent's.
        1 => Join,
        /// It is new, or there is none.
        2 => Fresh,
    }
}

wire_struct! {
    /// What a dataset is to become.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Goal {
        pub encryption: Option<Encryption>,
        pub rekey: Rekey,
        /// Whether `encryption` was given, and not inherited.
        pub is_local: bool,
        /// The `keylocation` of a new encryption root.
        pub location: Option<String>,
    }
}

wire_enum! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) enum Stage {
        /// The shadows are being built.
        0 => Converting,
        /// The shadows hold what is no longer wanted, and are to be destroyed.
        1 => Discarding,
        /// Their blocks are being freed, or readers may still reach them.
        2 => Releasing,
        /// They are free, and free space is being zeroed from this region on.
        3 => Zeroing { region: u64 },
    }
}

wire_struct! {
    /// A `recrypt` job. The catalog keeps it under the dataset that the command named.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Recrypt {
        /// The options of its command, or `None` once it is abandoned.
        pub options: Option<String>,
        pub goal: Goal,
        pub stage: Stage,
    }
}

wire_struct! {
    /// How far the job has come with one of its datasets.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Rebuild {
        /// The dataset that the command named, under which the job is kept.
        pub top: ObjectId,
        /// The shadow: the dataset without a parent in which this one is rebuilt.
        pub shadow: Option<ObjectId>,
        /// The last of the dataset's snapshots that has been converted. At first it is the
        /// dataset's origin, if any.
        pub done: Option<ObjectId>,
        /// Where the conversion of the next snapshot goes on. The items before this key are converted.
        pub resume: Key,
        /// True once names have collided in the shadow, so that a directory entry may
        /// not be at its name's hash.
        pub has_collisions: bool,
    }
}
