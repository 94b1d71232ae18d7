//! An error names the thing at fault, and its advice works.

use crate::support::Sandbox;

#[test]
fn a_refusal_names_its_cause_where_that_is_not_the_operand() {
    Sandbox::new().transcript(
        "
        $ cenote pool create t; cenote create -p t/d/kid; for s in a b c; do cenote snapshot -r t/d@$s; done
        $ cenote hold keep t/d/kid@b; cenote destroy -r t/d@b; cenote destroy t/d/kid@a%c; cenote destroy -r t/d
        cannot destroy 't/d@b': 't/d/kid@b': dataset is busy: it has the hold 'keep'; release that first
        cannot destroy 't/d/kid@a%c': 't/d/kid@b': dataset is busy: it has the hold 'keep'; release that first
        cannot destroy 't/d': 't/d/kid@b': dataset is busy: it has the hold 'keep'; release that first
        [1]
        $ cenote rollback -r t/d/kid@a; cenote hold -r keep t/d@b; cenote release -r keep t/d@b
        cannot rollback to 't/d/kid@a': 't/d/kid@b': dataset is busy: it has the hold 'keep'; release that first
        cannot hold snapshot 't/d@b': 't/d/kid@b': tag already exists on this dataset
        cannot release hold from snapshot 't/d@b': no such tag on this dataset
        [1]
        $ cenote rename t/d@a @c
        cannot rename 't/d@a': 't/d@c': dataset already exists
        [1]
        ",
    );
}

#[test]
fn a_missing_key_file_has_ways_round_it() {
    Sandbox::new().transcript(
        "
        $ umask 077; echo open sesame > key; cenote pool create t; cenote create $ENCRYPTED -o keylocation=key t/v
        $ mv key moved; cenote load-key -n t/v; cenote change-key t/v; cenote load-key -nL nope t/v
        cannot load key for 't/v': cannot read key file '$PWD/key': no such file or directory
        use --key-file FILE, or 'cenote load-key -L prompt t/v'; if the file has moved, use 'cenote set keylocation=FILE t/v'
        cannot change key for 't/v': cannot read key file '$PWD/key': no such file or directory
        use --key-file FILE; if the file has moved, use 'cenote set keylocation=FILE t/v'
        cannot load key for 't/v': cannot read key file '$PWD/nope': no such file or directory
        [3]
        $ cenote load-key -n -L prompt t/v < moved && cenote set keylocation=moved t/v && cenote ls t/v
        ",
    );
}

#[test]
fn change_key_points_to_recrypt_where_that_would_work() {
    Sandbox::with_pool().transcript(
        "
        $ cenote create tank/vault/kid; cenote change-key tank/vault/kid
        cannot change key for 'tank/vault/kid': it uses the key of its encryption root, 'tank/vault'; name that dataset instead
        to give it a key of its own, use 'cenote recrypt tank/vault/kid', which rewrites its data
        [1]
        $ echo a secret of its own, long enough for any format | cenote recrypt tank/vault/kid
        $ cenote list -Ho encryptionroot tank/vault/kid
        tank/vault/kid
        $ cenote snapshot tank/vault@1; cenote clone tank/vault@1 tank/clone; cenote change-key tank/clone
        cannot change key for 'tank/clone': it uses the key of its encryption root, 'tank/vault'; name that dataset instead
        [1]
        $ cenote change-key tank/plain
        cannot change key for 'tank/plain': it is not encrypted
        to encrypt it, use 'cenote recrypt -o encryption=on tank/plain'
        [1]
        ",
    );
}
