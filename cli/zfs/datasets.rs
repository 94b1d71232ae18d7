//! How the command line of `zfs` differs from cenote's.

use clap::{ArgMatches, Command};

use super::Defaults;

pub fn respell(cenote: Command) -> Command {
    cenote.name("zfs")
}

pub fn defaults(verb: &str, given: &ArgMatches) -> Defaults {
    match verb {
        "receive" if given.get_flag("force") => vec![("prune", "true".into())],
        _ => Vec::new(),
    }
}
