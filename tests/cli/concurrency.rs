//! Several commands on one pool, and commands that are cut short.

use std::io::{Read, Write};
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Sandbox, noise, wait_until};

/// Far more than a pipe holds.
const FED_BYTES: usize = 8 << 20;

/// A `cp-in` over `tank/vault:/f` that has the write lock, and waits for the rest of its input.
fn stalled_copy() -> (Sandbox, Child) {
    let sandbox = Sandbox::with_pool();
    sandbox.run("echo old | cenote cp-in - tank/vault:/f");
    let mut copy = sandbox.shell("exec cenote cp-in - tank/vault:/f").stdin(Stdio::piped()).spawn().unwrap();
    copy.stdin.as_mut().unwrap().write_all(&noise(FED_BYTES, 1)).unwrap();
    (sandbox, copy)
}

fn assert_untouched(sandbox: &Sandbox) {
    sandbox.transcript(
        "
        $ cenote cp-out tank/vault:/f - && cenote ls tank/vault
        old
        f
        $ cenote list -Ho used tank/vault
        8K
        ",
    );
}

#[test]
fn readers_do_not_wait_for_a_writer_and_writers_queue() {
    let (sandbox, mut copy) = stalled_copy();
    let mut queued = sandbox.shell("cenote mkdir tank/vault:/queued").spawn().unwrap();
    assert_untouched(&sandbox);
    assert!(queued.try_wait().unwrap().is_none());
    // Waiting closes its standard input.
    assert!(copy.wait().unwrap().success() && queued.wait().unwrap().success());
    assert_eq!(sandbox.run("cenote cp-out tank/vault:/f out; cenote ls tank/vault"), "f\nqueued\n");
    assert!(sandbox.read("out") == noise(FED_BYTES, 1));
}

#[test]
fn a_killed_writer_leaves_no_lock() {
    let (sandbox, mut copy) = stalled_copy();
    copy.kill().and_then(|()| copy.wait()).unwrap();
    sandbox.run("cenote mkdir tank/plain:/after");
    assert_untouched(&sandbox);
}

#[test]
fn an_interrupted_copy_leaves_the_old_file() {
    // Ctrl-C usually kills whatever feeds the pipe too, and that looks like the end of the data.
    for (signal, closes_pipe) in [(Signal::INT, true), (Signal::INT, false), (Signal::TERM, false)] {
        let (sandbox, mut copy) = stalled_copy();
        kill_process(Pid::from_child(&copy), signal).unwrap();
        copy.stdin.take_if(|_| closes_pipe);
        wait_until("it exits", || copy.try_wait().unwrap().is_some());
        assert_eq!(copy.wait().unwrap().code(), Some(130));
        assert_untouched(&sandbox);
    }
}

#[test]
fn an_interrupted_copy_out_leaves_whole_files_and_nothing_else() {
    let (sandbox, data) = (Sandbox::with_pool(), noise(FED_BYTES, 1));
    sandbox.write("f", &data);
    sandbox.run("cenote cp-in f tank/vault; mkdir out; echo old > out/f");
    // It replaces one file over and over, so that a copy is under way whenever the signal comes.
    let mut copy =
        sandbox.shell("exec cenote cp-out $(printf 'tank/vault:/f %.0s' {1..9999}) out").spawn().unwrap();
    wait_until("the file is replaced", || sandbox.read("out/f") != b"old\n");
    kill_process(Pid::from_child(&copy), Signal::INT).unwrap();
    assert_eq!(copy.wait().unwrap().code(), Some(130));
    assert!(sandbox.read("out/f") == data);
    assert_eq!(sandbox.run("ls -A out"), "f\n");
}

#[test]
fn an_interrupt_ends_a_copy_out_to_a_pipe_that_nobody_reads() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("f", noise(FED_BYTES, 1));
    sandbox.run("cenote cp-in f tank/vault");
    let mut copy =
        sandbox.shell("exec cenote cp-out tank/vault:/f -").stdout(Stdio::piped()).spawn().unwrap();
    copy.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    kill_process(Pid::from_child(&copy), Signal::INT).unwrap();
    wait_until("it exits", || copy.try_wait().unwrap().is_some());
    assert_eq!(copy.wait().unwrap().code(), Some(130));
}

#[test]
fn a_scrub_beside_a_writer_sees_no_damage_and_undoes_no_write() {
    let sandbox = Sandbox::with_pool();
    (0..2).for_each(|seed| sandbox.write(format!("{seed}"), noise(FED_BYTES / 4, seed)));
    let rounds = "for n in {1..12}; do
        cenote cp-in $((n % 2)) tank/vault:/f; cenote snapshot tank/vault@$n; cenote destroy tank/vault@$n
    done";
    let mut writer = sandbox.shell(&format!("set -e; {rounds}")).spawn().unwrap();
    wait_until("the writer is done", || {
        let printed = sandbox.run("cenote pool scrub --decrypt tank");
        assert!(printed.ends_with("repaired 0B, no errors\n"), "{printed}");
        writer.try_wait().unwrap().is_some()
    });
    assert!(writer.wait().unwrap().success());
    sandbox.run("cenote cp-out tank/vault:/f - | cmp - 0");
}

#[test]
fn one_pool_can_be_both_ends_of_a_pipe() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("data", noise(FED_BYTES, 1));
    sandbox.transcript(
        "
        $ cenote cp-in data tank/plain
        $ cenote cp-out tank/plain:/data - | cenote cp-in - tank/vault:/data
        $ (cenote snapshot tank/vault@s; cenote cp-out tank/vault@s:/data -) | cenote cp-in - tank/vault:/again
        $ cenote cp-out tank/vault:/again - | cmp - data
        ",
    );
}

#[test]
fn a_reader_keeps_its_view_while_the_file_is_replaced() {
    let sandbox = Sandbox::with_pool();
    let original = noise(FED_BYTES, 1);
    sandbox.write("first", &original);
    sandbox.write("second", noise(FED_BYTES, 2));
    sandbox.run("cenote cp-in first tank/vault:/f");
    let mut reader =
        sandbox.shell("cenote --threads 1 cp-out tank/vault:/f -").stdout(Stdio::piped()).spawn().unwrap();
    let (mut pipe, mut received) = (reader.stdout.take().unwrap(), vec![0]);
    pipe.read_exact(&mut received).unwrap();
    sandbox.run("for round in 1 2 3 4 5; do cenote cp-in second tank/vault:/f; done");
    pipe.read_to_end(&mut received).unwrap();
    assert!(reader.wait().unwrap().success() && received == original);
}

#[test]
fn simultaneous_writers_lose_nothing() {
    Sandbox::with_pool().transcript(
        "
        $ for n in {1..8}; do (cenote create tank/d$n && echo $n | cenote cp-in - tank/vault:/$n) & done; wait
        $ cenote cp-out tank/vault:/{1..8} - | xargs && cenote list -Ho name tank/d{1..8} | wc -l
        1 2 3 4 5 6 7 8
        8
        ",
    );
}
