//! Areas that are rewritten in place. They are mirrored on every layout, since
//! rewriting part of a stripe would put the rest of it at risk.

use super::Volume;
use crate::Result;
use crate::format::pointer::Extent;
use crate::format::{Malformed, units_for};

impl Volume {
    /// The units that an area holds.
    pub(crate) fn mirrored_units(&self, area: &[Extent]) -> u32 {
        area.iter().map(|extent| self.geometry().layout.mirrored_units(extent.units)).sum()
    }

    /// How many copies of an area [`Self::read_mirrored`] can be asked for.
    pub(crate) fn mirrored_copies(&self) -> usize {
        1
    }

    fn within(area: &[Extent], mut first: u32, mut units: u32) -> Result<Vec<Extent>> {
        let mut parts = Vec::new();
        for extent in area {
            let (skipped, mut part) = (first.min(extent.units), *extent);
            part.address.0 += u64::from(skipped);
            part.units = units.min(extent.units - skipped);
            (first, units) = (first - skipped, units - part.units);
            parts.extend((part.units > 0).then_some(part));
        }
        if units == 0 { Ok(parts) } else { Err(Malformed("mirrored area").into()) }
    }

    /// Writes whole units to every copy of an area, from its unit `first` on.
    pub(crate) fn write_mirrored(&self, area: &[Extent], first: u32, bytes: &[u8]) -> Result<()> {
        self.write_extents(&Self::within(area, first, units_for(bytes.len()))?, bytes)
    }

    /// Reads whole units of one copy of an area, and verifies nothing. After a crash
    /// or damage the copies differ, and any one may be the only one with a given unit.
    pub(crate) fn read_mirrored(
        &self,
        area: &[Extent],
        first: u32,
        _copy: usize,
        buffer: &mut [u8],
    ) -> Result<()> {
        self.read_extents(&Self::within(area, first, units_for(buffer.len()))?, buffer)
    }
}
