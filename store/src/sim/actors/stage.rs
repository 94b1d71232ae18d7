//! One engine with its mounts and clients, and the checks that hold between any two of their steps.

use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;

use super::history::{History, Owner, describe};
use crate::dataset::log;
use crate::sim::Verdict;
use crate::sim::mount::{Seen, check, mount, read_files, read_mount};
use crate::sim::rig::{Rig, random_settings};
use crate::sim::tests::number_from_env;
use crate::vfs::Vfs;
use crate::{DatasetName, Error, Pool, Result, Writer};

pub(super) const NAMES: [&str; 3] = ["tank/a", "tank/a/b", "tank/c"];

/// What runs out, if anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shortage {
    None,
    /// The pool, and quotas within it. A write that has been accepted always fits.
    Pool,
    /// Other programs take the host's disk now and then, so that accepted writes may not fit.
    Host,
}

/// How often each thing has happened, by name.
pub(super) type Tally = BTreeMap<&'static str, u64>;

pub(super) struct Dataset {
    pub name: DatasetName,
    pub history: History,
    pub vfs: Option<Vfs>,
    /// How often the mount was known to have given up its changes.
    pub resets: u64,
    /// A client that has stopped before its commit, and the files that it will then have.
    pub writer: Option<(Writer, Seen)>,
    /// Its snapshots, oldest first, each by its full name.
    pub snapshots: Vec<(String, Seen)>,
    /// Whether it has given up writes since the last boot, so that the pool must list a loss.
    pub has_lost: bool,
}

pub(super) struct Stage {
    pub datasets: Vec<Dataset>,
    pub rig: Rc<Rig>,
    pub rng: Rng,
    pub shortage: Shortage,
    pub tally: Tally,
}

pub(super) fn trace(event: std::fmt::Arguments<'_>) {
    if number_from_env("CENOTE_SIM_SEED").is_some() {
        println!("{event}");
    }
}

fn has_pending_log(pool: &Pool, name: &DatasetName) -> Result<bool> {
    pool.inspect(|catalog, _| log::is_pending(catalog, catalog.find(name)?))
}

impl Stage {
    pub(super) fn new(seed: u64, shortage: Shortage) -> Verdict<Self> {
        let mut rng = Rng::with_seed(seed);
        let room = (shortage == Shortage::Pool).then(|| rng.u64(200..500));
        let (rig, mut datasets) = (Rig::new(&mut rng, room)?, Vec::new());
        for name in NAMES {
            let mut settings = random_settings(&mut rng).to_vec();
            let limit = ["quota=500K", "refquota=300K", "reservation=100K"].get(rng.usize(..6));
            settings.extend(limit.filter(|_| shortage == Shortage::Pool));
            rig.create(name, &settings)?;
            datasets.push(Dataset {
                name: name.parse()?,
                history: History::starting_at(&Seen::new()),
                vfs: None,
                resets: 0,
                writer: None,
                snapshots: Vec::new(),
                has_lost: false,
            });
        }
        rig.disk.take_points();
        Ok(Self { datasets, rig: rig.into(), rng, shortage, tally: Tally::new() })
    }

    pub(super) fn count(&mut self, event: &'static str) {
        *self.tally.entry(event).or_default() += 1;
    }

    /// `None` if something that takes new space has been refused for a shortage that there is.
    pub(super) fn unless_full<T>(&mut self, outcome: Result<T>) -> Verdict<Option<T>> {
        match outcome {
            Err(error) if error.is_out_of_space() && self.shortage != Shortage::None => {
                trace(format_args!("    refused: {error}"));
                self.count(if matches!(error, Error::QuotaExceeded { .. }) { "over quota" } else { "full" });
                Ok(None)
            }
            outcome => Ok(Some(outcome.map_err(|error| format!("{error:?}"))?)),
        }
    }

    /// The same, for something that must work in a full pool, and that only a full host may refuse.
    pub(super) fn unless_host_is_full<T>(&mut self, outcome: Result<T>) -> Verdict<Option<T>> {
        if self.rig.disk.state().host_units.is_some() {
            return self.unless_full(outcome);
        }
        Ok(Some(outcome.map_err(|error| format!("what needs no more room failed: {error:?}"))?))
    }

    pub(super) fn mount(&mut self, at: usize) -> Verdict<()> {
        let (rig, name) = (self.rig.clone(), self.datasets[at].name.clone());
        let had_log = has_pending_log(&rig.pool, &name)?;
        let Some(vfs) = self.unless_host_is_full(mount(&rig.pool, &name))? else { return Ok(()) };
        if had_log && rig.disk.state().host_units.is_none() {
            self.count("replay");
            if has_pending_log(&rig.pool, &name)? {
                return Err(format!("there was no room to replay the log of {name}").into());
            }
        }
        (self.datasets[at].resets, self.datasets[at].vfs) = (vfs.handle.head.resets(), Some(vfs));
        Ok(())
    }

    /// Goes on from the `files` that a dataset is left with after it has given up its changes.
    pub(super) fn accept_loss(&mut self, at: usize, files: &Seen) -> Verdict<()> {
        let dataset = &mut self.datasets[at];
        if self.shortage != Shortage::Host {
            return Err(format!("{} has given up writes that it had room for", dataset.name).into());
        }
        dataset.history.admit(files).map_err(|error| format!("after a loss, {error}"))?;
        let has_lost = Owner::Mount.part(files) != *dataset.history.newest(Owner::Mount);
        dataset.has_lost |= has_lost;
        dataset.history[Owner::Mount].push(Owner::Mount.part(files));
        has_lost.then(|| self.count("loss"));
        Ok(())
    }

    /// Every mount must work, and show all that has been done through it.
    pub(super) fn compare_mounts(&mut self) -> Verdict<()> {
        for at in 0..self.datasets.len() {
            let Dataset { name, vfs: Some(vfs), resets, .. } = &mut self.datasets[at] else { continue };
            if let Some(cause) = vfs.handle.head.failure() {
                return Err(format!("the mount of {name} has failed: {cause}").into());
            }
            let files = read_mount(vfs)?;
            if std::mem::replace(resets, vfs.handle.head.resets()) != *resets {
                self.accept_loss(at, &files)?;
            }
            let Dataset { name, history, .. } = &self.datasets[at];
            history.admit(&files).map_err(|error| format!("in the mount of {name}, {error}"))?;
            if Owner::Mount.part(&files) != *history.newest(Owner::Mount) {
                return Err(format!("the mount of {name} has gone back to {}", describe(&files)).into());
            }
        }
        Ok(())
    }

    /// Every dataset of a pool that has crashed must be in a legal state. Returns their files.
    fn judge(&mut self, pool: &Pool) -> Verdict<Vec<Seen>> {
        self.count("crash");
        let judge = |dataset: &Dataset| {
            let files = read_files(pool, dataset.name.as_str())?;
            dataset.history.admit(&files).map_err(|error| format!("in {}, {error}", dataset.name))?;
            match dataset.snapshots.last() {
                Some((name, kept)) if read_files(pool, name)? != *kept => {
                    Err(format!("{name} has changed").into())
                }
                _ => Ok(files),
            }
        };
        let found: Verdict<_> = self.datasets.iter().map(judge).collect();
        found.map_err(|error| format!("after a crash, {error}").into())
    }

    /// Cuts the power at one of the flushes since the last call, if there were any.
    pub(super) fn crash_in_the_past(&mut self) -> Verdict<()> {
        let Some(point) = self.rng.choice(self.rig.disk.take_points().0) else { return Ok(()) };
        let other = self.rig.boot(point.crash(&mut self.rng))?;
        self.judge(&other.pool)?;
        if self.rng.u32(..4) == 0 { check(&other.pool) } else { Ok(()) }
    }

    /// Notes that an owner's newest state has been made durable, and puts that to the test.
    pub(super) fn settle(&mut self, at: usize, owner: Owner) -> Verdict<()> {
        self.crash_in_the_past()?;
        self.datasets[at].history.settle(owner);
        let other = self.rig.boot(self.rig.cut_power(&mut self.rng))?;
        let Dataset { name, history, .. } = &self.datasets[at];
        let admitted = history.admit(&read_files(&other.pool, name.as_str())?);
        Ok(admitted.map_err(|error| format!("{name} was durable, but after a crash {error}"))?)
    }

    /// Cuts the power now, and goes on from what is left, with nothing mounted.
    pub(super) fn reboot(&mut self) -> Verdict<()> {
        let rig = self.rig.boot(self.rig.cut_power(&mut self.rng))?;
        let found = self.judge(&rig.pool)?;
        for (dataset, files) in self.datasets.iter_mut().zip(found) {
            (dataset.history, dataset.has_lost) = (History::starting_at(&files), false);
            (dataset.writer, dataset.vfs) = (None, None);
        }
        self.rig = rig.into();
        Ok(())
    }
}
