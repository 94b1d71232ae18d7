//! The master key, and everything that is derived from it.

use std::fmt;
use std::sync::Arc;

use hkdf::Hkdf;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use zeroize::Zeroizing;

use super::aead::Aead;
use super::locked::Locked;
use super::random;
use crate::format::Cipher;
use crate::format::ids::{KeyId, Salt};

pub(super) type KeyBytes = Zeroizing<[u8; 32]>;

/// HKDF-SHA-256 to 32 bytes, with `info` concatenated.
pub(super) fn hkdf(salt: &[u8], input: &[u8], info: &[&[u8]]) -> KeyBytes {
    let mut key = KeyBytes::default();
    Hkdf::<Sha256>::new(Some(salt), input)
        .expand_multi_info(info, key.as_mut())
        .expect("32 bytes is a valid HKDF length");
    key
}

/// The key of an encryption root. It encrypts nothing itself.
pub(crate) struct MasterKey(pub(super) Locked<[u8; 32]>);

impl MasterKey {
    /// Zeros, for the caller to fill in place.
    pub(super) fn blank() -> Self {
        Self(Locked::new([0; 32]))
    }

    pub(crate) fn generate() -> Self {
        let mut master = Self::blank();
        random::fill(&mut *master.0);
        master
    }

    pub(crate) fn from_bytes(bytes: &[u8; 32]) -> Self {
        let mut master = Self::blank();
        master.0.copy_from_slice(bytes);
        master
    }

    pub(crate) fn to_bytes(&self) -> Zeroizing<[u8; 32]> {
        Zeroizing::new(*self.0)
    }

    /// A subkey for one purpose that does not depend on the cipher.
    pub(super) fn derive(&self, purpose: &str) -> KeyBytes {
        hkdf(&[], &*self.0, &[b"cenote ", purpose.as_bytes()])
    }

    pub(crate) fn id(&self) -> KeyId {
        KeyId(*self.derive("key id").first_chunk().expect("a key is longer than an id"))
    }

    /// The cipher that seals blocks under `salt`.
    pub(super) fn block_cipher(&self, cipher: Cipher, salt: Salt) -> Aead {
        Aead::new(cipher, &hkdf(&salt.0, &*self.0, &[b"cenote block", &[cipher.id()]]))
    }

    /// HMAC-SHA-256 of `message` under the subkey for `purpose`.
    pub(super) fn mac(&self, purpose: &str, message: &[u8]) -> [u8; 32] {
        let mut mac = Hmac::<Sha256>::new_from_slice(self.derive(purpose).as_ref())
            .expect("HMAC takes a key of any length");
        mac.update(message);
        mac.finalize().into_bytes().into()
    }
}

impl fmt::Debug for MasterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MasterKey(..)")
    }
}

/// Hashes names into tree keys, which are stored in clear.
#[derive(Clone)]
pub(crate) struct NameHasher(Option<Arc<Locked<[u8; 32]>>>);

impl NameHasher {
    /// The hasher for names that are no secret: its key is all zeros.
    pub(crate) fn public() -> Self {
        Self(None)
    }

    pub(super) fn keyed(master: &MasterKey) -> Self {
        Self(Some(Arc::new(Locked::new(*master.derive("names")))))
    }

    /// Keyed BLAKE3 of object, kind and name, so equal names in two places look unrelated.
    pub(crate) fn hash(&self, object: u64, kind: u64, name: &[u8]) -> u64 {
        let message = [&object.to_le_bytes(), &kind.to_le_bytes(), name].concat();
        let hash = blake3::keyed_hash(self.0.as_deref().map_or(&[0; 32], |key| key), &message);
        u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
    }
}
