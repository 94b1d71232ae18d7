//! Several actors on one engine: mounts, clients that stop or die, and long jobs, amid power cuts.
//!
//! All run on one thread, in an order that follows from the seed. A job lets the others take
//! steps wherever it holds no lock that they need.

mod history;
mod jobs;
mod stage;
mod steps;

use self::history::Owner;
use self::jobs::Jobs;
use self::stage::{NAMES, Shortage, Stage, Tally, trace};
use super::Verdict;
use super::mount::{check, has_orphans};
use super::rig::RECORD;
use super::tests::{number_from_env, run_seed, seeds};

const STEPS: usize = 100;

fn simulate(seed: u64, shortage: Shortage) -> Verdict<Tally> {
    let mut jobs = Jobs::new(Stage::new(seed, shortage)?);
    for _ in 0..STEPS {
        let choice = jobs.stage().rng.u32(..40);
        match choice {
            0 => fail_power(&mut jobs.stage())?,
            1..7 => jobs.run_any()?,
            _ => jobs.stage().step()?,
        }
    }
    for at in 0..NAMES.len() {
        while !jobs.stage().datasets[at].snapshots.is_empty() {
            jobs.destroy_oldest_snapshot(at)?;
        }
    }
    let mut stage = jobs.stage();
    goes_on_once_room_is_freed(&mut stage)?;
    ends_clean(&mut stage)?;
    Ok(std::mem::take(&mut stage.tally))
}

/// Cuts the power, most often while some datasets have writes in their logs.
fn fail_power(stage: &mut Stage) -> Verdict<()> {
    // The first `fsync` of a dataset may commit, to make its log.
    for at in (0..NAMES.len()).flat_map(|at| [at; 2]) {
        if stage.datasets[at].vfs.is_some() && stage.rng.u32(..4) > 0 {
            let offset = stage.rng.usize(..6 * RECORD);
            stage.write(at, &Owner::Mount.name(0), offset, 100)?;
            stage.sync(at)?;
        }
    }
    stage.compare_mounts()?;
    trace(format_args!("the power fails"));
    stage.reboot()
}

fn goes_on_once_room_is_freed(stage: &mut Stage) -> Verdict<()> {
    stage.rig.fill_host(None);
    stage.datasets.iter_mut().for_each(|dataset| dataset.writer = None);
    for at in 0..NAMES.len() {
        if stage.datasets[at].vfs.is_none() {
            stage.mount(at)?;
        }
        stage.compare_mounts()?;
        for name in stage.datasets[at].history.newest(Owner::Mount).clone().keys() {
            stage.remove(at, name)?;
        }
    }
    for (at, name) in NAMES.iter().enumerate() {
        if !stage.write(at, &Owner::Mount.name(0), 0, 2 * RECORD)? || !stage.sync(at)? {
            return Err(format!("{name} takes no write although room has been freed").into());
        }
    }
    Ok(())
}

/// Unmounting must leave no orphan and sound accounts, and every loss must be listed.
fn ends_clean(stage: &mut Stage) -> Verdict<()> {
    for at in 0..NAMES.len() {
        stage.unmount(at)?;
        // The orphans of a snapshot that it was rolled back to stay until it is opened with changes of its own.
        stage.mount(at).and_then(|()| stage.unmount(at))?;
    }
    let (pool, losses) = (&stage.rig.pool, stage.rig.pool.health()?.losses);
    for dataset in &stage.datasets {
        let is_listed = losses.iter().any(|loss| loss.dataset == dataset.name);
        if (dataset.has_lost && !is_listed) || (is_listed && stage.shortage != Shortage::Host) {
            return Err(format!(
                "{} has lost writes: {}, but the list is {losses:?}",
                dataset.name, dataset.has_lost
            )
            .into());
        } else if has_orphans(pool, &dataset.name)? {
            return Err(format!("{} is left with an orphan", dataset.name).into());
        }
    }
    check(pool)
}

/// Runs the seeds of one test, among which each of the `expected` events must happen.
fn run(test: &str, shortage: Shortage, expected: &[&str]) {
    let (mut total, seeds) = (Tally::new(), seeds(number_from_env("CENOTE_SIM_ACTOR_SEEDS").unwrap_or(12)));
    for seed in seeds.clone() {
        let tally = run_seed(test, seed, || simulate(seed, shortage));
        tally.into_iter().for_each(|(event, count)| *total.entry(event).or_default() += count);
    }
    println!("{total:?}");
    let missing: Vec<_> = expected.iter().filter(|event| !total.contains_key(*event)).collect();
    assert!(seeds.count() == 1 || missing.is_empty(), "no seed reached {missing:?}");
}

#[test]
fn mounts_clients_and_jobs_take_turns() {
    let jobs = ["import", "scrub", "send", "receive", "recrypt", "erase", "destroy", "snapshot"];
    let others = ["writer commits", "writer dies", "replaced under a mount", "replay"];
    run("sim::actors::mounts_clients", Shortage::None, &[&jobs[..], &others].concat());
}

#[test]
fn a_full_pool_or_quota_loses_no_write() {
    run("sim::actors::a_full_pool", Shortage::Pool, &["full", "over quota", "replay"]);
}

#[test]
fn a_full_host_loses_only_what_is_listed() {
    run("sim::actors::a_full_host", Shortage::Host, &["full", "loss", "replay"]);
}
