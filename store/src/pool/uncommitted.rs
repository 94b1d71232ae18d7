//! Bringing in the writes that are not committed yet: those in the kernel's cache, in a mount, or in the log of one that died.

use super::Pool;
use super::operations::Operation;
use crate::dataset::catalog::Catalog;
use crate::dataset::log;
use crate::engine::{Access, Cut};
use crate::format::ids::ObjectId;
use crate::server::{Client, Patience};
use crate::txn::User;
use crate::{DatasetName, Error, Name, Result};

impl Pool {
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
