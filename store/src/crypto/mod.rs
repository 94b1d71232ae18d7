//! Cipher suites over batches of records, key derivation and key slots.

pub(crate) mod aead;
pub(crate) mod audit;
mod fingerprint;
mod kernel;
mod keys;
mod locked;
mod objects;
mod provider;
mod random;
mod seal;
mod secret;
pub(crate) mod slots;
pub(crate) mod speed;
mod suite;
#[cfg(any(feature = "buckets", feature = "nbd"))]
mod tls;

pub(crate) use fingerprint::{Domain, Fingerprint};
pub use kernel::KernelKeyring;
pub(crate) use kernel::Loaded;
pub(crate) use keys::{MasterKey, NameHasher};
pub(crate) use objects::{Chunks, ObjectSeal, with_room_for_tags};
pub use provider::CryptoProvider;
#[cfg(any(test, fuzzing))]
pub(crate) use random::SEEDED;
pub(crate) use random::{random, random_guid};
pub(crate) use seal::{Envelope, Seal};
pub use secret::Secret;
#[cfg(any(feature = "buckets", feature = "nbd"))]
pub(crate) use tls::tls_algorithms;
