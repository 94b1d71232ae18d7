//! Exit status 0 means that what a command wrote to the host has arrived.

use crate::support::Sandbox;

/// With `tank/vault@1`, a directory `faulty`, and a script `./failing` under which closing a file there fails.
fn with_faulty_directory() -> Sandbox {
    let sandbox = Sandbox::with_pool();
    sandbox.write("shim.c", include_str!("failing_close.c"));
    sandbox.write("failing", "#!/bin/sh\nLD_PRELOAD=$PWD/shim.so exec cenote \"$@\"\n");
    sandbox.run(
        "cc -shared -fPIC -o shim.so shim.c; chmod +x failing; mkdir faulty
         cenote cp-in key tank/vault; cenote snapshot tank/vault@1",
    );
    sandbox
}

#[track_caller]
fn assert_no_space(sandbox: &Sandbox, script: &str) {
    let (status, printed) = sandbox.outcome(script);
    assert!(
        status == 1 && printed.matches("no space left on device").count() == 1,
        "{script}: [{status}] {printed}"
    );
}

#[test]
fn every_command_notices_that_its_standard_output_was_lost() {
    let sandbox = with_faulty_directory();
    for command in [
        "send tank/vault@1",
        "send -nv tank/vault@1",
        "cp-out tank/vault:/key -",
        "backup-key tank/vault -",
        "add-key --recovery tank/vault",
        "list",
        "get -j all tank",
        "ls tank/vault",
        "pool status",
        "completions bash",
        "man",
        "--version",
        "send --help",
    ] {
        assert_no_space(&sandbox, &format!("./failing {command} > faulty/out"));
        assert_no_space(&sandbox, &format!("cenote {command} > /dev/full"));
    }
    assert_eq!(sandbox.number("cenote list-keys -H tank/vault | wc -l"), 1);
}

#[test]
fn a_file_whose_close_fails_replaces_nothing() {
    let sandbox = with_faulty_directory();
    sandbox.run("mkdir faulty/pools; echo old | tee faulty/key faulty/cenote-version.1");
    for script in [
        "./failing cp-out tank/vault:/key faulty",
        "./failing man --dir faulty version",
        "./failing backup-key tank/vault faulty/slots",
        "CENOTE_HOME=faulty ./failing pool import tank.pool",
    ] {
        assert_no_space(&sandbox, script);
        assert_eq!(
            sandbox.run("find faulty -type f | sort | xargs grep -c ^old$"),
            "faulty/cenote-version.1:1\nfaulty/key:1\n"
        );
    }
}

#[test]
fn h_is_not_help_where_zfs_gives_it_another_meaning() {
    let sandbox = Sandbox::with_pool();
    sandbox.run("cenote snapshot tank@1");
    for (command, expected, cause) in [
        ("send -h", 2, "required"),
        ("receive -h tank/new", 1, "the stream is empty"),
        ("diff -h tank@1", 0, ""),
    ] {
        let (status, printed) = sandbox.outcome(&format!("cenote {command} > out"));
        assert!(status == expected && printed.contains(cause), "{command}: [{status}] {printed}");
        assert_eq!(sandbox.read("out"), b"");
    }
    for command in ["send", "receive", "diff"] {
        assert!(sandbox.run(&format!("cenote {command} --help")).contains("Examples:"));
    }
}
