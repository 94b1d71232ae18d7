//! Every format of secret, by every route but the terminal.

use crate::support::{Sandbox, noise};

const HEX: &str = "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff";

#[test]
fn every_suite_gives_back_what_it_was_given() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("data", noise(1_500_017, 1));
    for suite in ["128-ccm", "192-ccm", "256-ccm", "128-gcm", "192-gcm", "256-gcm"] {
        let shown = sandbox.run(&format!(
            "cenote create -o encryption=AES-{suite} -o keysource=raw,key tank/{suite}
             cenote cp-in data tank/{suite}
             cenote cp-out tank/{suite}:/data - | cmp - data
             cenote get -Ho value cipher tank/{suite}"
        ));
        assert_eq!(shown, format!("aes-{suite}\n"));
    }
}

#[test]
fn a_secret_set_by_any_route_unlocks_by_every_route() {
    let sandbox = Sandbox::with_pool();
    let formats = [("passphrase", b"open sesame\n".to_vec()), ("hex", HEX.into()), ("raw", noise(100, 2))];
    for (format, secret) in formats {
        sandbox.write("secret", secret);
        let cost = if format == "passphrase" { "$ENCRYPTED" } else { "-o encryption=on" };
        let routes = [
            format!("cat secret | cenote create -o keyformat={format}"),
            format!("cenote --key-file secret create -o keyformat={format}"),
            format!("cenote create -o keyformat={format} -o keylocation=secret"),
            format!("cenote create -o keysource={format},file://$PWD/secret"),
        ];
        for route in routes {
            let listed = sandbox.run(&format!(
                "{route} {cost} tank/d
                 cenote --key-file secret mkdir tank/d:/a
                 cenote mkdir --key-file <(cat secret) tank/d:/b
                 cenote set keylocation=prompt tank/d
                 cat secret | cenote mkdir tank/d:/c
                 cenote set keylocation=secret tank/d
                 cenote ls tank/d
                 cenote destroy tank/d"
            ));
            assert_eq!(listed, "a\nb\nc\n", "{route}");
        }
    }
}

#[test]
fn a_line_is_the_same_secret_however_it_is_saved() {
    let sandbox = Sandbox::with_pool();
    sandbox.run(&format!(
        "echo ' caf\u{e9} noir ' | cenote create $ENCRYPTED tank/words
         echo {HEX} | cenote create -o encryption=on -o keyformat=hex tank/hex"
    ));
    let upper = HEX.to_uppercase();
    let spellings =
        [("words", " caf\u{e9} noir "), ("words", " cafe\u{301} noir "), ("hex", HEX), ("hex", &upper)];
    for (dataset, line) in spellings {
        for (before, after) in [("", ""), ("", "\n"), ("", "\r\n"), ("\u{feff}", "\r\n"), ("", "\nmore\n")] {
            sandbox.write("secret", [before, line, after].concat());
            sandbox.run(&format!(
                "cenote --key-file secret ls tank/{dataset}; cenote ls tank/{dataset} < secret"
            ));
        }
    }
    assert_eq!(sandbox.outcome("echo 'caf\u{e9} noir' | cenote ls tank/words").0, 3, "spaces count");
}

#[test]
fn a_passphrase_is_refused_or_else_unlocks() {
    let sandbox = Sandbox::with_pool();
    let (short, long) = (Some("too short: the minimum is 8 bytes"), Some("too long: the limit is 512 bytes"));
    for (length, refusal) in [(0, short), (7, short), (8, None), (512, None), (513, long)] {
        sandbox.write("secret", "x".repeat(length) + "\n");
        for route in ["< secret", "--key-file secret", "-o keylocation=secret"] {
            let outcome = sandbox.outcome(&format!("cenote create $ENCRYPTED tank/d {route}"));
            match refusal {
                Some(cause) => {
                    assert_eq!(outcome, (3, format!("cannot create 'tank/d': passphrase is {cause}\n")))
                }
                None => drop(sandbox.run("cenote --key-file secret ls tank/d; cenote destroy tank/d")),
            }
            assert_eq!(sandbox.outcome("cenote list tank/d").0, 1);
        }
    }
}

#[test]
fn a_wrong_key_exits_3_and_changes_nothing() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("wrong", noise(32, 9));
    sandbox.run("cenote cp-in key tank/vault");
    let before = sandbox.read("tank.pool");
    for command in [
        "cp-in wrong tank/vault",
        "cp-out tank/vault:/key out",
        "ls tank/vault",
        "rm tank/vault:/key",
        "mkdir tank/vault:/a",
        "mv tank/vault:/key tank/vault:/a",
        "inspect blocks tank/vault:/key",
        "create tank/vault/child",
    ] {
        let (status, printed) = sandbox.outcome(&format!("cenote --key-file wrong {command}"));
        assert!(status == 3 && printed.ends_with(": wrong key for 'tank/vault'\n"), "{command}: {printed}");
    }
    assert!(sandbox.read("tank.pool") == before);
    assert!(!sandbox.path("out").exists());
}

#[test]
fn a_child_shares_its_parents_key_unless_given_its_own() {
    Sandbox::with_pool().transcript(
        "
        $ cenote create tank/vault/child && cenote create -o encryption=off tank/vault/open
        $ echo 'its own key' | cenote create -o kdfmemory=8M -o kdfpasses=1 tank/vault/own
        $ mv key hidden && cenote list -ro name,encryption,encryptionroot,keyformat,keystatus tank/vault
        NAME              ENCRYPTION  ENCROOT         KEYFORMAT   KEYSTATUS
        tank/vault        on          tank/vault      raw         unavailable
        tank/vault/child  on          tank/vault      raw         unavailable
        tank/vault/open   off         -               none        -
        tank/vault/own    on          tank/vault/own  passphrase  unavailable
        $ cenote get -H encryption tank/vault/child
        tank/vault/child\tencryption\ton\tinherited from tank/vault
        $ cenote --key-file hidden ls tank/vault/child && echo 'its own key' | cenote ls tank/vault/own
        $ cenote rename tank/vault/child tank/child 2>/dev/null
        [1]
        $ cenote rename tank/plain tank/vault/plain
        warning: 'tank/vault/plain' is not encrypted, although its parent is
        ",
    );
}

#[test]
fn a_pools_root_can_be_encrypted() {
    Sandbox::new().transcript(
        "
        $ echo 'open sesame' | cenote pool create ${ENCRYPTED//-o/-O} t
        $ echo 'open sesame' | cenote create t/a && cenote get -Ho value encryptionroot t/a
        t
        $ cenote pool history t | grep -c sesame
        0
        [1]
        ",
    );
}

#[test]
fn each_bad_key_has_its_own_message() {
    Sandbox::with_pool().transcript(
        r"
        $ cenote --key-file key cp-in key tank/plain
        cannot unlock 'tank/plain': a key was supplied, but 'tank/plain' is not encrypted
        [3]
        $ cenote --key-file key create tank/d
        cannot create 'tank/d': a key was supplied, but 'tank/d' would not be encrypted; add encryption=on
        [3]
        $ cenote --key-file nope ls tank/vault
        cannot unlock 'tank/vault': cannot read key file 'nope': no such file or directory
        [3]
        $ cenote create $ENCRYPTED tank/d
        cannot create 'tank/d': no passphrase on standard input; pipe one in, or use --key-file
        [3]
        $ cenote create $ENCRYPTED -o keylocation=key tank/d
        cannot create 'tank/d': passphrase is binary, not text; save it as UTF-8 text, or use keyformat=raw for a key file
        [3]
        $ printf '\xff\xfep\0a\0s\0s\0' | cenote create $ENCRYPTED tank/d
        cannot create 'tank/d': passphrase is UTF-16 or binary; save it as UTF-8 text, or use keyformat=raw for a key file
        [3]
        $ echo abcd | cenote create -o encryption=on -o keyformat=hex tank/d
        cannot create 'tank/d': hex key has 4 digits, and needs 64
        [3]
        $ head -c 31 key | cenote create -o encryption=on -o keyformat=raw tank/d
        cannot create 'tank/d': raw key is too short: 31 bytes, and the minimum is 32
        [3]
        $ cenote create -o encryption=on -o keysource=raw,/dev/zero tank/d
        cannot create 'tank/d': raw key is too long: the limit is 8 MiB
        [3]
        $ cenote --key-file /dev/stdin cp-in - tank/vault:/f < key
        cannot unlock 'tank/vault': standard input carries the data, so --key-file must name something else
        [3]
        $ rm key; cenote ls tank/nope tank/vault
        cannot open 'tank/nope': dataset does not exist
        did you mean 'tank:/nope'?
        cannot unlock 'tank/vault': cannot read key file '$PWD/key': no such file or directory
        use --key-file FILE, or 'cenote load-key -L FILE tank/vault'; if the file has moved, use 'cenote set keylocation=FILE tank/vault'
        [3]
        ",
    );
}
