//! Accepting the clients of one share, and keeping their number bounded.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;
use rustix::net::{Shutdown, SocketFlags};
use rustls::ServerConfig;

use super::Credentials;
use super::negotiation::{Offer, negotiate};
use super::transmission::transmit;
use super::transport::{Socket, Transport};
use crate::volume::Volume;

/// The most clients that a share serves, and the most that negotiate besides.
pub(super) const MAX_CLIENTS: usize = 64;
/// Anybody who can reach a port can be dropped from it, so the log hears of one in this time.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

/// How long a client may take.
#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    /// For all of its negotiation.
    pub negotiation: Duration,
    /// To send more of a request that it has begun, or to take more of a reply. Between requests it may idle for ever.
    pub stall: Duration,
}

impl Timeouts {
    pub(crate) const DEFAULT: Self =
        Self { negotiation: Duration::from_secs(10), stall: Duration::from_secs(20) };
}

/// What a share offers its clients.
pub(crate) struct Export {
    pub volume: Arc<Volume>,
    /// The name that it answers to, besides the empty one.
    pub name: String,
    pub tls: Option<Arc<ServerConfig>>,
    pub timeouts: Timeouts,
}

#[derive(Default)]
struct Clients {
    /// By their order of arrival.
    negotiating: BTreeMap<u64, Socket>,
    served: BTreeMap<u64, Socket>,
    threads: usize,
    last_complaint: Option<Instant>,
}

struct Shared {
    export: Export,
    socket: OwnedFd,
    clients: Mutex<Clients>,
    has_left: Condvar,
}

/// Serves a volume on a socket that listens. Dropping it disconnects every client, and waits for their requests to end.
pub(crate) struct Listener {
    shared: Arc<Shared>,
    acceptor: Option<JoinHandle<()>>,
}

/// Counts a client until its thread ends, after a panic too.
struct Visit(Arc<Shared>, u64);

impl Listener {
    /// Serves a volume under `name`, over TLS if there are `credentials`.
    pub(crate) fn serve(
        socket: OwnedFd,
        volume: Arc<Volume>,
        name: String,
        credentials: Option<&Credentials>,
    ) -> crate::Result<Self> {
        let tls = credentials.map(Credentials::config).transpose()?;
        Self::start(socket, Export { volume, name, tls, timeouts: Timeouts::DEFAULT })
            .map_err(crate::Error::host)
    }

    pub(crate) fn start(socket: OwnedFd, export: Export) -> io::Result<Self> {
        let shared = Arc::new(Shared { export, socket, clients: Mutex::default(), has_left: Condvar::new() });
        let own = shared.clone();
        let acceptor = thread::Builder::new().name("nbd-listener".into()).spawn(move || accept(&own))?;
        Ok(Self { shared, acceptor: Some(acceptor) })
    }

    /// Serves one connection on the caller's thread, so that a panic reaches the caller.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn serve_one(socket: OwnedFd, volume: Arc<Volume>, name: &str) -> io::Result<()> {
        let export = Export { volume, name: name.into(), tls: None, timeouts: Timeouts::DEFAULT };
        let client = Socket::new(socket.try_clone()?, Instant::now() + export.timeouts.negotiation);
        let shared = Arc::new(Shared { export, socket, clients: Mutex::default(), has_left: Condvar::new() });
        Visit::begin(&shared, 0, client.clone()).serve(client);
        Ok(())
    }

    /// How many clients have finished negotiating, and are still connected.
    pub(crate) fn clients(&self) -> usize {
        self.shared.clients.lock().served.len()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // This makes `accept` fail with `EINVAL`.
        let _ = rustix::net::shutdown(&self.shared.socket, Shutdown::Both);
        let _ = self.acceptor.take().map(JoinHandle::join);
        let mut clients = self.shared.clients.lock();
        clients.negotiating.values().chain(clients.served.values()).for_each(Socket::hang_up);
        self.shared.has_left.wait_while(&mut clients, |clients| clients.threads > 0);
    }
}

fn accept(shared: &Arc<Shared>) {
    for number in 0.. {
        match rustix::net::accept_with(&shared.socket, SocketFlags::CLOEXEC) {
            Ok(fd) => {
                let socket = Socket::new(fd, Instant::now() + shared.export.timeouts.negotiation);
                let visit = Visit::begin(shared, number, socket.clone());
                drop(thread::Builder::new().name("nbd".into()).spawn(move || visit.serve(socket)));
            }
            Err(Errno::INVAL) => break,
            // The process may be out of descriptors for a while.
            Err(_) => thread::sleep(Duration::from_millis(1)),
        }
    }
}

impl Visit {
    fn begin(shared: &Arc<Shared>, number: u64, socket: Socket) -> Self {
        let mut clients = shared.clients.lock();
        if clients.negotiating.len() == MAX_CLIENTS {
            // The oldest gives way, so that connections which say nothing keep no client out.
            clients.negotiating.pop_first().inspect(|(_, oldest)| oldest.hang_up());
        }
        clients.negotiating.insert(number, socket);
        clients.threads += 1;
        Self(shared.clone(), number)
    }

    /// Counts it among those that are served, unless those are too many.
    fn admit(&self) -> bool {
        let clients = &mut *self.0.clients.lock();
        let socket =
            (clients.served.len() < MAX_CLIENTS).then(|| clients.negotiating.remove(&self.1)).flatten();
        socket.map(|socket| clients.served.insert(self.1, socket)).is_some()
    }

    fn serve(&self, socket: Socket) {
        let (Export { volume, name, tls, timeouts }, mut transport) =
            (&self.0.export, Transport::new(socket));
        let offer = Offer { volume, name, tls: tls.as_ref(), admit: &|| self.admit() };
        let served = negotiate(&mut transport, &offer).and_then(|agreed| {
            let Some(agreed) = agreed else { return Ok(()) };
            transport.wait_at_most(timeouts.stall).and_then(|()| transmit(transport, volume, agreed))
        });
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let Some(cause) =
            served.err().filter(|it| !matches!(it.kind(), BrokenPipe | ConnectionReset | UnexpectedEof))
        else {
            return;
        };
        let last = &mut self.0.clients.lock().last_complaint;
        if last.is_none_or(|last| last.elapsed() >= COMPLAINT_INTERVAL) {
            *last = Some(Instant::now());
            log::warn!("dropped a client of {name}: {cause}");
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let mut clients = self.0.clients.lock();
        clients
            .negotiating
            .remove(&self.1)
            .or_else(|| clients.served.remove(&self.1))
            .inspect(Socket::hang_up);
        clients.threads -= 1;
        self.0.has_left.notify_all();
    }
}
