//! A power cut after every single write of adding groups, splitting, renaming and resilvering.

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;

use super::Verdict;
use super::image::Image;
use super::model::ROOT;
use super::mount::{check, create, mount, read_files};
use super::rig::noise;
use super::shelf::{Shelf, number_of};
use super::tests::{number_from_env, run_seed, seeds};
use crate::engine::{Budget, Origin};
use crate::format::absence::Checkpoint;
use crate::format::geometry::Geometry;
use crate::format::ids::{Address, Generation, Guid, Txg};
use crate::format::layout::Layout;
use crate::format::wire::Wire;
use crate::format::{UNIT, bytes_in};
use crate::pool::{NewGroup, Purpose};
use crate::progress::BETWEEN_STEPS;
use crate::space::{Allocator, Priority, Stream};
use crate::tree::Limits;
use crate::{Error, Pool, PoolOptions, Progress, Result, ScrubOptions};

const LIMITS: Limits = Limits { node_bytes: 3200, dirty_bytes: 32 << 10, cache_bytes: 64 << 10 };
const RAIDZ: Layout = Layout { columns: 3, parity: 1 };

/// Disks, and the files that the pool on them has.
struct Site {
    shelf: Arc<Shelf>,
    disks: usize,
    files: BTreeMap<String, Vec<u8>>,
    rng: Rng,
}

impl Site {
    /// A pool with a group for each of `shapes`, which are a layout and a number of members.
    fn new(seed: u64, shapes: &[(Layout, usize)]) -> Verdict<(Self, Pool)> {
        let mut site =
            Self { shelf: Shelf::new([]), disks: 0, files: BTreeMap::new(), rng: Rng::with_seed(seed) };
        let mut groups: Vec<_> = shapes.iter().map(|&shape| site.new_group(shape)).collect();
        groups[0].geometry.reserve_units = 32;
        let options = PoolOptions { settings: vec!["recordsize=32K".parse()?], ..Default::default() };
        let mut pool = Pool::create_from(|| Ok(groups), LIMITS, &ROOT.parse()?, &options, None)?;
        pool.set_threads(1);
        Ok((site, pool))
    }

    fn new_group(&mut self, (layout, members): (Layout, usize)) -> NewGroup {
        let numbers: Vec<_> = (0..members).map(|_| self.shelf.add()).collect();
        self.disks += members;
        NewGroup { geometry: Geometry::with_units(layout, 66, 0), devices: self.shelf.devices(numbers) }
    }

    fn write(&mut self, pool: &Pool, name: &str, bytes: usize) -> Verdict<()> {
        let (mut writer, contents) = (pool.write(pool.name())?, noise(&mut self.rng, bytes));
        writer.create(format!("/{name}"))?.write_all(&contents)?;
        self.files.insert(name.into(), contents);
        Ok(writer.commit()?)
    }

    /// Opens the pool on those of some disks that have a label.
    fn open(&self, numbers: impl IntoIterator<Item = usize>) -> Result<Pool> {
        let labelled = numbers.into_iter().filter(|&number| self.shelf.is_labelled(number));
        let mut pool = Pool::open_across(self.shelf.devices(labelled), LIMITS)?;
        pool.set_threads(1);
        Ok(pool)
    }

    fn all(&self) -> Range<usize> {
        0..self.disks
    }

    fn verify(&self, pool: &Pool) -> Verdict<()> {
        let found = read_files(pool, pool.name().as_str())?;
        match self.files.iter().find(|(name, contents)| found.get(*name) != Some(*contents)) {
            Some((name, _)) => Err(format!("'{name}' is not as it was written").into()),
            None => check(pool),
        }
    }

    /// What the disks may hold after a power cut, one state for each write and flush that `run` makes.
    fn crashes(&mut self, run: impl FnOnce() -> Result<()>) -> Verdict<Vec<Self>> {
        self.shelf.take_points();
        self.shelf.notes_writes.store(true, Relaxed);
        run()?;
        let mut points = self.shelf.take_points();
        points.push(self.shelf.now());
        let crash = |point: &Vec<super::image::CrashPoint>| {
            let images: Vec<Image> = point.iter().map(|disk| disk.crash(&mut self.rng)).collect();
            Self {
                shelf: Shelf::new(images),
                disks: self.disks,
                files: self.files.clone(),
                rng: self.rng.fork(),
            }
        };
        Ok(points.iter().map(crash).collect())
    }
}

fn guid_of(pool: &Pool, number: usize) -> Verdict<Guid> {
    let member = pool.members()?.members.into_iter().find(|member| number_of(&member.path) == Some(number));
    Ok(Guid(member.ok_or("there is no such member")?.guid.to_le_bytes()))
}

fn for_each_seed(run: impl Fn(u64) -> Verdict<()>) {
    let count = number_from_env("CENOTE_SIM_GROUP_SEEDS").unwrap_or(1);
    seeds(count).for_each(|seed| run_seed("sim::groups", seed, || run(seed)));
}

#[test]
fn a_crash_while_groups_are_added_leaves_all_of_them_or_none() {
    for_each_seed(|seed| {
        let (mut site, pool) = Site::new(seed, &[(Layout::MIRROR, 2)])?;
        site.write(&pool, "before", 50_000)?;
        let groups = [site.new_group((RAIDZ, 3)), site.new_group((Layout::MIRROR, 2))];
        let mut outcomes = [0; 2];
        for mut crashed in site.crashes(|| pool.add_groups_here(&groups, false))? {
            let pool = crashed.open(crashed.all())?;
            let members = pool.members()?;
            assert!(matches!(members.groups.len(), 1 | 3) && !members.is_degraded(), "{members:?}");
            assert_eq!(pool.warning(), None);
            outcomes[members.groups.len() / 3] += 1;
            crashed.write(&pool, "after", 50_000)?;
            drop(pool);
            // Each group is without one member.
            crashed.verify(&crashed.open([1, 2, 4, 5])?)?;
        }
        assert!(outcomes[0] > 50 && outcomes[1] > 5, "{outcomes:?}");
        Ok(())
    });
}

#[test]
fn a_lost_group_is_named() -> Verdict<()> {
    let (mut site, pool) = Site::new(0, &[(Layout::MIRROR, 2), (RAIDZ, 3), (Layout::MIRROR, 1)])?;
    site.write(&pool, "file", 1 << 20)?;
    assert!(pool.members()?.groups.iter().all(|group| group.allocated > 100_000));
    let lost = |numbers: &[usize]| match site.open(numbers.iter().copied()) {
        Err(Error::GroupsLost { groups, lost }) => (groups.join(" "), lost.len()),
        other => panic!("{:?}", other.map(drop)),
    };
    assert_eq!(lost(&[0, 2, 5]), ("raidz1-1".into(), 2));
    assert_eq!(lost(&[2, 3]), ("mirror-0 single-2".into(), 3));
    site.verify(&site.open([1, 2, 4, 5])?)
}

#[test]
fn a_write_turns_from_a_full_disk_to_another_group() -> Verdict<()> {
    let (mut site, pool) = Site::new(0, &[(Layout::MIRROR, 1), (Layout::MIRROR, 1)])?;
    site.write(&pool, "before", 100_000)?;
    let disk = site.shelf.disk(1);
    let held_units = disk.state().cache.held_units;
    disk.state().host_units = Some(held_units + 10);
    site.write(&pool, "after", 2 << 20)?;
    site.verify(&pool)
}

#[test]
fn a_crash_during_a_split_leaves_the_old_pool_whole_and_the_new_one_whole_or_absent() {
    for_each_seed(|seed| {
        let (mut site, pool) = Site::new(seed, &[(Layout::MIRROR, 2), (Layout::MIRROR, 2)])?;
        site.write(&pool, "one", 40_000)?;
        site.write(&pool, "two", 40_000)?;
        let (side, new, guid) =
            ([guid_of(&pool, 1)?, guid_of(&pool, 3)?], "side".parse()?, pool.status()?.guid);
        let mut outcomes = [0; 3];
        for mut crashed in site.crashes(|| pool.split_here(&new, &side))? {
            let is_old = |&number: &usize| {
                crate::device::read_label(&*crashed.shelf.disk(number))
                    .is_ok_and(|label| label.pool.number() == guid)
            };
            let (old, others): (Vec<_>, Vec<_>) = crashed.all().partition(is_old);
            let pool = crashed.open(old)?;
            let is_split = pool.members()?.members.len() == 2;
            assert!(is_split || others.is_empty());
            let side = match crashed.open(others) {
                Err(Error::InvalidPath { .. } | Error::GroupsLost { .. }) => None,
                side => Some(side?),
            };
            outcomes[usize::from(is_split) + usize::from(side.is_some())] += 1;
            let files = crashed.files.clone();
            crashed.write(&pool, "old", 30_000)?;
            crashed.verify(&pool)?;
            if let Some(side) = side {
                assert_eq!(*side.name(), new);
                let old_files = std::mem::replace(&mut crashed.files, files);
                crashed.write(&side, "new", 30_000)?;
                crashed.verify(&side)?;
                crashed.files = old_files;
                crashed.verify(&pool)?;
            }
        }
        assert!(!outcomes.contains(&0), "{outcomes:?}");
        Ok(())
    });
}

#[test]
fn a_crash_during_a_rename_leaves_one_name_or_the_other() {
    for_each_seed(|seed| {
        let (mut site, mut pool) = Site::new(seed, &[(Layout::MIRROR, 2), (Layout::MIRROR, 1)])?;
        site.write(&pool, "file", 10_000)?;
        let new = "moved".parse()?;
        for crashed in site.crashes(|| pool.rename_pool(&new))? {
            let mut pool = crashed.open(crashed.all())?;
            let name = pool.name().clone();
            assert!(!pool.members()?.is_degraded() && (name == new || name.as_str() == ROOT));
            pool.rename_pool(&name)?;
            assert!(!pool.store.vdev.has_outdated_labels());
            crashed.verify(&pool)?;
        }
        Ok(())
    });
}

#[test]
fn a_resilver_goes_on_after_a_crash_at_any_write_and_changes_since() {
    for_each_seed(|seed| {
        let (mut site, pool) = Site::new(seed, &[(Layout::MIRROR, 1)])?;
        site.write(&pool, "early", 100_000)?;
        site.write(&pool, "large", 700_000)?;
        let device = site.new_group((Layout::MIRROR, 1)).devices.remove(0);
        pool.add_member(Purpose::Attach, guid_of(&pool, 0)?, device, false)?;
        let mut copied = Vec::new();
        for mut crashed in site.crashes(|| pool.resilver(&Progress::default()).map(drop))? {
            let pool = crashed.open(crashed.all())?;
            // The second write takes the place of the first, which the new member may have been given already.
            crashed.write(&pool, "early", 20_000)?;
            crashed.write(&pool, "late", 60_000)?;
            copied.push(pool.resilver(&Progress::default())?.copied_bytes);
            assert!(pool.store.view()?.root.write_features.all.is_empty());
            drop(pool);
            crashed.verify(&crashed.open([1])?)?;
        }
        let is_between = |range: Range<u64>| copied.iter().any(|bytes| range.contains(bytes));
        assert!(
            is_between(700_000..u64::MAX) && is_between(400_000..700_000) && is_between(1..400_000),
            "{copied:?}"
        );
        Ok(())
    });
}

#[test]
fn a_member_that_was_offline_is_given_only_what_changed_whenever_the_power_fails() {
    for_each_seed(|seed| {
        let (mut site, pool) = Site::new(seed, &[(Layout::MIRROR, 1), (RAIDZ, 3)])?;
        site.write(&pool, "old", 600_000)?;
        let guid = guid_of(&pool, 2)?;
        pool.set_offline_here(guid, true)?;
        let before = site.shelf.disk(2).state().cache.clone();
        (0..2).try_for_each(|at| site.write(&pool, &format!("new{at}"), 40_000))?;
        assert_eq!(pool.resilver(&Progress::default())?.copied_bytes, 0);
        let units: Vec<_> = (0..before.length_units).collect();
        assert!(site.shelf.disk(2).state().cache.agrees_with(&before, &units));
        pool.set_offline_here(guid, false)?;
        let (pool, mut copied_bytes) = (site.open(site.all())?, 0);
        let resilver =
            || pool.resilver(&Progress::default()).map(|report| copied_bytes = report.copied_bytes);
        for crashed in site.crashes(resilver)? {
            crashed.open(crashed.all())?.resilver(&Progress::default())?;
            crashed.verify(&crashed.open([0, 2, 3])?)?;
        }
        assert!((1..200_000).contains(&copied_bytes), "{copied_bytes}");
        Ok(())
    });
}

/// Zeroing under one hold of the write lock once stalled a mount for seconds.
#[test]
fn a_server_zeroes_a_returning_members_free_space_between_the_writes_of_its_mounts() -> Verdict<()> {
    let (mut site, pool) = Site::new(0, &[(Layout::MIRROR, 2)])?;
    (0..40).try_for_each(|at| site.write(&pool, &at.to_string(), 16_000))?;
    let guid = guid_of(&pool, 1)?;
    pool.set_offline_here(guid, true)?;
    let (mut writer, mut removed) = (pool.write(pool.name())?, Vec::new());
    for name in (0..40).step_by(2).map(|at| at.to_string()) {
        writer.remove(format!("/{name}"))?;
        removed.extend(site.files.remove(&name));
    }
    writer.commit()?;
    pool.set_offline_here(guid, false)?;
    drop(pool);

    let (pool, disk) = (Arc::new(site.open(site.all())?), site.shelf.disk(1));
    let remnants = move || {
        let image = &disk.state().cache;
        let is_held =
            |contents: &&Vec<u8>| (0..image.length_units).any(|at| contents.starts_with(image.unit(at)));
        removed.iter().filter(is_held).count()
    };
    pool.engine.serve_within(Budget(1 << 20));
    let vfs = mount(&pool, pool.name())?;
    let (node, seen) = (create(&vfs, "busy")?, Arc::new(parking_lot::Mutex::new(Vec::new())));
    let (engine, noted, count) = (pool.engine.clone(), seen.clone(), remnants.clone());
    BETWEEN_STEPS.set(Some(Box::new(move || {
        if !engine.is_held_up() {
            vfs.write(node, 0, b"busy", Origin::Program, None)
                .and_then(|_| vfs.handle.sync())
                .expect("the mount works");
            noted.lock().push(count());
        }
    })));
    let report = pool.resilver(&Progress::default());
    BETWEEN_STEPS.set(None);
    assert_eq!((report?.lost_blocks, remnants()), (0, 0));
    let mut seen = seen.lock().clone();
    seen.dedup();
    assert!(seen.len() > 3, "the mount wrote only with {seen:?} remnants left");
    assert_eq!(pool.scrub(&ScrubOptions::default(), &Progress::default())?.repaired_bytes, 0);
    site.verify(&site.open([1])?)
}

/// The root goes by what a member held when it left, and whoever brings it back may bring something else.
#[test]
fn a_member_that_comes_back_older_or_cut_short_is_given_all_that_it_lacks() -> Verdict<()> {
    for is_cut in [false, true] {
        let (mut site, pool) = Site::new(0, &[(Layout::MIRROR, 2)])?;
        site.write(&pool, "first", 100_000)?;
        let guid = guid_of(&pool, 1)?;
        let older = site.shelf.disk(1).state().cache.clone();
        site.write(&pool, "second", 300_000)?;
        pool.set_offline_here(guid, true)?;
        site.write(&pool, "third", 10_000)?;
        pool.set_offline_here(guid, false)?;
        drop(pool);
        let images = [0, 1].map(|number| site.shelf.disk(number).state().cache.clone());
        site.shelf = Shelf::new(if is_cut { images } else { [images[0].clone(), older.clone()] });
        if is_cut {
            site.shelf.devices([1])[0].resize(bytes_in(older.length_units))?;
        }
        let pool = site.open(site.all())?;
        let crashes = site.crashes(|| pool.resilver(&Progress::default()).map(drop))?;
        // The evidence is overwritten early on.
        for crashed in crashes.iter().take(30).chain(crashes.last()) {
            crashed.open(crashed.all())?.resilver(&Progress::default())?;
            crashed.verify(&crashed.open([1])?)?;
        }
    }
    Ok(())
}

#[test]
fn a_resilver_does_not_go_on_in_a_copy_from_before_its_checkpoint() -> Verdict<()> {
    let (mut site, pool) = Site::new(0, &[(Layout::MIRROR, 1)])?;
    site.write(&pool, "large", 700_000)?;
    let device = site.new_group((Layout::MIRROR, 1)).devices.remove(0);
    pool.add_member(Purpose::Attach, guid_of(&pool, 0)?, device, false)?;
    let crashes = site.crashes(|| pool.resilver(&Progress::default()).map(drop))?;
    let image = |at: usize, number| crashes[at].shelf.disk(number).state().cache.clone();
    let has_checkpoint = |site: &Site| {
        site.open(site.all())
            .and_then(|pool| pool.store.view())
            .is_ok_and(|it| it.root.checkpoint().is_some())
    };
    let last = crashes.iter().rposition(has_checkpoint).ok_or("no checkpoint was stored")?;
    for early in (0..last).step_by(last / 8) {
        site.shelf = Shelf::new([image(last, 0), image(early, 1)]);
        site.open(site.all())?.resilver(&Progress::default())?;
        site.verify(&site.open([1])?)?;
    }
    Ok(())
}

#[test]
fn a_mount_is_promised_nothing_on_the_strength_of_a_group_that_is_full() -> Verdict<()> {
    let (site, pool) = Site::new(0, &[(Layout::MIRROR, 1), (Layout::MIRROR, 1)])?;
    let (vdev, disk) = (&pool.store.vdev, site.shelf.disk(1));
    assert_eq!(vdev.set_ballast(1 << 20, &[4096, 8 << 20]), u64::MAX);
    disk.state().host_units = Some(0);
    assert_eq!(vdev.set_ballast(1 << 20, &[4096, 8 << 20]), 4096);
    assert_eq!(vdev.set_ballast(1 << 20, &[8 << 20, 0]), u64::MAX);
    Ok(())
}

#[test]
fn a_write_turns_from_a_full_disk_although_another_has_found_it_full_first() -> Verdict<()> {
    let (_, pool) = Site::new(0, &[(Layout::MIRROR, 1), (Layout::MIRROR, 1)])?;
    let mut allocator = Allocator::open(&pool.store.vdev, &pool.store.view()?.root);
    assert_eq!([allocator.shun("0".as_ref()), allocator.shun("0".as_ref())], [1, 1]);
    for _ in 0..100 {
        assert_eq!(allocator.allocate(&[], 8, Stream::Copy(0), Priority::Data)?[0].address.group(), 1);
    }
    Ok(())
}

#[test]
fn the_root_of_the_largest_pool_fits_its_unit() -> Verdict<()> {
    let (mut site, pool) = Site::new(0, &[(Layout::MIRROR, 2); 16])?;
    site.write(&pool, "file", 100_000)?;
    (0..16).try_for_each(|group| Verdict::Ok(pool.set_offline_here(guid_of(&pool, group * 2)?, true)?))?;
    let (mut root, large) = (pool.store.view()?.root.clone(), 1 << 37);
    root.ancestors = vec![[0; 4]; 32];
    for entry in &mut root.members {
        (entry.fixed_length, entry.since.0) = (Some(large << 12), large);
        entry.lacks_from = entry.lacks_from.map(|_| Txg(large));
    }
    for space in root.spaces_mut() {
        let totals = &mut space.top.totals;
        (totals.used, totals.pending, totals.oldest_pending) = (large, large, Some(Generation(large)));
        (space.regions, space.end.0) = (1 << 23, large);
    }
    root.set_checkpoint(Some(Checkpoint { members: root.offline(), txg: Txg(large), end: Address(large) }));
    // The rest is for the list of losses, other features, and the pointers to the pool's other trees.
    assert!(root.encode().len() < UNIT - 1400, "{}", root.encode().len());
    Ok(())
}
