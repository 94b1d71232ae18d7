//! Published vectors, which tie the kernels and the oracle to the standards.

use super::{Record, assert_every_kernel_maps};
use crate::format::Cipher;

struct Vector {
    cipher: Cipher,
    key: &'static str,
    nonce: &'static str,
    aad: &'static str,
    plain: &'static str,
    sealed: &'static str,
    tag: &'static str,
}

impl Vector {
    fn check(&self) {
        let mut key = [0xEE; 32];
        key[..self.cipher.key_bytes()].copy_from_slice(&hex(self.key));
        let plain = Record {
            nonce: hex(self.nonce).try_into().unwrap(),
            aad: hex(self.aad),
            data: hex(self.plain),
            tag: [0; 16],
        };
        let sealed =
            Record { data: hex(self.sealed), tag: hex(self.tag).try_into().unwrap(), ..plain.clone() };
        assert_every_kernel_maps(self.cipher, &key, &[plain], &[sealed]);
    }
}

fn hex(text: &str) -> Vec<u8> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap()).collect()
}

/// From NIST's CAVP vectors for SP 800-38C, with a 12-byte nonce and a 16-byte tag.
#[test]
fn ccm_gives_the_cavp_answers() {
    let vectors = [
        Vector {
            cipher: Cipher::Aes128Ccm,
            key: "005e8f4d8e0cbf4e1ceeb5d87a275848",
            nonce: "0ec3ac452b547b9062aac8fa",
            aad: "2f1821aa57e5278ffd33c17d46615b77363149dbc98470413f6543a6b749f2ca",
            plain: "b6f345204526439daf84998f380dcfb4b4167c959c04ff65",
            sealed: "9575e16f35da3c88a19c26a7b762044f4d7bbbafeff05d75",
            tag: "4829e2a7752fa3a14890972884b511d8",
        },
        Vector {
            cipher: Cipher::Aes192Ccm,
            key: "d49b255aed8be1c02eb6d8ae2bac6dcd7901f1f61df3bbf5",
            nonce: "1af29e721c98e81fb6286370",
            aad: "64f8a0eee5487a4958a489ed35f1327e2096542c1bdb2134fb942ca91804c274",
            plain: "062eafb0cd09d26e65108c0f56fcc7a305f31c34e0f3a24c",
            sealed: "721344e2fd05d2ee50713531052d75e4071103ab0436f65f",
            tag: "0af2a663da51bac626c9f4128ba5ec0b",
        },
        Vector {
            cipher: Cipher::Aes256Ccm,
            key: "d6ff67379a2ead2ca87aa4f29536258f9fb9fc2e91b0ed18e7b9f5df332dd1dc",
            nonce: "2f1d0717a822e20c7cd28f0a",
            aad: "d50741d34c8564d92f396b97be782923ff3c855ea9757bde419f632c83997630",
            plain: "98626ffc6c44f13c964e7fcb7d16e988990d6d063d012d33",
            sealed: "50e22db70ac2bab6d6af7059c90d00fbf0fb52eee5eb650e",
            tag: "08aca7dec636170f481dcb9fefb85c05",
        },
    ];
    vectors.iter().for_each(Vector::check);
}

/// Test cases 4, 10 and 16 of McGrew and Viega's GCM specification.
#[test]
fn gcm_gives_the_specification_answers() {
    let vectors = [
        Vector {
            cipher: Cipher::Aes128Gcm,
            key: "feffe9928665731c6d6a8f9467308308",
            nonce: "cafebabefacedbaddecaf888",
            aad: "feedfacedeadbeeffeedfacedeadbeefabaddad2",
            plain: "d9313225f88406e5a55909c5aff5269a86a7a9531534f7da2e4c303d8a318a72\
                    1c3c0c95956809532fcf0e2449a6b525b16aedf5aa0de657ba637b39",
            sealed: "42831ec2217774244b7221b784d0d49ce3aa212f2c02a4e035c17e2329aca12e\
                    21d514b25466931c7d8f6a5aac84aa051ba30b396a0aac973d58e091",
            tag: "5bc94fbc3221a5db94fae95ae7121a47",
        },
        Vector {
            cipher: Cipher::Aes192Gcm,
            key: "feffe9928665731c6d6a8f9467308308feffe9928665731c",
            nonce: "cafebabefacedbaddecaf888",
            aad: "feedfacedeadbeeffeedfacedeadbeefabaddad2",
            plain: "d9313225f88406e5a55909c5aff5269a86a7a9531534f7da2e4c303d8a318a72\
                    1c3c0c95956809532fcf0e2449a6b525b16aedf5aa0de657ba637b39",
            sealed: "3980ca0b3c00e841eb06fac4872a2757859e1ceaa6efd984628593b40ca1e19c\
                    7d773d00c144c525ac619d18c84a3f4718e2448b2fe324d9ccda2710",
            tag: "2519498e80f1478f37ba55bd6d27618c",
        },
        Vector {
            cipher: Cipher::Aes256Gcm,
            key: "feffe9928665731c6d6a8f9467308308feffe9928665731c6d6a8f9467308308",
            nonce: "cafebabefacedbaddecaf888",
            aad: "feedfacedeadbeeffeedfacedeadbeefabaddad2",
            plain: "d9313225f88406e5a55909c5aff5269a86a7a9531534f7da2e4c303d8a318a72\
                    1c3c0c95956809532fcf0e2449a6b525b16aedf5aa0de657ba637b39",
            sealed: "522dc1f099567d07f47f37a32a84427d643a8cdcbfe5c0c97598a2bd2555d1aa\
                    8cb08e48590dbb3da7b08b1056828838c5f61e6393ba7a0abcc9f662",
            tag: "76fc6ece0f4e1768cddf8853bb2d551b",
        },
    ];
    vectors.iter().for_each(Vector::check);
}
