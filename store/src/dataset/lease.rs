//! The right to change a dataset's files, which a long job can give up for a while.

use std::sync::Arc;

use super::catalog::Catalog;
use super::head::Head;
use super::tidy;
use crate::crypto::Seal;
use crate::format::catalog::Dataset;
use crate::format::ids::{KeyId, ObjectId};
use crate::fs::Fs;
use crate::space::Priority;
use crate::txn::{Freed, Mark, NextKey, Pause, Store, Txn};
use crate::{Cipher, Error, Result};

/// A dataset, and how it was sealed when its key was asked for.
#[derive(Clone)]
pub(crate) struct Unsealed {
    pub id: ObjectId,
    pub seal: Seal,
    suite: Option<(KeyId, Cipher)>,
}

impl Unsealed {
    pub(crate) fn new(id: ObjectId, dataset: &Dataset, seal: Seal) -> Self {
        Self { id, seal, suite: dataset.encryption.map(|encryption| (encryption.key, encryption.cipher)) }
    }

    /// Whether the seal still fits. What was unlocked must not turn into a plain dataset unnoticed.
    pub(crate) fn fits(&self, dataset: &Dataset) -> bool {
        self.suite == dataset.encryption.map(|encryption| (encryption.key, encryption.cipher))
    }

    pub(crate) fn check(&self, catalog: Catalog<'_>) -> Result<()> {
        match catalog.try_dataset(self.id)? {
            Some(dataset) if self.fits(&dataset) => Ok(()),
            _ => Err(Error::Busy { reason: "it was destroyed or re-encrypted in the meantime".into() }),
        }
    }
}

/// Takes the write lock, with the mounts of `datasets` paused. Drop the pauses last.
pub(crate) fn begin_paused(
    store: &Arc<Store>,
    priority: Priority,
    datasets: &[ObjectId],
) -> Result<(Txn, Vec<Pause>)> {
    begin_paused_for(store, priority, datasets, || NextKey::Same)
}

/// The same, for a transaction after which they may have the key that `next` gives.
pub(crate) fn begin_paused_for(
    store: &Arc<Store>,
    priority: Priority,
    datasets: &[ObjectId],
    next: impl Fn() -> NextKey,
) -> Result<(Txn, Vec<Pause>)> {
    // Taken in one order, pauses cannot deadlock.
    let mut datasets = datasets.to_vec();
    datasets.sort();
    datasets.dedup();
    loop {
        let (mut pauses, mut unmounted) = (Vec::new(), Vec::new());
        for &id in &datasets {
            match store.pause(id, next())? {
                Some(pause) => pauses.push(pause),
                None => unmounted.push(id),
            }
        }
        let waiting = (!pauses.is_empty()).then(|| store.mark_mount_waiting()).transpose()?;
        let txn = tidy::begin(store, priority, Freed::GoesBack)?;
        drop(waiting);
        // A mount may have begun during the wait.
        if unmounted
            .iter()
            .try_fold(true, |none, &id| store.server_of(id).map(|server| none && server.is_none()))?
        {
            return Ok((txn, pauses));
        }
    }
}

/// Takes the write lock, with every mount of the pool paused.
pub(crate) fn begin_all_paused(store: &Arc<Store>, priority: Priority) -> Result<(Txn, Vec<Pause>)> {
    loop {
        let in_use = store.in_use()?;
        let begun = begin_paused(store, priority, &in_use)?;
        if store.in_use()?.iter().all(|id| in_use.contains(id)) {
            return Ok(begun);
        }
    }
}

/// Its fields are dropped in order: the write lock goes before the mount resumes.
pub(crate) struct Lease {
    head: Option<Head>,
    /// Held from the first time that it steps aside.
    copying: Option<Mark>,
    pauses: Vec<Pause>,
    store: Arc<Store>,
    dataset: Unsealed,
    priority: Priority,
    is_lost: bool,
}

impl Lease {
    pub(crate) fn take(store: Arc<Store>, dataset: Unsealed, priority: Priority) -> Result<Self> {
        let mut lease =
            Self { head: None, copying: None, pauses: Vec::new(), store, dataset, priority, is_lost: false };
        lease.head()?;
        Ok(lease)
    }

    pub(crate) fn store(&self) -> &Arc<Store> {
        &self.store
    }

    /// The dataset, unless the lease has stepped aside.
    pub(crate) fn held(&self) -> Option<&Head> {
        self.head.as_ref()
    }

    /// The dataset. After a step aside this waits for the write lock, and others may have changed it.
    pub(crate) fn head(&mut self) -> Result<&mut Head> {
        if self.head.is_none() && !self.is_lost {
            self.is_lost = true;
            let pauses;
            let txn;
            (txn, pauses) = begin_paused(&self.store, self.priority, &[self.dataset.id])?;
            self.dataset.check(Catalog(&txn.catalog))?;
            self.head = Some(Head::open(txn, self.dataset.id, self.dataset.seal.clone(), self.priority)?);
            (self.pauses, self.is_lost) = (pauses, false);
        }
        self.head.as_mut().ok_or(Error::Aborted)
    }

    /// Commits, and lets others write until the next [`Self::head`]. What is half made must be an orphan.
    pub(crate) fn step_aside(&mut self) -> Result<()> {
        if self.copying.is_none() {
            self.copying = Some(self.store.mark_copying(self.dataset.id)?);
        }
        // The inode numbers that are handed out must be committed, even if nothing bears one yet.
        let committed =
            self.head.take().map_or(Ok(()), |mut head| head.change(Fs::sync).and_then(|()| head.commit()));
        self.is_lost |= committed.is_err();
        self.pauses.clear();
        committed
    }

    pub(crate) fn commit(mut self) -> Result<()> {
        match self.head.take() {
            None if self.is_lost => Err(Error::Aborted),
            head => head.map_or(Ok(()), Head::commit),
        }
    }
}
