//! Creating datasets, and deciding how each is encrypted.

use super::catalog::{Catalog, names};
use super::keyring::{self, KeyLocation, KeyRequest, Unlocked};
use super::property::{AUTO, Native, Property, Setting, value_of};
use super::settings;
use super::{accounting, fips, partial, refreservation, volume};
use crate::block::{Compression, Contents, Encoding};
use crate::crypto::{MasterKey, Seal, Secret, random_guid, slots};
use crate::format::catalog::{Dataset, DeadList, Encryption, Kind, Trust, Version};
use crate::format::ids::{KeyId, ObjectId};
use crate::format::inode::{RECORD_BYTES, Timestamp};
use crate::format::pointer::Usage;
use crate::format::slot::{Kdf, KdfCost, KeyFormat, Pbkdf2Cost, SlotHeader, SlotSet};
use crate::format::volume::VolumeSize;
use crate::format::{Cipher, Malformed, Mode, Suite};
use crate::fs::Fs;
use crate::tree::Tree;
use crate::txn::Txn;
use crate::{Condition, DatasetName, Error, Result};

/// How a dataset is to be made.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct DatasetOptions {
    /// Make missing ancestors too, and succeed if the dataset exists.
    pub parents: bool,
    /// Its properties. With `volsize` it is a volume, whose space is reserved unless they set `refreservation`.
    pub settings: Vec<Setting>,
}

/// The keys that are needed to create a dataset. The caller obtains them first, so that no
/// prompt holds up other writers.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CreatePlan {
    /// An encrypted ancestor whose key will be used, and must be unlocked.
    pub unlock: Option<DatasetName>,
    /// The secret to choose, if the dataset will be an encryption root.
    pub new_key: Option<KeyRequest>,
}

/// What a new slot is to be like.
pub(crate) struct KeyChoice {
    pub format: KeyFormat,
    pub location: Option<String>,
    /// The KDF, if the secret is a passphrase.
    pub stretch: Kdf,
    pub mode: Mode,
}

/// How a new dataset is encrypted.
pub(crate) enum Choice {
    Plain,
    /// Under its parent's key.
    Inherit(Encryption),
    NewRoot {
        suite: Suite,
        is_default: bool,
        key: KeyChoice,
    },
}

/// The KDF of a new passphrase. The costs that `settings` do not mention are as in `old`, or else the defaults.
fn stretch(settings: &[Setting], format: KeyFormat, mode: Mode, old: Option<Kdf>) -> Result<Kdf> {
    let number = |native| value_of(settings, native).and_then(|value| value.parse::<u64>().ok());
    let costs = [Native::KdfMemory, Native::KdfPasses, Native::Pbkdf2Iters];
    for cost in costs.into_iter().filter(|&cost| number(cost).is_some()) {
        let reason = match (cost == Native::Pbkdf2Iters, mode) {
            _ if format != KeyFormat::Passphrase => "applies only to keyformat=passphrase",
            (true, Mode::Standard) => {
                "applies only to fips=on; the costs of Argon2id are kdfmemory and kdfpasses"
            }
            (false, Mode::Fips) => "is a cost of Argon2id, which fips=on does not admit; use pbkdf2iters",
            _ => continue,
        };
        return Err(Property::from(cost).invalid(reason));
    }
    Ok(match mode {
        Mode::Standard => {
            let old = old.and_then(Kdf::argon2id_cost).unwrap_or_default();
            let memory_kib = number(Native::KdfMemory).map_or(old.memory_kib, |bytes| (bytes >> 10) as u32);
            let passes = number(Native::KdfPasses).map_or(old.passes, |passes| passes as u32);
            Kdf::Argon2id { cost: KdfCost { memory_kib, passes } }
        }
        Mode::Fips => {
            let given = number(Native::Pbkdf2Iters).map(|count| Pbkdf2Cost { iterations: count as u32 });
            Kdf::Pbkdf2 { cost: given.or(old.and_then(Kdf::pbkdf2_cost)).unwrap_or_default() }
        }
    })
}

/// The suite that `settings` choose under a parent that is encrypted as given, and whether its cipher
/// counts as `on`. `None` is no encryption.
fn choose_suite(parent: Option<Encryption>, settings: &[Setting]) -> Result<Option<(Suite, bool)>> {
    let mode = match value_of(settings, Native::Fips) {
        Some("on") => Mode::Fips,
        Some(_) => Mode::Standard,
        None => fips::mode_of(parent),
    };
    let default = || fips::suite(Cipher::Aes256Gcm, mode).map(|suite| Some((suite, true)));
    let inherited = parent.and_then(|it| Some((Suite::new(it.suite.cipher(), mode)?, it.is_default)));
    match value_of(settings, Native::Encryption) {
        None if inherited.is_none() && mode == Mode::Fips => default(),
        None => Ok(inherited),
        Some("on") => default(),
        Some(name) => match Cipher::ALL.iter().find(|cipher| cipher.name() == name) {
            Some(&cipher) => Ok(Some((fips::suite(cipher, mode)?, false))),
            None if mode == Mode::Fips => Err(Property::from(Native::Encryption)
                .invalid("cannot be off with fips=on, which admits only encrypted data")),
            None => Ok(None),
        },
    }
}

impl KeyChoice {
    /// The choice that `settings` make for a key in `mode`. What they do not mention is as in the `old`
    /// slot, or else the default.
    pub(crate) fn new(settings: &[Setting], mode: Mode, old: Option<&SlotHeader>) -> Result<Self> {
        let value = |native| value_of(settings, native);
        let (format, location) = match value(Native::KeySource).and_then(|source| source.split_once(',')) {
            Some(_) if value(Native::KeyFormat).or(value(Native::KeyLocation)).is_some() => {
                return Err(Property::from(Native::KeySource)
                    .invalid("cannot be given together with keyformat or keylocation"));
            }
            Some((format, location)) => (Some(format), Some(location)),
            None => (value(Native::KeyFormat), value(Native::KeyLocation)),
        };
        let format = KeyFormat::ALL.into_iter().find(|known| Some(known.name()) == format);
        let format = format.or(old.map(|old| old.format)).unwrap_or_default();
        let stretch = stretch(settings, format, mode, old.map(|old| old.kdf))?;
        Ok(Self { format, location: location.map(Into::into), stretch, mode })
    }

    pub(crate) fn request(&self, root: &DatasetName) -> KeyRequest {
        let location = KeyLocation::from_property(self.location.as_deref());
        let Self { format, mode, .. } = *self;
        KeyRequest { root: root.clone(), format, accepted: vec![format], location, mode }
    }

    /// Makes and unlocks a master key, and returns its first set.
    pub(crate) fn make_key(&self, secret: &Secret, unlocked: &Unlocked) -> Result<SlotSet> {
        let master = MasterKey::generate();
        let slot = slots::wrap(&master, secret, self.format, self.stretch, "")?;
        Ok(slots::sign(&unlocked.insert(master), 1, vec![slot], Vec::new()))
    }

    /// Sets an encryption root's `keylocation`, if one was chosen.
    pub(crate) fn store_location(&self, txn: &mut Txn, root: ObjectId) -> Result<()> {
        let setting =
            self.location.clone().map(|value| Setting { property: Native::KeyLocation.into(), value });
        setting.map_or(Ok(()), |setting| settings::store(txn, root, &setting))
    }
}

impl Choice {
    /// How a dataset with `settings` is encrypted, under a parent that is encrypted as given.
    pub(crate) fn new(parent: Option<Encryption>, settings: &[Setting]) -> Result<Self> {
        settings::check_distinct(settings)?;
        let key_setting = settings.iter().find(|setting| setting.is_about_keys() && !setting.names_suite());
        match (choose_suite(parent, settings)?, parent, key_setting) {
            (None, _, None) => Ok(Self::Plain),
            (None, _, Some(setting)) => Err(setting.property.invalid(Condition::NeedsEncryption.text())),
            // A master key serves one mode, so a change of mode takes a new one.
            (Some((suite, is_default)), Some(parent), None) if suite.mode() == parent.suite.mode() => {
                Ok(Self::Inherit(Encryption { suite, is_default, ..parent }))
            }
            (Some((suite, is_default)), ..) => {
                Ok(Self::NewRoot { suite, is_default, key: KeyChoice::new(settings, suite.mode(), None)? })
            }
        }
    }

    fn mode(&self) -> Mode {
        match self {
            Self::Plain => Mode::Standard,
            Self::Inherit(Encryption { suite, .. }) | Self::NewRoot { suite, .. } => suite.mode(),
        }
    }

    pub(crate) fn key_request(&self, name: &DatasetName) -> Option<KeyRequest> {
        let Self::NewRoot { key, .. } = self else { return None };
        Some(key.request(name))
    }

    /// Makes and unlocks a new root's master key. This runs the KDF, so it comes before the write lock.
    pub(crate) fn make_key(
        &self,
        name: &DatasetName,
        secret: Option<&Secret>,
        unlocked: &Unlocked,
    ) -> Result<Option<SlotSet>> {
        let Self::NewRoot { key, .. } = self else { return Ok(None) };
        let secret = secret.ok_or_else(|| Error::KeyUnavailable { root: name.to_string() })?;
        key.make_key(secret, unlocked).map(Some)
    }
}

/// The nearest ancestor of a new name that exists, and those that are missing, topmost first.
pub(crate) fn ancestors(
    catalog: Catalog<'_>,
    name: &DatasetName,
    parents: bool,
) -> Result<(ObjectId, Vec<DatasetName>)> {
    if catalog.try_find(name)?.is_some() {
        return Err(Error::DatasetExists { name: name.to_string() });
    }
    let mut missing = Vec::new();
    for ancestor in std::iter::successors(name.parent(), DatasetName::parent) {
        match catalog.try_find(&ancestor)? {
            Some(_) if !parents && !missing.is_empty() => {
                return Err(Error::NoSuchParent { name: name.to_string() });
            }
            Some(id) => {
                volume::check_takes_children(catalog, id)?;
                return partial::check_complete(catalog, id).map(|()| (id, missing));
            }
            None => missing.insert(0, ancestor),
        }
    }
    Err(Error::refused(name, format!("no such pool '{}'", name.pool())))
}

/// How a dataset that does not exist yet would be encrypted, and the keys that takes.
pub(crate) fn plan(
    catalog: Catalog<'_>,
    name: &DatasetName,
    options: &DatasetOptions,
) -> Result<(Choice, CreatePlan)> {
    let (ancestor, missing) = ancestors(catalog, name, options.parents)?;
    volume::size_at_creation(&options.settings)?;
    let above = catalog.dataset(ancestor)?.encryption;
    let choice = Choice::new(above, &options.settings)?;
    fips::check_beneath(catalog, ancestor, name, choice.mode())?;
    let uses_key_above = above.is_some() && (!missing.is_empty() || matches!(choice, Choice::Inherit(_)));
    let unlock = uses_key_above.then(|| catalog.name_of(ancestor)).transpose()?;
    let plan = CreatePlan { unlock, new_key: choice.key_request(name) };
    Ok((choice, plan))
}

/// Makes the missing ancestors of a new name, and returns its parent.
pub(crate) fn make_parents(
    txn: &mut Txn,
    name: &DatasetName,
    parents: bool,
    unlocked: &Unlocked,
) -> Result<ObjectId> {
    let (mut parent, missing) = ancestors(Catalog(&txn.catalog), name, parents)?;
    for name in &missing {
        parent = create(txn, Some(parent), name, &[], None, unlocked)?;
    }
    Ok(parent)
}

/// Makes one empty dataset. `new_key` is what [`Choice::make_key`] returned.
pub(crate) fn create(
    txn: &mut Txn,
    parent: Option<ObjectId>,
    name: &DatasetName,
    settings: &[Setting],
    new_key: Option<&SlotSet>,
    unlocked: &Unlocked,
) -> Result<ObjectId> {
    parent.map_or(Ok(()), |parent| accounting::check_room(txn, parent))?;
    let size = volume::size_at_creation(settings)?;
    if size.is_some() && parent.is_none() {
        return Err(Error::refused(name, "a pool's root dataset cannot be a volume"));
    }
    let id = ObjectId(txn.take_txg().0);
    let above = parent.map(|parent| Catalog(&txn.catalog).dataset(parent)).transpose()?;
    let seal_with = |key: KeyId, suite| {
        let unavailable =
            || Error::KeyUnavailable { root: name.parent().unwrap_or(name.clone()).to_string() };
        unlocked.get(key).map(|master| Seal::keyed(master, suite)).ok_or_else(unavailable)
    };
    let encryption =
        match (Choice::new(above.as_ref().and_then(|above| above.encryption), settings)?, new_key) {
            (Choice::Plain, None) => None,
            (Choice::Inherit(encryption), None) => {
                // If the parent's encryption root is gone, the parent counts as the root.
                let root = parent
                    .zip(above.as_ref())
                    .map(|(id, above)| Catalog(&txn.catalog).encryption_root(id, above))
                    .transpose()?;
                Some(Encryption { root: root.flatten().unwrap_or(encryption.root), ..encryption })
            }
            (Choice::NewRoot { suite, is_default, key }, Some(set)) => {
                fips::check_slots(name, suite.mode(), &set.slots)?;
                keyring::add(txn, set, Trust::Verified)?;
                key.store_location(txn, id)?;
                Some(Encryption { key: set.key, suite, is_default, root: id })
            }
            _ => return Err(Error::refused(name, Condition::ParentReplacedMeanwhile.text())),
        };
    let seal =
        encryption.map_or(Ok(Seal::PLAIN), |encryption| seal_with(encryption.key, encryption.suite))?;
    let version = first_version(txn, seal, size)?;
    let dataset = Dataset {
        encryption,
        encryption_is_local: value_of(settings, Native::Encryption).is_some(),
        used_by_dataset: version.referenced,
        volume: size,
        ..new_record(id, parent, name, version)
    };
    attach(txn, id, &dataset)?;
    let is_stored = |setting: &Setting| {
        setting.is_about_keys() || matches!(setting.native(), Some(Native::VolSize | Native::VolBlockSize))
    };
    settings.iter().filter(|it| !is_stored(it)).try_for_each(|setting| settings::write(txn, id, setting))?;
    // The automatic reservation depends on `copies`, which may have been set after it.
    if size.is_some() && value_of(settings, Native::RefReservation).is_none_or(|value| value == AUTO) {
        refreservation::set_auto(txn, id)?;
    }
    Ok(id)
}

/// The record of a plain dataset that has no history, and is charged nothing yet.
pub(crate) fn new_record(
    id: ObjectId,
    parent: Option<ObjectId>,
    name: &DatasetName,
    version: Version,
) -> Dataset {
    Dataset {
        parent,
        name: name.last().into(),
        guid: random_guid(),
        created: Timestamp::now().seconds,
        version,
        encryption: None,
        encryption_is_local: false,
        lineage: random_guid(),
        origin: None,
        previous: None,
        dead: DeadList::new(id.txg()),
        used_by_dataset: Usage::default(),
        used_by_snapshots: Usage::default(),
        used_by_children: Usage::default(),
        reserved_by_children: 0,
        quota: None,
        refquota: None,
        reservation: None,
        volume: None,
        refreservation: None,
    }
}

/// Enters a new dataset in the catalog, under its parent, its origin and its key.
pub(crate) fn attach(txn: &mut Txn, id: ObjectId, dataset: &Dataset) -> Result<()> {
    if let Some(parent) = dataset.parent {
        names(Kind::Child, parent).set(&mut txn.catalog, dataset.name.as_bytes(), &id)?;
    }
    if let Some(origin) = dataset.origin {
        txn.catalog.put(Kind::Clone.of(origin).at(id.0), &())?;
    }
    dataset.encryption.map_or(Ok(()), |encryption| keyring::retain(txn, encryption.key))?;
    accounting::save(txn, id, dataset)
}

pub(crate) fn empty_version(txn: &Txn, seal: Seal) -> Result<Version> {
    first_version(txn, seal, None)
}

/// The tree of an empty file system, or of a volume that is all holes.
fn first_version(txn: &Txn, seal: Seal, volume: Option<VolumeSize>) -> Result<Version> {
    let (store, encoding) = (txn.store(), Encoding::new(seal.clone(), Compression::Off));
    let mut fs = Fs::new(Tree::open(store.vdev.clone(), None, encoding, Contents::DatasetNode, store.limits));
    fs.format(*RECORD_BYTES.start(), txn.client)?;
    volume.map_or(Ok(()), |size| fs.add_image(size))?;
    fs.sync()?;
    let root = fs.tree.flush(&txn.blocks, txn.txg())?.ok_or(Malformed("empty dataset"))?;
    Ok(Version { mac: seal.root_mac(&root.portable), root, referenced: fs.tree.take_changes().born })
}
