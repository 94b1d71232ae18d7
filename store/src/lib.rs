//! A copy-on-write store with datasets, snapshots and per-dataset encryption, in one file.
//!
//! A [`Pool`] holds a hierarchy of datasets. A [`Writer`] changes the files of
//! one and commits them atomically; a [`Reader`] sees one as of a commit, and
//! never waits. Any number of processes may have the same pool open.
//!
//! ```
//! use std::io::{Read, Write};
//! use cenote_store::{DatasetName, DatasetOptions, Pool, PoolOptions, Secret};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let directory = tempfile::tempdir()?;
//! # let path = directory.path().join("tank.pool");
//! let pool = Pool::create(&path, &"tank".parse()?, &PoolOptions::default(), None)?;
//! let vault: DatasetName = "tank/vault".parse()?;
//! let secret = Secret::new("correct horse battery");
//! let mut options = DatasetOptions::default();
//! options.settings.push("encryption=on".parse()?);
//! pool.create_dataset(&vault, &options, Some(&secret))?;
//!
//! let mut writer = pool.write(&vault)?;
//! writer.create("/note")?.write_all(b"sealed and checksummed")?;
//! writer.commit()?;
//!
//! let pool = Pool::open(&path)?;
//! pool.unlock(&vault, &secret)?;
//! let mut note = String::new();
//! pool.read(&vault.into())?.open("/note")?.read_to_string(&mut note)?;
//! assert_eq!(note, "sealed and checksummed");
//! # Ok(())
//! # }
//! ```
//!
//! [`Pool::open_volume`] opens a volume as a disk, and [`Pool::create_in_bucket`] makes a pool in S3.
//! An [`Error`] has a [`Condition`] and a [`Remedy`], so no program needs to read its text.
//!
//! # Features
//!
//! `fuse` serves mounts, `nbd` serves volumes over NBD, and `buckets` keeps pools in S3. All three are on by default.
//! The API is the same without them, and a call that needs a missing one fails with [`Condition::FeatureLeftOut`].
//! A program without any can still use a pool that a full cenote serves.
//!
//! # Stability
//!
//! Options, reports and most enums are `#[non_exhaustive]`, so that they can grow: start options
//! from their `default()`, and give a `match` a last arm. Items that this documentation hides serve
//! the `cenote` command and its benchmarks. They are unstable, and may change in any release. So may the
//! `serde` encodings of its types, which serve the control socket.

#![cfg_attr(
    not(all(feature = "buckets", feature = "fuse", feature = "nbd")),
    allow(dead_code, unused_imports, reason = "the lower layers keep what only the missing features call")
)]

// Each layer uses only those in the groups above it.
mod condition;
mod error;
mod format;
mod name;
mod progress;
mod serial;
mod size;
#[cfg(test)]
mod skip;
mod user;

mod crypto;
mod device;

mod space;

mod block;

mod bucket;

mod tree;

mod sharing;

mod fs;
mod txn;

mod dataset;

mod engine;

mod session;
#[cfg(any(feature = "fuse", test))]
mod vfs;
mod volume;

mod copy;
mod fuse;
mod nbd;
mod recrypt;
mod scrub;
mod send;

mod server;

mod pool;

#[cfg(any(test, fuzzing))]
mod sim;
#[cfg(fuzzing)]
#[doc(hidden)]
pub use sim::fuzz::fuzz;

#[doc(hidden)]
pub use bucket::on_bucket_retry;
pub use bucket::{BucketOptions, BucketStatus, BucketUrl, Credentials};
pub use condition::{Condition, Remedy};
pub use copy::{Copier, Notice};
#[doc(hidden)]
pub use crypto::speed::{CipherSpeed, measure_ciphers};
pub use crypto::{CryptoProvider, KernelKeyring, Secret};
pub use dataset::create::{CreatePlan, DatasetOptions};
pub use dataset::destroy::{DestroyOptions, Destroyed, SnapshotSelector};
pub use dataset::keyring::{KeyLocation, KeyRequest};
pub use dataset::listing::{Entry, PropertyValue, Selection, Source};
#[doc(hidden)]
pub use dataset::mounting::{CanMount, Site, StoredOptions};
pub use dataset::property::{Property, Setting};
#[doc(hidden)]
pub use device::IoMeter;
#[doc(hidden)]
pub use engine::parse_memory;
pub use error::{Damage, Error, Fault, Result, Severity};
pub use format::Cipher;
pub use format::health::LossCause;
pub use format::inode::FileType;
pub use format::members::ErrorCounts;
pub use format::slot::KeyFormat;
pub use fuse::{MountOptions, MountPoint};
pub use name::{BookmarkName, DatasetName, Name, SnapshotName};
pub use nbd::Endpoint;
pub use pool::{
    Activity, Block, Change, ChangeKind, DirEntry, File, FileWriter, GroupStatus, HistoryEntry, Hold,
    Identity, Layout, MemberState, MemberStatus, Members, Metadata, Outgoing, Pool, PoolOptions, PoolStatus,
    Reader, ResilverReport, Volume, Writer,
};
pub use pool::{KeyOptions, KeySlot, Proof, SlotCopy, SlotState};
pub use pool::{Mount, Share, ShareStatus};
#[doc(hidden)]
pub use pool::{MountState, Placement, ServerGuard, Servers, Serving, Urgency};
pub use progress::Progress;
pub use recrypt::{RecryptOptions, RecryptPlan};
pub use scrub::{CheckReport, Damaged, Health, Loss, ScrubOptions, ScrubReport, ScrubSummary};
pub use send::{Naming, ReceiveEvent, ReceiveOptions, ResumeToken, SendOptions, Transfer};
pub use size::{format_size, parse_size};
