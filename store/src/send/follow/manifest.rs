//! The sender's datasets and snapshots, as a stream's manifest lists them.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::format::Malformed;
use crate::format::ids::Guid;
use crate::format::manifest::{Carried, ListedDataset, ListedSnapshot, Scope};
use crate::format::wire::ensure;
use crate::send::invalid;
use crate::{DatasetName, Result};

/// The most datasets and snapshots in one manifest.
const MAX_ENTRIES: usize = 1 << 24;

/// A dataset's position in the manifest.
pub(super) type Position = usize;

/// The dataset that was named to `send`.
pub(super) const TOP: Position = 0;

/// A manifest as it was read.
#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub scope: Scope,
    datasets: Vec<(ListedDataset, Vec<ListedSnapshot>)>,
    entries: usize,
}

impl Manifest {
    pub(crate) fn new(scope: Scope) -> Self {
        Self { scope, datasets: Vec::new(), entries: 0 }
    }

    pub(crate) fn add_dataset(&mut self, dataset: ListedDataset) -> Result<()> {
        self.datasets.push((dataset, Vec::new()));
        self.count()
    }

    pub(crate) fn add_snapshot(&mut self, snapshot: ListedSnapshot) -> Result<()> {
        self.datasets.last_mut().ok_or_else(malformed)?.1.push(snapshot);
        self.count()
    }

    fn count(&mut self) -> Result<()> {
        self.entries += 1;
        if self.entries > MAX_ENTRIES { Err(malformed()) } else { Ok(()) }
    }
}

fn malformed() -> crate::Error {
    invalid(Malformed("manifest"))
}

/// What is worked out from a manifest, once that has been checked.
pub(super) struct Index {
    by_path: HashMap<String, Position>,
    /// Of each carried dataset but the top.
    parents: HashMap<Position, Position>,
    /// For each dataset, the one at the root of its family of clones.
    families: Vec<Position>,
    /// The place of each snapshot among its dataset's.
    ranks: HashMap<(Position, Guid), usize>,
    guids: HashSet<Guid>,
}

impl Index {
    /// The number of datasets.
    pub(super) fn len(&self) -> usize {
        self.families.len()
    }

    pub(super) fn new(manifest: &Manifest) -> Result<Self> {
        let check = |holds| ensure(holds, "manifest").map_err(invalid);
        let (all, any_name): (_, DatasetName) = (&manifest.datasets, "p".parse()?);
        let (by_path, parents, families, ranks, guids) = Default::default();
        let mut index = Self { by_path, parents, families, ranks, guids };
        for (at, (dataset, snapshots)) in all.iter().enumerate() {
            index.ranks.extend(snapshots.iter().enumerate().map(|(rank, it)| ((at, it.guid), rank)));
            index.guids.extend(snapshots.iter().map(|snapshot| snapshot.guid));
            let Some(Carried { path, last, .. }) = &dataset.carried else { continue };
            if at != TOP {
                let (parent, component) = path.rsplit_once('/').ok_or_else(malformed)?;
                index.parents.insert(at, *index.by_path.get(parent).ok_or_else(malformed)?);
                check(any_name.child(component).is_ok())?;
            }
            let names: HashSet<_> = snapshots.iter().map(|snapshot| &snapshot.name).collect();
            check(
                names.len() == snapshots.len() && names.iter().all(|name| any_name.snapshot(name).is_ok()),
            )?;
            check(
                index.by_path.insert(path.clone(), at).is_none() && index.ranks.contains_key(&(at, *last)),
            )?;
        }
        check(index.by_path.get("") == Some(&TOP))?;
        let origin_of = |at: &Position| all.get(*at)?.0.origin.map(|origin| origin.dataset as Position);
        let mut roots = HashMap::new();
        for at in 0..all.len() {
            let mut chain = Vec::new();
            for next in std::iter::successors(Some(at), origin_of) {
                check(next < all.len() && chain.len() < all.len())?;
                chain.push(next);
                if roots.contains_key(&next) {
                    break;
                }
            }
            let end = chain[chain.len() - 1];
            let root = roots.get(&end).copied().unwrap_or(end);
            roots.extend(chain.into_iter().map(|member| (member, root)));
            index.families.push(root);
        }
        Ok(index)
    }
}

/// A checked manifest.
#[derive(Clone, Copy)]
pub(super) struct Sender<'a>(pub &'a Manifest, pub &'a Index);

impl<'a> Sender<'a> {
    pub(super) fn all(self) -> std::ops::Range<Position> {
        0..self.0.datasets.len()
    }

    /// The datasets that the stream carries, parents first.
    pub(super) fn all_carried(self) -> impl Iterator<Item = (Position, &'a Carried)> {
        self.all().filter_map(move |at| Some((at, self.carried(at)?)))
    }

    pub(super) fn carried(self, at: Position) -> Option<&'a Carried> {
        self.0.datasets[at].0.carried.as_ref()
    }

    pub(super) fn guid(self, at: Position) -> Guid {
        self.0.datasets[at].0.guid
    }

    pub(super) fn at_path(self, path: &str) -> Option<Position> {
        self.1.by_path.get(path).copied()
    }

    /// The parent of a carried dataset, and the last component of its name. `None` for the top.
    pub(super) fn place(self, at: Position) -> Option<(Position, &'a str)> {
        Some((*self.1.parents.get(&at)?, self.carried(at)?.path.rsplit('/').next()?))
    }

    pub(super) fn are_related(self, one: Position, other: Position) -> bool {
        self.1.families[one] == self.1.families[other]
    }

    pub(super) fn snapshots(self, at: Position) -> &'a [ListedSnapshot] {
        &self.0.datasets[at].1
    }

    /// The place of a snapshot among those of a dataset, if it is one of them.
    pub(super) fn rank(self, at: Position, guid: Guid) -> Option<usize> {
        self.1.ranks.get(&(at, guid)).copied()
    }

    pub(super) fn snapshot(self, at: Position, guid: Guid) -> Option<&'a ListedSnapshot> {
        self.rank(at, guid).map(|rank| &self.snapshots(at)[rank])
    }

    /// Whether any of its datasets has the snapshot.
    pub(super) fn has(self, guid: Guid) -> bool {
        self.1.guids.contains(&guid)
    }

    /// Whether a dataset has the snapshot, or descends from it as a clone.
    pub(super) fn descends_from(self, at: Position, guid: Guid) -> bool {
        let origin_of = |at: Position| self.0.datasets[at].0.origin;
        let mut origins =
            std::iter::successors(origin_of(at), |origin| origin_of(origin.dataset as Position));
        self.rank(at, guid).is_some()
            || origins.any(|origin| {
                let [rank, newest] =
                    [guid, origin.guid].map(|guid| self.rank(origin.dataset as Position, guid));
                rank.is_some() && rank <= newest
            })
    }
}
