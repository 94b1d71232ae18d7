//! The master key, and everything that is derived from it.

use std::fmt;
use std::sync::Arc;

use zeroize::Zeroizing;

use super::aead::Aead;
use super::locked::Locked;
use super::provider::{Chosen, KeyBytes, Provider};
use super::random;
use super::suite::{self, KeyedHash};
use crate::format::ids::{KeyId, Salt};
use crate::format::{Mode, Suite};

/// What HKDF takes an absent salt to be. A FIPS module approves HKDF only when it is given one.
pub(super) const NO_SALT: &[u8] = &[0; 32];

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
    fn derive(&self, purpose: &str) -> KeyBytes {
        Chosen::hkdf(NO_SALT, &*self.0, &[b"cenote ", purpose.as_bytes()])
    }

    pub(crate) fn id(&self) -> KeyId {
        KeyId(*self.derive("key id").first_chunk().expect("a key is longer than an id"))
    }

    /// The cipher that seals blocks under `salt`.
    pub(super) fn block_cipher(&self, suite: Suite, salt: Salt) -> Aead {
        suite::block_cipher(suite, &Chosen::hkdf(&salt.0, &*self.0, &[b"cenote block", &[suite.id()]]))
    }

    /// The keyed hash of `mode`, under the subkey for `purpose`.
    pub(super) fn keyed_hash(&self, mode: Mode, purpose: &str) -> KeyedHash {
        KeyedHash::new(mode, &self.derive(purpose))
    }

    /// HMAC-SHA-256 of `message` under the subkey for `purpose`.
    pub(super) fn mac(&self, purpose: &str, message: &[u8]) -> [u8; 32] {
        Chosen::hmac(&Locked::new(Chosen::hmac_key(&self.derive(purpose))), message)
    }
}

impl fmt::Debug for MasterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MasterKey(..)")
    }
}

/// Hashes names into tree keys, which are stored in clear.
#[derive(Clone)]
pub(crate) struct NameHasher(Option<Arc<KeyedHash>>);

impl NameHasher {
    /// The hasher for names that are no secret: its key is all zeros.
    pub(crate) fn public() -> Self {
        Self(None)
    }

    pub(super) fn keyed(master: &MasterKey, mode: Mode) -> Self {
        Self(Some(Arc::new(master.keyed_hash(mode, "names"))))
    }

    /// The keyed hash of object, kind and name, so equal names in two places look unrelated.
    pub(crate) fn hash(&self, object: u64, kind: u64, name: &[u8]) -> u64 {
        let message = [&object.to_le_bytes(), &kind.to_le_bytes(), name].concat();
        let hash = self.0.as_deref().unwrap_or(&KeyedHash::Public([0; 32])).hash(&message);
        u64::from_le_bytes(*hash.first_chunk().expect("a hash has 32 bytes"))
    }
}
