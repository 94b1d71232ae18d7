//! Mirrors and parity: loss, damage and repair.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::support::{Sandbox, contains, noise};

/// Each layout, its members, and how many of them it can lose.
const LAYOUTS: [(&str, &str, usize); 4] = [
    ("mirror", "a b c", 2),
    ("raidz1", "a b c", 1),
    ("raidz2", "a b c d e f", 2),
    ("raidz3", "a b c d e", 3),
];

/// A pool `tank` with the directory `data` in `tank/vault`, whose raw key is in `key`.
pub fn filled(layout_and_members: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("key", noise(32, 0));
    fs::create_dir(sandbox.path("data")).unwrap();
    for length in [10, 5000, 20_000, 700_001] {
        sandbox.write(format!("data/{length}"), noise(length, length as u64));
    }
    sandbox.run(&format!(
        "cenote pool create tank {layout_and_members}
         cenote create -o encryption=on -o keyformat=raw -o keylocation=key tank/vault
         cenote cp-in -r data tank/vault"
    ));
    sandbox
}

/// Compares the pool with `data` while some members are away. It writes to none of the others.
#[track_caller]
pub fn assert_reads_without(sandbox: &Sandbox, away: &str) {
    sandbox.run(&format!(
        "mkdir -p away; for member in {away}; do mv $member away; done
         rm -rf out; cenote cp-out -r tank/vault:/data out; diff -r data out
         for member in {away}; do mv away/$member .; done"
    ));
}

#[track_caller]
pub fn assert_sound(sandbox: &Sandbox) {
    assert_reads_without(sandbox, "");
    let printed =
        sandbox.run("cenote pool scrub tank; cenote pool check tank; cenote pool list -Ho health tank");
    assert!(printed.contains("repaired 0B, no errors") && printed.ends_with("ONLINE\n"), "{printed}");
}

/// Overwrites all of a member that follows its labels.
fn ruin(sandbox: &Sandbox, member: &str) {
    const START: u64 = 272 << 12;
    let file = fs::OpenOptions::new().write(true).open(sandbox.path(member)).unwrap();
    file.write_all_at(&noise((file.metadata().unwrap().len() - START) as usize, 9), START).unwrap();
}

#[test]
fn every_layout_reads_and_writes_with_as_many_members_missing_as_it_promises() {
    for (layout, members, spare) in LAYOUTS {
        let (sandbox, members) =
            (filled(&format!("{layout} {members}")), members.split(' ').collect::<Vec<_>>());
        members.windows(spare).for_each(|away| assert_reads_without(&sandbox, &away.join(" ")));

        let (gone, others) = (members[..spare].join(" "), members[members.len() - spare..].join(" "));
        sandbox.write("data/new", noise(300_000, 1));
        let printed = sandbox.run(&format!("mv {gone} away; cenote cp-in data/new tank/vault:/data"));
        assert!(printed.starts_with("warning: pool 'tank' is DEGRADED, with '$PWD/a'"), "{printed}");
        assert_reads_without(&sandbox, "");

        let printed = sandbox.run("mv away/* .; cenote snapshot tank@back");
        assert!(printed.contains("tank: resilvered"), "{printed}");
        assert_reads_without(&sandbox, &others);
        assert_sound(&sandbox);
    }
}

#[test]
fn repair_destroys_no_good_data() {
    for (layout, members) in [("mirror", "a b"), ("raidz1", "a b c d"), ("raidz2", "a b c d e")] {
        let sandbox = filled(&format!("{layout} {members}"));
        for (victim, seed) in members.split(' ').zip(1..).step_by(2) {
            ruin(&sandbox, victim);
            sandbox.write(format!("data/{victim}"), noise(200_000, seed));
            let printed =
                sandbox.run(&format!("cenote cp-in data/{victim} tank/vault:/data; cenote pool scrub tank"));
            assert!(!printed.contains("repaired 0B"), "{printed}");
            members.split(' ').for_each(|other| assert_reads_without(&sandbox, other));
        }
        assert_sound(&sandbox);
    }
}

#[test]
fn a_read_heals_the_piece_that_it_finds_damaged_and_a_scrub_the_parity() {
    let sandbox = filled("raidz1 a b c");
    let rows = sandbox.run("cenote inspect blocks -H tank/vault:/data/20000");
    let rows: Vec<Vec<&str>> = rows.lines().map(|row| row.split('\t').collect()).collect();
    assert_eq!(rows.iter().map(|row| row[4]).collect::<Vec<_>>(), ["12288", "7712", "12288"]);

    let errors = "cenote pool status tank | awk '$2 == \"ONLINE\" && $5 { print $1, $3, $4, $5 }'";
    for (row, mender) in [(&rows[0], "cp-out tank/vault:/data/20000 got"), (&rows[2], "pool scrub tank")] {
        let (member, offset) = (row[2].trim_start_matches("$PWD/"), row[3].parse::<usize>().unwrap());
        let (sound, mut damaged) = (sandbox.read(member), sandbox.read(member));
        damaged[offset + 5000] ^= 1;
        sandbox.write(member, damaged);
        sandbox.run(&format!("cenote {mender}; cmp got data/20000"));
        assert!(sandbox.read(member)[offset..][..12288] == sound[offset..][..12288]);
        assert_eq!(sandbox.run(errors), format!("$PWD/{member} 0 0 1\n"));
        assert_eq!(sandbox.run(&format!("cenote pool clear tank; {errors}")), "");
    }
    assert_sound(&sandbox);
}

#[test]
fn damage_past_the_redundancy_is_named_and_keeps_the_old_member() {
    let sandbox = filled("mirror a b");
    let offset =
        sandbox.number("cenote inspect blocks -H tank/vault:/data/5000 | awk 'NR == 1 { print $4 }'");
    for member in ["a", "b"] {
        fs::OpenOptions::new()
            .write(true)
            .open(sandbox.path(member))
            .unwrap()
            .write_all_at(b"xx", offset)
            .unwrap();
    }
    let (status, printed) = sandbox.outcome("cenote pool scrub tank");
    assert!(status == 4 && printed.contains("tank/vault:/data/5000"), "{printed}");
    let (status, printed) = sandbox.outcome("cenote pool replace tank a c");
    assert!(status == 4 && printed.contains("no member was detached"), "{printed}");
    sandbox.run("cenote pool detach tank a; rm data/5000; cenote rm tank/vault:/data/5000");
    assert_sound(&sandbox);
}

#[test]
fn status_says_what_is_wrong_and_what_to_do() {
    filled("raidz1 a b c").transcript(
        "
        $ rm b; cenote pool status tank | grep -v space: | tr -s ' '
        warning: pool 'tank' is DEGRADED, with '$PWD/b' missing; see 'cenote pool status'
         pool: tank
         state: DEGRADED
        status: '$PWD/b' is missing
        action: Put it back, import it where it is, or run 'cenote pool replace tank $PWD/b NEW'.
        layout: raidz1, and no member can be lost
        config: MEMBER STATE READ WRITE CKSUM
         $PWD/a ONLINE 0 0 0
         $PWD/b UNAVAIL 0 0 0
         $PWD/c ONLINE 0 0 0
         scrub: never
        errors: No known data errors
        $ mv c moved; cenote pool list -Ho name,size,health
        tank\t-\tFAULTED
        [1]
        $ cenote pool status | grep -E 'state|UNAVAIL' | tr -s ' '
         state: FAULTED
         $PWD/b UNAVAIL 0 0 0
         $PWD/c UNAVAIL 0 0 0
        [1]
        $ cenote ls tank/vault
        cannot open 'tank': the pool is FAULTED, as too many members are missing or stale: '$PWD/b', '$PWD/c'; put them back, or import them where they are
        [1]
        $ (cenote pool import moved && cenote pool replace tank b) &> /dev/null; cenote pool list -Ho health
        ONLINE
        ",
    );
}

#[test]
fn a_member_that_is_cut_short_or_put_back_from_a_backup_is_refilled() {
    let sandbox = filled("raidz1 a b c");
    sandbox.write("data/new", noise(300_000, 1));
    sandbox.run("cp b old; cenote cp-in data/new tank/vault:/data");
    for mishap in ["cp old b", "truncate -s 2M c"] {
        assert!(sandbox.run(&format!("{mishap}; cenote pool status")).contains("STALE"));
        assert_reads_without(&sandbox, "");
        sandbox.run("cenote pool scrub tank");
        assert_reads_without(&sandbox, "a");
    }
    assert_sound(&sandbox);
}

#[test]
fn erased_key_slots_are_gone_from_a_member_that_comes_back() {
    for layout in ["mirror a b", "raidz1 a b"] {
        let sandbox = filled(layout);
        sandbox.run("echo 'correct horse' | cenote create $ENCRYPTED tank/doomed");
        let copies = sandbox.run("cenote inspect slots -H tank/doomed | grep /b | cut -f 3,4");
        let copy: Vec<usize> = copies.split_whitespace().map(|number| number.parse().unwrap()).collect();
        let slot = &sandbox.read("b")[copy[0]..][..copy[1]];
        sandbox.run("mv b gone; cenote destroy tank/doomed; mv gone b");
        assert!(!contains(&sandbox.read("a"), slot) && contains(&sandbox.read("b"), slot));
        sandbox.run("cenote pool resilver tank");
        assert!(!contains(&sandbox.read("b"), slot));
        assert_reads_without(&sandbox, "a");
    }
}

#[test]
fn what_is_available_fits_whatever_the_record_size() {
    for record in ["4K", "128K"] {
        Sandbox::new().run(&format!(
            "cenote pool create -o size=10M -O recordsize={record} tank raidz2 a b c d e
             head -c $(cenote get -Hpo value available tank) /dev/urandom > file
             cenote cp-in file tank
             test $(stat -c %s file) -gt 9000000 -a $(stat -c %s a) -le 10485760
             cenote rm tank:/file; cenote pool check tank"
        ));
    }
}
