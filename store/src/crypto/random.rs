//! Randomness, always from the operating system.

use crate::format::ids::Guid;

/// Fills `bytes`. There is no safe way on without randomness, so failure panics.
pub(crate) fn fill(bytes: &mut [u8]) {
    getrandom::fill(bytes).expect("the operating system supplies random bytes");
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    fill(&mut bytes);
    bytes
}

pub(crate) fn random_guid() -> Guid {
    Guid(random())
}
