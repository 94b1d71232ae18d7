//! Judging what a disk holds after a power cut.

use fastrand::Rng;

use super::Verdict;
use super::disk::Disk;
use super::image::{CrashPoint, Image};
use super::model::{Legal, Model};
use super::world::Tally;
use crate::format::geometry::root_offsets;
use crate::format::root::Root;
use crate::format::{UNIT, bytes_in};
use crate::space::Priority;
use crate::tree::Limits;
use crate::{CheckReport, Error, Pool, Result, scrub};

/// Reads a whole pool, and checks it.
fn examine(pool: &Pool, check: fn(&Pool) -> Result<CheckReport>) -> Verdict<Model> {
    let found = Model::observe(pool).map_err(|error| format!("reading failed: {error:?}"))?;
    let report = check(pool).map_err(|error| format!("the check failed: {error:?}"))?;
    if report.is_clean() { Ok(found) } else { Err(format!("the check found {report:?}").into()) }
}

fn admit(found: &Model, legal: &[Legal]) -> Verdict<Model> {
    legal.iter().rev().find_map(|state| state.admit(found)).ok_or_else(|| {
        let differences: Vec<_> = legal.iter().filter_map(|state| state.model.difference(found)).collect();
        format!("the pool is in no legal state: {differences:#?}").into()
    })
}

/// Which of the `legal` states a pool is in.
pub(super) fn identify(pool: &Pool, legal: &[Legal]) -> Verdict<Model> {
    // `Pool::check` would recover the pool, which is the next operation's job.
    admit(&examine(pool, |pool| scrub::check(&pool.store, &pool.store.view()?.root, ()))?, legal)
}

/// A crash state that has been examined. Another that opens at the same root,
/// and has the same bytes wherever that examination read, would read the same.
struct Examined {
    root: Root,
    image: Image,
    units_read: Vec<u64>,
    found: Model,
}

/// Opens the crash states of one operation, and counts them.
pub(super) struct Judge<'a> {
    rng: &'a mut Rng,
    limits: Limits,
    tally: &'a mut Tally,
    examined: Vec<Examined>,
}

impl<'a> Judge<'a> {
    pub(super) fn new(rng: &'a mut Rng, limits: Limits, tally: &'a mut Tally) -> Self {
        Self { rng, limits, tally, examined: Vec::new() }
    }

    fn open(&mut self, image: &Image, legal: &[Legal]) -> Verdict<(Root, Model)> {
        self.tally.crash_states += 1;
        let disk = Disk::new(image.clone());
        let pool = Pool::open_on(disk.clone(), self.limits)?;
        let (vdev, root) = (&pool.store.vdev, pool.store.view()?.root);
        vdev.check_length(&root)?;
        let is_alike = |old: &&Examined| old.root == root && image.agrees_with(&old.image, &old.units_read);
        if let Some(old) = self.examined.iter().find(is_alike) {
            return Ok((root, admit(&old.found, legal)?));
        }
        self.tally.examined_states += 1;
        disk.state().units_read = Some(Vec::new());
        let found = examine(&pool, Pool::check)?;
        let model = admit(&found, legal)?;
        let mut units_read = disk.state().units_read.take().unwrap_or_default();
        // The ring differs from crash to crash, and matters only for the root that it yields.
        units_read.retain(|&number| bytes_in(number) >= vdev.label().geometry.header_offset(0));
        self.examined.push(Examined { root: root.clone(), image: image.clone(), units_read, found });
        Ok((root, model))
    }

    /// Judges one crash at `point`. `fallback` is what the root before the newest may hold.
    pub(super) fn crash(
        &mut self,
        point: &CrashPoint,
        legal: &[Legal],
        fallback: &[Legal],
    ) -> Verdict<(Image, Model)> {
        let image = point.crash(self.rng);
        let (root, model) = self.open(&image, legal).map_err(|error| format!("after a crash, {error}"))?;
        if self.rng.u32(..48) == 0 {
            self.recover(&image, &model)?;
        }
        if self.rng.u32(..6) == 0 {
            let mut image = image.clone();
            image.overwrite(&root_offsets(root.generation), &[0; UNIT]);
            let opened = self.open(&image, fallback);
            let (_, model) = opened.map_err(|error| format!("without the newest root, {error}"))?;
            if self.rng.u32(..16) == 0 {
                self.recover(&image, &model)?;
            }
        }
        Ok((image, model))
    }

    /// Lets the next writer finish what the last one left, and cuts the power again.
    fn recover(&mut self, image: &Image, model: &Model) -> Verdict<()> {
        let disk = Disk::new(image.clone());
        match Pool::open_on(disk.clone(), self.limits)?.change(Priority::Destroy, "recover", |_| Ok(())) {
            // A torn root beside a lost one looks like two lost ones, and pinned readers can fill a pool.
            Ok(()) | Err(Error::PoolReadOnly { .. } | Error::PoolFull) => {}
            Err(error) => return Err(format!("recovery failed: {error:?}").into()),
        }
        let (points, last) = disk.take_points();
        for point in points.iter().chain([&last]) {
            let image = point.crash(self.rng);
            self.open(&image, &[model.into()])
                .map_err(|error| format!("after a crash in recovery, {error}"))?;
        }
        Ok(())
    }
}
