//! Where a server listens, and whom each side trusts.
//!
//! A client learns a server's id from a lock on the pool's own files, so it needs no registry. The server
//! listens under an abstract name, which any mount namespace reaches, and at a path beside a member,
//! which any network namespace reaches.

use std::fs::Permissions;
use std::io;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use crate::device::{Vdev, descriptor_path};
use crate::txn::ServerId;

const ABSTRACT_PREFIX: &str = "cenote/server/";
/// Where the socket goes if no member's directory can be written.
const FALLBACK_DIRECTORY: &str = "/tmp";

fn abstract_address(server: ServerId) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("{ABSTRACT_PREFIX}{:x}", server.0))
}

/// The servers of all pools that listen in this network namespace.
pub(crate) fn servers_in_namespace() -> Vec<ServerId> {
    let paths = procfs::net::unix().unwrap_or_default().into_iter().filter_map(|socket| socket.path);
    let ids = paths.filter_map(|path| {
        u64::from_str_radix(path.to_str()?.strip_prefix('@')?.strip_prefix(ABSTRACT_PREFIX)?, 16).ok()
    });
    ids.collect::<std::collections::BTreeSet<_>>().into_iter().map(ServerId).collect()
}

/// A socket's name in a directory that is held open, since a socket's address is too short for most paths.
pub(super) struct Place {
    directory: OwnedFd,
    name: String,
}

impl Place {
    fn path(&self) -> PathBuf {
        descriptor_path(&self.directory).join(&self.name)
    }

    /// The places where a pool's server may be, best first.
    fn all(vdev: &Vdev, server: ServerId) -> impl Iterator<Item = Self> {
        // A pool has one writing server, so the next one replaces the socket that a crash has left.
        let suffix = if server.is_read_only() { format!("-{:x}", server.0) } else { String::new() };
        let beside = vdev
            .members()
            .filter_map(|member| Some((member.path().canonicalize().ok()?, member.identity()?)));
        let beside: Vec<_> = beside
            .map(|(path, (device, inode))| (path, format!(".cenote-{device:x}-{inode:x}{suffix}.sock")))
            .collect();
        let fallback = (Path::new(FALLBACK_DIRECTORY).join("-"), format!(".cenote-{:x}.sock", server.0));
        beside.into_iter().chain([fallback]).filter_map(|(path, name)| {
            let directory = rustix::fs::open(
                path.parent()?,
                OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
                Mode::empty(),
            );
            Some(Self { directory: directory.ok()?, name })
        })
    }

    /// Whether clients still look here. They do not once the member that it lies beside has left the pool.
    pub(super) fn is_current(&self, vdev: &Vdev, server: ServerId) -> bool {
        Self::all(vdev, server).any(|place| place.name == self.name)
    }

    pub(super) fn remove(&self) {
        let _ = std::fs::remove_file(self.path());
    }
}

pub(super) fn listen_by_name(server: ServerId) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&abstract_address(server)?)
}

/// Listens at the first place that takes a socket.
pub(super) fn listen_by_path(vdev: &Vdev, server: ServerId) -> Option<(UnixListener, Place)> {
    Place::all(vdev, server).find_map(|place| {
        place.remove();
        let listener = UnixListener::bind(place.path()).ok()?;
        // The peer's credentials decide who is served, and the pool's owner must reach root's server.
        let socket =
            rustix::fs::open(place.path(), OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
                .ok()?;
        let own = descriptor_path(&socket);
        // Whoever can write the directory may have put something else there by now.
        let is_socket =
            own.metadata().is_ok_and(|it| it.mode() & libc::S_IFMT == libc::S_IFSOCK && it.nlink() == 1);
        let _ = is_socket.then(|| std::fs::set_permissions(own, Permissions::from_mode(0o666)));
        Some((listener, place))
    })
}

/// Connects to a server, by its name or, given the pool's members, at its place.
pub(super) fn connect(vdev: Option<&Vdev>, server: ServerId) -> io::Result<UnixStream> {
    UnixStream::connect_addr(&abstract_address(server)?).or_else(|error| {
        let mut places = vdev.into_iter().flat_map(|vdev| Place::all(vdev, server));
        places.find_map(|place| UnixStream::connect(place.path()).ok()).ok_or(error)
    })
}

/// The user and process at the other end. The process is 0 if it is in another namespace.
pub(super) fn peer_of(stream: &UnixStream) -> io::Result<(u32, u32)> {
    let peer = nix::sys::socket::getsockopt(stream, nix::sys::socket::sockopt::PeerCredentials)?;
    Ok((peer.uid(), peer.pid() as u32))
}

/// Whether a user is root, this process's own, or the owner of the pool's members.
pub(super) fn is_trusted(vdev: Option<&Vdev>, user: u32) -> bool {
    user == 0
        || user == rustix::process::geteuid().as_raw()
        || vdev.is_some_and(|vdev| vdev.members().all(|member| member.owner() == Some(user)))
}
