//! AES-GCM (NIST SP 800-38D), one message at a time.
//!
//! This file is the mode: counters, padding and tags. Runs of whole blocks go to [`kernel`].

mod ghash;
mod kernel;

use self::ghash::HashKey;
use self::kernel::State;
use super::keys::RoundKeys;
use super::text::{Absorb, Open, Seal, Text};
use super::{Block, Isa, is_same_tag, xor};
use crate::crypto::aead::{Engine, Message};
use crate::crypto::locked::Locked;

/// The count whose keystream masks the tag. Those of the data follow it.
const TAG_COUNT: u32 = 1;

pub(in crate::crypto) struct Gcm {
    keys: RoundKeys,
    hash_key: Locked<HashKey>,
}

impl Gcm {
    pub(in crate::crypto) fn new(isa: Isa, key: &[u8]) -> Self {
        let keys = RoundKeys::new(isa, key);
        Self { hash_key: HashKey::new(&keys), keys }
    }

    /// A message's state just before its first block of data.
    fn begin(&self, message: &Message<'_>) -> State {
        let mut state = State::new(counter_block(&message.nonce, TAG_COUNT + 1));
        let (blocks, tail) = message.aad.as_chunks();
        self.advance(&mut state, Absorb(blocks));
        self.absorb(&mut state, tail);
        state
    }

    fn advance(&self, state: &mut State, text: impl Text) {
        kernel::advance(&self.keys, &self.hash_key, state, text);
    }

    /// Adds up to one block to the hash, padded with zeros. No bytes make no block.
    fn absorb(&self, state: &mut State, bytes: &[u8]) {
        if !bytes.is_empty() {
            let mut block = [0; 16];
            block[..bytes.len()].copy_from_slice(bytes);
            self.advance(state, Absorb(&[block]));
        }
    }

    /// Encrypts or decrypts the bytes after the last whole block.
    fn apply_keystream(&self, state: &State, tail: &mut [u8]) {
        if !tail.is_empty() {
            xor(tail, &self.keys.encrypt(state.counter()));
        }
    }

    fn tag(&self, mut state: State, message: &Message<'_>) -> Block {
        let bits = [message.aad.len(), message.data.len()].map(|bytes| (bytes as u64 * 8).to_be_bytes());
        self.absorb(&mut state, bits.as_flattened());
        let mut tag = self.keys.encrypt(counter_block(&message.nonce, TAG_COUNT));
        xor(&mut tag, &state.hash());
        tag
    }
}

impl Engine for Gcm {
    fn seal(&self, batch: &mut [Message<'_>]) {
        for message in batch {
            let mut state = self.begin(message);
            let (blocks, tail) = message.data.as_chunks_mut();
            self.advance(&mut state, Seal(blocks));
            self.apply_keystream(&state, tail);
            self.absorb(&mut state, tail);
            message.tag = self.tag(state, message);
        }
    }

    fn open(&self, batch: &mut [Message<'_>]) -> Vec<bool> {
        let open = |message: &mut Message<'_>| {
            let mut state = self.begin(message);
            let (blocks, tail) = message.data.as_chunks_mut();
            self.advance(&mut state, Open(blocks));
            self.absorb(&mut state, tail);
            self.apply_keystream(&state, tail);
            is_same_tag(self.tag(state, message), message.tag)
        };
        batch.iter_mut().map(open).collect()
    }
}

fn counter_block(nonce: &[u8; 12], count: u32) -> Block {
    let mut block = u128::from(count).to_be_bytes();
    block[..12].copy_from_slice(nonce);
    block
}
