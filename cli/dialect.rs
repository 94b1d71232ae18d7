//! Whether this run answers as cenote, or as OpenZFS would. The name that it was started under decides.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_ZFS: AtomicBool = AtomicBool::new(false);

pub fn choose_zfs() {
    IS_ZFS.store(true, Relaxed);
}

/// True when the program was started as `zfs` or `zpool`.
pub fn is_zfs() -> bool {
    IS_ZFS.load(Relaxed)
}
