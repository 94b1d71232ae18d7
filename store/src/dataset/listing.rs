//! Listing datasets, snapshots and bookmarks, and reading their properties.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use super::catalog::{Catalog, names};
use super::fips;
use super::inherited;
use super::keyring::{self, Unlocked};
use super::mounting::Site;
use super::property::{Access, LEGACY, NONE, Native, Property, Which};
use super::{accounting, deferred, partial, rebuild, received, snapshots};
use crate::format::Mode;
use crate::format::catalog::{Bookmark, Dataset, DeadList, Encryption, Kind, Snapshot, Standing, Version};
use crate::format::ids::{KeyId, ObjectId};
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
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.pad("-"),
            Self::Default => f.pad("default"),
            Self::Local => f.pad("local"),
            Self::Received => f.pad("received"),
            Self::Inherited(from) => f.pad(&format!("inherited from {from}")),
        }
    }
}

/// What a listing takes in, beneath the names that it is given.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// How many levels to descend. A snapshot is one level below its dataset.
    pub depth: usize,
    /// Whether to list datasets, which are file systems and volumes.
    pub datasets: bool,
    /// Whether to list snapshots.
    pub snapshots: bool,
    /// Whether to list bookmarks.
    pub bookmarks: bool,
}

/// What every entry of a listing is read from.
#[derive(Clone, Copy)]
pub(crate) struct Listing<'a> {
    pub catalog: Catalog<'a>,
    /// What is mounted. It is asked for only when a property depends on it.
    pub mounts: &'a dyn Fn() -> std::rc::Rc<[Mounted]>,
    pub unlocked: &'a Unlocked,
    pub free: accounting::Free,
    /// What every `mountpoint` is put beneath.
    pub alternate_root: Option<&'a Path>,
}

/// A dataset or snapshot that a server has mounted, or shares.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Mounted {
    pub id: ObjectId,
    /// The name that it was mounted under.
    pub name: String,
    /// Where it was mounted, in the namespace of whoever mounted it.
    #[serde(with = "crate::serial")]
    pub directory: PathBuf,
    /// The `st_dev` of its files.
    pub device: u64,
    /// The key that the server holds for it.
    pub key: Option<KeyId>,
    /// Whether the caller's namespace has it on a directory, which is then `directory`.
    pub is_here: bool,
    /// Set for a share, which has neither directory nor device.
    pub share: Option<Listening>,
}

impl Mounted {
    /// One that is nowhere yet.
    pub(crate) fn new(id: ObjectId, name: String) -> Self {
        Self { id, name, directory: PathBuf::new(), device: 0, key: None, is_here: false, share: None }
    }
}

/// Where a volume is shared.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Listening {
    pub uri: String,
    /// How many connections it has.
    pub clients: usize,
}

enum Object {
    Dataset,
    Snapshot(ObjectId, Box<Snapshot>),
    Bookmark(Bookmark),
}

/// One dataset, snapshot or bookmark in a listing.
pub struct Entry<'a> {
    listing: Listing<'a>,
    lineage: &'a [(ObjectId, Dataset)],
    name: Name,
    object: Object,
}

/// What is to be listed of one dataset.
#[derive(Default)]
struct Wanted {
    itself: bool,
    all_snapshots: bool,
    all_bookmarks: bool,
    snapshots: BTreeSet<ObjectId>,
    bookmarks: Vec<String>,
}

impl Listing<'_> {
    /// Visits datasets bytewise by name, each followed by its snapshots and then its bookmarks, oldest first.
    pub(crate) fn visit(
        self,
        names: &[Name],
        selection: &Selection,
        visit: &mut dyn FnMut(&Entry<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut wanted: BTreeMap<(DatasetName, ObjectId), Wanted> = BTreeMap::new();
        for name in names {
            let own = || Ok::<_, Error>((name.dataset().clone(), self.catalog.find(name.dataset())?));
            match name {
                Name::Snapshot(snapshot) => {
                    let id = self.catalog.find_snapshot(snapshot)?;
                    wanted.entry(own()?).or_default().snapshots.insert(id);
                }
                Name::Bookmark(bookmark) => {
                    self.catalog.find_bookmark(bookmark)?;
                    wanted.entry(own()?).or_default().bookmarks.push(bookmark.short().into());
                }
                Name::Dataset(top) => {
                    for found in self.catalog.subtree(own()?.1, top, selection.depth)? {
                        let has_room_below =
                            found.0.components().count() - top.components().count() < selection.depth;
                        let wanted = wanted.entry(found).or_default();
                        wanted.itself |= selection.datasets;
                        wanted.all_snapshots |= selection.snapshots && has_room_below;
                        wanted.all_bookmarks |= selection.bookmarks && has_room_below;
                    }
                }
            }
        }
        wanted.iter().try_for_each(|((name, id), wanted)| self.visit_dataset(name, *id, wanted, visit))
    }

    fn visit_dataset(
        self,
        name: &DatasetName,
        id: ObjectId,
        wanted: &Wanted,
        visit: &mut dyn FnMut(&Entry<'_>) -> Result<()>,
    ) -> Result<()> {
        let lineage = self.catalog.lineage(id)?;
        let mut visit = |name, object| visit(&Entry { listing: self, lineage: &lineage, name, object });
        if wanted.itself {
            visit(name.clone().into(), Object::Dataset)?;
        }
        let snapshots: Box<dyn Iterator<Item = Result<ObjectId>>> = match wanted.all_snapshots {
            true => Box::new(self.catalog.snapshots(id, None)),
            false => Box::new(wanted.snapshots.iter().copied().map(Ok)),
        };
        for id in snapshots {
            let id = id?;
            let snapshot = self.catalog.snapshot(id)?;
            if snapshot.is_hidden {
                continue;
            }
            visit(name.snapshot(&snapshot.name)?.into(), Object::Snapshot(id, Box::new(snapshot)))?;
        }
        if wanted.all_bookmarks || !wanted.bookmarks.is_empty() {
            let mut bookmarks =
                names::<Bookmark>(Kind::Bookmark, id).all(self.catalog.0).collect::<Result<Vec<_>>>()?;
            bookmarks.sort_by(|a, b| (a.value.txg, &a.name).cmp(&(b.value.txg, &b.name)));
            for bookmark in bookmarks {
                let short = String::from_utf8_lossy(&bookmark.name).into_owned();
                if wanted.all_bookmarks || wanted.bookmarks.contains(&short) {
                    visit(
                        Name::Bookmark(format!("{name}#{short}").parse()?),
                        Object::Bookmark(bookmark.value),
                    )?;
                }
            }
        }
        Ok(())
    }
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
    pub fn properties(&self) -> Result<Vec<Property>> {
        let mut properties = Vec::new();
        for &native in Native::ALL.iter().filter(|native| **native != Native::Name) {
            if self.native(native)? != ABSENT {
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
            (Which::User(_), Object::Bookmark(_)) => return Ok(ABSENT),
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
            (_, Object::Dataset) => return self.dataset_property(native),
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
            (Native::Referenced, Object::Snapshot(_, snapshot)) => {
                Bytes(snapshot.version.referenced.allocated)
            }
            (Native::CompressRatio, Object::Snapshot(_, snapshot)) => ratio(snapshot.version.referenced),
            (Native::Written, Object::Snapshot(_, snapshot)) => {
                self.written(&snapshot.version, snapshot.previous, &snapshot.dead)?
            }
            _ => PropertyValue::Absent,
        };
        Ok((value, Source::None))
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
        let value = match site {
            Site::Unset => self.mounted_on(id).map_or(PropertyValue::Absent, |it| text(it.display())),
            Site::Nowhere => text(NONE),
            Site::Legacy => text(LEGACY),
            Site::At(directory) => text(directory.display()),
        };
        Ok((value, levels.map_or(Ok(Source::None), |levels| self.source(levels))?))
    }

    /// What a version references, less what it has kept of the snapshot before it.
    fn written(
        &self,
        version: &Version,
        previous: Option<ObjectId>,
        dead: &DeadList,
    ) -> Result<PropertyValue> {
        let previous = previous.map(|id| self.listing.catalog.snapshot(id)).transpose()?;
        let kept = previous.map(|snapshot| snapshot.version.referenced - dead.total).unwrap_or_default();
        Ok(PropertyValue::Bytes((version.referenced - kept).allocated))
    }

    fn dataset_property(&self, native: Native) -> Result<(PropertyValue, Source)> {
        use PropertyValue::Bytes;
        let (catalog, dataset) = (self.listing.catalog, &self.lineage[0].1);
        let limit = |bytes: Option<u64>| {
            Ok(bytes.map_or((PropertyValue::NoLimit, Source::Default), |bytes| (Bytes(bytes), Source::Local)))
        };
        let value = match native {
            Native::Used => Bytes(dataset.used_bytes()),
            Native::Referenced => Bytes(dataset.version.referenced.allocated),
            Native::UsedByDataset => Bytes(dataset.used_by_dataset.allocated),
            Native::UsedBySnapshots => Bytes(dataset.used_by_snapshots.allocated),
            Native::UsedByChildren => {
                Bytes(dataset.used_by_children.allocated.saturating_add(dataset.reserved_by_children))
            }
            Native::LogicalUsed => Bytes(dataset.used().logical),
            Native::CompressRatio => ratio(dataset.used()),
            Native::Written => self.written(&dataset.version, dataset.previous, &dataset.dead)?,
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
            _ if matches!(native.definition().access, Access::Inherited(..) | Access::Local(..)) => {
                let (value, levels) = inherited::resolve(catalog, self.lineage, native)?;
                let value = value.parse().map_or(PropertyValue::Text(value), Bytes);
                return Ok((value, levels.map_or(Ok(Source::Default), |levels| self.source(levels))?));
            }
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
