//! The sockets that a server accepts connections on.

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::Shutdown;

use super::socket::{self, Place};
use crate::device::Vdev;
use crate::txn::ServerId;

type Welcome = Arc<dyn Fn(UnixStream) + Send + Sync>;

/// A socket with a thread that accepts on it, until this is dropped.
struct Listener {
    socket: Arc<UnixListener>,
    place: Option<Place>,
}

impl Listener {
    fn start(socket: UnixListener, place: Option<Place>, welcome: Welcome) -> io::Result<Self> {
        let listener = Self { socket: Arc::new(socket), place };
        let socket = listener.socket.clone();
        let accept = move || {
            loop {
                match socket.accept() {
                    Ok((stream, _)) => welcome(stream),
                    Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => break,
                    // The process may be out of descriptors for a while.
                    Err(_) => thread::sleep(Duration::from_millis(1)),
                }
            }
        };
        thread::Builder::new().name("listener".into()).spawn(accept).map(|_| listener)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // This makes `accept` fail with `EINVAL`.
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
        self.place.iter().for_each(Place::remove);
    }
}

/// The abstract name, and the path beside one of the pool's members.
pub(super) struct Listeners {
    server: ServerId,
    welcome: Welcome,
    by_path: Mutex<Option<Listener>>,
    by_name: Mutex<Option<Listener>>,
}

impl Listeners {
    /// `welcome` is given each connection, and must not wait for it.
    pub(super) fn new(server: ServerId, welcome: impl Fn(UnixStream) + Send + Sync + 'static) -> Self {
        Self { server, welcome: Arc::new(welcome), by_path: Mutex::default(), by_name: Mutex::default() }
    }

    pub(super) fn open(&self, vdev: &Vdev) -> io::Result<()> {
        *self.by_name.lock() =
            Some(Listener::start(socket::listen_by_name(self.server)?, None, self.welcome.clone())?);
        self.follow_members(vdev);
        Ok(())
    }

    /// Moves the path if its member has left the pool. Without a path, only the server's own network namespace reaches it.
    pub(super) fn follow_members(&self, vdev: &Vdev) {
        let mut by_path = self.by_path.lock();
        let place = by_path.as_ref().and_then(|listener| listener.place.as_ref());
        if !place.is_some_and(|place| place.is_current(vdev, self.server)) {
            *by_path = socket::listen_by_path(vdev, self.server)
                .and_then(|(socket, place)| Listener::start(socket, Some(place), self.welcome.clone()).ok());
        }
    }

    pub(super) fn close(&self) {
        (*self.by_path.lock(), *self.by_name.lock()) = (None, None);
    }
}
