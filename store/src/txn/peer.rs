//! Asking a mount's server to make way for a command.
//!
//! The command then does its own work, under the write lock, as it would without the mount.
//! Nothing that waits for a commit may be asked while that lock is held.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use zeroize::Zeroizing;

use super::Store;
use super::protocol::{Connection, NextKey, OpenFile, Reply, Request, address};
use crate::error::as_path;
use crate::format::ids::ObjectId;
use crate::{Error, Result};

/// How long a server may take over a question that involves no I/O.
const PROMPTLY: Duration = Duration::from_secs(2);
/// How long one may take to finish once it has been unmounted.
const FINISHING: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(5);

/// A connection to the server of one mount.
pub(crate) struct Peer(Connection);

/// Keeps a mount from changing its dataset. Drop it after the write lock.
pub(crate) struct Pause(Peer);

fn unreachable(cause: &io::Error) -> Error {
    let reason = match cause.kind() {
        ErrorKind::PermissionDenied => "it is mounted by another user",
        _ => "it is mounted, and its server does not answer",
    };
    Error::Busy { reason: reason.into() }
}

impl Store {
    /// The server of a dataset or snapshot, if that is mounted.
    pub(crate) fn peer(&self, id: ObjectId) -> Result<Option<Peer>> {
        let Some(token) = self.server_of(id)? else { return Ok(None) };
        let stream =
            address(self.volume.label().pool, id, token).and_then(|to| UnixStream::connect_addr(&to));
        match stream.and_then(Connection::new) {
            Ok(connection) => Ok(Some(Peer(connection))),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused && self.is_gone(id)? => Ok(None),
            Err(error) => Err(unreachable(&error)),
        }
    }

    /// Waits a moment for a server that has stopped answering to let go. One that dies does both, in either order.
    fn is_gone(&self, id: ObjectId) -> Result<bool> {
        let start = Instant::now();
        while self.server_of(id)?.is_some() {
            if start.elapsed() > PROMPTLY {
                return Ok(false);
            }
            std::thread::sleep(RETRY);
        }
        Ok(true)
    }

    /// Puts a request to a dataset's server, if there is one, once the kernel has given it every write.
    pub(crate) fn tell_server(&self, id: ObjectId, request: &Request) -> Result<Option<Peer>> {
        let Some(mut peer) = self.peer(id)? else { return Ok(None) };
        match peer.gather_writes().and_then(|()| peer.ask(request)) {
            Ok(Reply::Failed { reason }) => {
                Err(Error::Busy { reason: format!("its mount cannot commit: {reason}") })
            }
            Ok(_) => Ok(Some(peer)),
            Err(_) if self.is_gone(id)? => Ok(None),
            Err(error) => Err(unreachable(&error)),
        }
    }

    /// Commits what a dataset's mount has, if it is mounted, and holds the mount still.
    pub(crate) fn pause(self: &Arc<Self>, id: ObjectId, next: NextKey) -> Result<Option<Pause>> {
        if self.server_of(id)?.is_some() {
            // The mount is not to stand still while some other writer finishes.
            let _waiting = self.mark_mount_waiting()?;
            self.lock()?;
        }
        Ok(self.tell_server(id, &Request::Pause { next })?.map(Pause))
    }

    /// Where a dataset or snapshot is mounted, as far as this user can learn.
    pub(crate) fn mount_point(&self, id: ObjectId) -> Option<PathBuf> {
        self.peer(id).ok()??.directory()
    }

    /// Waits for servers whose directories have been unmounted. `umount(8)` does not.
    pub(crate) fn await_unmounted(&self) -> Result<()> {
        let start = Instant::now();
        for id in self.in_use()? {
            while start.elapsed() < FINISHING
                && matches!(self.peer(id).map(|peer| peer.map(Peer::directory)), Ok(Some(None)))
            {
                std::thread::sleep(RETRY);
            }
        }
        Ok(())
    }
}

impl Peer {
    fn ask(&mut self, request: &Request) -> io::Result<Reply> {
        self.0.send(request)?;
        self.0.receive()
    }

    fn ask_promptly(mut self, request: &Request) -> io::Result<Reply> {
        self.0.0.set_read_timeout(Some(PROMPTLY))?;
        self.ask(request)
    }

    /// Where it is mounted.
    fn directory(self) -> Option<PathBuf> {
        match self.ask_promptly(&Request::Directory) {
            Ok(Reply::Directory { path }) => path.map(|path| as_path(&path).into()),
            _ => None,
        }
    }

    /// The master key that it holds.
    pub(crate) fn key(self) -> Option<Zeroizing<[u8; 32]>> {
        match self.ask_promptly(&Request::Key) {
            Ok(Reply::Key { bytes }) => Some(Zeroizing::new(bytes)),
            _ => None,
        }
    }

    /// Has the kernel pass its cached writes to the server. `syncfs` does not wait for those of a FUSE
    /// mount, but `close` does. The server cannot do this itself: killed in mid-call, it would wait for ever.
    fn gather_writes(&mut self) -> io::Result<()> {
        let Reply::Files { device, files } = self.ask(&Request::OpenFiles)? else { return Ok(()) };
        let is_reached = |file: &OpenFile| {
            let flags =
                OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            let opened = rustix::fs::open(as_path(&file.path), flags, Mode::empty());
            opened
                .and_then(rustix::fs::fstat)
                .is_ok_and(|stat| (stat.st_dev, stat.st_ino) == (device, file.ino.0))
        };
        let files = files.iter().filter(|file| !is_reached(file)).map(|file| file.ino).collect();
        self.ask(&Request::Evict { files }).map(drop)
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        // A server that is gone has nothing to show.
        let _ = self.0.ask(&Request::Resume);
    }
}
