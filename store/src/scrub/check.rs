//! Comparing the pool's space accounting with what its trees hold.

use std::fmt::Debug;

use super::counts::Audit;
use super::findings::Findings;
use super::inventory::{Inventory, Owner};
use super::references;
use super::survey::{Digest, Survey};
use crate::block::read_erasable_block;
use crate::dataset::catalog::Catalog;
use crate::format::root::Root;
use crate::space::Allocator;
use crate::txn::Store;
use crate::{Condition, Error, Result};

/// What [`Pool::check`](crate::Pool::check) found.
#[derive(Debug, Default, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct CheckReport {
    /// Each way in which allocation, accounting or the catalog is wrong. Empty if none is.
    pub problems: Vec<String>,
    /// The metadata that could not be read, and the name of what it belongs to.
    /// With any, the figures that depend on it go unchecked.
    pub damage: Vec<(String, Error)>,
}

impl CheckReport {
    /// Whether it met neither a problem nor damage.
    pub fn is_clean(&self) -> bool {
        self.problems.is_empty() && self.damage.is_empty()
    }
}

/// Checks the state at `root`, which must be pinned. `lock` keeps writers out until what they overwrite
/// in place has been read: the space map and the key slots. The trees are walked beside them.
pub(crate) fn check(store: &Store, root: &Root, lock: impl Sized) -> Result<CheckReport> {
    let tree = store.pool_tree(root.catalog.clone());
    let catalog = Catalog(&tree);
    let (mut inventory, mut findings) = (Inventory::read(catalog, root), Findings::default());
    let mut allocator = Allocator::open(&store.vdev, root);
    allocator.load_all();

    if let Err(error) = store.vdev.check_length(root) {
        findings.damage.push((Owner::SpaceMap, error));
    }
    for slots in inventory.keyrings.iter().flat_map(|keyring| keyring.value.blocks()) {
        if let Err(error) = read_erasable_block(&store.vdev, slots) {
            findings.lost(Owner::KeySlots, error)?;
        }
    }
    drop(lock);

    let mut survey = Survey::take(&inventory, |_| true)?;
    let in_place = std::mem::replace(&mut findings, std::mem::take(&mut survey.findings));
    findings.damage.extend(in_place.damage);
    if inventory.gap.is_none() {
        references::check(&inventory, &mut findings)?;
    }
    let is_exact = survey.is_complete && !root.needs_recount;
    if is_exact {
        check_accounting(&inventory, &survey, &mut findings)?;
    } else if survey.is_complete {
        findings.problem(Owner::SpaceMap, Condition::AwaitsRecount.text());
    }
    // Queued jobs hold blocks and list entries that no dataset has any more.
    let is_settled = is_exact && !inventory.has_jobs && root.sharing.backlog == 0;
    if is_settled {
        check_dead_lists(store, &inventory, &survey, &mut findings)?;
    }
    if is_exact {
        match Audit::take(store, &root.sharing, &survey.census) {
            Ok(audit) => audit.report(is_settled, &mut findings),
            Err(error) => findings.lost(Owner::Sharing, error)?,
        }
    }
    check_space(allocator, &survey, is_settled, &mut findings)?;
    if let Some(gap) =
        inventory.gap.take().filter(|_| findings.damage.iter().all(|it| it.0 != Owner::Catalog))
    {
        findings.lost(Owner::Catalog, gap)?;
    }

    let Findings { problems, damage } = findings;
    Ok(CheckReport {
        problems: problems
            .into_iter()
            .map(|(owner, text)| format!("{}: {text}", owner.name(catalog)))
            .collect(),
        damage: damage.into_iter().map(|(owner, error)| (owner.name(catalog), error)).collect(),
    })
}

fn compare<T: PartialEq + Debug>(findings: &mut Findings, owner: Owner, figure: &str, stored: T, right: T) {
    if stored != right {
        findings.problem(owner, format!("{figure} is {stored:?}, and should be {right:?}"));
    }
}

fn check_accounting(inventory: &Inventory<'_>, survey: &Survey, findings: &mut Findings) -> Result<()> {
    for snapshot in inventory.snapshots() {
        let (id, stored) = snapshot?;
        let (owner, right) = (Owner::Snapshot(id), survey.corrected_snapshot(id, &stored));
        compare(findings, owner, "referenced", stored.version.referenced, right.version.referenced);
        compare(findings, owner, "its dead list's total", stored.dead.total, right.dead.total);
        compare(findings, owner, "used", stored.unique_bytes, right.unique_bytes);
    }
    for (id, right) in survey.corrected_datasets(inventory) {
        let (owner, stored) = (Owner::Dataset(id), &inventory.datasets[&id]);
        compare(findings, owner, "referenced", stored.version.referenced, right.version.referenced);
        compare(findings, owner, "its dead list's total", stored.dead.total, right.dead.total);
        compare(findings, owner, "usedbydataset", stored.used_by_dataset, right.used_by_dataset);
        compare(findings, owner, "usedbysnapshots", stored.used_by_snapshots, right.used_by_snapshots);
        compare(findings, owner, "usedbychildren", stored.used_by_children, right.used_by_children);
        let [stored_unused, right_unused] = [stored, &right].map(|it| it.unused_refreservation());
        compare(findings, owner, "usedbyrefreservation", stored_unused, right_unused);
        compare(
            findings,
            owner,
            "what its children reserve",
            stored.reserved_by_children,
            right.reserved_by_children,
        );
    }
    Ok(())
}

fn check_dead_lists(
    store: &Store,
    inventory: &Inventory<'_>,
    survey: &Survey,
    findings: &mut Findings,
) -> Result<()> {
    let mut lists = match Digest::of_stored(&store.pool_tree(inventory.root.dead_lists.clone())) {
        Ok(lists) => lists,
        Err(error) => return findings.lost(Owner::DeadLists, error),
    };
    let mut ids = std::collections::HashSet::new();
    inventory.for_each_tree(|tree| {
        let Some(chained) = &tree.chained else { return Ok(()) };
        if !ids.insert(chained.dead.id) {
            findings.problem(tree.owner, "it shares its dead list with another");
        } else if lists.remove(&chained.dead.id).unwrap_or_default() != survey.dropped_by(chained.object) {
            findings
                .problem(tree.owner, "its dead list is not what it has dropped since the snapshot before");
        }
        Ok(())
    })?;
    for list in lists.keys() {
        findings.problem(Owner::DeadLists, format!("list {} belongs to nothing", list.0));
    }
    Ok(())
}

fn check_space(
    mut allocator: Allocator,
    survey: &Survey,
    is_settled: bool,
    findings: &mut Findings,
) -> Result<()> {
    let audit = match allocator.audit(&survey.reachable) {
        Ok(audit) => audit,
        Err(error) => return findings.lost(Owner::SpaceMap, error),
    };
    for (count, what) in [
        (if is_settled { audit.leaked_units } else { 0 }, "leaked units, which nothing refers to"),
        (audit.unprotected_units, "units in use, and not marked so"),
        (audit.wrong_summaries, "pages whose summary is wrong"),
    ] {
        if count > 0 {
            findings.problem(Owner::SpaceMap, format!("{what}: {count}"));
        }
    }
    Ok(())
}
