//! Running this binary as a user would, and measuring the process.
//!
//! Linux starts a child's peak resident size at its parent's. So a benchmark that reports
//! peaks leaves all work on pools to children, and stays smaller than any of them.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Instant;

use super::measure::{self, Sample, check_interrupt};
use super::scratch::Scratch;

/// The name of every pool that a benchmark makes.
pub const POOL: &str = "bench";

/// A pool file, and what a command needs to work on it.
#[derive(Clone)]
pub struct Target {
    pub file: PathBuf,
    threads: Option<usize>,
}

/// One command, most often against a [`Target`].
pub struct Invocation(Command);

impl Target {
    /// Where [`Self::link`] puts the cache.
    pub const CACHE: &str = "cache";

    pub fn create_empty(scratch: &Scratch, name: &str, threads: Option<usize>) -> io::Result<Self> {
        let file = scratch.join(&format!("{name}.pool"));
        cenote_store::Pool::create(&file, &POOL.parse()?, &Default::default(), None)?;
        Ok(Self { file, threads })
    }

    /// Makes a pool with one encrypted dataset. Its key is raw, so that no KDF hides in the figures.
    pub fn create(scratch: &Scratch, name: &str, dataset: &str, threads: Option<usize>) -> io::Result<Self> {
        let target = Self::create_empty(scratch, name, threads)?;
        target.create_encrypted(dataset).map(|()| target)
    }

    pub fn create_encrypted(&self, dataset: &str) -> io::Result<()> {
        write_key(&self.key_file())?;
        let mut location = OsString::from("keylocation=");
        location.push(self.key_file());
        let create = self.command(["create", "-o", "encryption=on", "-o", "keyformat=raw", "-o"]);
        create.arg(location).arg(dataset).run().map(drop)
    }

    /// Runs `pool create` or `pool import` for a bucket at `endpoint`, with the link and the cache in `home`.
    pub fn link(
        home: &Scratch,
        endpoint: &str,
        arguments: &[&str],
        threads: Option<usize>,
    ) -> io::Result<(Self, Sample)> {
        let (mut command, mut cache) = (cenote(&home.join("home")), OsString::from("-ocachedir="));
        cache.push(home.join(Self::CACHE));
        command.env("AWS_ENDPOINT_URL_S3", endpoint).arg("pool").args(arguments).arg(cache);
        let sample = Invocation::of(command).run()?;
        let link = home.join("home/buckets").read_dir()?.next().ok_or(io::ErrorKind::NotFound)??;
        Ok((Self { file: link.path(), threads }, sample))
    }

    pub fn key_file(&self) -> PathBuf {
        self.file.with_extension("key")
    }

    pub fn command(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Invocation {
        // A server's log then goes with the pool.
        let mut command = cenote(&self.file.with_extension("home"));
        command.arg("--pool").arg(&self.file);
        command.args(self.threads.map(|threads| format!("--threads={threads}"))).args(arguments);
        Invocation::of(command)
    }
}

fn cenote(home: &Path) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap_or_else(|_| "cenote".into()));
    command.env("CENOTE_HOME", home).env_remove("CENOTE_POOL").arg("-q");
    command
}

impl Invocation {
    pub fn of(mut command: Command) -> Self {
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        Self(command)
    }
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.0.arg(argument);
        self
    }

    pub fn stdin(mut self, input: impl Into<Stdio>) -> Self {
        self.0.stdin(input);
        self
    }

    /// Runs it with its output going to a new file.
    pub fn run_into(mut self, path: &Path) -> io::Result<Sample> {
        self.0.stdout(File::create(path)?);
        let sample = self.run()?;
        Ok(Sample { output_bytes: Some(path.metadata()?.len()), ..sample })
    }

    pub fn spawn(mut self) -> io::Result<Child> {
        self.0.spawn()
    }

    pub fn output(mut self) -> io::Result<String> {
        measure::output(self.0.stdout(Stdio::piped()))
    }

    pub fn run(mut self) -> io::Result<Sample> {
        check_interrupt()?;
        let start = Instant::now();
        let mut child = self.0.spawn()?;
        let mut complaint = Vec::new();
        let read = child.stderr.take().map(|mut stderr| stderr.read_to_end(&mut complaint));
        let (status, usage) = reap(child)?;
        let seconds = start.elapsed().as_secs_f64();
        read.transpose()?;
        check_interrupt()?;
        if !status.success() {
            let complaint = String::from_utf8_lossy(&complaint);
            return Err(io::Error::other(format!("a step failed ({status}): {}", complaint.trim_end())));
        }
        let peak_resident_bytes = usage.ru_maxrss as u64 * 1024;
        Ok(Sample {
            seconds,
            cpu_seconds: measure::cpu_seconds(&usage),
            peak_resident_bytes,
            output_bytes: None,
        })
    }
}

#[allow(unsafe_code, reason = "wait4 has no safe wrapper")]
fn reap(child: Child) -> io::Result<(ExitStatus, libc::rusage)> {
    let (mut status, mut usage) = (0, MaybeUninit::zeroed());
    // SAFETY: both pointers are to whole values of the types that `wait4` writes.
    while unsafe { libc::wait4(child.id().cast_signed(), &raw mut status, 0, usage.as_mut_ptr()) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    // SAFETY: `rusage` is a struct of integers, and was zeroed.
    Ok((ExitStatus::from_raw(status), unsafe { usage.assume_init() }))
}

/// Makes a raw key file that only its owner can read.
pub fn write_key(path: &std::path::Path) -> std::io::Result<()> {
    use std::io::Write;
    use std::os::unix::fs::OpenOptionsExt;
    let mut file = std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    file.write_all(&std::array::from_fn::<u8, 32, _>(|_| fastrand::u8(..)))
}
