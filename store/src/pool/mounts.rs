//! Mounting, serving, and what other calls need to know of mounts and of the logs that they leave.

use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Pool;
use super::operations::Operation;
use crate::crypto::MasterKey;
use crate::dataset::catalog::Catalog;
use crate::dataset::listing::Mounted;
use crate::dataset::log;
use crate::dataset::mounting::{CanMount, StoredOptions};
use crate::engine::{Access, Budget, Cut, Unsealed};
use crate::format::ids::{KeyId, ObjectId};
use crate::server::{Client, Patience, Reply, Request, Server, Use};
use crate::session::expect_reply;
use crate::txn::{ServerId, Store, User};
use crate::{Condition, DatasetName, Error, MountOptions, MountPoint, Name, Result, fuse};

/// A server on this process's threads. Whoever holds it last waits for it to end.
struct OwnServer(Server, Arc<Store>);

/// The servers that run in this process.
static OWN_SERVERS: Mutex<Vec<(ServerId, Weak<OwnServer>)>> = Mutex::new(Vec::new());

/// A mount's or share's hold on the pool's server, which is empty unless that runs in this process.
pub(super) struct ServerHold(Option<Arc<OwnServer>>);

impl ServerHold {
    pub(super) fn is_here(&self) -> bool {
        self.0.is_some()
    }

    /// Waits until the server has ended, if this was the last hold on it.
    fn wait(self) {
        let Some(OwnServer(server, store)) = self.0.and_then(Arc::into_inner) else { return };
        let start = Instant::now();
        while !server.has_ended() {
            // The server goes on for a writer of this process, which may be the caller's.
            if store.check_holders(start, None).is_err() {
                return;
            }
            std::thread::sleep(
                (start.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(100)),
            );
        }
        drop(server.wait());
    }
}

/// A dataset or snapshot that is mounted. Dropping it unmounts it.
///
/// The pool's server serves it. If the pool had none, that now runs on threads of this process, which
/// should then not use the mount itself: killed in the middle of such a call, it would wait for itself.
pub struct Mount {
    /// `None` once the mount is no longer this value's to unmount.
    client: Option<Client>,
    point: MountPoint,
    server: ServerHold,
}

impl Mount {
    /// Where it is mounted.
    pub fn point(&self) -> &MountPoint {
        &self.point
    }

    /// Waits until its directory is unmounted and its last writes are committed. If the pool's server runs
    /// in this process, the call on this process's last mount also waits for the mounts of other processes.
    ///
    /// After an error, the dataset has all that was committed or `fsync`ed before it.
    pub fn serve(mut self) -> Result<()> {
        let mut client = self.client.take().ok_or(Error::Aborted)?;
        // A mount outlasts any outage.
        client.watch = None;
        let ended = client.ask_patiently(&Request::AwaitEnd);
        drop(client);
        ServerHold(self.server.0.take()).wait();
        let loss = expect_reply!(ended?, Reply::Unmounted { loss, .. } => loss)?;
        loss.map_or(Ok(()), |cause| Err(Error::WritesLost { cause }))
    }

    /// Leaves it mounted, to the process that serves it. If that is this one, it fails and unmounts.
    #[doc(hidden)]
    pub fn leave(mut self) -> Result<MountPoint> {
        let left = self.client.take_if(|_| !self.server.is_here());
        left.map(|_| self.point.clone())
            .ok_or_else(|| Error::refused(&self.point.name, "the pool's server has just ended; try again"))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        // Once it has been unmounted, the directory may have another mount.
        if self.client.take().is_some() && MountPoint::all().map_or(true, |all| all.contains(&self.point)) {
            let _ = self.point.detach(true);
        }
    }
}

/// Keeps a pool served, with or without mounts. From [`Pool::serve`].
#[doc(hidden)]
pub struct Serving {
    server: Server,
    alive: Option<Use>,
}

impl Serving {
    /// Lets the server end once nothing is mounted and no command is running.
    pub fn let_go(&mut self) {
        self.alive = None;
    }

    /// The same, and waits for that, in a process that then exits. An `unmount` that has ended the server returns when it has.
    pub fn finish(mut self) {
        self.let_go();
        std::mem::forget(self.server.wait());
    }
}

/// Mounts a file system that lingers, so that a container or a bind mount does not keep it from its `mountpoint`.
fn rejoin(
    client: &mut Client,
    device: u64,
    name: &Name,
    directory: &Path,
    options: &fuse::KernelOptions,
) -> Result<MountPoint> {
    client.ask(&Request::Select { device })?;
    let (_, files) = client.ask_with_files(&Request::Device, &[])?;
    fuse::mount_again(name, directory, options, files.first().ok_or(Error::NotFound)?.as_fd())
}

impl Pool {
    /// Mounts a dataset or snapshot on a directory, through FUSE. An encrypted one must be unlocked.
    /// A volume is mounted on a file instead, which is made if it is missing.
    ///
    /// Other handles and processes of the pool's owner, and of root, can go on using the pool. A snapshot,
    /// and a dataset with `readonly=on` or in a pool that cannot be written, is mounted read-only.
    pub fn mount(&self, name: &Name, directory: impl AsRef<Path>, options: &MountOptions) -> Result<Mount> {
        let (given, is_volume) = (directory.as_ref(), self.is_volume(name)?);
        let make_file = || std::fs::File::options().write(true).create_new(true).mode(0o600).open(given);
        let is_made = is_volume && make_file().is_ok();
        let mounted = self.check_mount_point(given, is_volume).and_then(|directory| {
            let (dataset, snapshot) = self.unsealed_files(name)?;
            self.with_server(|client| self.attach_to(client, name, (&dataset, snapshot), &directory, options))
        });
        let (client, server, point) =
            mounted.inspect_err(|_| drop(is_made.then(|| std::fs::remove_file(given))))?;
        Ok(Mount { client: Some(client), point, server })
    }

    /// The dataset whose files `name` stands for, with its key, and which snapshot of it, if any.
    pub(super) fn unsealed_files(&self, name: &Name) -> Result<(Unsealed, Option<ObjectId>)> {
        self.inspect(|catalog, _| {
            let (id, snapshot) = catalog.find_files(name)?;
            Ok((self.unsealed(catalog, id)?, snapshot))
        })
    }

    /// Has `start` give the pool's server something to serve. That runs in this process if there was none.
    pub(super) fn with_server<T>(
        &self,
        start: impl FnOnce(&mut Client) -> Result<T>,
    ) -> Result<(Client, ServerHold, T)> {
        let (mut client, server) = self.find_or_start_server()?;
        match start(&mut client) {
            Ok(started) => Ok((client, ServerHold(server), started)),
            Err(error) => {
                drop(client);
                // The caller may exit at once, and another mount may have joined this server meanwhile.
                ServerHold(server).wait();
                Err(error)
            }
        }
    }

    fn attach_to(
        &self,
        client: &mut Client,
        name: &Name,
        (dataset, snapshot): (&Unsealed, Option<ObjectId>),
        directory: &Path,
        options: &MountOptions,
    ) -> Result<MountPoint> {
        let (stored, can_mount) = self.inspect(|catalog, _| {
            let lineage = catalog.lineage(dataset.id)?;
            Ok((StoredOptions::of(catalog, &lineage)?, CanMount::of(catalog, &lineage)?))
        })?;
        if can_mount == CanMount::Off && snapshot.is_none() {
            return Err(Error::refused(name, Condition::CannotMount.text()));
        }
        let open = Request::Open { dataset: dataset.into(), snapshot, options: options.clone() };
        let opened = match client.ask(&open) {
            Err(busy @ Error::Busy { .. }) if snapshot.is_none() => {
                let mut mounts = client.mounts().unwrap_or_default().into_iter();
                let lingering =
                    mounts.find(|it| it.id == dataset.id && it.share.is_none() && !it.is_here).ok_or(busy)?;
                let options = options
                    .is_automatic
                    .then(|| options.over(stored, options.is_read_only || stored.is_read_only));
                if let Some(Ok(point)) =
                    options.map(|options| rejoin(client, lingering.device, name, directory, &options))
                {
                    return Ok(point);
                }
                // It may have ended meanwhile.
                let reason = "it is already mounted in another namespace, or programs still use it after a lazy unmount";
                client.ask(&open).map_err(|_| Error::Busy { reason: reason.into() })
            }
            opened => opened,
        };
        let is_read_only = expect_reply!(opened?, Reply::Opened { is_read_only } => is_read_only)?;
        let (device, point) = fuse::mount(name, directory, &options.over(stored, is_read_only))?;
        let (name, group) = (name.to_string(), rustix::process::getegid().as_raw());
        let request = Request::Attach { name, directory: directory.into(), device: point.device, group };
        client.ask_with_files(&request, &[device.as_fd()]).inspect_err(|_| drop(point.detach(true)))?;
        Ok(point)
    }

    /// Connects to the server that is to have a new mount, which is one in this process if there was none.
    fn find_or_start_server(&self) -> Result<(Client, Option<Arc<OwnServer>>)> {
        let is_writable = self.store.vdev.is_writable();
        loop {
            if let Some(client) = self.find_server()? {
                let own = OWN_SERVERS
                    .lock()
                    .iter()
                    .find(|(own, _)| *own == client.server)
                    .and_then(|(_, server)| server.upgrade());
                return Ok((client, own));
            }
            let mut own = OWN_SERVERS.lock();
            // Another thread may have started one through this handle, whose lock would not keep this one out.
            if is_writable && self.store.servers()?.iter().any(|id| !id.is_read_only()) {
                continue;
            }
            let (server, _alive) = match Server::start(&self.engine, self.service(), None, self.threads) {
                Err(Error::Served { .. }) => continue,
                started => started?,
            };
            let (id, server) = (server.id, Arc::new(OwnServer(server, self.store.clone())));
            own.retain(|(_, server)| server.strong_count() > 0);
            own.push((id, Arc::downgrade(&server)));
            return Ok((
                Client::to_server(&self.store, id, Patience::Endless)?.ok_or(Error::Aborted)?,
                Some(server),
            ));
        }
    }

    /// Runs the pool's server on threads of this process, within `memory_bytes` if that is given.
    #[doc(hidden)]
    pub fn serve(&self, memory_bytes: Option<u64>) -> Result<Serving> {
        let budget = memory_bytes.map(|bytes| Budget(bytes.try_into().unwrap_or(usize::MAX)));
        match Server::start(&self.engine, self.service(), budget, self.threads) {
            Err(Error::Served { process }) => {
                Err(Error::refused(&self.name, format!("process {process} serves it already")))
            }
            started => started.map(|(server, alive)| Serving { server, alive: Some(alive) }),
        }
    }

    /// Where a dataset or snapshot is mounted, if it is, in this namespace and by a server that this user may ask.
    pub fn mount_point(&self, name: &Name) -> Result<Option<PathBuf>> {
        let (id, snapshot) = self.inspect(|catalog, _| catalog.find_files(name))?;
        Ok(self
            .mounted()
            .into_iter()
            .find(|mount| mount.is_here && mount.id == snapshot.unwrap_or(id))
            .map(|mount| mount.directory))
    }

    /// Connections to those of the pool's servers that answer, for a caller that can do without them.
    pub(super) fn clients(&self, patience: Patience) -> Vec<Client> {
        let servers = self.store.servers().unwrap_or_default().into_iter();
        servers.filter_map(|id| Client::to_server(&self.store, id, patience).ok()?).collect()
    }

    /// What the pool's servers have mounted or share, as far as they answer.
    pub(super) fn mounted(&self) -> Vec<Mounted> {
        self.ask_for_mounts(Patience::Brief)
    }

    pub(super) fn ask_for_mounts(&self, patience: Patience) -> Vec<Mounted> {
        self.clients(patience)
            .into_iter()
            .flat_map(|mut client| client.mounts().unwrap_or_default())
            .collect()
    }

    /// As [`Self::mounted`]. If a server runs and says nothing, as one does that is stopped or another user's, the
    /// kernel's list stands in, which has the names that the datasets were mounted under.
    pub(super) fn mounted_or_listed(&self, catalog: Catalog<'_>) -> Vec<Mounted> {
        let mounts = self.mounted();
        if !mounts.is_empty() || self.store.servers().unwrap_or_default().is_empty() {
            return mounts;
        }
        let listed = MountPoint::all().unwrap_or_default().into_iter().filter_map(
            |MountPoint { name, directory, device }| {
                let id = catalog.try_find(&name.parse().ok()?).ok()??;
                Some(Mounted { directory, device, is_here: true, ..Mounted::new(id, name) })
            },
        );
        listed.collect()
    }

    /// Waits for a server that has nothing left to serve to end, and returns the process of one that goes on.
    #[doc(hidden)]
    pub fn server_process(&self) -> Result<Option<u32>> {
        const POLLS: usize = 100;
        self.store.check_no_old_mounts()?;
        let is_idle = self.mounted().is_empty();
        for _ in 0..if is_idle { POLLS } else { 0 } {
            match self.store.servers()?.first() {
                Some(&id) if self.store.is_ending(id)? => {
                    drop(Client::to_server(&self.store, id, Patience::Endless))
                }
                Some(_) => std::thread::sleep(Duration::from_millis(5)),
                None => break,
            }
        }
        Ok(self.store.servers()?.first().map(|server| server.process()))
    }

    fn check_mount_point(&self, given: &Path, is_volume: bool) -> Result<PathBuf> {
        let refused =
            |problem: &str| Error::refused(given.display(), format!("'{}' {problem}", given.display()));
        let directory = given.canonicalize().map_err(|error| match error.raw_os_error() {
            Some(libc::ENOTCONN) => refused(Condition::DeadMount.text()),
            Some(libc::ENOENT) if is_volume => refused("does not exist, and cannot be made"),
            Some(libc::ENOENT) => refused("does not exist; make the directory first"),
            _ => Error::host(error),
        })?;
        let is_beneath = |path: &Path| path.canonicalize().is_ok_and(|path| path.starts_with(&directory));
        if MountPoint::is_on(&directory)? {
            Err(refused(
                "is busy: something is mounted there, or was until its server died; unmount that first",
            ))
        } else if is_volume && !directory.is_file() {
            Err(refused("is not a regular file, and a volume is mounted on one"))
        } else if !is_volume && !directory.is_dir() {
            Err(refused("is not a directory"))
        } else if self.store.vdev.bucket().is_some_and(|bucket| is_beneath(&bucket.cache_directory())) {
            Err(refused("holds the pool's cache, which the mount would hide"))
        } else if self.store.vdev.members().any(|member| is_beneath(member.path())) {
            Err(refused("holds the pool's file, which the mount would hide"))
        } else {
            Ok(directory)
        }
    }

    pub(crate) fn unsealed(&self, catalog: Catalog<'_>, id: ObjectId) -> Result<Unsealed> {
        let dataset = catalog.dataset(id)?;
        Ok(Unsealed::new(id, &dataset, self.unlocked.seal(catalog, id, &dataset)?))
    }

    /// The datasets that have `fsync`ed changes in a log that this handle has no key for. Their
    /// server died. A snapshot lacks those changes until something with the key has written or mounted.
    pub fn locked_logs(&self) -> Result<Vec<DatasetName>> {
        let mounted = std::cell::LazyCell::new(|| self.mounted());
        self.inspect(|catalog, _| {
            let mut names = Vec::new();
            for found in log::all(catalog) {
                let (id, _) = found?;
                if self.unsealed(catalog, id).is_err()
                    && mounted.iter().all(|mount| mount.id != id)
                    && log::is_pending(catalog, id)?
                {
                    names.push(catalog.name_of(id)?);
                }
            }
            Ok(names)
        })
    }

    /// A master key, from a mount of this user's that holds it.
    pub(super) fn key_of_a_mount(&self, key: KeyId) -> Option<MasterKey> {
        let ask = |mut client: Client| {
            expect_reply!(client.ask(&Request::Key(key)).ok()?, Reply::Key(bytes) => bytes).ok()?
        };
        let offered = self.clients(Patience::Endless).into_iter().filter_map(ask);
        offered.map(|bytes| MasterKey::from_bytes(&bytes)).find(|master| master.id() == key)
    }

    pub(super) fn check_no_mount_holds(&self, key: KeyId) -> Result<()> {
        match self.ask_for_mounts(Patience::Endless).into_iter().find(|mount| mount.key == Some(key)) {
            Some(share) if share.share.is_some() => {
                Err(Error::Busy { reason: Condition::KeyHeldByShare.with(&[&share.name]) })
            }
            Some(mount) => Err(Error::Busy { reason: Condition::KeyHeldByMount.with(&[&mount.name]) }),
            None => Ok(()),
        }
    }

    /// Has the kernel pass its cached writes to these datasets on to the pool's server, if there is one.
    pub(super) fn gather_writes(
        &self,
        datasets: impl FnOnce(Catalog<'_>) -> Result<Vec<ObjectId>>,
    ) -> Result<()> {
        let Some(mut client) = self.client()? else { return Ok(()) };
        client.gather_writes(self.inspect(|catalog, _| datasets(catalog))?)
    }

    /// Has a dataset's mount, if it has one, commit. If it cannot, or serves another user, a reader finds what is in its log.
    pub(super) fn commit_mount(&self, name: &DatasetName) -> Result<()> {
        let Ok(Some(mut client)) = Client::to_writer(&self.store, Patience::Endless) else { return Ok(()) };
        if let Some(dataset) = self.inspect(|catalog, _| catalog.try_find(name))?
            && client.mounts().is_ok_and(|mounts| mounts.iter().any(|mount| mount.id == dataset))
        {
            let _ = client.gather_writes(vec![dataset]).and_then(|()| {
                self.call(client, &Operation::Commit { dataset, may_replay: false }, None, None)
            });
        }
        Ok(())
    }

    /// Has the mounts and shares of `names`, and of all beneath them, commit, so that a listing counts what has been
    /// written to them. A server that is slow to answer, or refuses, is passed over.
    #[doc(hidden)]
    pub fn commit_mounts_within(&self, names: &[Name]) {
        let commit = || {
            let Some(mut client) = Client::to_writer(&self.store, Patience::Brief)? else { return Ok(()) };
            let mut ids: Vec<_> = client.mounts()?.into_iter().map(|mount| mount.id).collect();
            self.inspect(|catalog, _| {
                let is_named = |own: DatasetName| names.iter().any(|name| own.is_within(name.dataset()));
                ids.retain(|&id| catalog.name_of(id).is_ok_and(is_named));
                Ok(())
            })?;
            client.gather_writes(ids.clone())?;
            for dataset in ids {
                let Some(client) = Client::to_writer(&self.store, Patience::Brief)? else { break };
                self.call(client, &Operation::Commit { dataset, may_replay: false }, None, None)?;
            }
            Ok::<_, Error>(())
        };
        let _ = commit();
    }

    /// Brings a dataset's committed tree up to date with its mount, or with its log.
    pub(super) fn bring_up_to_date(&self, name: &DatasetName) -> Result<()> {
        self.commit_mount(name)?;
        let (dataset, is_pending) = self.inspect(|catalog, _| {
            catalog.find(name).and_then(|id| Ok((id, log::is_pending(catalog, id)?)))
        })?;
        if is_pending { self.perform(&Operation::Commit { dataset, may_replay: true }) } else { Ok(()) }
    }

    pub(super) fn commit_here(&self, dataset: ObjectId) -> Result<()> {
        self.replay_logs(&[dataset])?;
        self.engine.commit(&Vec::from_iter(self.engine.head(dataset)), Cut::Any)
    }

    /// Commits the logs that a crash has left to any of `datasets`, where the key is at hand.
    pub(super) fn replay_logs(&self, datasets: &[ObjectId]) -> Result<()> {
        let due = self.inspect(|catalog, _| {
            let mut due = Vec::new();
            for found in log::all(catalog) {
                let (id, _) = found?;
                if datasets.contains(&id) && self.engine.head(id).is_none() && log::is_pending(catalog, id)? {
                    match self.unsealed(catalog, id) {
                        Err(Error::KeyUnavailable { .. }) => {}
                        dataset => due.push(dataset?),
                    }
                }
            }
            Ok(due)
        })?;
        due.into_iter()
            .try_for_each(|dataset| self.engine.open_dataset(dataset, Access::Write, User::Replay)?.close())
    }
}
