//! `send`, `receive` and `diff`.

use crate::support::{Sandbox, noise};

/// With `tank/vault@1` and `@2`, whose key is out of reach in `hidden`, and a second pool `safe`.
fn with_snapshots() -> Sandbox {
    let sandbox = Sandbox::with_pool();
    sandbox.write("large", noise(3 << 20, 1));
    sandbox.run(
        "set -e; cenote pool create safe
        cenote cp-in large tank/vault; cenote snapshot tank/vault@1
        echo two | cenote cp-in - tank/vault:/note; cenote snapshot tank/vault@2
        mv key hidden",
    );
    sandbox
}

#[test]
fn a_backup_is_made_scrubbed_and_restored_without_the_key() {
    with_snapshots().transcript(
        "
        $ cenote send -w tank/vault@1 | cenote receive -su -o readonly=on safe/vault
        $ cenote send -i @1 tank/vault@2 | cenote recv -v safe/vault
        received safe/vault@2
        $ cenote pool scrub safe >/dev/null && cenote pool check safe >/dev/null && cenote destroy -r tank/vault
        $ cenote send -R safe/vault@2 | cenote receive -x readonly tank/vault
        $ cenote get -Ho value readonly,keylocation,encryptionroot tank/vault
        off
        prompt
        tank/vault
        $ cenote --key-file hidden cp-out tank/vault@1:/large - | cmp - large
        $ cenote --key-file hidden cp-out tank/vault:/note -
        two
        ",
    );
}

#[test]
fn a_dry_run_gives_the_exact_size() {
    let sandbox = with_snapshots();
    let size = sandbox.number("cenote send -I 1 tank/vault@2 | wc -c");
    let expected = format!("incremental\ttank/vault@1\ttank/vault@2\t{size}\nsize\t{size}");
    assert_eq!(sandbox.run("cenote send -nvP -I 1 tank/vault@2 2>/dev/null").trim_end(), expected);
}

#[test]
fn a_cut_transfer_is_resumed_or_aborted() {
    with_snapshots().transcript(
        "
        $ cenote send tank/vault@1 > stream; head -c 2M stream | cenote receive -s safe/a
        cannot receive 'safe/a': the stream is truncated; send it again, or resume it if it was received with -s
        [1]
        $ cenote send -t $(cenote get -Ho value receive_resume_token safe/a) > rest; test $(wc -c < rest) -lt 1300000
        $ cenote receive -s safe/a < rest && cenote --key-file hidden cp-out safe/a@1:/large - | cmp - large
        $ head -c 2M stream | cenote receive -s safe/b 2>/dev/null; cenote receive -A safe/b && cenote list -Hro name safe
        safe
        safe/a
        $ cenote receive safe/b < large
        cannot receive 'safe/b': the input is not a cenote stream; give it the output of 'cenote send', unchanged
        [1]
        $ cenote send tank/vault@1 | head -c 1 >/dev/null
        [141]
        ",
    );
}

#[test]
fn whatever_feeds_a_receive_may_write_to_the_same_pool() {
    with_snapshots().transcript(
        "
        $ feed() { cenote snapshot tank/vault@3; cenote send tank/vault@3 > s; head -c 2M s; cenote snapshot tank@meanwhile; tail -c +$((2 ** 21 + 1)) s; }; feed | timeout 60 cenote receive tank/copy
        $ cenote --key-file hidden cp-out tank/copy@3:/large - | cmp - large
        ",
    );
}

#[test]
fn diff_lists_changes_as_zfs_does() {
    let sandbox = with_snapshots();
    assert_eq!(sandbox.outcome("cenote diff tank/vault@1").0, 3);
    sandbox.run(
        "mv hidden key; cenote mv tank/vault:/large tank/vault:/$'new\\nline'; cenote rm tank/vault:/note",
    );
    for (arguments, expected) in [
        ("tank/vault@1 @2", "M\t/\n+\t/note"),
        ("tank/vault@2", "M\t/\nR\t/large -> /new\\nline\n-\t/note"),
        ("-HF @1 tank/vault", "M\t/\t/\nR\tF\t/large\t/new\\nline"),
    ] {
        assert_eq!(sandbox.run(&format!("cenote diff {arguments}")).trim_end(), expected);
    }
}
