//! The counts, kept in step with the index and the sums.

use std::sync::Arc;

use super::index::{Index, flush_tree};
use crate::Result;
use crate::block::{BlockWriter, Compression, Contents, Encoding};
use crate::crypto::Seal;
use crate::device::Vdev;
use crate::format::UNIT;
use crate::format::ids::{Address, Txg};
use crate::format::node::Key;
use crate::format::pointer::{Local, Placement};
use crate::format::sharing::{Count, Handle, Listed, Listing, SharingRoot};
use crate::format::wire::ensure;
use crate::tree::{Item, Limits, Tree};

/// Hits on scattered blocks rewrite a leaf each, so leaves are small.
const NODE_BYTES: usize = 2 * UNIT - 192;

pub(crate) struct Table {
    pub(super) counts: Tree,
    pub(super) index: Index,
    pub(super) backlog: Backlog,
    listed: Listed,
    is_suspended: bool,
    has_leaked: bool,
}

/// The releases that have been put off for lack of room.
pub(super) struct Backlog {
    /// The number of backlog items in the count tree.
    pub items: u32,
    pub postponed: Vec<Address>,
    pub node_bytes: usize,
    /// The free space at the last look. It is cached, because asking the host costs more than a release.
    pub room_bytes: u64,
}

impl Backlog {
    fn new(items: u32, node_bytes: usize) -> Self {
        Self { items, postponed: Vec::new(), node_bytes, room_bytes: 0 }
    }

    fn forget_room(&mut self) {
        self.room_bytes = 0;
    }
}

impl Count {
    /// The count of a record whose only reference is `local`.
    pub(crate) fn one(local: &Local, listing: Option<Listing>) -> Self {
        Self {
            references: 1,
            written: local.birth,
            placement: local.placement.clone(),
            source: None,
            listing,
        }
    }

    fn from_item(item: &Item) -> Result<Self> {
        let count: Self = item.value.decode()?;
        ensure(Self::key(count.placement.address()) == item.key, "block count")?;
        Ok(count)
    }
}

impl Table {
    pub(crate) fn open(vdev: &Arc<Vdev>, root: &SharingRoot, limits: Limits) -> Self {
        let tree = |root: &Option<_>, contents, limits| {
            let encoding = Encoding::new(Seal::PLAIN, Compression::Lz4);
            Tree::open(vdev.clone(), root.clone(), encoding, contents, limits)
        };
        let node_bytes = limits.node_bytes.min(NODE_BYTES);
        Self {
            counts: tree(&root.counts, Contents::PoolMetadata, Limits { node_bytes, ..limits }),
            index: Index::open(|contents, limits| tree(&root.index, contents, limits), limits),
            backlog: Backlog::new(root.backlog, node_bytes),
            listed: root.listed,
            is_suspended: root.is_suspended,
            has_leaked: false,
        }
    }

    pub(crate) fn get(&self, address: Address) -> Result<Option<Count>> {
        let key = Count::key(address);
        self.counts.get(key)?.map(|value| Count::from_item(&Item { key, value })).transpose()
    }

    /// Whether a block has a count that can be read and trusted.
    pub(crate) fn is_counted(&self, placement: &Placement) -> bool {
        let count = self.get(placement.address()).ok().flatten();
        !self.is_suspended && count.is_some_and(|count| count.placement == *placement)
    }

    /// The counts from `first` on. An unreadable node yields one error, and then the rest follow.
    pub(crate) fn counts_from(&self, first: Address) -> impl Iterator<Item = Result<Count>> {
        self.counts.range(Count::key(first)..Count::KEYS.end).map(|item| Count::from_item(&item?))
    }

    /// The keys that the index has stored.
    pub(crate) fn index_keys(&self) -> impl Iterator<Item = Result<Key>> {
        self.index.tree.range(Key::MIN..Key::MAX).map(|item| Ok(item?.key))
    }

    /// The counts that are listed under `handle`, less those that damage hides.
    pub(super) fn find(&self, handle: Handle) -> impl Iterator<Item = Count> {
        self.listed_at(handle, self.index.find(handle))
    }

    /// The counts that were listed under `handle` since the last flush. It reads no node of the index.
    pub(super) fn find_recent(&self, handle: Handle) -> impl Iterator<Item = Count> {
        self.listed_at(handle, self.index.recent(handle))
    }

    fn listed_at(
        &self,
        handle: Handle,
        addresses: impl IntoIterator<Item = Address>,
    ) -> impl Iterator<Item = Count> {
        let counts = addresses.into_iter().filter_map(|address| self.get(address).ok()?);
        counts.filter(move |count| {
            !self.is_suspended && count.listing.as_ref().is_some_and(|it| it.handle == handle)
        })
    }

    /// Puts `new` in the place of `old`, which is what the table has for that block. A failure changes nothing.
    pub(crate) fn replace(&mut self, old: Option<&Count>, new: Option<&Count>) -> Result<()> {
        let Some(key) = new.or(old).map(|count| Count::key(count.placement.address())) else { return Ok(()) };
        match new {
            Some(count) => self.counts.put(key, count)?,
            None => self.counts.remove_range(key..key.successor())?,
        }
        self.index.replace(old.and_then(Count::index_key), new.and_then(Count::index_key));
        self.listed.replace(old, new);
        Ok(())
    }

    /// Lists a block under a live reference, unless it is listed. It does no harm if that fails.
    pub(super) fn list(&mut self, local: &Local, listing: Listing) {
        let Ok(old) = self.get(local.placement.address()) else { return };
        if !self.is_suspended && old.as_ref().is_none_or(|old| old.listing.is_none()) {
            let new =
                Count { listing: Some(listing), ..old.clone().unwrap_or_else(|| Count::one(local, None)) };
            let _ = self.replace(old.as_ref(), Some(&new));
        }
    }

    /// Adds a reference to a block that `find` gave, unless it has been freed since.
    pub(super) fn acquire(&mut self, found: &Count) -> bool {
        let is_same = |now: &Count| now.listing == found.listing && now.placement == found.placement;
        let Some(old) = self.get(found.placement.address()).ok().flatten().filter(is_same) else {
            return false;
        };
        self.replace(Some(&old), Some(&Count { references: old.references + 1, ..old.clone() })).is_ok()
    }

    pub(super) fn share(&mut self, local: &Local, source: Option<Key>) -> Result<()> {
        ensure(local.placement.is_record, "shared block")?;
        if self.is_suspended {
            return Ok(());
        }
        let old = self.get(local.placement.address())?;
        let mut new = old.clone().unwrap_or_else(|| Count::one(local, None));
        ensure(new.placement == local.placement, "block count")?;
        // The source of the oldest reference is kept, since a replica is the
        // likeliest to have that one already.
        if new.references == 1 {
            new.source = source;
        }
        new.references += 1;
        self.replace(old.as_ref(), Some(&new))
    }

    pub(super) fn release(
        &mut self,
        writer: &BlockWriter,
        placement: &Placement,
        birth: Txg,
        references: u32,
    ) -> Result<()> {
        match self.get_to_release(placement.address())? {
            Lookup::Counted(count) if self.has_room(writer) => self.lower(writer, &count, references),
            Lookup::Counted(count) => {
                ensure(u64::from(references) <= count.references, "block count")?;
                (0..references).try_for_each(|_| self.postpone(placement.address()))
            }
            Lookup::Uncounted => {
                ensure(references == 1, "block count")?;
                writer.free_unshared(placement, birth)
            }
            Lookup::Unknown => Ok(()),
        }
    }

    /// If the count cannot be read, the block is not freed. A recount later finds that the reference is gone.
    pub(super) fn get_to_release(&mut self, address: Address) -> Result<Lookup> {
        match self.get(address) {
            Ok(count) if !self.is_suspended => {
                Ok(count.map_or(Lookup::Uncounted, |it| Lookup::Counted(it.into())))
            }
            Err(error) if !error.is_damage() => Err(error),
            _ => {
                self.note_leak();
                Ok(Lookup::Unknown)
            }
        }
    }

    pub(super) fn lower(&mut self, writer: &BlockWriter, count: &Count, references: u32) -> Result<()> {
        ensure(u64::from(references) <= count.references, "block count")?;
        match count.references - u64::from(references) {
            0 => self
                .replace(Some(count), None)
                .and_then(|()| writer.free_unshared(&count.placement, count.written)),
            references => self.replace(Some(count), Some(&Count { references, ..count.clone() })),
        }
    }

    /// While it is suspended, no record is freed, listed or found.
    pub(crate) fn set_suspended(&mut self, is_suspended: bool) {
        self.is_suspended = is_suspended;
    }

    /// The counts and the index, for tests to forge.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn trees(&mut self) -> [&mut Tree; 2] {
        [&mut self.counts, &mut self.index.tree]
    }

    pub(super) fn note_leak(&mut self) {
        self.has_leaked = true;
    }

    pub(super) fn has_met_damage(&self) -> bool {
        self.has_leaked || self.index.has_met_damage
    }

    pub(super) fn is_over_budget(&self) -> bool {
        self.counts.is_over_budget() || self.index.is_over_budget()
    }

    pub(super) fn flush_cost_bytes(&self) -> u64 {
        self.counts.flush_cost_bytes() + self.index.flush_cost_bytes(self.listed.blocks)
    }

    /// Writes out changes until the table is within its memory budget. The index's edits stay in memory if
    /// they can, since applying many to a leaf at once costs less.
    pub(super) fn spill(&mut self, writer: &BlockWriter, birth: Txg) -> Result<()> {
        self.backlog.forget_room();
        if self.index.is_over_budget() {
            self.index.flush(writer, birth)?;
        }
        flush_tree(&mut self.counts, writer, birth).map(drop)
    }

    /// Writes everything, for the root record to name.
    pub(crate) fn flush(&mut self, writer: &BlockWriter, birth: Txg) -> Result<SharingRoot> {
        Ok(SharingRoot {
            backlog: self.store_postponed()?,
            counts: flush_tree(&mut self.counts, writer, birth)?,
            index: self.index.flush(writer, birth)?,
            listed: self.listed,
            is_suspended: self.is_suspended,
        })
    }
}

pub(super) enum Lookup {
    Counted(Box<Count>),
    Uncounted,
    Unknown,
}
