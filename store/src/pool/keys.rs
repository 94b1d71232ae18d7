//! Unlocking datasets, and keeping their keys loaded between processes.

use std::sync::Arc;

use super::Pool;
use super::operations::Operation;
use crate::crypto::{Loaded, MasterKey};
use crate::dataset::catalog::Catalog;
use crate::dataset::keyring;
use crate::dataset::property::Native;
use crate::dataset::slots::{Opened, Search, Sets};
use crate::format::Mode;
use crate::format::catalog::{Encryption, Trust};
use crate::format::ids::{KeyId, ObjectId};
use crate::format::slot::Slot;
use crate::space::Priority;

use crate::{Condition, DatasetName, Error, KernelKeyring, KeyLocation, KeyRequest, Result, Secret};

/// The encryption root of a dataset, and its key.
pub(super) struct KeyOwner {
    pub id: ObjectId,
    pub name: DatasetName,
    pub key: KeyId,
    pub mode: Mode,
}

impl KeyOwner {
    pub(super) fn of(catalog: Catalog<'_>, name: &DatasetName) -> Result<Option<Self>> {
        let id = catalog.find(name)?;
        let dataset = catalog.dataset(id)?;
        let owner = dataset.encryption.zip(catalog.encryption_root(id, &dataset)?);
        owner
            .map(|(Encryption { key, suite, .. }, id)| {
                Ok(Self { id, name: catalog.name_of(id)?, key, mode: suite.mode() })
            })
            .transpose()
    }

    pub(super) fn of_encrypted(catalog: Catalog<'_>, name: &DatasetName) -> Result<Self> {
        Self::of(catalog, name)?.ok_or_else(|| Error::refused(name, Condition::NotEncrypted.text()))
    }

    /// For a command that only an encryption root takes.
    pub(super) fn of_root(catalog: Catalog<'_>, name: &DatasetName) -> Result<Self> {
        match Self::of_encrypted(catalog, name)? {
            owner if owner.name == *name => Ok(owner),
            owner => Err(Error::refused(
                name,
                format!(
                    "it uses the key of its encryption root, '{}'; name that dataset instead",
                    owner.name
                ),
            )),
        }
    }
}

impl Pool {
    /// The secret that unlocks a dataset, or `None` if it is not encrypted.
    pub fn key_request(&self, name: &DatasetName) -> Result<Option<KeyRequest>> {
        self.inspect(|catalog, _| {
            let Some(owner) = KeyOwner::of(catalog, name)? else { return Ok(None) };
            let location = catalog.local_property(owner.id, Native::KeyLocation.definition().name)?;
            let sets = keyring::current_sets(catalog, owner.key)?;
            let formats: Vec<_> = sets.slots()?.iter().map(|slot| slot.header.format).collect();
            Ok(Some(KeyRequest {
                root: owner.name,
                format: formats[0],
                accepted: formats,
                location: KeyLocation::from_property(location.as_deref()),
                mode: owner.mode,
            }))
        })
    }

    /// The encryption root of a dataset, or `None` if it is not encrypted.
    pub fn encryption_root(&self, name: &DatasetName) -> Result<Option<DatasetName>> {
        self.inspect(|catalog, _| Ok(KeyOwner::of(catalog, name)?.map(|owner| owner.name)))
    }

    /// Refuses a dataset that is not an encryption root, and names the one that is.
    #[doc(hidden)]
    pub fn check_encryption_root(&self, name: &DatasetName) -> Result<()> {
        self.inspect(|catalog, _| KeyOwner::of_root(catalog, name).map(drop))
    }

    /// Unlocks the key that a secret opens, and returns that with its sets and the slots that opened.
    pub(super) fn open_slots(
        &self,
        name: &DatasetName,
        secret: &Secret,
        search: Search,
    ) -> Result<(Arc<MasterKey>, Sets, Vec<Slot>)> {
        let (owner, sets) = self.inspect(|catalog, _| {
            let owner = KeyOwner::of(catalog, name)?;
            let owner = owner.ok_or_else(|| Error::NotEncrypted { dataset: name.to_string() })?;
            Ok((owner.name, keyring::current_sets(catalog, owner.key)?))
        })?;
        let Opened { master, slots } =
            sets.open(secret, search)?.ok_or_else(|| Error::WrongKey { root: owner.to_string() })?;
        Ok((self.unlocked.insert(master), sets, slots))
    }

    /// Unlocks a dataset, and all that share its key, for the life of this handle.
    ///
    /// A dataset that is not encrypted is an error: whoever can write the pool
    /// file could have put it in the place of one that was.
    ///
    /// Slots that have come in streams are verified and adopted, if the pool can be written without waiting.
    pub fn unlock(&self, name: &DatasetName, secret: &Secret) -> Result<()> {
        let (master, sets, opened) = self.open_slots(name, secret, Search::First)?;
        let is_free = || {
            !self.store.servers().unwrap_or_default().is_empty()
                || self.store.is_written().is_ok_and(|is_written| !is_written)
        };
        if sets.is_unsettled() && is_free() {
            // If this fails the slots go on waiting, and open the dataset as they do now.
            let _ =
                self.perform::<()>(&Operation::AdoptSlots { key: master.id(), opened: opened[0].clone() });
        }
        Ok(())
    }

    pub(super) fn adopt_slots_here(&self, key: KeyId, opened: &Slot) -> Result<()> {
        let master = &*self.unlocked.get(key).ok_or(Error::Aborted)?;
        let mut txn = self.begin(Priority::Remove)?;
        let sets = keyring::sets(Catalog(&txn.catalog), master.id())?;
        let merged = sets.merge(master, |slot| slot.is_same(opened)).sign(master);
        let is_same = sets.all().map(|set| &set.slots).eq(merged.iter().map(|set| &set.slots));
        if merged.is_empty() || (is_same && sets.trust != Trust::Restored) {
            return Ok(());
        }
        keyring::replace(&mut txn, &merged)?;
        txn.checkpoint()?;
        keyring::erase(&mut txn)?;
        txn.commit()
    }

    fn key_of(&self, name: &DatasetName) -> Result<Option<KeyId>> {
        let encryption = self.inspect(|catalog, _| Ok(catalog.dataset(catalog.find(name)?)?.encryption))?;
        Ok(encryption.map(|encryption| encryption.key))
    }

    /// Whether this handle holds the key of an encrypted dataset.
    pub fn is_unlocked(&self, name: &DatasetName) -> Result<bool> {
        Ok(self.key_of(name)?.is_some_and(|key| self.unlocked.get(key).is_some()))
    }

    /// Has this handle load keys into a kernel keyring, and look for them there. Without this it uses none.
    pub fn use_keyring(&mut self, keyring: KernelKeyring) {
        self.unlocked.loaded = Some(Loaded { keyring, pool: self.store.vdev.label().pool });
    }

    fn loaded(&self) -> Result<Loaded> {
        self.unlocked.loaded.ok_or_else(|| Error::NoKeyring { reason: "none was chosen".into() })
    }

    /// Checks that keys can be loaded, so that nobody is asked for a secret in vain.
    #[doc(hidden)]
    pub fn check_keyring(&self) -> Result<()> {
        self.loaded()?.check()
    }

    /// Whether the kernel holds a dataset's key.
    pub fn is_key_loaded(&self, name: &DatasetName) -> Result<bool> {
        Ok(self.key_of(name)?.and_then(|key| self.unlocked.loaded?.get(key)).is_some())
    }

    /// Unlocks a dataset with its loaded key, or with that of a mount. False if there is none.
    pub fn unlock_with_loaded_key(&self, name: &DatasetName) -> Result<bool> {
        let Some(key) = self.key_of(name)? else { return Ok(false) };
        let loaded = self.unlocked.loaded.and_then(|loaded| loaded.get(key));
        let master = if loaded.is_some() { loaded } else { self.key_of_a_mount(key) };
        Ok(master.map(|master| self.unlocked.insert(master)).is_some())
    }

    /// The key of an encryption root that this handle has unlocked.
    pub(super) fn master_of(&self, name: &DatasetName) -> Result<Arc<MasterKey>> {
        let owner = self.inspect(|catalog, _| KeyOwner::of_root(catalog, name))?;
        self.unlocked.get(owner.key).ok_or_else(|| Error::KeyUnavailable { root: name.to_string() })
    }

    /// Gives the kernel the key of an unlocked encryption root, for this user's later processes.
    pub fn load_key(&self, name: &DatasetName) -> Result<()> {
        self.loaded()?.insert(&*self.master_of(name)?)
    }

    /// Has the kernel and this handle forget the key of an encryption root. False if it was not loaded.
    pub fn unload_key(&self, name: &DatasetName) -> Result<bool> {
        let key = self.inspect(|catalog, _| KeyOwner::of_root(catalog, name))?.key;
        self.check_no_mount_holds(key)?;
        let was_loaded = self.loaded()?.remove(key)?;
        self.unlocked.remove(key);
        // A destroy that was cut short may have left its key, which has no name to unload it by.
        self.inspect(|catalog, _| self.unlocked.unload_unused(catalog))?;
        Ok(was_loaded)
    }

    /// Has the kernel forget every key of this pool.
    pub fn unload_all_keys(&self) -> Result<()> {
        self.unlocked.unload_unless(|_| Ok(false))
    }
}
