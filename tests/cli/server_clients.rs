//! Commands as a server's clients: from wherever they run, and however they stall or die.

use std::io::Write;
use std::process::{Child, Stdio};

use crate::support::{Sandbox, noise, wait_until};

/// A process that is killed when the test ends, even if it is stopped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Starts a command, and gives it `input` but no end of it.
fn stalled(sandbox: &Sandbox, command: &str, input: &[u8]) -> Running {
    let mut child = sandbox.shell(&format!("exec {command}")).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(input).unwrap();
    Running(child)
}

#[test]
fn commands_reach_the_server_from_other_namespaces_and_homes() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    let printed = sandbox.run(
        "n=0; for from in 'unshare -n' 'unshare -npf' 'env CENOTE_HOME=elsewhere CENOTE_POOL=tank.pool'; do
             echo $((n += 1)) > m/f; $from cenote snapshot tank/vault@$n; $from cenote cp-in key tank/vault:/$n
             cmp key m/$n; $from cenote cp-out tank/vault@$n:/f -
         done; cenote pool replace tank tank.pool new.pool > /dev/null; unshare -n cenote unmount m; ls m",
    );
    assert_eq!(printed, "1\n2\n3\n");
}

#[test]
fn the_owner_and_root_are_served_and_nobody_else() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    sandbox.transcript(
        "
        $ cenote unmount m; cp $(which cenote) .; chown 4000 tank.pool; chmod 666 tank.pool; cenote mount tank/plain m
        $ as 4000 ./cenote --pool tank.pool snapshot tank/plain@owner; cenote snapshot tank/plain@root; ls m/.snapshots
        owner
        root
        $ as 4000 ./cenote --pool tank.pool create tank/own; mkdir own; cenote mount tank/own own; stat -c %u:%g own
        4000:4000
        $ as 4001 ./cenote --pool tank.pool destroy tank/plain@root
        cannot destroy 'tank/plain@root': dataset is busy: the pool is served by another user, and only its owner and root can use that server
        [1]
        ",
    );
}

#[test]
fn clients_that_stall_stop_or_die_hold_nothing_up() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.write("data", noise(12 << 20, 1));
    sandbox.run("cp data m/old; cenote snapshot tank/vault@1; cenote send tank/vault@1 > stream");
    let clients = [
        stalled(&sandbox, "cenote cp-in - tank/vault:/half", &noise(9 << 20, 2)),
        stalled(&sandbox, "cenote receive tank/half", &sandbox.read("stream")[..9 << 20]),
    ];
    let work = |round: u32| {
        sandbox.run(&format!(
            "cp data m/{round}; sync m/{round}; cenote cp-in data tank/vault:/copied; cenote snapshot tank/vault@r{round}
             cenote create tank/{round}; cenote pool scrub tank; cmp data m/copied; test ! -e m/half"
        ))
    };
    work(1);
    clients.iter().for_each(|client| drop(sandbox.run(&format!("kill -STOP {}", client.0.id()))));
    work(2);
    drop(clients);
    work(3);
}

#[test]
fn a_stalled_send_keeps_only_its_own_snapshot() {
    for is_served in [true, false] {
        let Some(sandbox) = Sandbox::with_mount() else { return };
        sandbox.write("data", noise(10 << 20, 1));
        sandbox
            .run("cenote pool set size=96M tank; cenote cp-in data tank/vault; cenote snapshot tank/vault@1");
        sandbox.run(if is_served { "" } else { "cenote unmount m" });
        let mut send =
            Running(sandbox.shell("exec cenote send tank/vault@1").stdout(Stdio::piped()).spawn().unwrap());
        let mut stream = vec![0; 1];
        std::io::Read::read_exact(send.0.stdout.as_mut().unwrap(), &mut stream).unwrap();
        sandbox.run(
            "cenote rm tank/vault:/data; cenote destroy tank/vault@1
             for round in {1..12}; do cenote cp-in data tank/vault:/again; done
             head -c $(cenote get -Hpo value available tank/plain) /dev/urandom | cenote cp-in - tank/plain:/all
             cenote rm tank/plain:/all",
        );
        std::io::Read::read_to_end(send.0.stdout.as_mut().unwrap(), &mut stream).unwrap();
        sandbox.write("stream", stream);
        sandbox.run("cenote receive -o keylocation=key tank/copy < stream; cenote cp-out tank/copy:/data - | cmp - data");
    }
}

#[test]
fn a_wait_for_a_stopped_server_is_told_of_and_can_be_killed() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let server = sandbox.server("tank.pool").unwrap();
    let printed = sandbox.run(&format!(
        "trap 'kill -CONT {server}' EXIT; kill -STOP {server}
         cenote set compression=off tank/plain 2> said & command=$!
         cat m/missing & reader=$!
         until test -s said; do sleep 0.1; done; kill -9 $reader; wait $reader 2> /dev/null || true
         kill -CONT {server}; wait $command; cat said"
    ));
    assert_eq!(printed, format!("waiting for process {server}, the pool's server\n"));
}

#[test]
fn a_stopped_server_is_nothing_to_the_mounts_of_other_pools() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let server = sandbox.server("tank.pool").unwrap();
    sandbox.run("cenote pool create other; cenote create other/dead; mkdir o; cenote mount other/dead o");
    sandbox.kill_server("other.pool");
    let printed = sandbox.run(&format!(
        "trap 'kill -CONT {server}' EXIT; kill -STOP {server}
         cenote unmount other/dead; cenote mount other o; cenote mount -H | grep $PWD/ | cut -f 1
         cenote mount 2>&1 | grep 'process {server},'; cenote unmount o"
    ));
    assert_eq!(printed, format!("tank/vault\nother\nno answer from process {server}, a pool's server\n"));
}

#[test]
fn a_listing_of_mounts_that_waits_keeps_no_server_alive() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let printed = sandbox.run(
        "mkfifo full; exec 3<> full; timeout 0.2 cat /dev/zero >&3 || true
         cenote mount >&3 2>&3 & trap \"kill $!\" EXIT
         sleep 0.3; ls -A | grep -c 'sock$'; cenote unmount m
         timeout 20 sh -c 'while ls -A | grep -q sock$; do sleep 0.05; done'",
    );
    assert_eq!(printed, "1\n");
}

#[test]
fn a_client_whose_server_dies_says_so() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let mut copy = stalled(&sandbox, "cenote cp-in - tank/plain:/half 2> said", &noise(9 << 20, 2));
    sandbox.kill_server("tank.pool");
    drop(copy.0.stdin.take());
    assert_eq!(copy.0.wait().unwrap().code(), Some(1));
    wait_until("the pool can be written", || sandbox.outcome("cenote create tank/after").0 == 0);
    assert!(sandbox.run("cat said; cenote ls tank/plain").contains("server"));
}
