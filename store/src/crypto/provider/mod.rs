//! The provider: the code that runs the approved algorithms, and draws all random bytes.
//!
//! This is the one place where the `fips` feature takes effect. Both providers compute the same
//! functions, so the choice between them is no part of the format.

#[cfg(feature = "fips")]
mod aws_lc;
#[cfg(not(feature = "fips"))]
mod builtin;
#[cfg(test)]
mod tests;

use std::num::NonZeroU32;

use zeroize::Zeroizing;

use super::aead::Aead;
use crate::format::Cipher;

/// The provider of this build.
#[cfg(feature = "fips")]
pub(super) type Chosen = aws_lc::AwsLc;
/// The provider of this build.
#[cfg(not(feature = "fips"))]
pub(super) type Chosen = builtin::Builtin;

pub(super) type KeyBytes = Zeroizing<[u8; 32]>;

/// The approved services. SHA-256 is the hash of them all.
pub(super) trait Provider {
    /// An HMAC key that is ready for use. It holds no secret outside its own bytes.
    type HmacKey: Send + Sync;

    fn describe() -> CryptoProvider;

    /// Nothing can safely go on without randomness, so a failure panics.
    fn fill_random(bytes: &mut [u8]);

    /// Neither `salt` nor the concatenation of `info` may be empty.
    fn hkdf(salt: &[u8], input: &[u8], info: &[&[u8]]) -> KeyBytes;

    /// The passphrase must have at least 14 bytes, and the salt at least 16.
    fn pbkdf2(passphrase: &[u8], salt: &[u8], iterations: NonZeroU32) -> KeyBytes;

    fn hmac_key(key: &[u8; 32]) -> Self::HmacKey;

    fn hmac(key: &Self::HmacKey, message: &[u8]) -> [u8; 32];

    /// `cipher` is GCM with a key of 128 or 256 bits.
    fn gcm(cipher: Cipher, key: &[u8; 32]) -> Aead;
}

/// What does the cryptography of `fips=on` datasets.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CryptoProvider {
    /// Its name. A module gives its own, with its version.
    pub name: String,
    /// The number of the module's FIPS 140-3 certificate, if it has one.
    pub certificate: Option<u32>,
}

impl CryptoProvider {
    /// The provider of this build: AWS-LC's FIPS module with the `fips` feature, and else Rust crates.
    pub fn current() -> Self {
        Chosen::describe()
    }
}
