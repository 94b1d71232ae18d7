//! Re-encrypting, which is cut short, resumed and abandoned amid all else.

use fastrand::Rng;

use super::Verdict;
use super::disk::{Call, Failure};
use super::keys::Secrets;
use super::model::{Model, secret};
use super::operation::Operation;
use super::tests::{run_seed, seeds};
use super::world::World;
use crate::dataset::rebuild;
use crate::format::recrypt::{Recrypt, Rekey, Stage};
use crate::{Cipher, DatasetName, Error, Pool, Progress, RecryptOptions, Result, recrypt};

#[derive(Clone, Debug)]
pub(super) struct Reencryption {
    name: DatasetName,
    /// `None` abandons it.
    options: Option<RecryptOptions>,
    /// The datasets that change, if any.
    members: Vec<String>,
    /// Whether they are then encrypted, and with which key.
    outcome: (bool, Rekey),
}

/// The jobs that are unfinished.
fn jobs(pool: &Pool) -> Result<Vec<(DatasetName, Recrypt)>> {
    pool.inspect(|catalog, _| {
        let datasets = catalog.find_all(pool.name(), true)?.into_iter();
        datasets
            .filter_map(|(name, id)| rebuild::job(catalog, id).map(|job| Some((name, job?))).transpose())
            .collect()
    })
}

/// Whether `error` is a refusal for the sake of a job that is indeed unfinished.
pub(super) fn is_busy(pool: &Pool, error: &Error) -> Result<bool> {
    Ok(error.to_string().contains("is being re-encrypted") && !jobs(pool)?.is_empty())
}

/// Options as [`RecryptOptions::spell`] writes them.
fn parse(spelled: &str) -> Result<RecryptOptions> {
    let settings =
        spelled.split(' ').filter(|word| word.contains('=')).map(str::parse).collect::<Result<_>>()?;
    Ok(RecryptOptions { inherit: spelled.contains("-i "), settings })
}

impl Reencryption {
    /// It deals with an unfinished job if there is one. If not, and unless it `may_start` one, it is `None`.
    pub(super) fn random(rng: &mut Rng, pool: &Pool, model: &Model, may_start: bool) -> Result<Option<Self>> {
        let (name, spelled, outcome) = match rng.choice(jobs(pool)?) {
            Some((name, Recrypt { options: Some(options), goal, stage }))
                if stage != Stage::Converting || rng.u32(..5) > 0 =>
            {
                (
                    name,
                    Some(options),
                    (stage == Stage::Converting).then_some((goal.encryption.is_some(), goal.rekey)),
                )
            }
            Some((name, _)) => (name, None, None),
            None if !may_start => return Ok(None),
            None => {
                let name = rng.choice(model.datasets().collect::<Vec<_>>()).expect("the root dataset exists");
                let old = pool
                    .inspect(|catalog, _| Ok(catalog.dataset(catalog.find(&name.parse()?)?)?.encryption))?;
                let cipher = Cipher::ALL[rng.usize(..Cipher::ALL.len())];
                let (spelled, outcome) = match (rng.u32(..5), old) {
                    (0, _) => ("-i ".into(), (true, Rekey::Join)),
                    (1, Some(_)) => ("-o encryption=off ".into(), (false, Rekey::Fresh)),
                    (2, Some(old)) if old.suite.cipher() != cipher => {
                        (format!("-o encryption={cipher} "), (true, Rekey::Keep))
                    }
                    _ => (format!("-o encryption={cipher} -o keyformat=raw "), (true, Rekey::Fresh)),
                };
                (name.parse()?, Some(spelled), Some(outcome))
            }
        };
        let members = pool.inspect(|catalog, _| recrypt::members(catalog, catalog.find(&name)?))?;
        let members =
            members.iter().filter(|_| outcome.is_some()).map(|member| member.name.to_string()).collect();
        let options = spelled.as_deref().map(parse).transpose()?;
        Ok(Some(Self { name, options, members, outcome: outcome.unwrap_or((false, Rekey::Keep)) }))
    }

    /// Abandoning makes room.
    pub(super) fn must_fit(&self) -> bool {
        self.options.is_none()
    }

    /// The model knows neither sizes nor encryption roots.
    pub(super) fn may_fail_with(error: &Error) -> bool {
        let causes =
            ["second copy needs", "is a clone of", "no encrypted parent", "parent's key", "partial receive"];
        causes.iter().any(|cause| error.to_string().contains(cause))
    }

    pub(super) fn run(&self, pool: &Pool) -> Result<()> {
        let progress = Progress::default();
        match &self.options {
            Some(options) => pool.recrypt(&self.name, options, Some(&secret()), &progress)?,
            None => pool.abandon_recrypt(&self.name)?,
        }
        pool.erase_after_recrypt(&self.name, &progress).map(drop)
    }

    /// No file changes, and no snapshot.
    pub(super) fn apply(&self, model: &mut Model) -> Option<()> {
        let secrets = match self.outcome {
            (false, _) => Secrets::default(),
            (true, Rekey::Fresh) => Secrets::first(),
            (true, Rekey::Join) => model.objects[self.name.parent()?.as_str()].secrets.clone(),
            (true, Rekey::Keep) => model.objects[self.name.as_str()].secrets.clone(),
        };
        for name in &self.members {
            let dataset = model.objects.get_mut(name)?;
            (dataset.is_encrypted, dataset.secrets) = (self.outcome.0, secrets.clone());
        }
        Some(())
    }
}

fn is_converting(pool: &Pool) -> Result<bool> {
    Ok(jobs(pool)?.iter().any(|(_, job)| job.stage == Stage::Converting))
}

/// Most attempts fail at some flush, and the pool is used between attempts.
#[test]
fn a_recrypt_catches_up_with_what_happens_while_it_is_cut_short() {
    let (mut cut, mut resumed) = (0, 0);
    for seed in seeds(12) {
        run_seed("sim::recrypt", seed, || -> Verdict<()> {
            let mut world = World::new(seed)?;
            (world.crashes_per_flush, world.is_verbose) = (0, seeds(12).count() == 1);
            (0..20).try_for_each(|_| world.step())?;
            world.crashes_per_flush = u32::from(seed % 4 == 0);
            for _ in 0..12 {
                let Some(chosen) = Reencryption::random(&mut world.rng, &world.pool, &world.model, true)?
                else {
                    continue;
                };
                let was_cut = is_converting(&world.pool)? && chosen.options.is_some();
                let failure = Failure { call: Call::Flush, after: world.rng.u32(2..8) };
                let failure = Some(failure).filter(|_| !was_cut || world.rng.bool());
                world.perform(&Operation::Recrypt(chosen), failure, false)?;
                let is_cut = is_converting(&world.pool)?;
                (cut, resumed) = (cut + u32::from(is_cut), resumed + u32::from(was_cut && !is_cut));
                (0..3).try_for_each(|_| world.step_with(World::ordinary_operation))?;
            }
            Ok(())
        });
    }
    assert!(seeds(12).count() == 1 || (cut > 10 && resumed > 5), "{cut} were cut, and {resumed} resumed");
}
