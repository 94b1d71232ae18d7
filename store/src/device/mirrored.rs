//! Areas that are rewritten in place. They are mirrored on every layout, since
//! rewriting part of a stripe would put the rest of it at risk. An area lies in one group.

use super::extents::{Bytes, Piece, Route, Stripes};
use super::{Repair, Vdev};
use crate::format::group::Group;
use crate::format::ids::Address;
use crate::format::pointer::Extent;
use crate::format::wire::ensure;
use crate::format::{Malformed, UNIT, units_for};
use crate::{Fault, Result};

impl Vdev {
    /// The group that an area lies in. An empty or malformed one counts as in the first.
    fn group_of(&self, area: &[Extent]) -> Group {
        let groups = self.groups();
        *area.first().and_then(|extent| groups.at(extent.address).ok()).unwrap_or(&groups[0])
    }

    /// The units that an area holds.
    pub(crate) fn mirrored_units(&self, area: &[Extent]) -> u32 {
        let layout = self.group_of(area).geometry.layout;
        area.iter().map(|extent| layout.mirrored_units(extent.units)).sum()
    }

    /// How many copies of an area [`Self::read_mirrored`] can be asked for.
    pub(crate) fn mirrored_copies(&self, area: &[Extent]) -> usize {
        self.member_set().sources_in(&self.group_of(area)).count()
    }

    /// Cuts `bytes` into the pieces in which one of an area's `parity + 1` replicas stores them.
    fn mirrored_pieces<B: Bytes>(
        &self,
        area: &[Extent],
        part: u32,
        mut first: u32,
        mut bytes: B,
    ) -> Result<Vec<Piece<B>>> {
        let (group, mut left, mut pieces) =
            (self.group_of(area), units_for(bytes.as_ref().len()), Vec::new());
        Stripes::new(&self.groups(), area)?;
        ensure(area.iter().all(|extent| extent.address.group() == group.number), "mirrored area")?;
        let (geometry, columns) = (group.geometry, group.geometry.layout.columns);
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
                    pieces.push(Piece::at(&group, address, bytes.cut(taken as usize * UNIT)));
                }
                (row, wanted) = (row.saturating_sub(rows), wanted - taken);
            }
        }
        if left == 0 { Ok(pieces) } else { Err(Malformed("mirrored area").into()) }
    }

    /// Writes whole units to every copy of an area, from its unit `first` on.
    pub(crate) fn write_mirrored(&self, area: &[Extent], first: u32, bytes: &[u8]) -> Result<()> {
        let mut parts = 0..=self.group_of(area).parity();
        parts.try_for_each(|part| {
            self.write_pieces(&self.mirrored_pieces(area, part, first, bytes)?, Route::Fastest)
        })
    }

    /// The same, and returns once those units are durable. Other writes may not be.
    pub(crate) fn write_mirrored_durably(&self, area: &[Extent], first: u32, bytes: &[u8]) -> Result<()> {
        let mut pieces = Vec::new();
        for part in 0..=self.group_of(area).parity() {
            pieces.extend(self.mirrored_pieces(area, part, first, bytes)?);
        }
        self.rewrite_pieces_durably(&pieces)
    }

    /// Reads whole units of one copy of an area, and verifies nothing. After a crash or damage the
    /// copies differ, and any one may be the only one that is right.
    ///
    /// A mirror's copies are its members. With parity no member has all of an area, and a
    /// copy is what the pool has without one of them, so one copy is free of that one's damage.
    pub(crate) fn read_mirrored(
        &self,
        area: &[Extent],
        first: u32,
        copy: usize,
        buffer: &mut [u8],
    ) -> Result<()> {
        let (member_set, group) = (self.member_set(), self.group_of(area));
        let parity = group.parity();
        let (_, chosen) = member_set.sources_in(&group).nth(copy).ok_or(Fault::Unreadable)?;
        if parity == 0 {
            let mut pieces = self.mirrored_pieces(area, 0, first, buffer)?.into_iter();
            return pieces.try_for_each(|piece| chosen.read(piece.offset, piece.bytes));
        }
        buffer.chunks_mut(UNIT).zip(first..).try_for_each(|(unit, at)| {
            let mut places = Vec::new();
            for part in 0..=parity {
                let Piece { column, offset, .. } = self.mirrored_pieces(area, part, at, &*unit)?[0];
                let members = member_set.sources().filter(|(entry, _)| entry.column == column);
                places.extend(members.map(|(_, member)| (member, offset)));
            }
            places.sort_by_key(|(member, _)| member.guid == chosen.guid);
            let is_read = places.into_iter().any(|(member, offset)| member.read(offset, unit).is_ok());
            if is_read { Ok(()) } else { Err(Fault::Unreadable.into()) }
        })
    }

    /// Shows `visit` each stored replica of some `units` of an area, from unit `first` on: a mirror has one
    /// on each member, and parity spreads each over the columns. What cannot be read is shown as zeros.
    pub(crate) fn scan_mirrored(
        &self,
        area: &[Extent],
        first: u32,
        units: u32,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<()> {
        let (member_set, mut buffer) = (self.member_set(), vec![0; units as usize * UNIT]);
        let members_of = |column| member_set.sources().filter(move |(entry, _)| entry.column == column);
        let group = self.group_of(area);
        let depth = member_set
            .sources_in(&group)
            .map(|(entry, _)| members_of(entry.column).count())
            .max()
            .unwrap_or(0);
        for part in 0..=self.group_of(area).parity() {
            for nth in 0..depth {
                for piece in self.mirrored_pieces(area, part, first, &mut buffer[..])? {
                    let member = members_of(piece.column).nth(nth).map(|(_, member)| member);
                    let read = |at, into: &mut [u8]| member.is_some_and(|it| it.read(at, into).is_ok());
                    if !read(piece.offset, piece.bytes) {
                        for (unit, at) in piece.bytes.chunks_mut(UNIT).zip((piece.offset..).step_by(UNIT)) {
                            if !read(at, unit) {
                                unit.fill(0);
                            }
                        }
                    }
                }
                visit(&buffer);
            }
        }
        Ok(())
    }

    /// Rewrites the replicas of part of an area that differ from `good`, which the caller has verified.
    /// Unless that part `was_flushed`, a crash explains a difference, and no member is blamed for it.
    pub(crate) fn repair_mirrored(
        &self,
        area: &[Extent],
        first: u32,
        good: &[u8],
        was_flushed: bool,
    ) -> Result<Repair> {
        let (member_set, mut repair, mut scratch) = (self.member_set(), Repair::default(), Vec::new());
        for part in 0..=self.group_of(area).parity() {
            for Piece { column, offset, bytes } in self.mirrored_pieces(area, part, first, good)? {
                for (_, member) in member_set.sources().filter(|(entry, _)| entry.column == column) {
                    let Some(fault) = member.compare(offset, bytes, &mut scratch) else { continue };
                    if was_flushed || fault != Fault::Checksum {
                        member.blame(fault);
                    }
                    self.mend(member, fault, offset, bytes, &mut repair)?;
                }
            }
        }
        Ok(repair)
    }

    /// Gives the members that are joining their part of an area, which nobody may be writing.
    /// It has no checksum to go by, so the copies that the others hold stay as they are.
    pub(crate) fn copy_mirrored(&self, area: &[Extent]) -> Result<()> {
        if !self.is_joined(&self.group_of(area)) {
            return Ok(());
        }
        let mut unit = vec![0; UNIT];
        for at in 0..self.mirrored_units(area) {
            // If no copy can be read, there is nothing to pass on, and a replay would fail at the same place.
            if (0..self.mirrored_copies(area))
                .all(|copy| self.read_mirrored(area, at, copy, &mut unit).is_err())
            {
                unit.fill(0);
            }
            for part in 0..=self.group_of(area).parity() {
                let Piece { column, offset, bytes } = self.mirrored_pieces(area, part, at, &unit[..])?[0];
                self.mutate(|entry, member| match member.is_joining() && entry.column == column {
                    true => member.write(offset, bytes),
                    false => Ok(()),
                })?;
            }
        }
        Ok(())
    }
}
