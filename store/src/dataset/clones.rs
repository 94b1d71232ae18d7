//! Clones, and promoting one above its origin.

use super::catalog::Catalog;
use super::create::{attach, new_record};
use super::{accounting, dead, fips, key_roots, rebuild, snapshot_index};
use crate::format::catalog::{Dataset, Encryption, Kind};
use crate::format::ids::{ObjectId, Txg};
use crate::format::pointer::Usage;
use crate::txn::Txn;
use crate::{DatasetName, Error, Result};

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
    let clone_id = catalog.find(name)?;
    let mut clone = catalog.dataset(clone_id)?;
    let pivot_id = clone.origin.ok_or_else(|| Error::refused(name, "it is not a clone"))?;
    let mut pivot = catalog.snapshot(pivot_id)?;
    let source_id = pivot.dataset;
    [clone_id, source_id].into_iter().try_for_each(|id| rebuild::check_idle(catalog, id))?;
    let mut source = catalog.dataset(source_id)?;

    // The promoted origin's successor is now on the clone's side, so its unique bytes
    // come from that dead list.
    let first = catalog.snapshots(clone_id, None).next().transpose()?;
    let after = first.map_or(Ok(clone.dead), |id| catalog.snapshot(id).map(|first| first.dead))?;
    pivot.unique_bytes =
        dead::total(&txn.dead_lists, dead::born_after(after.id, Txg::of(pivot.previous)))?.allocated;
    txn.catalog.put(Kind::Snapshot.of(pivot_id), &pivot)?;

    loop {
        let catalog = Catalog(&txn.catalog);
        let Some(id) = catalog.snapshots(source_id, None).next().transpose()?.filter(|&id| id <= pivot_id)
        else {
            break;
        };
        let mut snapshot = catalog.snapshot(id)?;
        let renamed = name.snapshot(&snapshot.name)?;
        if catalog.snapshot_called(clone_id, &snapshot.name)?.is_some() {
            return Err(Error::refused(
                name,
                format!("snapshot '{renamed}' has the name of one of its origin's; rename one of them"),
            ));
        }
        snapshot_index::withdraw(txn, id, &snapshot)?;
        snapshot.dataset = clone_id;
        snapshot_index::enter(txn, id, &snapshot)?;
        txn.settle()?;
    }

    txn.catalog.remove(Kind::Clone.of(pivot_id).at(clone_id.0))?;
    txn.catalog.put(Kind::Clone.of(pivot_id).at(source_id.0), &())?;
    if let Some(origin) = source.origin {
        txn.catalog.remove(Kind::Clone.of(origin).at(source_id.0))?;
        txn.catalog.put(Kind::Clone.of(origin).at(clone_id.0), &())?;
    }
    clone.origin = source.origin.replace(pivot_id);
    let allowance = accounting::quota_allowance(&Catalog(&txn.catalog).lineage(clone_id)?[..1]);
    for (id, origin) in [(source_id, source.origin), (clone_id, clone.origin)] {
        recharge_from(txn, id, origin)?;
    }
    let gained = Catalog(&txn.catalog).dataset(clone_id)?.used_bytes().saturating_sub(clone.used_bytes());
    if let Some(allowance) = allowance.filter(|allowance| allowance.bytes < gained) {
        return Err(allowance.exceeded(Catalog(&txn.catalog)));
    }
    // A clone that was received elsewhere has another encryption root, with its own `keylocation`.
    if clone.encryption.is_some_and(|encryption| encryption.root == source_id) {
        key_roots::transfer(txn, source_id, clone_id)?;
    }
    Ok(())
}

/// Gives a dataset another origin, and works out from its dead lists what was born since.
fn recharge_from(txn: &mut Txn, id: ObjectId, origin: Option<ObjectId>) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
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
        dataset.origin = origin;
        dataset.used_by_snapshots = in_snapshots;
        dataset.used_by_dataset = dataset.version.referenced - inherited;
    })
}
