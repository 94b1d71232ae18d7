//! Checking, and with a bucket key sealing, the objects in a bucket.
//!
//! An object is cut into chunks, each with a tag, so that a part of it can be read alone. Every object
//! has a key of its own, derived from its random salt, and a chunk's number is its associated data.
//! Its nonce is random and stored, because a FIPS module approves GCM only under nonces of its own.

use super::aead::{Aead, Message};
use super::keys::NO_SALT;
use super::provider::{Chosen, Provider};
use super::{MasterKey, Secret};
use crate::Result;
use crate::format::bucket::{CHUNK_BYTES, STORED_CHUNK_BYTES, TAG_BYTES};
use crate::format::slot::KeyFormat;
use crate::format::{Cipher, Mode};

/// The bucket key, if a pool has one.
pub(crate) struct ObjectSeal(Option<MasterKey>);

/// Protects the chunks of one object.
pub(crate) enum Chunks {
    Checked { seed: u64 },
    Sealed(Aead),
}

impl ObjectSeal {
    pub(crate) const PLAIN: Self = Self(None);

    pub(crate) fn keyed(secret: &Secret) -> Result<Self> {
        let material = secret.material(KeyFormat::Raw, Mode::Standard)?;
        let key = MasterKey::from_bytes(&Chosen::hkdf(NO_SALT, &material, &[b"cenote bucket"]));
        Ok(Self(Some(key)))
    }

    pub(crate) fn is_keyed(&self) -> bool {
        self.0.is_some()
    }

    /// `name` is the object's key beneath the pool's prefix, so no object can pass for another.
    pub(crate) fn object(&self, name: &str, salt: &[u8; 16]) -> Chunks {
        let Some(key) = &self.0 else {
            return Chunks::Checked { seed: u128::from_le_bytes(*salt) as u64 };
        };
        Chunks::Sealed(Chosen::gcm(
            Cipher::Aes256Gcm,
            &Chosen::hkdf(salt, &*key.0, &[b"cenote object ", name.as_bytes()]),
        ))
    }
}

/// `contents`, cut into chunks that are ready to be sealed.
pub(crate) fn with_room_for_tags(contents: &[u8]) -> Vec<u8> {
    contents.chunks(CHUNK_BYTES).flat_map(|chunk| [chunk, &[0; TAG_BYTES]]).collect::<Vec<_>>().concat()
}

/// A chunk's tag is GCM's and then the nonce, or else a checksum and then zeros.
fn join(check: [u8; 16], nonce: [u8; 12]) -> [u8; TAG_BYTES] {
    *[&check[..], &nonce].concat().first_chunk().expect("those two fill a tag")
}

fn message<'a>(number: &'a [u8; 8], data: &'a mut [u8], tag: &[u8; TAG_BYTES]) -> Message<'a> {
    let (tag, nonce) = tag.first_chunk().zip(tag.last_chunk()).expect("a tag holds both");
    Message { nonce: *nonce, aad: number, data, tag: *tag }
}

fn checksum(seed: u64, number: u64, data: &[u8]) -> [u8; TAG_BYTES] {
    join(twox_hash::XxHash3_128::oneshot_with_seed(seed.wrapping_add(number), data).to_le_bytes(), [0; 12])
}

impl Chunks {
    /// Seals a whole object in place. It must have room for a tag after each chunk.
    pub(crate) fn seal(&self, stored: &mut [u8]) {
        for (chunk, number) in stored.chunks_mut(STORED_CHUNK_BYTES).zip(0u64..) {
            let (data, tag) = chunk.split_last_chunk_mut().expect("each chunk has room for its tag");
            *tag = match self {
                Self::Checked { seed } => checksum(*seed, number, data),
                Self::Sealed(aead) => {
                    let number = number.to_le_bytes();
                    let mut batch = [message(&number, data, tag)];
                    aead.seal_afresh(&mut batch);
                    join(batch[0].tag, batch[0].nonce)
                }
            };
        }
    }

    /// Opens stored chunks in place, from the one numbered `first` on, and says which are good.
    pub(crate) fn open(&self, first: u64, stored: &mut [u8]) -> Vec<bool> {
        let open = |(chunk, number): (&mut [u8], u64)| {
            chunk.split_last_chunk_mut().is_some_and(|(data, tag)| match self {
                Self::Checked { seed } => *tag == checksum(*seed, number, data),
                Self::Sealed(aead) => aead.open(&mut [message(&number.to_le_bytes(), data, tag)])[0],
            })
        };
        stored.chunks_mut(STORED_CHUNK_BYTES).zip(first..).map(open).collect()
    }

    /// The stored form of `contents`.
    pub(crate) fn seal_whole(&self, contents: &[u8]) -> Vec<u8> {
        let mut stored = with_room_for_tags(contents);
        self.seal(&mut stored);
        stored
    }

    /// The contents of an object, if all its chunks are good. Whole chunks may have been cut off its end.
    pub(crate) fn open_whole(&self, mut stored: Vec<u8>) -> Option<Vec<u8>> {
        (!self.open(0, &mut stored).contains(&false)).then(|| {
            let chunks = stored.chunks(STORED_CHUNK_BYTES);
            chunks.map(|chunk| &chunk[..chunk.len() - TAG_BYTES]).collect::<Vec<_>>().concat()
        })
    }
}
