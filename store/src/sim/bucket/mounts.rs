//! A mount of a pool in a bucket: what `fsync` promises after a power cut, and after the loss of the whole host.

use fastrand::Rng;

use super::machine::{Machine, Mishap, Site};
use super::run::check_nothing_leaks;
use crate::engine::{Budget, Origin};
use crate::sim::Verdict;
use crate::sim::model::ROOT;
use crate::sim::mount::{check, create, mount, read_files, with_file};
use crate::sim::rig::{RECORD, noise};
use crate::sim::tests::{number_from_env, run_seed, seeds};
use crate::vfs::Vfs;
use crate::{Pool, Result};

const FILE: &str = "file";
const BOOTS: usize = 4;

/// A file's contents after each write, and the first of those that each kind of loss must leave.
#[derive(Default)]
struct History {
    states: Vec<Vec<u8>>,
    in_cache: usize,
    in_bucket: usize,
}

impl History {
    fn step(&mut self, pool: &Pool, vfs: &Vfs, rng: &mut Rng) -> Result<()> {
        let bucket = pool.store.vdev.bucket().expect("the pool is in a bucket");
        let newest = self.states.len() - 1;
        match rng.u32(..12) {
            0..3 => {
                vfs.handle.sync()?;
                self.in_cache = newest;
                if bucket.syncs_to_bucket() {
                    self.in_bucket = newest;
                }
            }
            3 => vfs.handle.commit()?,
            4 => bucket.publish().map(|()| self.in_bucket = self.in_cache)?,
            _ => {
                let (offset, length) = (rng.usize(..40 * RECORD), rng.usize(1..4 * RECORD));
                let (mut file, bytes) = (self.states[newest].clone(), noise(rng, length));
                file.resize(file.len().max(offset + length), 0);
                file[offset..][..length].copy_from_slice(&bytes);
                self.states.push(file);
                with_file(vfs, FILE, |node| vfs.write(node, offset as u64, &bytes, Origin::Cache, None))?;
            }
        }
        Ok(())
    }

    /// Which state a pool is in. It must be `first` or a later one.
    fn find(&self, pool: &Pool, first: usize) -> Verdict<usize> {
        let found = read_files(pool, ROOT)?.remove(FILE).ok_or("the file is gone")?;
        match self.states.iter().rposition(|state| *state == found) {
            Some(at) if at >= first => Ok(at),
            at => Err(format!("the file is in state {at:?}, and {first} was durable").into()),
        }
    }
}

/// Writes through a mount until the machine has crashed.
fn serve(machine: &Machine, history: &mut History, rng: &mut Rng) -> Verdict<()> {
    let pool = machine.open_pool()?;
    pool.engine.serve_within(Budget(128 << (10 + rng.u32(..4))));
    let (_lock, vfs) = (pool.store.lock_file()?, mount(&pool, &ROOT.parse()?)?);
    let mishap = if rng.u32(..4) == 0 { Mishap::Kill } else { Mishap::PowerCut(rng.fork()) };
    machine.expect(mishap, rng.u32(..400));
    loop {
        let before = (history.in_cache, history.in_bucket);
        let outcome = history.step(&pool, &vfs, rng);
        if machine.has_crashed() {
            (history.in_cache, history.in_bucket) = before;
            return Ok(());
        }
        outcome?;
    }
}

fn simulate(seed: u64) -> Verdict<()> {
    let rng = &mut Rng::with_seed(seed);
    let cache_bytes = [512 << 10, 64 << 20][rng.usize(..2)];
    let site = Site::new(rng, cache_bytes, false);
    let mut machine = Machine::new(&site, "first");
    let pool = machine.create()?;
    let vfs = mount(&pool, &ROOT.parse()?)?;
    create(&vfs, FILE).and_then(|_| vfs.handle.close())?;
    drop(vfs);
    pool.set_syncs_to_bucket(rng.bool())?;
    drop(pool);

    let mut history = History { states: vec![Vec::new()], ..History::default() };
    for _ in 0..BOOTS {
        serve(&machine, &mut history, rng)?;
        machine.recover();
        let stranger = Machine::new(&site, "stranger").import(|it| it.read_only = true)?;
        history.find(&stranger, history.in_bucket).map_err(|error| format!("in the bucket, {error}"))?;
        let (pool, first) = if rng.u32(..4) == 0 {
            machine = Machine::new(&site, "next");
            (machine.import(|it| it.force = true)?, history.in_bucket)
        } else {
            (machine.open_pool()?, history.in_cache)
        };
        let at = history.find(&pool, first)?;
        pool.sync()?;
        check(&pool)?;
        history = History { states: vec![history.states.swap_remove(at)], ..History::default() };
    }
    check_nothing_leaks(&site, &machine.open_pool()?)
}

#[test]
fn fsync_outlives_a_power_cut_and_if_asked_the_host() {
    for seed in seeds(number_from_env("CENOTE_SIM_BUCKETS").unwrap_or(24)) {
        run_seed("sim::bucket::mounts", seed, || simulate(seed));
    }
}
