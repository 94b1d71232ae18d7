//! The other commands while a dataset is mounted, and after its server has been killed.

use std::fs::File;
use std::io::Write;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::support::{Sandbox, noise, wait_until};

#[test]
fn a_snapshot_has_every_write_that_has_returned() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let mut open = File::create(sandbox.path("m/open")).unwrap();
    open.write_all(b"not synced\n").unwrap();
    sandbox.run("cenote snapshot -r tank@first");
    open.write_all(b"later\n").unwrap();
    sandbox.transcript(
        "
        $ cenote cp-out tank/vault@first:/open tank/vault:/open -
        not synced
        not synced
        later
        $ cenote diff tank/vault@first
        M\t/open
        $ ls -A m m/.snapshots; cat m/.snapshots/first/open; rm m/.snapshots/first/open
        m:
        open
        
        m/.snapshots:
        first
        not synced
        rm: cannot remove 'm/.snapshots/first/open': Read-only file system
        [1]
        $ mkdir s; cenote mount tank/vault@first s; cat s/open; touch s/new
        not synced
        touch: cannot touch 's/new': Read-only file system
        [1]
        $ cenote destroy tank/vault@first
        cannot destroy 'tank/vault@first': dataset is busy: 'tank/vault@first' is mounted; unmount it first
        [1]
        $ cenote unmount tank/vault@first; cenote destroy tank/vault@first; ls m/.snapshots
        ",
    );
}

/// Punching thousands of short holes once stalled a database for seconds.
#[test]
fn beside_a_program_that_syncs_only_long_runs_go_back_to_the_host_until_a_trim() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.write("large", noise(16 << 20, 1));
    sandbox.run("mkdir tree; split -b 64K -d -a 3 large tree/");
    sandbox.run("cenote cp-in large tank; cenote cp-in -r tree tank");
    let mib_on_host = || sandbox.number("du -m tank.pool | cut -f1");
    let (full, is_done) = (mib_on_host(), AtomicBool::new(false));
    let mut file = File::create(sandbox.path("m/log")).unwrap();
    let mut sync = || file.write_all(b"line\n").and_then(|()| file.sync_data()).unwrap();
    // The first one commits, and gives the dataset its log.
    (0..2).for_each(|_| sync());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                sync();
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        let after = |script| (sandbox.outcome(script).0, mib_on_host());
        let steps = ["cenote rm tank:/tree/{000..255..2}", "cenote rm tank:/large", "cenote pool trim tank"]
            .map(after);
        is_done.store(true, Relaxed);
        let [(0, short), (0, long), (0, trimmed)] = steps else { panic!("{steps:?}") };
        assert!(short + 2 >= full && long + 12 <= short && trimmed + 5 <= long, "{full}, and then {steps:?}");
    });
}

#[test]
fn copies_and_removals_show_through_the_mount_at_once() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.transcript(
        "
        $ mkdir m/d; echo old > m/d/f; cat m/d/f; echo longer | cenote cp-in - tank/vault:/d/f; cat m/d/f
        old
        longer
        $ cenote mv tank/vault:/d tank/vault:/e; ls m m/e; ls m/d
        m:
        e
        
        m/e:
        f
        ls: cannot access 'm/d': No such file or directory
        [2]
        $ exec 3< m/e/f; cenote rm -r tank/vault:/e; ls m; cat <&3
        longer
        $ echo x > m/x; cenote cp-in m/x tank/vault:/y; cenote cp-out tank/vault:/y m/z; cat m/y m/z
        x
        x
        $ cenote set recordsize=8K tank/vault; touch m/small; stat -c %o m/small
        8192
        $ cenote destroy -r tank/vault
        cannot destroy 'tank/vault': dataset is busy: 'tank/vault' is mounted; unmount it first
        [1]
        $ cenote pool destroy tank
        cannot destroy 'tank': pool is busy: a dataset is mounted, shared or being copied into
        [1]
        $ mv key away; cenote get -Ho value keystatus tank/vault; cenote ls tank/vault:/x; mv away key
        available
        x
        $ cenote rename tank/vault tank/safe; cenote pool scrub tank > /dev/null; cenote pool check tank > /dev/null
        $ cenote unmount tank/safe
        ",
    );
}

#[test]
fn a_copy_takes_turns_with_the_mounts_that_feed_it() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.write("data", noise(40 << 20, 1));
    // The mounts cannot hold this much, so they must commit while the copy is under way.
    sandbox.run(
        "cenote unmount m; mkdir p; cenote mount -o memory=16M tank/vault m; cenote mount -o memory=16M tank/plain p
         tee m/teed p/teed < data | cenote cp-in - tank/vault:/piped
         (for round in 1 2 3; do cp data m/busy; done) & cenote cp-in m/teed tank/vault:/again; wait $!
         for copy in m/teed p/teed m/piped m/again m/busy; do cmp data $copy; done",
    );
}

#[test]
fn a_copy_that_has_stored_nothing_yet_keeps_its_inode_number() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    // More than a pipe holds, so the copy has begun, and less than a batch.
    let printed = sandbox.run(
        "(head -c 200K /dev/zero; echo mine > m/mine; sync m/mine; echo piped) | cenote cp-in - tank/vault:/piped
         cat m/mine; tail -c 6 m/piped",
    );
    assert_eq!(printed, "mine\npiped\n");
}

#[test]
fn a_replica_that_was_mounted_and_read_takes_the_next_increment() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.transcript(
        "
        $ echo one > m/f; echo gone > m/g; exec 3> m/orphan; rm m/orphan; cenote snapshot tank/vault@1
        $ cenote send tank/vault@1 | cenote receive tank/replica; mkdir r; cenote mount tank/replica r; cat r/f r/g
        one
        gone
        $ echo two >> m/f; rm m/g; cenote snapshot tank/vault@2; cenote send -i @1 tank/vault@2 | cenote receive tank/replica
        $ cat r/*; cenote unmount r
        one
        two
        $ cenote snapshot tank/vault@3; cenote send -i @2 tank/vault@3 | cenote receive tank/replica
        ",
    );
}

/// Mounts `tank/vault` again, runs `script`, and kills the server. A first `fsync` gives the dataset its log.
fn kill_after(sandbox: &Sandbox, script: &str) {
    sandbox.run("cenote unmount m");
    let mut server =
        sandbox.shell("exec cenote mount --foreground tank/vault m").stdout(Stdio::null()).spawn().unwrap();
    wait_until("it is mounted", || sandbox.outcome("cenote mount | grep -q $PWD/m").0 == 0);
    let outcome = sandbox.outcome(&format!("set -e; touch m; sync m\n{script}\nkill -9 {}", server.id()));
    server.kill().and_then(|()| server.wait()).unwrap();
    assert_eq!(outcome, (0, String::new()));
}

#[test]
fn what_was_synced_outlives_the_server() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    kill_after(
        &sandbox,
        "exec 3> m/orphan; rm m/orphan; head -c 4M /dev/urandom >&3; df m > /dev/null; echo kept > m/f; sync m/f",
    );
    sandbox.transcript(
        "
        $ cenote mount tank/vault m
        cannot mount 'tank/vault': 'm' is busy: something is mounted there, or was until its server died; unmount that first
        [1]
        $ cenote unmount tank/vault; cenote cp-out tank/vault:/f -; cenote pool check tank > /dev/null
        kept
        $ cenote mount tank/vault m; cat m/f; test $(cenote get -Hpo value referenced tank/vault) -lt 100000
        kept
        ",
    );
}

#[test]
fn a_mount_follows_the_pool_to_new_members() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    kill_after(
        &sandbox,
        "echo one > m/f; cenote pool replace tank tank.pool b > /dev/null; rm tank.pool
         cenote pool destroy tank 2>&1 | grep -q mounted || test ${PIPESTATUS[1]} = 0
         cenote pool attach tank b c > /dev/null; echo two >> m/f; sync m/f",
    );
    let printed = sandbox.run(
        "cenote unmount m; for it in b c; do cenote --pool $it cp-out tank/vault:/f - 2> /dev/null; done",
    );
    assert_eq!(printed, "one\ntwo\n".repeat(2));
}

#[test]
fn a_log_outlives_the_members_that_it_was_written_to() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.run(
        "cenote unmount m; cenote pool destroy tank; cenote pool create tank raidz1 a b c
         cenote create -o encryption=on -o keyformat=raw -o keylocation=key tank/vault; cenote mount tank/vault m",
    );
    sandbox.write("logged", noise(100_000, 1));
    kill_after(&sandbox, "cp logged m/f; sync m/f");
    let printed = sandbox.run(
        "cenote unmount m; mv key away; rm a
         for it in a b c; do cenote pool replace tank $it new-$it; done; cenote snapshot tank/vault@locked
         mv away key; rm new-b; cenote cp-out tank/vault:/f - | cmp - logged",
    );
    assert!(printed.contains("log"), "the file was committed, and so proves nothing: {printed}");
}

#[test]
fn a_locked_dataset_keeps_its_log() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.run(
        "cenote snapshot tank/vault@1; cenote send tank/vault@1 | cenote receive tank/replica
         cenote snapshot tank/replica@2",
    );
    kill_after(&sandbox, "echo kept > m/f; sync m/f");
    sandbox.transcript(
        "
        $ cenote unmount m; mv key away; cenote send -i @1 tank/replica@2 | cenote receive tank/vault
        cannot receive 'tank/vault': destination 'tank/vault' has been modified since the incremental source 'tank/vault@1'; use -F to roll back to that
        [1]
        $ cenote snapshot tank/vault@keyless; mv away key
        warning: 'tank/vault' has fsynced writes in the log of a mount that died, which the snapshot lacks; they need the key, so mount it, or take the snapshot with --key-file
        $ cenote snapshot tank/vault@whole; cenote ls tank/vault@keyless; cenote ls tank/vault@whole
        f
        $ cenote mount tank/vault m
        ",
    );
    kill_after(&sandbox, "echo dropped > m/g; sync m/g");
    assert_eq!(
        sandbox.run("cenote unmount m; cenote rollback tank/vault@whole; cenote ls tank/vault"),
        "f\n"
    );
}
