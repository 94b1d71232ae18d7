//! The simulator's runs, and the proof that it notices a broken store.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::Verdict;
use super::disk::{Call, Failure};
use super::world::{Seeded, Tally, World};
use crate::format::UNIT;
use crate::format::geometry::root_offsets;
#[cfg(test)]
use crate::space::REUSES_EARLY;

const STEPS: usize = 40;

pub(super) fn number_from_env(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

/// Runs one seed. If it fails, says how to run `test` on that seed alone.
pub(super) fn run_seed<T>(test: &str, seed: u64, run: impl FnOnce() -> Verdict<T>) -> T {
    let _seeded = Seeded::new(seed);
    let cause = match catch_unwind(AssertUnwindSafe(run)) {
        Ok(Ok(value)) => return value,
        Ok(Err(error)) => error.to_string(),
        Err(_) => "a panic".into(),
    };
    panic!("{cause}\nreplay: CENOTE_SIM_SEED={seed} cargo test -p cenote-store --lib {test} -- --nocapture");
}

/// `0..count`, or the one seed that is being replayed.
pub(super) fn seeds(count: u64) -> std::ops::RangeInclusive<u64> {
    number_from_env("CENOTE_SIM_SEED").map_or(0..=count - 1, |seed| seed..=seed)
}

fn simulate(seed: u64, prepare: impl FnOnce(&mut World)) -> Verdict<World> {
    let mut world = World::new(seed)?;
    prepare(&mut world);
    (0..STEPS).try_for_each(|_| world.step())?;
    Ok(world)
}

#[test]
fn every_crash_leaves_a_legal_state() {
    const TEST: &str = "sim::tests::every_crash";
    if let Some(seed) = number_from_env("CENOTE_SIM_SEED") {
        return drop(run_seed(TEST, seed, || simulate(seed, |world| world.is_verbose = true)));
    }
    let wanted = number_from_env("CENOTE_SIM_STATES").unwrap_or(0);
    let (mut total, mut seed) = (Tally::default(), number_from_env("CENOTE_SIM_FIRST_SEED").unwrap_or(0));
    while total.crash_states < wanted || total.examined_states < 10_000 {
        let tally = run_seed(TEST, seed, || simulate(seed, |_| {})).tally;
        assert!(tally.crash_states >= STEPS as u64, "seed {seed} hardly crashed: {tally:?}");
        total.crash_states += tally.crash_states;
        total.examined_states += tally.examined_states;
        total.operations += tally.operations;
        total.injected_failures += tally.injected_failures;
        total.out_of_space += tally.out_of_space;
        total.sharing += tally.sharing;
        println!("after seed {seed}: {total:?}");
        seed += 1;
    }
    assert!(
        total.crash_states >= total.examined_states
            && total.injected_failures > 0
            && total.out_of_space > 0
            && total.sharing > 0,
        "{total:?}"
    );
}

#[test]
fn failing_any_write_or_flush_leaves_the_old_or_the_new_state() {
    for seed in seeds(3) {
        let failures = run_seed("sim::tests::failing_any", seed, || {
            let (mut world, mut failures) = (World::new(seed)?, 0);
            world.crashes_per_flush = 1;
            for _ in 0..10 {
                let operation = world.random_operation();
                for call in [Call::Write, Call::Flush] {
                    for after in 0.. {
                        let mut fork = world.fork()?;
                        fork.perform(&operation, Some(Failure { call, after }), false)?;
                        if fork.tally.injected_failures == 0 {
                            break;
                        }
                        // The next writer builds on whatever the failure left in the cache.
                        let next = fork.random_operation();
                        fork.perform(&next, None, false)?;
                        failures += 1;
                    }
                }
                world.perform(&operation, None, false)?;
            }
            Ok(failures)
        });
        assert!(failures > 30, "seed {seed} had only {failures} calls to fail");
    }
}

#[test]
fn a_seed_replays_to_the_byte() {
    let run = || {
        let world =
            run_seed("sim::tests::a_seed_replays", 1, || simulate(1, |world| world.crashes_per_flush = 1));
        let image = world.disk.state().cache.clone();
        (world.tally, (0..image.length_units).map(|at| crc32fast::hash(image.unit(at))).collect::<Vec<_>>())
    };
    assert_eq!(run(), run());
}

#[test]
fn a_torn_root_cannot_come_back_once_a_writer_has_passed_it() -> Verdict<()> {
    let world = World::new(0)?;
    world.pool.snapshot(&["tank@torn".parse()?], false, &[])?;
    let offsets = root_offsets(world.pool.store.view()?.root.generation);
    let set_last_byte = |byte| {
        let cache = &mut world.disk.state().cache;
        for offset in offsets {
            let mut unit = *cache.unit(offset / UNIT as u64);
            unit[UNIT - 1] = byte;
            cache.overwrite(&[offset], &unit);
        }
    };
    set_last_byte(1);
    drop(world.pool.write(world.pool.name())?);
    // The next root's write gets only its last sector to the disk.
    set_last_byte(0);
    assert!(!world.pool.exists(&"tank@torn".parse()?)?);
    Ok(())
}

/// What the first of a few seeds has to say about a sabotaged store.
fn complaint(sabotage: impl Fn(&mut World)) -> String {
    let run = |seed| {
        let _seeded = Seeded::new(seed);
        let prepare = |world: &mut World| {
            world.crashes_per_flush = 8;
            sabotage(world);
        };
        simulate(seed, prepare).err()
    };
    (0..3).find_map(run).map(|error| error.to_string()).unwrap_or_default()
}

#[test]
fn skipping_the_flush_before_a_root_is_caught() {
    let complaint = complaint(|world| world.disk.state().skips_flush_before_root = true);
    assert!(complaint.contains("after a crash"), "{complaint:?}");
}

#[test]
fn reusing_a_freed_block_early_is_caught() {
    let complaint = complaint(|_| REUSES_EARLY.set(true));
    REUSES_EARLY.set(false);
    assert!(complaint.contains("Checksum") || complaint.contains("checksum"), "{complaint:?}");
}
