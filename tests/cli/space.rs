//! Full pools, full disks and quotas: what is refused, what still works, and that no space is lost.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::skip::skip;
use crate::support::{Sandbox, noise};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const FULL: &str = "out of space";
/// What the history and a differently shaped catalog may add to an emptied pool.
const DRIFT_BYTES: u64 = 128 * KIB;

/// A pool named `tank`, with an encrypted `tank/a`.
struct Tank {
    sandbox: Sandbox,
    file: PathBuf,
}

impl Tank {
    fn new(size: &str) -> Self {
        Self::create(Sandbox::new(), &format!("-o size={size}"), "tank.pool")
    }

    fn create(sandbox: Sandbox, options: &str, file: &str) -> Self {
        let tank = Self { file: sandbox.path(file), sandbox };
        tank.ok(&format!("pool create {options} tank {file}"));
        tank.random("key", 32);
        tank.create_dataset("tank/a");
        tank
    }

    fn create_dataset(&self, arguments: &str) {
        self.ok(&format!("create -o encryption=on -o keyformat=raw -o keylocation=key {arguments}"));
    }

    #[track_caller]
    fn ok(&self, line: &str) -> String {
        self.sandbox.run(&format!("cenote {line}"))
    }

    #[track_caller]
    fn refused(&self, line: &str, cause: &str) {
        let (status, complaint) = self.sandbox.outcome(&format!("cenote {line}"));
        assert!(status == 1 && complaint.contains(cause), "{line}: {complaint}");
    }

    fn random(&self, name: &str, bytes: u64) {
        let seed = name.bytes().fold(bytes, |seed, byte| seed.rotate_left(7) ^ u64::from(byte));
        self.sandbox.write(name, noise(bytes as usize, seed));
    }

    /// Makes a directory of files named by their number.
    fn tree(&self, name: &str, files: u64, bytes: u64) {
        fs::create_dir(self.sandbox.path(name)).unwrap();
        (0..files).for_each(|index| self.random(&format!("{name}/{index}"), bytes));
    }

    fn number(&self, property: &str, dataset: &str) -> u64 {
        self.ok(&format!("get -Hp -o value {property} {dataset}")).trim().parse().unwrap()
    }

    fn allocated(&self) -> u64 {
        self.ok("pool list -Hp -o allocated tank").trim().parse().unwrap()
    }

    fn on_host(&self) -> u64 {
        self.file.metadata().unwrap().blocks() * 512
    }

    #[track_caller]
    fn assert_holds(&self, location: &str, original: &str) {
        self.ok(&format!("cp-out {location} returned"));
        assert!(self.sandbox.read("returned") == self.sandbox.read(original), "{location} differs");
    }

    /// Stores a file of exactly `available` bytes as `/all`, and returns that number.
    #[track_caller]
    fn use_available(&self, dataset: &str) -> u64 {
        let available = self.number("available", dataset);
        self.random("all", available);
        self.ok(&format!("cp-in all {dataset}"));
        self.assert_holds(&format!("{dataset}:/all"), "all");
        available
    }

    /// Copies `source` in under new names until that is refused for want of space.
    fn fill(&self, source: &str, after_each: impl Fn(u32)) {
        self.ok("mkdir -p tank/a:/fill");
        for index in 0..200 {
            if !self.fits(&format!("cp-in -r {source} tank/a:/fill/{source}-{index}")) {
                return;
            }
            after_each(index);
        }
        panic!("the pool never filled");
    }

    /// Whether a command succeeded. It may fail only for want of space.
    #[track_caller]
    fn fits(&self, line: &str) -> bool {
        let (status, complaint) = self.sandbox.outcome(&format!("cenote {line}"));
        assert!(status == 0 || status == 1 && complaint.contains(FULL), "{line}: {complaint}");
        status == 0
    }

    #[track_caller]
    fn check(&self) {
        self.ok("pool check tank");
    }
}

#[test]
fn a_pool_filled_twenty_times_can_always_be_emptied_and_loses_no_capacity() {
    let tank = Tank::new("12M");
    tank.random("keep", 200 * KIB);
    tank.random("large", 2 * MIB);
    tank.tree("tiny", 1500, 900);
    tank.ok("cp-in keep tank");
    let available = tank.number("available", "tank/a");

    for round in 0..20 {
        let has_snapshots = round % 3 == 2;
        let snapshot = |name: String| has_snapshots && tank.fits(&format!("snapshot tank/a@{name}"));
        if round % 3 != 1 {
            tank.fill("large", |index| _ = snapshot(format!("large-{index}")));
        }
        tank.fill("tiny", |index| _ = snapshot(format!("tiny-{index}")));
        let last = (0..40)
            .take_while(|batch| has_snapshots && tank.fits(&format!("snapshot tank/a@{batch}-{{1..200}}")));
        assert!(last.count() < 40, "snapshots never ran out of space");
        assert!(tank.number("available", "tank/a") < 256 * KIB, "round {round} was refused early");
        tank.assert_holds("tank:/keep", "keep");

        if round % 2 == 0 {
            tank.ok("rm -r tank/a:/fill");
            if has_snapshots {
                tank.ok("destroy tank/a@%");
            }
        } else {
            tank.ok("destroy -r tank/a");
            tank.create_dataset("tank/a");
        }
        let now = tank.number("available", "tank/a");
        assert!(now + DRIFT_BYTES >= available, "round {round}: {now} of {available}");
    }
    tank.use_available("tank/a");
    assert!(tank.file.metadata().unwrap().len() <= 12 * MIB);
    tank.check();
}

#[test]
fn available_can_be_used_and_is_most_of_the_pool() {
    for record_size in ["4K", "128K", "1M"] {
        let tank = Tank::new("32M");
        tank.ok(&format!("set recordsize={record_size} tank/a"));
        assert!(tank.use_available("tank/a") > 25 * MIB);
        tank.random("more", 3 * MIB);
        tank.refused("cp-in more tank/a", FULL);
        tank.check();
    }
}

#[test]
fn available_can_be_used_after_removing_every_other_small_file() {
    let tank = Tank::new("24M");
    tank.tree("small", 3000, 8 * KIB);
    // Naming the files puts them on disk in that order.
    tank.refused("cp-in small/{0..2999} tank/a", FULL);
    let mut stored: Vec<u32> = tank.ok("ls tank/a:/").lines().map(|name| name.parse().unwrap()).collect();
    stored.sort_unstable();
    let removed: Vec<_> = stored.iter().step_by(2).map(|name| format!("tank/a:/{name}")).collect();
    tank.ok(&format!("rm {}", removed.join(" ")));

    assert!(tank.use_available("tank/a") > removed.len() as u64 * 7 * KIB);
    let pieces = tank.ok("inspect blocks -H tank/a:/all").lines().count();
    assert!(pieces > removed.len() / 4, "the pool was not fragmented: {pieces} pieces");
    tank.assert_holds(&format!("tank/a:/{}", stored[1]), &format!("small/{}", stored[1]));
    tank.check();
}

#[test]
fn freed_space_is_reused_and_goes_back_to_the_host() {
    let tank = Tank::create(Sandbox::new(), "", "tank.pool");
    let empty = tank.on_host();
    tank.random("large", 16 * MIB);
    let releases = [
        &["rm tank/a:/large"][..],
        &["snapshot tank/a@s", "rm tank/a:/large", "destroy tank/a@s"],
        &["destroy tank/a"],
    ];
    for release in releases {
        for _ in 0..3 {
            tank.ok("cp-in large tank/a");
        }
        assert!((empty + 15 * MIB..empty + 18 * MIB).contains(&tank.on_host()), "{}", tank.on_host());
        release.iter().for_each(|line| _ = tank.ok(line));
        assert!(tank.on_host() < empty + MIB, "{release:?} left {} of {empty}", tank.on_host());
    }
    // A replacement stands beside the old file until it is whole, so two copies is the least.
    assert!(tank.file.metadata().unwrap().len() < empty + 40 * MIB);
    tank.check();
}

#[test]
fn a_copy_that_does_not_fit_leaves_the_old_file_and_leaks_nothing() {
    let tank = Tank::new("16M");
    tank.random("old", MIB);
    tank.random("new", 20 * MIB);
    tank.ok("cp-in old tank/a:/file");
    let (allocated, on_host) = (tank.allocated(), tank.on_host());

    tank.refused("cp-in new tank/a:/file", FULL);
    tank.refused("cp-in - tank/a:/file < new", FULL);

    tank.assert_holds("tank/a:/file", "old");
    assert_eq!(tank.ok("ls tank/a:/"), "file\n");
    assert!(tank.allocated() <= allocated + 16 * KIB, "{} after {allocated}", tank.allocated());
    assert!(tank.on_host() < on_host + MIB, "{} after {on_host}", tank.on_host());
    tank.ok("pool set size=32M tank");
    tank.ok("cp-in new tank/a:/file");
    tank.check();
}

#[test]
fn a_quota_counts_descendants_and_snapshots() {
    let tank = Tank::new("32M");
    tank.ok("set quota=4M tank/a");
    tank.ok("create tank/a/child");
    tank.random("more", 512 * KIB);
    assert!((3 * MIB..4 * MIB).contains(&tank.use_available("tank/a/child")));
    tank.refused("cp-in more tank/a", "quota of 'tank/a' exceeded");
    assert!(tank.number("used", "tank/a") <= 4 * MIB);
    tank.ok("cp-in more tank");

    tank.ok("snapshot tank/a/child@s");
    tank.ok("rm tank/a/child:/all");
    tank.refused("cp-in more tank/a/child", "quota of 'tank/a' exceeded");
    tank.ok("destroy tank/a/child@s");
    tank.ok("cp-in more tank/a/child");
    tank.check();
}

#[test]
fn a_refquota_counts_neither_descendants_nor_snapshots() {
    let tank = Tank::new("32M");
    tank.ok("set refquota=4M tank/a");
    tank.random("more", 512 * KIB);
    assert!((3 * MIB..4 * MIB).contains(&tank.use_available("tank/a")));
    tank.refused("cp-in more tank/a", "refquota of 'tank/a' exceeded");
    assert!(tank.number("referenced", "tank/a") <= 4 * MIB);

    tank.ok("create tank/a/child");
    tank.ok("cp-in all more tank/a/child");
    tank.ok("snapshot tank/a@s");
    tank.ok("rm tank/a:/all");
    assert!(tank.use_available("tank/a") > 3 * MIB);
    tank.check();
}

#[test]
fn a_reservation_survives_its_neighbours_filling_the_pool() {
    let tank = Tank::new("24M");
    tank.ok("create -o reservation=8M tank/kept");
    tank.refused("set reservation=16M tank/a", "reservation");
    tank.random("large", MIB);
    tank.tree("tiny", 1000, 900);
    tank.fill("large", drop);
    tank.fill("tiny", drop);
    assert!(tank.use_available("tank/kept") > 7 * MIB);
    tank.check();
}

#[test]
fn a_read_only_dataset_refuses_every_change_to_its_files() {
    let tank = Tank::new("16M");
    tank.random("file", KIB);
    tank.ok("create tank/a/child");
    tank.ok("cp-in file tank/a");
    tank.ok("set readonly=on tank/a");
    for line in [
        "cp-in file tank/a:/new",
        "rm tank/a:/file",
        "mkdir tank/a:/new",
        "mv tank/a:/file tank/a:/new",
        "cp-in file tank/a/child",
    ] {
        tank.refused(line, "read-only");
    }
    tank.assert_holds("tank/a:/file", "file");
    tank.ok("snapshot tank/a@s");
    tank.ok("inherit readonly tank/a");
    tank.ok("rm tank/a:/file");
    tank.check();
}

/// A small tmpfs, mounted for as long as this lives.
struct Disk(PathBuf);

fn mount(options: &str, directory: &Path) -> bool {
    let output = Command::new("mount").args(["-t", "tmpfs", "-o", options, "tmpfs"]).arg(directory).output();
    output.is_ok_and(|output| output.status.success())
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg(&self.0).status();
    }
}

/// A pool with no cap of its own on a 16 MiB disk. The disk is unmounted before its sandbox goes.
fn on_small_disk() -> Option<(Tank, Disk)> {
    let sandbox = Sandbox::new();
    let directory = sandbox.path("disk");
    fs::create_dir(&directory).unwrap();
    if !rustix::process::geteuid().is_root() || !mount("size=16m", &directory) {
        skip("the right to mount a tmpfs");
        return None;
    }
    let disk = Disk(directory);
    Some((Tank::create(sandbox, "", "disk/tank.pool"), disk))
}

#[test]
fn on_a_full_host_disk_data_stays_readable_and_removal_works() {
    let Some((tank, disk)) = on_small_disk() else { return };
    tank.random("large", 2 * MIB);
    tank.random("huge", 20 * MIB);
    tank.tree("tiny", 1500, 900);
    assert!(tank.use_available("tank/a") > 8 * MIB);
    tank.ok("rm tank/a:/all");
    tank.ok("cp-in large tank/a");
    tank.refused("cp-in huge tank/a:/large", "disk that holds");

    tank.fill("tiny", |index| _ = tank.fits(&format!("snapshot tank/a@{index}")));
    // Another program takes every block that is left, and each that the pool gives back.
    let ballast = |name: &str| fs::write(disk.0.join(name), vec![1; 16 * MIB as usize]).unwrap_err();
    for (index, line) in
        ["rm -r tank/a:/fill/tiny-0", "destroy tank/a@%", "rm -r tank/a:/fill"].into_iter().enumerate()
    {
        ballast(&index.to_string());
        tank.assert_holds("tank/a:/large", "large");
        tank.ok(line);
    }
    ballast("last");
    tank.refused("cp-in large tank/a:/second", FULL);
    tank.ok("destroy tank/a");
    tank.check();

    ["0", "1", "2", "last"].into_iter().for_each(|name| fs::remove_file(disk.0.join(name)).unwrap());
    assert!(tank.use_available("tank") > 8 * MIB);
    tank.check();
}

#[test]
fn a_pool_on_read_only_media_can_be_read() {
    let Some((tank, disk)) = on_small_disk() else { return };
    tank.random("file", MIB);
    tank.ok("cp-in file tank/a");
    assert!(mount("remount,ro", &disk.0));

    tank.assert_holds("tank/a:/file", "file");
    assert!(tank.number("used", "tank/a") >= MIB);
    for line in
        ["cp-in file tank/a:/new", "rm tank/a:/file", "snapshot tank/a@s", "create tank/b", "destroy tank/a"]
    {
        tank.refused(line, "read-only");
    }
    tank.check();
}

#[test]
fn a_sparse_file_beyond_4_gib_comes_back_exact_and_sparse() {
    let tank = Tank::new("16M");
    let offsets = [0, 2 * GIB - 3, 4 * GIB - 3, 4 * GIB + 128 * KIB, 9 * GIB + 1];
    let source = File::create_new(tank.sandbox.path("sparse")).unwrap();
    offsets.iter().for_each(|&offset| source.write_all_at(&(!offset).to_be_bytes(), offset).unwrap());
    source.set_len(10 * GIB).unwrap();
    tank.ok("cp-in sparse tank/a");
    tank.ok("cp-out tank/a:/sparse returned");

    let returned = File::open(tank.sandbox.path("returned")).unwrap();
    assert_eq!(returned.metadata().unwrap().len(), 10 * GIB);
    assert!(returned.metadata().unwrap().blocks() * 512 < 2 * MIB);
    // An offset cut to 32 bits would put its bytes in the second place.
    for start in offsets.into_iter().flat_map(|offset| [offset, offset % (4 * GIB)]) {
        let [mut expected, mut actual] = [[0; 64]; 2];
        source.read_exact_at(&mut expected, start.saturating_sub(32)).unwrap();
        returned.read_exact_at(&mut actual, start.saturating_sub(32)).unwrap();
        assert_eq!(actual, expected, "at {start}");
    }
    tank.check();
}
