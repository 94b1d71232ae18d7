//! The space map: a bitmap page per region, under a radix index.
//!
//! Every page has three fixed slots and is written to them in turn, so the
//! newest root's version and its fallback's both survive the next write.

use std::ops::Range;

use super::UNIT;
use super::ids::{Address, Generation};
use super::wire::{Decoded, Wire, ensure, wire_struct};

const WORDS: usize = 255;
/// The most units that one bitmap page describes.
pub(crate) const REGION_UNITS: u32 = WORDS as u32 * 64;
/// Summaries in an index page.
pub(crate) const FANOUT: u64 = 64;
/// Bitmaps are level 0.
pub(crate) const LEVELS: u32 = 5;
pub(crate) const SLOTS: u32 = 3;
pub(crate) const MAX_REGIONS: u64 = FANOUT.pow(LEVELS - 1);
const MAX_UNITS: u64 = MAX_REGIONS * REGION_UNITS as u64;

/// A page's place in the index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PageId {
    pub level: u32,
    pub number: u64,
}

impl PageId {
    pub(crate) fn region(number: u64) -> Self {
        Self { level: 0, number }
    }

    /// The page that covers all of `regions`.
    pub(crate) fn top(regions: u64) -> Self {
        let level = (0..LEVELS).find(|&level| FANOUT.pow(level) >= regions);
        Self { level: level.unwrap_or(LEVELS - 1), number: 0 }
    }

    pub(crate) fn first_region(self) -> u64 {
        self.regions().start
    }

    pub(crate) fn regions(self) -> Range<u64> {
        let width = FANOUT.pow(self.level);
        self.number * width..(self.number + 1) * width
    }

    /// The page above, and this page's position in it.
    pub(crate) fn parent(self) -> (Self, usize) {
        let parent = Self { level: self.level + 1, number: self.number / FANOUT };
        (parent, (self.number % FANOUT) as usize)
    }

    pub(crate) fn child(self, position: usize) -> Self {
        Self { level: self.level - 1, number: self.number * FANOUT + position as u64 }
    }
}

wire_struct! {
    /// What a page holds, in brief, so that a search need not read it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Totals {
        pub used: u64,
        pub pending: u64,
        /// The earliest generation that freed a unit that is still pending.
        pub oldest_pending: Option<Generation>,
        /// No free run is longer.
        pub longest_free: u32,
    }
    valid = |t| t.used <= MAX_UNITS && t.pending <= MAX_UNITS;
}

impl Totals {
    pub(crate) fn merge(self, other: Self) -> Self {
        Self {
            used: self.used + other.used,
            pending: self.pending + other.pending,
            oldest_pending: self.oldest_pending.into_iter().chain(other.oldest_pending).min(),
            longest_free: self.longest_free.max(other.longest_free),
        }
    }
}

wire_struct! {
    /// What a parent knows of a page: which of its slots is in use, its checksum and its totals.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Summary {
        pub slot: u32,
        /// XXH3-64 of the page's unit, little-endian.
        pub checksum: [u8; 8],
        pub totals: Totals,
    }
    valid = |s| s.slot < SLOTS;
}

pub(crate) fn page_checksum(unit: &[u8]) -> [u8; 8] {
    twox_hash::XxHash3_64::oneshot(unit).to_le_bytes()
}

wire_struct! {
    /// The space map's part of a root record.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct SpaceRoot {
        /// The regions that have been brought into use.
        pub regions: u64,
        /// No address from here on has ever been allocated.
        pub end: Address,
        pub top: Summary,
    }
    valid = |s| (1..=MAX_REGIONS).contains(&s.regions) && s.end.0 <= MAX_UNITS;
}

/// The summaries of an index page as a unit.
pub(crate) fn index_to_unit(summaries: &Vec<Summary>) -> Vec<u8> {
    let mut unit = summaries.encode();
    unit.resize(UNIT, 0);
    unit
}

pub(crate) fn index_from_unit(mut unit: &[u8]) -> Decoded<Vec<Summary>> {
    let summaries = Vec::<Summary>::take(&mut unit)?;
    ensure(summaries.len() as u64 <= FANOUT, "space index")?;
    Ok(summaries)
}

/// The state of one unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Free,
    Used,
    /// Freed, and perhaps still reachable from an older root. The number picks
    /// one of the page's two batches.
    Pending(usize),
}

/// Two bits for each unit of a region, in two planes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Bitmap {
    /// For each batch of pending units, the last generation that added to it.
    pub batches: [Option<Generation>; 2],
    low: [u64; WORDS],
    high: [u64; WORDS],
}

impl Bitmap {
    pub(crate) fn empty() -> Self {
        Self { batches: [None; 2], low: [0; WORDS], high: [0; WORDS] }
    }

    /// The units of one word that are in `state`.
    fn word(&self, word: usize, state: State) -> u64 {
        let (low, high) = (self.low[word], self.high[word]);
        match state {
            State::Free => !low & !high,
            State::Used => low & !high,
            State::Pending(0) => !low & high,
            State::Pending(_) => low & high,
        }
    }

    /// Each word that `units` touches, with the mask of those units in it.
    fn masks(units: Range<u32>) -> impl Iterator<Item = (usize, u64)> {
        let words = if units.is_empty() { 0..0 } else { units.start / 64..units.end.div_ceil(64) };
        words.map(move |word| {
            let from = units.start.saturating_sub(word * 64);
            let to = (units.end - word * 64).min(64);
            (word as usize, (u64::MAX >> (64 - (to - from))) << from)
        })
    }

    pub(crate) fn count(&self, units: Range<u32>, state: State) -> u32 {
        Self::masks(units).map(|(word, mask)| (self.word(word, state) & mask).count_ones()).sum()
    }

    pub(crate) fn set(&mut self, units: Range<u32>, state: State) {
        let low = matches!(state, State::Used | State::Pending(1));
        let high = matches!(state, State::Pending(_));
        for (word, mask) in Self::masks(units) {
            self.low[word] = self.low[word] & !mask | if low { mask } else { 0 };
            self.high[word] = self.high[word] & !mask | if high { mask } else { 0 };
        }
    }

    /// The first of `units` that is (or, with `matching` false, is not) in `state`.
    pub(crate) fn find(&self, units: Range<u32>, state: State, matching: bool) -> Option<u32> {
        Self::masks(units).find_map(|(word, mask)| {
            let bits = self.word(word, state);
            let hits = if matching { bits } else { !bits } & mask;
            (hits != 0).then(|| word as u32 * 64 + hits.trailing_zeros())
        })
    }

    /// The maximal runs of `state` within `units`.
    pub(crate) fn runs(&self, mut units: Range<u32>, state: State) -> impl Iterator<Item = Range<u32>> {
        std::iter::from_fn(move || {
            let start = self.find(units.clone(), state, true)?;
            units.start = self.find(start..units.end, state, false).unwrap_or(units.end);
            Some(start..units.start)
        })
    }

    /// Little-endian words: two generations (0 for none), the low plane, the high plane.
    pub(crate) fn to_unit(&self) -> Vec<u8> {
        let batches = self.batches.map(|batch| batch.map_or(0, |generation| generation.0));
        let words = batches.iter().chain(&self.low).chain(&self.high);
        words.flat_map(|word| word.to_le_bytes()).collect()
    }

    pub(crate) fn from_unit(mut unit: &[u8]) -> Decoded<Self> {
        let mut bitmap = Self::empty();
        let mut next = || Wire::take(&mut unit).map(u64::from_le_bytes);
        for batch in &mut bitmap.batches {
            *batch = Some(Generation(next()?)).filter(|generation| generation.0 != 0);
        }
        for word in bitmap.low.iter_mut().chain(&mut bitmap.high) {
            *word = next()?;
        }
        Ok(bitmap)
    }
}

const _: () = assert!((2 + 2 * WORDS) * 8 == UNIT);
