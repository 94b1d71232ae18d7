//! The messages with which a stream first describes its sender's datasets. `docs/stream.md` has their layout.

use super::ids::Guid;
use super::stream::SentProperty;
use super::wire::wire_struct;

wire_struct! {
    /// Opens a manifest.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Scope {
        /// The full name, in the sender's pool, of the dataset that was named to `send`.
        pub source: String,
        /// True if the manifest lists that dataset's descendants, and all snapshots. Otherwise it lists only what is sent.
        pub is_recursive: bool,
        pub has_properties: bool,
        /// The snapshot that the stream as a whole is an increment from.
        pub from: Option<Guid>,
    }
}

wire_struct! {
    /// The snapshot that a listed dataset is a clone of.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Origin {
        /// The position of its dataset in the manifest.
        pub dataset: u32,
        pub guid: Guid,
    }
}

wire_struct! {
    /// What a stream carries of a listed dataset.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Carried {
        /// As in [`Begin`](super::stream::Begin).
        pub path: String,
        /// Its newest snapshot in the stream.
        pub last: Guid,
        /// Set if the stream has a spare of its origin: the snapshot that the spare borrows records from.
        pub lender: Option<Guid>,
        pub properties: Vec<SentProperty>,
    }
}

wire_struct! {
    /// A dataset of the sender. Its snapshots follow it, oldest first.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct ListedDataset {
        pub guid: Guid,
        pub origin: Option<Origin>,
        /// `None` for one that the stream leaves out. Nothing but identities is told of that.
        pub carried: Option<Carried>,
    }
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct ListedSnapshot {
        pub guid: Guid,
        /// The part of its name after the `@`. It is empty if its dataset is left out.
        pub name: String,
        pub properties: Vec<SentProperty>,
        pub holds: Vec<String>,
    }
}
