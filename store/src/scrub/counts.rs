//! Counting the references to each record, and comparing the stored counts with the result.

use std::collections::BTreeMap;

use super::findings::Findings;
use super::inventory::Owner;
use crate::Result;
use crate::dataset::reclaim;
use crate::format::Wire;
use crate::format::ids::{Address, Checksum, Txg};
use crate::format::node::Key;
use crate::format::pointer::Placement;
use crate::format::sharing::{Count, Listed, SharingRoot};
use crate::sharing::Table;
use crate::txn::{Store, Txn};

const CHUNK_UNITS: u64 = 1024;
/// The counts that are corrected between two looks at the room that is left.
const COUNTS_PER_STEP: usize = 16;

/// The references that a walk has met: a bit for each record, and 8 bytes more if it is shared.
#[derive(Default)]
pub(super) struct Census {
    chunks: BTreeMap<u64, Chunk>,
    /// Where the shared records lie that have no usable count, for one to be made.
    uncounted: Vec<Placement>,
}

#[derive(Default)]
struct Chunk {
    starts: [u64; CHUNK_UNITS as usize / 64],
    /// Each shared record's unit, ascending, and its references beyond the first.
    repeats: Vec<(u16, u32)>,
}

impl Chunk {
    fn position(&self, unit: u64) -> Result<usize, usize> {
        self.repeats.binary_search_by_key(&(unit as u16), |repeat| repeat.0)
    }
}

impl Census {
    /// Counts a reference to a record. True if it is the first.
    pub(super) fn add(&mut self, placement: &Placement, stored: &Table) -> bool {
        let address = placement.address();
        let (chunk, unit) =
            (self.chunks.entry(address.0 / CHUNK_UNITS).or_default(), address.0 % CHUNK_UNITS);
        let (word, bit) = (&mut chunk.starts[unit as usize / 64], 1 << (unit % 64));
        if std::mem::replace(word, *word | bit) & bit == 0 {
            return true;
        }
        match chunk.position(unit) {
            Ok(at) => chunk.repeats[at].1 = chunk.repeats[at].1.saturating_add(1),
            Err(at) => {
                chunk.repeats.insert(at, (unit as u16, 1));
                if !stored.is_counted(placement) {
                    self.uncounted.push(placement.clone());
                }
            }
        }
        false
    }

    fn references(&self, address: Address) -> u64 {
        let (chunk, unit) = (self.chunks.get(&(address.0 / CHUNK_UNITS)), address.0 % CHUNK_UNITS);
        chunk.map_or(0, |chunk| {
            let repeats = chunk.position(unit).map_or(0, |at| chunk.repeats[at].1);
            (chunk.starts[unit as usize / 64] >> (unit % 64) & 1) + u64::from(repeats)
        })
    }
}

/// How the stored table differs from a census.
#[derive(Default)]
pub(super) struct Audit {
    /// The counts that are too low: each one's address, stored count and right count.
    too_low: Vec<(Address, u64, u64)>,
    too_high: u64,
    /// Whether the index or the sums disagree with the counts.
    is_inconsistent: bool,
}

impl Audit {
    /// Reads the whole table. It fails if any of that is damaged.
    pub(super) fn take(store: &Store, root: &SharingRoot, census: &Census) -> Result<Self> {
        const MAX_DESCRIBED: usize = 100;
        let hash = |key: Key| u128::from_le_bytes(Checksum::of(&key.encode()).0);
        let (table, mut audit) = (store.sharing_table(root), Self::default());
        let (mut listed, mut keys) = (Listed::default(), 0);
        for count in table.counts_from(Address(0)) {
            let count = count?;
            let (address, stored) = (count.placement.address(), count.references);
            let right = census.references(address);
            audit.too_high += u64::from(stored > right);
            if stored < right && audit.too_low.len() < MAX_DESCRIBED {
                audit.too_low.push((address, stored, right));
            }
            listed.replace(None, Some(&count));
            keys ^= count.index_key().map_or(0, hash);
        }
        let uncounted = census.uncounted.iter().take(MAX_DESCRIBED).map(Placement::address);
        audit.too_low.extend(uncounted.map(|address| (address, 1, census.references(address))));
        for key in table.index_keys() {
            keys ^= hash(key?);
        }
        audit.is_inconsistent = keys != 0 || listed != root.listed;
        Ok(audit)
    }

    /// Counts may be too high unless the pool `is_settled`.
    pub(super) fn report(&self, is_settled: bool, findings: &mut Findings) {
        for (Address(unit), stored, right) in &self.too_low {
            let problem = format!("the block at unit {unit} has {right} references, and a count of {stored}");
            findings.problem(Owner::Sharing, problem);
        }
        if is_settled && self.too_high > 0 {
            findings.problem(Owner::Sharing, format!("counts that are too high: {}", self.too_high));
        }
        if self.is_inconsistent {
            findings.problem(Owner::Sharing, "its index or its totals disagree with its counts");
        }
    }
}

/// A recount's work on the table.
pub(super) enum Correction {
    None,
    InPlace,
    /// The table is dropped, and made again from what can be read of it.
    Afresh(Option<Box<Table>>),
}

impl Correction {
    /// `audit` is `None` for a table that is damaged.
    pub(super) fn plan(store: &Store, root: &SharingRoot, audit: Option<&Audit>) -> Self {
        match audit {
            // While the table was suspended, its blocks may have been freed and overwritten,
            // so nothing of it is kept.
            _ if root.is_suspended => Self::Afresh(None),
            Some(Audit { too_low, too_high: 0, is_inconsistent: false }) if too_low.is_empty() => Self::None,
            Some(Audit { is_inconsistent: false, .. }) => Self::InPlace,
            _ => Self::Afresh(Some(store.sharing_table(root).into())),
        }
    }

    pub(super) fn keeps_table(&self) -> bool {
        !matches!(self, Self::Afresh(_))
    }

    pub(super) fn reads_old_table(&self) -> bool {
        matches!(self, Self::Afresh(Some(_)))
    }

    /// What must be committed together with the sweep.
    pub(super) fn begin(&self, txn: &Txn) -> Result<()> {
        let mut table = txn.blocks.table();
        if !self.keeps_table() {
            *table = txn.store().sharing_table(&SharingRoot::default());
        }
        table.set_suspended(!matches!(self, Self::None));
        table.forget_backlog()
    }

    /// Sets every count right, over several commits if room is short.
    pub(super) fn finish(&self, txn: &mut Txn, census: &Census) -> Result<()> {
        if matches!(self, Self::None) {
            return Ok(());
        }
        let mut next = Address(0);
        loop {
            let step = |table: &Table| table.counts_from(next).flatten().take(COUNTS_PER_STEP).collect();
            let counts: Vec<Count> = match self {
                Self::Afresh(old) => old.as_deref().map(step).unwrap_or_default(),
                _ => step(&txn.blocks.table()),
            };
            let Some(last) = counts.last() else { break };
            next = Address(last.placement.address().0 + 1);
            counts.into_iter().try_for_each(|count| correct(txn, census, count))?;
        }
        for placement in &census.uncounted {
            let count = Count {
                references: 1,
                written: Txg(0),
                placement: placement.clone(),
                source: None,
                listing: None,
            };
            correct(txn, census, count)?;
        }
        txn.blocks.table().set_suspended(false);
        Ok(())
    }
}

fn correct(txn: &mut Txn, census: &Census, count: Count) -> Result<()> {
    let address = count.placement.address();
    let right =
        Some(Count { references: census.references(address), ..count }).filter(|it| it.references > 0);
    let stored = txn.blocks.table().get(address)?;
    if stored == right {
        return Ok(());
    }
    txn.blocks.table().replace(stored.as_ref(), right.as_ref())?;
    txn.settle()?;
    if reclaim::is_cramped(txn) { txn.checkpoint() } else { Ok(()) }
}
