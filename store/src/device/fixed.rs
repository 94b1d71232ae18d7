//! Units that stand at the same offsets on several members: labels and roots on all, and a space map on its group's.

use std::ops::Range;

use super::member_set::Member;
use super::{Repair, Vdev};
use crate::format::UNIT;
use crate::format::geometry::label_offsets;
use crate::{Fault, Result};

/// The columns of every member.
pub(crate) const ALL_COLUMNS: Range<u32> = 0..u32::MAX;

impl Vdev {
    /// Writes the same bytes at each of `offsets`, on every member of `columns`.
    pub(crate) fn write_fixed(&self, columns: Range<u32>, offsets: &[u64], bytes: &[u8]) -> Result<()> {
        self.mutate(|entry, member| match columns.contains(&entry.column) {
            true => offsets.iter().try_for_each(|&offset| member.write(offset, bytes)),
            false => Ok(()),
        })
    }

    /// The unit at each of `offsets`, on every current member of `columns`, read as they are asked for.
    pub(crate) fn read_fixed(
        &self,
        columns: Range<u32>,
        offsets: &[u64],
    ) -> impl Iterator<Item = Result<Vec<u8>>> {
        let member_set = self.member_set();
        let members = member_set.sources().filter(|(entry, _)| columns.contains(&entry.column));
        let members: Vec<_> = members.map(|(_, member)| member.clone()).collect();
        members.into_iter().flat_map(move |member| {
            offsets.iter().map(move |&offset| {
                let mut unit = vec![0; UNIT];
                member.read(offset, &mut unit).map(|()| unit)
            })
        })
    }

    /// The first copy of a fixed unit that `is_good` accepts.
    pub(crate) fn read_good_fixed(
        &self,
        columns: Range<u32>,
        offsets: &[u64],
        is_good: impl Fn(&[u8]) -> bool,
    ) -> Result<Vec<u8>> {
        let mut first_error = None;
        let mut units = self
            .read_fixed(columns.clone(), offsets)
            .flat_map(|unit| unit.map_err(|error| _ = first_error.get_or_insert(error)));
        let good = units.find(|unit| is_good(unit));
        drop(units);
        good.ok_or_else(|| {
            first_error.unwrap_or_else(|| self.damage(Fault::Checksum, columns.start, offsets[0]))
        })
    }

    /// Rewrites each copy of a fixed unit that differs from `good`.
    pub(crate) fn repair_fixed(&self, columns: Range<u32>, offsets: &[u64], good: &[u8]) -> Result<Repair> {
        self.repair_each(columns, offsets, |_| good.to_vec())
    }

    pub(crate) fn repair_labels(&self) -> Result<Repair> {
        self.repair_each(ALL_COLUMNS, &label_offsets(), |member| self.label_for(member.guid).to_unit())
    }

    fn repair_each(
        &self,
        columns: Range<u32>,
        offsets: &[u64],
        good: impl Fn(&Member) -> Vec<u8>,
    ) -> Result<Repair> {
        let (mut repair, mut scratch) = (Repair::default(), Vec::new());
        for (_, member) in self.member_set().targets().filter(|(entry, _)| columns.contains(&entry.column)) {
            let good = good(member);
            offsets
                .iter()
                .try_for_each(|&offset| self.reconcile(member, offset, &good, &mut scratch, &mut repair))?;
        }
        Ok(repair)
    }
}
