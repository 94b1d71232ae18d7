//! The faults that other file systems on object storage have had, each provoked on purpose.

use std::io::Write;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use fastrand::Rng;

use super::machine::{Machine, Mishap, Site};
use super::run::check_nothing_leaks;
use crate::sim::Verdict;
use crate::sim::model::ROOT;
use crate::sim::mount::{Seen, check, read_files};
use crate::sim::rig::noise;
use crate::{Pool, Result};

pub(super) fn store(pool: &Pool, name: &str, bytes: &[u8]) -> Result<()> {
    let mut writer = pool.write(&ROOT.parse()?)?;
    let mut file = writer.create(name)?;
    file.write_all(bytes).and_then(|()| file.flush()).map_err(crate::Error::host)?;
    drop(file);
    writer.commit()
}

/// A new pool, on a server that answers every request.
pub(super) fn begin(rng: &mut Rng, cache_bytes: u64, is_keyed: bool) -> Verdict<(Arc<Site>, Machine, Pool)> {
    let site = Site::new(rng, cache_bytes, is_keyed);
    site.service.lock().fault_percent = 0;
    let machine = Machine::new(&site, "first");
    let pool = machine.create()?;
    Ok((site, machine, pool))
}

pub(super) fn files_in_bucket(site: &Arc<Site>) -> Verdict<Seen> {
    read_files(&Machine::new(site, "stranger").import(|it| it.read_only = true)?, ROOT)
}

#[test]
fn steady_overwriting_keeps_the_bucket_small_and_every_live_byte() -> Verdict<()> {
    const FILES: usize = 128;
    const FILE_BYTES: usize = 64 << 10;
    let (rng, mut files) = (&mut Rng::with_seed(1), Seen::new());
    let (site, _, pool) = begin(rng, 2 << 20, false)?;
    for step in 0..FILES / 2 {
        // Each segment gets several files, which die at different times.
        let mut writer = pool.write(&ROOT.parse()?)?;
        for at in 0..8 {
            let name = (if step < FILES / 8 { 8 * step + at } else { rng.usize(..FILES) }).to_string();
            let bytes = files.entry(name.clone()).insert_entry(noise(rng, FILE_BYTES));
            writer.create(name)?.write_all(bytes.get())?;
        }
        writer.commit()?;
        let stored = site.service.lock().total_bytes();
        assert!(
            step < FILES / 8 || stored <= 2 * pool.status()?.allocated,
            "{stored} bytes after step {step}"
        );
    }
    assert!(files_in_bucket(&site)? == files);
    Ok(())
}

#[test]
fn a_round_that_is_under_way_at_a_commit_is_not_uploaded_again() -> Verdict<()> {
    const FILE_BYTES: usize = 36 << 20;
    let rng = &mut Rng::with_seed(5);
    let (site, machine, pool) = begin(rng, 1 << 30, false)?;
    pool.set(&ROOT.parse()?, &["recordsize=128K".parse()?])?;
    // The round stands still in its first upload, until the writer has committed and wants to unlock.
    let (store_of_pool, before) = (pool.store.clone(), pool.store.view()?.root.generation);
    let stall = move || {
        while store_of_pool.view().is_ok_and(|view| view.root.generation == before) {
            std::thread::sleep(Duration::from_millis(10));
        }
        std::thread::sleep(Duration::from_millis(200));
    };
    machine.expect(Mishap::Stall(Box::new(stall)), 0);
    store(&pool, "large", &noise(rng, FILE_BYTES))?;
    assert!(machine.call_off());
    let uploaded = site.service.lock().uploaded_bytes as usize;
    assert!((FILE_BYTES..FILE_BYTES + (2 << 20)).contains(&uploaded), "{uploaded} bytes were uploaded");
    Ok(())
}

#[test]
fn an_outage_holds_a_server_back_within_its_cache_and_then_passes() -> Verdict<()> {
    const CACHE_BYTES: u64 = 1 << 20;
    let rng = &mut Rng::with_seed(2);
    let (site, mut machine, pool) = begin(rng, CACHE_BYTES, false)?;
    let (bucket, bytes) =
        (pool.store.vdev.bucket().ok_or("no bucket")?, noise(rng, 10 * CACHE_BYTES as usize));
    let lock = pool.store.lock_file()?;
    bucket.set_serving(true);
    machine.suffer(Mishap::Outage);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| store(&pool, "file", &bytes));
        let is_held =
            || bucket.status().map(|it| it.trouble.is_some() && it.unpublished_bytes > CACHE_BYTES / 2);
        while !writer.is_finished() && !is_held()? {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::sleep(Duration::from_millis(100));
        let (status, has_ended) = (bucket.status(), writer.is_finished());
        machine.recover();
        assert!(!has_ended && status?.cached_bytes <= 2 * CACHE_BYTES);
        writer.join().expect("the writer does not panic")
    })?;
    let status = bucket.status()?;
    assert!(status.trouble.is_none() && status.cached_bytes <= 2 * CACHE_BYTES, "{status:?}");
    drop(lock);
    assert!(files_in_bucket(&site)?["file"] == bytes);
    Ok(())
}

#[test]
fn a_writer_that_is_killed_at_any_moment_leaks_nothing() -> Verdict<()> {
    let rng = &mut Rng::with_seed(3);
    let (site, mut machine, mut pool) = begin(rng, 64 << 20, false)?;
    for calls in (0..).step_by(3) {
        machine.expect(Mishap::Kill, calls);
        let _ = store(&pool, "file", &noise(rng, 100_000));
        if !machine.call_off() {
            break;
        }
        drop(pool);
        machine.recover();
        pool = machine.open_pool()?;
        // Nobody asks for a trim: the next change is enough. Retired pages count only in the status.
        store(&pool, "other", &[1])?;
        let stored = pool.bucket_status()?.ok_or("no bucket")?.stored_bytes;
        assert!(site.service.lock().segment_bytes() <= stored, "killed after {calls} calls");
    }
    check_nothing_leaks(&site, &pool)
}

/// Lets a rival take the pool and collect garbage while the writer stands still, before each of its requests and replies.
fn stall_at_every_request(ignores_conditions: bool) -> Verdict<()> {
    for calls in 0.. {
        let (site, machine, pool) = begin(&mut Rng::with_seed(4), 64 << 20, false)?;
        site.service.lock().ignores_conditions = ignores_conditions;
        let (rival, (sender, taken)) = (Machine::new(&site, "rival"), mpsc::channel());
        let take = move || {
            let pool = rival.import(|it| it.force = true)?;
            store(&pool, "rival", &[2]).and_then(|()| pool.trim()).map(|()| pool)
        };
        machine.expect(Mishap::Stall(Box::new(move || drop(sender.send(take())))), calls);
        let has_won = store(&pool, "sleeper", &[1]).is_ok();
        if !machine.call_off() {
            assert!(calls >= 6 && has_won);
            break;
        }
        let (rival, files) = (taken.recv()??, files_in_bucket(&site)?);
        if !files.contains_key("rival") || (has_won && !files.contains_key("sleeper")) {
            return Err(format!("a stall after {calls} calls has lost a file").into());
        }
        assert!(store(&pool, "late", &[3]).is_err() && machine.open_pool()?.fenced().is_some());
        store(&rival, "next", &[4])?;
        check(&rival)?;
    }
    Ok(())
}

#[test]
fn a_stalled_writer_never_wins_against_the_host_that_took_over() -> Verdict<()> {
    stall_at_every_request(false)
}

#[test]
fn that_rests_on_conditional_writes_so_a_server_without_them_is_refused() {
    assert!(stall_at_every_request(true).is_err());
    let site = Site::new(&mut Rng::with_seed(5), 1 << 20, false);
    site.service.lock().ignores_conditions = true;
    let error = Machine::new(&site, "first").create().err().expect("a refusal").to_string();
    assert!(error.contains("the server simulated ignores If-None-Match"), "{error}");
}
