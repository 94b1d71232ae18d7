//! `cenote destroy`.

use std::io::{self, Write};
use std::rc::Rc;

use cenote_store::{
    Condition, DatasetName, DestroyOptions, Destroyed, Error, Name, Pool, SnapshotSelector, Urgency,
    format_size,
};
use clap::Args;

use crate::context::Context;
use crate::dialect;
use crate::failure::{Exit, Failure, Parts, Result};
use crate::mount::following::destroying;

#[derive(Args)]
pub struct Destroy {
    /// Destroy descendants and snapshots too
    #[arg(short = 'r')]
    recursive: bool,
    /// As -r, and destroy their clones too
    #[arg(short = 'R')]
    dependents: bool,
    /// Unmount what is destroyed even while programs use it, and wherever it is mounted
    #[arg(short)]
    force: bool,
    /// Mark snapshots that are held or cloned, to be destroyed once they no longer are
    #[arg(short)]
    defer: bool,
    /// Change nothing
    #[arg(short = 'n')]
    dry_run: bool,
    /// Say what is destroyed, and how much space that frees
    #[arg(short)]
    verbose: bool,
    /// As -v, with tabs and exact numbers
    #[arg(short)]
    parsable: bool,
    /// DATASET, DATASET#BOOKMARK, or DATASET@ and a list of snapshots and FIRST%LAST ranges
    pub name: String,
}

/// Destroys what `destroy` picks, once that is unmounted.
pub fn unmount_and_destroy(
    context: &Context,
    pool: &Rc<Pool>,
    (options, urgency): (DestroyOptions, Urgency),
    destroy: impl Fn(&DestroyOptions) -> Result<Destroyed, Error>,
) -> Result<Destroyed> {
    if options.dry_run {
        return Ok(destroy(&options)?);
    }
    let mut rehearsal = options;
    rehearsal.dry_run = true;
    destroying(context, pool, urgency, || Ok(destroy(&rehearsal)?.names), || Ok(destroy(&options)?))
}

fn parse_selector(dataset: &DatasetName, selector: &str) -> Result<SnapshotSelector> {
    let checked = |short: &str| dataset.snapshot(short).map(|_| short.to_owned());
    let end = |short: &str| (!short.is_empty()).then(|| checked(short)).transpose();
    Ok(match selector.split_once('%') {
        Some((first, last)) => SnapshotSelector::Range { first: end(first)?, last: end(last)? },
        None => SnapshotSelector::One(checked(selector)?),
    })
}

impl Destroy {
    pub fn run(&self, context: &Context) -> Result {
        let mut options = DestroyOptions::default();
        options.recursive = self.recursive || self.dependents;
        options.dependents = self.dependents;
        options.dry_run = self.dry_run;
        options.defer = self.defer;
        let how = (options, Urgency::forced_if(self.force));
        let destroyed = match self.name.split_once('@') {
            Some((dataset, selectors)) => {
                let dataset = dataset.parse()?;
                let selectors: Result<Vec<_>> =
                    selectors.split(',').map(|each| parse_selector(&dataset, each)).collect();
                let (pool, selectors) = (context.pool(&dataset)?, selectors?);
                let destroy = |options: &_| pool.destroy_snapshots(&dataset, &selectors, options);
                // Only clones can be mounted, and rehearsing costs as much as finding the snapshots again.
                let destroyed = if self.dependents {
                    unmount_and_destroy(context, &pool, how, destroy)
                } else {
                    destroy(&options).map_err(Into::into)
                };
                // One snapshot that is missing is to zfs what a list of them is.
                destroyed.map_err(|failure| match failure.parts() {
                    Parts { verb: "open", name, .. } if dialect::is_zfs() && name.contains('@') => {
                        Failure::other("could not find any snapshots to destroy")
                            .with_condition(Condition::NoSnapshotsMatch)
                    }
                    _ => failure,
                })?
            }
            None if self.defer => return Err(Failure::new(Exit::Usage, "-d applies only to snapshots")),
            None => {
                let name = self.name.parse()?;
                let pool = context.pool_holding(&name)?;
                match &name {
                    Name::Bookmark(bookmark) => {
                        if !self.dry_run {
                            pool.destroy_bookmark(bookmark)?;
                        }
                        let mut destroyed = Destroyed::default();
                        destroyed.names.push(name);
                        destroyed
                    }
                    _ => unmount_and_destroy(context, &pool, how, |options| {
                        pool.destroy_dataset(name.dataset(), options)
                    })?,
                }
            }
        };
        Ok(self.describe(&destroyed)?)
    }

    fn describe(&self, destroyed: &Destroyed) -> io::Result<()> {
        let mut out = io::BufWriter::new(io::stdout().lock());
        let shows_space = !dialect::is_zfs() || self.name.contains('@');
        if self.parsable {
            destroyed.names.iter().try_for_each(|name| writeln!(out, "destroy\t{name}"))?;
            destroyed.deferred.iter().try_for_each(|name| writeln!(out, "defer\t{name}"))?;
            shows_space.then(|| writeln!(out, "reclaim\t{}", destroyed.freed_bytes)).transpose()?;
        } else if self.verbose {
            let will = if self.dry_run { "would" } else { "will" };
            destroyed.names.iter().try_for_each(|name| writeln!(out, "{will} destroy {name}"))?;
            destroyed
                .deferred
                .iter()
                .try_for_each(|name| writeln!(out, "{will} destroy {name} once it has no hold or clone"))?;
            shows_space
                .then(|| writeln!(out, "{will} reclaim {}", format_size(destroyed.freed_bytes)))
                .transpose()?;
        }
        out.flush()
    }
}
