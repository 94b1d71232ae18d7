//! The `cenote` binary from end to end. It is one test binary, because each takes long to link.

mod bad_input;
mod bench;
mod beside_mounts;
mod concurrency;
mod copies;
mod damage;
mod datasets;
mod files;
mod frozen;
mod key_slots;
mod keys;
mod limits;
mod loaded_keys;
mod members;
mod mounts;
mod newer;
mod pools;
mod prompts;
mod recrypt;
mod reduction;
mod redundancy;
mod replication;
mod secrecy;
mod snapshots;
mod space;
mod support;
