//! A deterministic simulator: the real store on a hostile disk, against a model.
//!
//! Everything follows from one seed. `docs/testing.md` says how to replay a
//! seed, run a soak and add an operation.

mod actors;
mod bucket;
mod copies;
mod crash;
mod disk;
mod files;
mod following;
mod groups;
mod hostile;
mod image;
mod joining;
mod keys;
mod losses;
mod members;
mod memory;
mod model;
mod mount;
mod mounted;
mod operation;
mod panics;
mod predict;
mod recrypt;
mod replication;
mod rig;
mod shelf;
mod tests;
mod volumes;
mod world;

pub(crate) use mount::mount;
pub(crate) use volumes::open_volume;

/// The error is a broken guarantee.
type Verdict<T> = Result<T, Box<dyn std::error::Error>>;
