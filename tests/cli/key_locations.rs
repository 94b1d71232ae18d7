//! What `keylocation` takes, and that a dataset keeps it.

use crate::support::Sandbox;

#[test]
fn a_hex_key_may_have_spaces_around_it() {
    Sandbox::with_pool().transcript(
        r"
        $ printf '%064d' 7 | cenote create -o encryption=on -o keyformat=hex tank/hex
        $ printf ' \t%064d  \r\n' 7 | cenote ls tank/hex
        $ printf '%032d %032d' 0 7 | cenote ls tank/hex
        cannot unlock 'tank/hex': hex key has a character that is not a hexadecimal digit
        [3]
        ",
    );
}

#[test]
fn none_is_refused_by_every_route() {
    let sandbox = Sandbox::with_pool();
    sandbox.run("cp key none; cenote snapshot tank/vault@1; cenote send tank/vault@1 > stream");
    for command in [
        "set keylocation=none tank/vault",
        "set keylocation=NONE tank/vault",
        "create -o encryption=on -o keyformat=raw -o keylocation=none tank/new",
        "create -o encryption=on -o keysource=raw,none tank/new",
        "pool create -O encryption=on -O keyformat=raw -O keylocation=none other",
        "change-key -o keylocation=none tank/vault",
        "add-key -o keylocation=none tank/vault",
        "recrypt -o keylocation=none tank/vault",
        "receive -o keylocation=none tank/new < stream",
    ] {
        let (status, printed) = sandbox.outcome(&format!("cenote {command}"));
        assert!(status == 1 && printed.contains("must be"), "{command}: [{status}] {printed}");
    }
    sandbox.run("cenote set keylocation=./none tank/vault; cenote ls tank/vault");
}

#[test]
fn a_dataset_that_outlives_its_encryption_root_keeps_the_location() {
    Sandbox::with_pool().transcript(
        "
        $ cenote create tank/vault/kid; cenote snapshot tank/vault/kid@1; cenote clone tank/vault/kid@1 tank/x
        $ cenote create tank/x/y; cenote promote tank/x; cenote destroy -r tank/vault
        $ cenote list -Hro name,encryptionroot,keylocation tank/x | xargs -L1
        tank/x tank/x file://$PWD/key
        tank/x/y tank/x file://$PWD/key
        $ cenote snapshot tank/x@2; cenote clone tank/x@2 tank/z; cenote promote tank/z; cenote destroy -r tank/x
        $ cenote ls tank/z
        ",
    );
}

#[test]
fn promoting_a_clone_that_is_its_own_root_changes_no_location() {
    Sandbox::with_pool().transcript(
        "
        $ cenote create tank/vault/kid; cenote snapshot tank/vault/kid@1
        $ for name in a b; do cenote clone tank/vault/kid@1 tank/$name; done; cenote promote tank/a
        $ cenote destroy -r tank/vault; cenote set keylocation=other tank/b; cenote promote tank/b
        $ cenote list -Ho name,keylocation tank/a tank/b | xargs -L1
        tank/a file://$PWD/key
        tank/b file://$PWD/other
        ",
    );
}
