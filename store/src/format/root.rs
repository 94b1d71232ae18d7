//! The root record, whose write is the commit, and its witness.

use super::ids::{Generation, Guid, Txg};
use super::label::{decode_framed, frame};
use super::pointer::Pointer;
use super::sharing::SharingRoot;
use super::spacemap::SpaceRoot;
use super::wire::{Decoded, wire_struct};

const ROOT_MAGIC: &[u8; 8] = b"CENOTE\0R";
const WITNESS_MAGIC: &[u8; 8] = b"CENOTE\0W";

wire_struct! {
    /// One committed state of the whole pool.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Root {
        pub pool: Guid,
        pub generation: Generation,
        /// The first txg that no committed reference or object bears.
        pub txg: Txg,
        /// The cap on each member's length, in bytes.
        pub size: Option<u64>,
        pub space: SpaceRoot,
        /// Set when a damaged node was removed, so that the blocks beneath it
        /// could be neither freed nor discounted.
        pub needs_recount: bool,
        pub catalog: Option<Pointer>,
        pub dead_lists: Option<Pointer>,
        pub sharing: SharingRoot,
    }
}

impl Root {
    /// `None` if the trees' roots lie in so many extents that the record overflows.
    pub(crate) fn to_unit(&self) -> Option<Vec<u8>> {
        frame(ROOT_MAGIC, self)
    }

    pub(crate) fn from_unit(unit: &[u8]) -> Decoded<Self> {
        decode_framed(ROOT_MAGIC, unit)
    }
}

wire_struct! {
    /// Written after a root's flush has succeeded, so it proves that root durable.
    /// It is never flushed itself, and losing it loses nothing.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Witness {
        pub pool: Guid,
        pub generation: Generation,
    }
}

impl Witness {
    pub(crate) fn to_unit(&self) -> Vec<u8> {
        frame(WITNESS_MAGIC, self).expect("a witness is far smaller than a unit")
    }

    pub(crate) fn from_unit(unit: &[u8]) -> Decoded<Self> {
        decode_framed(WITNESS_MAGIC, unit)
    }
}
