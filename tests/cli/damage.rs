//! Scrub, check and status on pools that are sound and pools that are not.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;

use crate::support::{Sandbox, noise};

/// `tank/vault` holds `/dir/good` and `/dir/bad`, and one byte of the latter is flipped. Its key is in `moved`.
fn with_a_flipped_byte() -> Sandbox {
    let sandbox = Sandbox::with_pool();
    sandbox.run("mkdir dir");
    sandbox.write("dir/good", noise(300_000, 1));
    sandbox.write("dir/bad", noise(300_000, 2));
    sandbox.run("cenote cp-in -r dir tank/vault:/");
    let mut offset = 0;
    let pool = cenote_store::Pool::open(sandbox.path("tank.pool")).unwrap();
    let vault: cenote_store::DatasetName = "tank/vault".parse().unwrap();
    pool.unlock(&vault, &cenote_store::Secret::from_file(sandbox.path("key")).unwrap()).unwrap();
    let visit = |block: cenote_store::Block| {
        offset = block.member_offset;
        Ok(())
    };
    pool.read(&vault.into()).unwrap().blocks("/dir/bad", visit).unwrap();
    overwrite(&sandbox, offset, &[!sandbox.read("tank.pool")[offset as usize]]);
    sandbox.run("mv key moved");
    sandbox
}

fn overwrite(sandbox: &Sandbox, offset: u64, bytes: &[u8]) {
    let file = OpenOptions::new().write(true).open(sandbox.path("tank.pool")).unwrap();
    file.write_all_at(bytes, offset).unwrap();
}

#[test]
fn damage_in_a_locked_dataset_is_named_and_by_file_with_the_key() {
    with_a_flipped_byte().transcript(
        "
        $ cenote snapshot tank/vault@s
        $ cenote pool scrub tank >/dev/null 2>told; echo $?; sed 's/inode [0-9]*/inode N/' told
        4
        damaged beyond repair: tank/vault (inode N)
        damaged beyond repair: tank/vault@s (inode N)
        Restore or remove the damaged files, and destroy the snapshots that have them.
        $ cenote pool list -H -o health
        DEGRADED
        $ cenote pool status -v --key-file moved | sed -n '/state:/p; /^errors:/,$p'
         state: DEGRADED
        errors: datasets and snapshots with damaged data: 2 (listed by -v)
        action: Restore or remove the damaged files, and destroy the snapshots that have them.
                tank/vault:/dir/bad
                tank/vault@s:/dir/bad
        $ mv moved key; cenote pool status -vj | grep -c /dir/bad
        2
        $ cenote cp-out -r tank/vault:/dir out 2>told; echo $?; grep -c 'bad.*checksum mismatch' told; ls out
        4
        1
        good
        $ cmp dir/good out/good
        $ cenote rm tank/vault:/dir/bad && cenote destroy tank/vault@s
        $ cenote pool status | grep -E 'state|^errors'
         state: ONLINE
        errors: No known data errors
        $ cenote pool check tank
        tank: no problems found
        ",
    );
}

#[test]
fn decrypting_needs_every_key_and_damage_outranks_a_missing_one() {
    let sound = Sandbox::with_pool();
    assert!(sound.run("cenote pool scrub --decrypt tank").ends_with("no errors\n"));
    let (status, printed) = sound.outcome("mv key moved; cenote pool scrub --decrypt tank");
    assert!(status == 3 && printed.contains("'tank/vault' is locked"), "{status}: {printed}");
    sound.run("cenote pool scrub --decrypt --key-file moved tank");
    assert_eq!(with_a_flipped_byte().left_damaged().outcome("cenote pool scrub --decrypt tank").0, 4);
}

#[test]
fn a_scrub_repairs_a_label_and_status_remembers() {
    let sandbox = Sandbox::with_pool();
    let label = sandbox.read("tank.pool")[..4096].to_vec();
    assert!(sandbox.run("cenote pool status").contains("scrub: never"));
    overwrite(&sandbox, 0, &[0; 4096]);
    assert!(sandbox.run("cenote pool scrub tank").contains("repaired 4K"));
    assert!(sandbox.read("tank.pool").starts_with(&label));
    assert!(sandbox.run("cenote pool status").contains("repaired 4K, with 0 errors"));
}

#[test]
fn scrub_and_check_say_that_a_file_is_truncated() {
    let sandbox = Sandbox::with_pool().left_damaged();
    sandbox.run("truncate -s -4096 tank.pool");
    for command in ["scrub", "check", "status"] {
        let (status, printed) = sandbox.outcome(&format!("cenote pool {command} tank"));
        assert!(status == 4 && printed.contains("is truncated"), "{command}: {status}: {printed}");
    }
}
