//! The `cenote` command.

mod bench;
mod commands;
mod context;
mod discovery;
mod failure;
mod help_flag;
mod io_counts;
mod keys;
mod location;
mod mount;
mod output;
mod progress;
mod registry;
mod signals;
mod table;
mod terminal;
mod text;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::commands::Command;
use crate::context::{Context, Globals};
use crate::failure::{About, Exit, Result};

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

/// Finds out whether all that was printed has arrived.
fn close_stdout(printed: io::Result<()>) -> Result {
    printed.and_then(|()| output::close(output::stdout()?)).about("write to", "standard output")
}

/// Prints help, the version, or what is wrong with the command line.
fn answer(error: clap::Error) -> Exit {
    // A request for help fails too, and is answered by the definition that has the examples.
    let error = commands::manual::definition().try_get_matches().err().unwrap_or(error);
    let printed = error.print();
    if error.use_stderr() {
        return Exit::Usage;
    }
    match close_stdout(printed) {
        Err(failure) if failure.exit() != Exit::ClosedPipe => {
            text::say(&failure);
            failure.exit()
        }
        _ => Exit::Success,
    }
}

fn main() -> ExitCode {
    keys::forbid_core_dumps();
    let Cli { command, globals } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return answer(error).into(),
    };
    raise_open_file_limit();
    signals::survive_file_size_limit();
    cenote_store::on_bucket_retry(|cause| text::say(text::escape(cause)));
    let context = Context::new(globals);
    context.check(command.run(&context));
    commands::members::finish(&context);
    commands::bucket::finish(&context);
    io_counts::publish();
    if context.exit() == Exit::Success {
        context.check(close_stdout(Ok(())));
    }
    context.exit().into()
}
