//! Datasets, their properties, and the tables that show them.

use crate::support::{Sandbox, noise};

#[test]
fn create_rename_and_destroy() {
    Sandbox::new().transcript(
        "
        $ cenote pool create t && cenote create -p t/a/b/c && cenote create -p t/a && cenote create 't/a b'
        $ cenote dataset list -o name
        NAME
        t
        t/a
        t/a b
        t/a/b
        t/a/b/c
        $ cenote dataset rename -p t/a/b t/x/y && cenote list -Hro name t/x
        t/x
        t/x/y
        t/x/y/c
        $ cenote list -Hd 1 -o name t/x
        t/x
        t/x/y
        $ cenote destroy t/x
        cannot destroy 't/x': filesystem has children, such as 't/x/y'; use -r to destroy them too
        [1]
        $ cenote dataset destroy -r t/x && cenote list -Ho name
        t
        t/a
        t/a b
        ",
    );
}

#[test]
fn properties_are_inherited_until_set() {
    Sandbox::new().transcript(
        "
        $ cenote pool create t && cenote create -p t/a/b
        $ cenote set compression=ZSTD-3 my:owner=ann t/a && cenote set recordsize=16k t/a/b t
        $ cenote get -r compression,recordsize,my:owner t
        NAME   PROPERTY     VALUE   SOURCE
        t      compression  on      default
        t      recordsize   16K     local
        t      my:owner     -       -
        t/a    compression  zstd-3  local
        t/a    recordsize   16K     inherited from t
        t/a    my:owner     ann     local
        t/a/b  compression  zstd-3  inherited from t/a
        t/a/b  recordsize   16K     local
        t/a/b  my:owner     ann     inherited from t/a
        $ cenote get -Hs local -o name,property all t/a
        t/a\tcompression
        t/a\tmy:owner
        $ cenote inherit -r recordsize t && cenote get -Hp recordsize,quota t/a/b
        t/a/b\trecordsize\t131072\tdefault
        t/a/b\tquota\t0\tdefault
        $ cenote set my:owner=$'a\\tb\\n\\e[2J' t/a && cenote get -Ho value my:owner t/a
        a\\tb\\n\\x1b[2J
        ",
    );
}

#[test]
fn list_sorts_by_each_key_in_turn() {
    Sandbox::new().transcript(
        r#"
        $ cenote pool create t
        $ cenote create -o quota=10M -o my:k=x t/c; cenote create -o quota=9M -o my:k=y t/a; cenote create -o quota=1G -o my:k=x t/b
        $ cenote list -o name,quota,my:k -s my:k -S quota
        NAME  QUOTA  MY:K
        t/b      1G  x
        t/c     10M  x
        t/a      9M  y
        t      none  -
        $ cenote list -Ho name -S quota -s my:k | xargs
        t/b t/c t/a t
        $ cenote list -Ho name -S creation | xargs
        t/b t/a t/c t
        $ cenote list -jo name,quota,origin t/a
        [
          {"name":"t/a","quota":9437184,"origin":null}
        ]
        $ cenote list -jt snapshot
        []
        "#,
    );
}

#[test]
fn good_operands_are_done_despite_bad_ones() {
    Sandbox::with_pool().transcript(
        "
        $ cenote set readonly=on tank/nope tank/plain
        cannot open 'tank/nope': dataset does not exist
        [1]
        $ cenote get -Ho name,value readonly nope tank/plain
        cannot open 'nope': dataset does not exist
        tank/plain\ton
        [1]
        $ cenote cp-in key tank/plain
        cannot copy to 'tank/plain:/': dataset 'tank/plain' is read-only
        [1]
        ",
    );
}

#[test]
fn space_figures_follow_the_data() {
    let sandbox = Sandbox::with_pool();
    let figure = |property| sandbox.number(&format!("cenote get -Hpo value {property} tank/vault"));
    let empty = figure("used");
    sandbox.write("data", noise(4 << 20, 1));
    sandbox.run("cenote cp-in data tank/vault");
    assert!((4 << 20..5 << 20).contains(&figure("used")));
    assert_eq!(figure("used"), figure("referenced"));
    sandbox.run("cenote rm tank/vault:/data");
    assert_eq!(figure("used"), empty);
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let sandbox = Sandbox::with_pool();
    sandbox.run("cenote cp-in key tank/plain");
    for command in
        ["list", "get all", "pool status", "pool history", "ls tank/plain", "cp-out tank/plain:/key -"]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        // A process that another test is starting may hold the reading end for a moment.
        crate::support::wait_until("the pipe is closed", || {
            std::io::Write::write(&mut &writer, b"x").is_err()
        });
        let output = sandbox.shell(&format!("cenote {command}")).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(141), &b""[..]), "{command}");
    }
}
