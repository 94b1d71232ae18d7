//! Comparing the space map with what a full walk reaches, and making them agree.

use std::collections::BTreeMap;

use super::group::{GroupAllocator, defer};
use super::pages::Pages;
use crate::Result;
use crate::device::Repair;
use crate::format::group::Groups;
use crate::format::pointer::Extent;
use crate::format::root::Root;
use crate::format::spacemap::{Bitmap, PageId, State, Totals};

/// The units that a walk has reached.
pub(crate) struct Reachable {
    groups: Groups,
    /// The number of regions in each group.
    regions: Vec<u64>,
    /// By group and region.
    marked: BTreeMap<(usize, u64), Box<Bitmap>>,
}

impl Reachable {
    pub(crate) fn new(groups: Groups, root: &Root) -> Self {
        Self { groups, regions: root.spaces().map(|space| space.regions).collect(), marked: BTreeMap::new() }
    }

    /// Marks an extent. False if it lies outside the pool, or overlaps one marked before.
    pub(crate) fn mark(&mut self, extent: Extent) -> bool {
        let Some((group, &regions)) = self.groups.iter().zip(&self.regions).nth(extent.address.group())
        else {
            return false;
        };
        let (region, start) = group.geometry.split(extent.address.local());
        let run = start..start + group.geometry.span(extent.units);
        if region >= regions || run.end > group.geometry.region_units {
            return false;
        }
        let bitmap = self.marked.entry((group.number, region)).or_insert_with(|| Box::new(Bitmap::empty()));
        let is_new = bitmap.count(run.clone(), State::Used) == 0;
        bitmap.set(run, State::Used);
        is_new
    }

    fn region(&self, group: usize, region: u64) -> Bitmap {
        self.marked.get(&(group, region)).map_or_else(Bitmap::empty, |bitmap| (**bitmap).clone())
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

impl GroupAllocator {
    /// Reads all of a freshly opened map into memory, for an audit that goes on beside writers.
    pub(super) fn load_all(&mut self) {
        self.pages.load_all();
    }

    /// Compares a freshly opened map with `reachable`, and adds the differences to `audit`.
    pub(super) fn audit(&mut self, reachable: &Reachable, audit: &mut SpaceAudit) -> Result<()> {
        self.audit_beneath(self.pages.top(), reachable, audit).map(drop)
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
            let (units, reached) =
                (self.pages.all_units(), reachable.region(self.group().number, page.number));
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
    pub(super) fn sweep(&mut self, reachable: &Reachable) -> Result<()> {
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
        let reached = reachable.region(self.group().number, page.number);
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

    /// Verifies every copy of every page of a freshly opened map, and hands over each outcome.
    pub(super) fn repair(&mut self, report: &mut dyn FnMut(Result<Repair>)) {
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
