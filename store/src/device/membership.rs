//! Members that come, go, fall behind and catch up.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::member_set::{Member, MemberSet, read_label};
use super::{Device, Lock, Vdev, WRITER_LOCK};
use crate::error::as_path;
use crate::format::geometry::{LABEL_AREA_UNITS, NOTES_UNITS, label_offsets, notes_offset, root_offsets};
use crate::format::group::{Group, Groups};
use crate::format::ids::{Address, Guid, Txg};
use crate::format::label::Label;
use crate::format::members::MemberEntry;
use crate::format::pointer::Extent;
use crate::format::root::Root;
use crate::format::{UNIT, bytes_in};
use crate::{Error, Result};

/// The stale members that this handle is resilvering. Every write goes to them too, for as
/// long as this value lives.
pub(crate) struct Joining(Vec<Arc<Member>>);

impl Joining {
    /// The joining members on which no write has failed.
    pub(crate) fn members(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.0.iter().filter(|member| !member.has_failed())
    }

    /// Fails, naming one, if any member has failed on the way.
    pub(crate) fn check(&self) -> Result<()> {
        check_none_failed(&self.0)
    }
}

fn check_none_failed(members: &[Arc<Member>]) -> Result<()> {
    let failed = members.iter().find(|member| member.has_failed());
    failed.map_or(Ok(()), |member| Err(member.error(std::io::Error::other("writing to it has failed"))))
}

impl Drop for Joining {
    fn drop(&mut self) {
        self.0.iter().for_each(|member| member.is_joining.store(false, Relaxed));
    }
}

fn write_at_each(member: &Member, offsets: &[u64], bytes: &[u8]) -> std::io::Result<()> {
    offsets.iter().try_for_each(|&offset| member.write(offset, bytes))
}

/// Zeroes a member's labels, rings and notes.
fn wipe(member: &Member) -> std::io::Result<()> {
    write_at_each(member, &label_offsets(), &[0; LABEL_AREA_UNITS as usize * UNIT])?;
    member.device.write(notes_offset(), &[0; NOTES_UNITS as usize * UNIT])
}

impl Vdev {
    /// Empties the members, and preallocates their fixed areas. They are not a pool
    /// until [`Self::write_labels`].
    pub(crate) fn format(&self) -> Result<()> {
        self.mutate(|_, member| member.device.resize(0).and_then(|()| wipe(member)))?;
        self.flush()
    }

    /// Fails, naming one, if this handle has given up on any member.
    pub(crate) fn check_none_failed(&self) -> Result<()> {
        check_none_failed(&self.member_set().open)
    }

    pub(crate) fn write_labels(&self) -> Result<()> {
        self.mutate(|_, member| self.write_label(member))
    }

    fn write_label(&self, member: &Member) -> std::io::Result<()> {
        write_at_each(member, &label_offsets(), &self.label_for(member.guid).to_unit())
    }

    /// Whether a current member's label has another name than the pool.
    pub(crate) fn has_outdated_labels(&self) -> bool {
        let is_outdated = |member: &Member, offset| {
            let mut unit = vec![0; UNIT];
            member.read(offset, &mut unit).is_ok()
                && Label::from_unit(&unit).is_ok_and(|label| label != self.label_for(member.guid))
        };
        self.member_set()
            .sources()
            .any(|(_, member)| label_offsets().into_iter().any(|offset| is_outdated(member, offset)))
    }

    /// Rewrites the labels one copy at a time, so that a crash leaves each member a whole one.
    pub(crate) fn rewrite_labels(&self) -> Result<()> {
        label_offsets().into_iter().try_for_each(|offset| {
            self.mutate(|_, member| member.write(offset, &self.label_for(member.guid).to_unit()))?;
            self.flush()
        })
    }

    /// Zeroes the labels and rings of every member that is here, stale or not, durably.
    pub(crate) fn wipe_labels(&self) -> Result<()> {
        let wipe = |member: &Member| wipe(member).and_then(|()| member.device.flush());
        self.member_set().present().try_for_each(|(_, member)| self.judge(member, wipe(member)))
    }

    /// Empties a device and labels it, durably. It is not a member until a root lists it.
    ///
    /// The caller holds the pool's write lock, which covers the device once it is [welcomed](Self::welcome).
    pub(crate) fn format_member(&self, member: &Member) -> Result<()> {
        let device = &member.device;
        let lock = |lock| device.locking().try_lock(WRITER_LOCK, lock).map_err(|source| member.error(source));
        if !lock(Lock::Exclusive)? {
            let reason = "is in use by another program, or is a member already".into();
            return Err(Error::InvalidMember { path: member.path().into(), reason });
        }
        let emptied = device.resize(0).and_then(|()| wipe(member)).and_then(|()| device.flush());
        let labelled = emptied.and_then(|()| self.write_label(member)).and_then(|()| device.flush());
        labelled.map_err(|source| member.error(source)).inspect_err(|_| drop(lock(Lock::Released)))
    }

    /// Adds a device to the open members, and extends this handle's locks to it. The root must
    /// list it, or be about to.
    pub(crate) fn welcome(&self, member: Arc<Member>) {
        let mut held = self.held.lock();
        held.extend_to(&*member.device);
        self.meter.watch(member.guid, &member.io);
        let mut member_set = self.member_set.write();
        let others = member_set.open.iter().filter(|other| other.guid != member.guid).cloned();
        let open = others.chain([member.clone()]).collect();
        *member_set = Arc::new(member_set.with_open(open));
    }

    /// Lets go of a device that the root does not list, and of this handle's locks on it.
    pub(crate) fn let_go(&self, member: &Member) {
        let held = self.held.lock();
        let mut member_set = self.member_set.write();
        if member_set.entries.iter().all(|(entry, _)| entry.member != member.guid) {
            held.withdraw_from(&*member.device);
            let _ = member.device.locking().try_lock(WRITER_LOCK, Lock::Released);
            let open = member_set.open.iter().filter(|other| other.guid != member.guid).cloned().collect();
            *member_set = Arc::new(member_set.with_open(open));
        }
    }

    /// Takes over the member entries of `root`, unless this handle has those of a later root. A writer
    /// `is_sure` that no later root exists. Members that the root does not list, or lists as offline, are closed.
    pub(crate) fn adopt(&self, root: &Root, is_sure: bool) {
        let _held = self.held.lock();
        let mut member_set = self.member_set.write();
        let offline = root.offline();
        let is_same = member_set.entries.iter().map(|(entry, _)| entry).eq(&root.members)
            && member_set.offline == offline;
        if is_same || (!is_sure && root.generation < member_set.generation) {
            return;
        }
        let (mut open, unlisted): (Vec<_>, Vec<_>) =
            member_set.open.iter().cloned().partition(|member| root.entry(member.guid).is_some());
        if member_set.entries.is_empty() {
            self.strangers.lock().extend(unlisted.iter().map(|member| member.path().into()));
        }
        // An offline member that was opened alone stays open, since its ring is all that there is to go by.
        if open.iter().any(|member| !offline.contains(&member.guid)) {
            // A resilver that was filling one must not count it as filled.
            let closed = open.extract_if(.., |member| offline.contains(&member.guid));
            closed.for_each(|member| member.has_failed.store(true, Relaxed));
        }
        let listed = MemberSet::new(Groups::of(self.label().geometry, root), &root.members, open);
        *member_set = Arc::new(MemberSet { generation: root.generation, offline, ..listed });
    }

    /// Opens the members that another process has made current since this handle last looked, at the paths
    /// that it left in the notes. True if there were any.
    pub(crate) fn follow(&self, root: &Root) -> bool {
        let member_set = self.member_set();
        let is_known = |new: &MemberEntry| {
            let is_same =
                |old: &MemberEntry| old.member == new.member && old.since == new.since && old.is_current();
            member_set.entries.iter().any(|(old, _)| is_same(old))
        };
        let newly_current: Vec<_> =
            root.members.iter().filter(|entry| entry.is_current() && !is_known(entry)).collect();
        // When a pool is first opened, only the user's paths count: in a copy of a pool, the
        // notes lead to the original.
        if member_set.entries.is_empty()
            || root.generation < member_set.generation
            || newly_current.is_empty()
        {
            return false;
        }
        let (notes, mut has_opened) = (self.notes(), false);
        for &MemberEntry { member: guid, .. } in newly_current {
            let found =
                member_set.open.first().and_then(|any| any.device.open_peer(as_path(&notes.of(guid).path)));
            let found = found.filter(|it| self.guid_of(&**it) == Some(guid));
            match (found, member_set.member(guid)) {
                (Some(device), known) if known.is_none_or(|it| it.device.identity() != device.identity()) => {
                    self.welcome(Member::new(guid, device));
                    has_opened = true;
                }
                (_, known) => known.iter().for_each(|member| member.has_failed.store(false, Relaxed)),
            }
        }
        has_opened
    }

    /// The guid in a device's label, if that is one of this pool's.
    pub(crate) fn guid_of(&self, device: &dyn Device) -> Option<Guid> {
        read_label(device).ok().filter(|label| label.is_of_same_pool(self.label())).map(|label| label.member)
    }

    /// Files that were given as members, and that the pool no longer counts as such.
    pub(crate) fn strangers(&self) -> Vec<PathBuf> {
        self.strangers.lock().clone()
    }

    /// Fails unless the members that are here and current hold all of the pool.
    pub(crate) fn check_quorum(&self) -> Result<()> {
        let member_set = self.member_set();
        let lost_groups = || member_set.groups.iter().filter(|group| !member_set.holds(group, None));
        if lost_groups().next().is_none() {
            return Ok(());
        }
        let notes = self.notes();
        let is_lost = |entry: &&MemberEntry| {
            lost_groups().any(|group| group.has_column(entry.column))
                && member_set.sources().all(|(source, _)| source != *entry)
        };
        let lost = member_set.entries.iter().map(|(entry, _)| entry).filter(is_lost);
        let lost = lost.map(|entry| member_set.name_of(entry.member, &notes)).collect();
        Err(match member_set.groups.len() {
            1 => Error::Faulted { lost },
            _ => Error::GroupsLost {
                groups: lost_groups().map(|group| member_set.name_of_group(group)).collect(),
                lost,
            },
        })
    }

    /// Marks as stale, in a root about to be written, the members that are away or have failed.
    /// They were last known to hold everything before `txg`. True if there were any.
    ///
    /// It also notes the present length of each block device, which bounds the pool once that is away.
    pub(crate) fn mark_absent(&self, root: &mut Root, txg: Txg) -> bool {
        let (member_set, mut has_marked) = (self.member_set(), false);
        for entry in &mut root.members {
            let length = member_set.member(entry.member).and_then(|member| member.device.fixed_length());
            entry.fixed_length = entry.fixed_length.max(length);
        }
        for entry in root.members.iter_mut().filter(|entry| entry.is_current()) {
            if member_set.member(entry.member).is_none_or(|member| member.has_failed()) {
                (entry.since, entry.lacks_from, has_marked) = (root.generation, Some(txg), true);
            }
        }
        has_marked
    }

    /// Marks members as lacking every block, if they are too short or are `behind`: listed as
    /// current although their own ring has missed commits. One that the pool cannot do without is
    /// left alone. True if any was marked.
    pub(crate) fn mark_unsound(&self, root: &mut Root, behind: &[Guid]) -> bool {
        let (member_set, before, mut has_marked) = (self.member_set(), root.clone(), false);
        for entry in root.members.iter_mut().filter(|entry| entry.is_current()) {
            let is_unsound = |it: &&Arc<Member>| {
                behind.contains(&it.guid) || member_set.check_member_length(entry, it, &before).is_err()
            };
            if member_set
                .member(entry.member)
                .filter(is_unsound)
                .is_some_and(|member| self.do_without(member))
            {
                (entry.since, entry.lacks_from, has_marked) = (root.generation, Some(Txg(0)), true);
            }
        }
        has_marked
    }

    /// Starts writing to the stale members that are here. First their rings are overwritten with `root`,
    /// which lists them as stale, because their own older roots name blocks that are about to change.
    /// They are made long enough for that root, so that one which is shorter is known to have been cut.
    pub(crate) fn enlist(&self, root: &Root) -> Result<Joining> {
        let (unit, mut joining) = (root.to_unit().ok_or(Error::PoolFull)?, Joining(Vec::new()));
        let member_set = self.member_set();
        for (entry, member) in member_set.present().filter(|(entry, _)| !entry.is_current()) {
            member.has_failed.store(false, Relaxed);
            let blank = [0; (LABEL_AREA_UNITS as usize - 1) * UNIT];
            let written = write_at_each(member, &label_offsets().map(|label| label + bytes_in(1)), &blank)
                .and_then(|()| {
                    member_set
                        .needed_bytes(entry.column, root)
                        .map_or(Ok(()), |bytes| member.device.resize(bytes))
                })
                .and_then(|()| member.device.flush())
                .and_then(|()| write_at_each(member, &root_offsets(root.generation), &unit));
            self.judge(member, written)?;
            member.is_joining.store(true, Relaxed);
            joining.0.push(member.clone());
        }
        Ok(joining)
    }

    /// Whether a member of `group` is being resilvered.
    pub(crate) fn is_joined(&self, group: &Group) -> bool {
        self.member_set().targets_in(group).any(|(_, member)| member.is_joining())
    }

    /// Makes local addresses of one region read as zeros, on the members that are joining.
    pub(crate) fn clear_joining(&self, group: &Group, addresses: Range<Address>) -> Result<()> {
        self.mutate(|entry, member| {
            // Looking for data costs the host far less than punching a hole where there is one already.
            let has_data =
                |range: &Range<u64>| member.device.next_data(range.start).is_some_and(|at| at < range.end);
            let range = group
                .bytes_of(entry.column, &addresses)
                .filter(|range| member.is_joining() && has_data(range));
            range.map_or(Ok(()), |range| member.device.zero(range))
        })
    }

    /// Erases the labels and the `secrets` of a member that `root` has dropped from `column`. The member is
    /// also given that root, so that any process which has it open turns to the other members.
    pub(crate) fn dismiss(
        &self,
        member: &Member,
        column: u32,
        root: &Root,
        secrets: &[Extent],
    ) -> Result<()> {
        let (unit, group) = (root.to_unit().ok_or(Error::PoolFull)?, *self.groups().with_column(column));
        let span = |it: &Extent| {
            it.address.local()..Address(it.address.local().0 + u64::from(group.geometry.span(it.units)))
        };
        let own = secrets.iter().filter(|it| it.address.group() == group.number);
        let mut ranges = own.filter_map(|it| group.bytes_of(column, &span(it)));
        let stripped = write_at_each(member, &root_offsets(root.generation), &unit)
            .and_then(|()| write_at_each(member, &label_offsets(), &[0; UNIT]))
            .and_then(|()| {
                ranges
                    .try_for_each(|it| member.device.write(it.start, &vec![0; (it.end - it.start) as usize]))
            });
        stripped.and_then(|()| member.device.flush()).map_err(|source| member.error(source))
    }
}
