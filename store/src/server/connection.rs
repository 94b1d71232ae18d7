//! Answering one client. Nothing is locked while the client is waited for.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, bounded};
use parking_lot::Mutex;

use super::mounts::Mount;
use super::protocol::{self, Call, KeyedDataset, Reply, Request, VERSION};
use super::served::Served;
use super::shared::{Context, Shared, Use};
use super::socket;
use crate::dataset::listing::Mounted;
use crate::device::Buffer;
use crate::device::Device;
use crate::engine::{Access, Budget, Cut, Handle};
use crate::format::ids::ObjectId;
use crate::fuse::Contents;
use crate::session::{Session, VolumeSession};
use crate::txn::User;
use crate::user::UserIds;
use crate::{Error, MountOptions, Progress, Result};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// How many pieces of a job's input may wait.
const QUEUED_INPUTS: usize = 2;
/// Each mount has enough threads that a few requests which wait for the disk do not hold up the rest.
const FUSE_THREADS: std::ops::RangeInclusive<usize> = 4..=16;
/// Mounts beyond this many have two threads each.
const MANY_MOUNTS: usize = 64;
/// The major and minor number of `/dev/fuse`.
const FUSE_DEVICE: (u32, u32) = (10, 229);

struct Connection<'a> {
    stream: &'a UnixStream,
    shared: Arc<Shared>,
    user: u32,
    /// What has been opened, and is about to be mounted.
    opened: Option<(Contents, Budget)>,
    selected: Option<Arc<Mount>>,
    session: Option<Session>,
    volume: Option<VolumeSession>,
    /// It comes last, so that the server outlives what the client has left open.
    alive: Option<Use>,
}

fn out_of_order() -> Error {
    Error::host(io::Error::new(io::ErrorKind::InvalidData, "the request is out of order"))
}

/// Answers requests until the connection ends.
pub(super) fn serve(stream: &UnixStream, alive: Use) -> io::Result<()> {
    let (shared, (user, process)) = (alive.0.clone(), socket::peer_of(stream)?);
    if !socket::is_trusted(Some(&shared.engine.store.vdev), user) {
        log::warn!("refused process {process} of user {user}");
        let refusal = Error::Busy {
            reason: "the pool is served by another user, and only its owner and root can use that server"
                .into(),
        };
        drop(alive);
        return protocol::send(stream, &Reply::Failed(refusal), &[]);
    }
    shared.mounts.settle();
    protocol::send(stream, &Reply::Hello { version: VERSION, server: shared.id.0 }, &[])?;
    let mut connection = Connection {
        stream,
        shared,
        alive: Some(alive),
        user,
        opened: None,
        selected: None,
        session: None,
        volume: None,
    };
    loop {
        let (request, files) = match protocol::receive(stream) {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                log::warn!("dropped process {process}: {error}");
                return protocol::send(stream, &Reply::Failed(Error::host(error)), &[]);
            }
            Ok(None) | Err(_) => return Ok(()),
            Ok(Some(received)) => received,
        };
        let mut file = None;
        let reply = connection.answer(request, files, &mut file).unwrap_or_else(Reply::Failed);
        protocol::send(stream, &reply, &Vec::from_iter(file.as_ref().map(AsFd::as_fd)))?;
        if matches!(reply, Reply::Unmounted { is_last: true, .. }) {
            return Ok(());
        }
    }
}

impl Connection<'_> {
    /// `file` is set to shared memory, or a device, that is to go with the reply.
    fn answer(
        &mut self,
        request: Request,
        files: Vec<OwnedFd>,
        file: &mut Option<std::fs::File>,
    ) -> Result<Reply> {
        let (shared, mounts) = (self.shared.clone(), &self.shared.mounts);
        if self.alive.is_none() {
            return Err(out_of_order());
        }
        let bucket = || shared.engine.store.vdev.bucket();
        match request {
            Request::Mounts => {
                let with_key = |Served { info, head, .. }| {
                    let suite = head.state().ok().and_then(|state| state.dataset.suite);
                    Mounted { key: suite.map(|(key, _)| key), ..info }
                };
                Ok(Reply::Mounts(shared.served().map(with_key).collect()))
            }
            Request::Key(id) => {
                let own = shared.served().filter(|served| self.user == 0 || self.user == served.user);
                let mut masters = own.filter_map(|served| served.head.state().ok()?.dataset.seal.master());
                Ok(Reply::Key(masters.find(|master| master.id() == id).map(|master| master.to_bytes())))
            }
            Request::OpenFiles(datasets) => {
                let wanted = mounts.all().into_iter().filter(|mount| datasets.contains(&mount.info.id));
                let files = wanted.flat_map(|mount| {
                    // The names in an encrypted dataset are for those who could be given its key.
                    let may_name = self.user == 0 || self.user == mount.user;
                    let open = mount.contents.files().map(|files| files.all()).unwrap_or_default();
                    open.into_iter().map(move |(ino, path)| {
                        (mount.info.device, ino, path.filter(|_| may_name).map(Into::into))
                    })
                });
                Ok(Reply::OpenFiles(files.collect()))
            }
            Request::Evict(files) => {
                files.into_iter().for_each(|(device, ino)| {
                    mounts
                        .on_device(device)
                        .inspect(|mount| _ = mount.contents.files().map(|files| files.evict(ino)));
                });
                Ok(Reply::Done)
            }
            Request::Open { dataset, snapshot, options } => self.open(dataset, snapshot, &options),
            Request::Attach { name, directory, device, group } => {
                let (contents, budget) = self.opened.take().ok_or_else(out_of_order)?;
                let id = contents.handle().head.id;
                let info = Mounted { directory: directory.into(), device, ..Mounted::new(id, name) };
                self.attach(
                    (contents, budget),
                    info,
                    group,
                    files.into_iter().next().ok_or_else(out_of_order)?,
                )
                .map(|()| Reply::Done)
            }
            Request::Select { device } => {
                self.selected = Some(mounts.on_device(device).ok_or(Error::NotFound)?);
                Ok(Reply::Done)
            }
            Request::Device => {
                let mount = self.selected.as_ref().filter(|mount| self.user == 0 && mount.user == 0);
                let device = mount.and_then(|mount| mount.device.lock().clone()).ok_or(Error::NotFound)?;
                *file = Some(device.try_clone().map_err(Error::host)?.into());
                Ok(Reply::Done)
            }
            Request::RefuseWrites => {
                let mount = self.selected.as_ref().ok_or_else(out_of_order)?;
                mount.contents.files().inspect(|files| files.refuse_cached_writes());
                Ok(Reply::Done)
            }
            Request::Memory(bytes) => {
                let mount = self.selected.as_ref().ok_or_else(out_of_order)?;
                *mount.budget.lock() = Budget::asked(bytes);
                let budget = crate::format_size(shared.update_budget().0 as u64);
                log::info!("remounted {}, and the memory budget is {budget}", mount.info.name);
                Ok(Reply::Done)
            }
            Request::Unmounted => {
                let mount = self.selected.take().ok_or_else(out_of_order)?;
                mounts.settle();
                // Without an outcome it lingers, in a bind mount or in another namespace.
                let commit =
                    || shared.engine.commit(std::slice::from_ref(&mount.contents.handle().head), Cut::Any);
                let loss = mount.outcome.get().cloned().unwrap_or_else(|| mount.loss(commit()));
                self.ended(loss)
            }
            Request::Share { dataset, snapshot, share } => {
                let alive = shared.enter().ok_or(Error::Aborted)?;
                let handle = self.open_dataset(dataset, snapshot, false, User::Share)?;
                shared.shares.add(handle, *share, files, self.user, alive).map(|()| Reply::Done)
            }
            Request::Unshare(id) => shared.shares.remove(id).and_then(|loss| self.ended(loss)),
            Request::AwaitEnd => {
                let mount = self.selected.take().ok_or_else(out_of_order)?;
                // The mount itself keeps the server alive for as long as that is needed.
                self.alive = None;
                let loss = mount.outcome.wait().clone();
                self.ended(loss)
            }
            Request::Write { dataset, process, threads } => {
                self.session =
                    Some(Session::open(&shared.engine, dataset.into(), process, threads.clamp(1, 64))?);
                Ok(Reply::Done)
            }
            Request::Session(request) => {
                let mut make_buffers = |count, bytes| {
                    Buffer::map_all(file.insert(Buffer::shared_memory(count, bytes)?), count, bytes)
                };
                self.session
                    .as_mut()
                    .ok_or_else(out_of_order)?
                    .answer(request, Vec::new(), &mut make_buffers)
                    .map(Reply::Session)
            }
            Request::OpenVolume { dataset, process } => {
                self.volume = Some(VolumeSession::open(&shared.engine, dataset.into(), process)?);
                Ok(Reply::Done)
            }
            Request::Volume(request) => {
                self.volume.as_mut().ok_or_else(out_of_order)?.answer(request).map(Reply::Session)
            }
            Request::Call(call) => {
                let outcome = self.call(call, files);
                shared.listeners.follow_members(&shared.engine.store.vdev);
                outcome.map(Reply::Outcome)
            }
            Request::Publish => self.publish().map(|()| Reply::Done),
            Request::Link => {
                Ok(Reply::Link(bucket().and_then(|it| std::path::absolute(it.path()).ok()).map(Into::into)))
            }
            Request::Input(_) => Err(out_of_order()),
        }
    }

    /// The reply to the end of a mount or share, which may be the end of the server.
    fn ended(&self, loss: Option<String>) -> Result<Reply> {
        loss.is_none().then(|| self.publish()).transpose()?;
        let is_last = self.alive.as_ref().is_some_and(|alive| alive.end_if_last(self.stream));
        Ok(Reply::Unmounted { loss, is_last })
    }

    fn publish(&self) -> Result<()> {
        self.shared.engine.store.vdev.bucket().map_or(Ok(()), |bucket| bucket.publish())
    }

    fn open_dataset(
        &self,
        dataset: KeyedDataset,
        snapshot: Option<ObjectId>,
        is_read_only: bool,
        user: User,
    ) -> Result<Handle> {
        // The client may have seen a newer head than this process has.
        self.shared.engine.follow(true);
        let access = match snapshot {
            Some(id) => Access::Snapshot(id),
            None if is_read_only || self.shared.id.is_read_only() => Access::Read,
            None => Access::Write,
        };
        self.shared.engine.open_dataset(dataset.into(), access, user)
    }

    fn open(
        &mut self,
        dataset: KeyedDataset,
        snapshot: Option<ObjectId>,
        options: &MountOptions,
    ) -> Result<Reply> {
        let handle = self.open_dataset(dataset, snapshot, options.is_read_only, User::Mount)?;
        let contents = Contents::new(handle, options)?;
        let is_read_only = contents.is_read_only();
        self.opened = Some((contents, options.budget()));
        Ok(Reply::Opened { is_read_only })
    }

    fn attach(
        &mut self,
        (contents, budget): (Contents, Budget),
        info: Mounted,
        group: u32,
        device: OwnedFd,
    ) -> Result<()> {
        let device = std::fs::File::from(device);
        let is_fuse = |it: std::fs::Metadata| {
            it.file_type().is_char_device() && it.rdev() == rustix::fs::makedev(FUSE_DEVICE.0, FUSE_DEVICE.1)
        };
        if !device.metadata().is_ok_and(is_fuse) {
            return Err(Error::InvalidPath { reason: "a mount needs an open /dev/fuse" });
        }
        let (shared, alive) = (&self.shared, self.shared.enter().ok_or(Error::Aborted)?);
        let threads = if shared.mounts.all().len() >= MANY_MOUNTS {
            2
        } else {
            (2 * shared.threads).clamp(*FUSE_THREADS.start(), *FUSE_THREADS.end())
        };
        let watched = Arc::new(OwnedFd::from(device.try_clone().map_err(Error::host)?));
        let answer_kernel = contents.serve(device.into(), threads, UserIds { uid: self.user, gid: group })?;
        let mount = Arc::new(Mount {
            info,
            contents,
            user: self.user,
            budget: Mutex::new(budget),
            device: Mutex::new(Some(watched)),
            outcome: OnceLock::new(),
        });
        let (number, own) = (shared.mounts.add(mount.clone()), mount.clone());
        shared.update_budget();
        log::info!(
            "mounted {} (dataset {}) on {}",
            mount.info.name,
            mount.info.id.0,
            mount.info.directory.display()
        );
        let finish = move |mount: &Mount, alive: Use, served: Result<()>| {
            *mount.device.lock() = None;
            let loss = mount.loss(mount.contents.close().and(served));
            match &loss {
                Some(cause) => log::error!("unmounted {}, and writes are lost: {cause}", mount.info.name),
                None => log::info!("unmounted {}", mount.info.name),
            }
            alive.0.mounts.remove(number);
            alive.0.update_budget();
            // Whoever waits for the outcome then asks whether anything else keeps the server alive.
            drop(alive);
            mount.outcome.get_or_init(|| loss);
        };
        if let Err(error) = std::thread::Builder::new()
            .name("mount".into())
            .spawn(move || finish(&own, alive, answer_kernel()))
        {
            finish(&mount, shared.enter().ok_or(Error::Aborted)?, Ok(()));
            return Err(Error::host(error));
        }
        self.selected = Some(mount);
        Ok(())
    }

    fn call(&mut self, call: Call, files: Vec<OwnedFd>) -> Result<Vec<u8>> {
        let (stream, progress, sending) = (self.stream, &Progress::default(), &Mutex::new(()));
        // If the client has gone, the job is being cancelled.
        let tell = move |reply: Reply| {
            let _alone = sending.lock();
            let _ = protocol::send(stream, &reply, &[]);
        };
        let ((inputs, input), (running, has_ended)) = (bounded(QUEUED_INPUTS), bounded::<()>(0));
        let (is_job, context) =
            (call.is_job, Context { files, progress, input, notice: &|bytes| tell(Reply::Notice(bytes)) });
        if !is_job {
            drop(inputs);
            return (self.shared.service)(call, context);
        }
        std::thread::scope(|scope| {
            let listen = move || {
                while let Ok(Some((Request::Input(bytes), _))) = protocol::receive(stream) {
                    if inputs.send(bytes).is_err() {
                        return;
                    }
                }
                progress.cancel();
            };
            let report = move || {
                while has_ended.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    tell(Reply::Progress(progress.counters()));
                }
                tell(Reply::Progress(progress.counters()));
            };
            /// Ends those two threads, after a panic too.
            struct Ending<'a>(
                &'a UnixStream,
                #[expect(dead_code, reason = "it is held, not read")] crossbeam_channel::Sender<()>,
            );
            impl Drop for Ending<'_> {
                fn drop(&mut self) {
                    let _ = self.0.shutdown(Shutdown::Read);
                }
            }
            let _ending = Ending(stream, running);
            std::thread::Builder::new().spawn_scoped(scope, listen).map_err(Error::host)?;
            std::thread::Builder::new().spawn_scoped(scope, report).map_err(Error::host)?;
            (self.shared.service)(call, context)
        })
    }
}
