//! Wrapping a master key under a secret, and getting it back.

use std::num::NonZeroU32;

use argon2::{Algorithm, Argon2, Params, Version};
use subtle::ConstantTimeEq;

use super::aead::{Aead, Message};
use super::audit::{self, Use};
use super::locked::LockedBytes;
use super::provider::{Chosen, KeyBytes, Provider};
use super::{MasterKey, Secret, random};
use crate::format::ids::{KeyId, SlotId};
use crate::format::inode::Timestamp;
use crate::format::slot::{Kdf, KdfCost, KeyFormat, Slot, SlotHeader, SlotSet};
use crate::format::{Cipher, Malformed, Mode, Wire};
use crate::{Error, Result};

const ARGON2_LANES: u32 = 4;

fn argon2id(material: &[u8], salt: &[u8], cost: KdfCost) -> Result<KeyBytes> {
    audit::note(Use::Outside("Argon2id"));
    let bad_cost = |_| Error::from(Malformed("KDF cost"));
    let params = Params::new(cost.memory_kib, cost.passes, ARGON2_LANES, Some(32)).map_err(bad_cost)?;
    let mut memory = LockedBytes::try_new(params.block_count() * argon2::Block::SIZE).map_err(|_| {
        Error::Limit { what: "the key's kdfmemory", limit: "the memory that this process may use" }
    })?;
    let mut key = KeyBytes::default();
    Argon2::new(Algorithm::Argon2id, Version::V0x13, params)
        .hash_password_into_with_memory(material, salt, key.as_mut(), memory.as_blocks())
        .map_err(bad_cost)?;
    Ok(key)
}

/// The cipher that wraps the master key in a slot, and its associated data.
fn wrapping(key: KeyId, header: &SlotHeader, secret: &Secret) -> Result<(Aead, Vec<u8>)> {
    let material = |mode| secret.material(header.format, mode);
    let wrapping_key = match header.kdf {
        Kdf::HkdfSha256 => Chosen::hkdf(&header.salt, &material(Mode::Standard)?, &[b"cenote slot"]),
        Kdf::Argon2id { cost } => argon2id(&material(Mode::Standard)?, &header.salt, cost)?,
        Kdf::Pbkdf2 { cost } => {
            let iterations = NonZeroU32::new(cost.iterations).ok_or(Malformed("KDF cost"))?;
            Chosen::pbkdf2(&material(Mode::Fips)?, &header.salt, iterations)
        }
    };
    Ok((Chosen::gcm(Cipher::Aes256Gcm, &wrapping_key), [key.encode(), header.encode()].concat()))
}

fn set_mac(master: &MasterKey, set: &SlotSet) -> [u8; 32] {
    let fields = [set.key.encode(), set.generation.encode(), set.slots.encode(), set.retired.encode()];
    master.mac("slots", &fields.concat())
}

/// A slot that `secret` opens. Its number is 0. `stretch` is the KDF if the secret is a passphrase.
pub(crate) fn wrap(
    master: &MasterKey,
    secret: &Secret,
    format: KeyFormat,
    stretch: Kdf,
    label: &str,
) -> Result<Slot> {
    let header = SlotHeader {
        format,
        kdf: if format == KeyFormat::Passphrase { stretch } else { Kdf::HkdfSha256 },
        salt: random(),
        created: Timestamp::now().seconds,
        label: label.into(),
    };
    let (cipher, aad) = wrapping(master.id(), &header, secret)?;
    let mut wrapped = *master.0;
    let mut message = [Message { nonce: [0; 12], aad: &aad, data: &mut wrapped, tag: [0; 16] }];
    cipher.seal_afresh(&mut message);
    let [Message { nonce, tag, .. }] = message;
    Ok(Slot { id: SlotId(random()), number: 0, header, nonce, wrapped, tag })
}

/// The master key in a slot, if `secret` opens that.
pub(crate) fn unwrap(key: KeyId, slot: &Slot, secret: &Secret) -> Result<Option<MasterKey>> {
    let (cipher, aad) = wrapping(key, &slot.header, secret)?;
    let mut master = MasterKey::blank();
    *master.0 = slot.wrapped;
    let message = Message { nonce: slot.nonce, aad: &aad, data: &mut *master.0, tag: slot.tag };
    Ok((cipher.open(&mut [message])[0] && master.id() == key).then_some(master))
}

/// Makes a slot set with a MAC under `master`, so that [`is_authentic`] accepts it.
pub(crate) fn sign(master: &MasterKey, generation: u64, slots: Vec<Slot>, retired: Vec<SlotId>) -> SlotSet {
    let set = SlotSet { key: master.id(), generation, slots, retired, mac: [0; 32] };
    SlotSet { mac: set_mac(master, &set), ..set }
}

/// Whether the holder of `master` made `set`.
pub(crate) fn is_authentic(master: &MasterKey, set: &SlotSet) -> bool {
    set_mac(master, set).ct_eq(&set.mac).into()
}
