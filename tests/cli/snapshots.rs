//! Snapshots, clones, holds and bookmarks.

use crate::support::{Sandbox, noise};

#[test]
fn a_snapshot_keeps_the_past_and_rollback_returns_to_it() {
    Sandbox::with_pool().transcript(
        "
        $ for n in one two; do echo $n | cenote cp-in - tank/vault:/f; cenote snapshot tank/vault@$n; done
        $ cenote rm tank/vault:/f && cenote cp-out tank/vault@{one,two}:/f - && cenote ls tank/vault@one
        one
        two
        f
        $ cenote rm tank/vault@one:/f
        cannot write to 'tank/vault@one': only a dataset can be changed; snapshots are read-only
        [1]
        $ cenote rollback tank/vault@one
        cannot rollback to 'tank/vault@one': more recent snapshots exist, such as 'tank/vault@two'; use -r to destroy them
        [1]
        $ cenote rollback -r tank/vault@one && cenote cp-out tank/vault:/f - && cenote list -Ht snapshot -o name
        one
        tank/vault@one
        ",
    );
}

#[test]
fn several_snapshots_are_taken_together_or_not_at_all() {
    Sandbox::with_pool().transcript(
        "
        $ cenote snapshot -r tank@z && cenote snapshot tank/vault@a
        $ cenote snapshot tank/plain@a tank/vault@a
        cannot create snapshot 'tank/vault@a': dataset already exists
        [1]
        $ cenote list -Hrpt snapshot -o name tank
        tank@z
        tank/plain@z
        tank/vault@z
        tank/vault@a
        $ cenote destroy -r tank@z && cenote rename tank/vault@a @b && cenote list -Ht snapshot -o name tank/vault
        tank/vault@b
        ",
    );
}

#[test]
fn destroy_takes_lists_and_ranges() {
    Sandbox::with_pool().transcript(
        "
        $ for n in a b c d e f g; do cenote snapshot tank/plain@$n; done
        $ cenote destroy -nv tank/plain@%b,d
        would destroy tank/plain@a
        would destroy tank/plain@b
        would destroy tank/plain@d
        would reclaim 0B
        $ cenote destroy tank/plain@b%d,f% && cenote list -Ht snapshot -o name
        tank/plain@a
        tank/plain@e
        $ cenote destroy tank/plain@b
        cannot open 'tank/plain@b': dataset does not exist
        [1]
        $ cenote destroy -v tank/plain@%
        will destroy tank/plain@a
        will destroy tank/plain@e
        will reclaim 0B
        ",
    );
}

#[test]
fn a_dry_run_foretells_the_space_that_is_freed() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("data", noise(2 << 20, 1));
    sandbox.run("cenote cp-in data tank/vault; cenote snapshot tank/vault@{a,b}; cenote rm tank/vault:/data");
    let figure = |property, name| sandbox.number(&format!("cenote get -Hpo value {property} {name}"));
    let (used, by_snapshots) = (figure("used", "tank/vault"), figure("usedbysnapshots", "tank/vault"));
    assert_eq!(figure("used", "tank/vault@a"), 0, "the other snapshot shares it all");
    assert!(by_snapshots >= 2 << 20);
    assert_eq!(sandbox.number("cenote destroy -np tank/vault@a,b | sed -n 's/^reclaim//p'"), by_snapshots);
    sandbox.run("cenote destroy tank/vault@a,b");
    assert_eq!(figure("used", "tank/vault"), used - by_snapshots);
}

#[test]
fn a_clone_is_managed_without_the_key_and_opens_with_its_origins() {
    Sandbox::with_pool().transcript(
        "
        $ echo shared | cenote cp-in - tank/vault:/f && mv key hidden
        $ cenote snapshot tank/vault@s && cenote clone -p tank/vault@s tank/new/clone
        $ cenote destroy tank/vault@s
        cannot destroy 'tank/vault@s': snapshot has dependent clones, such as 'tank/new/clone'; use -R to destroy them too, or promote one
        [1]
        $ cenote promote tank/new/clone && cenote list -o name,origin tank/vault tank/new/clone
        NAME            ORIGIN
        tank/new/clone  -
        tank/vault      tank/new/clone@s
        $ cenote destroy tank/vault && cenote --key-file hidden cp-out tank/new/clone:/f -
        shared
        $ cenote snapshot tank/plain@s && cenote clone tank/plain@s tank/new/clone/open
        warning: 'tank/new/clone/open' is not encrypted, although its parent is
        $ cenote destroy -R tank/plain && cenote list -Ho name
        tank
        tank/new
        tank/new/clone
        ",
    );
}

#[test]
fn a_hold_keeps_a_snapshot_and_a_bookmark_outlives_it() {
    Sandbox::with_pool().transcript(
        "
        $ cenote snapshot -r tank@s && cenote hold -r keep tank@s && cenote release keep tank/vault@s
        $ cenote holds -Hr tank@s | cut -f 1,2
        tank@s\tkeep
        tank/plain@s\tkeep
        $ cenote destroy tank/plain@s
        cannot destroy 'tank/plain@s': dataset is busy: it has the hold 'keep'; release that first
        [1]
        $ cenote bookmark tank/plain@s '#mark' && cenote release keep tank/plain@s && cenote destroy tank/plain@s
        $ cenote list -rt all -o name,type tank/plain
        NAME             TYPE
        tank/plain       filesystem
        tank/plain#mark  bookmark
        $ cenote destroy 'tank/plain#mark' && cenote list -t bookmark
        no datasets available
        ",
    );
}

#[test]
fn a_rollback_takes_later_bookmarks_only_when_told_to() {
    let sandbox = Sandbox::with_pool();
    sandbox.run(
        "cenote snapshot tank@a tank@b && cenote bookmark tank@a tank#a && cenote bookmark tank@b tank#b",
    );
    let (status, message) = sandbox.outcome("cenote destroy tank@b && cenote rollback tank@a");
    assert!(status == 1 && message.contains("'tank#b'"), "{message}");
    assert_eq!(
        sandbox.run("cenote rollback -r tank@a && cenote list -Hrt bookmark -o name tank"),
        "tank#a\n"
    );
}
