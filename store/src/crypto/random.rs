//! Randomness, always from the provider.

use super::provider::{Chosen, Provider};
use crate::format::ids::Guid;

#[cfg(any(test, fuzzing))]
thread_local! {
    /// Stands in for the provider, so that a simulation repeats.
    pub(crate) static SEEDED: std::cell::RefCell<Option<fastrand::Rng>> = const { std::cell::RefCell::new(None) };
}

/// Fills `bytes`. Nothing can safely go on without randomness, so a failure panics.
pub(crate) fn fill(bytes: &mut [u8]) {
    #[cfg(any(test, fuzzing))]
    if SEEDED.with_borrow_mut(|rng| rng.as_mut().map(|rng| rng.fill(bytes))).is_some() {
        return;
    }
    Chosen::fill_random(bytes);
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    fill(&mut bytes);
    bytes
}

pub(crate) fn random_guid() -> Guid {
    Guid(random())
}
