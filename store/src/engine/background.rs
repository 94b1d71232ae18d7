//! The work that a server does between requests: storing records, removing orphans and committing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Engine;
use super::commit::Cut;
use super::head::Head;
use super::storing::Size;

/// How long a change may wait for its commit.
const COMMIT_DELAY: Duration = Duration::from_secs(3);
/// How often to look for work that nothing has woken the thread for.
const INTERVAL: Duration = Duration::from_millis(250);
/// A dataset that has dropped this many blocks is committed without delay, so that their space comes back.
const DROPPED_BLOCKS: usize = 256;
/// A log that no `fsync` has used for this long is freed.
const LOG_LIFETIME: Duration = Duration::from_secs(60);

impl Engine {
    /// Waits until there may be records to store.
    pub(crate) fn await_records(&self) {
        let _ = self.records_alarm.1.recv_timeout(4 * INTERVAL);
    }

    /// Waits until [`Self::tick`] is due.
    pub(crate) fn await_tick(&self) {
        let _ = self.commit_alarm.1.recv_timeout(INTERVAL);
    }

    /// Stores the records that are over the budget's eager share. Several threads may do this at once.
    pub(crate) fn write_back(&self) {
        let eager_bytes = self.budget().eager_bytes();
        if self.account.totals(|totals| totals.record_memory) <= eager_bytes as u64 / 2 {
            return;
        }
        // Records that find no room wait in memory, and the commit reports that.
        for head in self.writable_heads() {
            if head.may_trickle.swap(false, Relaxed) {
                drop(self.start_batch(&head, eager_bytes / 2, Size::Excess));
            }
            drop(self.start_storing(&head, eager_bytes));
        }
    }

    /// Has about as much stored as an `fsync` has just logged. A whole batch of
    /// scattered records would keep the disk from the next `fsync` for several times as long.
    pub(super) fn trickle_soon(&self, head: &Head, record_bytes: u64) {
        if record_bytes > self.budget().eager_bytes() as u64 / 2 {
            head.may_trickle.store(true, Relaxed);
            let _ = self.records_alarm.0.try_send(());
        }
    }

    /// Removes orphans, and commits if that is due. Returns whether any dataset has uncommitted changes.
    pub(crate) fn tick(&self) -> bool {
        let mut heads = self.writable_heads();
        heads.retain(|head| head.check().is_ok());
        let (mut is_changed, mut is_due) = (false, !self.losses.lock().is_empty());
        for head in &heads {
            let has_removed =
                head.has_orphans().is_ok_and(|has_orphans| has_orphans && self.remove_orphans(head).is_ok());
            let age = Self::age_of_changes(head);
            let has_dropped = || {
                head.state().is_ok_and(|state| state.files.fs.tree.changes().released.len() >= DROPPED_BLOCKS)
            };
            is_changed |= age.is_some();
            is_due |= age.is_some_and(|age| age >= COMMIT_DELAY) || (has_removed && has_dropped());
            let Some(mut log) = head.log.try_lock() else { continue };
            let idle = log.last_used.map_or(Duration::ZERO, |used| used.elapsed());
            if idle >= LOG_LIFETIME {
                (log.wanted_bytes, log.last_used) = (0, None);
                is_due |= log.is_due();
            } else if let Some(cursor) = log.cursor.as_mut().filter(|_| idle >= INTERVAL / 2) {
                // Every frame is durable whether or not this succeeds.
                let _ = cursor.confirm_end();
            }
        }
        if is_due && let Err(error) = self.commit(&heads, Cut::Any) {
            log::warn!("changes are waiting, because a commit has failed: {error}");
            heads
                .iter()
                .filter_map(|head| head.state_mut().ok())
                .for_each(|mut state| state.changed_since = None);
        }
        is_changed
    }

    fn age_of_changes(head: &Arc<Head>) -> Option<Duration> {
        let since = head.state().ok().filter(|state| state.is_changed())?.changed_since;
        Some(since.or_else(|| Some(*head.state_mut().ok()?.changed_since.insert(Instant::now())))?.elapsed())
    }

    /// Gives back the buffers of the write queue, and what the host has set aside beyond what is promised now.
    pub(crate) fn rest(&self) {
        self.queue.trim();
        self.account.trim_ballast();
    }
}
