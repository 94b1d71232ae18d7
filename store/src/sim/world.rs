//! One simulated pool, with its disk, its model and its readers.

use std::sync::Arc;

use fastrand::Rng;

use super::Verdict;
use super::crash::{Judge, identify};
use super::disk::{Call, Disk, Failure};
use super::files::{Files, read_all};
use super::image::Image;
use super::model::{Legal, Model, Object, ROOT, open_reader};
use super::operation::{Operation, Scale};
use crate::format::geometry::Geometry;
use crate::format::ids::{Address, Generation};
use crate::format::inode::FIXED_TIME;
use crate::format::layout::Layout;
use crate::space::Priority;
use crate::tree::Limits;
use crate::{Error, Pool, PoolOptions, Reader, crypto};

/// Makes this thread's clock and randomness repeat, for as long as it lives.
pub(super) struct Seeded;

impl Seeded {
    pub(super) fn new(seed: u64) -> Self {
        crypto::SEEDED.set(Some(Rng::with_seed(!seed)));
        FIXED_TIME.set(Some(1_700_000_000));
        Self
    }
}

impl Drop for Seeded {
    fn drop(&mut self) {
        crypto::SEEDED.set(None);
        FIXED_TIME.set(None);
    }
}

/// What runs out, if anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shortage {
    None,
    Pool,
    Host,
}

/// How much of the store's behaviour a run has reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Tally {
    pub crash_states: u64,
    /// Those that were read whole and checked. The others matched one of these in every byte read.
    pub examined_states: u64,
    pub operations: u64,
    pub injected_failures: u64,
    pub out_of_space: u64,
    /// Operations after which some record was shared.
    pub sharing: u64,
}

pub(super) struct World {
    pub rng: Rng,
    pub disk: Arc<Disk>,
    pub limits: Limits,
    pub pool: Pool,
    pub model: Model,
    pub tally: Tally,
    /// How many crashes are tried before each flush.
    pub crashes_per_flush: u32,
    pub is_verbose: bool,
    scale: Scale,
    shortage: Shortage,
    /// What a crash may leave: the acknowledged state, and what failed operations have made since.
    durable: Vec<Legal>,
    /// What losing the newest root may leave besides.
    earlier: Vec<Legal>,
    /// Whether the newest root is known to stand in both copies.
    is_settled: bool,
    /// Readers of other processes, and what each must go on seeing.
    readers: Vec<(Reader, Files)>,
}

fn open(disk: &Disk, limits: Limits) -> Verdict<Pool> {
    let mut pool = Pool::open_on(disk.share(), limits)?;
    pool.set_threads(1);
    // Reading everything unlocks everything.
    Model::observe(&pool)?;
    Ok(pool)
}

impl World {
    /// A new pool, whose dimensions follow from the seed.
    pub(super) fn new(seed: u64) -> Verdict<Self> {
        let mut rng = Rng::with_seed(seed);
        let shortage =
            [Shortage::Pool, Shortage::Host].get(rng.usize(..8)).copied().unwrap_or(Shortage::None);
        let limits = Limits {
            node_bytes: 400 << rng.u32(..5),
            dirty_bytes: 2048 << rng.u32(..8),
            cache_bytes: 8192 << rng.u32(..6),
        };
        let geometry = match shortage {
            Shortage::None => Geometry::with_units(Layout::MIRROR, 64 << rng.u32(..5), 32),
            _ => Geometry::with_units(Layout::MIRROR, rng.u32(512..=1024), 512),
        };
        let scale = match (shortage, rng.u32(..8)) {
            (Shortage::None, 0) => Scale { datasets: 6, snapshots: 8, file_bytes: 40_000, edits: 12 },
            (Shortage::None, _) => Scale { datasets: 3, snapshots: 3, file_bytes: 14_000, edits: 4 },
            _ => Scale { datasets: 3, snapshots: 3, file_bytes: 400_000, edits: 6 },
        };

        let disk = Disk::new(Image::default());
        let mut options = PoolOptions { settings: vec!["recordsize=4K".parse()?], ..Default::default() };
        let mut root = Object::default();
        if rng.bool() {
            options.settings.push("dedup=on".parse()?);
            root.properties.insert("dedup".into(), "on".into());
        }
        let pool = Pool::create_on(|| Ok(disk.share()), geometry, limits, &ROOT.parse()?, &options, None)?;
        let room = rng.u64(40..200);
        // Smaller than a user may ask for, so that the pool fills within a few operations.
        let size = geometry.member_bytes(Address(u64::from(geometry.reserve_units) + room));
        pool.change(Priority::Grow, "pool set size", |txn| {
            txn.root.size = (shortage == Shortage::Pool).then_some(size);
            Ok(())
        })?;
        let held = disk.state().cache.held_units;
        disk.state().host_units = (shortage == Shortage::Host).then_some(held + room);
        disk.take_points();

        let model = Model { objects: [(ROOT.into(), root)].into(), snapshots: Vec::new() };
        Ok(Self {
            pool: open(&disk, limits)?,
            durable: vec![(&model).into()],
            earlier: Vec::new(),
            is_settled: true,
            readers: Vec::new(),
            tally: Tally::default(),
            // Some seeds spend their time on operations, and some on crashes.
            crashes_per_flush: if rng.u32(..4) > 0 { 1 } else { 64 },
            is_verbose: false,
            rng,
            disk,
            limits,
            model,
            scale,
            shortage,
        })
    }

    /// A new pool in which nothing runs out.
    pub(super) fn roomy(seed: u64) -> Verdict<Self> {
        let world = Self::new(seed)?;
        if world.shortage == Shortage::None { Ok(world) } else { Self::roomy(seed + (1 << 32)) }
    }

    /// An independent copy, without the readers.
    pub(super) fn fork(&self) -> Verdict<Self> {
        let disk = self.disk.fork();
        Ok(Self {
            pool: open(&disk, self.limits)?,
            disk,
            rng: self.rng.clone(),
            model: self.model.clone(),
            durable: self.durable.clone(),
            earlier: self.earlier.clone(),
            readers: Vec::new(),
            ..*self
        })
    }

    pub(super) fn random_operation(&mut self) -> Operation {
        Operation::any(&mut self.rng, &self.pool, &self.model, &self.scale)
    }

    /// Any operation but a `recrypt`.
    pub(super) fn ordinary_operation(&mut self) -> Operation {
        Operation::ordinary(&mut self.rng, &self.pool, &self.model, &self.scale)
    }

    /// Performs a random operation, amid readers, failures and power cuts.
    pub(super) fn step(&mut self) -> Verdict<()> {
        self.step_with(Self::random_operation)
    }

    /// As [`Self::step`], with an operation of the caller's choice.
    pub(super) fn step_with(&mut self, choose: impl FnOnce(&mut Self) -> Operation) -> Verdict<()> {
        match self.rng.u32(..16) {
            0 => self.pin_reader()?,
            1..4 if !self.readers.is_empty() => drop(self.readers.remove(0)),
            _ => {}
        }
        let failure = match self.rng.u32(..24) {
            // Missing the only copy of an unacknowledged root would undo it, which is legal.
            0 if self.is_settled => Some(Failure { call: Call::Read, after: self.rng.u32(..80) }),
            1 => Some(Failure { call: Call::Write, after: self.rng.u32(..24) }),
            2 => Some(Failure { call: Call::Flush, after: self.rng.u32(..3) }),
            _ => None,
        };
        let (operation, reboots) = (choose(self), self.rng.u32(..10) == 0);
        self.perform(&operation, failure, reboots)
    }

    fn pin_reader(&mut self) -> Verdict<()> {
        let (name, object) = self.rng.choice(&self.model.objects).expect("the root dataset exists");
        let other = self.rng.bool().then(|| Pool::open_on(self.disk.share(), self.limits)).transpose()?;
        let reader = open_reader(other.as_ref().unwrap_or(&self.pool), &name.parse()?)?;
        self.readers.push((reader, object.files.clone()));
        Ok(())
    }

    fn generation(&self) -> Verdict<Generation> {
        Ok(self.pool.store.view()?.root.generation)
    }

    /// Runs an operation, and judges its result and crashes during it. With
    /// `reboots`, the world goes on from one of those crashes.
    pub(super) fn perform(
        &mut self,
        operation: &Operation,
        failure: Option<Failure>,
        reboots: bool,
    ) -> Verdict<()> {
        if self.is_verbose {
            println!("{operation:?}, {failure:?}, {} readers, reboots: {reboots}", self.readers.len());
        }
        let (prediction, generation) = (self.model.predict(operation), self.generation()?);
        self.disk.state().failure = failure;
        let result = operation.run(&self.pool);
        let has_struck = self.disk.state().failure.take().is_none();
        let struck = failure.filter(|_| has_struck);
        if self.is_verbose {
            println!("    {result:?}");
        }
        self.tally.operations += 1;
        self.tally.sharing +=
            u64::from(self.pool.store.view().is_ok_and(|it| it.root.sharing.listed.ratio() > 1.0));
        self.tally.injected_failures += u64::from(struck.is_some());
        if struck.is_some_and(|failure| failure.call != Call::Read) {
            if self.pool.change(Priority::Destroy, "retry", |_| Ok(())).is_ok() {
                return Err("a handle committed after a failed write or flush".into());
            }
            self.pool = open(&self.disk, self.limits)?;
        }

        let mut in_flight = vec![Legal::from(&self.model)];
        in_flight.extend(prediction.steps);
        in_flight.extend(prediction.outcome.as_ref().map(Legal::from));
        self.model = match (&result, &prediction.outcome) {
            (Ok(()), Some(outcome)) => identify(&self.pool, &[outcome.into()])?,
            (Ok(()), None) => return Err(format!("{operation:?} should have been refused").into()),
            (Err(error), outcome) => {
                if struck.is_none() {
                    self.judge_error(operation, error, outcome.is_some())?;
                }
                identify(&self.pool, &in_flight)?
            }
        };
        for (reader, files) in &self.readers {
            if read_all(reader).map_err(|error| format!("a pinned reader failed: {error:?}"))? != *files {
                return Err("a pinned reader saw its files change".into());
            }
        }

        let during = [self.durable.as_slice(), &in_flight].concat();
        let fallback = [self.earlier.as_slice(), &during].concat();
        let has_committed = self.generation()? != generation;
        if has_committed && result.is_ok() {
            (self.durable, self.earlier) = (vec![(&self.model).into()], during.clone());
        } else if has_committed {
            self.durable.clone_from(&during);
        }
        self.is_settled = struck.is_none() && (self.is_settled || (has_committed && result.is_ok()));
        self.crash(&during, fallback, reboots)
    }

    /// Only a full pool, and what the model refuses too, may fail on a sound disk.
    fn judge_error(&mut self, operation: &Operation, error: &Error, is_valid: bool) -> Verdict<()> {
        let limited = |property| self.model.objects.values().any(|it| it.properties.contains_key(property));
        let is_excused = match error {
            // What a reader pins cannot be reused, so removing it makes no room.
            _ if error.is_out_of_space() && operation.frees_space() => !self.readers.is_empty(),
            Error::QuotaExceeded { property, .. } => limited(*property),
            Error::PoolFull | Error::HostFull { .. } => self.shortage != Shortage::None,
            _ => operation.may_be_refused(&self.pool, error, is_valid)?,
        };
        self.tally.out_of_space += u64::from(error.is_out_of_space());
        if is_excused { Ok(()) } else { Err(format!("{operation:?} failed: {error:?}").into()) }
    }

    fn crash(&mut self, during: &[Legal], fallback: Vec<Legal>, reboots: bool) -> Verdict<()> {
        let (points, last) = self.disk.take_points();
        let mut judge = Judge::new(&mut self.rng, self.limits, &mut self.tally);
        let mut crashes = Vec::new();
        for point in &points {
            // A few changes can end in only a few ways.
            for _ in 0..self.crashes_per_flush.min(4 * point.unflushed.len() as u32) {
                crashes.push(judge.crash(point, during, &fallback)?);
            }
        }
        if !points.is_empty() && self.crashes_per_flush > 0 {
            crashes.push(judge.crash(&last, &self.durable, &fallback)?);
        }
        let Some((image, model)) = self.rng.choice(crashes).filter(|_| reboots) else { return Ok(()) };
        let (old, new) = (self.disk.state().clone(), Disk::new(image));
        new.state().host_units = old.host_units;
        new.state().skips_flush_before_root = old.skips_flush_before_root;
        self.readers.clear();
        (self.pool, self.disk) = (open(&new, self.limits)?, new);
        (self.durable, self.earlier, self.is_settled) = (vec![(&model).into()], fallback, false);
        self.model = model;
        Ok(())
    }
}
