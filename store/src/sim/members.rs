//! Pools of several members that go, come back, fail, rot and are replaced, amid operations and power cuts.
//!
//! No more is ever wrong at once than the layout can bear, so nothing may be lost and no operation may fail.

use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;

use super::Verdict;
use super::crash::identify;
use super::disk::{Call, Failure};
use super::image::{Change, CrashPoint, Image};
use super::model::{Legal, Model, Object, ROOT};
use super::operation::{Operation, Scale};
use super::shelf::{Shelf, number_of};
use super::tests::{number_from_env, run_seed, seeds};
use crate::format::UNIT;
use crate::format::geometry::Geometry;
use crate::format::ids::Guid;
use crate::format::layout::Layout;
use crate::pool::{NewGroup, Purpose};
use crate::space::Priority;
use crate::tree::Limits;
use crate::txn::RootStatus;
use crate::{Error, MemberState, MemberStatus, Pool, PoolOptions, Progress, Result, ScrubOptions};

const STEPS: usize = 50;
const LIMITS: Limits = Limits { node_bytes: 3200, dirty_bytes: 32 << 10, cache_bytes: 64 << 10 };
const SCALE: Scale = Scale { datasets: 3, snapshots: 3, file_bytes: 60_000, edits: 3 };
/// Members, and how many of their columns are parity.
const SHAPES: [(u32, u32); 8] = [(1, 0), (3, 0), (2, 1), (3, 1), (4, 1), (4, 2), (6, 2), (5, 3)];

/// How much a run has reached.
#[derive(Debug, Default)]
struct Tally {
    crash_states: u64,
    degraded_operations: u64,
    failed_calls: u64,
    repaired_bytes: u64,
    resilvered_members: u64,
    replaced_members: u64,
    added_groups: u64,
    offline_members: u64,
}

struct Array<'a> {
    rng: Rng,
    shelf: Arc<Shelf>,
    /// The disks that the pool is opened from, and those that have been taken away.
    here: BTreeSet<usize>,
    away: BTreeSet<usize>,
    /// Disks that have been damaged, and not scrubbed since.
    rotten: BTreeSet<usize>,
    pool: Pool,
    model: Model,
    /// Unacknowledged states whose root a member that is away may yet bring back.
    limbo: Vec<Legal>,
    tally: &'a mut Tally,
}

fn open(shelf: &Arc<Shelf>, numbers: impl IntoIterator<Item = usize>) -> Result<Pool> {
    let mut pool = Pool::open_across(shelf.devices(numbers), LIMITS)?;
    pool.set_threads(1);
    Ok(pool)
}

fn online(pool: &Pool) -> Result<Vec<usize>> {
    Ok(pool.members()?.in_state(MemberState::Online).filter_map(|member| number_of(&member.path)).collect())
}

impl<'a> Array<'a> {
    fn new(seed: u64, tally: &'a mut Tally) -> Verdict<Self> {
        let (mut rng, (members, parity)) = (Rng::with_seed(seed), SHAPES[seed as usize % SHAPES.len()]);
        let layout = if parity == 0 { Layout::MIRROR } else { Layout { columns: members, parity } };
        let geometry = Geometry::with_units(layout, 128 << rng.u32(..4), 64);
        let (shelf, here) = (Shelf::new(vec![Image::default(); members as usize]), 0..members as usize);
        let settings = vec![format!("recordsize={}K", 4 << rng.u32(..4)).parse()?];
        let (options, devices) =
            (PoolOptions { settings, ..Default::default() }, shelf.devices(here.clone()));
        Pool::create_across(|| Ok(devices), geometry, LIMITS, &ROOT.parse()?, &options, None)?;
        shelf.take_points();
        let model = Model { objects: [(ROOT.into(), Object::default())].into(), ..Model::default() };
        let (pool, (away, rotten, limbo)) = (open(&shelf, here.clone())?, Default::default());
        Ok(Self { rng, shelf, here: here.collect(), away, rotten, pool, model, limbo, tally })
    }

    /// How many more members may go wrong.
    fn leeway(&self) -> Verdict<usize> {
        Ok((self.pool.members()?.spare.ok_or("the pool is faulted")? as usize)
            .saturating_sub(self.rotten.len()))
    }

    fn legal(&self) -> Vec<Legal> {
        self.limbo.iter().cloned().chain([Legal::from(&self.model)]).collect()
    }

    /// Starts a new process on the disks that are here.
    fn reopen(&mut self) -> Verdict<()> {
        self.here.retain(|&number| self.shelf.is_labelled(number));
        self.pool = open(&self.shelf, self.here.iter().copied())?;
        let listed = self.pool.members()?.members;
        self.here.retain(|&number| listed.iter().any(|member| number_of(&member.path) == Some(number)));
        self.model = identify(&self.pool, &self.legal())?;
        // Only a writer makes a root that it has found durable.
        Ok(self
            .pool
            .begin(Priority::Destroy)
            .map(drop)
            .map_err(|error| format!("recovery failed: {error:?}"))?)
    }

    fn step(&mut self) -> Verdict<()> {
        let choice = self.rng.u32(..22);
        let member = self.rng.choice(self.pool.members()?.members).expect("a pool has members");
        let number = number_of(&member.path).filter(|_| member.is_open());
        match (choice, number) {
            (0..2, Some(number)) if self.leeway()? > 0 => {
                trace(format_args!("{number} goes away"));
                self.here.remove(&number);
                self.away.insert(number);
                self.perform(|_| Ok(()))
            }
            (2..4, _) if !self.away.is_empty() => self.bring_one_back(),
            (4 | 10, Some(number)) if self.leeway()? > 0 => {
                self.rot(number);
                if self.rng.bool() { self.scrub() } else { Ok(()) }
            }
            (0..2 | 4 | 10, _) => self.bring_one_back().and_then(|()| self.resilver()),
            (5, _) => self.scrub(),
            (6..8, _) => self.resilver(),
            (8 | 9, _) => self.change_members(&member),
            _ => self.operate(),
        }
    }

    /// As [`Self::step`], and now and then a group is added or a member taken offline.
    fn step_among_groups(&mut self) -> Verdict<()> {
        let members = self.pool.members()?;
        let member = self.rng.choice(&members.members).expect("a pool has members");
        match (self.rng.u32(..10), number_of(&member.path).filter(|_| member.is_open())) {
            (0 | 1, _) if members.groups.len() < 3 => self.add_group(),
            (2, Some(number)) if self.leeway()? > 0 => {
                trace(format_args!("{number} goes offline"));
                self.tally.offline_members += 1;
                let guid = Guid(member.guid.to_le_bytes());
                self.perform(|array| {
                    array.pool.set_offline_here(guid, true)?;
                    array.judge_crashes(&array.legal())?;
                    array.here.remove(&number);
                    array.away.insert(number);
                    Ok(())
                })
            }
            // Members that are offline use up the redundancy, so `step` alone seldom finds room for damage.
            (3, Some(number)) if self.leeway()? > 0 => {
                self.rot(number);
                self.scrub()
            }
            _ => self.step(),
        }
    }

    /// The new group bears as much as the pool does, so that what is rotten already stays bearable.
    fn add_group(&mut self) -> Verdict<()> {
        let parity = self.pool.members()?.groups[0].redundancy.clamp(1, 2);
        let (layout, count) = match self.rng.bool() {
            true => (Layout::MIRROR, parity + 1),
            false => (Layout { columns: parity + 2, parity }, parity + 2),
        };
        trace(format_args!("{layout:?} is added"));
        self.tally.added_groups += 1;
        self.perform(|array| {
            let numbers: Vec<_> = (0..count).map(|_| array.shelf.add()).collect();
            array.here.extend(&numbers);
            let geometry = Geometry::with_units(layout, 128 << array.rng.u32(..3), 0);
            Ok(array
                .pool
                .add_groups_here(&[NewGroup { geometry, devices: array.shelf.devices(numbers) }], false)?)
        })
    }

    fn bring_one_back(&mut self) -> Verdict<()> {
        trace(format_args!("{:?} comes back", self.away.first()));
        let back = self.away.pop_first();
        self.here.extend(back);
        self.reopen()?;
        let members = self.pool.members()?;
        if let Some(member) = members.in_state(MemberState::Offline).find(|it| number_of(&it.path) == back) {
            self.pool.set_offline_here(Guid(member.guid.to_le_bytes()), false)?;
            self.reopen()?;
        }
        Ok(())
    }

    /// Overwrites a part of a disk's units, but for the first label.
    fn rot(&mut self, number: usize) {
        trace(format_args!("{number} rots"));
        let (disk, one_in) = (self.shelf.disk(number), self.rng.u32(1..6));
        let state = &mut *disk.state();
        for at in 1..state.cache.length_units {
            if !state.cache.is_hole(at) && self.rng.u32(..one_in) == 0 {
                let mut unit = *state.cache.unit(at);
                unit[self.rng.usize(..UNIT)] ^= self.rng.u8(1..);
                let change = Change::Write(at, Arc::new(unit));
                [&mut state.cache, &mut state.now.durable].into_iter().for_each(|image| image.apply(&change));
            }
        }
        self.rotten.insert(number);
    }

    fn operate(&mut self) -> Verdict<()> {
        let operation = Operation::random(&mut self.rng, &self.model, &SCALE);
        trace(format_args!("{operation:?}"));
        let prediction = self.model.predict(&operation);
        self.tally.degraded_operations += u64::from(self.pool.members()?.is_degraded());
        let mut during = self.legal();
        during.extend(prediction.steps);
        during.extend(prediction.outcome.as_ref().map(Legal::from));
        let (result, has_struck) = self.with_a_failure(|pool| operation.run(pool))?;
        self.model = match (result, &prediction.outcome) {
            (Ok(()), Some(outcome)) => identify(&self.pool, &[outcome.into()])?,
            (Ok(()), None) => return Err(format!("{operation:?} should have been refused").into()),
            (
                Err(
                    error @ (Error::Damaged(_)
                    | Error::Aborted
                    | Error::Device { .. }
                    | Error::Faulted { .. }
                    | Error::GroupsLost { .. }),
                ),
                _,
            ) => {
                return Err(format!("{operation:?} failed: {error:?}; a call failed: {has_struck}").into());
            }
            (Err(_), _) => identify(&self.pool, &during)?,
        };
        self.crash(&during)
    }

    /// Runs something, now and then with a call failing on a member that the pool can do without.
    fn with_a_failure<T>(&mut self, run: impl FnOnce(&Pool) -> T) -> Verdict<(T, bool)> {
        let (call, calls) = [(Call::Read, 80), (Call::Write, 16), (Call::Flush, 3)][self.rng.usize(..3)];
        let failure = Failure { call, after: self.rng.u32(..calls) };
        let is_due = self.rng.u32(..2) == 0 && self.leeway()? > 0;
        let victim = self.rng.choice(&self.here).filter(|_| is_due).copied();
        victim.iter().for_each(|number| trace(format_args!("    {number} is to meet {failure:?}")));
        let disk = victim.map(|number| self.shelf.disk(number));
        disk.iter().for_each(|disk| disk.state().failure = Some(failure));
        let outcome = run(&self.pool);
        let has_struck = disk.is_some_and(|disk| disk.state().failure.take().is_none());
        self.tally.failed_calls += u64::from(has_struck);
        Ok((outcome, has_struck))
    }

    /// Runs something in a new process that must leave the files as they are.
    fn perform(&mut self, run: impl FnOnce(&mut Self) -> Verdict<()>) -> Verdict<()> {
        self.reopen()?;
        run(self)?;
        identify(&self.pool, &[Legal::from(&self.model)])?;
        self.crash(&self.legal())
    }

    fn scrub(&mut self) -> Verdict<()> {
        trace(format_args!("scrub"));
        self.perform(|array| {
            let scrub = || array.pool.scrub(&ScrubOptions::default(), &Progress::default());
            let (first, second) = (scrub()?, scrub()?);
            if first.has_damage() || second.has_damage() || second.repaired_bytes > 0 {
                return Err(format!("a scrub left {first:?}, and then {second:?}").into());
            }
            array.tally.repaired_bytes += first.repaired_bytes;
            // Crashes during the scrub are judged with the damage that they may still have.
            array.judge_crashes(&array.legal())?;
            array.rotten.retain(|number| array.away.contains(number));
            Ok(())
        })
    }

    fn resilver(&mut self) -> Verdict<()> {
        trace(format_args!("resilver"));
        self.perform(|array| match array.with_a_failure(|pool| pool.resilver(&Progress::default()))? {
            (Ok(report), _) if report.lost_blocks == 0 => {
                array.tally.resilvered_members += report.resilvered.len() as u64;
                array.tally.replaced_members += report.replaced.len() as u64;
                Ok(())
            }
            (Err(Error::Device { .. }), true) => Ok(()),
            (outcome, _) => Err(format!("a resilver ended in {outcome:?}").into()),
        })
    }

    fn change_members(&mut self, member: &MemberStatus) -> Verdict<()> {
        let (guid, members) = (Guid(member.guid.to_le_bytes()), self.pool.members()?);
        let is_mirror = self.pool.store.vdev.groups()[member.group].parity() == 0;
        let purpose = match self.rng.u32(..3) {
            0 if self.leeway()? > 0 => None,
            1 if is_mirror && members.members.len() < 4 => Some(Purpose::Attach),
            _ => Some(Purpose::Replace),
        };
        trace(format_args!("{purpose:?} {:?}", member.path));
        self.perform(|array| {
            let outcome = match purpose {
                None => array.pool.remove_member(guid),
                Some(purpose) => {
                    let number = array.shelf.add();
                    let added =
                        array.pool.add_member(purpose, guid, array.shelf.devices([number]).remove(0), false);
                    added.inspect(|()| array.here.extend([number]))
                }
            };
            match outcome {
                Ok(()) | Err(Error::InvalidMember { .. }) => Ok(()),
                Err(error) => Err(format!("{purpose:?} failed: {error:?}").into()),
            }
        })
    }

    /// Judges a crash at `point`. Members that were away may be back, and as many others gone as can be.
    fn judge(&mut self, point: &[CrashPoint], legal: &[Legal]) -> Verdict<(Vec<Image>, BTreeSet<usize>)> {
        self.tally.crash_states += 1;
        let images: Vec<_> = point.iter().map(|disk| disk.crash(&mut self.rng)).collect();
        let shelf = Shelf::new(images.clone());
        let mut here = self.here.clone();
        here.extend(self.away.iter().filter(|_| self.rng.bool()));
        here.retain(|&number| shelf.is_labelled(number));
        let pool = open(&shelf, here.clone())?;
        identify(&pool, legal)?;

        let (mut fewer, mut sources) = (here.clone(), online(&pool)?);
        self.rng.shuffle(&mut sources);
        let spare = pool.members()?.spare.unwrap_or(0) as usize;
        sources.truncate(spare.saturating_sub(self.rotten.len()));
        fewer.retain(|number| !sources.contains(number));
        match open(&Shelf::new(images.clone()), fewer.clone()) {
            // The root that made a member current may have reached only those that are now gone.
            Err(Error::Faulted { .. } | Error::GroupsLost { .. })
                if pool.store.view()?.root_status != RootStatus::Confirmed =>
            {
                Ok((images, here))
            }
            pool => {
                identify(&pool?, legal).map_err(|error| format!("with only {fewer:?}, {error}"))?;
                Ok((images, if self.rotten.is_empty() && self.rng.bool() { fewer } else { here }))
            }
        }
    }

    /// Judges some crashes during the last step, and one after it. Returns one of the former.
    fn judge_crashes(&mut self, during: &[Legal]) -> Verdict<Option<(Vec<Image>, BTreeSet<usize>)>> {
        let (points, mut last) = (self.shelf.take_points(), None);
        for _ in 0..points.len().min(2) {
            let point = &points[self.rng.usize(..points.len())];
            last = Some(self.judge(point, during).map_err(|error| format!("after a crash, {error}"))?);
        }
        Ok(last)
    }

    fn crash(&mut self, during: &[Legal]) -> Verdict<()> {
        let crashed = self.judge_crashes(during)?;
        self.limbo.clear();
        self.judge(&self.shelf.now(), &self.legal()).map_err(|error| format!("once it was over, {error}"))?;
        let Some((images, here)) = crashed.filter(|_| self.rng.u32(..5) == 0) else { return Ok(()) };
        trace(format_args!("    the power fails, and {here:?} are left"));
        let shelf = Shelf::new(images);
        let all = self.here.union(&self.away).copied().filter(|&number| shelf.is_labelled(number));
        self.away = all.filter(|number| !here.contains(number)).collect();
        (self.shelf, self.here, self.limbo) = (shelf, here, during.into());
        self.reopen()?;
        // Members that are away have been marked by now, so their roots no longer count.
        self.shelf.take_points();
        self.limbo.clear();
        Ok(())
    }
}

fn trace(event: std::fmt::Arguments<'_>) {
    if number_from_env("CENOTE_SIM_SEED").is_some() {
        println!("{event}");
    }
}

#[test]
fn losing_and_damaging_members_within_the_redundancy_loses_nothing() {
    let mut tally = Tally::default();
    for seed in seeds(number_from_env("CENOTE_SIM_MEMBER_SEEDS").unwrap_or(24)) {
        run_seed("sim::members", seed, || {
            let mut array = Array::new(seed, &mut tally)?;
            (0..STEPS).try_for_each(|_| array.step())
        });
    }
    println!("{tally:?}");
    let Tally {
        degraded_operations, failed_calls, repaired_bytes, resilvered_members, replaced_members, ..
    } = tally;
    let reached = [degraded_operations, failed_calls, repaired_bytes, resilvered_members, replaced_members];
    assert!(number_from_env("CENOTE_SIM_SEED").is_some() || !reached.contains(&0), "{tally:?}");
}

#[test]
fn each_of_several_groups_bears_its_own_losses() {
    let mut tally = Tally::default();
    for seed in seeds(number_from_env("CENOTE_SIM_MEMBER_SEEDS").unwrap_or(24) / 3) {
        run_seed("sim::members", seed, || {
            let mut array = Array::new(seed, &mut tally)?;
            (0..STEPS).try_for_each(|_| array.step_among_groups())
        });
    }
    println!("{tally:?}");
    let reached = [tally.added_groups, tally.offline_members, tally.repaired_bytes, tally.resilvered_members];
    assert!(number_from_env("CENOTE_SIM_SEED").is_some() || !reached.contains(&0), "{tally:?}");
}
