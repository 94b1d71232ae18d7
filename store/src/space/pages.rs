//! The space map's pages: loaded when needed, saved to their next slot.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::device::{Repair, Vdev};
use crate::format::geometry::{FIXED_COPIES, HEADER_UNITS};
use crate::format::group::Group;
use crate::format::ids::Address;
use crate::format::spacemap::{
    Bitmap, FANOUT, PageId, SLOTS, SpaceRoot, State, Summary, Totals, index_from_unit, index_to_unit,
    page_checksum,
};
use crate::format::{Malformed, bytes_in};

/// With more bitmaps than this in memory, they are saved and dropped.
const CACHED_BITMAPS: usize = 1024;

pub(super) struct Pages {
    pub vdev: Arc<Vdev>,
    pub group: Group,
    pub root: SpaceRoot,
    bitmaps: BTreeMap<u64, Box<Bitmap>>,
    indexes: BTreeMap<PageId, Vec<Summary>>,
    dirty: BTreeSet<PageId>,
    /// Pages that have moved on to their next slot since the last commit. They stay there however often they
    /// are saved, because the other two slots belong to the newest root and its fallback.
    rotated: BTreeSet<PageId>,
}

impl Pages {
    pub(super) fn open(vdev: Arc<Vdev>, group: Group, root: SpaceRoot) -> Self {
        let (bitmaps, indexes, dirty, rotated) = Default::default();
        Self { vdev, group, root, bitmaps, indexes, dirty, rotated }
    }

    pub(super) fn top(&self) -> PageId {
        PageId::top(self.root.regions)
    }

    pub(super) fn all_units(&self) -> Range<u32> {
        0..self.group.geometry.region_units
    }

    /// The pages beneath an index page.
    pub(super) fn children(&self, page: PageId) -> impl Iterator<Item = PageId> + use<> {
        let regions = self.root.regions;
        let all = (0..FANOUT as usize).map(move |position| page.child(position));
        all.take_while(move |child| child.first_region() < regions)
    }

    pub(super) fn summary(&mut self, page: PageId) -> Result<&mut Summary> {
        if page == self.top() {
            return Ok(&mut self.root.top);
        }
        let (parent, position) = page.parent();
        Ok(self.index(parent)?.get_mut(position).ok_or(Malformed("space index"))?)
    }

    /// A page's stored unit, and where its copies lie.
    fn read(&mut self, page: PageId) -> Result<(Vec<u8>, [u64; FIXED_COPIES])> {
        let Summary { slot, checksum, .. } = *self.summary(page)?;
        let offsets = self.group.geometry.page_offsets(page, slot);
        Ok((
            self.vdev
                .read_good_fixed(self.group.columns(), &offsets, |unit| page_checksum(unit) == checksum)?,
            offsets,
        ))
    }

    fn index(&mut self, page: PageId) -> Result<&mut Vec<Summary>> {
        if !self.indexes.contains_key(&page) {
            let summaries = index_from_unit(&self.read(page)?.0)?;
            if summaries.len() != self.children(page).count() {
                return Err(Malformed("space index").into());
            }
            self.indexes.insert(page, summaries);
        }
        Ok(self.indexes.get_mut(&page).expect("it was just loaded"))
    }

    pub(super) fn bitmap(&mut self, region: u64) -> Result<&mut Bitmap> {
        if region >= self.root.regions {
            return Err(Malformed("address").into());
        }
        if !self.bitmaps.contains_key(&region) {
            self.shed()?;
            let bitmap = Bitmap::from_unit(&self.read(PageId::region(region))?.0)?;
            self.bitmaps.insert(region, Box::new(bitmap));
        }
        Ok(self.bitmaps.get_mut(&region).expect("it was just loaded"))
    }

    /// Reads every page that can be read, however many there are, so that later commits may reuse their slots.
    pub(super) fn load_all(&mut self) {
        self.load_beneath(self.top());
    }

    /// It passes over all that is beneath a lost index, so the work is bounded by what the members really hold.
    fn load_beneath(&mut self, page: PageId) {
        if page.level == 0 {
            let bitmap = self.read(page).ok().and_then(|(unit, _)| Bitmap::from_unit(&unit).ok());
            self.bitmaps.extend(bitmap.map(|bitmap| (page.number, Box::new(bitmap))));
        } else if self.index(page).is_ok() {
            self.children(page).for_each(|child| self.load_beneath(child));
        }
    }

    fn shed(&mut self) -> Result<()> {
        if self.bitmaps.len() >= CACHED_BITMAPS {
            self.save()?;
            self.bitmaps.clear();
        }
        Ok(())
    }

    /// What a bitmap's summary should say.
    pub(super) fn totals_of(bitmap: &Bitmap, units: Range<u32>) -> Totals {
        let count = |state| u64::from(bitmap.count(units.clone(), state));
        let longest = bitmap.runs(units.clone(), State::Free).map(|run| run.len() as u32).max();
        Totals {
            used: count(State::Used),
            pending: count(State::Pending(0)) + count(State::Pending(1)),
            oldest_pending: bitmap.batches.into_iter().flatten().min(),
            longest_free: longest.unwrap_or(0),
        }
    }

    /// Records one allocation or free in every summary above its region. `update` may raise `longest_free` and set
    /// `oldest_pending`, but not the reverse, so no other region need be looked at. [`Self::recount`] is for the rest.
    pub(super) fn changed(&mut self, region: u64, update: impl FnOnce(&mut Totals)) -> Result<()> {
        let totals = &mut self.summary(PageId::region(region))?.totals;
        let old = *totals;
        update(totals);
        let new = *totals;
        self.mark_above(region, |pages, page| {
            let totals = &mut pages.summary(page)?.totals;
            totals.used = totals.used.saturating_sub(old.used);
            totals.pending = totals.pending.saturating_sub(old.pending);
            *totals = totals.merge(new);
            Ok(())
        })
    }

    /// Marks a region's page as changed, and then has `update` bring each page above it up to date.
    fn mark_above(&mut self, region: u64, update: impl Fn(&mut Self, PageId) -> Result<()>) -> Result<()> {
        let mut page = PageId::region(region);
        self.dirty.insert(page);
        while page != self.top() {
            page = page.parent().0;
            update(self, page)?;
            self.dirty.insert(page);
        }
        Ok(())
    }

    fn total_up(&mut self, page: PageId) -> Result<()> {
        let totals = self.index(page)?.iter().map(|summary| summary.totals).reduce(Totals::merge);
        self.summary(page)?.totals = totals.unwrap_or_default();
        Ok(())
    }

    /// Recounts a region whose bitmap has changed in many places.
    pub(super) fn recount(&mut self, region: u64) -> Result<()> {
        let units = self.all_units();
        let totals = Self::totals_of(self.bitmap(region)?, units);
        self.summary(PageId::region(region))?.totals = totals;
        self.mark_above(region, Self::total_up)
    }

    /// Brings the next region into use.
    pub(super) fn add_region(&mut self) -> Result<()> {
        self.shed()?;
        let (region, geometry) = (self.root.regions, self.group.geometry);
        let header = geometry.header_offset(region);
        self.vdev.preallocate(&self.group, header..header + bytes_in(HEADER_UNITS))?;

        let top = PageId::top(region + 1);
        if region > 0 {
            // An index page's length follows from the number of regions, so it must be
            // loaded before that changes.
            self.summary(PageId::region(region - 1))?;
            if top != self.top() {
                self.indexes.insert(top, vec![self.root.top]);
            }
        }
        self.root.regions += 1;
        self.root.end = self.root.end.max(geometry.join(region, 1));
        let mut page = PageId::region(region);
        while page != top && page.first_region() == region {
            page = page.parent().0;
            self.indexes.entry(page).or_default().push(Summary::default());
        }
        self.bitmaps.insert(region, Box::new(Bitmap::empty()));
        self.recount(region)
    }

    /// Replaces a page that cannot be read, and all beneath it, with blank ones.
    pub(super) fn blank(&mut self, page: PageId) -> Result<()> {
        if page.level == 0 {
            self.bitmaps.insert(page.number, Box::new(Bitmap::empty()));
            return self.recount(page.number);
        }
        self.indexes.insert(page, self.children(page).map(|_| Summary::default()).collect());
        self.children(page).try_for_each(|child| self.blank(child))
    }

    /// Loads a page.
    pub(super) fn load(&mut self, page: PageId) -> Result<()> {
        match page.level {
            0 => self.bitmap(page.number).map(drop),
            _ => self.index(page).map(drop),
        }
    }

    /// Verifies every copy of a committed page.
    pub(super) fn repair(&mut self, page: PageId) -> Result<Repair> {
        let (good, offsets) = self.read(page)?;
        self.vdev.repair_fixed(self.group.columns(), &offsets, &good)
    }

    /// Writes the changed pages, children before the parents that checksum them.
    pub(super) fn save(&mut self) -> Result<SpaceRoot> {
        while let Some(&page) = self.dirty.first() {
            let unit = if page.level == 0 {
                let bitmap = &self.bitmaps[&page.number];
                let (unit, totals) = (bitmap.to_unit(), Self::totals_of(bitmap, self.all_units()));
                self.summary(page)?.totals = totals;
                unit
            } else {
                self.total_up(page)?;
                index_to_unit(self.index(page)?)
            };
            let step = u32::from(self.rotated.insert(page));
            let summary = self.summary(page)?;
            summary.slot = (summary.slot + step) % SLOTS;
            summary.checksum = page_checksum(&unit);
            let slot = summary.slot;
            self.vdev.write_fixed(
                self.group.columns(),
                &self.group.geometry.page_offsets(page, slot),
                &unit,
            )?;
            self.dirty.remove(&page);
        }
        Ok(self.root)
    }

    /// The addresses of `units` in `region`.
    pub(super) fn addresses(&self, region: u64, units: Range<u32>) -> Range<Address> {
        let geometry = self.group.geometry;
        geometry.join(region, units.start)..geometry.join(region, units.end)
    }
}
