//! The few operations that the kernels need of a CPU.

#![expect(unsafe_code, reason = "SIMD intrinsics")]

use super::Block;
use super::keys::RoundKeys;

/// The most slots that any vector has.
pub(super) const MAX_SLOTS: usize = 4;

/// The order in which [`Vector::shuffle`] reverses each block.
pub(super) const REVERSED: Block = [15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0];

/// A register of `SLOTS` AES blocks.
///
/// AES is four methods, each of which takes one round key. Where a round ends between them is the
/// CPU's affair: x86 adds a key after the round's other steps, and ARM before them.
///
/// # Safety
///
/// Every method needs the CPU features of its width, as `Isa::detect` lists them.
/// `gather` and `scatter` also need the first `SLOTS` of `bases`, each advanced by
/// `index` blocks, to be valid for reading or for writing one block. `load` and `store`
/// need the same of `SLOTS` blocks in a row.
pub(super) trait Vector: Copy {
    const SLOTS: usize;

    #[inline(always)]
    unsafe fn load(blocks: *const Block) -> Self {
        // SAFETY: the caller vouches for the address, and any bytes are a vector.
        unsafe { (*blocks.cast::<Unaligned<Self>>()).0 }
    }

    #[inline(always)]
    unsafe fn store(self, blocks: *mut Block) {
        // SAFETY: the caller vouches for the address.
        unsafe { *blocks.cast() = Unaligned(self) }
    }

    unsafe fn splat(block: &Block) -> Self;
    unsafe fn gather(bases: &[*mut Block], index: usize) -> Self;
    unsafe fn scatter(self, bases: &[*mut Block], index: usize);
    unsafe fn xor(self, other: Self) -> Self;
    /// Adds 32-bit elements, with no carry between them.
    unsafe fn add(self, other: Self) -> Self;
    /// Picks bytes within each slot.
    unsafe fn shuffle(self, order: Self) -> Self;
    /// Exchanges the halves of each slot.
    unsafe fn swap_halves(self) -> Self;
    /// Puts the exclusive or of all slots in the first, and zeros in the others.
    unsafe fn sum_slots(self) -> Self;

    /// Begins AES. Its result depends only on the exclusive or of its operands.
    unsafe fn first_key(self, key: Self) -> Self;
    unsafe fn middle_key(self, key: Self) -> Self;
    unsafe fn penultimate_key(self, key: Self) -> Self;
    unsafe fn last_key(self, key: Self) -> Self;

    /// The carry-less product of the low halves of each slot.
    unsafe fn multiply_low(self, other: Self) -> Self;
    /// The carry-less product of the high halves of each slot.
    unsafe fn multiply_high(self, other: Self) -> Self;
}

/// Unlike `read_unaligned` and the intrinsics, access through this stays one move in debug builds.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<V>(V);

/// Work that is written once for every vector. `Isa::run` compiles it with the features of each.
pub(super) trait Job {
    /// It must be `#[inline(always)]`, as must all that it calls, to be compiled with those features.
    ///
    /// # Safety
    ///
    /// The CPU must have the features of `V`, and the job's own conditions must hold.
    unsafe fn run<V: Vector>(self, keys: &RoundKeys);
}

/// Defines the methods that move blocks, for a vector of one slot.
macro_rules! one_slot {
    () => {
        const SLOTS: usize = 1;

        #[inline(always)]
        unsafe fn splat(block: &Block) -> Self {
            // SAFETY: a reference is readable.
            unsafe { Self::load(block) }
        }

        #[inline(always)]
        unsafe fn gather(bases: &[*mut Block], index: usize) -> Self {
            // SAFETY: the caller vouches for the address.
            unsafe { Self::load(bases[0].wrapping_add(index)) }
        }

        #[inline(always)]
        unsafe fn scatter(self, bases: &[*mut Block], index: usize) {
            // SAFETY: the caller vouches for the address.
            unsafe { self.store(bases[0].wrapping_add(index)) }
        }

        #[inline(always)]
        unsafe fn sum_slots(self) -> Self {
            self
        }
    };
}
pub(super) use one_slot;

/// Defines methods that are an expression of intrinsics over vectors. The first operand is `self`.
macro_rules! operations {
    ($($method:ident($this:ident $(, $other:ident)?) = $value:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $method(self $(, $other: Self)?) -> Self {
            let $this = self;
            // SAFETY: the caller vouches for the CPU features.
            unsafe { $value }
        }
    )*};
}
pub(super) use operations;

/// A loop over a constant range below 8, unrolled at any optimisation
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
pub(super) use unrolled;
