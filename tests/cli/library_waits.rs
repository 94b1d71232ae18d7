//! Calling the pool while a `Writer` is open works or fails, and never deadlocks.

use std::io::{Cursor, Read, Write};
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use cenote_store::Condition::{BeingWritten, WouldDeadlock};
use cenote_store::{Condition, DestroyOptions, Pool, Progress, Result, Selection, SnapshotSelector};

use crate::support::Sandbox;

/// Only there so that a hang ends as a failure.
const WATCHDOG: Duration = Duration::from_secs(240);

/// What a call does beside a writer of `tank/a`.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reads,
    Changes,
    /// It is refused, once it has the right to write.
    Fails(Condition),
}
use Kind::{Changes, Fails, Reads};

type Call = fn(&Pool, &Path) -> Result<()>;

fn stream(pool: &Pool) -> Result<Vec<u8>> {
    let mut stream = Vec::new();
    pool.send(&"tank/a@1".parse()?, &Default::default())?.write_to(&mut stream, &Progress::default())?;
    Ok(stream)
}

fn mount(pool: &Pool, directory: &Path, name: &str) -> Result<()> {
    let mount = pool.mount(&name.parse()?, directory, &Default::default())?;
    pool.unmount(&name.parse()?).and_then(|()| mount.serve())
}

#[rustfmt::skip]
const CALLS: &[(&str, Kind, Call)] = &[
    ("read", Reads, |pool, _| pool.read(&"tank/a".parse()?)?.metadata("/old").map(drop)),
    ("list", Reads, |pool, _| pool.list(&["tank/a".parse()?], &Selection::default(), |_| Ok(()))),
    ("send", Reads, |pool, _| stream(pool).map(drop)),
    ("diff", Reads, |pool, _| pool.diff(&"tank/a@1".parse()?, &"tank/a".parse()?, |_| Ok(()))),
    ("status", Reads, |pool, _| pool.status().and(pool.health()).and(pool.history()).map(drop)),
    ("second writer", Fails(WouldDeadlock), |pool, _| pool.write(&"tank/a".parse()?).map(drop)),
    ("other writer", Changes, |pool, _| pool.write(pool.name()).and_then(|mut it| it.create_dir("/d").and(it.commit()))),
    ("volume", Changes, |pool, _| pool.open_volume(&"tank/disk".parse()?).and_then(|it| it.write_at(b"x", 0).and(it.close()))),
    ("create", Changes, |pool, _| pool.create_dataset(&"tank/a/kid".parse()?, &Default::default(), None).map(drop)),
    ("snapshot", Changes, |pool, _| pool.snapshot(&["tank/a@2".parse()?], false, &[])),
    ("set", Changes, |pool, _| pool.set(&"tank/a".parse()?, &["compression=zstd".parse()?, "quota=1G".parse()?])),
    ("clone", Changes, |pool, _| pool.clone_snapshot(&"tank/a@1".parse()?, &"tank/c".parse()?, &Default::default())),
    ("destroy", Fails(BeingWritten), |pool, _| {
        let mut options = DestroyOptions::default();
        options.recursive = true;
        pool.destroy_dataset(&"tank/a".parse()?, &options).map(drop)
    }),
    ("destroy another", Changes, |pool, _| pool.destroy_dataset(&"tank/disk".parse()?, &Default::default()).map(drop)),
    ("destroy snapshot", Changes, |pool, _| {
        pool.destroy_snapshots(&"tank/a".parse()?, &[SnapshotSelector::One("1".into())], &Default::default()).map(drop)
    }),
    ("rollback", Fails(BeingWritten), |pool, _| pool.rollback(&"tank/a@1".parse()?, &Default::default())),
    ("receive", Changes, |pool, _| {
        pool.receive(&"tank/r".parse()?, &Default::default(), Cursor::new(stream(pool)?), &Progress::default(), |_| {})
    }),
    ("scrub", Changes, |pool, _| pool.scrub(&Default::default(), &Progress::default()).map(drop)),
    ("trim", Changes, |pool, _| pool.sync().and_then(|()| pool.trim())),
    ("set size", Changes, |pool, _| pool.set_size(Some(1 << 30))),
    ("mount", Changes, |pool, directory| mount(pool, directory, "tank/a")),
    ("mount another", Changes, |pool, directory| mount(pool, directory, "tank")),
];

#[derive(Clone, Copy, Debug)]
struct Case {
    is_served: bool,
    has_own_handle: bool,
    has_own_thread: bool,
}

fn try_call(case: Case, kind: Kind, call: Call) -> Result<(), Box<dyn std::error::Error>> {
    let sandbox = Sandbox::new();
    let (path, directory, name) = (sandbox.path("tank.pool"), sandbox.path("m"), "tank/a".parse()?);
    std::fs::create_dir(&directory)?;
    let pool = Pool::create(&path, &"tank".parse()?, &Default::default(), None)?;
    let mut options = cenote_store::DatasetOptions::default();
    pool.create_dataset(&name, &options, None)?;
    options.settings.push("volsize=1M".parse()?);
    pool.create_dataset(&"tank/disk".parse()?, &options, None)?;
    let mut writer = pool.write(&name)?;
    writer.create("/old")?.write_all(b"old")?;
    writer.commit()?;
    pool.snapshot(&["tank/a@1".parse()?], false, &[])?;
    let server = case.is_served.then(|| Pool::open(&path)?.serve(None)).transpose()?;

    let mut writer = pool.write(&name)?;
    writer.create("/new")?.write_all(&[7; 200_000])?;
    let second = Pool::open(&path)?;
    let call = || call(if case.has_own_handle { &second } else { &pool }, &directory);
    let outcome =
        if case.has_own_thread { thread::scope(|scope| scope.spawn(call).join().unwrap()) } else { call() };
    writer.commit()?;
    let mut new = Vec::new();
    second.read(&name.into())?.open("/new")?.read_to_end(&mut new)?;
    server.into_iter().for_each(|server| server.finish());

    let expected = match kind {
        Reads => None,
        _ if case.has_own_handle && !case.is_served => Some(WouldDeadlock),
        Changes => None,
        Fails(condition) => Some(condition),
    };
    match outcome {
        _ if new != [7; 200_000] => Err("the writer's file is wrong".into()),
        Ok(()) if expected.is_none() => Ok(()),
        Err(error) if expected.is_some() && error.condition() == expected => Ok(()),
        outcome => Err(format!("expected {expected:?}, and found {outcome:?}").into()),
    }
}

/// Each case has a pool and a thread, since some take half a minute to give up.
fn try_all(is_served: bool, has_own_handle: bool) {
    let has_fuse = Sandbox::with_mount().is_some();
    let mut running = Vec::new();
    for &(name, kind, call) in CALLS.iter().filter(|(name, ..)| has_fuse || !name.starts_with("mount")) {
        for has_own_thread in [false, true] {
            let (case, (sender, outcome)) =
                (Case { is_served, has_own_handle, has_own_thread }, mpsc::channel());
            thread::spawn(move || sender.send(try_call(case, kind, call).map_err(|error| error.to_string())));
            running.push((name, case, outcome));
        }
    }
    let outcomes =
        running.into_iter().map(|(name, case, outcome)| (name, case, outcome.recv_timeout(WATCHDOG)));
    let faults: Vec<_> =
        outcomes.filter(|(.., outcome)| *outcome != Ok(Ok(()))).map(|it| format!("{it:?}")).collect();
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn calls_through_the_writers_handle() {
    try_all(false, false);
}

#[test]
fn calls_through_a_second_handle() {
    try_all(false, true);
}

#[test]
fn calls_through_the_writers_handle_and_a_server() {
    try_all(true, false);
}

#[test]
fn calls_through_a_second_handle_and_a_server() {
    try_all(true, true);
}

fn watched(work: impl FnOnce() + Send + 'static) {
    let (sender, has_ended) = mpsc::channel();
    thread::spawn(move || {
        work();
        sender.send(())
    });
    has_ended.recv_timeout(WATCHDOG).unwrap();
}

#[test]
fn a_second_writer_waits_for_as_long_as_the_first_is_in_use() {
    watched(|| {
        let sandbox = Sandbox::with_pool();
        let pool = Pool::open(sandbox.path("tank.pool")).unwrap();
        let mut first = pool.write(pool.name()).unwrap();
        thread::scope(|scope| {
            let second = scope.spawn(|| pool.write(pool.name())?.read_dir("/").map(|all| all.len()));
            for number in 0..70 {
                first.create_dir(format!("/{number}")).unwrap();
                thread::sleep(Duration::from_millis(100));
            }
            first.commit().unwrap();
            assert_eq!(second.join().unwrap().unwrap(), 70);
        });
    });
}

#[test]
fn a_mount_that_has_ended_does_not_wait_for_a_writer_that_keeps_its_server() {
    watched(|| {
        let Some(sandbox) = Sandbox::with_mount() else { return };
        sandbox.run("cenote unmount m");
        let (pool, name) = (Pool::open(sandbox.path("tank.pool")).unwrap(), "tank/plain".parse().unwrap());
        let mount = pool.mount(&name, sandbox.path("m"), &Default::default()).unwrap();
        let mut writer = pool.write(pool.name()).unwrap();
        writer.create_dir("/d").unwrap();
        pool.unmount(&name).and_then(|()| mount.serve()).unwrap();
        writer.commit().unwrap();
    });
}
