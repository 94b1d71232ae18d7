//! The binary under the name `zpool`.

use serde_json::{Value, json};

use crate::support::{Sandbox, noise};

/// With files `a` to `e` of 64M, and `data` of 300K.
fn with_disks() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("data", noise(300 << 10, 1));
    sandbox.run("truncate -s 64M a b c d e; ln -s $(command -v cenote) zpool");
    sandbox
}

/// As [`with_disks`], with the mirror `tank` over `a` and `b`, which holds `data`.
fn with_mirror() -> Sandbox {
    let sandbox = with_disks();
    assert_eq!(sandbox.run("./zpool create -m none tank mirror $PWD/a $PWD/b; cenote cp-in data tank"), "");
    sandbox
}

fn damage(sandbox: &Sandbox, member: &str) {
    let offset = sandbox.number("cenote inspect blocks -H tank:/data | awk 'NR == 1 { print $4 }'");
    sandbox.run(&format!("printf damage | dd of={member} bs=1 seek={offset} conv=notrunc status=none"));
}

fn parsed(sandbox: &Sandbox, command: &str) -> Value {
    serde_json::from_str(&sandbox.run(command)).unwrap()
}

#[test]
fn files_are_disks_with_a_size_which_they_get_back() {
    with_disks().transcript(
        "
        $ ./zpool create -n -m none tank mirror $PWD/a $PWD/b; ./zpool list
        would create 'tank' with the following layout:

        \ttank
        \t  mirror
        \t    $PWD/a
        \t    $PWD/b
        no pools available
        $ ./zpool create -m none tank mirror $PWD/a $PWD/b; ./zpool list | cut -c1-11,26-
        NAME   SIZE  CKPOINT  EXPANDSZ   FRAG    CAP  DEDUP    HEALTH  ALTROOT
        tank    64M        -         -      -     0%  1.00x    ONLINE  -
        $ ./zpool add -n -f tank $PWD/c | tail -2; ./zpool list -Hp -o size
        \t    $PWD/b
        \t  $PWD/c
        67108864
        $ ./zpool add -f -o ashift=12 tank $PWD/c; ./zpool list -vH -o name,size
        tank\t128M
        \tmirror-0\t64M
        \t$PWD/a\t-
        \t$PWD/b\t-
        \t$PWD/c\t64M
        $ ./zpool detach tank $PWD/b; ./zpool replace -w tank $PWD/c $PWD/b; ./zpool attach tank $PWD/a $PWD/c
        $ ./zpool status | grep -c 'scan: resilvered .* in ..:..:.. with 0 errors on '
        1
        $ ./zpool history | cut -d' ' -f2,3 | sed -n 2,4p
        zpool create
        zpool add
        zpool detach
        $ ./zpool destroy -f tank; cmp a e; cmp b e; cmp c e; ./zpool import -d .
        no pools available to import
        $ ./zpool create -m none again $PWD/a; ./zpool export again; ./zpool create -f -m none third $PWD/a; ./zpool list -Ho name,size
        third\t64M
        $ truncate -s 99M d; ./zpool add third $PWD/d
        warning: '$PWD/d' takes the pool's filesize, 64M, which is the same for all members
        ",
    );
}

#[test]
fn a_file_with_anything_but_zeros_is_not_overwritten() {
    with_disks().transcript(
        "
        $ printf x | dd of=a bs=1 seek=60000000 conv=notrunc status=none; cp a before; ./zpool create -m none tank $PWD/a
        invalid vdev specification
        '$PWD/a' is not empty; use -f to overwrite it
        [1]
        $ cmp a before
        ",
    );
}

#[test]
fn errors_begin_as_those_of_openzfs_do() {
    let sandbox = with_mirror();
    sandbox.run("truncate -s 32M short; truncate -s 1M tiny");
    for (command, status, line) in [
        ("list nosuch", 1, "cannot open 'nosuch': no such pool"),
        ("create -m none new", 2, "missing vdev specification"),
        ("create -m none new $PWD/nosuch", 1, "cannot resolve path '$PWD/nosuch'"),
        (
            "create -m none new $PWD/tiny",
            1,
            "cannot create 'new': one or more devices is less than the minimum size (8M)",
        ),
        (
            "create -m none new mirror $PWD/c",
            1,
            "invalid vdev specification: mirror requires at least 2 devices",
        ),
        ("create -m none -f new $PWD/a", 1, "invalid vdev specification"),
        ("create -m none -f tank $PWD/a", 1, "cannot create 'tank': pool already exists"),
        ("create -m none -o colour=red new $PWD/c", 1, "property 'colour' is not a valid pool property"),
        ("create -m $PWD new $PWD/c", 1, "mountpoint '$PWD' exists and is not empty"),
        ("create -m none 1st $PWD/c", 1, "cannot create '1st': name must begin with a letter"),
        ("add tank $PWD/c", 1, "invalid vdev specification"),
        ("attach tank $PWD/a $PWD/short", 1, "cannot attach $PWD/short to $PWD/a: device is too small"),
        ("replace tank $PWD/c $PWD/d", 1, "cannot replace $PWD/c with $PWD/d: no such device in pool"),
        ("offline tank $PWD/a $PWD/b", 1, "cannot offline $PWD/b: no valid replicas"),
        ("detach tank $PWD/b", 1, "cannot detach $PWD/b: no valid replicas"),
        ("online -e tank $PWD/a", 1, "cannot online $PWD/a: the pool's filesize keeps its members to 64M"),
        ("import -d . nosuch", 1, "cannot import 'nosuch': no such pool available"),
        ("import -d . tank", 1, "cannot import 'tank': a pool with that name already exists"),
        ("set health=ONLINE tank", 1, "cannot set property for 'tank': property 'health' is readonly"),
        ("get colour", 2, "bad property list: invalid property 'colour'"),
        ("list -o colour", 2, "bad property list: invalid property 'colour'"),
        ("status -Z", 2, "invalid option 'Z'"),
        ("scrub", 2, "missing pool name argument"),
        ("mend tank", 2, "unrecognized command 'mend'"),
    ] {
        let outcome = sandbox.outcome(&format!("./zpool {command}"));
        assert_eq!((outcome.0, outcome.1.lines().next()), (status, Some(line)), "{command}");
    }
}

#[test]
fn what_cenote_lacks_is_refused_by_name() {
    let sandbox = with_mirror();
    for (command, line) in [
        ("remove tank mirror-0", "unrecognized command 'remove'"),
        ("checkpoint tank", "unrecognized command 'checkpoint'"),
        ("upgrade -a", "unrecognized command 'upgrade'"),
        ("scrub -s tank", "invalid option 's'"),
        ("import -D -d .", "invalid option 'D'"),
        ("iostat -vl", "invalid option 'l'"),
    ] {
        let (status, printed) = sandbox.outcome(&format!("./zpool {command}"));
        assert!(
            status == 2 && printed.starts_with(&format!("{line}\ncenote does not have it: ")),
            "{printed}"
        );
    }
    sandbox.transcript(
        "
        $ for it in ashift=12 autotrim=on feature@encryption=enabled feature@draid=disabled; do ./zpool set $it tank; done
        $ ./zpool set failmode=panic tank
        cannot set property for 'tank': 'failmode' can only be continue, not 'panic': I/O that a pool cannot do fails at once
        [1]
        $ ./zpool create -m none -o feature@draid=enabled new $PWD/c
        cannot create 'new': 'feature@draid' can only be disabled, not 'enabled': cenote lacks that feature
        [1]
        $ ./zpool get -H -o property,value ashift,frag,feature@extensible_dataset
        ashift\t12
        fragmentation\t-
        feature@extensible_dataset\tactive
        $ ./zpool get all | grep -c feature@bookmarks; cenote pool get -H all | cut -f2 | xargs
        1
        size allocated free capacity dedupratio health guid filesize readonly
        ",
    );
}

#[test]
fn status_counts_errors_where_they_could_not_be_made_up_for() {
    let sandbox = with_mirror();
    damage(&sandbox, "b");
    sandbox.transcript(
        r"
        $ ./zpool scrub tank; ./zpool status -e | sed -n 's/  */ /g; s/^\t//p'
        NAME STATE READ WRITE CKSUM
        tank ONLINE 0 0 0
         mirror-0 ONLINE 0 0 0
         $PWD/b ONLINE 0 0 1
        $ ./zpool status -x | grep -c 'scan: scrub repaired 128K in ..:..:.. with 0 errors on '
        1
        $ ./zpool clear tank $PWD/a; ./zpool status -x | sed -n 1,3p
          pool: tank
         state: ONLINE
        status: '$PWD/b' has had errors.
        $ ./zpool clear tank $PWD/b; ./zpool status -x
        all pools are healthy
        ",
    );
    ["a", "b"].into_iter().for_each(|member| damage(&sandbox, member));
    sandbox.transcript(
        r"
        $ ./zpool scrub tank; ./zpool status | awk '/^\t(tank|  mirror)/ { print $1, $2, $5 } /^errors/'
        tank DEGRADED 1
        mirror-0 ONLINE 1
        errors: 1 data errors, use '-v' for a list
        $ ./zpool status -v | tail -3
        errors: Permanent errors have been detected in the following files:

                tank:/data
        ",
    );
}

#[test]
fn a_pool_that_cannot_be_opened_is_still_listed() {
    with_mirror().transcript(
        r"
        $ ./zpool add tank mirror $PWD/c $PWD/d; mv a a2; ./zpool list -H -o health
        DEGRADED
        $ mv b b2; ./zpool status | sed -n 's/  */ /g; s/^\t\(tank\| mirror\| .*a \)/\1/p'
        tank UNAVAIL 0 0 0 insufficient replicas
         mirror-0 UNAVAIL 0 0 0 insufficient replicas
         $PWD/a UNAVAIL 0 0 0 cannot open
         mirror-1 ONLINE 0 0 0
        $ rm c d; ./zpool list -H -o health; ./zpool get -H -o value health; ./zpool status -x | sed -n 1,2p
        UNAVAIL
        UNAVAIL
          pool: tank
         state: UNAVAIL
        ",
    );
}

#[test]
fn a_wrecked_member_is_replaced_in_its_own_place() {
    with_mirror().transcript(
        "
        $ head -c 9M /dev/zero > b; ./zpool replace tank $PWD/b; ./zpool status -x
        warning: cannot use '$PWD/b': '$PWD/b' is not a cenote pool
        all pools are healthy
        ",
    );
}

#[test]
fn a_pool_that_a_user_may_not_read_is_not_called_unavailable() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    sandbox.transcript(
        "
        $ cp $(command -v cenote) zpool; chmod 600 tank.pool; as 1000 ./zpool list -H
        cannot open 'tank': $PWD/tank.pool: permission denied
        [1]
        ",
    );
}

#[test]
fn a_replacement_has_a_row_of_its_own() {
    let sandbox = with_mirror();
    let pool = cenote_store::Pool::open_over(&[sandbox.path("a"), sandbox.path("b")]).unwrap();
    pool.replace(sandbox.path("b"), sandbox.path("c"), false).unwrap();
    drop(pool);
    sandbox.transcript(
        r"
        $ ./zpool --pool $PWD/a --pool $PWD/b --pool $PWD/c status | sed -n 's/\([^ \t]\)  */\1 /g; s/^\t  //p'
        mirror-0 DEGRADED 0 0 0
          $PWD/a ONLINE 0 0 0
          replacing-1 DEGRADED 0 0 0
            $PWD/b ONLINE 0 0 0
            $PWD/c DEGRADED 0 0 0 (awaiting resilver)
        ",
    );
}

#[test]
fn json_is_that_of_openzfs() {
    let sandbox = with_mirror();
    let list = parsed(&sandbox, "./zpool list -j");
    assert_eq!(list["output_version"], json!({ "command": "zpool list", "vers_major": 0, "vers_minor": 1 }));
    let tank = &list["pools"]["tank"];
    assert_eq!((&tank["type"], &tank["state"]), (&json!("POOL"), &json!("ONLINE")));
    assert_eq!(
        tank["properties"]["size"],
        json!({ "value": "64M", "source": { "type": "NONE", "data": "-" } })
    );
    let get = parsed(&sandbox, "./zpool get -j --json-int --json-pool-key-guid size,capacity");
    let properties = &get["pools"][tank["pool_guid"].as_str().unwrap()]["properties"];
    assert_eq!(
        (&properties["size"]["value"], &properties["capacity"]["value"]),
        (&json!(64 << 20), &json!(0))
    );

    damage(&sandbox, "b");
    let status = parsed(&sandbox, "./zpool scrub tank; ./zpool status -j --json-int");
    let tank = &status["pools"]["tank"];
    assert_eq!((&tank["error_count"], &tank["scan_stats"]["processed"]), (&json!(0), &json!(128 << 10)));
    let member = &tank["vdevs"]["tank"]["vdevs"]["mirror-0"]["vdevs"]["$PWD/b"];
    assert_eq!((&member["vdev_type"], &member["checksum_errors"]), (&json!("file"), &json!(1)));
    let flat = parsed(&sandbox, "./zpool status -j --json-flat-vdevs");
    assert_eq!(flat["pools"]["tank"]["vdevs"]["$PWD/b"]["checksum_errors"], "1");
    assert_eq!(parsed(&sandbox, "./zpool version -j")["output_version"]["command"], "zpool version");
}

#[test]
fn reports_repeat_under_time_stamps() {
    with_mirror().transcript(
        r"
        $ ./zpool iostat 0.01 2 | sed 's/^tank .*/tank/; s/ *$//'
                      capacity     operations    bandwidth
        pool        alloc   free   read  write   read  write
        ----------  -----  -----  -----  -----  -----  -----
        tank
        tank
        $ ./zpool iostat -Hpvy tank 0.01 1 | cut -f1,5
        tank	0
        mirror-0	0
        $PWD/a	0
        $PWD/b	0
        $ for it in 'list -Ho name' 'status -x'; do ./zpool $it -T u tank 0.01 2 | sed 's/^[0-9]\{10\}$/time/'; done
        time
        tank
        time
        tank
        time
        pool 'tank' is healthy
        time
        pool 'tank' is healthy
        $ cenote pool iostat -n 0.01 3 | cut -d' ' -f1 | xargs
        NAME tank tank tank
        ",
    );
}

#[test]
fn a_split_side_is_listed_for_import_and_can_be_imported_at_once() {
    with_mirror().transcript(
        r"
        $ ./zpool split -n tank side $PWD/a | tail -2 | xargs
        side $PWD/a
        $ ./zpool attach tank $PWD/a $PWD/c; ./zpool split tank side $PWD/a; ./zpool import -d $PWD | grep -v '^     id: [0-9]*$' | tr -s ' \t' ' '
         pool: side
         state: ONLINE
         action: It can be imported by its name or its guid.
         config:

         side ONLINE
         $PWD/a ONLINE
        $ ./zpool import -f -d $PWD -o altroot=$PWD/one side; ./zpool split -R $PWD/two tank third; ./zpool list -H -o name,altroot | xargs
        side $PWD/one tank - third $PWD/two
        ",
    );
}

#[test]
fn devices_are_found_and_shown_by_their_bare_names() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    // The script sees a /dev that has only its own two loop devices.
    sandbox.write(
        "script",
        r#"set -e
        mkdir -p dev; mount -t tmpfs dev dev; mkdir -p dev/disk/by-id
        cp -a /dev/null dev; cp -a $1 dev/sda; cp -a $2 dev/sdb; ln -s ../../sdb dev/disk/by-id/second
        mount --move dev /dev
        members() { ./zpool status "$@" disks | awk '/^\t    / { print $1 }' | xargs; }
        ./zpool create -m none disks mirror sda nosuch 2>&1 | sed -n 1,1p
        ./zpool create -m none disks mirror sda second
        members; members -P; members -L; ./zpool get -H -o value autotrim disks
        ./zpool offline disks sdb; ./zpool online disks second
        ./zpool export disks; ./zpool import | grep pool:; ./zpool import disks; members; ./zpool destroy disks"#,
    );
    let printed = sandbox.run(
        "ln -s $(command -v cenote) zpool; truncate -s 64M a b; a=$(losetup -f --show a); b=$(losetup -f --show b); trap 'losetup -d $a $b' EXIT
         unshare -m --propagation private bash script $a $b",
    );
    let expected = "cannot open 'nosuch': no such device in /dev\nsda second\n/dev/sda /dev/disk/by-id/second\n\
                    sda sdb\noff\n   pool: disks\nsda second\n";
    assert_eq!(printed, expected);
}
