//! Swapping the contents of datasets and their shadows.
//!
//! A dataset keeps its id, and with it its name, children, properties and mounts. Its snapshots get new ids,
//! because a snapshot's id is a txg that must be later than the birth of every block in it.

use std::mem::swap;

use super::members::copy_name;
use crate::dataset::catalog::{Catalog, names};
use crate::dataset::property::Native;
use crate::dataset::{accounting, deferred, log, rebuild, snapshot_index, snapshots};
use crate::format::catalog::{Bookmark, Encryption, Kind, ReceivedProperty};
use crate::format::ids::{ObjectId, Txg};
use crate::format::node::Key;
use crate::format::recrypt::{Goal, Recrypt, Rekey, Stage};
use crate::format::{Malformed, Wire};

use crate::txn::Txn;
use crate::{Condition, Error, Result};

/// A dataset, its shadow, and how that is sealed.
pub(super) type Pair = (ObjectId, ObjectId, Option<Encryption>);

/// The first pair is that of the dataset that has the job.
pub(super) fn publish(txn: &mut Txn, goal: &Goal, pairs: &[Pair]) -> Result<()> {
    let (catalog, top) = (Catalog(&txn.catalog), pairs[0].0);
    let root = match (goal.rekey, catalog.dataset(top)?.parent) {
        (Rekey::Keep, _) => None,
        (Rekey::Join, Some(parent)) => {
            let above = catalog.dataset(parent)?;
            if above.encryption.map(|it| it.key) != goal.encryption.map(|it| it.key) {
                let reason = Condition::ParentKeyChanged.text();
                return Err(Error::refused(catalog.name_of(top)?, reason));
            }
            catalog.encryption_root(parent, &above)?
        }
        _ => Some(top),
    };
    let job = rebuild::job(catalog, top)?.ok_or(Malformed("recrypt state"))?;
    for &(id, shadow, encryption) in pairs {
        // The intent log holds frames under the old key.
        log::discard(txn, id)?;
        let moved = swap_snapshots(txn, id, shadow)?;
        move_bookmarks(txn, id, &moved)?;
        let catalog = Catalog(&txn.catalog);
        let (mut own, mut other) = (catalog.dataset(id)?, catalog.dataset(shadow)?);
        for (origin, from, to) in [(own.origin, id, shadow), (other.origin, shadow, id)] {
            let Some(origin) = origin else { continue };
            txn.catalog.remove(Kind::Clone.of(origin).at(from.0))?;
            txn.catalog.put(Kind::Clone.of(origin).at(to.0), &())?;
        }
        swap(&mut own.version, &mut other.version);
        swap(&mut own.lineage, &mut other.lineage);
        swap(&mut own.origin, &mut other.origin);
        swap(&mut own.previous, &mut other.previous);
        swap(&mut own.dead, &mut other.dead);
        swap(&mut own.used_by_dataset, &mut other.used_by_dataset);
        swap(&mut own.used_by_snapshots, &mut other.used_by_snapshots);
        let root = root.or(own.encryption.map(|old| old.root)).unwrap_or(top);
        other.encryption =
            std::mem::replace(&mut own.encryption, encryption.map(|new| Encryption { root, ..new }));
        let has_own_cipher =
            encryption.map(|it| it.suite.cipher()) != goal.encryption.map(|it| it.suite.cipher());
        own.encryption_is_local =
            if id == top { goal.is_local } else { has_own_cipher && own.encryption_is_local };
        accounting::save(txn, id, &own)?;
        accounting::save(txn, shadow, &other)?;
    }
    if goal.rekey != Rekey::Keep {
        let (properties, name) =
            (names(Kind::Property, top), Native::KeyLocation.definition().name.as_bytes());
        match &goal.location {
            Some(location) => drop(properties.set(&mut txn.catalog, name, location)?),
            None => drop(properties.remove(&mut txn.catalog, name)?),
        }
    }
    txn.catalog.put(Kind::Recrypt.of(top), &Recrypt { stage: Stage::Discarding, ..job })
}

/// Swaps the snapshots of a dataset and its shadow. The converted ones take over the names, properties and
/// holds of the originals. Returns the old and the new id of each, in order.
fn swap_snapshots(txn: &mut Txn, id: ObjectId, shadow: ObjectId) -> Result<Vec<(ObjectId, ObjectId)>> {
    let mut moved = Vec::new();
    for old_id in Catalog(&txn.catalog).snapshots(id, None).collect::<Result<Vec<_>>>()? {
        let catalog = Catalog(&txn.catalog);
        let mut old = catalog.snapshot(old_id)?;
        let copy = catalog.snapshot_called(shadow, &copy_name(old_id))?;
        snapshot_index::withdraw(&mut txn.catalog, old_id, &old)?;
        if !old.is_hidden {
            let new_id = copy.ok_or(Malformed("recrypt state"))?;
            let mut new = Catalog(&txn.catalog).snapshot(new_id)?;
            snapshot_index::withdraw(&mut txn.catalog, new_id, &new)?;
            (new.dataset, new.name, new.volume) = (id, old.name, old.volume);
            snapshot_index::enter(&mut txn.catalog, new_id, &new)?;
            move_named::<String>(txn, Kind::Property, old_id, new_id)?;
            move_named::<ReceivedProperty>(txn, Kind::ReceivedProperty, old_id, new_id)?;
            move_named::<i64>(txn, Kind::Hold, old_id, new_id)?;
            deferred::pass_on(txn, old_id, new_id)?;
            moved.push((old_id, new_id));
        }
        (old.dataset, old.name) = (shadow, copy_name(old_id));
        snapshot_index::enter(&mut txn.catalog, old_id, &old)?;
        txn.settle()?;
    }
    Ok(moved)
}

fn move_named<T: Wire>(txn: &mut Txn, kind: Kind, from: ObjectId, to: ObjectId) -> Result<()> {
    for item in names::<T>(kind, from).all(&txn.catalog).collect::<Result<Vec<_>>>()? {
        names(kind, to).set(&mut txn.catalog, &item.name, &item.value)?;
        txn.catalog.remove(Key { index: item.index, ..kind.of(from) })?;
    }
    Ok(())
}

/// Keeps each bookmark in its place among the snapshots. A bookmark whose snapshot is gone can no longer be
/// the base of an increment, since no replica under the new key can have that snapshot.
fn move_bookmarks(txn: &mut Txn, id: ObjectId, moved: &[(ObjectId, ObjectId)]) -> Result<()> {
    let bookmarks = snapshots::bookmarks(id);
    for bookmark in bookmarks.all(&txn.catalog).collect::<Result<Vec<_>>>()? {
        let before = &moved[..moved.partition_point(|(old, _)| old.txg() <= bookmark.value.txg)];
        if let Some((old, new)) = before.last() {
            let txg = Txg(new.0 + u64::from(old.txg() != bookmark.value.txg));
            bookmarks.set(&mut txn.catalog, &bookmark.name, &Bookmark { txg, ..bookmark.value })?;
        }
    }
    Ok(())
}
