//! Scrub and check on a device that takes no writes, or only so many.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use super::accounting::with_history;
use super::*;
use crate::DestroyOptions;
use crate::dataset::destroy::Doomed;
use crate::device::{Device, Locking};
use crate::space::Priority;

struct Limited {
    inner: Arc<MemoryDevice>,
    is_writable: bool,
    changes_left: AtomicI64,
}

impl Limited {
    fn open(fixture: &Fixture, changes: Option<i64>) -> Pool {
        let (inner, changes_left) = (fixture.device.clone(), changes.unwrap_or(0).into());
        Pool::open_on(Arc::new(Self { inner, is_writable: changes.is_some(), changes_left }), LIMITS).unwrap()
    }

    fn spend(&self) -> io::Result<&MemoryDevice> {
        assert!(self.is_writable);
        (self.changes_left.fetch_sub(1, Relaxed) > 0)
            .then_some(&*self.inner)
            .ok_or(io::ErrorKind::Other.into())
    }
}

impl Device for Limited {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.inner.read(offset, buffer)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.spend()?.write(offset, bytes)
    }

    fn flush(&self) -> io::Result<()> {
        self.spend()?.flush()
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        self.spend()?.resize(bytes)
    }

    fn discard(&self, range: Range<u64>) -> io::Result<()> {
        self.spend()?.discard(range)
    }

    fn length(&self) -> io::Result<u64> {
        self.inner.length()
    }

    fn path(&self) -> &Path {
        self.inner.path()
    }

    fn locking(&self) -> &dyn Locking {
        self.inner.locking()
    }

    fn is_writable(&self) -> bool {
        self.is_writable
    }
}

/// The clone is destroyed, and all its freeing is still in the queue.
fn with_queued_destroy() -> Fixture {
    let fixture = with_history();
    let mut txn = fixture.pool.begin(Priority::Destroy).unwrap();
    let doomed = Doomed::dataset(Catalog(&txn.catalog), &dataset("tank/clone"), &DestroyOptions::default());
    doomed.unwrap().remove(&mut txn).unwrap();
    txn.commit().unwrap();
    fixture
}

#[test]
fn read_only_media_are_checked_and_scrubbed_as_they_are() {
    let fixture = with_queued_destroy();
    let node = fixture.blocks_of("tank/vault").nodes.remove(0).1;
    fixture.zero_unit(GEOMETRY.offset(node.local.placement.address()));
    let pool = Limited::open(&fixture, None);
    assert!(pool.check().unwrap().is_clean());
    let report = pool.scrub(&ScrubOptions::default(), &Progress::default()).unwrap();
    assert!(
        report.unrepaired_bytes > 0 && report.damaged.is_empty() && report.unsaved.is_some(),
        "{report:?}"
    );
}

#[test]
fn a_recount_that_is_cut_short_at_any_write_can_be_repeated() {
    let hurt = with_queued_destroy();
    hurt.lose(&hurt.pool.store.view().unwrap().root.dead_lists.unwrap().local.placement);
    for changes in 0.. {
        let cut = hurt.copy();
        let first = Limited::open(&cut, Some(changes)).scrub(&ScrubOptions::default(), &Progress::default());
        let reopened = cut.copy().unlocked();
        assert!(!reopened.scrub(false).has_damage(), "after {changes} changes");
        reopened.assert_sound();
        assert!(reopened.reads("tank/vault@two", ("/c", 12 * RECORD)));
        if let Ok(report) = first {
            assert!(report.recounted && changes > 20);
            break;
        }
    }
}
