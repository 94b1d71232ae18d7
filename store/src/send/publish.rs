//! Making a received tree a dataset's contents, and its newest snapshot.

use super::target::{Incoming, Target};
use crate::block::read_block;
use crate::crypto::Seal;
use crate::dataset::catalog::Catalog;
use crate::dataset::ledger::Ledger;
use crate::dataset::{
    accounting, clones, create, history, key_roots, keyring, log, partial, received, reclaim, snapshots,
    users, volume,
};
use crate::device::Vdev;
use crate::format::catalog::{Dataset, Encryption, Trust, Version};
use crate::format::feature::FILE_FLAGS;
use crate::format::ids::ObjectId;
use crate::format::inode::Kind;
use crate::format::node::StoredNode;
use crate::format::pointer::{Pointer, Usage};
use crate::tree::{NodeReader, Side, diff};
use crate::txn::Txn;
use crate::{DatasetName, Error, Result};

/// A tree that has arrived whole.
pub(super) struct Arrived {
    pub root: Pointer,
    pub mac: [u8; 32],
    /// The space that is charged for the references that the base does not have.
    pub born: Usage,
}

/// Makes an empty, plain file system. Quotas are for the caller to heed.
pub(super) fn make_empty(txn: &mut Txn, parent: ObjectId, name: &DatasetName) -> Result<ObjectId> {
    let id = ObjectId(txn.take_txg().0);
    let version = create::empty_version(txn, Seal::PLAIN)?;
    let dataset = Dataset {
        used_by_dataset: version.referenced,
        ..create::new_record(id, Some(parent), name, version)
    };
    create::attach(txn, id, &dataset).map(|()| id)
}

/// Makes the empty dataset that bears a receive's name until its first snapshot is there.
pub(super) fn make_placeholder(txn: &mut Txn, incoming: &Incoming<'_>, parent: ObjectId) -> Result<ObjectId> {
    let id = make_empty(txn, parent, incoming.name.dataset())?;
    accounting::update(txn, id, |dataset| dataset.guid = incoming.identity.unwrap_or(dataset.guid))
        .map(|()| id)
}

/// Returns the dataset and the snapshot. `saved` is the receive's state in the catalog, if it has any.
pub(super) fn publish(
    txn: &mut Txn,
    incoming: &Incoming<'_>,
    target: Target,
    saved: Option<ObjectId>,
    tree: Arrived,
) -> Result<(ObjectId, ObjectId)> {
    let id = if target.exists { target.nearest } else { make_placeholder(txn, incoming, target.nearest)? };
    users::check_no_writer(txn, id)?;
    let is_new = !target.exists || partial::is_placeholder(Catalog(&txn.catalog), id)?;
    partial::stop_awaiting(&mut txn.catalog, id)?;
    let has_history = Catalog(&txn.catalog).dataset(id)?.previous.is_some();
    match target.base {
        Some(base) if has_history => roll_back(txn, incoming, id, base)?,
        _ => start_afresh(txn, incoming, id, target.base, is_new)?,
    }
    if let Some(sealing) = incoming.begin.sealing.as_ref() {
        [&sealing.slots].into_iter().chain(&sealing.waiting).try_for_each(|set| keyring::offer(txn, set))?;
    }

    let refquota = incoming.limited_lineage(Catalog(&txn.catalog), id)?[0].1.refquota;
    let mut ledger = Ledger::open(Catalog(&txn.catalog), id)?;
    ledger.gain(tree.born);
    let (reader, old) = (NodeReader::new(txn.store().vdev.clone(), None), ledger.record.version.root.clone());
    // A full stream shares nothing with what was there, so its tree need not be read again.
    diff(&reader, Some(&old), target.base.map(|_| &tree.root), |side, difference| {
        match difference.pointer() {
            Some(pointer) if side == Side::Old => ledger.lose(txn, pointer).and_then(|()| txn.settle()),
            _ => Ok(()),
        }
    })?;
    if has_flags_mark(reader.vdev(), &tree.root)? {
        txn.root.write_features.add(FILE_FLAGS);
    }
    let record = &mut ledger.record;
    record.version = Version { root: tree.root, mac: tree.mac, referenced: record.version.referenced };
    if refquota.is_some_and(|quota| record.version.referenced.allocated > quota) {
        return Err(Error::QuotaExceeded {
            dataset: incoming.name.dataset().to_string(),
            property: "refquota",
        });
    }
    ledger.save(txn)?;
    unless_over_limit(volume::record_size(txn, id, incoming.begin.volume))?;
    saved.map_or(Ok(()), |saved| partial::forget(&mut txn.catalog, saved))?;

    let snapshot =
        snapshots::take(txn, id, &incoming.name, incoming.begin.position.guid, incoming.begin.created)?;
    set_properties(txn, incoming, id, snapshot)?;
    history::record(&mut txn.catalog, &incoming.command()).map(|()| (id, snapshot))
}

/// Whether a file in a tree has had flags. It takes no key. A damaged node hides the mark, as it does from a mount.
fn has_flags_mark(vdev: &Vdev, root: &Pointer) -> Result<bool> {
    let mut pointer = root.clone();
    loop {
        let block = match read_block(vdev, &pointer.local) {
            Err(error) if error.is_damage() => return Ok(false),
            block => block?,
        };
        let StoredNode { level, entries, .. } = StoredNode::decode(&block, &pointer.portable)?;
        match entries.into_iter().rfind(|(key, _)| *key <= Kind::flags_mark()) {
            Some((_, Some(child))) if level > 0 => pointer = *child,
            entry => return Ok(entry.is_some_and(|(key, _)| key == Kind::flags_mark())),
        }
    }
}

fn roll_back(txn: &mut Txn, incoming: &Incoming<'_>, id: ObjectId, base: ObjectId) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let is_modified = catalog.dataset(id)?.version.root != catalog.snapshot(base)?.version.root
        || log::is_pending(catalog, id)?;

    incoming.later_snapshots(catalog, id, base)?.remove(txn)?;
    reclaim::drain(txn)?;
    if Catalog(&txn.catalog).dataset(id)?.previous != Some(base) {
        // A promotion at the sender has left it a clone of a snapshot that came after its own.
        clones::restart_from(txn, id, base)
    } else if is_modified {
        snapshots::revert(txn, id)
    } else {
        Ok(())
    }
}

/// Gives a plain dataset that has no history the stream's lineage and encryption, and perhaps an origin.
fn start_afresh(
    txn: &mut Txn,
    incoming: &Incoming<'_>,
    id: ObjectId,
    origin: Option<ObjectId>,
    is_new: bool,
) -> Result<()> {
    match origin {
        Some(origin) => clones::restart_from(txn, id, origin)?,
        None => log::discard(txn, id)?,
    }
    let catalog = Catalog(&txn.catalog);
    let mut dataset = catalog.dataset(id)?;
    let above = dataset
        .parent
        .map(|parent| catalog.dataset(parent))
        .transpose()?
        .and_then(|parent| parent.encryption);
    let root_above = dataset
        .parent
        .map(|parent| catalog.encryption_root(parent, &catalog.dataset(parent)?))
        .transpose()?
        .flatten();
    dataset.lineage = incoming.begin.lineage;
    dataset.guid = incoming.identity.unwrap_or(dataset.guid);
    dataset.encryption = incoming.begin.sealing.as_ref().map(|sealing| {
        let inherits = above.is_some_and(|above| above.key == sealing.slots.key);
        Encryption::sealed_as(sealing, root_above.filter(|_| inherits).unwrap_or(id))
    });
    if let Some(origin) = origin {
        let snapshot = catalog.snapshot(origin)?;
        let source = catalog.dataset(snapshot.dataset)?;
        dataset.encryption = source
            .encryption
            .zip(catalog.encryption_root(snapshot.dataset, &source)?)
            .map(|(own, root)| Encryption { root, ..own });
    }
    if is_new {
        let suite =
            |encryption: Option<Encryption>| encryption.map(|encryption| (encryption.key, encryption.suite));
        dataset.encryption_is_local = origin.is_none() && suite(dataset.encryption) != suite(above);
    }
    if let Some(sealing) = &incoming.begin.sealing {
        if !keyring::exists(Catalog(&txn.catalog), sealing.slots.key)? {
            keyring::add(txn, &sealing.slots, Trust::Unverified)?;
        }
        keyring::retain(txn, sealing.slots.key)?;
    }
    accounting::save(txn, id, &dataset)?;
    received::mark_replica(txn, id)?;
    // Children that came before it could not inherit its key.
    if incoming.is_followed || incoming.begin.is_resumed {
        key_roots::gather_children(txn, id)
    } else {
        Ok(())
    }
}

/// A limit or reservation that this pool cannot honour is no reason to lose a backup.
fn unless_over_limit(outcome: Result<()>) -> Result<()> {
    if matches!(outcome, Err(Error::InvalidProperty { .. })) { Ok(()) } else { outcome }
}

fn set_properties(txn: &mut Txn, incoming: &Incoming<'_>, id: ObjectId, snapshot: ObjectId) -> Result<()> {
    let (options, begin) = (incoming.options, &incoming.begin);
    if begin.path.is_empty() {
        options.set_own(txn, id)?;
    }
    if !begin.position.has_properties {
        return Ok(());
    }
    options.apply_to_snapshot(txn, snapshot, &begin.properties)?;
    // Of several snapshots, only a dataset's last comes with the dataset's properties.
    if !begin.is_package || begin.properties.iter().any(|property| !property.is_on_snapshot) {
        options.apply_to_dataset(txn, id, &begin.properties, begin.path.is_empty())?;
    }
    Ok(())
}
