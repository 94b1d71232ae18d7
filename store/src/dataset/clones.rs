//! Clones, and promoting one above its origin.

use super::catalog::Catalog;
use super::create::{attach, new_record};
use super::{accounting, dead, fips, key_roots, log, provenance, rebuild, reclaim, snapshot_index};
use crate::format::catalog::{Dataset, DeadList, Encryption, Job, Kind, Snapshot};
use crate::format::ids::{ObjectId, Txg};
use crate::format::node::Key;
use crate::format::pointer::Usage;
use crate::tree::Tree;
use crate::txn::Txn;
use crate::{Condition, DatasetName, Error, Result};

/// Makes a dataset that starts as `origin`, under the same key.
pub(crate) fn create(
    txn: &mut Txn,
    origin: ObjectId,
    parent: ObjectId,
    name: &DatasetName,
) -> Result<ObjectId> {
    accounting::check_room(txn, parent)?;
    let id = ObjectId(txn.take_txg().0);
    let catalog = Catalog(&txn.catalog);
    let snapshot = catalog.snapshot(origin)?;
    rebuild::check_idle(catalog, snapshot.dataset)?;
    let source = catalog.dataset(snapshot.dataset)?;
    fips::check_beneath(catalog, parent, name, fips::mode_of(source.encryption))?;
    let root = catalog.encryption_root(snapshot.dataset, &source)?;
    let clone = Dataset {
        encryption: source.encryption.zip(root).map(|(encryption, root)| Encryption { root, ..encryption }),
        lineage: source.lineage,
        origin: Some(origin),
        previous: Some(origin),
        volume: snapshot.volume,
        ..new_record(id, Some(parent), name, snapshot.version)
    };
    attach(txn, id, &clone).map(|()| id)
}

/// Gives a clone its origin and all earlier snapshots, and makes the dataset that had them the clone.
pub(crate) fn promote(txn: &mut Txn, name: &DatasetName) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let id = catalog.find(name)?;
    let (before, allowance) =
        (catalog.dataset(id)?.used_bytes(), accounting::quota_allowance(&catalog.lineage(id)?[..1]));
    promote_beyond_quota(txn, id)?;
    let catalog = Catalog(&txn.catalog);
    let gained = catalog.dataset(id)?.used_bytes().saturating_sub(before);
    allowance.filter(|allowance| allowance.bytes < gained).map_or(Ok(()), |it| Err(it.exceeded(catalog)))
}

/// As [`promote`], even if the clone's quota has no room for the snapshots.
pub(crate) fn promote_beyond_quota(txn: &mut Txn, clone_id: ObjectId) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let (name, clone) = (&catalog.name_of(clone_id)?, catalog.dataset(clone_id)?);
    let pivot_id = clone.origin.ok_or_else(|| Error::refused(name, Condition::NotAClone.text()))?;
    let mut pivot = catalog.snapshot(pivot_id)?;
    let source_id = pivot.dataset;
    [clone_id, source_id].into_iter().try_for_each(|id| rebuild::check_idle(catalog, id))?;

    // The promoted origin's successor is now on the clone's side, so its unique bytes
    // come from that dead list.
    let first = catalog.snapshots(clone_id, None).next().transpose()?;
    let after = first.map_or(Ok(clone.dead), |id| catalog.snapshot(id).map(|first| first.dead))?;
    pivot.unique_bytes =
        dead::total(&txn.dead_lists, dead::born_after(after.id, Txg::of(pivot.previous)))?.allocated;
    txn.catalog.put(Kind::Snapshot.of(pivot_id), &pivot)?;

    while take_over_oldest(&mut txn.catalog, clone_id, source_id, pivot_id)? {
        txn.settle()?;
    }
    swap_origins(&mut txn.catalog, clone_id, source_id, pivot_id)?;
    [source_id, clone_id].into_iter().try_for_each(|id| recharge_from_origin(txn, id))?;
    provenance::note_promotion(&mut txn.catalog, clone_id, source_id, pivot_id)?;
    // A clone that was received elsewhere has another encryption root, with its own `keylocation`.
    if clone.encryption.is_some_and(|encryption| encryption.root == source_id) {
        key_roots::transfer(txn, source_id, clone_id)?;
    }
    Ok(())
}

/// Moves the oldest snapshot of `source` to `clone`. False if none up to `pivot` is left.
pub(crate) fn take_over_oldest(
    catalog: &mut Tree,
    clone: ObjectId,
    source: ObjectId,
    pivot: ObjectId,
) -> Result<bool> {
    let read = Catalog(catalog);
    let Some(id) = read.snapshots(source, None).next().transpose()?.filter(|&id| id <= pivot) else {
        return Ok(false);
    };
    let (name, snapshot) = (read.name_of(clone)?, read.snapshot(id)?);
    let renamed = name.snapshot(&snapshot.name)?;
    if read.snapshot_called(clone, &snapshot.name)?.is_some() {
        return Err(Error::refused(
            name,
            format!("snapshot '{renamed}' has the name of one of its origin's; rename one of them"),
        ));
    }
    snapshot_index::withdraw(catalog, id, &snapshot)?;
    snapshot_index::enter(catalog, id, &Snapshot { dataset: clone, ..snapshot }).map(|()| true)
}

/// Gives `clone` the origin of `source`, and makes `source` a clone of `pivot`. It changes no figure.
pub(crate) fn swap_origins(
    catalog: &mut Tree,
    clone: ObjectId,
    source: ObjectId,
    pivot: ObjectId,
) -> Result<()> {
    let older = Catalog(catalog).dataset(source)?.origin;
    set_origin(catalog, source, Some(pivot))?;
    set_origin(catalog, clone, older)
}

/// Records a dataset's origin, and lists the dataset among the clones of that alone.
pub(crate) fn set_origin(catalog: &mut Tree, id: ObjectId, origin: Option<ObjectId>) -> Result<()> {
    let dataset = Catalog(catalog).dataset(id)?;
    if let Some(old) = dataset.origin {
        catalog.remove(Kind::Clone.of(old).at(id.0))?;
    }
    origin.iter().try_for_each(|&new| catalog.put(Kind::Clone.of(new).at(id.0), &()))?;
    catalog.put(Kind::Dataset.of(id), &Dataset { origin, ..dataset })
}

/// Discards the files of a dataset that has no snapshot, and makes it a clone of `origin`. Its mount must be paused.
pub(crate) fn restart_from(txn: &mut Txn, id: ObjectId, origin: ObjectId) -> Result<()> {
    log::discard(txn, id)?;
    let catalog = Catalog(&txn.catalog);
    let (old, version) = (catalog.dataset(id)?, catalog.snapshot(origin)?.version);
    let born_after = Txg::of(old.origin);
    reclaim::queue(txn, &Job::FreeTree { root: old.version.root, born_after, resume: Key::MIN })?;
    reclaim::queue(txn, &Job::ForgetList { list: old.dead.id })?;
    set_origin(&mut txn.catalog, id, Some(origin))?;
    let dead = DeadList::new(txn.take_txg());
    accounting::update(txn, id, |dataset| {
        (dataset.version, dataset.previous, dataset.dead) = (version, Some(origin), dead);
        (dataset.used_by_dataset, dataset.used_by_snapshots) = Default::default();
    })
}

/// Works out, from the dead lists of a dataset that has been given another origin, what was born since.
fn recharge_from_origin(txn: &mut Txn, id: ObjectId) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let origin = catalog.dataset(id)?.origin;
    let lists = catalog.snapshots(id, None).map(|id| Ok(catalog.snapshot(id?)?.dead));
    let mut inherited = origin
        .map(|id| catalog.snapshot(id))
        .transpose()?
        .map(|origin| origin.version.referenced)
        .unwrap_or_default();
    let mut in_snapshots = Usage::default();
    for list in lists.chain([catalog.dataset(id).map(|dataset| dataset.dead)]) {
        let list = list?;
        let own = dead::total(&txn.dead_lists, dead::born_after(list.id, Txg::of(origin)))?;
        in_snapshots += own;
        inherited -= list.total - own;
    }
    accounting::update(txn, id, |dataset| {
        dataset.used_by_snapshots = in_snapshots;
        dataset.used_by_dataset = dataset.version.referenced - inherited;
    })
}
