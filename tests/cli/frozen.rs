//! The pools and streams in `testdata`, which every version must go on reading and extending.

use crate::support::{Sandbox, noise};

fn unpack(archive: &str) -> Sandbox {
    let (sandbox, testdata) = (Sandbox::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/testdata/1"));
    sandbox.run(&format!("tar xf '{testdata}/{archive}.tar.xz' --no-same-owner --warning=no-timestamp"));
    sandbox
}

fn import(archive: &str) -> Sandbox {
    let sandbox = unpack(archive);
    sandbox.run(&format!("cenote pool import {archive}.*"));
    sandbox
}

/// Each dataset or snapshot, and the file of its key if it has one.
fn contents(sandbox: &Sandbox) -> Vec<(String, Option<String>)> {
    let text = String::from_utf8(sandbox.read("contents")).unwrap();
    let lines = text.lines().map(|line| line.split_once(' ').unwrap());
    let all: Vec<_> =
        lines.map(|(name, key)| (name.into(), (key != "-").then(|| format!("keys/{key}")))).collect();
    assert!(all.len() > 1);
    all
}

fn command(key: Option<&str>) -> String {
    key.map_or("cenote".into(), |key| format!("cenote --key-file {key}"))
}

fn compare(sandbox: &Sandbox) {
    for (name, key) in contents(sandbox) {
        let cenote = command(key.as_deref());
        sandbox.run(&format!(
            "rm -rf found; {cenote} cp-out -r {name}:/ found; diff -r --no-dereference expected/{name}.files found"
        ));
    }
}

fn verify(sandbox: &Sandbox) {
    compare(sandbox);
    let pools = sandbox.run("cenote pool list -Ho name");
    pools.lines().for_each(|pool| drop(sandbox.run(&format!("cenote pool check {pool}"))));
    // A scrub takes several keys only from their locations.
    let roots = sandbox.run("cenote list -Ho encryptionroot");
    for (name, key) in
        contents(sandbox).into_iter().filter(|(name, _)| roots.lines().any(|root| root == name))
    {
        sandbox.run(&format!("cenote set keylocation={} {name}", key.unwrap()));
    }
    for pool in pools.lines() {
        let printed = sandbox.run(&format!("cenote pool scrub --decrypt {pool}"));
        assert!(printed.lines().count() == 1 && printed.ends_with("repaired 0B, no errors\n"), "{printed}");
    }
}

/// Verifies the pools as they are, and again after adding to every dataset.
fn verify_and_extend(sandbox: &Sandbox) {
    verify(sandbox);
    sandbox.write("added", noise(150_000, 1));
    for (name, key) in contents(sandbox).into_iter().filter(|(name, _)| !name.contains('@')) {
        let cenote = command(key.as_deref());
        sandbox.run(&format!(
            "{cenote} cp-in added {name}:/; cp added expected/{name}.files; cenote snapshot {name}@added"
        ));
    }
    verify(sandbox);
}

#[test]
fn every_cipher_key_format_and_codec() {
    let sandbox = import("ciphers");
    sandbox.transcript(
        "
        $ cenote list -Ho encryption,keyformat,compression -r ciphers | tail -n +2
        aes-128-ccm\tpassphrase\tlz4
        aes-128-gcm\traw\tlz4
        aes-192-ccm\thex\tzstd
        aes-192-gcm\thex\tlz4
        aes-256-ccm\traw\tzstd-19
        aes-256-gcm\tpassphrase\tzstd
        off\tnone\toff
        ",
    );
    verify_and_extend(&sandbox);
}

/// What `diff` does not compare.
const ATTRIBUTES: &str = "
    $ cenote --key-file keys/raw cp-out -r history/home@1:/ first; stat -c '%h %y' first/inline; stat -c %a first/directory
    2 1960-02-03 04:05:06.000000000 +0000
    2750
    $ cenote get -Ho value org.example:note history/home; cenote pool get -Ho value dedupratio history
    frozen
    3.00x
    ";

#[test]
fn a_pool_with_a_past() {
    let sandbox = import("history");
    sandbox.transcript(ATTRIBUTES);
    let mut note = [0; 6];
    rustix::fs::getxattr(sandbox.path("first/inline"), "user.note", &mut note).unwrap();
    assert_eq!(&note, b"frozen");
    sandbox.transcript(
        "
        $ cenote holds -H history/home@1 | cut -f 2; cenote list -Ho name -t bookmark
        kept
        history/home#mark
        $ cenote --key-file keys/retired ls history/home
        cannot unlock 'history/home': wrong key for 'history/home'
        [3]
        $ cenote pool check history > /dev/null; cenote receive -s history/resumed < rest.stream
        $ echo history/resumed raw >> contents
        ",
    );
    verify_and_extend(&sandbox);
    sandbox.run(
        "cenote restore-key history/home keys/backup; cenote --key-file keys/retired ls history/home
         cenote release kept history/home@1; cenote destroy history/home@1; cenote destroy -R history/home",
    );
}

#[test]
fn every_layout_with_an_unreplayed_log() {
    for (layout, spare) in [("single", 0), ("mirror", 1), ("raidz1", 1), ("raidz2", 2), ("raidz3", 3)] {
        verify_and_extend(&import(layout));

        let degraded = import(layout);
        (1..=spare).for_each(|number| drop(degraded.run(&format!("rm {layout}.{number}"))));
        compare(&degraded);
    }
}

#[test]
fn a_frozen_pool_takes_a_second_group_in_place() {
    let sandbox = import("raidz1");
    sandbox.run("cenote pool add $(cenote pool list -Ho name) mirror new.1 new.2");
    verify_and_extend(&sandbox);
    assert!(sandbox.number("cenote pool list -vHp -o name,alloc | awk '/^mirror-1/ { print $2 }'") > 0);
}

#[test]
fn every_stream() {
    let sandbox = unpack("streams");
    sandbox.run(
        "cenote pool create ciphers; cenote pool create history
         while read -r stream dataset; do cenote receive $dataset < streams/$stream; done < streams/order",
    );
    sandbox.transcript(ATTRIBUTES);
    verify_and_extend(&sandbox);
}
