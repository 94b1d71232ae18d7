//! Bringing stale members up to date, by a scrub of the blocks that were born since they fell behind.
//!
//! The vdev writes a joining member's part of every block that is verified. Passes run as a reader until
//! little is new, which in a server is after one. The last pass holds the write lock, and also copies what is overwritten in place.

use super::inventory::Inventory;
use super::logs::heal_logs;
use super::scan::{Found, Scan, Verifier};
use crate::dataset::catalog::Catalog;
use crate::device::Joining;
use crate::engine::{Engine, Pace};
use crate::format::ids::Txg;
use crate::format::node::Key;
use crate::format::pointer::Local;
use crate::format::root::Root;
use crate::space::{Allocator, Priority};
use crate::txn::Freed;
use crate::{Progress, Result};

/// After a pass that copies less than this, the next is made under the write lock.
const LAST_PASS_BYTES: u64 = 64 << 20;
const MAX_OPEN_PASSES: usize = 8;

/// One resilver.
pub(crate) struct Resilver<'a> {
    pub engine: &'a Engine,
    pub threads: usize,
    pub progress: &'a Progress,
}

/// What a resilver has been through.
pub(crate) struct Resilvered {
    pub copied_bytes: u64,
    /// Blocks that no member had a good version of.
    pub lost_blocks: u64,
}

impl Resilver<'_> {
    pub(crate) fn run(&self) -> Result<Resilvered> {
        let (vdev, mut found) = (&self.engine.store.vdev, Found::default());
        let txn = self.engine.begin(Priority::Destroy, Freed::GoesBack)?;
        let joining = vdev.enlist(txn.base())?;
        let entries = || joining.members().filter_map(|member| txn.base().entry(member.guid));
        let mut from = entries().filter_map(|entry| entry.lacks_from).min().unwrap_or(txn.base().txg);
        if from == Txg(0) {
            self.progress.expect_bytes(vdev.geometry().content_bytes(txn.base().space.top.totals.used));
        }
        // In a server, every block from now on is written by this process, and so to the joining members too.
        let is_only_writer = self.engine.is_serving();
        drop(txn);

        for _ in 0..MAX_OPEN_PASSES {
            let (view, before) = (self.engine.store.view()?, found.scanned_bytes);
            self.copy_blocks(&view.root, from, Some(self.engine.pace(self.progress)), &mut found)?;
            vdev.flush()?;
            from = view.root.txg;
            if is_only_writer || found.scanned_bytes - before < LAST_PASS_BYTES {
                break;
            }
        }

        let mut txn = self.engine.begin(Priority::Destroy, Freed::GoesBack)?;
        if !is_only_writer {
            self.copy_blocks(txn.base(), from, None, &mut found)?;
        }
        heal_logs(self.engine, &txn)?;
        // A member that was away still has the key slots, and the cleartext, that were erased meanwhile.
        let root = txn.base();
        vdev.fit(root.space.end)?;
        Allocator::open(vdev.clone(), root.space, root.generation.next(), root.size).clear_joining()?;
        // A mount appends to its log without the write lock. Its later frames reach the joining members too.
        self.engine.with_logs_idle(|| self.copy_the_rest(txn.base(), &mut found))?;
        vdev.flush()?;
        let lost_blocks = found.damaged.len() as u64 + found.unlisted;
        promote(&mut txn.root, &joining, lost_blocks == 0);
        vdev.rewrite_notes(true, |errors| errors)?;
        txn.commit()?;
        joining.check().map(|()| Resilvered { copied_bytes: found.scanned_bytes, lost_blocks })
    }

    fn verifier(&self) -> Verifier {
        Verifier { vdev: self.engine.store.vdev.clone(), may_repair: true }
    }

    /// Copies the blocks of `root` that were born in `from` or later.
    fn copy_blocks(&self, root: &Root, from: Txg, pace: Option<Pace<'_>>, found: &mut Found) -> Result<()> {
        let tree = self.engine.store.pool_tree(root.catalog.clone());
        let mut inventory = Inventory::read(Catalog(&tree), root);
        let mut scan = Scan::new(&inventory, self.verifier(), self.threads, self.progress, found)
            .born_from(from)
            .at(pace);
        inventory.for_each_tree(|tree| scan.tree(tree, None))?;
        scan.receives(&inventory)?;
        scan.finish()?;
        // Whole trees may be missing from the list.
        found.unlisted += u64::from(inventory.gap.take().is_some());
        Ok(())
    }

    fn copy_block(&self, local: &Local, found: &mut Found) -> Result<()> {
        self.progress.check_cancelled()?;
        self.progress.add_bytes(local.placement.allocated_bytes());
        found.scanned_bytes += local.placement.allocated_bytes();
        found.note(None, Key::MAX, local, self.verifier().block(local))
    }

    /// Copies what is outside the trees.
    fn copy_the_rest(&self, root: &Root, found: &mut Found) -> Result<()> {
        let vdev = &self.engine.store.vdev;
        self.engine.store.repair_fixed(root).into_iter().try_for_each(|outcome| outcome.map(drop))?;
        let tree = self.engine.store.pool_tree(root.catalog.clone());
        let inventory = Inventory::read(Catalog(&tree), root);
        inventory.logs.iter().try_for_each(|log| vdev.copy_mirrored(&log.area))?;
        let mut slots = inventory.keyrings.iter().flat_map(|keyring| keyring.value.blocks());
        slots.try_for_each(|block| self.copy_block(block, found))
    }
}

/// Marks as current the joining members on which no write has failed. Unless the copy `is_whole`, a member
/// that was to be replaced stays in the pool, since a later read of it may recover the lost blocks.
fn promote(root: &mut Root, joining: &Joining, is_whole: bool) {
    for entry in root.members.iter_mut().filter(|entry| joining.members().any(|it| it.guid == entry.member)) {
        (entry.since, entry.lacks_from) = (root.generation, None);
        entry.replaces = entry.replaces.filter(|_| is_whole);
    }
}
