//! Areas that are rewritten in place. They are mirrored on every layout, since
//! rewriting part of a stripe would put the rest of it at risk.

use super::Volume;
use super::extents::{Bytes, Piece, Stripes};
use crate::format::ids::Address;
use crate::format::pointer::Extent;
use crate::format::{Malformed, UNIT, units_for};
use crate::{Fault, Result};

impl Volume {
    /// The units that an area holds.
    pub(crate) fn mirrored_units(&self, area: &[Extent]) -> u32 {
        area.iter().map(|extent| self.geometry().layout.mirrored_units(extent.units)).sum()
    }

    /// How many copies of an area [`Self::read_mirrored`] can be asked for.
    pub(crate) fn mirrored_copies(&self) -> usize {
        let (roster, layout) = (self.roster(), self.geometry().layout);
        let members = |column| roster.sources().filter(|(seat, _)| seat.column == column).count();
        (layout.parity as usize + 1) * (0..layout.columns).map(members).max().unwrap_or(0)
    }

    /// Cuts `bytes` into the pieces that they are in one of an area's `parity + 1` parts.
    fn mirrored_pieces<B: Bytes>(
        &self,
        area: &[Extent],
        part: u32,
        mut first: u32,
        mut bytes: B,
    ) -> Result<Vec<Piece<B>>> {
        let (geometry, mut left, mut pieces) = (self.geometry(), units_for(bytes.as_ref().len()), Vec::new());
        Stripes::new(geometry, area)?;
        let columns = geometry.layout.columns;
        for extent in area {
            let (span, capacity) =
                (geometry.span(extent.units), geometry.layout.mirrored_units(extent.units));
            let skipped = first.min(capacity);
            let (mut row, mut wanted) = (part * capacity + skipped, left.min(capacity - skipped));
            (first, left) = (first - skipped, left - wanted);
            for shard in 0..columns.min(span) {
                let rows = (span - shard).div_ceil(columns);
                let taken = wanted.min(rows.saturating_sub(row));
                if taken > 0 {
                    let address = Address(extent.address.0 + u64::from(shard + row * columns));
                    pieces.push(Piece::at(geometry, address, bytes.cut(taken as usize * UNIT)));
                }
                (row, wanted) = (row.saturating_sub(rows), wanted - taken);
            }
        }
        if left == 0 { Ok(pieces) } else { Err(Malformed("mirrored area").into()) }
    }

    /// Writes whole units to every copy of an area, from its unit `first` on.
    pub(crate) fn write_mirrored(&self, area: &[Extent], first: u32, bytes: &[u8]) -> Result<()> {
        let mut parts = 0..=self.geometry().layout.parity;
        parts.try_for_each(|part| self.write_pieces(&self.mirrored_pieces(area, part, first, bytes)?))
    }

    /// Reads whole units of one copy of an area, and verifies nothing. After a crash or damage the
    /// copies differ, and any one may be the only one with a given unit. What lies on a member
    /// that is away or unreadable comes back as zeros, and it fails only if all of it does.
    pub(crate) fn read_mirrored(
        &self,
        area: &[Extent],
        first: u32,
        copy: usize,
        buffer: &mut [u8],
    ) -> Result<()> {
        let (roster, parts) = (self.roster(), self.geometry().layout.parity as usize + 1);
        let mut outcome = Err(Fault::Unreadable.into());
        for Piece { column, offset, bytes } in
            self.mirrored_pieces(area, (copy % parts) as u32, first, buffer)?
        {
            let source = roster.sources().filter(|(seat, _)| seat.column == column).nth(copy / parts);
            let read =
                source.ok_or(Fault::Unreadable.into()).and_then(|(_, member)| member.read(offset, bytes));
            if read.is_err() {
                bytes.fill(0);
            }
            outcome = outcome.or(read);
        }
        outcome
    }
}
