//! A scrub's part: making sure that the bucket has what the cache answers for it.

use std::ops::Range;

use super::Bucket;
use super::cache::{Cache, units_of};
use super::fetch::Reach;
use super::ranges::{Units, cut_at, length, runs};
use super::reading::bytes_of;
use crate::format::bucket::CHUNK_UNITS;
use crate::format::link::{Cached, TABLE_UNITS};
use crate::format::{UNIT, bytes_in};
use crate::{Progress, Result};

/// Units that the cache has, and that are missing or damaged in the bucket.
pub(crate) struct Rescued(Units);

impl Rescued {
    pub(crate) fn bytes(&self) -> u64 {
        bytes_in(self.0.count())
    }
}

impl Bucket {
    /// Compares all that is clean in the cache with the bucket. Reads of anything else go to the bucket anyway.
    pub(crate) fn verify_cached(&self, progress: &Progress) -> Result<Rescued> {
        self.keeper.lock().repairs.clear();
        self.map.forget_all();
        self.fetcher.forget_all();
        let head = &self.published()?.head;
        for index in &head.segments {
            // A page that a newer head has retired may be gone, and that head's own has just been written.
            let read = self
                .map
                .children(index)
                .and_then(|leaves| leaves.iter().try_for_each(|it| self.map.page(it).map(drop)));
            read.or_else(
                |error| if self.published()?.head.serial == head.serial { Err(error) } else { Ok(()) },
            )?;
        }
        let mut rescued = Units::default();
        let is_in_use =
            |cache: &std::sync::Arc<Cache>| !self.is_follower() || cache.serial() == Some(head.serial);
        let Some(cache) = self.cache().filter(is_in_use) else { return Ok(Rescued(rescued)) };
        for table in cache.tables(0..u64::MAX) {
            loop {
                progress.check_cancelled()?;
                let state = self.published()?;
                match self.differing(&cache, table) {
                    Ok(differing) if differing.is_empty() => {}
                    _ if self.catch_up(&state)? => continue,
                    differing => rescued.extend(differing?),
                }
                break;
            }
        }
        Ok(Rescued(rescued))
    }

    fn differing(&self, cache: &Cache, table: u64) -> Result<Vec<Range<u64>>> {
        let (first, mut own, mut stored) =
            (units_of(table).start, vec![0; TABLE_UNITS as usize * UNIT], Vec::new());
        let (cached, state, mut differing) = (cache.read(first, &mut own), self.published()?, Vec::new());
        for run in runs(first, &cached, |unit| matches!(unit, Cached::Clean(_))) {
            for mapping in self.map.lookup(&state.head, run)? {
                let reach = Reach::for_run(&mapping.units);
                for part in cut_at(mapping.units.clone(), CHUNK_UNITS) {
                    stored.resize(length(&part) as usize * UNIT, 0);
                    match self.fetcher.read(&mapping.within(&part), reach, &mut stored) {
                        Ok(()) if stored == bytes_of(&mut own, first, &part) => {}
                        Err(error) if !error.is_damage() => return Err(error),
                        _ => differing.push(part),
                    }
                }
            }
        }
        Ok(differing)
    }

    /// Has the next round upload units again. The caller holds the write lock.
    pub(crate) fn upload_again(&self, Rescued(units): &Rescued) -> Result<()> {
        let (cache, _shared) = (self.own_cache()?, self.writes.read());
        for part in units.iter() {
            let mut keeper = self.keeper.lock();
            self.begin_work(&mut keeper, |_| {})?;
            let changes = &mut keeper.changes;
            cache.edit(part, |unit, old| match old {
                Cached::Clean(sum) if !changes.freed.contains(unit) && !changes.in_cut.contains(unit) => {
                    changes.dirty.insert(unit..unit + 1);
                    Cached::Dirty(sum)
                }
                _ => old,
            })?;
        }
        Ok(())
    }

    /// Makes the writes that this handle was given while it was not the writer. The caller
    /// holds the write lock now, and has kept the blocks pinned since they were found damaged.
    pub(crate) fn write_repairs(&self) -> Result<()> {
        let repairs = std::mem::take(&mut self.keeper.lock().repairs);
        repairs.iter().try_for_each(|(first, bytes)| {
            self.write_units(*first..first + (bytes.len() / UNIT) as u64, bytes, false)
        })
    }
}
