//! How lost writes are reported, and what `pool status` advises after a scrub.

use std::process::Stdio;

use crate::support::{Sandbox, noise, wait_until};

/// Flips a bit of the first place where a file holds `mark`.
fn flip(sandbox: &Sandbox, file: &str, mark: &[u8]) {
    let mut bytes = sandbox.read(file);
    let at = bytes.windows(mark.len()).position(|window| window == mark).unwrap();
    bytes[at] ^= 1;
    sandbox.write(file, bytes);
}

#[test]
fn a_damaged_log_is_reported_until_the_pool_is_cleared() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.run("cenote unmount m");
    let mut server =
        sandbox.shell("exec cenote mount --foreground tank/plain m").stderr(Stdio::null()).spawn().unwrap();
    wait_until("it is mounted", || sandbox.outcome("mountpoint m").0 == 0);
    let outcome = sandbox.outcome("for i in 1 2 3; do echo MARK$i > m/f$i; sync m/f$i; done");
    server.kill().and_then(|()| server.wait()).unwrap();
    assert_eq!(outcome.0, 0, "{}", outcome.1);
    sandbox.run("cenote unmount m");
    flip(&sandbox, "tank.pool", b"MARK2");
    sandbox.transcript(
        r#"
        $ cenote pool scrub tank > /dev/null
        damaged beyond repair: the intent log of 'tank/plain'; the writes before the damage are kept, and the next mount or write drops the rest
        [4]
        $ cenote pool status -x | grep -A2 -E 'errors:'; cenote pool list -Ho health
        errors: writes that had been accepted were lost
        action: Check the files or write them again, and then run 'cenote pool clear'.
                tank/plain (unknown files): damaged intent log
        DEGRADED
        $ cenote pool status -j | grep cause | tr -s ' '
         "cause": "damaged intent log",
        $ cenote snapshot tank/vault@a; cenote snapshot -r tank@b; cenote cp-out tank/plain@b:/f1 -
        warning: 'tank/plain' has lost writes, which the snapshot lacks; 'cenote pool status tank' lists them
        MARK1
        $ cenote pool clear tank; cenote pool status -x; cenote snapshot -r tank@c
        all pools are healthy
        "#,
    );
}

#[test]
fn status_does_not_ask_for_a_scrub_straight_after_one() {
    let (sandbox, contents) = (Sandbox::new(), noise(100_000, 1));
    sandbox.write("file", &contents);
    sandbox.run("cenote pool create tank mirror a b; cenote cp-in file tank");
    flip(&sandbox, "a", &contents[..32]);
    flip(&sandbox, "b", &contents[..32]);
    assert!(sandbox.outcome("cenote cp-out tank:/file got; cenote pool status").1.contains("pool scrub"));
    let status = sandbox.outcome("cenote pool scrub tank &> /dev/null; cenote pool status").1;
    assert!(status.contains("pool clear tank") && !status.contains("pool scrub"), "{status}");
}

#[test]
fn a_write_into_a_damaged_record_is_listed_as_lost() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let (sandbox, contents) = (sandbox.left_damaged(), noise(300_000, 1));
    sandbox.write("file", &contents);
    sandbox.run("cenote unmount m; cenote cp-in file tank/plain");
    flip(&sandbox, "tank.pool", &contents[200_000..][..32]);
    sandbox.run(
        "cenote mount tank/plain m; dd if=/dev/zero of=m/file bs=4K seek=40 count=1 conv=notrunc || true",
    );
    assert_eq!(sandbox.outcome("cenote unmount m").0, 1);
    let status = sandbox.outcome("cenote pool status").1;
    assert!(status.contains("tank/plain:/file: ") && status.contains("were lost"), "{status}");
}
