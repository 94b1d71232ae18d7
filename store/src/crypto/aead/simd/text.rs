//! What a kernel is to do with a run of blocks.

#![expect(unsafe_code, reason = "the kernels rely on the access that each kind of run grants")]

use std::ptr;

use super::Block;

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
