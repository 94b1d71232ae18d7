//! Where a share listens: making its socket, and removing that again.

use std::ffi::OsString;
use std::io;
use std::net::{TcpListener, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use rustix::fs::{self as sys, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use super::credentials::Credentials;
use crate::device::descriptor_path;
use crate::{Condition, Error, Result};

const BACKLOG: i32 = 128;
/// The bytes of a path that are escaped in a URI.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

/// Where a volume is shared over NBD.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Endpoint {
    /// A Unix socket, which only its owner and root can connect to.
    Socket(PathBuf),
    /// A TCP port.
    Tcp {
        /// `HOST:PORT`. With port 0, the kernel chooses one.
        address: String,
        /// A directory with `ca-cert.pem`, `server-cert.pem`, `server-key.pem` and perhaps `ca-crl.pem`.
        /// Clients must then use TLS, with a certificate. Only a loopback address can do without it.
        tls: Option<PathBuf>,
    },
}

/// A socket that listens, and what its server needs with it.
pub(crate) struct Bound {
    pub socket: OwnedFd,
    pub uri: String,
    pub file: Option<SocketFile>,
    pub credentials: Option<Credentials>,
}

/// A Unix socket's name in its directory, and the device and inode that the name stands for.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SocketName(OsString, (u64, u64));

/// The name of a Unix socket. Dropping this removes it, unless something else has taken the name.
pub(crate) struct SocketFile {
    directory: OwnedFd,
    name: Option<SocketName>,
}

impl SocketFile {
    pub(crate) fn new(directory: OwnedFd, name: SocketName) -> Self {
        Self { directory, name: Some(name) }
    }

    pub(crate) fn parts(&self) -> Option<(BorrowedFd<'_>, SocketName)> {
        Some((self.directory.as_fd(), self.name.clone()?))
    }

    /// Leaves the removal to the server, which has been given its parts.
    pub(crate) fn keep(mut self) {
        self.name = None;
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if let Some(SocketName(name, identity)) = &self.name
            && sys::statat(&self.directory, name, AtFlags::SYMLINK_NOFOLLOW)
                .is_ok_and(|stat| (stat.st_dev, stat.st_ino) == *identity)
        {
            let _ = sys::unlinkat(&self.directory, name, AtFlags::empty());
        }
    }
}

fn cannot_listen(place: impl std::fmt::Display, cause: impl std::fmt::Display) -> Error {
    Error::refused(&place, format!("cannot listen on '{place}': {cause}"))
}

impl Endpoint {
    pub(crate) fn bind(&self) -> Result<Bound> {
        match self {
            Self::Socket(path) => {
                bind_path(path).map_err(|error| cannot_listen(path.display(), Error::host(error)))
            }
            Self::Tcp { address, tls } => {
                let credentials = tls.as_deref().map(Credentials::read).transpose()?;
                bind_port(address, credentials).map_err(|error| cannot_listen(address, Error::host(error)))
            }
        }
    }
}

fn bind_port(address: &str, credentials: Option<Credentials>) -> io::Result<Bound> {
    let addresses: Vec<_> = address
        .to_socket_addrs()
        .map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput => io::Error::other("expected HOST:PORT, such as 127.0.0.1:10809"),
            _ => error,
        })?
        .collect();
    if credentials.is_none() && !addresses.iter().all(|address| address.ip().to_canonical().is_loopback()) {
        return Err(io::Error::other(Condition::NeedsTls.text()));
    }
    let socket = TcpListener::bind(&addresses[..])?;
    let uri = format!("{}://{}", if credentials.is_some() { "nbds" } else { "nbd" }, socket.local_addr()?);
    Ok(Bound { socket: socket.into(), uri, file: None, credentials })
}

fn unix_socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None)?)
}

fn bind_path(path: &Path) -> io::Result<Bound> {
    let path = std::path::absolute(path)?;
    let names_file = !path.as_os_str().as_bytes().ends_with(b"/");
    let (parent, name) = path.parent().zip(path.file_name()).filter(|_| names_file).ok_or(Errno::ISDIR)?;
    let directory = sys::open(parent, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    // A socket's address is too short for some paths, which a client can still reach from nearby.
    let address = SocketAddrUnix::new(&path)
        .or_else(|_| SocketAddrUnix::new(descriptor_path(&directory).join(name)))?;
    let status = || sys::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW);
    match status() {
        Err(Errno::NOENT) => {}
        Ok(stat) if FileType::from_raw_mode(stat.st_mode) != FileType::Socket => {
            return Err(io::Error::other("it exists, and is not a socket"));
        }
        stat => match stat.and(net::connect(unix_socket(SocketFlags::NONBLOCK)?, &address)) {
            // A server that has died has left it.
            Err(Errno::CONNREFUSED) => sys::unlinkat(&directory, name, AtFlags::empty())?,
            Ok(()) | Err(Errno::AGAIN) => return Err(io::Error::other("something listens on it already")),
            Err(errno) => return Err(errno.into()),
        },
    }
    let socket = unix_socket(SocketFlags::empty())?;
    // Linux gives the name the socket's own mode, so it is never open to others.
    sys::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    net::bind(&socket, &address)?;
    let stat = status()?;
    let file = SocketFile::new(directory, SocketName(name.into(), (stat.st_dev, stat.st_ino)));
    net::listen(&socket, BACKLOG)?;
    let uri = format!("nbd+unix:///?socket={}", percent_encode(path.as_os_str().as_bytes(), ESCAPED));
    Ok(Bound { socket, uri, file: Some(file), credentials: None })
}
