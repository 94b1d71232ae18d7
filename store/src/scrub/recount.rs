//! Rebuilding the space map, the accounting, the dead lists and the counts from the trees.
//!
//! All four can be derived, so losing them loses no data. It takes two commits,
//! because a rebuilt page of the map has no free unit until it is committed.
//! `needs_recount` is set between them, and a dead list that is too short can
//! only leak, so a crash there is harmless.

use std::sync::atomic::Ordering::Relaxed;

use super::counts::{Audit, Correction};
use super::inventory::{Inventory, Owner};
use super::survey::{Digest, Survey};
use crate::Result;
use crate::dataset::catalog::Catalog;
use crate::dataset::dead;
use crate::engine::Engine;
use crate::format::catalog::{Kind, POOL};
use crate::format::node::Key;
use crate::space::Priority;
use crate::tree::{NodeReader, Side, diff};
use crate::txn::Txn;

/// Recounts if a commit through this handle has asked for it.
///
/// That commit stands whatever happens here, and the next scrub tries again.
pub(crate) fn recount_if_due(engine: &Engine) {
    if engine.store.is_recount_due.swap(false, Relaxed) {
        let _ = recount(engine);
    }
}

/// Frees nothing while a node of the catalog or of a dataset is unreadable: it
/// may be read another day, and then what is beneath it must still be there.
pub(super) fn recount(engine: &Engine) -> Result<bool> {
    let store = &engine.store;
    let mut txn = Txn::begin_unreleased(engine.lock()?, Priority::Destroy)?;
    let root = txn.root.clone();
    let surveyed = store.pool_tree(root.catalog.clone());
    let inventory = Inventory::read(Catalog(&surveyed), &root);
    let lists = match Digest::of_stored(&txn.dead_lists) {
        Err(error) if error.is_damage() => None,
        lists => Some(lists?),
    };
    let is_wanted = |owner| owner != Owner::Sharing && (owner != Owner::DeadLists || lists.is_some());
    let mut survey = Survey::take(&inventory, is_wanted)?;
    let audit = match Audit::take(store, &root.sharing, &survey.census) {
        Err(error) if error.is_damage() => None,
        audit => Some(audit?),
    };
    let correction = Correction::plan(store, &root.sharing, audit.as_ref());
    if correction.keeps_table() {
        survey.add_trees(&inventory, |owner| owner == Owner::Sharing)?;
    }
    if !survey.is_complete || !survey.findings.problems.is_empty() {
        if lists.is_none() {
            // Damaged dead lists are dropped, or they would stop the destroy that
            // removes the last damaged node.
            (txn.dead_lists, txn.root.needs_recount) = (store.pool_tree(None), true);
            txn.commit()?;
        }
        return Ok(false);
    }

    // The sweep frees the old table's blocks. A pin keeps them readable, so that its
    // fingerprints can be carried over.
    let pin = correction.reads_old_table().then(|| store.view()).transpose()?;
    txn.blocks.allocator().sweep(&survey.reachable)?;
    correction.begin(&txn)?;
    if lists.is_none() {
        txn.dead_lists = store.pool_tree(None);
    }
    // The sweep has freed all that the queue would have.
    txn.catalog.remove_range(Kind::Job.of(POOL).onwards())?;
    for &id in &inventory.detached {
        for snapshot in inventory.catalog.snapshots(id, None) {
            txn.catalog.remove_range(Key::object(snapshot?.0))?;
        }
        txn.catalog.remove_range(Key::object(id.0))?;
    }
    // Dead-list entries that the reclaim queue had yet to remove now point to free space.
    let mut lists = lists.unwrap_or_default();
    let mut right = std::collections::BTreeSet::new();
    inventory.for_each_tree(|tree| {
        let Some(chained) = &tree.chained else { return Ok(()) };
        if lists.get(&chained.dead.id) == Some(&survey.dropped_by(chained.object)) {
            lists.remove(&chained.dead.id);
            right.insert(chained.dead.id);
        }
        Ok(())
    })?;
    for list in lists.keys() {
        txn.dead_lists.remove_range(Key::object(list.0))?;
    }
    txn.root.needs_recount = true;
    txn.checkpoint()?;
    correction.finish(&mut txn, &survey.census)?;
    drop(pin);

    // Nothing that this transaction frees is reused before it commits, so its base stays readable.
    let root = txn.root.clone();
    let base = store.pool_tree(root.catalog.clone());
    let inventory = Inventory::read(Catalog(&base), &root);
    if let Some(gap) = inventory.gap {
        return Err(gap);
    }
    let reader = NodeReader::new(store.vdev.clone(), None);
    inventory.for_each_tree(|tree| {
        let (Some(chained), Some(previous)) = (&tree.chained, tree.previous) else { return Ok(()) };
        if right.contains(&chained.dead.id) || survey.dropped_by(chained.object) == Digest::default() {
            return Ok(());
        }
        let previous = inventory.catalog.snapshot(previous)?.version.root;
        diff(&reader, Some(&previous), Some(tree.root), |side, difference| {
            let Some(pointer) = difference.pointer().filter(|_| side == Side::Old) else { return Ok(()) };
            dead::add(&mut txn.dead_lists, chained.dead.id, pointer).and_then(|()| txn.settle())
        })
    })?;
    correct_accounting(&mut txn, &inventory, &survey)?;
    txn.root.needs_recount = false;
    txn.commit().map(|()| true)
}

fn correct_accounting(txn: &mut Txn, inventory: &Inventory<'_>, survey: &Survey) -> Result<()> {
    for snapshot in inventory.snapshots() {
        let (id, stored) = snapshot?;
        let right = survey.corrected_snapshot(id, &stored);
        if right != stored {
            txn.catalog.put(Kind::Snapshot.of(id), &right)?;
            txn.settle()?;
        }
    }
    for (id, right) in survey.corrected_datasets(inventory) {
        if right != inventory.datasets[&id] {
            txn.catalog.put(Kind::Dataset.of(id), &right)?;
        }
    }
    Ok(())
}
