//! From a suite to its algorithms. This is the one place in `crypto` where a dataset's mode takes effect.

use super::aead::Aead;
use super::audit::{self, Use};
use super::locked::Locked;
use super::provider::{Chosen, Provider};
use crate::format::{Mode, Suite};

/// The cipher that seals a suite's blocks.
pub(super) fn block_cipher(suite: Suite, key: &[u8; 32]) -> Aead {
    match suite.mode() {
        Mode::Standard => Aead::new(suite.cipher(), key),
        Mode::Fips => Chosen::gcm(suite.cipher(), key),
    }
}

/// The hash of names and of dedup, with its key.
pub(super) enum KeyedHash {
    /// BLAKE3 under a key that everyone knows, for what is not encrypted.
    Public([u8; 32]),
    Blake3(Locked<[u8; 32]>),
    Hmac(Locked<<Chosen as Provider>::HmacKey>),
}

impl KeyedHash {
    pub(super) fn new(mode: Mode, key: &[u8; 32]) -> Self {
        match mode {
            Mode::Standard => {
                audit::note(Use::Outside("BLAKE3"));
                Self::Blake3(Locked::new(*key))
            }
            Mode::Fips => Self::Hmac(Locked::new(Chosen::hmac_key(key))),
        }
    }

    pub(super) fn hash(&self, message: &[u8]) -> [u8; 32] {
        match self {
            Self::Public(key) => blake3::keyed_hash(key, message).into(),
            Self::Blake3(key) => blake3::keyed_hash(key, message).into(),
            Self::Hmac(key) => Chosen::hmac(key, message),
        }
    }
}
