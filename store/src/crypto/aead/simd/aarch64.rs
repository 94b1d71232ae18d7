//! The vector of ARMv8, and whether this CPU has the AES instructions for it.

#![expect(unsafe_code, reason = "SIMD intrinsics")]

use std::arch::aarch64::*;
use std::arch::is_aarch64_feature_detected;

use super::Block;
use super::keys::RoundKeys;
use super::vector::{Job, Vector, one_slot, operations};

/// The vector of one block, which is the only one here.
pub(super) type Narrow = uint8x16_t;

/// Proof that the CPU has AES and PMULL, which Rust's feature `aes` stands for together.
///
/// The kernels' safety rests on [`Isa::detect`] being the only way to get one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::crypto) struct Isa(());

impl Isa {
    pub(in crate::crypto) fn detect() -> impl Iterator<Item = Self> {
        // The kernels take the bytes of a block for little-endian elements.
        (cfg!(target_endian = "little") && is_aarch64_feature_detected!("aes"))
            .then_some(Self(()))
            .into_iter()
    }

    pub(in crate::crypto) fn name(self) -> &'static str {
        "armv8-aes"
    }

    /// The blocks in its vector.
    pub(super) fn slots(self) -> usize {
        Narrow::SLOTS
    }

    /// # Safety
    ///
    /// The job's own conditions must hold.
    #[target_feature(enable = "aes")]
    pub(super) unsafe fn run(self, keys: &RoundKeys, job: impl Job) {
        // SAFETY: `self` proves the vector's features, and the caller vouches for the job.
        unsafe { job.run::<Narrow>(keys) }
    }

    /// The S-box on each byte, with no table for the key to index.
    pub(super) fn sub_word(self, word: u32) -> u32 {
        // SAFETY: `self` proves the AES instructions.
        unsafe {
            // With the word in every column, the ShiftRows of AESE changes nothing.
            let state = vaeseq_u8(vreinterpretq_u8_u32(vdupq_n_u32(word)), vdupq_n_u8(0));
            vgetq_lane_u32::<0>(vreinterpretq_u32_u8(state))
        }
    }
}

impl Vector for uint8x16_t {
    one_slot!();

    operations! {
        xor(a, b) = veorq_u8(a, b);
        add(a, b) = vreinterpretq_u8_u32(vaddq_u32(vreinterpretq_u32_u8(a), vreinterpretq_u32_u8(b)));
        shuffle(a, order) = vqtbl1q_u8(a, order);
        swap_halves(a) = vextq_u8::<8>(a, a);
        // Most cores fuse an AESE with an AESMC that directly follows it.
        first_key(state, key) = vaesmcq_u8(vaeseq_u8(state, key));
        middle_key(state, key) = vaesmcq_u8(vaeseq_u8(state, key));
        penultimate_key(state, key) = vaeseq_u8(state, key);
        last_key(state, key) = veorq_u8(state, key);
        multiply_low(a, b) = vreinterpretq_u8_p128(vmull_p64(
            vgetq_lane_p64::<0>(vreinterpretq_p64_u8(a)),
            vgetq_lane_p64::<0>(vreinterpretq_p64_u8(b)),
        ));
        multiply_high(a, b) = vreinterpretq_u8_p128(vmull_high_p64(vreinterpretq_p64_u8(a), vreinterpretq_p64_u8(b)));
    }
}
