//! GCM's inner loop, written once for every vector width.
//!
//! A vector holds consecutive blocks of one message. A *stride* encrypts several vectors of counters side by
//! side, and hashes their ciphertext with one reduction. The next stride's AES does not wait for that hash.

#![expect(unsafe_code, reason = "SIMD intrinsics")]

use super::ghash::{HashKey, Products, STRIDE_VECTORS};
use crate::crypto::aead::simd::Block;
use crate::crypto::aead::simd::arch::Narrow;
use crate::crypto::aead::simd::keys::{RoundKeys, later_rounds};
use crate::crypto::aead::simd::text::Text;
use crate::crypto::aead::simd::vector::{Job, MAX_SLOTS, REVERSED, Vector, unrolled};

/// What each slot adds to the counter.
const SLOT_NUMBERS: [Block; MAX_SLOTS] =
    [0u128.to_le_bytes(), 1u128.to_le_bytes(), 2u128.to_le_bytes(), 3u128.to_le_bytes()];

/// A message's state between blocks. Each field is a vector, byte-reversed, whose first slot counts.
pub(super) struct State {
    /// Its other slots are zero.
    hash: [Block; MAX_SLOTS],
    /// For the next block of data.
    counter: [Block; MAX_SLOTS],
}

impl State {
    pub(super) fn new(counter: Block) -> Self {
        Self { hash: [[0; 16]; MAX_SLOTS], counter: [reversed(counter); MAX_SLOTS] }
    }

    pub(super) fn hash(&self) -> Block {
        reversed(self.hash[0])
    }

    pub(super) fn counter(&self) -> Block {
        reversed(self.counter[0])
    }
}

fn reversed(block: Block) -> Block {
    u128::from_be_bytes(block).to_le_bytes()
}

/// Takes `state` through all of `text`.
pub(super) fn advance(keys: &RoundKeys, hash_key: &HashKey, state: &mut State, text: impl Text) {
    // SAFETY: the run starts with none of its blocks done.
    unsafe { keys.isa().run(keys, Run { hash_key, state, text, blocks_done: 0 }) }
}

/// A message's progress through one run of blocks. `blocks_done` must not be more than the text holds.
struct Run<'a, T> {
    hash_key: &'a HashKey,
    state: &'a mut State,
    text: T,
    blocks_done: usize,
}

impl<T: Text> Job for Run<'_, T> {
    #[inline(always)]
    unsafe fn run<V: Vector>(mut self, keys: &RoundKeys) {
        // SAFETY: the caller vouches for the features of `V`, which include those of the narrow vector.
        unsafe {
            self.strides::<V, STRIDE_VECTORS>(keys);
            if V::SLOTS > 1 {
                self.strides::<V, 1>(keys);
            }
            self.strides::<Narrow, 1>(keys);
        }
    }
}

impl<T: Text> Run<'_, T> {
    /// Does as many strides of `N` vectors as the text has left.
    ///
    /// # Safety
    ///
    /// The CPU must have the features of `V`.
    #[inline(always)]
    unsafe fn strides<V: Vector, const N: usize>(&mut self, keys: &RoundKeys) {
        let (text, (keys, rounds)) = (self.text.blocks(), keys.schedule());
        // SAFETY: the caller vouches for the features. Each stride lies within the text, which is
        // written only if `T` grants it, and the state has room for any vector.
        unsafe {
            let (reverse, step) = (V::splat(&REVERSED), V::splat(&(V::SLOTS as u128).to_le_bytes()));
            let mut hash = V::load(self.state.hash.as_ptr());
            let mut counter = V::splat(&self.state.counter[0]).add(V::load(SLOT_NUMBERS.as_ptr()));
            while text.len() - self.blocks_done >= N * V::SLOTS {
                let mut keystream = [counter; N];
                if T::APPLIES_KEYSTREAM {
                    let key = V::splat(&keys[0]);
                    unrolled!(v in 0, N, {
                        keystream[v] = counter.shuffle(reverse).first_key(key);
                        counter = counter.add(step);
                    });
                    macro_rules! apply {
                        ($method:ident, $key:ident) => {
                            unrolled!(v in 0, N, { keystream[v] = keystream[v].$method($key) })
                        };
                    }
                    later_rounds!(V, keys, rounds, apply);
                }
                let mut products = Products::new();
                unrolled!(v in 0, N, {
                    let blocks = text.cast::<Block>().wrapping_add(self.blocks_done + v * V::SLOTS);
                    let mut hashed = V::load(blocks);
                    if T::APPLIES_KEYSTREAM {
                        let output = hashed.xor(keystream[v]);
                        output.store(blocks);
                        if !T::IS_CIPHERTEXT {
                            hashed = output;
                        }
                    }
                    hashed = hashed.shuffle(reverse);
                    if v == 0 {
                        hashed = hashed.xor(hash);
                    }
                    products.add(hashed, self.hash_key, (N - v) * V::SLOTS);
                });
                hash = products.reduce();
                self.blocks_done += N * V::SLOTS;
            }
            hash.store(self.state.hash.as_mut_ptr());
            counter.store(self.state.counter.as_mut_ptr());
        }
    }
}
