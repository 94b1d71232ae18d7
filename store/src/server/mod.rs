//! A pool's server: the one process that writes the pool while anything is mounted or shared.
//!
//! It holds the write lock for as long as it lives, and makes other commands' changes for them. It knows
//! nothing of storage: mounts and writers go to the engine, and every other change to its [`Service`].

mod client;
mod connection;
mod listeners;
mod mounts;
mod protocol;
mod served;
mod shared;
mod shares;
mod socket;
#[cfg(test)]
mod tests;

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub(crate) use client::{Client, Job, Patience, Piece};
#[cfg(any(test, fuzzing))]
pub(crate) use protocol::SENT;
pub(crate) use protocol::{Call, NewShare, Reply, Request, decode, encode};
pub(crate) use shared::{Context, Service, Use};
pub(crate) use socket::servers_in_namespace;

use self::listeners::Listeners;
use self::shared::Shared;
use crate::engine::{Budget, Engine};
use crate::txn::ServerId;
use crate::{Error, Result};

/// After this long without changes, the host gets back the space that it has set aside for them.
const IDLE_TIME: Duration = Duration::from_secs(5);

/// A server that runs on threads of this process. It ends once it has no [`Use`] left.
pub(crate) struct Server {
    pub id: ServerId,
    supervisor: JoinHandle<Vec<UnixStream>>,
}

fn spawn<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    thread::Builder::new().name(name.into()).spawn(work).map_err(Error::host)
}

impl Server {
    /// Starts serving, once no other process writes the pool. It fails with [`Error::Served`] if that is a server.
    pub(crate) fn start(
        engine: &Arc<Engine>,
        service: Service,
        budget: Option<Budget>,
        threads: usize,
    ) -> Result<(Self, Use)> {
        let store = engine.store.clone();
        let lock = store.vdev.is_writable().then(|| store.lock_file()).transpose()?;
        let id = ServerId::new(lock.is_none());

        let (mounts, shares, activity, has_left) = Default::default();
        let shared = Arc::new_cyclic(|this: &Weak<Shared>| Shared {
            id,
            listeners: Listeners::new(id, welcome(this.clone())),
            engine: engine.clone(),
            service,
            mounts,
            shares,
            budget,
            threads,
            activity,
            has_left,
        });
        let first_use = shared.enter().ok_or(Error::Aborted)?;
        shared.update_budget();
        shared.listeners.open(&store.vdev).map_err(Error::host)?;
        let announced = store.announce(id)?;

        let bucket = store.vdev.bucket();
        bucket.as_ref().inspect(|bucket| bucket.set_serving(true));
        let mut workers = Vec::new();
        // The threads that answer the kernel, and the programs that make it ask, need cores too.
        for at in 0..=threads / 2 {
            let shared = shared.clone();
            workers.push(if at == 0 {
                spawn("committer", move || commit(&shared))
            } else {
                spawn("writeback", move || write_back(&shared))
            }?);
        }
        log::info!(
            "process {} serves the pool{}",
            id.process(),
            if id.is_read_only() { ", read-only" } else { "" }
        );

        let supervisor = spawn("server", move || {
            shared.has_left.wait_while(&mut shared.activity.lock(), |activity| !activity.is_over());
            let ending = store.announce_ending(id);
            shared.listeners.close();
            bucket.as_ref().inspect(|bucket| bucket.set_serving(false));
            for worker in workers {
                while !worker.is_finished() {
                    shared.engine.wake_all();
                    thread::sleep(Duration::from_micros(200));
                }
            }
            if lock.is_some()
                && let Err(error) = shared.engine.stop_serving()
            {
                log::warn!("freed space was not given back to the host: {error}");
            }
            if let Some(Err(error)) = bucket.filter(|_| lock.is_some()).map(|bucket| bucket.publish()) {
                log::error!("changes are waiting in the cache, until the pool is synced: {error}");
            }
            log::info!("process {} has nothing left to serve", id.process());
            // A command that finds no server must find the write lock free.
            drop((lock, announced, ending));
            std::mem::take(&mut shared.activity.lock().farewells)
        })?;
        Ok((Self { id, supervisor }, first_use))
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.supervisor.is_finished()
    }

    /// Waits until it has ended. An `unmount` that has ended it returns once the connections that this returns are closed.
    pub(crate) fn wait(self) -> Vec<UnixStream> {
        self.supervisor.join().unwrap_or_default()
    }
}

#[cfg(any(test, fuzzing))]
impl Use {
    /// Serves one connection on the caller's thread, so that a panic reaches the caller.
    pub(crate) fn answer(&self, stream: UnixStream) {
        let stream = Arc::new(stream);
        drop(self.0.admit(&stream).map(|alive| connection::serve(&stream, alive)));
    }
}

/// Gives each connection a thread. A server that is ending hangs up.
fn welcome(shared: Weak<Shared>) -> impl Fn(UnixStream) {
    move |stream| {
        let stream = Arc::new(stream);
        let alive = shared.upgrade().and_then(|shared| shared.admit(&stream));
        drop(alive.map(|alive| spawn("client", move || connection::serve(&stream, alive))));
    }
}

fn write_back(shared: &Shared) {
    while !shared.is_ending() {
        shared.engine.await_records();
        shared.engine.write_back();
    }
}

fn commit(shared: &Shared) {
    let mut busy_at = None;
    while !shared.is_ending() {
        shared.engine.await_tick();
        shared.mounts.all().iter().filter_map(|mount| mount.contents.files()).for_each(|files| files.tick());
        if shared.engine.tick() {
            busy_at = Some(Instant::now());
        } else if busy_at.take_if(|at| at.elapsed() > IDLE_TIME).is_some() {
            shared.engine.rest();
        }
        crate::scrub::recount_if_due(&shared.engine);
        shared.engine.follow(false);
    }
}
