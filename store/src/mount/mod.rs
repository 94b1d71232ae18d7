//! Serving a live file system to the kernel, through FUSE, and to other commands, through a socket.

mod convert;
mod fuse;
mod losses;
mod options;
mod seek;
mod server;
mod table;

use std::io;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use crossbeam_channel::{Receiver, unbounded};
use fuser::Session;
use rustix::net::Shutdown;

pub use options::MountOptions;
pub use table::MountPoint;

use self::fuse::Adapter;
use self::seek::Search;
use self::server::Server;
use crate::live::{Live, Subject};
use crate::txn::protocol::{Connection, address};
use crate::txn::{Store, Token};
use crate::{Error, Name, Result};

/// A dataset or snapshot that is mounted. Programs that use it wait until [`Mount::serve`] is called.
///
/// The process that serves a mount should not also use it: killed in the middle of such a
/// call, it would wait for itself.
pub struct Mount {
    session: Session<Adapter>,
    server: Arc<Server>,
    listener: UnixListener,
    searches: Receiver<Search>,
    point: MountPoint,
    store: Arc<Store>,
}

/// Says what a failure to mount most likely means.
fn explain(error: io::Error) -> Error {
    let text = error.to_string();
    let reason = match error.kind() {
        _ if !Path::new("/dev/fuse").exists() => "FUSE is not available: there is no /dev/fuse".into(),
        io::ErrorKind::NotFound => {
            "FUSE is not available: only root can mount without fusermount3; install fuse3".into()
        }
        _ => format!("FUSE is not available, or refuses: {}", text.trim_end()),
    };
    Error::host(io::Error::new(error.kind(), reason))
}

/// Has the kernel read a batch of records at a time, and not one. Only root may, and nothing depends on it.
fn widen_read_ahead(point: &MountPoint) {
    let (major, minor) = (rustix::fs::major(point.device), rustix::fs::minor(point.device));
    let _ = std::fs::write(format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb"), "1024");
}

impl Mount {
    /// `directory` is canonical.
    pub(crate) fn new(
        store: &Arc<Store>,
        name: &Name,
        subject: Subject,
        directory: &Path,
        options: &MountOptions,
    ) -> Result<Self> {
        let (token, threads) = (Token::random(), subject.threads);
        let bound = address(store.volume.label().pool, subject.id(), token)
            .and_then(|at| UnixListener::bind_addr(&at));
        let listener = bound.map_err(Error::host)?;
        let live = Arc::new(Live::open(store.clone(), subject, token)?);

        let ((sender, searches), kernel) = (unbounded(), Arc::default());
        let config = options.for_kernel(name, live.is_read_only(), threads);
        let mounted = Session::new(
            Adapter {
                live: live.clone(),
                searches: sender,
                kernel: Arc::clone(&kernel),
                losses: Default::default(),
            },
            directory,
            &config,
        )
        .map_err(explain);
        let found = mounted.and_then(|session| {
            let point = MountPoint::all()?.into_iter().rfind(|point| point.directory == directory);
            Ok((session, point.ok_or(Error::NotFound)?))
        });
        let (session, point) = found.inspect_err(|_| drop(live.close()))?;
        kernel.get_or_init(|| session.notifier());
        widen_read_ahead(&point);
        let server =
            Server { live, kernel: session.notifier(), device: point.device, pausing: Default::default() };
        Ok(Self { session, server: Arc::new(server), listener, searches, point, store: store.clone() })
    }

    /// Where it is mounted.
    pub fn point(&self) -> &MountPoint {
        &self.point
    }

    /// Serves it until its directory is unmounted, and then commits.
    ///
    /// After an error, the dataset has all that was committed or `fsync`ed before it.
    pub fn serve(self) -> Result<()> {
        let Self { session, server, listener, searches, store, .. } = self;
        let (live, has_ended) = (&*server.live, AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| seek::serve(live, &server.kernel, &searches));
            scope.spawn(|| {
                while !has_ended.load(SeqCst) {
                    live.tend();
                }
            });
            scope.spawn(|| {
                let streams = listener.incoming().take_while(|_| !has_ended.load(SeqCst));
                for connection in streams.flat_map(|stream| stream.and_then(Connection::new)) {
                    let server = server.clone();
                    drop(thread::Builder::new().spawn(move || server.converse(connection)));
                }
            });
            let served = session.run().map_err(Error::host);
            let closed = live.close().inspect(|()| crate::scrub::recount_if_due(&store));
            has_ended.store(true, SeqCst);
            live.wake();
            let _ = rustix::net::shutdown(&listener, Shutdown::Both);
            closed.and(served)
        })
    }
}
