//! How long the members are, and how far each group can grow.

use std::path::PathBuf;

use super::Vdev;
use super::member_set::{Member, MemberSet};
use crate::format::group::Group;
use crate::format::ids::Address;
use crate::format::members::MemberEntry;
use crate::format::root::Root;
use crate::{Error, Result};

impl MemberSet {
    /// The length that the members of a column need for `root`. `None` if their group is newer than that.
    pub(super) fn needed_bytes(&self, column: u32, root: &Root) -> Option<u64> {
        let (group, space) = self.groups.with_spaces(root).find(|(group, _)| group.has_column(column))?;
        Some(group.geometry.member_bytes(space.end))
    }

    /// Fails if a member is too short to hold its part of `root`.
    pub(crate) fn check_member_length(
        &self,
        entry: &MemberEntry,
        member: &Member,
        root: &Root,
    ) -> Result<()> {
        let expected_bytes = self.needed_bytes(entry.column, root).unwrap_or(0);
        let actual_bytes = member.device.length().map_err(|source| member.error(source))?;
        if actual_bytes < expected_bytes {
            return Err(Error::Truncated { path: member.path().into(), actual_bytes, expected_bytes });
        }
        Ok(())
    }

    /// A group's members that take writes, each with the number of the pool's members that share its disk on the host.
    fn sharing_disks(&self, group: &Group) -> impl Iterator<Item = (&Member, u64)> {
        self.targets_in(group).map(|(_, member)| {
            let disk = member.device.host_disk();
            (&**member, self.targets().filter(|(_, other)| other.device.host_disk() == disk).count() as u64)
        })
    }

    /// Makes the host set aside what a group needs for `content_bytes`.
    fn set_ballast(&self, group: &Group, content_bytes: u64) -> bool {
        let bytes = content_bytes.div_ceil(group.geometry.layout.data_columns().into());
        let outcomes =
            self.sharing_disks(group).map(|(member, sharers)| member.device.set_ballast(bytes, sharers));
        outcomes.filter(|is_set| !is_set).count() == 0
    }
}

impl Vdev {
    /// Fails if, in any group, the members that are long enough for `root` are too few.
    pub(crate) fn check_length(&self, root: &Root) -> Result<()> {
        let member_set = self.member_set();
        member_set.groups.iter().try_for_each(|group| {
            let (mut columns, mut short) = (0u64, Ok(()));
            for (entry, member) in member_set.sources_in(group) {
                let outcome = member_set.check_member_length(entry, member, root);
                columns |= u64::from(outcome.is_ok()) << entry.column;
                short = short.and(outcome);
            }
            if columns.count_ones() >= group.geometry.layout.data_columns() { Ok(()) } else { short }
        })
    }

    /// Makes every member just long enough for `root`.
    pub(crate) fn fit(&self, root: &Root) -> Result<()> {
        let member_set = self.member_set();
        self.mutate(|entry, Member { device, .. }| match member_set.needed_bytes(entry.column, root) {
            Some(bytes) if device.length()? != bytes => device.resize(bytes),
            _ => Ok(()),
        })
    }

    /// The first local address that a group's members, capped at `size` bytes, cannot hold. One that is away counts too.
    pub(crate) fn limit(&self, group: &Group, size: Option<u64>) -> Address {
        let member_set = self.member_set();
        let entries = member_set.entries.iter().filter(|(entry, _)| group.has_column(entry.column));
        let lengths = entries.filter_map(|(entry, member)| match member {
            Some(member) => member.device.fixed_length(),
            None => entry.fixed_length,
        });
        group.geometry.end_within(lengths.chain(size).min().unwrap_or(u64::MAX))
    }

    /// How many of a group's addresses the host's disks have room for, used ones and ballast included.
    pub(crate) fn host_limit(&self, group: &Group) -> Address {
        let member_set = self.member_set();
        let capacities = member_set
            .sharing_disks(group)
            .filter_map(|(member, sharers)| member.device.host_capacity(sharers));
        group.geometry.end_within(capacities.min().unwrap_or(u64::MAX))
    }

    /// A member of a group that the host's disk bounds before `size` does.
    pub(crate) fn bound_by_host(&self, size: Option<u64>) -> Option<PathBuf> {
        let member_set = self.member_set();
        let group =
            member_set.groups.iter().find(|group| self.host_limit(group) < self.limit(group, size))?;
        member_set.targets_in(group).next().map(|(_, member)| member.path().into())
    }

    /// A group's capacity at `root` and what is free of it, in bytes of content. The reserve
    /// is in neither, and the host's disk bounds both.
    pub(crate) fn capacity(&self, group: &Group, root: &Root) -> (u64, u64) {
        let Some(space) = root.spaces().nth(group.number) else { return (0, 0) };
        let (geometry, used) = (group.geometry, space.top.totals.used);
        let limit = self.limit(group, root.size).min(self.host_limit(group));
        let size = limit.0.saturating_sub(u64::from(geometry.reserve_units) + group.slack_units()).max(used);
        (geometry.content_bytes(size), geometry.content_bytes(size - used))
    }

    /// Makes the host set space for `content_bytes` aside, which writes fall back on once others have filled its disk.
    /// Writes use the ballast up, so set it again after them.
    ///
    /// A write turns from a full disk to another group, so each group is asked for all of it, up to what `rooms`
    /// says that it can take. It returns the room of the groups whose hosts have agreed, or `u64::MAX` if all have.
    pub(crate) fn set_ballast(&self, content_bytes: u64, rooms: &[u64]) -> u64 {
        let (member_set, mut backed_bytes, mut is_whole) = (self.member_set(), 0u64, true);
        for group in member_set.groups.iter() {
            let room = rooms.get(group.number).copied();
            let most = room.filter(|_| rooms.len() > 1).unwrap_or(u64::MAX);
            match member_set.set_ballast(group, content_bytes.min(most)) {
                true => backed_bytes = backed_bytes.saturating_add(room.unwrap_or(0)),
                false => is_whole = false,
            }
        }
        if is_whole { u64::MAX } else { backed_bytes }
    }
}
