//! Refusing commands that would disturb a dataset's mount or writer.

use super::catalog::Catalog;
use crate::format::ids::ObjectId;
use crate::txn::{Txn, User};
use crate::{Condition, Error, Result};

/// The refusal that a dataset or snapshot's `user` causes.
pub(crate) fn busy(name: impl std::fmt::Display, user: User) -> Error {
    let reason = match user {
        User::Mount => Condition::Mounted.text().into(),
        User::Share => Condition::Shared.text().into(),
        User::Writer(process) => Condition::BeingWritten.with(&[&process]),
        User::Disk(process) => Condition::VolumeOpen.with(&[&process]),
        User::Replay => Condition::ReplayingLog.text().into(),
    };
    Error::Busy { reason: format!("'{name}' {reason}") }
}

/// Refuses if a dataset or snapshot has a user that `is_in_the_way`.
pub(crate) fn check_idle(txn: &Txn, is_in_the_way: impl Fn(ObjectId, User) -> Result<bool>) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    for (id, user) in txn.store().users.all() {
        if is_in_the_way(id, user)? {
            let name = match catalog.try_dataset(id)? {
                Some(_) => catalog.name_of(id)?.to_string(),
                None => catalog.snapshot_name(id)?.to_string(),
            };
            return Err(busy(name, user));
        }
    }
    Ok(())
}

/// Refuses to replace the files of a dataset that a writer has open. A mount or share is no obstacle,
/// since it takes up the new files.
pub(crate) fn check_no_writer(txn: &Txn, dataset: ObjectId) -> Result<()> {
    check_idle(txn, |id, user| Ok(id == dataset && !user.is_served()))
}

/// The dataset of a snapshot, or else the object itself.
pub(crate) fn dataset_of(catalog: Catalog<'_>, id: ObjectId) -> Result<ObjectId> {
    Ok(catalog.try_snapshot(id)?.map_or(id, |snapshot| snapshot.dataset))
}
