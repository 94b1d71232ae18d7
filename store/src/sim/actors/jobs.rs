//! Long jobs, between whose steps the other actors take theirs.

use std::cell::{RefCell, RefMut};
use std::io::Cursor;
use std::rc::Rc;

use super::history::{History, Owner, describe};
use super::stage::{NAMES, Shortage, Stage, trace};
use crate::progress::BETWEEN_STEPS;
use crate::sim::Verdict;
use crate::sim::model::{ROOT, secret};
use crate::sim::mount::{Seen, read_files};
use crate::sim::rig::{RECORD, noise};
use crate::{
    Cipher, Copier, DestroyOptions, Error, Pool, Progress, ReceiveOptions, RecryptOptions, Result,
    ScrubOptions, SendOptions, SnapshotSelector,
};

const COPY: &str = "tank/copy";
const RECURSIVE: DestroyOptions =
    DestroyOptions { recursive: true, dependents: false, dry_run: false, defer: false };

/// The files of every dataset's mount at one instant.
type Instant = Vec<Seen>;

pub(super) struct Jobs {
    stage: Rc<RefCell<Stage>>,
    /// The instants from the start of the last job to its end.
    instants: Rc<RefCell<Vec<Instant>>>,
    snapshots_taken: u32,
}

fn instant(stage: &Stage) -> Instant {
    stage.datasets.iter().map(|dataset| dataset.history.newest(Owner::Mount).clone()).collect()
}

fn send(pool: &Pool, name: &str, from: Option<&str>, progress: &Progress) -> Result<Vec<u8>> {
    let (options, mut stream) =
        (SendOptions { from: from.map(str::parse).transpose()?, ..Default::default() }, Vec::new());
    pool.send(&name.parse()?, &options)?.write_to(&mut stream, progress).map(|()| stream)
}

impl Jobs {
    pub(super) fn new(stage: Stage) -> Self {
        Self { stage: Rc::new(stage.into()), instants: Rc::default(), snapshots_taken: 0 }
    }

    pub(super) fn stage(&self) -> RefMut<'_, Stage> {
        self.stage.borrow_mut()
    }

    /// Runs a job. Wherever it holds nobody up, other actors may take steps, and its client may die.
    /// `None` means that it has died or has found no room.
    fn run<T>(
        &self,
        what: &'static str,
        job: impl FnOnce(&Pool, &Progress) -> Result<T>,
    ) -> Verdict<Option<T>> {
        trace(format_args!("{what} begins"));
        let (rig, progress) = (self.stage().rig.clone(), Rc::new(Progress::default()));
        *self.instants.borrow_mut() = vec![instant(&self.stage())];
        let complaint = Rc::new(RefCell::new(Ok(())));
        let (stage, instants, flag, verdict) =
            (self.stage.clone(), self.instants.clone(), progress.clone(), complaint.clone());
        let mut pauses = 0;
        BETWEEN_STEPS.set(Some(Box::new(move || {
            let mut stage = stage.borrow_mut();
            if stage.rig.pool.engine.is_held_up() || verdict.borrow().is_err() {
                return;
            }
            pauses += 1;
            // A job with many steps is interrupted less and less often.
            if stage.rng.u32(..pauses) > 1 {
                return;
            }
            if stage.rng.u32(..16) == 0 {
                flag.cancel();
            }
            stage.count(what);
            *verdict.borrow_mut() = (0..stage.rng.u32(1..6))
                .try_for_each(|_| stage.step().map(|()| instants.borrow_mut().push(instant(&stage))));
        })));
        let outcome = job(&rig.pool, &progress);
        BETWEEN_STEPS.set(None);
        trace(format_args!("{what} ends: {:?}", outcome.as_ref().err()));
        complaint.replace(Ok(())).map_err(|error| format!("during {what}, {error}"))?;
        match outcome {
            Err(Error::Interrupted) if progress.check_cancelled().is_err() => Ok(None),
            outcome => {
                self.stage().unless_cut_short(outcome).map_err(|error| format!("{what}: {error}").into())
            }
        }
    }

    /// Runs one job of any kind.
    pub(super) fn run_any(&mut self) -> Verdict<()> {
        let (at, choice) = {
            let rng = &mut self.stage().rng;
            (rng.usize(..NAMES.len()), rng.u32(..14))
        };
        let snapshots = self.stage().datasets[at].snapshots.clone();
        match (choice, &snapshots[..]) {
            (0..2, _) => self.import(at)?,
            (2, _) => self.scrub()?,
            (3 | 4, _) => self.recrypt(at)?,
            (5 | 6, [.., (name, files)]) => self.replicate(name, files)?,
            (7 | 8, [.., (name, files)]) => {
                _ = self.replace(at, files, |pool| pool.rollback(&name.parse()?, &RECURSIVE))?
            }
            (9 | 10, [.., older, newer]) => self.receive_over(at, older, newer)?,
            (11, [_, ..]) | (_, [_, _, _, ..]) => self.destroy_oldest_snapshot(at)?,
            _ => self.snapshot()?,
        }
        let mut stage = self.stage();
        stage.compare_mounts()?;
        stage.crash_in_the_past()
    }

    fn import(&self, at: usize) -> Verdict<()> {
        let mut stage = self.stage();
        // It would wait for the other writer's commit.
        if stage.datasets[at].writer.is_some() {
            return Ok(());
        }
        let opened = stage.rig.pool.write(&stage.datasets[at].name);
        let Some(mut writer) = stage.unless_host_is_full(opened)? else { return Ok(()) };
        let (name, length) = (Owner::Import.name(0), stage.rng.usize(..8 * RECORD));
        let bytes = noise(&mut stage.rng, length);
        stage.datasets[at].history[Owner::Import].push([(name.clone(), bytes.clone())].into());
        drop(stage);
        let imported = self.run("import", |_, progress| {
            let mut copy = Copier { recursive: false, no_clobber: false, progress, report: &mut |_| {} };
            writer.copy_from_stream(&mut &bytes[..], &name, &mut copy)?;
            writer.commit()
        })?;
        imported.map_or(Ok(()), |()| self.stage().settle(at, Owner::Import))
    }

    fn scrub(&self) -> Verdict<()> {
        match self.run("scrub", |pool, progress| pool.scrub(&ScrubOptions { decrypt: true }, progress))? {
            Some(report) if report.has_damage() => Err(format!("a scrub found {report:?}").into()),
            _ => Ok(()),
        }
    }

    fn recrypt(&self, at: usize) -> Verdict<()> {
        let (name, cipher) = (NAMES[at].parse()?, Cipher::ALL[self.stage().rng.usize(..Cipher::ALL.len())]);
        let settings = vec![format!("encryption={cipher}").parse()?, "keyformat=raw".parse()?];
        let is_done = self.run("recrypt", |pool, progress| {
            match pool.recrypt(&name, &RecryptOptions { inherit: false, settings }, Some(&secret()), progress)
            {
                Err(error) if error.to_string().contains("second copy needs") => Err(Error::PoolFull),
                outcome => outcome,
            }
        })?;
        let rig = self.stage().rig.clone();
        rig.fill_host(None);
        // This is refused if the job never began, or got as far as its switch.
        let _ = is_done.is_none().then(|| rig.pool.abandon_recrypt(&name));
        self.run("erase", |pool, progress| pool.erase_after_recrypt(&name, progress))?;
        // An erasure that is unfinished would keep other jobs from starting.
        rig.fill_host(None);
        if !rig.pool.erase_after_recrypt(&name, &Progress::default())? {
            self.stage().datasets.iter_mut().for_each(|dataset| dataset.writer = None);
            rig.pool.erase_after_recrypt(&name, &Progress::default())?;
        }
        Ok(())
    }

    /// Sends a snapshot, receives it as a new dataset, and destroys that.
    fn replicate(&self, name: &str, files: &Seen) -> Verdict<()> {
        let Some(stream) = self.run("send", |pool, progress| send(pool, name, None, progress))? else {
            return Ok(());
        };
        let received = self.run("receive", |pool, progress| {
            pool.receive(&COPY.parse()?, &ReceiveOptions::default(), Cursor::new(stream), progress, |_| {})
        })?;
        let rig = self.stage().rig.clone();
        if received.is_some() && read_files(&rig.pool, COPY)? != *files {
            return Err(format!("the copy of {name} differs from it").into());
        }
        while rig.pool.exists(&COPY.parse()?)? {
            rig.fill_host(None);
            let destroyed =
                self.run("destroy", |pool, _| pool.destroy_dataset(&COPY.parse()?, &RECURSIVE))?;
            if destroyed.is_none() && self.stage().shortage != Shortage::Host {
                return Err("there was no room to destroy a dataset".into());
            }
        }
        Ok(())
    }

    /// Runs a command that replaces a dataset's files with `files`. False if it is refused.
    fn replace(&self, at: usize, files: &Seen, command: impl FnOnce(&Pool) -> Result<()>) -> Verdict<bool> {
        let mut stage = self.stage();
        stage.rig.fill_host(None);
        let before = stage.datasets[at].history.newest(Owner::Mount).clone();
        stage.datasets[at].history.push(files);
        let outcome = command(&stage.rig.pool);
        trace(format_args!("the files of {at} are replaced: {outcome:?}"));
        stage.crash_in_the_past()?;
        let is_replaced = match (outcome, stage.datasets[at].writer.is_some()) {
            (Err(Error::Busy { .. }), true) => false,
            (Ok(()), true) => return Err("a dataset was replaced under its writer".into()),
            (outcome, _) => stage.unless_full(outcome)?.is_some(),
        };
        let dataset = &mut stage.datasets[at];
        if !is_replaced {
            dataset.history[Owner::Mount].push(before);
            return Ok(false);
        }
        dataset.history = History::starting_at(files);
        dataset.vfs.is_some().then(|| stage.count("replaced under a mount"));
        stage.settle(at, Owner::Mount).map(|()| true)
    }

    /// Rolls back to the `older` snapshot, lets the dataset change, and receives the `newer` one by force.
    fn receive_over(&self, at: usize, older: &(String, Seen), newer: &(String, Seen)) -> Verdict<()> {
        let rig = self.stage().rig.clone();
        let stream = Cursor::new(send(&rig.pool, &newer.0, Some(&older.0), &Progress::default())?);
        self.stage().datasets[at].writer = None;
        self.stage().datasets[at].snapshots.pop();
        if !self.replace(at, &older.1, |pool| pool.rollback(&older.0.parse()?, &RECURSIVE))? {
            return Err("there was no room for a rollback".into());
        }
        (0..4).try_for_each(|_| self.stage().step())?;
        let options = ReceiveOptions { force: true, ..Default::default() };
        let receive =
            |pool: &Pool| pool.receive(&newer.0.parse()?, &options, stream, &Progress::default(), |_| {});
        if self.replace(at, &newer.1, receive)? {
            self.stage().datasets[at].snapshots.push(newer.clone());
        }
        Ok(())
    }

    pub(super) fn destroy_oldest_snapshot(&self, at: usize) -> Verdict<()> {
        let (name, _) = self.stage().datasets[at].snapshots.remove(0);
        let selector = [SnapshotSelector::One(name[NAMES[at].len() + 1..].into())];
        let rig = self.stage().rig.clone();
        // A crash before the destruction has ended may or may not leave the snapshot.
        while rig.pool.exists(&name.parse()?)? {
            rig.fill_host(None);
            let destroy = |pool: &Pool, _: &_| {
                pool.destroy_snapshots(&NAMES[at].parse()?, &selector, &DestroyOptions::default())
            };
            if self.run("destroy", destroy)?.is_none() && self.stage().shortage != Shortage::Host {
                return Err("there was no room to destroy a snapshot".into());
            }
        }
        Ok(())
    }

    /// A recursive snapshot must show all mounts as they were at one instant of its run.
    fn snapshot(&mut self) -> Verdict<()> {
        self.snapshots_taken += 1;
        let short = self.snapshots_taken;
        let tops = [format!("{}@{short}", NAMES[0]).parse()?, format!("{}@{short}", NAMES[2]).parse()?];
        if self.run("snapshot", |pool, _| pool.snapshot(&tops, true, &[]))?.is_none() {
            return Ok(());
        }
        let (mut stage, mut found) = (self.stage(), Instant::new());
        stage.crash_in_the_past()?;
        stage.compare_mounts()?;
        self.instants.borrow_mut().push(instant(&stage));
        for (at, dataset) in NAMES.iter().enumerate() {
            let name = format!("{dataset}@{short}");
            let files = read_files(&stage.rig.pool, &name)?;
            found.push(Owner::Mount.part(&files));
            stage.datasets[at].snapshots.push((name, files));
        }
        if !self.instants.borrow().contains(&found) {
            let found: Vec<_> = found.iter().map(describe).collect();
            return Err(format!("the datasets of {ROOT} were never {found:#?} at the same time").into());
        }
        Ok(())
    }
}
