//! The catalog's two indexes of a dataset's snapshots: by name, and in order of creation.

use super::catalog::names;
use crate::Result;
use crate::format::catalog::{Kind, Snapshot};
use crate::format::ids::ObjectId;
use crate::tree::Tree;

/// Enters a snapshot in its dataset's indexes, and stores it.
pub(crate) fn enter(catalog: &mut Tree, id: ObjectId, snapshot: &Snapshot) -> Result<()> {
    names(Kind::SnapshotName, snapshot.dataset).set(catalog, snapshot.name.as_bytes(), &id)?;
    catalog.put(Kind::SnapshotOrder.of(snapshot.dataset).at(id.0), &())?;
    catalog.put(Kind::Snapshot.of(id), snapshot)
}

/// Takes a snapshot out of its dataset's indexes.
pub(crate) fn withdraw(catalog: &mut Tree, id: ObjectId, snapshot: &Snapshot) -> Result<()> {
    names::<ObjectId>(Kind::SnapshotName, snapshot.dataset).remove(catalog, snapshot.name.as_bytes())?;
    catalog.remove(Kind::SnapshotOrder.of(snapshot.dataset).at(id.0)).map(drop)
}
