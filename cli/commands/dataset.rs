//! `cenote dataset`: creating, destroying and renaming.

use std::io::{self, Write};
use std::rc::Rc;

use cenote_store::{
    DatasetName, DatasetOptions, DestroyOptions, Destroyed, Error, Name, Pool, Setting, SnapshotSelector,
    Urgency, format_size,
};
use clap::{Args, Subcommand};

use super::list::List;
use super::parse_settings;
use crate::context::Context;
use crate::dialect;
use crate::failure::{About, Exit, Failure, Parts, Result};
use crate::mount::automatic::{Placed, keep_key_loaded};
use crate::mount::following::{Following, destroying, first_missing};
use crate::text::{escape, warn};

#[derive(Subcommand)]
pub enum Command {
    /// Create a file system or a volume
    #[command(after_long_help = super::properties_help())]
    Create {
        #[command(flatten)]
        options: Creation,
        #[command(flatten)]
        volume: Volume,
        #[command(flatten)]
        report: Report,
        /// Load its key, if it is a new encryption root
        #[arg(long)]
        load_key: bool,
        dataset: String,
    },
    /// Destroy a dataset, snapshots or a bookmark
    Destroy(Destroy),
    /// Rename a dataset, with all beneath it, or a snapshot
    Rename(Rename),
    /// List datasets, snapshots and bookmarks
    List(List),
}

/// The options of the commands that make a dataset.
#[derive(Args)]
pub struct Creation {
    /// Create missing parents too
    #[arg(short)]
    parents: bool,
    /// Set a property; may be repeated
    #[arg(short = 'o', value_name = "PROPERTY=VALUE")]
    settings: Vec<String>,
    /// Leave it unmounted
    #[arg(short)]
    unmounted: bool,
}

impl Creation {
    /// Runs what makes the dataset, and mounts that with its new parents.
    pub fn make(
        &self,
        context: &Context,
        pool: &Rc<Pool>,
        name: &DatasetName,
        make: impl FnOnce() -> Result,
    ) -> Result {
        let top = first_missing(pool, name)?;
        let mut following = Following::begin(context, pool, &top)?;
        following.mounts_new = !self.unmounted;
        following.through(&top, make)
    }

    pub fn parse(&self) -> Result<DatasetOptions> {
        let mut options = DatasetOptions::default();
        options.parents = self.parents;
        options.settings = parse_settings(&self.settings)?;
        Ok(options)
    }
}

/// The options that make a volume. Each is short for a property.
#[derive(Args)]
pub struct Volume {
    /// Make a volume of this size, rounded up to whole blocks
    #[arg(short = 'V', value_name = "SIZE")]
    size: Option<String>,
    /// Reserve no space for the volume
    #[arg(short, requires = "size")]
    sparse: bool,
    /// The volume's block size [default: 16K]
    #[arg(short, value_name = "SIZE", requires = "size")]
    block_size: Option<String>,
}

impl Volume {
    fn settings(&self) -> Vec<String> {
        let size = self.size.iter().map(|size| format!("volsize={size}"));
        let block_size = self.block_size.iter().map(|size| format!("volblocksize={size}"));
        size.chain(block_size).chain(self.sparse.then(|| "refreservation=none".into())).collect()
    }
}

/// The options with which `create` says what it does.
#[derive(Args)]
pub struct Report {
    /// Only check that it could be created
    #[arg(short = 'n')]
    dry_run: bool,
    /// Say what is created
    #[arg(short)]
    verbose: bool,
    /// As -v, with tabs and exact numbers
    #[arg(short = 'P')]
    parsable: bool,
}

impl Report {
    fn print(&self, name: &DatasetName, settings: &[Setting]) -> io::Result<()> {
        let (mut out, settings) = (io::stdout().lock(), settings.iter().map(Setting::parts));
        let mut settings = settings.map(|(property, value)| (property, escape(value)));
        if self.parsable {
            writeln!(out, "create\t{name}")?;
            settings.try_for_each(|(property, value)| writeln!(out, "property\t{property}\t{value}"))?;
        } else if self.verbose {
            writeln!(out, "{}create {name}", if self.dry_run { "would " } else { "" })?;
            settings.try_for_each(|(property, value)| writeln!(out, "\t{property}={value}"))?;
        }
        Ok(())
    }
}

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
    old: String,
    /// The new name; for a snapshot, @NAME is enough
    new: String,
}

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
    name: String,
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Create { mut options, volume, report, load_key, dataset } => {
                options.settings.extend(volume.settings());
                create(context, &dataset, &options, &report, load_key).about("create", &dataset)
            }
            Self::Destroy(destroy) => destroy.run(context).about("destroy", &destroy.name),
            Self::Rename(rename) => rename.run(context).about("rename", &rename.old),
            Self::List(list) => list.run(context),
        }
    }
}

fn create(context: &Context, name: &str, creation: &Creation, report: &Report, loads_key: bool) -> Result {
    let (name, options): (DatasetName, _) = (name.parse()?, creation.parse()?);
    let pool = context.pool_for_new(&name)?;
    let plan = pool.plan_create(&name, &options)?;
    report.print(&name, &options.settings)?;
    if report.dry_run {
        return Ok(());
    }
    let secret = match &plan.unlock {
        Some(ancestor) => {
            context.keys.unlock(&pool, ancestor)?;
            plan.new_key.map(|request| context.keys.choose(&request)).transpose()?
        }
        None if options.parents && pool.exists(&name.clone().into())? => return Ok(()),
        None => context.keys.choose_first(&name, plan.new_key.as_ref())?,
    };
    creation.make(context, &pool, &name, || {
        pool.create_dataset(&name, &options, secret.as_ref())?;
        if loads_key && secret.is_some() {
            keep_key_loaded(&pool, &name);
        }
        Ok(())
    })
}

/// Readies a pool for a dataset's arrival under a new name: it must be the same pool, and
/// parents that have to be made under an encrypted ancestor need its key.
pub fn prepare_arrival(context: &Context, pool: &Pool, name: &DatasetName, parents: bool) -> Result {
    if name.pool() != pool.name().as_str() {
        return Err(Failure::other("datasets must be within the same pool"));
    }
    if let Some(parent) = name.parent().filter(|_| parents) {
        let mut options = DatasetOptions::default();
        options.parents = parents;
        let plan = pool.plan_create(&parent, &options)?;
        plan.unlock.iter().try_for_each(|ancestor| context.keys.unlock(pool, ancestor))?;
    }
    Ok(())
}

pub fn warn_if_exposed(pool: &Pool, name: &DatasetName) -> Result {
    if pool.is_plain_under_encrypted(name)? {
        warn(format_args!("'{name}' is not encrypted, although its parent is"));
    }
    Ok(())
}

impl Rename {
    fn run(&self, context: &Context) -> Result {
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
    fn run(&self, context: &Context) -> Result {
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
