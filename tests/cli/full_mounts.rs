//! Mounts at a full quota, pool or host disk: what a program was told had succeeded is kept, or its loss is reported.

use std::fs::File;
use std::io::Write;

use crate::support::{Sandbox, noise, wait_until};

/// A small file system on `disk`, which is unmounted before its sandbox goes.
struct Disk<'a>(&'a Sandbox);

impl<'a> Disk<'a> {
    /// It holds the pool `small`, which is mounted on `m`.
    fn with_pool(sandbox: &'a Sandbox) -> Self {
        sandbox.run("mkdir disk; mount -t tmpfs -o size=96M none disk");
        let disk = Self(sandbox);
        sandbox.run("cenote unmount m; cenote pool create small disk/small.pool; cenote mount small m");
        disk
    }
}

impl Drop for Disk<'_> {
    fn drop(&mut self) {
        self.0.outcome("cenote unmount m; umount -l disk");
    }
}

/// Appends to `m/log` until `write` fails, and never looks at `close`. Returns what was accepted.
fn append_until_refused(sandbox: &Sandbox, keeps_open: bool) -> Vec<u8> {
    let open = || File::options().create(true).append(true).open(sandbox.path("m/log"));
    let (mut accepted, kept) = (Vec::new(), keeps_open.then(|| open().unwrap()));
    for seed in 0..10_000 {
        let line = noise(60_001, seed);
        match kept.as_ref().map_or_else(|| open()?.write(&line), |mut file| file.write(&line)) {
            Ok(length) => accepted.extend(&line[..length]),
            Err(_) => return accepted,
        }
    }
    panic!("no write was refused");
}

#[test]
fn every_append_that_returned_is_kept() {
    for limit in [
        "set quota=8M tank/vault",
        "set refquota=8M tank/vault",
        "set quota=8M tank",
        "pool set size=64M tank",
    ] {
        for keeps_open in [false, true] {
            let Some(sandbox) = Sandbox::with_mount() else { return };
            sandbox.run(&format!("cenote {limit}"));
            let accepted = append_until_refused(&sandbox, keeps_open);
            assert!(accepted.len() > 6 << 20 && sandbox.read("m/log") == accepted, "{limit}");
            sandbox.run(
                "cenote unmount m; cenote cp-out tank/vault:/log .; cenote pool status -x | grep -q healthy",
            );
            assert!(sandbox.read("log") == accepted, "{limit}");
        }
    }
}

#[test]
fn a_file_that_was_opened_with_room_to_spare_is_refused_once_that_has_gone() {
    for squeeze in ["cenote set quota=8M tank/vault", "cenote pool set size=64M tank"] {
        let Some(sandbox) = Sandbox::with_mount() else { return };
        let (mut file, mut accepted) = (File::create(sandbox.path("m/log")).unwrap(), noise(1 << 20, 0));
        file.write_all(&accepted).unwrap();
        sandbox.run(squeeze);
        for line in (1..10_000).map(|seed| noise(60_001, seed)) {
            let Ok(length) = file.write(&line) else { break };
            accepted.extend(&line[..length]);
        }
        drop(file);
        sandbox.run("cenote unmount m; cenote cp-out tank/vault:/log .");
        assert!(accepted.len() < 100 << 20 && sandbox.read("log") == accepted, "{squeeze}");
    }
}

#[test]
fn a_copy_that_runs_out_of_room_leaves_a_prefix() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.write("big", noise(20 << 20, 1));
    sandbox.run(
        "cenote set quota=10M tank/vault; if cp big m/big; then exit 1; fi
         cat m/big > shown; cenote unmount m; cenote cp-out tank/vault:/big kept; cmp shown kept",
    );
    let kept = sandbox.read("kept");
    assert!(kept.len() > 8 << 20 && sandbox.read("big").starts_with(&kept));
}

#[test]
fn a_write_that_cannot_be_kept_is_reported_everywhere() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let (mut file, contents) = (File::create(sandbox.path("m/lost")).unwrap(), noise(100 << 20, 1));
    // The kernel takes one call whole, and this one is larger than the pool has become.
    sandbox.run("cenote pool set size=64M tank");
    let _ = file.write_all(&contents);
    assert_eq!(file.sync_all().unwrap_err().kind(), std::io::ErrorKind::StorageFull);
    drop(file);
    let shown = sandbox.read("m/lost");
    assert!(shown.len() < contents.len() && contents.starts_with(&shown));
    sandbox.transcript(
        "
        $ cenote pool status | grep /lost | xargs
        tank/vault:/lost: out of space
        $ rm m/lost; echo on > m/goes; sync m/goes; cenote snapshot tank/vault@s
        warning: 'tank/vault' has lost writes, which the snapshot lacks; 'cenote pool status tank' lists them
        $ cenote unmount m
        cannot unmount 'm': it is unmounted, but writes that were not fsynced are lost: 'cenote pool status' lists the files, and the cause
        [1]
        $ grep -cm1 'ERROR.*lost: out of space' home/log/tank.log; cenote cp-out tank/vault:/goes -
        1
        on
        $ cenote pool clear tank; cenote pool status -x
        all pools are healthy
        ",
    );
}

#[test]
fn a_mount_outlives_a_full_host_disk_and_keeps_what_it_accepted() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    let _disk = Disk::with_pool(&sandbox);
    sandbox.run("echo first > m/first; cenote snapshot small@s; cat /dev/zero > disk/junk || true");
    let accepted = append_until_refused(&sandbox, true);
    sandbox.run("sync m; cenote destroy small@s; rm disk/junk");
    wait_until("it takes writes again", || sandbox.outcome("head -c 20M /dev/urandom > m/more").0 == 0);
    sandbox.run(
        "cenote unmount m; cenote pool check small; cenote cp-out small:/first -; cenote cp-out small:/log .",
    );
    assert!(sandbox.read("log") == accepted);
}

#[test]
fn a_log_is_replayed_in_a_pool_that_others_have_filled() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.write("data", noise(4 << 20, 1));
    sandbox.run(
        "cenote pool set size=128M tank; cp data m/f; sync m/f
         for at in {0..20}; do echo x | tee >(dd of=data bs=128K seek=$at conv=notrunc status=none) |
             dd of=m/f bs=128K seek=$at conv=notrunc,fsync status=none; wait; done",
    );
    sandbox.kill_server("tank.pool");
    sandbox.run(
        "cenote unmount m; count=0
         for size in 16M 1M 64K; do
             while head -c $size /dev/urandom | cenote cp-in - tank/plain:/$((count += 1)).$RANDOM$RANDOM; do :; done
         done 2> /dev/null
         cenote mount tank/vault m; cmp data m/f; cenote unmount m; cenote cp-out tank/vault:/f - | cmp - data",
    );
}

#[test]
fn a_log_that_a_full_host_has_no_room_to_replay_is_kept() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    let _disk = Disk::with_pool(&sandbox);
    sandbox.write("data", noise(500_000, 1));
    sandbox.run("for n in {1..7}; do cp data m/$n; sync m/$n; done");
    sandbox.kill_server("disk/small.pool");
    sandbox.run(
        "cenote unmount m; cat /dev/zero > disk/junk || true
         cenote mount small m; cmp data m/7; cenote unmount m
         rm disk/junk; cenote cp-out small:/7 - | cmp - data; cenote pool status -x small | grep -q healthy",
    );
}

#[test]
fn commands_count_what_a_mount_has_just_written_or_removed() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.write("data", noise(20 << 20, 1));
    sandbox.run(
        "cenote pool set size=80M tank; cenote cp-in data tank/plain; cenote snapshot tank/plain@s
         cenote send tank/plain@s > stream; cat data data > m/most; cenote snapshot tank/vault@s; cenote destroy tank/vault@s
         rm m/most; df m; cenote receive tank/copy < stream",
    );
}
