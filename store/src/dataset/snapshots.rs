//! Taking and removing snapshots, rolling back, holds and bookmarks.
//!
//! Whatever changes a chain of snapshots reads dead lists, and so needs the
//! reclaim queue to be empty.

use super::catalog::{Catalog, missing, names};
use super::{accounting, dead, log, reclaim, snapshot_index, volume};
use crate::format::catalog::{Bookmark, DeadList, Job, Kind, Snapshot};
use crate::format::ids::{Guid, ObjectId, Txg};
use crate::format::inode::Timestamp;
use crate::format::node::Key;
use crate::tree::Names;
use crate::txn::Txn;
use crate::{BookmarkName, Condition, Error, Name, Result, SnapshotName};

const MAX_TAG_BYTES: usize = 255;

/// Snapshots a dataset as the catalog has it.
pub(crate) fn take(
    txn: &mut Txn,
    dataset_id: ObjectId,
    name: &SnapshotName,
    guid: Guid,
    created: i64,
) -> Result<ObjectId> {
    if Catalog(&txn.catalog).snapshot_called(dataset_id, name.short())?.is_some() {
        return Err(Error::DatasetExists { name: name.to_string() });
    }
    add(txn, dataset_id, name.short().into(), guid, created, false)
}

/// As [`take`], under a name that is known to be free.
pub(crate) fn add(
    txn: &mut Txn,
    dataset_id: ObjectId,
    name: String,
    guid: Guid,
    created: i64,
    is_hidden: bool,
) -> Result<ObjectId> {
    let mut dataset = Catalog(&txn.catalog).dataset(dataset_id)?;
    let id = ObjectId(txn.take_txg().0);
    let snapshot = Snapshot {
        dataset: dataset_id,
        name,
        guid,
        created,
        version: dataset.version.clone(),
        previous: dataset.previous.replace(id),
        dead: std::mem::replace(&mut dataset.dead, DeadList::new(id.txg())),
        unique_bytes: 0,
        is_hidden,
        volume: dataset.volume,
    };
    snapshot_index::enter(&mut txn.catalog, id, &snapshot)?;
    accounting::save(txn, dataset_id, &dataset)?;
    txn.settle().map(|()| id)
}

/// Removes a snapshot that has no clone, and queues the freeing of what only it had.
pub(crate) fn remove(txn: &mut Txn, id: ObjectId) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let snapshot = catalog.snapshot(id)?;
    let mut dataset = catalog.dataset(snapshot.dataset)?;
    let next = catalog.snapshots(snapshot.dataset, Some(id)).next().transpose()?;
    let mut next = next.map(|id| catalog.snapshot(id).map(|next| (id, next))).transpose()?;
    let after = next.as_ref().map_or(dataset.dead, |(_, next)| next.dead);
    let previous_txg = Txg::of(snapshot.previous);

    // The successor's dead list holds what this snapshot has and the successor lacks. Blocks in it that were
    // born after the previous snapshot belong to this one alone, and are freed. Those born between the two
    // snapshots before this one now belong to the previous one alone.
    let freed = dead::total(&txn.dead_lists, dead::born_after(after.id, previous_txg))?;
    if let Some(previous_id) = snapshot.previous.filter(|_| snapshot.previous != dataset.origin) {
        let mut previous = catalog.snapshot(previous_id)?;
        let unique = dead::total(
            &txn.dead_lists,
            dead::born_between(after.id, Txg::of(previous.previous), previous_txg),
        )?;
        previous.unique_bytes = previous.unique_bytes.saturating_add(unique.allocated);
        txn.catalog.put(Kind::Snapshot.of(previous_id), &previous)?;
    }
    dataset.used_by_snapshots -= freed;

    // The shorter dead list is merged into the longer, so that no order of removal takes quadratic time.
    let kept = DeadList { total: after.total - freed, ..after };
    let (from, into) = if kept.total.allocated < snapshot.dead.total.allocated {
        (kept, snapshot.dead)
    } else {
        (snapshot.dead, kept)
    };
    let merged = DeadList { id: into.id, total: from.total + into.total };
    if freed.allocated > 0 {
        reclaim::queue(txn, &Job::TrimList { list: after.id, born_after: previous_txg })?;
    }
    if from.total.allocated > 0 {
        reclaim::queue(txn, &Job::MergeList { from: from.id, into: into.id })?;
    }

    if let Some((next_id, next)) = &mut next {
        let catalog = Catalog(&txn.catalog);
        let beyond = catalog.snapshots(snapshot.dataset, Some(*next_id)).next().transpose()?;
        let beyond = beyond.map_or(Ok(dataset.dead), |id| catalog.snapshot(id).map(|beyond| beyond.dead))?;
        let unique = dead::total(&txn.dead_lists, dead::born_between(beyond.id, previous_txg, id.txg()))?;
        next.unique_bytes = next.unique_bytes.saturating_add(unique.allocated);
        (next.previous, next.dead) = (snapshot.previous, merged);
        txn.catalog.put(Kind::Snapshot.of(*next_id), next)?;
    } else {
        (dataset.previous, dataset.dead) = (snapshot.previous, merged);
    }
    snapshot_index::withdraw(&mut txn.catalog, id, &snapshot)?;
    txn.catalog.remove_range(Key::object(id.0))?;
    accounting::save(txn, snapshot.dataset, &dataset)
}

/// Returns a dataset to its newest snapshot, or to its origin if it has none. Its mount must be paused.
pub(crate) fn revert(txn: &mut Txn, dataset_id: ObjectId) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let mut dataset = catalog.dataset(dataset_id)?;
    let Some(id) = dataset.previous else { return Ok(()) };
    let mut snapshot = catalog.snapshot(id)?;
    let revived = dead::total(&txn.dead_lists, dead::born_after(dataset.dead.id, Txg::of(dataset.origin)))?;
    let written = dataset.version.referenced - (snapshot.version.referenced - dataset.dead.total);
    dataset.used_by_snapshots -= revived;
    dataset.used_by_dataset = dataset.used_by_dataset + revived - written;

    log::discard(txn, dataset_id)?;
    let abandoned = std::mem::replace(&mut dataset.version, snapshot.version.clone());
    let list = std::mem::replace(&mut dataset.dead, DeadList::new(txn.take_txg())).id;
    reclaim::queue(txn, &Job::FreeTree { root: abandoned.root, born_after: id.txg(), resume: Key::MIN })?;
    reclaim::queue(txn, &Job::ForgetList { list })?;
    if snapshot.dataset == dataset_id {
        snapshot.unique_bytes = 0;
        txn.catalog.put(Kind::Snapshot.of(id), &snapshot)?;
    }
    accounting::save(txn, dataset_id, &dataset)?;
    volume::record_size(txn, dataset_id, snapshot.volume)
}

/// A snapshot's holds: when each tag was placed.
pub(crate) fn holds(snapshot: ObjectId) -> Names<i64> {
    names(Kind::Hold, snapshot)
}

/// The snapshot called `name` and, if `recursive`, its namesakes in descendants.
pub(crate) fn namesakes(catalog: Catalog<'_>, name: &SnapshotName, recursive: bool) -> Result<Vec<ObjectId>> {
    catalog.find_snapshot(name)?;
    let datasets = catalog.find_all(name.dataset(), recursive)?;
    datasets.iter().filter_map(|(_, id)| catalog.snapshot_called(*id, name.short()).transpose()).collect()
}

pub(crate) fn hold(txn: &mut Txn, id: ObjectId, tag: &str) -> Result<()> {
    let name = Catalog(&txn.catalog).snapshot_name(id)?;
    if !(1..=MAX_TAG_BYTES).contains(&tag.len()) {
        return Err(Error::refused(name, format!("a tag must have 1 to {MAX_TAG_BYTES} bytes")));
    } else if holds(id).get(&txn.catalog, tag.as_bytes())?.is_some() {
        return Err(Error::refused(name, Condition::TagExists.text()));
    }
    holds(id).set(&mut txn.catalog, tag.as_bytes(), &Timestamp::now().seconds).map(drop)
}

pub(crate) fn release(txn: &mut Txn, id: ObjectId, tag: &str) -> Result<()> {
    match holds(id).remove(&mut txn.catalog, tag.as_bytes())? {
        Some(_) => Ok(()),
        None => Err(Error::refused(Catalog(&txn.catalog).snapshot_name(id)?, Condition::NoSuchTag.text())),
    }
}

pub(crate) fn bookmarks(dataset: ObjectId) -> Names<Bookmark> {
    names(Kind::Bookmark, dataset)
}

/// What a bookmark of a snapshot, or of another bookmark, would hold.
pub(crate) fn mark_of(catalog: Catalog<'_>, source: &Name) -> Result<Bookmark> {
    match source {
        Name::Bookmark(name) => catalog.find_bookmark(name),
        Name::Snapshot(name) => {
            let id = catalog.find_snapshot(name)?;
            let Snapshot { guid, created, .. } = catalog.snapshot(id)?;
            Ok(Bookmark { guid, txg: id.txg(), created })
        }
        Name::Dataset(name) => Err(Error::refused(name, "it is neither a snapshot nor a bookmark")),
    }
}

pub(crate) fn bookmark(txn: &mut Txn, source: &Name, name: &BookmarkName) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let (mark, dataset) = (mark_of(catalog, source)?, catalog.find(name.dataset())?);
    if source.dataset() != name.dataset() {
        return Err(Error::refused(name, "a bookmark must be in the dataset of its source"));
    } else if bookmarks(dataset).get(catalog.0, name.short().as_bytes())?.is_some() {
        return Err(Error::refused(name, Condition::BookmarkExists.text()));
    }
    bookmarks(dataset).set(&mut txn.catalog, name.short().as_bytes(), &mark).map(drop)
}

pub(crate) fn remove_bookmark(txn: &mut Txn, name: &BookmarkName) -> Result<()> {
    let dataset = Catalog(&txn.catalog).find(name.dataset())?;
    bookmarks(dataset)
        .remove(&mut txn.catalog, name.short().as_bytes())?
        .map(drop)
        .ok_or_else(|| missing(name))
}

/// Whether the state of `owner` at `txg` is one that `dataset` had passed through by `until`.
pub(crate) fn is_in_history(
    catalog: Catalog<'_>,
    owner: ObjectId,
    txg: Txg,
    mut dataset: ObjectId,
    mut until: Txg,
) -> Result<bool> {
    while dataset != owner {
        let Some(origin) = catalog.dataset(dataset)?.origin.filter(|origin| origin.txg() < until) else {
            return Ok(false);
        };
        (dataset, until) = (catalog.snapshot(origin)?.dataset, origin.txg());
    }
    Ok(txg <= until)
}
