//! Renaming datasets and snapshots.

use super::accounting::{self, Charge};
use super::catalog::{Catalog, names};
use super::create::make_parents;
use super::keyring::Unlocked;
use super::rebuild;
use crate::format::catalog::{Bookmark, Kind};
use crate::format::ids::ObjectId;
use crate::txn::Txn;
use crate::{BookmarkName, DatasetName, Error, Result, SnapshotName};

/// Checks that every snapshot and bookmark of a dataset would have a valid name under `name`.
pub(crate) fn check_suffixes(catalog: Catalog<'_>, id: ObjectId, name: &DatasetName) -> Result<()> {
    for snapshot in names::<ObjectId>(Kind::SnapshotName, id).all(catalog.0) {
        name.snapshot(&String::from_utf8_lossy(&snapshot?.name))?;
    }
    for bookmark in names::<Bookmark>(Kind::Bookmark, id).all(catalog.0) {
        format!("{name}#{}", String::from_utf8_lossy(&bookmark?.name)).parse::<BookmarkName>()?;
    }
    Ok(())
}

/// Checks that everything in the pool would have a valid name if the pool were called `new`.
pub(crate) fn check_pool_name(catalog: Catalog<'_>, new: &DatasetName) -> Result<()> {
    let old = catalog.pool_name()?;
    new.check_is_pool()?;
    if new.as_str().len() > old.as_str().len() {
        for (name, id) in catalog.subtree(ObjectId::ROOT, &old, usize::MAX)? {
            check_suffixes(catalog, id, &format!("{new}{}", &name.as_str()[old.as_str().len()..]).parse()?)?;
        }
    }
    Ok(())
}

/// Renames the root dataset, and with it the pool.
pub(crate) fn rename_pool(txn: &mut Txn, new: &DatasetName) -> Result<()> {
    check_pool_name(Catalog(&txn.catalog), new)?;
    let mut dataset = Catalog(&txn.catalog).dataset(ObjectId::ROOT)?;
    dataset.name = new.as_str().into();
    txn.catalog.put(Kind::Dataset.of(ObjectId::ROOT), &dataset)
}

pub(crate) fn rename_dataset(
    txn: &mut Txn,
    old: &DatasetName,
    new: &DatasetName,
    parents: bool,
    unlocked: &Unlocked,
) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let id = catalog.find(old)?;
    rebuild::check_idle(catalog, id)?;
    let mut dataset = catalog.dataset(id)?;
    let Some(old_parent) = dataset.parent else {
        return Err(Error::refused(old, "a pool's root dataset cannot be renamed"));
    };
    if new.pool() != old.pool() {
        return Err(Error::refused(old, "a dataset cannot move to another pool; use send and receive"));
    } else if new != old && new.is_within(old) {
        return Err(Error::refused(old, "the new name lies within the dataset itself"));
    }
    for (name, id) in catalog.subtree(id, old, usize::MAX)? {
        let renamed = format!("{new}{}", &name.as_str()[old.as_str().len()..]).parse()?;
        if new.as_str().len() > old.as_str().len() {
            check_suffixes(catalog, id, &renamed)?;
        }
    }
    let root = catalog.encryption_root(id, &dataset)?.filter(|&root| root != id && dataset.origin.is_none());

    let parent = make_parents(txn, new, parents, unlocked)?;
    let catalog = Catalog(&txn.catalog);
    if let Some(root) = root
        && catalog.encryption_root(parent, &catalog.dataset(parent)?)? != Some(root)
    {
        return Err(Error::refused(
            old,
            format!(
                "it inherits the key of '{}', and cannot leave that encryption root",
                catalog.name_of(root)?
            ),
        ));
    }
    let charge = dataset.charge();
    names::<ObjectId>(Kind::Child, old_parent).remove(&mut txn.catalog, dataset.name.as_bytes())?;
    accounting::recharge(txn, Some(old_parent), charge, Charge::default())?;

    let catalog = Catalog(&txn.catalog);
    let needed = charge.used.allocated.saturating_add(charge.reserved);
    let (mut gaining, keeping) = (catalog.lineage(parent)?, catalog.lineage(old_parent)?);
    gaining.retain(|(id, _)| keeping.iter().all(|(kept, _)| kept != id));
    if let Some(allowance) =
        accounting::quota_allowance(&gaining).filter(|allowance| allowance.bytes < needed)
    {
        return Err(allowance.exceeded(catalog));
    }
    (dataset.parent, dataset.name) = (Some(parent), new.last().into());
    names(Kind::Child, parent).set(&mut txn.catalog, dataset.name.as_bytes(), &id)?;
    txn.catalog.put(Kind::Dataset.of(id), &dataset)?;
    accounting::recharge(txn, Some(parent), Charge::default(), charge)
}

pub(crate) fn rename_snapshot(txn: &mut Txn, old: &SnapshotName, new: &SnapshotName) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let id = catalog.find_snapshot(old)?;
    let mut snapshot = catalog.snapshot(id)?;
    if new.dataset() != old.dataset() {
        return Err(Error::refused(old, "a snapshot cannot move to another dataset"));
    } else if catalog.snapshot_called(snapshot.dataset, new.short())?.is_some() {
        return Err(Error::DatasetExists { name: new.to_string() });
    }
    let index = names(Kind::SnapshotName, snapshot.dataset);
    index.remove(&mut txn.catalog, old.short().as_bytes())?;
    index.set(&mut txn.catalog, new.short().as_bytes(), &id)?;
    snapshot.name = new.short().into();
    txn.catalog.put(Kind::Snapshot.of(id), &snapshot)
}
