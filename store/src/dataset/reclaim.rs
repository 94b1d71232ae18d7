//! The persistent queue of freeing, which is worked off in bounded steps.
//!
//! The pool is consistent after every step, so a step may be committed, and a
//! crash leaves the rest to the next writer.

use std::ops::Range;
use std::time::Instant;

use super::catalog::Catalog;
use super::{dead, history, snapshot_index};
use crate::format::catalog::{Dead, Job, Kind, POOL};
use crate::format::ids::{ListId, ObjectId, Txg};
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::format::wire::ensure;
use crate::sharing::Blocks;
use crate::space::Priority;
use crate::tree::{Flow, Item, NodeReader, Place, Visitor, walk};
use crate::txn::{TIME_SLICE, Txn};
use crate::{Error, Result};

/// The dead-list entries, and the tree references, that one step deals with.
const ENTRIES_PER_STEP: usize = 256;
const REFERENCES_PER_STEP: usize = 64 * ENTRIES_PER_STEP;
/// The steps between commits.
const STEPS_PER_COMMIT: usize = 1024;

pub(crate) fn queue(txn: &mut Txn, job: &Job) -> Result<()> {
    let index = history::next_index(&txn.catalog, Kind::Job)?;
    txn.catalog.put(Kind::Job.of(POOL).at(index), job)
}

pub(crate) fn has_jobs(catalog: Catalog<'_>) -> Result<bool> {
    Ok(catalog.0.first(Kind::Job.of(POOL).onwards())?.is_some())
}

/// Whether a commit is due before the metadata outgrows the room that is left.
pub(crate) fn is_cramped(txn: &Txn) -> bool {
    txn.flush_cost_bytes() > txn.room_bytes(Priority::Remove)
}

/// Works on the queue for one commit's worth. True if it is then empty.
pub(crate) fn work(txn: &mut Txn) -> Result<bool> {
    let start = Instant::now();
    for _ in 0..STEPS_PER_COMMIT {
        let Some(item) = txn.catalog.first(Kind::Job.of(POOL).onwards())? else { return Ok(true) };
        match step(txn, item.value.decode()?)? {
            Some(rest) => txn.catalog.put(item.key, &rest)?,
            None => drop(txn.catalog.remove(item.key)?),
        }
        txn.settle()?;
        if is_cramped(txn) || (txn.store().is_thread_waiting() && start.elapsed() >= TIME_SLICE) {
            break;
        }
    }
    has_jobs(Catalog(&txn.catalog)).map(|has_jobs| !has_jobs)
}

/// Empties the queue, committing along the way where it must, under one lock.
pub(crate) fn drain(txn: &mut Txn) -> Result<()> {
    while !work(txn)? {
        txn.checkpoint()?;
    }
    if is_cramped(txn) { txn.checkpoint() } else { Ok(()) }
}

/// Does a bounded part of a job, and returns what is left of it.
fn step(txn: &mut Txn, job: Job) -> Result<Option<Job>> {
    let is_done = match job {
        Job::TrimList { list, born_after } => {
            take_entries(txn, dead::born_after(list, born_after), |txn, key, dead| {
                txn.blocks.free_many(&dead.placement, Txg(key.kind), dead.count)
            })?
        }
        Job::ForgetList { list } => take_entries(txn, Key::object(list.0), |_, _, _| Ok(()))?,
        Job::MergeList { from, into } => {
            ensure(from != into, "reclaim job")?;
            take_entries(txn, Key::object(from.0), |txn, key, dead| {
                dead::add_entry(&mut txn.dead_lists, Key { object: into.0, ..key }, dead)
            })?
        }
        Job::RemoveDataset { dataset } => remove_dataset(txn, dataset)?,
        Job::FreeTree { root, born_after, resume } => {
            let mut freer = Freer { blocks: &txn.blocks, born_after, resume, freed: 0, met_damage: false };
            let is_done = walk(&NodeReader::new(txn.store().vdev.clone(), None), &root, &mut freer)?;
            let Freer { resume, met_damage, .. } = freer;
            if met_damage {
                txn.note_leak();
            }
            return Ok((!is_done).then_some(Job::FreeTree { root, born_after, resume }));
        }
    };
    Ok((!is_done).then_some(job))
}

/// Takes some entries of `range` off the dead lists. True if none is left.
fn take_entries(
    txn: &mut Txn,
    range: Range<Key>,
    mut dispose: impl FnMut(&mut Txn, Key, Dead) -> Result<()>,
) -> Result<bool> {
    let items: Vec<Item> =
        txn.dead_lists.range(range.clone()).take(ENTRIES_PER_STEP).collect::<Result<_>>()?;
    let Some(last) = items.last() else { return Ok(true) };
    txn.dead_lists.remove_range(range.start..last.key.successor())?;
    items.iter().try_for_each(|item| dispose(txn, item.key, item.value.decode()?))?;
    Ok(items.len() < ENTRIES_PER_STEP)
}

/// Removes a detached dataset's oldest snapshot, or at last the dataset. True once it is gone.
fn remove_dataset(txn: &mut Txn, id: ObjectId) -> Result<bool> {
    let catalog = Catalog(&txn.catalog);
    let dataset = catalog.dataset(id)?;
    // Blocks born before the origin belong to the origin, and are not freed here.
    let born_after = Txg::of(dataset.origin);
    let oldest = catalog.snapshots(id, None).next().transpose()?;
    let oldest = oldest.map(|id| catalog.snapshot(id).map(|snapshot| (id, snapshot))).transpose()?;
    let list: ListId = oldest.as_ref().map_or(dataset.dead.id, |(_, snapshot)| snapshot.dead.id);
    if step(txn, Job::TrimList { list, born_after })?.is_some()
        || step(txn, Job::ForgetList { list })?.is_some()
    {
        return Ok(false);
    }
    if let Some((id, snapshot)) = oldest {
        snapshot_index::withdraw(&mut txn.catalog, id, &snapshot)?;
        return txn.catalog.remove_range(Key::object(id.0)).map(|()| false);
    }
    queue(txn, &Job::FreeTree { root: dataset.version.root, born_after, resume: Key::MIN })?;
    txn.catalog.remove_range(Key::object(id.0)).map(|()| true)
}

/// Frees a tree from left to right, each node after what is beneath it.
struct Freer<'a> {
    blocks: &'a Blocks,
    born_after: Txg,
    /// Where to go on: every subtree that ends at or before this key has been freed.
    resume: Key,
    freed: usize,
    met_damage: bool,
}

impl Freer<'_> {
    fn free(&mut self, pointer: &Pointer) -> Result<()> {
        self.freed += 1;
        self.blocks.free(&pointer.local.placement, pointer.birth())
    }
}

impl Visitor for Freer<'_> {
    fn enter(&mut self, pointer: &Pointer, place: &Place) -> Result<Flow> {
        if pointer.birth() <= self.born_after || place.end <= self.resume {
            Ok(Flow::Skip)
        } else if self.freed >= REFERENCES_PER_STEP {
            self.resume = place.first;
            Ok(Flow::Stop)
        } else {
            Ok(Flow::Descend)
        }
    }

    fn record(&mut self, _: Key, pointer: &Pointer) -> Result<()> {
        if pointer.birth() > self.born_after { self.free(pointer) } else { Ok(()) }
    }

    fn leave(&mut self, pointer: &Pointer, _: &[u8]) -> Result<()> {
        self.free(pointer)
    }

    fn lost(&mut self, pointer: &Pointer, _: &Place, error: Error) -> Result<()> {
        self.met_damage = true;
        if error.is_damage() { self.free(pointer) } else { Err(error) }
    }
}
