//! Bringing shadows up to date with their datasets, a transaction at a time.

use std::collections::BTreeSet;

use super::convert::{Budget, Conversion};
use super::members::{self, Member, copy_name};
use super::publish::publish;
use super::reseal::Resealer;
use crate::crypto::{Seal, random_guid};
use crate::dataset::catalog::Catalog;
use crate::dataset::inherited::Settings;
use crate::dataset::keyring::Unlocked;
use crate::dataset::{create, rebuild, reclaim, snapshots};
use crate::format::Malformed;
use crate::format::catalog::{Dataset, Encryption, Kind, Version};
use crate::format::ids::ObjectId;
use crate::format::node::Key;
use crate::format::recrypt::{Goal, Rebuild, Recrypt, Stage};
use crate::txn::Txn;
use crate::{Condition, Error, Progress, Result};

/// A dataset that is written faster than it is converted is switched all the same after this many rounds.
const MAX_ROUNDS: u32 = 32;

/// A running job.
pub(crate) struct Follower<'a> {
    top: ObjectId,
    /// How `top` was sealed when its key was asked for, and what the user has asked for it to become.
    before: Option<Encryption>,
    goal: Goal,
    unlocked: &'a Unlocked,
    threads: usize,
    progress: &'a Progress,
    /// How many rounds of hidden snapshots have been taken, and how many bytes were
    /// left to convert at the last.
    rounds: u32,
    lead: u64,
    /// Set once the datasets have gained half as much as this round began with, so that it will not halve what is left.
    is_lagging: bool,
    /// How many rounds that has been so of.
    pub lags: u32,
}

fn copy_of(catalog: Catalog<'_>, snapshot: ObjectId) -> Result<ObjectId> {
    let shadow = rebuild::of(catalog, catalog.snapshot(snapshot)?.dataset)?.and_then(|mark| mark.shadow);
    let copy = shadow.map(|shadow| catalog.snapshot_called(shadow, &copy_name(snapshot))).transpose()?;
    Ok(copy.flatten().ok_or(Malformed("recrypt state"))?)
}

fn mark_of(catalog: Catalog<'_>, id: ObjectId) -> Result<Rebuild> {
    Ok(rebuild::of(catalog, id)?.ok_or(Malformed("recrypt state"))?)
}

/// The snapshot of a member that its shadow is to become next.
fn next_snapshot(catalog: Catalog<'_>, id: ObjectId) -> Result<Option<(ObjectId, ObjectId)>> {
    let next = catalog.snapshots(id, mark_of(catalog, id)?.done).next().transpose()?;
    Ok(next.map(|snapshot| (snapshot, id)))
}

/// About the work of converting what a head has gained and lost since its last snapshot, in bytes.
fn lead_of(catalog: Catalog<'_>, id: ObjectId) -> Result<u64> {
    let record = catalog.dataset(id)?;
    let previous = record.previous.map(|id| catalog.snapshot(id)).transpose()?;
    let kept = previous.map(|snapshot| snapshot.version.referenced - record.dead.total).unwrap_or_default();
    Ok((record.version.referenced - kept).logical.saturating_add(record.dead.total.allocated / 16))
}

impl<'a> Follower<'a> {
    pub(crate) fn new(
        (top, before): (ObjectId, Option<Encryption>),
        goal: Goal,
        unlocked: &'a Unlocked,
        threads: usize,
        progress: &'a Progress,
    ) -> Self {
        Self {
            top,
            before,
            goal,
            unlocked,
            threads,
            progress,
            rounds: 0,
            lead: u64::MAX,
            is_lagging: false,
            lags: 0,
        }
    }

    /// Enters the job in the catalog. The transaction must go on with [`Self::step`].
    pub(crate) fn begin(&self, txn: &mut Txn, options: String) -> Result<()> {
        let job = Recrypt { options: Some(options), goal: self.goal.clone(), stage: Stage::Converting };
        txn.catalog.put(Kind::Recrypt.of(self.top), &job)
    }

    /// Tells the progress counters how much there is to do, and how much is done.
    pub(crate) fn measure(&self, catalog: Catalog<'_>) -> Result<()> {
        let (all, done) = members::charges(catalog, &members::find(catalog, self.top)?)?;
        self.progress.expect_bytes(all.saturating_sub(done));
        Ok(())
    }

    /// The job's datasets. Those that have been created since the last transaction are
    /// given a progress record.
    fn muster(&self, txn: &mut Txn) -> Result<Vec<Member>> {
        let catalog = Catalog(&txn.catalog);
        let members = members::find(catalog, self.top)?;
        let suite = |encryption: Option<Encryption>| encryption.map(|it| (it.key, it.suite));
        let is_own = |job: Recrypt| job.stage == Stage::Converting && job.goal == self.goal;
        if !rebuild::job(catalog, self.top)?.is_some_and(is_own)
            || suite(members[0].record.encryption) != suite(self.before)
        {
            return Err(Error::refused(&members[0].name, Condition::ReplacedMeanwhile.text()));
        }
        members::check(catalog, self.top, &members)?;
        members::check_mode(catalog, &members, &self.goal)?;
        for Member { id, record, .. } in members.iter().filter(|member| member.mark.is_none()) {
            let mark = Rebuild {
                top: self.top,
                shadow: None,
                done: record.origin,
                resume: Key::MIN,
                has_collisions: false,
            };
            txn.catalog.put(Kind::Rebuild.of(*id), &mark)?;
            // The first shadow also keeps the new key in the pool. A clone's must wait for its origin.
            if record.origin.is_none() {
                self.make_shadow(txn, *id, mark)?;
            }
        }
        Ok(members)
    }

    fn target_of(&self, record: &Dataset) -> Option<Encryption> {
        members::target(self.before, &self.goal, record)
    }

    fn new_seal(&self, catalog: Catalog<'_>, id: ObjectId, record: &Dataset) -> Result<Seal> {
        self.unlocked.seal(catalog, id, &Dataset { encryption: self.target_of(record), ..record.clone() })
    }

    fn make_shadow(&self, txn: &mut Txn, id: ObjectId, mark: Rebuild) -> Result<Rebuild> {
        let shadow = ObjectId(txn.take_txg().0);
        let catalog = Catalog(&txn.catalog);
        let (record, name) = (catalog.dataset(id)?, catalog.pool_name()?);
        let mut rebuilt = match record.origin.map(|origin| copy_of(catalog, origin)).transpose()? {
            Some(origin) => {
                let snapshot = catalog.snapshot(origin)?;
                let (origin, lineage) = (Some(origin), catalog.dataset(snapshot.dataset)?.lineage);
                Dataset {
                    origin,
                    previous: origin,
                    lineage,
                    ..create::new_record(shadow, None, &name, snapshot.version)
                }
            }
            None => {
                let version = create::empty_version(txn, self.new_seal(catalog, id, &record)?)?;
                Dataset {
                    used_by_dataset: version.referenced,
                    ..create::new_record(shadow, None, &name, version)
                }
            }
        };
        (rebuilt.name, rebuilt.encryption) = (String::new(), self.target_of(&record));
        create::attach(txn, shadow, &rebuilt)?;
        let mark = Rebuild { shadow: Some(shadow), ..mark };
        txn.catalog.put(Kind::Rebuild.of(id), &mark).map(|()| mark)
    }

    /// Converts more of a dataset's version `new` into its shadow. Returns the shadow once that is complete.
    fn convert(
        &self,
        txn: &mut Txn,
        id: ObjectId,
        new: &Version,
        budget: &mut Budget,
    ) -> Result<Option<ObjectId>> {
        let mut mark = match mark_of(Catalog(&txn.catalog), id)? {
            mark if mark.shadow.is_none() => self.make_shadow(txn, id, mark)?,
            mark => mark,
        };
        let catalog = Catalog(&txn.catalog);
        let (lineage, shadow) = (catalog.lineage(id)?, mark.shadow.ok_or(Malformed("recrypt state"))?);
        let record = &lineage[0].1;
        let old = mark.done.map(|done| catalog.snapshot(done)).transpose()?.map(|snapshot| snapshot.version);
        if let Some(origin) = record.origin.filter(|_| mark.done == record.origin) {
            // A clone starts with its origin's directory entries, and so with any collisions among them.
            mark.has_collisions |= mark_of(catalog, catalog.snapshot(origin)?.dataset)?.has_collisions;
        }
        let resealer = Resealer {
            old: self.unlocked.seal(catalog, id, record)?,
            new: self.new_seal(catalog, id, record)?,
            reduction: Settings::of(catalog, &lineage)?.reduction,
        };
        let (threads, progress) = (self.threads, self.progress);
        let conversion = Conversion { shadow, old: old.as_ref(), new, resealer, threads, progress };
        let is_there = conversion.run(txn, &mut mark, budget)?;
        txn.catalog.put(Kind::Rebuild.of(id), &mark).map(|()| is_there.then_some(shadow))
    }

    /// Converts snapshots, oldest first, and so every origin before its clones. True if none is left.
    fn follow_snapshots(&self, txn: &mut Txn, members: &[Member], mut budget: Budget) -> Result<bool> {
        /// The work of a snapshot that changes nothing, as if it were this many bytes.
        const SNAPSHOT_COST: u64 = 32 << 10;
        let due =
            members.iter().filter_map(|member| next_snapshot(Catalog(&txn.catalog), member.id).transpose());
        let mut due = due.collect::<Result<BTreeSet<_>>>()?;
        while let Some((next, id)) = due.pop_first() {
            self.progress.check_cancelled()?;
            let snapshot = Catalog(&txn.catalog).snapshot(next)?;
            let Some(shadow) = self.convert(txn, id, &snapshot.version, &mut budget)? else {
                return Ok(false);
            };
            if !snapshot.is_hidden {
                snapshots::add(txn, shadow, copy_name(next), snapshot.guid, snapshot.created, false)?;
            }
            let mut mark = mark_of(Catalog(&txn.catalog), id)?;
            let passed = mark.done.replace(next);
            txn.catalog.put(Kind::Rebuild.of(id), &mark)?;
            if let Some(passed) = passed
                && Catalog(&txn.catalog).snapshot(passed)?.is_hidden
            {
                reclaim::drain(txn)?;
                snapshots::remove(txn, passed)?;
            }
            due.extend(next_snapshot(Catalog(&txn.catalog), id)?);
            budget.spend(SNAPSHOT_COST);
            budget.give_way(txn.store());
            if budget.is_spent() {
                break;
            }
        }
        Ok(due.is_empty())
    }

    /// Does one commit's worth. True if so little is left that it is time to [`Self::switch`].
    pub(crate) fn step(&mut self, txn: &mut Txn) -> Result<bool> {
        let limits = txn.store().limits;
        let members = self.muster(txn)?;
        let is_round_over =
            self.follow_snapshots(txn, &members, Budget::of_one_commit(txn.store(), self.lags))?;
        let leads = members.iter().map(|member| lead_of(Catalog(&txn.catalog), member.id));
        let leads = leads.collect::<Result<Vec<_>>>()?;
        let lead = leads.iter().fold(0u64, |sum, &lead| sum.saturating_add(lead));
        let small = limits.dirty_bytes as u64;
        if lead > (self.lead / 2).max(8 * small) && !std::mem::replace(&mut self.is_lagging, true) {
            self.lags += 1;
        }
        if !is_round_over {
            return Ok(false);
        }
        // Under a steady load, what is left to convert stops shrinking at the amount that is
        // written during one round.
        if lead <= small || (lead <= 8 * small && lead > self.lead / 4 * 3) || self.rounds == MAX_ROUNDS {
            return Ok(true);
        } else if self.rounds > 0 {
            self.progress.expect_bytes(lead);
        }
        (self.rounds, self.lead, self.is_lagging) = (self.rounds + 1, lead, false);
        for (member, _) in members.iter().zip(leads).filter(|&(_, lead)| lead > 0) {
            let guid = random_guid();
            snapshots::add(txn, member.id, format!("recrypt-{:016x}", guid.number()), guid, 0, true)?;
        }
        Ok(false)
    }

    /// Notes that the switch has been put off, so that the rounds of catching up begin again.
    pub(crate) fn postpone(&mut self) {
        (self.rounds, self.lead) = (self.rounds.min(1), u64::MAX);
    }

    /// The last step, for which mounts must be paused: converts what is left, and has every member
    /// change places with its shadow. It frees and erases nothing, so it is short.
    pub(crate) fn switch(&self, txn: &mut Txn) -> Result<()> {
        let members = self.muster(txn)?;
        members::check_unmounted(txn.store(), Catalog(&txn.catalog), &members)?;
        self.follow_snapshots(txn, &members, Budget::unlimited())?;
        reclaim::drain(txn)?;
        let mut pairs = Vec::new();
        for Member { id, .. } in members {
            let record = Catalog(&txn.catalog).dataset(id)?;
            let shadow = self.convert(txn, id, &record.version, &mut Budget::unlimited())?;
            pairs.push((id, shadow.ok_or(Malformed("recrypt state"))?, self.target_of(&record)));
        }
        publish(txn, &self.goal, &pairs)
    }
}
