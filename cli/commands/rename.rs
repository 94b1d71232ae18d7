//! `cenote rename`.

use cenote_store::{Name, Urgency};
use clap::Args;

use super::create::{prepare_arrival, warn_if_exposed};
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::mount::following::{Following, first_missing};
use crate::mount::placed::Placed;

#[derive(Args)]
pub struct Rename {
    /// Create missing parents of the new name
    #[arg(short)]
    parents: bool,
    /// Rename the snapshots of that name in all descendants too
    #[arg(short, conflicts_with = "parents")]
    recursive: bool,
    /// Move mounts even while programs use them, as unmount -f does
    #[arg(short)]
    force: bool,
    /// Leave mounts where they are
    #[arg(short = 'u', conflicts_with = "force")]
    keeps_mounts: bool,
    pub old: String,
    /// The new name; for a snapshot, @NAME is enough
    new: String,
}

impl Rename {
    pub fn run(&self, context: &Context) -> Result {
        let (old, new): (Name, _) = (self.old.parse()?, &self.new);
        let new: Name = match &old {
            Name::Snapshot(old) if !new.contains('/') && new.rfind('@').is_none_or(|at| at == 0) => {
                old.dataset().snapshot(new.trim_start_matches('@'))?.into()
            }
            _ => new.parse()?,
        };
        let pool = context.pool_holding(&old)?;
        match (&old, &new) {
            (Name::Snapshot(old), Name::Snapshot(new)) if self.recursive => {
                Ok(pool.rename_snapshots(old, new)?)
            }
            _ if self.recursive => Err(Failure::new(
                Exit::Usage,
                "-r applies only to snapshots; a dataset's descendants always move with it",
            )),
            (_, Name::Dataset(dataset)) => {
                prepare_arrival(context, &pool, dataset, self.parents)?;
                let rename = || Ok(pool.rename(&old, &new, self.parents)?);
                if self.keeps_mounts || pool.exists(&new)? {
                    rename()?;
                } else {
                    let mut following = Following::begin(context, &pool, old.dataset())?;
                    let moves = |it: &Placed| {
                        it.is_at_home()
                            && !it.placement.set_on.as_ref().is_some_and(|top| top.is_within(old.dataset()))
                    };
                    following.lift(Urgency::forced_if(self.force), moves)?;
                    following.through(&first_missing(&pool, dataset)?, rename)?;
                }
                warn_if_exposed(&pool, dataset)
            }
            _ => Ok(pool.rename(&old, &new, false)?),
        }
    }
}
