//! `cenote pool`: its commands, and those of them that need no file of their own.

mod activity;
pub mod bucket;
mod create;
pub mod disks;
mod each;
mod facts;
mod groups;
pub mod health;
mod import;
mod listing;
pub mod members;
pub mod parts;
mod properties;
mod reopen;
pub mod reports;
mod scrub;
mod settings;
mod status;

use std::io::{self, Write};
use std::path::PathBuf;
use std::rc::Rc;

use cenote_store::{Pool, Urgency};
use clap::Subcommand;

use self::create::Create;
use self::disks::AsDisks;
use self::each::for_each_pool;
use self::settings::PoolSetting;
use crate::context::{Context, parse_pool_name};
use crate::failure::{About, Failure, Result};
use crate::text::{escape, local_time};
use crate::{dialect, io_counts, registry, scans};

#[derive(Subcommand)]
pub enum Command {
    /// Make a pool in a file or on a block device, over several, or in a bucket
    Create(Create),
    /// List pools with their size and health
    List(listing::List),
    /// Show a pool's members, state and known damage
    Status(status::Status),
    /// Verify every block without a key, and repair from copies and parity
    Scrub(scrub::Scrub),
    /// Recompute allocation and accounting, and compare them with what is stored
    Check {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    #[command(flatten)]
    Members(members::Command),
    #[command(flatten)]
    Groups(groups::Command),
    /// Show the reads and writes of pools, for each second
    Iostat(activity::Iostat),
    /// Wait until no other command resilvers, scrubs or frees space in a pool
    Wait(activity::Wait),
    /// Show properties of pools
    Get(listing::Get),
    /// Change a property of a pool
    Set {
        /// filesize=N, which each file may grow to, or filesize=none to let the host's disk be the limit; size is
        /// another name for it here; in a bucket also cachesize=N, and fsync=cache or fsync=bucket
        #[arg(value_name = "PROPERTY=VALUE")]
        setting: String,
        name: String,
    },
    /// Find pools, and record where their members are, so that commands know them by name
    Import(import::Import),
    /// Find the members of imported pools again, as after a reboot, and resilver those that are stale
    Reopen(reopen::Reopen),
    /// Unmount pools and forget them, and leave their files as they are
    Export {
        /// Unmount as unmount -f does, and give up a pool in a bucket even if its changes cannot be published
        #[arg(short)]
        force: bool,
        /// Export every pool
        #[arg(short, conflicts_with = "names")]
        all: bool,
        #[arg(required_unless_present = "all", value_name = "NAME")]
        names: Vec<String>,
    },
    /// Commit what has been written to a pool's mounts, and wait until its bucket has everything
    Sync {
        /// The pools [default: all]
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
    /// Give unused space back now, to the host or to the pool's bucket
    Trim {
        /// Return when the trim has ended, as it always does; for scripts written for zpool
        #[arg(short = 'w')]
        _waits: bool,
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Wipe a pool's keys and remove its files
    Destroy {
        /// Unmount its datasets even while programs use them, and wherever they are mounted
        #[arg(short)]
        force: bool,
        #[command(flatten)]
        disks: AsDisks,
        name: String,
    },
    /// Show the commands that changed a pool's datasets
    History {
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Create(mut create) => create.run(context).about("create", &create.name),
            Self::List(list) => list.run(context),
            Self::Status(status) => status.run(context),
            Self::Scrub(scrub) => scrub.run(context),
            Self::Check { names } => {
                context.for_each("check", &names, |name| scrub::check(context, &*context.pool_named(name)?));
                Ok(())
            }
            Self::Members(command) => command.run(context),
            Self::Groups(command) => command.run(context),
            Self::Iostat(iostat) => iostat.run(context),
            Self::Wait(wait) => wait.run(context),
            Self::Get(get) => get.run(context),
            Self::Set { setting, name } => {
                let setting = PoolSetting::parse(&setting).about("set property for", &name)?;
                setting.apply(&*context.pool_named(&name)?).about("set property for", &name)
            }
            Self::Sync { names } => {
                let names = if names.is_empty() { context.pool_names()? } else { names };
                context.for_each("sync", &names, |name| Ok(context.pool_named(name)?.sync()?));
                Ok(())
            }
            Self::Trim { names, .. } => {
                context.for_each("trim", &names, |name| Ok(context.pool_named(name)?.trim()?));
                Ok(())
            }
            Self::Reopen(reopen) => reopen.run(context),
            Self::Import(import) => import.run(context),
            Self::Export { force, all, names } => {
                let names = if all { context.imported_pools()? } else { names };
                crate::mount::unmount_nested(context, &names);
                context.for_each("export", &names, |name| export(context, name, force));
                Ok(())
            }
            Self::Destroy { force, disks, name } => {
                destroy(context, &name, disks, force).about("destroy", &name)
            }
            Self::History { names } => for_each_pool(context, &names, history),
        }
    }
}

/// The files, other than `files`, in which an imported pool of this name is still to be found.
pub fn namesakes(name: &str, files: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut recorded = registry::find(name)?;
    recorded.retain(|recorded| {
        !files.iter().any(|file| registry::is_same(file, recorded))
            && (Pool::is_link(recorded) || Pool::identify(recorded).is_ok_and(|label| label.name == name))
    });
    Ok(recorded)
}

fn export(context: &Context, name: &str, force: bool) -> Result {
    let link = registry::find(parse_pool_name(name)?.as_str())?.into_iter().find(|file| Pool::is_link(file));
    // A pool whose file has gone can be exported too.
    if let Ok(pool) = context.take_pool(name).map(Rc::new) {
        crate::mount::unmount_all(context, &pool, Urgency::forced_if(force))?;
        pool.unload_all_keys()?;
    }
    link.map(|link| Pool::export_bucket(link, force)).transpose()?;
    io_counts::remove(name);
    scans::forget(name);
    match registry::remove(parse_pool_name(name)?.as_str())? {
        true => Ok(()),
        false => Err(Failure::other("no such pool").about("open", name)),
    }
}

fn destroy(context: &Context, name: &str, disks: AsDisks, force: bool) -> Result {
    crate::mount::unmount_doomed(context, &context.pool_named(name)?, Urgency::forced_if(force))?;
    let pool = context.take_pool(name)?;
    let here = pool.members()?.members.into_iter().filter(|member| member.is_open());
    let files: Vec<_> = here.flat_map(|member| registry::stable(&member.path)).collect();
    let filesize = pool.status().ok().and_then(|status| status.cap);
    if disks.as_disks { pool.destroy_in_place() } else { pool.destroy() }?;
    if !context.is_given(name)? {
        io_counts::remove(name);
        scans::forget(name);
    }
    if disks.as_disks && !context.is_given(name)? {
        registry::remove(name)?;
    }
    registry::forget_files(&files, None)?;
    disks.release(&files, filesize)
}

fn history(pool: &Pool) -> Result {
    let mut out = io::BufWriter::new(io::stdout().lock());
    writeln!(out, "History for '{}':", pool.name())?;
    for entry in pool.history()? {
        let command = match (dialect::is_zfs(), entry.command.strip_prefix("cenote ")) {
            (true, Some(words)) if words.starts_with("pool ") => format!("z{words}"),
            (true, Some(words)) => format!("zfs {}", words.strip_prefix("dataset ").unwrap_or(words)),
            _ => entry.command,
        };
        writeln!(out, "{} {}", local_time(entry.time, "%Y-%m-%d.%H:%M:%S"), escape(&command))?;
    }
    write!(out, "{}", if dialect::is_zfs() { "\n" } else { "" })?;
    Ok(out.flush()?)
}
