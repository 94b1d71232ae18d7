//! Intent logs that are torn, damaged, or rewritten while they are read.

use super::*;
use crate::crypto::Seal;
use crate::dataset::{log, losses};
use crate::device::Device;
use crate::format::ids::ObjectId;
use crate::format::log::{Edit, Frame};
use crate::format::{UNIT, Wire};
use crate::space::{Freed, Priority};
use crate::txn::{LogCursor, Next, Txn};
use crate::{Loss, LossCause};

/// A pool whose root dataset has a log.
struct Logged {
    devices: Vec<Arc<MemoryDevice>>,
    pool: Pool,
}

/// An edit that can be replayed, and whose bytes can be found in a member.
fn edits(number: usize, length: usize) -> Vec<u8> {
    let mut value = format!("frame {number};").into_bytes();
    value.resize(length, b'.');
    Edit::Put { key: Key { object: 900, kind: 2, index: number as u64 }, value: value.into() }.encode()
}

impl Logged {
    fn new(layout: Layout, members: usize) -> Self {
        let devices: Vec<Arc<MemoryDevice>> = (0..members).map(|_| Arc::default()).collect();
        let open = || Ok(devices.iter().map(|device| device.clone() as Arc<dyn Device>).collect());
        let (geometry, options) = (Geometry::with_units(layout, 1536, 96), PoolOptions::default());
        let pool = Pool::create_across(open, geometry, LIMITS, &dataset("tank"), &options, None).unwrap();
        let mut txn = pool.begin(Priority::Grow).unwrap();
        log::extend(&mut txn, ObjectId::ROOT, 1 << 20).unwrap();
        txn.commit().unwrap();
        Self { devices, pool }
    }

    /// A pool of one member, with a frame of each of these `lengths` in its log.
    fn with(lengths: &[usize]) -> Self {
        let logged = Self::new(Layout::MIRROR, 1);
        logged.fill(lengths);
        logged
    }

    fn cursor(&self) -> LogCursor {
        self.pool.inspect(|catalog, _| log::cursor(catalog, ObjectId::ROOT)).unwrap().unwrap()
    }

    fn fill(&self, lengths: &[usize]) -> LogCursor {
        let mut cursor = self.cursor();
        for (number, &length) in lengths.iter().enumerate() {
            assert!(cursor.append(&Seal::PLAIN, edits(number, length)).unwrap());
        }
        cursor
    }

    /// Applies `spoil` to the first unit of a frame, in so many `copies`.
    fn spoil(&self, number: usize, copies: usize, spoil: impl Fn(&mut [u8])) {
        let (mark, mut left) = (format!("frame {number};").into_bytes(), copies);
        for device in &self.devices {
            for unit in device.bytes.lock().chunks_mut(UNIT) {
                if left > 0 && unit.windows(mark.len()).any(|window| window == mark) {
                    spoil(unit);
                    left -= 1;
                }
            }
        }
        assert_eq!(left, 0);
    }

    /// How many frames are read, and what ends them.
    fn read(&self) -> (usize, Next) {
        let mut cursor = self.cursor();
        let outcomes = std::iter::repeat_with(|| cursor.next(&Seal::PLAIN).unwrap());
        outcomes.enumerate().find(|(_, next)| !matches!(next, Next::Edits(_))).unwrap()
    }

    fn scrub(&self) -> ScrubReport {
        self.pool.scrub(&ScrubOptions::default(), &Progress::default()).unwrap()
    }
}

#[test]
fn damage_to_any_part_of_a_frame_is_told_from_a_torn_end() {
    let spoilers: [fn(&mut [u8]); 4] = [|it| it[0] ^= 1, |it| it[6] ^= 1, |it| it[300] ^= 1, |it| it.fill(0)];
    for spoil in spoilers {
        for (frame, end) in [(0, Next::Damaged), (1, Next::Damaged), (2, Next::End)] {
            let logged = Logged::with(&[500, 130_000, 500]);
            logged.spoil(frame, 1, spoil);
            assert_eq!(logged.read(), (frame, end));
            assert!(!logged.cursor().is_at_end().unwrap());
        }
    }
}

#[test]
fn a_frame_that_nearly_fills_its_last_unit_is_stamped_too() {
    for length in (3950..4050).step_by(7) {
        let logged = Logged::with(&[100, length]);
        assert_eq!(logged.read(), (2, Next::End));
        logged.spoil(0, 1, |unit| unit.fill(0));
        assert_eq!(logged.read(), (0, Next::Damaged), "{length}");
    }
}

#[test]
fn damage_to_the_last_frame_shows_once_the_end_is_confirmed() {
    let logged = Logged::with(&[]);
    let mut cursor = logged.fill(&[500]);
    cursor.confirm_end().unwrap();
    assert!(cursor.append(&Seal::PLAIN, edits(1, 500)).unwrap());
    cursor.confirm_end().unwrap();
    assert_eq!(logged.read(), (2, Next::End));
    logged.spoil(1, 1, |unit| unit.fill(0));
    assert_eq!(logged.read(), (1, Next::Damaged));
}

#[test]
fn a_log_without_stamps_is_replayed_and_verified() {
    let logged = Logged::with(&[500; 3]);
    for frame in 0..3 {
        logged.spoil(frame, 1, |unit| {
            let length = Frame::stored_bytes(unit).unwrap();
            unit[length..].fill(0);
        });
    }
    assert_eq!((logged.read(), logged.scrub().repaired_bytes), ((3, Next::End), 0));
    logged.spoil(1, 1, |unit| unit[300] ^= 1);
    assert_eq!(logged.read(), (1, Next::Damaged));
}

#[test]
fn a_chain_that_a_commit_has_retired_is_not_damaged() {
    let logged = Logged::with(&[500; 3]);
    let mut reader = logged.cursor();
    let mut txn = Txn::begin(logged.pool.store.lock().unwrap(), Priority::Grow, Freed::Stays).unwrap();
    let mut record = Catalog(&txn.catalog).dataset(ObjectId::ROOT).unwrap();
    record.version.root.local.birth = txn.txg();
    crate::dataset::accounting::save(&mut txn, ObjectId::ROOT, &record).unwrap();
    txn.commit().unwrap();
    assert!(logged.cursor().is_at_end().unwrap());

    // The next chain's first frame is half written, and the old chain's later frames are still there.
    logged.spoil(0, 1, |unit| unit[..100].fill(7));
    assert_eq!(reader.next(&Seal::PLAIN).unwrap(), Next::End);
}

#[test]
fn a_reader_that_races_the_writer_meets_no_damage() {
    let logged = Logged::with(&[]);
    let mut reader = logged.cursor();
    std::thread::scope(|scope| {
        scope.spawn(|| logged.fill(&[500; 200]));
        for number in 0..200 {
            let mut outcomes = std::iter::repeat_with(|| reader.next(&Seal::PLAIN).unwrap());
            assert_eq!(outcomes.find(|next| *next != Next::End), Some(Next::Edits(edits(number, 500))));
        }
    });
}

#[test]
fn a_scrub_heals_a_frame_from_its_copy() {
    for (layout, members) in [(Layout::MIRROR, 2), (Layout { columns: 3, parity: 1 }, 3)] {
        let logged = Logged::new(layout, members);
        logged.fill(&[500, 20_000, 500]);
        logged.spoil(1, 1, |unit| unit.fill(0));
        assert_eq!(logged.read(), (3, Next::End));
        let report = logged.scrub();
        assert!(!report.has_damage() && report.repaired_bytes > 0, "{report:?}");
        assert_eq!(logged.scrub().repaired_bytes, 0);

        logged.spoil(1, 2, |unit| unit.fill(0));
        assert_eq!(logged.read(), (1, Next::Damaged));
        assert_eq!(logged.scrub().damaged_logs, [dataset("tank")]);
    }
}

#[test]
fn the_next_writer_lists_a_damaged_log_as_a_loss() {
    let logged = Logged::with(&[500; 3]);
    logged.spoil(0, 1, |unit| unit.fill(0));
    logged.pool.write(&dataset("tank")).unwrap().commit().unwrap();
    let loss = Loss { dataset: dataset("tank"), inode: None, cause: LossCause::DamagedLog };
    assert_eq!(logged.pool.health().unwrap().losses, [loss]);
    assert!(losses::of(&logged.pool.store.view().unwrap().root, ObjectId::ROOT));
    assert!(!logged.scrub().has_damage());
}
