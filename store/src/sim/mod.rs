//! A deterministic simulator: the real store on a hostile disk, against a model.
//!
//! Everything follows from one seed. `docs/testing.md` says how to replay a
//! seed, run a soak and add an operation.
#![cfg_attr(not(test), allow(unused, reason = "the fuzz targets use only a part of the simulator"))]

#[cfg(test)]
mod actors;
mod bucket;
#[cfg(test)]
mod copies;
mod crash;
mod disk;
mod files;
#[cfg(test)]
mod following;
pub(crate) mod fuzz;
#[cfg(test)]
mod groups;
#[cfg(test)]
mod hostile;
mod image;
#[cfg(test)]
mod joining;
mod keys;
#[cfg(test)]
mod losses;
#[cfg(test)]
mod members;
mod memory;
mod model;
mod mount;
#[cfg(test)]
mod mounted;
mod operation;
#[cfg(test)]
mod panics;
mod predict;
mod recrypt;
mod replication;
mod rig;
#[cfg(test)]
mod shelf;
mod tests;
mod volumes;
mod world;

pub(crate) use mount::mount;
pub(crate) use volumes::open_volume;

/// The error is a broken guarantee.
type Verdict<T> = Result<T, Box<dyn std::error::Error>>;
