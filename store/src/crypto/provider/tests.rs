//! Answers that either provider must give. They were computed with Python's `hashlib` and `cryptography`.

use super::{Chosen, Provider};
use crate::crypto::aead::Message;
use crate::crypto::keys::NO_SALT;
use crate::format::Cipher;

fn hex(text: &str) -> Vec<u8> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap()).collect()
}

#[test]
fn keys_and_macs_are_those_of_another_implementation() {
    assert_eq!(
        Chosen::hkdf(NO_SALT, &[7; 32], &[b"cenote ", b"names"])[..],
        hex("daaa8c2e3852fdc60dfd93862dea3e5708041931c5ca47f653ca93a6f64d7d24")
    );
    assert_eq!(
        Chosen::pbkdf2(b"fourteen bytes", &[1; 32], 1000.try_into().unwrap())[..],
        hex("c814032da6791d8e3b6b84cf3584d908383838a918c423057999faa6b374d359")
    );
    assert_eq!(
        Chosen::hmac(&Chosen::hmac_key(&[2; 32]), b"message")[..],
        hex("7cd49440e192378b8d2584050da18f30246ebf39a762f56a708ee8a7cc03f9b4")
    );
}

#[test]
fn gcm_opens_what_another_implementation_sealed_and_seals_under_new_nonces() {
    for (cipher, sealed) in [
        (Cipher::Aes128Gcm, "92607e3045d74b9efa095ecb77253d8e6f89d1a1d744"),
        (Cipher::Aes256Gcm, "334272a1c8fa44aee62f5c22cdffcc8e5f9d36ca5d3e"),
    ] {
        let (aead, mut sealed) = (Chosen::gcm(cipher, &[3; 32]), hex(sealed));
        let (data, &mut tag) = sealed.split_last_chunk_mut().unwrap();
        let mut batch = [Message { nonce: [4; 12], aad: b"shape", data, tag }];
        let mut nonces = Vec::new();
        for _ in 0..3 {
            assert!(
                aead.open(&mut batch)[0] && batch[0].data == b"sealed" && !nonces.contains(&batch[0].nonce)
            );
            nonces.push(batch[0].nonce);
            aead.seal_afresh(&mut batch);
        }
        batch[0].aad = b"other";
        assert!(!aead.open(&mut batch)[0] && batch[0].data == [0; 6]);
    }
}
