//! The pools and streams in `testdata`, which every version must go on reading and extending.

use crate::support::{Sandbox, noise};

/// `archive` is a path within `testdata`, without its ending.
fn unpack(archive: &str) -> Sandbox {
    let (sandbox, testdata) = (Sandbox::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/testdata"));
    sandbox.run(&format!("tar xf '{testdata}/{archive}.tar.xz' --no-same-owner --warning=no-timestamp"));
    sandbox
}

fn import(archive: &str) -> Sandbox {
    let sandbox = unpack(archive);
    sandbox.run(&format!("cenote pool import $(basename {archive}).*"));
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

fn is_volume(sandbox: &Sandbox, name: &str) -> bool {
    sandbox.path(format!("expected/{name}.files/volume")).exists()
}

fn compare(sandbox: &Sandbox) {
    for (name, key) in contents(sandbox) {
        let cenote = command(key.as_deref());
        let copy = match is_volume(sandbox, &name) {
            true => format!("mkdir found; {cenote} cp-out {name} found/volume"),
            false => format!("{cenote} cp-out -r {name}:/ found"),
        };
        sandbox.run(&format!("rm -rf found; {copy}; diff -r --no-dereference expected/{name}.files found"));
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
        let (image, files) = (format!("expected/{name}.files/volume"), format!("expected/{name}.files"));
        let copy = match is_volume(sandbox, &name) {
            true => format!("dd if=added of={image} conv=notrunc; {cenote} cp-in {image} {name}"),
            false => format!("cp added {files}; {cenote} cp-in added {name}:/"),
        };
        sandbox.run(&format!("{copy}; cenote snapshot {name}@added"));
    }
    verify(sandbox);
}

#[test]
fn every_cipher_key_format_and_codec() {
    let sandbox = import("1/ciphers");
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
    let sandbox = import("1/history");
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
        let archive = format!("1/{layout}");
        verify_and_extend(&import(&archive));

        let degraded = import(&archive);
        (1..=spare).for_each(|number| drop(degraded.run(&format!("rm {layout}.{number}"))));
        compare(&degraded);
    }
}

#[test]
fn a_frozen_pool_takes_a_second_group_in_place() {
    let sandbox = import("1/raidz1");
    sandbox.run("cenote pool add $(cenote pool list -Ho name) mirror new.1 new.2");
    verify_and_extend(&sandbox);
    assert!(sandbox.number("cenote pool list -vHp -o name,alloc | awk '/^mirror-1/ { print $2 }'") > 0);
}

const RECEIVE_ALL: &str =
    "while read -r stream dataset; do cenote receive $dataset < streams/$stream; done < streams/order";

#[test]
fn every_stream() {
    let sandbox = unpack("1/streams");
    sandbox.run(&format!("cenote pool create ciphers; cenote pool create history; {RECEIVE_ALL}"));
    sandbox.transcript(ATTRIBUTES);
    verify_and_extend(&sandbox);
}

/// What the pool `datasets` and its streams both hold, beyond the contents of files.
const PROPERTIES: &str = "
    $ cenote list -Ho type,volblocksize datasets/sparse datasets/reserved; cenote list -Hpo refreservation datasets/copies-3
    volume\t16K
    volume\t4K
    1048576
    $ cenote list -Ho fips,cipher,pbkdf2iters datasets/fips-{128,256}
    on\taes-128-gcm\t100000
    on\taes-256-gcm\t100000
    $ cenote list -Ho mounted,canmount,mountpoint,exec,setuid,devices,allow_other,snapdir,atime,relatime,sync,xattr datasets/placed
    no\toff\t/dev/null/frozen\toff\ton\ton\toff\tvisible\ton\toff\talways\tsa
    $ cenote inspect blocks -H datasets/copies-2:/a | wc -l; cenote inspect blocks -H --key-file keys/raw datasets/copies-3:/noise | wc -l
    2
    3
    $ cenote holds -H datasets/tree@1 | cut -f 2; cenote list -Ho origin datasets/tree/clone
    kept
    datasets/tree@1
    $ for file in a b c; do cenote inspect blocks -H datasets/tree:/$file; done | uniq | wc -l
    1
    $ cenote --key-file keys/raw rm datasets/flags:/{inline,records}
    cannot remove 'datasets/flags:/inline': operation not permitted
    cannot remove 'datasets/flags:/records': operation not permitted
    [1]
    $ cenote --key-file keys/raw cp-out datasets/flags:/noise with-acl; getfacl -n with-acl | grep 1234
    user:1234:r--
    ";

#[test]
fn every_kind_of_dataset_and_property() {
    let sandbox = import("features/datasets");
    sandbox.transcript(PROPERTIES);
    sandbox.transcript(
        "
        $ cenote list -Ho volsize datasets/sparse{,@1}; cenote list -Ho sharenbd datasets/sparse
        512K
        256K
        /dev/null/socket
        $ cenote get -Ho value,received,source org.example:kept,org.example:overridden,org.example:excluded datasets/replica
        sent\tsent\treceived
        local\tsent\tlocal
        -\tsent\t-
        $ cenote list -Ho defer_destroy datasets/copies-2@1; cenote release kept datasets/copies-2@1; cenote list -Ht snapshot datasets/copies-2
        on
        $ cenote change-key -o keyformat=raw -o keylocation=keys/raw datasets/fips-128 < keys/passphrase
        $ cenote --key-file keys/passphrase ls datasets/fips-128 2> /dev/null
        [3]
        $ cenote restore-key datasets/fips-128 keys/backup; cenote --key-file keys/passphrase ls datasets/fips-128 | xargs
        inline noise records
        $ cenote receive -s datasets/resumed < rest.stream; echo datasets/resumed raw >> contents
        $ cenote receive datasets/awaited < whole.stream; echo datasets/awaited - >> contents
        ",
    );
    verify_and_extend(&sandbox);
}

#[test]
fn a_resume_token() {
    import("features/datasets").run(
        "cenote send -t $(< token) | cenote receive -s datasets/resumed
         cenote --key-file keys/raw cp-out datasets/resumed - | cmp - expected/datasets/resumed.files/volume",
    );
}

#[test]
fn streams_with_every_feature() {
    let sandbox = unpack("features/streams");
    sandbox.run(&format!("cenote pool create datasets; {RECEIVE_ALL}"));
    sandbox.transcript(PROPERTIES);
    verify_and_extend(&sandbox);
}

#[test]
fn three_groups_with_an_offline_member_and_two_logs() {
    let sandbox = import("features/groups");
    sandbox.transcript(
        "
        $ cenote pool status 2> /dev/null | grep -o 'groups.8 *OFFLINE' | xargs
        groups.8 OFFLINE
        $ cenote --key-file keys/passphrase rm groups/logged:/stripes 2>&1 | tail -n 1
        cannot remove 'groups/logged:/stripes': operation not permitted
        [1]
        $ cenote pool online groups groups.8 &> /dev/null; cenote pool list -Ho health
        ONLINE
        ",
    );
    verify_and_extend(&sandbox);
    sandbox.run("rm groups.{1,3,4,7}");
    compare(&sandbox);
}

#[test]
fn a_resilver_goes_on_from_its_checkpoint() {
    // The pool holds 11M, and the new member has the first 9M of that.
    let sandbox = unpack("features/resilver");
    sandbox.transcript(
        "
        $ cenote --pool resilver.1 --pool resilver.2 --pool resilver.3 pool resilver resilver | grep -o 'resilvered [^ ]*'
        warning: pool 'resilver' is DEGRADED, with 'resilver.3' stale; see 'cenote pool status'
        resilvered 2.41M
        $ cenote pool import resilver.3; cenote pool detach resilver resilver.1
        ",
    );
    verify_and_extend(&sandbox);
}

#[test]
fn lost_writes_and_known_damage() {
    let sandbox = import("features/losses");
    sandbox.transcript(
        "
        $ cenote pool status -v | grep -o 'losses/.*'
        losses/damaged:/text
        losses/damaged:/text: damaged record
        losses/logged (unknown files): damaged intent log
        $ cenote destroy losses/damaged; cenote pool clear losses
        ",
    );
    verify_and_extend(&sandbox);
}

#[test]
fn a_recrypt_that_was_converting_is_finished_or_abandoned() {
    let sandbox = import("features/converting");
    compare(&sandbox);
    sandbox.transcript(
        "
        $ cenote list -Ho fips,recrypt converting/data
        off\tconverting
        $ cenote recrypt -o fips=on -o pbkdf2iters=100000 converting/data < keys/passphrase; sed -i 's/-$/passphrase/' contents
        $ cenote list -Ho fips,recrypt converting/data; grep -ac ' wide 0' converting.pool
        on\t-
        0
        [1]
        ",
    );
    verify_and_extend(&sandbox);

    let abandoned = import("features/converting");
    abandoned.run("cenote recrypt -A converting/data");
    verify_and_extend(&abandoned);
}

#[test]
fn a_recrypt_that_was_erasing_is_finished() {
    let sandbox = import("features/erasing");
    compare(&sandbox);
    sandbox.transcript(
        "
        $ cenote list -Ho encryption,recrypt erasing/data; grep -aq ' wide 0' erasing.pool
        aes-256-ccm\terasing
        $ cenote recrypt erasing/data; cenote list -Ho recrypt erasing/data; grep -aq ' wide 0' erasing.pool
        'erasing/data' is re-encrypted already; this only erases what the last recrypt has left
        -
        [1]
        ",
    );
    verify_and_extend(&sandbox);
}

#[test]
fn a_destroy_that_was_cut_short_is_finished() {
    // The first has snapshots yet to remove, and the second has key slots yet to zero.
    for name in ["freeing", "wiping"] {
        let sandbox = import(&format!("features/{name}"));
        assert_eq!(sandbox.run("cenote list -Ho name"), format!("{name}\n{name}/kept\n"));
        verify_and_extend(&sandbox);
    }
}
