//! Mounting a dataset, snapshot or volume.

use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::Pool;
use super::serving::ServerHold;
use crate::dataset::catalog::Catalog;
use crate::dataset::mounting::{CanMount, StoredOptions};
use crate::engine::Unsealed;
use crate::format::ids::ObjectId;
use crate::server::{Client, Reply, Request};
use crate::session::expect_reply;
use crate::{Condition, Error, MountOptions, MountPoint, Name, Result, fuse};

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
        std::mem::take(&mut self.server).wait();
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

    /// Where a dataset or snapshot is mounted, if it is, in this namespace and by a server that this user may ask.
    pub fn mount_point(&self, name: &Name) -> Result<Option<PathBuf>> {
        let (id, snapshot) = self.inspect(|catalog, _| catalog.find_files(name))?;
        Ok(self
            .mounted()
            .into_iter()
            .find(|mount| mount.is_here && mount.id == snapshot.unwrap_or(id))
            .map(|mount| mount.directory))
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
}
