//! Working out from the trees alone which units are in use, and what each dataset is charged.
//!
//! Each version of a dataset is compared with the one before it. What it adds is
//! marked, so every block is marked once; what it drops is its dead list.

use std::collections::{BTreeMap, HashMap};

use super::counts::Census;
use super::findings::Findings;
use super::inventory::{Inventory, Owner, Stored};
use crate::Result;
use crate::dataset::partial;
use crate::format::Wire;
use crate::format::catalog::{Dataset, Dead, Snapshot};
use crate::format::ids::{Checksum, ListId, ObjectId, Txg};
use crate::format::node::Key;
use crate::format::pointer::{Local, Placement, Pointer, Usage};
use crate::format::wire::ensure;
use crate::name::MAX_LEVELS;
use crate::sharing::Table;
use crate::space::Reachable;
use crate::tree::{Limits, NodeReader, Side, Tree, diff_past_damage};

/// A hash of a set of references that does not depend on their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Digest {
    total: Usage,
    hash: u64,
}

impl Digest {
    fn add(&mut self, birth: Txg, dead: &Dead) {
        let bytes = [birth.encode(), dead.usage.encode(), dead.placement.encode()].concat();
        let hash = u128::from_le_bytes(Checksum::of(&bytes).0) as u64;
        self.hash = self.hash.wrapping_add(hash.wrapping_mul(dead.count.into()));
        self.total += dead.total();
    }

    /// The digest of each list in the dead-list tree.
    pub(super) fn of_stored(dead_lists: &Tree) -> Result<BTreeMap<ListId, Self>> {
        let mut lists = BTreeMap::<ListId, Self>::new();
        for item in dead_lists.range(Key::MIN..Key::MAX) {
            let item = item?;
            let dead: Dead = item.value.decode()?;
            let is_in_place = item.key.index == dead.placement.address().0;
            ensure(is_in_place, "dead list")?;
            lists.entry(ListId(item.key.object)).or_default().add(Txg(item.key.kind), &dead);
        }
        Ok(lists)
    }
}

/// What the trees say of one version.
#[derive(Clone, Copy, Default)]
struct Tally {
    referenced: Usage,
    unique_bytes: u64,
    dead: Digest,
}

/// The references born after a dataset's origin.
#[derive(Clone, Copy, Default)]
struct Own {
    added: Usage,
    dropped: Usage,
}

pub(super) struct Survey {
    pub reachable: Reachable,
    pub census: Census,
    pub findings: Findings,
    /// Whether every node was read. If not, the figures are too low.
    pub is_complete: bool,
    counts: Table,
    tallies: HashMap<ObjectId, Tally>,
    own: HashMap<ObjectId, Own>,
}

impl Survey {
    /// Reads every node of the trees that `wanted` picks, and no record.
    pub(super) fn take(inventory: &Inventory<'_>, wanted: impl Fn(Owner) -> bool) -> Result<Self> {
        let vdev = inventory.catalog.0.vdev();
        let mut survey = Self {
            reachable: Reachable::new(vdev.groups(), inventory.root),
            census: Census::default(),
            counts: Table::open(vdev, &inventory.root.sharing, Limits::default()),
            findings: Findings::default(),
            is_complete: inventory.gap.is_none(),
            tallies: HashMap::new(),
            own: HashMap::new(),
        };
        for (owner, placement) in inventory.loose_blocks() {
            survey.mark(owner, placement);
        }
        for extent in inventory.logs.iter().flat_map(|log| &log.area) {
            if !survey.reachable.mark(*extent) {
                survey.findings.problem(Owner::Log, "its area overlaps a block, or is outside the pool");
            }
        }
        for receive in &inventory.partials {
            let mut mark = |local: &Local| survey.mark(Owner::Receive, &local.placement);
            if let Err(error) = partial::for_each_block(inventory.catalog, receive, &mut mark) {
                survey.is_complete = false;
                survey.findings.lost(Owner::Receive, error)?;
            }
        }
        survey.add_trees(inventory, wanted).map(|()| survey)
    }

    /// Takes in the trees that `wanted` picks. None may have been taken in before.
    pub(super) fn add_trees(
        &mut self,
        inventory: &Inventory<'_>,
        wanted: impl Fn(Owner) -> bool,
    ) -> Result<()> {
        let reader = NodeReader::new(inventory.catalog.0.vdev().clone(), None);
        inventory.for_each_tree(|tree| match wanted(tree.owner) {
            true => self.add_tree(inventory, &reader, tree),
            false => Ok(()),
        })
    }

    fn mark(&mut self, owner: Owner, placement: &Placement) {
        let is_repeat = placement.is_record && !self.census.add(placement, &self.counts);
        let clashes = placement.extents.iter().filter(|&&extent| !self.reachable.mark(extent)).count();
        // Past a lost node, the blocks that two versions share can be met twice.
        if clashes > 0 && !is_repeat && self.is_complete {
            let address = placement.address().0;
            self.findings.problem(
                owner,
                format!("the block at unit {address} overlaps another, or is outside the pool"),
            );
        }
    }

    fn add_tree(&mut self, inventory: &Inventory<'_>, reader: &NodeReader, tree: &Stored<'_>) -> Result<()> {
        let base = tree.previous.map(|id| inventory.catalog.snapshot(id)).transpose().or_else(|error| {
            self.is_complete = false;
            self.findings.lost(tree.owner, error).map(|()| None)
        })?;
        let origin = Txg::of(tree.chained.as_ref().and_then(|chained| chained.dataset.origin));
        let before_base = Txg::of(base.as_ref().and_then(|base| base.previous));
        let births = Txg::of(tree.previous).next()..match tree.owner {
            Owner::Snapshot(id) => id.txg().next(),
            _ => inventory.root.txg,
        };

        let (mut own, mut dead, mut unique_bytes) = (Own::default(), Digest::default(), 0u64);
        let old = base.as_ref().map(|base| &base.version.root);
        diff_past_damage(reader, old, Some(tree.root), |side, difference, error| {
            if let Some(error) = error {
                self.is_complete = false;
                if side == Side::New {
                    self.findings.lost(tree.owner, error)?;
                }
            }
            let Some(pointer) = difference.pointer() else { return Ok(()) };
            let (birth, usage) = (pointer.birth(), pointer.usage());
            if side == Side::New {
                if !births.contains(&birth) && self.is_complete {
                    let problem = format!("a new reference was born in txg {}, out of its turn", birth.0);
                    self.findings.problem(tree.owner, problem);
                }
                self.mark(tree.owner, &pointer.local.placement);
                own.added += usage;
            } else {
                dead.add(birth, &as_dead(pointer));
                own.dropped += if birth > origin { usage } else { Usage::default() };
                unique_bytes += if birth > before_base { usage.allocated } else { 0 };
            }
            Ok(())
        })?;

        let Some(chained) = &tree.chained else { return Ok(()) };
        let mut inherited = Usage::default();
        if let Some(previous) = tree.previous.and_then(|id| self.tallies.get_mut(&id)) {
            inherited = previous.referenced;
            if base.is_some_and(|base| base.dataset == chained.dataset_id) {
                previous.unique_bytes = unique_bytes;
            }
        }
        let referenced = inherited + own.added - dead.total;
        self.tallies.insert(chained.object, Tally { referenced, unique_bytes: 0, dead });
        let sum = self.own.entry(chained.dataset_id).or_default();
        sum.added += own.added;
        sum.dropped += own.dropped;
        Ok(())
    }

    /// What a dataset or snapshot has dropped since the snapshot before it.
    pub(super) fn dropped_by(&self, object: ObjectId) -> Digest {
        self.tallies.get(&object).map(|tally| tally.dead).unwrap_or_default()
    }

    /// A snapshot's record, with the figures that it should have.
    pub(super) fn corrected_snapshot(&self, id: ObjectId, snapshot: &Snapshot) -> Snapshot {
        let (tally, mut right) = (self.tallies.get(&id).copied().unwrap_or_default(), snapshot.clone());
        (right.version.referenced, right.dead.total) = (tally.referenced, tally.dead.total);
        Snapshot { unique_bytes: tally.unique_bytes, ..right }
    }

    /// Every dataset's record, with the figures that it should have.
    pub(super) fn corrected_datasets(&self, inventory: &Inventory<'_>) -> BTreeMap<ObjectId, Dataset> {
        let mut datasets = inventory.datasets.clone();
        for (id, dataset) in &mut datasets {
            let tally = self.tallies.get(id).copied().unwrap_or_default();
            let own = self.own.get(id).copied().unwrap_or_default();
            (dataset.version.referenced, dataset.dead.total) = (tally.referenced, tally.dead.total);
            (dataset.used_by_dataset, dataset.used_by_snapshots) = (own.added - own.dropped, own.dropped);
            (dataset.used_by_children, dataset.reserved_by_children) = Default::default();
            if let Some(own) = &mut dataset.refreservation {
                let previous = dataset.previous.and_then(|id| self.tallies.get(&id));
                own.snapshot_bytes = previous.map_or(0, |tally| tally.referenced.allocated);
            }
        }
        let parent_of = |id: &ObjectId| inventory.datasets.get(id)?.parent;
        let mut ids: Vec<ObjectId> = datasets.keys().copied().collect();
        ids.sort_by_cached_key(|&id| std::iter::successors(Some(id), parent_of).take(MAX_LEVELS + 1).count());
        for id in ids.iter().rev() {
            let charge = datasets[id].charge();
            if let Some(parent) = parent_of(id).and_then(|parent| datasets.get_mut(&parent)) {
                parent.used_by_children += charge.used;
                parent.reserved_by_children = parent.reserved_by_children.saturating_add(charge.reserved);
            }
        }
        datasets
    }
}

fn as_dead(pointer: &Pointer) -> Dead {
    Dead { count: 1, usage: pointer.usage(), placement: pointer.local.placement.clone() }
}
