//! The binary under the name `zfs`.

use crate::support::{Sandbox, join_private_keyring};

/// With the pool `p`, whose mounts are beneath the sandbox, and the mounted `p/a`.
fn with_links() -> Option<Sandbox> {
    let sandbox = Sandbox::with_mount_as_root().filter(|_| join_private_keyring())?;
    sandbox.run(
        "cenote pool export tank; ln -s $(command -v cenote) zfs; ln -s $(command -v cenote) zpool; truncate -s 64M disk
         (umask 077; echo 'a long passphrase' > pass); ./zpool create -R $PWD p $PWD/disk; ./zfs create p/a",
    );
    Some(sandbox)
}

#[test]
fn a_pool_mounts_under_its_present_name_and_its_replicas_under_theirs() {
    let Some(sandbox) = with_links() else { return };
    sandbox.transcript(
        "
        $ ./zfs get -Ho value,source mountpoint p p/a
        $PWD/p\tdefault
        $PWD/p/a\tdefault
        $ ./zfs snapshot -r p@1; ./zfs send -R p@1 > stream; ./zfs create -o mountpoint=/b p/b; ./zfs receive p/b/p < stream
        $ ./zfs set mountpoint=/elsewhere p; ./zfs inherit mountpoint p; ./zpool export p; ./zpool import -R $PWD -d . p q; ./zfs mount
        q                               $PWD/q
        q/a                             $PWD/q/a
        q/b                             $PWD/b
        q/b/p                           $PWD/b/p
        q/b/p/a                         $PWD/b/p/a
        $ cd q/a; ../../zfs list -Ho name .
        q/a
        ",
    );
}

#[test]
fn tables_and_json_are_those_of_openzfs() {
    let Some(sandbox) = with_links() else { return };
    sandbox.transcript(
        r#"
        $ ./zfs create -nv -o compression=zstd p/new; ./zfs create -P -o quota=1M p/a/b | tr '\t' ,; ./zfs destroy -nv p/a/b
        would create p/new
        	compression=zstd
        create,p/a/b
        property,quota,1048576
        would destroy p/a/b
        $ ./zfs list -o space p/a | sed -n 1p | tr -s ' '; ./zfs get -HHo value xattr,encryption p/a; ./zfs get -Ho property all p/a | grep -x xattr
        NAME AVAIL USED USEDSNAP USEDDS USEDREFRESERV USEDCHILD
        on
        off
        xattr
        $ ./zfs set org:x=1 p; ./zfs get -j org:x,quota p/a/b | sed 's/"createtxg":"[0-9]*",//'
        {"output_version":{"command":"zfs get","vers_major":0,"vers_minor":1},"datasets":{"p/a/b":{"name":"p/a/b","pool":"p","properties":{"org:x":{"source":{"data":"p","type":"INHERITED"},"value":"1"},"quota":{"source":{"data":"-","type":"LOCAL"},"value":"1M"}},"type":"FILESYSTEM"}}}
        $ ./zfs list -j --json-int -S name -o name,quota | python3 -c 'import json, sys; print(*[(k, v["properties"]["quota"]["value"]) for k, v in json.load(sys.stdin)["datasets"].items()])'
        ('p/a/b', 1048576) ('p/a', 0) ('p', 0)
        $ ./zfs snapshot p/a@1; touch 'p/a/x y'; ./zfs diff -F p/a@1 | tr '\t' ,; ./zfs diff -th p/a@1 | sed -n '2s/^[0-9]*\.[0-9]\{9\}\t+\t//p'
        M,/,$PWD/p/a/
        +,F,$PWD/p/a/x\0040y
        $PWD/p/a/x y
        $ ./zfs send p/a@1 | ./zfs receive -v p/c | sed 's/[0-9][0-9.]*[BKM]\? *\(st\|se\|\/\)/N \1/g'
        receiving full stream of p/a@1 into p/c@1
        received N stream in N seconds (N /sec)
        "#,
    );
}

#[test]
fn space_counts_what_has_just_been_written() {
    let Some(sandbox) = with_links() else { return };
    sandbox.run("./zfs snapshot p/a@1");
    let grown = |property| {
        sandbox
            .number(&format!("exec 3>> p/a/f; head -c 1M /dev/urandom >&3; ./zfs get -Hpo value {property}"))
            >> 20
    };
    assert_eq!([grown("written@1 p/a"), grown("used p"), grown("referenced p/a")], [1, 2, 3]);
}

#[test]
fn tools_find_what_they_probe_for() {
    let Some(sandbox) = with_links() else { return };
    sandbox.transcript(
        r"
        $ for verb in send receive load-key; do ./zfs $verb 2>&1 || true; done | grep -o 'receive_resume_token\|-A <filesystem|volume>\|keylocation'
        receive_resume_token
        -A <filesystem|volume>
        keylocation
        $ head -c 1M /dev/urandom > p/a/f; ./zfs snapshot p/a@1; ./zfs send p/a@1 > s; ! head -c 500K s | ./zfs receive -s p/cut 2> /dev/null
        $ ./zfs send -nvt $(./zfs get -Ho value receive_resume_token p/cut) | sed -n 1,4p | sed s/$(printf %x $(./zfs get -Hpo value guid p/a@1))/GUID/
        resume token contents:
        nvlist version: 0
        	toguid = 0xGUID
        	toname = p/a@1
        $ ./zfs unmount p/a; ./zfs mount -o ro,noexec p/a; ./zfs get -H -o property,value -s temporary all p/a
        readonly	on
        exec	off
        $ ./zfs unmount p/a; cenote install --dir sbin mount-zfs; sbin/mount.zfs p/a m -o zfsutil,xattr; ls m
        sbin/mount.zfs
        f
        ",
    );
}

#[test]
fn keys_stay_loaded_and_are_never_read_unasked() {
    let Some(sandbox) = with_links() else { return };
    sandbox.transcript(
        "
        $ ./zfs create $ENCRYPTED -o keyformat=passphrase -o keylocation=file://$PWD/pass p/v; ./zfs create p/v/in; ./zfs unmount p/v
        $ ./zfs get -Ho value encryption,keylocation,keystatus p/v/in; ./zfs unload-key p/v; ./zfs mount -a; ./zfs mount p/v
        aes-256-gcm
        none
        available
        cannot mount 'p/v': encryption key not loaded
        use -l, or load-key first
        [1]
        $ ./zfs load-key p/v; echo 'another passphrase' | ./zfs change-key -o keylocation=prompt p/v; ./zfs unload-key p/v
        $ ./zfs load-key p/v < pass
        Key load error: Incorrect key provided for 'p/v'.
        wrong key for 'p/v'
        [255]
        $ echo 'another passphrase' | ./zfs mount -l p/v; ./zfs get -Ho value mounted p/v
        yes
        ",
    );
}

/// Each command, with its exit status and the first line of its error.
const ERRORS: &str = "
    2 bogus => unrecognized command 'bogus'
    2 allow ann mount p => unrecognized command 'allow'
    2 list -Z => invalid option 'Z'
    2 list -o bogus => bad property list: invalid property 'bogus'
    2 get bogus p => bad property list: invalid property 'bogus'
    2 list -t bogus => invalid type 'bogus'
    2 destroy => missing dataset argument
    1 create p/x/y => cannot create 'p/x/y': parent does not exist
    1 create p/disk/y => cannot create 'p/disk/y': parent is not a filesystem
    1 create -V 1T p/x => cannot create 'p/x': out of space
    1 create -o encryption=on p/x <<< short => cannot create 'p/x': Passphrase too short (min 8).
    1 destroy p => cannot destroy 'p': operation does not apply to pools
    1 destroy p/a => cannot destroy 'p/a': filesystem has children
    1 destroy p/a@2 => cannot destroy 'p/a@2': snapshot has dependent clones
    1 destroy p/a@1 => cannot destroy snapshot p/a@1: dataset is busy
    1 destroy p/a@9 => could not find any snapshots to destroy; check snapshot names.
    1 destroy p/x@9 => cannot open 'p/x': dataset does not exist
    1 rollback p/a@1 => cannot rollback to 'p/a@1': more recent snapshots or bookmarks exist
    1 rollback -r p/a@1 => cannot rollback to 'p/a@1': clones of previous snapshots exist
    1 promote p/a => cannot promote 'p/a': not a cloned filesystem
    1 rename p/a p/clone => cannot rename 'p/a': dataset already exists
    1 rename p/a p/a/in => cannot rename 'p/a': New dataset name cannot be a descendant of current dataset name
    1 bookmark p/a@1 p/a#1 => cannot create bookmark 'p/a#1': bookmark exists
    1 release x p/a@1 => cannot release hold from snapshot 'p/a@1': no such tag on this dataset
    1 set used=1 p => cannot set property for 'p': 'used' is readonly
    1 set quota=1K p => cannot set property for 'p': size is less than current used or reserved space
    1 set reservation=1T p/a => cannot set property for 'p/a': size is greater than available space
    1 set mountpoint=a p => cannot set property for 'p': 'mountpoint' must be an absolute path, 'none', or 'legacy'
    1 set atime=on p/a@1 => cannot set property for 'p/a@1': this property can not be modified for snapshots
    1 set quota=1G p/disk => cannot set property for 'p/disk': 'quota' does not apply to datasets of this type
    1 set volsize=1000 p/disk => cannot set property for 'p/disk': 'volsize' must be a multiple of volume block size (16K)
    1 set keylocation=none p/v => cannot set property for 'p/v': keylocation must not be 'none' for encrypted datasets
    1 inherit quota p/a => 'quota' property cannot be inherited
    1 mount p/a => cannot mount 'p/a': filesystem already mounted
    1 unmount p/v => cannot unmount 'p/v': not currently mounted
    1 unmount p/a 3< p/a => cannot unmount '$PWD/p/a': pool or dataset is busy
    255 load-key p/a => Key load error: 'p/a' is not encrypted.
    255 load-key p/v/in => Key load error: Keys must be loaded for encryption root of 'p/v/in' (p/v).
    255 load-key -L file:///nowhere p/v => Key load error: Failed to open key material file: No such file or directory
    255 unload-key p/v => Key unload error: Key already unloaded for 'p/v'.
    1 receive p/r < /dev/null => cannot receive: failed to read from stream
    1 receive p/r < disk => cannot receive: invalid stream (bad magic number)
    1 receive p/a < full => cannot receive new filesystem stream: destination 'p/a' exists
    1 receive p/x/r < full => cannot open 'p/x': dataset does not exist
    1 receive p/x < increment => cannot receive incremental stream: destination 'p/x' does not exist
    1 receive p/a < increment => cannot restore to p/a@2: destination already exists
    1 receive p/changed < increment => cannot receive incremental stream: destination p/changed has been modified
    1 receive p < increment => cannot receive incremental stream: most recent snapshot of p does not
    1 receive -s p/cut < <(head -c 300K full) => cannot receive new filesystem stream: checksum mismatch or incomplete stream.
    1 receive p/cut < full => cannot receive incremental stream: destination p/cut contains partially-complete state from \"zfs receive -s\".
    1 receive -A p/a => 'p/a' does not have any resumable receive state to abort
    1 send -t 1-abc => cannot resume send: resume token is corrupt
";

#[test]
fn errors_begin_as_those_of_openzfs() {
    let Some(sandbox) = with_links() else { return };
    sandbox.run(
        "head -c 1M /dev/urandom > p/a/f; ./zfs snapshot p/a@1; ./zfs snapshot p/a@2; ./zfs hold keep p/a@1; ./zfs bookmark p/a@1 '#1'
         ./zfs clone p/a@2 p/clone; ./zfs create -sV 1M p/disk; ./zfs send p/a@1 > full; ./zfs send -i 1 p/a@2 > increment
         ./zfs receive p/changed < full; touch p/changed/new; ./zpool sync p
         ./zfs create $ENCRYPTED p/v < pass; ./zfs create p/v/in; ./zfs unmount -u p/v",
    );
    let mut differences = Vec::new();
    for row in ERRORS.trim().lines() {
        let (command, expected) = row.trim().split_once(" => ").unwrap();
        let (status, command) = command.split_once(' ').unwrap();
        let (actual, printed) = sandbox.outcome(&format!("./zfs {command}"));
        if (actual.to_string().as_str(), printed.lines().next()) != (status, Some(expected)) {
            differences.push(format!("{command}: [{actual}] {printed}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.concat());
}
