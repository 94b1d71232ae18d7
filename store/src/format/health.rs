//! The catalog items in which a scrub leaves its outcome. They hold no file name.

use super::ids::{Address, Checksum, Guid};
use super::node::Key;
use super::wire::wire_struct;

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
        /// That of the datasets that may have it. `None` for the pool's own blocks.
        pub lineage: Option<Guid>,
        /// A record's key, or the first that a node covers.
        pub key: Key,
        pub address: Address,
        pub checksum: Checksum,
        /// Whether its checksum holds, so that it may take a key to see the damage.
        pub has_checksum: bool,
    }
}
