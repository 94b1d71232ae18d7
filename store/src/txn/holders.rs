//! The writers and volumes that this process holds open, so that no call waits for one for ever.
//!
//! Whether the thread that waits is also the one that would end the wait cannot be known: a writer can move between
//! threads, and its thread can be waiting for the caller's. So a call waits for as long as a holder is in use, and
//! gives up once all have lain idle: soon if its own thread was the last to use them, and otherwise only after long,
//! since another thread's writer may just be waiting for its input.

use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Store;
use crate::format::ids::{Guid, ObjectId};
use crate::{Condition, Error, Result};

const OWN_IDLE_LIMIT: Duration = Duration::from_secs(5);
const OTHERS_IDLE_LIMIT: Duration = Duration::from_secs(30);

/// The holders of every pool, whichever handle has opened them.
static HOLDERS: Mutex<Vec<Weak<Holder>>> = Mutex::new(Vec::new());

/// Stands for a writer or volume for as long as it lives.
pub(crate) struct Holder {
    pool: Guid,
    dataset: ObjectId,
    /// When its last call ended, and on which thread. `None` during a call.
    idle_since: Mutex<Option<(Instant, ThreadId)>>,
}

impl Holder {
    /// Counts it as in use during `call`.
    pub(crate) fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        *self.idle_since.lock() = None;
        let outcome = call();
        *self.idle_since.lock() = Some((Instant::now(), thread::current().id()));
        outcome
    }
}

impl Store {
    pub(crate) fn register_holder(&self, dataset: ObjectId) -> Arc<Holder> {
        let holder = Arc::new(Holder {
            pool: self.vdev.label().pool,
            dataset,
            idle_since: Some((Instant::now(), thread::current().id())).into(),
        });
        let mut holders = HOLDERS.lock();
        holders.retain(|holder| holder.strong_count() > 0);
        holders.push(Arc::downgrade(&holder));
        holder
    }

    /// Ends a wait that began at `start`, if this process has holders of the pool, or of one `dataset`, and all are idle.
    pub(crate) fn check_holders(&self, start: Instant, dataset: Option<ObjectId>) -> Result<()> {
        if start.elapsed() < OWN_IDLE_LIMIT {
            return Ok(());
        }
        let mut holders: Vec<_> = HOLDERS.lock().iter().filter_map(Weak::upgrade).collect();
        holders.retain(|it| it.pool == self.vdev.label().pool && dataset.is_none_or(|id| id == it.dataset));
        let is_idle = |holder: &Arc<Holder>| {
            holder.idle_since.lock().is_some_and(|(since, user)| {
                let limit = if user == thread::current().id() { OWN_IDLE_LIMIT } else { OTHERS_IDLE_LIMIT };
                since.max(start).elapsed() >= limit
            })
        };
        if !holders.is_empty() && holders.iter().all(is_idle) {
            return Err(Error::Busy { reason: Condition::WouldDeadlock.text().into() });
        }
        Ok(())
    }
}
