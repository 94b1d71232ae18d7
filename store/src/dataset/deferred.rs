//! Snapshots that are marked to be destroyed once nothing holds them. Deferred clean-up removes them.

use super::catalog::Catalog;
use super::{rebuild, snapshots};
use crate::Result;
use crate::format::catalog::{Kind, POOL};
use crate::format::feature::DEFERRED_DESTROY;
use crate::format::ids::ObjectId;
use crate::format::node::Key;
use crate::txn::Txn;

fn key(snapshot: ObjectId) -> Key {
    Kind::Deferred.of(POOL).at(snapshot.0)
}

pub(crate) fn is_marked(catalog: Catalog<'_>, snapshot: ObjectId) -> Result<bool> {
    Ok(catalog.0.get(key(snapshot))?.is_some())
}

pub(crate) fn mark(txn: &mut Txn, snapshot: ObjectId) -> Result<()> {
    txn.root.write_features.add(DEFERRED_DESTROY);
    txn.catalog.put(key(snapshot), &())
}

/// Moves a snapshot's mark, if it has one, to the copy that takes its place.
pub(crate) fn pass_on(txn: &mut Txn, old: ObjectId, new: ObjectId) -> Result<()> {
    txn.catalog.remove(key(old))?.map_or(Ok(()), |_| mark(txn, new))
}

/// Whether a snapshot has a hold or a clone.
pub(crate) fn is_retained(catalog: Catalog<'_>, snapshot: ObjectId) -> Result<bool> {
    Ok(snapshots::holds(snapshot).all(catalog.0).next().transpose()?.is_some()
        || catalog.clones(snapshot).next().transpose()?.is_some())
}

/// A marked snapshot that can go now, or has gone by other means.
pub(crate) fn due(txn: &Txn) -> Result<Option<ObjectId>> {
    let catalog = Catalog(&txn.catalog);
    for item in catalog.0.range(Kind::Deferred.of(POOL).onwards()) {
        let id = ObjectId(item?.key.index);
        let Some(snapshot) = catalog.try_snapshot(id)? else { return Ok(Some(id)) };
        let is_busy =
            !txn.store().users.of(id).is_empty() || rebuild::of(catalog, snapshot.dataset)?.is_some();
        if !is_busy && !is_retained(catalog, id)? {
            return Ok(Some(id));
        }
    }
    Ok(None)
}

/// Removes a snapshot that is due. The reclaim queue must be empty.
pub(crate) fn carry_out(txn: &mut Txn, id: ObjectId) -> Result<()> {
    txn.catalog.remove(key(id))?;
    if Catalog(&txn.catalog).try_snapshot(id)?.is_some() { snapshots::remove(txn, id) } else { Ok(()) }
}
