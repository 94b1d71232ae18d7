//! The words that describe groups, and `cenote pool add` and `split`.

use std::io::{self, Write};
use std::path::PathBuf;

use cenote_store::{BucketUrl, Error, Layout, Pool};
use clap::{Args, Subcommand};

use super::disks::{AsDisks, member_named};
use super::import::Import;
use super::members;
use super::reports::Naming;
use super::settings::{PoolSetting, alternate_root};
use crate::context::{Context, parse_pool_name};
use crate::dialect;
use crate::discovery::quoted;
use crate::failure::{About, Failure, Result};
use crate::text::{self, escape};
use crate::zfs::pool_vdevs::print_plan;

/// The kinds of group that only `zpool` has. Taking one for a file's name would add that file for good.
const FOREIGN_WORDS: [&str; 9] =
    ["log", "cache", "spare", "special", "dedup", "draid", "draid1", "draid2", "draid3"];

#[derive(Subcommand)]
pub enum Command {
    /// Add groups of members to a pool, for more room
    Add(Add),
    /// Turn one side of each mirror into a pool of its own, which is left exported without -R
    Split(Split),
}

#[derive(Args)]
pub struct Add {
    /// Overwrite a file that is not empty, or add a group with less redundancy than the others
    #[arg(short)]
    force: bool,
    /// Show the groups that the pool would have, and change nothing
    #[arg(short = 'n')]
    is_dry_run: bool,
    #[command(flatten)]
    naming: Naming,
    /// ashift=12, which is true of every member; for scripts written for zpool
    #[arg(short = 'o', value_name = "PROPERTY=VALUE")]
    settings: Vec<String>,
    #[command(flatten)]
    disks: AsDisks,
    name: String,
    /// mirror, raidz1, raidz2 or raidz3, and then its members; a file before any of these is a group by itself
    #[arg(required = true, value_name = "[LAYOUT] FILE")]
    files: Vec<PathBuf>,
}

#[derive(Args)]
pub struct Split {
    /// Show the members that the new pool would have, and change nothing
    #[arg(short = 'n')]
    is_dry_run: bool,
    #[command(flatten)]
    naming: Naming,
    /// Import the new pool, with every mountpoint beneath this directory
    #[arg(short = 'R', value_name = "DIR", value_parser = alternate_root)]
    alternate_root: Option<PathBuf>,
    /// Give that import a property, such as readonly=on
    #[arg(short = 'o', value_name = "PROPERTY=VALUE", requires = "alternate_root")]
    settings: Vec<String>,
    /// Have that import load every key
    #[arg(short, requires = "alternate_root")]
    load_keys: bool,
    name: String,
    /// The name of the new pool
    new: String,
    /// The members that go to it [default: the last of each mirror]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

/// Reads `[FILE...] [LAYOUT FILE...]...`.
pub fn parse(words: &[PathBuf]) -> Result<Vec<(Layout, Vec<PathBuf>)>> {
    let mut groups: Vec<(Layout, Vec<PathBuf>)> = Vec::new();
    for word in words {
        let text = word.to_str().unwrap_or_default();
        let is_meant_as_layout = text.to_lowercase().parse::<Layout>().is_ok()
            || text.strip_prefix("raidz").is_some_and(|parity| parity.parse::<u32>().is_ok());
        match (text.parse::<Layout>(), groups.last_mut()) {
            (Ok(layout), _) => groups.push((layout, Vec::new())),
            _ if words.len() > 1 && (is_meant_as_layout || FOREIGN_WORDS.contains(&text)) => {
                return Err(Failure::other(format_args!(
                    "'{text}' is not a layout: use mirror, raidz1, raidz2 or raidz3, or write ./{text} for a file"
                )));
            }
            (_, Some((layout, files))) if *layout != Layout::Single => files.push(word.clone()),
            _ => groups.push((Layout::Single, vec![word.clone()])),
        }
    }
    Ok(groups)
}

/// Adds the advice for groups that differ in redundancy.
pub fn advise(error: Error) -> Failure {
    match error {
        Error::LessRedundant { .. } => Failure::from(error)
            .with_hint("the pool is lost with any one of its groups; use -f to accept that"),
        error => error.into(),
    }
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Add(add) => add.run(context).about("add to", &add.name),
            Self::Split(split) => split.run(context).about("split", &split.name),
        }
    }
}

/// Prints what a dry run of making the pool `name` has found.
pub fn print_creation(name: &str, groups: &[(Layout, Vec<PathBuf>)], naming: Naming) -> Result {
    writeln!(io::stdout(), "would create '{name}' with the following layout:\n")?;
    Ok(print_plan(name, None, groups, naming)?)
}

impl Add {
    fn run(&self, context: &Context) -> Result {
        let name = self.name.as_str();
        if self.files.iter().filter_map(|word| word.to_str()).any(BucketUrl::is_meant) {
            return Err(Failure::other("a bucket holds a whole pool, and cannot be a group of one"));
        }
        PoolSetting::check_for_members(&self.settings)?;
        let mut groups = parse(&self.files)?;
        self.disks.find_all(&mut groups, Some(name))?;
        let files: Vec<_> = groups.iter().flat_map(|(_, files)| files).cloned().collect();
        if self.is_dry_run {
            let pool = context.pool_named(name)?;
            pool.check_addition(&groups, self.force).map_err(advise)?;
            writeln!(io::stdout(), "would update '{name}' to the following configuration:\n")?;
            return Ok(print_plan(name, Some(&pool.members()?), &groups, self.naming)?);
        }
        members::change(context, name, |pool| {
            // The files have their own lengths only until they join.
            let misfits = self.disks.misfits(&files, pool.status()?.cap);
            pool.add_groups(&groups, self.force).map_err(advise)?;
            misfits.into_iter().for_each(text::warn);
            Ok(())
        })
    }
}

impl Split {
    fn run(&self, context: &Context) -> Result {
        let (name, new) = (self.name.as_str(), parse_pool_name(&self.new)?);
        if new.as_str() == name || !super::namesakes(new.as_str(), &[])?.is_empty() {
            return Err(Failure::other(format_args!("a pool named '{new}' exists already")));
        }
        let chosen = |pool: &Pool| self.files.iter().map(|file| member_named(pool, file)).collect::<Vec<_>>();
        if self.is_dry_run {
            let pool = context.pool_named(name)?;
            let side = pool.side_to_split(&chosen(&pool))?;
            let groups =
                side.iter().map(|member| (Layout::Single, vec![self.naming.of_member(member).into()]));
            return print_creation(new.as_str(), &groups.collect::<Vec<_>>(), self.naming);
        }
        self.settings.iter().try_for_each(|setting| PoolSetting::parse(setting).map(drop))?;
        let mut files = Vec::new();
        members::change(context, name, |pool| {
            files = pool.split(&new, &chosen(pool))?;
            if dialect::is_zfs() || self.alternate_root.is_some() {
                return Ok(());
            }
            let summary = format!(
                "{new}: split from '{name}' onto {}; 'cenote pool import' takes it from there",
                quoted(&files)
            );
            Ok(writeln!(io::stdout(), "{}", escape(&summary))?)
        })?;
        let Some(root) = &self.alternate_root else { return Ok(()) };
        Import::of_files(&files, root, &self.settings, self.load_keys)?.run(context)
    }
}
