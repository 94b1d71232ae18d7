//! Pools of several groups, and members that go offline or are split off.

use crate::support::{Sandbox, noise, wait_until};

fn with_data(bytes: usize) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("data", noise(bytes, 1));
    sandbox
}

#[test]
fn a_bad_group_is_refused_and_nothing_is_made() {
    Sandbox::new().transcript(
        "
        $ cenote pool create tank mirror a b && echo precious > file
        $ cenote pool add tank c
        cannot add to 'tank': a single group that can lose 0 of its members has less redundancy than the others, which can lose 1
        the pool is lost with any one of its groups; use -f to accept that
        [1]
        $ cenote pool create other raidz2 c d e mirror f g 2>&1 | sed -n 1p
        cannot create 'other': a mirror group that can lose 1 of its members has less redundancy than the others, which can lose 2
        [1]
        $ cenote pool add tank mirror c
        cannot add to 'tank': mirror needs at least 2 members, and was given 1
        [1]
        $ cenote pool add tank mirror c file
        cannot add to 'tank': 'file' is not empty; use -f to overwrite it
        [1]
        $ cenote pool add -f tank mirror c a
        cannot add to 'tank': 'a' is already a member of 'tank'
        [1]
        $ cenote pool add tank mirror c ./c
        cannot add to 'tank': './c' is the same file as 'c'; give each member once
        [1]
        $ cenote pool add -f tank log c
        cannot add to 'tank': 'log' is not a layout: use mirror, raidz1, raidz2 or raidz3, or write ./log for a file
        [1]
        $ cenote pool add -f tank Mirror c d
        cannot add to 'tank': 'Mirror' is not a layout: use mirror, raidz1, raidz2 or raidz3, or write ./Mirror for a file
        [1]
        $ cenote pool add -f tank s3://bucket/prefix
        cannot add to 'tank': a bucket holds a whole pool, and cannot be a group of one
        [1]
        $ cenote pool add -f tank $(seq 16)
        cannot add to 'tank': the number of groups is over the limit of 16
        [1]
        $ cenote pool add tank raidz1 $(seq 31)
        cannot add to 'tank': the number of members is over the limit of 32
        [1]
        $ echo * $(cat file)
        a b file home precious
        ",
    );
}

#[test]
fn each_group_takes_writes_and_survives_its_own_losses() {
    with_data(6 << 20).transcript(
        "
        $ cenote pool create tank mirror a b && cenote pool add tank raidz1 c d e && cenote cp-in data tank
        $ cenote pool list -vHp -o name,alloc | awk '/^(mirror|raidz)/ { print $1, ($2 > 1500000) }'
        mirror-0 1
        raidz1-1 1
        $ cenote pool history tank | tail -1 | cut -d' ' -f2-
        cenote pool add tank raidz1 c d e
        $ mkdir away; mv a d away; cenote cp-out tank:/data - 2> /dev/null | cmp - data
        $ cenote pool status tank 2> /dev/null | grep -e layout -e LINE -e ' DEGRADED' -e UNAVAIL | tr -s ' '
         state: DEGRADED
        layout: mirror-0, and no member can be lost
        layout: raidz1-1, and no member can be lost
         mirror-0 DEGRADED
         $PWD/a UNAVAIL 0 0 0
         $PWD/b ONLINE 0 0 0
         raidz1-1 DEGRADED
         $PWD/c ONLINE 0 0 0
         $PWD/d UNAVAIL 0 0 0
         $PWD/e ONLINE 0 0 0
        $ mv e away; cenote ls tank
        cannot open 'tank': the pool is FAULTED, as it has lost raidz1-1, where too many members are missing or stale: '$PWD/d', '$PWD/e'; put them back, or import them where they are
        [1]
        $ cenote pool status tank | grep group
        status: the group raidz1-1 is lost
        [1]
        $ mv away/* .; cenote pool replace tank d f > /dev/null && cenote pool attach tank a g > /dev/null
        $ rm a b c; cenote cp-out tank:/data - 2> /dev/null | cmp - data && cenote pool check tank 2> /dev/null
        tank: no problems found
        ",
    );
}

#[test]
fn a_full_pool_grows_and_size_means_one_thing() {
    with_data(20 << 20).transcript(
        "
        $ cenote pool create -o size=16M tank a && cenote cp-in data tank 2> /dev/null
        [1]
        $ cenote pool add tank raidz1 b c d && cenote cp-in data tank && cenote cp-out tank:/data - | cmp - data
        $ cenote pool list -Hp -o size tank; cenote pool get -Hp -o value size,filesize tank; cenote pool status -j | grep '\"size\"'
        50331648
        50331648
        16777216
            \"size\": 50331648,
        $ cenote cp-in data tank:/two && { cenote cp-in data tank:/three 2> /dev/null || cenote rm tank:/two; }
        $ head -c $(cenote get -Hpo value available tank) /dev/urandom > rest; cenote cp-in rest tank && cenote pool check tank
        tank: no problems found
        ",
    );
}

#[test]
fn the_new_members_are_found_if_the_registry_missed_an_add() {
    Sandbox::new().transcript(
        "
        $ cenote pool create tank a && cenote --pool a pool add tank b
        $ cenote pool list -Ho health tank; xargs -0 < home/pools/tank
        ONLINE
        $PWD/a $PWD/b
        ",
    );
}

#[test]
fn an_offline_member_is_left_alone_and_then_given_only_what_changed() {
    let sandbox = with_data(8 << 20);
    sandbox.transcript(
        "
        $ cenote pool create tank mirror a b && cenote cp-in data tank && cenote pool status --check tank > /dev/null
        $ cenote pool offline tank b && cksum b > sum
        $ cenote pool offline tank a
        warning: pool 'tank' is DEGRADED, with '$PWD/b' offline; see 'cenote pool status'
        cannot offline 'a': '$PWD/a' holds data that no other member that is online has
        [1]
        $ exec 2> /dev/null; cenote cp-in sum tank && cenote pool scrub -w tank > /dev/null && cksum b | cmp - sum
        $ cenote pool status --check tank 2> /dev/null | grep -e offline -e OFFLINE | tr -s ' '
        status: '$PWD/b' is offline
         $PWD/b OFFLINE 0 0 0
        [1]
        $ cenote pool add -f tank b 2>&1 | tail -1
        cannot add to 'tank': 'b' is already a member of 'tank'; bring it online, or detach it first
        [1]
        $ mv b moved; cenote pool online tank b 2>&1 | tail -1
        cannot online 'b': '$PWD/b' is missing; put it back, or give its new path
        [1]
        $ cenote pool online tank moved 2> /dev/null | grep -c 'resilvered [0-9.]*K to'
        1
        $ cenote pool wait -t resilver tank && cenote pool status --check tank > /dev/null
        $ rm a; exec 2> /dev/null; cenote cp-out tank:/sum - | cmp - sum && cenote cp-out tank:/data - | cmp - data
        ",
    );
}

#[test]
fn a_member_that_was_written_to_off_site_is_not_taken_back() {
    let sandbox = Sandbox::new();
    sandbox.run("cenote pool create tank mirror a b; cenote pool offline tank b; mv b far; cenote --pool far mkdir tank:/far");
    let (status, printed) = sandbox.outcome("cksum far > sum; cenote pool online tank far");
    assert!(status == 1 && printed.contains("have diverged"), "{printed}");
    sandbox.run("cenote mkdir tank:/near; cksum far | cmp - sum");
}

#[test]
fn a_split_makes_a_pool_of_its_own() {
    with_data(2 << 20).transcript(
        "
        $ head -c 32 data > key; chmod 600 key; cenote pool create tank mirror a b mirror c d
        $ cenote create -o encryption=on -o keyformat=raw -o keylocation=key tank/v && cenote cp-in data tank/v
        $ cenote pool split tank side a b
        cannot split 'tank': mirror-0 can give up only one of its members
        [1]
        $ cenote pool split tank tank
        cannot split 'tank': a pool named 'tank' exists already
        [1]
        $ cenote pool split tank side c
        side: split from 'tank' onto '$PWD/b', '$PWD/c'; 'cenote pool import' takes it from there
        $ cenote pool split tank again
        cannot split 'tank': single-0 is not a mirror, and only a pool of mirrors can be split
        [1]
        $ cenote pool import side && cenote rm tank/v:/data && cenote cp-out side/v:/data - | cmp - data
        $ cenote pool list -Ho name,health; cenote pool list -Ho guid | uniq | wc -l
        side\tONLINE
        tank\tONLINE
        2
        $ cenote pool check side tank && cenote pool scrub side tank | grep -c 'repaired 0B, no errors'
        side: no problems found
        tank: no problems found
        2
        ",
    );
}

#[test]
fn a_mounted_pool_grows_rotates_a_disk_and_splits() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.write("data", noise(4 << 20, 2));
    let server = sandbox.server("tank.pool").unwrap();
    sandbox.run(&format!(
        "cenote pool attach tank tank.pool b; cenote pool add tank mirror c d
        cp data m/one; sync m/one
        cenote pool offline tank d; cp data m/two; sync m/two
        if ls -l /proc/{server}/fd | grep \"$PWD/d$\"; then exit 1; fi
        cenote pool online tank d; cp data m/three
        cenote pool split tank side; cp data m/four; cenote unmount m
        cenote pool import side
        for file in one two three; do cenote cp-out side/vault:/$file - | cmp - data; done
        cenote cp-out tank/vault:/four - | cmp - data; cenote pool check tank side; cenote pool scrub tank side"
    ));
    assert!(
        sandbox.number("cenote pool list -vHp -o name,alloc tank | awk '/single-1/ { print $2 }'") > 4 << 20
    );
}

#[test]
fn wait_returns_only_once_a_scrub_has_ended() {
    let sandbox = with_data(1 << 20);
    sandbox.run("cenote pool create tank a; cenote cp-in data tank");
    // The scrub has to wait for this writer.
    let pool = cenote_store::Pool::open(sandbox.path("a")).unwrap();
    let mut writer = pool.write(pool.name()).unwrap();
    writer.create_dir("/held").unwrap();
    let mut scrub = sandbox.shell("cenote pool scrub -w tank &> /dev/null").spawn().unwrap();
    wait_until("the scrub runs", || pool.is_busy_with(cenote_store::Activity::Scrub).unwrap());
    sandbox.run("cenote pool wait -t resilver tank");
    assert_eq!(sandbox.outcome("timeout 0.5 cenote pool wait tank").0, 124);
    writer.commit().unwrap();
    assert!(sandbox.run("cenote pool wait tank; cenote pool status tank").contains("scrub: scanned"));
    assert!(scrub.wait().unwrap().success());
}

#[test]
fn iostat_counts_what_other_processes_do() {
    let sandbox = with_data(4 << 20);
    sandbox.run("cenote pool create tank mirror a b; cenote cp-in data tank");
    let report = sandbox.run("cenote pool iostat -vHp tank");
    let rows: Vec<Vec<_>> = report.lines().map(|line| line.split('\t').collect()).collect();
    assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>(), ["tank", "mirror-0", "$PWD/a", "$PWD/b"]);
    let written: Vec<u64> = rows.iter().map(|row| row[6].parse().unwrap()).collect();
    assert!(written[2] > 0 && written[0].abs_diff(written[2] + written[3]) <= 1, "{report}");
    sandbox.transcript(
        "
        $ cenote pool iostat -yHp tank 0.05 2 | cut -f1,4-
        tank\t0\t0\t0\t0
        tank\t0\t0\t0\t0
        $ cenote pool iostat tank 0
        error: the interval must be a number of seconds above 0
        [2]
        ",
    );
}

#[test]
fn json_has_each_guid_as_a_string() {
    let sandbox = Sandbox::with_pool();
    let json =
        |command: &str| serde_json::from_str::<serde_json::Value>(&sandbox.run(command)).unwrap()[0].clone();
    let status = json("cenote pool status -j");
    for (object, key) in [
        (status["members"][0].clone(), "guid"),
        (status, "guid"),
        (json("cenote pool list -j -o guid"), "guid"),
        (json("cenote pool get -j guid"), "value"),
        (json("cenote list -j -o guid"), "guid"),
        (json("cenote get -j -o value guid tank"), "value"),
    ] {
        assert_eq!(object[format!("{key}_string")], object[key].as_u64().unwrap().to_string(), "{object}");
    }
}
