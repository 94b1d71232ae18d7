//! Writing a record only if the pool does not have it.
//!
//! A candidate is given its reference before it is read back, so that no other
//! thread can free it meanwhile. Hashing, reading and writing hold no lock.

use std::cell::RefCell;

use super::Blocks;
use super::table::Table;
use crate::block::{Encoding, is_zero, slots, verify_records};
use crate::crypto::{Domain, Fingerprint, Seal};
use crate::format::ids::{Address, Txg};
use crate::format::padded;
use crate::format::pointer::{Copies, Local, Pointer};
use crate::format::sharing::{Count, Listing};
use crate::{Error, Result};

thread_local! {
    static READ_BACK: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// One record's search for a block that holds it.
struct Search {
    fingerprint: Fingerprint,
    length: usize,
    copies: Copies,
    /// The candidates that have been tried.
    tried: Vec<Address>,
    found: Option<Pointer>,
}

impl Search {
    /// Takes a reference to the first block among `counts` that is untried, has the copies that
    /// are wanted, and whose voucher matches this record.
    fn pick(
        &mut self,
        domain: &Domain,
        birth: Txg,
        mut counts: impl Iterator<Item = Count>,
    ) -> Option<(Count, Pointer)> {
        let count = counts.find(|count| {
            let is_vouched = count.voucher().is_some_and(|voucher| {
                voucher.portable.logical_bytes as usize == self.length
                    && domain.accepts(&self.fingerprint, voucher)
            });
            is_vouched
                && count.placement.copy_count() == self.copies
                && !self.tried.contains(&count.placement.address())
        })?;
        self.tried.push(count.placement.address());
        let pointer =
            Pointer { portable: count.voucher()?.portable.clone(), local: reference(&count, birth)? };
        Some((count, pointer))
    }
}

pub(super) fn reference(count: &Count, birth: Txg) -> Option<Local> {
    Some(Local { birth, checksum: count.listing.as_ref()?.checksum, placement: count.placement.clone() })
}

/// The searches for a batch's records. A record of zeros has none.
pub(super) struct Searches {
    domain: Domain,
    each: Vec<Option<Search>>,
}

impl Searches {
    /// Whether a record has to be written.
    pub(super) fn is_new(&self, at: usize) -> bool {
        self.each[at].as_ref().is_some_and(|search| search.found.is_none())
    }
}

impl Blocks {
    /// Looks for each record of a batch. A failure leaves no reference taken.
    pub(super) fn search_all(
        &self,
        &Encoding { ref seal, copies, .. }: &Encoding,
        birth: Txg,
        buffer: &mut [u8],
        lengths: &[usize],
    ) -> Result<Searches> {
        let domain = seal.domain();
        let records = slots(buffer, lengths.iter().copied()).zip(lengths);
        let records: Vec<&[u8]> = records.map(|(slot, &length)| &slot[..length]).collect();
        let begin = |record: &&[u8]| {
            let fingerprint = (!is_zero(record)).then(|| domain.fingerprint(record))?;
            Some(Search { fingerprint, length: record.len(), copies, tried: Vec::new(), found: None })
        };
        let mut each: Vec<Option<Search>> = records.iter().map(begin).collect();
        match self.search(seal, &domain, birth, &records, &mut each) {
            Ok(()) => Ok(Searches { domain, each }),
            Err(error) => self.drop_hits(&each, error),
        }
    }

    fn drop_hits<T>(&self, searches: &[Option<Search>], cause: Error) -> Result<T> {
        let mut hits = searches.iter().flatten().filter_map(|search| search.found.as_ref());
        hits.try_for_each(|hit| self.free(&hit.local.placement, hit.birth())).and(Err(cause))
    }

    /// Lists the records that have been written, and returns their pointers among those that were found.
    pub(super) fn end_searches(
        &self,
        Searches { domain, each }: Searches,
        written: Result<Vec<Option<Pointer>>>,
    ) -> Result<Vec<Option<Pointer>>> {
        let stored = written.or_else(|error| self.drop_hits(&each, error))?;
        let mut table = self.table();
        let pointers = each.into_iter().zip(stored).map(|outcome| match outcome {
            (Some(search), Some(pointer)) => self.enter(&mut table, &domain, search, pointer).map(Some),
            (search, _) => Ok(search.and_then(|search| search.found)),
        });
        pointers.collect()
    }

    /// Finds the records that are stored already, and takes a reference to each.
    fn search(
        &self,
        seal: &Seal,
        domain: &Domain,
        birth: Txg,
        records: &[&[u8]],
        searches: &mut [Option<Search>],
    ) -> Result<()> {
        let mut due: Vec<usize> = (0..searches.len()).collect();
        while !due.is_empty() {
            let mut pointers = Vec::new();
            due.retain(|&at| {
                let picked = searches[at].as_mut().and_then(|search| {
                    let table = self.table.read();
                    search.pick(domain, birth, table.find(search.fingerprint.handle()))
                });
                let held = picked.filter(|(count, _)| self.table().acquire(count));
                held.map(|(_, pointer)| pointers.push(pointer)).is_some()
            });
            let are_equal = self.hold(seal, &pointers, due.iter().map(|&at| records[at]));
            let mut rejected = Vec::new();
            for ((at, pointer), is_equal) in std::mem::take(&mut due).into_iter().zip(pointers).zip(are_equal)
            {
                match &mut searches[at] {
                    Some(search) if is_equal => search.found = Some(pointer),
                    _ => {
                        rejected.push(pointer);
                        due.push(at);
                    }
                }
            }
            rejected.iter().try_for_each(|pointer| self.free(&pointer.local.placement, birth))?;
        }
        Ok(())
    }

    /// Whether each pointer reads back as its record.
    fn hold<'a>(
        &self,
        seal: &Seal,
        pointers: &[Pointer],
        records: impl Iterator<Item = &'a [u8]>,
    ) -> Vec<bool> {
        let lengths = || pointers.iter().map(|pointer| pointer.portable.logical_bytes as usize);
        READ_BACK.with_borrow_mut(|buffer| {
            buffer.resize(buffer.len().max(lengths().map(padded).sum()), 0);
            let outcomes = verify_records(self.vdev(), seal, pointers, buffer);
            let compared = outcomes.into_iter().zip(slots(buffer, lengths())).zip(records);
            compared
                .map(|((outcome, slot), record)| outcome.is_ok() && slot[..record.len()] == *record)
                .collect()
        })
    }

    /// Adds a record that has just been written to the index. If this batch or another worker has added an
    /// equal one since the search, that one is shared instead.
    fn enter(
        &self,
        table: &mut Table,
        domain: &Domain,
        mut search: Search,
        written: Pointer,
    ) -> Result<Pointer> {
        let handle = search.fingerprint.handle();
        let twin = search.pick(domain, written.birth(), table.find_recent(handle));
        if let Some((_, twin)) = twin.filter(|(count, _)| table.acquire(count)) {
            return self.writer.free_unshared(&written.local.placement, written.birth()).map(|()| twin);
        }
        let voucher = Some(domain.vouch(&search.fingerprint, &written.portable));
        table.list(&written.local, Listing { handle, checksum: written.local.checksum, voucher });
        Ok(written)
    }
}
