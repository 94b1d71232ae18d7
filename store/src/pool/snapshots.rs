//! Administering snapshots and clones, and destroying things. None of it needs a key.

use super::Pool;
use crate::crypto::random_guid;
use crate::dataset::catalog::Catalog;
use crate::dataset::destroy::Doomed;
use crate::dataset::history::spell;
use crate::dataset::lease::begin_paused;
use crate::dataset::{accounting, clones, create, partial, reclaim, settings, snapshots, users};
use crate::format::inode::Timestamp;
use crate::space::Priority;
use crate::{
    BookmarkName, DatasetName, DatasetOptions, DestroyOptions, Destroyed, Error, Name, Result, Setting,
    SnapshotName, SnapshotSelector,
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

impl Pool {
    /// Takes snapshots, all in one atomic step. With `recursive`, of descendants too.
    ///
    /// They include every write to a mount that has returned.
    pub fn snapshot(&self, names: &[SnapshotName], recursive: bool, settings: &[Setting]) -> Result<()> {
        let listed: Vec<_> = names.iter().take(64).map(SnapshotName::to_string).collect();
        let command = format!("snapshot {}{}{}", flag(recursive), spell("-o ", settings), listed.join(" "));
        let datasets = self.inspect(|catalog, _| {
            let found = names
                .iter()
                .map(|name| catalog.find_all(name.dataset(), recursive))
                .collect::<Result<Vec<_>>>()?;
            Ok(found.into_iter().flatten().map(|(_, id)| id).collect::<Vec<_>>())
        })?;
        let (mut txn, _pauses) = begin_paused(&self.store, Priority::Grow, &datasets)?;
        let absorbed = self.absorb_logs(&mut txn, &datasets);
        self.conclude(txn, Priority::Grow, &command, |txn| {
            absorbed?;
            let now = Timestamp::now().seconds;
            for name in names {
                for (dataset, id) in Catalog(&txn.catalog).find_all(name.dataset(), recursive)? {
                    if dataset != *name.dataset() && partial::is_placeholder(Catalog(&txn.catalog), id)? {
                        continue;
                    }
                    partial::check_complete(Catalog(&txn.catalog), id)?;
                    accounting::check_room(txn, id)?;
                    let snapshot =
                        snapshots::take(txn, id, &dataset.snapshot(name.short())?, random_guid(), now)?;
                    settings
                        .iter()
                        .try_for_each(|setting| settings::set_on_snapshot(txn, snapshot, setting))?;
                }
            }
            Ok(())
        })
    }

    fn destroy_planned(
        &self,
        target: &str,
        options: &DestroyOptions,
        plan: impl Fn(Catalog<'_>) -> Result<Doomed>,
    ) -> Result<Destroyed> {
        if options.dry_run {
            return self.inspect(|catalog, view| {
                plan(catalog)?.describe(catalog, &self.store.pool_tree(view.root.dead_lists.clone()))
            });
        }
        self.store.await_unmounted()?;
        self.change(Priority::Destroy, &format!("dataset destroy {}{target}", reach(options)), |txn| {
            let doomed = plan(Catalog(&txn.catalog))?;
            let destroyed = doomed.describe(Catalog(&txn.catalog), &txn.dead_lists)?;
            doomed.remove(txn).map(|()| destroyed)
        })
    }

    /// Destroys a dataset. With the last dataset under a key, the key's slots are overwritten.
    pub fn destroy_dataset(&self, name: &DatasetName, options: &DestroyOptions) -> Result<Destroyed> {
        self.destroy_planned(name.as_str(), options, |catalog| Doomed::dataset(catalog, name, options))
    }

    /// Destroys the selected snapshots of a dataset. If any is held or has a clone, none goes.
    pub fn destroy_snapshots(
        &self,
        name: &DatasetName,
        selectors: &[SnapshotSelector],
        options: &DestroyOptions,
    ) -> Result<Destroyed> {
        let spelled = selectors.iter().map(|selector| match selector {
            SnapshotSelector::One(short) => short.clone(),
            SnapshotSelector::Range { first, last } => {
                [first, last].map(|end| end.as_deref().unwrap_or_default()).join("%")
            }
        });
        let target = format!("{name}@{}", spelled.collect::<Vec<_>>().join(","));
        self.destroy_planned(&target, options, |catalog| Doomed::snapshots(catalog, name, selectors, options))
    }

    /// Discards all that a dataset has become since one of its snapshots.
    pub fn rollback(&self, name: &SnapshotName, options: &DestroyOptions) -> Result<()> {
        let plan = |catalog: Catalog<'_>| match Doomed::later_than(catalog, name, options)? {
            doomed if doomed.includes(name.dataset()) => {
                Err(Error::refused(name, "it lies within a clone of a later snapshot"))
            }
            doomed => Ok(doomed),
        };
        if options.dry_run {
            return self.inspect(|catalog, _| plan(catalog).map(drop));
        }
        self.store.await_unmounted()?;
        self.change(Priority::Destroy, &format!("rollback {}{name}", reach(options)), |txn| {
            let (doomed, id) = (plan(Catalog(&txn.catalog))?, Catalog(&txn.catalog).find(name.dataset())?);
            users::check_idle(txn, |used| Ok(used == id))?;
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
                options.settings.iter().try_for_each(|setting| settings::set(txn, id, setting))
            },
        )
    }

    /// Turns a clone's dependence around, so that the dataset it came from can be destroyed.
    pub fn promote(&self, name: &DatasetName) -> Result<()> {
        self.change(Priority::Remove, &format!("promote {name}"), |txn| clones::promote(txn, name))
    }

    /// Places a hold on a snapshot, and with `recursive` on its namesakes in descendants.
    pub fn hold(&self, tag: &str, name: &SnapshotName, recursive: bool) -> Result<()> {
        self.change(Priority::Grow, &format!("hold {}{tag} {name}", flag(recursive)), |txn| {
            snapshots::namesakes(Catalog(&txn.catalog), name, recursive)?
                .into_iter()
                .try_for_each(|id| snapshots::hold(txn, id, tag))
        })
    }

    /// Takes away what [`Pool::hold`] placed.
    pub fn release(&self, tag: &str, name: &SnapshotName, recursive: bool) -> Result<()> {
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
        self.change(Priority::Grow, &format!("bookmark {source} {name}"), |txn| {
            snapshots::bookmark(txn, source, name)
        })
    }

    /// Removes a bookmark.
    pub fn destroy_bookmark(&self, name: &BookmarkName) -> Result<()> {
        self.change(Priority::Destroy, &format!("dataset destroy {name}"), |txn| {
            snapshots::remove_bookmark(txn, name)
        })
    }
}
