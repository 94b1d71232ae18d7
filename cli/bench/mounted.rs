//! Mounts for benchmarks: served by a child whose CPU time counts, and unmounted however they end.

use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use procfs::process::Process;

use super::child::{Invocation, POOL, Target, write_key};
use super::measure::{self, Sample};
use super::scratch::Scratch;
use super::{Common, DATASETS};

pub struct Mounted {
    pub directory: PathBuf,
    target: Target,
}

impl Mounted {
    /// `secret` answers the prompt, if there is one.
    pub fn new(target: &Target, dataset: &str, directory: PathBuf, secret: &str) -> io::Result<Self> {
        std::fs::create_dir_all(&directory)?;
        let mut answer = tempfile::tempfile_in(&directory)?;
        writeln!(answer, "{secret}").and_then(|()| answer.rewind())?;
        // An interrupted command may have mounted it all the same.
        let mounted = Self { directory, target: target.clone() };
        target.command(["mount", dataset]).arg(&mounted.directory).stdin(answer).run()?;
        Ok(mounted)
    }

    /// The process that serves it.
    pub fn server(&self) -> io::Result<Process> {
        let id = cenote_store::Pool::open(&self.target.file)?.server_process()?;
        let id = id.ok_or_else(|| io::Error::other("the pool's server has died"))?;
        Process::new(id.cast_signed()).map_err(io::Error::other)
    }

    /// Times `work`, and counts the server's CPU time in.
    pub fn time(&self, work: impl FnOnce() -> io::Result<()>) -> io::Result<Sample> {
        let server = self.server()?;
        let ticks = || server.stat().map(|stat| stat.utime + stat.stime).map_err(io::Error::other);
        let (before, sample) = (ticks()?, measure::time(work)?);
        let served = (ticks()? - before) as f64 / procfs::ticks_per_second() as f64;
        Ok(Sample { cpu_seconds: sample.cpu_seconds + served, ..sample })
    }

    /// Has the server finish its background work, as it does to tell the free space.
    pub fn settle(&self) -> io::Result<()> {
        Ok(rustix::fs::statvfs(&self.directory).map(drop)?)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let unmount = self.target.command(["unmount"]).arg(&self.directory);
        let _ = unmount.spawn().and_then(|mut unmount| unmount.wait());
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

/// Adds the options that choose `encryption`, and the target's key.
pub fn encrypt(target: &Target, command: Invocation, encryption: &str) -> Invocation {
    if encryption == "off" {
        return command;
    }
    let mut location = std::ffi::OsString::from("-okeylocation=");
    location.push(target.key_file());
    command.arg(format!("-o{}", super::setting(encryption))).arg("-okeyformat=raw").arg(location)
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
            encrypt(&site.target, create, encryption).run()?;
        }
        Ok(site)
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
