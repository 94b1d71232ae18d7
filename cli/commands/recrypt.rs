//! `cenote recrypt`.

use std::thread;
use std::time::Duration;

use cenote_store::{DatasetName, Pool, RecryptOptions, RecryptPlan, Secret};
use clap::Args;

use super::create::warn_if_exposed;
use super::parse_settings;
use crate::context::Context;
use crate::failure::{About, Exit, Failure, Result};
use crate::progress::Job;
use crate::text::{say, warn};

const READER_POLL: Duration = Duration::from_millis(200);
/// A reader that is gone by then is not worth a word.
const QUIET_POLLS: u32 = 5;

#[derive(Args)]
#[command(after_help = "It needs room for a second copy. If it is cut short, run it again.")]
pub struct Command {
    /// Join the parent's encryption root
    #[arg(short)]
    inherit: bool,
    /// Set encryption, fips, or a key property of the new encryption root; may be repeated
    #[arg(short = 'o', value_name = "PROPERTY=VALUE")]
    settings: Vec<String>,
    /// Abandon a recrypt that was cut short, and free what it has written
    #[arg(short = 'A', conflicts_with_all = ["inherit", "settings"])]
    abandon: bool,
    dataset: String,
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        self.recrypt(context).about("recrypt", &self.dataset)
    }

    fn recrypt(&self, context: &Context) -> Result {
        let name: DatasetName = self.dataset.parse()?;
        let pool = context.pool_holding(&name.clone().into())?;
        if self.abandon {
            pool.abandon_recrypt(&name)?;
            return erase(&pool, &name, &Job::start(context, "erasing")?);
        }
        let mut options = RecryptOptions::default();
        options.inherit = self.inherit;
        options.settings = parse_settings(&self.settings)?;
        let plan = match pool.plan_recrypt(&name, &options) {
            Err(error) if error.condition() == Some(cenote_store::Condition::RecryptUnfinished) => {
                let begun = pool.unfinished_recrypt_options(&name)?.unwrap_or_default();
                let reason =
                    format!("'recrypt {begun}{name}' is unfinished; run that again, or abandon it with -A");
                return Err(cenote_store::Error::Refused { name: name.to_string(), reason }.into());
            }
            plan => plan?,
        };
        if plan.is_resumed && plan.datasets.is_empty() {
            say(format_args!(
                "'{name}' is re-encrypted already; this only erases what the last recrypt has left"
            ));
        } else if plan.lost_slots > 0 {
            let lost = plan.lost_slots;
            warn(format_args!(
                "the new key of '{name}' has one slot; its {lost} other secret(s) must be added again"
            ));
        }
        let advise = |failure: Failure| {
            let is_unfinished = pool.plan_recrypt(&name, &options).map_or(true, |plan| plan.is_resumed);
            let hint = "it is unfinished: run it again, with the same secrets, or abandon it with -A";
            if is_unfinished { failure.with_hint(hint) } else { failure }
        };
        let secret = secrets(context, &pool, &name, &plan)?;
        let job = Job::start(context, "re-encrypting")?;
        pool.recrypt(&name, &options, secret.as_ref(), job.progress())
            .map_err(|error| advise(error.into()))?;
        let hint = format_args!(
            "it is re-encrypted, and old blocks remain; run 'cenote recrypt {name}' to erase them"
        );
        erase(&pool, &name, &job).map_err(|failure| failure.with_hint(hint))?;
        drop(job);
        warn_of_plain_children(&pool, &plan)
    }
}

/// Unlocks what the plan needs, and obtains the new secret.
fn secrets(context: &Context, pool: &Pool, name: &DatasetName, plan: &RecryptPlan) -> Result<Option<Secret>> {
    let keys = &context.keys;
    match (plan.needs_own_key, &plan.parent, &plan.new_key) {
        (false, None, None) => Ok(None),
        (false, None, Some(request)) => keys.choose_first(name, Some(request)),
        (false, Some(parent), _) => keys.unlock(pool, parent).about("unlock", parent).map(|()| None),
        (true, parent, request) => {
            let current = keys.unlock_keeping_secret(pool, name)?;
            parent.iter().try_for_each(|parent| keys.unlock_another(pool, parent).about("unlock", parent))?;
            let current = current.filter(|_| plan.may_keep_secret);
            let Some(request) = request else { return Ok(None) };
            let new = keys.choose_or(request, current)?;
            // A script may pipe in the old secret and then the new, although the key was at hand.
            let is_old = keys.is_piped(request) && pool.prove(name, &new).is_ok();
            if is_old { keys.choose_or(request, Some(new)).map(Some) } else { Ok(Some(new)) }
        }
    }
}

fn erase(pool: &Pool, name: &DatasetName, job: &Job) -> Result {
    let mut polls = 0;
    while !pool.erase_after_recrypt(name, job.progress())? {
        if crate::signals::is_interrupted() {
            return Err(Failure::new(Exit::Interrupted, "interrupted"));
        } else if polls == QUIET_POLLS {
            job.suspend(|| say("waiting for the pool's readers to finish, to erase the old blocks"));
        }
        polls = polls.saturating_add(1);
        thread::sleep(READER_POLL);
    }
    Ok(())
}

/// A child whose `encryption=off` is its own stays as it is.
fn warn_of_plain_children(pool: &Pool, plan: &RecryptPlan) -> Result {
    let mut children = cenote_store::Selection::default();
    children.depth = 1;
    children.datasets = true;
    let mut others = Vec::new();
    pool.list(&plan.datasets.iter().cloned().map(Into::into).collect::<Vec<_>>(), &children, |entry| {
        others.extend(Some(entry.name().dataset()).filter(|name| !plan.datasets.contains(name)).cloned());
        Ok(())
    })?;
    others.iter().try_for_each(|name| warn_if_exposed(pool, name))
}
