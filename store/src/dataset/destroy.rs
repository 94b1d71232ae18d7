//! Working out what a destroy takes with it, and carrying that out.
//!
//! Everything is checked before anything is removed.

use std::collections::{BTreeMap, BTreeSet};

use super::accounting::{self, Charge};
use super::catalog::{Catalog, missing, names};
use super::{dead, deferred, key_roots, keyring, log, rebuild, reclaim, snapshots, users};
use crate::format::catalog::{Job, Kind};
use crate::format::ids::{ObjectId, Txg};
use crate::tree::Tree;
use crate::txn::Txn;
use crate::{BookmarkName, Condition, DatasetName, Error, Name, Result, SnapshotName};

/// How far a destroy or rollback may reach.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct DestroyOptions {
    /// Take descendants and snapshots too; for a rollback, later snapshots.
    pub recursive: bool,
    /// As `recursive`, and take their clones too.
    pub dependents: bool,
    /// Say what would go, and change nothing.
    pub dry_run: bool,
    /// Mark the selected snapshots that are held or cloned, to be destroyed once they no longer are.
    pub defer: bool,
}

/// What a destroy took, or would take.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Destroyed {
    /// The datasets and snapshots.
    pub names: Vec<Name>,
    /// The space that they alone held.
    pub freed_bytes: u64,
    /// The snapshots that are only marked.
    pub deferred: Vec<SnapshotName>,
}

/// Picks snapshots of a dataset by their short names.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum SnapshotSelector {
    /// One snapshot.
    One(String),
    /// Every snapshot from one to another, both included.
    Range {
        /// `None` for the oldest.
        first: Option<String>,
        /// `None` for the newest.
        last: Option<String>,
    },
}

/// The datasets and snapshots that are to go.
#[derive(Default)]
pub(crate) struct Doomed {
    /// Whole datasets, with their snapshots.
    datasets: BTreeMap<DatasetName, ObjectId>,
    /// Snapshots of datasets that stay.
    snapshots: BTreeSet<ObjectId>,
    /// Bookmarks of states that a rollback takes out of their dataset's history.
    bookmarks: Vec<BookmarkName>,
    /// Snapshots that are only to be marked.
    deferred: BTreeSet<ObjectId>,
}

impl Doomed {
    /// Datasets, with none left out beneath them, and snapshots of others.
    pub(crate) fn these(
        catalog: Catalog<'_>,
        datasets: impl IntoIterator<Item = ObjectId>,
        snapshots: BTreeSet<ObjectId>,
        options: &DestroyOptions,
    ) -> Result<Self> {
        let datasets =
            datasets.into_iter().map(|id| Ok((catalog.name_of(id)?, id))).collect::<Result<_>>()?;
        Self { datasets, snapshots, ..Self::default() }.close(catalog, options)
    }

    pub(crate) fn dataset(
        catalog: Catalog<'_>,
        name: &DatasetName,
        options: &DestroyOptions,
    ) -> Result<Self> {
        let id = catalog.find(name)?;
        if options.defer {
            return Err(Error::refused(name, "only the destruction of a snapshot can be deferred"));
        }
        let (subtree, recursive) =
            (catalog.subtree(id, name, usize::MAX)?, options.recursive || options.dependents);
        subtree.iter().try_for_each(|(_, id)| rebuild::check_idle(catalog, *id))?;
        let mut doomed = Self::default();
        if id == ObjectId::ROOT {
            if !recursive {
                return Err(Error::refused(name, Condition::RootDataset.text()));
            }
            doomed.snapshots = catalog.snapshots(id, None).collect::<Result<_>>()?;
        } else if !recursive && subtree.len() > 1 {
            return Err(Error::refused(name, Condition::HasChildren.with(&[&subtree[1].0])));
        } else if !recursive && let Some(snapshot) = catalog.snapshots(id, None).next() {
            let snapshot = catalog.snapshot_name(snapshot?)?;
            return Err(Error::refused(name, Condition::HasChildren.with(&[&snapshot])));
        }
        doomed.datasets.extend(subtree.into_iter().filter(|(_, id)| *id != ObjectId::ROOT));
        doomed.close(catalog, options)
    }

    pub(crate) fn snapshots(
        catalog: Catalog<'_>,
        name: &DatasetName,
        selectors: &[SnapshotSelector],
        options: &DestroyOptions,
    ) -> Result<Self> {
        let mut doomed = Self::default();
        let datasets = catalog.find_all(name, options.recursive || options.dependents)?;
        for selector in selectors {
            let (first, last) = match selector {
                SnapshotSelector::One(short) => (Some(short), Some(short)),
                SnapshotSelector::Range { first, last } => (first.as_ref(), last.as_ref()),
            };
            let mut is_found = false;
            for (_, dataset) in &datasets {
                let find = |short: Option<&String>| {
                    short.map(|short| catalog.snapshot_called(*dataset, short)).transpose()
                };
                let (first, last) = (find(first)?, find(last)?);
                if first == Some(None) || last == Some(None) {
                    continue;
                }
                for id in catalog
                    .snapshots(*dataset, first.flatten().map(|first| ObjectId(first.0.saturating_sub(1))))
                {
                    let id = id?;
                    if last.flatten().is_some_and(|last| id > last) {
                        break;
                    }
                    doomed.snapshots.insert(id);
                    is_found = true;
                }
            }
            if !is_found
                && selectors.len() == 1
                && first == last
                && let Some(short) = first
            {
                return Err(missing(&name.snapshot(short)?));
            }
        }
        if doomed.snapshots.is_empty() {
            return Err(Error::refused(name, Condition::NoSnapshotsMatch.text()));
        }
        for &id in doomed.snapshots.iter().filter(|_| options.defer) {
            let is_held = snapshots::holds(id).all(catalog.0).next().is_some();
            if is_held || (!options.dependents && deferred::is_retained(catalog, id)?) {
                doomed.deferred.insert(id);
            }
        }
        doomed.snapshots.retain(|id| !doomed.deferred.contains(id));
        doomed.close(catalog, options)
    }

    /// The snapshots and bookmarks that are later than the one to roll back to.
    pub(crate) fn later_than(
        catalog: Catalog<'_>,
        name: &SnapshotName,
        options: &DestroyOptions,
    ) -> Result<Self> {
        let id = catalog.find_snapshot(name)?;
        rebuild::check_idle(catalog, catalog.snapshot(id)?.dataset)?;
        let snapshots: BTreeSet<_> =
            catalog.snapshots(catalog.snapshot(id)?.dataset, Some(id)).collect::<Result<_>>()?;
        if let Some(&later) = snapshots.first().filter(|_| !options.recursive && !options.dependents) {
            let later = catalog.snapshot_name(later)?;
            return Err(Error::refused(name, Condition::LaterSnapshots.with(&[&later])));
        }
        let mut bookmarks = Vec::new();
        for bookmark in snapshots::bookmarks(catalog.snapshot(id)?.dataset).all(catalog.0) {
            let bookmark = bookmark?;
            if bookmark.value.txg > id.txg() {
                bookmarks
                    .push(format!("{}#{}", name.dataset(), String::from_utf8_lossy(&bookmark.name)).parse()?);
            }
        }
        if let Some(later) = bookmarks.first().filter(|_| !options.recursive && !options.dependents) {
            let reason = Condition::LaterBookmarks.with(&[&later]);
            return Err(Error::refused(name, reason));
        }
        Self { snapshots, bookmarks, ..Self::default() }.close(catalog, options)
    }

    /// Adds the clones of doomed snapshots, and their clones in turn, if `options` allow that, and refuses
    /// otherwise. It also refuses if a doomed snapshot is held.
    fn close(mut self, catalog: Catalog<'_>, options: &DestroyOptions) -> Result<Self> {
        let mut due: Vec<ObjectId> = self.datasets.values().copied().collect();
        for id in self.snapshots.clone() {
            rebuild::check_idle(catalog, catalog.snapshot(id)?.dataset)?;
            self.check_snapshot(catalog, id, options, &mut due)?;
        }
        while let Some(dataset) = due.pop() {
            rebuild::check_idle(catalog, dataset)?;
            for id in catalog.snapshots(dataset, None) {
                let id = id?;
                self.snapshots.remove(&id);
                self.check_snapshot(catalog, id, options, &mut due)?;
            }
        }
        Ok(self)
    }

    fn check_snapshot(
        &mut self,
        catalog: Catalog<'_>,
        id: ObjectId,
        options: &DestroyOptions,
        due: &mut Vec<ObjectId>,
    ) -> Result<()> {
        if let Some(hold) = snapshots::holds(id).all(catalog.0).next() {
            let tag = String::from_utf8_lossy(&hold?.name).into_owned();
            return Err(Error::refused(catalog.snapshot_name(id)?, Condition::Held.with(&[&tag])));
        }
        for clone in catalog.clones(id) {
            let clone = clone?;
            let name = catalog.name_of(clone)?;
            if self.datasets.contains_key(&name) {
                continue;
            } else if clone == ObjectId::ROOT {
                return Err(Error::refused(
                    catalog.snapshot_name(id)?,
                    format!("the pool's root dataset is its clone; promote '{name}' first"),
                ));
            } else if !options.dependents {
                let reason = Condition::HasClones.with(&[&name]);
                return Err(Error::refused(catalog.snapshot_name(id)?, reason));
            }
            for (name, id) in catalog.subtree(clone, &name, usize::MAX)? {
                due.extend(self.datasets.insert(name, id).is_none().then_some(id));
            }
        }
        Ok(())
    }

    pub(crate) fn includes(&self, name: &DatasetName) -> bool {
        self.datasets.contains_key(name)
    }

    /// The whole datasets, children first.
    pub(crate) fn datasets(&self) -> impl Iterator<Item = ObjectId> {
        self.datasets.values().rev().copied()
    }

    /// The snapshots of datasets that stay, newest first.
    pub(crate) fn single_snapshots(&self) -> impl Iterator<Item = ObjectId> {
        self.snapshots.iter().rev().copied()
    }

    pub(crate) fn names(&self, catalog: Catalog<'_>) -> Result<Vec<Name>> {
        let mut names = Vec::new();
        for (name, &id) in self.datasets.iter().rev() {
            for snapshot in catalog.snapshots(id, None) {
                names.push(name.snapshot(&catalog.snapshot(snapshot?)?.name)?.into());
            }
            names.push(name.clone().into());
        }
        for &id in &self.snapshots {
            names.push(catalog.snapshot_name(id)?.into());
        }
        Ok(names)
    }

    pub(crate) fn describe(&self, catalog: Catalog<'_>, dead_lists: &Tree) -> Result<Destroyed> {
        let deferred = self.deferred.iter().map(|&id| catalog.snapshot_name(id)).collect::<Result<_>>()?;
        let mut destroyed = Destroyed { names: self.names(catalog)?, freed_bytes: 0, deferred };
        for id in self.datasets() {
            let dataset = catalog.dataset(id)?;
            destroyed.freed_bytes = destroyed
                .freed_bytes
                .saturating_add((dataset.used_by_dataset + dataset.used_by_snapshots).allocated);
        }
        // For each doomed snapshot, the newest one before it that stays.
        let mut survivors: BTreeMap<ObjectId, Option<ObjectId>> = BTreeMap::new();
        for &id in &self.snapshots {
            let snapshot = catalog.snapshot(id)?;
            let survivor = snapshot
                .previous
                .and_then(|previous| survivors.get(&previous).copied())
                .unwrap_or(snapshot.previous);
            survivors.insert(id, survivor);
            let after = match catalog.snapshots(snapshot.dataset, Some(id)).next() {
                Some(next) => catalog.snapshot(next?)?.dead,
                None => catalog.dataset(snapshot.dataset)?.dead,
            };
            let freed = dead::total(dead_lists, dead::born_after(after.id, Txg::of(survivor)))?;
            destroyed.freed_bytes = destroyed.freed_bytes.saturating_add(freed.allocated);
        }
        Ok(destroyed)
    }

    /// Removes it all, newest snapshots first. What is left to free is in the reclaim queue.
    pub(crate) fn remove(self, txn: &mut Txn) -> Result<()> {
        for id in self.remove_some(txn)?.snapshots.into_iter().rev() {
            reclaim::drain(txn)?;
            snapshots::remove(txn, id)?;
        }
        Ok(())
    }

    /// What is left of it in a later transaction. It fails if a snapshot has gained a hold or a clone since.
    pub(crate) fn renew(mut self, catalog: Catalog<'_>, options: &DestroyOptions) -> Result<Self> {
        self.snapshots.retain(|&id| !matches!(catalog.try_snapshot(id), Ok(None)));
        self.close(catalog, options)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.datasets.is_empty() && self.snapshots.is_empty()
    }

    /// Removes as much as one commit can take, and returns the snapshots that are left.
    pub(crate) fn remove_some(mut self, txn: &mut Txn) -> Result<Self> {
        users::check_idle(txn, |id, _| {
            let dataset = users::dataset_of(Catalog(&txn.catalog), id)?;
            Ok(self.snapshots.contains(&id) || self.datasets.values().any(|&doomed| doomed == dataset))
        })?;
        self.bookmarks.iter().try_for_each(|bookmark| snapshots::remove_bookmark(txn, bookmark))?;
        self.deferred.iter().try_for_each(|&id| deferred::mark(txn, id))?;
        // Children come before their parents, whose charge then no longer includes them.
        for &id in self.datasets.values().rev() {
            detach(txn, id)?;
        }
        while let Some(&id) = self.snapshots.last()
            && reclaim::work(txn)?
        {
            if reclaim::is_cramped(txn) {
                txn.checkpoint()?;
            }
            snapshots::remove(txn, id)?;
            self.snapshots.remove(&id);
        }
        Ok(Self { snapshots: self.snapshots, ..Self::default() })
    }
}

/// Takes a childless dataset out of the hierarchy, and leaves the rest to the reclaim queue.
pub(crate) fn detach(txn: &mut Txn, id: ObjectId) -> Result<()> {
    let dataset = Catalog(&txn.catalog).dataset(id)?;
    if let Some(parent) = dataset.parent {
        names::<ObjectId>(Kind::Child, parent).remove(&mut txn.catalog, dataset.name.as_bytes())?;
    }
    if let Some(origin) = dataset.origin {
        txn.catalog.remove(Kind::Clone.of(origin).at(id.0))?;
    }
    accounting::recharge(&mut txn.catalog, dataset.parent, dataset.charge(), Charge::default())?;
    if let Some(encryption) = dataset.encryption {
        keyring::release(txn, encryption.key)?;
        if encryption.root == id && keyring::exists(Catalog(&txn.catalog), encryption.key)? {
            key_roots::bequeath(txn, id)?;
        }
    }
    log::discard(txn, id)?;
    reclaim::queue(txn, &Job::RemoveDataset { dataset: id })?;
    txn.settle()
}
