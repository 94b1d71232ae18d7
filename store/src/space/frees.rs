//! The blocks that a transaction has freed, with the births that the space map does not keep.
//!
//! They let a writer reuse space although a reader lags behind, if that reader cannot reach it.

use std::ops::Range;

use crate::format::ids::{Generation, Txg};

/// No more than this many are remembered. The others stay pending until no reader lags.
pub(crate) const MAX_FREES: usize = 1 << 17;

/// A run of units that is pending.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Free {
    pub(super) group: usize,
    pub(super) region: u64,
    pub(super) units: Range<u32>,
    /// When it was written, or earlier.
    pub birth: Txg,
    /// The txg of the last root that reaches it.
    pub last_txg: Txg,
    /// The generation of the first root that does not reach it.
    pub generation: Generation,
    /// Whether it held a node of one of the pool's own trees.
    pub is_pool_metadata: bool,
}

impl Free {
    pub(crate) fn bytes(&self) -> u64 {
        crate::format::bytes_in(self.units.len() as u64)
    }

    /// Adds `new` to a list, as part of the last entry if it continues that.
    pub(super) fn push(frees: &mut Vec<Self>, new: Self) {
        let count = frees.len();
        match frees.last_mut() {
            Some(last)
                if last.units.end == new.units.start
                    && *last == (Self { units: last.units.clone(), ..new }) =>
            {
                last.units.end = new.units.end;
            }
            _ if count < MAX_FREES => frees.push(new),
            _ => {}
        }
    }
}
