//! Bringing stale members up to date, by a scrub of the blocks that were born since they fell behind.
//!
//! The vdev writes a joining member's part of every block that is verified. Passes run as a reader until
//! little is new, which in a server is after one. The last pass holds the write lock, and also copies what is overwritten in place.
//!
//! The first pass goes through the addresses in windows, and stores a [`Checkpoint`] in the root after each. A place in a tree
//! would not do for that, because rollbacks and promotions move blocks between trees. A reference keeps its address and its birth.

use super::inventory::Inventory;
use super::logs::heal_logs;
use super::scan::{Found, Scan, Verifier};
use crate::dataset::catalog::Catalog;
use crate::device::{Joining, Vdev};
use crate::engine::{Engine, Pace};
use crate::format::absence::Checkpoint;
use crate::format::bytes_in;
use crate::format::ids::{Address, Txg};
use crate::format::node::Key;
use crate::format::pointer::Local;
use crate::format::root::Root;
use crate::space::{Allocator, Freed, Priority};
use crate::txn::{Txn, own_root};
use crate::{Progress, Result};

/// After a pass that copies less than this, the next is made under the write lock.
const LAST_PASS_BYTES: u64 = 64 << 20;
const MAX_OPEN_PASSES: usize = 8;
/// Each window walks the trees once more, so there are few of them, and the fewest where the trees are much of the pool.
const MAX_WINDOWS: u64 = 16;
const MIN_WINDOWS: u64 = 3;
/// Between those bounds, a window is this many times as large as the trees.
const WINDOW_PER_WALK: u64 = 8;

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

impl Found {
    fn lost_blocks(&self) -> u64 {
        // Each window meets a lost node again.
        let addresses: std::collections::HashSet<_> =
            self.damaged.iter().map(|block| block.address).collect();
        addresses.len() as u64 + self.unlisted
    }
}

impl Resilver<'_> {
    pub(crate) fn run(&self) -> Result<Resilvered> {
        let (vdev, mut found) = (&self.engine.store.vdev, Found::default());
        let mut txn = self.begin()?;
        if distrust_returning(vdev, &mut txn.root) {
            // Their rings, which are the evidence, are about to be overwritten.
            txn.checkpoint()?;
        }
        let joining = vdev.enlist(txn.base())?;
        let entries = || joining.members().filter_map(|member| txn.base().entry(member.guid));
        let mut from = entries().filter_map(|entry| entry.lacks_from).min().unwrap_or(txn.base().txg);
        // In a server, every block from now on is written by this process, and so to the joining members too.
        let is_only_writer = self.engine.is_serving();
        drop(txn);

        for pass in 0..MAX_OPEN_PASSES {
            let (view, before) = (self.engine.store.view()?, found.scanned_bytes);
            match pass {
                0 => self.copy_in_windows(&view.root, from, &joining, &mut found)?,
                _ => self.copy_blocks(
                    &view.root,
                    from,
                    &|_| true,
                    Some(self.engine.pace(self.progress)),
                    &mut found,
                )?,
            }
            vdev.flush()?;
            from = view.root.txg;
            if is_only_writer || found.scanned_bytes - before < LAST_PASS_BYTES {
                break;
            }
        }

        // A member that was away still has the key slots, and the cleartext, that were erased meanwhile.
        if is_only_writer {
            self.clear_beside_mounts()?;
        }
        let mut txn = self.begin()?;
        if !is_only_writer {
            self.copy_blocks(txn.base(), from, &|_| true, None, &mut found)?;
            Allocator::open(vdev, txn.base()).clear_joining(Address(0), &mut || false)?;
        }
        heal_logs(self.engine, &txn)?;
        // A mount appends to its log without the write lock. Its later frames reach the joining members too.
        self.engine.with_logs_idle(|| {
            self.engine
                .store
                .repair_fixed(txn.base())
                .into_iter()
                .try_for_each(|outcome| outcome.map(drop))?;
            self.copy_logs_and_slots(txn.base(), &mut found)
        })?;
        vdev.flush()?;
        let lost_blocks = found.lost_blocks();
        promote(&mut txn.root, &joining, lost_blocks == 0);
        vdev.rewrite_notes(true, |errors| errors)?;
        txn.commit()?;
        joining.check().map(|()| Resilvered { copied_bytes: found.scanned_bytes, lost_blocks })
    }

    fn begin(&self) -> Result<Txn> {
        self.engine.begin(Priority::Destroy, Freed::GoesBack)
    }

    /// The first pass. It leaves out what an interrupted resilver has copied, and records its own progress.
    fn copy_in_windows(&self, root: &Root, from: Txg, joining: &Joining, found: &mut Found) -> Result<()> {
        let (vdev, groups) = (&self.engine.store.vdev, self.engine.store.vdev.groups());
        let resumed =
            root.checkpoint().filter(|it| joining.members().all(|member| it.members.contains(&member.guid)));
        let (held_txg, held_end) = resumed.map_or((Txg(0), 0), |it| (it.txg, it.end.0));
        let joined = || groups.with_spaces(root).filter(|(group, _)| vdev.is_joined(group));
        if from == Txg(0) {
            let due = joined().map(|(group, space)| {
                group.geometry.content_bytes(space.top.totals.used.min(space.end.0.saturating_sub(held_end)))
            });
            self.progress.expect_bytes(due.sum());
        }
        let last = joined().map(|(_, space)| space.end.0).max().unwrap_or(0);
        let mut step = last.div_ceil(MAX_WINDOWS).max(groups[0].geometry.region_units.into());
        let (mut window, mut saved_bytes) = (0..held_end + step, found.scanned_bytes);
        loop {
            // No checkpoint may pass a lost block, or the next resilver would take its copy for whole.
            if window.end >= last || found.lost_blocks() > 0 {
                window.end = u64::MAX;
            }
            let is_due = |local: &Local| {
                let address = local.placement.address().local().0;
                window.contains(&address) && (address >= held_end || local.birth >= held_txg)
            };
            found.walked_bytes = 0;
            self.copy_blocks(root, from, &is_due, Some(self.engine.pace(self.progress)), found)?;
            if window.end == u64::MAX {
                return Ok(());
            }
            if found.lost_blocks() == 0 && found.scanned_bytes - saved_bytes >= bytes_in(step) / 8 {
                vdev.flush()?;
                let (mut txn, members) =
                    (self.begin()?, joining.members().map(|member| member.guid).collect());
                txn.root.set_checkpoint(Some(Checkpoint {
                    members,
                    txg: root.txg,
                    end: Address(window.end),
                }));
                txn.root.prune_absences();
                txn.commit()?;
                saved_bytes = found.scanned_bytes;
            }
            step = step.max((found.walked_bytes * WINDOW_PER_WALK / bytes_in(1)).min(last / MIN_WINDOWS));
            window = window.end..window.end + step;
        }
    }

    /// Zeroes the joining members' free space a slice at a time, and lets go of the write lock in between.
    ///
    /// What is in use when its slice comes is not zeroed, even if it is freed later. So the members must hold
    /// every block by now, and be given every later write.
    fn clear_beside_mounts(&self) -> Result<()> {
        let (vdev, mut pace) = (&self.engine.store.vdev, self.engine.pace(self.progress));
        let txn = self.begin()?;
        self.engine.with_logs_idle(|| self.copy_logs_and_slots(txn.base(), &mut Found::default()))?;
        drop(txn);
        let mut next = Some(Address(0));
        while let Some(from) = next {
            pace.rest()?;
            self.progress.check_cancelled()?;
            let txn = self.begin()?;
            next = Allocator::open(vdev, txn.base()).clear_joining(from, &mut txn.slice())?;
        }
        vdev.flush()
    }

    fn verifier(&self) -> Verifier {
        Verifier { vdev: self.engine.store.vdev.clone(), may_repair: true }
    }

    /// Copies the blocks of `root` that were born in `from` or later, and that `is_due` picks.
    fn copy_blocks(
        &self,
        root: &Root,
        from: Txg,
        is_due: &dyn Fn(&Local) -> bool,
        pace: Option<Pace<'_>>,
        found: &mut Found,
    ) -> Result<()> {
        let vdev = &self.engine.store.vdev;
        let joined: Vec<_> =
            vdev.groups().iter().filter(|group| vdev.is_joined(group)).map(|group| group.number).collect();
        let is_wanted = |local: &Local| {
            is_due(local)
                && local.placement.extents.iter().any(|extent| joined.contains(&extent.address.group()))
        };
        let tree = self.engine.store.pool_tree(root.catalog.clone());
        let mut inventory = Inventory::read(Catalog(&tree), root);
        let mut scan = Scan::new(&inventory, self.verifier(), self.threads, self.progress, found)
            .born_from(from)
            .only(&is_wanted)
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

    /// Copies the blocks that are outside the trees.
    fn copy_logs_and_slots(&self, root: &Root, found: &mut Found) -> Result<()> {
        let vdev = &self.engine.store.vdev;
        let tree = self.engine.store.pool_tree(root.catalog.clone());
        let inventory = Inventory::read(Catalog(&tree), root);
        inventory.logs.iter().try_for_each(|log| vdev.copy_mirrored(&log.area))?;
        let mut slots = inventory.keyrings.iter().flat_map(|keyring| keyring.value.blocks());
        slots.try_for_each(|block| self.copy_block(block, found))
    }
}

/// Lowers what `root` says that the stale members hold to what their own rings and lengths bear out. One may have
/// come back as an older copy of itself, or cut short. True if anything has changed.
fn distrust_returning(vdev: &Vdev, root: &mut Root) -> bool {
    let (member_set, before) = (vdev.member_set(), root.clone());
    let mut checkpoint = root.checkpoint();
    for entry in root.members.iter_mut().filter(|entry| !entry.is_current()) {
        let Some(member) = member_set.member(entry.member) else { continue };
        // One with an empty ring was caught by a crash as it joined, and may have been copied at that moment.
        let own =
            own_root(vdev, member).filter(|own| member_set.check_member_length(entry, member, own).is_ok());
        let own_lack = |own: &Root| Some(own.entry(entry.member)?.lacks_from.unwrap_or(own.txg));
        let lacks_from = own.as_ref().and_then(own_lack).unwrap_or(Txg(0));
        entry.lacks_from = entry.lacks_from.min(Some(lacks_from));
        let Some(listed) = checkpoint.as_mut().filter(|it| it.members.contains(&entry.member)) else {
            continue;
        };
        match own.and_then(|own| own.checkpoint()).filter(|it| it.members.contains(&entry.member)) {
            Some(own) => (listed.txg, listed.end) = (listed.txg.min(own.txg), listed.end.min(own.end)),
            None => listed.members.retain(|member| *member != entry.member),
        }
    }
    let has_changed = root.members != before.members || checkpoint != before.checkpoint();
    if has_changed {
        root.set_checkpoint(checkpoint);
        root.prune_absences();
    }
    has_changed
}

/// Marks as current the joining members on which no write has failed. Unless the copy `is_whole`, a member
/// that was to be replaced stays in the pool, since a later read of it may recover the lost blocks.
fn promote(root: &mut Root, joining: &Joining, is_whole: bool) {
    for entry in root.members.iter_mut().filter(|entry| joining.members().any(|it| it.guid == entry.member)) {
        (entry.since, entry.lacks_from) = (root.generation, None);
        entry.replaces = entry.replaces.filter(|_| is_whole);
    }
    root.prune_absences();
}
