//! A volume against a model of its bytes, amid snapshots, changes of size and power cuts.

use std::io::Read;

use fastrand::Rng;
use rustix::io::Errno;

use super::Verdict;
use super::model::open_reader;
use super::mount::check;
use super::rig::{RECORD, Rig, noise, random_settings};
use super::tests::{number_from_env, run_seed, seeds};
use crate::engine::Access;
use crate::txn::User;
use crate::volume::Volume;
use crate::{DestroyOptions, Pool, Result};

const NAME: &str = "tank/disk";
const STEPS: usize = 60;
const MAX_BLOCKS: usize = 24;

/// Opens a volume or snapshot as a server does for a share.
pub(crate) fn open_volume(pool: &Pool, name: &str) -> Result<Volume> {
    let name = name.parse()?;
    open_reader(pool, &name)?;
    let (id, snapshot) = pool.inspect(|catalog, _| catalog.find_files(&name))?;
    let dataset = pool.inspect(|catalog, _| pool.unsealed(catalog, id))?;
    let access = snapshot.map_or(Access::Write, Access::Snapshot);
    Volume::new(pool.engine.open_dataset(dataset, access, User::Share)?, false)
}

/// All of a volume as a reader finds it, which includes what its log holds.
fn read_image(pool: &Pool, name: &str) -> Verdict<Vec<u8>> {
    let mut image = Vec::new();
    open_reader(pool, &name.parse()?)?.open("/")?.read_to_end(&mut image)?;
    Ok(image)
}

fn contents(volume: &Volume) -> Result<Vec<u8>> {
    let mut found = Vec::new();
    volume
        .read(0, volume.image()?.size, |slices| slices.iter().for_each(|it| found.extend_from_slice(it)))?;
    Ok(found)
}

/// The extents of a random range must cover it, and call nothing a hole that is not zeros.
fn check_extents(volume: &Volume, image: &[u8], rng: &mut Rng) -> Verdict<()> {
    let mut at = rng.usize(..image.len());
    let end = rng.usize(at + 1..=image.len());
    while at < end {
        let most = rng.usize(1..4);
        let extents = volume.extents(at as u64, (end - at) as u64, most)?;
        assert!((1..=most).contains(&extents.len()) && extents.iter().all(|it| it.bytes > 0), "{extents:?}");
        for extent in extents {
            let bytes = &image[at..end][..extent.bytes as usize];
            assert!(!extent.is_hole || bytes.iter().all(|&byte| byte == 0), "data at {at} is called a hole");
            at += bytes.len();
        }
    }
    Ok(())
}

/// Changes the volume and `image` alike. True if everything so far is then durable.
fn step(
    rig: &Rig,
    volume: &Volume,
    image: &mut Vec<u8>,
    snapshots: &mut Vec<Vec<u8>>,
    rng: &mut Rng,
) -> Verdict<bool> {
    let start = rng.usize(..image.len());
    let range = start..rng.usize(start..=image.len().min(start + 5 * RECORD));
    let (offset, length) = (start as u64, range.len() as u64);
    match rng.u32(..16) {
        0..7 => {
            image[range.clone()].copy_from_slice(&noise(rng, range.len()));
            volume.write(offset, &image[range])?;
        }
        7..9 => {
            image[range].fill(0);
            volume.zero(offset, length, Errno::INVAL)?;
        }
        9..13 => return Ok(volume.flush().map(|()| true)?),
        13 => {
            rig.pool.snapshot(&[format!("{NAME}@{}", snapshots.len()).parse()?], false, &[])?;
            snapshots.push(image.clone());
            return Ok(true);
        }
        14 if let Some(last) = snapshots.last() => {
            image.clone_from(last);
            rig.pool
                .rollback(&format!("{NAME}@{}", snapshots.len() - 1).parse()?, &DestroyOptions::default())?;
            return Ok(true);
        }
        _ => {
            image.resize(rng.usize(1..=MAX_BLOCKS) * RECORD, 0);
            rig.pool.force_set(&NAME.parse()?, &[format!("volsize={}", image.len()).parse()?])?;
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns how many crash states it has examined.
fn simulate(rng: &mut Rng) -> Verdict<usize> {
    let rig = Rig::new(rng, None)?;
    let (mut image, mut snapshots, mut examined) = (vec![0; MAX_BLOCKS * RECORD], Vec::new(), 0);
    let (size, block) = (format!("volsize={}", image.len()), format!("volblocksize={RECORD}"));
    let reservation = ["refreservation=none", "refreservation=auto"][rng.usize(..2)];
    rig.create(NAME, &[&[&*size, &block, reservation], random_settings(rng)].concat())?;
    let (volume, mut legal) = (open_volume(&rig.pool, NAME)?, vec![image.clone()]);
    rig.disk.take_points();
    for _ in 0..STEPS {
        let taken = snapshots.len();
        let is_durable = step(&rig, &volume, &mut image, &mut snapshots, rng)?;
        assert!(contents(&volume)? == image, "the volume differs from its model");
        check_extents(&volume, &image, rng)?;
        legal.push(image.clone());
        let (during, after) = rig.disk.take_points();
        let during = rng.choice(during).map(|point| (point, legal.clone(), taken));
        if is_durable {
            legal = vec![image.clone()];
        }
        for (point, legal, taken) in during.into_iter().chain([(after, legal.clone(), snapshots.len())]) {
            let pool = rig.boot(point.crash(rng))?.pool;
            let found = read_image(&pool, NAME)?;
            assert!(
                legal.contains(&found),
                "a power cut has left what the volume never held since its last flush"
            );
            if let Some(last) = taken.checked_sub(1) {
                assert!(
                    read_image(&pool, &format!("{NAME}@{last}"))? == snapshots[last],
                    "snapshot {last} differs"
                );
            }
            let recovered = open_volume(&pool, NAME)?;
            let size = recovered.handle.head.state()?.settings.volume.map(|size| size.bytes);
            assert!(
                contents(&recovered)? == found && size == Some(found.len() as u64),
                "recovery has changed it"
            );
            recovered.handle.close()?;
            check(&pool)?;
            examined += 1;
        }
    }
    volume.handle.close()?;
    check(&rig.pool).map(|()| examined)
}

#[test]
fn what_was_flushed_or_snapshotted_survives_a_power_cut() {
    for seed in seeds(number_from_env("CENOTE_SIM_VOLUME_SEEDS").unwrap_or(8)) {
        let examined = run_seed("sim::volumes", seed, || simulate(&mut Rng::with_seed(seed)));
        assert!(examined > STEPS, "the power never failed within an operation");
    }
}
