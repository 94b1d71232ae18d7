//! GHASH's multiplication, with no branch or table index that depends on a secret.
//!
//! It is computed as RFC 8452, appendix A, says: on byte-reversed blocks GHASH is POLYVAL, under
//! a key that is multiplied by x. POLYVAL's product of a and b is a * b / x^128, modulo
//! x^128 + x^127 + x^126 + x^121 + 1.

#![expect(unsafe_code, reason = "SIMD intrinsics")]

use crate::crypto::aead::simd::Block;
use crate::crypto::aead::simd::arch::Narrow;
use crate::crypto::aead::simd::keys::RoundKeys;
use crate::crypto::aead::simd::vector::{Job, MAX_SLOTS, Vector};
use crate::crypto::locked::Locked;

/// The most vectors that share one reduction.
pub(super) const STRIDE_VECTORS: usize = 8;
const POWERS: usize = STRIDE_VECTORS * MAX_SLOTS;

/// The modulus, less x^128.
const MODULUS: u128 = 0xC2 << 120 | 1;
/// The high half of that, as the low half of a block.
const MODULUS_HIGH: Block = (MODULUS >> 64).to_le_bytes();

/// Powers of the key, which let a run of blocks be multiplied side by side.
#[repr(C, align(64))]
pub(super) struct HashKey {
    /// The highest is first, and the key itself is last.
    powers: [Block; POWERS],
    /// The exclusive or of each power's halves, for Karatsuba's middle product.
    folded: [Block; POWERS],
}

impl HashKey {
    pub(super) fn new(keys: &RoundKeys) -> Locked<Self> {
        let mut key = Locked::new(Self { powers: [[0; 16]; POWERS], folded: [[0; 16]; POWERS] });
        let reversed = u128::from_be_bytes(keys.encrypt([0; 16]));
        let carry_mask = std::hint::black_box((reversed >> 127).wrapping_neg());
        key.powers[POWERS - 1] = (reversed << 1 ^ carry_mask & MODULUS).to_le_bytes();
        // SAFETY: this job has no conditions of its own.
        unsafe { keys.isa().run(keys, Expand(&mut key)) };
        key
    }
}

/// Computes the rest of a [`HashKey`] from its last power.
struct Expand<'a>(&'a mut HashKey);

impl Job for Expand<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self, _: &RoundKeys) {
        // SAFETY: the features of any vector include those of the narrow one, which holds one block.
        unsafe {
            let mut power = Narrow::load(&self.0.powers[POWERS - 1]);
            for index in (0..POWERS).rev() {
                power.store(&mut self.0.powers[index]);
                power.xor(power.swap_halves()).store(&mut self.0.folded[index]);
                let mut product = Products::new();
                product.add(power, self.0, 1);
                power = product.reduce();
            }
        }
    }
}

/// A sum of products in each slot, as the three terms of Karatsuba's method.
///
/// # Safety
///
/// Every method needs the CPU features of `V`.
pub(super) struct Products<V> {
    low: V,
    middle: V,
    high: V,
}

impl<V: Vector> Products<V> {
    #[inline(always)]
    pub(super) unsafe fn new() -> Self {
        // SAFETY: the caller vouches for the features.
        let zero = unsafe { V::splat(&[0; 16]) };
        Self { low: zero, middle: zero, high: zero }
    }

    /// Adds the first slot of `blocks` times the key to the `power`, the second times the next lower power, and so on.
    #[inline(always)]
    pub(super) unsafe fn add(&mut self, blocks: V, key: &HashKey, power: usize) {
        assert!((V::SLOTS..=POWERS).contains(&power));
        // SAFETY: the caller vouches for the features, and each table has `power` blocks from here on.
        unsafe {
            let powers = V::load(key.powers.as_ptr().wrapping_add(POWERS - power));
            let folded = V::load(key.folded.as_ptr().wrapping_add(POWERS - power));
            self.low = self.low.xor(blocks.multiply_low(powers));
            self.high = self.high.xor(blocks.multiply_high(powers));
            self.middle = self.middle.xor(blocks.xor(blocks.swap_halves()).multiply_low(folded));
        }
    }

    /// The sum over all slots as one field element, in the first slot.
    #[inline(always)]
    pub(super) unsafe fn reduce(self) -> V {
        // SAFETY: the caller vouches for the features.
        unsafe {
            // Montgomery's reduction: each step divides the lowest term by x^64, and adds it to the next.
            let modulus = V::splat(&MODULUS_HIGH);
            let middle = self.middle.xor(self.low).xor(self.high);
            let middle = middle.xor(self.low.swap_halves()).xor(self.low.multiply_low(modulus));
            self.high.xor(middle.swap_halves()).xor(middle.multiply_low(modulus)).sum_slots()
        }
    }
}
