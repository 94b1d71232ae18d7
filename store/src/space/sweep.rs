//! Comparing the space map with what a full walk reaches, and making them agree.

use std::collections::BTreeMap;

use super::allocator::{Allocator, defer};
use super::pages::Pages;
use crate::Result;
use crate::device::Repair;
use crate::format::bytes_in;
use crate::format::geometry::{Geometry, HEADER_UNITS};
use crate::format::ids::Address;
use crate::format::pointer::Extent;
use crate::format::spacemap::{Bitmap, PageId, SpaceRoot, State, Totals};

/// The units that a walk has reached.
pub(crate) struct Reachable {
    geometry: Geometry,
    regions: u64,
    marked: BTreeMap<u64, Box<Bitmap>>,
}

impl Reachable {
    pub(crate) fn new(geometry: Geometry, space: &SpaceRoot) -> Self {
        Self { geometry, regions: space.regions, marked: BTreeMap::new() }
    }

    /// Marks an extent. False if it lies outside the pool, or overlaps one marked before.
    pub(crate) fn mark(&mut self, extent: Extent) -> bool {
        let (region, start) = self.geometry.split(extent.address);
        let run = start..start + self.geometry.span(extent.units);
        if region >= self.regions || run.end > self.geometry.region_units {
            return false;
        }
        let bitmap = self.marked.entry(region).or_insert_with(|| Box::new(Bitmap::empty()));
        let is_new = bitmap.count(run.clone(), State::Used) == 0;
        bitmap.set(run, State::Used);
        is_new
    }

    fn region(&self, region: u64) -> Bitmap {
        self.marked.get(&region).map_or_else(Bitmap::empty, |bitmap| (**bitmap).clone())
    }
}

/// How the space map differs from a walk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SpaceAudit {
    /// Marked used, and not reached.
    pub leaked_units: u64,
    /// Reached, and not marked used.
    pub unprotected_units: u64,
    /// Pages whose summary misstates them.
    pub wrong_summaries: u64,
}

impl Allocator {
    /// Reads all of a freshly opened map into memory, for an audit that goes on beside writers.
    pub(crate) fn load_all(&mut self) {
        self.pages.load_all();
    }

    /// Compares a freshly opened map with `reachable`.
    pub(crate) fn audit(&mut self, reachable: &Reachable) -> Result<SpaceAudit> {
        let mut audit = SpaceAudit::default();
        self.audit_beneath(self.pages.top(), reachable, &mut audit)?;
        Ok(audit)
    }

    fn audit_beneath(
        &mut self,
        page: PageId,
        reachable: &Reachable,
        audit: &mut SpaceAudit,
    ) -> Result<Totals> {
        let mut totals = Totals::default();
        if page.level > 0 {
            for child in self.pages.children(page) {
                totals = totals.merge(self.audit_beneath(child, reachable, audit)?);
            }
        } else {
            let (units, reached) = (self.pages.all_units(), reachable.region(page.number));
            let bitmap = self.pages.bitmap(page.number)?;
            totals = Pages::totals_of(bitmap, units.clone());
            let both = reached.runs(units.clone(), State::Used).map(|run| bitmap.count(run, State::Used));
            let both = u64::from(both.sum::<u32>());
            audit.leaked_units += totals.used - both;
            audit.unprotected_units += u64::from(reached.count(units, State::Used)) - both;
        }
        audit.wrong_summaries += u64::from(self.pages.summary(page)?.totals != totals);
        Ok(totals)
    }

    /// Makes exactly the `reachable` units used, and rebuilds pages that are lost.
    /// It must come before any allocation in its transaction.
    pub(crate) fn sweep(&mut self, reachable: &Reachable) -> Result<()> {
        self.sweep_beneath(self.pages.top(), reachable, false)
    }

    fn sweep_beneath(&mut self, page: PageId, reachable: &Reachable, mut lost: bool) -> Result<()> {
        match self.pages.load(page) {
            Err(error) if error.is_damage() => {
                self.pages.blank(page)?;
                lost = true;
            }
            loaded => loaded?,
        }
        if page.level > 0 {
            return self
                .pages
                .children(page)
                .try_for_each(|child| self.sweep_beneath(child, reachable, lost));
        }
        let (units, generation) = (self.pages.all_units(), self.generation());
        let reached = reachable.region(page.number);
        let bitmap = self.pages.bitmap(page.number)?;
        if lost {
            // Any unit of a lost page may have been pending for an older root.
            bitmap.set(units.clone(), State::Used);
        }
        let unreached = reached.runs(units.clone(), State::Free);
        let leaked: Vec<_> = unreached.flat_map(|run| bitmap.runs(run, State::Used)).collect();
        leaked.into_iter().for_each(|run| defer(bitmap, run, generation));
        reached.runs(units, State::Used).for_each(|run| bitmap.set(run, State::Used));
        self.pages.recount(page.number)
    }

    /// On the members that are being resilvered, zeroes all space that is not in use, and preallocates what
    /// is preallocated on the other members. The map must be freshly opened.
    pub(crate) fn clear_joining(&mut self) -> Result<()> {
        let (vdev, all) = (self.pages.vdev.clone(), Address(0)..self.pages.root.end);
        let geometry = vdev.geometry();
        for region in 0..self.pages.root.regions {
            let mut units = self.units_within(region, &all);
            while let Some(start) = self.pages.bitmap(region)?.find(units.clone(), State::Used, false) {
                let used = self.pages.bitmap(region)?.find(start..units.end, State::Used, true);
                units.start = used.unwrap_or(units.end);
                vdev.clear_joining(self.pages.addresses(region, start..units.start))?;
            }
            let header = geometry.header_offset(region);
            vdev.preallocate(header..header + bytes_in(HEADER_UNITS))?;
        }
        vdev.preallocate(geometry.offset(Address(0))..geometry.member_bytes(self.reserve_end()))
    }

    /// Zeroes what is free, region by region from `first`, until about `budget_bytes` are done.
    /// Returns the region to go on with. It must come before any allocation in its transaction.
    pub(crate) fn zero_free(&mut self, first: u64, budget_bytes: u64) -> Result<Option<u64>> {
        let (mut bytes, reserve, end) = (0, self.reserve_end(), self.pages.root.end);
        for region in first..self.pages.root.regions {
            if bytes >= budget_bytes {
                return Ok(Some(region));
            }
            let units = self.pages.all_units();
            let runs: Vec<_> = self.pages.bitmap(region)?.runs(units, State::Free).collect();
            for run in runs {
                let run = self.pages.addresses(region, run);
                let split = reserve.clamp(run.start, run.end);
                // The reserve must stay preallocated on the host.
                for (part, stays_allocated) in [(run.start..split, true), (split..run.end.min(end), false)] {
                    if !part.is_empty() {
                        bytes += bytes_in(part.end.0 - part.start.0);
                        self.pages.vdev.zero(part, stays_allocated)?;
                    }
                }
            }
            // Reading the page is work too.
            bytes += 1 << 20;
        }
        Ok(None)
    }

    /// Verifies every copy of every page of a freshly opened map, and hands over each outcome.
    pub(crate) fn repair(&mut self, report: &mut dyn FnMut(Result<Repair>)) {
        let mut due = vec![self.pages.top()];
        while let Some(page) = due.pop() {
            let outcome = self.pages.repair(page);
            if outcome.is_ok() && page.level > 0 {
                due.extend(self.pages.children(page));
            }
            report(outcome);
        }
    }
}
