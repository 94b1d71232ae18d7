//! Snapshots, and what is made from them: clones, holds and bookmarks.

use cenote_store::{
    BookmarkName, DatasetName, DestroyOptions, Error, Name, Pool, Selection, SnapshotName, Urgency,
};
use clap::{Args, Subcommand};

use super::create::{Creation, prepare_arrival, warn_if_exposed};
use super::parse_settings;
use crate::context::Context;
use crate::failure::{About, Failure, Result};
use crate::mount::following::{Following, destroying};
use crate::table::{Cell, Column, Style, Table, text};

#[derive(Subcommand)]
pub enum Command {
    /// Take snapshots, all at the same instant
    #[command(alias = "snap")]
    Snapshot {
        /// Take snapshots of all descendants too
        #[arg(short)]
        recursive: bool,
        /// Set a user property; may be repeated
        #[arg(short = 'o', value_name = "PROPERTY=VALUE")]
        settings: Vec<String>,
        #[arg(required = true, value_name = "DATASET@SNAPSHOT")]
        names: Vec<String>,
    },
    /// Return a dataset to the state of a snapshot
    Rollback {
        /// Destroy later snapshots and bookmarks
        #[arg(short = 'r')]
        recursive: bool,
        /// As -r, and destroy their clones too
        #[arg(short = 'R')]
        dependents: bool,
        /// With -R, unmount the clones even while programs use them
        #[arg(short)]
        force: bool,
        snapshot: String,
    },
    /// Make a writable dataset that starts as a snapshot
    Clone {
        #[command(flatten)]
        options: Creation,
        snapshot: String,
        dataset: String,
    },
    /// Make a clone independent of the dataset that it came from
    Promote { clone: String },
    /// Keep snapshots from being destroyed
    Hold(Tagged),
    /// Take a hold away
    Release(Tagged),
    /// List the holds on snapshots
    Holds {
        #[command(flatten)]
        style: Style,
        /// Include the snapshots of that name in all descendants
        #[arg(short)]
        recursive: bool,
        #[arg(required = true, value_name = "SNAPSHOT")]
        names: Vec<String>,
    },
    /// Mark a snapshot's point in time, without keeping its data
    Bookmark {
        /// A snapshot, or a bookmark to copy
        source: String,
        /// The new bookmark; #NAME is enough
        #[arg(value_name = "DATASET#NAME")]
        bookmark: String,
    },
}

#[derive(Args)]
pub struct Tagged {
    /// Include the snapshots of that name in all descendants
    #[arg(short)]
    recursive: bool,
    tag: String,
    #[arg(required = true, value_name = "SNAPSHOT")]
    names: Vec<String>,
}

impl Tagged {
    fn apply(
        &self,
        context: &Context,
        verb: &str,
        act: fn(&Pool, &str, &SnapshotName, bool) -> Result<(), Error>,
    ) -> Result {
        context.for_each(verb, &self.names, |name| {
            let name: SnapshotName = name.parse()?;
            Ok(act(&*context.pool(name.dataset())?, &self.tag, &name, self.recursive)?)
        });
        Ok(())
    }
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Snapshot { recursive, settings, names } => {
                take(context, &names, recursive, &settings).about("create snapshot", &names[0])
            }
            Self::Rollback { recursive, dependents, force, snapshot } => {
                let mut options = DestroyOptions::default();
                options.recursive = recursive || dependents;
                options.dependents = dependents;
                rollback(context, &snapshot, &options, Urgency::forced_if(force))
                    .about("rollback to", &snapshot)
            }
            Self::Clone { options, snapshot, dataset } => {
                clone(context, &snapshot, &dataset, &options).about("create", &dataset)
            }
            Self::Promote { clone } => promote(context, &clone).about("promote", &clone),
            Self::Hold(tagged) => tagged.apply(context, "hold snapshot", Pool::hold),
            Self::Release(tagged) => tagged.apply(context, "release hold from snapshot", Pool::release),
            Self::Holds { style, recursive, names } => holds(context, &names, recursive, style),
            Self::Bookmark { source, bookmark } => {
                mark(context, &source, &bookmark).about("create bookmark", &bookmark)
            }
        }
    }
}

fn take(context: &Context, names: &[String], recursive: bool, settings: &[String]) -> Result {
    let names = names
        .iter()
        .map(|name| name.parse().about("create snapshot", name))
        .collect::<Result<Vec<SnapshotName>>>()?;
    let pool = context.pool(names[0].dataset())?;
    if let Some(stray) = names.iter().find(|name| name.dataset().pool() != pool.name().as_str()) {
        return Err(Failure::other("snapshots taken together must be in the same pool")
            .about("create snapshot", stray));
    }
    // A log that cannot be read is for the snapshot to report, if it matters to it.
    let is_covered = |dataset: &DatasetName| {
        let mut ancestors =
            std::iter::successors(Some(dataset.clone()), |name| name.parent().filter(|_| recursive));
        ancestors.any(|ancestor| names.iter().any(|name| *name.dataset() == ancestor))
    };
    for dataset in pool.locked_logs().unwrap_or_default().into_iter().filter(is_covered) {
        if !context.keys.unlock_unasked(&pool, &dataset) {
            crate::text::warn(format_args!(
                "'{dataset}' has fsynced writes in the log of a mount that died, which the snapshot lacks; \
                 they need the key, so mount it, or take the snapshot with --key-file"
            ));
        }
    }
    pool.snapshot(&names, recursive, &parse_settings(settings)?).map_err(|error| {
        match error.subject().map(String::from) {
            Some(culprit) => Failure::from(error).about("create snapshot", culprit),
            None => error.into(),
        }
    })?;
    super::pool::health::warn_of_losses(&pool, is_covered);
    Ok(())
}

fn rollback(context: &Context, name: &str, options: &DestroyOptions, urgency: Urgency) -> Result {
    let name: SnapshotName = name.parse()?;
    let pool = context.pool(name.dataset())?;
    let doomed = || Ok(pool.doomed_by_rollback(&name, options)?);
    let mut following = Following::begin(context, &pool, name.dataset())?;
    following.mounts_new = false;
    following.through(name.dataset(), || {
        destroying(context, &pool, urgency, doomed, || Ok(pool.rollback(&name, options)?))
    })
}

fn clone(context: &Context, origin: &str, name: &str, creation: &Creation) -> Result {
    let origin: SnapshotName = origin.parse().about("open", origin)?;
    let (name, options): (DatasetName, _) = (name.parse()?, creation.parse()?);
    let pool = context.pool_holding(&origin.clone().into())?;
    prepare_arrival(context, &pool, &name, options.parents)?;
    creation.make(context, &pool, &name, || Ok(pool.clone_snapshot(&origin, &name, &options)?))?;
    warn_if_exposed(&pool, &name)
}

fn promote(context: &Context, name: &str) -> Result {
    let name = name.parse()?;
    Ok(context.pool(&name)?.promote(&name)?)
}

/// The snapshots with the same short name in a snapshot's dataset and its descendants.
fn namesakes(pool: &Pool, name: &SnapshotName) -> Result<Vec<SnapshotName>> {
    let mut selection = Selection::default();
    selection.depth = usize::MAX;
    selection.datasets = true;
    let mut found = Vec::new();
    pool.list(&[name.dataset().clone().into()], &selection, |entry| {
        // A descendant's name may be too long to have such a snapshot.
        if let Ok(namesake) = entry.name().dataset().snapshot(name.short())
            && pool.exists(&namesake.clone().into())?
        {
            found.push(namesake);
        }
        Ok(())
    })?;
    if found.is_empty() { Err(Error::NoSuchDataset { name: name.to_string() }.into()) } else { Ok(found) }
}

fn holds(context: &Context, names: &[String], recursive: bool, style: Style) -> Result {
    let mut table = Table::new(style, ["name", "tag", "timestamp"].map(Column::left));
    context.for_each("open", names, |name| {
        let name: SnapshotName = name.parse()?;
        let pool = context.pool(name.dataset())?;
        for name in if recursive { namesakes(&pool, &name)? } else { vec![name] } {
            for hold in pool.holds(&name)? {
                table.row(&[text(&name), text(hold.tag), Cell::Time(hold.time)])?;
            }
        }
        Ok(())
    });
    Ok(table.finish()?)
}

fn mark(context: &Context, source: &str, name: &str) -> Result {
    // Either operand may leave its dataset to the other.
    let complete = |short: &str, other: &str| match short.starts_with(['@', '#']) {
        true => format!("{}{short}", other.split(['@', '#']).next().unwrap_or_default()),
        false => short.to_owned(),
    };
    let bookmark: BookmarkName = complete(name, source).parse()?;
    let source: Name = complete(source, name).parse().about("open", source)?;
    Ok(context.pool_holding(&source)?.bookmark(&source, &bookmark)?)
}
