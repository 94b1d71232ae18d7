//! Keeping a pool's server out of the systemd mount unit that happens to start it.
//!
//! The server goes on to serve the pool's other mounts, and systemd kills all that is in a mount unit whose unmount times
//! out. So the server gets a scope unit of its own. That has no dependencies, so a shutdown does not stop it early: it
//! ends by itself, with the last mount.

use std::process::Command;
use std::{env, fs, io};

/// Whether this process is part of a mount unit.
pub fn is_needed() -> bool {
    fs::read_to_string("/proc/self/cgroup")
        .is_ok_and(|groups| groups.lines().any(|line| line.ends_with(".mount")))
}

/// A command that runs this program in a new scope.
pub fn command(pool: &str) -> io::Result<Command> {
    let program = env::current_exe()?;
    let mut command = Command::new("systemd-run");
    command.args(["--scope", "--quiet", "--collect", "--property=DefaultDependencies=no"]);
    command.arg(format!("--description=cenote server of the pool {pool}")).arg("--").arg(program);
    Ok(command)
}
