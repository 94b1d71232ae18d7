//! What `snapdir`, `atime`, `sync` and the stored mount options do to a mount.

use std::fs::File;
use std::io::Write;

use crate::nbd::{Client, Request};
use crate::support::Sandbox;

#[test]
fn snapshots_come_and_go_at_once_under_zfs() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.transcript(
        "
        $ echo 1 > m/f; ls -A m m/.zfs m/.zfs/snapshot; test -e m/.zfs/snapshot/a
        m:
        f

        m/.zfs:
        snapshot

        m/.zfs/snapshot:
        [1]
        $ cenote snapshot tank/vault@a; echo 2 > m/f; cat m/.zfs/snapshot/a/f m/.snapshots/a/f; cd m/.zfs/snapshot/a; /bin/pwd
        1
        1
        $PWD/m/.zfs/snapshot/a
        $ cenote destroy tank/vault@a; ls m/.zfs/snapshot; cat m/.zfs/snapshot/a/f
        cat: m/.zfs/snapshot/a/f: No such file or directory
        [1]
        $ for n in 3 4; do echo $n > m/f; cenote snapshot tank/vault@a; cat m/.zfs/snapshot/a/f; cenote destroy tank/vault@a; done
        3
        4
        $ cenote snapshot tank/vault@a; cd m/.zfs/snapshot/a; cenote rename tank/vault@a tank/vault@b; ls ..; cat f
        b
        4
        $ touch m/.zfs/new m/.zfs/snapshot/b/f; rmdir m/.zfs/snapshot/b
        touch: cannot touch 'm/.zfs/new': Read-only file system
        touch: cannot touch 'm/.zfs/snapshot/b/f': Read-only file system
        rmdir: failed to remove 'm/.zfs/snapshot/b': Read-only file system
        [1]
        $ cenote set snapdir=visible tank; find m | sort
        m
        m/.zfs
        m/.zfs/snapshot
        m/.zfs/snapshot/b
        m/.zfs/snapshot/b/f
        m/f
        $ touch m/{1..2000}; ls -A m | wc -l; rm m/[0-9]*
        2002
        $ cenote set snapdir=disabled tank/vault; ls -A m m/.zfs m/.snapshots
        ls: cannot access 'm/.zfs': No such file or directory
        ls: cannot access 'm/.snapshots': No such file or directory
        m:
        f
        [2]
        $ echo own > m/.zfs; cenote inherit snapdir tank/vault; ls -A m; cat m/.zfs
        .zfs
        f
        own
        ",
    );
}

#[test]
fn reads_change_access_times_as_the_properties_say() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    // Whether reading a cached file, and listing a directory, changes an access time that is so old.
    let changes = |age: &str| {
        sandbox.run(&format!(
            "for path in m/f m/d; do
                 read() {{ if test -d $path; then ls $path; else cat $path; fi > /dev/null; }}
                 read; touch -ad '{age}' $path; before=$(stat -c '%x' $path) rest=$(stat -c '%y %z' $path); read
                 test \"$(stat -c '%x' $path)\" = \"$before\" && printf no || printf yes
                 test \"$(stat -c '%y %z' $path)\" = \"$rest\"
             done"
        ))
    };
    // A time that lies ahead is the only one that `touch` can leave later than the change time.
    let (old, fresh) = ("2 days ago", "1 hour");
    sandbox.run("echo x > m/f; mkdir m/d");
    for (step, expected) in [
        ("true", ["nono", "nono"]),
        ("cenote set atime=on tank", ["yesyes", "nono"]),
        ("cenote set relatime=off tank/vault", ["yesyes", "yesyes"]),
        ("cenote unmount m; cenote mount -o noatime tank/vault m", ["nono", "nono"]),
        ("cenote unmount m; cenote mount tank/vault m", ["yesyes", "yesyes"]),
        ("cenote set atime=off tank/vault", ["nono", "nono"]),
        ("cenote unmount m; cenote mount -o relatime tank/vault m", ["yesyes", "nono"]),
    ] {
        sandbox.run(step);
        assert_eq!([old, fresh].map(changes), expected, "{step}");
    }
    sandbox.run(
        "touch -ad @1000 m/f; dd if=m/f iflag=noatime of=/dev/null status=none; test $(stat -c %X m/f) = 1000
         cat m/f; seen=$(stat -c %x m/f); cenote unmount m; cenote mount tank/vault m
         test \"$(stat -c %x m/f)\" = \"$seen\"; test $(stat -c %X m/f) != 1000",
    );
}

/// Whether a change is ever lost when the server is killed just after it. A commit may save any one by chance.
fn is_ever_lost(mut is_lost: impl FnMut(u8) -> bool) -> bool {
    (1..=4).any(&mut is_lost)
}

#[test]
fn sync_decides_what_a_crash_keeps_of_a_mount() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    for (sync, calls_fsync, loses) in [
        ("standard", false, true),
        ("standard", true, false),
        ("always", false, false),
        ("disabled", true, true),
    ] {
        let is_lost = |round| {
            let name = format!("m/{sync}-{calls_fsync}-{round}");
            sandbox.run(&format!("touch m/warm; cenote set sync={sync} tank"));
            let mut file = File::create(sandbox.path(&name)).unwrap();
            file.write_all(b"written").unwrap();
            calls_fsync.then(|| file.sync_all().unwrap());
            sandbox.kill_server("tank.pool");
            drop(file);
            sandbox.run("cenote unmount m; cenote inherit sync tank; cenote mount tank/vault m");
            std::fs::read(sandbox.path(&name)).ok().is_none_or(|bytes| bytes != b"written")
        };
        assert_eq!(is_ever_lost(is_lost), loses, "sync={sync}");
    }
    sandbox.run("cenote set sync=always tank; mkdir m/d; ln -s x m/d/l; mv m/warm m/d; chmod 600 m/d/warm");
    sandbox.kill_server("tank.pool");
    sandbox.run(
        "cenote unmount m; cenote set sync=disabled tank; cenote mount tank/vault m; test -L m/d/l
         test $(stat -c %a m/d/warm) = 600; echo last > m/last; cenote unmount m; cenote ls tank/vault:/last",
    );
}

#[test]
fn sync_decides_what_a_crash_keeps_of_a_share() {
    let sandbox = Sandbox::with_pool();
    for (sync, flushes, loses) in [
        ("standard", false, true),
        ("standard", true, false),
        ("always", false, false),
        ("disabled", true, true),
    ] {
        let is_lost = |round| {
            let name = format!("{sync}-{flushes}-{round}");
            sandbox.run(&format!("cenote create -V 1M tank/{name}; cenote share tank/{name} {name}.sock"));
            let (mut client, _) = Client::connect(&sandbox.path(format!("{name}.sock"))).unwrap();
            sandbox.run(&format!("cenote set sync={sync} tank/{name}"));
            let write = Request::Write { offset: 0, bytes: b"written" };
            for request in [write].into_iter().chain(flushes.then_some(Request::Flush)) {
                client.send(0, request).and_then(|()| client.receive()).unwrap();
            }
            sandbox.kill_server("tank.pool");
            sandbox.run(&format!("cenote cp-out tank/{name} {name}"));
            !sandbox.read(&name).starts_with(b"written")
        };
        assert_eq!(is_ever_lost(is_lost), loses, "sync={sync}");
    }
}

#[test]
fn stored_options_reach_the_kernel() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    sandbox.run("cp $(type -P id) m/id; chown 4000 m/id; chmod 4755 m/id; mknod m/null c 1 3");
    let probe = |properties: &str, options: &str| {
        sandbox.run(&format!(
            "cenote unmount m; cenote set {properties} tank; cenote mount -o defaults,{options} tank/vault m
             exec 2> /dev/null
             m/id -u || echo noexec; cat m/null && echo dev; as 4001 ls m > /dev/null && echo open; true"
        ))
    };
    assert_eq!(probe("exec=on", ""), "0\n");
    assert_eq!(probe("exec=off devices=on", ""), "noexec\ndev\n");
    assert_eq!(probe("exec=off devices=on", "exec,nodev,allow_other"), "0\nopen\n");
    assert_eq!(probe("exec=on devices=off allow_other=on", ""), "0\nopen\n");
    assert_eq!(probe("setuid=on", ""), "4000\nopen\n");
    assert_eq!(probe("setuid=on allow_other=off", "nosuid"), "0\n");
}
