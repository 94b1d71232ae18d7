//! Volumes in the catalog: their size at creation, changing it, and what does not apply to them.

use super::catalog::Catalog;
use super::inherited::Settings;
use super::ledger::{Ledger, open_fs};
use super::property::{Native, Property, Setting, value_of};
use super::{accounting, refreservation};
use crate::crypto::Seal;
use crate::format::catalog::Dataset;
use crate::format::ids::ObjectId;
use crate::format::inode::Kind;
use crate::format::volume::VolumeSize;
use crate::fs::Staged;
use crate::txn::Txn;
use crate::{Condition, Error, Result, format_size};

const DEFAULT_BLOCK_BYTES: u32 = 16 << 10;
/// Shrinking settles its accounts after this many blocks.
const BLOCKS_PER_STEP: usize = 4096;

/// The size of a new dataset with `settings`, in whole blocks, if those make it a volume.
pub(crate) fn size_at_creation(settings: &[Setting]) -> Result<Option<VolumeSize>> {
    let size = value_of(settings, Native::VolSize).and_then(|value| value.parse::<u64>().ok()).map(|bytes| {
        let chosen = value_of(settings, Native::VolBlockSize).and_then(|value| value.parse().ok());
        let block_bytes = chosen.unwrap_or(DEFAULT_BLOCK_BYTES);
        VolumeSize { bytes: bytes.next_multiple_of(block_bytes.into()), block_bytes }
    });
    settings.iter().try_for_each(|setting| setting.check_applies(size.is_some())).map(|()| size)
}

/// Refuses a volume where only a file system will do. `lack` completes "a volume, which".
pub(crate) fn check_is_file_system(catalog: Catalog<'_>, id: ObjectId, lack: &str) -> Result<()> {
    if catalog.dataset(id)?.volume.is_none() {
        return Ok(());
    }
    let name = catalog.name_of(id)?;
    Err(Error::refused(&name, format!("'{name}' is a volume, which {lack}")))
}

pub(crate) fn check_takes_children(catalog: Catalog<'_>, id: ObjectId) -> Result<()> {
    check_is_file_system(catalog, id, "cannot have datasets beneath it")
}

/// Records the size that a volume's image has been given. An automatic reservation follows it.
pub(crate) fn record_size(txn: &mut Txn, id: ObjectId, size: Option<VolumeSize>) -> Result<()> {
    let (before, groups) = (Catalog(&txn.catalog).dataset(id)?, txn.store().vdev.groups());
    if before.volume == size {
        return Ok(());
    }
    accounting::save(txn, id, &Dataset { volume: size, ..before.clone() })?;
    if size.is_some() && refreservation::is_auto(&groups, &before) {
        refreservation::set_auto(txn, id)
    } else {
        Ok(())
    }
}

/// Gives a volume the size in `setting`. It must be paused if it is open, and have no log to replay.
pub(crate) fn resize(
    txn: &mut Txn,
    id: ObjectId,
    seal: Seal,
    setting: &Setting,
    may_shrink: bool,
) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let settings = Settings::of(catalog, &catalog.lineage(id)?)?;
    let (Some(old), Ok(bytes)) = (settings.volume, setting.value.parse::<u64>()) else {
        return setting.check_applies(false);
    };
    let (block_bytes, invalid) =
        (u64::from(old.block_bytes), |why| Property::from(Native::VolSize).invalid(why));
    if bytes == old.bytes {
        return Ok(());
    } else if !bytes.is_multiple_of(block_bytes) {
        return Err(invalid(format!("must be a multiple of volblocksize ({})", format_size(block_bytes))));
    } else if bytes < old.bytes && !may_shrink {
        let present = format_size(old.bytes);
        return Err(invalid(Condition::VolumeShrinks.with(&[&present])));
    } else if settings.is_read_only {
        return Err(Error::ReadOnly { dataset: catalog.name_of(id)?.to_string() });
    }

    let mut ledger = Ledger::open(catalog, id)?;
    let mut files = Staged::new(open_fs(txn.store(), &ledger.record.version, seal, settings.reduction)?);
    let (ino, _) = files.fs.image()?;
    let first = Kind::Record.of(ino).at(bytes / block_bytes);
    while let Some(last) = files.fs.tree.range(first.onwards()).take(BLOCKS_PER_STEP).last() {
        files.punch(first, last?.key.index.saturating_add(1))?;
        ledger.keep_up(txn, &mut files.fs)?;
    }
    files.fs.update_inode(ino, |inode| inode.size = bytes)?;
    ledger.store(txn, &mut files.fs)?;
    record_size(txn, id, Some(VolumeSize { bytes, ..old }))
}
