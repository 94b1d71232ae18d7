//! Coming back after a reboot: the units, and the commands that they run.

use crate::namespace::Machine;
use crate::support::{Sandbox, join_private_keyring};

/// `run_unit UNIT KIND` runs a unit's lines of that kind, as systemd would: in order, in `/`, and without a terminal.
const RUN_UNIT: &str = r#"
run_unit() {
    sed -n "s/^$2=//p" "units/$1" | while read -r line; do
        command=${line#-}
        (cd /; eval "${command#:}" < /dev/null) || [[ $line == -* ]] || exit
    done
}
"#;

fn run_units(machine: &Machine, kind: &str, units: &[&str]) -> String {
    machine.run(&format!("{RUN_UNIT}for unit in {}; do run_unit $unit.service {kind}; done", units.join(" ")))
}

/// Loses what a power cut would: the servers, the mounts, the loaded keys and `/run`.
fn cut_power(machine: &Machine, pools: &[&str]) {
    pools.iter().for_each(|file| machine.kill_server(file));
    machine.run("findmnt -rno TARGET -t fuse.cenote | sort -r | xargs -r umount -ilc; rm -rf /run/*");
    assert!(join_private_keyring());
}

fn reboots(flags: &str, units: &[&str]) {
    let Some(machine) = Machine::new().filter(|_| join_private_keyring()) else { return };
    machine.run(&format!(
        "cenote install {flags} --dir units units; sed -i 's/--wait 20/--wait 1/' units/*
         cenote set mountpoint=$PWD/tank tank
         echo 'the first one' | cenote create $ENCRYPTED tank/first
         echo 'the second one' | cenote create $ENCRYPTED tank/second
         echo 'of a backup' | cenote create $ENCRYPTED -o canmount=noauto tank/backup
         cenote create -V 1M -o sharenbd=/run/disks/vm.sock tank/vault/vm
         cenote pool create -m $PWD/absent absent; cenote pool create -m $PWD/pair pair mirror one two
         cenote unmount absent; cenote unmount pair; mv absent.pool elsewhere
         cp two stale; cenote snapshot pair@new; cp stale two
         printf '%s\\n' 'the first one' 'the second one' | cenote mount -a -l || true; cenote share tank/vault/vm
         echo kept > tank/second/file; sync tank/second/file"
    ));
    machine.run("cenote unmount pair; cp stale two");
    cut_power(&machine, &["tank.pool"]);

    machine.answer(&["wrong one", "wrong again", "and again", "the second one"]);
    let log = run_units(&machine, "ExecStart", units);
    assert!(log.contains("cannot open 'absent'") && log.contains("wrong key for 'tank/first'"), "{log}");
    machine.transcript(
        "
        $ cenote mount -H | cut -f 1 | sort | xargs; cat tank/second/file; wc -l < questions
        pair tank tank/plain tank/second tank/vault
        kept
        4
        $ cenote share -H 2> /dev/null | cut -f 1,2; cenote get -Ho value keystatus tank/second
        tank/vault/vm\tnbd+unix:///?socket=/run/disks/vm.sock
        available
        $ cenote pool export absent; cenote pool list -Ho health pair 2> /dev/null
        DEGRADED
        ",
    );
    run_units(&machine, "ExecStart", &["cenote-resilver", "cenote-scrub"]);
    assert_eq!(
        machine.run("cenote pool list -Ho health pair; cenote pool status | grep -c 'scrub.* 0 '"),
        "ONLINE\n2\n"
    );

    let reversed: Vec<_> = units.iter().rev().copied().collect();
    let stop = format!(
        "{RUN_UNIT}exec 3> tank/plain/open; echo unsynced >&3; for unit in {}; do run_unit $unit.service ExecStop; done",
        reversed.join(" ")
    );
    assert_eq!(machine.run(&stop), "");
    assert_eq!(machine.server("tank.pool"), None);
    assert_eq!(machine.run("cenote mount -H; ls /run/disks; cenote cp-out tank/plain:/open -"), "unsynced\n");
}

#[test]
fn the_systems_units_bring_back_all_that_can_be() {
    reboots("", &["cenote", "cenote-network"]);
}

#[test]
fn a_users_units_bring_back_all_that_can_be() {
    reboots("--user", &["cenote"]);
}

#[test]
fn systemd_accepts_the_units_and_their_order() {
    Sandbox::new().transcript(
        r#"
        $ mkdir 'a b%n$HOME'; ln -s $(command -v cenote) 'a b%n$HOME'
        $ CENOTE_HOME='/a "b" %n\' cenote -q install --program 'a b%n$HOME/cenote' --dir system units > /dev/null
        $ cenote -q install --user --dir user units > /dev/null
        $ mkdir system/multi-user.target.wants; ln -s ../cenote.service system/multi-user.target.wants
        $ SYSTEMD_UNIT_PATH=$PWD/system: systemd-analyze verify --man=no multi-user.target system/cenote* |& grep -i cenote
        [1]
        $ XDG_RUNTIME_DIR=$PWD systemd-analyze verify --man=no --user user/*
        $ SYSTEMD_LOG_LEVEL=debug systemd-analyze verify --man=no system/cenote-scrub.service |& sed -n 's/^\s*Environment: CENOTE_HOME=//p'
        /a "b" %n\
        $ rm 'a b%n$HOME/cenote'; systemd-analyze verify --man=no system/cenote-scrub.service |& grep -o 'Command .* is not executable' | uniq
        Command $PWD/a b%n$HOME/cenote is not executable
        [1]
        "#,
    );
}

#[test]
fn reopen_finds_disks_that_are_late_or_renamed() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    let script = "
        truncate -s 64M a b c d; mkdir dev
        for disk in a b c d; do ln -s $(losetup -f --show $disk) dev/$disk; done
        trap \"losetup -d $(readlink dev/* | xargs)\" EXIT
        cenote pool create pair mirror dev/a dev/b; cenote pool create lone dev/c
        CENOTE_HOME=stranger cenote pool create lone dev/d; cenote create lone/mine

        mv dev/a dev/swap; mv dev/c dev/a; mv dev/swap dev/c; mv dev/b late
        { until [[ $(tr '\\0' ' ' < home/pools/pair) == *dev/c* ]]; do sleep 0.01; done; mv late dev/e; } &
        cenote pool reopen --wait 100
        cenote pool list -Ho name,health lone pair; cenote list -Hro name lone

        mv dev/a gone; cenote pool reopen lone || mv dev/d dev/a
        cenote pool reopen lone || echo refused";
    let printed = sandbox.run(script);
    let lines: Vec<_> = printed.lines().collect();
    assert_eq!(lines[..4], ["lone\tONLINE", "pair\tONLINE", "lone", "lone/mine"], "{printed}");
    assert!(printed.ends_with("another pool of that name is now in '$PWD/dev/a'\nrefused\n"), "{printed}");
}

#[test]
fn reopen_takes_a_file_only_from_where_it_is_told_to_look() {
    Sandbox::with_pool().transcript(
        "
        $ mv tank.pool copy.pool; cenote pool reopen 2> /dev/null
        [1]
        $ cenote pool reopen -d .; cenote list -Ho name tank
        tank
        $ cenote --only buckets pool list -Ho name 2> /dev/null; cenote --only local pool list -Ho name
        tank
        ",
    );
}

#[test]
fn volumes_are_shared_where_their_property_says() {
    Sandbox::with_pool().transcript(
        r"
        $ cenote create -V 1M -o sharenbd=$PWD/run/a.sock tank/a; cenote create -V 1M tank/b; cenote share tank/b
        cannot share 'tank/b': it has no 'sharenbd' property
        name a socket or --listen, or set that property
        [1]
        $ cenote set sharenbd=b.sock tank/b
        cannot set property for 'tank/b': 'sharenbd' must be off, /SOCKET, HOST:PORT or HOST:PORT,tls=/DIR, not 'b.sock'
        [1]
        $ cenote set sharenbd=$PWD/b.sock tank/plain
        cannot set property for 'tank/plain': 'sharenbd' applies only to a volume
        [1]
        $ cenote set sharenbd=127.0.0.1:0,tls=$PWD/missing tank/b; cenote share -a 2>&1 | grep -c missing/; cenote share -H | cut -f 1
        1
        tank/a
        $ cenote set sharenbd=127.0.0.1:0 tank/b; cenote create -V 1M -o sharenbd=$PWD/c.sock tank/vault/c
        $ cenote share -a; cenote share -a; cenote share -H | cut -f 1,2 | sed 's/:[0-9]*$//'
        tank/a	nbd+unix:///?socket=$PWD/run/a.sock
        tank/b	nbd://127.0.0.1
        $ cenote share tank/vault/c; cenote unshare -a; cenote share -H; cenote unshare -a
        $ cenote snapshot tank/a@s; cenote clone tank/a@s tank/clone; cenote send -R tank/a@s > stream; cenote receive tank/copy < stream
        $ grep -c sharenbd stream; cenote get -Ho value,received sharenbd tank/clone tank/copy
        0
        off	-
        off	-
        ",
    );
}

#[test]
fn ask_password_asks_for_new_secrets_twice() {
    let Some(machine) = Machine::new() else { return };
    machine.answer(&["a new secret", "a slip of it", "a new secret", "a new secret"]);
    machine.transcript(
        "
        $ cenote --ask-password create $ENCRYPTED tank/new; cat questions
        Enter new passphrase for 'tank/new':
        Re-enter new passphrase:
        the passphrases do not match; try again. Enter new passphrase for 'tank/new':
        Re-enter new passphrase:
        $ echo 'a new secret' | cenote ls tank/new
        $ PATH=/nowhere bin/cenote --ask-password ls tank/new
        cannot unlock 'tank/new': cannot run systemd-ask-password: no such file or directory
        [3]
        ",
    );
}
