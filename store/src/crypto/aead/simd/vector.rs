//! The few operations that the kernel needs, at each vector width.

#![expect(unsafe_code, reason = "SIMD intrinsics")]

use std::arch::x86_64::*;

use super::Block;

/// A register of `SLOTS` AES blocks, each from a different message.
///
/// # Safety
///
/// Every method needs the CPU features of its width, as `Isa::detect` lists them.
/// `gather` and `scatter` also need the first `SLOTS` of `bases`, each advanced by
/// `index` blocks, to be valid for reading or for writing one block.
pub(super) trait Vector: Copy {
    const SLOTS: usize;

    unsafe fn splat(block: &Block) -> Self;
    unsafe fn gather(bases: &[*mut Block], index: usize) -> Self;
    unsafe fn scatter(self, bases: &[*mut Block], index: usize);
    unsafe fn xor(self, other: Self) -> Self;
    /// Adds 32-bit elements, with no carry between them.
    unsafe fn add(self, other: Self) -> Self;
    /// Picks bytes within each slot.
    unsafe fn shuffle(self, order: Self) -> Self;
    unsafe fn round(self, key: Self) -> Self;
    unsafe fn last_round(self, key: Self) -> Self;
}

/// Defines methods that are one intrinsic of two operands.
macro_rules! binary {
    ($($method:ident = $intrinsic:ident,)*) => {$(
        #[inline(always)]
        unsafe fn $method(self, other: Self) -> Self {
            // SAFETY: the caller vouches for the CPU features.
            unsafe { $intrinsic(self, other) }
        }
    )*};
}

/// # Safety
///
/// `base`, advanced by `index` blocks, must be valid for reading one.
#[inline(always)]
unsafe fn load(base: *const Block, index: usize) -> __m128i {
    // SAFETY: the caller vouches for the address, a `Block` needs no alignment, and any
    // 16 bytes are a vector. Unlike the intrinsic, this stays one move in debug builds.
    unsafe { std::mem::transmute::<Block, __m128i>(*base.wrapping_add(index)) }
}

/// # Safety
///
/// `base`, advanced by `index` blocks, must be valid for writing one.
#[inline(always)]
unsafe fn store(base: *mut Block, index: usize, value: __m128i) {
    // SAFETY: as in `load`.
    unsafe { *base.wrapping_add(index) = std::mem::transmute::<__m128i, Block>(value) }
}

impl Vector for __m128i {
    const SLOTS: usize = 1;

    #[inline(always)]
    unsafe fn splat(block: &Block) -> Self {
        // SAFETY: the caller vouches for the CPU features, and a reference is readable.
        unsafe { load(block, 0) }
    }

    #[inline(always)]
    unsafe fn gather(bases: &[*mut Block], index: usize) -> Self {
        // SAFETY: the caller vouches for the CPU features and the addresses.
        unsafe { load(bases[0], index) }
    }

    #[inline(always)]
    unsafe fn scatter(self, bases: &[*mut Block], index: usize) {
        // SAFETY: the caller vouches for the CPU features and the addresses.
        unsafe { store(bases[0], index, self) }
    }

    binary! {
        xor = _mm_xor_si128,
        add = _mm_add_epi32,
        shuffle = _mm_shuffle_epi8,
        round = _mm_aesenc_si128,
        last_round = _mm_aesenclast_si128,
    }
}

impl Vector for __m256i {
    const SLOTS: usize = 2;

    #[inline(always)]
    unsafe fn splat(block: &Block) -> Self {
        // SAFETY: the caller vouches for the CPU features, and a reference is readable.
        unsafe { _mm256_broadcastsi128_si256(load(block, 0)) }
    }

    #[inline(always)]
    unsafe fn gather(bases: &[*mut Block], index: usize) -> Self {
        // SAFETY: the caller vouches for the CPU features and the addresses.
        unsafe { _mm256_set_m128i(load(bases[1], index), load(bases[0], index)) }
    }

    #[inline(always)]
    unsafe fn scatter(self, bases: &[*mut Block], index: usize) {
        // SAFETY: the caller vouches for the CPU features and the addresses.
        unsafe {
            store(bases[0], index, _mm256_castsi256_si128(self));
            store(bases[1], index, _mm256_extracti128_si256::<1>(self));
        }
    }

    binary! {
        xor = _mm256_xor_si256,
        add = _mm256_add_epi32,
        shuffle = _mm256_shuffle_epi8,
        round = _mm256_aesenc_epi128,
        last_round = _mm256_aesenclast_epi128,
    }
}

impl Vector for __m512i {
    const SLOTS: usize = 4;

    #[inline(always)]
    unsafe fn splat(block: &Block) -> Self {
        // SAFETY: the caller vouches for the CPU features, and a reference is readable.
        unsafe { _mm512_broadcast_i32x4(load(block, 0)) }
    }

    #[inline(always)]
    unsafe fn gather(bases: &[*mut Block], index: usize) -> Self {
        // SAFETY: the caller vouches for the CPU features and the addresses.
        unsafe {
            let vector = _mm512_castsi128_si512(load(bases[0], index));
            let vector = _mm512_inserti32x4::<1>(vector, load(bases[1], index));
            let vector = _mm512_inserti32x4::<2>(vector, load(bases[2], index));
            _mm512_inserti32x4::<3>(vector, load(bases[3], index))
        }
    }

    #[inline(always)]
    unsafe fn scatter(self, bases: &[*mut Block], index: usize) {
        // SAFETY: the caller vouches for the CPU features and the addresses.
        unsafe {
            store(bases[0], index, _mm512_castsi512_si128(self));
            store(bases[1], index, _mm512_extracti32x4_epi32::<1>(self));
            store(bases[2], index, _mm512_extracti32x4_epi32::<2>(self));
            store(bases[3], index, _mm512_extracti32x4_epi32::<3>(self));
        }
    }

    binary! {
        xor = _mm512_xor_si512,
        add = _mm512_add_epi32,
        shuffle = _mm512_shuffle_epi8,
        round = _mm512_aesenc_epi128,
        last_round = _mm512_aesenclast_epi128,
    }
}
