//! The `copies` property.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::FileExt;

use crate::support::{Sandbox, noise};

const DATA_BYTES: usize = 3 << 20;

/// The member and offset of each copy, for each record of a file.
fn places(sandbox: &Sandbox, file: &str) -> Vec<Vec<(String, u64)>> {
    let mut records = BTreeMap::<u64, Vec<_>>::new();
    for row in sandbox.run(&format!("cenote inspect blocks -H {file}")).lines() {
        let cells: Vec<_> = row.split('\t').collect();
        records
            .entry(cells[0].parse().unwrap())
            .or_default()
            .push((cells[2].into(), cells[3].parse().unwrap()));
    }
    records.into_values().collect()
}

#[track_caller]
fn assert_copies(sandbox: &Sandbox, file: &str, copies: usize) {
    let counts: Vec<_> = places(sandbox, file).iter().map(Vec::len).collect();
    assert_eq!(counts, vec![copies; DATA_BYTES >> 17], "{file}");
}

fn spoil(sandbox: &Sandbox, (_, offset): &(String, u64)) {
    let file = OpenOptions::new().write(true).open(sandbox.path("tank.pool")).unwrap();
    file.write_all_at(&[0; 64], *offset).unwrap();
}

fn with_data(sandbox: Sandbox) -> Sandbox {
    sandbox.write("data", noise(DATA_BYTES, 1));
    sandbox
}

fn allocated_mebibytes(sandbox: &Sandbox) -> u64 {
    sandbox.number("cenote pool list -Hp -o allocated tank") >> 20
}

#[test]
fn later_records_are_stored_and_charged_that_often() {
    let sandbox = with_data(Sandbox::with_pool());
    for copies in 1..=3 {
        sandbox.run(&format!("cenote set copies={copies} tank; cenote cp-in data tank/vault:/{copies}"));
    }
    sandbox.run("cenote recrypt -o encryption=aes-128-gcm tank/vault");
    (1..=3).for_each(|copies| assert_copies(&sandbox, &format!("tank/vault:/{copies}"), copies));
    sandbox.transcript(
        "
        $ cenote list -Hp -o used,logicalused tank/vault | while read a b; do echo $((a >> 20)) $((b >> 20)); done
        18 9
        $ cenote set quota=8M tank/plain; echo $(($(cenote list -Hp -o available tank/plain) >> 20))
        2
        $ cenote cp-in data tank/plain 2>&1 | grep -c quota || true
        1
        $ cenote set copies=4 tank
        cannot set property for 'tank': 'copies' must be 1, 2 or 3, not '4'
        [1]
        ",
    );
}

#[test]
fn a_read_survives_and_a_scrub_repairs_any_copy() {
    let sandbox = with_data(Sandbox::with_pool());
    sandbox.run("cenote set copies=3 tank/vault; cenote cp-in data tank/vault");
    let (records, read) =
        (places(&sandbox, "tank/vault:/data"), "cenote cp-out tank/vault:/data - | cmp - data");
    records.iter().flat_map(|copies| &copies[..2]).for_each(|place| spoil(&sandbox, place));
    sandbox.run(read);
    // Each round leaves one copy, which the scrub before it must have repaired.
    for kept in [2, 0, 1] {
        for copies in &records {
            (0..3).filter(|&at| at != kept).for_each(|at| spoil(&sandbox, &copies[at]));
        }
        sandbox.run("mv key away; cenote pool scrub tank; mv away key");
    }
    sandbox.run(read);
}

#[test]
fn copies_lie_in_different_groups() {
    let sandbox = with_data(Sandbox::with_pool());
    sandbox.run("cenote pool add tank second third; cenote set copies=3 tank; cenote cp-in data tank/plain");
    assert_copies(&sandbox, "tank/plain:/data", 3);
    for copies in places(&sandbox, "tank/plain:/data") {
        assert!((0..3).all(|at| copies[at].0 != copies[(at + 1) % 3].0), "{copies:?}");
    }
}

#[test]
fn dedup_shares_only_records_with_as_many_copies() {
    let sandbox = with_data(Sandbox::with_pool());
    sandbox.run("cenote set dedup=on tank; cenote cp-in data tank/plain:/one");
    let before = allocated_mebibytes(&sandbox);
    sandbox.run("cenote set copies=2 tank; cenote cp-in data tank/plain:/a; cenote cp-in data tank/plain:/b");
    assert_copies(&sandbox, "tank/plain:/a", 2);
    assert_eq!(places(&sandbox, "tank/plain:/a"), places(&sandbox, "tank/plain:/b"));
    assert!((6..=7).contains(&(allocated_mebibytes(&sandbox) - before)));
    sandbox
        .run("cenote rm tank/plain:/a; cenote pool check tank; cenote cp-out tank/plain:/b - | cmp - data");
}

#[test]
fn a_range_copy_shares_unless_the_source_has_too_few() {
    let Some(sandbox) = Sandbox::with_mount().map(with_data) else { return };
    sandbox.run("cp data m/one; sync m/one; cenote set copies=2 tank/vault");
    for (from, to) in [("m/one", "m/a"), ("m/a", "m/b")] {
        std::fs::copy(sandbox.path(from), sandbox.path(to)).unwrap();
    }
    sandbox.run("cmp m/b data; cenote unmount m");
    assert_copies(&sandbox, "tank/vault:/one", 1);
    assert_copies(&sandbox, "tank/vault:/a", 2);
    assert_eq!(places(&sandbox, "tank/vault:/a"), places(&sandbox, "tank/vault:/b"));
}

#[test]
fn a_receive_stores_what_the_target_asks_for() {
    let sandbox = with_data(Sandbox::with_pool());
    sandbox.run(
        "cenote set dedup=on tank/plain; cenote create -o copies=2 tank/plain/two; cenote create tank/plain/two/below
         for to in plain plain/two/below; do cenote cp-in data tank/$to; done
         cenote snapshot -r tank/plain@1; cenote snapshot -r tank/plain@2
         cenote create tank/plain/later; cenote cp-in data tank/plain/later; cenote set copies=3 tank/plain/later
         cenote snapshot -r tank/plain@3; cenote pool create spare; cenote create -o copies=3 spare/three
         cenote send tank/plain/two/below@1 | cenote receive spare/bare
         cenote send tank/plain@1 | cenote receive spare/three/inherited
         cenote send -R tank/plain@3 | cenote receive spare/all
         cenote send -R tank/plain@3 | cenote receive -x copies spare/excluded
         cenote send -R tank/plain@3 | cenote receive -o copies=2 spare/given",
    );
    for (dataset, copies) in [
        ("bare", 1),
        ("three/inherited", 3),
        ("all", 1),
        ("all/two/below", 2),
        ("all/later", 3),
        ("excluded/two/below", 1),
        ("given", 2),
        ("given/later", 2),
    ] {
        assert_copies(&sandbox, &format!("spare/{dataset}:/data"), copies);
        assert_eq!(sandbox.number(&format!("cenote list -H -o copies spare/{dataset}")), copies as u64);
    }
}

#[test]
fn an_automatic_reservation_covers_them() {
    let sandbox = Sandbox::with_pool();
    let reserved = |name: &str| sandbox.number(&format!("cenote list -Hp -o refreservation tank/{name}"));
    sandbox.run(
        "cenote create -V 16M tank/plain/a; cenote create -V 16M -o refreservation=auto -o copies=3 tank/b",
    );
    let for_one = reserved("plain/a");
    assert_eq!(reserved("b"), 3 * for_one);
    sandbox.run("cenote pool set size=160M tank; cenote set copies=2 tank/plain");
    assert_eq!(reserved("plain/a"), 2 * for_one);
    sandbox.transcript(
        "
        $ cenote pool set size=136M tank; cenote set copies=3 tank/plain 2>&1 | grep -c \"volume 'tank/plain/a'\" || true
        1
        $ cenote list -H -o copies tank/plain/a
        2
        $ cenote set copies=1 refreservation=auto tank/b
        ",
    );
    assert_eq!(reserved("b"), for_one);
}

#[test]
fn a_full_pool_keeps_every_write_though_copies_rise_meanwhile() {
    for raised_at in [0, 200, 700] {
        let Some(sandbox) = Sandbox::with_mount() else { return };
        sandbox.run("cenote pool set size=64M tank");
        let (mut file, mut accepted) = (File::create(sandbox.path("m/log")).unwrap(), Vec::<u8>::new());
        for seed in 0.. {
            if seed == raised_at {
                sandbox.run("cenote set copies=3 tank/vault");
            }
            let line = noise(60_001, seed);
            let Ok(length) = file.write(&line) else { break };
            accepted.extend(&line[..length]);
        }
        drop(file);
        sandbox.run(
            "cenote unmount m; cenote cp-out tank/vault:/log .; cenote pool status -x | grep -q healthy",
        );
        assert!(accepted.len() > 15 << 20 && sandbox.read("log") == accepted, "{raised_at}");
        // Only what was accepted before the change may have one copy.
        let early = (raised_at as usize * 60_001).min(accepted.len());
        let least = early + 3 * (accepted.len() - early);
        assert!(sandbox.number("cenote list -Hp -o used tank/vault") >= least as u64, "{raised_at}");
    }
}
