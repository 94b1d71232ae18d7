//! Giving a replica's datasets and snapshots the names and the clone relations that they have at the sender.
//!
//! Nothing is destroyed here. What is in the way of a name is set aside under another.

use std::collections::{BTreeMap, BTreeSet};

use super::manifest::{Position, Sender, TOP};
use super::survey::Survey;
use crate::crypto::random_guid;
use crate::dataset::{fips, partial, rebuild, received, rename, volume};
use crate::format::Malformed;
use crate::format::catalog::{Dataset, Kind};
use crate::format::ids::{Guid, ObjectId};
use crate::send::destination::Stage;
use crate::send::options::ReceiveEvent;
use crate::send::target::check_takes_child;
use crate::{Condition, DatasetName, Error, Result, SnapshotName};

/// One transaction's work on a replica.
pub(super) struct Arranger<'a> {
    pub stage: &'a mut dyn Stage,
    pub events: &'a mut Vec<ReceiveEvent>,
    pub sender: Sender<'a>,
    pub survey: &'a mut Survey,
    pub top: &'a DatasetName,
    /// Whether anything may be set aside.
    pub may_displace: bool,
    pub prunes: bool,
}

/// The name that a dataset or snapshot gets when something else needs its own.
fn aside(name: &str, id: ObjectId) -> String {
    format!("{name}-replaced-{}", id.0)
}

impl Arranger<'_> {
    fn set_guid(&mut self, id: ObjectId, guid: Guid) -> Result<()> {
        let dataset = self.stage.catalog().dataset(id)?;
        if dataset.guid == guid {
            return Ok(());
        }
        self.stage.tree().put(Kind::Dataset.of(id), &Dataset { guid, ..dataset })
    }

    /// Gives each dataset its original's guid, by which it is known from then on.
    pub(super) fn identify(&mut self) -> Result<()> {
        for (at, _) in self.sender.all_carried() {
            self.survey
                .counterpart(at)
                .into_iter()
                .try_for_each(|id| self.set_guid(id, self.sender.guid(at)))?;
        }
        Ok(())
    }

    /// The dataset here that is the sender's at `at`. If there is none, it makes a placeholder.
    pub(super) fn provide(&mut self, at: Position) -> Result<ObjectId> {
        if let Some(id) = self.survey.counterpart(at) {
            return Ok(id);
        }
        let name = self.make_way(at)?;
        let parent = check_takes_child(self.stage.catalog(), &name)?;
        let id = self.stage.create(parent, &name)?;
        self.set_guid(id, self.sender.guid(at))?;
        partial::await_stream(self.stage.tree(), id)?;
        self.survey.pair(at, id);
        Ok(id)
    }

    /// The name here that the sender's dataset at `at` should have. Its parent then exists.
    pub(super) fn due_name(&mut self, at: Position) -> Result<DatasetName> {
        let Some((parent, component)) = self.sender.place(at) else { return Ok(self.top.clone()) };
        let parent = self.provide(parent)?;
        self.stage.catalog().name_of(parent)?.child(component)
    }

    /// As [`Self::due_name`], and sees to it that the name is free.
    pub(super) fn make_way(&mut self, at: Position) -> Result<DatasetName> {
        let name = self.due_name(at)?;
        let Some(occupant) = self.stage.catalog().try_find(&name)? else { return Ok(name) };
        if !self.can_displace(occupant)? {
            let reason = match self.may_displace {
                true => Condition::NameTakenByStray.with(&[&name]),
                false => Condition::NameTaken.with(&[&name]),
            };
            return Err(Error::refused(&name, reason));
        }
        self.set_dataset_aside(occupant).map(|()| name)
    }

    /// A dataset that was made here is not moved, unless it is to be pruned.
    pub(super) fn can_displace(&self, id: ObjectId) -> Result<bool> {
        let is_senders =
            self.survey.original(id).is_some() || received::is_replica(self.stage.catalog(), id)?;
        Ok(self.may_displace && (self.prunes || is_senders) && self.survey.original(id) != Some(TOP))
    }

    fn set_dataset_aside(&mut self, id: ObjectId) -> Result<()> {
        let catalog = self.stage.catalog();
        let (old, dataset) = (catalog.name_of(id)?, catalog.dataset(id)?);
        let new = self.relink(
            id,
            dataset.parent.ok_or(Malformed("dataset hierarchy"))?,
            &aside(&dataset.name, id),
        )?;
        // One that the stream carries gets its own new name next.
        if self.survey.original(id).and_then(|at| self.sender.carried(at)).is_none() {
            self.events.push(ReceiveEvent::SetAside { old: old.into(), new: new.into() });
        }
        Ok(())
    }

    fn relink(&mut self, id: ObjectId, parent: ObjectId, component: &str) -> Result<DatasetName> {
        let (catalog, now) = (self.stage.catalog(), self.stage.now());
        let (old, new) = (catalog.name_of(id)?, catalog.name_of(parent)?.child(component)?);
        rebuild::check_idle(catalog, id)?;
        rename::check_new_name(catalog, id, &old, &new)?;
        if catalog.child_called(parent, component)?.is_some() {
            return Err(Error::DatasetExists { name: new.to_string() });
        }
        volume::check_takes_children(catalog, parent)?;
        if !partial::is_placeholder(catalog, id)? {
            fips::check_beneath(catalog, parent, &old, fips::mode_of(catalog.dataset(id)?.encryption))?;
        }
        rename::relink(self.stage.tree(), id, parent, component, now).map(|()| new)
    }

    /// Sets aside a dataset whose history the sender no longer has, and puts a placeholder in its place.
    pub(super) fn replace(&mut self, at: Position, id: ObjectId) -> Result<ObjectId> {
        self.survey.unpair(at);
        self.set_guid(id, random_guid())?;
        self.set_dataset_aside(id)?;
        let new = self.provide(at)?;
        self.move_datasets(&BTreeSet::new()).map(|()| new).map_err(|(_, error)| error)
    }

    /// Moves every dataset but those in `staying` to its place. An error comes with the dataset that it is of.
    pub(super) fn move_datasets(&mut self, staying: &BTreeSet<Position>) -> Result<(), (Position, Error)> {
        let mut movable = Vec::new();
        for (at, _) in self.sender.all_carried().filter(|(at, _)| *at != TOP && !staying.contains(at)) {
            let Some(id) = self.survey.counterpart(at) else { continue };
            movable.push((at, id, self.stage.catalog().name_of(id).map_err(|error| (at, error))?));
        }
        // Parents come first, so each dataset goes beneath one that is in its final place.
        for (at, id, old) in movable {
            self.move_dataset(at, id, old, staying).map_err(|error| (at, error))?;
        }
        Ok(())
    }

    fn move_dataset(
        &mut self,
        at: Position,
        id: ObjectId,
        old: DatasetName,
        staying: &BTreeSet<Position>,
    ) -> Result<()> {
        let name = self.due_name(at)?;
        match self.stage.catalog().try_find(&name)? {
            Some(occupant) if occupant == id => return Ok(()),
            Some(occupant) if self.survey.original(occupant).is_some_and(|it| staying.contains(&it)) => {
                return Err(Error::refused(
                    &name,
                    format!("'{old}' cannot be renamed to '{name}' until that has been renamed"),
                ));
            }
            _ => self.make_way(at)?,
        };
        let parent = self.stage.catalog().find(&name.parent().ok_or(Malformed("dataset hierarchy"))?)?;
        let new = self.relink(id, parent, name.last())?;
        if new != old {
            self.events.push(ReceiveEvent::Renamed { old: old.into(), new: new.into() });
        }
        Ok(())
    }

    /// Frees a snapshot's name.
    pub(super) fn set_snapshot_aside(&mut self, id: ObjectId) -> Result<()> {
        let mut renamed = BTreeMap::new();
        self.name_aside(id, &mut renamed)?;
        self.report_names(renamed)
    }

    fn name_aside(&mut self, id: ObjectId, renamed: &mut BTreeMap<ObjectId, String>) -> Result<()> {
        let short = aside(&self.stage.catalog().snapshot(id)?.name, id);
        self.name_snapshot(id, &short, renamed)
    }

    /// `renamed` gathers the names that snapshots had at first.
    fn name_snapshot(
        &mut self,
        id: ObjectId,
        short: &str,
        renamed: &mut BTreeMap<ObjectId, String>,
    ) -> Result<()> {
        let catalog = self.stage.catalog();
        let snapshot = catalog.snapshot(id)?;
        let name: SnapshotName = catalog.name_of(snapshot.dataset)?.snapshot(short)?;
        if catalog.snapshot_called(snapshot.dataset, short)?.is_some() {
            return Err(Error::DatasetExists { name: name.to_string() });
        }
        renamed.entry(id).or_insert(snapshot.name);
        rename::name_snapshot(self.stage.tree(), id, short)
    }

    fn report_names(&mut self, renamed: BTreeMap<ObjectId, String>) -> Result<()> {
        for (id, before) in renamed {
            let new = self.stage.catalog().snapshot_name(id)?;
            let is_aside = new.short().starts_with(&aside(&before, id));
            if new.short() != before {
                let (old, new) = (new.dataset().snapshot(&before)?.into(), new.into());
                self.events.push(if is_aside {
                    ReceiveEvent::SetAside { old, new }
                } else {
                    ReceiveEvent::Renamed { old, new }
                });
            }
        }
        Ok(())
    }

    /// Promotes the dataset at `at` until it has its original's snapshots, and gives those their names.
    pub(super) fn settle_history(&mut self, at: Position) -> Result<()> {
        let Some(id) = self.survey.counterpart(at) else { return Ok(()) };
        let mut renamed = BTreeMap::new();
        while let Some(pivot) = self.due_pivot(at, id)? {
            self.promote(at, id, pivot, &mut renamed)?;
        }
        for snapshot in self.stage.catalog().snapshots(id, None).collect::<Result<Vec<_>>>()? {
            let own = self.stage.catalog().snapshot(snapshot)?;
            let Some(listed) = self.sender.snapshot(at, own.guid).filter(|it| it.name != own.name) else {
                continue;
            };
            if let Some(occupant) = self.stage.catalog().snapshot_called(id, &listed.name)? {
                self.name_aside(occupant, &mut renamed)?;
            }
            self.name_snapshot(snapshot, &listed.name, &mut renamed)?;
        }
        self.report_names(renamed)
    }

    /// A clone's origin, if the sender has promoted the clone past that.
    fn due_pivot(&self, at: Position, id: ObjectId) -> Result<Option<ObjectId>> {
        let catalog = self.stage.catalog();
        let Some(origin) = catalog.dataset(id)?.origin else { return Ok(None) };
        let pivot = catalog.snapshot(origin)?;
        let is_due = match self.survey.datasets.get(&pivot.dataset) {
            None => false,
            // The sender can have destroyed the origin only after a promotion.
            Some(None) if !self.sender.has(pivot.guid) => true,
            Some(_) => self.sender.rank(at, pivot.guid).is_some(),
        };
        Ok(is_due.then_some(origin))
    }

    fn promote(
        &mut self,
        at: Position,
        clone: ObjectId,
        pivot: ObjectId,
        renamed: &mut BTreeMap<ObjectId, String>,
    ) -> Result<()> {
        let source = self.stage.catalog().snapshot(pivot)?.dataset;
        let moving = self.stage.catalog().snapshots(source, None).collect::<Result<Vec<_>>>()?;
        for id in moving.into_iter().take_while(|&id| id <= pivot) {
            let snapshot = self.stage.catalog().snapshot(id)?;
            let Some(rival) = self.stage.catalog().snapshot_called(clone, &snapshot.name)? else { continue };
            let keeps_name =
                self.sender.snapshot(at, snapshot.guid).is_some_and(|it| it.name == snapshot.name);
            self.name_aside(if keeps_name { rival } else { id }, renamed)?;
        }
        self.stage.promote(clone)?;
        self.events.push(ReceiveEvent::Promoted { name: self.stage.catalog().name_of(clone)? });
        Ok(())
    }
}
