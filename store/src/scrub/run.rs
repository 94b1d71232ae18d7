//! A scrub from start to end.

use super::damage::{self, Damaged};
use super::inventory::{Inventory, Owner};
use super::recount::recount;
use super::scan::{Found, Scan, Verifier};
use super::{logs, sharers};
use crate::dataset::catalog::Catalog;
use crate::dataset::keyring::{Unlocked, keyrings};
use crate::dataset::losses;
use crate::engine::Engine;
use crate::format::ids::ObjectId;
use crate::format::node::Key;
use crate::space::Priority;
use crate::txn::Txn;
use crate::{DatasetName, Error, LossCause, Progress, Result, Severity};

/// How thorough a scrub is.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct ScrubOptions {
    /// Also verify root MACs, tags and codecs, of plain datasets and of those that are unlocked.
    pub decrypt: bool,
}

/// What [`Pool::scrub`](crate::Pool::scrub) found.
#[derive(Debug, Default, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct ScrubReport {
    /// The bytes of blocks that were verified, in all copies.
    pub scanned_bytes: u64,
    /// The bytes of bad copies that were rewritten from a good one.
    pub repaired_bytes: u64,
    /// The bytes of bad copies that have a good one, in a pool that cannot be written.
    pub unrepaired_bytes: u64,
    /// Whether allocation, accounting and dead lists were rebuilt.
    pub recounted: bool,
    /// What has blocks with no good copy.
    pub damaged: Vec<Damaged>,
    /// The datasets whose intent logs have a frame with no good copy. The writes from there on are lost.
    pub damaged_logs: Vec<DatasetName>,
    /// Damaged blocks beyond those that `damaged` accounts for.
    pub unlisted_blocks: u64,
    /// The datasets that `decrypt` had no key for. Their checksums were verified all the same.
    pub locked: Vec<String>,
    /// Why the outcome could not be stored in the pool, if it could not.
    pub unsaved: Option<Error>,
}

impl ScrubReport {
    /// Whether damage remains.
    pub fn has_damage(&self) -> bool {
        let stops_writes = self.unsaved.as_ref().is_some_and(|error| error.severity() == Severity::Damage);
        stops_writes
            || !self.damaged.is_empty()
            || !self.damaged_logs.is_empty()
            || self.unlisted_blocks > 0
            || self.unrepaired_bytes > 0
    }
}

/// One scrub.
pub(crate) struct Scrub<'a> {
    pub engine: &'a Engine,
    /// The keys to verify tags with, if that is wanted.
    pub keys: Option<&'a Unlocked>,
    pub threads: usize,
    pub progress: &'a Progress,
}

impl Scrub<'_> {
    /// Verifies and repairs. `save` is to commit the change that it is given.
    pub(crate) fn run(
        &self,
        save: impl FnOnce(&dyn Fn(&mut Txn) -> Result<()>) -> Result<()>,
    ) -> Result<ScrubReport> {
        let (store, mut found, mut report) = (&self.engine.store, Found::default(), ScrubReport::default());
        // A good copy in memory says nothing of the one on the disk.
        store.vdev.members().for_each(|member| member.forget_cached());
        self.verify_bucket(&mut found)?;
        let (verifier, mut is_map_lost, damaged_logs) = self.fixed_areas(&mut found)?;

        let view = store.view()?;
        let tree = store.pool_tree(view.root.catalog.clone());
        let inventory = Inventory::read(Catalog(&tree), &view.root);
        self.progress.expect_bytes(store.vdev.groups().content_bytes(&view.root, |totals| totals.used));
        let mut scan = Scan::new(&inventory, verifier.clone(), self.threads, self.progress, &mut found)
            .at(Some(self.engine.pace(self.progress)));
        inventory.for_each_tree(|tree| {
            let keyed = self.keys.zip(tree.chained.as_ref());
            let seal = keyed
                .map(|(keys, chained)| keys.seal(inventory.catalog, chained.dataset_id, chained.dataset));
            if matches!((&seal, tree.owner), (Some(Err(_)), Owner::Dataset(_))) {
                report.locked.push(tree.owner.name(inventory.catalog));
            }
            scan.tree(tree, seal.and_then(Result::ok))
        })?;
        scan.receives(&inventory)?;
        scan.finish()?;
        sharers::note(&inventory, &mut found)?;
        found.repair.repaired_bytes += store.vdev.take_healed_bytes();
        if let Some(bucket) = store.vdev.bucket() {
            bucket.check_reads()?;
            let repair = || {
                store.lock_file().and_then(|_lock| bucket.write_repairs().and_then(|()| store.vdev.flush()))
            };
            (found.repair.repaired_bytes > 0).then(repair).transpose()?;
        } else if found.repair.repaired_bytes > 0 {
            store.vdev.flush()?;
        }
        if self.keys.is_none() || !report.locked.is_empty() {
            damage::carry_over(inventory.catalog, &mut found.damaged);
        }
        let is_pool_damaged = is_map_lost || found.damaged.iter().any(|block| block.lineage.is_none());
        let is_recount_due = view.root.needs_recount || is_pool_damaged;
        report.damaged_logs = damaged_logs.iter().flat_map(|&id| inventory.catalog.name_of(id)).collect();
        drop(view);

        if is_recount_due && verifier.may_repair && store.vdev.is_writable() {
            report.recounted = match recount(self.engine) {
                Err(error) if error.is_damage() || error.is_out_of_space() => false,
                recounted => recounted?,
            };
            is_map_lost &= !report.recounted;
        }
        report.unsaved = save(&|txn| {
            damaged_logs
                .iter()
                .for_each(|&id| losses::record(&mut txn.root, id, None, LossCause::DamagedLog));
            damage::save(&mut txn.catalog, &found, self.keys.is_some())
        })
        .err();
        if let Some(served @ Error::Served { .. }) =
            report.unsaved.take_if(|error| matches!(error, Error::Served { .. }))
        {
            return Err(served);
        }
        store.vdev.check_usable().map_err(|aborted| report.unsaved.take().unwrap_or(aborted))?;
        report.damaged = damage::holders(store, &store.view()?.root, &found.damaged)?;
        report.damaged.extend(is_map_lost.then(|| Damaged::space_map(Catalog(&tree))));
        Ok(ScrubReport {
            scanned_bytes: found.scanned_bytes,
            repaired_bytes: found.repair.repaired_bytes,
            unrepaired_bytes: found.repair.unrepaired_bytes,
            unlisted_blocks: found.unlisted,
            ..report
        })
    }

    /// Verifies the bucket's copy of what the scan will find in the cache, and repairs it from there.
    fn verify_bucket(&self, found: &mut Found) -> Result<()> {
        let store = &self.engine.store;
        let Some(bucket) = store.vdev.bucket() else { return Ok(()) };
        let rescued = bucket.verify_cached(self.progress)?;
        if !store.vdev.is_writable() {
            found.repair.unrepaired_bytes += rescued.bytes();
        } else if rescued.bytes() > 0 {
            store.lock_file().and_then(|_lock| bucket.upload_again(&rescued))?;
            found.repair.repaired_bytes += rescued.bytes();
        }
        Ok(())
    }

    /// Verifies what is overwritten in place, whatever readers pin, and so needs
    /// the write lock: labels, ring, space map, key slots and intent logs. Also says
    /// whether a page of the map is lost, and which datasets' logs are damaged.
    fn fixed_areas(&self, found: &mut Found) -> Result<(Verifier, bool, Vec<ObjectId>)> {
        let (store, vdev) = (&self.engine.store, self.engine.store.vdev.clone());
        let txn = vdev.is_writable().then(|| Txn::begin_unreleased(self.engine.lock()?, Priority::Destroy));
        let (mut txn, may_repair) = match txn.transpose() {
            Err(Error::Truncated { .. } | Error::PoolReadOnly { .. }) => (None, false),
            txn => (txn?, true),
        };
        if let Some(txn) = &mut txn {
            found.add_repair(txn.refill_ring()?);
        }
        let (verifier, root, mut is_map_lost) = (Verifier { vdev, may_repair }, store.view()?.root, false);
        for outcome in may_repair.then(|| store.repair_fixed(&root)).into_iter().flatten() {
            match outcome {
                Err(error) if error.is_damage() => is_map_lost = true,
                outcome => found.add_repair(outcome?),
            }
        }
        let tree = store.pool_tree(root.catalog);
        // What a lost node of the catalog hides is reported with that node.
        for keyring in keyrings().all(&tree).flatten() {
            for slots in keyring.value.blocks() {
                found.note(None, Key::MAX, slots, verifier.block(slots))?;
            }
        }
        let damaged_logs = self.engine.with_logs_idle(|| logs::verify(Catalog(&tree), &verifier, found))?;
        Ok((verifier, is_map_lost, damaged_logs))
    }
}
