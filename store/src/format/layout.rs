//! How an extent is spread over members.
//!
//! An extent is one stripe. Its addresses are dealt out over the columns in turn,
//! from whichever its first lies in, and those that land in one column are a
//! *shard*. Parity shards come first. The content is cut into the others in order.

use std::ops::Range;

use super::wire::wire_struct;

/// The most members that a pool may be given.
pub(crate) const MAX_MEMBERS: usize = 32;
pub(crate) const MAX_PARITY: u32 = 3;

wire_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Layout {
        pub columns: u32,
        /// How many of the columns may be lost.
        pub parity: u32,
    }
    valid = |l| *l == Layout::MIRROR
        || ((1..=MAX_PARITY).contains(&l.parity) && (l.parity + 1..=MAX_MEMBERS as u32).contains(&l.columns));
}

impl Layout {
    /// One column, on any number of members. A single file is a mirror of one.
    pub(crate) const MIRROR: Self = Self { columns: 1, parity: 0 };

    pub(crate) fn data_columns(self) -> u32 {
        self.columns - self.parity
    }

    /// The units in the longest shard, and in each parity shard, of a stripe of `units`.
    pub(crate) fn rows(self, units: u32) -> u32 {
        units.div_ceil(self.data_columns())
    }

    /// The addresses that a stripe of `units` takes.
    pub(crate) fn span(self, units: u32) -> u32 {
        units + self.parity * self.rows(units)
    }

    /// The units of content that each data shard holds. The first may be one longer than the rest.
    pub(crate) fn data_shards(self, units: u32) -> impl Iterator<Item = Range<u32>> + Clone {
        let (short, long_shards) = (units / self.data_columns(), units % self.data_columns());
        let start = move |shard: u32| shard * short + shard.min(long_shards);
        (0..units.min(self.data_columns())).map(move |shard| start(shard)..start(shard + 1))
    }

    /// The units that an extent holds when it is mirrored instead: its shards, end
    /// to end, are cut into `parity + 1` copies. No shard is longer than a copy, so
    /// the copies of a unit all lie in different columns.
    pub(crate) fn mirrored_units(self, units: u32) -> u32 {
        self.span(units) / (self.parity + 1)
    }
}
