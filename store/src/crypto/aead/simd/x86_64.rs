//! The vectors of x86-64, and which of them this CPU has.

#![expect(unsafe_code, reason = "SIMD intrinsics")]

use std::arch::x86_64::*;

use super::Block;
use super::keys::RoundKeys;
use super::vector::{Job, Vector, one_slot, operations};

/// The vector of one block.
pub(super) type Narrow = __m128i;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Width {
    Bits128,
    Bits256,
    Bits512,
}

/// Proof that the CPU has the features of one [`Width`], and of the narrower ones.
///
/// The kernels' safety rests on [`Isa::detect`] being the only way to get one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::crypto) struct Isa(Width);

impl Isa {
    /// Widest first.
    pub(in crate::crypto) fn detect() -> impl Iterator<Item = Self> {
        let aes_ni = is_x86_feature_detected!("aes")
            && is_x86_feature_detected!("pclmulqdq")
            && is_x86_feature_detected!("ssse3");
        // The variable lets a CPU with VAES be measured as one without.
        let vaes_256 = aes_ni
            && std::env::var_os("CENOTE_NO_VAES").is_none()
            && is_x86_feature_detected!("vaes")
            && is_x86_feature_detected!("vpclmulqdq")
            && is_x86_feature_detected!("avx2");
        let vaes_512 =
            vaes_256 && is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        [(Width::Bits512, vaes_512), (Width::Bits256, vaes_256), (Width::Bits128, aes_ni)]
            .into_iter()
            .filter_map(|(width, present)| present.then_some(Self(width)))
    }

    pub(in crate::crypto) fn name(self) -> &'static str {
        match self.0 {
            Width::Bits128 => "aes-ni",
            Width::Bits256 => "vaes-256",
            Width::Bits512 => "vaes-512",
        }
    }

    /// The blocks in its vector.
    pub(super) fn slots(self) -> usize {
        match self.0 {
            Width::Bits128 => __m128i::SLOTS,
            Width::Bits256 => __m256i::SLOTS,
            Width::Bits512 => __m512i::SLOTS,
        }
    }

    /// # Safety
    ///
    /// The job's own conditions must hold.
    pub(super) unsafe fn run(self, keys: &RoundKeys, job: impl Job) {
        macro_rules! run_with {
            ($vector:ty, $features:literal) => {{
                #[target_feature(enable = $features)]
                unsafe fn run(keys: &RoundKeys, job: impl Job) {
                    // SAFETY: these are the vector's features, and the caller vouches for the job.
                    unsafe { job.run::<$vector>(keys) }
                }
                // SAFETY: `self` proves the features of its width, and the caller vouches for the job.
                unsafe { run(keys, job) }
            }};
        }
        match self.0 {
            Width::Bits128 => run_with!(__m128i, "aes,pclmulqdq,ssse3"),
            Width::Bits256 => run_with!(__m256i, "aes,pclmulqdq,vaes,vpclmulqdq,avx2"),
            Width::Bits512 => run_with!(__m512i, "aes,pclmulqdq,vaes,vpclmulqdq,avx512f,avx512bw"),
        }
    }

    /// The S-box on each byte, with no table for the key to index.
    pub(super) fn sub_word(self, word: u32) -> u32 {
        // SAFETY: any `Isa` proves AES-NI.
        unsafe { _mm_cvtsi128_si32(_mm_aeskeygenassist_si128::<0>(_mm_set1_epi32(word as i32))) as u32 }
    }
}

impl Vector for __m128i {
    one_slot!();

    operations! {
        xor(a, b) = _mm_xor_si128(a, b);
        add(a, b) = _mm_add_epi32(a, b);
        shuffle(a, order) = _mm_shuffle_epi8(a, order);
        swap_halves(a) = _mm_shuffle_epi32::<0b01_00_11_10>(a);
        first_key(state, key) = _mm_xor_si128(state, key);
        middle_key(state, key) = _mm_aesenc_si128(state, key);
        penultimate_key(state, key) = _mm_aesenc_si128(state, key);
        last_key(state, key) = _mm_aesenclast_si128(state, key);
        multiply_low(a, b) = _mm_clmulepi64_si128::<0x00>(a, b);
        multiply_high(a, b) = _mm_clmulepi64_si128::<0x11>(a, b);
    }
}

impl Vector for __m256i {
    const SLOTS: usize = 2;

    #[inline(always)]
    unsafe fn splat(block: &Block) -> Self {
        // SAFETY: the caller vouches for the CPU features, and a reference is readable.
        unsafe { _mm256_broadcastsi128_si256(Narrow::load(block)) }
    }

    #[inline(always)]
    unsafe fn gather(bases: &[*mut Block], index: usize) -> Self {
        // SAFETY: the caller vouches for the CPU features and the addresses.
        unsafe {
            _mm256_set_m128i(
                Narrow::load(bases[1].wrapping_add(index)),
                Narrow::load(bases[0].wrapping_add(index)),
            )
        }
    }

    #[inline(always)]
    unsafe fn scatter(self, bases: &[*mut Block], index: usize) {
        // SAFETY: the caller vouches for the CPU features and the addresses.
        unsafe {
            _mm256_castsi256_si128(self).store(bases[0].wrapping_add(index));
            _mm256_extracti128_si256::<1>(self).store(bases[1].wrapping_add(index));
        }
    }

    operations! {
        xor(a, b) = _mm256_xor_si256(a, b);
        add(a, b) = _mm256_add_epi32(a, b);
        shuffle(a, order) = _mm256_shuffle_epi8(a, order);
        swap_halves(a) = _mm256_shuffle_epi32::<0b01_00_11_10>(a);
        sum_slots(a) = _mm256_zextsi128_si256(_mm256_castsi256_si128(a).xor(_mm256_extracti128_si256::<1>(a)));
        first_key(state, key) = _mm256_xor_si256(state, key);
        middle_key(state, key) = _mm256_aesenc_epi128(state, key);
        penultimate_key(state, key) = _mm256_aesenc_epi128(state, key);
        last_key(state, key) = _mm256_aesenclast_epi128(state, key);
        multiply_low(a, b) = _mm256_clmulepi64_epi128::<0x00>(a, b);
        multiply_high(a, b) = _mm256_clmulepi64_epi128::<0x11>(a, b);
    }
}

impl Vector for __m512i {
    const SLOTS: usize = 4;

    #[inline(always)]
    unsafe fn splat(block: &Block) -> Self {
        // SAFETY: the caller vouches for the CPU features, and a reference is readable.
        unsafe { _mm512_broadcast_i32x4(Narrow::load(block)) }
    }

    #[inline(always)]
    unsafe fn gather(bases: &[*mut Block], index: usize) -> Self {
        // SAFETY: the caller vouches for the CPU features and the addresses.
        unsafe {
            let vector = _mm512_castsi128_si512(Narrow::load(bases[0].wrapping_add(index)));
            let vector = _mm512_inserti32x4::<1>(vector, Narrow::load(bases[1].wrapping_add(index)));
            let vector = _mm512_inserti32x4::<2>(vector, Narrow::load(bases[2].wrapping_add(index)));
            _mm512_inserti32x4::<3>(vector, Narrow::load(bases[3].wrapping_add(index)))
        }
    }

    #[inline(always)]
    unsafe fn scatter(self, bases: &[*mut Block], index: usize) {
        // SAFETY: the caller vouches for the CPU features and the addresses.
        unsafe {
            _mm512_castsi512_si128(self).store(bases[0].wrapping_add(index));
            _mm512_extracti32x4_epi32::<1>(self).store(bases[1].wrapping_add(index));
            _mm512_extracti32x4_epi32::<2>(self).store(bases[2].wrapping_add(index));
            _mm512_extracti32x4_epi32::<3>(self).store(bases[3].wrapping_add(index));
        }
    }

    operations! {
        xor(a, b) = _mm512_xor_si512(a, b);
        add(a, b) = _mm512_add_epi32(a, b);
        shuffle(a, order) = _mm512_shuffle_epi8(a, order);
        swap_halves(a) = _mm512_shuffle_epi32::<0b01_00_11_10>(a);
        sum_slots(a) = _mm512_zextsi256_si512(_mm512_castsi512_si256(a).xor(_mm512_extracti64x4_epi64::<1>(a)).sum_slots());
        first_key(state, key) = _mm512_xor_si512(state, key);
        middle_key(state, key) = _mm512_aesenc_epi128(state, key);
        penultimate_key(state, key) = _mm512_aesenc_epi128(state, key);
        last_key(state, key) = _mm512_aesenclast_epi128(state, key);
        multiply_low(a, b) = _mm512_clmulepi64_epi128::<0x00>(a, b);
        multiply_high(a, b) = _mm512_clmulepi64_epi128::<0x11>(a, b);
    }
}
