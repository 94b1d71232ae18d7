//! The `cenote` binary from end to end. It is one test binary, because each takes long to link.

mod bad_input;
mod concurrency;
mod copies;
mod datasets;
mod files;
mod keys;
mod pools;
mod prompts;
mod replication;
mod secrecy;
mod snapshots;
mod support;
