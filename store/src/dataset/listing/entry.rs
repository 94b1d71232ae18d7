//! Reading the properties of one dataset, snapshot or bookmark.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;

use super::context::Listing;
use super::written::State;
use crate::dataset::catalog::names;
use crate::dataset::mounting::Site;
use crate::dataset::property::{LEGACY, NONE, Native, Property, Which, base_of_written};
use crate::dataset::{deferred, fips, inherited, keyring, partial, rebuild, received, snapshots};
use crate::format::Mode;
use crate::format::catalog::{Bookmark, Dataset, Encryption, Kind, Snapshot, Standing};
use crate::format::ids::ObjectId;
use crate::format::pointer::Usage;
use crate::format::slot::SlotHeader;
use crate::{DatasetName, Error, Name, Result};

/// The value of a property.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum PropertyValue {
    /// The property does not apply, or is not set.
    Absent,
    /// A word or free text.
    Text(String),
    /// A size.
    Bytes(u64),
    /// A count or an identity.
    Number(u64),
    /// Seconds since the Unix epoch.
    Time(i64),
    /// A factor, such as 1.5 for `1.50x`.
    Ratio(f64),
    /// A quota or reservation of `none`.
    NoLimit,
}

/// Where a property's value comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// It is a fact, not a setting.
    None,
    /// Nothing sets it.
    Default,
    /// It is set on the dataset itself.
    Local,
    /// It is set on this other dataset.
    Inherited(DatasetName),
    /// A stream has set it on the dataset itself.
    Received,
    /// An option of its mount overrides it. Only the command, when it answers as `zfs`, says this.
    #[doc(hidden)]
    Temporary,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.pad("-"),
            Self::Default => f.pad("default"),
            Self::Local => f.pad("local"),
            Self::Received => f.pad("received"),
            Self::Temporary => f.pad("temporary"),
            Self::Inherited(from) => f.pad(&format!("inherited from {from}")),
        }
    }
}

pub(super) enum Object {
    Dataset,
    Snapshot(ObjectId, Box<Snapshot>),
    Bookmark(Bookmark),
}

/// One dataset, snapshot or bookmark in a listing.
pub struct Entry<'a> {
    pub(super) listing: Listing<'a>,
    pub(super) lineage: &'a [(ObjectId, Dataset)],
    pub(super) name: Name,
    pub(super) object: Object,
}

fn text(value: impl ToString) -> PropertyValue {
    PropertyValue::Text(value.to_string())
}

fn ratio(usage: Usage) -> PropertyValue {
    PropertyValue::Ratio(if usage.stored == 0 { 1.0 } else { usage.logical as f64 / usage.stored as f64 })
}

const ABSENT: (PropertyValue, Source) = (PropertyValue::Absent, Source::None);

impl Entry<'_> {
    /// Its full name.
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// Whether it is a volume, or a snapshot or bookmark of one.
    pub fn is_volume(&self) -> bool {
        self.lineage[0].1.volume.is_some()
    }

    /// The properties that apply to it: cenote's, and then the user's in order.
    ///
    /// Those that are there for ZFS's sake, such as `xattr`, are left out unless they are set.
    pub fn properties(&self) -> Result<Vec<Property>> {
        self.properties_where(|native, source| match self.object {
            Object::Dataset => !native.is_for_zfs() || !matches!(source, Source::None | Source::Default),
            _ => !native.is_for_zfs() && !native.is_shown_by_snapshots(),
        })
    }

    /// As [`Self::properties`], with none left out.
    #[doc(hidden)]
    pub fn all_properties(&self) -> Result<Vec<Property>> {
        self.properties_where(|_, _| true)
    }

    fn properties_where(&self, is_wanted: impl Fn(Native, &Source) -> bool) -> Result<Vec<Property>> {
        let mut properties = Vec::new();
        for &native in Native::ALL.iter().filter(|native| **native != Native::Name) {
            let found = self.native(native)?;
            if found != ABSENT && is_wanted(native, &found.1) {
                properties.push(native.into());
            }
        }
        let own = match self.object {
            Object::Dataset => None,
            Object::Snapshot(id, _) => Some(id),
            Object::Bookmark(_) => return Ok(properties),
        };
        let received = received::all(self.listing.catalog, own.unwrap_or(self.lineage[0].0))?;
        let mut users: BTreeSet<_> = received.iter().map(|setting| setting.property.to_string()).collect();
        for id in own.into_iter().chain(self.lineage.iter().map(|(id, _)| *id)) {
            for set in names::<String>(Kind::Property, id).all(self.listing.catalog.0) {
                users.insert(String::from_utf8_lossy(&set?.name).into_owned());
            }
        }
        properties.extend(
            users.into_iter().filter(|name| name.contains(':')).map(|name| Property(Which::User(name))),
        );
        Ok(properties)
    }

    /// A property's value, and where that comes from.
    pub fn get(&self, property: &Property) -> Result<(PropertyValue, Source)> {
        let (value, source) = self.in_force(property)?;
        let own = self.id().filter(|_| source == Source::Local || value == PropertyValue::NoLimit);
        let layer = own.map(|id| received::get(self.listing.catalog, id, property.name())).transpose()?;
        Ok(match layer.flatten().map(|it| it.standing) {
            Some(Standing::InForce) => (value, Source::Received),
            Some(Standing::Overridden) => (value, Source::Local),
            _ => (value, source),
        })
    }

    /// The value that a stream has brought for a property, whether or not that is in force.
    pub fn received(&self, property: &Property) -> Result<PropertyValue> {
        let layer =
            self.id().map(|id| received::get(self.listing.catalog, id, property.name())).transpose()?;
        Ok(match layer.flatten().and_then(|it| it.value) {
            Some(value) if *property == Native::Copies.into() => {
                value.parse().map_or(text(value), PropertyValue::Number)
            }
            Some(value) if property.is_numeric() => value.parse().map_or(text(value), PropertyValue::Bytes),
            value => value.map_or(PropertyValue::Absent, text),
        })
    }

    /// `None` for a bookmark.
    fn id(&self) -> Option<ObjectId> {
        match self.object {
            Object::Dataset => Some(self.lineage[0].0),
            Object::Snapshot(id, _) => Some(id),
            Object::Bookmark(_) => None,
        }
    }

    /// As [`Self::get`], but it calls every value of the object's own local.
    fn in_force(&self, property: &Property) -> Result<(PropertyValue, Source)> {
        let catalog = self.listing.catalog;
        let name = match (&property.0, &self.object) {
            (Which::Native(native), _) => return self.native(*native),
            (_, Object::Bookmark(_)) => return Ok(ABSENT),
            (Which::WrittenSince(name), _) => return Ok((self.written_since(name)?, Source::None)),
            (Which::User(name), _) => name,
        };
        if let Object::Snapshot(id, _) = self.object
            && let Some(value) = catalog.local_property(id, name)?
        {
            return Ok((text(value), Source::Local));
        }
        match catalog.inherited_property(self.lineage, name)? {
            Some((levels, value)) => Ok((text(value), self.source(levels)?)),
            None => Ok(ABSENT),
        }
    }

    /// The source of a setting that is made `levels` above this dataset.
    fn source(&self, levels: usize) -> Result<Source> {
        match (levels, &self.object) {
            (0, Object::Dataset) => Ok(Source::Local),
            _ => Ok(Source::Inherited(self.listing.catalog.name_of(self.lineage[levels].0)?)),
        }
    }

    fn native(&self, native: Native) -> Result<(PropertyValue, Source)> {
        use PropertyValue::{Bytes, Number, Time};
        let (id, dataset) = &self.lineage[0];
        let (kind, created, txg, guid) = match &self.object {
            Object::Dataset if self.is_volume() => ("volume", dataset.created, id.0, dataset.guid),
            Object::Dataset => ("filesystem", dataset.created, id.0, dataset.guid),
            Object::Snapshot(id, snapshot) => ("snapshot", snapshot.created, id.0, snapshot.guid),
            Object::Bookmark(bookmark) => ("bookmark", bookmark.created, bookmark.txg.0, bookmark.guid),
        };
        let value = match (native, &self.object) {
            (Native::Name, _) => text(&self.name),
            (Native::Type, _) => text(kind),
            (Native::Creation, _) => Time(created),
            (Native::CreateTxg, _) => Number(txg),
            (Native::Guid, _) => Number(guid.number()),
            (_, Object::Bookmark(_)) => PropertyValue::Absent,
            (Native::Mountpoint, _) => return self.mountpoint(ObjectId(txg)),
            _ if !native.applies(self.is_volume()) => PropertyValue::Absent,
            (Native::Encryption, _) => return self.encryption(),
            (Native::Cipher | Native::EncryptionRoot | Native::KeyStatus, _) => {
                return self.key_property(native);
            }
            (Native::Mounted, Object::Dataset) => {
                text(if self.mounted_on(*id).is_some() { "yes" } else { "no" })
            }
            (Native::ObjsetId, _) => Number(txg),
            (Native::Referenced, _) => Bytes(self.state().version.referenced.allocated),
            (Native::LogicalReferenced, _) => Bytes(self.state().version.referenced.logical),
            (Native::RefCompressRatio, _) => ratio(self.state().version.referenced),
            (Native::Written, _) => Bytes(self.state().written(self.listing.catalog)?),
            (_, Object::Dataset) => return self.dataset_property(native),
            _ if native.is_shown_by_snapshots() => return self.setting(native),
            (Native::Clones, Object::Snapshot(id, _)) => self.clones(*id)?,
            (Native::VolSize, Object::Snapshot(_, snapshot)) => {
                snapshot.volume.map_or(PropertyValue::Absent, |size| Bytes(size.bytes))
            }
            (Native::UserRefs, Object::Snapshot(id, _)) => Number(
                snapshots::holds(*id)
                    .all(self.listing.catalog.0)
                    .try_fold(0, |count, hold| hold.map(|_| count + 1))?,
            ),
            (Native::DeferDestroy, Object::Snapshot(id, _)) => {
                text(if deferred::is_marked(self.listing.catalog, *id)? { "on" } else { "off" })
            }
            (Native::Used, Object::Snapshot(_, snapshot)) => Bytes(snapshot.unique_bytes),
            (Native::CompressRatio, Object::Snapshot(_, snapshot)) => ratio(snapshot.version.referenced),
            _ => PropertyValue::Absent,
        };
        Ok((value, Source::None))
    }

    /// The directory that a dataset is mounted on, in this namespace.
    #[doc(hidden)]
    pub fn directory(&self) -> Option<PathBuf> {
        matches!(self.object, Object::Dataset).then(|| self.mounted_on(self.lineage[0].0))?
    }

    fn mounted_on(&self, id: ObjectId) -> Option<PathBuf> {
        let mounts = (self.listing.mounts)();
        mounts.iter().find(|mount| mount.id == id && mount.is_here).map(|mount| mount.directory.clone())
    }

    /// Where it belongs or, if nothing says so, where it is mounted.
    fn mountpoint(&self, id: ObjectId) -> Result<(PropertyValue, Source)> {
        let (site, levels) = match self.object {
            Object::Dataset if !self.is_volume() => {
                Site::of(self.listing.catalog, self.lineage, self.listing.alternate_root)?
            }
            _ => (Site::Unset, None),
        };
        let otherwise = if site == Site::Unset { Source::None } else { Source::Default };
        let value = match site {
            Site::Unset => self.mounted_on(id).map_or(PropertyValue::Absent, |it| text(it.display())),
            Site::Nowhere => text(NONE),
            Site::Legacy => text(LEGACY),
            Site::At(directory) => text(directory.display()),
        };
        Ok((value, levels.map_or(Ok(otherwise), |levels| self.source(levels))?))
    }

    /// The files of a snapshot, or else those of the dataset.
    fn state(&self) -> State<'_> {
        match &self.object {
            Object::Snapshot(id, snapshot) => State::of_snapshot(*id, snapshot),
            _ => State::of_dataset(self.lineage[0].0, &self.lineage[0].1),
        }
    }

    /// The value of a `written@` or `written#` property. It has none unless that names something in its past.
    fn written_since(&self, property: &str) -> Result<PropertyValue> {
        let Some(base) = base_of_written(property, self.name.dataset()) else {
            return Ok(PropertyValue::Absent);
        };
        let bytes = self.state().written_since(self.listing.catalog, &base)?;
        Ok(bytes.map_or(PropertyValue::Absent, PropertyValue::Bytes))
    }

    fn clones(&self, snapshot: ObjectId) -> Result<PropertyValue> {
        let (catalog, mut names) = (self.listing.catalog, Vec::new());
        for clone in catalog.clones(snapshot) {
            // A clone that is being destroyed, or that `recrypt` is building, hangs from no pool.
            let clone = clone?;
            if catalog.ancestry(clone)?.last() == Some(&ObjectId::ROOT) {
                names.push(catalog.name_of(clone)?.to_string());
            }
        }
        names.sort();
        Ok(text(names.join(",")))
    }

    /// A property that is kept as text, and has a default.
    fn setting(&self, native: Native) -> Result<(PropertyValue, Source)> {
        let (value, levels) = inherited::resolve(self.listing.catalog, self.lineage, native)?;
        let value = match value.parse() {
            Ok(bytes) if native == Native::RecordSize => PropertyValue::Bytes(bytes),
            Ok(number) => PropertyValue::Number(number),
            Err(_) => PropertyValue::Text(value),
        };
        Ok((value, levels.map_or(Ok(Source::Default), |levels| self.source(levels))?))
    }

    fn dataset_property(&self, native: Native) -> Result<(PropertyValue, Source)> {
        use PropertyValue::Bytes;
        let (catalog, dataset) = (self.listing.catalog, &self.lineage[0].1);
        let limit = |bytes: Option<u64>| {
            Ok(bytes.map_or((PropertyValue::NoLimit, Source::Default), |bytes| (Bytes(bytes), Source::Local)))
        };
        let value = match native {
            Native::Used => Bytes(dataset.used_bytes()),
            Native::UsedByDataset => Bytes(dataset.used_by_dataset.allocated),
            Native::UsedBySnapshots => Bytes(dataset.used_by_snapshots.allocated),
            Native::UsedByChildren => {
                Bytes(dataset.used_by_children.allocated.saturating_add(dataset.reserved_by_children))
            }
            Native::LogicalUsed => Bytes(dataset.used().logical),
            Native::CompressRatio => ratio(dataset.used()),
            Native::FilesystemCount | Native::SnapshotCount => return Ok((text("none"), Source::Default)),
            Native::Available => Bytes(self.listing.free.available(catalog, self.lineage, |id| {
                (self.listing.mounts)().iter().any(|mount| mount.id == id)
            })?),
            Native::Origin => dataset
                .origin
                .map(|id| catalog.snapshot_name(id))
                .transpose()?
                .map_or(PropertyValue::Absent, text),
            Native::ResumeToken => partial::of(catalog, self.lineage[0].0)?
                .map_or(PropertyValue::Absent, |partial| text(partial.position().token())),
            Native::Recrypt => {
                rebuild::status(catalog, self.lineage[0].0)?.map_or(PropertyValue::Absent, text)
            }
            Native::Quota => return limit(dataset.quota),
            Native::RefQuota => return limit(dataset.refquota),
            Native::Reservation => return limit(dataset.reservation),
            Native::RefReservation => return limit(dataset.refreservation.map(|own| own.bytes)),
            Native::UsedByRefReservation => Bytes(dataset.unused_refreservation()),
            Native::VolSize => return limit(dataset.volume.map(|size| size.bytes)),
            Native::VolBlockSize => {
                dataset.volume.map_or(PropertyValue::Absent, |size| Bytes(size.block_bytes.into()))
            }
            _ if native.definition().default().is_some() => return self.setting(native),
            Native::Fips => return self.fips(),
            _ => return self.key_property(native),
        };
        Ok((value, Source::None))
    }

    fn encryption(&self) -> Result<(PropertyValue, Source)> {
        let (catalog, (id, dataset)) = (self.listing.catalog, &self.lineage[0]);
        let suite = |dataset: &Dataset| dataset.encryption.map(|Encryption { key, suite, .. }| (key, suite));
        let mut alike = self.lineage.iter().take_while(|(_, above)| suite(above) == suite(dataset));
        let source = match (
            alike.position(|(_, above)| above.encryption_is_local),
            catalog.encryption_root(*id, dataset)?,
        ) {
            (Some(levels), _) => self.source(levels)?,
            (None, Some(root)) if root == *id => self.source(0)?,
            (None, Some(root)) => Source::Inherited(catalog.name_of(root)?),
            (None, None) => Source::None,
        };
        let value = dataset.encryption.map_or("off", |encryption| {
            if encryption.is_default { "on" } else { encryption.suite.cipher().name() }
        });
        Ok((text(value), source))
    }

    /// Its source is the topmost dataset that has it, since none beneath that can choose otherwise.
    fn fips(&self) -> Result<(PropertyValue, Source)> {
        let is_on = |(_, dataset): &&(ObjectId, Dataset)| fips::mode_of(dataset.encryption) == Mode::Fips;
        match self.lineage.iter().take_while(is_on).count() {
            0 => Ok((text("off"), Source::Default)),
            levels => Ok((text("on"), self.source(levels - 1)?)),
        }
    }

    fn key_property(&self, native: Native) -> Result<(PropertyValue, Source)> {
        let (catalog, (id, dataset)) = (self.listing.catalog, &self.lineage[0]);
        let (Some(encryption), Some(root)) = (dataset.encryption, catalog.encryption_root(*id, dataset)?)
        else {
            return Ok(match native {
                Native::KeyFormat | Native::KeyLocation | Native::KeySource => {
                    (text("none"), Source::Default)
                }
                _ => ABSENT,
            });
        };
        let sets = || keyring::current_sets(catalog, encryption.key);
        let first_slot = || Ok::<_, Error>(sets()?.slots()?[0].header.clone());
        let cost = |header: SlotHeader| header.kdf.argon2id_cost();
        let location = || {
            catalog
                .local_property(root, Native::KeyLocation.definition().name)
                .map(|url| url.unwrap_or("prompt".into()))
        };
        let source =
            || if root == *id { Ok(Source::Local) } else { catalog.name_of(root).map(Source::Inherited) };
        let value = match native {
            Native::KeyLocation => return Ok((text(location()?), source()?)),
            Native::KeySource => {
                return Ok((text(format!("{},{}", first_slot()?.format, location()?)), source()?));
            }
            Native::Cipher => Some(text(encryption.suite.cipher())),
            Native::EncryptionRoot => Some(text(catalog.name_of(root)?)),
            Native::KeyStatus => Some(text(
                if self.listing.unlocked.is_at_hand(encryption.key)
                    || (self.listing.mounts)().iter().any(|mount| mount.key == Some(encryption.key))
                {
                    "available"
                } else {
                    "unavailable"
                },
            )),
            Native::KeyFormat => Some(text(first_slot()?.format)),
            Native::KdfMemory => {
                cost(first_slot()?).map(|cost| PropertyValue::Bytes(u64::from(cost.memory_kib) << 10))
            }
            Native::KdfPasses => cost(first_slot()?).map(|cost| PropertyValue::Number(cost.passes.into())),
            Native::Pbkdf2Iters => {
                first_slot()?.kdf.pbkdf2_cost().map(|cost| PropertyValue::Number(cost.iterations.into()))
            }
            Native::KeyChangeDate => {
                sets()?.slots()?.iter().map(|slot| slot.header.created).max().map(PropertyValue::Time)
            }
            _ => None,
        };
        Ok((value.unwrap_or(PropertyValue::Absent), Source::None))
    }
}
