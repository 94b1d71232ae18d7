//! A small pool on a simulated disk, whose engine is set up as a server's is.

use std::sync::Arc;

use fastrand::Rng;

use super::Verdict;
use super::disk::Disk;
use super::image::Image;
use super::model::{ROOT, secret};
use crate::engine::Budget;
use crate::format::geometry::Geometry;
use crate::format::ids::Address;
use crate::format::layout::Layout;
use crate::space::Priority;
use crate::tree::Limits;
use crate::{DatasetOptions, Pool, PoolOptions, Result};

/// The record size of every dataset.
pub(super) const RECORD: usize = 4096;

pub(super) struct Rig {
    pub disk: Arc<Disk>,
    pub pool: Pool,
    limits: Limits,
    budget: Budget,
}

impl Rig {
    /// A new pool, with about `room_units` for data if that is given.
    pub(super) fn new(rng: &mut Rng, room_units: Option<u64>) -> Verdict<Self> {
        Self::with_reserve(rng, room_units, 512)
    }

    /// The same, with a reserve of another size than the least that a real pool has.
    pub(super) fn with_reserve(rng: &mut Rng, room_units: Option<u64>, reserve_units: u32) -> Verdict<Self> {
        let limits = Limits {
            node_bytes: 800 << rng.u32(..4),
            dirty_bytes: 2048 << rng.u32(..6),
            cache_bytes: 8192 << rng.u32(..6),
        };
        let (disk, geometry) =
            (Disk::new(Image::default()), Geometry::with_units(Layout::MIRROR, 1024, reserve_units));
        let options = PoolOptions { settings: vec!["recordsize=4K".parse()?], ..Default::default() };
        let pool = Pool::create_on(|| Ok(disk.share()), geometry, limits, &ROOT.parse()?, &options, None)?;
        let end = room_units.map(|room| Address(u64::from(geometry.reserve_units) + room));
        // This is smaller than a user may ask for, so that the pool fills within a few operations.
        pool.change(Priority::Grow, "pool set size", |txn| {
            txn.root.size = end.map(|end| geometry.member_bytes(end));
            Ok(())
        })?;
        drop(pool);
        Self::open(disk, limits, Budget(128 << (10 + rng.u32(..4))))
    }

    fn open(disk: Arc<Disk>, limits: Limits, budget: Budget) -> Verdict<Self> {
        let mut pool = Pool::open_on(disk.share(), limits)?;
        pool.set_threads(1);
        pool.engine.serve_within(budget);
        Ok(Self { disk, pool, limits, budget })
    }

    /// Another machine like this one, which starts from `image`.
    pub(super) fn boot(&self, image: Image) -> Verdict<Self> {
        Self::open(Disk::new(image), self.limits, self.budget)
    }

    /// What the disk could hold if the power failed now.
    pub(super) fn cut_power(&self, rng: &mut Rng) -> Image {
        self.disk.take_points().1.crash(rng)
    }

    pub(super) fn create(&self, name: &str, settings: &[&str]) -> Result<()> {
        let settings = settings.iter().map(|it| it.parse()).collect::<Result<_>>()?;
        let options = DatasetOptions { settings, ..Default::default() };
        self.pool.create_dataset(&name.parse()?, &options, Some(&secret()))
    }

    /// Lets other programs take all of the host's disk but for `spare_units`, or with `None` give it back.
    pub(super) fn fill_host(&self, spare_units: Option<u64>) {
        let mut state = self.disk.state();
        state.host_units = spare_units.map(|spare| state.cache.held_units + spare);
    }
}

/// The settings of a dataset that is plain, deduplicated or encrypted.
pub(super) fn random_settings(rng: &mut Rng) -> &'static [&'static str] {
    [&[][..], &["dedup=on"], &["encryption=on", "keyformat=raw"]][rng.usize(..3)]
}

/// Bytes that do not compress.
pub(super) fn noise(rng: &mut Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rng.fill(&mut bytes);
    bytes
}
