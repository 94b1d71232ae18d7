//! Mounting, and what other calls must do about mounts and the logs that they leave.

use std::path::{Path, PathBuf};

use super::Pool;
use crate::crypto::MasterKey;
use crate::dataset::books::absorb_log;
use crate::dataset::catalog::Catalog;
use crate::dataset::lease::{Unsealed, begin_paused};
use crate::dataset::{log, users};
use crate::format::ids::{KeyId, ObjectId};
use crate::live::{Budget, Subject};
use crate::space::Priority;
use crate::txn::protocol::Request;
use crate::txn::{NextKey, Txn};
use crate::{DatasetName, Error, Mount, MountOptions, MountPoint, Name, Result};

impl Pool {
    /// Mounts a dataset or snapshot on a directory, through FUSE. An encrypted one must be unlocked.
    ///
    /// Other handles and processes of the same user can go on using the pool. A snapshot, and a
    /// dataset with `readonly=on` or in a pool that cannot be written, is mounted read-only.
    pub fn mount(&self, name: &Name, directory: impl AsRef<Path>, options: &MountOptions) -> Result<Mount> {
        let directory = self.check_mount_point(directory.as_ref())?;
        self.store.await_unmounted()?;
        let subject = self.inspect(|catalog, _| {
            let (id, snapshot) = catalog.find_files(name)?;
            Ok(Subject {
                dataset: self.unsealed(catalog, id)?,
                snapshot,
                is_read_only: options.is_read_only || !self.store.volume.is_writable(),
                budget: Budget(options.memory_bytes.try_into().unwrap_or(usize::MAX)),
                threads: self.threads,
            })
        })?;
        Mount::new(&self.store, name, subject, &directory, options)
    }

    /// Where a dataset or snapshot is mounted, if it is, and by this user.
    pub fn mount_point(&self, name: &Name) -> Result<Option<PathBuf>> {
        let (id, snapshot) = self.inspect(|catalog, _| catalog.find_files(name))?;
        Ok(self.store.mount_point(snapshot.unwrap_or(id)))
    }

    fn check_mount_point(&self, given: &Path) -> Result<PathBuf> {
        let refused =
            |problem: &str| Error::refused(given.display(), format!("'{}' {problem}", given.display()));
        let directory = given.canonicalize().map_err(|error| match error.raw_os_error() {
            Some(libc::ENOTCONN) => {
                refused("is a mount whose server has died; use 'cenote unmount' on it first")
            }
            Some(libc::ENOENT) => refused("does not exist; make the directory first"),
            _ => Error::host(error),
        })?;
        let is_beneath = |path: &Path| path.canonicalize().is_ok_and(|path| path.starts_with(&directory));
        if MountPoint::all()?.iter().any(|point| point.directory == directory) {
            Err(refused(
                "is busy: something is mounted there, or was until its server died; unmount that first",
            ))
        } else if !directory.is_dir() {
            Err(refused("is not a directory"))
        } else if self.store.volume.members().any(|member| is_beneath(member.path())) {
            Err(refused("holds the pool's file, which the mount would hide"))
        } else {
            Ok(directory)
        }
    }

    pub(super) fn unsealed(&self, catalog: Catalog<'_>, id: ObjectId) -> Result<Unsealed> {
        let dataset = catalog.dataset(id)?;
        Ok(Unsealed::new(id, &dataset, self.unlocked.seal(catalog, id, &dataset)?))
    }

    /// The datasets that have `fsync`ed changes in a log that this handle has no key for. Their
    /// servers died. A snapshot lacks those changes until something with the key has written or mounted.
    pub fn locked_logs(&self) -> Result<Vec<DatasetName>> {
        self.inspect(|catalog, _| {
            let mut names = Vec::new();
            for found in log::all(catalog) {
                let (id, _) = found?;
                if self.store.server_of(id)?.is_none()
                    && self.unsealed(catalog, id).is_err()
                    && log::is_pending(catalog, id)?
                {
                    names.push(catalog.name_of(id)?);
                }
            }
            Ok(names)
        })
    }

    /// A master key, from a mount of this user's that holds it.
    pub(super) fn key_of_a_mount(&self, key: KeyId) -> Result<Option<MasterKey>> {
        let mounted = self.inspect(|catalog, _| users::mounts_under(&self.store, catalog, key))?;
        let offered = mounted.into_iter().filter_map(|id| self.store.peer(id).ok()??.key());
        Ok(offered.map(|bytes| MasterKey::from_bytes(&bytes)).find(|master| master.id() == key))
    }

    pub(super) fn check_no_mount_holds(&self, key: KeyId) -> Result<()> {
        self.store.await_unmounted()?;
        match self.inspect(|catalog, _| users::mounts_under(&self.store, catalog, key))?.is_empty() {
            true => Ok(()),
            false => Err(Error::Busy { reason: "a mount holds its key; unmount that first".into() }),
        }
    }

    /// Has a dataset's mount, if any, make its writes readable. One that cannot has its log read.
    pub(super) fn publish_mount(&self, name: &DatasetName) -> Result<()> {
        let id = self.inspect(|catalog, _| catalog.try_find(name))?;
        id.into_iter().for_each(|id| drop(self.store.tell_server(id, &Request::Sync)));
        Ok(())
    }

    /// Brings a dataset's stored tree up to date with its mount, or with its log.
    pub(super) fn bring_up_to_date(&self, name: &DatasetName) -> Result<()> {
        let id = self.inspect(|catalog, _| catalog.find(name))?;
        self.store.tell_server(id, &Request::Commit)?;
        let is_left =
            |catalog: Catalog<'_>| Ok(self.store.server_of(id)?.is_none() && log::is_pending(catalog, id)?);
        if self.inspect(|catalog, _| is_left(catalog))? {
            let (mut txn, pauses) = begin_paused(&self.store, Priority::Remove, &[id])?;
            let absorbed = self.absorb_logs(&mut txn, &[id]);
            drop((txn, pauses));
            absorbed?;
        }
        Ok(())
    }

    /// Makes the logs of `datasets` part of their trees, where the key is at hand. Their mounts must be paused.
    pub(super) fn absorb_logs(&self, txn: &mut Txn, datasets: &[ObjectId]) -> Result<()> {
        let logs: Vec<_> = log::all(Catalog(&txn.catalog)).collect::<Result<_>>()?;
        logs.into_iter().filter(|(id, _)| datasets.contains(id)).try_for_each(|(id, _)| {
            match self.unsealed(Catalog(&txn.catalog), id) {
                Err(Error::KeyUnavailable { .. }) => Ok(()),
                dataset => absorb_log(txn, id, &dataset?.seal),
            }
        })
    }

    /// Has every mount take up changed properties. One that cannot be told does so at its next commit.
    pub(super) fn refresh_mounts(&self) {
        for id in self.store.in_use().unwrap_or_default() {
            drop(self.store.pause(id, NextKey::Same));
        }
    }
}
