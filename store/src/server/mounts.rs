//! The mounts that a server serves.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::served::{Served, loss};
use crate::dataset::listing::Mounted;
use crate::engine::Budget;
use crate::fuse::Contents;

pub(super) struct Mount {
    pub info: Mounted,
    pub contents: Contents,
    /// The user who mounted it, and who may be given its key.
    pub user: u32,
    pub budget: Mutex<Budget>,
    /// The FUSE device, which shows when the kernel has let go of the file system.
    pub device: Mutex<Option<Arc<OwnedFd>>>,
    /// Set once it has been closed, to what could not be committed, if anything.
    pub outcome: OnceLock<Option<String>>,
}

impl Mount {
    /// What a commit that has ended with `committed` has failed to keep, if anything.
    pub(super) fn loss(&self, committed: crate::Result<()>) -> Option<String> {
        loss(self.contents.handle(), committed, self.contents.has_lost_writes())
    }

    pub(super) fn served(&self) -> Served {
        Served { info: self.info.clone(), user: self.user, head: self.contents.handle().head.clone() }
    }
}

#[derive(Default)]
pub(super) struct Mounts {
    /// In the order of their mounting. A device number is reused as soon as the kernel has let go.
    all: Mutex<BTreeMap<u64, Arc<Mount>>>,
}

impl Mounts {
    pub(super) fn add(&self, mount: Arc<Mount>) -> u64 {
        let mut all = self.all.lock();
        let number = all.last_key_value().map_or(0, |(last, _)| last + 1);
        all.insert(number, mount);
        number
    }

    pub(super) fn remove(&self, number: u64) {
        self.all.lock().remove(&number);
    }

    pub(super) fn all(&self) -> Vec<Arc<Mount>> {
        self.all.lock().values().cloned().collect()
    }

    pub(super) fn on_device(&self, device: u64) -> Option<Arc<Mount>> {
        self.all.lock().values().rfind(|mount| mount.info.device == device).cloned()
    }

    /// The largest budget that any mount has asked for.
    pub(super) fn budget(&self) -> Option<Budget> {
        self.all.lock().values().map(|mount| *mount.budget.lock()).max()
    }

    /// Waits for the last commits of the mounts that the kernel has let go of, since `umount(8)` does not.
    pub(super) fn settle(&self) {
        let mounts = self.all();
        let devices: Vec<_> = mounts.iter().map(|mount| mount.device.lock().clone()).collect();
        let mut polled: Vec<_> =
            devices.iter().flatten().map(|device| PollFd::new(device, PollFlags::empty())).collect();
        let _ = poll(&mut polled, Some(&Timespec::default()));
        let mut has_ended = polled.iter().map(|device| !device.revents().is_empty());
        for (mount, device) in mounts.iter().zip(&devices) {
            if device.is_none() || has_ended.next() == Some(true) {
                mount.outcome.wait();
            }
        }
    }
}
