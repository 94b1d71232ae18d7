//! The pool's key slots: stored while a dataset uses their key, erased after.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use super::catalog::{Catalog, names};
use super::property::{FILE_SCHEME, Native, Setting};
use super::slots::Sets;
use crate::block::{Contents, read_erasable_block};
use crate::crypto::{Loaded, MasterKey, Seal, Secret};
use crate::device::{Located, Vdev};
use crate::format::catalog::{Dataset, Encryption, Keyring, Kind, POOL, Trust};
use crate::format::ids::{KeyId, ObjectId};
use crate::format::pointer::Copies;
use crate::format::pointer::{Extent, Local, Placement};
use crate::format::slot::{KeyFormat, MAX_WAITING, SlotSet};
use crate::format::wire::ensure;
use crate::format::{Malformed, Mode, Wire, padded};
use crate::tree::Names;
use crate::txn::{Txn, peek_at_catalog};
use crate::{DatasetName, Error, Fault, Result};

/// Where a secret is to be found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyLocation {
    /// Ask the user.
    Prompt,
    /// Read this file.
    File(PathBuf),
}

impl KeyLocation {
    /// Reads the stored form of `keylocation`.
    pub(crate) fn from_property(value: Option<&str>) -> Self {
        value
            .and_then(|url| url.strip_prefix(FILE_SCHEME))
            .map_or(Self::Prompt, |path| Self::File(path.into()))
    }
}

/// Takes what `keylocation` takes.
impl std::str::FromStr for KeyLocation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self::from_property(Some(&Setting::new(Native::KeyLocation.into(), text)?.value)))
    }
}

/// A secret that the caller must obtain.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyRequest {
    /// The encryption root that it belongs to.
    pub root: DatasetName,
    /// How it is written; for a key with several slots, in the first.
    pub format: KeyFormat,
    /// Every format that will do.
    pub accepted: Vec<KeyFormat>,
    /// Where it is to be found.
    pub location: KeyLocation,
    pub(crate) mode: Mode,
}

impl KeyRequest {
    /// Checks that `secret` will do as a new one. A passphrase for `fips=on` must be longer than others.
    #[doc(hidden)]
    pub fn check(&self, secret: &Secret) -> Result<()> {
        secret.check_in(self.format, self.mode)
    }
}

/// The master keys that a pool handle has unlocked.
#[derive(Default)]
pub(crate) struct Unlocked {
    held: Mutex<HashMap<KeyId, Arc<MasterKey>>>,
    /// The pool's keys in the kernel, if the handle uses a keyring.
    pub loaded: Option<Loaded>,
}

impl Unlocked {
    pub(crate) fn insert(&self, master: MasterKey) -> Arc<MasterKey> {
        self.held.lock().entry(master.id()).or_insert_with(|| Arc::new(master)).clone()
    }

    pub(crate) fn get(&self, key: KeyId) -> Option<Arc<MasterKey>> {
        self.held.lock().get(&key).cloned()
    }

    pub(crate) fn all(&self) -> Vec<Arc<MasterKey>> {
        self.held.lock().values().cloned().collect()
    }

    pub(crate) fn remove(&self, key: KeyId) {
        self.held.lock().remove(&key);
    }

    /// Whether a key can be used without its secret. This is `keystatus`.
    pub(crate) fn is_at_hand(&self, key: KeyId) -> bool {
        self.get(key).is_some() || self.loaded.is_some_and(|loaded| loaded.get(key).is_some())
    }

    /// After a `recrypt`, loads the new key into the kernel if the old one was loaded. If that fails, later
    /// commands ask for the secret.
    pub(crate) fn pass_on_loading(&self, old: Option<Encryption>, new: Option<Encryption>) {
        if let (Some(loaded), Some(old), Some(new)) =
            (self.loaded, old, new.and_then(|new| self.get(new.key)))
            && loaded.get(old.key).is_some()
        {
            let _ = loaded.insert(&new);
        }
    }

    /// Has the kernel forget the keys whose slots are gone.
    pub(crate) fn unload_unused(&self, catalog: Catalog<'_>) -> Result<()> {
        self.unload_unless(|key| exists(catalog, key))
    }

    /// Has the kernel forget the pool's keys, except those that are wanted.
    pub(crate) fn unload_unless(&self, is_wanted: impl Fn(KeyId) -> Result<bool>) -> Result<()> {
        let Some(loaded) = self.loaded else { return Ok(()) };
        loaded
            .ids()
            .into_iter()
            .try_for_each(|key| if is_wanted(key)? { Ok(()) } else { loaded.remove(key).map(drop) })
    }

    /// How a dataset's blocks are sealed.
    pub(crate) fn seal(&self, catalog: Catalog<'_>, id: ObjectId, dataset: &Dataset) -> Result<Seal> {
        let Some(encryption) = dataset.encryption else { return Ok(Seal::PLAIN) };
        match self.get(encryption.key) {
            Some(master) => Ok(Seal::keyed(master, encryption.suite)),
            None => {
                let root = catalog.name_of(catalog.encryption_root(id, dataset)?.unwrap_or(id))?;
                Err(Error::KeyUnavailable { root: root.to_string() })
            }
        }
    }
}

impl Keyring {
    /// The block of the pool's own set, and then those of the waiting ones.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = &Local> {
        [&self.slots].into_iter().chain(&self.waiting)
    }
}

pub(crate) fn keyrings() -> Names<Keyring> {
    names(Kind::Keyring, POOL)
}

pub(crate) fn exists(catalog: Catalog<'_>, key: KeyId) -> Result<bool> {
    Ok(keyrings().get(catalog.0, &key.0)?.is_some())
}

pub(crate) fn keyring(catalog: Catalog<'_>, key: KeyId) -> Result<Keyring> {
    Ok(keyrings().get(catalog.0, &key.0)?.ok_or(Malformed("reference to a key"))?)
}

fn save(txn: &mut Txn, key: KeyId, keyring: &Keyring) -> Result<()> {
    keyrings().set(&mut txn.catalog, &key.0, keyring).map(drop)
}

pub(crate) fn read_slots(vdev: &Vdev, key: KeyId, block: &Local) -> Result<SlotSet> {
    let set = SlotSet::decode(&read_erasable_block(vdev, block)?)?;
    ensure(set.key == key, "key id")?;
    Ok(set)
}

/// The member, offset and length of each piece of a range of bytes in one copy of a block, and of its parity.
pub(crate) fn locate(vdev: &Vdev, copy: &[Extent], wanted: Range<u64>) -> Vec<(PathBuf, u64, u64)> {
    let clip = |piece: Located| {
        // Parity for the start of a block lies at the start of its own pieces.
        let start = piece.content_offset.unwrap_or(0);
        let (from, to) = match piece.content_offset {
            None if wanted.end > piece.bytes => (0, piece.bytes),
            _ => (wanted.start.max(start), wanted.end.min(start + piece.bytes)),
        };
        (from < to).then(|| (piece.member, piece.offset + from - start, to - from))
    };
    vdev.locate(copy).into_iter().filter_map(clip).collect()
}

/// Reads a key's sets, as far as they survive. An I/O error is passed on, and does not
/// count as the loss of a set.
fn read_sets(vdev: &Vdev, key: KeyId, keyring: &Keyring) -> Result<Sets> {
    let read = |block| match read_slots(vdev, key, block) {
        Err(Error::Damaged(damage)) if !matches!(damage.fault, Fault::Unreadable | Fault::Truncated) => {
            Ok(Err(damage))
        }
        set => set.map(Ok),
    };
    let waiting = keyring.waiting.iter().map(read).collect::<Result<Vec<_>>>()?;
    let waiting = waiting.into_iter().flatten().collect();
    Ok(Sets { key, own: read(&keyring.slots)?, trust: keyring.trust, waiting })
}

/// A key's sets, for the holder of the write lock.
pub(crate) fn sets(catalog: Catalog<'_>, key: KeyId) -> Result<Sets> {
    read_sets(catalog.0.vdev(), key, &keyring(catalog, key)?)
}

/// A key's sets, for a reader. Replaced slots are erased even while a reader pins them, so the result may
/// be newer than `catalog`.
pub(crate) fn current_sets(catalog: Catalog<'_>, key: KeyId) -> Result<Sets> {
    let (vdev, mut record) = (catalog.0.vdev(), keyring(catalog, key)?);
    loop {
        let sets = read_sets(vdev, key, &record)?;
        if sets.all().count() == record.blocks().count() {
            return Ok(sets);
        }
        match peek_at_catalog(vdev, |newest| keyrings().get(newest, &key.0)).flatten() {
            Some(newer) if newer != record => record = newer,
            _ => return Ok(sets),
        }
    }
}

fn write_slots(txn: &Txn, set: &SlotSet) -> Result<Local> {
    let mut block = set.encode();
    let size = block.len();
    block.resize(padded(size), 0);
    Ok(txn.blocks.write_blocks(Contents::PoolMetadata, Copies::THREE, txn.txg(), &block, &[size])?.remove(0))
}

fn disown(txn: &mut Txn, block: &Local) -> Result<()> {
    txn.catalog.put(Kind::Erasure.of(POOL).at(block.placement.address().0), &block.placement)
}

/// Stores the slots of a key that the pool does not have, with no dataset using it yet.
pub(crate) fn add(txn: &mut Txn, set: &SlotSet, trust: Trust) -> Result<()> {
    let keyring = Keyring { datasets: 0, slots: write_slots(txn, set)?, trust, waiting: Vec::new() };
    save(txn, set.key, &keyring)
}

/// Keeps a set from a stream beside the sets that the pool has. It replaces none of them, since any one of
/// them may be the only authentic set that the owner can open.
pub(crate) fn offer(txn: &mut Txn, set: &SlotSet) -> Result<()> {
    let mut keyring = keyring(Catalog(&txn.catalog), set.key)?;
    if !read_sets(&txn.store().vdev, set.key, &keyring)?.lacks(set) {
        return Ok(());
    }
    keyring.waiting.push(write_slots(txn, set)?);
    check_waiting(keyring.waiting.len())?;
    save(txn, set.key, &keyring)
}

fn check_waiting(sets: usize) -> Result<()> {
    let what = "the number of key changes that wait for an unlock";
    if sets > MAX_WAITING { Err(Error::Limit { what, limit: "256" }) } else { Ok(()) }
}

/// Stores the first of `sets` as the pool's own, and the others as waiting. The blocks of the old
/// sets are queued for erasure.
fn store(txn: &mut Txn, sets: &[SlotSet], trust: Trust) -> Result<()> {
    let (own, waiting) = sets.split_first().ok_or(Malformed("key slots"))?;
    check_waiting(waiting.len())?;
    let old = keyring(Catalog(&txn.catalog), own.key)?;
    old.blocks().try_for_each(|block| disown(txn, block))?;
    let waiting = waiting.iter().map(|set| write_slots(txn, set)).collect::<Result<_>>()?;
    let keyring = Keyring { datasets: old.datasets, slots: write_slots(txn, own)?, trust, waiting };
    save(txn, own.key, &keyring)
}

/// Puts sets that were signed here in the place of all that their key has.
pub(crate) fn replace(txn: &mut Txn, sets: &[SlotSet]) -> Result<()> {
    store(txn, sets, Trust::Verified)
}

/// Makes the sets of a backup the first. The pool's sets that can still be read become waiting
/// ones, so no slot is lost.
pub(crate) fn restore(txn: &mut Txn, backup: &[SlotSet]) -> Result<()> {
    let present = sets(Catalog(&txn.catalog), backup[0].key)?;
    let others = present.all().filter(|set| !backup.contains(set));
    store(txn, &backup.iter().chain(others).cloned().collect::<Vec<_>>(), Trust::Restored)
}

/// Counts one more dataset under `key`.
pub(crate) fn retain(txn: &mut Txn, key: KeyId) -> Result<()> {
    let mut keyring = keyring(Catalog(&txn.catalog), key)?;
    keyring.datasets = keyring.datasets.saturating_add(1);
    save(txn, key, &keyring)
}

/// Counts one dataset fewer under `key`. With the last, its slots are due for erasure.
pub(crate) fn release(txn: &mut Txn, key: KeyId) -> Result<()> {
    let mut keyring = keyring(Catalog(&txn.catalog), key)?;
    keyring.datasets = keyring.datasets.saturating_sub(1);
    if keyring.datasets > 0 {
        return save(txn, key, &keyring);
    }
    keyrings().remove(&mut txn.catalog, &key.0)?;
    keyring.blocks().try_for_each(|block| disown(txn, block))
}

pub(crate) fn has_erasures(catalog: Catalog<'_>) -> Result<bool> {
    Ok(catalog.0.first(Kind::Erasure.of(POOL).onwards())?.is_some())
}

/// Zeroes every copy of a block of slots.
pub(crate) fn overwrite(vdev: &Vdev, placement: &Placement) -> Result<()> {
    vdev.erase_extents(&placement.extents)
}

/// Overwrites and frees the slots that an earlier commit has queued for erasure. It must come first in its
/// transaction, whose commit flushes the zeros.
pub(crate) fn erase(txn: &mut Txn) -> Result<()> {
    if !has_erasures(Catalog(&txn.catalog))? {
        return Ok(());
    }
    // The fallback root still points to those slots, so it must be retired before they are overwritten.
    txn.retire_fallback()?;
    while let Some(item) = txn.catalog.first(Kind::Erasure.of(POOL).onwards())? {
        let placement: Placement = item.value.decode()?;
        txn.blocks.free(&placement, Default::default())?;
        overwrite(&txn.store().vdev, &placement)?;
        txn.catalog.remove(item.key)?;
    }
    Ok(())
}
