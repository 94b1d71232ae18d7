//! Reserving space for a dataset itself, so that it can write that much whatever its snapshots hold.

use super::catalog::Catalog;
use super::property::{Native, Property};
use super::{accounting, inherited};
use crate::format::catalog::Dataset;
use crate::format::geometry::Geometry;
use crate::format::group::Groups;
use crate::format::ids::ObjectId;
use crate::format::pointer::Copies;
use crate::format::volume::{RefReservation, VolumeSize};
use crate::txn::Txn;
use crate::{Error, Result, SnapshotName, format_size};

/// What a block adds to the volume's tree, a dead list and the dedup table, in all copies.
const METADATA_BYTES_PER_BLOCK: u64 = 512;
/// A block that is overwritten is freed only after a commit, so a full volume needs room for the writes between two.
const TURNOVER_BYTES: u64 = 8 << 20;

/// The value that `refreservation=auto` stands for.
fn auto_bytes(catalog: Catalog<'_>, id: ObjectId) -> Result<Option<u64>> {
    let (lineage, groups) = (catalog.lineage(id)?, catalog.0.vdev().groups());
    let (Some(size), copies) = (lineage[0].1.volume, inherited::copies(catalog, &lineage)?) else {
        return Ok(None);
    };
    Ok(groups.iter().map(|group| copies.of(auto_bytes_in(&group.geometry, size))).max())
}

/// The same for one copy, if all of the volume lay in one group.
fn auto_bytes_in(geometry: &Geometry, size: VolumeSize) -> u64 {
    const SAMPLE_BYTES: u64 = 1 << 30;
    let metadata_bytes = size.bytes / u64::from(size.block_bytes) * METADATA_BYTES_PER_BLOCK;
    let content_bytes = u128::from(size.bytes + metadata_bytes + TURNOVER_BYTES);
    // Small blocks do not fill the rows of a raidz pool.
    let usable_bytes = geometry.in_records_of(size.block_bytes, SAMPLE_BYTES);
    (content_bytes * u128::from(SAMPLE_BYTES) / u128::from(usable_bytes)).try_into().unwrap_or(u64::MAX)
}

/// Whether a volume's reservation is the automatic one, which follows its size and its copies.
/// It may be from before a group was added.
pub(crate) fn is_auto(groups: &Groups, dataset: &Dataset) -> bool {
    dataset.volume.zip(dataset.refreservation).is_some_and(|(size, own)| {
        let mut for_one = groups.iter().map(|group| auto_bytes_in(&group.geometry, size));
        for_one.any(|bytes| Copies::ALL.iter().any(|copies| own.bytes == copies.of(bytes)))
    })
}

/// By how much a dataset's reservation is beyond the pool's free space or a quota. It is `None` unless
/// the unused part has grown since the record was `before`.
fn shortfall(txn: &Txn, id: ObjectId, before: &Dataset) -> Result<Option<u64>> {
    let lineage = Catalog(&txn.catalog).lineage(id)?;
    let unused = lineage[0].1.unused_refreservation();
    if unused <= before.unused_refreservation() {
        return Ok(None);
    }
    let vdev = &txn.store().vdev;
    // The allocator leaves out what open datasets have been promised, and the capacity what the host has no room for.
    let free = txn.blocks.allocator().later_room_bytes().min(accounting::capacity(vdev, &txn.root).1);
    let free = accounting::usable_bytes(free).saturating_sub(accounting::reserved_from_writes(&lineage));
    let room = accounting::quota_allowance(&lineage).map_or(free, |allowance| allowance.bytes.min(free));
    Ok((unused > room).then(|| unused - room))
}

/// Gives a volume the automatic reservation, unless there is no room for it.
pub(crate) fn set_auto(txn: &mut Txn, id: ObjectId) -> Result<()> {
    set(txn, id, auto_bytes(Catalog(&txn.catalog), id)?)
}

/// Raises the automatic reservations at and beneath a dataset, whose `copies` may have risen.
///
/// It lowers none, since the blocks that a volume has keep their copies.
pub(crate) fn cover_copies(txn: &mut Txn, top: ObjectId) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    for (name, id) in catalog.subtree(top, &catalog.name_of(top)?, usize::MAX)? {
        let catalog = Catalog(&txn.catalog);
        let dataset = catalog.dataset(id)?;
        if is_auto(&txn.store().vdev.groups(), &dataset)
            && auto_bytes(catalog, id)? > dataset.refreservation.map(|own| own.bytes)
        {
            set_auto(txn, id).map_err(|error| match error {
                Error::InvalidProperty { .. } => Property::from(Native::Copies)
                    .invalid(format!("cannot rise for the volume '{name}': its {error}")),
                error => error,
            })?;
        }
    }
    Ok(())
}

/// Sets a dataset's reservation, unless there is no room for it.
pub(crate) fn set(txn: &mut Txn, id: ObjectId, bytes: Option<u64>) -> Result<()> {
    let before = Catalog(&txn.catalog).dataset(id)?;
    let invalid = |reason| Property::from(Native::RefReservation).invalid(reason);
    if let Some(quota) = before.refquota.filter(|&quota| bytes > Some(quota)) {
        return Err(invalid(format!("is more than the refquota ({})", format_size(quota))));
    }
    let refreservation = bytes.map(|bytes| RefReservation { bytes, snapshot_bytes: 0 });
    accounting::save(txn, id, &Dataset { refreservation, ..before.clone() })?;
    let Some((bytes, missing)) = bytes.zip(shortfall(txn, id, &before)?) else { return Ok(()) };
    accounting::save(txn, id, &before)?;
    let advice = if before.volume.is_some() { "; a sparse volume has refreservation=none" } else { "" };
    Err(invalid(format!(
        "of {} is more than the space that is available ({}){advice}",
        format_size(bytes),
        format_size(bytes - missing)
    )))
}

/// Refuses a snapshot that has just taken over what a dataset had written, if that could not write as much again.
pub(crate) fn check_snapshot(txn: &Txn, name: &SnapshotName, id: ObjectId, before: &Dataset) -> Result<()> {
    let Some(missing) = shortfall(txn, id, before)? else { return Ok(()) };
    let reason = format!(
        "out of space: the {}'s refreservation needs {} more beside a snapshot; free some, or set refreservation=none",
        if before.volume.is_some() { "volume" } else { "file system" },
        format_size(missing)
    );
    Err(Error::refused(name, reason))
}
