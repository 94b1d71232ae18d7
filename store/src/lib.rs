//! A copy-on-write store with datasets, snapshots and per-dataset encryption.

mod crypto;
mod format;

pub use format::Cipher;
