//! The words that describe groups, and `cenote pool add` and `split`.

use std::io::{self, Write};
use std::path::PathBuf;

use cenote_store::{BucketUrl, Error, Layout};
use clap::Subcommand;

use super::members;
use crate::context::{Context, parse_pool_name};
use crate::discovery::quoted;
use crate::failure::{About, Failure, Result};
use crate::text::escape;

/// The kinds of group that only `zpool` has. Taking one for a file's name would add that file for good.
const FOREIGN_WORDS: [&str; 9] =
    ["log", "cache", "spare", "special", "dedup", "draid", "draid1", "draid2", "draid3"];

#[derive(Subcommand)]
pub enum Command {
    /// Add groups of members to a pool, for more room
    Add {
        /// Overwrite a file that is not empty, or add a group with less redundancy than the others
        #[arg(short)]
        force: bool,
        name: String,
        /// mirror, raidz1, raidz2 or raidz3, and then its members; a file before any of these is a group by itself
        #[arg(required = true, value_name = "[LAYOUT] FILE")]
        files: Vec<PathBuf>,
    },
    /// Turn one side of each mirror into a pool of its own, which is left exported
    Split {
        name: String,
        /// The name of the new pool
        new: String,
        /// The members that go to it [default: the last of each mirror]
        #[arg(value_name = "FILE")]
        files: Vec<PathBuf>,
    },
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
            Self::Add { force, name, files } => add(context, &name, &files, force).about("add to", &name),
            Self::Split { name, new, files } => split(context, &name, &new, &files).about("split", &name),
        }
    }
}

fn add(context: &Context, name: &str, words: &[PathBuf], force: bool) -> Result {
    if words.iter().filter_map(|word| word.to_str()).any(BucketUrl::is_meant) {
        return Err(Failure::other("a bucket holds a whole pool, and cannot be a group of one"));
    }
    let groups = parse(words)?;
    members::change(context, name, |pool| pool.add_groups(&groups, force).map_err(advise))
}

fn split(context: &Context, name: &str, new: &str, chosen: &[PathBuf]) -> Result {
    let new = parse_pool_name(new)?;
    if new.as_str() == name || !super::pool::namesakes(new.as_str(), &[])?.is_empty() {
        return Err(Failure::other(format_args!("a pool named '{new}' exists already")));
    }
    members::change(context, name, |pool| {
        let files = pool.split(&new, chosen)?;
        let summary = format!(
            "{new}: split from '{name}' onto {}; 'cenote pool import' takes it from there",
            quoted(&files)
        );
        Ok(writeln!(io::stdout(), "{}", escape(&summary))?)
    })
}
