//! Administering datasets: creation, properties and listing.

use super::Pool;
use super::operations::Operation;
use crate::dataset::catalog::Catalog;
use crate::dataset::history::spell;
use crate::dataset::listing::Listing;
use crate::dataset::property::{Native, value_of};
use crate::dataset::{
    accounting, create, fips, local, received, refreservation, rename, settings, users, volume,
};
use crate::format::slot::SlotSet;
use crate::space::Priority;
use crate::{
    Condition, CreatePlan, DatasetName, DatasetOptions, Entry, Error, Name, Property, Result, Secret,
    Selection, Setting, SnapshotName,
};

impl Pool {
    /// Whether a dataset is in clear although its parent is encrypted.
    #[doc(hidden)]
    pub fn is_plain_under_encrypted(&self, name: &DatasetName) -> Result<bool> {
        let lineage = self.inspect(|catalog, _| catalog.lineage(catalog.find(name)?))?;
        Ok(
            matches!(&lineage[..], [(_, own), (_, parent), ..] if own.encryption.is_none() && parent.encryption.is_some()),
        )
    }

    /// Checks that a dataset could be created, and says which keys that takes.
    pub fn plan_create(&self, name: &DatasetName, options: &DatasetOptions) -> Result<CreatePlan> {
        match self.inspect(|catalog, _| create::plan(catalog, name, options)) {
            Err(Error::DatasetExists { .. }) if options.parents => Ok(CreatePlan::default()),
            planned => planned.map(|(_, plan)| plan),
        }
    }

    /// Creates a dataset. `secret` is the new one that [`Pool::plan_create`] asks for, if it does.
    pub fn create_dataset(
        &self,
        name: &DatasetName,
        options: &DatasetOptions,
        secret: Option<&Secret>,
    ) -> Result<()> {
        let created =
            self.inspect(|catalog, _| create::plan(catalog, name, options)).and_then(|(choice, _)| {
                let new_key = choice.make_key(name, secret, &self.unlocked)?;
                self.perform(&Operation::Create { name: name.clone(), options: options.clone(), new_key })
            });
        match created {
            Err(Error::DatasetExists { .. }) if options.parents => Ok(()),
            created => created,
        }
    }

    pub(super) fn create_here(
        &self,
        name: &DatasetName,
        options: &DatasetOptions,
        new_key: Option<&SlotSet>,
    ) -> Result<()> {
        let command = format!(
            "dataset create {}{}{name}",
            if options.parents { "-p " } else { "" },
            spell("-o ", &options.settings)
        );
        self.change(Priority::Grow, &command, |txn| {
            let parent = create::make_parents(txn, name, options.parents, &self.unlocked)?;
            let id = create::create(txn, Some(parent), name, &options.settings, new_key, &self.unlocked)?;
            let catalog = Catalog(&txn.catalog);
            fips::check_beneath(catalog, parent, name, fips::mode_of(catalog.dataset(id)?.encryption))
        })
    }

    /// Renames a dataset, with all beneath it, or a snapshot. `parents` makes missing ancestors.
    pub fn rename(&self, old: &Name, new: &Name, parents: bool) -> Result<()> {
        self.perform(&Operation::Rename { old: old.clone(), new: new.clone(), parents, recursive: false })
    }

    /// Renames a snapshot, and its namesakes in all descendants: all of them, or none.
    pub fn rename_snapshots(&self, old: &SnapshotName, new: &SnapshotName) -> Result<()> {
        let (old, new) = (old.clone().into(), new.clone().into());
        self.perform(&Operation::Rename { old, new, parents: false, recursive: true })
    }

    pub(super) fn rename_here(&self, old: &Name, new: &Name, parents: bool, recursive: bool) -> Result<()> {
        let command = format!("dataset rename {}{old} {new}", if recursive { "-r " } else { "" });
        self.change(Priority::Remove, &command, |txn| match (old, new) {
            (Name::Dataset(old), Name::Dataset(new)) => {
                rename::rename_dataset(txn, old, new, parents, &self.unlocked)
            }
            (Name::Snapshot(old), Name::Snapshot(new)) => rename::rename_snapshot(txn, old, new, recursive),
            _ => Err(Error::refused(old, "both names must be of datasets, or both of snapshots")),
        })
    }

    /// Sets properties: all of them, or none. `volsize` needs the volume's key, and can only grow.
    pub fn set(&self, name: &Name, settings: &[Setting]) -> Result<()> {
        self.perform(&Operation::Set { name: name.clone(), settings: settings.into(), may_shrink: false })
    }

    /// The same, and a smaller `volsize` discards what lies beyond it.
    pub fn force_set(&self, name: &Name, settings: &[Setting]) -> Result<()> {
        self.perform(&Operation::Set { name: name.clone(), settings: settings.into(), may_shrink: true })
    }

    /// Sets properties of which one is a volume's size.
    fn resize_here(&self, name: &DatasetName, settings: &[Setting], may_shrink: bool) -> Result<()> {
        let command = format!("set {}{}{name}", if may_shrink { "-f " } else { "" }, spell("", settings));
        let id = self.inspect(|catalog, _| catalog.find(name))?;
        // No other process may leave a log between its replay and the change.
        let _lock = self.store.lock_file()?;
        self.replay_logs(&[id])?;
        let (_pause, txn) = self.engine.begin_paused(Priority::Remove, &[id])?;
        self.conclude(txn, Priority::Remove, &command, |txn| {
            let catalog = Catalog(&txn.catalog);
            if catalog.find(name)? != id {
                return Err(Error::refused(name, Condition::ReplacedMeanwhile.text()));
            }
            let (dataset, seal) = (catalog.dataset(id)?, self.unsealed(catalog, id)?.seal);
            settings.iter().try_for_each(|setting| setting.check_applies(dataset.volume.is_some()))?;
            users::check_no_writer(txn, id)?;
            if value_of(settings, Native::RefReservation).is_some() {
                // The new reservation is weighed against the new size, and the old one against neither.
                refreservation::set(txn, id, None)?;
            }
            let (sizes, others): (Vec<_>, Vec<_>) = settings.iter().partition(|setting| setting.is_resize());
            sizes.into_iter().try_for_each(|size| volume::resize(txn, id, seal.clone(), size, may_shrink))?;
            others.into_iter().try_for_each(|setting| local::set(txn, id, setting))
        })
    }

    pub(super) fn set_here(&self, name: &Name, settings: &[Setting], may_shrink: bool) -> Result<()> {
        settings::check_distinct(settings)?;
        if let Name::Dataset(name) = name
            && settings.iter().any(Setting::is_resize)
        {
            return self.resize_here(name, settings, may_shrink);
        }
        self.change(Priority::Remove, &format!("set {}{name}", spell("", settings)), |txn| {
            settings.iter().try_for_each(|setting| match name {
                Name::Dataset(name) => local::set(txn, Catalog(&txn.catalog).find(name)?, setting),
                Name::Snapshot(name) => {
                    local::set_on_snapshot(txn, Catalog(&txn.catalog).find_snapshot(name)?, setting)
                }
                Name::Bookmark(_) => Err(setting.property.invalid("cannot be set on a bookmark")),
            })
        })
    }

    /// Clears a property's own value, even a received one, and with `recursive` its descendants' too.
    pub fn inherit(&self, name: &Name, property: &Property, recursive: bool) -> Result<()> {
        self.perform(&Operation::Inherit {
            name: name.clone(),
            property: property.clone(),
            recursive,
            to_received: false,
        })
    }

    /// The same, but where a value has been received, that is put in force. It takes quotas and reservations too.
    pub fn revert_to_received(&self, name: &Name, property: &Property, recursive: bool) -> Result<()> {
        self.perform(&Operation::Inherit {
            name: name.clone(),
            property: property.clone(),
            recursive,
            to_received: true,
        })
    }

    pub(super) fn inherit_here(
        &self,
        name: &Name,
        property: &Property,
        recursive: bool,
        to_received: bool,
    ) -> Result<()> {
        let flags =
            [("-r ", recursive), ("-S ", to_received)].map(|(flag, is_on)| if is_on { flag } else { "" });
        let command = format!("inherit {}{property} {name}", flags.concat());
        let clear = if to_received { received::revert } else { local::inherit };
        self.change(Priority::Remove, &command, |txn| {
            let catalog = Catalog(&txn.catalog);
            let objects = match name {
                Name::Dataset(name) => {
                    catalog.find_all(name, recursive)?.into_iter().map(|(_, id)| id).collect()
                }
                Name::Snapshot(name) => vec![catalog.find_snapshot(name)?],
                Name::Bookmark(_) => return Err(property.invalid("cannot be set on a bookmark")),
            };
            objects.into_iter().try_for_each(|id| clear(txn, id, property))
        })
    }

    /// Whether a dataset is a volume, or a snapshot is of one.
    pub(super) fn is_volume(&self, name: &Name) -> Result<bool> {
        self.inspect(|catalog, _| Ok(catalog.dataset(catalog.find_files(name)?.0)?.volume.is_some()))
    }

    /// Whether a dataset, snapshot or bookmark exists.
    pub fn exists(&self, name: &Name) -> Result<bool> {
        let found = self.inspect(|catalog, _| match name {
            Name::Dataset(name) => catalog.find(name).map(drop),
            Name::Snapshot(name) => catalog.find_snapshot(name).map(drop),
            Name::Bookmark(name) => catalog.find_bookmark(name).map(drop),
        });
        match found {
            Err(Error::NoSuchDataset { .. }) => Ok(false),
            found => found.map(|()| true),
        }
    }

    /// Visits `names`, and what `selection` takes in beneath them, as of one commit.
    ///
    /// Datasets come bytewise by name, each followed by its snapshots and then
    /// its bookmarks, oldest first. Snapshots are read as they are visited.
    pub fn list(
        &self,
        names: &[Name],
        selection: &Selection,
        mut visit: impl FnMut(&Entry<'_>) -> Result<()>,
    ) -> Result<()> {
        self.inspect(|catalog, view| {
            let mounts =
                std::cell::LazyCell::new(|| std::rc::Rc::<[_]>::from(self.mounted_or_listed(catalog)));
            let free = accounting::Free::of(&self.store, &view.root)?;
            Listing {
                catalog,
                mounts: &|| mounts.clone(),
                unlocked: &self.unlocked,
                free,
                alternate_root: self.alternate_root(),
            }
            .visit(names, selection, &mut visit)
        })
    }
}
