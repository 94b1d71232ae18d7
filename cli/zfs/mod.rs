//! Answering as `zfs` and `zpool`.
//!
//! This is spelling alone. Both programs parse into cenote's own commands, with other defaults, and their errors are
//! reworded. The tables and the JSON that differ are chosen where they are printed, by [`crate::dialect`].

mod dataset_errors;
mod datasets;
pub mod json;
mod pool_errors;
pub mod pool_iostat;
pub mod pool_json;
pub mod pool_status;
pub mod pool_vdevs;
mod pools;
pub mod reports;
mod usage;
pub mod values;
pub mod version;

use std::ffi::OsStr;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::commands::{Command, manual, pool};
use crate::context::Globals;
use crate::failure::{Exit, Failure};
use crate::{Cli, dialect};

#[derive(Clone, Copy)]
pub enum Program {
    Zfs,
    Zpool,
}

/// Create, examine and destroy pools
#[derive(Parser)]
#[command(name = "zpool", version)]
struct Zpool {
    #[command(subcommand)]
    command: ZpoolCommand,
    #[command(flatten)]
    globals: Globals,
}

#[derive(Subcommand)]
enum ZpoolCommand {
    #[command(flatten)]
    Pool(pool::Command),
    /// Print the version
    Version(manual::Version),
}

/// The options that a command line leaves out, and that OpenZFS takes to have these values. Each is named by its id.
type Defaults = Vec<(&'static str, String)>;

impl Program {
    pub const NAMES: [&str; 2] = ["zfs", "zpool"];

    pub fn called(name: &OsStr) -> Option<Self> {
        [Self::Zfs, Self::Zpool].into_iter().zip(Self::NAMES).find(|(_, own)| name == *own).map(|(it, _)| it)
    }

    /// Parses the process's arguments, and has the rest of the run answer as this program.
    pub fn parse(self) -> Result<Cli, clap::Error> {
        dialect::choose_zfs();
        match self {
            Self::Zfs => {
                Cli::from_arg_matches(&matches(datasets::respell(Cli::command()), datasets::defaults)?)
            }
            Self::Zpool => {
                let Zpool { command, globals } =
                    Zpool::from_arg_matches(&matches(pools::respell(Zpool::command()), pools::defaults)?)?;
                let command = match command {
                    ZpoolCommand::Pool(command) => Command::Pool(command),
                    ZpoolCommand::Version(version) => Command::Manual(manual::Command::Version(version)),
                };
                Ok(Cli { command, globals })
            }
        }
    }

    /// What OpenZFS prints for a command line that is wrong, where that differs from what the parser says.
    pub fn reword_usage(self, error: &clap::Error) -> Option<String> {
        match self {
            Self::Zfs => usage::reword(self, &datasets::LACKING, error),
            Self::Zpool => usage::reword(self, &pools::LACKING, error),
        }
    }

    /// What OpenZFS prints for a failure, and its exit status.
    pub fn reword(self, failure: &Failure) -> (String, u8) {
        let known = match self {
            Self::Zfs => dataset_errors::reword(failure),
            Self::Zpool => return pool_errors::reword(failure),
        };
        known.unwrap_or_else(|| match failure.exit() {
            Exit::Key | Exit::Damage => (failure.to_string(), Exit::Failure as u8),
            exit => (failure.to_string(), exit as u8),
        })
    }
}

/// Parses twice, since some defaults depend on what was given.
fn matches(
    definition: clap::Command,
    defaults: fn(&str, &ArgMatches) -> Defaults,
) -> Result<ArgMatches, clap::Error> {
    // `getopt` lets an option be given again.
    let definition = version::respell(definition).args_override_self(true);
    let given = definition.clone().try_get_matches()?;
    let Some((verb, options)) = given.subcommand() else { return Ok(given) };
    let with_default = |command: clap::Command, (id, value): (&str, String)| {
        command.mut_arg(id, |option| option.default_value(value))
    };
    definition
        .mut_subcommand(verb, |command| defaults(verb, options).into_iter().fold(command, with_default))
        .try_get_matches()
}
