//! What a command and a mount's server say to each other, over a socket that only one user can use.
//!
//! A message is its length, in 4 bytes little-endian, and its encoding. Every request gets one reply.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use zeroize::Zeroizing;

use super::users::Token;
use crate::format::Wire;
use crate::format::ids::{Guid, Ino, ObjectId};
use crate::format::wire::{wire_enum, wire_struct};

const MAX_MESSAGE_BYTES: usize = 256 << 20;

wire_enum! {
    /// The key that a paused dataset may have when it resumes, besides the one that it has.
    pub(crate) enum NextKey {
        0 => Same,
        1 => Plain,
        2 => Master { bytes: [u8; 32] },
    }
}

wire_enum! {
    pub(crate) enum Request {
        /// Answered with `Directory`.
        0 => Directory,
        /// Answered with `Key`.
        1 => Key,
        /// Answered with `Files`. The kernel may hold writes to them that the server has not seen.
        2 => OpenFiles,
        /// Has the server fetch such writes itself, which costs the files their cached pages.
        3 => Evict { files: Vec<Ino> },
        /// Makes every write readable by others, without waiting for the write lock if that can be done.
        4 => Sync,
        5 => Commit,
        /// Commits, and changes nothing more until `Resume`, or until the connection ends.
        6 => Pause { next: NextKey },
        /// Answered once the mount shows what was done during the pause.
        7 => Resume,
    }
}

wire_struct! {
    pub(crate) struct OpenFile {
        pub ino: Ino,
        /// Absolute, on the host.
        pub path: Box<[u8]>,
    }
}

wire_enum! {
    pub(crate) enum Reply {
        0 => Done,
        1 => Failed { reason: String },
        /// `None` once it is unmounted, and the server is finishing.
        2 => Directory { path: Option<Box<[u8]>> },
        3 => Key { bytes: [u8; 32] },
        /// `device` is the mount's `st_dev`.
        4 => Files { device: u64, files: Vec<OpenFile> },
    }
}

/// An abstract address, which needs no directory and goes with its process.
pub(crate) fn address(pool: Guid, id: ObjectId, token: Token) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("cenote/1/{:016x}/{}/{}", pool.number(), id.0, token.0))
}

/// One end of a connection between two processes of the same user.
pub(crate) struct Connection(pub UnixStream);

impl Connection {
    pub(crate) fn new(stream: UnixStream) -> io::Result<Self> {
        if rustix::net::sockopt::socket_peercred(&stream)?.uid != rustix::process::geteuid() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(Self(stream))
    }

    pub(crate) fn send(&mut self, message: &impl Wire) -> io::Result<()> {
        let body = Zeroizing::new(message.encode());
        self.0.write_all(&(body.len() as u32).to_le_bytes())?;
        self.0.write_all(&body)
    }

    pub(crate) fn receive<T: Wire>(&mut self) -> io::Result<T> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length)?;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_MESSAGE_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut body = Zeroizing::new(vec![0; length]);
        self.0.read_exact(&mut body)?;
        T::decode(&body).map_err(|_| io::ErrorKind::InvalidData.into())
    }
}
