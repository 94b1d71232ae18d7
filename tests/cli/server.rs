//! The life of a pool's server, and of its mounts.

use std::process::Stdio;

use crate::support::{Sandbox, noise, wait_until};

#[test]
fn one_process_serves_every_mount_and_ends_with_the_last() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let holders = || {
        sandbox.number("{ find /proc/[0-9]*/fd -lname $PWD/tank.pool || true; } 2> /dev/null | cut -d/ -f3 | sort -u | wc -l")
    };
    sandbox.run("cenote pool set size=2G tank; for n in {1..12}; do mkdir m$n; cenote create tank/$n; cenote mount tank/$n m$n; done");
    wait_until("only the server has the pool open", || holders() == 1);
    assert!(sandbox.number("cenote get -Hpo value available tank") > 1800 << 20);
    sandbox.run("cenote unmount m; echo on > m1/goes; cenote unmount m{1..12}");
    // Other tests' commands may be asking every server about its mounts, which keeps this one for a moment.
    wait_until("the server has ended", || holders() == 0);
    assert_eq!(sandbox.run("ls -A | grep -c sock || true"), "0\n");
    let log = sandbox.run("cut -d' ' -f2- home/log/tank.log");
    assert!(log.contains("INFO  mounted tank/12 ") && log.ends_with("has nothing left to serve\n"), "{log}");
    assert!(!log.contains("goes"), "{log}");
}

#[test]
fn serve_stays_without_mounts_and_unmounts_when_it_is_told_to_end() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.run("cenote unmount m");
    let mut server = sandbox.shell("exec cenote serve --memory 32M tank 2> said").spawn().unwrap();
    wait_until("it serves", || sandbox.server("tank.pool") == Some(server.id()));
    sandbox.run("cenote mount tank/vault m; cenote unmount m; cenote mount tank/vault m; echo kept > m/f");
    let (id, (status, refusal)) = (server.id(), sandbox.outcome("cenote serve tank"));
    assert_eq!((status, refusal), (1, format!("cannot serve 'tank': process {id} serves it already\n")));
    sandbox.run(&format!("kill {id}"));
    assert!(server.wait().unwrap().success());
    assert_eq!(
        sandbox.run("ls m; cenote cp-out tank/vault:/f -; grep -c ' mounted tank/vault' said"),
        "kept\n2\n"
    );
}

#[test]
fn a_mount_in_the_foreground_returns_when_it_ends_although_it_serves_others() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.run("cenote unmount m; mkdir p");
    let mut first =
        sandbox.shell("exec cenote mount --foreground tank/vault m").stdout(Stdio::null()).spawn().unwrap();
    wait_until("it is mounted", || sandbox.outcome("mountpoint m").0 == 0);
    sandbox.run(&format!("cenote mount tank/plain p; echo kept > m/f; kill {}", first.id()));
    assert!(first.wait().unwrap().success());
    assert_eq!(
        sandbox.run("ls m; echo on > p/f; sync p/f; cenote cp-out tank/{vault,plain}:/f -"),
        "kept\non\n"
    );
}

#[test]
fn mounts_are_live_lingering_or_dead() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    let states = || sandbox.run("cenote mount -Hv 2> /dev/null | { grep $PWD/ || true; } | cut -f1,3");
    sandbox.run("mkdir p b; cenote mount tank/plain p; mount --bind m b; echo bound > b/f; cenote unmount m; umount b");
    assert_eq!(states(), "tank/plain\tlive\n");

    sandbox.run("cenote mount tank/vault m");
    let mut holder = sandbox
        .shell("exec 3>> m/f; echo held >&3; touch ready; read")
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    wait_until("the file is open", || sandbox.path("ready").exists());
    sandbox.run("umount -l m");
    assert_eq!(states(), "tank/plain\tlive\ntank/vault\tlingering\n");
    sandbox.transcript(
        "
        $ cenote cp-out tank/vault:/f -
        bound
        held
        $ cenote pool export tank
        cannot export 'tank': dataset is busy: 'tank/vault' is still in use, through a bind mount, another namespace or an open file
        [1]
        $ cenote mount tank/plain p
        ",
    );
    drop(holder.stdin.take());
    holder.wait().unwrap();
    sandbox.kill_server("tank.pool");
    assert_eq!(states(), "tank/plain\tdead\n");
}

#[test]
fn unmount_commits_and_answers_beside_another_mount_namespace() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    let script = "exec unshare -m bash -c 'exec 3> m/f; echo inside >&3; touch ready; read'";
    let mut holder = sandbox.shell(script).stdin(Stdio::piped()).spawn().unwrap();
    wait_until("the file is open", || sandbox.path("ready").exists());
    sandbox.run("cenote unmount m");
    sandbox.kill_server("tank.pool");
    drop(holder.stdin.take());
    holder.wait().unwrap();
    assert_eq!(sandbox.run("cenote cp-out tank/vault:/f -"), "inside\n");
}

#[test]
fn export_unmounts_from_the_inside_out() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let printed = sandbox.run(
        "mkdir m/inner; cenote mount tank/plain m/inner; echo kept > m/inner/f
         cenote unmount m || true; cenote pool export tank; ls m; cenote --pool tank.pool cp-out tank/plain:/f -",
    );
    assert_eq!(
        printed,
        "cannot unmount 'm': dataset is busy: '$PWD/m/inner' is mounted inside it; unmount that first\nkept\n"
    );
}

#[test]
fn a_mounted_dataset_is_rolled_back_and_overwritten_in_place() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.transcript(
        "
        $ echo old > m/f; echo gone > m/g; cenote snapshot tank/vault@1; cenote send tank/vault@1 | cenote receive -o keylocation=key tank/copy
        $ echo newer > m/f; rm m/g; mkdir m/d; cat m/f; ls m/g 2> /dev/null; cenote rollback tank/vault@1; ls m; cat m/*
        newer
        f
        g
        old
        gone
        $ exec 3>> m/f; echo stale >&3; cenote rollback tank/vault@1; exec 3>&-; cat m/f
        old
        $ mkdir c; cenote mount tank/copy c; echo local > c/f; touch c/extra; echo sent > m/f; cenote snapshot tank/vault@2
        $ cenote send -i @1 tank/vault@2 | cenote receive -F tank/copy; ls c; cat c/f; echo on >> c/f; cenote cp-out tank/copy:/f -
        f
        g
        sent
        sent
        on
        ",
    );
}

#[test]
fn a_writer_that_races_with_a_rollback_never_reaches_another_file() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let printed = sandbox.run(
        "echo old > m/kept; cenote snapshot tank/vault@s
         for round in {1..8}; do
             mv m/kept m/moved; touch go; while test -e go; do echo stray >> m/moved || true; done 2> /dev/null &
             until grep -q stray m/moved; do :; done
             cenote rollback tank/vault@s; rm go; wait; cenote cp-out tank/vault:/kept -
         done",
    );
    assert_eq!(printed, "old\n".repeat(8));
}

#[test]
fn root_sees_and_clears_the_dead_mount_of_a_user() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    sandbox.write(
        "script",
        "set -e; mount -t tmpfs -o dev none nodes; mknod -m 666 nodes/fuse c 10 229; mount --bind nodes/fuse /dev/fuse
         chown 65534 tank.pool m; cp $(which cenote) .; mkdir own; chown 65534 own
         as 65534 ./cenote --pool tank.pool create tank/own
         CENOTE_HOME=own as 65534 ./cenote --pool tank.pool mount tank/own m; as 65534 sh -c 'echo kept > m/f'
         cenote snapshot tank/own@s; cenote cp-out tank/own@s:/f -
         state() { cenote mount -Hv 2> /dev/null | grep $PWD/m | cut -f3; }
         state; kill -9 $(grep -o 'process [0-9]*' own/log/tank.log | cut -d' ' -f2)
         for try in {1..100}; do test $(state) = live || break; sleep 0.1; done; state; cenote unmount m",
    );
    assert_eq!(sandbox.run("cenote unmount m; mkdir nodes;  unshare -m bash script"), "kept\nlive\ndead\n");
}

#[test]
fn a_remount_changes_the_memory_budget() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    let budgets = sandbox.run(
        "mkdir p; cenote mount -o memory=64M tank/plain p; cenote mount -o remount,memory=1G tank/vault
         cenote mount -o remount,noexec tank/vault; cenote mount -o remount,memory=16M tank/vault
         grep -o 'budget is .*' home/log/tank.log",
    );
    assert_eq!(budgets, "budget is 1G\nbudget is 64M\n");
}

#[test]
fn a_grown_device_is_used_without_a_remount() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    sandbox.write("data", noise(90 << 20, 1));
    sandbox.run(
        "truncate -s 70M disk; device=$(losetup -f --show disk); trap 'cenote unmount m; losetup -d $device' EXIT
         cenote unmount m; cenote pool create grown $device; cenote mount grown m
         truncate -s 300M disk; losetup -c $device; cp data m/; sync m/data; cmp data m/data",
    );
}

#[test]
fn a_disk_has_one_writer_under_any_name() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    let printed = sandbox.run(
        "truncate -s 70M disk; device=$(losetup -f --show disk); trap 'cenote unmount m; losetup -d $device' EXIT
         cenote unmount m; cenote pool create one $device; cenote mount one m; echo kept > m/f; cp -a $device node
         if mkswap $device; then exit 1; fi &> /dev/null
         cenote --pool node snapshot one@s; sync m; cenote pool check one > /dev/null; cat m/.snapshots/s/f",
    );
    assert_eq!(printed, "kept\n");
}

#[test]
fn a_missing_fuse_device_is_named() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    let (status, printed) =
        sandbox.outcome("mkdir p; unshare -m sh -c 'mount -t tmpfs none /dev; cenote mount tank/plain p'");
    assert!(status == 1 && printed.contains("there is no /dev/fuse"), "{printed}");
}
