//! The AES key schedule (FIPS 197, section 5.2), and AES on a single block.
//!
//! The `aes` crate keeps its round keys private, so the kernel needs its own.

#![expect(unsafe_code, reason = "AES-NI intrinsics")]

use std::arch::x86_64::{__m128i, _mm_aeskeygenassist_si128, _mm_cvtsi128_si32, _mm_set1_epi32};

use crate::crypto::locked::Locked;

use super::vector::Vector;
use super::{Block, Isa};

const ROUND_CONSTANTS: [u32; 10] = [0x01, 0x02, 0x04, 0x08, 0x10, 0x20, 0x40, 0x80, 0x1B, 0x36];

pub(super) struct RoundKeys {
    keys: Locked<[Block; 15]>,
    rounds: usize,
    isa: Isa,
}

impl RoundKeys {
    pub(super) fn new(isa: Isa, key: &[u8]) -> Self {
        assert!(matches!(key.len(), 16 | 24 | 32));
        let key_words = key.len() / 4;
        let rounds = key_words + 6;
        let mut keys = Locked::new([[0; 16]; 15]);
        let bytes = keys.as_flattened_mut();
        bytes[..key.len()].copy_from_slice(key);
        let (words, _) = bytes.as_chunks_mut::<4>();
        // SAFETY: any `Isa` proves AES-NI.
        let substitute = |word| unsafe { sub_word(word) };
        for index in key_words..4 * (rounds + 1) {
            let mut word = u32::from_le_bytes(words[index - 1]);
            if index % key_words == 0 {
                word = substitute(word.rotate_right(8)) ^ ROUND_CONSTANTS[index / key_words - 1];
            } else if key_words == 8 && index % key_words == 4 {
                word = substitute(word);
            }
            words[index] = (word ^ u32::from_le_bytes(words[index - key_words])).to_le_bytes();
        }
        Self { keys, rounds, isa }
    }

    pub(super) fn isa(&self) -> Isa {
        self.isa
    }

    /// The keys by round, and the number of the last round: 10, 12 or 14.
    #[inline(always)]
    pub(super) fn schedule(&self) -> (&[Block; 15], usize) {
        (&self.keys, self.rounds)
    }

    pub(super) fn encrypt(&self, block: Block) -> Block {
        // SAFETY: any `Isa` proves AES-NI and SSSE3.
        unsafe { encrypt(self, block) }
    }
}

/// The S-box on each byte, with no table for the key to index.
#[target_feature(enable = "aes")]
fn sub_word(word: u32) -> u32 {
    _mm_cvtsi128_si32(_mm_aeskeygenassist_si128::<0>(_mm_set1_epi32(word as i32))) as u32
}

#[target_feature(enable = "aes,ssse3")]
fn encrypt(keys: &RoundKeys, mut block: Block) -> Block {
    let (keys, rounds) = keys.schedule();
    // SAFETY: this function enables the features of `__m128i`, whose one slot is stored
    // to a local block.
    unsafe {
        let mut state = __m128i::splat(&block).xor(__m128i::splat(&keys[0]));
        for key in &keys[1..rounds] {
            state = state.round(__m128i::splat(key));
        }
        state.last_round(__m128i::splat(&keys[rounds])).scatter(&[&raw mut block], 0);
    }
    block
}
