//! What datasets use and may still use, as ZFS reckons it.

use std::borrow::Cow;

use super::catalog::Catalog;
use super::inherited::Settings;
use super::log;
use crate::device::Vdev;
use crate::format::Mode;
use crate::format::catalog::{Dataset, Kind};
use crate::format::feature::{FIPS, REFRESERVATION, VOLUMES};
use crate::format::ids::ObjectId;
use crate::format::pointer::Usage;
use crate::format::root::Root;
use crate::format::volume::RefReservation;
use crate::sharing;
use crate::space::Priority;
use crate::tree::Tree;
use crate::txn::{Store, Txn};
use crate::{Error, Result, format_size};

/// What a dataset, with all beneath it, costs its parent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Charge {
    pub used: Usage,
    /// Reserved, and not yet used.
    pub reserved: u64,
}

impl Dataset {
    pub(crate) fn used(&self) -> Usage {
        self.used_by_dataset + self.used_by_snapshots + self.used_by_children
    }

    /// The `used` property, in which descendants' reservations and its own `refreservation` count.
    pub(crate) fn used_bytes(&self) -> u64 {
        self.used().allocated.saturating_add(self.reserved_within())
    }

    fn reserved_within(&self) -> u64 {
        self.reserved_by_children.saturating_add(self.unused_refreservation())
    }

    /// What is left of its `refreservation` by the blocks that no snapshot shares with it.
    pub(crate) fn unused_refreservation(&self) -> u64 {
        self.refreservation.map_or(0, |own| {
            let shared = own.snapshot_bytes.saturating_sub(self.dead.total.allocated);
            own.bytes.saturating_sub(self.version.referenced.allocated.saturating_sub(shared))
        })
    }

    fn unused_reservation(&self) -> u64 {
        self.reservation.unwrap_or(0).saturating_sub(self.used_bytes())
    }

    pub(crate) fn charge(&self) -> Charge {
        Charge {
            used: self.used(),
            reserved: self.reserved_within().saturating_add(self.unused_reservation()),
        }
    }
}

/// Stores a dataset's record, and passes the change in its charge up to its ancestors.
pub(crate) fn save(txn: &mut Txn, id: ObjectId, dataset: &Dataset) -> Result<()> {
    let (catalog, mut dataset) = (Catalog(&txn.catalog), Cow::Borrowed(dataset));
    let before = catalog.try_dataset(id)?.map(|old| old.charge()).unwrap_or_default();
    if let Some(own) = dataset.refreservation {
        let previous = dataset.previous.map(|id| catalog.snapshot(id)).transpose()?;
        let snapshot_bytes = previous.map_or(0, |snapshot| snapshot.version.referenced.allocated);
        dataset.to_mut().refreservation = Some(RefReservation { snapshot_bytes, ..own });
    }
    if dataset.volume.is_some() {
        txn.root.write_features.add(VOLUMES);
    } else if dataset.refreservation.is_some() {
        txn.root.write_features.add(REFRESERVATION);
    }
    if super::fips::mode_of(dataset.encryption) == Mode::Fips {
        txn.root.write_features.add(FIPS);
    }
    txn.catalog.put(Kind::Dataset.of(id), &*dataset)?;
    recharge(&mut txn.catalog, dataset.parent, before, dataset.charge())
}

/// Changes a dataset's record.
pub(crate) fn update(txn: &mut Txn, id: ObjectId, change: impl FnOnce(&mut Dataset)) -> Result<()> {
    let mut dataset = Catalog(&txn.catalog).dataset(id)?;
    change(&mut dataset);
    save(txn, id, &dataset)
}

/// Replaces the space that one child is charged in `parent`, and does the same in each ancestor.
pub(crate) fn recharge(
    catalog: &mut Tree,
    parent: Option<ObjectId>,
    mut before: Charge,
    mut after: Charge,
) -> Result<()> {
    let Some(parent) = parent.filter(|_| before != after) else { return Ok(()) };
    for (id, mut dataset) in Catalog(catalog).lineage(parent)? {
        let own = dataset.charge();
        dataset.used_by_children = dataset.used_by_children + after.used - before.used;
        dataset.reserved_by_children =
            dataset.reserved_by_children.saturating_add(after.reserved).saturating_sub(before.reserved);
        catalog.put(Kind::Dataset.of(id), &dataset)?;
        (before, after) = (own, dataset.charge());
    }
    Ok(())
}

/// The pool's capacity and what is free of it, in bytes of content. The
/// reserve is in neither; the host's disk bounds both.
pub(crate) fn capacity(vdev: &Vdev, root: &Root) -> (u64, u64) {
    let groups = vdev.groups();
    let each = groups.iter().map(|group| vdev.capacity(group, root));
    each.fold((0, 0), |(size, free), group| (size + group.0, free + group.1))
}

/// Refuses to lower the pool's size so far that its free space would not cover what is reserved.
pub(crate) fn check_size_keeps_reservations(txn: &Txn, size: Option<u64>) -> Result<()> {
    let vdev = &txn.store().vdev;
    let free = usable_bytes(capacity(vdev, &Root { size, ..txn.root.clone() }).1);
    let reserved = Catalog(&txn.catalog).dataset(ObjectId::ROOT)?.charge().reserved;
    let shrinks =
        vdev.groups().iter().any(|group| vdev.limit(group, size) < vdev.limit(group, txn.root.size));
    if !shrinks || free >= reserved {
        return Ok(());
    }
    let [free, reserved] = [free, reserved].map(format_size);
    let reason = format!("would leave {free} free, and datasets have reserved {reserved}");
    Err(Error::InvalidProperty { property: "size".into(), reason })
}

/// Free space, less the share that dead lists, the dedup table and the catalog take and nobody is charged for.
pub(crate) fn usable_bytes(free_bytes: u64) -> u64 {
    free_bytes - free_bytes / 64
}

/// How much a dataset may grow before it meets a quota.
#[derive(Clone, Debug)]
pub(crate) struct Allowance {
    pub bytes: u64,
    /// By how much the quota has been overshot.
    pub excess_bytes: u64,
    pub dataset: ObjectId,
    pub property: &'static str,
}

impl Allowance {
    fn new(limit: u64, used: u64, dataset: ObjectId, property: &'static str) -> Self {
        Self {
            bytes: limit.saturating_sub(used),
            excess_bytes: used.saturating_sub(limit),
            dataset,
            property,
        }
    }

    pub(crate) fn exceeded(&self, catalog: Catalog<'_>) -> Error {
        let named = catalog.name_of(self.dataset);
        named.map_or_else(
            |error| error,
            |name| Error::QuotaExceeded { dataset: name.to_string(), property: self.property },
        )
    }
}

/// What each `quota` along a lineage leaves to the first dataset. Unused reservations between that dataset
/// and the quota already count as used, but the dataset may spend them, so they are added back.
pub(crate) fn quota_allowances(lineage: &[(ObjectId, Dataset)]) -> impl Iterator<Item = Allowance> {
    let mut reserved = lineage.first().map_or(0, |(_, dataset)| dataset.unused_refreservation());
    lineage.iter().filter_map(move |(id, dataset)| {
        let limit = dataset.quota.map(|quota| quota.saturating_add(reserved));
        reserved = reserved.saturating_add(dataset.unused_reservation());
        limit.map(|limit| Allowance::new(limit, dataset.used_bytes(), *id, "quota"))
    })
}

/// The tightest `quota` along a lineage.
pub(crate) fn quota_allowance(lineage: &[(ObjectId, Dataset)]) -> Option<Allowance> {
    quota_allowances(lineage).min_by_key(|allowance| allowance.bytes)
}

pub(crate) fn refquota_allowance(lineage: &[(ObjectId, Dataset)]) -> Option<Allowance> {
    let (id, dataset) = lineage.first()?;
    Some(Allowance::new(dataset.refquota?, dataset.version.referenced.allocated, *id, "refquota"))
}

/// The pool's free bytes that are promised to datasets outside a lineage, or to the first one's writes by its `refreservation`.
pub(crate) fn reserved_by_others(lineage: &[(ObjectId, Dataset)]) -> u64 {
    let all = lineage.last().map_or(0, |(_, root)| root.charge().reserved);
    lineage.iter().fold(all, |rest, (_, dataset)| rest.saturating_sub(dataset.unused_reservation()))
}

/// The pool's free bytes that writes to the first dataset of a lineage must leave alone.
pub(crate) fn reserved_from_writes(lineage: &[(ObjectId, Dataset)]) -> u64 {
    let own = lineage.first().map_or(0, |(_, dataset)| dataset.unused_refreservation());
    reserved_by_others(lineage).saturating_sub(own)
}

/// The pool's free space as of one root, as far as `available` depends on it.
#[derive(Clone, Copy)]
pub(crate) struct Free {
    bytes: u64,
    /// The size of the dedup index.
    listed_blocks: u64,
}

impl Free {
    pub(crate) fn of(store: &Store, root: &Root) -> Result<Self> {
        // What a reader that lags behind holds back is not free until it has finished.
        let is_held = store.oldest_pin()?.is_some_and(|pinned| pinned < root.generation);
        let held = if is_held { store.vdev.groups().content_bytes(root, |totals| totals.pending) } else { 0 };
        Ok(Self {
            bytes: capacity(&store.vdev, root).1.saturating_sub(held),
            listed_blocks: root.sharing.listed.blocks,
        })
    }

    /// The `available` property: the bytes of files that are sure to fit, once
    /// their copies, their pointers, the commit and pending frees have had their share.
    pub(crate) fn available(
        self,
        catalog: Catalog<'_>,
        lineage: &[(ObjectId, Dataset)],
        is_open: impl Fn(ObjectId) -> bool,
    ) -> Result<u64> {
        const COMMIT_BYTES: u64 = 256 << 10;
        const BYTES_PER_POINTER: u64 = 256;
        let (pool_free, listed_blocks) = (self.bytes, self.listed_blocks);
        // The log of a dataset that is not open has been left by a crash, and its replay needs room.
        let promised_bytes = log::promised(catalog, |id| !is_open(id))?;
        let Settings { record_bytes, reduction, .. } = Settings::of(catalog, lineage)?;
        let in_records = |bytes| catalog.0.vdev().groups().in_records_of(record_bytes, bytes);
        let in_pool = in_records(pool_free.saturating_sub(reserved_from_writes(lineage)));
        let in_pool =
            in_pool.saturating_sub(promised_bytes).saturating_sub(in_records(pool_free) / 64 + COMMIT_BYTES);
        let in_pool = reduction.copies.each(in_pool);
        let in_pool = match reduction.dedup {
            true => sharing::room_for_records(in_pool, record_bytes, listed_blocks),
            false => in_pool,
        };
        let allowances = quota_allowance(lineage).into_iter().chain(refquota_allowance(lineage));
        let room = allowances
            .map(|allowance| reduction.copies.each(allowance.bytes.saturating_sub(COMMIT_BYTES / 8)))
            .fold(in_pool, u64::min);
        Ok(room - room.div_ceil(u64::from(record_bytes) / BYTES_PER_POINTER))
    }
}

/// Refuses to add to a pool that is down to its reserve, or under a quota that is used up.
pub(crate) fn check_room(txn: &Txn, under: ObjectId) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let lineage = catalog.lineage(under)?;
    if txn.room_bytes(Priority::Data) <= reserved_by_others(&lineage) {
        return Err(Error::PoolFull);
    }
    quota_allowance(&lineage)
        .filter(|allowance| allowance.bytes == 0)
        .map_or(Ok(()), |allowance| Err(allowance.exceeded(catalog)))
}
