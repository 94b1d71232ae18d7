//! The AES key schedule (FIPS 197, section 5.2), and AES on a single block.
//!
//! The `aes` crate keeps its round keys private, so the kernels need their own.

#![expect(unsafe_code, reason = "SIMD intrinsics")]

use super::arch::Narrow;
use super::vector::{Job, Vector};
use super::{Block, Isa};
use crate::crypto::locked::Locked;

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
        for index in key_words..4 * (rounds + 1) {
            let mut word = u32::from_le_bytes(words[index - 1]);
            if index % key_words == 0 {
                word = isa.sub_word(word.rotate_right(8)) ^ ROUND_CONSTANTS[index / key_words - 1];
            } else if key_words == 8 && index % key_words == 4 {
                word = isa.sub_word(word);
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

    pub(super) fn encrypt(&self, mut block: Block) -> Block {
        // SAFETY: this job has no conditions of its own.
        unsafe { self.isa.run(self, Encrypt(&mut block)) };
        block
    }
}

/// Does the rest of AES after [`Vector::first_key`], with no loop. It calls the macro `$apply` with each
/// further method of [`Vector`] and its key, so that a kernel can take several states through it side by side.
macro_rules! later_rounds {
    ($vector:ty, $keys:ident, $rounds:ident, $apply:ident) => {
        later_rounds!($vector, $keys, $apply, middle_key[1, 2, 3, 4, 5, 6, 7, 8]);
        if $rounds > 10 {
            later_rounds!($vector, $keys, $apply, middle_key[9, 10]);
        }
        if $rounds > 12 {
            later_rounds!($vector, $keys, $apply, middle_key[11, 12]);
        }
        later_rounds!($vector, $keys, $apply, penultimate_key[$rounds - 1]);
        later_rounds!($vector, $keys, $apply, last_key[$rounds]);
    };
    ($vector:ty, $keys:ident, $apply:ident, $method:ident[$($round:expr),*]) => {$(
        let key = <$vector>::splat(&$keys[$round]);
        $apply!($method, key);
    )*};
}
pub(super) use later_rounds;

struct Encrypt<'a>(&'a mut Block);

impl Job for Encrypt<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self, keys: &RoundKeys) {
        let (keys, rounds) = keys.schedule();
        // SAFETY: the features of any vector include those of the narrow one, which holds one block.
        unsafe {
            let mut state = Narrow::splat(self.0).first_key(Narrow::splat(&keys[0]));
            macro_rules! apply {
                ($method:ident, $key:ident) => {
                    state = state.$method($key)
                };
            }
            later_rounds!(Narrow, keys, rounds, apply);
            state.store(self.0);
        }
    }
}
