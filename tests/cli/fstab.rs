//! The helpers, through the real `mount(8)` and `umount(8)`.

use crate::namespace::Machine;
use crate::support::wait_until;

/// With these lines in the file `fstab`, and a directory for each.
fn with_fstab(lines: &str) -> Option<Machine> {
    let machine = Machine::new()?;
    machine.run(&format!("cat > fstab << END\n{lines}\nEND\nawk 'NF {{ print $2 }}' fstab | xargs mkdir -p"));
    Some(machine)
}

#[test]
fn mount_a_mounts_each_line_once() {
    let Some(machine) = with_fstab(
        r#"tank/plain     $PWD/a  cenote       defaults,nofail,_netdev,x-systemd.requires=a.service,comment="a,b",X-a 0 0
           tank/vault     $PWD/b  fuse.cenote  noexec,nosuid,memory=32M 0 0
           tank/plain@s   $PWD/c  cenote       defaults 0 0
           tank           $PWD/d  cenote       noauto 0 0
           gone/data      $PWD/e  cenote       nofail 0 0"#,
    ) else {
        return;
    };
    machine.transcript(
        r"
        $ cenote set mountpoint=legacy tank/plain; cenote snapshot tank/plain@s; mount -a --fstab fstab
        warning: 'gone/data' is not mounted, since its pool is not there
        $ mount -a --fstab fstab 2> /dev/null; findmnt -rno SOURCE,TARGET,VFS-OPTIONS -t fuse.cenote
        tank/plain $PWD/a rw,noatime
        tank/vault $PWD/b rw,nosuid,nodev,noexec,noatime
        tank/plain@s $PWD/c ro,noatime
        $ as 1000 ls a
        $ mkdir -p tank/plain; mount -a --fstab fstab 2> /dev/null; mount -v --fstab fstab $PWD/a
        tank/plain is already mounted on $PWD/a
        $ umount a; mount --fstab fstab $PWD/a; mount --fstab fstab $PWD/d; findmnt -rno SOURCE -t fuse.cenote | sort
        tank
        tank/plain
        tank/plain@s
        tank/vault
        ",
    );
    machine.run("echo kept > a/file; sync a/file");
    machine.kill_server("tank.pool");
    assert_eq!(machine.run("mount --fstab fstab $PWD/a; cat a/file"), "kept\n");
}

#[test]
fn the_helper_has_the_flags_and_statuses_of_mount() {
    let Some(machine) = Machine::new() else { return };
    machine.transcript(
        r"
        $ mount -t cenote -o sync tank/plain m
        cannot mount 'tank/plain': 'sync' is not a mount option; see 'cenote mount --help'
        [1]
        $ mount -t cenote tank/nothing m
        cannot open 'tank/nothing': dataset does not exist
        [32]
        $ mount -t cenote -o nofail tank/nothing m
        cannot open 'tank/nothing': dataset does not exist
        [32]
        $ mount -t cenote gone/data m
        cannot mount 'gone/data': no such pool 'gone'
        import it, or name each of its members with an option pool=FILE
        [32]
        $ sbin/mount.cenote tank/plain 2> /dev/null
        [1]
        $ mount -fv -t cenote tank/plain m; cenote mount -H
        tank/plain would be mounted on $PWD/m
        $ mount -snv -t cenote -o sync,ro tank/plain m; touch m/file
        warning: 'sync' is not a mount option; see 'cenote mount --help'
        tank/plain mounted on $PWD/m
        touch: cannot touch 'm/file': Read-only file system
        [1]
        $ umount -v m
        $PWD/m unmounted
        $ mkfifo gate; unshare -m sh -c 'echo > gate; read line < gate' & read line < gate; mount -N $! -t cenote tank/plain $PWD/m; findmnt -N $! -no SOURCE $PWD/m; cenote mount -H; umount -N $! $PWD/m; findmnt -N $! $PWD/m; echo > gate
        tank/plain
        ",
    );
}

#[test]
fn a_line_can_name_the_pools_files_and_the_key() {
    let Some(machine) = with_fstab("pair/vault $PWD/m cenote pool=$PWD/one,pool=$PWD/two,keyfile=$PWD/key")
    else {
        return;
    };
    machine.transcript(
        "
        $ cenote pool create pair mirror one two; cenote --key-file key create -o encryption=on -o keyformat=raw pair/vault
        $ cenote pool export pair; mount -a --fstab fstab; echo hello > m/file; umount m
        $ cenote --pool one --pool two --key-file key cp-out pair/vault:/file -; cenote pool list -Ho name
        hello
        tank
        ",
    );
}

#[test]
fn without_a_terminal_the_helpers_ask_systemd_once_for_each_key() {
    let Some(machine) = with_fstab("tank/home $PWD/a cenote defaults\ntank/home/ann $PWD/b cenote defaults")
    else {
        return;
    };
    machine.run("echo 'the right one' | cenote create $ENCRYPTED tank/home; echo 'the right one' | cenote create tank/home/ann");
    machine.answer(&[]);
    machine.transcript(
        "
        $ mount --fstab fstab $PWD/a
        cannot unlock 'tank/home': no key was entered through systemd-ask-password
        [32]
        ",
    );
    machine.answer(&["a wrong one", "the right one"]);
    machine.transcript(
        "
        $ mount -aF --fstab fstab; cenote mount -H | wc -l; cat questions
        2
        Enter passphrase for 'tank/home':
        wrong key for 'tank/home'; try again. Enter passphrase for 'tank/home':
        ",
    );
}

#[test]
fn remount_changes_flags_in_place_and_refuses_the_rest() {
    let Some(machine) = with_fstab("tank/plain $PWD/m cenote nofail,pool=$PWD/tank.pool") else { return };
    machine.transcript(
        "
        $ mount -a --fstab fstab; echo hello > m/file; mount --fstab fstab -o remount,ro,noexec m; findmnt -no VFS-OPTIONS m
        ro,nosuid,nodev,noexec,noatime
        $ cenote list -Ho name tank/plain; touch m/new
        tank/plain
        touch: cannot touch 'm/new': Read-only file system
        [1]
        $ mount -o remount,rw m; touch m/new; findmnt -no VFS-OPTIONS m
        rw,nosuid,nodev,noexec,noatime
        $ mount --fstab fstab -o remount,strictatime m
        cannot remount 'tank/plain': a remount cannot change how access times are kept; unmount it first
        [32]
        $ umount m; mount --fstab fstab -o ro m; mount -o remount,rw m
        cannot remount 'tank/plain': it was mounted read-only; unmount it first
        [32]
        ",
    );
}

#[test]
fn umount_returns_after_the_last_commit() {
    let Some(machine) = Machine::new() else { return };
    machine.transcript(
        "
        $ mkdir other; mount -t cenote tank/vault other; mount -t cenote tank/plain m; seq 99999 > m/file
        $ exec 3< m/file; umount m
        cannot unmount '$PWD/m': dataset is busy: a program has a file open in it, or is working in it
        [32]
        $ exec 3< m/file; umount -r m 2> /dev/null; findmnt -no OPTIONS m | cut -d , -f 1; umount -f m; cenote mount -H
        ro
        tank/vault\t$PWD/other
        $ mount -t cenote tank/plain m; mkdir m/sub part; mount --bind m/sub part; umount part; echo last > m/last; umount m
        ",
    );
    machine.kill_server("tank.pool");
    assert_eq!(machine.run("umount other; cenote mount -H; cenote cp-out tank/plain:/last -"), "last\n");
    machine.run("mount -t cenote tank/plain m; exec 3< m/file; umount -l m; test $(wc -l <&3) = 99999");
    wait_until("the server has ended", || machine.server("tank.pool").is_none());
}

#[test]
fn a_user_mounts_what_fstab_allows() {
    let Some(machine) = with_fstab("own $PWD/nobody/m cenote noauto,user,pool=$PWD/nobody/own.pool") else {
        return;
    };
    machine.transcript(
        "
        $ mknod -m 666 /run/fuse c 10 229; mount -n --bind /run/fuse /dev/fuse; mount -n --bind fstab /etc/fstab; chown -R 65534:65534 nobody
        $ cd nobody; CENOTE_HOME=home as 65534 ../bin/cenote pool create own
        $ cd nobody; CENOTE_HOME=$PWD/home as 65534 sh -c 'mount m && echo mine > m/file && findmnt -no VFS-OPTIONS m && umount m'
        rw,nosuid,nodev,noexec,noatime
        $ cenote mount -H; cenote --pool nobody/own.pool cp-out own:/file -
        mine
        ",
    );
}
