//! Replicas that follow their sender: recursive streams, pruning, and going on past a failure.

use crate::support::{Sandbox, noise};

/// With `tank/d`, its children `a`, `b` and `c`, which each hold their name in `f`, and their replica `safe/d` at `@1`.
fn with_replica() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.run(
        "cenote pool create tank; cenote pool create safe
         for child in a b c; do cenote create -p tank/d/$child; echo $child | cenote cp-in - tank/d/$child:/f; done
         cenote snapshot -r tank/d@1; cenote send -R tank/d@1 | cenote receive safe/d",
    );
    sandbox
}

impl Sandbox {
    /// The two trees must have the same names, identities and origins.
    #[track_caller]
    fn assert_followed(&self) {
        let list = |pool: &str| {
            let shown =
                self.run(&format!("cenote list -Hr -t filesystem,volume,snapshot -o name,origin {pool}/d"));
            (shown.replace(pool, ""), self.run(&format!("cenote list -Hr -t snapshot -o guid {pool}/d")))
        };
        assert_eq!(list("safe"), list("tank"));
    }
}

#[test]
fn renames_swaps_clones_and_promotions_are_followed_in_one_increment() {
    for flag in ["-i", "-I"] {
        let sandbox = with_replica();
        sandbox.write("large", noise(1 << 20, 1));
        sandbox.run(&format!(
            "cenote rename tank/d/a tank/d/x; cenote rename tank/d/b tank/d/a; cenote rename tank/d/x tank/d/b
             cenote create tank/d/new; cenote rename tank/d/c tank/d/new/c; cenote rename -r tank/d@1 @first
             cenote cp-in large tank/d/a; cenote snapshot tank/d/a@fork
             cenote clone tank/d/a@fork tank/d/heir; cenote promote tank/d/heir
             cenote snapshot -r tank/d@2; cenote send -R {flag} @first tank/d@2 > stream
             cenote receive safe/d < stream
             cenote cp-out safe/d/a@2:/large - | cmp - large"
        ));
        sandbox.assert_followed();
        assert_eq!(
            sandbox.run("for d in a b new/c heir; do cenote cp-out safe/d/$d:/f -; done"),
            "b\na\nc\nb\n"
        );
        for size in ["wc -c < stream", "cenote get -Hpo value used safe/d"] {
            assert!((1 << 20..2 << 20).contains(&sandbox.number(size)), "{size}");
        }
    }
}

#[test]
fn only_prune_destroys_and_never_what_is_held() {
    with_replica().transcript(
        "
        $ cenote snapshot -r tank/d@2; cenote send -R -i @1 tank/d@2 | cenote receive safe/d
        $ cenote destroy -r tank/d@1; cenote destroy -r tank/d/a; cenote destroy -r tank/d/b
        $ cenote hold keep safe/d/b@2 safe/d/c@1; cenote snapshot -r tank/d@3; cenote send -R -i @2 tank/d@3 > stream
        $ cenote receive -Fnv --prune safe/d < stream 2> /dev/null
        would receive incremental stream of tank/d@3 into safe/d@3
        would receive incremental stream of tank/d/c@3 into safe/d/c@3
        would destroy safe/d/a@1
        would destroy safe/d/a@2
        would destroy safe/d/a
        would destroy safe/d@1
        $ cenote receive -F safe/d < stream; cenote list -Hr -t all safe/d | wc -l
        14
        $ head -c -1 stream | cenote receive --prune safe/d 2> /dev/null; cenote list -Hr -t all safe/d | wc -l
        14
        $ cenote receive --prune safe/d < stream
        warning: kept 'safe/d/b', which the sender does not have: 'safe/d/b@2' has the hold 'keep'
        warning: kept 'safe/d/c@1', which the sender does not have: it has the hold 'keep'
        $ cenote list -Hr -t all -o name safe/d | xargs
        safe/d safe/d@2 safe/d@3 safe/d/b safe/d/b@1 safe/d/b@2 safe/d/c safe/d/c@1 safe/d/c@2 safe/d/c@3
        ",
    );
}

#[test]
fn an_old_stream_neither_renames_nor_prunes() {
    let sandbox = with_replica();
    sandbox.run(
        "cenote snapshot -r tank/d@2; cenote send -R -i @1 tank/d@2 > old
         cenote rename tank/d/a tank/d/z; cenote create tank/d/new; cenote snapshot -r tank/d@3
         cenote send -R -I @1 tank/d@3 | cenote receive safe/d",
    );
    assert!(sandbox.run("cenote receive -F --prune safe/d < old").contains("nothing is renamed or pruned"));
    sandbox.assert_followed();
}

#[test]
fn a_name_that_is_used_again_costs_no_backup() {
    with_replica().transcript(
        "
        $ cenote destroy -r tank/d/a; cenote create tank/d/a; cenote snapshot -r tank/d@2
        $ cenote send -R -i @1 tank/d@2 | cenote receive -F safe/d 2>&1 | sed 's/-[0-9]*. since/-N, since/; s/-[0-9]*.,/-N,/'
        warning: renamed 'safe/d/a' to 'safe/d/a-replaced-N, since the sender has given its name to another
        $ cenote cp-out $(cenote list -Hro name safe | grep replaced)@1:/f -; cenote ls safe/d/a@2
        a
        ",
    );
}

#[test]
fn a_dataset_that_fails_stops_no_other_and_its_remedy_works() {
    let sandbox = with_replica();
    sandbox.write("large", noise(1 << 20, 1));
    sandbox.transcript(
        "
        $ cenote rm safe/d/a:/f; cenote set quota=512K safe/d/b; cenote cp-in large tank/d/b
        $ cenote snapshot -r tank/d@2; cenote send -R -i @1 tank/d@2 > stream; cenote receive -v safe/d < stream
        received safe/d@2
        cannot receive 'safe/d/a': destination 'safe/d/a' has been modified since the incremental source 'safe/d/a@1'; use -F to roll back to that
        cannot receive 'safe/d/b': quota of 'safe/d/b' exceeded
        raise it there, or follow the sender's with 'cenote inherit -S quota' and a stream from send -p or -R
        received safe/d/c@2
        cannot receive 'safe/d': 2 datasets are not up to date
        [1]
        $ cenote inherit -S quota safe/d/b; cenote receive -Fv safe/d < stream
        received safe/d/a@2
        received safe/d/b@2
        ",
    );
    sandbox.assert_followed();
}

#[test]
fn a_child_that_has_missed_an_increment_catches_up() {
    let sandbox = with_replica();
    sandbox.transcript(
        "
        $ cenote rm safe/d/a:/f; cenote snapshot -r tank/d@2; cenote send -R -i @1 tank/d@2 | cenote receive safe/d 2> /dev/null
        [1]
        $ cenote snapshot -r tank/d@3; cenote send -R -i @2 tank/d@3 | cenote receive -F safe/d
        cannot receive 'safe/d/a': 'safe/d/a' does not have the snapshot that is the incremental source; send from one that both sides have (the newest here is 'safe/d/a@1')
        cannot receive 'safe/d': 1 dataset is not up to date
        [1]
        $ cenote send -R -I @1 tank/d@3 | cenote receive -Fv safe/d
        received safe/d/a@2
        received safe/d/a@3
        ",
    );
    sandbox.assert_followed();
}

#[test]
fn received_properties_are_a_layer_beneath_local_ones() {
    with_replica().transcript(
        "
        $ cenote set org:owner=ann compression=zstd quota=2M tank/d/a; cenote snapshot -r tank/d@2
        $ cenote send -R -i @1 tank/d@2 | cenote receive safe/d; cenote set org:owner=backup safe/d/a
        $ cenote get -H -o property,value,received,source -s local,received all safe/d/a | sort
        compression\tzstd\tzstd\treceived
        org:owner\tbackup\tann\tlocal
        quota\t2M\t2M\treceived
        $ cenote set org:owner=bob quota=20M tank/d/a; cenote inherit compression tank/d/a
        $ head -c 3M /dev/urandom | cenote cp-in - tank/d/a:/large; cenote snapshot -r tank/d@3
        $ cenote send -R -i @2 tank/d@3 | cenote receive safe/d
        $ cenote get -H -o value,received,source org:owner,compression,quota safe/d/a
        backup\tbob\tlocal
        on\t-\tdefault
        20M\t20M\treceived
        $ for flag in p b; do cenote send -$flag safe/d/a@1 | cenote receive tank/$flag; done; cenote get -Ho value org:owner tank/p tank/b
        bob
        backup
        $ cenote inherit org:owner safe/d/a; cenote get -Ho value,received org:owner safe/d/a
        -\tbob
        $ cenote inherit -S org:owner safe/d/a; cenote get -Ho value,source org:owner safe/d/a
        bob\treceived
        ",
    );
}

#[test]
fn descendants_can_be_left_out_and_are_then_not_pruned() {
    with_replica().transcript(
        "
        $ cenote snapshot -r tank/d@2; cenote destroy tank/d/b@2; cenote send -R -i @1 tank/d@2 > stream
        cannot send 'tank/d@2': snapshot 'tank/d/b@2' does not exist; take snapshots to replicate with 'snapshot -r'
        [1]
        $ cenote send -R -X tank/d/typo tank/d@1 > stream
        cannot send 'tank/d@1': 'tank/d/typo' does not exist, so it cannot be excluded
        [1]
        $ cenote send -R -X tank/d/a --skip-missing -i @1 tank/d@2 > stream
        warning: skipping 'tank/d/b' and all beneath it: it has no snapshot '2'
        $ cenote receive --prune safe/d < stream; cenote list -Hr -t snapshot -o name safe/d | xargs
        safe/d@1 safe/d@2 safe/d/a@1 safe/d/b@1 safe/d/c@1 safe/d/c@2
        ",
    );
}

#[test]
fn holds_travel_and_the_senders_name_can_be_kept() {
    with_replica().transcript(
        "
        $ cenote hold sent tank/d/a@1; cenote create safe/x; cenote send -h tank/d/a@1 > stream
        $ cenote receive -nv -e safe/x < stream
        would receive full stream of tank/d/a@1 into safe/x/a@1
        $ cenote receive -d safe/x < stream; cenote receive -he safe/x < stream
        $ cenote get -Hr -t snapshot -o name,value userrefs safe/x
        safe/x/a@1\t0
        safe/x/d/a@1\t1
        $ cenote holds -H safe/x/d/a@1 | cut -f 2
        sent
        ",
    );
}

#[test]
fn a_dry_run_verifies_to_the_last_byte_and_writes_nothing() {
    let sandbox = with_replica();
    sandbox.write("large", noise(1 << 20, 1));
    sandbox.run("cenote cp-in large tank/d/c; cenote snapshot -r tank/d@2; cenote send -R tank/d@2 > stream");
    let (mut stream, before) = (sandbox.read("stream"), sandbox.read("safe.pool"));
    sandbox.run("cenote receive -n safe/new < stream");
    let middle = stream.len() / 2;
    stream[middle] ^= 1;
    sandbox.write("altered", stream);
    for (input, cause) in [("cat altered", "checksum mismatch"), ("head -c -1 stream", "truncated")] {
        // The second target refuses the stream, which is verified all the same.
        for target in ["safe/new", "safe/d/a"] {
            let (status, printed) =
                sandbox.outcome(&format!("{input} > input; cenote receive -n {target} < input"));
            assert!(status == 1 && printed.contains(cause), "{printed}");
        }
    }
    assert!(sandbox.read("safe.pool") == before);
}

#[test]
fn a_deferred_destroy_waits_for_holds_and_clones() {
    with_replica().transcript(
        "
        $ cenote hold keep tank/d/a@1; cenote clone tank/d/b@1 tank/clone; cenote destroy -rd tank/d@1
        $ cenote list -Hr -t snapshot -o name,userrefs,defer_destroy tank
        tank/d/a@1\t1\ton
        tank/d/b@1\t0\ton
        $ cenote release keep tank/d/a@1; cenote destroy tank/clone; cenote list -Hr -t snapshot tank
        $ cenote destroy -d tank/d/a
        cannot destroy 'tank/d/a': -d applies only to snapshots
        [2]
        ",
    );
}

#[test]
fn a_recursive_rename_takes_all_snapshots_or_none() {
    with_replica().transcript(
        "
        $ cenote snapshot tank/d/c@taken; cenote rename -r tank/d@1 @taken
        cannot rename 'tank/d@1': 'tank/d/c@taken': dataset already exists
        [1]
        $ cenote rename -r tank/d@1 @one; cenote list -Hr -t snapshot -o name tank | xargs
        tank/d@one tank/d/a@one tank/d/b@one tank/d/c@one tank/d/c@taken
        ",
    );
}

#[test]
fn volumes_are_followed_too() {
    let sandbox = with_replica();
    sandbox.write("image", noise(1 << 20, 1));
    sandbox.run(
        "cenote create -V 1M tank/d/disk; cenote cp-in image tank/d/disk; cenote snapshot -r tank/d@2
         cenote send -R -i @1 tank/d@2 | cenote receive safe/d
         cenote clone tank/d/disk@2 tank/d/a/vm; cenote promote tank/d/a/vm; cenote set volsize=2M tank/d/a/vm
         cenote rename tank/d/disk tank/d/old; cenote destroy -r tank/d/b; cenote create -sV 1M tank/d/b
         cenote destroy -r tank/d@1; cenote snapshot -r tank/d@3; cenote send -R -i @2 tank/d@3 > stream
         cenote receive -n --prune safe/d < stream; cenote receive --prune safe/d < stream
         cenote cp-out safe/d/old - | cmp - image; truncate -s 2M image; cenote cp-out safe/d/a/vm - | cmp - image",
    );
    sandbox.assert_followed();
    let sizes = |pool| sandbox.run(&format!("cenote list -Hpr -o type,volsize,refreservation {pool}/d"));
    assert_eq!(sizes("safe"), sizes("tank"));
}

#[test]
fn a_replica_is_followed_while_it_is_mounted() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.transcript(
        "
        $ cenote pool create src; cenote create -p src/d/a; cenote create src/d/b; cenote snapshot -r src/d@1
        $ cenote send -R src/d@1 | cenote receive tank/d; mkdir a b; cenote mount tank/d/a a; cenote mount tank/d/b b
        $ cenote rename src/d/a src/d/z; echo new | cenote cp-in - src/d/z:/f; cenote destroy -r src/d/b
        $ cenote snapshot -r src/d@2; cenote send -R -i @1 src/d@2 > stream; cenote receive -v --prune tank/d < stream
        renamed tank/d/a to tank/d/z
        received tank/d@2
        received tank/d/z@2
        warning: kept 'tank/d/b', which the sender does not have: it is mounted, shared or being written
        $ cat a/f; cenote unmount b; cenote receive -v --prune tank/d < stream
        new
        destroyed tank/d/b@1
        destroyed tank/d/b
        $ cenote destroy -r src/d@1; mkdir s; cenote mount tank/d/z@1 s; cenote hold keep tank/d/z@1
        $ cenote destroy -d tank/d/z@1; cenote release keep tank/d/z@1; ls s; cenote unmount s
        $ cenote snapshot tank/d/z@3; cenote list -Ho name -t snapshot tank/d/z | xargs
        tank/d/z@2 tank/d/z@3
        ",
    );
}

#[test]
fn a_shared_record_crosses_the_wire_once() {
    let sandbox = with_replica();
    sandbox.write("large", noise(1 << 20, 1));
    sandbox.run(
        "cenote set dedup=on tank/d; for child in a b; do cenote cp-in large tank/d/$child; done
         cenote cp-in large tank/d/a:/again; cenote snapshot -r tank/d@2; cenote send -R -i @1 tank/d@2 > first
         cenote cp-in large tank/d/b:/again; cenote snapshot -r tank/d@3; cenote send -R -i @2 tank/d@3 > second
         cenote rm safe/d/a:/f",
    );
    assert!(sandbox.number("wc -c < first") < 1_100_000 && sandbox.number("wc -c < second") < 30_000);
    // The dataset that brings the records fails, and the one that refers to them still arrives.
    assert_eq!(sandbox.outcome("cenote receive safe/d < first").0, 1);
    sandbox.run(
        "cenote cp-out safe/d/b@2:/large - | cmp - large; cat first second | cenote receive -F safe/d
         for file in {a,b}:/{large,again}; do cenote cp-out safe/d/$file - | cmp - large; done",
    );
    assert_eq!(sandbox.run("cenote pool get -Ho value dedupratio safe"), "4.00x\n");
}

#[test]
fn a_cut_recursive_increment_is_resumed_and_then_finished() {
    let sandbox = with_replica();
    sandbox.write("large", noise(3 << 20, 1));
    sandbox.run(
        "cenote rename tank/d/a tank/d/z; cenote clone tank/d/b@1 tank/d/heir; cenote promote tank/d/heir
         cenote cp-in large tank/d/heir; cenote snapshot -r tank/d@2; cenote send -R -i @1 tank/d@2 > stream
         if head -c 2M stream | cenote receive -s safe/d; then false; fi
         cenote send -t $(cenote get -Ho value receive_resume_token safe/d/heir) | cenote receive -s safe/d/heir
         cenote receive -s safe/d < stream; cenote cp-out safe/d/heir@2:/large - | cmp - large",
    );
    sandbox.assert_followed();
}

#[test]
fn a_re_encrypted_child_is_replaced_without_losing_its_backup() {
    Sandbox::with_pool().transcript(
        "
        $ cenote pool create safe; cenote create tank/vault/a; echo a | cenote cp-in - tank/vault/a:/f
        $ cenote snapshot -r tank/vault@1; cenote send -R tank/vault@1 | cenote receive safe/d
        $ cenote recrypt -o encryption=aes-256-ccm tank/vault/a; cenote snapshot -r tank/vault@2
        $ cenote send -R -i @1 tank/vault@2 > stream; cenote receive safe/d < stream
        cannot receive 'safe/d/a': one side has been re-encrypted since they were the same; rename it here, and then send it in full to its present name
        cannot receive 'safe/d': 1 dataset is not up to date
        [1]
        $ cenote rename safe/d/a safe/d/old; cenote send -R tank/vault/a@2 | cenote receive safe/d/a
        $ cenote snapshot -r tank/vault@3; cenote send -R -i @2 tank/vault@3 | cenote receive safe/d
        $ for name in old@1 a@3; do cenote --key-file key cp-out safe/d/$name:/f -; done
        a
        a
        ",
    );
}
