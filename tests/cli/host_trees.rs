//! Host files that are hard to copy: leased ones, and very deep trees.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::thread;

use rustix::fs::{Mode, OFlags, mkdirat, openat};

use crate::support::{Sandbox, wait_until};

#[expect(unsafe_code, reason = "no crate in use wraps leases")]
fn fcntl(file: &File, command: i32, argument: i32) -> i32 {
    // SAFETY: the commands that this file gives take an integer, and no memory.
    let result = unsafe { libc::fcntl(file.as_raw_fd(), command, argument) };
    assert!(result >= 0, "{}", std::io::Error::last_os_error());
    result
}

#[test]
fn a_leased_source_or_key_file_opens_once_its_holder_gives_way() {
    // The kernel asks for a lease back with SIGIO, which would otherwise end this process.
    signal_hook::flag::register(libc::SIGIO, Default::default()).unwrap();
    let sandbox = Sandbox::with_pool();
    sandbox.write("source", "contents");
    for name in ["source", "key"] {
        let file = File::open(sandbox.path(name)).unwrap();
        thread::scope(|scope| {
            fcntl(&file, libc::F_SETLEASE, libc::F_WRLCK);
            scope.spawn(|| {
                wait_until("the lease is asked for", || fcntl(&file, libc::F_GETLEASE, 0) != libc::F_WRLCK);
                fcntl(&file, libc::F_SETLEASE, libc::F_UNLCK);
            });
            assert_eq!(
                sandbox.run("cenote cp-in source tank/vault; cenote cp-out tank/vault:/source -"),
                "contents"
            );
        });
    }
}

/// Makes `top`, and `levels` directories of one name beneath it. Returns the deepest.
fn nest(sandbox: &Sandbox, top: &str, name: &str, levels: usize) -> File {
    let names = [top].into_iter().chain(std::iter::repeat_n(name, levels));
    names.fold(File::open(sandbox.path("")).unwrap(), |parent, name| {
        mkdirat(&parent, name, Mode::RWXU).unwrap();
        openat(&parent, name, OFlags::CLOEXEC, Mode::empty()).unwrap().into()
    })
}

#[test]
fn long_paths_take_little_memory_and_keep_their_hard_links() {
    let sandbox = Sandbox::with_pool();
    let deepest = nest(&sandbox, "tree", &"n".repeat(255), 900);
    openat(&deepest, "a", OFlags::CREATE | OFlags::CLOEXEC, Mode::RWXU).unwrap();
    rustix::fs::linkat(&deepest, "a", &deepest, "b", rustix::fs::AtFlags::empty()).unwrap();
    let printed = sandbox.run(
        "(ulimit -v 262144; export CENOTE_THREADS=1; cenote cp-in -r tree tank/plain; cenote cp-out -r tank/plain:/tree out)
         find out -type f -printf '%n'; rm -r tree out",
    );
    assert_eq!(printed, "22");
}

#[test]
fn ten_thousand_levels_are_handled_or_refused_in_little_time() {
    let sandbox = Sandbox::with_pool();
    nest(&sandbox, "tree", "d", 2499);
    // Only moves can make a tree deeper than a path may be.
    sandbox.run(
        "cenote snapshot tank/plain@empty; deep=$(printf '/d%.0s' $(seq 2499))
         for top in 4 3 2 1; do cenote cp-in -r tree tank/plain:/$top; done; rm -r tree
         for top in 2 3 4; do cenote mv tank/plain:/$((top - 1)) tank/plain:/$top$deep; done",
    );
    // A walk from the root for each path would take several times this much of the processor.
    let limited = |script| sandbox.outcome(&format!("ulimit -t 20; {script}"));
    assert_eq!(limited("cenote diff tank/plain@empty | grep -c ^+"), (0, "10000\n".into()));
    for script in [
        "cenote cp-out -r tank/plain:/4 out",
        "cenote ls -lR tank/plain > /dev/null",
        "cenote cp-in -r out tank/vault",
    ] {
        let (status, printed) = limited(script);
        assert!(status == 1 && printed.ends_with("over the limit of 4096 levels\n"), "{script}: [{status}]");
    }
    assert_eq!(limited("rm -r out; cenote rm -r tank/plain:/4 && cenote ls tank/plain"), (0, String::new()));
}
