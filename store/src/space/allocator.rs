//! The allocator of one transaction, over all the groups.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::frees::Free;
use super::group::{GroupAllocator, Priority, Stream};
use super::holes::Freed;
use super::spread::Spread;
use super::sweep::{Reachable, SpaceAudit};
use crate::device::{Repair, Vdev};
use crate::format::group::Group;
use crate::format::ids::{Address, Generation, Txg};
use crate::format::pointer::{Extent, Extents};
use crate::format::root::Root;
use crate::format::spacemap::{MAX_REGIONS, SpaceRoot, Totals};
use crate::format::{Malformed, UNIT, bytes_in};
use crate::{Error, Result};

pub(crate) struct Allocator {
    groups: Vec<GroupAllocator>,
    /// It is made at the first write to a pool of several groups.
    spread: Option<Spread>,
    /// The groups whose disks the host has found full. They are tried last, and in this order.
    shunned: Vec<usize>,
}

impl Allocator {
    fn of(groups: Vec<GroupAllocator>) -> Self {
        Self { groups, spread: None, shunned: Vec::new() }
    }

    /// The maps of a new pool, with its reserve preallocated on the host.
    pub(crate) fn create(vdev: Arc<Vdev>, size: Option<u64>) -> Result<Self> {
        let create = |&group: &Group| GroupAllocator::create(vdev.clone(), group, size);
        vdev.groups().iter().map(create).collect::<Result<_>>().map(Self::of)
    }

    /// The maps of `root`, for the transaction that follows it.
    pub(crate) fn open(vdev: &Arc<Vdev>, root: &Root) -> Self {
        let open = |(&group, &space)| {
            GroupAllocator::open(vdev.clone(), group, space, root.generation.next(), root.size)
        };
        Self::of(vdev.groups().with_spaces(root).map(open).collect())
    }

    pub(crate) fn set_size(&mut self, size: Option<u64>) {
        self.groups.iter_mut().for_each(|group| group.set_size(size));
    }

    pub(crate) fn set_generation(&mut self, generation: Generation) {
        self.groups.iter_mut().for_each(|group| group.set_generation(generation));
    }

    /// Leaves room for `bytes` of content to others, or as much as there is, both in the pool and on the host's disk.
    pub(crate) fn set_aside(&mut self, bytes: u64) {
        self.groups.iter_mut().for_each(|group| group.set_aside(0));
        if bytes == 0 {
            return;
        }
        // Each group leaves its part, by the room that it has.
        let rooms = if self.groups.len() == 1 { vec![1] } else { self.sure_rooms(Priority::Data).collect() };
        let all = u128::from(rooms.iter().sum::<u64>().max(1));
        for (group, room) in self.groups.iter_mut().zip(rooms) {
            let part = (u128::from(bytes) * u128::from(room)).div_ceil(all) as u64;
            group.set_aside(group.group().geometry.span_of_bytes(part.max(1)));
        }
    }

    /// The addresses of all the groups together.
    pub(crate) fn totals(&self) -> Totals {
        self.groups.iter().map(GroupAllocator::totals).fold(Totals::default(), Totals::merge)
    }

    /// The bytes that are pending.
    pub(crate) fn pending_bytes(&self) -> u64 {
        bytes_in(self.totals().pending)
    }

    /// The bytes of content that some free addresses of a group are sure to hold.
    fn usable_bytes(group: &GroupAllocator, addresses: u64) -> u64 {
        group.group().geometry.content_bytes(addresses.saturating_sub(group.group().slack_units()))
    }

    /// The bytes of content that `priority` may take now.
    pub(crate) fn room_bytes(&self, priority: Priority) -> u64 {
        self.groups.iter().map(|group| Self::usable_bytes(group, group.room(priority))).sum()
    }

    /// The bytes that data may take, once all that is pending has been released.
    pub(crate) fn later_room_bytes(&self) -> u64 {
        let room = |group: &GroupAllocator| group.room(Priority::Data) + group.totals().pending;
        self.groups.iter().map(|group| Self::usable_bytes(group, room(group))).sum()
    }

    /// The bytes that `priority` has room for in each group, and on its disks.
    pub(crate) fn sure_rooms(&self, priority: Priority) -> impl Iterator<Item = u64> {
        self.groups
            .iter()
            .map(move |group| Self::usable_bytes(group, group.room_below(group.host_limit(), priority)))
    }

    /// The bytes that `priority` has room for, in the pool and on the host's disk alike.
    pub(crate) fn sure_room_bytes(&self, priority: Priority) -> u64 {
        self.sure_rooms(priority).sum()
    }

    /// The addresses that are free for data, and that the host has room for.
    pub(crate) fn free_addresses(&self) -> u64 {
        let free = |group: &GroupAllocator| {
            let Totals { used, pending, .. } = group.totals();
            group.room(Priority::Data).min(group.host_limit().0.saturating_sub(used + pending))
        };
        self.groups.iter().map(free).sum()
    }

    /// `None` in a pool of one group.
    fn spread(&mut self) -> Option<&mut Spread> {
        if self.spread.is_none() && self.groups.len() > 1 {
            let room_units = self.sure_rooms(Priority::Data).map(|bytes| bytes / UNIT as u64).collect();
            self.spread = Some(Spread::new(room_units, self.groups[0].generation()));
        }
        self.spread.as_mut()
    }

    /// Says that the next first copies, of `units` in all, will be written together.
    pub(crate) fn begin_batch(&mut self, units: u64) {
        self.spread().into_iter().for_each(|spread| spread.begin_batch(units));
    }

    /// Notes that the disk of the member at `path` is full. Returns the number of other groups, which is
    /// how often a write may be tried again. Several writes may find one disk full at the same time.
    pub(crate) fn shun(&mut self, path: &Path) -> usize {
        let member_set = self.groups[0].pages.vdev.member_set();
        let Some((entry, _)) = member_set.present().find(|(_, member)| member.path() == path) else {
            return 0;
        };
        let number = member_set.groups.with_column(entry.column).number;
        self.shunned.retain(|&other| other != number);
        self.shunned.push(number);
        self.groups.len() - 1
    }

    /// The group with the most room.
    pub(crate) fn roomiest(&self) -> usize {
        self.sure_rooms(Priority::Data)
            .enumerate()
            .max_by_key(|(_, room)| *room)
            .map_or(0, |(number, _)| number)
    }

    /// Allocates one copy of a block of `units`, in pieces if it must, and all in one group. The block's
    /// `earlier` copies keep it out of their groups, as long as another has room.
    pub(crate) fn allocate(
        &mut self,
        earlier: &[Extent],
        units: u32,
        stream: Stream,
        priority: Priority,
    ) -> Result<Extents> {
        let count = self.groups.len();
        let (Stream::Copy(copy), Some(spread)) = (stream, self.spread()) else {
            return self.allocate_in(0, units, stream, priority);
        };
        let first = earlier.last().map_or_else(|| spread.next(), |extent| extent.address.group() + 1);
        let mut order: smallvec::SmallVec<[usize; 16]> =
            (first..first + count).map(|at| at % count).collect();
        order.sort_by_key(|number| {
            let has_copy = earlier.iter().any(|extent| extent.address.group() == *number);
            (self.shunned.iter().position(|shunned| shunned == number), has_copy)
        });
        for number in order {
            match self.allocate_in(number, units, stream, priority) {
                Err(Error::PoolFull) => {}
                outcome => {
                    self.spread
                        .iter_mut()
                        .filter(|_| copy == 0)
                        .for_each(|spread| spread.give(number, units));
                    return outcome;
                }
            }
        }
        Err(Error::PoolFull)
    }

    /// The same, in a given group.
    pub(crate) fn allocate_in(
        &mut self,
        group: usize,
        units: u32,
        stream: Stream,
        priority: Priority,
    ) -> Result<Extents> {
        let mut extents =
            self.groups.get_mut(group).ok_or(Malformed("address"))?.allocate(units, stream, priority)?;
        extents.iter_mut().for_each(|extent| extent.address = extent.address.in_group(group));
        Ok(extents)
    }

    /// An extent's group, and the extent with its local address.
    fn locate(&mut self, extent: Extent) -> Result<(&mut GroupAllocator, Extent)> {
        let group = self.groups.get_mut(extent.address.group()).ok_or(Malformed("address"))?;
        Ok((group, Extent { address: extent.address.local(), ..extent }))
    }

    /// Frees an extent that no committed root has ever reached.
    pub(crate) fn free_now(&mut self, extent: Extent) -> Result<()> {
        self.locate(extent).and_then(|(group, extent)| group.free_now(extent))
    }

    /// Frees an extent that a committed root may reach. It stays pending until released.
    pub(crate) fn free_later(&mut self, extent: Extent) -> Result<()> {
        self.locate(extent).and_then(|(group, extent)| group.free_later(extent))
    }

    /// As [`Self::free_later`], for part of a block that the roots of these txgs may reach, the last included.
    pub(crate) fn free_block_later(
        &mut self,
        extent: Extent,
        txgs: Range<Txg>,
        is_pool_metadata: bool,
    ) -> Result<()> {
        self.locate(extent).and_then(|(group, extent)| group.free_block_later(extent, txgs, is_pool_metadata))
    }

    pub(crate) fn take_frees(&mut self) -> Vec<Free> {
        self.groups.iter_mut().flat_map(GroupAllocator::take_frees).collect()
    }

    /// Makes pending runs free ahead of their batches.
    pub(crate) fn release_early(&mut self, frees: &[Free], freed: Freed) -> Result<()> {
        self.groups.iter_mut().try_for_each(|group| group.release_early(frees, freed))
    }

    /// Frees what has been pending since `through` or earlier.
    pub(crate) fn release(&mut self, through: Generation, freed: Freed) -> Result<()> {
        self.groups.iter_mut().try_for_each(|group| group.release(through, freed))
    }

    /// For each group, the local addresses within which this transaction has allocated. `None` if it has not at all.
    pub(crate) fn touched(&self) -> Option<Vec<Option<Range<Address>>>> {
        let touched: Vec<_> = self.groups.iter().map(GroupAllocator::touched).collect();
        touched.iter().any(Option::is_some).then_some(touched)
    }

    /// Gives the host what is free within the spans that [`Self::touched`] has returned.
    pub(crate) fn give_back(&mut self, touched: Vec<Option<Range<Address>>>) -> Result<()> {
        let mut spans = self.groups.iter_mut().zip(touched);
        spans.try_for_each(|(group, span)| span.map_or(Ok(()), |span| group.give_back(span)))
    }

    /// Gives the host the free space that is worth a hole.
    pub(crate) fn give_back_all(&mut self) -> Result<()> {
        self.trim(Address(0), &mut || false).map(drop)
    }

    /// Writes each group's map, for the root record to name.
    pub(crate) fn save(&mut self) -> Result<Vec<SpaceRoot>> {
        self.groups.iter_mut().map(GroupAllocator::save).collect()
    }

    /// Reads all of the freshly opened maps into memory, for an audit that goes on beside writers.
    pub(crate) fn load_all(&mut self) {
        self.groups.iter_mut().for_each(GroupAllocator::load_all);
    }

    /// Compares the freshly opened maps with `reachable`.
    pub(crate) fn audit(&mut self, reachable: &Reachable) -> Result<SpaceAudit> {
        let mut audit = SpaceAudit::default();
        self.groups.iter_mut().try_for_each(|group| group.audit(reachable, &mut audit)).map(|()| audit)
    }

    /// As [`GroupAllocator::sweep`].
    pub(crate) fn sweep(&mut self, reachable: &Reachable) -> Result<()> {
        self.groups.iter_mut().try_for_each(|group| group.sweep(reachable))
    }

    /// As [`GroupAllocator::repair`].
    pub(crate) fn repair(&mut self, report: &mut dyn FnMut(Result<Repair>)) {
        self.groups.iter_mut().for_each(|group| group.repair(report));
    }

    /// Takes a walk of [`GroupAllocator`]'s through each group in turn, with the pool's addresses.
    fn walk(
        &mut self,
        from: Address,
        mut walk: impl FnMut(&mut GroupAllocator, Address) -> Result<Option<Address>>,
    ) -> Result<Option<Address>> {
        for (number, group) in self.groups.iter_mut().enumerate().skip(from.group()) {
            if let Some(next) = walk(group, if number == from.group() { from.local() } else { Address(0) })? {
                return Ok(Some(next.in_group(number)));
            }
        }
        Ok(None)
    }

    /// As [`GroupAllocator::trim`].
    pub(crate) fn trim(
        &mut self,
        from: Address,
        is_over: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Address>> {
        self.walk(from, |group, from| group.trim(from, is_over))
    }

    /// As [`GroupAllocator::zero_free`].
    pub(crate) fn zero_free(
        &mut self,
        from: Address,
        is_over: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Address>> {
        self.walk(from, |group, from| group.zero_free(from, is_over))
    }

    /// As [`GroupAllocator::clear_joining`].
    pub(crate) fn clear_joining(
        &mut self,
        from: Address,
        is_over: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Address>> {
        self.walk(from, |group, from| group.clear_joining(from, is_over))
    }

    /// The region of an address. The regions of each group are numbered from a multiple of [`MAX_REGIONS`].
    pub(crate) fn region_of(&self, address: Address) -> u64 {
        let region = self.groups[address.group()].group().geometry.split(address.local()).0;
        address.group() as u64 * MAX_REGIONS + region
    }

    /// The first address of such a region, if the pool has its group.
    pub(crate) fn start_of(&self, region: u64) -> Option<Address> {
        let group = self.groups.get((region / MAX_REGIONS) as usize)?.group();
        Some(group.geometry.join(region % MAX_REGIONS, 0).in_group(group.number))
    }
}
