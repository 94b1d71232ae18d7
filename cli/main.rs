//! The `cenote` command.

mod bench;
mod commands;
mod context;
mod discovery;
mod failure;
mod keys;
mod location;
mod mount;
mod progress;
mod registry;
mod signals;
mod table;
mod terminal;
mod text;

use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::commands::Command;
use crate::context::{Context, Globals};

const EXAMPLES: &str = "\
Examples:
  cenote pool create tank ./tank.pool
  cenote dataset create -o encryption=on tank/vault
  cenote cp-in -r photos tank/vault
  cenote snapshot tank/vault@monday
  cenote cp-out tank/vault@monday:/photos/cat.jpg .

Exit status:
  0 success, 1 failure, 2 bad usage, 3 wrong or missing key, 4 unrepaired damage";

/// Datasets, snapshots and per-dataset encryption in one pool file
#[derive(Parser)]
#[command(name = "cenote", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    globals: Globals,
}

/// A copy holds a descriptor for each level of a tree. If this fails, only very deep trees do.
fn raise_open_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

fn main() -> ExitCode {
    keys::forbid_core_dumps();
    // A request for help fails too, and is answered by the definition that has the examples.
    let Cli { command, globals } = Cli::try_parse().unwrap_or_else(|error| {
        commands::manual::definition().try_get_matches().err().unwrap_or(error).exit()
    });
    raise_open_file_limit();
    signals::survive_file_size_limit();
    let context = Context::new(globals);
    context.check(command.run(&context));
    commands::members::finish(&context);
    context.exit().into()
}
