//! Choosing, freeing and releasing the units of one group, within one transaction.
//!
//! Every address here is local to the group.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::frees::Free;
use super::holes::Freed;
use super::pages::Pages;
use crate::device::Vdev;
use crate::format::Malformed;
use crate::format::group::Group;
use crate::format::ids::{Address, Generation, Txg};
use crate::format::pointer::{Extent, Extents};
use crate::format::spacemap::{Bitmap, PageId, SpaceRoot, State, Totals};
use crate::{Error, Result};

/// How far apart the copies of a block are put, where there is room.
const COPY_DISTANCE_UNITS: u32 = 256;

#[cfg(test)]
thread_local! {
    /// A fault for tests to switch on, which the simulator must detect: freed space is reused at once.
    pub(crate) static REUSES_EARLY: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// How much of the reserve a write may take. A pool that is full for new data still has room to remove files,
/// and one that is full for that still has room to destroy snapshots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Priority {
    /// File contents: none.
    Data,
    /// The metadata of a change that adds something: a quarter.
    Grow,
    /// Removing files, and changing properties: a half.
    Remove,
    /// Destroying datasets and snapshots: all.
    Destroy,
}

/// A sequence of allocations that is kept contiguous.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    /// The first, second or third copies of blocks.
    Copy(usize),
    /// Metadata that the host's disk has no room for anywhere else.
    Reserve,
}

pub(super) struct GroupAllocator {
    pub(super) pages: Pages,
    /// The generation that this transaction will commit as.
    generation: Generation,
    /// The first address past the group's size.
    limit: Address,
    /// Where each copy's stream looks first. They start low, so a pool stays compact.
    cursors: [Address; 3],
    /// The span of all that this transaction has allocated.
    touched: Option<Range<Address>>,
    /// The blocks that this transaction has made pending.
    frees: Vec<Free>,
    /// Free addresses that are promised to others, and that this transaction must leave.
    set_aside: u64,
    pub(super) is_in_bucket: bool,
}

impl GroupAllocator {
    /// The map of a new group, with its reserve preallocated on the host.
    pub(super) fn create(vdev: Arc<Vdev>, group: Group, size: Option<u64>) -> Result<Self> {
        let mut allocator = Self::open(vdev, group, SpaceRoot::default(), Generation(1), size);
        allocator.pages.add_region()?;
        allocator.preallocate_reserve()?;
        allocator.pages.root.end = allocator.pages.root.end.max(allocator.reserve_end());
        Ok(allocator)
    }

    pub(super) fn preallocate_reserve(&self) -> Result<()> {
        let Pages { vdev, group, .. } = &self.pages;
        vdev.preallocate(group, group.offset(Address(0))..group.geometry.member_bytes(self.reserve_end()))
    }

    pub(super) fn group(&self) -> &Group {
        &self.pages.group
    }

    /// The first address that the host's disks have no room for.
    pub(super) fn host_limit(&self) -> Address {
        self.pages.vdev.host_limit(self.group())
    }

    pub(super) fn open(
        vdev: Arc<Vdev>,
        group: Group,
        root: SpaceRoot,
        generation: Generation,
        size: Option<u64>,
    ) -> Self {
        let (limit, first) = (vdev.limit(&group, size), Address(group.geometry.reserve_units.into()));
        Self {
            is_in_bucket: vdev.bucket().is_some(),
            pages: Pages::open(vdev, group, root),
            generation,
            limit,
            cursors: [first; 3],
            touched: None,
            frees: Vec::new(),
            set_aside: 0,
        }
    }

    pub(super) fn set_size(&mut self, size: Option<u64>) {
        self.limit = self.pages.vdev.limit(self.group(), size);
    }

    /// Leaves `units` free for others, or as many as are free, both in the pool and on the host's disk.
    pub(super) fn set_aside(&mut self, units: u64) {
        self.set_aside = 0;
        if units > 0 {
            let on_host = self.host_limit();
            let spare = self.room_below(on_host, Priority::Data).saturating_sub(units);
            // Space that the host has no room for is set aside too. The reserve is
            // preallocated, so it needs none.
            self.set_aside = self.room(Priority::Data) - spare;
        }
    }

    pub(super) fn set_generation(&mut self, generation: Generation) {
        self.generation = generation;
    }

    pub(super) fn totals(&self) -> Totals {
        self.pages.root.top.totals
    }

    pub(super) fn reserve_end(&self) -> Address {
        Address(self.pages.group.geometry.reserve_units.into())
    }

    /// The units of the reserve that `priority` must leave.
    fn kept_from(&self, priority: Priority) -> u64 {
        let quarters = match priority {
            Priority::Data => 4,
            Priority::Grow => 3,
            Priority::Remove => 2,
            Priority::Destroy => 0,
        };
        self.reserve_end().0 * quarters / 4
    }

    /// The addresses that `priority` may take now.
    pub(super) fn room(&self, priority: Priority) -> u64 {
        self.room_below(self.limit, priority)
    }

    /// The same, if the pool could not grow to `limit`.
    pub(super) fn room_below(&self, limit: Address, priority: Priority) -> u64 {
        let Totals { used, pending, .. } = self.totals();
        self.limit.min(limit).0.saturating_sub(used + pending + self.kept_from(priority) + self.set_aside)
    }

    /// Allocates one copy of a block of `units`, in pieces if it must.
    pub(super) fn allocate(&mut self, units: u32, stream: Stream, priority: Priority) -> Result<Extents> {
        let span = self.pages.group.geometry.span(units);
        if self.room(priority) < span.into() {
            return Err(Error::PoolFull);
        }
        let Stream::Copy(copy) = stream else {
            let reserve = self.reserve_end();
            let free = self.pages.bitmap(0)?.count(0..reserve.0 as u32, State::Free);
            if u64::from(free) < self.kept_from(priority) + u64::from(span) {
                return Err(Error::PoolFull);
            }
            return self.gather(units, Address(0)..reserve);
        };

        let distance = COPY_DISTANCE_UNITS.min(self.pages.all_units().end / 8);
        let apart = copy.checked_sub(1).map(|before| Address(self.cursors[before].0 + u64::from(distance)));
        let from = self.cursors[copy].max(apart.unwrap_or_default());
        let found = match self.find_or_grow(span, from) {
            Ok(None) | Err(Error::HostFull { .. }) => None,
            found => found?,
        };
        let extents = match found {
            Some(address) => Extents::from_slice(&[self.claim(address, units)?]),
            None => self.gather(units, self.reserve_end()..self.limit)?,
        };
        let last = extents[extents.len() - 1];
        self.cursors[copy] = Address(last.address.0 + u64::from(self.pages.group.geometry.span(last.units)));
        Ok(extents)
    }

    fn find_or_grow(&mut self, span: u32, from: Address) -> Result<Option<Address>> {
        loop {
            if let Some(found) = self.find(self.pages.top(), span, &(from..self.limit))? {
                return Ok(Some(found));
            }
            let next = self.pages.addresses(self.pages.root.regions, 0..0).start;
            if next >= self.limit || span > self.pages.all_units().end {
                return Ok(None);
            }
            self.pages.add_region()?;
        }
    }

    /// Allocates `units` within `range`: in one run if there is one, else in the first free pieces.
    fn gather(&mut self, mut units: u32, range: Range<Address>) -> Result<Extents> {
        let (geometry, top) = (self.pages.group.geometry, self.pages.top());
        if let Some(address) = self.find(top, geometry.span(units), &range)? {
            return Ok(Extents::from_slice(&[self.claim(address, units)?]));
        }
        let mut extents = Extents::new();
        while units > 0 {
            let Some(address) = self.find(top, geometry.span(1), &range)? else {
                extents.iter().try_for_each(|&extent| self.free_now(extent))?;
                return Err(Error::PoolFull);
            };
            let (region, _) = geometry.split(address);
            let within = self.units_within(region, &(address..range.end));
            let run = self.pages.bitmap(region)?.runs(within, State::Free).next().unwrap_or_default();
            let piece = units.min(geometry.units_in_span(run.len() as u32));
            extents.push(self.claim(address, piece)?);
            units -= piece;
        }
        Ok(extents)
    }

    /// The units of `region` that lie in `range`.
    pub(super) fn units_within(&self, region: u64, range: &Range<Address>) -> Range<u32> {
        let all = self.pages.addresses(region, self.pages.all_units());
        let clamp = |address: Address| (address.clamp(all.start, all.end).0 - all.start.0) as u32;
        clamp(range.start)..clamp(range.end)
    }

    /// The first run of `span` free addresses within `range`, beneath `page`.
    fn find(&mut self, page: PageId, span: u32, range: &Range<Address>) -> Result<Option<Address>> {
        let (geometry, regions) = (self.pages.group.geometry, page.regions());
        let overlaps =
            geometry.join(regions.start, 0) < range.end && range.start < geometry.join(regions.end, 0);
        if !overlaps || self.pages.summary(page)?.totals.longest_free < span {
            return Ok(None);
        }
        if page.level > 0 {
            let mut found = self.pages.children(page).map(|child| self.find(child, span, range));
            return found.find_map(Result::transpose).transpose();
        }
        let mut units = self.units_within(page.number, range);
        let bitmap = self.pages.bitmap(page.number)?;
        while let Some(start) = bitmap.find(units.clone(), State::Free, true) {
            if start + span > units.end {
                break;
            }
            match bitmap.find(start..start + span, State::Free, false) {
                Some(obstacle) => units.start = obstacle,
                None => return Ok(Some(geometry.join(page.number, start))),
            }
        }
        Ok(None)
    }

    fn claim(&mut self, address: Address, units: u32) -> Result<Extent> {
        let extent = Extent { address, units };
        let (region, run) = self.locate(extent)?;
        self.pages.bitmap(region)?.set(run.clone(), State::Used);
        self.pages.changed(region, |totals| totals.used += run.len() as u64)?;
        let end = self.pages.addresses(region, run).end;
        self.pages.root.end = self.pages.root.end.max(end);
        let touched = self.touched.take().unwrap_or(address..end);
        self.touched = Some(touched.start.min(address)..touched.end.max(end));
        Ok(extent)
    }

    fn locate(&self, extent: Extent) -> Result<(u64, Range<u32>)> {
        let geometry = self.pages.group.geometry;
        let (region, start) = geometry.split(extent.address);
        let end = start + geometry.span(extent.units);
        if end > geometry.region_units {
            return Err(Malformed("address").into());
        }
        Ok((region, start..end))
    }

    /// Like `locate`, for an extent that must be in use.
    fn locate_used(&mut self, extent: Extent) -> Result<(u64, Range<u32>)> {
        let (region, run) = self.locate(extent)?;
        match self.pages.bitmap(region)?.find(run.clone(), State::Used, false) {
            Some(_) => Err(Malformed("reference to free space").into()),
            None => Ok((region, run)),
        }
    }

    /// Frees an extent that no committed root has ever reached.
    pub(super) fn free_now(&mut self, extent: Extent) -> Result<()> {
        let (region, run) = self.locate_used(extent)?;
        self.pages.bitmap(region)?.set(run.clone(), State::Free);
        self.note_free(region, run.clone());
        self.cursors[0] = self.cursors[0].min(extent.address.max(self.reserve_end()));
        let longest = self.pages.all_units().end;
        self.pages.changed(region, |totals| {
            totals.used = totals.used.saturating_sub(run.len() as u64);
            totals.longest_free = longest;
        })
    }

    /// Frees an extent that a committed root may reach. It stays pending until released.
    pub(super) fn free_later(&mut self, extent: Extent) -> Result<()> {
        #[cfg(test)]
        if REUSES_EARLY.get() {
            return self.free_now(extent);
        }
        let (region, run) = self.locate_used(extent)?;
        let generation = self.generation;
        let bitmap = self.pages.bitmap(region)?;
        defer(bitmap, run.clone(), generation);
        let oldest = bitmap.batches.into_iter().flatten().min();
        self.pages.changed(region, |totals| {
            totals.used = totals.used.saturating_sub(run.len() as u64);
            totals.pending += run.len() as u64;
            totals.oldest_pending = oldest;
        })
    }

    /// As [`Self::free_later`], for part of a block that the roots of these txgs may reach, the last included.
    pub(super) fn free_block_later(
        &mut self,
        extent: Extent,
        txgs: Range<Txg>,
        is_pool_metadata: bool,
    ) -> Result<()> {
        self.free_later(extent)?;
        let ((region, units), generation) = (self.locate(extent)?, self.generation);
        let free = Free {
            group: self.group().number,
            region,
            units,
            birth: txgs.start,
            last_txg: txgs.end,
            generation,
            is_pool_metadata,
        };
        Free::push(&mut self.frees, free);
        Ok(())
    }

    pub(super) fn take_frees(&mut self) -> Vec<Free> {
        std::mem::take(&mut self.frees)
    }

    /// Makes pending runs free ahead of their batches.
    pub(super) fn release_early(&mut self, frees: &[Free], freed: Freed) -> Result<()> {
        let mut regions = BTreeSet::new();
        let number = self.group().number;
        for free in frees.iter().filter(|free| free.group == number) {
            for batch in 0..self.pages.bitmap(free.region)?.batches.len() {
                self.release_batch(free.region, free.units.clone(), batch)?;
            }
            regions.insert(free.region);
        }
        for region in regions {
            let units = self.pages.all_units();
            let bitmap = self.pages.bitmap(region)?;
            for batch in 0..bitmap.batches.len() {
                if bitmap.count(units.clone(), State::Pending(batch)) == 0 {
                    bitmap.batches[batch] = None;
                }
            }
            self.finish_release(region, freed)?;
        }
        Ok(())
    }

    pub(super) fn generation(&self) -> Generation {
        self.generation
    }

    /// Frees what has been pending since `through` or earlier.
    pub(super) fn release(&mut self, through: Generation, freed: Freed) -> Result<()> {
        self.release_beneath(self.pages.top(), through, freed)
    }

    fn release_beneath(&mut self, page: PageId, through: Generation, freed: Freed) -> Result<()> {
        if self.pages.summary(page)?.totals.oldest_pending.is_none_or(|oldest| oldest > through) {
            return Ok(());
        }
        if page.level > 0 {
            return self
                .pages
                .children(page)
                .try_for_each(|child| self.release_beneath(child, through, freed));
        }
        let units = self.pages.all_units();
        for batch in 0..self.pages.bitmap(page.number)?.batches.len() {
            if self.pages.bitmap(page.number)?.batches[batch].take_if(|last| *last <= through).is_some() {
                self.release_batch(page.number, units.clone(), batch)?;
            }
        }
        self.finish_release(page.number, freed)
    }

    fn release_batch(&mut self, region: u64, units: Range<u32>, batch: usize) -> Result<()> {
        let bitmap = self.pages.bitmap(region)?;
        let runs: Vec<_> = bitmap.runs(units, State::Pending(batch)).collect();
        runs.iter().for_each(|run| bitmap.set(run.clone(), State::Free));
        runs.into_iter().for_each(|run| self.note_free(region, run));
        Ok(())
    }

    /// A bucket is told of every unit that becomes free, since that is how it learns which of its objects are dead.
    fn note_free(&self, region: u64, run: Range<u32>) {
        if self.is_in_bucket {
            self.pages.vdev.discard(&self.pages.group, self.pages.addresses(region, run));
        }
    }

    fn finish_release(&mut self, region: u64, freed: Freed) -> Result<()> {
        if let Some(least_units) = freed.least_hole_units().filter(|_| !self.is_in_bucket) {
            self.discard_free(region, &(Address(0)..self.pages.root.end), least_units)?;
        }
        self.pages.recount(region)
    }

    /// The addresses that this transaction has allocated lie within this span.
    pub(super) fn touched(&self) -> Option<Range<Address>> {
        self.touched.clone()
    }

    /// Writes the map, for the root record to name.
    pub(super) fn save(&mut self) -> Result<SpaceRoot> {
        self.pages.save()
    }
}

/// Makes `run` pending as of `generation`.
///
/// A page has two batches of pending units, which is enough for one per generation while no reader pins an
/// old root. When both are taken, the run joins the younger batch and delays its release. The older batch is
/// never delayed, so space keeps coming back.
pub(super) fn defer(bitmap: &mut Bitmap, run: Range<u32>, generation: Generation) {
    let position = |wanted| bitmap.batches.iter().position(|batch| *batch == wanted);
    let younger = usize::from(bitmap.batches[1] > bitmap.batches[0]);
    let batch = position(Some(generation)).or(position(None)).unwrap_or(younger);
    bitmap.batches[batch] = Some(generation);
    bitmap.set(run, State::Pending(batch));
}
