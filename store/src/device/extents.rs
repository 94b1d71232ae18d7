//! Writing and reading extents: cutting them into pieces, and giving each member its own.

use std::cell::RefCell;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Vdev;
use super::direct::BULK_BYTES;
use super::member_set::{Member, MemberSet};
use super::parity::{Mask, Shape};
use super::vdev::all_at_once;
use crate::format::group::{Group, Groups};
use crate::format::ids::Address;
use crate::format::members::MemberEntry;
use crate::format::pointer::Extent;
use crate::format::{UNIT, bytes_in};
use crate::{Error, Fault, Result};

thread_local! {
    static PARITY: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// How a write reaches the members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// Past the host's cache, if it is long enough for that to pay.
    Fastest,
    /// Through the host's cache, because it is likely to be read soon.
    Cached,
}

/// Bytes that lie in a row in one column.
pub(super) struct Piece<B> {
    pub column: u32,
    pub offset: u64,
    pub bytes: B,
}

impl<B: AsRef<[u8]>> Piece<B> {
    pub(super) fn at(group: &Group, address: Address, bytes: B) -> Self {
        Self { column: group.column(address), offset: group.offset(address), bytes }
    }

    fn adjoins(&self, next: &Self) -> bool {
        self.column == next.column && self.offset + self.bytes.as_ref().len() as u64 == next.offset
    }
}

/// A buffer, shared or not, that can be cut up.
pub(super) trait Bytes: AsRef<[u8]> + Sized {
    fn cut(&mut self, length: usize) -> Self;
}

impl Bytes for &[u8] {
    fn cut(&mut self, length: usize) -> Self {
        self.split_off(..length).expect("the buffer holds the extents")
    }
}

impl Bytes for &mut [u8] {
    fn cut(&mut self, length: usize) -> Self {
        self.split_off_mut(..length).expect("the buffer holds the extents")
    }
}

/// One stored piece of a block, for callers that report where a block lies.
pub(crate) struct Located {
    pub member: PathBuf,
    pub offset: u64,
    pub bytes: u64,
    /// Where in the block it starts. `None` for parity.
    pub content_offset: Option<u64>,
}

/// Some extents that are known to lie within the pool.
#[derive(Clone, Copy)]
pub(super) struct Stripes<'a> {
    groups: &'a Groups,
    extents: &'a [Extent],
}

impl<'a> Stripes<'a> {
    pub(super) fn new(groups: &'a Groups, extents: &'a [Extent]) -> Result<Self> {
        let is_inside = |extent: &Extent| {
            let (Ok(Group { geometry, .. }), address) = (groups.at(extent.address), extent.address.local())
            else {
                return false;
            };
            geometry.split(address).1 + geometry.span(extent.units) <= geometry.region_units
                && address < geometry.end_within(u64::MAX)
        };
        extents
            .iter()
            .all(is_inside)
            .then_some(Self { groups, extents })
            .ok_or(Fault::Malformed("address").into())
    }

    fn group_at(self, address: Address) -> &'a Group {
        &self.groups[address.group()]
    }

    /// The group of the first extent. One copy of a block lies in one group.
    pub(super) fn group(self) -> &'a Group {
        self.group_at(self.extents.first().map_or(Address(0), |extent| extent.address))
    }

    fn shapes(self) -> impl Iterator<Item = (Address, Shape)> {
        self.extents.iter().map(move |&Extent { address, units }| {
            (address, Shape { layout: self.group_at(address).geometry.layout, units })
        })
    }

    pub(super) fn parity_bytes(self) -> usize {
        self.shapes().map(|(_, shape)| shape.parity_bytes()).sum()
    }

    /// The shards of a stripe that are not read when the `lost` columns are not.
    fn unused(self, first: Address, shape: Shape, lost: Mask) -> Option<Mask> {
        let is_lost = |shard: &u64| lost & 1 << self.group_at(first).column(Address(first.0 + shard)) != 0;
        shape.unused((0..shape.shards() as u64).filter(is_lost).fold(0, |mask, shard| mask | 1 << shard))
    }

    /// Cuts content and parity into shards. Given the `lost` columns, it keeps only
    /// those that a read needs.
    pub(super) fn pieces<B: Bytes>(self, mut content: B, mut parity: B, lost: Option<Mask>) -> Vec<Piece<B>> {
        let mut pieces = Vec::new();
        // Extents that adjoin in a mirror make one piece.
        let adjoin = |a: &Extent, b: &Extent| {
            let group = self.group_at(a.address);
            group.parity() == 0
                && b.address.group() == group.number
                && group.offset(a.address) + bytes_in(a.units.into()) == group.offset(b.address)
        };
        for run in self.extents.chunk_by(adjoin) {
            let (first, group) = (run[0].address, self.group_at(run[0].address));
            if group.parity() == 0 {
                let bytes = content.cut(run.iter().map(|extent| extent.units as usize * UNIT).sum());
                pieces.push(Piece::at(group, first, bytes));
                continue;
            }
            let shape = Shape { layout: group.geometry.layout, units: run[0].units };
            let unused = lost.map_or(0, |lost| self.unused(first, shape, lost).unwrap_or(Mask::MAX));
            let parities = (0..shape.layout.parity).map(|_| parity.cut(shape.shard_bytes()));
            let shards = parities.chain(shape.data_ranges().map(|range| content.cut(range.len()))).zip(0..);
            let wanted = shards.filter(|(_, shard)| unused & 1 << shard == 0);
            pieces.extend(wanted.map(|(bytes, shard)| Piece::at(group, Address(first.0 + shard), bytes)));
        }
        pieces.sort_by_key(|piece| piece.column);
        pieces
    }

    /// Hands over all the pieces that `content` is stored as, parity included.
    pub(super) fn encode<T>(self, content: &[u8], take: impl FnOnce(&[Piece<&[u8]>]) -> T) -> T {
        PARITY.with_borrow_mut(|parity| {
            parity.resize(parity.len().max(self.parity_bytes()), 0);
            let (mut data, mut computed) = (content, &mut parity[..]);
            for (_, shape) in self.shapes() {
                let data = data.cut(shape.content_bytes());
                if shape.layout.parity > 0 {
                    shape.encode(data, computed.cut(shape.parity_bytes()));
                }
            }
            take(&self.pieces(content, &parity[..], None))
        })
    }

    /// Rebuilds the content that lies in the `lost` columns. False if that is too much.
    pub(super) fn rebuild(self, lost: Mask, mut content: &mut [u8], mut parity: &[u8]) -> bool {
        self.shapes().all(|(first, shape)| {
            let (content, parity) = (content.cut(shape.content_bytes()), parity.cut(shape.parity_bytes()));
            self.unused(first, shape, lost).map(|unused| shape.rebuild(unused, content, parity)).is_some()
        })
    }
}

/// Writes those of `pieces` that lie in `column`, with one call for each run of them.
fn write_column(
    member: &Member,
    column: u32,
    pieces: &[Piece<&[u8]>],
    bulk_bytes: usize,
    is_direct: bool,
) -> io::Result<()> {
    for run in pieces.chunk_by(Piece::adjoins).filter(|run| run[0].column == column) {
        let parts: Vec<&[u8]> = run.iter().map(|piece| piece.bytes).collect();
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let (device, range) = (&member.device, run[0].offset..run[0].offset + length as u64);
        member.io.count_write(length);
        if length >= bulk_bytes {
            device.preallocate(range.clone())?;
            if is_direct
                && let [bytes] = parts[..]
                && device.write_direct(range.start, bytes)?
            {
                continue;
            }
        }
        device.write_vectored(range.start, &parts)?;
        if length >= bulk_bytes {
            device.start_flush(range);
        }
    }
    Ok(())
}

impl MemberSet {
    /// The member to read an offset of a column from. A mirror's members take turns, 64 MiB at a time.
    fn source(&self, column: u32, offset: u64) -> Option<&Arc<Member>> {
        let mut sources = self.sources().filter(|(entry, _)| entry.column == column);
        let turn = (offset >> 26).checked_rem(sources.clone().count() as u64)?;
        sources.nth(turn as usize).map(|(_, member)| member)
    }
}

impl Vdev {
    /// The error for a fault at an offset of a column.
    pub(super) fn damage(&self, fault: Fault, column: u32, offset: u64) -> Error {
        self.member_set()
            .candidates(column)
            .next()
            .map_or(fault.into(), |member| member.damage(fault, offset))
    }

    /// Whether a transfer of this many bytes goes past the host's cache. A stripe's pieces are too short for that.
    pub(crate) fn is_direct(&self, bytes: usize) -> bool {
        bytes >= BULK_BYTES && self.groups().iter().any(|group| self.is_direct_in(group, bytes))
    }

    fn is_direct_in(&self, group: &Group, bytes: usize) -> bool {
        let is_able = |(entry, member): (&MemberEntry, &Arc<Member>)| {
            group.has_column(entry.column) && member.device.has_direct_io()
        };
        bytes >= BULK_BYTES && group.parity() == 0 && self.member_set().present().any(is_able)
    }

    pub(super) fn write_pieces(&self, pieces: &[Piece<&[u8]>], route: Route) -> Result<()> {
        let member_set = self.member_set();
        let group_of = |piece: &Piece<&[u8]>| member_set.groups.with_column(piece.column);
        let direct = pieces
            .iter()
            .filter(|piece| route == Route::Fastest && self.is_direct_in(group_of(piece), piece.bytes.len()));
        let direct_bytes: usize = direct.map(|piece| piece.bytes.len()).sum();
        let write = |entry: &MemberEntry, member: &Member| {
            let layout = member_set.groups.with_column(entry.column).geometry.layout;
            let (bulk_bytes, is_direct) =
                (BULK_BYTES / layout.data_columns() as usize, direct_bytes > 0 && layout.parity == 0);
            self.judge(member, write_column(member, entry.column, pieces, bulk_bytes, is_direct))
        };
        self.check_usable()?;
        let columns: Mask = pieces.iter().fold(0, |columns, piece| columns | 1 << piece.column);
        let mut members = member_set.targets().filter(|(entry, _)| columns & 1 << entry.column != 0);
        // Only a large batch is spread over several groups.
        let is_spread = pieces.first().map(group_of) != pieces.last().map(group_of);
        if direct_bytes == 0 && !is_spread {
            return members.try_for_each(|(entry, member)| write(entry, member));
        }
        self.direct_bytes.fetch_add(direct_bytes as u64, Relaxed);
        all_at_once(members, write)
    }

    /// Overwrites space and makes that durable. Where the host allows, it waits for no other write. It
    /// preallocates nothing, since that would make it wait for a commit of the host's own journal.
    pub(super) fn rewrite_pieces_durably(&self, pieces: &[Piece<&[u8]>]) -> Result<()> {
        self.check_usable()?;
        let (member_set, needs_flush) = (self.member_set(), AtomicBool::new(false));
        let own = |column| pieces.chunk_by(Piece::adjoins).filter(move |run| run[0].column == column);
        let members = member_set.targets().filter(|(entry, _)| own(entry.column).next().is_some());
        all_at_once(members, |entry, member| {
            let write = |run: &[Piece<&[u8]>]| {
                let parts: Vec<&[u8]> = run.iter().map(|piece| piece.bytes).collect();
                member.io.count_write(parts.iter().map(|part| part.len()).sum());
                if member.device.write_durably(run[0].offset, &parts)? {
                    return Ok(());
                }
                needs_flush.store(true, Relaxed);
                member.device.write_vectored(run[0].offset, &parts)
            };
            self.judge(member, own(entry.column).try_for_each(write))
        })?;
        if needs_flush.into_inner() { self.flush() } else { Ok(()) }
    }

    /// Writes `bytes`, which fill `extents` exactly, and their parity.
    pub(crate) fn write_extents(&self, extents: &[Extent], bytes: &[u8], route: Route) -> Result<()> {
        Stripes::new(&self.groups(), extents)?.encode(bytes, |pieces| self.write_pieces(pieces, route))
    }

    /// Zeroes `extents` and their parity on every member that is here, stale ones too.
    pub(crate) fn erase_extents(&self, extents: &[Extent]) -> Result<()> {
        let zeros = vec![0; extents.iter().map(|extent| extent.units as usize * UNIT).sum()];
        Stripes::new(&self.groups(), extents)?.encode(&zeros, |pieces| {
            self.mutate(|entry, member| {
                let mut own = pieces.iter().filter(|piece| piece.column == entry.column);
                own.try_for_each(|it| member.device.erase(it.offset..it.offset + it.bytes.len() as u64))
            })?;
            // A failure here is ignored, because a resilver zeroes a stale member's free space
            // before it is current again.
            for (entry, member) in self.member_set().present().filter(|(entry, _)| !entry.is_current()) {
                let _ = write_column(member, entry.column, pieces, usize::MAX, false)
                    .and_then(|()| member.device.flush());
            }
            Ok(())
        })
    }

    /// Fills `buffer` from `extents` by the cheapest route, and verifies nothing.
    pub(crate) fn read_extents(&self, extents: &[Extent], buffer: &mut [u8]) -> Result<()> {
        let member_set = self.member_set();
        let stripes = Stripes::new(&member_set.groups, extents)?;
        let all: Mask = (1 << member_set.groups.columns()) - 1;
        let lost = member_set.sources().fold(all, |lost, (entry, _)| lost & !(1 << entry.column));
        PARITY.with_borrow_mut(|parity| {
            parity.resize(parity.len().max(stripes.parity_bytes()), 0);
            for run in stripes.pieces(&mut *buffer, &mut parity[..], Some(lost)).chunk_by_mut(Piece::adjoins)
            {
                let Piece { column, offset, .. } = run[0];
                let member = member_set.source(column, offset).ok_or(Fault::Unreadable)?;
                let mut parts: Vec<&mut [u8]> = run.iter_mut().map(|piece| &mut *piece.bytes).collect();
                member.io.count_read(parts.iter().map(|part| part.len()).sum());
                let is_read = match &mut parts[..] {
                    [whole] if self.is_direct_in(member_set.groups.with_column(column), whole.len()) => {
                        member.device.read_direct(offset, whole)
                    }
                    _ => Ok(false),
                };
                is_read
                    .and_then(
                        |is_read| {
                            if is_read { Ok(()) } else { member.device.read_vectored(offset, &mut parts) }
                        },
                    )
                    .map_err(|error| member.read_error(&error, offset))?;
            }
            if lost == 0 || stripes.rebuild(lost, buffer, parity) {
                Ok(())
            } else {
                Err(Fault::Unreadable.into())
            }
        })
    }

    /// The stored pieces of one copy of a block, on the members that are current.
    /// For each extent they are its content in order, and then its parity.
    pub(crate) fn locate(&self, copy: &[Extent]) -> Vec<Located> {
        let (member_set, mut start, mut located) = (self.member_set(), 0, Vec::new());
        let Ok(stripes) = Stripes::new(&member_set.groups, copy) else { return located };
        for (first, shape) in stripes.shapes() {
            let group = stripes.group_at(first);
            let data = shape.data_ranges().map(|range| (Some((start + range.start) as u64), range.len()));
            let parity = (0..shape.layout.parity).map(|shard| ((None, shape.shard_bytes()), shard));
            for ((content_offset, bytes), shard) in data.zip(shape.layout.parity..).chain(parity) {
                let address = Address(first.0 + u64::from(shard));
                let members = member_set.sources().filter(|(entry, _)| entry.column == group.column(address));
                located.extend(members.map(|(_, member)| Located {
                    member: member.path().into(),
                    offset: group.offset(address),
                    bytes: bytes as u64,
                    content_offset,
                }));
            }
            start += shape.content_bytes();
        }
        located
    }
}
