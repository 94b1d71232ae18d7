//! Finding pools, and importing them under another name or read-only.

use crate::support::Sandbox;

#[test]
fn pools_are_found_listed_and_imported_by_name_or_guid() {
    Sandbox::new().transcript(
        "
        $ mkdir x y; mkfifo x/pipe; echo text > x/file; cenote pool import -d x
        no pools available to import in 'x'
        $ cenote pool create one mirror x/a x/b && cenote pool create two x/c && ln -s a x/link && cenote pool export -a
        $ cenote pool import -d x | grep -v guid: | tr -s ' '
         pool: one
         state: ONLINE
        action: It can be imported by its name or its guid.
        layout: mirror, and any one member can be lost
        config: MEMBER STATE READ WRITE CKSUM
         x/a ONLINE 0 0 0
         x/b ONLINE 0 0 0

         pool: two
         state: ONLINE
        action: It can be imported by its name or its guid.
        layout: single
        config: MEMBER STATE READ WRITE CKSUM
         x/c ONLINE 0 0 0
        $ cenote pool import -d x three
        cannot import 'three': no such pool in 'x'
        [1]
        $ cenote pool import -a -d x && cenote pool list -Ho name && cenote pool import -d x
        one
        two
        no pools available to import in 'x'
        $ cenote pool export two && cenote pool create two y/c && cenote pool list -Ho guid two > guid && cenote pool export two
        $ cenote pool import -d x -d y two 2>&1 | cut -d: -f1,2
        cannot import 'two': more than one pool has that name; import one by its guid
        [1]
        $ cenote pool import -d x -d y $(cat guid) && cenote pool list -Ho guid two | cmp - guid
        $ cenote pool import -d x two
        cannot import 'two': a pool named 'two' is already imported from '$PWD/y/c'; export it first, or use --pool
        [1]
        $ cenote pool import -d x two three && cenote pool list -Ho name | xargs
        one three two
        ",
    );
}

#[test]
fn a_rename_reaches_a_member_that_was_away() {
    Sandbox::new().transcript(
        "
        $ cenote pool create old mirror a b && cenote create old/data && cenote snapshot old/data@s
        $ cenote pool import old new
        cannot import 'old': 'old' is already imported; export it first
        [1]
        $ cenote pool export old && cenote pool import old new/child
        cannot import 'old': invalid character '/' in pool name
        [1]
        $ mkdir away; mv a away; cenote pool import old new 2> /dev/null; mv away/a .
        $ cenote list -Ho name -t all 2> /dev/null
        new
        new/data
        new/data@s
        $ cenote pool resilver new &> /dev/null; cenote pool scrub new > /dev/null; cenote pool status --check > /dev/null
        $ cenote --pool a pool list -Ho name 2> /dev/null
        new
        ",
    );
}

#[test]
fn half_a_mirror_brings_the_other_half_unless_it_is_a_copy() {
    Sandbox::new().transcript(
        "
        $ mkdir x y; cenote pool create tank mirror x/a y/b && cenote pool export tank
        $ cenote pool import x/a && cenote pool list -Ho health && cenote pool export tank
        ONLINE
        $ mv x/a x/moved; cenote pool import -d x tank && cenote mkdir tank:/d && cenote pool list -Ho health && cenote pool export tank
        ONLINE
        $ cp x/moved copy; cksum y/b > sum; exec 2> /dev/null; cenote pool import copy && cenote mkdir tank:/e && cenote pool list -Ho health
        DEGRADED
        $ cksum y/b | cmp - sum
        ",
    );
}

#[test]
fn a_read_only_import_writes_nothing_although_there_is_a_log_to_replay() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox
        .run("cenote pool attach tank tank.pool b; for n in 1 2 3; do echo $n >> m/file; sync m/file; done");
    sandbox.kill_server("tank.pool");
    sandbox.run("cenote unmount m || true; cenote pool export tank");
    sandbox.transcript(
        "
        $ stat -c %y tank.pool b > times; cksum tank.pool b > sums; cenote pool import -o readonly=on tank
        $ cenote pool get -Ho value readonly tank; cenote cp-out tank/vault:/file - | xargs
        on
        1 2 3
        $ cenote mount tank/vault m 2> /dev/null && xargs < m/file && ! touch m/new 2> /dev/null && cenote unmount m
        1 2 3
        $ cenote create tank/new
        cannot create 'tank/new': the pool is read-only: it was imported with readonly=on
        [1]
        $ for command in 'add tank mirror c d' 'offline tank b' 'split tank side' 'destroy tank'; do cenote pool $command; done 2>&1 | grep -c readonly=on
        4
        [1]
        $ cenote pool import b
        cannot import 'b': 'tank' is already imported read-only; export it first
        [1]
        $ cenote pool scrub tank &> /dev/null; cenote pool check tank && cenote pool export tank
        tank: no problems found
        $ stat -c %y tank.pool b | cmp - times && cksum tank.pool b | cmp - sums && test ! -e c
        $ cenote pool import tank && cenote create tank/new
        ",
    );
}
