//! A dataset's intent log in the catalog: its space, and its replay.

use std::collections::BTreeSet;

use super::catalog::Catalog;
use crate::Result;
use crate::crypto::random_guid;
use crate::device::Buffer;
use crate::format::UNIT;
use crate::format::catalog::{Kind, POOL};
use crate::format::health::LossCause;
use crate::format::ids::{Ino, ObjectId};
use crate::format::log::Log;
use crate::format::node::Key;
use crate::fs::Staged;
use crate::txn::{LogCursor, Next, Store, Txn};

/// The area is allocated in pieces of this size.
const PIECE_UNITS: u32 = 256;

fn key(id: ObjectId) -> Key {
    Kind::Log.of(POOL).at(id.0)
}

pub(crate) fn of(catalog: Catalog<'_>, id: ObjectId) -> Result<Option<Log>> {
    catalog.0.get_as(key(id))
}

/// Every log, with its dataset.
pub(crate) fn all(catalog: Catalog<'_>) -> impl Iterator<Item = Result<(ObjectId, Log)>> + use<'_> {
    catalog.0.range(Kind::Log.of(POOL).onwards()).map(|item| {
        let item = item?;
        Ok((ObjectId(item.key.index), item.value.decode()?))
    })
}

/// The free bytes that must be left for replaying the logs of the datasets that `is_wanted`.
pub(crate) fn promised(catalog: Catalog<'_>, is_wanted: impl Fn(ObjectId) -> bool) -> Result<u64> {
    all(catalog).try_fold(0u64, |sum, found| {
        found.map(|(id, log)| sum.saturating_add(if is_wanted(id) { log.promised_bytes } else { 0 }))
    })
}

/// The start of a dataset's log.
pub(crate) fn cursor(catalog: Catalog<'_>, id: ObjectId) -> Result<Option<LogCursor>> {
    let Some(log) = of(catalog, id)? else { return Ok(None) };
    Ok(Some(LogCursor::new(catalog.0.vdev().clone(), &log, &catalog.dataset(id)?.version.root)))
}

/// Whether a dataset has durable changes that its tree lacks. It needs no key.
pub(crate) fn is_pending(catalog: Catalog<'_>, id: ObjectId) -> Result<bool> {
    cursor(catalog, id)?.map_or(Ok(false), |cursor| Ok(!cursor.is_at_end()?))
}

/// Applies a dataset's log to its files, in memory, and returns what damage has kept it from applying.
pub(crate) fn replay(
    catalog: Catalog<'_>,
    id: ObjectId,
    files: &mut Staged,
) -> Result<Vec<(Option<Ino>, LossCause)>> {
    let Some(mut cursor) = cursor(catalog, id)? else { return Ok(Vec::new()) };
    let (seal, mut damaged) = (files.fs.tree.encoding().seal.clone(), BTreeSet::new());
    let rest = loop {
        match cursor.next(&seal)? {
            Next::Edits(edits) => files.replay(&edits, &mut damaged)?,
            Next::End => break None,
            Next::Damaged => break Some((None, LossCause::DamagedLog)),
        }
    };
    let named = |ino: Ino| (Some(ino).filter(|&ino| ino >= Ino::ROOT), LossCause::DamagedRecord);
    Ok(damaged.into_iter().map(named).chain(rest).collect())
}

/// Gives a dataset a log, or more of one, up to `bytes` or as far as there is room.
///
/// The area is written once here, so that the host need not allocate for an `fsync`.
pub(crate) fn extend(txn: &mut Txn, id: ObjectId, bytes: u64) -> Result<()> {
    let new = || Log { guid: random_guid(), promised_bytes: 0, area: Vec::new() };
    let mut log = of(Catalog(&txn.catalog), id)?.unwrap_or_else(new);
    let vdev = txn.store().vdev.clone();
    let mut wanted =
        u32::try_from(bytes / UNIT as u64).unwrap_or(u32::MAX).saturating_sub(vdev.mirrored_units(&log.area));
    let mut zeros = None;
    while wanted > 0 {
        let piece = match txn.blocks.allocate_mirrored(&log.area, wanted.min(PIECE_UNITS)) {
            Err(error) if error.is_out_of_space() => break,
            piece => piece?,
        };
        let units = vdev.mirrored_units(&piece);
        match vdev.write_mirrored(
            &piece,
            0,
            &Buffer::reuse(&mut zeros, units as usize * UNIT)?[..units as usize * UNIT],
        ) {
            Err(error) if error.is_out_of_space() => {
                piece.iter().try_for_each(|&extent| txn.blocks.allocator().free_now(extent))?;
                break;
            }
            written => written?,
        }
        log.area.extend(piece);
        wanted = wanted.saturating_sub(units);
    }
    txn.catalog.put(key(id), &log)
}

/// Sets the free space that writers must leave after a crash, until the log has been replayed.
pub(crate) fn promise(txn: &mut Txn, id: ObjectId, promised_bytes: u64) -> Result<()> {
    match of(Catalog(&txn.catalog), id)? {
        Some(log) if log.promised_bytes != promised_bytes => {
            txn.catalog.put(key(id), &Log { promised_bytes, ..log })
        }
        _ => Ok(()),
    }
}

/// Frees a dataset's log, with whatever is in it.
pub(crate) fn discard(txn: &mut Txn, id: ObjectId) -> Result<()> {
    let Some(log) = of(Catalog(&txn.catalog), id)? else { return Ok(()) };
    txn.catalog.remove(key(id))?;
    log.area.iter().try_for_each(|&extent| txn.blocks.allocator().free_later(extent))
}

/// A dataset whose server has died, and left a log with nothing in it.
pub(crate) fn abandoned(store: &Store, catalog: Catalog<'_>) -> Result<Option<ObjectId>> {
    for found in all(catalog) {
        let (id, _) = found?;
        // A log that cannot be read is kept, so that whoever opens its dataset next gets the error.
        if store.users.of(id).is_empty() && is_pending(catalog, id).is_ok_and(|is_pending| !is_pending) {
            return Ok(Some(id));
        }
    }
    Ok(None)
}
