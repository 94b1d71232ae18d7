//! Ending a mount, and hearing from its server how the last commit went.
//!
//! The server listens at an address that follows from the mount's device number, so that `unmount`
//! needs no pool. It says nothing until it is done, and the connection closes when it has exited.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::Command;
use std::time::Duration;

use cenote_store::MountPoint;
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use crate::failure::{Failure, Result};

/// What a server says when all is well. Anything else is the cause of a failure.
const COMMITTED: &str = "committed";

/// A device number is free again at the unmount, while its server may still be committing.
fn address(point: &MountPoint) -> io::Result<SocketAddr> {
    let place = point
        .directory
        .as_os_str()
        .as_encoded_bytes()
        .iter()
        .fold(0u64, |sum, &byte| sum.rotate_left(5) ^ u64::from(byte));
    SocketAddr::from_abstract_name(format!("cenote/1/unmount/{}/{place:x}", point.device))
}

pub struct Announcer(Option<UnixListener>);

impl Announcer {
    pub fn new(point: &MountPoint) -> Self {
        let mut attempts = (0..200).map(|attempt| {
            std::thread::sleep(Duration::from_millis(if attempt == 0 { 0 } else { 10 }));
            address(point).and_then(|address| UnixListener::bind_addr(&address))
        });
        Self(attempts.find_map(io::Result::ok))
    }

    pub fn announce(self, outcome: &Result) {
        let Some(listener) = self.0.filter(|listener| listener.set_nonblocking(true).is_ok()) else { return };
        let message = outcome.as_ref().map_or_else(|failure| failure.cause(), |()| COMMITTED);
        for mut stream in listener.incoming().map_while(io::Result::ok) {
            let user = rustix::net::sockopt::socket_peercred(&stream).map(|peer| peer.uid);
            if user.is_ok_and(|user| user.is_root() || user == rustix::process::geteuid()) {
                let _ = stream.write_all(message.as_bytes());
                // It is to close when the process ends, and with it the pool's file and locks.
                std::mem::forget(stream);
            }
        }
    }
}

fn connect(point: &MountPoint) -> io::Result<UnixStream> {
    UnixStream::connect_addr(&address(point)?)
}

pub fn is_served(point: &MountPoint) -> bool {
    let stat = rustix::fs::statfs(&point.directory);
    !matches!(stat, Err(Errno::NOTCONN | Errno::CONNABORTED)) && connect(point).is_ok()
}

/// Takes a mount off its directory. If `is_lazy`, programs that are using it may go on.
pub fn detach(point: &MountPoint, is_lazy: bool) -> Result {
    let busy = || Failure::other("dataset is busy: a program has a file open in it, or is working in it");
    let flags = UnmountFlags::NOFOLLOW | if is_lazy { UnmountFlags::DETACH } else { UnmountFlags::empty() };
    match rustix::mount::unmount(&point.directory, flags) {
        Err(Errno::BUSY) => return Err(busy()),
        Err(Errno::PERM) => {}
        unmounted => return Ok(unmounted.map_err(io::Error::from)?),
    }
    let mut helper = Command::new("fusermount3");
    helper.env("LC_ALL", "C").arg(if is_lazy { "-uz" } else { "-u" }).arg("--").arg(&point.directory);
    let output = helper.output().map_err(|error| {
        Failure::other(format_args!("cannot run fusermount3: {}", crate::failure::host(error)))
    })?;
    match String::from_utf8_lossy(&output.stderr).trim_end() {
        _ if output.status.success() => Ok(()),
        complaint if complaint.ends_with("busy") => Err(busy()),
        complaint => Err(Failure::other(complaint)),
    }
}

/// Unmounts, and waits for the server. What one that has died leaves is in its log, and needs nothing done.
pub fn unmount(point: &MountPoint) -> Result {
    let Some(mut server) = connect(point).ok() else {
        return detach(point, !is_served(point));
    };
    detach(point, false)?;
    let mut message = String::new();
    match server.read_to_string(&mut message).map(|_| &*message) {
        Ok(COMMITTED) => Ok(()),
        Ok("") | Err(_) => Err(Failure::other(
            "it is unmounted, but its server died; writes that were not fsynced may be lost",
        )),
        Ok(cause) => Err(Failure::other(format_args!(
            "it is unmounted, but writes that were not fsynced are lost: {cause}"
        ))),
    }
}
