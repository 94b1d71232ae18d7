//! Finding or starting a pool's server, and asking it what it serves.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Pool;
use crate::crypto::MasterKey;
use crate::dataset::catalog::Catalog;
use crate::dataset::listing::Mounted;
use crate::engine::Budget;
use crate::format::ids::KeyId;
use crate::server::{Client, Patience, Reply, Request, Server, Use};
use crate::session::expect_reply;
use crate::txn::{ServerId, Store};
use crate::{Condition, Error, MountPoint, Result};

/// A server on this process's threads. Whoever holds it last waits for it to end.
struct OwnServer(Server, Arc<Store>);

/// The servers that run in this process.
static OWN_SERVERS: Mutex<Vec<(ServerId, Weak<OwnServer>)>> = Mutex::new(Vec::new());

/// A mount's or share's hold on the pool's server, which is empty unless that runs in this process.
#[derive(Default)]
pub(super) struct ServerHold(Option<Arc<OwnServer>>);

impl ServerHold {
    pub(super) fn is_here(&self) -> bool {
        self.0.is_some()
    }

    /// Waits until the server has ended, if this was the last hold on it.
    pub(super) fn wait(self) {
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

/// Keeps a pool served, with or without mounts. From [`Pool::serve`].
#[doc(hidden)]
pub struct Serving {
    server: Server,
    alive: Option<Use>,
}

impl Serving {
    #[cfg(any(test, fuzzing))]
    pub(crate) fn answer(&self, stream: std::os::unix::net::UnixStream) {
        self.alive.as_ref().expect("the server is kept alive").answer(stream);
    }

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

impl Pool {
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
        let budget = memory_bytes.map(Budget::asked);
        match Server::start(&self.engine, self.service(), budget, self.threads) {
            Err(Error::Served { process }) => {
                Err(Error::refused(&self.name, format!("process {process} serves it already")))
            }
            started => started.map(|(server, alive)| Serving { server, alive: Some(alive) }),
        }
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
}
