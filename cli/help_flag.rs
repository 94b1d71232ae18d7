//! Help for the commands on which `zfs` gives `-h` another meaning.

use clap::{Arg, ArgAction};

/// `--help` alone, for a command that has a `-h` of its own.
pub fn long() -> Arg {
    Arg::new("help").long("help").action(ArgAction::Help).help("Print help")
}
