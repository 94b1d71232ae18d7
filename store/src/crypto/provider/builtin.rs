//! The default provider: the approved algorithms from crates that hold no certificate.

use std::num::NonZeroU32;

use hkdf::Hkdf;
use ring::{hmac, pbkdf2};
use sha2::Sha256;

use super::{CryptoProvider, KeyBytes, Provider};
use crate::crypto::aead::{Aead, Kernel};
use crate::format::Cipher;

pub(in crate::crypto) struct Builtin;

impl Provider for Builtin {
    type HmacKey = hmac::Key;

    fn describe() -> CryptoProvider {
        CryptoProvider { name: "ring and RustCrypto".into(), certificate: None }
    }

    fn fill_random(bytes: &mut [u8]) {
        getrandom::fill(bytes).expect("the operating system supplies random bytes");
    }

    fn hkdf(salt: &[u8], input: &[u8], info: &[&[u8]]) -> KeyBytes {
        let mut key = KeyBytes::default();
        Hkdf::<Sha256>::new(Some(salt), input)
            .expand_multi_info(info, key.as_mut())
            .expect("32 bytes is a valid HKDF length");
        key
    }

    fn pbkdf2(passphrase: &[u8], salt: &[u8], iterations: NonZeroU32) -> KeyBytes {
        let mut key = KeyBytes::default();
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, salt, passphrase, key.as_mut());
        key
    }

    fn hmac_key(key: &[u8; 32]) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, key)
    }

    fn hmac(key: &hmac::Key, message: &[u8]) -> [u8; 32] {
        hmac::sign(key, message).as_ref().try_into().expect("SHA-256 has 32 bytes")
    }

    fn gcm(cipher: Cipher, key: &[u8; 32]) -> Aead {
        Aead::with_kernel(cipher, key, Kernel::best(cipher))
    }
}
