//! How much of a file has arrived from the kernel's cache without a gap.
//!
//! Cached writes arrive on several threads, so a later one may be kept while an earlier one finds no
//! room. A file that is being written in order is then cut at the gap, and holds no zeros that nobody wrote.

use std::collections::BTreeMap;
use std::ops::Range;

/// A file with more gaps than this is not being written in order.
const MAX_GAPS: usize = 64;

pub(super) struct Written {
    /// Every byte below this was there before, or has been written since.
    end: u64,
    /// The ends of the ranges that have been written beyond it, by their starts. `None` for a file not written in order.
    beyond: Option<BTreeMap<u64, u64>>,
}

impl Written {
    /// For a file whose first `size` bytes are to stay, whatever is lost later.
    pub(super) fn new(size: u64) -> Self {
        Self { end: size, beyond: Some(BTreeMap::new()) }
    }

    /// Returns how many of the bytes lie beyond the prefix that was there.
    pub(super) fn add(&mut self, range: Range<u64>) -> u64 {
        let gained_bytes = range.end.saturating_sub(range.start.max(self.end));
        let Some(beyond) = self.beyond.as_mut().filter(|_| gained_bytes > 0) else { return gained_bytes };
        beyond.entry(range.start).and_modify(|end| *end = range.end.max(*end)).or_insert(range.end);
        while let Some(first) = beyond.first_entry().filter(|first| *first.key() <= self.end) {
            self.end = self.end.max(first.remove());
        }
        self.beyond.take_if(|beyond| beyond.len() > MAX_GAPS);
        gained_bytes
    }

    /// The size to cut the file to, if a write has been lost.
    pub(super) fn prefix(&self) -> Option<u64> {
        self.beyond.is_some().then_some(self.end)
    }
}

#[test]
fn the_prefix_ends_at_the_first_gap() {
    let mut written = Written::new(10);
    assert_eq!([30..40, 4..20, 50..60, 0..8].map(|range| written.add(range)), [10, 10, 10, 0]);
    assert_eq!(written.prefix(), Some(20));
    written.add(20..30);
    assert_eq!(written.prefix(), Some(40));
    (0..100).for_each(|at| _ = written.add(100 + 10 * at..105 + 10 * at));
    assert_eq!(written.prefix(), None);
}
