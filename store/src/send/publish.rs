//! Making a received tree a dataset's contents, and its newest snapshot.

use super::plan::setting_of;
use super::target::{Incoming, Target, later_snapshots};
use crate::dataset::catalog::Catalog;
use crate::dataset::ledger::Ledger;
use crate::dataset::property::Native;
use crate::dataset::{
    accounting, create, history, keyring, log, partial, reclaim, settings, snapshots, users, volume,
};
use crate::format::catalog::{Encryption, Kind, Trust, Version};
use crate::format::ids::ObjectId;
use crate::format::pointer::{Pointer, Usage};
use crate::tree::{NodeReader, Side, diff};
use crate::txn::Txn;
use crate::{Error, Result};

/// A tree that has arrived whole.
pub(super) struct Arrived {
    pub root: Pointer,
    pub mac: [u8; 32],
    /// The space that is charged for the references that the base does not have.
    pub born: Usage,
}

/// Makes the empty dataset that bears a receive's name until its first snapshot is there.
pub(super) fn make_placeholder(txn: &mut Txn, incoming: &Incoming<'_>, parent: ObjectId) -> Result<ObjectId> {
    let plain = ["encryption=off".parse()?, "fips=off".parse()?];
    create::create(txn, Some(parent), incoming.name.dataset(), &plain, None, &keyring::Unlocked::default())
}

/// `saved` is the receive's state in the catalog, if it has any.
pub(super) fn publish(
    txn: &mut Txn,
    incoming: &Incoming<'_>,
    target: Target,
    saved: Option<ObjectId>,
    tree: Arrived,
) -> Result<()> {
    let id = if target.exists { target.nearest } else { make_placeholder(txn, incoming, target.nearest)? };
    users::check_no_writer(txn, id)?;
    let is_new = !target.exists || partial::is_placeholder(Catalog(&txn.catalog), id)?;
    match target.base {
        Some(base) if !is_new => roll_back(txn, incoming, id, base)?,
        _ => start_afresh(txn, incoming, id, target.base, is_new)?,
    }
    if let Some(sealing) = incoming.begin.sealing.as_ref() {
        [&sealing.slots].into_iter().chain(&sealing.waiting).try_for_each(|set| keyring::offer(txn, set))?;
    }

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
    let record = &mut ledger.record;
    record.version = Version { root: tree.root, mac: tree.mac, referenced: record.version.referenced };
    if record.refquota.is_some_and(|quota| record.version.referenced.allocated > quota) {
        return Err(Error::QuotaExceeded {
            dataset: incoming.name.dataset().to_string(),
            property: "refquota",
        });
    }
    ledger.save(txn)?;
    unless_over_limit(volume::record_size(txn, id, incoming.begin.volume))?;
    saved.map_or(Ok(()), |saved| partial::forget(txn, saved))?;

    let snapshot =
        snapshots::take(txn, id, &incoming.name, incoming.begin.position.guid, incoming.begin.created)?;
    set_properties(txn, incoming, id, snapshot)?;
    history::record(
        &mut txn.catalog,
        &format!("receive {}{}", if incoming.options.force { "-F " } else { "" }, incoming.name),
    )
}

fn roll_back(txn: &mut Txn, incoming: &Incoming<'_>, id: ObjectId, base: ObjectId) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let is_modified = catalog.dataset(id)?.version.root != catalog.snapshot(base)?.version.root
        || log::is_pending(catalog, id)?;

    later_snapshots(catalog, incoming.name.dataset(), base)?.remove(txn)?;
    reclaim::drain(txn)?;
    if !is_modified {
        return Ok(());
    }
    snapshots::revert(txn, id)
}

/// Gives a plain dataset that has no history the stream's lineage and encryption, and perhaps an origin.
fn start_afresh(
    txn: &mut Txn,
    incoming: &Incoming<'_>,
    id: ObjectId,
    origin: Option<ObjectId>,
    is_new: bool,
) -> Result<()> {
    log::discard(txn, id)?;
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
    dataset.encryption = incoming.begin.sealing.as_ref().map(|sealing| {
        let (key, suite, is_default) = (sealing.slots.key, sealing.suite, sealing.is_default);
        Encryption {
            key,
            suite,
            is_default,
            root: root_above.filter(|_| above.is_some_and(|above| above.key == key)).unwrap_or(id),
        }
    });
    if let Some(origin) = origin {
        let snapshot = catalog.snapshot(origin)?;
        let source = catalog.dataset(snapshot.dataset)?;
        dataset.encryption = source
            .encryption
            .zip(catalog.encryption_root(snapshot.dataset, &source)?)
            .map(|(own, root)| Encryption { root, ..own });
        (dataset.origin, dataset.previous, dataset.used_by_dataset) =
            (Some(origin), Some(origin), Usage::default());
        // The placeholder's tree is one node.
        let empty = std::mem::replace(&mut dataset.version, snapshot.version).root;
        txn.blocks.free(&empty.local.placement, empty.birth())?;
        txn.catalog.put(Kind::Clone.of(origin).at(id.0), &())?;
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
    accounting::save(txn, id, &dataset)
}

/// A limit or reservation that this pool cannot honour is no reason to lose a backup.
fn unless_over_limit(outcome: Result<()>) -> Result<()> {
    if matches!(outcome, Err(Error::InvalidProperty { .. })) { Ok(()) } else { outcome }
}

fn set_properties(txn: &mut Txn, incoming: &Incoming<'_>, id: ObjectId, snapshot: ObjectId) -> Result<()> {
    let options = incoming.options;
    for property in &incoming.begin.properties {
        let Some(setting) = setting_of(property) else { continue };
        if options.excluded.contains(&setting.property)
            || options.settings.iter().any(|own| own.property == setting.property)
        {
            continue;
        }
        let outcome = match property.is_on_snapshot {
            true => settings::set_on_snapshot(txn, snapshot, &setting),
            false => settings::set(txn, id, &setting),
        };
        unless_over_limit(outcome)?;
    }
    let own = options.settings.iter().filter(|setting| setting.native() != Some(Native::Encryption));
    own.filter(|_| incoming.begin.path.is_empty()).try_for_each(|setting| settings::set(txn, id, setting))
}
