//! `cenote pool`: making, finding and destroying pools.

use std::io::{self, Write};
use std::path::PathBuf;

use cenote_store::{Error, Layout, MemberState, Pool, PoolOptions};
use clap::{Args, Subcommand};

use super::each_pool::for_each_pool;
use super::pool_properties::{self, parse_size_setting};
use super::{health, members, parse_settings};
use crate::context::{Context, parse_pool_name};
use crate::discovery::{Group, Sorted, quoted};
use crate::failure::{About, Failure, Result};
use crate::registry;
use crate::text::{escape, local_time};

#[derive(Subcommand)]
pub enum Command {
    /// Make a pool in a file or on a block device, or over several
    Create(Create),
    /// List pools with their size and health
    List(pool_properties::List),
    /// Show a pool's members, state and known damage
    Status(health::Status),
    /// Verify every block without a key, and repair from copies and parity
    Scrub(health::Scrub),
    /// Recompute allocation and accounting, and compare them with what is stored
    Check {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    #[command(flatten)]
    Members(members::Command),
    /// Show properties of pools
    Get(pool_properties::Get),
    /// Change the size that a pool may grow to
    Set {
        /// size=N, or size=none to let the host's disk be the limit
        #[arg(value_name = "PROPERTY=VALUE")]
        setting: String,
        name: String,
    },
    /// Record where a pool's members are, so that commands find it by name
    Import {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Unmount pools and forget them, and leave their files as they are
    Export {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Wipe a pool's keys and remove its files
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
    /// Limit the size that each file may grow to
    #[arg(short = 'o', value_name = "size=N")]
    pool_settings: Vec<String>,
    /// Set a property of the root dataset
    #[arg(short = 'O', value_name = "PROPERTY=VALUE")]
    settings: Vec<String>,
    name: String,
    /// The pool's file [default: NAME.pool]; or mirror, raidz1, raidz2 or raidz3, and then its members
    #[arg(value_name = "[LAYOUT] FILE")]
    files: Vec<PathBuf>,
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
            Self::Members(command) => command.run(context),
            Self::Get(get) => get.run(context),
            Self::Set { setting, name } => {
                let size = parse_size_setting(&setting).about("set property for", &name)?;
                context.pool_named(&name)?.set_size(size).about("set property for", &name)
            }
            Self::Import { files } => {
                let sorted = Sorted::new(&files);
                sorted.check_unmixed("import")?;
                for (file, failure) in sorted.unusable {
                    context.report(failure.about("import", file.display()));
                }
                for group in &sorted.groups {
                    context.check(import(context, group).about("import", group.files[0].display()));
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

/// The files, other than `files`, in which an imported pool of this name is still to be found.
fn namesakes(name: &str, files: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut recorded = registry::find(name)?;
    recorded.retain(|recorded| {
        !files.iter().any(|file| registry::is_same(file, recorded))
            && Pool::identify(recorded).is_ok_and(|label| label.name == name)
    });
    Ok(recorded)
}

impl Create {
    fn layout_and_files(&self) -> Result<(Layout, Vec<PathBuf>)> {
        let layout = |word: &PathBuf| word.to_str()?.parse::<Layout>().ok();
        if self.files.iter().skip(1).any(|word| layout(word).is_some()) {
            return Err(Failure::other("a pool has one layout, which comes before all its members"));
        }
        Ok(match self.files.first().map(layout) {
            None => (Layout::Single, vec![format!("{}.pool", self.name).into()]),
            Some(None) => (Layout::Single, self.files.clone()),
            Some(Some(layout)) => (layout, self.files[1..].into()),
        })
    }

    fn run(&self, context: &Context) -> Result {
        let (name, (layout, files)) = (parse_pool_name(&self.name)?, self.layout_and_files()?);
        let size = self.pool_settings.iter().try_fold(None, |_, setting| parse_size_setting(setting))?;
        let mut options = PoolOptions::default();
        options.force = self.force;
        options.size = size;
        options.settings = parse_settings(&self.settings)?;
        if let others @ [_, ..] = &namesakes(name.as_str(), &files)?[..] {
            return Err(Failure::other(format_args!("pool already exists, in {}", quoted(others))));
        }
        let secret =
            context.keys.choose_first(&name, Pool::key_needed(&name, &options.settings)?.as_ref())?;
        Pool::create_over(layout, &files, &name, &options, secret.as_ref())?;
        let hint = format_args!("the pool was created, and can be used with --pool {}", quoted(&files));
        registry::add(name.as_str(), &files, &[]).map_err(|failure| failure.with_hint(hint))
    }
}

/// Records some members of a pool, beside those that are recorded already.
fn import(context: &Context, Group { name, files, .. }: &Group) -> Result {
    let others = namesakes(name, files)?;
    let files = [files.as_slice(), &others].concat();
    if !others.is_empty() && matches!(Pool::examine(&files), Err(Error::InvalidMember { .. })) {
        return Err(Failure::other(format_args!(
            "a pool named '{name}' is already imported from {}; export it first, or use --pool",
            quoted(others)
        )));
    }
    let pool = context.open_files(&files)?;
    members::record(&pool)?;
    members::catch_up(context, &pool);
    Ok(())
}

fn export(context: &Context, name: &str) -> Result {
    // A pool whose file has gone can be exported too.
    if let Ok(pool) = context.pool_named(name) {
        crate::mount::unmount_all(&pool)?;
        pool.unload_all_keys()?;
    }
    match registry::remove(parse_pool_name(name)?.as_str())? {
        true => Ok(()),
        false => Err(Failure::other("no such pool").about("open", name)),
    }
}

fn destroy(context: &Context, name: &str) -> Result {
    let pool = context.take_pool(name)?;
    let here = pool.members()?.members.into_iter().filter(|member| member.state != MemberState::Missing);
    let files: Vec<_> = here.flat_map(|member| registry::stable(&member.path)).collect();
    pool.destroy()?;
    registry::forget_files(&files, None)
}

fn history(pool: &Pool) -> Result {
    let mut out = io::BufWriter::new(io::stdout().lock());
    writeln!(out, "History for '{}':", pool.name())?;
    for entry in pool.history()? {
        writeln!(out, "{} {}", local_time(entry.time, "%Y-%m-%d.%H:%M:%S"), escape(&entry.command))?;
    }
    Ok(out.flush()?)
}
