//! Everything in the pool that holds space.
//!
//! Check, scrub and recount all start here. Whatever is missing from this list
//! is never verified, counts as a leak, and is freed by a recount.

use std::collections::{BTreeMap, BTreeSet};

use crate::dataset::catalog::Catalog;
use crate::dataset::users;
use crate::format::catalog::{Dataset, DeadList, Job, Keyring, Kind, Partial, Snapshot, Version};
use crate::format::ids::{Guid, ObjectId};
use crate::format::log::Log;
use crate::format::node::Key;
use crate::format::pointer::{Placement, Pointer};
use crate::format::recrypt::Rebuild;
use crate::format::root::Root;
use crate::tree::{Item, Named};
use crate::{Error, Result};

/// What a block belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    SpaceMap,
    Catalog,
    DeadLists,
    Sharing,
    KeySlots,
    Receive,
    Log,
    Dataset(ObjectId),
    Snapshot(ObjectId),
}

impl Owner {
    /// How a user knows it. A part of the pool itself is in angle brackets.
    pub(super) fn name(self, catalog: Catalog<'_>) -> String {
        let (id, name) = match self {
            Self::SpaceMap => return "<space map>".into(),
            Self::Catalog => return "<catalog>".into(),
            Self::DeadLists => return "<dead lists>".into(),
            Self::Sharing => return "<dedup table>".into(),
            Self::Receive => return "<unfinished receive>".into(),
            Self::Log => return "<intent log>".into(),
            Self::KeySlots => return "<key slots>".into(),
            Self::Dataset(id) | Self::Snapshot(id) if is_of_shadow(catalog, id).unwrap_or(false) => {
                return "<unfinished recrypt>".into();
            }
            Self::Dataset(id) => (id, catalog.name_of(id).map(|name| name.to_string())),
            Self::Snapshot(id) => (id, catalog.snapshot_name(id).map(|name| name.to_string())),
        };
        name.unwrap_or_else(|_| format!("<object {}>", id.0))
    }
}

fn is_of_shadow(catalog: Catalog<'_>, object: ObjectId) -> Result<bool> {
    let dataset = users::dataset_of(catalog, object)?;
    Ok(dataset != ObjectId::ROOT && catalog.dataset(dataset)?.parent.is_none())
}

/// One tree of the pool.
pub(super) struct Stored<'a> {
    pub owner: Owner,
    pub root: &'a Pointer,
    /// The snapshot before this tree, which it shares blocks with. No earlier tree has
    /// any of its other blocks.
    pub previous: Option<ObjectId>,
    /// Set if it is a version of a dataset, and is accounted for as one.
    pub chained: Option<Chained<'a>>,
}

impl Stored<'_> {
    /// Shared by all the dataset trees that can have a block in common.
    pub(super) fn lineage(&self) -> Option<Guid> {
        self.chained.as_ref().map(|chained| chained.dataset.lineage)
    }
}

/// A tree's place in a dataset's chain of versions.
pub(super) struct Chained<'a> {
    /// The snapshot, or for the newest version the dataset.
    pub object: ObjectId,
    pub dataset_id: ObjectId,
    pub dataset: &'a Dataset,
    pub version: &'a Version,
    pub dead: DeadList,
}

/// The catalog's datasets and keys. Snapshots can be many, so they are read as needed.
pub(super) struct Inventory<'a> {
    pub catalog: Catalog<'a>,
    pub root: &'a Root,
    pub datasets: BTreeMap<ObjectId, Dataset>,
    /// Datasets that are destroyed, and still in the reclaim queue.
    pub detached: BTreeSet<ObjectId>,
    /// Datasets in which `recrypt` rebuilds others. They have no name.
    pub shadows: BTreeSet<ObjectId>,
    pub has_jobs: bool,
    pub keyrings: Vec<Named<Keyring>>,
    /// Key slots that await overwriting.
    pub erasures: Vec<Placement>,
    /// Receives that are under way or can be resumed.
    pub partials: Vec<Partial>,
    pub logs: Vec<Log>,
    /// Set if part of the catalog cannot be read.
    pub gap: Option<Error>,
}

pub(super) fn is_of(item: &Item, kind: Kind) -> bool {
    item.key.kind == kind as u64
}

impl<'a> Inventory<'a> {
    pub(super) fn read(catalog: Catalog<'a>, root: &'a Root) -> Self {
        let (datasets, detached, keyrings, erasures, partials) = Default::default();
        let mut inventory = Self {
            catalog,
            root,
            datasets,
            detached,
            shadows: BTreeSet::new(),
            has_jobs: false,
            keyrings,
            erasures,
            partials,
            logs: Vec::new(),
            gap: None,
        };
        for item in catalog.0.range(Key::MIN..Key::MAX) {
            if let Err(error) = item.and_then(|item| inventory.enter(&item)) {
                inventory.gap.get_or_insert(error);
            }
        }
        inventory.datasets.retain(|id, _| !inventory.detached.contains(id));
        inventory
    }

    fn enter(&mut self, item: &Item) -> Result<()> {
        if is_of(item, Kind::Dataset) {
            self.datasets.insert(ObjectId(item.key.object).checked()?, item.value.decode()?);
        } else if is_of(item, Kind::Snapshot) {
            let owner = item.value.decode::<Snapshot>()?.dataset;
            self.catalog.dataset(owner)?;
        } else if is_of(item, Kind::Keyring) {
            self.keyrings.push(Named::decode(item)?);
        } else if is_of(item, Kind::Erasure) {
            self.erasures.push(item.value.decode()?);
        } else if is_of(item, Kind::Partial) {
            self.partials.push(item.value.decode()?);
        } else if is_of(item, Kind::Log) {
            self.logs.push(item.value.decode()?);
        } else if is_of(item, Kind::Rebuild) {
            self.shadows.extend(item.value.decode::<Rebuild>()?.shadow);
        } else if is_of(item, Kind::Job) {
            self.has_jobs = true;
            if let Job::RemoveDataset { dataset } = item.value.decode()? {
                self.detached.insert(dataset);
            }
        }
        Ok(())
    }

    /// The snapshots of all datasets, oldest first, and so each after its predecessor.
    pub(super) fn snapshots(&self) -> impl Iterator<Item = Result<(ObjectId, Snapshot)>> {
        self.catalog.0.range(Key::MIN..Key::MAX).filter_map(|item| {
            let found = item.and_then(|item| match is_of(&item, Kind::Snapshot) {
                true => Ok(Some((ObjectId(item.key.object).checked()?, item.value.decode::<Snapshot>()?))),
                false => Ok(None),
            });
            match found {
                Ok(found) => {
                    found.filter(|(_, snapshot)| self.datasets.contains_key(&snapshot.dataset)).map(Ok)
                }
                // If the catalog is known to have a gap, that has been reported. Otherwise the error must not
                // pass for a missing snapshot.
                Err(error) => self.gap.is_none().then_some(Err(error)),
            }
        })
    }

    /// Visits every tree in the pool, each after the snapshot that it shares blocks with.
    pub(super) fn for_each_tree(&self, mut visit: impl FnMut(&Stored<'_>) -> Result<()>) -> Result<()> {
        for (owner, root) in [
            (Owner::Catalog, &self.root.catalog),
            (Owner::DeadLists, &self.root.dead_lists),
            (Owner::Sharing, &self.root.sharing.counts),
            (Owner::Sharing, &self.root.sharing.index),
        ] {
            root.iter().try_for_each(|root| visit(&Stored { owner, root, previous: None, chained: None }))?;
        }
        let mut visit_version = |owner, previous, chained: Chained<'_>| {
            visit(&Stored { owner, root: &chained.version.root, previous, chained: Some(chained) })
        };
        for snapshot in self.snapshots() {
            let (object, Snapshot { dataset: dataset_id, version, previous, dead, .. }) = snapshot?;
            let dataset = &self.datasets[&dataset_id];
            let chained = Chained { object, dataset_id, dataset, version: &version, dead };
            visit_version(Owner::Snapshot(object), previous, chained)?;
        }
        for (&id, dataset) in &self.datasets {
            let chained = Chained {
                object: id,
                dataset_id: id,
                dataset,
                version: &dataset.version,
                dead: dataset.dead,
            };
            visit_version(Owner::Dataset(id), dataset.previous, chained)?;
        }
        Ok(())
    }

    /// The blocks that are in no tree.
    pub(super) fn loose_blocks(&self) -> impl Iterator<Item = (Owner, &Placement)> {
        let slots =
            self.keyrings.iter().flat_map(|keyring| keyring.value.blocks()).map(|block| &block.placement);
        slots.chain(&self.erasures).map(|placement| (Owner::KeySlots, placement))
    }
}
