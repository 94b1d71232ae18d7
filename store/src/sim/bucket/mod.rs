//! Pools in a bucket: the real cache and publisher, on hostile disks and against an unreliable server.
//!
//! A seed fixes the operations and the mishaps. It does not fix the order of the publisher's threads.

#[cfg(test)]
mod faults;
mod machine;
#[cfg(test)]
mod mounts;
#[cfg(test)]
mod run;
mod service;
#[cfg(test)]
mod untrusted;

pub(super) use machine::{BUCKET_KEY, Machine, Mishap, Site};
