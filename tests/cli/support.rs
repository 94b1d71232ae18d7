//! A directory with its own registry, and ways to run the binary in it.

use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use cenote_store::{MountPoint, Pool, Progress, ScrubOptions};
use rustix::mount::{MountPropagationFlags, mount_change};
use tempfile::TempDir;

use crate::skip::{requires, skip};

const BINARY: &str = env!("CARGO_BIN_EXE_cenote");

/// Only there so that a hang ends as a failure.
const PATIENCE: Duration = Duration::from_secs(120);

/// Encryption with the cheapest key derivation. Scripts have it as `$ENCRYPTED`.
const ENCRYPTED: &str = "-o encryption=on -o kdfmemory=8M -o kdfpasses=1";

/// Runs a program as another user. Scripts have it as `as USER PROGRAM...`, and the user's group has the same number.
const AS_USER: &str = "() { local id=$1; shift; setpriv --reuid $id --regid $id --clear-groups \"$@\"; }";

pub struct Sandbox {
    root: PathBuf,
    ends_sound: bool,
    _directory: TempDir,
}

impl Sandbox {
    pub fn new() -> Self {
        isolate_mounts();
        let directory = TempDir::new().unwrap();
        Self { root: directory.path().canonicalize().unwrap(), ends_sound: true, _directory: directory }
    }

    /// With the pool `tank` in `tank.pool`, holding `tank/plain`, and `tank/vault` whose raw key is in `key`.
    pub fn with_pool() -> Self {
        let sandbox = Self::new();
        sandbox.write("key", noise(32, 0));
        sandbox.run(
            "cenote pool create tank
             cenote create tank/plain
             cenote create -o encryption=on -o keyformat=raw -o keylocation=key tank/vault",
        );
        sandbox
    }

    /// As [`Self::with_pool`], with `tank/vault` mounted on `m`. Where FUSE is unavailable, it skips the test.
    pub fn with_mount() -> Option<Self> {
        let sandbox = Self::with_pool();
        match sandbox.outcome("mkdir m; cenote mount tank/vault m") {
            (0, _) => Some(sandbox),
            (_, cause) if cause.contains("FUSE is not available") => {
                skip(format!("FUSE: {cause}"));
                None
            }
            (_, cause) => panic!("{cause}"),
        }
    }

    /// As [`Self::with_mount`], for a test that acts as other users, or makes namespaces, devices or mounts of its own.
    pub fn with_mount_as_root() -> Option<Self> {
        let sandbox = Self::with_mount()?;
        // A new namespace holds the other tests' mounts for a moment, so this is tried only once.
        static PROBE: OnceLock<(i32, String)> = OnceLock::new();
        let probe = || sandbox.outcome("test $EUID = 0 && unshare -mn true && losetup -f > /dev/null");
        let (status, cause) = PROBE.get_or_init(probe).clone();
        sandbox.run("chmod 755 .");
        requires(status == 0, format!("root, with namespaces and loop devices: {cause}")).then_some(sandbox)
    }

    /// The id of the process that serves the pool in `file`.
    pub fn server(&self, file: &str) -> Option<u32> {
        Pool::open(self.path(file)).unwrap().server_process().unwrap()
    }

    /// Kills that process, and waits until it has gone.
    pub fn kill_server(&self, file: &str) {
        self.run(&format!("kill -9 {}", self.server(file).unwrap()));
        wait_until("the server has died", || self.server(file).is_none());
    }

    /// For a test that leaves a pool damaged on purpose.
    pub fn left_damaged(mut self) -> Self {
        self.ends_sound = false;
        self
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.join(name)
    }

    /// A new file is private, as a key file should be.
    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
        let file =
            fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(self.path(name));
        file.unwrap().write_all(contents.as_ref()).unwrap();
    }

    pub fn read(&self, name: impl AsRef<Path>) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// A bash script, with `cenote` on its path and nothing on its standard input.
    pub fn shell(&self, script: &str) -> Command {
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path =
            Path::new(BINARY).parent().map(PathBuf::from).into_iter().chain(env::split_paths(&inherited));
        let mut command = Command::new("bash");
        command
            .args(["-o", "pipefail", "-c", script])
            .current_dir(&self.root)
            .stdin(Stdio::null())
            .env_clear();
        command.env("PATH", env::join_paths(path).unwrap()).env("CENOTE_HOME", self.path("home"));
        command.env("CENOTE_KEYRING", "session").env("BASH_FUNC_as%%", AS_USER);
        command.envs([("TZ", "UTC"), ("LC_ALL", "C"), ("TERM", "xterm"), ("ENCRYPTED", ENCRYPTED)]);
        command
    }

    /// A script's exit status, and all that it printed, with the sandbox's path as `$PWD`.
    pub fn outcome(&self, script: &str) -> (i32, String) {
        let output = self.shell(&format!("exec 2>&1\n{script}")).output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout).replace(self.root.to_str().unwrap(), "$PWD");
        (output.status.code().expect("no signal ended the script"), printed)
    }

    /// Runs a script whose every line must succeed, and returns what it printed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let (status, printed) = self.outcome(&format!("set -e\n{script}"));
        assert_eq!(status, 0, "{script}\n{printed}");
        printed
    }

    /// Runs a script that prints one number.
    #[track_caller]
    pub fn number(&self, script: &str) -> u64 {
        self.run(script).trim().parse().unwrap()
    }

    /// Replays a session. A line that starts with `$ ` is a command; the lines up to the
    /// next are exactly what it prints, and then its exit status as `[N]` unless that is 0.
    #[track_caller]
    pub fn transcript(&self, session: &str) {
        let indent = session.lines().find_map(|line| line.find("$ ")).expect("the session has a command");
        let mut lines =
            session.trim_end().lines().skip(1).map(|line| line.get(indent..).unwrap_or_default()).peekable();
        let mut differences = String::new();
        while let Some(line) = lines.next() {
            let command = line.strip_prefix("$ ").expect("the session starts with a command");
            let expected = std::iter::from_fn(|| lines.next_if(|line| !line.starts_with("$ ")));
            let expected: String = expected.flat_map(|line| [line, "\n"]).collect();
            let (status, mut actual) = self.outcome(command);
            if status != 0 {
                actual += &format!("[{status}]\n");
            }
            if actual != expected {
                differences += &format!("\n$ {command}\n--- expected\n{expected}--- actual\n{actual}");
            }
        }
        assert!(differences.is_empty(), "{differences}");
    }
}

/// Every test ends with a check and a scrub of the pools that it leaves.
impl Drop for Sandbox {
    fn drop(&mut self) {
        let mut points = MountPoint::all().unwrap();
        points.sort_by(|one, other| other.directory.cmp(&one.directory));
        for point in points.iter().filter(|point| point.directory.starts_with(&self.root)) {
            let outcome = self.outcome(&format!("cenote unmount '{}'", point.directory.display()));
            assert!(outcome.0 == 0 || thread::panicking(), "{}", outcome.1);
        }
        let files = fs::read_dir(&self.root).unwrap().map(|entry| entry.unwrap().path());
        let files = files.filter(|file| file.extension().is_some_and(|extension| extension == "pool"));
        for pool in files.flat_map(Pool::open) {
            for share in pool.shares().unwrap_or_default() {
                let outcome = pool.unshare(&share.name);
                assert!(outcome.is_ok() || thread::panicking(), "{outcome:?}");
            }
            if thread::panicking() || !self.ends_sound {
                continue;
            }
            let check = pool.check().unwrap();
            assert!(check.is_clean(), "{check:#?}");
            let mut options = ScrubOptions::default();
            options.decrypt = true;
            let scrub = pool.scrub(&options, &Progress::default()).unwrap();
            assert!(!scrub.has_damage(), "{scrub:#?}");
        }
    }
}

/// Gives this test, and the scripts that it starts, a mount namespace of their own. False unless it is root's.
/// A namespace that one test made would otherwise hold copies of the others' mounts, and keep those from ending.
#[expect(unsafe_code, reason = "no crate in use wraps this call safely")]
pub fn isolate_mounts() -> bool {
    thread_local! {
        static IS_ISOLATED: bool = {
            // SAFETY: it takes no memory, and leaves the table of descriptors shared.
            let is_new = unsafe { libc::unshare(libc::CLONE_NEWNS) } == 0;
            if is_new {
                mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
                MountPoint::all().unwrap().iter().rev().for_each(|point| drop(point.detach(true)));
            }
            is_new
        };
    }
    IS_ISOLATED.with(|is_isolated| *is_isolated)
}

/// Bytes that do not compress, and are the same for the same seed.
pub fn noise(length: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn contains(haystack: &[u8], needle: &[u8]) -> bool {
    haystack.windows(needle.len()).any(|window| window == needle)
}

/// Waits for something that another process is bound to bring about.
#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Gives this test a session keyring of its own, unless the kernel has none to give.
#[expect(unsafe_code, reason = "no crate in use wraps this call")]
pub fn join_private_keyring() -> bool {
    // SAFETY: it takes no memory, and changes only this thread's keyring, which its children inherit.
    let is_joined =
        unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0usize) } >= 0;
    requires(is_joined, format!("the kernel keyring: {}", io::Error::last_os_error()))
}
