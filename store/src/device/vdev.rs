//! A pool's members as one address space.
//!
//! Layers above speak of extents and of fixed units, and say how to tell good
//! bytes from bad. Which member holds what is known only in this folder.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;

use parking_lot::{Mutex, RwLock};

use super::held_locks::HeldLocks;
use super::member_set::{Member, MemberSet, read_label};
use super::{Device, IoMeter, write_zeros};
use crate::format::feature::{Features, Newer};
use crate::format::group::{Group, Groups};
use crate::format::ids::{Address, Guid};
use crate::format::label::Label;
use crate::format::members::MemberEntry;
use crate::{Error, Result};

pub(crate) struct Vdev {
    /// The label of one member. The other members' labels differ only in `member`, and after a rename in `name`.
    label: Label,
    /// The name that labels are written with.
    name: Mutex<String>,
    pub meter: IoMeter,
    pub(super) member_set: RwLock<Arc<MemberSet>>,
    pub(super) held: Mutex<HeldLocks>,
    /// Set once a write or flush has failed on a member that the pool cannot do without.
    /// A retried flush can succeed although the data is gone, so nothing is written after that.
    failed: AtomicBool,
    /// Held during a flush, because the host reports a lost write to only one of two flushes that overlap.
    flushing: Mutex<()>,
    /// The bytes that have been written directly since the last flush.
    pub(super) direct_bytes: AtomicU64,
    /// True if readers may repair blocks. It is false for a root so old that its blocks may have been reused.
    pub(super) may_heal: AtomicBool,
    /// Set while the newest root says that it takes a newer build to write the pool.
    barred_by: Mutex<Option<Newer>>,
    pub(super) healed_bytes: AtomicU64,
    /// Held while the notes are rewritten. True once this handle has brought their paths up to date.
    pub(super) noting: Mutex<bool>,
    /// Files that were given as members, but that the root does not list.
    pub(super) strangers: Mutex<Vec<PathBuf>>,
}

/// Runs a call that waits for a disk on several members, from a thread each.
pub(super) fn all_at_once<'a>(
    members: impl Iterator<Item = (&'a MemberEntry, &'a Arc<Member>)>,
    call: impl Fn(&MemberEntry, &Member) -> Result<()> + Sync,
) -> Result<()> {
    let members: Vec<_> = members.collect();
    let call = |&(entry, member): &(&MemberEntry, &Arc<Member>)| call(entry, member);
    if members.len() <= 1 || !members.iter().any(|(_, member)| member.device.is_slow_to_flush()) {
        return members.iter().try_for_each(call);
    }
    thread::scope(|scope| {
        let spawn = |member| (member, thread::Builder::new().spawn_scoped(scope, move || call(member)));
        let others: Vec<_> = members[1..].iter().map(spawn).collect();
        others.into_iter().fold(call(&members[0]), |outcome, (member, thread)| {
            outcome
                .and(thread.map_or_else(|_| call(member), |it| it.join().expect("a member's I/O panicked")))
        })
    })
}

impl Vdev {
    pub(crate) fn new(label: Label, entries: &[MemberEntry], members: Vec<Arc<Member>>) -> Self {
        let groups = Groups::new([label.geometry]);
        Self::with_groups(label, groups, entries, members)
    }

    pub(crate) fn with_groups(
        label: Label,
        groups: Groups,
        entries: &[MemberEntry],
        members: Vec<Arc<Member>>,
    ) -> Self {
        let meter = IoMeter::default();
        members.iter().for_each(|member| meter.watch(member.guid, &member.io));
        let member_set = RwLock::new(Arc::new(MemberSet::new(groups, entries, members)));
        let (held, failed, flushing, direct_bytes, may_heal, barred_by, healed_bytes, noting, strangers) =
            Default::default();
        Self {
            name: Mutex::new(label.name.clone()),
            meter,
            label,
            member_set,
            held,
            failed,
            flushing,
            direct_bytes,
            may_heal,
            barred_by,
            healed_bytes,
            noting,
            strangers,
        }
    }

    /// Recognises members of one pool by their labels. Their columns and states are unknown
    /// until a root is adopted.
    pub(crate) fn open(devices: Vec<Arc<dyn Device>>) -> Result<Self> {
        let mut found: Vec<(Label, Arc<Member>)> = Vec::new();
        for device in devices {
            let label = read_label(&*device)?;
            let refuse = |reason| Err(Error::InvalidMember { path: device.path().into(), reason });
            if let Some((own, first)) = found.first().filter(|(own, _)| !own.is_of_same_pool(&label)) {
                let (other, own, first) = (&label.name, &own.name, first.path().display());
                return refuse(format!(
                    "belongs to another pool ('{other}') than '{first}' does ('{own}'); leave one of them out"
                ));
            }
            if let Some((_, twin)) = found.iter().find(|(_, member)| member.guid == label.member) {
                return refuse(format!("is the same member as '{}'; give only one", twin.path().display()));
            }
            found.push((label.clone(), Member::new(label.member, device)));
        }
        let label = found.first().ok_or(Error::InvalidPath { reason: "no member was given" })?.0.clone();
        Ok(Self::new(label, &[], found.into_iter().map(|(_, member)| member).collect()))
    }

    pub(crate) fn label(&self) -> &Label {
        &self.label
    }

    /// The label that a member should have.
    pub(super) fn label_for(&self, member: Guid) -> Label {
        Label { name: self.name.lock().clone(), ..self.label.for_member(member) }
    }

    /// Takes in the pool's name from its catalog, which has the last word.
    pub(crate) fn set_name(&self, name: &str) {
        *self.name.lock() = name.into();
    }

    /// The groups of the newest root that this handle has seen. Groups are only ever added.
    pub(crate) fn groups(&self) -> Groups {
        self.member_set.read().groups.clone()
    }

    pub(crate) fn member_set(&self) -> Arc<MemberSet> {
        self.member_set.read().clone()
    }

    /// Every device that it has open.
    pub(crate) fn members(&self) -> impl Iterator<Item = Arc<dyn Device>> + use<> {
        self.member_set().open.clone().into_iter().map(|member| member.device.clone())
    }

    /// Whether a block takes more to verify than a read of each of its copies.
    pub(crate) fn is_redundant(&self) -> bool {
        self.member_set.read().entries.len() > 1
    }

    /// Notes which features the newest root requires of a writer.
    pub(crate) fn require(&self, write_features: &Features) {
        *self.barred_by.lock() = write_features.check_for_writing().err();
    }

    /// Fails if writing takes a feature that this build lacks.
    pub(crate) fn check_features(&self) -> Result<()> {
        let reason = self.barred_by.lock().as_ref().map(|newer| format!("it {newer}"));
        reason.map_or(Ok(()), |reason| Err(Error::PoolReadOnly { reason }))
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if let Some((_, member)) =
            self.member_set().sources().find(|(_, member)| !member.device.is_writable())
        {
            let reason =
                member.device.why_read_only().unwrap_or("its file cannot be opened for writing".into());
            return Err(Error::PoolReadOnly { reason });
        }
        self.check_features()
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.check_writable().is_ok()
    }

    /// Handles the outcome of a write to a member. Running out of space harms nothing that is stored. After
    /// any other failure the pool goes on without the member, if it can.
    pub(super) fn judge(&self, member: &Member, outcome: io::Result<()>) -> Result<()> {
        match outcome {
            Ok(()) => Ok(()),
            Err(source) => match source.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                    Err(Error::of_device(member.path(), source))
                }
                _ => self.give_up(member, source),
            },
        }
    }

    fn give_up(&self, member: &Member, source: io::Error) -> Result<()> {
        member.errors.lock().write += 1;
        if self.do_without(member) {
            return Ok(());
        }
        self.fail();
        Err(member.error(source))
    }

    /// Stops using a member, unless the pool depends on it.
    pub(super) fn do_without(&self, member: &Member) -> bool {
        // The lock is exclusive, or two threads could each give up on one of the last two members.
        let member_set = self.member_set.write();
        let can = member_set.suffices(Some(member.guid));
        member.has_failed.fetch_or(can, Relaxed);
        can
    }

    /// Runs a call that changes a device, on every member that takes writes.
    pub(super) fn mutate(&self, call: impl Fn(&MemberEntry, &Member) -> io::Result<()>) -> Result<()> {
        self.check_usable()?;
        self.member_set().targets().try_for_each(|(entry, member)| self.judge(member, call(entry, member)))
    }

    /// Refuses all further writes, as after a failed one.
    pub(crate) fn fail(&self) {
        self.failed.store(true, Relaxed);
    }

    /// Fails if an earlier write or flush has.
    pub(crate) fn check_usable(&self) -> Result<()> {
        if self.failed.load(Relaxed) { Err(Error::Aborted) } else { Ok(()) }
    }

    /// Starts writing out all that is dirty, and does not wait.
    pub(crate) fn start_flush(&self) {
        self.member_set().targets().for_each(|(_, member)| member.device.start_flush(0..i64::MAX as u64));
    }

    /// The bytes that the members have been given directly, and may hold in their own caches.
    pub(crate) fn unflushed_direct_bytes(&self) -> u64 {
        self.direct_bytes.load(Relaxed)
    }

    /// Flushes the members, all at once.
    pub(crate) fn flush(&self) -> Result<()> {
        let _alone = self.flushing.lock();
        self.check_usable()?;
        self.direct_bytes.store(0, Relaxed);
        let member_set = self.member_set();
        all_at_once(member_set.targets(), |_, member| {
            member.device.flush().or_else(|source| self.give_up(member, source))
        })
    }

    /// Has the host set a byte range of each member of a group aside.
    pub(crate) fn preallocate(&self, group: &Group, range: Range<u64>) -> Result<()> {
        self.mutate(|entry, member| {
            if group.has_column(entry.column) { member.device.preallocate(range.clone()) } else { Ok(()) }
        })
    }

    /// Zeroes local addresses of one region. Unless they must stay preallocated, the host
    /// may take their space back.
    pub(crate) fn zero(&self, group: &Group, addresses: Range<Address>, stays_allocated: bool) -> Result<()> {
        self.mutate(|entry, member| match group.bytes_of(entry.column, &addresses) {
            Some(range) if stays_allocated => write_zeros(&*member.device, range),
            range => range.map_or(Ok(()), |range| member.device.zero(range)),
        })
    }

    /// Gives local addresses of one region back to the host. Failure costs only space.
    pub(crate) fn discard(&self, group: &Group, addresses: Range<Address>) {
        let _ = self.mutate(|entry, member| {
            let _ = group.bytes_of(entry.column, &addresses).map(|range| member.device.discard(range));
            Ok(())
        });
    }
}
