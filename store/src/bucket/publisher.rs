//! The writer's thread that publishes, when it does so, and waiting for it.

use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::round::Left;
use super::{Bucket, Keeper};
use crate::format::UNIT;
use crate::{Error, Result};

/// A round begins unasked once this much is waiting, so that uploading keeps pace with a long copy.
const EAGER_UNITS: u64 = 8192;
/// The most that may be unpublished, whatever the cache's size. It bounds a cut's memory, and the lag.
const MAX_UNPUBLISHED_UNITS: u64 = 1 << 18;
const MAX_PRESERVED_UNITS: usize = 4096;
const MAX_FREED_PIECES: usize = 1 << 18;
/// How often a server looks for commits to publish.
const INTERVAL: Duration = Duration::from_millis(500);
/// After this long without a write, a server publishes its intent logs too.
const IDLE_TIME: Duration = Duration::from_secs(4);
/// How long a server waits after a round has failed.
const RETRY_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Queue {
    /// Each request has a number. A round answers all that were made before it began.
    requested: u64,
    answered: u64,
    succeeded: u64,
    wants_logs: bool,
    /// What the last round has left to do.
    left: Left,
    /// Why the last round failed, and when.
    failure: Option<(Error, Instant)>,
    /// Set when a writer is short of room.
    pub is_pressed: bool,
    pub has_flushed: bool,
    last_write: Option<Instant>,
    /// Set once no further round may begin.
    is_stopping: bool,
    /// Set if the round that is under way is to end with its present requests.
    pub is_abandoned: bool,
    thread: Option<JoinHandle<()>>,
}

impl Queue {
    pub(super) fn note_write(&mut self) {
        self.last_write = Some(Instant::now());
    }
}

impl Bucket {
    /// A server publishes unasked, and never gives up on the bucket.
    pub(crate) fn set_serving(&self, is_serving: bool) {
        self.client.is_tireless.store(is_serving, Relaxed);
        self.progress.notify_all();
    }

    pub(super) fn is_serving(&self) -> bool {
        self.client.is_tireless.load(Relaxed)
    }

    fn unpublished_limit(&self) -> u64 {
        (self.link.last_state().settings.cache_bytes / 2 / UNIT as u64).min(MAX_UNPUBLISHED_UNITS)
    }

    fn has_much_log(&self, keeper: &Keeper) -> bool {
        keeper.changes.logged.count() > self.link.last_state().settings.cache_bytes / 4 / UNIT as u64
    }

    fn is_eager(&self, keeper: &Keeper) -> bool {
        keeper.queue.is_pressed
            || keeper.changes.dirty.count() >= EAGER_UNITS.min(self.unpublished_limit() / 2)
            || self.has_much_log(keeper)
    }

    pub(super) fn wake_if_due(&self, keeper: &Keeper) {
        if self.is_eager(keeper) {
            self.progress.notify_all();
        }
    }

    pub(super) fn start_publisher(&self, keeper: &mut Keeper) -> Result<()> {
        let this = self.this.upgrade().ok_or(Error::Aborted)?;
        let thread = thread::Builder::new().name("publisher".into()).spawn(move || this.run_publisher());
        keeper.queue =
            Queue { thread: Some(thread.map_err(Error::host)?), has_flushed: true, ..Queue::default() };
        Ok(())
    }

    /// Waits for the requests that are under way, and abandons the rest of their round.
    pub(super) fn abort_publisher(&self) {
        self.keeper.lock().queue.is_abandoned = true;
        self.stop_publisher();
    }

    /// Waits for the round that is under way. A long job unlocks between its commits, and would upload a round again that it had cut short.
    pub(super) fn stop_publisher(&self) {
        let mut keeper = self.keeper.lock();
        keeper.queue.is_stopping = true;
        let thread = keeper.queue.thread.take();
        drop(keeper);
        self.progress.notify_all();
        drop(thread.map(JoinHandle::join));
    }

    /// Whether a round is due, and if so whether it is to take the logs.
    fn due_round(&self, keeper: &Keeper, has_waited: bool) -> Option<bool> {
        let Keeper { queue, changes, .. } = keeper;
        let takes_logs = queue.wants_logs || self.has_much_log(keeper);
        let may_begin = queue.failure.as_ref().is_none_or(|(_, time)| {
            self.is_serving() && time.elapsed() > RETRY_TIME && self.check_owner().is_ok()
        });
        if queue.requested > queue.answered || (may_begin && self.is_eager(keeper)) {
            return Some(takes_logs);
        } else if !may_begin || !has_waited || !self.is_serving() || self.link.last_state().work.is_none() {
            return None;
        } else if queue.last_write.is_none_or(|time| time.elapsed() > IDLE_TIME) {
            return Some(true);
        }
        ((queue.has_flushed && !changes.dirty.is_empty()) || queue.left != Left::Nothing)
            .then_some(takes_logs)
    }

    fn run_publisher(&self) {
        /// Nobody may wait for ever for a thread that has panicked.
        struct Ending<'a>(&'a Bucket);
        impl Drop for Ending<'_> {
            fn drop(&mut self) {
                self.0.keeper.lock().queue.is_stopping = true;
                self.0.progress.notify_all();
            }
        }
        let (_ending, mut keeper, mut has_waited) = (Ending(self), self.keeper.lock(), false);
        while !keeper.queue.is_stopping {
            let Some(takes_logs) = self.due_round(&keeper, has_waited) else {
                has_waited = self.progress.wait_for(&mut keeper, INTERVAL).timed_out();
                continue;
            };
            let queue = &mut keeper.queue;
            let requested = queue.requested;
            (queue.wants_logs, queue.is_pressed, queue.has_flushed, has_waited) =
                (false, false, false, false);
            let outcome = MutexGuard::unlocked(&mut keeper, || self.round(takes_logs));
            let queue = &mut keeper.queue;
            queue.answered = requested;
            match outcome {
                Ok(left) => (queue.succeeded, queue.left, queue.failure) = (requested, left, None),
                Err(error) => {
                    if self.is_serving() && queue.failure.is_none() {
                        log::error!(
                            "changes are waiting in the cache, because they cannot be published: {error}"
                        );
                    }
                    (queue.has_flushed, queue.wants_logs) = (true, queue.wants_logs || takes_logs);
                    queue.failure = Some((error, Instant::now()));
                }
            }
            self.progress.notify_all();
        }
    }

    /// Holds a writer back while too much is unpublished.
    pub(super) fn await_room(&self) -> Result<()> {
        let (mut keeper, limit) = (self.keeper.lock(), self.unpublished_limit());
        loop {
            let Keeper { changes, queue, .. } = &mut *keeper;
            let is_full = changes.dirty.count() + changes.in_cut.count() > limit
                || changes.freed.pieces() > MAX_FREED_PIECES;
            if !is_full && changes.preserved_units() <= MAX_PRESERVED_UNITS {
                return Ok(());
            }
            self.check_owner()?;
            match &queue.failure {
                Some((error, _)) if !self.is_serving() => return Err(error.duplicate()),
                _ if queue.is_stopping => return Err(Error::Aborted),
                _ => queue.is_pressed |= changes.in_cut.is_empty(),
            }
            self.progress.notify_all();
            self.progress.wait_for(&mut keeper, INTERVAL);
        }
    }

    /// Waits for a round that begins after this call.
    fn request(&self, takes_logs: bool) -> Result<Left> {
        let mut keeper = self.keeper.lock();
        keeper.queue.requested += 1;
        keeper.queue.wants_logs |= takes_logs;
        let own = keeper.queue.requested;
        self.progress.notify_all();
        self.progress
            .wait_while(&mut keeper, |it| it.is_writer && it.queue.answered < own && !it.queue.is_stopping);
        match &keeper.queue {
            queue if queue.succeeded >= own => Ok(queue.left),
            queue => Err(queue.failure.as_ref().map_or(Error::Aborted, |(error, _)| error.duplicate())),
        }
    }

    /// Publishes all but the intent logs.
    pub(super) fn publish_commits(&self) -> Result<()> {
        self.request(false).map(drop)
    }

    /// Whether the cache may hold anything that the bucket lacks.
    pub(crate) fn has_work(&self) -> Result<bool> {
        Ok(self.link.state()?.work.is_some())
    }

    /// Whether this handle has left such work, and has no reason to think that the bucket is out of reach.
    pub(crate) fn has_own_work(&self) -> bool {
        self.link.last_state().work.is_some_and(|work| work.handle == self.id)
            && self.keeper.lock().queue.failure.is_none()
            && self.check_reads().is_ok()
    }

    /// Publishes all that has been written, and finishes any erasure. The caller holds the write lock.
    pub(crate) fn publish(&self) -> Result<()> {
        // A server goes on collecting by itself.
        let enough = if self.is_serving() { Left::Collection } else { Left::Nothing };
        while self.has_work()? {
            match self.request(true) {
                Ok(left) if left > enough => {}
                // A server that is ending may have published the rest.
                Err(error) if self.has_work()? => return Err(error),
                _ => break,
            }
        }
        Ok(())
    }

    /// Publishes all that has been written, for an `fsync`. It waits for no collection, and outlasts any failure.
    pub(crate) fn publish_for_sync(&self) -> Result<()> {
        while self.has_work()?
            && let Err(error) = self.request(true)
        {
            if !self.is_serving() || !matches!(error, Error::Bucket { .. }) {
                return Err(error);
            }
            thread::sleep(RETRY_TIME);
        }
        Ok(())
    }
}
