//! Members that are given, attached, detached and replaced, and those that are refused.

use std::io::Write;

use cenote_store::{Error, MemberState, Pool, Progress};

use crate::redundancy::{assert_reads_without, assert_sound, filled};
use crate::support::{Sandbox, noise};

#[test]
fn bad_members_are_refused_by_name_and_nothing_is_overwritten() {
    Sandbox::new().transcript(
        "
        $ cenote pool create other mirror x y && ln -s x link && echo precious > file && cksum x y file > sums
        $ cenote pool create tank mirror a
        cannot create 'tank': mirror needs at least 2 members, and was given 1
        [1]
        $ cenote pool create tank raidz2 a b
        cannot create 'tank': raidz2 needs at least 3 members, and was given 2
        [1]
        $ cenote pool create tank mirror $(seq 33)
        cannot create 'tank': the number of members is over the limit of 32
        [1]
        $ cenote pool create tank raidz1 a b ./a
        cannot create 'tank': './a' is the same file as 'a'; give each member once
        [1]
        $ cenote pool create -f tank mirror x link
        cannot create 'tank': 'link' is the same file as 'x'; give each member once
        [1]
        $ cenote pool create tank mirror a y
        cannot create 'tank': 'y' is not empty: it is a member of the pool 'other'; use -f to overwrite it
        [1]
        $ ls
        file
        home
        link
        sums
        x
        y
        $ cenote pool create tank raidz1 a b c && cenote pool replace tank a x
        cannot replace 'a': 'x' is not empty: it is a member of the pool 'other'; use -f to overwrite it
        [1]
        $ cenote pool replace tank a file
        cannot replace 'a': 'file' is not empty; use -f to overwrite it
        [1]
        $ cenote pool replace -f tank a b
        cannot replace 'a': 'b' is already a member of 'tank'
        [1]
        $ cenote pool replace tank x d
        cannot replace 'x': 'x' is not a member of 'tank'; 'cenote pool status' lists them
        [1]
        $ cenote pool attach tank a d
        cannot attach 'd': a raidz group keeps its number of members; use 'cenote pool replace'
        [1]
        $ cenote pool detach tank a
        cannot detach 'a': '$PWD/a' is no copy of another member; use 'cenote pool replace'
        [1]
        $ cenote pool import a b x
        cannot import 'tank': 'x' belongs to another pool ('other') than 'a' does ('tank'); leave one of them out
        [1]
        $ cenote --pool a --pool b --pool a list
        cannot open 'tank': 'a' is the same member as 'a'; give only one
        [1]
        $ cp x c && cenote create tank/new
        warning: '$PWD/c' belongs to another pool ('other'), and is left alone
        warning: pool 'tank' is DEGRADED, with '$PWD/c' missing; see 'cenote pool status'
        $ cksum x y file | cmp - sums && cmp x c && test ! -e d
        ",
    );
}

#[test]
fn members_are_known_in_any_order_and_under_any_name() {
    let sandbox = filled("raidz2 a b c d e");
    sandbox.run(
        "cenote pool export tank; mv a z; mv b a; mv e b
         cenote --pool d --pool z --pool b --pool c --pool a cp-out tank/vault:/data/700001 - | cmp - data/700001
         cenote --pool d --pool z --pool b --pool gone cp-out tank/vault:/data/700001 - | cmp - data/700001
         cenote pool import c z b d a",
    );
    assert_sound(&sandbox);
    assert_eq!(
        sandbox.run("cenote pool destroy tank; ls . home/pools | xargs"),
        ".: away data home key out home/pools:\n"
    );
}

#[test]
fn a_file_becomes_a_mirror_and_moves_without_its_key_or_its_dead_data() {
    let sandbox = filled("a");
    sandbox.write("dead", noise(9 << 20, 1));
    sandbox.run(
        "cenote cp-in dead tank; cenote snapshot tank/vault@kept; cenote rm tank:/dead; mv key hidden
         cenote pool attach tank a b; cenote pool replace tank a c; mv hidden key",
    );
    assert!(sandbox.number("du -k c | cut -f 1") < 7000);
    assert_reads_without(&sandbox, "b");
    assert_reads_without(&sandbox, "c");
    sandbox.transcript(
        "
        $ cenote --pool a list
        cannot open 'a': 'a' is not a cenote pool
        [1]
        $ cenote pool detach tank b && cenote pool detach tank c
        cannot detach 'c': '$PWD/c' is the only member; use 'cenote pool replace'
        [1]
        $ cenote pool history tank | grep -o 'pool [adr].*'
        pool attach tank $PWD/a b
        pool replace tank $PWD/a c
        pool detach tank $PWD/a
        pool detach tank $PWD/b
        ",
    );
    assert_sound(&sandbox);
}

#[test]
fn members_that_were_written_apart_are_refused_until_one_is_given_up() {
    let apart = "cenote --pool a create tank/left; cenote --pool b create tank/right";
    let as_copies = "cp a a2; cp b b2; cenote create tank/left; cenote create tank/more
                     cenote --pool a2 --pool b2 create tank/right; mv b2 b";
    for split in [apart, as_copies] {
        let sandbox = filled("mirror a b");
        sandbox.run(&format!("{split}; cksum a b > sums"));
        for command in ["list", "create tank/new", "pool scrub tank", "pool import a b"] {
            let (status, printed) = sandbox.outcome(&format!("cenote {command}"));
            assert!(status == 1 && printed.contains("a' ") && printed.contains("b' "), "{printed}");
            assert!(printed.contains("have diverged"), "{printed}");
        }
        sandbox.run("cksum a b | cmp - sums; mv b aside; cenote --pool aside list tank/right");
        let (status, printed) = sandbox.outcome("cenote pool replace tank b aside");
        assert!(status == 1 && printed.contains("may hold changes of its own"), "{printed}");
        sandbox.run("cenote pool replace -f tank b aside; cenote --pool aside list tank/left");
        assert_sound(&sandbox);
    }
}

#[test]
fn looking_at_each_half_of_a_mirror_does_not_split_it() {
    let sandbox = filled("mirror a b");
    sandbox.run(
        "for half in a b; do cenote --pool $half pool check tank; cenote --pool $half ls tank/vault; done",
    );
    assert_sound(&sandbox);
}

#[test]
fn an_interrupted_replace_is_finished_by_the_same_command() -> Result<(), Error> {
    let sandbox = filled("raidz1 a b c");
    let pool = Pool::open_over(&["a", "b", "c"].map(|name| sandbox.path(name)))?;
    pool.replace(sandbox.path("a"), sandbox.path("d"), false)?;
    let progress = Progress::default();
    progress.cancel();
    assert!(matches!(pool.resilver(&progress), Err(Error::Interrupted)));
    drop(pool);
    assert_reads_without(&sandbox, "b");
    sandbox.run("cenote pool replace tank a d");
    assert_reads_without(&sandbox, "b");
    assert_sound(&sandbox);
    Ok(())
}

#[test]
fn a_handle_that_stays_open_follows_the_pool_to_other_members() -> std::io::Result<()> {
    let sandbox = filled("a");
    let pool = Pool::open(sandbox.path("a"))?;
    let changes = ["replace tank a b", "attach tank b c", "detach tank b", "attach tank c d"];
    for (turn, change) in changes.into_iter().enumerate() {
        sandbox.run(&format!("cenote pool {change}"));
        let mut writer = pool.write(pool.name())?;
        writer.create(format!("/{turn}"))?.write_all(&noise(50_000, 1))?;
        writer.commit()?;
        assert!(!pool.members()?.is_degraded());
    }
    // Made stale behind its back, and then current again as another file.
    sandbox.run("cp d e; rm d; cenote create tank/new");
    pool.snapshot(&["tank@one".parse()?], false, &[])?;
    assert_eq!(pool.members()?.in_state(MemberState::Stale).count(), 1);
    sandbox.run("cenote pool import e");
    pool.snapshot(&["tank@two".parse()?], false, &[])?;
    assert_eq!(sandbox.run("cenote --pool e ls tank@two:/ 2> /dev/null | xargs"), "0 1 2 3\n");
    assert_sound(&sandbox);
    Ok(())
}

#[test]
fn handles_with_any_member_in_common_see_each_others_locks() -> Result<(), Error> {
    let sandbox = filled("mirror a b c");
    let open = |names: [&str; 2]| Pool::open_over(&names.map(|name| sandbox.path(name)));
    for (ours, theirs) in [(["a", "b"], ["b", "c"]), (["a", "c"], ["c", "b"]), (["b", "a"], ["a", "c"])] {
        let _reader = open(ours)?.read(&"tank".parse()?)?;
        assert!(open(theirs)?.destroy().unwrap_err().to_string().contains("busy"));
    }
    Ok(())
}
