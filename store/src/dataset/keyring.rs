//! The pool's key slots: stored while a dataset uses their key, erased after.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use super::catalog::{Catalog, names};
use crate::block::{Contents, read_block};
use crate::crypto::{MasterKey, Seal};
use crate::device::Volume;
use crate::format::catalog::{Dataset, Keyring, Kind, POOL};
use crate::format::ids::{KeyId, ObjectId};
use crate::format::pointer::{Local, Placement};
use crate::format::slot::{KeyFormat, SlotSet};
use crate::format::wire::ensure;
use crate::format::{Malformed, Wire, padded};
use crate::tree::Names;
use crate::txn::Txn;
use crate::{DatasetName, Error, Result};

/// Where a secret is to be found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyLocation {
    /// Ask the user.
    Prompt,
    /// Read this file.
    File(PathBuf),
}

impl KeyLocation {
    pub(crate) const FILE_SCHEME: &str = "file://";

    /// Reads the stored form of `keylocation`.
    pub(crate) fn from_property(value: Option<&str>) -> Self {
        value
            .and_then(|url| url.strip_prefix(Self::FILE_SCHEME))
            .map_or(Self::Prompt, |path| Self::File(path.into()))
    }
}

/// A secret that the caller must obtain.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyRequest {
    /// The encryption root that it belongs to.
    pub root: DatasetName,
    /// How it is written.
    pub format: KeyFormat,
    /// Where it is to be found.
    pub location: KeyLocation,
}

/// The master keys that a pool handle has unlocked.
#[derive(Default)]
pub(crate) struct Unlocked(Mutex<HashMap<KeyId, Arc<MasterKey>>>);

impl Unlocked {
    pub(crate) fn insert(&self, master: MasterKey) {
        self.0.lock().insert(master.id(), Arc::new(master));
    }

    pub(crate) fn get(&self, key: KeyId) -> Option<Arc<MasterKey>> {
        self.0.lock().get(&key).cloned()
    }

    /// How a dataset's blocks are sealed.
    pub(crate) fn seal(&self, catalog: Catalog<'_>, id: ObjectId, dataset: &Dataset) -> Result<Seal> {
        let Some(encryption) = dataset.encryption else { return Ok(Seal::PLAIN) };
        match self.get(encryption.key) {
            Some(master) => Ok(Seal::keyed(master, encryption.cipher)),
            None => {
                let root = catalog.name_of(catalog.encryption_root(id, dataset)?.unwrap_or(id))?;
                Err(Error::KeyUnavailable { root: root.to_string() })
            }
        }
    }
}

impl Keyring {
    pub(crate) fn blocks(&self) -> impl Iterator<Item = &Local> {
        self.waiting.iter().chain([&self.slots])
    }
}

pub(crate) fn keyrings() -> Names<Keyring> {
    names(Kind::Keyring, POOL)
}

fn keyring(catalog: Catalog<'_>, key: KeyId) -> Result<Keyring> {
    Ok(keyrings().get(catalog.0, &key.0)?.ok_or(Malformed("reference to a key"))?)
}

fn read_slots(catalog: Catalog<'_>, key: KeyId, block: &Local) -> Result<SlotSet> {
    let set = SlotSet::decode(&read_block(catalog.0.volume(), block)?)?;
    ensure(set.key == key, "key id")?;
    Ok(set)
}

pub(crate) fn slots(catalog: Catalog<'_>, key: KeyId) -> Result<SlotSet> {
    read_slots(catalog, key, &keyring(catalog, key)?.slots)
}

/// The set that [`offer`] has put beside the pool's own.
pub(crate) fn waiting_slots(catalog: Catalog<'_>, key: KeyId) -> Result<Option<SlotSet>> {
    keyring(catalog, key)?.waiting.map(|block| read_slots(catalog, key, &block)).transpose()
}

fn write_slots(txn: &Txn, set: &SlotSet) -> Result<Local> {
    let mut block = set.encode();
    let size = block.len();
    block.resize(padded(size), 0);
    Ok(txn.blocks.write_blocks(Contents::PoolMetadata, txn.txg(), &block, &[size])?.remove(0))
}

fn disown(txn: &mut Txn, block: &Local) -> Result<()> {
    txn.catalog.put(Kind::Erasure.of(POOL).at(block.placement.address().0), &block.placement)
}

/// Stores the slots of a key that the pool does not have, with no dataset using it yet.
pub(crate) fn add(txn: &mut Txn, set: &SlotSet) -> Result<()> {
    let keyring = Keyring { datasets: 0, slots: write_slots(txn, set)?, waiting: None };
    keyrings().set(&mut txn.catalog, &set.key.0, &keyring).map(drop)
}

/// Keeps a stream's slots beside the pool's own, which they never replace. Slots
/// that claim to be older are kept only for a new dataset, whose owner may know no others.
pub(crate) fn offer(txn: &mut Txn, set: &SlotSet, is_for_new_dataset: bool) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let (own, waiting) = (slots(catalog, set.key)?, waiting_slots(catalog, set.key)?);
    if own == *set
        || waiting.as_ref() == Some(set)
        || (set.generation < own.generation && !is_for_new_dataset)
    {
        return Ok(());
    }
    let mut keyring = keyring(catalog, set.key)?;
    if let Some(replaced) = keyring.waiting.replace(write_slots(txn, set)?) {
        disown(txn, &replaced)?;
    }
    keyrings().set(&mut txn.catalog, &set.key.0, &keyring).map(drop)
}

/// Counts one more dataset under `key`.
pub(crate) fn retain(txn: &mut Txn, key: KeyId) -> Result<()> {
    let mut keyring = keyring(Catalog(&txn.catalog), key)?;
    keyring.datasets = keyring.datasets.saturating_add(1);
    keyrings().set(&mut txn.catalog, &key.0, &keyring).map(drop)
}

/// Counts one dataset fewer under `key`. With the last, its slots are due for erasure.
pub(crate) fn release(txn: &mut Txn, key: KeyId) -> Result<()> {
    let mut keyring = keyring(Catalog(&txn.catalog), key)?;
    keyring.datasets = keyring.datasets.saturating_sub(1);
    if keyring.datasets > 0 {
        return keyrings().set(&mut txn.catalog, &key.0, &keyring).map(drop);
    }
    keyrings().remove(&mut txn.catalog, &key.0)?;
    keyring.blocks().try_for_each(|block| disown(txn, block))
}

pub(crate) fn has_erasures(catalog: Catalog<'_>) -> Result<bool> {
    Ok(catalog.0.first(Kind::Erasure.of(POOL).onwards())?.is_some())
}

/// Zeroes every copy of a block of slots.
pub(crate) fn overwrite(volume: &Volume, placement: &Placement) -> Result<()> {
    volume.write_extents(&placement.extents, &vec![0; placement.allocated_bytes() as usize])
}

/// Overwrites and frees the slots that an earlier commit has disowned. It must
/// come first in its transaction, whose commit flushes the zeros.
pub(crate) fn erase(txn: &mut Txn) -> Result<()> {
    if !has_erasures(Catalog(&txn.catalog))? {
        return Ok(());
    }
    // The fallback root may still need them.
    txn.retire_fallback()?;
    while let Some(item) = txn.catalog.first(Kind::Erasure.of(POOL).onwards())? {
        let placement: Placement = item.value.decode()?;
        txn.blocks.free(&placement, Default::default())?;
        overwrite(&txn.store().volume, &placement)?;
        txn.catalog.remove(item.key)?;
    }
    Ok(())
}
