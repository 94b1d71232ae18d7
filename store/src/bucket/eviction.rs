//! Keeping the cache within its size. A hand goes round the tables, and spares those that were read since it last came by.

use std::collections::HashSet;

use parking_lot::Mutex;

use super::cache::{Cache, units_of};
use crate::Result;
use crate::format::bytes_in;
use crate::format::link::{Cached, TABLE_UNITS};

/// The most that is evicted at a time, since writes wait meanwhile.
const MAX_BATCH_BYTES: u64 = 64 << 20;
/// What is kept free for the writes that are under way.
const MAX_MARGIN_BYTES: u64 = 8 << 20;
const MAX_RECENT_TABLES: usize = 1 << 20;

/// The tables whose units this process has read lately.
#[derive(Default)]
pub(super) struct Recent(Mutex<HashSet<u64>>);

impl Recent {
    pub(super) fn note(&self, unit: u64) {
        let mut tables = self.0.lock();
        if tables.len() < MAX_RECENT_TABLES {
            tables.insert(unit / TABLE_UNITS);
        }
    }
}

#[derive(Default)]
pub(super) struct Eviction {
    /// How much more may be added before the cache is measured again.
    credit_bytes: u64,
    /// The next table to look at.
    hand: Option<u64>,
}

impl Eviction {
    /// Has the cache measured at the next call, because another process may have added to it.
    pub(super) fn forget_size(&mut self) {
        self.credit_bytes = 0;
    }

    /// Makes room for `bytes` at `unit`, in a cache of `size`. Returns false if too much of it is unpublished.
    pub(super) fn make_room(
        &mut self,
        cache: &Cache,
        recent: &Recent,
        size: u64,
        unit: u64,
        bytes: u64,
    ) -> Result<bool> {
        // A unit may need a new table too.
        let (bytes, limit) = (bytes + bytes_in(2), size - (size / 8).min(MAX_MARGIN_BYTES));
        if let Some(left) = self.credit_bytes.checked_sub(bytes) {
            self.credit_bytes = left;
            return Ok(true);
        }
        let (mut held, batch) = (cache.held_bytes() + bytes, (size / 8).min(MAX_BATCH_BYTES));
        if held > limit {
            // A process that goes through the image in order finds its oldest units just ahead, round the end.
            self.hand.get_or_insert(unit / TABLE_UNITS + 1);
            self.evict(cache, recent, held - limit + batch)?;
            held = cache.held_bytes() + bytes;
        }
        self.credit_bytes = if held > limit { batch / 4 } else { limit - held };
        Ok(held <= limit)
    }

    /// Evicts about `bytes`, or all that has been published.
    pub(super) fn evict(&mut self, cache: &Cache, recent: &Recent, mut bytes: u64) -> Result<()> {
        // The first table has the labels and the ring, which every command reads.
        let hand = self.hand.unwrap_or(0).max(1);
        let round = || cache.tables(hand..u64::MAX).chain(cache.tables(1..hand));
        for (number, spares) in round().map(|it| (it, true)).chain(round().map(|it| (it, false))) {
            if bytes == 0 {
                break;
            }
            self.hand = Some(number + 1);
            if !(recent.0.lock().remove(&number) && spares) {
                let table = cache.table(number);
                let clean =
                    units_of(number).filter(|&unit| matches!(table.get(unit), Cached::Clean(_))).count();
                cache.remove(number, |_, cached| !cached.is_unpublished())?;
                bytes = bytes.saturating_sub(bytes_in(clean as u64));
            }
        }
        Ok(())
    }
}
