//! Making long jobs and bulk writes yield to the programs that use a pool's mounts.
//!
//! Priorities would not do: the job and the programs meet at the disk and at the write lock, where neither the
//! scheduler nor most disks know of them. So a job works in slices, and rests after each in proportion to
//! how busy the mounts have been. Beside idle mounts it never rests.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Engine;
use crate::format::ids::ObjectId;
use crate::space::Freed;
use crate::{Progress, Result};

/// Beside busy mounts, a job rests this many times as long as it has worked, until it has to hurry.
const REST_FACTOR: u32 = 7;
/// Mounts that spend this share of the time in requests count as fully busy, and below a tenth of it as idle.
const BUSY_SHARE: f64 = 0.2;
/// A slice of a job that can stop anywhere.
const SLICE: Duration = Duration::from_millis(50);
/// No rest is longer than this, however long a step was.
const MAX_REST: Duration = Duration::from_secs(2);
/// A dataset counts as waiting for `fsync`s for this long after each.
const SYNC_INTERVAL: Duration = Duration::from_millis(30);
/// Beside such a dataset, each MiB of bulk writes leaves the disk alone for this many of its `fsync`s.
const SYNCS_PER_MIB: u32 = 4;
/// An `fsync` counts as no longer than this, so that bulk writes keep at least 25 MiB a second.
const MAX_SYNC: Duration = Duration::from_millis(10);
/// For this long after an `fsync`, a program counts as one that a slow commit would hold up.
const RECENT_SYNC: Duration = Duration::from_secs(5);
/// Shorter writes are not bulk writes.
const BULK_BYTES: u64 = 256 << 10;

/// What the programs that use mounts have been doing.
#[derive(Default)]
pub(super) struct Foreground {
    /// The time that their reads, writes and `fsync`s have taken.
    nanoseconds: AtomicU64,
    last_sync: Mutex<Option<Sync>>,
}

/// An `fsync` that went to a log.
struct Sync {
    dataset: ObjectId,
    ended: Instant,
    took: Duration,
    /// When the next bulk write of another dataset may start.
    next_bulk: Instant,
}

impl Sync {
    /// When a write of `dataset` that arrives `now` may start.
    fn admit(&mut self, dataset: ObjectId, bytes: u64, now: Instant) -> Instant {
        if dataset == self.dataset || now > self.ended + SYNC_INTERVAL {
            return now;
        }
        let start = self.next_bulk.max(now);
        self.next_bulk =
            start + (self.took.min(MAX_SYNC) * SYNCS_PER_MIB).mul_f64(bytes as f64 / f64::from(1 << 20));
        start
    }
}

/// Counts the time until it is dropped.
pub(super) struct Timed<'a>(&'a Foreground, Instant);

impl Foreground {
    pub(super) fn time(&self) -> Timed<'_> {
        Timed(self, Instant::now())
    }

    /// Notes that a dataset's log has just been flushed, which began at `began`.
    pub(super) fn note_sync(&self, dataset: ObjectId, began: Instant) {
        let (mut last, ended) = (self.last_sync.lock(), Instant::now());
        let next_bulk = last.as_ref().map_or(ended, |last| last.next_bulk);
        *last = Some(Sync { dataset, ended, took: ended - began, next_bulk });
    }

    fn total(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.load(Relaxed))
    }
}

impl Drop for Timed<'_> {
    fn drop(&mut self) {
        self.0.nanoseconds.fetch_add(self.1.elapsed().as_nanos() as u64, Relaxed);
    }
}

/// How long a job rests that has worked for `worked`, while the mounts' requests took `busy`.
fn rest_after(worked: Duration, busy: Duration, factor: u32) -> Duration {
    let load = (busy.as_secs_f64() / (BUSY_SHARE * worked.as_secs_f64())).min(1.0);
    if busy.is_zero() || load < 0.1 { Duration::ZERO } else { (worked * factor).mul_f64(load).min(MAX_REST) }
}

/// One job's slices.
pub(crate) struct Pace<'a> {
    foreground: &'a Foreground,
    progress: &'a Progress,
    /// When the slice began, and the foreground's time then.
    began: (Instant, Duration),
    factor: u32,
}

impl Engine {
    /// Holds a bulk write back while another dataset waits for `fsync`s. A disk flushes
    /// its whole cache, so each of those would otherwise pay for the bulk since the last.
    pub(crate) fn yield_to_syncs(&self, dataset: ObjectId, bytes: u64) {
        let now = Instant::now();
        let start = self
            .foreground
            .last_sync
            .lock()
            .as_mut()
            .filter(|_| bytes >= BULK_BYTES)
            .map(|last| last.admit(dataset, bytes, now));
        std::thread::sleep(start.unwrap_or(now) - now);
    }

    /// What a transaction does in place of `freed`, if a server's programs are waiting for `fsync`s.
    pub(crate) fn beside_syncs(&self, freed: Freed) -> Freed {
        let is_recent =
            self.foreground.last_sync.lock().as_ref().is_some_and(|last| last.ended.elapsed() < RECENT_SYNC);
        if freed == Freed::GoesBack && is_recent && self.account.is_serving() {
            Freed::LongRunsGoBack
        } else {
            freed
        }
    }

    pub(crate) fn pace<'a>(&'a self, progress: &'a Progress) -> Pace<'a> {
        let (foreground, began) = (&self.foreground, (Instant::now(), self.foreground.total()));
        Pace { foreground, progress, began, factor: REST_FACTOR }
    }
}

impl Pace<'_> {
    fn rest_due(&self) -> Duration {
        // The simulator's actors share one thread, so nothing would happen during a rest.
        let factor = if cfg!(test) { 0 } else { self.factor };
        rest_after(self.began.0.elapsed(), self.foreground.total() - self.began.1, factor)
    }

    /// Whether the job should come to a point where it can [`Self::rest`].
    pub(crate) fn is_slice_over(&mut self) -> bool {
        if self.began.0.elapsed() < SLICE {
            return false;
        }
        let is_over = !self.rest_due().is_zero();
        if !is_over {
            self.begin_slice();
        }
        is_over
    }

    fn begin_slice(&mut self) {
        self.began = (Instant::now(), self.foreground.total());
    }

    /// Ends a slice, and waits for the next. The caller must hold no lock.
    pub(crate) fn rest(&mut self) -> Result<()> {
        let until = Instant::now() + self.rest_due();
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            self.progress.check_cancelled()?;
            std::thread::sleep(left.min(SLICE));
        }
        self.begin_slice();
        Ok(())
    }

    /// Sets how often the job has fallen behind the programs' writes. After once it rests as long as it works, and then not at all.
    pub(crate) fn hurry(&mut self, lags: u32) {
        self.factor = [REST_FACTOR, 1, 0][lags.min(2) as usize];
    }
}

#[test]
fn a_rest_follows_the_load_and_is_bounded() {
    let rest =
        |worked, busy| rest_after(Duration::from_millis(worked), Duration::from_millis(busy), 7).as_millis();
    assert_eq!([rest(0, 0), rest(100, 0), rest(100, 1)], [0; 3]);
    assert!((349..=350).contains(&rest(100, 10)));
    assert!((699..=700).contains(&rest(100, 400)));
    assert_eq!(rest(60_000, 60_000), MAX_REST.as_millis());
}

#[test]
fn only_other_datasets_are_spaced_out_and_only_while_syncs_go_on() {
    let (now, millisecond) = (Instant::now(), Duration::from_millis(1));
    let mut sync = Sync { dataset: ObjectId(1), ended: now, took: millisecond, next_bulk: now };
    let waits = [2, 2, 1, 3].map(|dataset| sync.admit(ObjectId(dataset), 2 << 20, now) - now);
    assert_eq!(waits, [0, 8, 0, 16].map(|count| millisecond * count));
    let later = now + SYNC_INTERVAL + millisecond;
    assert_eq!([0, 1].map(|_| sync.admit(ObjectId(2), 2 << 20, later)), [later; 2]);
}
