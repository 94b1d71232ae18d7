//! What becomes of free space on the members: giving it back to the host, and zeroing it.
//!
//! Every address here is local to the group. A hole costs the host far more than a write, so the walks over all free space
//! ask `is_over` after each run and each region. If that says so, they return the address to go on from.

use std::ops::Range;

use super::group::GroupAllocator;
use crate::Result;
use crate::format::bytes_in;
use crate::format::geometry::HEADER_UNITS;
use crate::format::ids::Address;
use crate::format::spacemap::State;

/// Shorter runs of freed space stay in the pool's file, to be reused. A commit to a large dedup index frees thousands of single units.
const MIN_HOLE_UNITS: usize = 8;
/// From this length on, the host's time goes by the bytes and no longer by the number of holes.
const LONG_RUN_UNITS: usize = 256;

/// What becomes of the host's space under freed blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Freed {
    GoesBack,
    /// For a writer that programs are waiting for. Random writes leave so many short runs that punching them takes seconds.
    LongRunsGoBack,
    /// For a writer that is about to use it again. Punching holes and refilling them is slow.
    Stays,
}

impl Freed {
    pub(super) fn least_hole_units(self) -> Option<usize> {
        match self {
            Self::GoesBack => Some(MIN_HOLE_UNITS),
            Self::LongRunsGoBack => Some(LONG_RUN_UNITS),
            Self::Stays => None,
        }
    }
}

impl GroupAllocator {
    /// The free runs within `range` of a region.
    fn free_runs(&mut self, region: u64, range: &Range<Address>) -> Result<Vec<Range<Address>>> {
        let units = self.units_within(region, range);
        let runs: Vec<_> = self.pages.bitmap(region)?.runs(units, State::Free).collect();
        Ok(runs.into_iter().map(|run| self.pages.addresses(region, run)).collect())
    }

    /// Hands over each free run from `from` on. `visit` says whether it had any work with it.
    fn visit_free(
        &mut self,
        from: Address,
        is_over: &mut dyn FnMut() -> bool,
        visit: impl Fn(&Self, Range<Address>) -> Result<bool>,
    ) -> Result<Option<Address>> {
        let (geometry, rest) = (self.group().geometry, from..self.pages.root.end);
        for region in geometry.split(from).0..self.pages.root.regions {
            for run in self.free_runs(region, &rest)? {
                if visit(self, run.clone())? && is_over() {
                    return Ok(Some(run.end));
                }
            }
            if is_over() {
                return Ok(Some(geometry.join(region + 1, 0)));
            }
        }
        Ok(None)
    }

    /// Gives the host a free run, the reserve aside, if it has `least_units`. A bucket is given all of any run.
    fn discard(&self, run: Range<Address>, least_units: usize) -> bool {
        let (first, least_units) =
            if self.is_in_bucket { (Address(0), 1) } else { (self.reserve_end(), least_units) };
        let run = run.start.max(first)..run.end;
        let is_worth_it = run.end.0.saturating_sub(run.start.0) >= least_units as u64;
        if is_worth_it {
            self.pages.vdev.discard(self.group(), run);
        }
        is_worth_it
    }

    /// Gives the host the free runs of `least_units` or more within `range` of a region.
    pub(super) fn discard_free(
        &mut self,
        region: u64,
        range: &Range<Address>,
        least_units: usize,
    ) -> Result<()> {
        for run in self.free_runs(region, range)? {
            self.discard(run, least_units);
        }
        Ok(())
    }

    /// Tells a bucket of what lies beyond the end. A member that is a file is cut back to the end instead.
    fn discard_beyond_end(&self) -> Result<()> {
        let end = self.group().geometry.member_bytes(self.pages.root.end);
        self.pages.vdev.bucket().map_or(Ok(()), |bucket| bucket.free_beyond(end))
    }

    /// Gives the host what is free within `range`.
    pub(super) fn give_back(&mut self, range: Range<Address>) -> Result<()> {
        if range.end >= self.pages.root.end {
            self.discard_beyond_end()?;
        }
        let (geometry, range) = (self.group().geometry, range.start..range.end.min(self.pages.root.end));
        let regions =
            geometry.split(range.start).0..self.pages.root.regions.min(geometry.split(range.end).0 + 1);
        regions.into_iter().try_for_each(|region| self.discard_free(region, &range, 1))
    }

    /// Gives the host the free space from `from` on that is worth a hole.
    pub(super) fn trim(
        &mut self,
        from: Address,
        is_over: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Address>> {
        self.discard_beyond_end()?;
        self.visit_free(from, is_over, |group, run| Ok(group.discard(run, MIN_HOLE_UNITS)))
    }

    /// Zeroes what is free from `from` on. It must come before any allocation in its transaction.
    pub(super) fn zero_free(
        &mut self,
        from: Address,
        is_over: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Address>> {
        self.visit_free(from, is_over, |group, run| {
            let split = group.reserve_end().clamp(run.start, run.end);
            // The reserve must stay preallocated on the host.
            for (part, stays_allocated) in [(run.start..split, true), (split..run.end, false)] {
                if !part.is_empty() {
                    group.pages.vdev.zero(group.group(), part, stays_allocated)?;
                }
            }
            Ok(true)
        })
    }

    /// On the members that are being resilvered, zeroes the space from `from` on that is not in use, and preallocates
    /// what is preallocated on the other members. The map must be freshly opened.
    pub(super) fn clear_joining(
        &mut self,
        from: Address,
        is_over: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Address>> {
        if !self.pages.vdev.is_joined(self.group()) {
            return Ok(None);
        }
        let (vdev, group, rest) = (self.pages.vdev.clone(), *self.group(), from..self.pages.root.end);
        for region in group.geometry.split(from).0..self.pages.root.regions {
            let header = group.geometry.header_offset(region);
            vdev.preallocate(&group, header..header + bytes_in(HEADER_UNITS))?;
            let mut units = self.units_within(region, &rest);
            while let Some(start) = self.pages.bitmap(region)?.find(units.clone(), State::Used, false) {
                let used = self.pages.bitmap(region)?.find(start..units.end, State::Used, true);
                units.start = used.unwrap_or(units.end);
                vdev.clear_joining(&group, self.pages.addresses(region, start..units.start))?;
                if is_over() {
                    return Ok(Some(group.geometry.join(region, units.start)));
                }
            }
            if is_over() {
                return Ok(Some(group.geometry.join(region + 1, 0)));
            }
        }
        self.preallocate_reserve().map(|()| None)
    }
}
