//! AES-CCM and AES-GCM on the AES instructions of x86-64 and of ARMv8.
//!
//! Each mode has one kernel, which is generic over a [`vector::Vector`]. Only `arch` knows the
//! CPU: it implements the vectors, and compiles each kernel for each of them.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
mod ccm;
mod gcm;
mod keys;
mod text;
mod vector;

use subtle::ConstantTimeEq;

pub(in crate::crypto) use self::arch::Isa;
pub(super) use self::ccm::{Ccm, max_lanes};
pub(super) use self::gcm::Gcm;

type Block = [u8; 16];

/// Compares in constant time.
fn is_same_tag(expected: Block, found: Block) -> bool {
    u128::from_ne_bytes(expected).ct_eq(&u128::from_ne_bytes(found)).into()
}

/// Stops at the end of the shorter slice.
fn xor(target: &mut [u8], other: &[u8]) {
    for (target, other) in target.iter_mut().zip(other) {
        *target ^= other;
    }
}
