//! How the command line of `zpool` differs from that of `cenote pool`.

use clap::{ArgMatches, Command};

use super::Defaults;
use super::usage::Lacking;

const LIST_COLUMNS: &str =
    "name,size,allocated,free,checkpoint,expandsize,fragmentation,capacity,dedupratio,health,altroot";

/// The commands that take `--as-disks`, which `zpool` always implies.
const WITH_DISKS: [&str; 6] = ["create", "add", "attach", "detach", "replace", "destroy"];

pub const LACKING: Lacking = Lacking { commands: FOREIGN_COMMANDS, options: FOREIGN_OPTIONS };

const FOREIGN_COMMANDS: &[(&str, &str)] = &[
    ("checkpoint", "a pool cannot be rewound; take a recursive snapshot instead"),
    ("ddtprune", "the table of deduplicated records is never pruned"),
    ("events", "a pool keeps no log of events; 'zpool status' and 'zpool history' show what happened"),
    ("initialize", "unused space is never written to"),
    ("labelclear", "a label is wiped by 'zpool destroy' or 'zpool detach', and overwritten by -f"),
    ("prefetch", "there is no cache to load"),
    ("reguid", "a pool keeps its guid"),
    ("remove", "a group cannot be removed; 'zpool detach' takes a member out of a mirror"),
    ("upgrade", "a pool takes on a feature when that is first used"),
];

const FOREIGN_OPTIONS: &[(&str, &str, &str)] = &[
    ("create", "d", "a pool's features cannot be turned off"),
    ("create import", "t", "a pool has one name; 'zpool import NAME NEW' changes it"),
    ("attach replace", "s", "a resilver always verifies what it copies"),
    ("offline", "f", "a member cannot be marked as faulted"),
    ("offline", "t", "a member stays offline until 'zpool online'"),
    ("clear import", "FXTn", "a pool always opens at its last complete transaction"),
    ("import", "D", "destroying a pool wipes its keys and labels, so it cannot be imported again"),
    ("import", "c", "there is no cache file; -d names the places to look"),
    ("import", "m", "a pool has no log devices"),
    ("scrub", "sp", "a scrub runs in the foreground, and ends when its command is interrupted"),
    ("scrub", "eC", "a scrub always verifies the whole pool"),
    ("trim", "drcs", "a trim only gives unused space back, at once and in the foreground"),
    ("status iostat", "c", "no scripts are run on members"),
    ("status", "Ddist", "the pool keeps no such figures"),
    ("iostat", "lqrw", "only operations and bytes are counted"),
    ("wait", "HpT", "what is left to do is not measured"),
    ("history", "il", "the history has only commands, without their users and hosts"),
];

pub fn respell(pool: Command) -> Command {
    let implied =
        |pool: Command, verb| pool.mut_subcommand(verb, |it| it.mut_arg("as_disks", |flag| flag.hide(true)));
    WITH_DISKS
        .into_iter()
        .fold(pool, implied)
        .mut_subcommand("create", |create| {
            let help = "Groups, each of them a disk or file, or mirror, raidz1, raidz2 or raidz3 and then its members";
            create.mut_arg("files", |files| files.required(true).help(help))
        })
        .mut_subcommand("destroy", |destroy| destroy.about("Wipe a pool's keys and labels, and empty its files"))
        .mut_subcommand("iostat", |iostat| iostat.mut_arg("json", |json| json.hide(true)))
}

pub fn defaults(verb: &str, given: &ArgMatches) -> Defaults {
    let sets_mountpoint = || {
        let mut settings = given.get_many::<String>("settings").into_iter().flatten();
        settings.any(|setting| setting.to_lowercase().starts_with("mountpoint="))
    };
    let mut defaults = match verb {
        "create" if !sets_mountpoint() => vec![("mountpoint", "default".into())],
        "list" => vec![("properties", LIST_COLUMNS.into())],
        _ => Vec::new(),
    };
    defaults.extend(WITH_DISKS.contains(&verb).then(|| ("as_disks", "true".into())));
    defaults
}
