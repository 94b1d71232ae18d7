//! What a crash, damage and a lack of room cost together, and that the pool says so.

use fastrand::Rng;

use super::Verdict;
use super::mount::{Seen, check, contents, create, mount, read_files, with_file};
use super::rig::{RECORD, Rig, noise, random_settings};
use super::tests::{number_from_env, run_seed, seeds};
use crate::dataset::log;
use crate::engine::{Budget, Origin};
use crate::format::UNIT;
use crate::vfs::{Node, Vfs};
use crate::{Block, Error, LossCause, Result};

const NAME: &str = "tank/a";
const LOGGED_RECORDS: usize = 48;

fn for_each_seed(test: &str, run: impl Fn(&mut Rng) -> Verdict<()>) {
    for seed in seeds(number_from_env("CENOTE_SIM_LOSS_SEEDS").unwrap_or(12)) {
        run_seed(test, seed, || run(&mut Rng::with_seed(seed)));
    }
}

fn write(vfs: &Vfs, node: Node, offset: usize, bytes: &[u8]) -> Result<()> {
    vfs.write(node, offset as u64, bytes, Origin::Program, None)
}

/// Appends to a new file until a write is refused for lack of room. Returns what was accepted.
pub(super) fn append_until_full(vfs: &Vfs, name: &str, rng: &mut Rng) -> Verdict<Vec<u8>> {
    let (node, mut accepted) = (create(vfs, name)?, Vec::new());
    for length in [16 * RECORD, RECORD, 700] {
        loop {
            let bytes = noise(rng, length);
            match write(vfs, node, accepted.len(), &bytes) {
                Err(error) if error.is_out_of_space() => break,
                written => written.map(|()| accepted.extend(bytes))?,
            }
        }
    }
    vfs.forget(node, 1);
    Ok(accepted)
}

/// Has another dataset take all the room that it is given.
fn fill_pool(rig: &Rig, rng: &mut Rng) -> Verdict<()> {
    let vfs = mount(&rig.pool, &"tank/filler".parse()?)?;
    append_until_full(&vfs, "filler", rng)?;
    Ok(vfs.close()?)
}

fn has_pending_log(rig: &Rig) -> Result<bool> {
    rig.pool.inspect(|catalog, _| log::is_pending(catalog, catalog.find(&NAME.parse()?)?))
}

fn losses(rig: &Rig) -> Result<Vec<(Option<u64>, LossCause)>> {
    Ok(rig.pool.health()?.losses.iter().map(|loss| (loss.inode, loss.cause)).collect())
}

/// A small pool that has crashed with a change to each record of a file in its log, and that another
/// dataset has filled since. Also returns the committed blocks of the file, and the file.
fn crashed_and_filled(rng: &mut Rng) -> Verdict<(Rig, Vec<Block>, Node, Vec<u8>)> {
    let room = rng.u64(900..1200);
    // The reserve is too small to stand in for the room that the replay is promised.
    let rig = Rig::with_reserve(rng, Some(room), 128)?;
    // A smaller budget would allow only a log that these changes outgrow.
    rig.pool.engine.serve_within(Budget(1 << 20));
    rig.create(NAME, random_settings(rng))?;
    rig.create("tank/filler", &[])?;
    let (vfs, mut bytes) = (mount(&rig.pool, &NAME.parse()?)?, noise(rng, LOGGED_RECORDS * RECORD));
    let node = create(&vfs, "file")?;
    write(&vfs, node, 0, &bytes)?;
    // The first `fsync` commits, and makes the log.
    vfs.handle.sync()?;
    if rng.bool() {
        // The old records then stay, so the replay frees nothing.
        rig.pool.snapshot(&[format!("{NAME}@kept").parse()?], false, &[])?;
    }
    let mut places = Vec::new();
    rig.pool.read(&NAME.parse()?)?.blocks("file", |block| {
        places.push(block);
        Ok(())
    })?;
    for record in 0..LOGGED_RECORDS {
        let (offset, new) = (record * RECORD + rng.usize(..RECORD - 20), noise(rng, 20));
        write(&vfs, node, offset, &new)?;
        bytes[offset..][..new.len()].copy_from_slice(&new);
        if record % 4 == 3 {
            vfs.handle.sync()?;
        }
    }
    let rig = rig.boot(rig.cut_power(rng))?;
    assert!(has_pending_log(&rig)?);
    fill_pool(&rig, rng)?;
    Ok((rig, places, node, bytes))
}

#[test]
fn a_replay_has_room_in_a_pool_that_has_filled_since_the_crash() {
    for_each_seed("sim::losses::a_replay", |rng| {
        let (rig, _, node, bytes) = crashed_and_filled(rng)?;
        let vfs = mount(&rig.pool, &NAME.parse()?)?;
        assert!(!has_pending_log(&rig)?, "the replay was not committed");
        assert!(contents(&vfs, node)? == bytes);
        vfs.close()?;
        assert_eq!(losses(&rig)?, []);
        check(&rig.pool)
    });
}

#[test]
fn a_damaged_record_under_the_log_costs_only_that_record() {
    for_each_seed("sim::losses::a_damaged", |rng| {
        let (rig, places, node, bytes) = crashed_and_filled(rng)?;
        let (mut image, block) = (rig.cut_power(rng), &places[rng.usize(..places.len())]);
        let victim = block.file_offset as usize / RECORD;
        image.overwrite(&[block.member_offset], &noise(rng, UNIT));
        let rig = rig.boot(image)?;
        mount(&rig.pool, &NAME.parse()?)?.close()?;

        let rig = rig.boot(rig.cut_power(rng))?;
        assert!(!has_pending_log(&rig)?, "the replay was not committed");
        assert_eq!(losses(&rig)?, [(Some(node.0), LossCause::DamagedRecord)]);
        let vfs = mount(&rig.pool, &NAME.parse()?)?;
        for (number, expected) in bytes.chunks(RECORD).enumerate() {
            let mut found = Vec::new();
            let read = vfs.read(node, (number * RECORD) as u64, RECORD as u64, |slices| {
                slices.iter().for_each(|slice| found.extend_from_slice(slice));
            });
            match read {
                Err(Error::Damaged(_)) if number == victim => {}
                Ok(()) if number != victim && found == expected => {}
                read => return Err(format!("record {number} gave {read:?}, and {victim} is damaged").into()),
            }
        }
        vfs.remove(Node::ROOT, b"file", false)?;
        vfs.close()?;
        check(&rig.pool)
    });
}

#[test]
fn every_append_that_a_quota_or_a_full_pool_has_accepted_is_kept() {
    for_each_seed("sim::losses::every_append", |rng| {
        let rig = Rig::new(rng, Some(300))?;
        let limit = ["quota=400K", "refquota=400K", "quota=none"][rng.usize(..3)];
        rig.create(NAME, &[random_settings(rng), &[limit]].concat())?;
        let vfs = mount(&rig.pool, &NAME.parse()?)?;
        for _ in 0..2 {
            let accepted = append_until_full(&vfs, "file", rng)?;
            assert!(accepted.len() > 200 << 10, "only {} bytes fitted", accepted.len());
            vfs.handle.sync()?;
            let after = rig.boot(rig.cut_power(rng))?;
            assert!(read_files(&after.pool, NAME)? == Seen::from([("file".into(), accepted)]));
            vfs.remove(Node::ROOT, b"file", false)?;
        }
        vfs.close()?;
        assert_eq!(losses(&rig)?, []);
        check(&rig.pool)
    });
}

/// A mount with a committed file, and a write to it that it has accepted just before the host's disk filled.
fn overtaken_by_the_host(rng: &mut Rng) -> Verdict<(Rig, Vfs, [Vec<u8>; 2])> {
    let rig = Rig::new(rng, None)?;
    rig.create(NAME, random_settings(rng))?;
    let (vfs, bytes) = (mount(&rig.pool, &NAME.parse()?)?, noise(rng, 200 * RECORD));
    let node = create(&vfs, "file")?;
    write(&vfs, node, 0, &bytes[..RECORD])?;
    vfs.handle.commit()?;
    rig.fill_host(Some(rng.u64(..40)));
    vfs.write(node, RECORD as u64, &bytes[RECORD..], Origin::CacheFlush, None)?;
    assert!(vfs.handle.sync().is_err_and(|error| error.is_out_of_space()));
    assert_eq!(vfs.handle.head.failure(), None);
    Ok((rig, vfs, [bytes[..RECORD].to_vec(), bytes]))
}

#[test]
fn a_write_waits_for_the_host_to_have_room_again() {
    for_each_seed("sim::losses::a_write_waits", |rng| {
        let (rig, vfs, [_, new]) = overtaken_by_the_host(rng)?;
        rig.fill_host(None);
        vfs.handle.sync()?;
        let after = rig.boot(rig.cut_power(rng))?;
        assert!(read_files(&after.pool, NAME)?["file"] == new);
        assert_eq!(losses(&after)?, []);
        check(&after.pool)
    });
}

#[test]
fn a_write_that_the_host_never_has_room_for_is_listed() {
    for_each_seed("sim::losses::a_write_that", |rng| {
        let (rig, vfs, [old, _]) = overtaken_by_the_host(rng)?;
        let node = with_file(&vfs, "file", Ok)?;
        assert!(vfs.close().is_err_and(|error| error.is_out_of_space()));
        let after = rig.boot(rig.cut_power(rng))?;
        assert!(read_files(&after.pool, NAME)?["file"] == old);
        assert_eq!(losses(&after)?, [(Some(node.0), LossCause::NoSpace)]);
        check(&after.pool)
    });
}
