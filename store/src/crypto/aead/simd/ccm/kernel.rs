//! CCM's inner loop, written once for every vector width and lane count.
//!
//! A lane is one message, held in one 128-bit slot of a vector. A step advances every
//! lane by a block: it encrypts the MAC state and, round for round beside it, the
//! counter of the *next* block. With the keystream a block ahead, opening has its
//! plaintext as early as sealing does, and both are the same loop.

#![expect(unsafe_code, reason = "SIMD intrinsics over several buffers at once")]

use std::marker::PhantomData;
use std::mem::offset_of;
use std::ptr;

use crate::crypto::aead::BATCH_RECORDS;
use crate::crypto::aead::simd::keys::{RoundKeys, later_rounds};
use crate::crypto::aead::simd::text::Text;
use crate::crypto::aead::simd::vector::{Job, REVERSED, Vector, unrolled};
use crate::crypto::aead::simd::{Block, Isa};

const MAX_VECTORS: usize = 8;

/// The vectors whose rounds are interleaved. Their MAC states and counters take eight
/// registers, which leaves room for the rest where there are only sixteen.
const GROUP_VECTORS: usize = 4;

const ONE: Block = 1u128.to_le_bytes();

/// One message's state between blocks.
#[repr(C)]
pub(super) struct Chain {
    pub mac: Block,
    /// For the next block of data.
    pub keystream: Block,
    /// The counter block that gave `keystream`, byte-reversed so that a vector add steps
    /// it. The limit on data keeps the count inside its three bytes.
    pub counter: Block,
}

/// A message's progress through one run of blocks.
pub(super) struct Lane<'a, T> {
    chain: &'a mut Chain,
    text: T,
    /// Never more than the text holds.
    blocks_left: usize,
}

impl<'a, T: Text> Lane<'a, T> {
    pub(super) fn new(chain: &'a mut Chain, mut text: T) -> Self {
        let blocks_left = text.blocks().len();
        Self { chain, text, blocks_left }
    }

    pub(super) fn blocks_left(&self) -> usize {
        self.blocks_left
    }
}

pub(in crate::crypto) fn max_lanes(isa: Isa) -> usize {
    BATCH_RECORDS.min(MAX_VECTORS * isa.slots())
}

/// Advances every lane by `max_blocks`, or until the first of them ends.
pub(super) fn advance<T: Text>(keys: &RoundKeys, lanes: &mut [Lane<'_, T>], max_blocks: usize) {
    assert!((1..=max_lanes(keys.isa())).contains(&lanes.len()));
    let blocks = lanes.iter().map(Lane::blocks_left).fold(max_blocks, usize::min);
    let mut slots = Slots::<T> {
        text: [ptr::null_mut(); BATCH_RECORDS],
        chain: [ptr::null_mut(); BATCH_RECORDS],
        lanes: lanes.len(),
        blocks,
        kind: PhantomData,
    };
    for (slot, lane) in lanes.iter_mut().enumerate() {
        let text = lane.text.blocks();
        slots.text[slot] = text.cast::<Block>().wrapping_add(text.len() - lane.blocks_left);
        slots.chain[slot] = ptr::from_mut(lane.chain).cast();
        lane.blocks_left -= blocks;
    }
    for slot in lanes.len()..BATCH_RECORDS {
        slots.text[slot] = slots.text[slot - 1];
        slots.chain[slot] = slots.chain[slot - 1];
    }
    // SAFETY: every slot points into a lane that is borrowed for this call and had at
    // least `blocks` blocks left.
    unsafe { keys.isa().run(keys, &slots) }
}

/// Where each slot reads and writes.
///
/// To be valid, each `text` has `blocks` blocks ahead of it with the access that its
/// [`Text`] grants, and each `chain` is a writable [`Chain`]. Slots past `lanes` repeat
/// the last lane: a vector is loaded whole before it is stored, so a repeated slot only
/// writes the same bytes again.
struct Slots<T> {
    text: [*mut Block; BATCH_RECORDS],
    chain: [*mut Block; BATCH_RECORDS],
    lanes: usize,
    blocks: usize,
    kind: PhantomData<T>,
}

const MAC: usize = offset_of!(Chain, mac) / size_of::<Block>();
const KEYSTREAM: usize = offset_of!(Chain, keystream) / size_of::<Block>();
const COUNTER: usize = offset_of!(Chain, counter) / size_of::<Block>();

/// Takes the slots, which must be valid, through their blocks.
impl<T: Text> Job for &Slots<T> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self, keys: &RoundKeys) {
        macro_rules! by_vectors {
            ($($vectors:literal),*) => {
                match self.lanes.div_ceil(V::SLOTS) {
                    $($vectors if const { $vectors * V::SLOTS <= BATCH_RECORDS } => {
                        // SAFETY: the caller's promises are the callee's conditions.
                        unsafe { steps::<V, T, $vectors>(keys, self) }
                    })*
                    _ => unreachable!("more lanes than the kernel has"),
                }
            };
        }
        by_vectors!(1, 2, 3, 4, 5, 6, 7, 8);
    }
}

/// [`Chain`]s in registers.
struct Chains<V, const N: usize> {
    mac: [V; N],
    keystream: [V; N],
    counter: [V; N],
}

/// # Safety
///
/// The CPU must have the features of `V`, `slots` must be valid for `T`, and `N` must
/// be the fewest vectors that hold its lanes.
#[inline(always)]
unsafe fn steps<V: Vector, T: Text, const N: usize>(keys: &RoundKeys, slots: &Slots<T>) {
    // SAFETY: the caller vouches for the features and the chains, and every index is
    // below `slots.blocks`.
    unsafe {
        let unset = [V::splat(&ONE); N];
        let mut chains = Chains { mac: unset, keystream: unset, counter: unset };
        unrolled!(v in 0, N, {
            let chain = &slots.chain[v * V::SLOTS..];
            chains.mac[v] = V::gather(chain, MAC);
            chains.keystream[v] = V::gather(chain, KEYSTREAM);
            chains.counter[v] = V::gather(chain, COUNTER);
        });
        let keys = keys.schedule();
        let mut index = 0;
        while index < slots.blocks {
            step::<V, T, N, 0>(keys, &mut chains, slots, index);
            if N > GROUP_VECTORS {
                step::<V, T, N, GROUP_VECTORS>(keys, &mut chains, slots, index);
            }
            index += 1;
        }
        unrolled!(v in 0, N, {
            let chain = &slots.chain[v * V::SLOTS..];
            chains.mac[v].scatter(chain, MAC);
            chains.keystream[v].scatter(chain, KEYSTREAM);
            chains.counter[v].scatter(chain, COUNTER);
        });
    }
}

/// Takes the group of vectors that starts at `FIRST` through block `index`.
///
/// # Safety
///
/// As for [`steps`], and `index` must be below `slots.blocks`.
#[inline(always)]
unsafe fn step<V: Vector, T: Text, const N: usize, const FIRST: usize>(
    (keys, rounds): (&[Block; 15], usize),
    Chains { mac, keystream, counter }: &mut Chains<V, N>,
    slots: &Slots<T>,
    index: usize,
) {
    macro_rules! group {
        ($v:ident, $body:block) => {
            unrolled!($v in FIRST, if N < FIRST + GROUP_VECTORS { N } else { FIRST + GROUP_VECTORS }, $body)
        };
    }
    // SAFETY: the caller vouches for the features and for block `index` of every slot,
    // which is written only if `T` grants it.
    unsafe {
        let key = V::splat(&keys[0]);
        group!(v, {
            let text = &slots.text[v * V::SLOTS..];
            let mut plain = V::gather(text, index);
            if T::APPLIES_KEYSTREAM {
                let output = plain.xor(keystream[v]);
                output.scatter(text, index);
                if T::IS_CIPHERTEXT {
                    plain = output;
                }
                counter[v] = counter[v].add(V::splat(&ONE));
                keystream[v] = counter[v].shuffle(V::splat(&REVERSED)).first_key(key);
            }
            // The block joins the key, which does not wait for the MAC of the block before.
            mac[v] = mac[v].first_key(plain.xor(key));
        });
        macro_rules! apply {
            ($method:ident, $key:ident) => {
                group!(v, {
                    mac[v] = mac[v].$method($key);
                    if T::APPLIES_KEYSTREAM {
                        keystream[v] = keystream[v].$method($key);
                    }
                })
            };
        }
        later_rounds!(V, keys, rounds, apply);
    }
}
