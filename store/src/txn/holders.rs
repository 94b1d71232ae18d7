//! The writers and volumes that this process holds open, so that no call waits for one for ever.
//!
//! Whether the thread that waits is also the one that would end the wait cannot be known: a writer can move between
//! threads, and its thread can be waiting for the caller's. So a call waits for as long as a holder is in use, and
//! gives up once all have lain idle for [`IDLE_LIMIT`].

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Store;
use crate::format::ids::{Guid, ObjectId};
use crate::{Condition, Error, Result};

const IDLE_LIMIT: Duration = Duration::from_secs(5);

/// The holders of every pool, whichever handle has opened them.
static HOLDERS: Mutex<Vec<Weak<Holder>>> = Mutex::new(Vec::new());

/// Stands for a writer or volume for as long as it lives.
pub(crate) struct Holder {
    pool: Guid,
    dataset: ObjectId,
    /// `None` during a call.
    idle_since: Mutex<Option<Instant>>,
}

impl Holder {
    /// Counts it as in use during `call`.
    pub(crate) fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        *self.idle_since.lock() = None;
        let outcome = call();
        *self.idle_since.lock() = Some(Instant::now());
        outcome
    }
}

impl Store {
    pub(crate) fn register_holder(&self, dataset: ObjectId) -> Arc<Holder> {
        let holder = Arc::new(Holder {
            pool: self.vdev.label().pool,
            dataset,
            idle_since: Some(Instant::now()).into(),
        });
        let mut holders = HOLDERS.lock();
        holders.retain(|holder| holder.strong_count() > 0);
        holders.push(Arc::downgrade(&holder));
        holder
    }

    /// Ends a wait that began at `start`, if this process has holders of the pool, or of one `dataset`, and all are idle.
    pub(crate) fn check_holders(&self, start: Instant, dataset: Option<ObjectId>) -> Result<()> {
        if start.elapsed() < IDLE_LIMIT {
            return Ok(());
        }
        let mut holders: Vec<_> = HOLDERS.lock().iter().filter_map(Weak::upgrade).collect();
        holders.retain(|it| it.pool == self.vdev.label().pool && dataset.is_none_or(|id| id == it.dataset));
        let is_idle = |holder: &Arc<Holder>| {
            holder.idle_since.lock().is_some_and(|since| since.elapsed() >= IDLE_LIMIT)
        };
        if !holders.is_empty() && holders.iter().all(is_idle) {
            return Err(Error::Busy { reason: Condition::WouldDeadlock.text().into() });
        }
        Ok(())
    }
}
