//! Every byte layout, with encoding beside decoding. Nothing here does I/O.
//!
//! The layouts are frozen. An addition to any of them is a named [`feature`].
//!
//! Decoders treat their input as hostile: they bound every length and every
//! number that later code does arithmetic on, and return [`Malformed`].

pub(crate) mod absence;
pub(crate) mod bucket;
pub(crate) mod catalog;
mod cipher;
pub(crate) mod feature;
pub(crate) mod frame;
pub(crate) mod geometry;
pub(crate) mod group;
pub(crate) mod health;
pub(crate) mod ids;
pub(crate) mod inode;
pub(crate) mod label;
pub(crate) mod layout;
pub(crate) mod link;
pub(crate) mod log;
pub(crate) mod manifest;
pub(crate) mod members;
pub(crate) mod node;
pub(crate) mod pointer;
pub(crate) mod recrypt;
pub(crate) mod root;
pub(crate) mod sharing;
pub(crate) mod slot;
pub(crate) mod spacemap;
pub(crate) mod stream;
mod suite;
#[cfg(test)]
mod tests;
pub(crate) mod volume;
pub(crate) mod wire;

pub use cipher::Cipher;
pub(crate) use suite::{Mode, Suite};
pub(crate) use wire::{Malformed, Wire};

/// The version of the pool format that this build reads and writes.
pub(crate) const VERSION: u32 = 1;

/// The unit of allocation and of fixed structures, in bytes.
pub(crate) const UNIT: usize = 4096;

/// The number of units that hold `bytes`.
pub(crate) fn units_for(bytes: usize) -> u32 {
    bytes.div_ceil(UNIT) as u32
}

/// `bytes` rounded up to whole units.
pub(crate) fn padded(bytes: usize) -> usize {
    bytes.next_multiple_of(UNIT)
}

/// The size of `units` in bytes.
pub(crate) fn bytes_in(units: u64) -> u64 {
    units.saturating_mul(UNIT as u64)
}
