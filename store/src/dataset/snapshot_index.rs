//! The catalog's two indexes of a dataset's snapshots: by name, and in order of creation.

use super::catalog::names;
use crate::Result;
use crate::format::catalog::{Kind, Snapshot};
use crate::format::ids::ObjectId;
use crate::txn::Txn;

/// Enters a snapshot in its dataset's indexes, and stores it.
pub(crate) fn enter(txn: &mut Txn, id: ObjectId, snapshot: &Snapshot) -> Result<()> {
    names(Kind::SnapshotName, snapshot.dataset).set(&mut txn.catalog, snapshot.name.as_bytes(), &id)?;
    txn.catalog.put(Kind::SnapshotOrder.of(snapshot.dataset).at(id.0), &())?;
    txn.catalog.put(Kind::Snapshot.of(id), snapshot)
}

/// Takes a snapshot out of its dataset's indexes.
pub(crate) fn withdraw(txn: &mut Txn, id: ObjectId, snapshot: &Snapshot) -> Result<()> {
    names::<ObjectId>(Kind::SnapshotName, snapshot.dataset)
        .remove(&mut txn.catalog, snapshot.name.as_bytes())?;
    txn.catalog.remove(Kind::SnapshotOrder.of(snapshot.dataset).at(id.0)).map(drop)
}
