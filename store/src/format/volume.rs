//! What the catalog and streams say of a volume, which is a dataset whose tree holds one file.

use super::inode::RECORD_BYTES;
use super::wire::wire_struct;

/// The name of that file, the volume's *image*, in the root directory.
pub(crate) const IMAGE_NAME: &str = "volume";
pub(crate) const MAX_VOLUME_BYTES: u64 = 1 << 60;

wire_struct! {
    /// The image's size and record size. Its inode is sealed, so they are repeated here for those who have no key.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct VolumeSize {
        pub bytes: u64,
        pub block_bytes: u32,
    }
    valid = |v| RECORD_BYTES.contains(&v.block_bytes)
        && v.block_bytes.is_power_of_two()
        && (1..=MAX_VOLUME_BYTES).contains(&v.bytes)
        && v.bytes.is_multiple_of(v.block_bytes.into());
}

wire_struct! {
    /// Space that is kept for what a dataset writes after its newest snapshot.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct RefReservation {
        pub bytes: u64,
        /// The allocated bytes that this snapshot references. With them, the dataset's record alone
        /// tells how much of the reservation is used.
        pub snapshot_bytes: u64,
    }
}
