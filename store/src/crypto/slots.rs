//! Wrapping a master key under a secret, and getting it back.

use argon2::{Algorithm, Argon2, Block, Params, Version};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use super::aead::{Aead, Message};
use super::keys::{KeyBytes, hkdf};
use super::{MasterKey, Secret, random};
use crate::format::ids::KeyId;
use crate::format::inode::Timestamp;
use crate::format::slot::{Kdf, KdfCost, KeyFormat, Slot, SlotHeader, SlotSet};
use crate::format::{Cipher, Malformed, Wire};
use crate::{Error, Fault, Result};

const ARGON2_LANES: u32 = 4;

fn argon2id(material: &[u8], salt: &[u8], cost: KdfCost) -> Result<KeyBytes> {
    let bad_cost = |_| Error::from(Malformed("KDF cost"));
    let params = Params::new(cost.memory_kib, cost.passes, ARGON2_LANES, Some(32)).map_err(bad_cost)?;
    let mut memory = Zeroizing::new(Vec::new());
    memory.try_reserve_exact(params.block_count()).map_err(|_| Error::Limit {
        what: "the key's kdfmemory",
        limit: "the memory that this process may use",
    })?;
    memory.resize(params.block_count(), Block::default());
    let mut key = KeyBytes::default();
    Argon2::new(Algorithm::Argon2id, Version::V0x13, params)
        .hash_password_into_with_memory(material, salt, key.as_mut(), memory.as_mut_slice())
        .map_err(bad_cost)?;
    Ok(key)
}

/// The cipher that wraps the master key in a slot, and its associated data.
fn wrapping(key: KeyId, header: &SlotHeader, secret: &Secret) -> Result<(Aead, Vec<u8>)> {
    let material = secret.material(header.format)?;
    let wrapping_key = match header.kdf {
        Kdf::HkdfSha256 => hkdf(&header.salt, &material, &[b"cenote slot"]),
        Kdf::Argon2id { cost } => argon2id(&material, &header.salt, cost)?,
    };
    Ok((Aead::new(Cipher::Aes256Gcm, &wrapping_key), [key.encode(), header.encode()].concat()))
}

fn set_mac(master: &MasterKey, set: &SlotSet) -> [u8; 32] {
    master.mac("slots", &[set.key.encode(), set.generation.encode(), set.slots.encode()].concat())
}

/// The first slot set of a master key: one slot, which `secret` opens.
pub(crate) fn wrap(master: &MasterKey, secret: &Secret, format: KeyFormat, cost: KdfCost) -> Result<SlotSet> {
    let header = SlotHeader {
        number: 0,
        format,
        kdf: if format == KeyFormat::Passphrase { Kdf::Argon2id { cost } } else { Kdf::HkdfSha256 },
        salt: random(),
        created: Timestamp::now().seconds,
        label: String::new(),
    };
    let (cipher, aad) = wrapping(master.id(), &header, secret)?;
    let mut wrapped = *master.0;
    let mut message = [Message { nonce: random(), aad: &aad, data: &mut wrapped, tag: [0; 16] }];
    cipher.seal(&mut message);
    let [Message { nonce, tag, .. }] = message;
    let slots = vec![Slot { header, nonce, wrapped, tag }];
    let mut set = SlotSet { key: master.id(), generation: 1, slots, mac: [0; 32] };
    set.mac = set_mac(master, &set);
    Ok(set)
}

fn unwrap_slot(key: KeyId, slot: &Slot, secret: &Secret) -> Result<Option<MasterKey>> {
    let (cipher, aad) = wrapping(key, &slot.header, secret)?;
    let mut master = MasterKey(Zeroizing::new(slot.wrapped));
    let message = Message { nonce: slot.nonce, aad: &aad, data: master.0.as_mut(), tag: slot.tag };
    Ok((cipher.open(&mut [message])[0] && master.id() == key).then_some(master))
}

/// Whether the holder of `master` made `set`.
pub(crate) fn is_authentic(master: &MasterKey, set: &SlotSet) -> bool {
    set_mac(master, set).ct_eq(&set.mac).into()
}

/// Tries `secret` against every slot. `None` means that it opens none.
///
/// A secret that is valid in no slot's format is an error that says why.
pub(crate) fn unwrap(set: &SlotSet, secret: &Secret) -> Result<Option<MasterKey>> {
    let fits = |slot: &&Slot| secret.check(slot.header.format).is_ok();
    if !set.slots.iter().any(|slot| fits(&slot)) {
        secret.check(set.slots[0].header.format)?;
    }
    for slot in set.slots.iter().filter(fits) {
        if let Some(master) = unwrap_slot(set.key, slot, secret)? {
            return if is_authentic(&master, set) {
                Ok(Some(master))
            } else {
                Err(Fault::Authentication.into())
            };
        }
    }
    Ok(None)
}

/// As [`unwrap`], with a set from a stream to fall back on. That counts only if
/// it is authentic, and not older than an authentic `own`.
pub(crate) fn unwrap_either(
    own: &SlotSet,
    waiting: Option<&SlotSet>,
    secret: &Secret,
) -> Result<Option<MasterKey>> {
    let outcome = unwrap(own, secret);
    let Some(waiting) = waiting.filter(|_| !matches!(outcome, Ok(Some(_)))) else { return outcome };
    match unwrap(waiting, secret) {
        Ok(Some(master)) if waiting.generation >= own.generation || !is_authentic(&master, own) => {
            Ok(Some(master))
        }
        _ => outcome,
    }
}
