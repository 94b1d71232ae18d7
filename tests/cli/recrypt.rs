//! Changing how datasets are encrypted.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Stdio;

use rustix::fs::{XattrFlags, getxattr, setxattr};

use crate::support::{Sandbox, contains, noise, wait_until};

const RAW: &str = "-o encryption=on -o keysource=raw,key";

/// What must be the same afterwards: every version's files, guid and space, and the holds.
const STATE: &str = "
    cenote list -Hpr -t all -o name,guid,creation,origin,referenced,used,written,my:note tank/plain
    for name in $(cenote list -Hr -t filesystem,snapshot -o name tank/plain); do
        cenote ls -lRj $name; rm -rf out; cenote cp-out -r $name:/ out; find out -type f | sort | xargs -r cksum
    done
    cenote holds -H tank/plain@1; cenote diff tank/plain@1 tank/plain@2";

/// With two snapshots, a hold, a bookmark, a child and a clone of `tank/plain`.
fn with_history() -> Sandbox {
    let sandbox = Sandbox::with_pool();
    sandbox.write("large", noise(1_000_000, 1));
    sandbox.run(
        "mkdir -p tree/sub; seq 99999 > tree/text; echo small > tree/sub/small; ln -s text tree/link; ln tree/text tree/sub/same
         cenote cp-in -r tree large tank/plain; cenote create tank/plain/child; cenote cp-in tree/text tank/plain/child
         cenote snapshot -r -o my:note=first tank/plain@1; cenote hold keep tank/plain@1; cenote bookmark tank/plain@1 tank/plain#mark
         cenote mv tank/plain:/tree/sub/small tank/plain:/moved; cenote rm tank/plain:/tree/text; cenote snapshot tank/plain@2
         cenote clone tank/plain@1 tank/plain/clone; cenote rm tank/plain/clone:/large; cenote mkdir tank/plain:/new",
    );
    sandbox
}

#[test]
fn every_kind_of_recrypt_keeps_files_snapshots_and_sharing() {
    let sandbox = with_history();
    let before = sandbox.run(STATE);
    let steps = [
        (format!("recrypt {RAW} tank/plain"), "on tank/plain raw"),
        ("recrypt -o encryption=aes-128-ccm tank/plain".into(), "aes-128-ccm tank/plain raw"),
        ("recrypt tank/plain".into(), "aes-128-ccm tank/plain raw"),
        (
            "rename tank/plain tank/vault/p; cenote recrypt -i tank/vault/p
             cenote list -Hro encryptionroot tank/vault/p | uniq | grep -qx tank/vault
             cenote recrypt -o encryption=off tank/vault/p; cenote rename tank/vault/p tank/plain"
                .into(),
            "off - none",
        ),
    ];
    for (command, properties) in steps {
        assert_eq!(sandbox.run(&format!("cenote {command}")), "");
        let shown =
            sandbox.run("cenote list -Hro encryption,encryptionroot,keyformat tank/plain | uniq | xargs");
        assert_eq!(shown.trim(), properties);
        assert_eq!(sandbox.run(STATE), before, "{command}");
        sandbox.run("cenote pool check tank");
    }
}

#[test]
fn no_cleartext_is_left_not_even_of_files_that_were_removed_long_before() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("marker-name", "marker-large".repeat(30_000));
    sandbox.write("small", "marker-small");
    sandbox.write("removed", "marker-removed".repeat(30_000));
    let has_xattr = setxattr(sandbox.path("small"), "user.a", b"marker-value", XattrFlags::empty()).is_ok();
    sandbox.run(
        "cenote set compression=off dedup=on tank/plain; cenote cp-in marker-name small tank/plain
         cenote snapshot tank/plain@s; cenote cp-in removed tank/plain; cenote rm tank/plain:/removed",
    );
    assert!(contains(&sandbox.read("tank.pool"), b"marker-removed"));

    // A reader holds the old blocks back, and goes on reading them.
    let pool = cenote_store::Pool::open(sandbox.path("tank.pool")).unwrap();
    let reader = pool.read(&"tank/plain".parse().unwrap()).unwrap();
    let mut recrypt =
        sandbox.shell(&format!("exec cenote recrypt {RAW} tank/plain 2> said")).spawn().unwrap();
    wait_until("it waits", || sandbox.outcome("grep -q 'waiting for' said").0 == 0);
    assert_eq!(sandbox.run("cenote list -Ho encryption,recrypt tank/plain"), "on\terasing\n");
    assert_eq!(
        std::io::read_to_string(reader.open("/marker-name").unwrap()).unwrap(),
        "marker-large".repeat(30_000)
    );
    drop(reader);
    assert!(recrypt.wait().unwrap().success());

    assert!(!contains(&sandbox.read("tank.pool"), b"marker-"));
    sandbox.run("cenote cp-out tank/plain@s:/small out");
    assert_eq!(getxattr(sandbox.path("out"), "user.a", &mut [0; 20]).is_ok(), has_xattr);
}

#[test]
fn shared_records_stay_shared_and_need_room_only_once() {
    let sandbox = Sandbox::new();
    sandbox.write("key", noise(32, 0));
    sandbox.write("data", noise(3 << 20, 1));
    sandbox.run(
        "cenote pool create -o size=20M t; cenote create -o dedup=on t/d; cenote create t/d/child
         for n in 1 2 3 4; do cenote cp-in data t/d:/$n; cenote snapshot t/d@$n; cenote cp-in data t/d/child:/$n; done
         cenote set dedup=off t/d",
    );
    sandbox.run(&format!("cenote recrypt {RAW} t/d; cenote cp-out t/d/child:/4 - | cmp - data"));
    assert_eq!(sandbox.number("for f in t/d:/1 t/d@3:/3 t/d/child:/2; do cenote inspect blocks -H $f | cksum; done | uniq | wc -l"), 1);
    assert_eq!(sandbox.run("cenote pool list -Ho dedupratio t"), "8.00x\n");
}

#[test]
fn a_fresh_key_takes_a_new_secret_or_keeps_the_present_one_and_drops_the_other_slots() {
    let sandbox = Sandbox::new();
    sandbox.transcript(
        r"
        $ cenote pool create t; cenote create t/e; cenote mkdir t/e:/a; cenote recrypt $ENCRYPTED t/e <<< 'old secret'
        $ cenote add-key --recovery t/e <<< 'old secret' > paper; cenote backup-key t/e saved
        $ cenote recrypt -o encryption=aes-256-ccm t/e < paper && cenote ls t/e < paper
        a
        $ cenote recrypt t/e <<< 'old secret' && cenote ls t/e <<< 'old secret' && cenote ls t/e < paper
        warning: the new key of 't/e' has one slot; its 1 other secret(s) must be added again
        a
        cannot unlock 't/e': wrong key for 't/e'
        [3]
        $ printf 'old secret\nnew secret\n' | cenote recrypt t/e && cenote ls t/e <<< 'new secret'
        a
        $ cenote list -Ho encryption,kdfmemory t/e; cenote restore-key t/e saved
        aes-256-ccm	8M
        cannot restore key of 't/e': the backup is of another key: another dataset's, or one from before a recrypt
        [1]
        ",
    );
}

#[test]
fn bad_input_changes_nothing() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("data", noise(8 << 20, 1));
    sandbox.write("wrong", noise(32, 2));
    sandbox.run(
        "cenote create tank/vault/child; cenote snapshot tank/plain@s; cenote clone tank/plain@s tank/clone
         cenote pool create -o size=16M small; cenote cp-in data small",
    );
    let before = [sandbox.read("tank.pool"), sandbox.read("small.pool")];
    let crossing = "'tank/clone' is a clone of 'tank/plain@s', and only one of them";
    for (arguments, status, cause) in [
        ("tank", 1, "it is not encrypted; to encrypt it"),
        ("-i tank/vault", 1, "no encrypted parent"),
        ("-i tank/vault/child", 1, "has its parent's key and cipher already"),
        ("-i -o keyformat=hex tank/vault/child", 1, "'keyformat' cannot be given with -i"),
        ("-o compression=off tank/vault", 1, "'compression' is not a property of encryption"),
        ("-o encryption=off -o keyformat=hex tank/vault", 1, "applies only to an encrypted dataset"),
        ("-o encryption=on tank/plain", 1, crossing),
        ("-o encryption=on tank/clone", 1, crossing),
        ("-o encryption=on small", 1, "out of space: the second copy needs 8."),
        ("--key-file wrong tank/vault", 3, "wrong key"),
        ("-o keylocation=nope tank/vault", 3, "cannot read key file"),
        ("tank/vault/child <<< short", 3, "too short"),
        ("-A tank/vault", 1, "no unfinished recrypt"),
        ("tank/nope", 1, "does not exist"),
    ] {
        let outcome = sandbox.outcome(&format!("cenote recrypt {arguments}"));
        assert!(
            outcome.0 == status && outcome.1.contains(cause) && outcome.1.lines().count() == 1,
            "{arguments}: {outcome:?}"
        );
    }
    assert!([sandbox.read("tank.pool"), sandbox.read("small.pool")] == before);
}

#[test]
fn a_child_with_encryption_of_its_own_is_left_alone() {
    Sandbox::with_pool().transcript(
        "
        $ cenote create -o encryption=off tank/open; cenote create -o encryption=aes-128-gcm tank/vault/weak
        $ cenote recrypt -o encryption=aes-256-ccm -o keysource=raw,key tank; cenote recrypt tank/vault
        warning: 'tank/open' is not encrypted, although its parent is
        $ cenote list -Hro name,encryption,encryptionroot tank
        tank	aes-256-ccm	tank
        tank/open	off	-
        tank/plain	aes-256-ccm	tank
        tank/vault	on	tank/vault
        tank/vault/weak	aes-128-gcm	tank/vault
        ",
    );
}

#[test]
fn an_increment_over_a_re_encrypted_copy_is_refused_and_a_new_replica_works() {
    for side in ["tank/vault", "safe/copy"] {
        let sandbox = Sandbox::with_pool();
        sandbox.run(&format!(
            "cenote pool create safe; cenote cp-in key tank/vault; cenote snapshot tank/vault@1; cenote bookmark tank/vault@1 tank/vault#1
             cenote send tank/vault@1 | cenote receive -o keylocation=key safe/copy
             cenote mkdir tank/vault:/a; cenote snapshot tank/vault@2; cenote recrypt -o encryption=aes-128-ccm {side}
             cenote send -i '#1' tank/vault@2 > increment"
        ));
        let (status, printed) = sandbox.outcome("cenote receive -F safe/copy < increment");
        assert!(
            status == 1 && printed.contains("re-encrypted") && printed.contains("receive a full stream"),
            "{printed}"
        );
        let listed = sandbox.run(
            "cenote send tank/vault@1 | cenote receive safe/new; cenote receive safe/new < increment
             cenote --key-file key ls safe/copy safe/new",
        );
        assert_eq!(listed, "safe/copy:/:\nkey\n\nsafe/new:/:\na\nkey\n");
    }
}

/// Leaves a job unfinished: it converts the snapshot, and then meets a damaged record in the head.
fn cut_short(command: &str) -> Sandbox {
    let sandbox = Sandbox::with_pool();
    sandbox.write("data", noise(500_000, 1));
    sandbox
        .run("cenote cp-in data tank/vault; cenote snapshot tank/vault@1; cenote cp-in data tank/vault:/bad");
    let offset = sandbox.number("cenote inspect blocks -H tank/vault:/bad | awk 'NR == 1 { print $4 }'");
    let mut pool = sandbox.read("tank.pool");
    pool[offset as usize] ^= 1;
    sandbox.write("tank.pool", pool);
    let (status, printed) = sandbox.outcome(command);
    assert!(status == 4 && printed.contains("it is unfinished"), "{printed}");
    sandbox.run("cenote rm tank/vault:/bad");
    sandbox
}

#[test]
fn an_unfinished_recrypt_is_out_of_sight_and_resumes_with_its_own_secret() {
    cut_short("cenote recrypt $ENCRYPTED -o keyformat=passphrase tank/vault <<< 'new secret'").transcript(
        "
        $ cenote snapshot tank/vault@2; cenote create tank/vault/late; cenote list -Hr -t all -o name,keyformat,recrypt tank/vault
        tank/vault	raw	converting
        tank/vault@1	-	-
        tank/vault@2	-	-
        tank/vault/late	raw	-
        $ for it in 'destroy tank/vault@1' 'destroy -r tank' 'rollback tank/vault@2' 'rename tank/vault tank/x' 'clone tank/vault@1 tank/x'; do cenote $it; done 2>&1 | grep -c 'dataset is busy'
        5
        [1]
        $ cenote recrypt -o encryption=off tank/vault 2>&1 | grep -c 'is unfinished; run that again'
        1
        [1]
        $ cenote recrypt tank/vault <<< 'bad secret' 2> /dev/null
        [3]
        $ cenote recrypt tank/vault <<< 'new secret' && cenote list -Hr -o keyformat,recrypt tank/vault
        passphrase	-
        passphrase	-
        $ cenote cp-out tank/vault@2:/data - <<< 'new secret' | cmp - data
        ",
    );
}

#[test]
fn an_unfinished_decryption_is_never_resumed_unasked_and_abandoning_it_erases_the_cleartext() {
    let sandbox = cut_short("cenote recrypt -o encryption=off tank/vault");
    let cleartext = &noise(500_000, 1)[..64];
    assert!(contains(&sandbox.read("tank.pool"), cleartext));
    assert_eq!(sandbox.outcome("cenote recrypt tank/vault").0, 1);
    sandbox.run("mv key hidden; cenote recrypt -A tank/vault; cenote destroy tank/vault@1");
    assert!(!contains(&sandbox.read("tank.pool"), cleartext));
    sandbox.run("cenote --key-file hidden cp-out tank/vault:/data - | cmp - data");
}

#[test]
fn writes_and_snapshots_go_on_during_a_recrypt_and_none_is_lost() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("data", noise(20 << 20, 1));
    sandbox.run("cenote cp-in data tank/plain");
    // A copy that has waited for the lock across the switch is told to try again.
    let load = "n=0; until [ -e stop ]; do n=$((n + 1))
                    echo $n > small; cenote cp-in small tank/plain:/$n || cenote cp-in small tank/plain:/$n || exit 1
                    cenote snapshot tank/plain@$n || exit 1; echo $n > next; mv next last
                done";
    let mut load = sandbox.shell(load).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the load runs", || sandbox.path("last").exists());
    let outcome = sandbox.outcome(&format!("cenote recrypt {RAW} tank/plain"));
    sandbox.write("stop", "");
    assert!(load.wait().unwrap().success() && outcome.0 == 0, "{outcome:?}");
    sandbox.run(
        "for n in $(seq $(< last)); do [ $(cenote cp-out tank/plain@$n:/$n -) = $n ]; done
         [ $(cenote list -Ht snapshot tank/plain | wc -l) = $(< last) ]; cenote cp-out tank/plain:/data - | cmp - data",
    );
}

#[test]
fn a_mount_under_load_goes_through_every_switch_with_its_files_open() {
    const PAGE: usize = 8 << 10;
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let mut model = noise(24 << 20, 1);
    sandbox.run("cenote set recordsize=8K compression=off tank/vault; echo kept > m/old; cenote snapshot tank/vault@s");
    sandbox.write("m/db", &model);
    sandbox.write("m/unlinked", "marker-unlinked".repeat(9000));
    let open = |name| File::options().read(true).write(name == "m/db").open(sandbox.path(name)).unwrap();
    let (database, unlinked, in_snapshot) = (open("m/db"), open("m/unlinked"), open("m/.snapshots/s/old"));
    let (inode, mut rng, mut page) =
        (database.metadata().unwrap().ino(), fastrand::Rng::with_seed(0), [0; PAGE]);
    sandbox.run("rm m/unlinked");

    for options in ["-o encryption=off", RAW, "-o encryption=aes-256-ccm"] {
        let mut recrypt =
            sandbox.shell(&format!("exec cenote recrypt {options} tank/vault")).spawn().unwrap();
        while recrypt.try_wait().unwrap().is_none() {
            for _ in 0..8 {
                let at = rng.usize(..model.len() / PAGE) * PAGE;
                database.read_exact_at(&mut page, at as u64).unwrap();
                assert!(page == model[at..][..PAGE]);
                rng.fill(&mut model[at..][..PAGE]);
                model[at..][..13].copy_from_slice(b"marker-logged");
                database.write_all_at(&model[at..][..PAGE], at as u64).unwrap();
            }
            database.sync_data().unwrap();
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        assert!(recrypt.wait().unwrap().success());
        let (_, found) = sandbox.outcome("grep -ac marker- tank.pool");
        assert_eq!(found == "0\n", !options.ends_with("off"), "{options}");
    }
    assert_eq!(sandbox.path("m/db").metadata().unwrap().ino(), inode);
    assert_eq!(std::io::read_to_string(unlinked).unwrap(), "marker-unlinked".repeat(9000));
    assert_eq!(std::io::read_to_string(in_snapshot).unwrap(), "kept\n");
    drop(database);
    sandbox.write("model", model);
    assert_eq!(
        sandbox.run("ls m/.snapshots; cenote unmount m; cenote cp-out tank/vault:/db - | cmp - model"),
        "s\n"
    );
}
