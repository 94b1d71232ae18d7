//! Members that join and leave while a mounted dataset has `fsync`ed writes in its log.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use fastrand::Rng;

use super::Verdict;
use super::disk::{Call, Failure};
use super::image::Image;
use super::model::ROOT;
use super::mount::{check, create, mount, read_files};
use super::rig::noise;
use super::shelf::{Shelf, number_of};
use super::tests::{run_seed, seeds};
use crate::dataset::log;
use crate::engine::Origin;
use crate::format::geometry::Geometry;
use crate::format::ids::{Guid, ObjectId};
use crate::format::layout::Layout;
use crate::pool::{NewGroup, Purpose};
use crate::progress::BETWEEN_STEPS;
use crate::space::Priority;
use crate::tree::Limits;
use crate::vfs::{Node, Vfs};
use crate::{Pool, PoolOptions, Progress, Result};

const LIMITS: Limits = Limits { node_bytes: 3200, dirty_bytes: 32 << 10, cache_bytes: 64 << 10 };
const RAIDZ: Layout = Layout { columns: 3, parity: 1 };

/// A pool whose root dataset is mounted, with one file that is appended to.
struct Array {
    shelf: Arc<Shelf>,
    pool: Pool,
    vfs: Vfs,
    node: Node,
    synced: RefCell<(Vec<u8>, Rng)>,
}

impl Array {
    fn new(seed: u64, layout: Layout, members: usize) -> Verdict<Rc<Self>> {
        let (shelf, geometry) =
            (Shelf::new(vec![Image::default(); members]), Geometry::with_units(layout, 512, 64));
        let (devices, options) = (shelf.devices(0..members), PoolOptions::default());
        let mut pool = Pool::create_across(|| Ok(devices), geometry, LIMITS, &ROOT.parse()?, &options, None)?;
        pool.set_threads(1);
        let vfs = mount(&pool, pool.name())?;
        let (node, synced) = (create(&vfs, "file")?, (Vec::new(), Rng::with_seed(seed)).into());
        let array = Self { shelf, pool, vfs, node, synced };
        // The first `fsync` commits, and makes the log.
        array.append().and_then(|()| array.append())?;
        Ok(array.into())
    }

    fn append(&self) -> Result<()> {
        let (synced, rng) = &mut *self.synced.borrow_mut();
        let bytes = noise(rng, 300);
        self.vfs.write(self.node, synced.len() as u64, &bytes, Origin::Program, None)?;
        self.vfs.handle.sync().map(|()| synced.extend(bytes))
    }

    fn guid_of(&self, number: usize) -> Verdict<Guid> {
        let members = self.pool.members()?.members;
        let member = members.iter().find(|member| number_of(&member.path) == Some(number));
        Ok(Guid(member.ok_or("there is no such member")?.guid.to_le_bytes()))
    }

    fn add(&self, purpose: Purpose, old: usize) -> Verdict<()> {
        let device = self.shelf.devices([self.shelf.add()]).remove(0);
        Ok(self.pool.add_member(purpose, self.guid_of(old)?, device, false)?)
    }

    /// Resilvers, with an `fsync` between any two of its steps.
    fn resilver(self: &Rc<Self>) -> Verdict<()> {
        let array = self.clone();
        BETWEEN_STEPS.set(Some(Box::new(move || {
            (!array.pool.engine.is_held_up()).then(|| array.append().expect("the mount works"));
        })));
        let report = self.pool.resilver(&Progress::default());
        BETWEEN_STEPS.set(None);
        assert_eq!(report?.lost_blocks, 0);
        Ok(())
    }

    /// Has one member miss a frame of the log, and come back after a crash as if nothing had happened.
    fn restart_after_a_missed_frame(&self, number: usize, members: usize) -> Verdict<(Arc<Shelf>, Pool)> {
        self.shelf.disk(number).state().failure = Some(Failure { call: Call::Write, after: 0 });
        self.append()?;
        self.crash(0..members)
    }

    fn crash(&self, left: impl IntoIterator<Item = usize>) -> Verdict<(Arc<Shelf>, Pool)> {
        let shelf =
            Shelf::new(self.shelf.now().iter().map(|disk| disk.crash(&mut self.synced.borrow_mut().1)));
        let mut pool = Pool::open_across(shelf.devices(left), LIMITS)?;
        pool.set_threads(1);
        Ok((shelf, pool))
    }

    /// A pool must have all that was `fsync`ed, and some of it only in its log.
    fn judge(&self, pool: &Pool) -> Verdict<()> {
        if read_files(pool, ROOT)?["file"] != self.synced.borrow().0 {
            return Err("an fsynced write is missing".into());
        }
        assert!(pool.inspect(|catalog, _| log::is_pending(catalog, ObjectId::ROOT))?, "the log is empty");
        mount(pool, pool.name())?.close()?;
        assert_eq!(pool.health()?.losses, []);
        check(pool)
    }

    /// Crashes with only some members `left`, before and after one more `fsync`.
    fn survives_on(&self, left: &[usize]) -> Verdict<()> {
        self.judge(&self.crash(left.iter().copied())?.1)?;
        self.append()?;
        self.judge(&self.crash(left.iter().copied())?.1)
    }
}

fn for_each_seed(run: impl Fn(u64) -> Verdict<()>) {
    seeds(3).for_each(|seed| run_seed("sim::joining", seed, || run(seed)));
}

#[test]
fn an_attached_member_has_the_log_when_the_old_one_is_lost_or_detached() {
    for_each_seed(|seed| {
        let array = Array::new(seed, Layout::MIRROR, 1)?;
        array.add(Purpose::Attach, 0)?;
        array.append()?;
        array.resilver()?;
        array.survives_on(&[1])?;
        array.pool.remove_member(array.guid_of(0)?)?;
        array.survives_on(&[1])
    });
}

#[test]
fn a_mount_goes_on_while_a_group_is_added_and_a_side_is_split_off() {
    for_each_seed(|seed| {
        let array = Array::new(seed, Layout::MIRROR, 2)?;
        let devices = array.shelf.devices([array.shelf.add(), array.shelf.add()]);
        let geometry = Geometry::with_units(Layout::MIRROR, 256, 0);
        array.pool.add_groups_here(&[NewGroup { geometry, devices }], false)?;
        array.append()?;
        array.survives_on(&[0, 3])?;
        array.pool.split_here(&"side".parse()?, &[array.guid_of(1)?, array.guid_of(2)?])?;
        let side = array.crash([1, 2])?.1;
        assert!(read_files(&side, "side")?["file"] == array.synced.borrow().0);
        array.survives_on(&[0, 3])
    });
}

#[test]
fn a_replacement_has_the_log_when_another_member_is_lost() {
    for_each_seed(|seed| {
        let (array, old) = (Array::new(seed, RAIDZ, 3)?, seed as usize % 3);
        array.add(Purpose::Replace, old)?;
        array.resilver()?;
        array.survives_on(&[(old + 1) % 3, 3])?;
        array.survives_on(&[(old + 2) % 3, 3])
    });
}

#[test]
fn a_joining_member_is_given_the_good_copy_of_each_frame() {
    for_each_seed(|seed| {
        let array = Array::new(seed, Layout::MIRROR, 2)?;
        let (shelf, pool) = array.restart_after_a_missed_frame(seed as usize % 2, 2)?;
        pool.add_member(Purpose::Attach, array.guid_of(0)?, shelf.devices([shelf.add()]).remove(0), false)?;
        pool.resilver(&Progress::default())?;
        drop(pool);
        array.judge(&Pool::open_across(shelf.devices([2]), LIMITS)?)
    });
}

#[test]
fn a_detached_member_takes_no_frame_with_it() {
    for_each_seed(|seed| {
        let (array, bad) = (Array::new(seed, Layout::MIRROR, 2)?, seed as usize % 2);
        let (_shelf, pool) = array.restart_after_a_missed_frame(bad, 2)?;
        pool.remove_member(array.guid_of(1 - bad)?)?;
        array.judge(&pool)
    });
}

/// A scrub or a resilver takes the logs while it has the write lock, so a commit must not wait for that lock with a log in hand.
#[test]
fn a_commit_that_waits_for_a_job_leaves_it_the_logs() -> Verdict<()> {
    let array = Array::new(0, Layout::MIRROR, 1)?;
    // With no record to store first, the commit goes straight to the logs.
    array.vfs.handle.commit()?;
    create(&array.vfs, "empty")?;
    let (txn, engine) = (array.pool.begin(Priority::Destroy)?, &array.pool.engine);
    let (sender, receiver) = mpsc::channel();
    let has_logs = std::thread::scope(|scope| {
        scope.spawn(|| engine.commit_all());
        while !engine.store.is_thread_waiting() {
            std::thread::yield_now();
        }
        scope.spawn(move || engine.with_logs_idle(|| sender.send(())));
        let has_logs = receiver.recv_timeout(Duration::from_secs(10)).is_ok();
        drop(txn);
        has_logs
    });
    assert!(has_logs, "the job and the commit wait for each other");
    Ok(())
}
