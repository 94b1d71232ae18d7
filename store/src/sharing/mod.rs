//! Records with more than one reference: their counts, and deduplication.
//!
//! Invariants:
//!
//! 1. Only records are shared, and pointers carry no mark of it. So every free of a
//!    record consults the counts, which costs nothing in a pool that has none.
//! 2. A reference is made by a write, a dedup hit or [`Blocks::share`], is born then, and is
//!    given to [`Blocks::free`] once. Snapshots and clones make none: they hold the same one.
//! 3. A record without a count has one reference. A count is keyed by its block's first
//!    address, and lasts until the block is freed, so a counted block is always allocated.
//! 4. A count is never too low. It is too high by the releases in the backlog, and by
//!    what was beneath a lost node. A record whose count is unreadable is not freed.
//! 5. The index has one key for each count that has a listing. It only suggests: a hit is
//!    used once the stored block has been read back and found equal.
//! 6. A block is shared within one master key and cipher, or among plain datasets. Its
//!    references agree on its stored bytes. They agree on their portable halves too, unless
//!    a stream said otherwise, so whoever rewrites blocks must tell them apart by both.
//! 7. Each reference is charged to its dataset in full. Only the pool sees the saving.
//! 8. None of it needs a key, except to fingerprint a record.
//! 9. A block's copies never change. It is shared only with a dataset that asks for no more than it has.

mod backlog;
mod dedup;
mod index;
mod received;
mod table;

use std::ops::Deref;

use parking_lot::{RwLock, RwLockWriteGuard};

pub(crate) use received::Kinship;
pub(crate) use table::Table;

use self::dedup::Searches;
use crate::Result;
use crate::block::{BlockWriter, Encoding, Sealed};
use crate::device::Route;
use crate::format::UNIT;
use crate::format::ids::Txg;
use crate::format::node::Key;
use crate::format::pointer::{Local, Placement, Pointer};
use crate::space::Priority;

/// One transaction's way to make and drop references. Worker threads share it.
pub(crate) struct Blocks {
    writer: BlockWriter,
    table: RwLock<Table>,
}

/// A batch of records that is sealed, and has only to be written. It may hold references
/// to the records that the pool has already, so it must be given to [`Blocks::write_prepared`].
pub(crate) struct Prepared {
    sealed: Sealed,
    birth: Txg,
    searches: Option<Searches>,
    pub route: Route,
}

impl Prepared {
    /// How much is to be written.
    pub(crate) fn bytes(&self) -> usize {
        self.sealed.bytes()
    }
}

/// Blocks that are never shared are written directly.
impl Deref for Blocks {
    type Target = BlockWriter;

    fn deref(&self) -> &BlockWriter {
        &self.writer
    }
}

/// How much of `free_bytes` is left for new records, once they are in a table that lists `listed_blocks`.
pub(crate) fn room_for_records(free_bytes: u64, record_bytes: u32, listed_blocks: u64) -> u64 {
    // Generous shares of a count's three copies and of an index entry's two.
    const COUNT_BYTES: u64 = 1024;
    const KEY_BYTES: u64 = 128;
    let records = free_bytes / (u64::from(record_bytes) + COUNT_BYTES);
    let rewritten = listed_blocks.saturating_mul(KEY_BYTES).min(records.saturating_mul(4 * UNIT as u64));
    (records * u64::from(record_bytes)).saturating_sub(rewritten)
}

impl Blocks {
    pub(crate) fn new(writer: BlockWriter, table: Table) -> Self {
        Self { writer, table: RwLock::new(table) }
    }

    pub(crate) fn promise_records(&mut self) {
        self.writer.has_promised_records = true;
    }

    pub(crate) fn set_priority(&mut self, priority: Priority) {
        self.writer.priority = priority;
    }

    /// Locks the table of counts, which makes every worker that needs it wait.
    pub(crate) fn table(&self) -> RwLockWriteGuard<'_, Table> {
        self.table.write()
    }

    /// Stores a batch of records, which lie in `buffer` each at the next unit
    /// boundary, and which it overwrites. A record of zeros gets no pointer.
    pub(crate) fn write_records(
        &self,
        encoding: &Encoding,
        birth: Txg,
        buffer: &mut [u8],
        lengths: &[usize],
    ) -> Result<Vec<Option<Pointer>>> {
        let prepared = self.prepare(encoding, birth, buffer, lengths)?;
        self.write_prepared(prepared, buffer)
    }

    /// The first half of [`Self::write_records`], which is all that needs much of a core.
    pub(crate) fn prepare(
        &self,
        encoding: &Encoding,
        birth: Txg,
        buffer: &mut [u8],
        lengths: &[usize],
    ) -> Result<Prepared> {
        let searches =
            encoding.dedup.then(|| self.search_all(encoding, birth, buffer, lengths)).transpose()?;
        let sealed =
            encoding.seal_records(buffer, lengths, |at| searches.as_ref().is_none_or(|it| it.is_new(at)));
        Ok(Prepared { sealed, birth, searches, route: Route::Fastest })
    }

    /// The second half.
    pub(crate) fn write_prepared(&self, prepared: Prepared, buffer: &[u8]) -> Result<Vec<Option<Pointer>>> {
        let written = self.writer.write_sealed(prepared.sealed, prepared.birth, buffer, prepared.route);
        match prepared.searches {
            Some(searches) => self.end_searches(searches, written),
            None => written,
        }
    }

    /// Makes one more reference to a record. `local` is a live reference to it, at key `source` in its tree.
    /// The caller must keep the record under the same key and cipher. A failure changes nothing.
    pub(crate) fn share(&self, local: &Local, source: Option<Key>, birth: Txg) -> Result<Local> {
        self.table().share(local, source).map(|()| Local { birth, ..local.clone() })
    }

    /// Drops a reference, and frees its block if that was the last.
    pub(crate) fn free(&self, placement: &Placement, birth: Txg) -> Result<()> {
        self.free_many(placement, birth, 1)
    }

    /// Drops several references to one block.
    pub(crate) fn free_many(&self, placement: &Placement, birth: Txg, references: u32) -> Result<()> {
        match placement.is_record {
            true => self.table().release(&self.writer, placement, birth, references),
            false => self.writer.free_unshared(placement, birth),
        }
    }

    /// About the most space that writing the counts and the index could take now.
    pub(crate) fn flush_cost_bytes(&self) -> u64 {
        self.table.read().flush_cost_bytes()
    }

    /// Spills the table if it has grown large. True if damage to it has left something for a recount.
    pub(crate) fn settle(&self, birth: Txg) -> Result<bool> {
        if self.table.read().is_over_budget() {
            self.table().spill(&self.writer, birth)?;
        }
        Ok(self.table.read().has_met_damage())
    }
}
