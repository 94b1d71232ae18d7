//! Administering snapshots and clones, and destroying things. None of it needs a key.

use super::Pool;
use super::operations::Operation;
use crate::crypto::random_guid;
use crate::dataset::catalog::Catalog;
use crate::dataset::destroy::Doomed;
use crate::dataset::history::spell;

use crate::dataset::{accounting, clones, create, local, partial, reclaim, refreservation, snapshots, users};
use crate::format::ids::ObjectId;
use crate::format::inode::Timestamp;
use crate::space::{Freed, Priority};
use crate::{
    BookmarkName, Condition, DatasetName, DatasetOptions, DestroyOptions, Destroyed, Error, Name, Result,
    Setting, SnapshotName, SnapshotSelector,
};

/// A tag that keeps a snapshot from being destroyed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hold {
    /// Its name.
    pub tag: String,
    /// When it was placed, in seconds since the Unix epoch.
    pub time: i64,
}

fn flag(is_recursive: bool) -> &'static str {
    if is_recursive { "-r " } else { "" }
}

fn reach(options: &DestroyOptions) -> &'static str {
    if options.dependents { "-R " } else { flag(options.recursive) }
}

fn datasets_of(catalog: Catalog<'_>, names: &[SnapshotName], recursive: bool) -> Result<Vec<ObjectId>> {
    let found =
        names.iter().map(|name| catalog.find_all(name.dataset(), recursive)).collect::<Result<Vec<_>>>()?;
    Ok(found.into_iter().flatten().map(|(_, id)| id).collect())
}

fn plan_destroy(
    catalog: Catalog<'_>,
    name: &DatasetName,
    snapshots: Option<&[SnapshotSelector]>,
    options: &DestroyOptions,
) -> Result<Doomed> {
    snapshots.map_or_else(
        || Doomed::dataset(catalog, name, options),
        |selectors| Doomed::snapshots(catalog, name, selectors, options),
    )
}

fn plan_rollback(catalog: Catalog<'_>, name: &SnapshotName, options: &DestroyOptions) -> Result<Doomed> {
    match Doomed::later_than(catalog, name, options)? {
        doomed if doomed.includes(name.dataset()) => {
            Err(Error::refused(name, "it lies within a clone of a later snapshot"))
        }
        doomed => Ok(doomed),
    }
}

impl Pool {
    /// Takes snapshots, all in one atomic step. With `recursive`, of descendants too.
    ///
    /// They include every write to a mount that has returned, and every write to a share that has been answered.
    pub fn snapshot(&self, names: &[SnapshotName], recursive: bool, settings: &[Setting]) -> Result<()> {
        self.gather_writes(|catalog| datasets_of(catalog, names, recursive))?;
        self.perform(&Operation::Snapshot { names: names.into(), recursive, settings: settings.into() })
    }

    pub(super) fn snapshot_here(
        &self,
        names: &[SnapshotName],
        recursive: bool,
        settings: &[Setting],
    ) -> Result<()> {
        let listed: Vec<_> = names.iter().take(64).map(SnapshotName::to_string).collect();
        let command = format!("snapshot {}{}{}", flag(recursive), spell("-o ", settings), listed.join(" "));
        let datasets = self.inspect(|catalog, _| datasets_of(catalog, names, recursive))?;
        // No other process may leave a log, or mount a dataset, between this commit and the snapshot.
        let _lock = self.store.lock_file()?;
        self.replay_logs(&datasets)?;
        // Mounts go on meanwhile. What they change after this instant is committed after the snapshot.
        let txn = self.engine.begin_after(&datasets, Priority::Grow, Freed::GoesBack)?;
        self.conclude(txn, Priority::Grow, &command, |txn| {
            let (now, mut guid) = (Timestamp::now().seconds, random_guid());
            for name in names {
                for (dataset, id) in Catalog(&txn.catalog).find_all(name.dataset(), recursive)? {
                    if dataset != *name.dataset() && partial::is_placeholder(Catalog(&txn.catalog), id)? {
                        continue;
                    }
                    partial::check_complete(Catalog(&txn.catalog), id)?;
                    accounting::check_room(txn, id)?;
                    let (name, before) =
                        (dataset.snapshot(name.short())?, Catalog(&txn.catalog).dataset(id)?);
                    guid = guid.next();
                    let snapshot = snapshots::take(txn, id, &name, guid, now)?;
                    if before.refreservation.is_some() {
                        refreservation::check_snapshot(txn, &name, id, &before)?;
                    }
                    settings.iter().try_for_each(|setting| local::set_on_snapshot(txn, snapshot, setting))?;
                }
            }
            Ok(())
        })
    }

    fn destroy_any(
        &self,
        name: &DatasetName,
        snapshots: Option<&[SnapshotSelector]>,
        options: &DestroyOptions,
    ) -> Result<Destroyed> {
        if !options.dry_run {
            return self.perform(&Operation::Destroy {
                name: name.clone(),
                snapshots: snapshots.map(Into::into),
                options: *options,
            });
        }
        self.inspect(|catalog, view| {
            plan_destroy(catalog, name, snapshots, options)?
                .describe(catalog, &self.store.pool_tree(view.root.dead_lists.clone()))
        })
    }

    pub(super) fn destroy_here(
        &self,
        name: &DatasetName,
        snapshots: Option<&[SnapshotSelector]>,
        options: &DestroyOptions,
    ) -> Result<Destroyed> {
        let spelled = snapshots.unwrap_or_default().iter().map(|selector| match selector {
            SnapshotSelector::One(short) => short.clone(),
            SnapshotSelector::Range { first, last } => {
                [first, last].map(|end| end.as_deref().unwrap_or_default()).join("%")
            }
        });
        let suffix =
            snapshots.map(|_| format!("@{}", spelled.collect::<Vec<_>>().join(","))).unwrap_or_default();
        let command = format!(
            "dataset destroy {}{}{name}{suffix}",
            if options.defer { "-d " } else { "" },
            reach(options)
        );
        // No server may start between two rounds.
        let _lock = self.store.lock_file()?;
        let (destroyed, mut left) = self.change(Priority::Destroy, &command, |txn| {
            let doomed = plan_destroy(Catalog(&txn.catalog), name, snapshots, options)?;
            let destroyed = doomed.describe(Catalog(&txn.catalog), &txn.dead_lists)?;
            doomed.remove_some(txn).map(|left| (destroyed, left))
        })?;
        // Mounts commit between these rounds, and between the steps of the freeing that precedes each.
        while !left.is_empty() {
            let mut txn = self.begin(Priority::Destroy)?;
            let doomed = left.renew(Catalog(&txn.catalog), options)?;

            left = doomed.remove_some(&mut txn)?;
            if txn.root.needs_recount {
                txn.note_leak();
            }
            self.finish(txn)?;
        }
        Ok(destroyed)
    }

    /// Destroys a dataset. With the last dataset under a key, the key's slots are overwritten.
    pub fn destroy_dataset(&self, name: &DatasetName, options: &DestroyOptions) -> Result<Destroyed> {
        self.destroy_any(name, None, options)
    }

    /// Destroys the selected snapshots of a dataset. If any is held or has a clone, none goes.
    pub fn destroy_snapshots(
        &self,
        name: &DatasetName,
        selectors: &[SnapshotSelector],
        options: &DestroyOptions,
    ) -> Result<Destroyed> {
        self.destroy_any(name, Some(selectors), options)
    }

    /// The snapshots and datasets that a rollback would destroy.
    #[doc(hidden)]
    pub fn doomed_by_rollback(&self, name: &SnapshotName, options: &DestroyOptions) -> Result<Vec<Name>> {
        self.inspect(|catalog, _| plan_rollback(catalog, name, options)?.names(catalog))
    }

    /// Discards all that a dataset has become since one of its snapshots. A mount of it then shows the snapshot's files.
    pub fn rollback(&self, name: &SnapshotName, options: &DestroyOptions) -> Result<()> {
        if options.dry_run {
            return self.inspect(|catalog, _| plan_rollback(catalog, name, options).map(drop));
        }
        // A write that the kernel still held would land after the rollback.
        self.gather_writes(|catalog| Ok(Vec::from_iter(catalog.try_find(name.dataset())?)))?;
        self.perform(&Operation::Rollback { name: name.clone(), options: *options })
    }

    pub(super) fn rollback_here(&self, name: &SnapshotName, options: &DestroyOptions) -> Result<()> {
        let id = self.inspect(|catalog, _| {
            plan_rollback(catalog, name, options).and_then(|_| catalog.find(name.dataset()))
        })?;
        let (_pause, txn) = self.engine.begin_paused(Priority::Destroy, &[id])?;
        self.conclude(txn, Priority::Destroy, &format!("rollback {}{name}", reach(options)), |txn| {
            let doomed = plan_rollback(Catalog(&txn.catalog), name, options)?;
            if Catalog(&txn.catalog).find(name.dataset())? != id {
                return Err(Error::refused(name, Condition::ReplacedMeanwhile.text()));
            }
            users::check_no_writer(txn, id)?;
            doomed.remove(txn)?;
            reclaim::drain(txn)?;
            snapshots::revert(txn, id)
        })
    }

    /// Makes a writable dataset that starts as a snapshot, and keeps its key.
    pub fn clone_snapshot(
        &self,
        origin: &SnapshotName,
        name: &DatasetName,
        options: &DatasetOptions,
    ) -> Result<()> {
        self.perform(&Operation::Clone {
            origin: origin.clone(),
            name: name.clone(),
            options: options.clone(),
        })
    }

    pub(super) fn clone_here(
        &self,
        origin: &SnapshotName,
        name: &DatasetName,
        options: &DatasetOptions,
    ) -> Result<()> {
        if let Some(setting) = options.settings.iter().find(|setting| setting.is_about_keys()) {
            return Err(setting
                .property
                .invalid("cannot be chosen for a clone, which keeps its origin's key"));
        }
        self.change(
            Priority::Grow,
            &format!("clone {}{origin} {name}", spell("-o ", &options.settings)),
            |txn| {
                let origin = Catalog(&txn.catalog).find_snapshot(origin)?;
                let parent = create::make_parents(txn, name, options.parents, &self.unlocked)?;
                let id = clones::create(txn, origin, parent, name)?;
                options.settings.iter().try_for_each(|setting| local::set(txn, id, setting))
            },
        )
    }

    /// Turns a clone's dependence around, so that the dataset it came from can be destroyed.
    pub fn promote(&self, name: &DatasetName) -> Result<()> {
        self.perform(&Operation::Promote { name: name.clone() })
    }

    pub(super) fn promote_here(&self, name: &DatasetName) -> Result<()> {
        self.change(Priority::Remove, &format!("promote {name}"), |txn| clones::promote(txn, name))
    }

    /// Places a hold on a snapshot, and with `recursive` on its namesakes in descendants.
    pub fn hold(&self, tag: &str, name: &SnapshotName, recursive: bool) -> Result<()> {
        self.perform(&Operation::Hold { tag: tag.into(), name: name.clone(), recursive })
    }

    pub(super) fn hold_here(&self, tag: &str, name: &SnapshotName, recursive: bool) -> Result<()> {
        self.change(Priority::Grow, &format!("hold {}{tag} {name}", flag(recursive)), |txn| {
            snapshots::namesakes(Catalog(&txn.catalog), name, recursive)?
                .into_iter()
                .try_for_each(|id| snapshots::hold(txn, id, tag))
        })
    }

    /// Takes away what [`Pool::hold`] placed. A snapshot whose destruction was deferred may go with it.
    pub fn release(&self, tag: &str, name: &SnapshotName, recursive: bool) -> Result<()> {
        self.perform(&Operation::Release { tag: tag.into(), name: name.clone(), recursive })
    }

    pub(super) fn release_here(&self, tag: &str, name: &SnapshotName, recursive: bool) -> Result<()> {
        self.change(Priority::Destroy, &format!("release {}{tag} {name}", flag(recursive)), |txn| {
            snapshots::namesakes(Catalog(&txn.catalog), name, recursive)?
                .into_iter()
                .try_for_each(|id| snapshots::release(txn, id, tag))
        })
    }

    /// A snapshot's holds, by tag.
    pub fn holds(&self, name: &SnapshotName) -> Result<Vec<Hold>> {
        let mut holds: Vec<Hold> = self.inspect(|catalog, _| {
            let all = snapshots::holds(catalog.find_snapshot(name)?).all(catalog.0);
            all.map(|hold| {
                hold.map(|hold| Hold { tag: String::from_utf8_lossy(&hold.name).into(), time: hold.value })
            })
            .collect()
        })?;
        holds.sort_by(|a, b| a.tag.cmp(&b.tag));
        Ok(holds)
    }

    /// Marks a snapshot's point in time, or copies a bookmark. A bookmark holds no space.
    pub fn bookmark(&self, source: &Name, name: &BookmarkName) -> Result<()> {
        self.perform(&Operation::Bookmark { source: source.clone(), name: name.clone() })
    }

    pub(super) fn bookmark_here(&self, source: &Name, name: &BookmarkName) -> Result<()> {
        self.change(Priority::Grow, &format!("bookmark {source} {name}"), |txn| {
            snapshots::bookmark(txn, source, name)
        })
    }

    /// Removes a bookmark.
    pub fn destroy_bookmark(&self, name: &BookmarkName) -> Result<()> {
        self.perform(&Operation::DestroyBookmark { name: name.clone() })
    }

    pub(super) fn destroy_bookmark_here(&self, name: &BookmarkName) -> Result<()> {
        self.change(Priority::Destroy, &format!("dataset destroy {name}"), |txn| {
            snapshots::remove_bookmark(txn, name)
        })
    }
}
