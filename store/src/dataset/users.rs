//! What mounts, and copies that have stepped aside, keep others from doing.

use super::catalog::Catalog;
use crate::format::ids::{KeyId, ObjectId};
use crate::txn::{Store, Txn};
use crate::{Error, Result};

/// Refuses if any dataset or snapshot that `is_affected` is in use.
pub(crate) fn check_idle(txn: &Txn, is_affected: impl Fn(ObjectId) -> Result<bool>) -> Result<()> {
    let (store, catalog) = (txn.store(), Catalog(&txn.catalog));
    for id in store.in_use()? {
        if is_affected(id)? {
            let name = match catalog.try_dataset(id)? {
                Some(_) => catalog.name_of(id)?.to_string(),
                None => catalog.snapshot_name(id)?.to_string(),
            };
            let state = if store.server_of(id)?.is_some() {
                "is mounted; unmount it first"
            } else {
                "is being copied into"
            };
            return Err(Error::Busy { reason: format!("'{name}' {state}") });
        }
    }
    Ok(())
}

/// The dataset of a snapshot, or else the object itself.
pub(crate) fn dataset_of(catalog: Catalog<'_>, id: ObjectId) -> Result<ObjectId> {
    Ok(catalog.try_snapshot(id)?.map_or(id, |snapshot| snapshot.dataset))
}

/// The mounted datasets and snapshots whose servers hold `key`.
pub(crate) fn mounts_under(store: &Store, catalog: Catalog<'_>, key: KeyId) -> Result<Vec<ObjectId>> {
    let mut mounted = Vec::new();
    for id in store.in_use()? {
        let encryption =
            catalog.try_dataset(dataset_of(catalog, id)?)?.and_then(|dataset| dataset.encryption);
        if encryption.is_some_and(|encryption| encryption.key == key) && store.server_of(id)?.is_some() {
            mounted.push(id);
        }
    }
    Ok(mounted)
}
