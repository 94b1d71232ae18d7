//! What the writer has changed since it last published, and the cut that is being published.
//!
//! A cut is the image as it stood at one instant, which is a state that a killed process could have left.
//! Writing goes on while it is uploaded, so a unit of the cut is copied before it is overwritten.

use std::collections::BTreeMap;
use std::ops::Range;

use super::cache::{Cache, units_of};
use super::ranges::{Units, length, runs};
use crate::Result;
use crate::format::UNIT;
use crate::format::link::{Cached, Erasures};

/// A cut takes at most this many freed units, 64 GiB, which bounds the pages that it changes. The rest wait.
const MAX_FREED_UNITS: u64 = 1 << 24;

/// One instant's difference from the bucket.
#[derive(Clone)]
pub(super) struct Cut {
    /// Set if it has had to leave some freed units to the next.
    pub is_partial: bool,
    pub dirty: Units,
    pub logged: Units,
    pub freed: Units,
    pub erasures: Erasures,
}

#[derive(Default)]
pub(super) struct Changes {
    pub dirty: Units,
    /// Units of intent logs. A commit soon retires most of them, so not every cut takes them.
    pub logged: Units,
    /// Units that the map is to forget. None of them is dirty.
    pub freed: Units,
    pub erasures: Erasures,
    /// The units that the present cut uploads.
    pub in_cut: Units,
    /// Those of them that it has yet to read.
    unread: Units,
    /// What unread units held before they were overwritten. `None` for one that was damaged.
    preserved: BTreeMap<u64, Option<Box<[u8]>>>,
}

impl Changes {
    /// What the cache's tables list. What was freed is not among it.
    pub(super) fn in_cache(cache: &Cache) -> Self {
        let mut changes = Self::default();
        for number in cache.tables(0..u64::MAX) {
            let (table, first) = (cache.table(number), units_of(number).start);
            let units: Vec<_> = units_of(number).map(|unit| table.get(unit)).collect();
            changes.dirty.extend(runs(first, &units, |unit| matches!(unit, Cached::Dirty(_))));
            changes.logged.extend(runs(first, &units, |unit| *unit == Cached::Logged));
        }
        changes
    }

    pub(super) fn is_empty(&self) -> bool {
        self.dirty.is_empty() && self.logged.is_empty() && self.freed.is_empty() && self.erasures.is_empty()
    }

    pub(super) fn preserved_units(&self) -> usize {
        self.preserved.len()
    }

    /// Notes units that are about to be written.
    pub(super) fn note_write(&mut self, cache: &Cache, units: Range<u64>, is_log: bool) {
        for part in self.unread.within(&units) {
            let mut bytes = vec![0; length(&part) as usize * UNIT];
            let found = cache.read(part.start, &mut bytes);
            for ((unit, cached), bytes) in part.zip(found).zip(bytes.chunks(UNIT)) {
                self.preserved.entry(unit).or_insert_with(|| cached.is_unpublished().then(|| bytes.into()));
            }
        }
        if is_log {
            // The bucket must forget what these held before, even if the log is never uploaded.
            self.freed.extend(self.dirty.within(&units));
            self.dirty.remove(units.clone());
            self.logged.insert(units);
        } else {
            self.freed.remove(units.clone());
            self.logged.remove(units.clone());
            self.dirty.insert(units);
        }
    }

    /// Notes units whose contents no longer matter.
    pub(super) fn note_free(&mut self, cache: &Cache, units: Range<u64>) -> Result<()> {
        let unpublished: Vec<_> = self.dirty.within(&units).chain(self.logged.within(&units)).collect();
        for part in unpublished {
            cache.edit(part, |_, _| Cached::Absent)?;
        }
        self.dirty.remove(units.clone());
        self.logged.remove(units.clone());
        self.freed.insert(units);
        Ok(())
    }

    /// No write may be under way.
    pub(super) fn cut(&mut self, takes_logs: bool) -> Cut {
        let logged = if takes_logs { std::mem::take(&mut self.logged) } else { Units::default() };
        logged.iter().for_each(|range| self.freed.remove(range));
        let mut freed = Units::default();
        for range in self.freed.iter() {
            freed.insert(range.start..range.end.min(range.start + MAX_FREED_UNITS - freed.count()));
        }
        freed.iter().for_each(|range| self.freed.remove(range));
        let cut = Cut {
            is_partial: !self.freed.is_empty(),
            dirty: std::mem::take(&mut self.dirty),
            logged,
            freed,
            erasures: std::mem::take(&mut self.erasures),
        };
        if cut.is_partial {
            // The erasure must also cover the segments that the waiting units are in.
            self.erasures.below = cut.erasures.below;
        }
        self.in_cut = cut.dirty.clone();
        self.in_cut.extend(cut.logged.iter());
        self.unread = self.in_cut.clone();
        cut
    }

    /// Turns what has just been read from the cache, from unit `first` on, into what the cut holds.
    pub(super) fn restore(&mut self, first: u64, bytes: &mut [u8], are_good: &mut [bool]) {
        let units = first..first + are_good.len() as u64;
        for (unit, preserved) in self.preserved.extract_if(units.clone(), |_, _| true) {
            let at = (unit - first) as usize;
            are_good[at] = preserved.inspect(|it| bytes[at * UNIT..][..UNIT].copy_from_slice(it)).is_some();
        }
        self.unread.remove(units);
    }

    /// Whether a unit has not been written since the cut.
    pub(super) fn is_unchanged(&self, unit: u64) -> bool {
        !self.dirty.contains(unit) && !self.logged.contains(unit)
    }

    pub(super) fn end_cut(&mut self) {
        (self.in_cut, self.unread, self.preserved) = Default::default();
    }

    /// Takes back a cut that was not published, except where it has been overtaken.
    pub(super) fn take_back(&mut self, cache: &Cache, cut: Cut) {
        self.end_cut();
        self.erasures.add(&cut.erasures);
        let (mut later, mut freed) = (self.dirty.clone(), cut.freed);
        freed.extend(cut.dirty.iter().flat_map(|range| self.logged.within(&range).collect::<Vec<_>>()));
        self.dirty.iter().for_each(|range| freed.remove(range));
        later.extend(self.logged.iter());
        for (taken, own) in [(cut.dirty, &mut self.dirty), (cut.logged, &mut self.logged)] {
            for range in taken.iter() {
                for part in later.gaps(&range) {
                    own.extend(self.freed.gaps(&part));
                    // If this fails, the units only stay in the cache for longer.
                    let _ = self.freed.within(&part).try_for_each(|it| cache.edit(it, |_, _| Cached::Absent));
                }
            }
        }
        self.freed.extend(freed.iter());
    }
}
