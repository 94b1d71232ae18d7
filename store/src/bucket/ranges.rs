//! Ranges of units.

use std::ops::Range;

use rangemap::RangeSet;

pub(super) fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// The part of `range` that lies within `bounds`, which it must overlap.
pub(super) fn clip(range: &Range<u64>, bounds: &Range<u64>) -> Range<u64> {
    range.start.max(bounds.start)..range.end.min(bounds.end)
}

/// Cuts a range at every multiple of `step`.
pub(super) fn cut_at(mut range: Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let part = range.start..range.end.min((range.start / step + 1) * step);
        range.start = part.end;
        (!part.is_empty()).then_some(part)
    })
}

/// The runs of `units`, counted from `first`, that `is_wanted` picks.
pub(super) fn runs<T>(first: u64, units: &[T], is_wanted: impl Fn(&T) -> bool) -> Vec<Range<u64>> {
    let mut end = first;
    let runs = units.chunk_by(|a, b| is_wanted(a) == is_wanted(b)).filter_map(|run| {
        end += run.len() as u64;
        is_wanted(&run[0]).then(|| end - run.len() as u64..end)
    });
    runs.collect()
}

/// A set of units that knows its size.
#[derive(Clone, Debug, Default)]
pub(super) struct Units {
    ranges: RangeSet<u64>,
    count: u64,
}

impl Units {
    pub(super) fn count(&self) -> u64 {
        self.count
    }

    /// How many separate ranges it takes.
    pub(super) fn pieces(&self) -> usize {
        self.ranges.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The first unit past all of them.
    pub(super) fn end(&self) -> u64 {
        self.ranges.last().map_or(0, |range| range.end)
    }

    pub(super) fn contains(&self, unit: u64) -> bool {
        self.ranges.contains(&unit)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.ranges.iter().cloned()
    }

    /// Its parts that lie within `bounds`.
    pub(super) fn within(&self, bounds: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.ranges.overlapping(bounds).map(|range| clip(range, bounds))
    }

    /// The parts of `bounds` that it lacks.
    pub(super) fn gaps<'a>(&'a self, bounds: &'a Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.ranges.gaps(bounds)
    }

    fn count_within(&self, bounds: &Range<u64>) -> u64 {
        self.within(bounds).map(|part| length(&part)).sum()
    }

    pub(super) fn insert(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.count += length(&range) - self.count_within(&range);
            self.ranges.insert(range);
        }
    }

    pub(super) fn remove(&mut self, range: Range<u64>) {
        if !range.is_empty() && self.ranges.overlaps(&range) {
            self.count -= self.count_within(&range);
            self.ranges.remove(range);
        }
    }
}

impl Extend<Range<u64>> for Units {
    fn extend<T: IntoIterator<Item = Range<u64>>>(&mut self, ranges: T) {
        ranges.into_iter().for_each(|range| self.insert(range));
    }
}

impl FromIterator<Range<u64>> for Units {
    fn from_iter<T: IntoIterator<Item = Range<u64>>>(ranges: T) -> Self {
        let mut units = Self::default();
        units.extend(ranges);
        units
    }
}
