//! The record of which pool-wide locks a handle holds.

use std::collections::BTreeMap;

use super::{Device, Lock};

/// The locks that a handle holds, so that a member which it opens later can be given them.
#[derive(Default)]
pub(super) struct HeldLocks {
    pub locks: BTreeMap<u64, Lock>,
    /// Set when a member that was opened later could not be given these locks, because
    /// another process has them.
    pub has_gap: bool,
}

impl HeldLocks {
    pub(super) fn withdraw_from(&self, device: &dyn Device) {
        for &number in self.locks.keys() {
            // A lock that stays ends when the device is closed.
            let _ = device.locking().try_lock(number, Lock::Released);
        }
    }

    pub(super) fn extend_to(&mut self, device: &dyn Device) {
        for (&number, &lock) in &self.locks {
            self.has_gap |= !device.locking().try_lock(number, lock).unwrap_or(false);
        }
    }
}
