//! Checking that the catalog's records and indexes agree with each other.

use std::collections::HashMap;

use super::findings::Findings;
use super::inventory::{Inventory, Owner, is_of};
use crate::Result;
use crate::dataset::catalog::names;
use crate::format::catalog::{Kind, POOL};
use crate::format::ids::ObjectId;
use crate::format::node::Key;
use crate::tree::{Item, Named};

/// Checks a catalog that can be read in full.
pub(super) fn check(inventory: &Inventory<'_>, findings: &mut Findings) -> Result<()> {
    check_records(inventory, findings)?;
    for item in inventory.catalog.0.range(Key::MIN..Key::MAX) {
        let item = item?;
        if !is_backed(inventory, &item).unwrap_or(false) {
            let Key { object, kind, index } = item.key;
            findings.problem(Owner::Catalog, format!("item ({object}, {kind}, {index}) matches no record"));
        }
    }
    check_keys(inventory, findings);
    Ok(())
}

/// Checks that every dataset and snapshot is in its indexes, and in its chain of snapshots.
fn check_records(inventory: &Inventory<'_>, findings: &mut Findings) -> Result<()> {
    let catalog = inventory.catalog;
    let mut expect = |holds: bool, owner, problem: &str| {
        if !holds {
            findings.problem(owner, problem);
        }
    };
    let mut newest = HashMap::new();
    for snapshot in inventory.snapshots() {
        let (id, snapshot) = snapshot?;
        let (owner, dataset) = (Owner::Snapshot(id), snapshot.dataset);
        let previous = newest.insert(dataset, id).or(inventory.datasets[&dataset].origin);
        expect(snapshot.previous == previous, owner, "it does not follow the snapshot before it");
        expect(
            catalog.snapshot_called(dataset, &snapshot.name)? == Some(id),
            owner,
            "its name does not lead to it",
        );
        let is_ordered = catalog.0.get(Kind::SnapshotOrder.of(dataset).at(id.0))?.is_some();
        expect(is_ordered, owner, "its dataset does not list it");
        expect(id.txg() < inventory.root.txg, owner, "it is newer than the pool");
    }
    for (&id, dataset) in &inventory.datasets {
        let owner = Owner::Dataset(id);
        let previous = newest.get(&id).copied().or(dataset.origin);
        expect(dataset.previous == previous, owner, "it does not follow its newest snapshot");
        let is_named = match dataset.parent {
            Some(parent) => {
                let child = names::<ObjectId>(Kind::Child, parent).get(catalog.0, dataset.name.as_bytes())?;
                child == Some(id) && inventory.datasets.contains_key(&parent) && catalog.name_of(id).is_ok()
            }
            None => id == ObjectId::ROOT || inventory.shadows.contains(&id),
        };
        expect(is_named, owner, "its name does not lead to it");
        if let Some(origin) = dataset.origin {
            let is_listed = catalog.0.get(Kind::Clone.of(origin).at(id.0))?.is_some();
            let is_live =
                catalog.snapshot(origin).is_ok_and(|it| inventory.datasets.contains_key(&it.dataset));
            expect(is_listed && is_live, owner, "its origin does not list it as a clone");
        }
    }
    Ok(())
}

/// Whether an item belongs to an object that exists and, if it is part of an index, says what the record says.
fn is_backed(inventory: &Inventory<'_>, item: &Item) -> Result<bool> {
    let (catalog, object, target) = (inventory.catalog, ObjectId(item.key.object), ObjectId(item.key.index));
    Ok(if is_of(item, Kind::Child) {
        let Named { name, value, .. } = Named::<ObjectId>::decode(item)?;
        let child = inventory.datasets.get(&value);
        child.is_some_and(|child| child.parent == Some(object) && *child.name.as_bytes() == *name)
    } else if is_of(item, Kind::SnapshotName) {
        let Named { name, value, .. } = Named::<ObjectId>::decode(item)?;
        let snapshot = catalog.snapshot(value)?;
        snapshot.dataset == object && *snapshot.name.as_bytes() == *name
    } else if is_of(item, Kind::SnapshotOrder) {
        catalog.snapshot(target)?.dataset == object
    } else if is_of(item, Kind::Log) {
        inventory.datasets.contains_key(&target)
    } else if is_of(item, Kind::Clone) {
        inventory.datasets.get(&target).is_some_and(|clone| clone.origin == Some(object))
    } else if [Kind::Property, Kind::ReceivedProperty, Kind::Bookmark, Kind::Hold]
        .into_iter()
        .any(|kind| is_of(item, kind))
    {
        let first = catalog.0.first(Key::object(object.0))?;
        object == POOL
            || first.is_some_and(|first| is_of(&first, Kind::Dataset) || is_of(&first, Kind::Snapshot))
    } else {
        true
    })
}

/// Each key must count the datasets that use it.
fn check_keys(inventory: &Inventory<'_>, findings: &mut Findings) {
    let mut users = HashMap::<&[u8], (ObjectId, u64)>::new();
    for (&id, dataset) in &inventory.datasets {
        if let Some(encryption) = &dataset.encryption {
            users.entry(&encryption.key.0).or_insert((id, 0)).1 += 1;
        }
    }
    for keyring in &inventory.keyrings {
        let (stored, counted) =
            (keyring.value.datasets, users.remove(&*keyring.name).map_or(0, |(_, count)| count));
        if stored != counted {
            findings
                .problem(Owner::KeySlots, format!("a key counts {stored} datasets, and {counted} use it"));
        }
    }
    for (id, _) in users.into_values() {
        findings.problem(Owner::Dataset(id), "the pool has no slots for its key");
    }
}
