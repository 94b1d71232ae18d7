//! The members of a `recrypt`: the dataset that it names, and the descendants that inherit its encryption.

use std::collections::{BTreeSet, HashSet};

use crate::dataset::catalog::Catalog;
use crate::dataset::{fips, partial, rebuild, users};
use crate::format::catalog::{Dataset, Encryption};
use crate::format::ids::ObjectId;
use crate::format::recrypt::{Goal, Rebuild};
use crate::format::{Mode, Suite};
use crate::sharing::Table;
use crate::tree::{NodeReader, Side, diff};
use crate::txn::Store;
use crate::{Condition, DatasetName, Error, Result};

pub(crate) struct Member {
    pub id: ObjectId,
    pub name: DatasetName,
    pub record: Dataset,
    /// The member's progress record, once the job has begun on it.
    pub mark: Option<Rebuild>,
}

/// What a shadow calls its copy of a snapshot. No snapshot that a user names can clash with it.
pub(super) fn copy_name(snapshot: ObjectId) -> String {
    format!("%{}", snapshot.0)
}

/// `top` and every descendant, parents first.
pub(super) fn subtree(catalog: Catalog<'_>, top: ObjectId) -> Result<Vec<Member>> {
    let member =
        |(name, id)| Ok(Member { id, name, record: catalog.dataset(id)?, mark: rebuild::of(catalog, id)? });
    catalog.subtree(top, &catalog.name_of(top)?, usize::MAX)?.into_iter().map(member).collect()
}

/// The members, `top` first.
pub(crate) fn find(catalog: Catalog<'_>, top: ObjectId) -> Result<Vec<Member>> {
    let root = catalog.encryption_root(top, &catalog.dataset(top)?)?;
    let (mut members, mut ids) = (Vec::new(), HashSet::new());
    for member in subtree(catalog, top)? {
        let Member { id, record, .. } = &member;
        let inherits = record.parent.is_some_and(|parent| ids.contains(&parent))
            && catalog.encryption_root(*id, record)? == root
            && (root.is_some() || !record.encryption_is_local);
        if *id == top || inherits {
            ids.insert(*id);
            members.push(member);
        }
    }
    Ok(members)
}

/// Refuses members that the job of `top` cannot take in.
pub(super) fn check(catalog: Catalog<'_>, top: ObjectId, members: &[Member]) -> Result<()> {
    let ids: BTreeSet<_> = members.iter().map(|member| member.id).collect();
    let crossing = |clone: ObjectId, origin: ObjectId| {
        let (clone, origin) = (catalog.name_of(clone)?, catalog.snapshot_name(origin)?);
        let reason = format!(
            "'{clone}' is a clone of '{origin}', and only one of them would be re-encrypted; \
             destroy the clone, or recrypt a dataset that both inherit from"
        );
        Err(Error::refused(&members[0].name, reason))
    };
    for Member { id, name, record, .. } in
        members.iter().filter(|member| member.mark.as_ref().is_none_or(|mark| mark.top != top))
    {
        rebuild::check_idle(catalog, *id)?;
        if partial::any_of(catalog, *id)?.is_some() {
            let reason = Condition::RecryptDuringReceive.with(&[&name]);
            return Err(Error::refused(name, reason));
        } else if let Some(origin) = record.origin
            && !ids.contains(&catalog.snapshot(origin)?.dataset)
        {
            return crossing(*id, origin);
        }
        for snapshot in catalog.snapshots(*id, None) {
            let snapshot = snapshot?;
            if let Some(clone) =
                catalog.clones(snapshot).find(|it| !it.as_ref().is_ok_and(|it| ids.contains(it)))
            {
                return crossing(clone?, snapshot);
            }
        }
    }
    Ok(())
}

/// A member's encryption, if its cipher is not that of the job's dataset, which is encrypted as `top`.
fn own_cipher(top: Option<Encryption>, record: &Dataset) -> Option<Encryption> {
    record.encryption.filter(|own| top.is_some_and(|top| top.suite != own.suite))
}

/// How a member is to be sealed. One with a cipher of its own keeps that, once [`check_mode`] has passed.
pub(super) fn target(top: Option<Encryption>, goal: &Goal, record: &Dataset) -> Option<Encryption> {
    let goal = goal.encryption?;
    let keep = |own: Encryption| {
        let suite = Suite::new(own.suite.cipher(), goal.suite.mode())?;
        Some(Encryption { suite, is_default: own.is_default, ..goal })
    };
    own_cipher(top, record).and_then(keep).or(Some(goal))
}

/// Refuses a goal that would leave a dataset with `fips=off` beneath one with `fips=on`.
pub(super) fn check_mode(catalog: Catalog<'_>, members: &[Member], goal: &Goal) -> Result<()> {
    let (top, mode) = (&members[0], fips::mode_of(goal.encryption));
    if mode == Mode::Standard {
        return top
            .record
            .parent
            .map_or(Ok(()), |parent| fips::check_beneath(catalog, parent, &top.name, mode));
    } else if fips::mode_of(top.record.encryption) == Mode::Fips {
        return Ok(());
    }
    let ids: BTreeSet<_> = members.iter().map(|member| member.id).collect();
    // The deepest come first, since they must be converted first.
    for Member { id, name, record, .. } in subtree(catalog, top.id)?.iter().rev() {
        let own = own_cipher(top.record.encryption, record).map(|own| own.suite.cipher());
        let reason = match own {
            _ if !ids.contains(id) && fips::mode_of(record.encryption) != mode => format!(
                "'{name}' does not inherit its encryption, and would keep fips=off; \
                 recrypt that with fips=on first, or move it"
            ),
            Some(cipher) if ids.contains(id) && Suite::new(cipher, mode).is_none() => format!(
                "'{name}' has encryption={cipher}, which fips=on does not admit; \
                 recrypt that with encryption=on first"
            ),
            _ => continue,
        };
        return Err(Error::refused(&top.name, reason));
    }
    Ok(())
}

/// Refuses while a member's snapshot is mounted by itself, or shared. That could not follow it to its new id.
pub(super) fn check_unmounted(store: &Store, catalog: Catalog<'_>, members: &[Member]) -> Result<()> {
    for (id, user) in store.users.all() {
        if catalog.try_snapshot(id)?.is_some_and(|it| members.iter().any(|member| member.id == it.dataset)) {
            return Err(users::busy(catalog.snapshot_name(id)?, user));
        }
    }
    Ok(())
}

fn own_bytes(record: &Dataset) -> u64 {
    (record.used_by_dataset + record.used_by_snapshots).allocated
}

/// The space that the members take, and the space that their shadows take so far.
pub(super) fn charges(catalog: Catalog<'_>, members: &[Member]) -> Result<(u64, u64)> {
    members.iter().try_fold((0u64, 0u64), |(all, done), member| {
        let shadow = member.mark.as_ref().and_then(|mark| mark.shadow).map(|id| catalog.dataset(id));
        let rebuilt = shadow.transpose()?.as_ref().map_or(0, own_bytes);
        Ok((all.saturating_add(own_bytes(&member.record)), done.saturating_add(rebuilt)))
    })
}

/// How much of the members' space is charged for second and later references to shared
/// records. It reads every node.
pub(super) fn shared_bytes(catalog: Catalog<'_>, counts: &Table, members: &[Member]) -> Result<u64> {
    let reader = NodeReader::new(catalog.0.vdev().clone(), None);
    let (mut seen, mut bytes) = (HashSet::new(), 0);
    for Member { id, record, .. } in members {
        let root_of = |id| catalog.snapshot(id).map(|snapshot| snapshot.version.root);
        let mut old = record.origin.map(root_of).transpose()?;
        for new in
            catalog.snapshots(*id, None).map(|id| root_of(id?)).chain([Ok(record.version.root.clone())])
        {
            let new = new?;
            diff(&reader, old.as_ref(), Some(&new), |side, difference| {
                if let Some(pointer) = difference.pointer().filter(|_| side == Side::New)
                    && let placement = &pointer.local.placement
                    && placement.is_record
                    && counts.is_counted(placement)
                    && !seen.insert(placement.address().0)
                {
                    bytes += pointer.usage().allocated;
                }
                Ok(())
            })?;
            old = Some(new);
        }
    }
    Ok(bytes)
}
