//! Renaming datasets and snapshots.

use super::accounting::{self, Charge};
use super::catalog::{Catalog, names};
use super::create::make_parents;
use super::keyring::Unlocked;
use super::{fips, provenance, rebuild, snapshot_index, snapshots};
use super::{inherited, refreservation};
use crate::format::Malformed;
use crate::format::catalog::{Bookmark, Kind, Snapshot};
use crate::format::ids::{ObjectId, Txg};
use crate::tree::Tree;
use crate::txn::Txn;
use crate::{BookmarkName, Condition, DatasetName, Error, Result, SnapshotName};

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

/// Checks that a dataset can be called `new`, and that all in and beneath it would have valid names then.
pub(crate) fn check_new_name(
    catalog: Catalog<'_>,
    id: ObjectId,
    old: &DatasetName,
    new: &DatasetName,
) -> Result<()> {
    if new != old && new.is_within(old) {
        return Err(Error::refused(old, Condition::RenameIntoItself.text()));
    }
    for (name, id) in catalog.subtree(id, old, usize::MAX)? {
        let renamed = format!("{new}{}", &name.as_str()[old.as_str().len()..]).parse()?;
        if new.as_str().len() > old.as_str().len() {
            check_suffixes(catalog, id, &renamed)?;
        }
    }
    Ok(())
}

/// Checks that everything in the pool would have a valid name if the pool were called `new`.
pub(crate) fn check_pool_name(catalog: Catalog<'_>, new: &DatasetName) -> Result<()> {
    new.check_is_pool()?;
    check_new_name(catalog, ObjectId::ROOT, &catalog.pool_name()?, new)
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
    let dataset = catalog.dataset(id)?;
    let Some(old_parent) = dataset.parent else {
        return Err(Error::refused(old, "a pool's root dataset cannot be renamed"));
    };
    if new.pool() != old.pool() {
        return Err(Error::refused(old, "a dataset cannot move to another pool; use send and receive"));
    }
    check_new_name(catalog, id, old, new)?;
    let root = catalog.encryption_root(id, &dataset)?.filter(|&root| root != id && dataset.origin.is_none());

    let parent = make_parents(txn, new, parents, unlocked)?;
    let catalog = Catalog(&txn.catalog);
    fips::check_beneath(catalog, parent, old, fips::mode_of(dataset.encryption))?;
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
    let needed = charge.used.allocated.saturating_add(charge.reserved);
    let (mut gaining, keeping) = (catalog.lineage(parent)?, catalog.ancestry(old_parent)?);
    gaining.retain(|(id, _)| !keeping.contains(id));
    if let Some(allowance) =
        accounting::quota_allowance(&gaining).filter(|allowance| allowance.bytes < needed)
    {
        return Err(allowance.exceeded(catalog));
    }
    let now = txn.take_txg();
    let copies = |txn: &Txn| inherited::copies(Catalog(&txn.catalog), &Catalog(&txn.catalog).lineage(id)?);
    let before = copies(txn)?;
    relink(&mut txn.catalog, id, parent, new.last(), now)?;
    if copies(txn)? > before { refreservation::cover_copies(txn, id) } else { Ok(()) }
}

/// Puts a dataset beneath `parent`, which is not within it, under a name that is free there.
pub(crate) fn relink(
    catalog: &mut Tree,
    id: ObjectId,
    parent: ObjectId,
    component: &str,
    now: Txg,
) -> Result<()> {
    let mut dataset = Catalog(catalog).dataset(id)?;
    let (old_parent, charge) = (dataset.parent.ok_or(Malformed("dataset hierarchy"))?, dataset.charge());
    if parent != old_parent {
        let subtree = Catalog(catalog).subtree(id, &Catalog(catalog).name_of(id)?, usize::MAX)?;
        let moved: Vec<_> = subtree.into_iter().map(|(_, id)| id).collect();
        provenance::note_move(catalog, &moved, [old_parent, parent], now)?;
    }
    names::<ObjectId>(Kind::Child, old_parent).remove(catalog, dataset.name.as_bytes())?;
    accounting::recharge(catalog, Some(old_parent), charge, Charge::default())?;
    (dataset.parent, dataset.name) = (Some(parent), component.into());
    names(Kind::Child, parent).set(catalog, dataset.name.as_bytes(), &id)?;
    catalog.put(Kind::Dataset.of(id), &dataset)?;
    accounting::recharge(catalog, Some(parent), Charge::default(), charge)
}

/// With `recursive`, it renames the snapshots of that name in all descendants too.
pub(crate) fn rename_snapshot(
    txn: &mut Txn,
    old: &SnapshotName,
    new: &SnapshotName,
    recursive: bool,
) -> Result<()> {
    let all = snapshots::namesakes(Catalog(&txn.catalog), old, recursive)?;
    if new.dataset() != old.dataset() {
        return Err(Error::refused(old, "a snapshot cannot move to another dataset"));
    }
    for id in all {
        let catalog = Catalog(&txn.catalog);
        let dataset = catalog.snapshot(id)?.dataset;
        let name = catalog.name_of(dataset)?.snapshot(new.short())?;
        if catalog.snapshot_called(dataset, new.short())?.is_some() {
            return Err(Error::DatasetExists { name: name.to_string() });
        }
        name_snapshot(&mut txn.catalog, id, new.short())?;
    }
    Ok(())
}

/// Gives a snapshot a name that is free in its dataset.
pub(crate) fn name_snapshot(catalog: &mut Tree, id: ObjectId, short: &str) -> Result<()> {
    let snapshot = Catalog(catalog).snapshot(id)?;
    snapshot_index::withdraw(catalog, id, &snapshot)?;
    snapshot_index::enter(catalog, id, &Snapshot { name: short.into(), ..snapshot })
}
