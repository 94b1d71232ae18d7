//! Random operations on a pool in a bucket, amid crashes, outages, lost caches and a rival writer.
//!
//! Whatever befalls it, the bucket must hold the pool as it was after some operation, no earlier than the last that succeeded.

use std::sync::{Arc, mpsc};

use fastrand::Rng;

use super::machine::{Machine, Mishap, Site};
use crate::sim::Verdict;
use crate::sim::crash::identify;
use crate::sim::model::{Legal, Model, Object, ROOT};
use crate::sim::operation::{Operation, Scale};
use crate::sim::tests::{number_from_env, run_seed, seeds};
use crate::{Error, Pool};

const STEPS: usize = 30;

/// How often each thing has happened.
#[derive(Debug, Default)]
struct Tally {
    power_cuts: u64,
    kills: u64,
    outages: u64,
    takeovers: u64,
    lost_caches: u64,
    late_heads: u64,
}

struct Run<'a> {
    rng: Rng,
    scale: Scale,
    owner: Machine,
    /// `None` only between two handles.
    pool: Option<Pool>,
    rival: Machine,
    /// The rival's handle from when it was the owner.
    deposed: Option<Pool>,
    follower: Pool,
    model: Model,
    /// The last state that was acknowledged, and all that failed operations may have made since.
    legal: Vec<Legal>,
    tally: &'a mut Tally,
}

/// Once all is quiet, the bucket must hold no object that its head does not reach, and little that is dead.
pub(super) fn check_nothing_leaks(site: &Site, pool: &Pool) -> Verdict<()> {
    /// The labels, the ring and the space map, which `allocated` leaves out.
    const FIXED_BYTES: u64 = 640 << 10;
    site.service.lock().fault_percent = 0;
    site.service.lock().deliver(100);
    pool.trim()?;
    let (stored, allocated) =
        (pool.bucket_status()?.ok_or("no bucket")?.stored_bytes, pool.status()?.allocated);
    let found = site.service.lock().segment_bytes();
    if found != stored || stored > (allocated + FIXED_BYTES) * 8 / 7 {
        return Err(format!("segments have {found} bytes, the map {stored}, and the pool {allocated}").into());
    }
    Ok(())
}

impl<'a> Run<'a> {
    fn new(seed: u64, tally: &'a mut Tally) -> Verdict<Self> {
        let mut rng = Rng::with_seed(seed);
        let (cache_bytes, is_keyed) = ([256 << 10, 1 << 20, 64 << 20][rng.usize(..3)], rng.bool());
        let site = Site::new(&mut rng, cache_bytes, is_keyed);
        let owner = Machine::new(&site, "first");
        let model = Model { objects: [(ROOT.into(), Object::default())].into(), snapshots: Vec::new() };
        Ok(Self {
            scale: Scale {
                datasets: 3,
                snapshots: 3,
                file_bytes: [14_000, 300_000][rng.usize(..2)],
                edits: 4,
            },
            pool: Some(owner.create()?),
            rival: Machine::new(&site, "second"),
            deposed: None,
            follower: Machine::new(&site, "follower").import(|it| it.read_only = true)?,
            legal: vec![(&model).into()],
            rng,
            owner,
            model,
            tally,
        })
    }

    fn pool(&self) -> &Pool {
        self.pool.as_ref().expect("the pool is open")
    }

    /// Closes the owner's handle, opens another, and finds which of the legal states that shows.
    fn reopen(&mut self, open: impl FnOnce(&mut Machine) -> crate::Result<Pool>) -> Verdict<()> {
        self.pool = None;
        self.pool = Some(open(&mut self.owner)?);
        self.model = identify(self.pool(), &self.legal)?;
        Ok(())
    }

    /// The rival takes the pool by force, and deletes all that it can, while the owner stands still.
    fn takeover(&mut self) -> (Mishap, mpsc::Receiver<crate::Result<Pool>>) {
        self.deposed = None;
        let (rival, (sender, taken)) = (self.rival.clone(), mpsc::channel());
        let take = move || rival.import(|it| it.force = true).and_then(|pool| pool.trim().map(|()| pool));
        (Mishap::Stall(Box::new(move || drop(sender.send(take())))), taken)
    }

    fn operate(&mut self) -> Verdict<()> {
        let pool = self.pool.as_ref().expect("the pool is open");
        let operation = Operation::any(&mut self.rng, pool, &self.model, &self.scale);
        let (luck, most, mut taken) = (self.rng.u32(..10), 8 << self.rng.u32(..4), None);
        let mishap = match luck {
            0 | 1 => Some(Mishap::PowerCut(self.rng.fork())),
            2 => Some(Mishap::Kill),
            3 | 4 => Some(Mishap::Outage),
            5 => Some(self.takeover()).map(|(stall, pool)| (stall, taken = Some(pool)).0),
            _ => None,
        };
        let is_expected = mishap
            .map(|it| self.owner.expect(it, self.rng.u32(..if luck < 3 { 2 * most } else { most / 2 })));
        let (prediction, result) = (self.model.predict(&operation), operation.run(self.pool()));
        let has_struck = self.owner.call_off() && is_expected.is_some();
        if number_from_env("CENOTE_SIM_SEED").is_some() {
            println!("{operation:.200?}\n    {result:?}, mishap {luck}, struck: {has_struck}");
        }
        let mut in_flight = vec![Legal::from(&self.model)];
        in_flight.extend(prediction.steps);
        in_flight.extend(prediction.outcome.as_ref().map(Legal::from));
        match (&result, &prediction.outcome) {
            (Ok(()), Some(outcome)) => {
                in_flight = vec![outcome.into()];
                self.legal.clear();
            }
            (Ok(()), None) => return Err(format!("{operation:?} should have been refused").into()),
            (Err(error), outcome)
                if !has_struck && !operation.may_be_refused(self.pool(), error, outcome.is_some())? =>
            {
                if !matches!(error, Error::QuotaExceeded { .. }) {
                    return Err(format!("{operation:?} failed: {error:?}").into());
                }
            }
            (Err(_), _) => {}
        }
        self.legal.extend(in_flight.clone());
        if !has_struck {
            self.model = identify(self.pool(), &in_flight)?;
            return Ok(());
        }
        let Tally { power_cuts, kills, outages, takeovers, .. } = &mut *self.tally;
        *[power_cuts, kills, outages, takeovers][[0, 0, 1, 2, 2, 3][luck as usize]] += 1;
        if let Some(taken) = taken {
            std::mem::swap(&mut self.owner, &mut self.rival);
            self.deposed = self.pool.take();
            return self.reopen(|_| taken.recv().expect("the rival has run"));
        }
        self.reopen(|machine| {
            machine.recover();
            machine.open_pool()
        })?;
        // What was in the cache before the operation has outlived the mishap, published or not.
        identify(self.pool(), &in_flight).map(drop)
    }

    fn step(&mut self) -> Verdict<()> {
        let site: Arc<Site> = self.owner.site.clone();
        site.service.lock().deliver(self.rng.u32(..50));
        let luck = self.rng.u32(..20);
        if number_from_env("CENOTE_SIM_SEED").is_some() {
            println!("between operations: {luck}");
        }
        match luck {
            0 | 1 => {
                self.tally.lost_caches += 1;
                self.reopen(|machine| {
                    machine.delete_cache();
                    machine.open_pool()
                })?;
            }
            2 => {
                self.pool().sync()?;
                self.legal = vec![(&self.model).into()];
                self.owner.damage_cache(&mut self.rng, 4);
                self.reopen(|machine| machine.open_pool())?;
            }
            3 => {
                self.pool.take().expect("the pool is open").release_bucket()?;
                (self.legal, self.deposed) = (vec![(&self.model).into()], None);
                std::mem::swap(&mut self.owner, &mut self.rival);
                // A deposed owner's unpublished changes are dropped only by force.
                self.reopen(|machine| {
                    machine.import(|_| {}).or_else(|_| machine.import(|it| it.force = true))
                })?;
            }
            4 => self.pool().trim()?,
            5..8 => {
                let stranger = Machine::new(&site, "stranger").import(|it| it.read_only = true)?;
                identify(&stranger, &self.legal).map_err(|error| format!("on a new host, {error}"))?;
            }
            8..12 => {
                let bucket = self.follower.store.vdev.bucket().ok_or("no bucket")?;
                let percent = std::mem::take(&mut site.service.lock().fault_percent);
                bucket.poll(true)?;
                site.service.lock().fault_percent = percent;
                identify(&self.follower, &self.legal).map_err(|error| format!("on the follower, {error}"))?;
            }
            12..16 if let Some(deposed) = &self.deposed => {
                let taken = deposed.snapshot(&[format!("{ROOT}@deposed").parse()?], false, &[]);
                if taken.is_ok() {
                    return Err("a host that has lost the pool has written it".into());
                }
            }
            _ => {}
        }
        self.operate()
    }
}

fn simulate(seed: u64, tally: &mut Tally) -> Verdict<()> {
    let mut run = Run::new(seed, tally)?;
    (0..STEPS).try_for_each(|_| run.step())?;
    run.deposed = None;
    let site = run.owner.site.clone();
    check_nothing_leaks(&site, run.pool())?;
    identify(&Machine::new(&site, "stranger").import(|it| it.force = true)?, &[(&run.model).into()])?;
    run.tally.late_heads += site.service.lock().late_heads;
    Ok(())
}

#[test]
fn a_bucket_keeps_every_change_that_was_acknowledged() {
    let mut tally = Tally::default();
    for seed in seeds(number_from_env("CENOTE_SIM_BUCKETS").unwrap_or(24)) {
        run_seed("sim::bucket::run", seed, || simulate(seed, &mut tally));
    }
    println!("{tally:?}");
    let Tally { power_cuts, kills, outages, takeovers, lost_caches, late_heads } = tally;
    let is_replay = number_from_env("CENOTE_SIM_SEED").is_some();
    assert!(is_replay || ![power_cuts, kills, outages, takeovers, lost_caches, late_heads].contains(&0));
}
