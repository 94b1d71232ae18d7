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
use crate::format::pointer::Placement;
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

pub(crate) fn keyrings() -> Names<Keyring> {
    names(Kind::Keyring, POOL)
}

fn keyring(catalog: Catalog<'_>, key: KeyId) -> Result<Keyring> {
    Ok(keyrings().get(catalog.0, &key.0)?.ok_or(Malformed("reference to a key"))?)
}

pub(crate) fn slots(catalog: Catalog<'_>, key: KeyId) -> Result<SlotSet> {
    let set = SlotSet::decode(&read_block(catalog.0.volume(), &keyring(catalog, key)?.slots)?)?;
    ensure(set.key == key, "key id")?;
    Ok(set)
}

/// Stores the slots of a key that the pool does not have, with no dataset using it yet.
pub(crate) fn add(txn: &mut Txn, set: &SlotSet) -> Result<()> {
    let mut block = set.encode();
    let size = block.len();
    block.resize(padded(size), 0);
    let slots = txn.blocks.write_blocks(Contents::PoolMetadata, txn.txg(), &block, &[size])?.remove(0);
    keyrings().set(&mut txn.catalog, &set.key.0, &Keyring { datasets: 0, slots }).map(drop)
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
    let placement = keyring.slots.placement;
    txn.catalog.put(Kind::Erasure.of(POOL).at(placement.address().0), &placement)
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
