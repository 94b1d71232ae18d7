//! Groups: the mirrors and raidz sets that a pool is made of.
//!
//! Each group has its own geometry, its own space map and its own range of addresses. Columns are
//! numbered through all the groups, so a member's column also says which group it is in.

use std::ops::{Deref, Range};
use std::sync::Arc;

use super::geometry::Geometry;
use super::ids::Address;
use super::layout::MAX_MEMBERS;
use super::root::Root;
use super::spacemap::{SpaceRoot, Totals};
use super::wire::{Decoded, Malformed, wire_struct};

pub(crate) const MAX_GROUPS: usize = 16;
/// The bits of an address below its group's number.
const LOCAL_BITS: u32 = 40;

impl Address {
    /// The number of the group that it lies in.
    pub(crate) fn group(self) -> usize {
        (self.0 >> LOCAL_BITS) as usize
    }

    /// The same address, counted from the start of its group.
    pub(crate) fn local(self) -> Self {
        Self(self.0 & ((1 << LOCAL_BITS) - 1))
    }

    /// The pool's address for a local one.
    pub(crate) fn in_group(self, number: usize) -> Self {
        Self(self.0 + ((number as u64) << LOCAL_BITS))
    }
}

wire_struct! {
    /// What a root says of a group after the first, whose geometry is in the labels.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct AddedGroup {
        pub geometry: Geometry,
        pub space: SpaceRoot,
    }
    valid = |group| group.geometry.reserve_units == 0;
}

/// A group's place in the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Group {
    pub number: usize,
    pub first_column: u32,
    pub geometry: Geometry,
}

impl Group {
    pub(crate) fn columns(&self) -> Range<u32> {
        self.first_column..self.first_column + self.geometry.layout.columns
    }

    pub(crate) fn has_column(&self, column: u32) -> bool {
        self.columns().contains(&column)
    }

    pub(crate) fn parity(&self) -> u32 {
        self.geometry.layout.parity
    }

    /// The column that one of its addresses lies in.
    pub(crate) fn column(&self, address: Address) -> u32 {
        self.first_column + self.geometry.column(address.local())
    }

    /// The byte offset of one of its addresses, in the members of that column.
    pub(crate) fn offset(&self, address: Address) -> u64 {
        self.geometry.offset(address.local())
    }

    /// The bytes of a column that hold its share, if it has any, of some local addresses of one region.
    pub(crate) fn bytes_of(&self, column: u32, addresses: &Range<Address>) -> Option<Range<u64>> {
        self.has_column(column).then(|| self.geometry.bytes_of(column - self.first_column, addresses))?
    }

    /// The free addresses that are promised to nobody. A copy of a block lies in one group, so the last
    /// of a group's space may be of no use. In the first group the reserve makes up for that.
    pub(crate) fn slack_units(&self) -> u64 {
        const LARGEST_RECORD_UNITS: u32 = 256;
        if self.number == 0 { 0 } else { self.geometry.span(LARGEST_RECORD_UNITS).into() }
    }
}

/// All the groups of a pool, in order. There is at least one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Groups(Arc<[Group]>);

impl Deref for Groups {
    type Target = [Group];

    fn deref(&self) -> &[Group] {
        &self.0
    }
}

impl Groups {
    pub(crate) fn new(geometries: impl IntoIterator<Item = Geometry>) -> Self {
        let mut next_column = 0;
        let place = |(number, geometry): (usize, Geometry)| {
            let first_column = next_column;
            next_column += geometry.layout.columns;
            Group { number, first_column, geometry }
        };
        Self(geometries.into_iter().enumerate().map(place).collect())
    }

    /// The groups of `root`, in a pool whose labels have the geometry `first`.
    pub(crate) fn of(first: Geometry, root: &Root) -> Self {
        Self::new([first].into_iter().chain(root.added_groups.iter().map(|group| group.geometry)))
    }

    /// The number of columns in all.
    pub(crate) fn columns(&self) -> u32 {
        self[self.len() - 1].columns().end
    }

    /// Whether the member entries of `root` lie in these groups.
    pub(crate) fn hold_members_of(&self, root: &Root) -> bool {
        self.columns() as usize <= MAX_MEMBERS
            && root.members.iter().all(|entry| entry.column < self.columns())
    }

    pub(crate) fn at(&self, address: Address) -> Decoded<&Group> {
        self.get(address.group()).ok_or(Malformed("address"))
    }

    /// The group of a member entry's column.
    pub(crate) fn with_column(&self, column: u32) -> &Group {
        self.iter().find(|group| group.has_column(column)).expect("a root's columns lie in its groups")
    }

    /// Those that `root` has, each with its space map.
    pub(crate) fn with_spaces<'a>(
        &'a self,
        root: &'a Root,
    ) -> impl Iterator<Item = (&'a Group, &'a SpaceRoot)> {
        self.iter().zip(root.spaces())
    }

    /// The bytes of content that the addresses hold which `count` picks from each space map of `root`.
    pub(crate) fn content_bytes(&self, root: &Root, count: impl Fn(&Totals) -> u64) -> u64 {
        self.with_spaces(root)
            .map(|(group, space)| group.geometry.content_bytes(count(&space.top.totals)))
            .sum()
    }

    /// As [`Geometry::in_records_of`], in the group that suits such records worst.
    pub(crate) fn in_records_of(&self, record_bytes: u32, content_bytes: u64) -> u64 {
        self.iter().map(|group| group.geometry.in_records_of(record_bytes, content_bytes)).min().unwrap_or(0)
    }
}
