//! A panic in the middle of a change must cost only its own dataset's uncommitted changes.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use fastrand::Rng;

use super::Verdict;
use super::disk::{Call, Failure};
use super::mount::{Seen, check, create, mount, read_files, read_mount};
use super::rig::{RECORD, Rig, noise, random_settings};
use super::tests::{run_seed, seeds};
use crate::engine::{Budget, Origin};
use crate::format::ids::Ino;
use crate::fs::DirEntry;
use crate::vfs::Vfs;
use crate::{Error, Progress, ScrubOptions};

/// Makes a file of noise, and adds it to `files`.
fn put(vfs: &Vfs, files: &mut Seen, name: &str, rng: &mut Rng) -> Verdict<()> {
    let bytes = noise(rng, 2 * RECORD);
    vfs.write(create(vfs, name)?, 0, &bytes, Origin::Program, None)?;
    files.insert(name.into(), bytes);
    Ok(())
}

/// The bits of `seed` choose what each dataset has in the shared transaction and in its log.
fn panic_in_a_change(seed: u64) -> Verdict<()> {
    let rng = &mut Rng::with_seed(seed);
    let (rig, mut files) = (Rig::new(rng, None)?, [Seen::new(), Seen::new()]);
    let open = |name: &str, rng: &mut Rng| -> Verdict<Vfs> {
        rig.create(name, random_settings(rng))?;
        Ok(mount(&rig.pool, &name.parse()?)?)
    };
    let (victim, other) = (open("tank/victim", rng)?, open("tank/other", rng)?);
    for name in ["committed", "logged"].iter().take(1 + (seed & 1) as usize) {
        put(&victim, &mut files[0], name, rng)?;
        victim.handle.sync()?;
    }
    put(&victim, &mut Seen::new(), "unsynced", rng)?;
    put(&other, &mut files[1], "before", rng)?;
    for (vfs, bit) in [(&victim, 2), (&other, 4)] {
        (seed & bit != 0).then(|| vfs.handle.store_records()).transpose()?;
    }

    // Without its other half, this leaves a file with no name that is not listed as an orphan.
    let name = DirEntry::new(Ino::ROOT, b"committed")?;
    let half = || {
        victim.handle.change::<()>(|state| {
            state.edit(|fs| fs.unlink(&name))?;
            resume_unwind(Box::new(()))
        })
    };
    assert!(catch_unwind(AssertUnwindSafe(half)).is_err());

    put(&other, &mut files[1], "after", rng)?;
    rig.pool.engine.commit_all()?;
    rig.pool.snapshot(&["tank/other@1".parse()?], false, &[])?;
    let after = rig.boot(rig.cut_power(rng))?;
    assert!(read_files(&after.pool, "tank/victim")? == files[0], "half a change was committed");
    assert!(read_files(&after.pool, "tank/other")? == files[1]);
    assert!(matches!(victim.handle.sync(), Err(Error::Aborted)));
    assert!(matches!(create(&victim, "later"), Err(Error::Aborted)));
    assert!(victim.close().is_err());

    let again = mount(&rig.pool, &"tank/victim".parse()?)?;
    put(&again, &mut files[0], "later", rng)?;
    again.close().and_then(|()| other.close())?;
    assert!(read_files(&rig.pool, "tank/victim")? == files[0]);
    // The blocks that the failed dataset had stored have leaked until they are recounted.
    assert!(!rig.pool.scrub(&ScrubOptions::default(), &Progress::default())?.has_damage());
    check(&rig.pool)
}

#[test]
fn a_client_that_panics_ends_no_mount() -> Verdict<()> {
    let (rng, mut files) = (&mut Rng::with_seed(0), Seen::new());
    let rig = Rig::new(rng, None)?;
    rig.create("tank/a", &[])?;
    let (vfs, mut writer) = (mount(&rig.pool, &"tank/a".parse()?)?, rig.pool.write(rig.pool.name())?);
    put(&vfs, &mut files, "file", rng)?;
    writer.create("draft")?.write_all(&noise(rng, 3 * RECORD))?;
    // With blocks of both in the shared transaction, dropping the writer commits the mount.
    mount(&rig.pool, rig.pool.name())?.handle.store_records()?;
    vfs.handle.store_records()?;
    let client = move || {
        let _writer = writer;
        resume_unwind(Box::new(()))
    };
    assert!(catch_unwind::<_, ()>(AssertUnwindSafe(client)).is_err());
    vfs.close()?;
    assert!(read_files(&rig.pool, "tank/a")? == files && read_files(&rig.pool, "tank")?.is_empty());
    check(&rig.pool)
}

/// Panics at one write of an `fsync` and the group commit after it. False if they make fewer writes.
fn panic_in_a_commit(seed: u64, after: u32) -> Verdict<bool> {
    let rng = &mut Rng::with_seed(seed);
    let (rig, mut mounts) = (Rig::new(rng, None)?, Vec::new());
    // With the larger budget the `fsync` appends to the log, and with the smaller it commits.
    rig.pool.engine.serve_within(Budget(if seed.is_multiple_of(2) { 1 << 20 } else { 128 << 10 }));
    for name in ["tank/a", "tank/b"] {
        rig.create(name, random_settings(rng))?;
        let (vfs, mut files) = (mount(&rig.pool, &name.parse()?)?, Seen::new());
        put(&vfs, &mut files, "old", rng)?;
        vfs.handle.sync()?;
        mounts.push((name, vfs, vec![files]));
    }
    for (_, vfs, states) in &mut mounts {
        let mut files = states[0].clone();
        put(vfs, &mut files, "new", rng)?;
        states.push(files);
    }
    rig.disk.state().failure = Some(Failure { call: Call::Write, after });
    rig.disk.state().fails_by_panic = true;
    let work = || mounts[0].1.handle.sync().and_then(|()| rig.pool.engine.commit_all());
    if let Ok(outcome) = catch_unwind(AssertUnwindSafe(work)) {
        return Ok(outcome.map(|()| false)?);
    }

    let mut survivors = 0;
    for (name, vfs, states) in &mut mounts {
        if vfs.handle.head.failure().is_none() {
            let mut files = read_mount(vfs)?;
            assert!(files == states[1] || (files == states[0] && vfs.handle.head.resets() > 0));
            put(vfs, &mut files, "later", rng)?;
            vfs.handle.sync()?;
            (*states, survivors) = (vec![files], survivors + 1);
        }
        let crashed = rig.boot(rig.cut_power(rng))?;
        assert!(states.contains(&read_files(&crashed.pool, name)?), "{name}, after {after} writes");
    }
    assert!(survivors > 0, "a panic after {after} writes has ended both mounts");
    mounts.iter().for_each(|(_, vfs, _)| drop(vfs.close()));
    assert!(!rig.pool.scrub(&ScrubOptions::default(), &Progress::default())?.has_damage());
    check(&rig.pool).map_err(|error| format!("after {after} writes, {error}"))?;
    Ok(true)
}

#[test]
fn a_panic_in_an_fsync_or_a_commit_leaves_a_sound_pool() {
    for seed in seeds(3) {
        let panics = |after: &u32| run_seed("sim::panics", seed, || panic_in_a_commit(seed, *after));
        assert!((0..).take_while(panics).count() > 8);
    }
}

#[test]
fn a_panic_commits_no_half_of_a_change_and_other_datasets_go_on() {
    seeds(16).for_each(|seed| run_seed("sim::panics", seed, || panic_in_a_change(seed)));
}
