//! The allocator.
//!
//! A unit is free, used, or pending: freed by some commit, and perhaps still
//! reachable from the fallback root or from a root that a reader has pinned.
//! Saving the map never allocates, so a full pool can always record a free.

mod allocator;
mod frees;
mod group;
mod holes;
mod pages;
mod spread;
mod sweep;
#[cfg(test)]
mod tests;

pub(crate) use allocator::Allocator;
pub(crate) use frees::{Free, MAX_FREES};
#[cfg(test)]
pub(crate) use group::REUSES_EARLY;
pub(crate) use group::{Priority, Stream};
pub(crate) use holes::Freed;
pub(crate) use sweep::Reachable;
