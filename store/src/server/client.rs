//! A connection to a pool's server.

use std::io;
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};

use super::protocol::{self, Call, Reply, Request, VERSION};
use super::socket;
use crate::bucket::Watch;
use crate::dataset::listing::Mounted;
use crate::format::ids::ObjectId;
use crate::session::expect_reply;
use crate::txn::{LONG_WAIT, ServerId, Store};
use crate::{Error, MountPoint, Progress, Result};

const RETRY_INTERVAL: Duration = Duration::from_millis(5);
/// How often a job's client looks whether it has been cancelled.
const JOB_INTERVAL: Duration = Duration::from_millis(100);

/// Tells the user what a call has long been waiting for.
pub(crate) type Notify = Arc<dyn Fn(&str) + Send + Sync>;

/// How long to wait for a server that does not answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Patience {
    Endless,
    /// For a caller that can do without the server. It is told of the wait all the same.
    Brief,
}

pub(crate) struct Client {
    stream: UnixStream,
    pub server: ServerId,
    notify: Notify,
    patience: Patience,
    /// Set if it is to give up on replies that wait for the pool's bucket through a long outage.
    pub watch: Option<Watch>,
}

impl Client {
    /// Connects to the server that writes a pool, if there is one.
    pub(crate) fn to_writer(store: &Arc<Store>, patience: Patience) -> Result<Option<Self>> {
        match store.servers()?.first().filter(|server| !server.is_read_only()) {
            Some(&server) => Self::to_server(store, server, patience),
            None => Ok(None),
        }
    }

    /// Connects to one of a pool's servers. `None` means that it has ended.
    pub(crate) fn to_server(
        store: &Arc<Store>,
        server: ServerId,
        patience: Patience,
    ) -> Result<Option<Self>> {
        let (start, own) = (Instant::now(), store.clone());
        let notify: Notify = Arc::new(move |what| own.tell_of_wait(what));
        let mut has_told = false;
        while store.servers()?.contains(&server) {
            if let Ok(stream) = socket::connect(Some(&store.vdev), server) {
                let (user, process) = socket::peer_of(&stream).map_err(Error::host)?;
                // Only a process that can write the pool's files can hold its write lock.
                if !socket::is_trusted(Some(&store.vdev), user) && store.writer_process()? != Some(process) {
                    return Err(Error::Busy { reason: "the pool is served by another user".into() });
                }
                match (Self {
                    stream,
                    server,
                    notify: notify.clone(),
                    patience,
                    watch: store.vdev.bucket().map(|it| it.watch()),
                })
                .greet()
                {
                    // A server that is ending hangs up.
                    Err(Error::ServerLost { .. }) => {}
                    greeted => return greeted.map(Some),
                }
            }
            // One that is ending may take long over its last commit. One that is out of reach stays so.
            if start.elapsed() > LONG_WAIT && (patience == Patience::Brief || !store.is_ending(server)?) {
                return Err(Error::Served { process: server.process() });
            } else if start.elapsed() > LONG_WAIT && !std::mem::replace(&mut has_told, true) {
                notify(&format!("process {}, the pool's server, to end", server.process()));
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
        Ok(None)
    }

    /// Connects to a server that listens in this network namespace, without its pool, if it serves this user. It tells of no wait.
    pub(crate) fn to_nearby(server: ServerId, patience: Patience) -> Result<Self> {
        let stream = socket::connect(None, server).map_err(Error::host)?;
        // No key goes over such a connection, and root may ask any user's server about its mounts.
        let (user, _) = socket::peer_of(&stream).map_err(Error::host)?;
        if !rustix::process::geteuid().is_root() && !socket::is_trusted(None, user) {
            return Err(Error::NotFound);
        }
        Self { stream, server, notify: Arc::new(|_| {}), patience, watch: None }.greet()
    }

    fn greet(mut self) -> Result<Self> {
        match self.receive()?.0 {
            Reply::Hello { version: VERSION, server } if server == self.server.0 => Ok(self),
            Reply::Hello { version: VERSION, .. } => Err(self.lost()),
            _ => Err(Error::Busy {
                reason: format!(
                    "the pool is served by process {}, another version of cenote; unmount its datasets first",
                    self.server.process()
                ),
            }),
        }
    }

    pub(crate) fn set_patience(&mut self, patience: Patience) {
        self.patience = patience;
    }

    pub(crate) fn set_notify(&mut self, notify: Notify) {
        self.notify = notify;
    }

    /// Ends the connection, and gives the server a moment to let go of what it held, so that the next call finds that free.
    pub(crate) fn hang_up(&self) {
        if self.stream.shutdown(Shutdown::Write).is_ok() {
            self.is_ready(PollFlags::IN, LONG_WAIT);
        }
    }

    fn lost(&self) -> Error {
        Error::ServerLost { process: self.server.process() }
    }

    /// Whether the socket becomes ready for `events` within `time`.
    fn is_ready(&self, events: PollFlags, time: Duration) -> bool {
        let time = Timespec::try_from(time).ok();
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.stream, events)], time.as_ref())) != Ok(0)
    }

    fn tell_of_wait(&self) {
        (self.notify)(&format!("process {}, the pool's server", self.server.process()));
    }

    fn await_ready(&self, events: PollFlags) -> Result<()> {
        if !self.is_ready(events, LONG_WAIT) {
            self.tell_of_wait();
            if self.patience == Patience::Brief {
                return Err(Error::Served { process: self.server.process() });
            }
        }
        Ok(())
    }

    fn send(&self, request: &Request, files: &[BorrowedFd<'_>]) -> Result<()> {
        self.await_ready(PollFlags::OUT)?;
        protocol::send(&self.stream, request, files).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => Error::host(error),
            _ => self.lost(),
        })
    }

    fn receive(&mut self) -> Result<(Reply, Vec<OwnedFd>)> {
        self.await_ready(PollFlags::IN)?;
        self.receive_silently()
    }

    fn receive_silently(&mut self) -> Result<(Reply, Vec<OwnedFd>)> {
        while self.watch.is_some() && !self.is_ready(PollFlags::IN, JOB_INTERVAL) {
            self.watch.iter_mut().try_for_each(Watch::check)?;
        }
        match protocol::receive(&self.stream) {
            Ok(Some((Reply::Failed(error), _))) => Err(error),
            Ok(Some(reply)) => Ok(reply),
            Ok(None) | Err(_) => Err(self.lost()),
        }
    }

    pub(crate) fn ask(&mut self, request: &Request) -> Result<Reply> {
        self.ask_with_files(request, &[]).map(|(reply, _)| reply)
    }

    pub(crate) fn ask_with_files(
        &mut self,
        request: &Request,
        files: &[BorrowedFd<'_>],
    ) -> Result<(Reply, Vec<OwnedFd>)> {
        self.send(request, files)?;
        self.receive()
    }

    /// Asks for something that is expected to take any length of time.
    pub(crate) fn ask_patiently(&mut self, request: &Request) -> Result<Reply> {
        self.send(request, &[])?;
        self.receive_silently().map(|(reply, _)| reply)
    }

    /// Asks for the last commit of a mount or share, and waits for the server to end if that was its
    /// last. Returns what could not be committed, if anything. `what` names the writes in a bucket's error.
    pub(crate) fn conclude(mut self, request: &Request, what: &str) -> Result<Option<String>> {
        let link = self.ask(&Request::Link);
        if let Ok(Reply::Link(Some(path))) = link {
            self.watch = Watch::of_link(path.as_ref());
        }
        let (loss, is_last) = match self.ask(request).map_err(|error| error.unpublished(what)) {
            Err(error @ Error::ServerLost { .. }) => (Some(error.to_string()), false),
            reply => expect_reply!(reply?, Reply::Unmounted { loss, is_last } => (loss, is_last))?,
        };
        while is_last && self.receive().is_ok() {}
        Ok(loss)
    }

    /// Ends the share of a volume or snapshot, and waits until every write is durable.
    pub(crate) fn unshare(self, id: ObjectId) -> Result<()> {
        let lost = |cause| format!("it is unshared, but writes that were not flushed are lost: {cause}");
        self.conclude(&Request::Unshare(id), "it is unshared, and its writes")?
            .map_or(Ok(()), |cause| Err(Error::host(io::Error::other(lost(cause)))))
    }

    /// The server's mounts and shares. A mount is at its directory in this namespace, if it has one.
    pub(crate) fn mounts(&mut self) -> Result<Vec<Mounted>> {
        let mut mounts = expect_reply!(self.ask(&Request::Mounts)?, Reply::Mounts(mounts) => mounts)?;
        let mut points = std::collections::HashMap::<_, Vec<_>>::new();
        MountPoint::all()
            .unwrap_or_default()
            .into_iter()
            .for_each(|point| points.entry(point.device).or_default().push(point));
        for mount in &mut mounts {
            let here = points.remove(&mount.device).unwrap_or_default();
            mount.is_here = !here.is_empty();
            if let Some(point) = here.iter().find(|point| point.directory == mount.directory).or(here.first())
            {
                (mount.name, mount.directory) = (point.name.clone(), point.directory.clone());
            }
        }
        Ok(mounts)
    }

    /// Has the kernel pass its cached writes to these datasets on to the server. `syncfs` does not
    /// wait for those of a FUSE mount, but `close` does, and leaves the file's pages in the cache.
    pub(crate) fn gather_writes(&mut self, datasets: Vec<ObjectId>) -> Result<()> {
        let files =
            expect_reply!(self.ask(&Request::OpenFiles(datasets))?, Reply::OpenFiles(files) => files)?;
        if files.is_empty() {
            return Ok(());
        }
        let points = MountPoint::all().unwrap_or_default();
        let unreached = files.into_iter().filter(|(device, ino, path)| {
            let point = points.iter().find(|point| point.device == *device);
            let Some((point, path)) = point.zip(path.as_ref()) else { return true };
            let path = [point.directory.as_os_str(), path].into_iter().collect::<std::ffi::OsString>();
            let flags =
                OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            let opened = rustix::fs::open(path, flags, Mode::empty()).and_then(rustix::fs::fstat);
            !opened.is_ok_and(|stat| (stat.st_dev, stat.st_ino) == (*device, ino.0))
        });
        self.ask(&Request::Evict(unreached.map(|(device, ino, _)| (device, ino)).collect())).map(drop)
    }

    /// Has the server make a change, and returns its encoded outcome.
    pub(crate) fn call(
        mut self,
        call: Call,
        files: &[BorrowedFd<'_>],
        job: Option<Job<'_>>,
    ) -> Result<Vec<u8>> {
        self.send(&Request::Call(Call { is_job: job.is_some(), ..call }), files)?;
        let Some(Job { progress, mut input, notice }) = job else {
            return expect_reply!(self.receive()?.0, Reply::Outcome(outcome) => outcome);
        };
        let (mut counted, mut heard) = ([0; 3], Some(Instant::now()));
        loop {
            self.watch.iter_mut().try_for_each(Watch::check)?;
            if progress.check_cancelled().is_err() {
                // The server takes this as the word to stop, and still says how far the job has come.
                let _ = self.stream.shutdown(Shutdown::Write);
                input = None;
            }
            if !self.is_ready(PollFlags::IN, if input.is_some() { Duration::ZERO } else { JOB_INTERVAL }) {
                if heard.take_if(|heard| heard.elapsed() > LONG_WAIT).is_some() {
                    self.tell_of_wait();
                }
                if input.is_some()
                    && self.is_ready(PollFlags::OUT, JOB_INTERVAL)
                    && let Some(next) = &mut input
                {
                    let Piece { bytes, is_last } = next();
                    // If the job has ended, its reply says why.
                    let is_sent = bytes.is_none_or(|bytes| {
                        protocol::send(&self.stream, &Request::Input(bytes), &[]).is_ok()
                    });
                    input.take_if(|_| is_last || !is_sent);
                }
                continue;
            }
            heard = Some(Instant::now());
            match self.receive_silently()?.0 {
                Reply::Progress(counters) => progress.add_all(std::array::from_fn(|at| {
                    counters[at].saturating_sub(std::mem::replace(&mut counted[at], counters[at]))
                })),
                Reply::Notice(bytes) => notice(&bytes),
                reply => return expect_reply!(reply, Reply::Outcome(outcome) => outcome),
            }
        }
    }
}

/// Some input to a job, or none if none has come for a while.
pub(crate) struct Piece {
    pub bytes: Option<Vec<u8>>,
    pub is_last: bool,
}

/// The client's side of a call that may take long.
pub(crate) struct Job<'a> {
    pub progress: &'a Progress,
    pub input: Option<&'a mut dyn FnMut() -> Piece>,
    pub notice: &'a mut dyn FnMut(&[u8]),
}
