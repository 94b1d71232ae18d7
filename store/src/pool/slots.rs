//! The secrets of an encryption root: changing, adding, removing, listing and backing them up.

use std::path::PathBuf;
use std::sync::Arc;

use super::Pool;
use super::keys::KeyOwner;
use super::operations::{Operation, SlotEdit};
use crate::crypto::{MasterKey, slots};
use crate::dataset::catalog::Catalog;
use crate::dataset::create::KeyChoice;
use crate::dataset::history::spell;
use crate::dataset::property::Native;
use crate::dataset::slots::{Search, Sets};
use crate::dataset::{fips, keyring, settings};
use crate::format::Mode;
use crate::format::catalog::Trust;
use crate::format::ids::KeyId;
use crate::format::slot::{Backup, MAX_LABEL_BYTES, MAX_SLOTS, Slot, SlotHeader, SlotSet};
use crate::space::Priority;

use crate::{Condition, DatasetName, Error, KeyFormat, KeyRequest, Result, Secret, Setting};

/// What a new secret is to be like.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct KeyOptions {
    /// Any of `keyformat`, `keylocation`, `keysource`, `kdfmemory`, `kdfpasses` and `pbkdf2iters`.
    pub settings: Vec<Setting>,
    /// What to call its slot.
    pub label: Option<String>,
    /// Whether it is one from [`Secret::recovery_key`]. That takes no settings.
    pub is_recovery: bool,
}

/// Where a slot stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SlotState {
    /// It is one of the pool's own.
    Active,
    /// Another pool has retired it. It goes once another secret is used here.
    Superseded,
    /// It came in a stream, and is adopted at an unlock.
    Waiting,
}

/// One of the secrets that open an encryption root.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeySlot {
    /// From 0 to 7. A waiting slot has none yet.
    pub number: Option<u32>,
    /// What it is called. May be empty.
    pub label: String,
    /// How its secret is written.
    pub format: KeyFormat,
    /// When it was made, in seconds since the Unix epoch.
    pub created: i64,
    /// Argon2id's memory in bytes, and its passes, for a passphrase.
    pub kdf_cost: Option<(u64, u32)>,
    /// PBKDF2's iterations, for a passphrase of a dataset with `fips=on`.
    pub pbkdf2_iterations: Option<u32>,
    /// Where it stands.
    pub state: SlotState,
    slot: Slot,
}

/// Where one stored piece of a slot lies.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlotCopy {
    /// The slot's number. A waiting slot has none yet.
    pub slot: Option<u32>,
    /// The pool member that holds the piece.
    pub member: PathBuf,
    /// Where the piece starts in that member.
    pub member_offset: u64,
    /// Its length.
    pub stored: u64,
}

/// Shows that a secret was given, and knows every slot that it opens. From [`Pool::prove`].
pub struct Proof {
    master: Arc<MasterKey>,
    slots: Vec<Slot>,
}

impl Proof {
    fn opens(&self, slot: &Slot) -> bool {
        self.slots.iter().any(|opened| opened.is_same(slot))
    }

    /// Whether two secrets open the same slot.
    #[doc(hidden)]
    pub fn overlaps(&self, other: &Self) -> bool {
        other.slots.iter().any(|slot| self.opens(slot))
    }
}

impl KeyOptions {
    /// Whether they say where the secret is to be found.
    #[doc(hidden)]
    pub fn sets_location(&self) -> bool {
        self.settings
            .iter()
            .any(|setting| matches!(setting.native(), Some(Native::KeyLocation | Native::KeySource)))
    }

    /// What they come to for a slot that takes the place of `old`, or for an added one.
    fn choice(&self, mode: Mode, old: Option<&SlotHeader>) -> Result<(KeyChoice, String)> {
        settings::check_distinct(&self.settings)?;
        for setting in &self.settings {
            if setting.names_suite() {
                return Err(setting
                    .property
                    .invalid("cannot be changed without rewriting the data; use recrypt"));
            } else if self.is_recovery {
                return Err(setting.property.invalid("does not apply to a recovery key, which is generated"));
            } else if !setting.is_about_keys() {
                return Err(setting.property.invalid("is not a property of a key; use set"));
            }
        }
        if self.label.as_ref().is_some_and(|label| label.len() > MAX_LABEL_BYTES) {
            return Err(Error::Limit { what: "the label", limit: "255 bytes" });
        }
        // Nobody chooses a recovery key, so its successor takes nothing from it.
        let old = old.filter(|old| old.format != KeyFormat::Recovery);
        let mut choice = KeyChoice::new(&self.settings, mode, old)?;
        let mut label = old.map_or("", |old| &old.label);
        if self.is_recovery {
            (choice.format, label) = (KeyFormat::Recovery, "recovery");
        }
        Ok((choice, self.label.as_deref().unwrap_or(label).into()))
    }

    fn spell(&self) -> String {
        let label = self.label.as_ref().map(|label| format!("--label {label} ")).unwrap_or_default();
        format!(
            "{}{label}{}",
            spell("-o ", &self.settings),
            if self.is_recovery { "--recovery " } else { "" }
        )
    }
}

fn check_backup_is_of(catalog: Catalog<'_>, name: &DatasetName, sets: &[SlotSet]) -> Result<()> {
    let KeyOwner { key, mode, .. } = KeyOwner::of_encrypted(catalog, name)?;
    match !sets.is_empty() && sets.iter().all(|set| set.key == key) {
        true => fips::check_slots(name, mode, sets.iter().flat_map(|set| &set.slots)),
        false => Err(Error::refused(
            name,
            "the backup is of another key: another dataset's, or one from before a recrypt",
        )),
    }
}

fn too_many(name: &DatasetName) -> Error {
    Error::refused(name, Condition::SlotsFull.with(&[&MAX_SLOTS]))
}

impl Pool {
    fn mode_of(&self, name: &DatasetName) -> Result<Mode> {
        self.inspect(|catalog, _| Ok(KeyOwner::of_encrypted(catalog, name)?.mode))
    }

    fn sets_of(&self, name: &DatasetName) -> Result<Sets> {
        self.inspect(|catalog, _| keyring::current_sets(catalog, KeyOwner::of_encrypted(catalog, name)?.key))
    }

    /// Unlocks a dataset as [`Pool::unlock`] does, but tries every slot and writes nothing.
    pub fn prove(&self, name: &DatasetName, secret: &Secret) -> Result<Proof> {
        self.open_slots(name, secret, Search::All).map(|(master, _, slots)| Proof { master, slots })
    }

    /// A proof for the only slot of an encryption root that this handle has unlocked. `None` if it has several.
    #[doc(hidden)]
    pub fn prove_by_key(&self, name: &DatasetName) -> Result<Option<Proof>> {
        let (master, sets) = (self.master_of(name)?, self.sets_of(name)?);
        let slots: Vec<_> = sets.slots()?.into_iter().cloned().collect();
        Ok((slots.len() == 1).then_some(Proof { master, slots }))
    }

    /// The slots of a dataset's key. It takes no key to list them.
    pub fn key_slots(&self, name: &DatasetName) -> Result<Vec<KeySlot>> {
        let sets = self.sets_of(name)?;
        let describe = |slot: &Slot| {
            let state = match sets.own.iter().find(|own| own.slots.contains(slot)) {
                Some(own) if own.retired.contains(&slot.id) => SlotState::Superseded,
                Some(_) => SlotState::Active,
                None => SlotState::Waiting,
            };
            KeySlot {
                number: (state != SlotState::Waiting).then_some(slot.number),
                label: slot.header.label.clone(),
                format: slot.header.format,
                created: slot.header.created,
                kdf_cost: slot
                    .header
                    .kdf
                    .argon2id_cost()
                    .map(|it| (u64::from(it.memory_kib) << 10, it.passes)),
                pbkdf2_iterations: slot.header.kdf.pbkdf2_cost().map(|cost| cost.iterations),
                state,
                slot: slot.clone(),
            }
        };
        Ok(sets.slots()?.into_iter().map(describe).collect())
    }

    /// Where every copy of each slot of a dataset's key lies.
    pub fn slot_copies(&self, name: &DatasetName) -> Result<Vec<SlotCopy>> {
        let vdev = &self.store.vdev;
        let blocks = self.inspect(|catalog, _| {
            let key = KeyOwner::of_encrypted(catalog, name)?.key;
            let record = keyring::keyring(catalog, key)?;
            let read = |block| Ok((keyring::read_slots(vdev, key, block)?, block.placement.clone()));
            record.blocks().map(read).collect::<Result<Vec<_>>>()
        })?;
        let mut copies = Vec::new();
        for (at, (set, placement)) in blocks.iter().enumerate() {
            for (number, wanted) in set.slot_ranges() {
                for extents in placement.copies() {
                    let pieces = keyring::locate(vdev, extents, wanted.clone()).into_iter();
                    copies.extend(pieces.map(|(member, member_offset, stored)| SlotCopy {
                        slot: (at == 0).then_some(number),
                        member,
                        member_offset,
                        stored,
                    }));
                }
            }
        }
        Ok(copies)
    }

    /// Checks that a secret could be added, and says what it must be.
    pub fn plan_add_key(&self, name: &DatasetName, options: &KeyOptions) -> Result<KeyRequest> {
        self.check_encryption_root(name)?;
        let request = options.choice(self.mode_of(name)?, None)?.0.request(name);
        let sets = self.sets_of(name)?;
        let is_full = !sets.is_unsettled() && sets.own.is_ok_and(|own| own.slots.len() == MAX_SLOTS);
        if is_full { Err(too_many(name)) } else { Ok(request) }
    }

    /// Checks that a secret could be changed, and says what the new one must be.
    /// Whatever `options` leave open is as in the slot that `old` opens.
    pub fn plan_change_key(
        &self,
        name: &DatasetName,
        old: Option<&Proof>,
        options: &KeyOptions,
    ) -> Result<KeyRequest> {
        self.check_encryption_root(name)?;
        Ok(options.choice(self.mode_of(name)?, old.map(|old| &old.slots[0].header))?.0.request(name))
    }

    /// Wraps the key under a secret that opens no slot yet. This runs the KDF, so it comes before the write lock.
    fn new_slot(
        &self,
        name: &DatasetName,
        master: &MasterKey,
        secret: &Secret,
        old: Option<&Proof>,
        (choice, label): &(KeyChoice, String),
    ) -> Result<Slot> {
        secret.check_in(choice.format, choice.mode)?;
        match self.sets_of(name)?.open(secret, Search::First) {
            Ok(Some(opened)) if old.is_some_and(|old| old.opens(&opened.slots[0])) => {
                Err(Error::refused(name, Condition::SameSecret.text()))
            }
            Ok(Some(_)) => Err(Error::refused(name, Condition::SecretInUse.text())),
            _ => slots::wrap(master, secret, choice.format, choice.stretch, label),
        }
    }

    fn edit_slots(
        &self,
        name: &DatasetName,
        master: &MasterKey,
        command: String,
        edit: SlotEdit,
    ) -> Result<()> {
        // A proof may have been made through another handle.
        let key = self.unlocked.insert(MasterKey::from_bytes(&master.to_bytes())).id();
        self.perform(&Operation::EditSlots { name: name.clone(), key, edit, command })
    }

    /// Merges the key's sets, edits them and commits. Replaced slots are erased before it returns.
    pub(super) fn edit_slots_here(
        &self,
        name: &DatasetName,
        key: KeyId,
        edit: &SlotEdit,
        command: &str,
    ) -> Result<()> {
        let master =
            &*self.unlocked.get(key).ok_or_else(|| Error::KeyUnavailable { root: name.to_string() })?;
        self.change(Priority::Remove, command, |txn| {
            let catalog = Catalog(&txn.catalog);
            let owner = KeyOwner::of_root(catalog, name)?;
            if owner.key != key {
                return Err(Error::refused(name, Condition::ReplacedMeanwhile.text()));
            }
            if let SlotEdit::Replace { new, .. } | SlotEdit::Add(new) = edit {
                fips::check_slots(name, owner.mode, [new])?;
            }
            let sets = keyring::sets(catalog, key)?;
            let draft = match edit {
                SlotEdit::Replace { old, new, location } => {
                    let is_old = |slot: &Slot| old.iter().any(|old| old.is_same(slot));
                    let mut draft = sets.merge(master, is_old);
                    let (at, number) =
                        draft.retire(is_old).ok_or_else(|| Error::WrongKey { root: name.to_string() })?;
                    draft.slots.insert(at, Slot { number, ..new.clone() });
                    let setting = location
                        .as_deref()
                        .map(|value| Setting::new(Native::KeyLocation.into(), value))
                        .transpose()?;
                    setting
                        .map_or(Ok(()), |setting| settings::store(txn, owner.id, &setting))
                        .map(|()| draft)?
                }
                SlotEdit::Add(slot) => {
                    let mut draft = sets.merge_keeping_own(master);
                    if draft.slots.len() >= MAX_SLOTS {
                        return Err(too_many(name));
                    }
                    draft.slots.push(slot.clone());
                    draft
                }
                SlotEdit::Remove(slot) => {
                    let mut draft = sets.merge_keeping_own(master);
                    draft.retire(|other| other.is_same(slot));
                    if draft.slots.is_empty() {
                        return Err(Error::refused(name, Condition::LastSlot.text()));
                    }
                    draft
                }
            };
            keyring::replace(txn, &draft.sign(master))
        })
    }

    /// Replaces the secret that `old` proves. No data is rewritten, and the master key stays.
    /// A `keylocation` among the options is stored.
    pub fn change_key(
        &self,
        name: &DatasetName,
        old: &Proof,
        new: &Secret,
        options: &KeyOptions,
    ) -> Result<()> {
        let choice = options.choice(self.mode_of(name)?, Some(&old.slots[0].header))?;
        let slot = self.new_slot(name, &old.master, new, Some(old), &choice)?;
        let command = format!("change-key {}{name}", options.spell());
        self.edit_slots(
            name,
            &old.master,
            command,
            SlotEdit::Replace { old: old.slots.clone(), new: slot, location: choice.0.location },
        )
    }

    /// Adds a secret to an unlocked encryption root, and returns its slot. No property changes.
    pub fn add_key(&self, name: &DatasetName, secret: &Secret, options: &KeyOptions) -> Result<KeySlot> {
        let master = self.master_of(name)?;
        let slot = self.new_slot(name, &master, secret, None, &options.choice(self.mode_of(name)?, None)?)?;
        self.edit_slots(
            name,
            &master,
            format!("add-key {}{name}", options.spell()),
            SlotEdit::Add(slot.clone()),
        )?;
        let added = self.key_slots(name)?.into_iter().find(|listed| listed.slot.is_same(&slot));
        added.ok_or_else(|| Error::refused(name, "the new slot was removed in the meantime"))
    }

    /// Removes a secret from an unlocked encryption root, unless it is the last.
    pub fn remove_key(&self, name: &DatasetName, slot: &KeySlot) -> Result<()> {
        let master = self.master_of(name)?;
        let number = slot.number.map_or("-".into(), |number| number.to_string());
        self.edit_slots(
            name,
            &master,
            format!("remove-key {name} {number}"),
            SlotEdit::Remove(slot.slot.clone()),
        )
    }

    /// The slots of a dataset's key, for [`Pool::restore_key`]. They open with the secrets that they have now.
    pub fn backup_key(&self, name: &DatasetName) -> Result<Vec<u8>> {
        let sets = self.sets_of(name)?;
        sets.slots()?;
        Ok(Backup { sets: sets.all().cloned().collect() }.to_file())
    }

    /// Brings back the slots of a backup, beside any that can still be read. It takes no key;
    /// but if `secret` is given, it must open the backup.
    pub fn restore_key(&self, name: &DatasetName, backup: &[u8], secret: Option<&Secret>) -> Result<()> {
        let sets = Backup::from_file(backup).map_err(|why| Error::refused(name, why))?.sets;
        let key = sets[0].key;
        self.inspect(|catalog, _| check_backup_is_of(catalog, name, &sets))?;
        if let Some(secret) = secret {
            let restored =
                Sets { key, own: Ok(sets[0].clone()), trust: Trust::Restored, waiting: sets[1..].into() };
            restored
                .open(secret, Search::First)?
                .ok_or_else(|| Error::WrongKey { root: name.to_string() })?;
        }
        self.perform::<()>(&Operation::RestoreKey { name: name.clone(), sets })?;
        secret.map_or(Ok(()), |secret| self.unlock(name, secret))
    }

    pub(super) fn restore_key_here(&self, name: &DatasetName, sets: &[SlotSet]) -> Result<()> {
        self.change(Priority::Remove, &format!("restore-key {name}"), |txn| {
            check_backup_is_of(Catalog(&txn.catalog), name, sets)?;
            keyring::restore(txn, sets)
        })
    }
}
