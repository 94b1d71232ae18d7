//! Reaching the server of a mount, to tell how that stands or to end it. The pool need not be open.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::Pool;
use crate::dataset::listing::Mounted;
use crate::server::{Client, Patience, Request, servers_in_namespace};
use crate::txn::LONG_WAIT;
use crate::{Condition, Error, MountPoint, Name, Result};

/// How a mount stands.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MountState {
    /// It is on its directory, and has a server.
    Live,
    /// It is on no directory here, but another namespace or a program that had it open still uses it.
    Lingering,
    /// It is on its directory, and its server has died.
    Dead,
}

/// What an unmount does about programs that are using the mount.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// It fails.
    IfIdle,
    /// What they have written is kept, and their later calls fail.
    Forced,
}

impl Urgency {
    /// As a flag `-f` chooses.
    pub fn forced_if(is_forced: bool) -> Self {
        if is_forced { Self::Forced } else { Self::IfIdle }
    }
}

/// The servers that this process can reach, and what they have mounted.
#[doc(hidden)]
pub struct Servers {
    servers: Vec<Answer>,
}

impl From<&Mounted> for MountPoint {
    fn from(mount: &Mounted) -> Self {
        Self { name: mount.name.clone(), directory: mount.directory.clone(), device: mount.device }
    }
}

impl MountPoint {
    /// How it stands, given whether a server has claimed it.
    fn state(&self, is_served: bool) -> MountState {
        if !is_served && self.is_dead() { MountState::Dead } else { MountState::Live }
    }

    /// Whether its server has died. One that is stopped never answers, and is taken to be alive.
    fn is_dead(&self) -> bool {
        let Ok(directory) = rustix::fs::open(&self.directory, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        else {
            return false;
        };
        let (owner, (sender, answer)) = (self.owner(), crossbeam_channel::bounded(1));
        let probe = move || {
            // A mount without `allow_other` answers `statfs` of anybody but its owner with zeros, and asks no server.
            // This thread alone takes on the owner's ids, as only root can.
            if let Some((user, group)) = owner.filter(|_| rustix::process::geteuid().is_root()) {
                let _ = rustix::thread::set_thread_res_gid(group, group, group)
                    .and_then(|()| rustix::thread::set_thread_res_uid(user, user, user));
            }
            sender.send(rustix::fs::fstatfs(&directory).map(drop))
        };
        drop(std::thread::Builder::new().spawn(probe));
        matches!(answer.recv_timeout(LONG_WAIT / 4), Ok(Err(Errno::NOTCONN | Errno::CONNABORTED)))
    }
}

impl Pool {
    /// Unmounts a dataset or snapshot, whichever process has mounted it, and waits until every write is durable.
    /// It fails while a program is using the mount.
    pub fn unmount(&self, name: &Name) -> Result<()> {
        let (dataset, snapshot) = self.inspect(|catalog, _| catalog.find_files(name))?;
        let servers = Servers::of(self);
        let mut mounts = servers.servers.iter().flat_map(|(_, mounts)| mounts);
        let point =
            mounts.find(|it| it.is_here && it.id == snapshot.unwrap_or(dataset)).map(MountPoint::from);
        servers.unmount(
            &point.ok_or_else(|| Error::refused(name, Condition::NotMounted.text()))?,
            Urgency::IfIdle,
        )
    }
}

/// A server, and what it has mounted.
type Answer = (Client, Vec<Mounted>);

fn out_of_reach() -> Error {
    Error::Busy { reason: Condition::ServerOutOfReach.text().into() }
}

fn ask(mut client: Client) -> Result<Answer> {
    client.mounts().map(|mounts| (client, mounts))
}

/// Asks every server in this network namespace at once, so that one which is stopped delays no other's answer.
fn ask_nearby() -> impl Iterator<Item = Result<Answer>> {
    let (sender, answers) = crossbeam_channel::unbounded();
    for server in servers_in_namespace() {
        let own = sender.clone();
        let ask = move || drop(own.send(Client::to_nearby(server, Patience::Brief).and_then(ask)));
        if std::thread::Builder::new().spawn(ask.clone()).is_err() {
            ask();
        }
    }
    answers.into_iter()
}

impl Servers {
    /// The mounts that are on a directory here, and then those that linger, by what every server in this network
    /// namespace says. `notify` hears of each that does not answer, and is passed over.
    pub fn survey(notify: impl Fn(&str)) -> Result<Vec<(MountPoint, MountState)>> {
        let tell = |error: &Error| {
            if let Error::Served { process } = error {
                notify(&format!("process {process}, a pool's server"));
            }
        };
        // A connection keeps its server alive, so each is closed before the wait for the next answer.
        let answers = ask_nearby().flat_map(|answer| answer.inspect_err(tell));
        let by_server: BTreeMap<_, _> = answers.map(|(client, mounts)| (client.server.0, mounts)).collect();
        let served: Vec<_> = by_server.into_values().flatten().collect();
        let attached = MountPoint::all()?.into_iter().map(|point| {
            let state = point.state(served.iter().any(|mount| mount.device == point.device));
            (point, state)
        });
        let lingering = served.iter().filter(|mount| mount.share.is_none() && !mount.is_here);
        Ok(attached.chain(lingering.map(|mount| (mount.into(), MountState::Lingering))).collect())
    }

    /// Finds the server of one mount, if it answers in this network namespace. `notify` hears of later waits for it.
    pub fn of_mount(point: &MountPoint, notify: impl Fn(&str) + Send + Sync + 'static) -> Self {
        let mut own =
            ask_nearby().flatten().find(|(_, mounts)| mounts.iter().any(|it| it.device == point.device));
        if let Some((client, _)) = &mut own {
            client.set_notify(Arc::new(notify));
        }
        Self { servers: own.into_iter().collect() }
    }

    /// Asks the servers that run in this process.
    pub fn in_this_process() -> Self {
        let own = servers_in_namespace().into_iter().filter(|server| server.process() == std::process::id());
        Self {
            servers: own
                .flat_map(|server| Client::to_nearby(server, Patience::Endless).and_then(ask))
                .collect(),
        }
    }

    /// Asks a pool's own servers, wherever they listen, and waits for them.
    pub fn of(pool: &Pool) -> Self {
        Self { servers: pool.clients(Patience::Endless).into_iter().flat_map(ask).collect() }
    }

    /// What these servers have mounted, each with whether it is on a directory here.
    pub fn mounts(&self) -> impl Iterator<Item = (MountPoint, bool)> {
        let mounts = self.servers.iter().flat_map(|(_, mounts)| mounts);
        mounts.filter(|mount| mount.share.is_none()).map(|mount| (mount.into(), mount.is_here))
    }

    /// Whether one of them serves a mount.
    pub fn serves(&self, point: &MountPoint) -> bool {
        self.servers.iter().flat_map(|(_, mounts)| mounts).any(|mount| mount.device == point.device)
    }

    /// Has the server of a mount take `bytes` as that mount's `memory` option.
    pub(super) fn set_memory(self, point: &MountPoint, bytes: u64) -> Result<()> {
        let (mut client, _) = self.select(point)?.ok_or_else(out_of_reach)?;
        client.ask(&Request::Memory(bytes)).map(drop)
    }

    /// A connection whose next requests are about a mount, if one of them serves it.
    fn select(self, point: &MountPoint) -> Result<Option<(Client, Mounted)>> {
        let own = self.servers.into_iter().find_map(|(client, mounts)| {
            Some((client, mounts.into_iter().find(|mount| mount.device == point.device)?))
        });
        let Some((mut client, mount)) = own else { return Ok(None) };
        client.set_patience(Patience::Endless);
        client.ask(&Request::Select { device: point.device })?;
        Ok(Some((client, mount)))
    }

    /// How a mount that is on a directory stands.
    pub fn state_of(&self, point: &MountPoint) -> MountState {
        point.state(self.serves(point))
    }

    /// Unmounts, and waits until every write is durable. What a dead server has left is in its log, and needs nothing done.
    pub fn unmount(self, point: &MountPoint, urgency: Urgency) -> Result<()> {
        let Some((mut client, mount)) = self.select(point)? else {
            return if point.is_dead() { point.detach(true) } else { Err(out_of_reach()) };
        };

        // A bind mount or another namespace may have files open.
        client.gather_writes(vec![mount.id])?;
        match point.detach(false) {
            Err(Error::Busy { .. }) if urgency == Urgency::Forced && point.mount_beneath().is_none() => {
                // The kernel drops its cache with the connection, so it must hold no write by then.
                client.ask(&Request::RefuseWrites)?;
                client.gather_writes(vec![mount.id])?;
                point.cut_off()
            }
            detached => detached,
        }?;
        let loss = client.conclude(&Request::Unmounted, "it is unmounted, and its writes")?;
        loss.map_or(Ok(()), |cause| Err(Error::WritesLost { cause }))
    }

    /// Ends every share of these servers, for a process that has been told to stop. Their logs say how that went.
    pub fn unshare_all(self) {
        for (mut client, served) in self.servers {
            for share in served.iter().filter(|it| it.share.is_some()) {
                let _ = client.ask_patiently(&Request::Unshare(share.id));
            }
        }
    }
}
