//! Space that is kept for a file system itself.

use crate::support::{Sandbox, noise};

#[test]
fn it_is_charged_and_a_snapshot_needs_room_for_it() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("data", noise(30 << 20, 1));
    sandbox.transcript(
        "
        $ cenote pool set size=64M tank; cenote set refreservation=40M tank/plain
        $ cenote list -H -o used,refreservation,usedbyrefreservation tank/plain
        40M\t40M\t40.0M
        $ cenote set refreservation=1G tank/plain 2>&1 | sed 's/(.*)/(N)/'
        cannot set property for 'tank/plain': 'refreservation' of 1G is more than the space that is available (N)
        [1]
        $ cenote set refreservation=auto tank/plain
        cannot set property for 'tank/plain': 'refreservation' can be auto only for a volume; give a size
        [1]
        $ cenote set refquota=10M tank/plain
        cannot set property for 'tank/plain': 'refquota' is less than the refreservation (40M)
        [1]
        $ cenote set refquota=1M refreservation=2M tank/vault
        cannot set property for 'tank/vault': 'refreservation' is more than the refquota (1M)
        [1]
        $ cenote create tank/plain/child; cenote cp-in data tank/plain/child 2> /dev/null || echo refused
        refused
        $ cenote cp-in data tank/plain; cenote list -H -o usedbyrefreservation tank/plain | cut -c 1-3
        9.9
        $ cenote snapshot tank/plain@s 2>&1 | sed 's/needs [^ ]*/needs N/'
        cannot create snapshot 'tank/plain@s': out of space: the file system's refreservation needs N more beside a snapshot; free some, or set refreservation=none
        [1]
        $ cenote pool set size=128M tank; cenote snapshot tank/plain@s; cenote list -H -o usedbyrefreservation tank/plain
        40M
        $ cenote set refreservation=none tank/plain; cenote list -H -o usedbyrefreservation tank/plain
        0B
        ",
    );
}

#[test]
fn another_mount_cannot_take_it() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.write("old", noise(15 << 20, 1));
    sandbox.write("new", noise(15 << 20, 2));
    sandbox.transcript(
        "
        $ cenote pool set size=96M tank; cenote set refreservation=16M tank/vault
        $ cp old m/file; cenote snapshot tank/vault@s; mkdir other; cenote mount tank/plain other
        $ head -c 96M /dev/urandom 2>&1 > other/filler | grep -c 'No space' || true
        1
        $ cp new m/second; cenote unmount m; cenote cp-out tank/vault:/second .; cmp new second
        $ cenote pool status -x
        all pools are healthy
        ",
    );
}
