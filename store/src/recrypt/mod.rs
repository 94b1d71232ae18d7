//! Re-encrypting datasets, with their snapshots, while they are in use.
//!
//! Each dataset is rebuilt in a *shadow*: an ordinary dataset with no parent, which
//! nothing lists. The difference from each snapshot to the next is applied to the
//! shadow under the new key, so it shares blocks as the original does. Hidden
//! snapshots of the head are followed in the same way, until so little is left that
//! one transaction can convert it and have dataset and shadow change places.
//!
//! Invariants:
//!
//! 1. Until that transaction, the dataset has changed only by its hidden snapshots.
//! 2. While a dataset has a mark, its snapshots are only added to, and it stays where it is.
//! 3. Nothing is sealed under the new key that was not authentic under the old.
//! 4. Every commit leaves a pool that checks, and a job that can be resumed or abandoned.

mod convert;
mod erase;
mod follow;
mod members;
mod plan;
mod publish;
mod reseal;
#[cfg(test)]
mod tests;

pub(crate) use erase::{Erased, abandon, discard, erase};
pub(crate) use follow::Follower;
pub(crate) use members::find as members;
pub(crate) use plan::{Course, Plan};
pub use plan::{RecryptOptions, RecryptPlan};
