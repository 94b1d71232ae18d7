//! `umount.fuse.cenote`, with which `umount(8)` waits for the last commit, and reports its failure.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use cenote_store::{Error, MountPoint, Urgency};
use clap::Parser;

use crate::context::Context;
use crate::failure::{About, Failure, Result};
use crate::mount::{directories, unmounting};
use crate::text::escape;

/// Unmount for umount(8), and wait until every write is durable
#[derive(Parser)]
#[command(name = "umount.fuse.cenote", version, args_override_self = true)]
pub struct Umount {
    /// Unmount even if programs are using it
    #[arg(short = 'f')]
    is_forced: bool,
    /// Take it off its directory, and wait for nothing
    #[arg(short = 'l')]
    is_lazy: bool,
    /// Do not write /etc/mtab, which cenote never does
    #[arg(short = 'n')]
    _no_mtab: bool,
    /// If it is busy, make it read-only instead
    #[arg(short = 'r')]
    may_remount: bool,
    /// Say what has been done
    #[arg(short = 'v')]
    is_verbose: bool,
    /// Unmount in the namespace that this file stands for
    #[arg(short = 'N', value_name = "FILE")]
    namespace: Option<PathBuf>,
    /// The type of the file system
    #[arg(short = 't', value_name = "TYPE", value_parser = ["fuse.cenote"])]
    _type: Option<String>,
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

impl Umount {
    pub fn run(&self, context: &Context) -> Result {
        super::enter(self.namespace.as_deref())?;
        self.unmount(context).about("unmount", self.directory.display())?;
        if self.is_verbose {
            writeln!(io::stdout(), "{} unmounted", escape(&self.directory.to_string_lossy()))?;
        }
        Ok(())
    }

    fn unmount(&self, context: &Context) -> Result {
        let points = MountPoint::all()?;
        let directory = directories::resolve(&std::path::absolute(&self.directory)?, &points);
        // A bind mount of a subdirectory is not among them.
        let Some(point) = points.iter().rfind(|point| point.directory == directory && !self.is_lazy) else {
            return Err(self.hand_back());
        };
        // -f is also the way out from under a server that has stopped answering.
        let servers = if self.is_forced {
            unmounting::server_nearby(point)
        } else {
            unmounting::server_of(context, point)
        };
        if !servers.serves(point) {
            return Err(self.hand_back());
        }
        match servers.unmount(point, Urgency::forced_if(self.is_forced)) {
            Err(Error::Busy { .. }) if self.may_remount => Err(self.hand_back()),
            outcome => Ok(outcome?),
        }
    }

    /// Has `umount(8)` do what it would without a helper. It returns only if that cannot be run.
    fn hand_back(&self) -> Failure {
        // Only root may keep it from looking at the directory, which would wait for a server that is stopped.
        let is_root = rustix::process::getuid().is_root();
        let flags = [
            (self.is_forced, "-f"),
            (self.is_lazy, "-l"),
            (self.may_remount, "-r"),
            (self.is_verbose, "-v"),
            (is_root, "-c"),
        ];
        let flags = flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag));
        let error = Command::new("umount").arg("-i").args(flags).arg("--").arg(&self.directory).exec();
        Failure::from(error).about("run", "umount")
    }
}
