//! The provider of the validated build: AWS-LC's FIPS module.
//!
//! The module also performs services that are not approved, such as GCM under a caller's nonce, and
//! tells the two kinds apart only by its *service indicator*. Every call here reads that indicator,
//! and panics rather than return the result of a service that was not approved.

#![expect(unsafe_code, reason = "aws-lc-rs wraps neither the service indicator nor the version")]

use std::ffi::CStr;
use std::num::NonZeroU32;

use aws_lc_rs::aead::{AES_128_GCM, AES_256_GCM, Aad, LessSafeKey, Nonce, RandomizedNonceKey, UnboundKey};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::{hkdf, hmac, pbkdf2, rand};

use super::{CryptoProvider, KeyBytes, Provider};
use crate::crypto::aead::{Aead, Engine, Message};
use crate::crypto::audit::{self, Use};
use crate::format::Cipher;

/// The one version that the certificate names. `Cargo.toml` pins the crate that holds its source.
const VALIDATED_VERSION: &str = "AWS-LC FIPS 3.1.0";
const CERTIFICATE: u32 = 5314;

/// Runs a service of the module. Only one that succeeds moves the indicator.
fn approved<T>(
    service: &'static str,
    call: impl FnOnce() -> Result<T, Unspecified>,
) -> Result<T, Unspecified> {
    // SAFETY: it takes no argument, and reads a counter of this thread.
    let before = unsafe { aws_lc_fips_sys::FIPS_service_indicator_before_call() };
    let outcome = call()?;
    // SAFETY: as above.
    let after = unsafe { aws_lc_fips_sys::FIPS_service_indicator_after_call() };
    assert!(after != before, "the FIPS module did not approve this use of {service}");
    audit::note(Use::Indicated(service));
    Ok(outcome)
}

pub(in crate::crypto) struct AwsLc;

impl Provider for AwsLc {
    type HmacKey = hmac::Key;

    fn describe() -> CryptoProvider {
        // SAFETY: it returns a constant string that ends with a zero.
        let name = unsafe { CStr::from_ptr(aws_lc_fips_sys::awslc_version_string()) }.to_string_lossy();
        let is_validated = name == VALIDATED_VERSION && aws_lc_rs::try_fips_mode().is_ok();
        CryptoProvider { name: name.into(), certificate: is_validated.then_some(CERTIFICATE) }
    }

    fn fill_random(bytes: &mut [u8]) {
        // An empty request is no service, and leaves the indicator as it was.
        if !bytes.is_empty() {
            approved("DRBG", || rand::fill(bytes)).expect("the module supplies random bytes");
        }
    }

    fn hkdf(salt: &[u8], input: &[u8], info: &[&[u8]]) -> KeyBytes {
        let (mut key, secret) =
            (KeyBytes::default(), hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(input));
        // The crate puts off the extraction, so that both steps are one call of the module.
        approved("HKDF", || secret.expand(info, hkdf::HKDF_SHA256)?.fill(key.as_mut()))
            .expect("32 bytes is a valid HKDF length");
        key
    }

    fn pbkdf2(passphrase: &[u8], salt: &[u8], iterations: NonZeroU32) -> KeyBytes {
        let mut key = KeyBytes::default();
        let derive = || {
            pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, salt, passphrase, key.as_mut());
            Ok(())
        };
        approved("PBKDF2", derive).expect("PBKDF2 returns no error");
        key
    }

    fn hmac_key(key: &[u8; 32]) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, key)
    }

    fn hmac(key: &hmac::Key, message: &[u8]) -> [u8; 32] {
        let tag = approved("HMAC", || Ok(hmac::sign(key, message))).expect("HMAC returns no error");
        tag.as_ref().try_into().expect("SHA-256 has 32 bytes")
    }

    fn gcm(cipher: Cipher, key: &[u8; 32]) -> Aead {
        let algorithm = if cipher == Cipher::Aes128Gcm { &AES_128_GCM } else { &AES_256_GCM };
        let key = &key[..cipher.key_bytes()];
        let keyed = || {
            let opening = LessSafeKey::new(UnboundKey::new(algorithm, key)?);
            Ok::<_, Unspecified>(Gcm { sealing: RandomizedNonceKey::new(algorithm, key)?, opening })
        };
        Aead::with_engine(cipher, "aws-lc", Box::new(keyed().expect("the key has the cipher's length")))
    }
}

/// The round keys are in the module's memory, which it wipes when they are dropped.
struct Gcm {
    sealing: RandomizedNonceKey,
    /// The same key, in the only type that opens in place with a separate tag. It seals nothing.
    opening: LessSafeKey,
}

impl Engine for Gcm {
    fn makes_nonces(&self) -> bool {
        true
    }

    fn seal(&self, batch: &mut [Message<'_>]) {
        for message in batch {
            let seal = || self.sealing.seal_in_place_separate_tag(Aad::from(message.aad), message.data);
            let (nonce, tag) = approved("GCM seal", seal).expect("the length was checked");
            message.nonce = *nonce.as_ref();
            message.tag.copy_from_slice(tag.as_ref());
        }
    }

    fn open(&self, batch: &mut [Message<'_>]) -> Vec<bool> {
        let open = |Message { nonce, aad, data, tag }: &mut Message<'_>| {
            let (nonce, aad) = (Nonce::assume_unique_for_key(*nonce), Aad::from(*aad));
            approved("GCM open", || self.opening.open_in_place_separate_tag(nonce, aad, tag, data).map(drop))
                .is_ok()
        };
        batch.iter_mut().map(open).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_module_is_the_version_that_holds_the_certificate() {
        let expected = CryptoProvider { name: VALIDATED_VERSION.into(), certificate: Some(CERTIFICATE) };
        assert_eq!(AwsLc::describe(), expected);
    }

    #[test]
    #[should_panic(expected = "did not approve this use of GCM")]
    fn the_indicator_tells_of_a_nonce_from_outside_the_module() {
        let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &[1; 32]).unwrap());
        let nonce = Nonce::assume_unique_for_key([2; 12]);
        let _ = approved("GCM", || key.seal_in_place_separate_tag(nonce, Aad::empty(), &mut [3; 16]));
    }

    #[test]
    #[should_panic(expected = "did not approve this use of PBKDF2")]
    fn the_indicator_tells_of_a_short_passphrase() {
        AwsLc::pbkdf2(b"thirteen byte", &[1; 32], NonZeroU32::new(1000).unwrap());
    }
}
