//! Leaving a mount's server running once the command has returned.
//!
//! The child does all the work, prompts included, while it still has the terminal. The parent only
//! waits until the child has exited or has released it: once the mount is ready or, for a
//! mount in the foreground, once that has ended and the child still serves others.
#![expect(unsafe_code, reason = "fork, and closing inherited descriptors, have no safe wrappers")]

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::RawFd;

use rustix::process::{Pid, Signal, WaitOptions, set_parent_process_death_signal};

use crate::failure::{Exit, Result};

pub enum Role {
    Parent(Child),
    Child(Parent),
}

pub struct Child {
    id: Pid,
    ready: PipeReader,
}

pub struct Parent {
    ready: PipeWriter,
    /// Descriptors that came from the caller, who may be waiting for them to close.
    inherited: Vec<RawFd>,
}

/// The descriptors beyond the standard three. All that this program opens are closed on `exec`; these were not.
fn inherited() -> io::Result<Vec<RawFd>> {
    let numbers = std::fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    // SAFETY: reading a descriptor's flags touches no memory.
    Ok(numbers.filter(|&number| number > 2 && unsafe { libc::fcntl(number, libc::F_GETFD) } == 0).collect())
}

/// It must be called before any thread has been started, and before the pool is open.
pub fn fork() -> io::Result<Role> {
    let (inherited, (reader, writer)) = (inherited()?, io::pipe()?);
    // SAFETY: the process has one thread, so the child is as whole as the parent.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        id => Ok(match Pid::from_raw(id) {
            Some(id) => Role::Parent(Child { id, ready: reader }),
            None => Role::Child(Parent { ready: writer, inherited }),
        }),
    }
}

impl Child {
    /// Passes every request to end on to the child.
    pub fn forward_signals(&self) -> io::Result<()> {
        let id = self.id;
        crate::signals::on_termination(move || _ = rustix::process::kill_process(id, Signal::INT))
    }

    /// Waits to be released, or for the child to exit. If that has failed, it has said why, and this exits as it did.
    pub fn await_release(mut self) -> Result {
        let mut status = [0];
        if self.ready.read_exact(&mut status).is_ok() {
            return if status == [0] { Ok(()) } else { std::process::exit(status[0].into()) };
        }
        let ended = rustix::process::waitpid(Some(self.id), WaitOptions::empty()).map_err(io::Error::from)?;
        std::process::exit(ended.and_then(|(_, status)| status.exit_status()).unwrap_or(Exit::Failure as i32))
    }
}

impl Parent {
    /// Has this process killed if its parent is, until that is released. The two then act as one.
    pub fn share_fate(&self) -> io::Result<()> {
        Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
    }

    /// Lets go of the terminal, the caller's descriptors and its directory, and lets the command exit.
    pub fn release(mut self, exit: Exit) -> io::Result<()> {
        set_parent_process_death_signal(None)?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        rustix::process::setsid()?;
        std::env::set_current_dir("/")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        rustix::stdio::dup2_stderr(&null)?;
        for number in self.inherited {
            // SAFETY: nothing in this process owns or uses a descriptor that it inherited.
            unsafe { libc::close(number) };
        }
        // If the parent has been killed, the mount is no less ready.
        let _ = self.ready.write_all(&[exit as u8]);
        Ok(())
    }
}
