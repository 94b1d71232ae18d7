//! Input at and past each documented limit, under a cap on memory.

use crate::support::Sandbox;

/// Room for the binary and its buffers, and far less than an unchecked input would ask for.
const CAPPED: &str = "ulimit -v 262144; export CENOTE_THREADS=1; repeat() { printf \"%.0s$2\" $(seq $1); }";

#[track_caller]
fn refused(sandbox: &Sandbox, script: &str, limit: &str) {
    let (status, printed) = sandbox.outcome(&format!("{CAPPED}; {script}"));
    let end = &printed[printed.len().saturating_sub(300)..];
    assert!(matches!(status, 1..=3) && printed.contains(limit), "{script}: [{status}] {end}");
}

#[test]
fn names_paths_and_properties_are_taken_at_their_limit_and_refused_past_it() {
    let sandbox = Sandbox::with_pool();
    for (script, most, limit) in [
        ("cenote create tank/$(repeat COUNT n)", 250, "255 bytes"),
        ("cenote snapshot tank@$(repeat COUNT s)", 250, "255 bytes"),
        ("cenote create -p tank$(repeat COUNT /d)", 48, "49 levels"),
        ("cenote cp-in key tank/vault:/$(repeat COUNT f)", 255, "255 bytes"),
        ("cenote mkdir tank/vault:/$(repeat COUNT d)", 255, "255 bytes"),
        ("cenote mkdir -p tank/vault:$(repeat COUNT /d)", 4096, "4096 levels"),
        ("cenote set my:note=$(repeat COUNT v) tank", 8192, "8 KiB"),
    ] {
        let with = |count: u32| script.replace("COUNT", &count.to_string());
        // Far past the limit comes first, while nothing of the name exists.
        refused(&sandbox, &with(60_000), "limit");
        refused(&sandbox, &with(most + 1), limit);
        sandbox.run(&format!("{CAPPED}; {}", with(most)));
    }
    sandbox.run("cenote pool check tank");
}

#[test]
fn key_derivation_costs_and_secrets_are_bounded() {
    let sandbox = Sandbox::with_pool();
    for (options, limit) in [
        ("-o kdfmemory=4097M", "8M to 4G"),
        ("-o kdfmemory=15E", "8M to 4G"),
        ("-o kdfmemory=7M", "8M to 4G"),
        ("-o kdfpasses=65", "1 to 64"),
        ("-o kdfmemory=4G", "memory"),
        ("-o keyformat=raw -o keylocation=/dev/zero", "8 MiB"),
    ] {
        refused(
            &sandbox,
            &format!("echo long enough | cenote create -o encryption=on {options} tank/new"),
            limit,
        );
    }
    refused(&sandbox, "yes | tr -d '\\n' | cenote create $ENCRYPTED tank/new; exit ${PIPESTATUS[2]}", "512");
    refused(&sandbox, "cenote ls --key-file /dev/zero tank/vault:/", "8 MiB");
    refused(&sandbox, "cenote list tank/new", "does not exist");
}

#[test]
fn the_longest_symlink_that_the_host_allows_is_kept() {
    Sandbox::with_pool().run(&format!(
        "{CAPPED}
         ln -s $(repeat 4095 t) link
         cenote cp-in link tank/vault
         cenote cp-out tank/vault:/link returned
         test $(readlink returned) = $(readlink link)"
    ));
}
