//! Keeping a replica like its sender, by the manifest that a stream begins with.
//!
//! Before the first snapshot, datasets and snapshots get the sender's names, and clones are promoted. Each snapshot
//! then goes to its dataset, whatever that is called. After the last come properties, holds and pruning, so a stream
//! that is cut destroys nothing. Every step is a transaction of its own, and does nothing if it is done again.

mod admit;
mod arrange;
mod manifest;
mod prune;
mod survey;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

pub(super) use manifest::Manifest;

use self::arrange::Arranger;
use self::manifest::{Index, Position, Sender, TOP};
use self::survey::Survey;
use super::destination::{Destination, Taken};
use super::options::{ReceiveEvent, ReceiveOptions};
use super::target::Incoming;
use super::{invalid, is_of_one_dataset};
use crate::dataset::{partial, snapshots};
use crate::format::Malformed;
use crate::format::ids::ObjectId;
use crate::format::stream::Begin;
use crate::space::Priority;
use crate::{DatasetName, Error, Result};

/// What the target was to the stream, before anything was received.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Footing {
    /// It was a replica of the sender, from which the stream goes on.
    Behind,
    /// It did not exist, or had nothing of the sender's. What was beneath it before the id `since` is left alone.
    Unrelated { since: ObjectId },
    /// It was a replica of the sender at another time, which may be later.
    Outdated,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Follower {
    manifest: Manifest,
    top: DatasetName,
    footing: Option<Footing>,
    is_arranged: bool,
    /// The datasets that are not up to date, and whether that is for lack of space.
    failed: BTreeMap<Position, bool>,
    /// The datasets whose failure has been reported here, and not by the caller.
    complaints: BTreeSet<Position>,
    /// A dataset that has just begun as a clone, and may be due for promotion.
    unsettled: Option<Position>,
    #[serde(skip)]
    index: Option<Index>,
    #[serde(skip)]
    survey: Option<Survey>,
    /// For each dataset that the stream has come to, its newest snapshot that was here by then.
    #[serde(skip)]
    present: HashMap<Position, Option<usize>>,
}

/// Where a follower works, and for whom.
struct Job<'a, 'b> {
    destination: &'a dyn Destination,
    options: &'a ReceiveOptions,
    report: &'a mut (dyn FnMut(ReceiveEvent) + 'b),
}

impl Follower {
    pub(super) fn new(manifest: Manifest, top: DatasetName) -> Self {
        let (failed, complaints, present) = Default::default();
        Self {
            manifest,
            top,
            footing: None,
            is_arranged: false,
            failed,
            complaints,
            unsettled: None,
            index: None,
            survey: None,
            present,
        }
    }

    pub(super) fn is_recursive(&self) -> bool {
        self.manifest.scope.is_recursive
    }

    /// Whether the rest of the stream is of use if the dataset at `path` cannot be received.
    pub(super) fn can_do_without(&self, path: &str) -> bool {
        match self.footing {
            Some(Footing::Unrelated { .. }) => !path.is_empty(),
            footing => footing.is_some(),
        }
    }

    /// How many datasets it has reported as failed that the caller has not.
    pub(super) fn complaints(&self) -> u64 {
        self.complaints.iter().filter(|at| !self.failed.contains_key(at)).count() as u64
    }

    fn sender(&mut self) -> Result<Sender<'_>> {
        let index = self.index.take().map_or_else(|| Index::new(&self.manifest), Ok)?;
        Ok(Sender(&self.manifest, self.index.insert(index)))
    }

    fn position(&mut self, path: &str) -> Result<Position> {
        self.sender()?.at_path(path).ok_or_else(|| invalid(Malformed("manifest")))
    }

    pub(super) fn note_failure(&mut self, path: &str, error: &Error) {
        if let Ok(at) = self.position(path) {
            self.failed.insert(at, error.is_out_of_space());
        }
    }

    pub(super) fn note_arrival(&mut self, begin: &Begin, taken: &Taken) {
        let Ok(at) = self.position(&begin.path) else { return };
        // A dataset that has gone on from another's snapshot may have been promoted past that.
        if taken.has_other_origin {
            self.unsettled = Some(at);
        }
        if let Some(survey) = &mut self.survey {
            survey.pair(at, taken.dataset);
            survey.add_snapshot(begin.position.guid, taken.snapshot);
        }
    }

    /// Runs one transaction on the replica.
    fn edit<T>(
        &mut self,
        job: &mut Job<'_, '_>,
        priority: Priority,
        mut work: impl FnMut(&mut Arranger<'_>) -> Result<T>,
    ) -> Result<T> {
        let (footing, mut known, mut outcome) = (self.footing, self.survey.take(), None);
        let since = if let Some(Footing::Unrelated { since }) = footing { since } else { ObjectId(0) };
        let (top, prunes) = (&self.top.clone(), job.options.prune);
        let command = format!("receive {}{top}", if prunes { "--prune " } else { "" });
        let sender = self.sender()?;
        let events = job.destination.edit(priority, &command, &mut |stage, events| {
            let survey =
                known.take().map_or_else(|| Survey::take(stage.catalog(), sender, top, since), Ok)?;
            let (survey, may_displace) = (known.insert(survey), footing == Some(Footing::Behind));
            outcome = Some(work(&mut Arranger { stage, events, sender, survey, top, may_displace, prunes })?);
            Ok(())
        })?;
        // After a failure the survey is dropped, since it has changes that the pool has not.
        self.survey = known;
        events.into_iter().for_each(&mut *job.report);
        outcome.ok_or(Error::Aborted)
    }

    /// Reports that a dataset is not as it is at the sender, unless the error is one that ends the receive.
    fn complain(&mut self, job: &mut Job<'_, '_>, at: Position, error: Error) -> Result<()> {
        if !is_of_one_dataset(&error) {
            return Err(error);
        }
        let top = self.top.clone();
        let name = format!("{top}{}", self.sender()?.carried(at).map_or("", |carried| &carried.path));
        if self.complaints.insert(at) && !self.failed.contains_key(&at) {
            (job.report)(ReceiveEvent::Failed { name, error });
        }
        Ok(())
    }

    /// Does `work` for each carried dataset, in one transaction. One for which it fails is reported, and left out.
    fn for_each(
        &mut self,
        job: &mut Job<'_, '_>,
        work: impl Fn(&mut Arranger<'_>, Position) -> Result<()>,
    ) -> Result<()> {
        self.leaving_out(job, |arranger, left_out| {
            let mut due = arranger.sender.all_carried().filter(|(at, _)| !left_out.contains(at));
            due.try_for_each(|(at, _)| work(arranger, at).map_err(|error| (at, error)))
        })
    }

    fn leaving_out(
        &mut self,
        job: &mut Job<'_, '_>,
        work: impl Fn(&mut Arranger<'_>, &BTreeSet<Position>) -> Result<(), (Position, Error)>,
    ) -> Result<()> {
        let mut left_out = BTreeSet::new();
        loop {
            let mut culprit = None;
            let outcome = self.edit(job, Priority::Remove, |arranger| {
                work(arranger, &left_out).map_err(|(at, error)| {
                    culprit = Some(at);
                    error
                })
            });
            let Err(error) = outcome else { return Ok(()) };
            self.complain(job, culprit.unwrap_or(TOP), error)?;
            if !culprit.is_some_and(|at| left_out.insert(at)) {
                return Ok(());
            }
        }
    }

    /// Readies the replica for a snapshot, and aims `incoming` at its place. False if it is here already.
    pub(super) fn admit(
        &mut self,
        destination: &dyn Destination,
        incoming: &mut Incoming<'_>,
        report: &mut dyn FnMut(ReceiveEvent),
    ) -> Result<bool> {
        let job = &mut Job { destination, options: incoming.options, report };
        let at = self.position(&incoming.begin.path)?;
        if self.footing.is_none() {
            let footing = self.edit(job, Priority::Grow, |arranger| arranger.footing(incoming))?;
            (self.footing, self.survey) = (Some(footing), None);
            if footing == Footing::Outdated {
                (job.report)(ReceiveEvent::Outdated { name: self.top.clone() });
            }
        }
        if self.footing == Some(Footing::Behind) && !self.is_arranged {
            self.arrange(job)?;
            self.is_arranged = true;
        }
        self.settle(job)?;
        let mut present = self.present.get(&at).copied();
        let is_needed = self.edit(job, Priority::Grow, |arranger| {
            let present = *present.insert(present.map_or_else(|| arranger.newest_present(at), Ok)?);
            arranger.admit(at, present, incoming)
        })?;
        self.present.extend(present.map(|present| (at, present)));
        Ok(is_needed)
    }

    fn arrange(&mut self, job: &mut Job<'_, '_>) -> Result<()> {
        let options = job.options;
        self.leaving_out(job, |arranger, staying| {
            arranger.identify().map_err(|error| (TOP, error))?;
            arranger.move_datasets(staying)
        })?;
        self.for_each(job, |arranger, at| {
            arranger.settle_history(at)?;
            match (arranger.survey.counterpart(at), arranger.sender.carried(at), arranger.stage.txn()) {
                (Some(id), Some(carried), Some(txn)) => options.apply_limits(txn, id, &carried.properties),
                _ => Ok(()),
            }
        })
    }

    fn settle(&mut self, job: &mut Job<'_, '_>) -> Result<()> {
        if let Some(at) = self.unsettled.filter(|_| self.footing != Some(Footing::Outdated)) {
            self.edit(job, Priority::Remove, |arranger| arranger.settle_history(at))
                .or_else(|error| self.complain(job, at, error))?;
        }
        self.unsettled = None;
        Ok(())
    }

    /// Does what is left once the whole stream has been read.
    pub(super) fn close(
        &mut self,
        destination: &dyn Destination,
        options: &ReceiveOptions,
        report: &mut dyn FnMut(ReceiveEvent),
    ) -> Result<()> {
        let job = &mut Job { destination, options, report };
        if self.footing == Some(Footing::Outdated) {
            return Ok(());
        }
        self.survey = None;
        let failed = self.failed.clone();
        if self.is_recursive() {
            self.for_each(job, |arranger, at| arranger.settle_history(at))?;
        }
        self.for_each(
            job,
            |arranger, at| if failed.contains_key(&at) { Ok(()) } else { arranger.finish(at, options) },
        )?;
        // Pruning is the remedy for a lack of space. After any other failure, what would go may be the last good copy.
        let is_sound = |at: &Position| failed.get(at) != Some(&false) && !self.complaints.contains(at);
        if !options.prune || self.footing != Some(Footing::Behind) || !is_sound(&TOP) {
            return Ok(());
        }
        let sound: Vec<_> = (0..self.index.as_ref().map_or(0, Index::len)).filter(is_sound).collect();
        let takes_strays = failed.is_empty() && self.complaints.is_empty();
        self.survey = None;
        self.edit(job, Priority::Destroy, |arranger| arranger.prune(&sound, takes_strays))
            .or_else(|error| self.complain(job, TOP, error))
    }
}

impl Arranger<'_> {
    /// `first` is the stream's first snapshot.
    fn footing(&self, first: &Incoming<'_>) -> Result<Footing> {
        let (catalog, sender) = (self.stage.catalog(), self.sender);
        let unrelated = Footing::Unrelated { since: ObjectId(self.stage.now().0) };
        let Some(id) = self.survey.counterpart(TOP) else { return Ok(unrelated) };
        let dataset = catalog.dataset(id)?;
        if dataset.guid == sender.guid(TOP) && partial::is_placeholder(catalog, id)? {
            return Ok(Footing::Behind);
        }
        let last = sender.carried(TOP).map(|carried| carried.last);
        // Its snapshots, and those of its origin, from the newest back to the first that the sender's descends from.
        let (mut next, mut has_unknown, mut shared) = (dataset.previous, false, None);
        while let Some(id) = next.filter(|_| shared.is_none()) {
            let snapshot = catalog.snapshot(id)?;
            let is_within = self.survey.datasets.contains_key(&snapshot.dataset);
            shared = Some(snapshot.guid).filter(|&guid| is_within && sender.descends_from(TOP, guid));
            has_unknown |= shared.is_none();
            next = snapshot.previous;
        }
        let Some(shared) = shared else {
            if dataset.guid == sender.guid(TOP) && dataset.previous.is_some() {
                return Ok(Footing::Outdated);
            } else if !first.begin.path.is_empty() && (dataset.previous.is_some() || !first.options.force) {
                let reason = format!(
                    "destination '{}' exists, and is not a replica of the sender's; receive under a new name",
                    self.top
                );
                return Err(Error::refused(self.top, reason));
            }
            return Ok(unrelated);
        };
        let has_arrived = last.is_some_and(|last| sender.rank(TOP, shared) >= sender.rank(TOP, last));
        let has_base = sender.0.scope.from.is_none_or(|from| !self.survey.copies(from).is_empty());
        Ok(if (has_arrived && has_unknown) || !(has_arrived || has_base) {
            Footing::Outdated
        } else {
            Footing::Behind
        })
    }

    /// Gives a dataset that has been received, and its snapshots, the sender's properties and holds.
    fn finish(&mut self, at: Position, options: &ReceiveOptions) -> Result<()> {
        let (sender, catalog) = (self.sender, self.stage.catalog());
        let Some(carried) = sender.carried(at) else { return Ok(()) };
        let mut own = Vec::new();
        for snapshot in self.survey.counterpart(at).into_iter().flat_map(|id| catalog.snapshots(id, None)) {
            let snapshot = snapshot?;
            own.extend(
                sender.snapshot(at, catalog.snapshot(snapshot)?.guid).map(|listed| (snapshot, listed)),
            );
        }
        let Some(id) =
            self.survey.counterpart(at).filter(|_| own.iter().any(|(_, listed)| listed.guid == carried.last))
        else {
            let elsewhere = self.find(at, carried.last)?.ok_or_else(|| invalid(Malformed("manifest")))?;
            let name = catalog.snapshot_name(elsewhere)?;
            return Err(Error::refused(
                &name,
                format!("its newest snapshot is here as '{name}'; rename that dataset, or destroy it"),
            ));
        };
        let Some(txn) = self.stage.txn() else { return Ok(()) };
        let has_properties = sender.0.scope.has_properties;
        for (snapshot, listed) in own {
            if has_properties {
                options.apply_to_snapshot(txn, snapshot, &listed.properties)?;
            }
            for tag in listed.holds.iter().filter(|_| !options.skip_holds) {
                if snapshots::holds(snapshot).get(&txn.catalog, tag.as_bytes())?.is_none() {
                    snapshots::hold(txn, snapshot, tag)?;
                }
            }
            txn.settle()?;
        }
        if has_properties {
            options.apply_to_dataset(txn, id, &carried.properties, at == TOP)
        } else {
            Ok(())
        }
    }
}
