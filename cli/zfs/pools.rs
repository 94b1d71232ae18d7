//! How the command line of `zpool` differs from that of `cenote pool`.

use clap::{ArgMatches, Command};

use super::Defaults;

pub fn respell(pool: Command) -> Command {
    pool
}

pub fn defaults(_verb: &str, _given: &ArgMatches) -> Defaults {
    Vec::new()
}
