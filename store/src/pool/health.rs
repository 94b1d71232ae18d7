//! Scrubbing and checking a pool, and what is known of its health.

use std::path::PathBuf;

use super::Pool;
use super::membership::RESILVER;
use super::operations::Operation;
use crate::dataset::reclaim;
use crate::device::IoMeter;
use crate::format::ids::Ino;
use crate::scrub::{self, Scrub};
use crate::space::Priority;
use crate::txn::WriteLock;
use crate::{CheckReport, Damaged, Error, Health, Loss, Progress, Result, ScrubOptions, ScrubReport};

/// Work that goes on in a pool for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub enum Activity {
    /// Freeing the blocks of what has been destroyed.
    Free,
    /// Filling stale members, and so also attaching and replacing.
    Resilver,
    /// A scrub.
    Scrub,
}

impl Pool {
    /// Whether any process is at `activity` now.
    #[doc(hidden)]
    pub fn is_busy_with(&self, activity: Activity) -> Result<bool> {
        match activity {
            Activity::Free => {
                Ok(self.store.is_written()? && self.inspect(|catalog, _| reclaim::has_jobs(catalog))?)
            }
            Activity::Resilver => self.store.is_claimed(RESILVER),
            Activity::Scrub => self.store.is_scrubbed(),
        }
    }

    /// Counts what this handle reads from each member, and writes to it.
    #[doc(hidden)]
    pub fn io_meter(&self) -> IoMeter {
        self.store.vdev.meter.clone()
    }

    /// Verifies every copy of every block, rewrites bad copies from good ones,
    /// and stores the outcome for [`Pool::health`]. It needs no key.
    ///
    /// It first brings stale members up to date. Writers are kept out only for a moment at either end, unless lost
    /// metadata calls for a recount. Damage is reported, and is not an error.
    pub fn scrub(&self, options: &ScrubOptions, progress: &Progress) -> Result<ScrubReport> {
        let _running = self.store.announce_scrub()?;
        // Whatever stands in the way of this, the scrub may be what mends it.
        if let Err(error @ Error::Interrupted) = self.resilver(progress) {
            return Err(error);
        }
        // A pool that cannot be written from here can still be verified.
        match self.store.vdev.is_writable() {
            true => self.perform_job(&Operation::Scrub { options: *options }, Some(progress)),
            false => self.scrub_here(options, progress),
        }
    }

    pub(super) fn scrub_here(&self, options: &ScrubOptions, progress: &Progress) -> Result<ScrubReport> {
        let keys = options.decrypt.then_some(&self.unlocked);
        let command = format!("pool scrub {}{}", if options.decrypt { "--decrypt " } else { "" }, self.name);
        let scrub = Scrub { engine: &self.engine, keys, threads: self.threads, progress };
        scrub.run(|save| self.change(Priority::Remove, &command, save))
    }

    /// How the last scrub went, what still has the damage that it found, and which writes were lost.
    pub fn health(&self) -> Result<Health> {
        scrub::health(&self.store, &self.store.view()?.root)
    }

    /// The paths of the damaged files of a dataset or snapshot. An encrypted one must be unlocked.
    pub fn damaged_files(&self, damaged: &Damaged) -> Result<Vec<PathBuf>> {
        match damaged.dataset.as_ref().map(|name| self.read(name)).transpose() {
            Err(error) if error.is_damage() => Ok(vec!["/".into()]),
            reader => Ok(reader?.map(|reader| damaged.files(&reader.fs)).unwrap_or_default()),
        }
    }

    /// The path of the file that has lost writes, if it is known and still has a name.
    /// An encrypted dataset must be unlocked.
    pub fn lost_file(&self, loss: &Loss) -> Result<Option<PathBuf>> {
        let Some(inode) = loss.inode else { return Ok(None) };
        Ok(self.read(&loss.dataset.clone().into())?.fs.path_of(Ino(inode)).ok())
    }

    fn lock_if_writable(&self) -> Result<Option<WriteLock>> {
        match self.engine.lock() {
            Err(error @ Error::Served { .. }) => Err(error),
            locked => Ok(locked.ok()),
        }
    }

    /// Recomputes allocation and accounting from every tree, and compares them
    /// with what is stored. It needs no key and reads no file contents.
    ///
    /// It holds the write lock, and first finishes any freeing that an earlier
    /// writer left. A pool that cannot be written, or not without making an absent member
    /// stale, is checked as it is.
    pub fn check(&self) -> Result<CheckReport> {
        if self.store.vdev.is_writable() {
            self.perform_job(&Operation::Check, Some(&Progress::default()))
        } else {
            self.check_here()
        }
    }

    pub(super) fn check_here(&self) -> Result<CheckReport> {
        if self.would_leave_members_behind()? {
            let lock = self.lock_if_writable()?;
            return scrub::check(&self.store, &self.store.view()?.root, lock);
        }
        let held = match self.begin(Priority::Destroy) {
            Ok(txn) => (Some(txn), None),
            Err(error @ (Error::Device { .. } | Error::Served { .. })) => return Err(error),
            Err(_) => (None, self.lock_if_writable()?),
        };
        scrub::check(&self.store, &self.store.view()?.root, held)
    }
}
