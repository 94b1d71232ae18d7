//! Where a snapshot of a stream goes, or why it is refused.
//!
//! The write lock is let go during a receive, so this is decided anew in every transaction.

use super::invalid;
use crate::dataset::catalog::Catalog;
use crate::dataset::destroy::Doomed;
use crate::dataset::property::Native;
use crate::dataset::{fips, inherited, log, partial, rebuild, settings, volume};
use crate::format::catalog::Dataset;
use crate::format::ids::{Guid, ObjectId};
use crate::format::stream::{Base, Begin};
use crate::format::{Malformed, Mode};
use crate::{
    DatasetName, DestroyOptions, Error, Name, Property, Result, Setting, SnapshotName, SnapshotSelector,
};

/// How a stream is received.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct ReceiveOptions {
    /// Discard what the target has become since the base of an increment, later
    /// snapshots included; or let a full stream replace a plain dataset that has no snapshot.
    pub force: bool,
    /// If the stream is cut, keep what has arrived, for [`Pool::resume_send`](crate::Pool::resume_send).
    pub resumable: bool,
    /// Properties to set on the target, in the place of the stream's.
    pub settings: Vec<Setting>,
    /// Properties not to take from the stream.
    pub excluded: Vec<Property>,
}

const NEVER_REKEYS: &str =
    "cannot be changed by receive, which stores the blocks as they were sent; use recrypt afterwards";

impl ReceiveOptions {
    pub(crate) fn check(&self) -> Result<()> {
        settings::check_distinct(&self.settings)?;
        for setting in &self.settings {
            if self.excluded.contains(&setting.property) {
                return Err(setting.property.invalid("cannot be both set and excluded"));
            } else if setting.is_about_keys()
                && setting.native() != Some(Native::KeyLocation)
                && !is_encryption_off(setting)
            {
                return Err(setting.property.invalid(NEVER_REKEYS));
            } else if matches!(setting.native(), Some(Native::VolSize | Native::VolBlockSize)) {
                return Err(setting
                    .property
                    .invalid("comes with the stream, and cannot be changed by receive"));
            }
        }
        let fixed = [Native::Encryption, Native::Fips].map(Property::from);
        fixed.iter().find(|it| self.excluded.contains(it)).map_or(Ok(()), |it| Err(it.invalid(NEVER_REKEYS)))
    }

    pub(super) fn allows_plain(&self) -> bool {
        self.settings.iter().any(is_encryption_off)
    }
}

fn is_encryption_off(setting: &Setting) -> bool {
    setting.native() == Some(Native::Encryption) && setting.value == "off"
}

/// Where a snapshot goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Target {
    /// The dataset if it exists, and else its parent.
    pub nearest: ObjectId,
    pub exists: bool,
    pub base: Option<ObjectId>,
}

/// One snapshot of a stream, and what its receiver was asked to do.
pub(super) struct Incoming<'a> {
    pub name: SnapshotName,
    pub begin: Begin,
    pub options: &'a ReceiveOptions,
}

impl<'a> Incoming<'a> {
    pub(super) fn new(top: &Name, begin: Begin, options: &'a ReceiveOptions) -> Result<Self> {
        let source: SnapshotName =
            begin.position.source.parse().map_err(|_| invalid(Malformed("snapshot name")))?;
        let is_below = begin.path.is_empty() || (begin.is_package && begin.path.starts_with('/'));
        if !is_below || (begin.position.blocks > 0 && !begin.is_resumed) {
            return Err(invalid(Malformed("header")));
        }
        let short = match top {
            Name::Dataset(_) => source.short(),
            Name::Snapshot(name) if !begin.is_package => name.short(),
            _ => {
                return Err(Error::refused(
                    top,
                    "this stream can only be received into a dataset; leave out the snapshot's name",
                ));
            }
        };
        if begin.sealing.is_some() && options.allows_plain() && !begin.is_package {
            return Err(Property::from(Native::Encryption).invalid(NEVER_REKEYS));
        }
        if begin.path.is_empty() {
            options.settings.iter().try_for_each(|setting| setting.check_applies(begin.volume.is_some()))?;
        }
        let dataset: DatasetName = format!("{}{}", top.dataset(), begin.path).parse()?;
        Ok(Self { name: dataset.snapshot(short)?, begin, options })
    }

    pub(super) fn refusal(&self, reason: impl Into<String>) -> Error {
        Error::refused(self.name.dataset(), reason)
    }

    /// Whether `dedup` is on for the target, by `-o` or as it stands.
    pub(super) fn dedups(&self, catalog: Catalog<'_>, target: Target) -> Result<bool> {
        match self.options.settings.iter().find(|setting| setting.native() == Some(Native::Dedup)) {
            Some(setting) => Ok(setting.value == "on"),
            None => Ok(inherited::Settings::of(catalog, &catalog.lineage(target.nearest)?)?.reduction.dedup),
        }
    }

    /// Whether the pool has this very snapshot, under this name.
    pub(super) fn is_present(&self, catalog: Catalog<'_>) -> Result<bool> {
        match catalog.find_snapshot(&self.name) {
            Err(Error::NoSuchDataset { .. }) => Ok(false),
            found => Ok(catalog.snapshot(found?)?.guid == self.begin.position.guid),
        }
    }

    /// Refuses a stream whose key slots break its own mode, or whose mode breaks that of its new parent.
    fn check_mode(&self, catalog: Catalog<'_>) -> Result<()> {
        let (name, sealing) = (self.name.dataset(), self.begin.sealing.as_ref());
        let mode = sealing.map_or(Mode::Standard, |sealing| sealing.suite.mode());
        let sets =
            sealing.into_iter().flat_map(|sealing| [&sealing.slots].into_iter().chain(&sealing.waiting));
        fips::check_slots(name, mode, sets.flat_map(|set| &set.slots))?;
        let parent = name.parent().map(|parent| catalog.try_find(&parent)).transpose()?.flatten();
        parent.map_or(Ok(()), |parent| fips::check_beneath(catalog, parent, name, mode))
    }

    pub(super) fn target(&self, catalog: Catalog<'_>) -> Result<Target> {
        self.check_mode(catalog)?;
        let Some(id) = catalog.try_find(self.name.dataset())? else { return self.new_dataset(catalog) };
        rebuild::check_idle(catalog, id)?;
        let dataset = catalog.dataset(id)?;
        let base = match self.begin.position.base {
            _ if partial::is_placeholder(catalog, id)? => self.origin(catalog)?,
            _ if dataset.volume.is_some() != self.begin.volume.is_some() => {
                let (name, types) = (self.name.dataset(), ["file system", "volume"]);
                let [own, sent] =
                    [dataset.volume, self.begin.volume].map(|it| types[usize::from(it.is_some())]);
                return Err(self.refusal(format!(
                    "destination '{name}' is a {own}, and the stream holds a {sent}; receive it under a new name"
                )));
            }
            Some(base) => Some(self.check_increment(catalog, id, &dataset, base)?),
            None => self.check_overwrite(catalog, &dataset).map(|()| None)?,
        };
        Ok(Target { nearest: id, exists: true, base })
    }

    fn new_dataset(&self, catalog: Catalog<'_>) -> Result<Target> {
        let name = self.name.dataset();
        let above = name.parent().ok_or_else(|| self.refusal(format!("no such pool '{name}'")))?;
        let parent = catalog
            .try_find(&above)?
            .ok_or_else(|| self.refusal(format!("its parent '{above}' does not exist; create that first")))?;
        partial::check_complete(catalog, parent)?;
        volume::check_takes_children(catalog, parent)?;
        let base = self.origin(catalog)?;
        if self.begin.sealing.is_none()
            && catalog.dataset(parent)?.encryption.is_some()
            && !self.options.allows_plain()
        {
            return Err(self.refusal(format!("the stream is not encrypted, and '{above}' is; use -o encryption=off to store it in clear there")));
        }
        Ok(Target { nearest: parent, exists: false, base })
    }

    /// The snapshot that a new dataset is to be a clone of, if any.
    fn origin(&self, catalog: Catalog<'_>) -> Result<Option<ObjectId>> {
        let (name, Some(base)) = (self.name.dataset(), self.begin.position.base) else { return Ok(None) };
        if !base.is_origin {
            return Err(self.refusal(format!("destination '{name}' does not exist, and the stream is incremental; receive a full stream first")));
        }
        let mut datasets = catalog.find_all(&catalog.pool_name()?, true)?;
        // A pool may hold several replicas of the origin. The one that is meant is the closest.
        let shared = |other: &DatasetName| {
            other.components().zip(name.components()).take_while(|(a, b)| a == b).count()
        };
        datasets.sort_by_key(|(other, _)| std::cmp::Reverse(shared(other)));
        for (_, id) in datasets {
            let dataset = catalog.dataset(id)?;
            if self.has_same_blocks(&dataset)
                && let Some(origin) = find_guid(catalog, &dataset, base.guid)?
            {
                return rebuild::check_idle(catalog, id).map(|()| Some(origin));
            }
        }
        Err(self
            .refusal("the stream is of a clone whose origin is not in this pool; receive the origin first"))
    }

    fn has_same_blocks(&self, dataset: &Dataset) -> bool {
        let sealed = self.begin.sealing.as_ref().map(|sealing| (sealing.slots.key, sealing.suite));
        dataset.lineage == self.begin.lineage && dataset.encryption.map(|own| (own.key, own.suite)) == sealed
    }

    fn check_overwrite(&self, catalog: Catalog<'_>, dataset: &Dataset) -> Result<()> {
        let name = self.name.dataset();
        let obstacle = match dataset.previous {
            Some(id) if dataset.origin == Some(id) => "is a clone".into(),
            Some(id) => format!("has snapshots, such as '{}'", catalog.snapshot_name(id)?),
            None if dataset.encryption.is_some() || self.begin.sealing.is_some() => {
                "receive never changes a dataset's encryption".into()
            }
            None if self.options.force => return Ok(()),
            None => return Err(self.refusal(format!("destination '{name}' exists; use -F to overwrite it"))),
        };
        Err(self.refusal(format!("destination '{name}' exists, and {obstacle}; receive a full stream under a new name, or send an increment")))
    }

    fn check_increment(
        &self,
        catalog: Catalog<'_>,
        id: ObjectId,
        dataset: &Dataset,
        base: Base,
    ) -> Result<ObjectId> {
        let name = self.name.dataset();
        let Some(base) = find_guid(catalog, dataset, base.guid)? else {
            let remedy = match dataset.previous {
                Some(newest) => format!(
                    "send from one that both sides have (the newest here is '{}')",
                    catalog.snapshot_name(newest)?
                ),
                None => "receive a full stream first".into(),
            };
            return Err(self.refusal(format!(
                "'{name}' does not have the snapshot that is the incremental source; {remedy}"
            )));
        };
        if !self.has_same_blocks(dataset) {
            return Err(self.refusal("one side has been re-encrypted since they were the same; receive a full stream under a new name"));
        }
        // This is refused even with force, so that running an old stream again cannot
        // destroy later snapshots.
        if catalog.snapshot_called(id, self.name.short())?.is_some() {
            return Err(self.refusal(format!(
                "destination snapshot '{}' already exists; send a later one, or rename it",
                self.name
            )));
        }
        let change = match dataset.previous {
            Some(newest) if newest != base => {
                format!("has the snapshot '{}', which is later than", catalog.snapshot_name(newest)?)
            }
            _ if dataset.version.root != catalog.snapshot(base)?.version.root
                || log::is_pending(catalog, id)? =>
            {
                "has been modified since".into()
            }
            _ => return Ok(base),
        };
        if !self.options.force {
            let base = catalog.snapshot_name(base)?;
            return Err(self.refusal(format!(
                "destination '{name}' {change} the incremental source '{base}'; use -F to roll back to that"
            )));
        }
        later_snapshots(catalog, name, base).map(|_| base)
    }
}

/// The snapshot with `guid` among a dataset's own and its origin. The search starts at the newest.
fn find_guid(catalog: Catalog<'_>, dataset: &Dataset, guid: Guid) -> Result<Option<ObjectId>> {
    let mut next = dataset.previous;
    while let Some(id) = next {
        let snapshot = catalog.snapshot(id)?;
        if snapshot.guid == guid {
            break;
        }
        next = snapshot.previous.filter(|_| next != dataset.origin);
    }
    Ok(next)
}

/// The snapshots of a dataset that rolling back to `base` destroys. Holds and clones forbid it.
pub(super) fn later_snapshots(catalog: Catalog<'_>, name: &DatasetName, base: ObjectId) -> Result<Doomed> {
    let Some(first) = catalog.snapshots(catalog.find(name)?, Some(base)).next() else {
        return Ok(Doomed::default());
    };
    let range = SnapshotSelector::Range { first: Some(catalog.snapshot(first?)?.name), last: None };
    Doomed::snapshots(catalog, name, &[range], &DestroyOptions::default())
}
