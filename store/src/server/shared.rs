//! What a server's threads share, and what keeps the server alive.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Receiver;
use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::listeners::Listeners;
use super::mounts::Mounts;
use super::protocol::Call;
use super::served::Served;
use super::shares::Shares;
use crate::engine::{Budget, Engine};
use crate::txn::ServerId;
use crate::{Progress, Result};

/// How long the last `unmount` waits for the server to notice that other connections have closed.
const CLOSING_TIME: Duration = Duration::from_secs(5);

/// The server's side of a call.
pub(crate) struct Context<'a> {
    pub files: Vec<OwnedFd>,
    pub progress: &'a Progress,
    pub input: Receiver<Vec<u8>>,
    pub notice: &'a dyn Fn(Vec<u8>),
}

/// Makes the changes that clients call for, and returns their encoded outcomes.
pub(crate) type Service = Box<dyn Fn(Call, Context<'_>) -> Result<Vec<u8>> + Send + Sync>;

#[derive(Default)]
pub(super) struct Activity {
    /// How many mounts, shares, connections and owners there are.
    uses: usize,
    /// The connections among them.
    connections: Vec<Arc<UnixStream>>,
    pub is_ending: bool,
    /// The connections that are to be closed once the server has ended.
    pub farewells: Vec<UnixStream>,
}

pub(super) struct Shared {
    pub id: ServerId,
    pub engine: Arc<Engine>,
    pub service: Service,
    pub mounts: Mounts,
    pub shares: Shares,
    pub listeners: Listeners,
    /// The budget that it was started with, if it was given one. Otherwise its mounts decide.
    pub budget: Option<Budget>,
    pub threads: usize,
    pub activity: Mutex<Activity>,
    pub has_left: Condvar,
}

/// Keeps a server from ending, for a connection if it has one.
pub(crate) struct Use(pub(super) Arc<Shared>, Option<Arc<UnixStream>>);

impl Shared {
    /// `None` if the server is ending.
    pub(super) fn enter(self: &Arc<Self>) -> Option<Use> {
        let mut activity = self.activity.lock();
        activity.uses += usize::from(!activity.is_ending);
        (!activity.is_ending).then(|| Use(self.clone(), None))
    }

    /// The same for a connection.
    pub(super) fn admit(self: &Arc<Self>, stream: &Arc<UnixStream>) -> Option<Use> {
        let mut alive = self.enter()?;
        self.activity.lock().connections.push(alive.1.insert(stream.clone()).clone());
        Some(alive)
    }

    /// All that is mounted or shared.
    pub(super) fn served(&self) -> impl Iterator<Item = Served> {
        self.mounts.all().into_iter().map(|mount| mount.served()).chain(self.shares.all())
    }

    pub(super) fn is_ending(&self) -> bool {
        self.activity.lock().is_ending
    }

    /// Gives the engine the budget that now applies, and returns that.
    pub(super) fn update_budget(&self) -> Budget {
        let budget = self.budget.or(self.mounts.budget()).unwrap_or(Budget::DEFAULT);
        self.engine.serve_within(budget);
        budget
    }
}

impl Use {
    /// Has the server end if this is its last use, and close `stream` when it has. False if it goes on.
    pub(super) fn end_if_last(&self, stream: &UnixStream) -> bool {
        let mut activity = self.0.activity.lock();
        // A connection that closed a moment ago counts until its thread has run, and may be this very command's.
        let is_closing = |it: &mut Activity| it.uses > 1 && it.uses == 1 + it.closed_besides(stream);
        self.0.has_left.wait_while_for(&mut activity, is_closing, CLOSING_TIME);
        let kept = (activity.uses == 1).then(|| stream.try_clone().ok()).flatten();
        activity.is_ending = kept.is_some();
        activity.farewells.extend(kept);
        activity.is_ending
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        let mut activity = self.0.activity.lock();
        activity.uses -= 1;
        if let Some(own) = &self.1 {
            activity.connections.retain(|stream| !Arc::ptr_eq(stream, own));
        }
        activity.is_ending |= activity.uses == 0;
        self.0.has_left.notify_all();
    }
}

impl Activity {
    pub(super) fn is_over(&self) -> bool {
        self.is_ending && self.uses == 0
    }

    /// How many of the other connections their clients have closed.
    fn closed_besides(&self, own: &UnixStream) -> usize {
        let others = self.connections.iter().filter(|stream| !std::ptr::eq(&***stream, own));
        let mut polled: Vec<_> = others.map(|stream| PollFd::new(stream, PollFlags::empty())).collect();
        poll(&mut polled, Some(&Timespec::default())).unwrap_or(0)
    }
}
