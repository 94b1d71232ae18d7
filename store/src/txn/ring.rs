//! The ring of root records.

use crate::device::{Repair, Volume};
use crate::format::geometry::{FIXED_COPIES, RING_SLOTS, root_offsets, witness_offset};
use crate::format::ids::Generation;
use crate::format::root::{Root, Witness};
use crate::format::{Malformed, UNIT, bytes_in};
use crate::{Error, Result};

/// How far the newest readable root can be trusted to be the newest written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    /// The witness proves it durable.
    Witnessed,
    /// Nothing newer is known, but its flush may never have succeeded.
    Unwitnessed,
    /// One newer root is unreadable. This one is its fallback, and is whole.
    Fallback,
    /// Several newer roots are unreadable, so its blocks may have been reused.
    Stale,
}

/// The newest valid root in the slot that holds `generation`.
fn read_slot(volume: &Volume, generation: Generation) -> Option<Root> {
    let offsets = root_offsets(generation);
    let roots = volume.read_fixed(&offsets).filter_map(|unit| Root::from_unit(&unit.ok()?).ok());
    let own =
        roots.filter(|root| root.pool == volume.label().pool && root_offsets(root.generation) == offsets);
    own.max_by_key(|root| root.generation)
}

/// The newest readable root.
pub(super) fn newest(volume: &Volume) -> Result<(Root, Standing)> {
    // Read before the ring, so that a commit in between cannot put it ahead.
    let offsets = [witness_offset()];
    let witnesses = volume.read_fixed(&offsets).filter_map(|unit| Witness::from_unit(&unit.ok()?).ok());
    let witnessed = witnesses
        .filter(|witness| witness.pool == volume.label().pool)
        .map(|witness| witness.generation)
        .max();

    let slots: Vec<_> = (0..RING_SLOTS).map(|slot| read_slot(volume, Generation(slot))).collect();
    let root = slots.iter().flatten().max_by_key(|root| root.generation).ok_or(Malformed("root record"))?;
    // Every slot is filled at creation, so an empty one may have held a newer root.
    let is_empty = |ahead: &u64| slots[((root.generation.0 + ahead) % RING_SLOTS) as usize].is_none();
    let standing = match witnessed.and_then(|generation| generation.0.checked_sub(root.generation.0)) {
        Some(0) => Standing::Witnessed,
        Some(1) => Standing::Fallback,
        Some(_) => Standing::Stale,
        None => match (1..RING_SLOTS).take_while(is_empty).count() {
            0 => Standing::Unwitnessed,
            1 => Standing::Fallback,
            _ => Standing::Stale,
        },
    };
    Ok((root.clone(), standing))
}

/// Makes `root` durable. Its blocks must be durable already.
pub(super) fn publish(volume: &Volume, root: &Root) -> Result<()> {
    let unit = root.to_unit().ok_or(Error::PoolFull)?;
    write_durably(volume, &root_offsets(root.generation), &unit)?;
    witness(volume, root);
    Ok(())
}

/// Makes a root that is in the ring already durable. It may have been
/// acknowledged, so a good copy stands untouched while another is rewritten.
pub(super) fn confirm(volume: &Volume, root: &Root) -> Result<()> {
    let unit = root.to_unit().ok_or(Error::PoolFull)?;
    let mut offsets = root_offsets(root.generation);
    offsets.sort_by_cached_key(|&offset| volume.read_good_fixed(&[offset], |copy| copy == unit).is_ok());
    offsets.iter().try_for_each(|&offset| write_durably(volume, &[offset], &unit))?;
    witness(volume, root);
    Ok(())
}

/// Erases what is left of roots newer than `base`, whose blocks are about to be
/// reused. A torn write over such a remnant could make it valid again.
pub(super) fn erase_remnants(volume: &Volume, base: &Root) -> Result<()> {
    // Not zeros: a root is padded with them, so they could complete one.
    const ERASED: [u8; UNIT] = [0xff; UNIT];
    let is_harmless = |unit: &[u8]| match Root::from_unit(unit) {
        Ok(root) => root.generation < base.generation,
        Err(_) => unit == ERASED,
    };
    // The last slot before its own holds the fallback.
    let ahead = (1..RING_SLOTS - 1).flat_map(|ahead| root_offsets(Generation(base.generation.0 + ahead)));
    let remnants: Vec<_> = ahead.filter(|&at| volume.read_good_fixed(&[at], is_harmless).is_err()).collect();
    if remnants.is_empty() { Ok(()) } else { write_durably(volume, &remnants, &ERASED) }
}

fn write_durably(volume: &Volume, offsets: &[u64], unit: &[u8]) -> Result<()> {
    volume.write_fixed(offsets, unit).and_then(|()| volume.flush()).inspect_err(|_| volume.fail())
}

fn witness(volume: &Volume, root: &Root) {
    // The commit has happened, whatever becomes of its witness.
    let witness = Witness { pool: root.pool, generation: root.generation };
    let _ = volume.write_fixed(&[witness_offset()], &witness.to_unit());
}

/// Publishes the same state as the next generation, so that the old fallback's
/// blocks can be reused.
pub(super) fn republish(volume: &Volume, root: &mut Root) -> Result<()> {
    root.generation = root.generation.next();
    publish(volume, root)
}

/// Rewrites the bad copies of every slot that has a good one.
pub(super) fn repair(volume: &Volume) -> impl Iterator<Item = Result<Repair>> {
    let roots = (0..RING_SLOTS).filter_map(|slot| read_slot(volume, Generation(slot)));
    roots.filter_map(|root| Some(volume.repair_fixed(&root_offsets(root.generation), &root.to_unit()?)))
}

/// Republishes `root` until the slots that have no good copy are overwritten.
pub(super) fn refill(volume: &Volume, root: &mut Root) -> Result<Repair> {
    let is_lost = |ahead: &u64| read_slot(volume, Generation(root.generation.0 + ahead)).is_none();
    let lost: Vec<u64> = (1..RING_SLOTS).filter(is_lost).collect();
    (0..lost.last().copied().unwrap_or(0)).try_for_each(|_| republish(volume, root))?;
    Ok(Repair { repaired_bytes: bytes_in((lost.len() * FIXED_COPIES) as u64), unrepaired_bytes: 0 })
}
