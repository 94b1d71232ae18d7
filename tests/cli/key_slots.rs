//! Changing, adding, removing and backing up secrets, and what a replica makes of that.

use crate::support::{Sandbox, contains, noise};

const CHEAP: &str = "-o kdfmemory=8M -o kdfpasses=1";

/// With `t/e`, whose passphrase is `old secret`, and which holds `/f`.
fn with_passphrase() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.run(
        "cenote pool create t; echo data > f
         cenote create $ENCRYPTED t/e <<< 'old secret'; cenote cp-in f t/e <<< 'old secret'",
    );
    sandbox
}

/// Those of `secrets` that open a dataset, tried in order.
fn opening<'a>(sandbox: &Sandbox, dataset: &str, secrets: &[&'a str]) -> Vec<&'a str> {
    let opens = |secret: &&str| match sandbox.outcome(&format!("cenote cp-out {dataset}:/f - <<< '{secret}'"))
    {
        (0, printed) => printed == "data\n",
        (3, _) => false,
        other => panic!("{other:?}"),
    };
    secrets.iter().copied().filter(opens).collect()
}

/// Where each copy of each slot of `t/e` is.
fn slot_ranges(sandbox: &Sandbox) -> Vec<std::ops::Range<usize>> {
    let range = |row: &str| {
        let [offset, stored] = [2, 3].map(|at| row.split('\t').nth(at).unwrap().parse::<usize>().unwrap());
        offset..offset + stored
    };
    sandbox.run("cenote inspect slots -H t/e").lines().map(range).collect()
}

#[test]
fn a_key_changes_between_any_two_formats_and_rewrites_no_data() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("data", noise(300_000, 1));
    sandbox.run("cenote cp-in data tank/vault; cp key old");
    let blocks = sandbox.run("cenote inspect blocks tank/vault:/data");
    let formats = ["raw", "passphrase", "passphrase", "hex", "hex", "raw", "hex", "passphrase", "raw"];
    for (step, format) in formats.into_iter().enumerate() {
        let line = format!("{step:064}\n").into_bytes();
        sandbox.write("new", if format == "raw" { noise(40, 7 + step as u64) } else { line });
        let cost = if format == "passphrase" { CHEAP } else { "" };
        let shown = sandbox.run(&format!(
            "cenote --key-file old change-key -o keyformat={format} -o keylocation=new {cost} tank/vault
             cenote cp-out tank/vault:/data - | cmp - data
             cenote get -Ho value keyformat,keylocation tank/vault"
        ));
        assert_eq!(shown, format!("{format}\nfile://$PWD/new\n"));
        assert_eq!(sandbox.outcome("cenote --key-file old ls tank/vault").0, 3);
        sandbox.run("cp new old");
    }
    assert_eq!(sandbox.run("cenote inspect blocks tank/vault:/data"), blocks);
}

#[test]
fn change_key_keeps_the_costs_and_points_keylocation_at_the_new_secret() {
    let sandbox = with_passphrase();
    sandbox.write("file", "new secret");
    sandbox.transcript(
        r"
        $ printf 'old secret\nnew secret\n' | cenote change-key t/e
        $ cenote set keylocation=file t/e && cenote add-key ${ENCRYPTED#*=on} t/e <<< 'spare secret'
        $ cenote --key-file <(echo 'spare secret') change-key t/e <<< 'spare secret 2'
        $ cenote list -Ho keylocation,kdfmemory,kdfpasses t/e
        file://$PWD/file	8M	1
        $ cenote change-key t/e <<< 'third secret' && cenote list -Ho keylocation t/e
        prompt
        $ cenote pool history t | grep -c secret
        0
        [1]
        ",
    );
    let all = ["old secret", "new secret", "spare secret", "spare secret 2", "third secret"];
    assert_eq!(opening(&sandbox, "t/e", &all), ["spare secret 2", "third secret"]);
}

#[test]
fn a_slot_that_is_replaced_removed_or_destroyed_is_gone_from_the_file_whatever_readers_pin() {
    for command in [
        r"printf 'old secret\nnew secret\n' | cenote change-key t/e",
        "cenote remove-key t/e 0 <<< 'spare secret'",
        "cenote destroy t/e",
    ] {
        let sandbox = with_passphrase();
        sandbox.run(&format!(r"printf 'old secret\nspare secret\n' | cenote add-key {CHEAP} t/e"));
        let (ranges, before) = (slot_ranges(&sandbox), sandbox.read("t.pool"));
        assert_eq!(ranges.len(), 6);
        assert!(ranges[..3].iter().all(|copy| before[copy.clone()] == before[ranges[0].clone()]));
        let wrapped_key = &before[ranges[0].end - 48..ranges[0].end - 16];
        let pool = cenote_store::Pool::open(sandbox.path("t.pool")).unwrap();
        let _reader = pool.read(&"t".parse().unwrap()).unwrap();
        sandbox.run(command);
        assert!(!contains(&sandbox.read("t.pool"), wrapped_key), "{command}");
    }
}

#[test]
fn a_new_passphrase_is_refused_or_else_unlocks() {
    let sandbox = with_passphrase();
    sandbox.write("old", "old secret");
    for (length, is_valid) in [(0, false), (7, false), (8, true), (512, true), (513, false)] {
        sandbox.write("new", "x".repeat(length) + "\r\n");
        for command in ["change-key", "add-key"] {
            for route in ["< new", "-o keylocation=new"] {
                sandbox.run("cp t.pool copy");
                let run = |command| sandbox.outcome(&format!("cenote --pool copy {command}")).0;
                let status = run(format!("--key-file old {command} {CHEAP} t/e {route}"));
                assert_eq!(status, if is_valid { 0 } else { 3 }, "{length} {command} {route}");
                assert_eq!(run(format!("--key-file {} ls t/e", if is_valid { "new" } else { "old" })), 0);
            }
        }
    }
}

#[test]
fn bad_input_changes_nothing() {
    let sandbox = with_passphrase();
    sandbox.run(
        "cenote create t/e/child <<< 'old secret'; cenote snapshot t/e@s; cenote clone t/e@s t/clone
         cenote create $ENCRYPTED t/other <<< 'old secret'; cenote backup-key t/other other
         cenote backup-key t/e own; head -c 100 own > cut",
    );
    let before = sandbox.read("t.pool");
    sandbox.transcript(
        r"
        $ printf 'bad secret\nnew secret\n' | cenote change-key t/e
        cannot change key for 't/e': wrong key for 't/e'
        [3]
        $ printf 'bad secret\nnew secret\n' | cenote add-key t/e
        cannot add key to 't/e': wrong key for 't/e'
        [3]
        $ printf 'old secret\nold secret\r\n' | cenote change-key t/e
        cannot change key for 't/e': the new secret is the same as the old one
        [1]
        $ printf 'old secret\nold secret\n' | cenote add-key t/e
        cannot add key to 't/e': the new secret already opens one of its slots
        [1]
        $ cenote change-key t/e <<< 'old secret'
        cannot change key for 't/e': no passphrase on standard input; pipe one in, or use --key-file
        [3]
        $ cenote change-key -o keylocation=nope t/e <<< 'old secret'
        cannot change key for 't/e': cannot read key file '$PWD/nope': no such file or directory
        [3]
        $ cenote change-key -o encryption=aes-128-gcm t/e
        cannot change key for 't/e': 'encryption' cannot be changed without rewriting the data; use recrypt
        [1]
        $ cenote add-key -o compression=off t/e
        cannot add key to 't/e': 'compression' is not a property of a key; use set
        [1]
        $ cenote add-key --recovery -o keyformat=hex t/e
        cannot add key to 't/e': 'keyformat' does not apply to a recovery key, which is generated
        [1]
        $ cenote change-key t/e/child; cenote add-key t/clone; cenote change-key t; cenote list-keys t/nope
        cannot change key for 't/e/child': it uses the key of its encryption root, 't/e'; name that dataset instead
        to give it a key of its own, use 'cenote recrypt t/e/child', which rewrites its data
        cannot add key to 't/clone': it uses the key of its encryption root, 't/e'; name that dataset instead
        cannot change key for 't': it is not encrypted
        to encrypt it, use 'cenote recrypt -o encryption=on t'
        cannot open 't/nope': dataset does not exist
        [1]
        $ cenote remove-key t/e 0 <<< 'old secret'; cenote remove-key t/e 5
        cannot remove key from 't/e': it is the last key slot; add another first, or use change-key
        cannot remove key from 't/e': it has no slot '5'; see list-keys
        [1]
        $ for file in other f cut nope; do cenote restore-key t/e $file; done
        cannot restore key of 't/e': the backup is of another key: another dataset's, or one from before a recrypt
        cannot restore key of 't/e': the file is not a key backup
        cannot restore key of 't/e': the key backup is damaged
        cannot read 'nope': no such file or directory
        [1]
        $ cenote --key-file <(echo 'bad secret') restore-key t/e own
        cannot restore key of 't/e': wrong key for 't/e'
        [3]
        $ cenote backup-key t/e t.pool
        cannot create 't.pool': file exists
        [1]
        ",
    );
    assert!(sandbox.read("t.pool") == before);
}

#[test]
fn there_are_eight_slots_each_in_its_own_format() {
    let sandbox = Sandbox::with_pool();
    sandbox.transcript(
        r"
        $ cenote add-key ${ENCRYPTED#*=on} --label alice tank/vault <<< 'her secret'
        $ for n in 2 3 4 5 6 7; do printf %064d $n | cenote add-key -o keyformat=hex tank/vault; done
        $ cenote add-key --recovery tank/vault
        cannot add key to 'tank/vault': all 8 key slots are in use; free one with remove-key
        [1]
        $ for n in 2 4 5 6 7; do cenote remove-key tank/vault $n; done; cenote add-key --recovery tank/vault > /dev/null
        $ cenote list-keys -H tank/vault | cut -f 1-3,5-
        0	-	raw	hkdf	-	-	active
        1	alice	passphrase	argon2id	8M	1	active
        2	recovery	recovery	hkdf	-	-	active
        3	-	hex	hkdf	-	-	active
        $ cenote list -Ho keyformat,keylocation tank/vault && cenote set keylocation=prompt tank/vault
        raw	file://$PWD/key
        $ cenote ls tank/vault < key && cenote ls tank/vault <<< 'her secret' && printf %064d 3 | cenote ls tank/vault
        $ cenote set keylocation=key tank/vault && cenote remove-key tank/vault alice && cenote remove-key tank/vault 0
        warning: the keylocation of 'tank/vault', '$PWD/key', opens no slot now; set another
        ",
    );
}

#[test]
fn a_recovery_key_can_be_typed_back_and_sets_a_forgotten_passphrase() {
    let sandbox = with_passphrase();
    let printed = sandbox.run("cenote add-key --recovery t/e <<< 'old secret'");
    let key = printed.trim_end();
    assert!(key.split('-').map(str::len).eq([5; 8]), "{key}");
    assert!(!contains(&sandbox.read("t.pool"), key.as_bytes()));
    let sloppy = key.to_lowercase().replace('-', " ").replace('0', "O").replace('1', "l");
    let typo = format!("{}{}", if key.starts_with('A') { 'B' } else { 'A' }, &key[1..]);
    assert_eq!(opening(&sandbox, "t/e", &[key, &sloppy, &typo]), [key, &sloppy]);
    sandbox.run(&format!(r"printf '{key}\nnew secret\n' | cenote add-key {CHEAP} t/e"));
    assert_eq!(opening(&sandbox, "t/e", &["new secret"]), ["new secret"]);

    assert_eq!(sandbox.outcome("cenote add-key --recovery t/e <<< 'old secret' > /dev/full").0, 1);
    assert_eq!(sandbox.number("cenote list-keys -H t/e | wc -l"), 3);
}

#[test]
fn a_backup_brings_back_a_dataset_whose_slots_are_all_destroyed() {
    let sandbox = with_passphrase();
    assert_eq!(sandbox.run("cenote backup-key t/e saved; stat -c %a saved"), "600\n");
    let mut pool = sandbox.read("t.pool");
    slot_ranges(&sandbox).into_iter().for_each(|copy| pool[copy].fill(0));
    sandbox.write("t.pool", pool);
    let (status, printed) = sandbox.outcome("cenote ls t/e <<< 'old secret'");
    assert!(status == 4 && printed.contains("restore-key"), "{printed}");
    sandbox.run("cenote restore-key t/e - < saved");
    assert_eq!(opening(&sandbox, "t/e", &["old secret"]), ["old secret"]);
}

#[test]
fn restoring_an_older_backup_revives_its_secret_and_keeps_the_newer() {
    let sandbox = with_passphrase();
    sandbox.run(
        r"cenote backup-key t/e saved
          printf 'old secret\nnew secret\n' | cenote change-key t/e
          cenote restore-key t/e saved",
    );
    let secrets = ["new secret", "old secret", "new secret", "old secret"];
    assert_eq!(opening(&sandbox, "t/e", &secrets), secrets);
}

#[test]
fn a_replica_follows_a_key_change_once_the_new_secret_is_used_and_keeps_its_own_slots() {
    let sandbox = with_passphrase();
    sandbox.run(&format!(
        r"cenote pool create r; cenote snapshot t/e@1; cenote send t/e@1 | tee stale | cenote receive r/e
          printf 'old secret\nlocal secret\n' | cenote add-key {CHEAP} r/e
          printf 'old secret\nnew secret\n' | cenote change-key t/e
          cenote snapshot t/e@2; cenote send -i @1 t/e@2 | cenote receive r/e"
    ));
    let states = || sandbox.run("cenote list-keys -H r/e | cut -f 8 | xargs");
    assert_eq!(states(), "active active waiting\n");
    assert_eq!(opening(&sandbox, "r/e", &["old secret"; 2]), ["old secret"; 2]);
    assert_eq!(states(), "superseded active active\n");
    let all = ["new secret", "local secret", "old secret"];
    assert_eq!(opening(&sandbox, "r/e", &all), all[..2]);
    sandbox.run("cenote receive r/again < stale");
    assert_eq!(opening(&sandbox, "r/again", &["old secret", "new secret"]), ["new secret"]);
    assert_eq!(states(), "active active\n");
}

#[test]
fn the_newest_secret_opens_what_comes_back_from_a_host_that_never_had_a_key() {
    let sandbox = with_passphrase();
    sandbox.run(
        r#"cenote pool create r; cenote pool create back; cenote snapshot t/e@0; cenote send t/e@0 | cenote receive r/e
          old='old secret'
          for n in 1 2 3; do
              cenote --key-file <(echo "$old") change-key t/e <<< "secret $n"; old="secret $n"
              cenote snapshot t/e@$n; cenote send -i @$((n - 1)) t/e@$n | cenote receive r/e
          done
          cenote send r/e@0 | cenote receive back/e"#,
    );
    assert_eq!(opening(&sandbox, "back/e", &["secret 3", "secret 2", "old secret"]), ["secret 3"]);
}

#[test]
fn a_secret_that_both_sides_chose_is_revoked_by_one_change() {
    let sandbox = with_passphrase();
    sandbox.run(
        r"cenote pool create r; cenote snapshot t/e@1; cenote send t/e@1 | cenote receive r/e
          for pool in t r; do printf 'old secret\nnew secret\n' | cenote change-key $pool/e; done
          cenote snapshot t/e@2; cenote send -i @1 t/e@2 | cenote receive r/e
          printf 'new secret\nlast secret\n' | cenote change-key r/e",
    );
    assert_eq!(opening(&sandbox, "r/e", &["old secret", "new secret", "last secret"]), ["last secret"]);
}

#[test]
fn a_key_changes_again_and_again_in_a_full_pool() {
    let sandbox = Sandbox::new();
    sandbox.write("data", noise(1 << 20, 1));
    sandbox.run(
        r"cenote pool create -o size=16M t; cenote create $ENCRYPTED t/e <<< 'secret 0'
          for size in 1M 64K 8K; do
              while head -c $size data | cenote cp-in - t:/f$n 2> /dev/null; do n=$((n + 1)); done
          done
          for n in {0..19}; do printf 'secret %d\n' $n $((n + 1)) | cenote change-key t/e; done
          cenote ls t/e <<< 'secret 20'",
    );
}

#[test]
fn a_key_file_that_others_can_read_gets_one_warning() {
    Sandbox::with_pool().transcript(
        "
        $ chmod 640 key; cenote ls tank/vault
        warning: key file '$PWD/key' can be read by other users; use chmod 600
        $ cenote --key-file <(cat key) ls tank/vault; chmod 400 key; cenote ls tank/vault
        ",
    );
}
