//! Telling which of a replica's datasets and snapshots are which of the sender's.

use std::collections::{BTreeMap, HashMap};

use super::manifest::{Position, Sender, TOP};
use crate::dataset::catalog::Catalog;
use crate::dataset::partial;
use crate::format::ids::{Guid, ObjectId};
use crate::{DatasetName, Result};

/// A replica as of one transaction, and what has been received since. Other commands may have changed it
/// meanwhile, so an id in it may be stale.
#[derive(Default)]
pub(super) struct Survey {
    /// Every dataset of the replica, and the sender's that it is.
    pub datasets: BTreeMap<ObjectId, Option<Position>>,
    counterparts: HashMap<Position, ObjectId>,
    snapshots: HashMap<Guid, Vec<ObjectId>>,
}

/// What a dataset is recognised by.
struct Candidate {
    id: ObjectId,
    guid: Guid,
    /// The sender's dataset that has its name.
    namesake: Option<Position>,
    /// The newest of its snapshots that the sender has, and whether it has none after that.
    shared: Option<(Guid, bool)>,
    is_placeholder: bool,
}

/// The sender's datasets that a candidate may be.
type Rule<'a> = &'a dyn Fn(&Candidate) -> Vec<Position>;

impl Survey {
    /// Beneath `top`, it takes in only the datasets from the id `since` on.
    pub(super) fn take(
        catalog: Catalog<'_>,
        sender: Sender<'_>,
        top: &DatasetName,
        since: ObjectId,
    ) -> Result<Self> {
        let (mut survey, mut candidates) = (Self::default(), Vec::new());
        let Some(top_id) = catalog.try_find(top)? else { return Ok(survey) };
        for (name, id) in catalog.find_all(top, sender.0.scope.is_recursive)? {
            if id < since && id != top_id {
                continue;
            }
            let mut shared = None;
            for snapshot in catalog.snapshots(id, None) {
                let snapshot = snapshot?;
                let guid = catalog.snapshot(snapshot)?.guid;
                survey.snapshots.entry(guid).or_default().push(snapshot);
                shared =
                    if sender.has(guid) { Some((guid, true)) } else { shared.map(|(guid, _)| (guid, false)) };
            }
            let (dataset, namesake) =
                (catalog.dataset(id)?, sender.at_path(&name.as_str()[top.as_str().len()..]));
            let is_placeholder = dataset.previous.is_none() && partial::is_placeholder(catalog, id)?;
            candidates.push(Candidate { id, guid: dataset.guid, namesake, shared, is_placeholder });
            survey.datasets.insert(id, None);
        }
        survey.pair(TOP, top_id);
        survey.pair_all(sender, &candidates);
        Ok(survey)
    }

    /// A replica has its sender's guid from the first recursive stream on. Until then its snapshots tell.
    fn pair_all(&mut self, sender: Sender<'_>, candidates: &[Candidate]) {
        let mut by_guid = HashMap::<Guid, Vec<Position>>::new();
        sender.all().for_each(|at| by_guid.entry(sender.guid(at)).or_default().push(at));
        // A pool that holds a replica of its own dataset has two with one guid, so the name decides first.
        let rules: [Rule<'_>; 4] = [
            &|it| Vec::from_iter(it.namesake.filter(|&at| sender.guid(at) == it.guid)),
            &|it| by_guid.get(&it.guid).cloned().unwrap_or_default(),
            &|it| {
                let is_same =
                    |&at: &Position| it.shared.is_some_and(|(guid, _)| sender.descends_from(at, guid));
                Vec::from_iter(it.namesake.filter(|at| it.is_placeholder || is_same(at)))
            },
            &|it| match it.shared {
                Some((guid, true)) => sender.all().filter(|&at| sender.rank(at, guid).is_some()).collect(),
                _ => Vec::new(),
            },
        ];
        for rule in rules {
            for candidate in candidates {
                if self.original(candidate.id).is_none()
                    && let Some(at) = rule(candidate).into_iter().find(|&at| self.counterpart(at).is_none())
                {
                    self.pair(at, candidate.id);
                }
            }
        }
    }

    pub(super) fn pair(&mut self, at: Position, id: ObjectId) {
        self.datasets.insert(id, Some(at));
        self.counterparts.insert(at, id);
    }

    pub(super) fn unpair(&mut self, at: Position) {
        self.datasets.extend(self.counterparts.remove(&at).map(|id| (id, None)));
    }

    pub(super) fn add_snapshot(&mut self, guid: Guid, id: ObjectId) {
        self.snapshots.entry(guid).or_default().push(id);
    }

    /// The snapshots with `guid`, in any dataset of the replica.
    pub(super) fn copies(&self, guid: Guid) -> &[ObjectId] {
        self.snapshots.get(&guid).map_or(&[], Vec::as_slice)
    }

    /// The replica's dataset that is the sender's at `at`.
    pub(super) fn counterpart(&self, at: Position) -> Option<ObjectId> {
        self.counterparts.get(&at).copied()
    }

    /// The sender's dataset that the replica's `id` is.
    pub(super) fn original(&self, id: ObjectId) -> Option<Position> {
        self.datasets.get(&id).copied().flatten()
    }

    /// The replica's datasets that the sender does not have.
    pub(super) fn strays(&self) -> impl Iterator<Item = ObjectId> {
        self.datasets.iter().filter(|(_, original)| original.is_none()).map(|(id, _)| *id)
    }

    /// The replica's snapshot with `guid` that the dataset at `at` has, or could descend from.
    pub(super) fn find(
        &self,
        catalog: Catalog<'_>,
        sender: Sender<'_>,
        at: Position,
        guid: Guid,
    ) -> Result<Option<ObjectId>> {
        let mut found = Vec::new();
        for &id in self.copies(guid) {
            let Some(snapshot) = catalog.try_snapshot(id)? else { continue };
            let distance = match self.original(snapshot.dataset) {
                Some(owner) if owner == at => 0,
                Some(owner) if sender.are_related(owner, at) => 1,
                Some(_) => continue,
                None => 2,
            };
            found.push((distance, id));
        }
        Ok(found.into_iter().min().map(|(_, id)| id))
    }
}
