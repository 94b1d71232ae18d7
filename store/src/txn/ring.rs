//! The ring of root records.

use std::sync::Arc;

use super::election::{Candidate, elect};
use crate::device::{ALL_COLUMNS, Member, Repair, Vdev};
use crate::format::feature::Newer;
use crate::format::frame::Rejected;
use crate::format::geometry::{FIXED_COPIES, RING_SLOTS, marker_offset, root_offsets};
use crate::format::group::Groups;
use crate::format::ids::{Generation, Guid, Txg};
use crate::format::root::{CommitMarker, Root};
use crate::format::{Malformed, UNIT, bytes_in};
use crate::{Error, Result};

/// How far the newest readable root can be trusted to be the newest written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RootStatus {
    /// The commit marker proves it durable.
    Confirmed,
    /// Nothing newer is known, but its flush may never have succeeded.
    Unconfirmed,
    /// One newer root is unreadable. This one is its fallback, and is whole.
    Fallback,
    /// Several newer roots are unreadable, so its blocks may have been reused. Or one is
    /// intact and malformed, and must not be overwritten as if it were torn.
    Stale,
}

/// The newest root, and how the members stand to it.
pub(crate) struct Newest {
    pub root: Root,
    pub root_status: RootStatus,
    /// Members that it counts on, and whose own ring shows that they have missed commits.
    pub behind: Vec<Guid>,
}

/// The newest valid root among some copies of the slot that holds `generation`.
fn newest_among(vdev: &Vdev, generation: Generation, roots: impl Iterator<Item = Root>) -> Option<Root> {
    let is_own = |root: &Root| {
        root.pool == vdev.label().pool
            && root_offsets(root.generation) == root_offsets(generation)
            && Groups::of(vdev.label().geometry, root).hold_members_of(root)
    };
    roots.filter(is_own).max_by_key(|root| root.generation)
}

/// The newest valid root that a current member has in the slot that holds `generation`.
fn read_slot(vdev: &Vdev, generation: Generation) -> Option<Root> {
    let offsets = root_offsets(generation);
    newest_among(
        vdev,
        generation,
        vdev.read_fixed(ALL_COLUMNS, &offsets).flatten().flat_map(|it| Root::from_unit(&it)),
    )
}

/// One member's ring.
struct Ring<'a> {
    member: &'a Arc<Member>,
    confirmed: Option<Generation>,
    slots: Vec<Option<Root>>,
    /// Set if some root is intact and needs a newer build. It may be the newest.
    newer: Option<Newer>,
    /// Whether some root is intact and makes no sense. It may be the newest too.
    has_malformed: bool,
}

impl<'a> Ring<'a> {
    fn read(vdev: &Vdev, member: &'a Arc<Member>) -> Self {
        let read = |offset| {
            let mut unit = vec![0; UNIT];
            member.read(offset, &mut unit).ok().map(|()| unit)
        };
        // Read before the ring, so that a commit in between cannot put it ahead.
        let marker = read(marker_offset()).and_then(|unit| CommitMarker::from_unit(&unit).ok());
        let confirmed = marker.filter(|it| it.pool == vdev.label().pool).map(|it| it.generation);
        let mut ring = Self { member, confirmed, slots: Vec::new(), newer: None, has_malformed: false };
        for slot in (0..RING_SLOTS).map(Generation) {
            let units = root_offsets(slot).into_iter().filter_map(read);
            let roots = units.filter_map(|unit| ring.decode(&unit));
            let newest = newest_among(vdev, slot, roots);
            ring.slots.push(newest);
        }
        ring
    }

    fn decode(&mut self, unit: &[u8]) -> Option<Root> {
        match Root::from_unit(unit) {
            Ok(root) => return Some(root),
            Err(Rejected::Newer(newer)) => self.newer = Some(newer),
            Err(Rejected::Malformed) => self.has_malformed = true,
            Err(Rejected::Foreign | Rejected::Damaged) => {}
        }
        None
    }

    fn newest(&self) -> Option<&Root> {
        self.slots.iter().flatten().max_by_key(|root| root.generation)
    }
}

/// The newest root in a member's own ring.
pub(crate) fn own_root(vdev: &Vdev, member: &Arc<Member>) -> Option<Root> {
    Ring::read(vdev, member).newest().cloned()
}

/// Whether a device's own newest root says that it holds the pool.
pub(crate) fn has_history(vdev: &Vdev, member: &Arc<Member>) -> bool {
    let ring = Ring::read(vdev, member);
    ring.newer.is_some() || ring.newest().is_some_and(|root| root.counts_on(member.guid))
}

fn look(vdev: &Vdev) -> Result<Newest> {
    let member_set = vdev.member_set();
    let mut rings: Vec<_> = member_set.open.iter().map(|member| Ring::read(vdev, member)).collect();
    // A slot that is only out of reach may hold the newest root.
    vdev.bucket().map(|bucket| bucket.check_reads()).transpose()?;
    if let Some(newer) = rings.iter_mut().find_map(|ring| ring.newer.take()) {
        return Err(newer.into());
    }
    let candidates =
        rings.iter().filter_map(|ring| Some(Candidate { member: ring.member, root: ring.newest()? }));
    let root = elect(&candidates.collect::<Vec<_>>())?.ok_or(Malformed("root record"))?.clone();

    rings.retain(|ring| root.counts_on(ring.member.guid));
    // Every slot is filled at creation, so an empty one may have held a newer root.
    let is_empty = |ahead: &u64| {
        rings.iter().all(|ring| ring.slots[((root.generation.0 + ahead) % RING_SLOTS) as usize].is_none())
    };
    let confirmed = rings.iter().filter_map(|ring| ring.confirmed).max();
    let root_status = match confirmed.and_then(|generation| generation.0.checked_sub(root.generation.0)) {
        _ if rings.iter().any(|ring| ring.has_malformed) => RootStatus::Stale,
        Some(0) => RootStatus::Confirmed,
        Some(1) => RootStatus::Fallback,
        Some(_) => RootStatus::Stale,
        None => match (1..RING_SLOTS).take_while(is_empty).count() {
            0 => RootStatus::Unconfirmed,
            1 => RootStatus::Fallback,
            _ => RootStatus::Stale,
        },
    };
    // A root that was never flushed everywhere may have missed any member.
    let due = root.generation.0.saturating_sub(u64::from(root_status != RootStatus::Confirmed));
    let behind = rings.iter().filter(|ring| ring.newest().is_none_or(|own| own.generation.0 < due));
    Ok(Newest { behind: behind.map(|ring| ring.member.guid).collect(), root, root_status })
}

/// Finds the newest root, and gives the vdev the members that it names. A
/// writer `is_sure` that no commit is under way.
pub(crate) fn survey(vdev: &Vdev, is_sure: bool) -> Result<Newest> {
    let mut second_looks = 2;
    loop {
        let newest = look(vdev);
        // Commits between the reads of two rings make the first look as if it were left behind.
        let is_odd = newest
            .as_ref()
            .map_or_else(|it| matches!(it, Error::Diverged { .. }), |it| !it.behind.is_empty());
        if is_odd && second_looks > 0 {
            second_looks -= 1;
            continue;
        }
        let newest = newest.inspect_err(|_| vdev.allow_healing(false))?;
        let has_more = vdev.follow(&newest.root);
        vdev.adopt(&newest.root, is_sure);
        if !has_more {
            vdev.require(&newest.root.write_features);
            vdev.allow_healing(newest.root_status != RootStatus::Stale);
            return Ok(newest);
        }
    }
}

/// The newest readable root.
pub(super) fn newest(vdev: &Vdev) -> Result<(Root, RootStatus)> {
    let Newest { root, root_status, .. } = survey(vdev, false)?;
    vdev.check_quorum().map(|()| (root, root_status))
}

/// Makes `root` durable. Its blocks must be durable already, and on every member that
/// its predecessor counted on, those born before `txg` are.
pub(super) fn publish(vdev: &Vdev, root: &mut Root, txg: Txg) -> Result<()> {
    vdev.mark_absent(root, txg);
    loop {
        let unit = root.to_unit().ok_or(Error::PoolFull)?;
        vdev.adopt(root, true);
        vdev.check_quorum().inspect_err(|_| vdev.fail())?;
        write_durably(vdev, &root_offsets(root.generation), &unit)?;
        // A member that failed just now does not have this root. Unless the others say so
        // before it is acknowledged, the two sides could one day not be told apart.
        let mut next = root.successor();
        if !vdev.mark_absent(&mut next, txg) {
            write_commit_marker(vdev, root);
            return Ok(());
        }
        *root = next;
    }
}

/// Makes a root that is in the ring already durable. It may have been
/// acknowledged, so a good copy stands untouched while another is rewritten.
pub(super) fn confirm(vdev: &Vdev, root: &Root) -> Result<()> {
    let unit = root.to_unit().ok_or(Error::PoolFull)?;
    let mut offsets = root_offsets(root.generation);
    offsets.sort_by_cached_key(|&offset| {
        vdev.read_good_fixed(ALL_COLUMNS, &[offset], |copy| copy == unit).is_ok()
    });
    offsets.iter().try_for_each(|&offset| write_durably(vdev, &[offset], &unit))?;
    write_commit_marker(vdev, root);
    Ok(())
}

/// Erases what is left of roots newer than `base`, whose blocks are about to be
/// reused. A torn write over such a remnant could make it valid again.
pub(super) fn erase_remnants(vdev: &Vdev, base: &Root) -> Result<()> {
    // Not zeros: a root is padded with them, so they could complete one.
    const ERASED: [u8; UNIT] = [0xff; UNIT];
    let is_harmless = |unit: &[u8]| match Root::from_unit(unit) {
        Ok(root) => root.generation < base.generation,
        Err(_) => unit == ERASED,
    };
    // The last slot before its own holds the fallback.
    let ahead = (1..RING_SLOTS - 1).flat_map(|ahead| root_offsets(Generation(base.generation.0 + ahead)));
    let has_remnant = |&at: &u64| {
        !vdev.read_fixed(ALL_COLUMNS, &[at]).all(|unit| unit.is_ok_and(|unit| is_harmless(&unit)))
    };
    let remnants: Vec<_> = ahead.filter(has_remnant).collect();
    if remnants.is_empty() { Ok(()) } else { write_durably(vdev, &remnants, &ERASED) }
}

fn write_durably(vdev: &Vdev, offsets: &[u64], unit: &[u8]) -> Result<()> {
    vdev.write_fixed(ALL_COLUMNS, offsets, unit).and_then(|()| vdev.flush()).inspect_err(|_| vdev.fail())
}

fn write_commit_marker(vdev: &Vdev, root: &Root) {
    // The commit has happened, whatever becomes of its commit marker.
    let marker = CommitMarker { pool: root.pool, generation: root.generation };
    let _ = vdev.write_fixed(ALL_COLUMNS, &[marker_offset()], &marker.to_unit());
}

/// Publishes the same state as the next generation, so that the old fallback's
/// blocks can be reused.
pub(super) fn republish(vdev: &Vdev, root: &mut Root) -> Result<()> {
    *root = root.successor();
    publish(vdev, root, root.txg)
}

/// Gives the members of `other`, which are about to join the pool, its ring. Without that they
/// would look as if they had missed commits.
pub(crate) fn copy_ring(vdev: &Vdev, other: &Vdev) -> Result<()> {
    let mut roots = (0..RING_SLOTS).filter_map(|slot| read_slot(vdev, Generation(slot)));
    roots.try_for_each(|root| {
        other.write_fixed(
            ALL_COLUMNS,
            &root_offsets(root.generation),
            &root.to_unit().ok_or(Error::PoolFull)?,
        )
    })
}

/// Fills an empty ring with successors of `root`.
pub(crate) fn fill_ring(vdev: &Vdev, mut root: Root) -> Result<()> {
    (0..RING_SLOTS).try_for_each(|_| republish(vdev, &mut root))
}

/// Rewrites the bad copies of every slot that has a good one.
pub(super) fn repair(vdev: &Vdev) -> impl Iterator<Item = Result<Repair>> {
    let roots = (0..RING_SLOTS).filter_map(|slot| read_slot(vdev, Generation(slot)));
    roots.filter_map(|root| {
        Some(vdev.repair_fixed(ALL_COLUMNS, &root_offsets(root.generation), &root.to_unit()?))
    })
}

/// Republishes `root` until the slots that have no good copy are overwritten.
pub(super) fn refill(vdev: &Vdev, root: &mut Root) -> Result<Repair> {
    let is_lost = |ahead: &u64| read_slot(vdev, Generation(root.generation.0 + ahead)).is_none();
    let lost: Vec<u64> = (1..RING_SLOTS).filter(is_lost).collect();
    (0..lost.last().copied().unwrap_or(0)).try_for_each(|_| republish(vdev, root))?;
    Ok(Repair { repaired_bytes: bytes_in((lost.len() * FIXED_COPIES) as u64), unrepaired_bytes: 0 })
}
