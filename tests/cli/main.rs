//! The `cenote` binary from end to end. It is one test binary, because each takes long to link.

mod access;
mod acls;
mod advice;
mod bad_input;
mod bench;
mod beside_mounts;
mod concurrency;
mod copies;
mod damage;
mod datasets;
mod disks;
mod docs;
mod files;
mod frozen;
mod full_mounts;
mod groups;
mod host_output;

mod host_trees;
mod importing;
mod key_locations;
mod key_slots;
mod keys;
mod limits;
mod loaded_keys;
mod losses;
mod manual;
mod members;
mod mounts;
#[path = "../../cli/bench/nbd.rs"]
mod nbd;
mod newer;
mod pools;
mod prompts;
mod recrypt;
mod reduction;
mod redundancy;
mod replication;
mod secrecy;
mod server;
mod server_clients;
mod shares;
mod snapshots;
mod space;
mod support;
mod volumes;
