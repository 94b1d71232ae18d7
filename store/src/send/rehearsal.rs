//! The destination of a dry run: it verifies every snapshot, and enters it in a catalog that is never written.
//!
//! That catalog has the right names and relations. Its figures, and the trees of new snapshots, mean nothing.

use std::cell::RefCell;
use std::collections::HashSet;

use super::builder::{Builder, no_lender};
use super::destination::{Destination, Edit, Stage, Taken};
use super::input::{Blocks, Input, Part};
use super::invalid;
use super::options::ReceiveEvent;
use super::target::{Incoming, Target};
use crate::dataset::catalog::{Catalog, names};
use crate::dataset::destroy::Doomed;
use crate::dataset::{clones, create, partial, snapshot_index};
use crate::format::Malformed;
use crate::format::catalog::{Dataset, Encryption, Kind, Received, Snapshot, Version};
use crate::format::ids::{ObjectId, Txg};
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::format::stream::{Begin, End, Repeat};
use crate::space::Priority;
use crate::tree::Tree;
use crate::txn::Txn;
use crate::{DatasetName, Error, Result};

pub(crate) struct Rehearsal {
    scratch: RefCell<Scratch>,
    /// The pool has the snapshots from before this txg. Later ones have only been rehearsed.
    start: Txg,
    /// The hashes of the records that the stream may repeat.
    recurring: RefCell<HashSet<[u8; 32]>>,
}

struct Scratch {
    catalog: Tree,
    next: Txg,
    in_use: Vec<ObjectId>,
}

impl Rehearsal {
    /// `catalog` is that of a pinned root, whose next txg is `start`. `in_use` is what is mounted or shared.
    pub(crate) fn new(catalog: Tree, start: Txg, in_use: Vec<ObjectId>) -> Self {
        Self {
            scratch: RefCell::new(Scratch { catalog, next: start, in_use }),
            start,
            recurring: RefCell::default(),
        }
    }

    /// Checks a snapshot's frames, and returns its root. Without a builder, it checks only what refers to records.
    fn verify(
        &self,
        begin: &Begin,
        mut builder: Option<Builder>,
        input: &Input<'_>,
    ) -> Result<(End, Option<Pointer>)> {
        let mut recurring = self.recurring.borrow_mut();
        loop {
            let blocks = match input.next_part()? {
                Part::Stalled => continue,
                Part::Blocks(blocks) => blocks,
                Part::End(end) => {
                    let root = builder.map(|mut builder| builder.finish(&end)).transpose()?;
                    return Ok((end, root));
                }
            };
            match &blocks {
                Blocks::Records(records) => {
                    let noted = records.each().filter(|(_, _, note)| note.recurs);
                    recurring.extend(noted.map(|(size, bytes, _)| Repeat::digest(&bytes[..size])));
                }
                Blocks::Repeat(repeat) if !begin.is_resumed && !recurring.contains(&repeat.digest) => {
                    return Err(invalid(Malformed("reference to a record")));
                }
                _ => {}
            }
            builder.iter_mut().try_for_each(|builder| builder.add(None, &blocks))?;
            input.recycle(blocks);
        }
    }
}

impl Destination for Rehearsal {
    fn edit(&self, _: Priority, _: &str, edit: Edit<'_>) -> Result<Vec<ReceiveEvent>> {
        let (mut scratch, mut events) = (self.scratch.borrow_mut(), Vec::new());
        let before = scratch.catalog.fork();
        edit(&mut *scratch, &mut events).inspect_err(|_| scratch.catalog = before).map(|()| events)
    }

    fn take(&self, incoming: &Incoming<'_>, input: &Input<'_>, _: &mut Option<ObjectId>) -> Result<Taken> {
        let mut scratch = self.scratch.borrow_mut();
        let (catalog, begin) = (scratch.catalog(), &incoming.begin);
        let saved = incoming.partial(catalog)?;
        incoming.check_resumes(saved.as_ref())?;
        let target = incoming.target(catalog)?;
        let mut builder = match &saved {
            Some(saved) => Builder::new(
                partial::pieces(catalog, saved.id).collect::<Result<_>>()?,
                saved.received,
                begin,
            ),
            None => Builder::new(Vec::new(), Received::default(), begin),
        };
        let is_stored = |id: &ObjectId| id.txg() < self.start;
        builder.open_trees(catalog, target.base.filter(is_stored), target.lender.filter(is_stored))?;
        builder.trusts_stream = target.lender.is_some_and(|id| !is_stored(&id));
        if builder.lender.is_none() && !builder.trusts_stream && incoming.is_spare {
            return Err(no_lender(&begin.position.source));
        }
        // What follows a failure in the middle of a snapshot could not be verified, so that ends the run.
        let (end, root) = self.verify(begin, Some(builder), input).map_err(|error| match error {
            Error::Damaged(_) => {
                Error::InvalidStream { reason: format!("the stream cannot be verified: {error}") }
            }
            error => error,
        })?;
        if let Some(saved) = saved {
            partial::forget(&mut scratch.catalog, saved.id)?;
        }
        scratch.publish(incoming, target, root.ok_or(Malformed("root"))?, end)
    }

    fn pass_over(&self, begin: &Begin, input: &Input<'_>) -> Result<End> {
        let mut builder = Builder::new(Vec::new(), Received::default(), begin);
        builder.trusts_stream = true;
        self.verify(begin, Some(builder).filter(|_| !begin.is_resumed), input).map(|(end, _)| end)
    }

    fn end_stream(&self) {
        self.recurring.take();
    }
}

impl Scratch {
    fn new_id(&mut self) -> ObjectId {
        let id = ObjectId(self.next.0);
        self.next = self.next.next();
        id
    }

    fn publish(&mut self, incoming: &Incoming<'_>, target: Target, root: Pointer, end: End) -> Result<Taken> {
        let (begin, mut events) = (&incoming.begin, Vec::new());
        let id = if target.exists {
            target.nearest
        } else {
            self.create(target.nearest, incoming.name.dataset())?
        };
        partial::stop_awaiting(&mut self.catalog, id)?;
        if let Some(base) = target.base {
            let later = incoming.later_snapshots(self.catalog(), id, base)?;
            events.extend(
                later.names(self.catalog())?.into_iter().map(|name| ReceiveEvent::Destroyed { name }),
            );
            self.destroy(later)?;
            if self.catalog().snapshot(base)?.dataset != id {
                clones::set_origin(&mut self.catalog, id, Some(base))?;
            }
        }
        let (snapshot, old) = (self.new_id(), self.catalog().dataset(id)?);
        let version = Version { root, ..old.version.clone() };
        let record = Snapshot {
            dataset: id,
            name: incoming.name.short().into(),
            guid: begin.position.guid,
            created: begin.created,
            version: version.clone(),
            previous: target.base,
            dead: old.dead,
            unique_bytes: 0,
            is_hidden: false,
            volume: begin.volume,
        };
        snapshot_index::enter(&mut self.catalog, snapshot, &record)?;
        let dataset = Dataset {
            guid: incoming.identity.unwrap_or(old.guid),
            version,
            encryption: begin.sealing.as_ref().map(|it| Encryption::sealed_as(it, id)),
            lineage: begin.lineage,
            previous: Some(snapshot),
            volume: begin.volume,
            ..old
        };
        self.catalog.put(Kind::Dataset.of(id), &dataset)?;
        let has_other_origin = target.base.is_some() && dataset.origin == target.base;
        Ok(Taken { dataset: id, snapshot, has_other_origin, end, events })
    }

    fn remove_snapshot(&mut self, id: ObjectId) -> Result<()> {
        let snapshot = self.catalog().snapshot(id)?;
        let (owner, previous) = (snapshot.dataset, snapshot.previous);
        let next = self.catalog().snapshots(owner, Some(id)).next().transpose()?;
        match next {
            Some(next) => {
                let record = Snapshot { previous, ..self.catalog().snapshot(next)? };
                self.catalog.put(Kind::Snapshot.of(next), &record)?;
            }
            None => {
                let record = Dataset { previous, ..self.catalog().dataset(owner)? };
                self.catalog.put(Kind::Dataset.of(owner), &record)?;
            }
        }
        snapshot_index::withdraw(&mut self.catalog, id, &snapshot)?;
        self.catalog.remove_range(Key::object(id.0))
    }
}

impl Stage for Scratch {
    fn catalog(&self) -> Catalog<'_> {
        Catalog(&self.catalog)
    }

    fn tree(&mut self) -> &mut Tree {
        &mut self.catalog
    }

    fn txn(&mut self) -> Option<&mut Txn> {
        None
    }

    fn now(&self) -> Txg {
        self.next
    }

    fn is_in_use(&self, id: ObjectId) -> bool {
        self.in_use.contains(&id)
    }

    fn create(&mut self, parent: ObjectId, name: &DatasetName) -> Result<ObjectId> {
        let id = self.new_id();
        let dataset = create::new_record(id, Some(parent), name, self.catalog().dataset(parent)?.version);
        names(Kind::Child, parent).set(&mut self.catalog, dataset.name.as_bytes(), &id)?;
        self.catalog.put(Kind::Dataset.of(id), &dataset).map(|()| id)
    }

    fn promote(&mut self, clone: ObjectId) -> Result<()> {
        let pivot = self.catalog().dataset(clone)?.origin.ok_or(Malformed("origin"))?;
        let source = self.catalog().snapshot(pivot)?.dataset;
        while clones::take_over_oldest(&mut self.catalog, clone, source, pivot)? {}
        clones::swap_origins(&mut self.catalog, clone, source, pivot)
    }

    fn destroy(&mut self, doomed: Doomed) -> Result<()> {
        for id in doomed.datasets() {
            let snapshots = self.catalog().snapshots(id, None).collect::<Result<Vec<_>>>()?;
            snapshots
                .into_iter()
                .try_for_each(|snapshot| self.catalog.remove_range(Key::object(snapshot.0)))?;
            clones::set_origin(&mut self.catalog, id, None)?;
            let Dataset { parent, name, .. } = self.catalog().dataset(id)?;
            let parent = parent.ok_or(Malformed("dataset hierarchy"))?;
            names::<ObjectId>(Kind::Child, parent).remove(&mut self.catalog, name.as_bytes())?;
            self.catalog.remove_range(Key::object(id.0))?;
        }
        doomed.single_snapshots().try_for_each(|id| self.remove_snapshot(id))
    }
}
