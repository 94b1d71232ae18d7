//! Mounts that follow `mountpoint` and the other properties.

use std::process::{Child, Stdio};

use crate::support::{Sandbox, isolate_mounts, join_private_keyring, wait_until};

/// Prints the sandbox's mounts as `NAME DIRECTORY`, in the order of their directories.
const MOUNTS: &str =
    r#"findmnt -rno SOURCE,TARGET | { grep " $PWD/" || true; } | sed "s| $PWD/| |" | sort -k2"#;

/// With `tank` on `t`, and so `tank/plain` and `tank/vault` beneath that.
fn placed() -> Option<Sandbox> {
    let sandbox = Sandbox::with_mount_as_root()?;
    sandbox.write("mounts", MOUNTS);
    sandbox.run("cenote set mountpoint=$PWD/t tank");
    Some(sandbox)
}

/// Starts a program that keeps `file` open for writing, and has written to it.
fn hold(sandbox: &Sandbox, file: &str) -> Child {
    let script = format!("exec 3>> {file}; echo held >&3; touch ready; read; ! echo late 2> /dev/null >&3");
    let holder = sandbox.shell(&script).stdin(Stdio::piped()).spawn().unwrap();
    wait_until("the file is open", || std::fs::remove_file(sandbox.path("ready")).is_ok());
    holder
}

/// Lets that program write again. True if that failed.
fn release(mut holder: Child) -> bool {
    drop(holder.stdin.take());
    holder.wait().unwrap().success()
}

#[test]
fn mounts_follow_create_rename_set_and_destroy() {
    let Some(sandbox) = placed() else { return };
    sandbox.transcript(
        "
        $ . ./mounts
        tank t
        tank/plain t/plain
        tank/vault t/vault
        $ cenote create -p tank/vault/a/b; echo kept > t/vault/a/b/f; cenote create -u tank/later
        $ cenote create -o canmount=noauto tank/cold; cenote create -o canmount=off tank/off; cenote create tank/off/in
        $ cenote create -o mountpoint=$PWD/far/away tank/vault/a/own; cenote rename tank/vault/a tank/vault/z; . ./mounts
        tank/vault/z/own far/away
        tank t
        tank/off/in t/off/in
        tank/plain t/plain
        tank/vault t/vault
        tank/vault/z t/vault/z
        tank/vault/z/b t/vault/z/b
        $ ls t/vault; rm key; cenote set mountpoint=$PWD/v tank/vault; cat v/z/b/f; ls t
        z
        kept
        off
        plain
        $ cenote snapshot tank/vault/z/b@1; cenote clone tank/vault/z/b@1 tank/copy; cat t/copy/f
        kept
        $ cenote destroy -R tank/vault/z; cenote destroy -r tank/off; cenote inherit mountpoint tank/vault; ls -d far v; ls t
        ls: cannot access 'far': No such file or directory
        ls: cannot access 'v': No such file or directory
        plain
        vault
        $ cenote set canmount=off tank/plain; cenote mount -av; cenote mount tank/cold; cenote set mountpoint=none tank/vault
        mounted tank/later
        $ cenote list -Ho name,mountpoint,mounted
        tank\t$PWD/t\tyes
        tank/cold\t$PWD/t/cold\tyes
        tank/later\t$PWD/t/later\tyes
        tank/plain\t$PWD/t/plain\tno
        tank/vault\tnone\tno
        $ cenote unmount tank; . ./mounts; cenote mount -R tank; cenote unmount -a; . ./mounts
        ",
    );
}

#[test]
fn a_directory_with_files_is_never_covered() {
    let Some(sandbox) = placed() else { return };
    sandbox.transcript(
        "
        $ mkdir etc empty; echo precious > etc/passwd; cenote create -o mountpoint=$PWD/etc tank/evil
        cannot mount '$PWD/etc': directory is not empty
        a mount would hide what is in it; move that away, or choose another mountpoint
        [1]
        $ cenote snapshot tank/evil@1; cenote send -p tank/evil@1 | cenote receive tank/copy; cat etc/passwd
        warning: cannot mount '$PWD/etc': directory is not empty
        precious
        $ cenote pool create -m $PWD/etc other; ls other.pool 2> /dev/null
        cannot create 'other': mountpoint '$PWD/etc' exists and is not empty
        use -m to choose another
        [2]
        $ cenote mount -O tank/evil; ls etc; cenote destroy -r tank/evil; cenote destroy -r tank/copy; ls etc
        passwd
        $ ln -s $PWD/empty t/plain/link; cenote create tank/plain/link
        cannot mount '$PWD/t/plain/link': failed to create mountpoint: '$PWD/t/plain/link' is a symbolic link
        [1]
        $ cenote create -o mountpoint=$PWD/t/plain tank/second
        cannot mount 'tank/second': 'tank/plain' is mounted on '$PWD/t/plain' already
        [1]
        $ cenote create -o mountpoint=$PWD/empty tank/guest; cenote destroy tank/guest; ls -d empty
        empty
        ",
    );
}

#[test]
fn a_busy_mount_leaves_everything_as_it_was_unless_it_is_forced() {
    let Some(sandbox) = placed() else { return };
    sandbox.run("cenote create -p tank/plain/in/most");
    let holder = hold(&sandbox, "t/plain/f");
    let before = sandbox.run(". ./mounts; cenote list -Ho name,mountpoint");
    for command in ["set mountpoint=$PWD/new tank", "rename tank/plain tank/new", "destroy -r tank/plain"] {
        let refusal = "cannot unmount '$PWD/t/plain': dataset is busy: a program has a file open in it, or is working in it\n";
        assert_eq!(sandbox.outcome(&format!("cenote {command}")), (1, refusal.into()));
        assert_eq!(sandbox.run(". ./mounts; cenote list -Ho name,mountpoint"), before);
    }
    sandbox.run("cenote set mountpoint=$PWD/t tank; cenote rename -f tank/plain tank/new");
    assert!(release(holder), "a write was accepted after the mount had gone");
    assert_eq!(sandbox.run("cat t/new/f; ls t/new/in"), "held\nmost\n");

    for command in
        ["unmount -f tank/new; cenote mount -a", "pool export -f tank; cenote pool import tank.pool"]
    {
        let holder = hold(&sandbox, "t/new/g");
        assert_eq!(sandbox.run(&format!("cenote {command}; cat t/new/g; rm t/new/g")), "held\n");
        assert!(release(holder));
    }
    let holder = hold(&sandbox, "t/new/g");
    assert_eq!(
        sandbox.run("cenote destroy -rf tank/new; cenote pool destroy tank; . ./mounts; test ! -e t"),
        ""
    );
    assert!(release(holder));
}

#[test]
fn a_forced_unmount_keeps_every_write_that_returned() {
    let Some(sandbox) = placed() else { return };
    let script = "exec 3> t/vault/f; n=0; while echo $((n + 1)) 2> /dev/null >&3; do n=$((n + 1)); done; echo $n > last";
    let mut writer = sandbox.shell(script).spawn().unwrap();
    wait_until("it writes", || sandbox.path("t/vault/f").metadata().is_ok_and(|file| file.len() > 1000));
    sandbox.run("cenote unmount -f tank/vault");
    writer.wait().unwrap();
    // The write that failed may have arrived too.
    sandbox.run("cenote cp-out tank/vault:/f f; seq $(< last) | cmp - <(head -n $(< last) f)");
}

#[test]
fn keys_decide_what_is_mounted() {
    let Some(sandbox) = placed().filter(|_| join_private_keyring()) else { return };
    sandbox.transcript(
        "
        $ cenote create -o encryption=off tank/vault/open; cenote create tank/vault/shut; echo seen > t/vault/open/f
        $ cenote pool export tank; ls -d t; cenote pool import tank.pool; . ./mounts
        ls: cannot access 't': No such file or directory
        tank t
        tank/plain t/plain
        tank/vault/open t/vault/open
        $ cenote mount -al; cat t/vault/open/f; ls t/vault; cenote unmount -a; cenote get -Ho value keystatus tank/vault
        seen
        open
        shut
        available
        $ cenote mount -a; cenote unmount -u tank/vault; cenote get -Ho value keystatus tank/vault
        unavailable
        $ cenote set canmount=off tank/vault; cenote mount -al; cenote unmount -au; cenote get -Ho value keystatus tank/vault
        unavailable
        $ cenote set canmount=on tank/vault; cenote mount tank
        $ mv key hidden; cenote mount -al 2>&1 | cut -d: -f1 | sed -n 1p; . ./mounts | tail -1; mv hidden key
        cannot load key for 'tank/vault'
        tank/vault/open t/vault/open
        $ cenote pool export tank; cenote pool import -N tank.pool; . ./mounts; cenote pool export tank
        $ cenote pool import -l -R $PWD/alt tank.pool; cenote list -Ho mountpoint tank/vault; ls alt$PWD/t/vault
        $PWD/alt$PWD/t/vault
        open
        shut
        $ cenote pool export tank; ls -d alt; cenote pool import -N tank.pool; cenote list -Ho mountpoint tank
        ls: cannot access 'alt': No such file or directory
        $PWD/t
        ",
    );
}

#[test]
fn mount_all_mends_what_a_dead_server_has_left() {
    let Some(sandbox) = placed() else { return };
    sandbox.run("echo kept > t/plain/f; sync t/plain/f");
    let before = sandbox.run(". ./mounts");
    sandbox.kill_server("tank.pool");
    assert_eq!(
        sandbox.run("cenote mount -a; cenote mount tank/vault; cat t/plain/f; . ./mounts"),
        format!("kept\n{before}")
    );
    sandbox.kill_server("tank.pool");
    assert_eq!(sandbox.run("cenote unmount -a; . ./mounts"), "");
}

#[test]
fn options_follow_their_properties_while_mounted() {
    let Some(sandbox) = placed() else { return };
    let holder = hold(&sandbox, "t/plain/f");
    sandbox.transcript(
        "
        $ cp /bin/true t/plain; as 1000 t/plain/true; cenote set exec=off setuid=off tank; t/plain/true 2> /dev/null
        [126]
        $ findmnt -no VFS-OPTIONS t/plain; cenote inherit exec tank; t/plain/true
        rw,nosuid,noexec,noatime
        $ cenote set allow_other=off tank/plain tank/vault; as 1000 ls t/vault 2> /dev/null
        warning: 'tank/plain' gets its new mount options when it is next mounted
        [2]
        $ cenote set readonly=on tank/vault; test ! -w t/vault; cenote set readonly=off tank/vault; touch t/vault/f
        $ cenote set readonly=on tank/vault; cenote unmount tank/vault; cenote mount tank/vault; findmnt -no VFS-OPTIONS t/vault
        ro,nosuid,noatime
        $ cenote set readonly=off tank/vault; rm t/vault/f
        ",
    );
    assert!(!release(holder));
}

#[test]
fn a_replica_mounts_renames_and_prunes_as_its_sender_does() {
    let Some(sandbox) = placed() else { return };
    sandbox.transcript(
        "
        $ cenote pool create -m $PWD/s spare; cenote create -p tank/plain/old/deep; cenote create tank/plain/a; echo 1 > t/plain/a/f
        $ cenote snapshot -r tank/plain@1; cenote send -R tank/plain@1 | cenote receive spare/plain; cat s/plain/a/f
        1
        $ cenote destroy -r tank/plain/old; cenote rename tank/plain/a tank/plain/b; cenote snapshot -r tank/plain@2
        $ cenote send -R -i @1 tank/plain@2 | cenote receive -F --prune spare/plain; . ./mounts | grep spare; cat s/plain/b/f
        spare s
        spare/plain s/plain
        spare/plain/b s/plain/b
        1
        $ cenote send tank/plain/b@2 | cenote receive -u spare/quiet; cenote get -Ho value mounted spare/quiet
        no
        $ cenote create -o mountpoint=$PWD/t/plain/guest spare/guest; cenote pool export -a; . ./mounts
        ",
    );
}

#[test]
fn a_rollback_of_a_parent_leaves_its_children_mounted() {
    let Some(sandbox) = placed() else { return };
    let printed = sandbox.run(
        "cenote create tank/plain/old; cenote snapshot tank/plain@1; cenote create $ENCRYPTED tank/plain/new <<< 'a passphrase'
         echo old > t/plain/old/f; echo new > t/plain/new/f; cenote rollback tank/plain@1; cat t/plain/{old,new}/f",
    );
    assert_eq!(printed, "old\nnew\n");
}

#[test]
fn commands_that_mount_at_once_take_turns() {
    let Some(sandbox) = placed() else { return };
    sandbox.run("cenote create -p tank/plain/a/b/c; cenote unmount tank/vault");
    let before = sandbox.run(". ./mounts");
    let script = "cenote unmount -a; for i in 1 2 3; do cenote mount -a & done; wait; . ./mounts";
    assert_eq!(sandbox.run(script), before);
}

#[test]
fn a_stopped_server_still_has_its_mounts() {
    let Some(sandbox) = placed() else { return };
    let server = sandbox.server("tank.pool").unwrap();
    let script = format!(
        "kill -STOP {server}; trap 'kill -CONT {server}' EXIT; cenote get -Ho value mounted tank 2> /dev/null"
    );
    assert_eq!(sandbox.run(&script), "yes\n");
    assert_eq!(
        sandbox.run("cenote mount -o remount,ro tank/plain; findmnt -no VFS-OPTIONS t/plain"),
        "ro,noatime\n"
    );
}

#[test]
fn an_ordinary_user_has_automatic_mounts_that_are_private() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    assert!(isolate_mounts(), "it covers /dev/fuse and /etc/fuse.conf");
    sandbox.write(
        "script",
        "set -e; cd own; export CENOTE_HOME=$PWD/home PATH=$PWD:$PATH
         cenote pool create -m $PWD/u -O canmount=off mine; cenote create mine/a; cp /bin/true u/a; cenote rename mine/a mine/c; u/c/true
         cenote set exec=off mine; findmnt -no VFS-OPTIONS u/c; grep -c 'user_id=65534.*allow_other' /proc/mounts || true
         cenote create mine/c/in || true; echo user_allow_other > ../fuse.conf
         cenote set allow_other=on mine/c; cenote mount -a; mountpoint -q u/c/in
         exec 3> u/c/f; echo kept >&3; cenote unmount -f mine/c; if echo late 2> /dev/null >&3; then exit 1; fi; exec 3>&-
         cenote cp-out mine/c:/f -; cenote pool export mine; test ! -e u",
    );
    let printed = sandbox.run(
        "mkdir nodes own; mount -t tmpfs -o dev none nodes; mknod -m 666 nodes/fuse c 10 229; mount --bind nodes/fuse /dev/fuse
         touch fuse.conf; mount --bind fuse.conf /etc/fuse.conf; trap 'umount -l /dev/fuse /etc/fuse.conf nodes' EXIT
         cp $(which cenote) own; chown 65534 own script fuse.conf; as 65534 bash script",
    );
    let refusal = "cannot mount 'mine/c/in': only root can mount inside 'mine/c', unless that has allow_other, which takes user_allow_other in /etc/fuse.conf";
    assert_eq!(printed, format!("rw,nosuid,nodev,noexec,noatime\n0\n{refusal}\nkept\n"));
}

#[test]
fn a_late_parent_never_takes_the_place_of_a_mount() {
    let Some(sandbox) = placed() else { return };
    sandbox.transcript(
        "
        $ cenote create -o mountpoint=$PWD/srv/db tank/db; echo live > srv/db/f; cenote create tank/evil; mkdir t/evil/db; touch t/evil/db/f
        $ cenote unmount tank/evil; cenote set -u mountpoint=$PWD/srv tank/evil; cenote mount tank/evil 2>&1 | sed -n 1p; cat srv/db/f
        cannot mount '$PWD/srv/db': directory is not empty
        live
        $ cenote snapshot tank/plain@1; cenote send tank/plain@1 | cenote receive -o mountpoint=$PWD/srv tank/in; cat srv/db/f
        warning: cannot mount '$PWD/srv': directory is not empty
        live
        $ cenote pool create -m $PWD/t/guest other; touch t/guest/f; cenote pool export -a
        $ cenote pool import other.pool; cenote pool import -N tank.pool; cenote mount tank; ls t/guest
        f
        ",
    );
}

#[test]
fn nothing_is_mounted_inside_a_dead_mount() {
    let Some(sandbox) = placed() else { return };
    sandbox.kill_server("tank.pool");
    sandbox.transcript(
        "
        $ cenote create tank/new
        cannot mount 'tank/new': it belongs inside 'tank', whose server has died
        mount that again first, with 'mount -a -l'
        [1]
        $ ! touch t/astray 2> /dev/null; cenote mount -a; mountpoint -q t/new
        ",
    );
}

#[test]
fn only_directories_that_were_made_for_mounts_are_removed() {
    let Some(sandbox) = placed() else { return };
    let printed = sandbox.run(
        "mkdir -p var/spool; cenote create -o canmount=off -o mountpoint=$PWD/var tank/var; cenote create tank/var/spool
         cenote create tank/var/made; cenote pool export tank; ls var",
    );
    assert_eq!(printed, "spool\n");
}

#[test]
fn a_mount_that_is_in_use_elsewhere_comes_back() {
    let Some(sandbox) = placed() else { return };
    sandbox.transcript(
        "
        $ mkdir b t/plain/sub; mount --bind t/plain/sub b; cenote rename tank/plain tank/moved; echo same > b/f; cat t/moved/sub/f
        same
        $ cenote destroy tank/moved 2> /dev/null; cenote pool export tank 2> /dev/null; . ./mounts | grep -v ' b$'
        tank t
        tank/moved t/moved
        tank/vault t/vault
        $ cenote set allow_other=off tank/moved; umount b; cenote unmount tank/moved; cenote mount -a
        warning: 'tank/moved' is in use elsewhere, and keeps its old allow_other and ro until that has ended
        $ cenote rename -u tank/moved tank/again; cenote unmount -a; . ./mounts
        ",
    );
}

#[test]
fn a_rollback_puts_back_or_names_the_mounts_that_it_uproots() {
    let Some(sandbox) = placed() else { return };
    let printed = sandbox.run(
        "cenote snapshot tank/plain@1; cenote pool create -m $PWD/t/plain/guest other; cenote create -o mountpoint=none tank/hand
         mkdir t/plain/hand; cenote mount tank/hand t/plain/hand; exec 3> t/plain/guest/f
         cenote rollback tank/plain@1; echo kept >&3; exec 3>&-; cat t/plain/guest/f",
    );
    assert_eq!(
        printed,
        "warning: 'tank/hand' is no longer mounted, since '$PWD/t/plain/hand' has gone\nkept\n"
    );
}

#[test]
fn a_dataset_without_a_mountpoint_is_left_alone() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.transcript(
        "
        $ cenote create -o mountpoint=$PWD/own tank/own; cenote mount -a; cenote unmount -a; cenote get -Ho value mountpoint tank/{plain,vault}
        -
        $PWD/m
        $ cenote destroy tank/vault
        cannot destroy 'tank/vault': dataset is busy: 'tank/vault' is mounted; unmount it first
        [1]
        $ cenote mount tank/plain
        cannot mount 'tank/plain': no mountpoint set
        name a directory to mount it on, or set one
        [1]
        $ cenote rename tank/vault tank/safe; cenote set readonly=on tank/safe; mountpoint -q m; cenote list -Ho name ./m
        tank/safe
        ",
    );
}
