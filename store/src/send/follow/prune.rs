//! Destroying what a replica has and its sender has not.

use std::collections::{BTreeMap, BTreeSet};

use super::arrange::Arranger;
use super::manifest::Position;
use crate::dataset::destroy::Doomed;
use crate::dataset::mounting::Site;
use crate::dataset::{rebuild, snapshots};
use crate::format::ids::ObjectId;
use crate::send::options::ReceiveEvent;
use crate::{DestroyOptions, Name, Result};

/// What is to go, and what stays although the sender does not have it.
struct Plan {
    datasets: BTreeSet<ObjectId>,
    snapshots: BTreeSet<ObjectId>,
    kept: Vec<(Name, String)>,
}

/// Whether a plan takes the mounts of file systems that have a `mountpoint` as they are.
#[derive(Clone, Copy, PartialEq)]
enum Mounts {
    Stay,
    ComeOff,
}

impl Arranger<'_> {
    /// Prunes the snapshots of the datasets in `datasets`, and with `takes_strays` whole datasets too.
    pub(super) fn prune(&mut self, datasets: &[Position], takes_strays: bool) -> Result<()> {
        let (catalog, plan) = (self.stage.catalog(), self.plan(datasets, takes_strays, Mounts::Stay)?);
        let kept_for_good = match plan.kept.is_empty() {
            true => Vec::new(),
            false => self.plan(datasets, takes_strays, Mounts::ComeOff)?.kept,
        };
        let doomed = Doomed::these(catalog, plan.datasets, plan.snapshots, &DestroyOptions::default())?;
        self.events.extend(doomed.names(catalog)?.into_iter().map(|name| ReceiveEvent::Destroyed { name }));
        self.events.extend(plan.kept.into_iter().map(|(name, reason)| {
            match kept_for_good.iter().find(|(other, _)| *other == name).cloned() {
                Some((name, reason)) => ReceiveEvent::Kept { name, reason },
                None => ReceiveEvent::KeptByMount { name, reason },
            }
        }));
        if doomed.is_empty() { Ok(()) } else { self.stage.destroy(doomed) }
    }

    fn plan(&self, datasets: &[Position], takes_strays: bool, mounts: Mounts) -> Result<Plan> {
        let (catalog, mut kept) = (self.stage.catalog(), Vec::<(Name, String)>::new());
        let mut strays = BTreeSet::new();
        for id in self.survey.strays().filter(|_| takes_strays) {
            // What lies beneath a dataset that the stream leaves out is left alone.
            let above = catalog.ancestry(id)?.into_iter().find_map(|id| self.survey.original(id));
            strays.extend(above.and_then(|at| self.sender.carried(at)).map(|_| id));
        }
        let mut reasons = BTreeMap::new();
        // Whatever is kept keeps its parent and its origin in turn.
        loop {
            let before = strays.len();
            for id in strays.clone() {
                if let Some(reason) = self.reason_to_keep_dataset(id, &strays, mounts)? {
                    strays.remove(&id);
                    reasons.insert(catalog.name_of(id)?, reason);
                }
            }
            if strays.len() == before {
                break;
            }
        }
        kept.extend(reasons.into_iter().map(|(name, reason)| (name.into(), reason)));

        let mut snapshots = BTreeSet::new();
        for &at in datasets.iter().filter(|&&at| self.sender.carried(at).is_some()) {
            for id in self.unknown_snapshots(at)? {
                match self.reason_to_keep_snapshot(id, &strays)? {
                    Some(reason) => kept.push((catalog.snapshot_name(id)?.into(), format!("it {reason}"))),
                    None => drop(snapshots.insert(id)),
                }
            }
        }
        Ok(Plan { datasets: strays, snapshots, kept })
    }

    /// The snapshots of a dataset that the sender does not have. Those after its newest one that the sender
    /// has are left out: a later stream may have brought them.
    fn unknown_snapshots(&self, at: Position) -> Result<Vec<ObjectId>> {
        let (catalog, mut unknown, mut certain) = (self.stage.catalog(), Vec::new(), 0);
        for id in self.survey.counterpart(at).into_iter().flat_map(|id| catalog.snapshots(id, None)) {
            let id = id?;
            match catalog.snapshot(id)? {
                snapshot if self.sender.has(snapshot.guid) => certain = unknown.len(),
                snapshot if !snapshot.is_hidden => unknown.push(id),
                _ => {}
            }
        }
        unknown.truncate(certain);
        Ok(unknown)
    }

    /// `doomed` are the datasets that go. The reason follows a subject.
    fn reason_to_keep_snapshot(&self, id: ObjectId, doomed: &BTreeSet<ObjectId>) -> Result<Option<String>> {
        let catalog = self.stage.catalog();
        if let Some(hold) = snapshots::holds(id).all(catalog.0).next() {
            return Ok(Some(format!("has the hold '{}'", String::from_utf8_lossy(&hold?.name))));
        }
        for clone in catalog.clones(id) {
            let clone = clone?;
            if !doomed.contains(&clone) {
                return Ok(Some(format!("has the clone '{}'", catalog.name_of(clone)?)));
            }
        }
        self.reason_to_wait(id, catalog.snapshot(id)?.dataset, false)
    }

    fn reason_to_wait(&self, id: ObjectId, dataset: ObjectId, comes_off: bool) -> Result<Option<String>> {
        Ok(match rebuild::of(self.stage.catalog(), dataset)? {
            Some(_) => Some("is being re-encrypted".into()),
            None => {
                (!comes_off && self.stage.is_in_use(id)).then(|| "is mounted, shared or being written".into())
            }
        })
    }

    fn reason_to_keep_dataset(
        &self,
        id: ObjectId,
        doomed: &BTreeSet<ObjectId>,
        mounts: Mounts,
    ) -> Result<Option<String>> {
        let catalog = self.stage.catalog();
        let comes_off = mounts == Mounts::ComeOff
            && catalog.dataset(id)?.volume.is_none()
            && Site::of(catalog, &catalog.lineage(id)?, None)?.0 != Site::Unset;
        if let Some(reason) = self.reason_to_wait(id, id, comes_off)? {
            return Ok(Some(format!("it {reason}")));
        }
        for snapshot in catalog.snapshots(id, None) {
            let snapshot = snapshot?;
            let reason = match self.reason_to_keep_snapshot(snapshot, doomed)? {
                None if self.is_last_copy(snapshot, doomed)? => Some("is still at the sender".into()),
                reason => reason,
            };
            if let Some(reason) = reason {
                return Ok(Some(format!("'{}' {reason}", catalog.snapshot_name(snapshot)?)));
            }
        }
        let mut children = catalog.subtree(id, &catalog.name_of(id)?, 1)?.into_iter().skip(1);
        Ok(children
            .find(|(_, child)| !doomed.contains(child))
            .map(|(name, _)| format!("its child '{name}' stays")))
    }

    /// Whether the sender has a snapshot, and no dataset that stays here has it too.
    fn is_last_copy(&self, id: ObjectId, doomed: &BTreeSet<ObjectId>) -> Result<bool> {
        let catalog = self.stage.catalog();
        let guid = catalog.snapshot(id)?.guid;
        for &copy in self.survey.copies(guid) {
            if catalog.try_snapshot(copy)?.is_some_and(|copy| !doomed.contains(&copy.dataset)) {
                return Ok(false);
            }
        }
        Ok(self.sender.has(guid))
    }
}
