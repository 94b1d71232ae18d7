//! Mounts for benchmarks: each served by a child, whose CPU time counts, and unmounted however they end.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::Duration;

use cenote_store::MountPoint;

use super::child::{Invocation, POOL, Target, write_key};
use super::measure::{self, Sample, check_interrupt};
use super::scratch::Scratch;
use super::{Common, DATASETS};

pub struct Mounted {
    pub directory: PathBuf,
    target: Target,
    server: Child,
}

impl Mounted {
    /// `secret` answers the prompt, if there is one.
    pub fn new(target: &Target, dataset: &str, directory: PathBuf, secret: &str) -> io::Result<Self> {
        std::fs::create_dir_all(&directory)?;
        let mut server = target
            .command(["mount", "--foreground", dataset])
            .arg(&directory)
            .stdin(Stdio::piped())
            .spawn()?;
        // One that needs no secret may not read it.
        let _ = server.stdin.take().map(|mut stdin| writeln!(stdin, "{secret}"));
        while !MountPoint::all()?.iter().any(|point| point.directory == directory) {
            if server.try_wait()?.is_some() {
                let mut complaint = String::new();
                server.stderr.take().map(|mut stderr| stderr.read_to_string(&mut complaint)).transpose()?;
                check_interrupt()?;
                return Err(io::Error::other(complaint.trim_end()));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        // This returns once the server is answering.
        let mounted = Self { directory, target: target.clone(), server };
        mounted.settle().map(|()| mounted)
    }

    fn cpu_seconds(&self) -> io::Result<f64> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.server.id()))?;
        let user_and_system = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(2);
        Ok(user_and_system.flat_map(str::parse::<f64>).sum::<f64>()
            / rustix::param::clock_ticks_per_second() as f64)
    }

    /// Times `work`, and counts the server's CPU time in.
    pub fn time(&self, work: impl FnOnce() -> io::Result<()>) -> io::Result<Sample> {
        let (before, sample) = (self.cpu_seconds()?, measure::time(work)?);
        Ok(Sample { cpu_seconds: sample.cpu_seconds + self.cpu_seconds()? - before, ..sample })
    }

    /// Has the server finish its background work, as it does to tell the free space.
    pub fn settle(&self) -> io::Result<()> {
        Ok(rustix::fs::statvfs(&self.directory).map(drop)?)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = self
            .target
            .command(["unmount"])
            .arg(&self.directory)
            .spawn()
            .and_then(|mut unmount| unmount.wait());
        let _ = self.server.wait();
    }
}

/// A directory on the host, and a pool beside it with a dataset for each of [`DATASETS`].
pub struct Site {
    pub home: Scratch,
    pub target: Target,
}

/// Where one arm of a comparison works.
pub enum Place {
    Host(PathBuf),
    Mount(Mounted),
}

/// An arm: `None` for the host, else a dataset's name and `encryption`.
pub type Arm = Option<(&'static str, &'static str)>;

pub fn arms() -> Vec<Arm> {
    [None].into_iter().chain(DATASETS.map(Some)).collect()
}

pub fn label(arm: Arm) -> &'static str {
    arm.map_or("(host)", |(_, encryption)| encryption)
}

impl Site {
    /// Keys are raw, so that no KDF hides in the figures.
    pub fn new(common: &Common, bytes: u64, recordsize: &str) -> io::Result<Self> {
        let home = Scratch::new(&common.dir, bytes)?;
        let site = Self { target: Target::create_empty(&home, POOL, common.threads)?, home };
        write_key(&site.target.key_file())?;
        for (name, encryption) in DATASETS {
            let create = site.target.command([
                "create",
                "-o",
                &format!("recordsize={recordsize}"),
                &format!("{POOL}/{name}"),
            ]);
            site.encrypt(create, encryption).run()?;
        }
        Ok(site)
    }

    /// Adds the options that choose `encryption`, and the site's key.
    pub fn encrypt(&self, command: Invocation, encryption: &str) -> Invocation {
        if encryption == "off" {
            return command;
        }
        let mut location = std::ffi::OsString::from("-okeylocation=");
        location.push(self.target.key_file());
        command.arg(format!("-oencryption={encryption}")).arg("-okeyformat=raw").arg(location)
    }

    pub fn open(&self, arm: Arm) -> io::Result<Place> {
        match arm {
            None => {
                std::fs::create_dir_all(self.home.join("host")).map(|()| Place::Host(self.home.join("host")))
            }
            Some((name, _)) => {
                Mounted::new(&self.target, &format!("{POOL}/{name}"), self.home.join(name), "")
                    .map(Place::Mount)
            }
        }
    }
}

impl Place {
    pub fn directory(&self) -> &Path {
        match self {
            Self::Host(directory) => directory,
            Self::Mount(mounted) => &mounted.directory,
        }
    }

    pub fn time(&self, work: impl FnOnce() -> io::Result<()>) -> io::Result<Sample> {
        match self {
            Self::Host(_) => measure::time(work),
            Self::Mount(mounted) => mounted.time(work),
        }
    }

    pub fn settle(&self) -> io::Result<()> {
        if let Self::Mount(mounted) = self { mounted.settle() } else { Ok(()) }
    }
}
