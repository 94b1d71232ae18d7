//! Where things lie on a member.
//!
//! ```text
//! 0        label, root ring, commit marker, notes
//! 1 MiB    label and root ring again
//! then     regions, each a header of space-map slots and then allocatable units
//! ```
//!
//! Addresses run across the layout's columns and then down its rows. A mirror
//! has one column, which every member holds.

use std::ops::Range;

use super::ids::{Address, Generation};
use super::layout::Layout;
use super::spacemap::{self, PageId};
use super::wire::wire_struct;
use super::{UNIT, bytes_in, units_for};

/// Labels, roots and space-map pages each stand twice on every member.
pub(crate) const FIXED_COPIES: usize = 2;
/// The number of root records in the ring.
pub(crate) const RING_SLOTS: u64 = 4;
/// The units that start with a label: the label, the ring and the commit marker.
pub(crate) const LABEL_AREA_UNITS: u64 = RING_SLOTS + 2;
/// The units of notes, which follow the first label area.
pub(crate) const NOTES_UNITS: u64 = 8;

const LABEL_UNITS: [u64; FIXED_COPIES] = [0, 256];
/// The units before this one hold the labels, the ring and the notes.
pub(crate) const FIRST_REGION_UNIT: u64 = 272;
const HEADER_COPY_UNITS: u64 = spacemap::LEVELS as u64 * spacemap::SLOTS as u64;
/// The units of space-map slots at the start of each region.
pub(crate) const HEADER_UNITS: u64 = HEADER_COPY_UNITS * FIXED_COPIES as u64;

/// The byte offsets of the label's copies.
pub(crate) fn label_offsets() -> [u64; FIXED_COPIES] {
    LABEL_UNITS.map(bytes_in)
}

/// The byte offsets of the copies of the ring slot that holds `generation`.
pub(crate) fn root_offsets(generation: Generation) -> [u64; FIXED_COPIES] {
    LABEL_UNITS.map(|label| bytes_in(label + 1 + generation.0 % RING_SLOTS))
}

/// The byte offset of the commit marker.
pub(crate) fn marker_offset() -> u64 {
    bytes_in(1 + RING_SLOTS)
}

/// The byte offset of the notes.
pub(crate) fn notes_offset() -> u64 {
    bytes_in(LABEL_AREA_UNITS)
}

wire_struct! {
    /// The dimensions that a group keeps for life. Its addresses are counted from the start of the group.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Geometry {
        pub layout: Layout,
        /// Allocatable units in a region, over all columns. They make whole rows.
        pub region_units: u32,
        /// The first addresses, which are preallocated on the host and take only
        /// metadata that fits nowhere else.
        pub reserve_units: u32,
    }
    valid = |g| (64..=spacemap::REGION_UNITS).contains(&g.region_units)
        && g.region_units.is_multiple_of(g.layout.columns)
        && g.reserve_units <= g.region_units;
}

impl Geometry {
    /// The geometry of a new pool, with an optional cap on each member in bytes.
    pub(crate) fn new(layout: Layout, size: Option<u64>) -> Self {
        let reserve = size.map_or(u64::MAX, |size| size / 16).clamp(2 << 20, 4 << 20);
        Self::with_units(layout, spacemap::REGION_UNITS, (reserve / UNIT as u64) as u32 * layout.span(1))
    }

    /// The geometry of a group after the first, which has no reserve.
    pub(crate) fn without_reserve(layout: Layout) -> Self {
        Self::with_units(layout, spacemap::REGION_UNITS, 0)
    }

    /// A geometry with regions of about `region_units`.
    pub(crate) const fn with_units(layout: Layout, region_units: u32, reserve_units: u32) -> Self {
        Self { layout, region_units: region_units - region_units % layout.columns, reserve_units }
    }

    /// The addresses that an extent of `units` takes.
    pub(crate) fn span(&self, units: u32) -> u32 {
        self.layout.span(units)
    }

    /// The largest extent that fits in `span` addresses.
    pub(crate) fn units_in_span(&self, span: u32) -> u32 {
        let Layout { columns, parity } = self.layout;
        span / columns * self.layout.data_columns() + (span % columns).saturating_sub(parity)
    }

    /// The bytes of content that `addresses` hold, in stripes that fill their rows.
    pub(crate) fn content_bytes(&self, addresses: u64) -> u64 {
        let Layout { columns, .. } = self.layout;
        bytes_in(addresses.saturating_mul(self.layout.data_columns().into()) / u64::from(columns))
    }

    /// The addresses that `bytes` of content take, in stripes that fill their rows.
    pub(crate) fn span_of_bytes(&self, bytes: u64) -> u64 {
        let units = bytes.div_ceil(bytes_in(1));
        units.saturating_mul(self.layout.columns.into()).div_ceil(self.layout.data_columns().into())
    }

    /// How much of `content_bytes` is left for records whose stripes may not fill their rows.
    pub(crate) fn in_records_of(&self, record_bytes: u32, content_bytes: u64) -> u64 {
        let units = units_for(record_bytes as usize).max(1);
        let whole = u128::from(self.span(units) * self.layout.data_columns());
        (u128::from(content_bytes) * u128::from(units * self.layout.columns) / whole) as u64
    }

    /// An address as a region and a unit within it.
    pub(crate) fn split(&self, address: Address) -> (u64, u32) {
        let units = u64::from(self.region_units);
        (address.0 / units, (address.0 % units) as u32)
    }

    pub(crate) fn join(&self, region: u64, unit: u32) -> Address {
        Address(region * u64::from(self.region_units) + u64::from(unit))
    }

    fn region_stride(&self) -> u64 {
        HEADER_UNITS + u64::from(self.region_units / self.layout.columns)
    }

    /// The byte offset of a region's header.
    pub(crate) fn header_offset(&self, region: u64) -> u64 {
        bytes_in(FIRST_REGION_UNIT + region * self.region_stride())
    }

    /// The byte offsets of the copies of one slot of a space-map page. A page
    /// lives in the header of the first region that it covers.
    pub(crate) fn page_offsets(&self, page: PageId, slot: u32) -> [u64; FIXED_COPIES] {
        let unit = u64::from(page.level * spacemap::SLOTS + slot);
        let header = self.header_offset(page.first_region());
        [0, HEADER_COPY_UNITS].map(|copy| header + bytes_in(copy + unit))
    }

    /// The column that an address lies in.
    pub(crate) fn column(&self, address: Address) -> u32 {
        (address.0 % u64::from(self.layout.columns)) as u32
    }

    /// The byte offset of an address, in the members of its column.
    pub(crate) fn offset(&self, address: Address) -> u64 {
        let (region, unit) = self.split(address);
        let row = unit / self.layout.columns;
        self.header_offset(region).saturating_add(bytes_in(HEADER_UNITS + u64::from(row)))
    }

    /// The bytes of a column that hold its share, if it has any, of some addresses of one region.
    pub(crate) fn bytes_of(&self, column: u32, addresses: &Range<Address>) -> Option<Range<u64>> {
        let columns = self.layout.columns;
        let first =
            addresses.start.0 + u64::from((column + columns - self.column(addresses.start)) % columns);
        let (start, rows) =
            (self.offset(Address(first)), addresses.end.0.saturating_sub(first).div_ceil(columns.into()));
        (rows > 0).then(|| start..start + bytes_in(rows))
    }

    /// The length that a member needs to hold every address below `end`.
    pub(crate) fn member_bytes(&self, end: Address) -> u64 {
        self.offset(Address(end.0.saturating_sub(1))).saturating_add(UNIT as u64)
    }

    /// The first address that does not fit in a member of `bytes`.
    pub(crate) fn end_within(&self, bytes: u64) -> Address {
        let units = (bytes / UNIT as u64).saturating_sub(FIRST_REGION_UNIT);
        let regions = units / self.region_stride();
        if regions >= spacemap::MAX_REGIONS {
            return self.join(spacemap::MAX_REGIONS, 0);
        }
        let rest = (units % self.region_stride()).saturating_sub(HEADER_UNITS);
        self.join(regions, rest as u32 * self.layout.columns)
    }
}
