//! Choosing the legs of a recursive stream: where each dataset starts, and in what order they go.
//!
//! The sender cannot ask what the receiver has. It counts only on the snapshots that were taken together with the
//! stream's base, wherever renames and promotions have put those since. All else that a dataset rests on is sent.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::leg::{Earlier, Leg, Spare, base_of, listed_snapshots};
use super::options::SendOptions;
use crate::dataset::catalog::{Catalog, missing};
use crate::dataset::provenance;
use crate::format::Malformed;
use crate::format::ids::ObjectId;
use crate::{Condition, DatasetName, Error, Name, Result, SnapshotName};

pub(super) struct Recursion {
    pub legs: Vec<Leg>,
    /// The datasets of the manifest: the whole subtree with parents first, and then those outside that it rests on.
    pub listed: Vec<ObjectId>,
    /// The datasets that are left out because they lack the snapshot.
    pub skipped: Vec<DatasetName>,
    /// The snapshot that the stream starts from.
    pub from: Option<ObjectId>,
}

/// A dataset that is sent.
struct Member {
    id: ObjectId,
    path: String,
    last: ObjectId,
}

/// A dataset's newest snapshot that the receiver has, or once had what came after.
#[derive(Clone, Copy)]
struct Reached {
    snapshot: ObjectId,
    /// The snapshot that the receiver is counted on to have: the same, or one of a clone.
    known: ObjectId,
}

/// A snapshot's dataset and each that it descends from as a clone, with the newest snapshot of it in that descent.
fn descent(catalog: Catalog<'_>, snapshot: ObjectId) -> Result<Vec<(ObjectId, ObjectId)>> {
    let (mut all, mut next) = (Vec::new(), Some(snapshot));
    while let Some(snapshot) = next {
        let dataset = catalog.snapshot(snapshot)?.dataset;
        all.push((dataset, snapshot));
        next = catalog.dataset(dataset)?.origin;
        if next >= Some(snapshot) {
            return Err(Malformed("origin").into());
        }
    }
    Ok(all)
}

/// The snapshot called `short` in the descent of `last`, which a promotion may have moved to another dataset.
fn namesake(catalog: Catalog<'_>, last: ObjectId, short: &str) -> Result<Option<ObjectId>> {
    for (at, (dataset, newest)) in descent(catalog, last)?.into_iter().enumerate() {
        if let Some(id) = catalog.snapshot_called(dataset, short)?.filter(|&id| at == 0 || id <= newest) {
            return Ok(Some(id));
        }
    }
    Ok(None)
}

/// The snapshot before `last`, in its descent, that was taken together with `from`.
fn batchmate(catalog: Catalog<'_>, last: ObjectId, from: ObjectId) -> Result<Option<ObjectId>> {
    let from = catalog.snapshot(from)?;
    if let Some(id) = namesake(catalog, last, &from.name)?
        && catalog.snapshot(id)?.guid.is_of_same_batch(from.guid)
    {
        return Ok(Some(id));
    }
    let mut next = catalog.snapshot(last)?.previous;
    while let Some(id) = next {
        let snapshot = catalog.snapshot(id)?;
        if snapshot.guid.is_of_same_batch(from.guid) {
            break;
        }
        next = snapshot.previous;
    }
    Ok(next)
}

impl Recursion {
    pub(super) fn new(catalog: Catalog<'_>, top: &SnapshotName, options: &SendOptions) -> Result<Self> {
        let mut subtree = catalog.find_all(top.dataset(), true)?;
        subtree.sort();
        let (members, skipped) = members(catalog, top, &subtree, options)?;
        let from = match &options.from {
            None => None,
            Some(Name::Snapshot(from)) if from.dataset() == top.dataset() => {
                Some(namesake(catalog, members[0].last, from.short())?.ok_or_else(|| missing(from))?)
            }
            Some(Name::Snapshot(from)) => Some(catalog.find_snapshot(from)?),
            Some(_) => {
                return Err(Error::refused(
                    top,
                    "a recursive send cannot start from a bookmark; name a snapshot",
                ));
            }
        };
        let known = from.map(|from| known(catalog, &members, from)).transpose()?.unwrap_or_default();
        let legs = Router::new(catalog, &members, known, from)?.legs(options.intermediates)?;

        let mut listed: Vec<_> = subtree.into_iter().map(|(_, id)| id).collect();
        let (mut seen, mut at): (HashSet<_>, _) = (listed.iter().copied().collect(), 0);
        while let Some(&id) = listed.get(at) {
            let origin = catalog.dataset(id)?.origin.map(|origin| catalog.snapshot(origin)).transpose()?;
            listed.extend(origin.map(|origin| origin.dataset).filter(|&dataset| seen.insert(dataset)));
            at += 1;
        }
        Ok(Self { legs: in_order(catalog, legs)?, listed, skipped, from })
    }
}

/// The datasets that are sent, parents first, and those that are skipped.
fn members(
    catalog: Catalog<'_>,
    top: &SnapshotName,
    subtree: &[(DatasetName, ObjectId)],
    options: &SendOptions,
) -> Result<(Vec<Member>, Vec<DatasetName>)> {
    for name in &options.excluded {
        if name == top.dataset() || !name.is_within(top.dataset()) {
            return Err(Error::refused(
                top,
                format!("'{name}' is not a descendant, so it cannot be excluded"),
            ));
        }
        // A name that is misspelt, or out of date, would let out what was meant to stay.
        if catalog.try_find(name)?.is_none() {
            return Err(Error::refused(top, format!("'{name}' does not exist, so it cannot be excluded")));
        }
    }
    let (mut members, mut skipped) = (Vec::new(), Vec::new());
    for (name, id) in subtree {
        if options.excluded.iter().chain(&skipped).any(|left_out| name.is_within(left_out)) {
            continue;
        }
        match catalog.snapshot_called(*id, top.short())? {
            Some(last) => {
                let path = name.as_str()[top.dataset().as_str().len()..].into();
                members.push(Member { id: *id, path, last });
            }
            None if name == top.dataset() => return Err(missing(top)),
            None if options.skip_missing => skipped.push(name.clone()),
            None => {
                return Err(Error::refused(
                    top,
                    Condition::DescendantLacksSnapshot.with(&[&name, &top.short()]),
                ));
            }
        }
    }
    Ok((members, skipped))
}

/// The snapshots that a receiver of `from` has, by the dataset that owns each now.
fn known(catalog: Catalog<'_>, members: &[Member], from: ObjectId) -> Result<BTreeMap<ObjectId, ObjectId>> {
    let (top, descendants) = (&members[0], &members[1..]);
    base_of(catalog, &catalog.snapshot_name(from)?.into(), top.last)?;
    let mates = descendants.iter().map(|it| batchmate(catalog, it.last, from)).collect::<Result<Vec<_>>>()?;
    // Snapshots that were taken one by one, or by the first release, have only their name in common.
    let goes_by_name = mates.iter().flatten().all(|&mate| mate == from);
    let short = catalog.snapshot(from)?.name;

    let mut known = BTreeMap::from([(catalog.snapshot(from)?.dataset, from)]);
    for (member, mate) in descendants.iter().zip(mates) {
        let found = match mate {
            None if goes_by_name && member.id < from => namesake(catalog, member.last, &short)?,
            mate => mate,
        };
        let Some(id) = found else { continue };
        let owner = catalog.snapshot(id)?.dataset;
        // A snapshot of another dataset was this one's, before a promotion, only if it is the younger of the two.
        let was_its_own = owner == member.id || id > member.id;
        if was_its_own && id.txg() > provenance::arrival(catalog, member.id, top.id)? {
            known.entry(owner).or_insert(id);
        }
    }
    Ok(known)
}

/// Finds each member's base.
struct Router<'a> {
    catalog: Catalog<'a>,
    members: &'a [Member],
    from: Option<ObjectId>,
    lasts: HashMap<ObjectId, ObjectId>,
    known: BTreeMap<ObjectId, ObjectId>,
    reached: HashMap<ObjectId, Reached>,
    /// By dataset, the snapshots that must be sent because others start from them.
    origins: HashMap<ObjectId, BTreeSet<ObjectId>>,
}

impl<'a> Router<'a> {
    fn new(
        catalog: Catalog<'a>,
        members: &'a [Member],
        known: BTreeMap<ObjectId, ObjectId>,
        from: Option<ObjectId>,
    ) -> Result<Self> {
        let lasts: HashMap<_, _> = members.iter().map(|member| (member.id, member.last)).collect();
        let mut reached = HashMap::<ObjectId, Reached>::new();
        for &id in known.values() {
            for (dataset, snapshot) in descent(catalog, id)?.into_iter().skip(1) {
                let is_newer = reached.get(&dataset).is_none_or(|it| it.snapshot < snapshot);
                if is_newer && lasts.get(&dataset).is_some_and(|&last| snapshot < last) {
                    reached.insert(dataset, Reached { snapshot, known: id });
                }
            }
        }
        reached.extend(known.iter().map(|(&dataset, &id)| (dataset, Reached { snapshot: id, known: id })));
        Ok(Self { catalog, members, from, lasts, known, reached, origins: HashMap::new() })
    }

    fn legs(mut self, has_intermediates: bool) -> Result<Vec<Leg>> {
        let (catalog, members) = (self.catalog, self.members);
        let starts = members.iter().map(|member| self.start(member)).collect::<Result<Vec<_>>>()?;
        let mut legs = Vec::new();
        for (member, (base, spare)) in members.iter().zip(starts) {
            // A dataset that is new to the receiver goes with its whole history.
            let is_new = !self.reached.contains_key(&member.id)
                && self
                    .known_before(member)?
                    .is_none_or(|known| known < member.id && Some(known) != self.top_from(member));
            let base = base
                .map(|id| base_of(catalog, &catalog.snapshot_name(id)?.into(), member.last))
                .transpose()?;
            let earlier = match has_intermediates || is_new {
                true => Earlier::All,
                false => Earlier::Only(self.origins.remove(&member.id).unwrap_or_default()),
            };
            legs.push(Leg {
                dataset: member.id,
                path: member.path.clone(),
                base,
                spare,
                earlier,
                last: member.last,
            });
        }
        Ok(legs)
    }

    /// The stream's base, if `member` is the dataset that it was given for.
    fn top_from(&self, member: &Member) -> Option<ObjectId> {
        self.from.filter(|_| member.path.is_empty())
    }

    /// The newest snapshot that the receiver has among those that a member descends from.
    fn known_before(&self, member: &Member) -> Result<Option<ObjectId>> {
        let mut descent = descent(self.catalog, member.last)?.into_iter();
        Ok(descent.find_map(|(dataset, newest)| self.known.get(&dataset).copied().filter(|&id| id <= newest)))
    }

    fn start(&mut self, member: &Member) -> Result<(Option<ObjectId>, Option<Spare>)> {
        // An older snapshot than the known one may have been left out of an increment, or destroyed at the receiver.
        let from_old = |snapshot, known| {
            (Some(snapshot), (snapshot != known).then_some(Spare { snapshot, lender: Some(known) }))
        };
        if let Some(&Reached { snapshot, known }) = self.reached.get(&member.id) {
            return Ok(from_old(snapshot, known));
        }
        let Some(origin) = self.catalog.dataset(member.id)?.origin else { return Ok((None, None)) };
        let owner = self.catalog.snapshot(origin)?.dataset;
        if self.lasts.get(&owner).is_none_or(|&last| origin > last) {
            return Ok((self.known_before(member)?, None));
        }
        if let Some(reached) = self.reached.get(&owner).filter(|reached| origin <= reached.snapshot) {
            return Ok(from_old(origin, reached.known));
        }
        self.origins.entry(owner).or_default().insert(origin);
        // The receiver may have later snapshots of the owner than this one, and cannot put it before them.
        let is_old = self.from.is_some_and(|from| origin < from)
            && !self.reached.contains_key(&owner)
            && origin.txg() > provenance::arrival(self.catalog, owner, self.members[0].id)?
            && self.has_snapshot_between(owner, origin)?;
        Ok((Some(origin), is_old.then_some(Spare { snapshot: origin, lender: None })))
    }

    /// Whether a member has a snapshot after `origin` and before its last.
    fn has_snapshot_between(&self, owner: ObjectId, origin: ObjectId) -> Result<bool> {
        let next = listed_snapshots(self.catalog, owner, Some(origin)).next().transpose()?;
        Ok(next.is_some_and(|next| next < self.lasts[&owner]))
    }
}

/// Puts each leg after the one that has its base, and where that allows, after its parent's.
fn in_order(catalog: Catalog<'_>, legs: Vec<Leg>) -> Result<Vec<Leg>> {
    let mut due: HashSet<_> = legs.iter().map(|leg| leg.dataset).collect();
    let mut waiting = Vec::new();
    for leg in legs {
        let owner = leg.base.as_ref().map(|(base, _)| catalog.snapshot(ObjectId(base.txg.0))).transpose()?;
        let owner = owner.map(|base| base.dataset).filter(|&owner| owner != leg.dataset);
        waiting.push((owner, catalog.dataset(leg.dataset)?.parent, leg));
    }
    let (mut ordered, mut spares, mut is_stuck) = (Vec::new(), HashSet::new(), false);
    while !waiting.is_empty() {
        let before = ordered.len();
        for (owner, parent, mut leg) in std::mem::take(&mut waiting) {
            let is_due = |id: Option<ObjectId>| id.is_some_and(|id| due.contains(&id));
            // A dataset can be the clone of its own descendant, which must then go first.
            if is_due(owner) || (is_due(parent) && !std::mem::take(&mut is_stuck)) {
                waiting.push((owner, parent, leg));
                continue;
            }
            due.remove(&leg.dataset);
            leg.spare.take_if(|spare| !spares.insert(spare.snapshot));
            ordered.push(leg);
        }
        if ordered.len() == before && std::mem::replace(&mut is_stuck, true) {
            return Err(Malformed("dataset hierarchy").into());
        }
    }
    Ok(ordered)
}
