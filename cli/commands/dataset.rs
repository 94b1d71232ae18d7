//! `cenote dataset`: creating, destroying and renaming.

use std::io::{self, Write};

use cenote_store::{
    DatasetName, DatasetOptions, DestroyOptions, Destroyed, Name, Pool, SnapshotSelector, format_size,
};
use clap::{Args, Subcommand};

use super::list::List;
use super::parse_settings;
use crate::context::Context;
use crate::failure::{About, Exit, Failure, Result};
use crate::text::warn;

#[derive(Subcommand)]
pub enum Command {
    /// Create a file system or a volume
    #[command(after_long_help = super::properties_help())]
    Create {
        #[command(flatten)]
        options: Creation,
        #[command(flatten)]
        volume: Volume,
        dataset: String,
    },
    /// Destroy a dataset, snapshots or a bookmark
    Destroy(Destroy),
    /// Rename a dataset, with all beneath it, or a snapshot
    Rename {
        /// Create missing parents of the new name
        #[arg(short)]
        parents: bool,
        /// Rename the snapshots of that name in all descendants too
        #[arg(short, conflicts_with = "parents")]
        recursive: bool,
        old: String,
        /// The new name; for a snapshot, @NAME is enough
        new: String,
    },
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
}

impl Creation {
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

#[derive(Args)]
pub struct Destroy {
    /// Destroy descendants and snapshots too
    #[arg(short = 'r')]
    recursive: bool,
    /// As -r, and destroy their clones too
    #[arg(short = 'R')]
    dependents: bool,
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
            Self::Create { mut options, volume, dataset } => {
                options.settings.extend(volume.settings());
                create(context, &dataset, &options).about("create", &dataset)
            }
            Self::Destroy(destroy) => destroy.run(context).about("destroy", &destroy.name),
            Self::Rename { parents, recursive, old, new } => {
                rename(context, &old, &new, parents, recursive).about("rename", &old)
            }
            Self::List(list) => list.run(context),
        }
    }
}

fn create(context: &Context, name: &str, options: &Creation) -> Result {
    let (name, options): (DatasetName, _) = (name.parse()?, options.parse()?);
    let pool = context.pool_for_new(&name)?;
    let plan = pool.plan_create(&name, &options)?;
    let secret = match &plan.unlock {
        Some(ancestor) => {
            context.keys.unlock(&pool, ancestor)?;
            plan.new_key.map(|request| context.keys.choose(&request)).transpose()?
        }
        None if options.parents && pool.exists(&name.clone().into())? => return Ok(()),
        None => context.keys.choose_first(&name, plan.new_key.as_ref())?,
    };
    Ok(pool.create_dataset(&name, &options, secret.as_ref())?)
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

fn rename(context: &Context, old: &str, new: &str, parents: bool, recursive: bool) -> Result {
    let old: Name = old.parse()?;
    let new: Name = match &old {
        Name::Snapshot(old) if !new.contains('/') && new.rfind('@').is_none_or(|at| at == 0) => {
            old.dataset().snapshot(new.trim_start_matches('@'))?.into()
        }
        _ => new.parse()?,
    };
    let pool = context.pool_holding(&old)?;
    match (&old, &new) {
        (Name::Snapshot(old), Name::Snapshot(new)) if recursive => {
            return Ok(pool.rename_snapshots(old, new)?);
        }
        _ if recursive => {
            return Err(Failure::new(
                Exit::Usage,
                "-r applies only to snapshots; a dataset's descendants always move with it",
            ));
        }
        _ => {}
    }
    let Name::Dataset(dataset) = &new else { return Ok(pool.rename(&old, &new, false)?) };
    prepare_arrival(context, &pool, dataset, parents)?;
    pool.rename(&old, &new, parents)?;
    warn_if_exposed(&pool, dataset)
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
        let destroyed = match self.name.split_once('@') {
            Some((dataset, selectors)) => {
                let dataset = dataset.parse()?;
                let selectors: Result<Vec<_>> =
                    selectors.split(',').map(|each| parse_selector(&dataset, each)).collect();
                context.pool(&dataset)?.destroy_snapshots(&dataset, &selectors?, &options)?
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
                    _ => pool.destroy_dataset(name.dataset(), &options)?,
                }
            }
        };
        Ok(self.describe(&destroyed)?)
    }

    fn describe(&self, destroyed: &Destroyed) -> io::Result<()> {
        let mut out = io::BufWriter::new(io::stdout().lock());
        if self.parsable {
            destroyed.names.iter().try_for_each(|name| writeln!(out, "destroy\t{name}"))?;
            destroyed.deferred.iter().try_for_each(|name| writeln!(out, "defer\t{name}"))?;
            writeln!(out, "reclaim\t{}", destroyed.freed_bytes)?;
        } else if self.verbose {
            let will = if self.dry_run { "would" } else { "will" };
            destroyed.names.iter().try_for_each(|name| writeln!(out, "{will} destroy {name}"))?;
            destroyed
                .deferred
                .iter()
                .try_for_each(|name| writeln!(out, "{will} destroy {name} once it has no hold or clone"))?;
            writeln!(out, "{will} reclaim {}", format_size(destroyed.freed_bytes))?;
        }
        out.flush()
    }
}
