//! Help for the commands on which `zfs` gives `-h` another meaning.

use clap::builder::UnknownArgumentValueParser;
use clap::{Arg, ArgAction};

/// `--help` alone, for a command that has a `-h` of its own.
pub fn long() -> Arg {
    Arg::new("help").long("help").action(ArgAction::Help).help("Print help")
}

/// `--help`, and a `-h` that is bad usage. Were it help, a script would take the text for output, with exit 0.
pub fn long_only(meaning_in_zfs: &str) -> [Arg; 2] {
    let tip = format!("in zfs, -h {meaning_in_zfs}, which cenote does not support");
    [
        long(),
        Arg::new("zfs_h")
            .short('h')
            .hide(true)
            .action(ArgAction::SetTrue)
            .value_parser(UnknownArgumentValueParser::suggest(tip)),
    ]
}
