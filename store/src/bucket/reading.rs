//! Reading the image: from the cache, and otherwise from the bucket.

use std::ops::Range;
use std::sync::Arc;

use super::Bucket;
use super::fetch::Reach;
use super::ranges::{length, runs};
use crate::format::UNIT;
use crate::format::geometry::FIRST_REGION_UNIT;
use crate::format::ids::Serial;
use crate::format::link::{Cached, LinkState, Role, UnitSum};
use crate::{Damage, Error, Fault, Result};

/// The bytes of `part`, in a buffer that starts at unit `first`.
pub(super) fn bytes_of<'a>(buffer: &'a mut [u8], first: u64, part: &Range<u64>) -> &'a mut [u8] {
    &mut buffer[(part.start - first) as usize * UNIT..][..length(part) as usize * UNIT]
}

impl Bucket {
    /// A state with the head that this handle reads the bucket by.
    pub(super) fn published(&self) -> Result<Arc<LinkState>> {
        self.followed.lock().state.clone().map_or_else(|| self.link.state(), Ok)
    }

    /// Fills what it can from the cache, and returns the rest.
    fn read_cached(&self, units: &Range<u64>, buffer: &mut [u8]) -> Vec<Range<u64>> {
        let Some(cache) = self.cache() else { return vec![units.clone()] };
        // Another process on a follower may move the cache on to a newer head at any time.
        let own = self.followed.lock().state.as_ref().map(|state| state.head.serial);
        let agrees = || own.is_none() || cache.serial() == own;
        let found = agrees().then(|| cache.read(units.start, buffer)).filter(|_| agrees());
        self.recent.note(units.start);
        found.map_or(vec![units.clone()], |found| runs(units.start, &found, |unit| *unit == Cached::Absent))
    }

    pub(super) fn read_units(&self, units: Range<u64>, buffer: &mut [u8]) -> Result<()> {
        for part in self.read_cached(&units, buffer) {
            let bytes = bytes_of(buffer, units.start, &part);
            // A unit of the ring fails its checksum for a moment while another process is writing it.
            if part.end <= FIRST_REGION_UNIT && self.wait_for_ring(&part, bytes) {
                continue;
            }
            let serial = self.read_published(&part, bytes).inspect_err(|error| {
                if !error.is_damage() {
                    *self.failed_read.lock() = Some(error.duplicate());
                }
            })?;
            // The read has succeeded, whatever becomes of this.
            let _ = self.fill(serial, part, bytes);
        }
        Ok(())
    }

    fn wait_for_ring(&self, units: &Range<u64>, buffer: &mut [u8]) -> bool {
        let is_listed = |cache: Arc<super::Cache>| cache.entry(units.start).is_unpublished();
        self.cache().is_some_and(is_listed) && {
            std::thread::sleep(std::time::Duration::from_millis(1));
            self.read_cached(units, buffer).is_empty()
        }
    }

    /// Reads from the bucket, and says by which head.
    fn read_published(&self, units: &Range<u64>, buffer: &mut [u8]) -> Result<Serial> {
        loop {
            let state = self.published()?;
            match self.read_by(&state, units, buffer) {
                // The writer has repacked it since, or has freed it.
                Err(Error::Damaged(Damage { fault: Fault::MissingObject, .. }))
                    if self.catch_up(&state)? => {}
                outcome => return outcome.map(|()| state.head.serial),
            }
        }
    }

    fn read_by(&self, state: &LinkState, units: &Range<u64>, buffer: &mut [u8]) -> Result<()> {
        let mappings = self.map.lookup(&state.head, units.clone())?;
        let ahead = self.fetcher.note_miss(units);
        let reach = |units: &Range<u64>| {
            if ahead.is_empty() { Reach::Small } else { Reach::for_run(units) }
        };
        if units.end <= FIRST_REGION_UNIT {
            // The slots of the ring are read one by one, and lie in many segments.
            self.fetcher.prefetch(self.map.lookup(&state.head, 0..FIRST_REGION_UNIT)?, Reach::Small);
        } else if mappings.len() > 1 || !ahead.is_empty() {
            mappings
                .iter()
                .for_each(|mapping| self.fetcher.prefetch([mapping.clone()], reach(&mapping.units)));
        }
        if !ahead.is_empty() {
            let cache = self.cache();
            let is_cached = |unit| cache.as_ref().is_some_and(|cache| cache.entry(unit) != Cached::Absent);
            // A page that cannot be read now is for the read that needs it to report.
            let later = self.map.lookup(&state.head, ahead.clone()).unwrap_or_default().into_iter();
            self.fetcher.prefetch(
                later.filter(|it| Reach::for_run(&it.units) == Reach::Large && !is_cached(it.units.end - 1)),
                Reach::Large,
            );
        }
        let mut done = units.start;
        for mapping in &mappings {
            bytes_of(buffer, units.start, &(done..mapping.units.start)).fill(0);
            self.fetcher.read(
                mapping,
                reach(&mapping.units),
                bytes_of(buffer, units.start, &mapping.units),
            )?;
            done = mapping.units.end;
        }
        bytes_of(buffer, units.start, &(done..units.end)).fill(0);
        Ok(())
    }

    /// Adds what has been read by the head `serial` to the cache, unless another process is using that.
    fn fill(&self, serial: Serial, units: Range<u64>, bytes: &mut [u8]) -> Result<()> {
        let Some(cache) = self.cache() else { return Ok(()) };
        let sums: Vec<_> = bytes.chunks(UNIT).map(UnitSum::of).collect();
        let filled = self.as_keeper(|keeper| {
            let state = self.link.state()?;
            // The changes that a writer has left are safe only in the hands of the next.
            let is_own = keeper.is_writer || state.work.is_none();
            let agrees = state.role != Role::Follower || cache.serial() == Some(serial);
            let size = state.settings.cache_bytes;
            let is_current = state.head.serial == serial && cache.directory == super::cache_directory(&state);
            let may_fill = is_own && agrees && is_current;
            if !may_fill
                || !keeper.eviction.make_room(&cache, &self.recent, size, units.start, bytes.len() as u64)?
            {
                return Ok(());
            }
            let mut are_taken = Vec::new();
            cache.edit(units.clone(), |unit, old| {
                let is_taken =
                    (!old.is_unpublished() || state.work.is_none()) && !keeper.changes.in_cut.contains(unit);
                are_taken.push(is_taken);
                if is_taken { Cached::Clean(sums[(unit - units.start) as usize]) } else { old }
            })?;
            let mut parts = runs(units.start, &are_taken, |is_taken| *is_taken).into_iter();
            parts.try_for_each(|part| cache.write(part.start, bytes_of(bytes, units.start, &part), false))
        });
        filled.map(drop)
    }
}
