//! The items of the pool's own trees: the catalog and the dead lists.

use super::Suite;
use super::ids::{Address, Guid, KeyId, ListId, ObjectId, Txg};
use super::node::Key;
use super::pointer::{Local, Placement, Pointer, Usage};
use super::slot::MAX_WAITING;
use super::stream::{Position, Sealing};
use super::volume::{RefReservation, VolumeSize};
use super::wire::{wire_enum, wire_struct};

/// What a catalog item holds. Its key's object is a dataset or snapshot, or
/// [`POOL`]. A "named" item is a name and then its value, at a hash of the name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A [`Dataset`], at index 0.
    Dataset = 0,
    /// A [`Snapshot`], at index 0.
    Snapshot = 1,
    /// Named: a locally set property, and its value as text.
    Property = 2,
    /// Named: a child dataset's [`ObjectId`].
    Child = 3,
    /// Named: a snapshot's [`ObjectId`].
    SnapshotName = 4,
    /// Empty, at the id of each of a dataset's snapshots: their order.
    SnapshotOrder = 5,
    /// Named: a [`Bookmark`].
    Bookmark = 6,
    /// Named: a hold on a snapshot, and when it was placed.
    Hold = 7,
    /// Empty, at the id of each of a snapshot's clones.
    Clone = 8,
    /// Of the pool, named by key id: a [`Keyring`].
    Keyring = 9,
    /// Of the pool, in order: a [`Job`].
    Job = 10,
    /// Of the pool, by address: the [`Placement`] of key slots that await overwriting.
    Erasure = 11,
    /// Of the pool, in order: a [`HistoryEntry`].
    History = 12,
    /// Of the pool, by its id: a [`Partial`].
    Partial = 13,
    /// Of a [`Partial`], in order: a [`Piece`].
    Piece = 14,
    /// Of the pool, by its dataset's id: a [`Log`](super::log::Log).
    Log = 15,
    /// Of the pool, at index 0: a [`LastScrub`](super::health::LastScrub).
    Scrub = 16,
    /// Of the pool, in order: a [`DamagedBlock`](super::health::DamagedBlock).
    Damage = 17,
    /// Of a dataset, at index 0: a [`Recrypt`](super::recrypt::Recrypt).
    Recrypt = 18,
    /// Of a dataset, at index 0: a [`Rebuild`](super::recrypt::Rebuild).
    Rebuild = 19,
    /// Named: a [`ReceivedProperty`].
    ReceivedProperty = 20,
    /// Of the pool, and empty: at the id of each snapshot that is to be destroyed once nothing holds it.
    Deferred = 21,
    /// A hint, of a dataset, and empty at index 0: a receive has made the dataset, or has brought it properties.
    Replica = 128,
    /// A hint, of a dataset, at the id of an ancestor: the [`Txg`] up to which its snapshots were taken elsewhere.
    Arrival = 129,
}

/// The object that holds what belongs to no dataset.
pub(crate) const POOL: ObjectId = ObjectId(0);

impl Kind {
    /// The first key of this kind under `object`.
    pub(crate) fn of(self, object: ObjectId) -> Key {
        Key::new(object.0, self as u64, 0)
    }
}

wire_struct! {
    /// One version of a dataset's tree.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Version {
        pub root: Pointer,
        /// Binds the root to its key and cipher. Zero in a plain dataset.
        pub mac: [u8; 32],
        pub referenced: Usage,
    }
}

wire_struct! {
    /// How an encrypted dataset and its snapshots are sealed.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Encryption {
        pub key: KeyId,
        pub suite: Suite,
        /// Whether the cipher was asked for as `on`.
        pub is_default: bool,
        /// The encryption root. If that is gone or has another key, the dataset counts as its own root.
        pub root: ObjectId,
    }
}

impl Encryption {
    /// That of a dataset which holds a stream's blocks.
    pub(crate) fn sealed_as(sealing: &Sealing, root: ObjectId) -> Self {
        Self { key: sealing.slots.key, suite: sealing.suite, is_default: sealing.is_default, root }
    }
}

wire_struct! {
    /// The references that the previous snapshot has and its successor has not.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct DeadList {
        pub id: ListId,
        pub total: Usage,
    }
}

impl DeadList {
    pub(crate) fn new(begun: Txg) -> Self {
        Self { id: ListId(begun.0), total: Usage::default() }
    }
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Dataset {
        /// `None` for the pool's root dataset, and for the shadow in which `recrypt` rebuilds another.
        pub parent: Option<ObjectId>,
        /// The last component of its name.
        pub name: String,
        pub guid: Guid,
        /// Seconds since the epoch.
        pub created: i64,
        pub version: Version,
        pub encryption: Option<Encryption>,
        /// Whether `encryption` was given at creation, and not inherited.
        pub encryption_is_local: bool,
        /// Shared by the datasets whose stored blocks are interchangeable:
        /// clones and replicas.
        pub lineage: Guid,
        /// The snapshot that it is a clone of.
        pub origin: Option<ObjectId>,
        /// Its newest snapshot, else its origin.
        pub previous: Option<ObjectId>,
        pub dead: DeadList,
        /// Its references that were born after its origin.
        pub used_by_dataset: Usage,
        /// References born after its origin that only its snapshots have.
        pub used_by_snapshots: Usage,
        pub used_by_children: Usage,
        /// Bytes that descendants have reserved and not used.
        pub reserved_by_children: u64,
        pub quota: Option<u64>,
        pub refquota: Option<u64>,
        pub reservation: Option<u64>,
    }
    added {
        /// `None` for a file system.
        pub volume: Option<VolumeSize>,
        pub refreservation: Option<RefReservation>,
    }
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Snapshot {
        pub dataset: ObjectId,
        /// The part of its name after the `@`.
        pub name: String,
        pub guid: Guid,
        /// Seconds since the epoch.
        pub created: i64,
        pub version: Version,
        /// The snapshot before it, else its dataset's origin.
        pub previous: Option<ObjectId>,
        pub dead: DeadList,
        /// The bytes that destroying it alone would free.
        pub unique_bytes: u64,
        /// True for a snapshot that `recrypt` has taken to catch up with the dataset. It is
        /// neither listed nor sent.
        pub is_hidden: bool,
    }
    added {
        /// The size that its volume had.
        pub volume: Option<VolumeSize>,
    }
}

wire_struct! {
    /// What an incremental send needs to know of a snapshot that may be gone.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Bookmark {
        pub guid: Guid,
        pub txg: Txg,
        /// When the snapshot was created, in seconds since the epoch.
        pub created: i64,
    }
}

wire_enum! {
    /// Whether a received property counts.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) enum Standing {
        /// The value that the dataset or snapshot has is the received one.
        0 => InForce,
        /// The user has set or cleared the property, which outlasts later receives.
        1 => Overridden,
        /// The last receive did not put it in force, and the next one may.
        2 => Dormant,
    }
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct ReceivedProperty {
        /// `None` if the sender has cleared a property that is overridden here.
        pub value: Option<String>,
        pub standing: Standing,
    }
}

wire_enum! {
    /// What is known, without the key, of a pool's own slot set.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) enum Trust {
        /// It was made here.
        0 => Verified,
        /// It came in a stream.
        1 => Unverified,
        /// It came from a backup, and its slots are wanted even if they have been retired since.
        2 => Restored,
    }
}

wire_struct! {
    /// The pool's record of one master key.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Keyring {
        /// The datasets that use the key.
        pub datasets: u64,
        /// The block that holds its slot set.
        pub slots: Local,
        pub trust: Trust,
        /// Other sets, oldest first. Only an unlock can tell which are authentic.
        pub waiting: Vec<Local>,
    }
    valid = |k| k.waiting.len() <= MAX_WAITING;
}

wire_enum! {
    /// Reclaiming that outlasts the commit that asked for it.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) enum Job {
        /// Frees, and takes off the list, the references born after a txg.
        0 => TrimList { list: ListId, born_after: Txg },
        /// Takes every reference off the list, and frees none.
        1 => ForgetList { list: ListId },
        /// Moves every reference to another list.
        2 => MergeList { from: ListId, into: ListId },
        /// Frees a tree's references born after a txg. Those before `resume` are done.
        3 => FreeTree { root: Pointer, born_after: Txg, resume: Key },
        /// Removes a dataset that has left its parent, with its snapshots.
        4 => RemoveDataset { dataset: ObjectId },
    }
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct HistoryEntry {
        /// Seconds since the epoch.
        pub time: i64,
        pub command: String,
    }
}

wire_struct! {
    /// An item of the dead-list tree.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Dead {
        /// How many references with this birth and address the list holds.
        pub count: u32,
        /// The space that one of those references is charged.
        pub usage: Usage,
        pub placement: Placement,
    }
    valid = |d| d.count > 0;
}

impl Dead {
    pub(crate) fn key(list: ListId, birth: Txg, address: Address) -> Key {
        Key::new(list.0, birth.0, address.0)
    }

    /// The space that all of its references are charged.
    pub(crate) fn total(&self) -> Usage {
        let times = |bytes: u64| bytes.saturating_mul(self.count.into());
        Usage {
            allocated: times(self.usage.allocated),
            logical: times(self.usage.logical),
            stored: times(self.usage.stored),
        }
    }
}

wire_struct! {
    /// How much of a snapshot a receive has stored.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Received {
        /// Records and nodes.
        pub blocks: u64,
        pub allocated_bytes: u64,
        /// The space that is charged for the blocks whose parent node has arrived.
        pub adopted: Usage,
    }
    valid = |r| r.blocks < 1 << 60;
}

wire_struct! {
    /// A receive that has committed blocks, and not yet its snapshot.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Partial {
        pub id: ObjectId,
        /// Its target, if it can be resumed.
        pub dataset: Option<ObjectId>,
        /// True if the target is an empty dataset that was made only to hold the name.
        pub is_placeholder: bool,
        /// The snapshot that the stream is an increment from. Blocks born by then belong to
        /// that, not to the receive.
        pub base: Option<ObjectId>,
        /// The position at which the first stream of this receive began.
        pub start: Position,
        pub received: Received,
    }
}

impl Partial {
    /// Whether it has received nothing, and only keeps a placeholder from being used until its stream comes.
    pub(crate) fn is_awaiting(&self) -> bool {
        self.start.source.is_empty()
    }

    pub(crate) fn position(&self) -> Position {
        Position { blocks: self.received.blocks, ..self.start.clone() }
    }
}

wire_enum! {
    /// A received block whose parent is yet to come.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) enum Piece {
        0 => Record { local: Local },
        /// `first` and `last` are the least and the greatest key beneath it.
        1 => Node { pointer: Pointer, level: u32, first: Key, last: Key },
    }
}
