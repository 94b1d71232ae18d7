//! CCM's inner loop, written once for every vector width and lane count.
//!
//! A lane is one message, held in one 128-bit slot of a vector. A step advances every
//! lane by a block: it encrypts the MAC state and, round for round beside it, the
//! counter of the *next* block. With the keystream a block ahead, opening has its
//! plaintext as early as sealing does, and both are the same loop.

#![expect(unsafe_code, reason = "SIMD intrinsics over several buffers at once")]

use std::arch::x86_64::{__m128i, __m256i, __m512i};
use std::mem::offset_of;
use std::ptr;

use super::Block;
use super::isa::{Isa, Width};
use super::keys::RoundKeys;
use super::vector::Vector;
use crate::crypto::aead::BATCH_RECORDS;

const MAX_VECTORS: usize = 8;

/// The vectors whose rounds are interleaved. Their MAC states and counters take eight
/// registers, which leaves room for the rest where there are only sixteen.
const GROUP_VECTORS: usize = 4;

const ONE: Block = 1u128.to_le_bytes();
const REVERSED: Block = [15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0];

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

/// Associated data: it only feeds the MAC.
pub(super) struct Absorb<'a>(pub &'a [Block]);
/// Plaintext, to be replaced by ciphertext.
pub(super) struct Seal<'a>(pub &'a mut [Block]);
/// Ciphertext, to be replaced by plaintext.
pub(super) struct Open<'a>(pub &'a mut [Block]);

/// A run of whole blocks, whose type says what is to be done with them.
///
/// # Safety
///
/// `blocks` must always return the same run, valid for reading, and also for writing
/// if `APPLIES_KEYSTREAM`.
pub(super) unsafe trait Text {
    const APPLIES_KEYSTREAM: bool;
    const IS_CIPHERTEXT: bool;

    fn blocks(&mut self) -> *mut [Block];
}

// SAFETY: a shared slice, which is only read.
unsafe impl Text for Absorb<'_> {
    const APPLIES_KEYSTREAM: bool = false;
    const IS_CIPHERTEXT: bool = false;

    fn blocks(&mut self) -> *mut [Block] {
        ptr::from_ref(self.0).cast_mut()
    }
}

// SAFETY: an exclusive slice.
unsafe impl Text for Seal<'_> {
    const APPLIES_KEYSTREAM: bool = true;
    const IS_CIPHERTEXT: bool = false;

    fn blocks(&mut self) -> *mut [Block] {
        self.0
    }
}

// SAFETY: an exclusive slice.
unsafe impl Text for Open<'_> {
    const APPLIES_KEYSTREAM: bool = true;
    const IS_CIPHERTEXT: bool = true;

    fn blocks(&mut self) -> *mut [Block] {
        self.0
    }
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
    match isa.width() {
        Width::Bits128 => MAX_VECTORS,
        Width::Bits256 | Width::Bits512 => BATCH_RECORDS,
    }
}

/// Advances every lane by `max_blocks`, or until the first of them ends.
pub(super) fn advance<T: Text>(keys: &RoundKeys, lanes: &mut [Lane<'_, T>], max_blocks: usize) {
    assert!((1..=max_lanes(keys.isa())).contains(&lanes.len()));
    let blocks = lanes.iter().map(Lane::blocks_left).fold(max_blocks, usize::min);
    let mut slots = Slots {
        text: [ptr::null_mut(); BATCH_RECORDS],
        chain: [ptr::null_mut(); BATCH_RECORDS],
        lanes: lanes.len(),
        blocks,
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
    // SAFETY: the `Isa` proves the features of its width. Every slot points into a lane
    // that is borrowed for this call and had at least `blocks` blocks left.
    unsafe {
        match keys.isa().width() {
            Width::Bits128 => steps_128::<T>(keys, &slots),
            Width::Bits256 => steps_256::<T>(keys, &slots),
            Width::Bits512 => steps_512::<T>(keys, &slots),
        }
    }
}

/// Where each slot reads and writes.
///
/// To be valid, each `text` has `blocks` blocks ahead of it with the access that its
/// [`Text`] grants, and each `chain` is a writable [`Chain`]. Slots past `lanes` repeat
/// the last lane: a vector is loaded whole before it is stored, so a repeated slot only
/// writes the same bytes again.
struct Slots {
    text: [*mut Block; BATCH_RECORDS],
    chain: [*mut Block; BATCH_RECORDS],
    lanes: usize,
    blocks: usize,
}

const MAC: usize = offset_of!(Chain, mac) / size_of::<Block>();
const KEYSTREAM: usize = offset_of!(Chain, keystream) / size_of::<Block>();
const COUNTER: usize = offset_of!(Chain, counter) / size_of::<Block>();

/// Compiles [`steps`] with the features of one width, for each number of vectors.
macro_rules! entry_point {
    ($name:ident, $vector:ty, $features:literal, [$($vectors:literal),*]) => {
        /// # Safety
        ///
        /// The CPU must have the enabled features, and `slots` must be valid for `T`.
        #[target_feature(enable = $features)]
        unsafe fn $name<T: Text>(keys: &RoundKeys, slots: &Slots) {
            match slots.lanes.div_ceil(<$vector>::SLOTS) {
                // SAFETY: the caller's promises are the callee's conditions.
                $($vectors => unsafe { steps::<$vector, T, $vectors>(keys, slots) },)*
                _ => unreachable!("more lanes than the kernel has"),
            }
        }
    };
}

entry_point!(steps_128, __m128i, "aes,ssse3", [1, 2, 3, 4, 5, 6, 7, 8]);
entry_point!(steps_256, __m256i, "aes,vaes,avx2", [1, 2, 3, 4, 5, 6, 7, 8]);
entry_point!(steps_512, __m512i, "aes,vaes,avx512f,avx512bw", [1, 2, 3, 4]);

/// A loop over a constant range below [`MAX_VECTORS`], unrolled at any optimisation
/// level. Arrays of vectors stay in registers only if every index is a constant.
macro_rules! unrolled {
    ($index:ident in $start:expr, $end:expr, $body:block) => {
        unrolled!($index in $start, $end, $body, [0, 1, 2, 3, 4, 5, 6, 7])
    };
    ($index:ident in $start:expr, $end:expr, $body:block, [$($value:literal),*]) => {$(
        if const { $value >= $start as isize && $value < $end as isize } {
            let $index: usize = $value;
            $body
        }
    )*};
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
unsafe fn steps<V: Vector, T: Text, const N: usize>(keys: &RoundKeys, slots: &Slots) {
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
    slots: &Slots,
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
                keystream[v] = counter[v].shuffle(V::splat(&REVERSED)).xor(key);
            }
            mac[v] = mac[v].xor(plain.xor(key));
        });
        macro_rules! rounds {
            ($($round:literal),*) => {$(
                let key = V::splat(&keys[$round]);
                group!(v, {
                    mac[v] = mac[v].round(key);
                    if T::APPLIES_KEYSTREAM {
                        keystream[v] = keystream[v].round(key);
                    }
                });
            )*};
        }
        rounds!(1, 2, 3, 4, 5, 6, 7, 8, 9);
        if rounds > 10 {
            rounds!(10, 11);
        }
        if rounds > 12 {
            rounds!(12, 13);
        }
        let key = V::splat(&keys[rounds]);
        group!(v, {
            mac[v] = mac[v].last_round(key);
            if T::APPLIES_KEYSTREAM {
                keystream[v] = keystream[v].last_round(key);
            }
        });
    }
}
