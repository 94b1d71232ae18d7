//! `cenote pool`: making, finding and destroying pools.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cenote_store::{Pool, PoolOptions};
use clap::{Args, Subcommand};

use super::pool_properties::{self, parse_size_setting};
use super::{health, parse_settings};
use crate::context::{Context, parse_pool_name};
use crate::failure::{About, Failure, Result};
use crate::registry;
use crate::text::{escape, local_time};

#[derive(Subcommand)]
pub enum Command {
    /// Make a pool in a file or on a block device
    Create(Create),
    /// List pools with their size and health
    List(pool_properties::List),
    /// Show a pool's files, state and known damage
    Status(health::Status),
    /// Verify every block without a key, and repair from second copies
    Scrub(health::Scrub),
    /// Recompute allocation and accounting, and compare them with what is stored
    Check {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Show properties of pools
    Get(pool_properties::Get),
    /// Change the size that a pool may grow to
    Set {
        /// size=N, or size=none to let the host's disk be the limit
        #[arg(value_name = "PROPERTY=VALUE")]
        setting: String,
        name: String,
    },
    /// Record pool files, so that commands find them by name
    Import {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Forget pools, and leave their files as they are
    Export {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Wipe a pool's keys and remove its file
    Destroy { name: String },
    /// Show the commands that changed a pool's datasets
    History {
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Args)]
#[command(after_long_help = super::properties_help())]
pub struct Create {
    /// Overwrite a file that is not empty
    #[arg(short)]
    force: bool,
    /// Limit the size that the file may grow to
    #[arg(short = 'o', value_name = "size=N")]
    pool_settings: Vec<String>,
    /// Set a property of the root dataset
    #[arg(short = 'O', value_name = "PROPERTY=VALUE")]
    settings: Vec<String>,
    name: String,
    /// The pool's file [default: NAME.pool]
    file: Option<PathBuf>,
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Create(create) => create.run(context).about("create", &create.name),
            Self::List(list) => list.run(context),
            Self::Status(status) => status.run(context),
            Self::Scrub(scrub) => scrub.run(context),
            Self::Check { names } => {
                context.for_each("check", &names, |name| health::check(context, &*context.pool_named(name)?));
                Ok(())
            }
            Self::Get(get) => get.run(context),
            Self::Set { setting, name } => {
                let size = parse_size_setting(&setting).about("set property for", &name)?;
                context.pool_named(&name)?.set_size(size).about("set property for", &name)
            }
            Self::Import { files } => {
                for file in &files {
                    context.check(import(context, file).about("import", file.display()));
                }
                Ok(())
            }
            Self::Export { names } => {
                context.for_each("export", &names, |name| export(context, name));
                Ok(())
            }
            Self::Destroy { name } => destroy(context, &name).about("destroy", &name),
            Self::History { names } => for_each_pool(context, &names, history),
        }
    }
}

/// Visits the named pools, or all, whichever of them fail.
pub fn for_each_pool(context: &Context, names: &[String], mut visit: impl FnMut(&Pool) -> Result) -> Result {
    let names = if names.is_empty() { &context.pool_names()? } else { names };
    context.for_each("read", names, |name| visit(&*context.pool_named(name)?));
    Ok(())
}

/// The file, other than `file`, in which an imported pool of this name is still to be found.
fn namesake(name: &str, file: &Path) -> Result<Option<PathBuf>> {
    let is_other = |recorded: &PathBuf| file.canonicalize().ok().as_ref() != Some(recorded);
    let is_there = |recorded: &PathBuf| Pool::open(recorded).is_ok_and(|pool| pool.name().as_str() == name);
    Ok(registry::find(name)?.filter(is_other).filter(is_there))
}

impl Create {
    fn run(&self, context: &Context) -> Result {
        let name = parse_pool_name(&self.name)?;
        let file = self.file.clone().unwrap_or_else(|| format!("{name}.pool").into());
        let size = self.pool_settings.iter().try_fold(None, |_, setting| parse_size_setting(setting))?;
        let options = PoolOptions { force: self.force, size, settings: parse_settings(&self.settings)? };
        if let Some(other) = namesake(name.as_str(), &file)? {
            return Err(Failure::other(format_args!("pool already exists, in '{}'", other.display())));
        }
        let secret =
            context.keys.choose_first(&name, Pool::key_needed(&name, &options.settings)?.as_ref())?;
        Pool::create(&file, &name, &options, secret.as_ref())?;
        let hint = format_args!("the pool was created, and can be used with --pool '{}'", file.display());
        registry::add(name.as_str(), &file).map_err(|failure| failure.with_hint(hint))
    }
}

fn import(context: &Context, file: &Path) -> Result {
    let name = context.open_file(file)?.name().to_string();
    match namesake(&name, file)? {
        None => registry::add(&name, file),
        Some(other) => Err(Failure::other(format_args!(
            "a pool named '{name}' is already imported from '{}'; export it first, or use --pool",
            other.display()
        ))),
    }
}

fn export(context: &Context, name: &str) -> Result {
    // A pool whose file has gone can be exported too.
    if let Ok(pool) = context.pool_named(name) {
        pool.unload_all_keys()?;
    }
    match registry::remove(parse_pool_name(name)?.as_str())? {
        true => Ok(()),
        false => Err(Failure::other("no such pool").about("open", name)),
    }
}

fn destroy(context: &Context, name: &str) -> Result {
    let pool = context.take_pool(name)?;
    let files: Vec<_> = pool.status()?.members.iter().flat_map(|member| member.canonicalize()).collect();
    pool.destroy()?;
    files.iter().try_for_each(|file| registry::forget_file(file))
}

fn history(pool: &Pool) -> Result {
    let mut out = io::BufWriter::new(io::stdout().lock());
    writeln!(out, "History for '{}':", pool.name())?;
    for entry in pool.history()? {
        writeln!(out, "{} {}", local_time(entry.time, "%Y-%m-%d.%H:%M:%S"), escape(&entry.command))?;
    }
    Ok(out.flush()?)
}
