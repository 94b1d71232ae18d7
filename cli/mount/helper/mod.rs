//! Answering as the helpers that `mount(8)` and `umount(8)` run, which makes fstab work.

mod mount;
mod options;
mod umount;

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

use clap::Parser;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use self::mount::Mount;
use self::umount::Umount;
use crate::context::{Context, Globals};
use crate::failure::{About, Exit, Failure, Result};

/// The exit statuses that `mount(8)` has for a wrong command line, and for a failure.
const BAD_USAGE: u8 = 1;
const FAILURE: u8 = 32;

/// A run as one of the helpers.
pub enum Helper {
    Mount(Mount),
    Umount(Umount),
}

impl Helper {
    /// The first is for fstab. The others are for a mount that exists, whose type the kernel gives as `fuse.cenote`.
    pub const NAMES: [&str; 3] = ["mount.cenote", "mount.fuse.cenote", "umount.fuse.cenote"];

    /// The name for lines of the type `zfs`, which is installed only on request.
    pub const ZFS_NAME: &str = "mount.zfs";

    /// Parses the process's arguments, if `name` is a helper's. If they are wrong or ask for help, the process ends.
    pub fn called(name: &OsStr) -> Option<Self> {
        let parsed = match Self::NAMES.into_iter().chain([Self::ZFS_NAME]).find(|own| name == *own)? {
            name if name.starts_with("mount") => Mount::try_parse().map(Self::Mount),
            _ => Umount::try_parse().map(Self::Umount),
        };
        Some(parsed.unwrap_or_else(|error| {
            let _ = error.print();
            std::process::exit(if error.use_stderr() { BAD_USAGE.into() } else { 0 })
        }))
    }

    pub fn globals(&self) -> Globals {
        match self {
            Self::Mount(mount) => mount.globals(),
            Self::Umount(_) => Globals::default(),
        }
    }

    /// A failure's text, and the exit status that `mount(8)` passes on.
    pub fn reword(failure: &Failure) -> (String, u8) {
        (failure.to_string(), if failure.exit() == Exit::Usage { BAD_USAGE } else { FAILURE })
    }

    pub fn run(&self, context: &Context) -> Result {
        match self {
            Self::Mount(mount) => mount.run(context),
            Self::Umount(umount) => umount.run(context),
        }
    }
}

/// Moves into the mount namespace that `-N` names. The kernel allows that only before a thread has been started.
fn enter(namespace: Option<&Path>) -> Result {
    let Some(namespace) = namespace else { return Ok(()) };
    File::open(namespace)
        .and_then(|file| Ok(move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Mount))?))
        .about("enter the namespace", namespace.display())
}
