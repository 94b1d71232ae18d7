//! Making each change to a pool where its writer is: in this process, or in the pool's server.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::de::DeserializeOwned;

use super::Pool;
use super::operations::{Envelope, Operation};
use crate::server::{self, Call, Client, Job, Patience, Request};
use crate::txn::Store;
use crate::user::UserIds;
use crate::{Error, Progress, Result};

/// Returns once the bucket, if the pool is in one, has all that has been committed.
pub(super) fn publish(store: &Arc<Store>) -> Result<()> {
    try_publish(store).map_err(|error| error.unpublished("the changes"))
}

fn try_publish(store: &Arc<Store>) -> Result<()> {
    let Some(bucket) = store.vdev.bucket() else { return Ok(()) };
    while bucket.has_work()? {
        if let Some(mut client) = Client::to_writer(store, Patience::Endless)? {
            return client.ask_patiently(&Request::Publish).map(drop);
        }
        match store.lock_file() {
            Err(Error::Served { .. }) => {}
            lock => return lock.and_then(|_lock| bucket.publish()),
        }
    }
    Ok(())
}

impl Pool {
    /// Makes a change, and returns its outcome.
    pub(super) fn perform<T: DeserializeOwned>(&self, operation: &Operation) -> Result<T> {
        self.perform_job(operation, None)
    }

    /// The same, for a change that may take long if it is given `progress`. If a server starts
    /// between two of its commits, the operation is begun again there.
    pub(super) fn perform_job<T: DeserializeOwned>(
        &self,
        operation: &Operation,
        progress: Option<&Progress>,
    ) -> Result<T> {
        let ignore = &mut |_: &[u8]| {};
        let outcome = self.here_or_there(
            || operation.run(self, progress.unwrap_or(&Progress::default())),
            |client| {
                self.call(
                    client,
                    operation,
                    None,
                    progress.map(|progress| Job { progress, input: None, notice: ignore }),
                )
            },
        )?;
        // A reader that has a mount commit need not wait for the bucket.
        if !matches!(operation, Operation::Commit { .. }) {
            self.publish()?;
        }
        server::decode(&outcome).map_err(Error::host)
    }

    /// Runs `there` if the pool has a server, and otherwise `here`, unless that finds that one has started.
    pub(super) fn here_or_there<T>(
        &self,
        mut here: impl FnMut() -> Result<T>,
        there: impl FnOnce(Client) -> Result<T>,
    ) -> Result<T> {
        loop {
            if let Some(client) = self.client()? {
                return there(client);
            }
            match here() {
                Err(Error::Served { .. }) if self.client_ids.is_none() => {}
                outcome => {
                    self.engine.refresh();
                    return outcome;
                }
            }
        }
    }

    /// A connection to the server that writes the pool, if there is one and this is not it.
    pub(super) fn client(&self) -> Result<Option<Client>> {
        if self.client_ids.is_some() {
            return Ok(None);
        }
        self.store.vdev.check_writable()?;
        Client::to_writer(&self.store, Patience::Endless)
    }

    /// Has a server run an operation. `file` is one that the operation needs.
    pub(super) fn call(
        &self,
        client: Client,
        operation: &Operation,
        file: Option<OwnedFd>,
        job: Option<Job<'_>>,
    ) -> Result<Vec<u8>> {
        self.call_with(client, operation, file.into_iter().collect(), job)
    }

    /// The same, for an operation that needs any number of files.
    pub(super) fn call_with(
        &self,
        client: Client,
        operation: &Operation,
        own_files: Vec<OwnedFd>,
        job: Option<Job<'_>>,
    ) -> Result<Vec<u8>> {
        let members = self.store.vdev.members().filter(|_| operation.needs_members());
        let members = members.filter_map(|member| {
            Some((std::path::absolute(member.path()).ok()?.into_os_string(), OwnedFd::from(member.reopen()?)))
        });
        let (paths, files): (Vec<_>, Vec<_>) = members.unzip();
        let keys = self
            .unlocked
            .all()
            .into_iter()
            .filter(|_| operation.needs_keys())
            .map(|master| master.to_bytes());
        let call = Call {
            operation: server::encode(&Envelope(operation, paths, UserIds::own())),
            keys: keys.collect(),
            threads: self.threads,
            is_job: false,
        };
        let outcome =
            client.call(call, &files.iter().chain(&own_files).map(AsFd::as_fd).collect::<Vec<_>>(), job)?;
        self.store
            .has_committed
            .fetch_or(!matches!(operation, Operation::Commit { .. } | Operation::Check), Relaxed);
        if matches!(
            operation,
            Operation::Destroy { .. }
                | Operation::Rollback { .. }
                | Operation::EraseAfterRecrypt { .. }
                | Operation::AbortReceive { .. }
                | Operation::Receive { options: crate::ReceiveOptions { prune: true, .. }, .. }
        ) {
            // The keys that the kernel holds are this user's, and out of the server's reach.
            self.inspect(|catalog, _| self.unlocked.unload_unused(catalog))?;
        }
        Ok(outcome)
    }
}
