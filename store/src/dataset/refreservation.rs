//! Reserving space for a volume, so that all of it can be written again whatever its snapshots hold.

use super::accounting;
use super::catalog::Catalog;
use super::property::{Native, Property};
use crate::format::catalog::Dataset;
use crate::format::geometry::Geometry;
use crate::format::group::Groups;
use crate::format::ids::ObjectId;
use crate::format::volume::{RefReservation, VolumeSize};
use crate::txn::Txn;
use crate::{Error, Result, SnapshotName, format_size};

/// What a block adds to the volume's tree, a dead list and the dedup table, in all copies.
const METADATA_BYTES_PER_BLOCK: u64 = 512;
/// A block that is overwritten is freed only after a commit, so a full volume needs room for the writes between two.
const TURNOVER_BYTES: u64 = 8 << 20;

/// The value that `refreservation=auto` stands for.
pub(crate) fn auto_bytes(groups: &Groups, size: VolumeSize) -> u64 {
    groups.iter().map(|group| auto_bytes_in(&group.geometry, size)).max().unwrap_or(0)
}

/// The same, if all of the volume lay in one group.
fn auto_bytes_in(geometry: &Geometry, size: VolumeSize) -> u64 {
    const SAMPLE_BYTES: u64 = 1 << 30;
    let metadata_bytes = size.bytes / u64::from(size.block_bytes) * METADATA_BYTES_PER_BLOCK;
    let content_bytes = u128::from(size.bytes + metadata_bytes + TURNOVER_BYTES);
    // Small blocks do not fill the rows of a raidz pool.
    let usable_bytes = geometry.in_records_of(size.block_bytes, SAMPLE_BYTES);
    (content_bytes * u128::from(SAMPLE_BYTES) / u128::from(usable_bytes)).try_into().unwrap_or(u64::MAX)
}

/// Whether a volume's reservation is the automatic one, which follows its size. It may be from before a group was added.
pub(crate) fn is_auto(groups: &Groups, dataset: &Dataset) -> bool {
    dataset.volume.zip(dataset.refreservation).is_some_and(|(size, own)| {
        groups.iter().any(|group| own.bytes == auto_bytes_in(&group.geometry, size))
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

/// Sets a volume's reservation, unless there is no room for it.
pub(crate) fn set(txn: &mut Txn, id: ObjectId, bytes: Option<u64>) -> Result<()> {
    let before = Catalog(&txn.catalog).dataset(id)?;
    let refreservation = bytes.map(|bytes| RefReservation { bytes, snapshot_bytes: 0 });
    accounting::save(txn, id, &Dataset { refreservation, ..before.clone() })?;
    let Some((bytes, missing)) = bytes.zip(shortfall(txn, id, &before)?) else { return Ok(()) };
    accounting::save(txn, id, &before)?;
    Err(Property::from(Native::RefReservation).invalid(format!(
        "of {} is more than the space that is available ({}); a sparse volume has refreservation=none",
        format_size(bytes),
        format_size(bytes - missing)
    )))
}

/// Refuses a snapshot that has just taken over what a volume had written, if the volume could not write as much again.
pub(crate) fn check_snapshot(txn: &Txn, name: &SnapshotName, id: ObjectId, before: &Dataset) -> Result<()> {
    let Some(missing) = shortfall(txn, id, before)? else { return Ok(()) };
    let reason = format!(
        "out of space: the volume's refreservation needs {} more beside a snapshot; free some, or set refreservation=none",
        format_size(missing)
    );
    Err(Error::refused(name, reason))
}
