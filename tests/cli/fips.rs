//! Datasets with `fips=on`: how they come about, and all that is refused for their sake.

use crate::nbd::{Client, Request};
use crate::support::{Sandbox, contains, noise};

/// With `tank/fips`, whose raw key is in `key`, and a passphrase that is just long enough in `phrase`.
fn with_fips(sandbox: Sandbox) -> Sandbox {
    sandbox.write("phrase", "fourteen bytes\n");
    sandbox.write("file", noise(300_000, 1));
    sandbox.run("cenote create -o fips=on -o keysource=raw,key tank/fips; cenote cp-in file tank/fips");
    sandbox
}

#[test]
fn the_mode_is_chosen_at_creation_and_inherited() {
    with_fips(Sandbox::with_pool()).transcript(
        "
        $ cenote create -p -o encryption=aes-128-gcm tank/fips/a/b; cenote create tank/fips/own < phrase -o keyformat=passphrase
        $ cenote create -o encryption=aes-256-ccm tank/vault/ccm; cenote create -o FIPS=On -o keysource=raw,key tank/vault/ccm/f
        $ cenote snapshot tank/fips@1; cenote clone tank/fips@1 tank/clone; cenote create -o fips=off tank/off
        $ cenote list -Hro name,fips,encryption,encryptionroot,pbkdf2iters,kdfpasses tank
        tank	off	off	-	-	-
        tank/clone	on	on	tank/fips	-	-
        tank/fips	on	on	tank/fips	-	-
        tank/fips/a	on	on	tank/fips	-	-
        tank/fips/a/b	on	aes-128-gcm	tank/fips	-	-
        tank/fips/own	on	on	tank/fips/own	600000	-
        tank/off	off	off	-	-	-
        tank/plain	off	off	-	-	-
        tank/vault	off	on	tank/vault	-	-
        tank/vault/ccm	off	aes-256-ccm	tank/vault	-	-
        tank/vault/ccm/f	on	on	tank/vault/ccm/f	-	-
        $ cenote get -Ho name,value,source fips tank/fips tank/fips/a/b tank/vault
        tank/fips	on	local
        tank/fips/a/b	on	inherited from tank/fips
        tank/vault	off	default
        $ cenote pool create -O fips=on -O keysource=raw,key all; cenote create all/child; cenote list -Ho fips all/child
        on
        ",
    );
}

#[test]
fn what_would_leave_the_mode_is_refused_with_the_reason() {
    let sandbox = with_fips(Sandbox::with_pool());
    sandbox.write("short", "thirteen byte\n");
    sandbox.run(
        "cenote create tank/fips/child; cenote snapshot tank/plain@1 tank/vault@1 tank/fips@1
         cenote create -o fips=on -o keysource=raw,key tank/vault/fips; cenote create -o encryption=aes-256-ccm tank/vault/ccm
         cenote create -o encryption=on -o keysource=raw,key tank/plain/own",
    );
    let state =
        || sandbox.run("cenote list -Hro name,fips,encryption,recrypt tank; cenote list-keys -H tank/fips");
    let before = state();
    let (beneath, short) = ("'tank/fips' has fips=on, so no dataset beneath it", "the minimum is 14 bytes");
    for (command, reason) in [
        ("create -o fips=on -o encryption=off tank/new", "cannot be off with fips=on"),
        ("create -o encryption=off tank/fips/new", "cannot be off with fips=on"),
        ("create -o fips=on -o encryption=aes-256-ccm tank/new", "does not admit CCM"),
        ("create -o encryption=aes-128-ccm tank/fips/new", "does not admit CCM"),
        ("create -o encryption=aes-192-gcm tank/fips/new", "does not admit a 192-bit key"),
        ("create -o fips=on -o kdfmemory=8M tank/new", "is a cost of Argon2id"),
        ("create -o fips=on tank/new < short", short),
        ("create -o fips=on tank/new --key-file short", short),
        ("create -o fips=on -o pbkdf2iters=99999 tank/new", "must be a number from 100000"),
        ("create -o fips=on -o keyformat=hex -o pbkdf2iters=100000 tank/new", "only to keyformat=passphrase"),
        ("create -o encryption=on -o pbkdf2iters=100000 tank/new", "applies only to fips=on"),
        ("create -o fips=off tank/fips/new", beneath),
        ("create -p -o fips=off -o encryption=off tank/fips/a/new", beneath),
        ("set fips=off tank/fips", "with recrypt"),
        ("set fips=on tank/vault", "with recrypt"),
        ("inherit fips tank/fips", "cannot be inherited"),
        ("rename tank/vault tank/fips/new", beneath),
        ("clone tank/plain@1 tank/fips/new", beneath),
        ("clone -o fips=off tank/fips@1 tank/new", "cannot be chosen for a clone"),
        ("send tank/vault@1 > stream; cenote receive tank/fips/new < stream", beneath),
        ("send tank/plain@1 > stream; cenote receive -o encryption=off tank/fips/new < stream", beneath),
        ("receive -o fips=on tank/new < stream", "cannot be changed by receive"),
        ("receive -x fips tank/new < stream", "cannot be changed by receive"),
        ("add-key -o kdfpasses=1 tank/fips", "is a cost of Argon2id"),
        ("add-key tank/fips < short", short),
        ("change-key -o keyformat=passphrase tank/fips < short", short),
        ("change-key -o fips=off tank/fips", "use recrypt"),
        ("recrypt -o encryption=off tank/fips", "cannot be off with fips=on"),
        ("recrypt -o encryption=aes-256-ccm tank/fips", "does not admit CCM"),
        ("recrypt -o fips=off tank/fips/child", beneath),
        ("recrypt -i tank/vault/fips", "to leave the mode, add -o fips=off"),
        ("recrypt -i -o fips=on tank/vault/fips", "must be as in the parent"),
        ("recrypt -o fips=on tank/vault", "'tank/vault/ccm' has encryption=aes-256-ccm"),
        ("recrypt -o fips=on tank/plain", "'tank/plain/own' does not inherit its encryption"),
        ("recrypt -o fips=on -o keyformat=passphrase tank/plain/own < short", short),
    ] {
        let (status, printed) = sandbox.outcome(&format!("cenote {command}"));
        assert!(status != 0 && printed.contains(reason), "{command}: {status}, {printed}");
    }
    assert_eq!(state(), before);
}

#[test]
fn slots_have_approved_kdfs_and_keep_their_cost() {
    with_fips(Sandbox::with_pool()).transcript(
        "
        $ cenote add-key -o pbkdf2iters=100001 tank/fips < phrase; cenote add-key --recovery tank/fips > paper; chmod 600 paper
        $ cenote backup-key tank/fips slots; grep -c fips slots
        1
        $ echo 'a longer passphrase' | cenote change-key --key-file phrase tank/fips
        $ cenote list-keys -H tank/fips | cut -f1,3,5-
        0	raw	hkdf	-	-	active
        1	passphrase	pbkdf2	-	100001	active
        2	recovery	hkdf	-	-	active
        $ cenote ls --key-file phrase tank/fips 2> /dev/null
        [3]
        $ cenote restore-key tank/fips slots; cenote ls --key-file phrase tank/fips; cenote ls --key-file paper tank/fips
        file
        file
        ",
    );
}

#[test]
fn recrypt_enters_and_leaves_the_mode_under_a_new_key() {
    let sandbox = with_fips(Sandbox::with_pool());
    sandbox.transcript(
        "
        $ cenote create $ENCRYPTED -o dedup=on tank/old < phrase; cenote add-key -o keysource=raw,key tank/old < phrase
        $ for to in tank/old tank/old:/twin; do cenote cp-in --key-file key file $to; done; cenote snapshot tank/old@1
        $ cenote create --key-file key -o encryption=aes-128-gcm tank/old/small; cenote remove-key --key-file key tank/old 1
        $ cenote backup-key tank/old before; cenote recrypt -o fips=on tank/old < phrase
        $ cenote list -Hro fips,encryption,pbkdf2iters tank/old; cenote pool get -Ho value dedupratio tank
        on	on	600000
        on	aes-128-gcm	600000
        2.00x
        $ cenote cp-out tank/old@1:/twin out < phrase; cmp file out
        $ cenote restore-key tank/old before 2>&1 | grep -o 'of another key'
        of another key
        [1]
        $ cenote recrypt -o encryption=aes-128-gcm tank/fips; cenote list -Ho fips,encryption tank/fips
        on	aes-128-gcm
        $ cenote recrypt -o fips=off tank/fips; cenote list -Ho fips,encryption tank/fips
        off	aes-128-gcm
        $ cenote recrypt -o encryption=aes-192-ccm tank/fips; cenote recrypt -o fips=on tank/fips; cenote list -Ho fips,encryption tank/fips
        on	on
        $ cenote rename tank/fips tank/vault/fips; cenote recrypt -o fips=on tank/vault; cenote recrypt -i tank/vault/fips
        $ cenote list -Ho fips,encryptionroot tank/vault/fips
        on	tank/vault
        $ cenote recrypt -o fips=off -o encryption=off tank/vault; cenote cp-out tank/vault/fips:/file out; cmp file out
        ",
    );
}

#[test]
fn streams_carry_the_mode_and_only_what_uses_it_names_the_feature() {
    let sandbox = with_fips(Sandbox::with_pool());
    sandbox.run(
        "cenote pool create spare; cenote create tank/fips/child; cenote snapshot -r tank/fips@1 tank/vault@1
         cenote send tank/vault@1 | tee stream | cenote receive spare/vault",
    );
    // A list of one feature, which has no data.
    let names_feature = |file| contains(&sandbox.read(file), b"\x01\x04fips\x00");
    let in_root = |file| contains(&sandbox.read(file)[..5 << 12], b"\x01\x04fips\x00");
    assert!(in_root("tank.pool") && !in_root("spare.pool") && !names_feature("stream"));
    sandbox.transcript(
        "
        $ cenote send -R tank/fips@1 | tee stream | cenote receive spare/copy; cenote cp-in file tank/fips:/later
        $ cenote snapshot tank/fips@2; cenote send -i @1 tank/fips@2 | cenote receive spare/copy
        $ cenote send tank/fips@2 > whole; head -c 200000 whole | cenote receive -s spare/copy/cut 2> /dev/null
        [1]
        $ cenote send -t $(cenote get -Ho value receive_resume_token spare/copy/cut) | cenote receive -s spare/copy/cut
        $ cenote list -Hro fips spare/copy | xargs; cenote cp-out --key-file key spare/copy/cut:/later out; cmp file out
        on on on
        ",
    );
    assert!(in_root("spare.pool") && names_feature("stream"));
}

#[test]
fn a_mount_and_a_share_enter_the_mode_live_and_their_logs_outlast_a_crash() {
    let Some(sandbox) = Sandbox::with_mount().map(with_fips) else { return };
    sandbox.run("cp file m/before; cenote create -V 1M tank/vault/disk; cenote share tank/vault/disk socket");
    let mut client = Client::connect(&sandbox.path("socket")).unwrap().0;
    let mut write = |offset, bytes| {
        for request in [Request::Write { offset, bytes }, Request::Flush] {
            client.send(0, request).and_then(|()| client.receive()).unwrap();
        }
    };
    write(0, b"before");
    sandbox.run(
        "exec 3>> m/open; cenote recrypt -o fips=on tank/vault; echo first >&3; sync m/open
         cmp file m/before; echo again >&3; exec 3>&-; sync m/open",
    );
    write(6, b" first");
    write(12, b" again");
    sandbox.kill_server("tank.pool");
    sandbox.transcript(
        "
        $ cenote unmount m 2> /dev/null; cenote list -Hro fips tank/vault | xargs; cenote cp-out tank/vault:/open -
        on on
        first
        again
        $ cenote cp-out tank/vault/disk image; head -c 18 image; echo
        before first again
        ",
    );
}

#[test]
fn version_names_the_module() {
    let printed = Sandbox::new().run("cenote version -v | tail -n +2");
    let (module, certificate) =
        if cfg!(feature = "fips") { ("AWS-LC FIPS 3.1.0", "5314") } else { ("ring and RustCrypto", "none") };
    assert_eq!(printed, format!("cryptographic module: {module}\nFIPS 140-3 certificate: {certificate}\n"));
}
