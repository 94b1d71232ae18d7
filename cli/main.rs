//! The `cenote` command.

mod advice;
mod bench;
mod commands;
mod context;
mod dialect;
mod discovery;
mod failure;
mod help_flag;
mod io_counts;
mod keys;
mod location;
mod mount;
mod output;
mod password_agent;
mod progress;
mod registry;
mod relocation;
mod scans;
mod signals;
mod table;
mod terminal;
mod text;
mod units;
mod zfs;

use std::io;
use std::path::PathBuf;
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

fn parse() -> Result<Cli, clap::Error> {
    // A request for help fails too, and is answered by the definition that has the examples.
    Cli::try_parse().map_err(|error| commands::manual::definition().try_get_matches().err().unwrap_or(error))
}

/// Prints help, the version, or what is wrong with the command line.
fn answer(error: clap::Error) -> Exit {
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

/// Runs a command, and all that follows every command.
fn run(context: &Context, command: impl FnOnce(&Context) -> Result) -> ExitCode {
    raise_open_file_limit();
    signals::survive_file_size_limit();
    cenote_store::on_bucket_retry(|cause| text::say(text::escape(cause)));
    context.check(command(context));
    commands::pool::members::finish(context);
    commands::pool::bucket::finish(context);
    io_counts::publish();
    if context.exit() == Exit::Success {
        context.check(close_stdout(Ok(())));
    }
    context.status().into()
}

fn main() -> ExitCode {
    keys::forbid_core_dumps();
    let called = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    if let Some(helper) = called.file_name().and_then(mount::Helper::called) {
        let mut context = Context::new(helper.globals());
        context.reword_failures(mount::Helper::reword);
        return run(&context, |context| helper.run(context));
    }
    let stands_in_for = called.file_name().and_then(zfs::Program::called);
    let Cli { command, globals } = match stands_in_for.map_or_else(parse, zfs::Program::parse) {
        Ok(cli) => cli,
        Err(error) => match stands_in_for.and_then(|program| program.reword_usage(&error)) {
            Some(words) => {
                text::say(words.trim_end());
                return Exit::Usage.into();
            }
            None => return answer(error).into(),
        },
    };
    let mut context = Context::new(globals);
    if let Some(program) = stands_in_for {
        context.reword_failures(move |failure| program.reword(failure));
    }
    run(&context, |context| command.run(context))
}
