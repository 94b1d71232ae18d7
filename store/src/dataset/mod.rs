//! Datasets: the catalog, properties, snapshots, space accounting and reclaim.

pub(crate) mod accounting;

pub(crate) mod catalog;
pub(crate) mod cleanup;
pub(crate) mod clones;
pub(crate) mod create;
pub(crate) mod dead;
pub(crate) mod deferred;
pub(crate) mod destroy;

pub(crate) mod fips;
pub(crate) mod history;
pub(crate) mod inherited;
pub(crate) mod key_roots;
pub(crate) mod keyring;
pub(crate) mod ledger;
pub(crate) mod listing;
pub(crate) mod local;
pub(crate) mod log;
pub(crate) mod losses;
pub(crate) mod mounting;
pub(crate) mod partial;
pub(crate) mod property;
pub(crate) mod provenance;
pub(crate) mod rebuild;
pub(crate) mod received;
pub(crate) mod reclaim;
pub(crate) mod refreservation;
pub(crate) mod rename;
pub(crate) mod settings;
pub(crate) mod slots;
pub(crate) mod snapshot_index;
pub(crate) mod snapshots;

pub(crate) mod users;
pub(crate) mod volume;
