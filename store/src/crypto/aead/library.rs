//! The kernels that other crates provide. They take one message at a time.

use aes::{Aes128, Aes192, Aes256};
use aes_gcm::AesGcm;
use ccm::consts::{U12, U16};
use ccm::{AeadInOut, Ccm, KeyInit};
use ring::aead::{AES_128_GCM, AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

use super::{Engine, Message};
use crate::crypto::locked::Locked;
use crate::format::Cipher;

pub(super) fn portable(cipher: Cipher, key: &[u8]) -> Box<dyn Engine> {
    match cipher {
        Cipher::Aes128Ccm => Portable::<Ccm<Aes128, U16, U12>>::boxed(key),
        Cipher::Aes192Ccm => Portable::<Ccm<Aes192, U16, U12>>::boxed(key),
        Cipher::Aes256Ccm => Portable::<Ccm<Aes256, U16, U12>>::boxed(key),
        Cipher::Aes128Gcm => Portable::<AesGcm<Aes128, U12>>::boxed(key),
        Cipher::Aes192Gcm => Portable::<AesGcm<Aes192, U12>>::boxed(key),
        Cipher::Aes256Gcm => Portable::<AesGcm<Aes256, U12>>::boxed(key),
    }
}

struct Portable<A>(A);

impl<A: KeyInit> Portable<A> {
    fn boxed(key: &[u8]) -> Box<Locked<Self>> {
        Box::new(Locked::new(Self(A::new_from_slice(key).expect("the key has the suite's length"))))
    }
}

impl<A: AeadInOut<NonceSize = U12, TagSize = U16> + Send + Sync> Engine for Portable<A> {
    fn seal(&self, batch: &mut [Message<'_>]) {
        for Message { nonce, aad, data, tag } in batch {
            *tag = self
                .0
                .encrypt_inout_detached(&(*nonce).into(), aad, (&mut **data).into())
                .expect("the length was checked")
                .into();
        }
    }

    fn open(&self, batch: &mut [Message<'_>]) -> Vec<bool> {
        let open = |message: &mut Message<'_>| {
            let (nonce, tag) = (message.nonce.into(), message.tag.into());
            self.0.decrypt_inout_detached(&nonce, message.aad, message.data.into(), &tag).is_ok()
        };
        batch.iter_mut().map(open).collect()
    }
}

/// `key` has 16 or 32 bytes: `ring` has no AES-192.
pub(super) fn ring_gcm(key: &[u8]) -> Box<dyn Engine> {
    let algorithm = if key.len() == 16 { &AES_128_GCM } else { &AES_256_GCM };
    let key = UnboundKey::new(algorithm, key).expect("the key has the suite's length");
    Box::new(Locked::new(RingGcm(LessSafeKey::new(key))))
}

struct RingGcm(LessSafeKey);

impl Engine for RingGcm {
    fn seal(&self, batch: &mut [Message<'_>]) {
        for message in batch {
            let nonce = Nonce::assume_unique_for_key(message.nonce);
            let tag = self
                .0
                .seal_in_place_separate_tag(nonce, Aad::from(message.aad), message.data)
                .expect("the length was checked");
            message.tag.copy_from_slice(tag.as_ref());
        }
    }

    fn open(&self, batch: &mut [Message<'_>]) -> Vec<bool> {
        let open = |message: &mut Message<'_>| {
            let nonce = Nonce::assume_unique_for_key(message.nonce);
            let (aad, tag) = (Aad::from(message.aad), message.tag.into());
            self.0.open_in_place_separate_tag(nonce, aad, tag, message.data, 0..).is_ok()
        };
        batch.iter_mut().map(open).collect()
    }
}
