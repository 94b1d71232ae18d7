//! Writing the image, which only the process with the pool's write lock does.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cache::Cache;
use super::changes::Changes;
use super::map::keys_over;
use super::ranges::length;
use super::{Bucket, Keeper};
use crate::device::Device;
use crate::format::UNIT;
use crate::format::bucket::{FULL, IMAGE_UNITS};
use crate::format::inode::Timestamp;
use crate::format::link::{Cached, Erasures, LinkState, TABLE_UNITS, UnitRange, UnitSum, Work};
use crate::{Error, Result};

/// A write of this many units is sent on its way to the cache's disk at once.
const BULK_UNITS: u64 = 64;
const KEEPER_INTERVAL: Duration = Duration::from_millis(1);

impl Bucket {
    /// Makes this handle the writer. The caller holds the pool's write lock. If a reader
    /// keeps it waiting for `long_wait`, it calls `tell`.
    pub(crate) fn begin_writing(&self, long_wait: Duration, tell: impl FnOnce()) -> Result<()> {
        let (mut keeper, start, mut tell) = (self.keeper.lock(), Instant::now(), Some(tell));
        while !self.link.try_keep()? {
            tell.take_if(|_| start.elapsed() > long_wait).into_iter().for_each(|tell| tell());
            std::thread::sleep(KEEPER_INTERVAL);
        }
        self.take_over(&mut keeper).inspect_err(|_| self.link.stop_keeping())
    }

    fn take_over(&self, keeper: &mut Keeper) -> Result<()> {
        *self.failed_read.lock() = None;
        self.link.state().and_then(|_| self.check_owner())?;
        self.ensure_cache()?;
        let (state, cache) = (self.link.state()?, self.own_cache()?);
        let is_resumed = state.work.is_some_and(|work| work.handle == self.id);
        if !keeper.has_checked_head || (!is_resumed && !state.attempts.is_empty()) {
            self.confirm_head()?;
            keeper.has_checked_head = true;
        }
        if !is_resumed {
            keeper.changes = Changes::default();
        }
        if let Some(work) = state.work.filter(|_| !is_resumed) {
            cache.flush_all()?;
            // The other writer knew what it had freed, and which of its uploads no head reaches.
            self.link.update(|state| {
                (state.work, state.needs_free_space, state.swept) =
                    (Some(Work { handle: self.id, ..work }), true, None);
            })?;
            keeper.changes = Changes::in_cache(&cache);
        }
        self.link.update(|state| state.trouble = None)?;
        keeper.changes.erasures = state.erasures.clone();
        keeper.eviction.forget_size();
        self.start_publisher(keeper)?;
        keeper.is_writer = true;
        Ok(())
    }

    /// Ends [`Self::begin_writing`]. What has not been published waits in the cache.
    pub(crate) fn end_writing(&self) {
        self.stop_publisher();
        let mut keeper = self.keeper.lock();
        if std::mem::take(&mut keeper.is_writer) {
            self.link.stop_keeping();
        }
    }

    pub(super) fn check_owner(&self) -> Result<()> {
        self.why_read_only().map_or(Ok(()), |reason| Err(Error::PoolReadOnly { reason }))
    }

    pub(super) fn own_cache(&self) -> Result<Arc<Cache>> {
        self.cache().ok_or(Error::Aborted)
    }

    /// Records that the cache is about to differ from the bucket, and makes `change` to the link's state with that.
    pub(super) fn begin_work(&self, keeper: &mut Keeper, change: impl FnOnce(&mut LinkState)) -> Result<()> {
        self.ensure_work(keeper)?;
        self.link.update(change)
    }

    fn ensure_work(&self, keeper: &mut Keeper) -> Result<Arc<Cache>> {
        let cache = self.check_owner().and_then(|()| self.own_cache())?;
        if !keeper.is_writer {
            return Err(Error::Aborted);
        } else if self.link.last_state().work.is_none() {
            // From here on each table's newer slot must be durable before its other one is overwritten.
            cache.flush_all()?;
            let work = Work { handle: self.id, since: Timestamp::now().seconds };
            self.link.update(|state| state.work = Some(work))?;
        }
        keeper.queue.note_write();
        Ok(cache)
    }

    pub(super) fn write_units(&self, units: Range<u64>, bytes: &[u8], is_log: bool) -> Result<()> {
        if let keeper @ Keeper { is_writer: false, .. } = &mut *self.keeper.lock() {
            keeper.repairs.push((units.start, bytes.into()));
            return Ok(());
        }
        self.await_room()?;
        let store = || {
            let _shared = self.writes.read();
            self.store(units.clone(), bytes, is_log)
        };
        match store() {
            // Other programs have filled the host's disk, so the cache gives up all that it can.
            Err(Error::HostFull { .. }) => {
                let _ = self.keeper.lock().eviction.evict(&*self.own_cache()?, &self.recent, u64::MAX);
                self.publish_commits()?;
                self.keeper.lock().eviction.evict(&*self.own_cache()?, &self.recent, u64::MAX)?;
                store()
            }
            stored => stored,
        }
    }

    /// The caller shares `writes`.
    fn store(&self, units: Range<u64>, bytes: &[u8], is_log: bool) -> Result<()> {
        let describe = |unit| if is_log { Cached::Logged } else { Cached::Dirty(UnitSum::of(unit)) };
        let entries: Vec<_> = bytes.chunks(UNIT).map(describe).collect();
        let mut keeper = self.keeper.lock();
        let cache = self.ensure_work(&mut keeper)?;
        // A log is rewritten in place, and `fsync` then touches no table.
        let is_listed = is_log && keeper.changes.logged.gaps(&units).next().is_none();
        if !is_listed {
            let size = self.link.last_state().settings.cache_bytes;
            keeper.queue.is_pressed |=
                !keeper.eviction.make_room(&cache, &self.recent, size, units.start, bytes.len() as u64)?;
            keeper.changes.note_write(&cache, units.clone(), is_log);
            let edited = cache.edit(units.clone(), |unit, _| entries[(unit - units.start) as usize]);
            edited.inspect_err(|_| keeper.changes.logged.remove(units.clone()))?;
            self.wake_if_due(&keeper);
        }
        drop(keeper);
        cache.write(units.start, bytes, is_listed)?;
        if is_log && !is_listed {
            return cache.flush();
        } else if !is_log && length(&units) >= BULK_UNITS {
            cache.start_flush(units);
        }
        Ok(())
    }

    pub(super) fn flush_cache(&self) -> Result<()> {
        self.check_reads()?;
        self.cache().map_or(Ok(()), |cache| cache.flush())?;
        self.keeper.lock().queue.has_flushed = true;
        Ok(())
    }

    /// Has the map forget units, so that the segments that hold them can be collected.
    pub(super) fn free(&self, units: Range<u64>) -> Result<()> {
        let mut keeper = self.keeper.lock();
        let Changes { dirty, logged, in_cut, .. } = &keeper.changes;
        let end = [dirty, logged, in_cut]
            .map(|units| units.end())
            .into_iter()
            .fold(self.link.last_state().head.end, u64::max);
        if units.start >= end {
            return Ok(());
        }
        let cache = self.ensure_work(&mut keeper)?;
        keeper.changes.note_free(&cache, units.start..units.end.min(end))
    }

    /// Frees all from a byte offset on.
    pub(crate) fn free_beyond(&self, offset: u64) -> Result<()> {
        self.free(offset / UNIT as u64..IMAGE_UNITS)
    }

    fn note_erasures(&self, keeper: &mut Keeper, erasures: &Erasures) -> Result<()> {
        self.begin_work(keeper, |state| state.erasures.add(erasures))?;
        keeper.changes.erasures.add(erasures);
        Ok(())
    }

    /// Zeroes units, and has the segments that hold their earlier contents deleted.
    pub(super) fn erase_units(&self, units: Range<u64>) -> Result<()> {
        // A cut that had the erasure without the zeros would copy the old contents to a new segment.
        let _shared = self.writes.read();
        let erasures = Erasures { units: vec![UnitRange { start: units.start, end: units.end }], below: 0 };
        self.note_erasures(&mut self.keeper.lock(), &erasures)?;
        self.store(units.clone(), &vec![0; length(&units) as usize * UNIT], false)
    }

    /// Frees units, removes them from the cache, and has every segment deleted that holds anything which is not live.
    pub(super) fn purge(&self, units: Range<u64>) -> Result<()> {
        self.free(units.clone())?;
        let mut keeper = self.keeper.lock();
        self.progress.wait_while(&mut keeper, |keeper| keeper.changes.in_cut.within(&units).next().is_some());
        if keeper.changes.erasures.below < FULL {
            self.note_erasures(&mut keeper, &Erasures { units: Vec::new(), below: FULL })?;
        }
        let cache = self.own_cache()?;
        cache
            .tables(keys_over(&units, TABLE_UNITS))
            .try_for_each(|table| cache.remove(table, |unit, _| units.contains(&unit)))
    }

    /// Has the next rounds repack every segment that is worth it, and delete all that no head reaches.
    pub(crate) fn trim(&self) -> Result<()> {
        const WORTH_REPACKING: u32 = FULL * 7 / 8;
        self.note_erasures(&mut self.keeper.lock(), &Erasures { units: Vec::new(), below: WORTH_REPACKING })
    }

    /// Whether the map may list free units, because the process that freed them has not published that.
    pub(crate) fn needs_free_space(&self) -> bool {
        self.link.last_state().needs_free_space
    }

    /// Says that [`Self::free`] has been given all free space.
    pub(crate) fn note_free_space(&self) -> Result<()> {
        self.begin_work(&mut self.keeper.lock(), |state| state.needs_free_space = false)
    }

    pub(crate) fn syncs_to_bucket(&self) -> bool {
        self.link.last_state().syncs_to_bucket
    }

    pub(crate) fn set_syncs_to_bucket(&self, syncs_to_bucket: bool) -> Result<()> {
        self.begin_work(&mut self.keeper.lock(), |state| state.syncs_to_bucket = syncs_to_bucket)
    }

    /// A smaller size takes effect at once, as far as the cache has been published. The caller is the writer.
    pub(crate) fn set_cache_bytes(&self, bytes: u64) -> Result<()> {
        super::setup::check_cache_bytes(&*self.host, bytes)?;
        let (mut keeper, cache) = (self.keeper.lock(), self.own_cache()?);
        self.link.update(|state| state.settings.cache_bytes = bytes)?;
        keeper.eviction.forget_size();
        keeper.eviction.make_room(&cache, &self.recent, bytes, 0, 0).map(drop)
    }
}
