//! How the command line of `zfs` differs from cenote's.

use clap::{ArgMatches, Command};

use super::Defaults;
use super::usage::Lacking;

/// The commands that `zfs` has too. The others work under its name, and its help leaves them out.
const SHARED: &str = "bookmark change-key clone create destroy diff get hold holds inherit list load-key mount promote \
    receive release rename rollback send set snapshot unload-key unmount version";

/// Tools search some of these for words such as `receive_resume_token`, to learn what they may use.
const USAGES: &[(&str, &[&str])] = &[
    (
        "send",
        &[
            "zfs send [-LPRbcehnpsvw] [-X dataset,...] [-i|-I snapshot] <snapshot>",
            "zfs send [-Penv] -t <receive_resume_token>",
        ],
    ),
    (
        "receive",
        &[
            "zfs receive [-Fhnsuv] [-d|-e] [-o property=value]... [-x property]... <filesystem|volume|snapshot>",
            "zfs receive -A <filesystem|volume>",
        ],
    ),
    ("load-key", &["zfs load-key [-nr] [-L <keylocation>] <-a|filesystem|volume>"]),
    ("set", &["zfs set [-fu] <property=value>... <filesystem|volume|snapshot>..."]),
    ("mount", &["zfs mount [-j]", "zfs mount [-lOv] [-o options] <-a|[-R] filesystem>"]),
];

pub const LACKING: Lacking = Lacking { commands: FOREIGN_COMMANDS, options: FOREIGN_OPTIONS };

const FOREIGN_COMMANDS: &[(&str, &str)] = &[
    ("allow unallow", "a pool is administered by root and by the owner of its files"),
    ("userspace groupspace projectspace project", "space is counted for each dataset only"),
    ("program", "use a script of commands; 'snapshot' takes many names in one step"),
    ("redact", "'send -R -X' leaves whole datasets out"),
    ("upgrade", "a pool takes on each feature when that is first used"),
    ("wait", "'zpool wait -t free' waits until space has come back"),
    ("rewrite", "'cenote recrypt' rewrites a dataset under another key or cipher"),
    ("jail unjail zone unzone", "mount the dataset in the container's namespace"),
];

const FOREIGN_OPTIONS: &[(&str, &str, &str)] = &[
    ("change-key", "i", "taking a parent's key rewrites the data; use 'cenote recrypt -i'"),
    ("mount", "f", "no dataset is redacted"),
    ("send", "D", "a stream always carries each shared record once"),
    ("send", "d", "no snapshot is redacted"),
    ("send", "S", "a partly received dataset cannot be sent on"),
    ("send", "V", "progress is shown on a terminal, and not in the process's title"),
    ("receive recv", "c", "a stream cannot mend damage; destroy what is damaged, and send it again"),
    ("receive recv", "M", "a mounted dataset receives without being unmounted"),
];

pub fn respell(cenote: Command) -> Command {
    cenote.name("zfs").after_help(None).mut_subcommands(|command| {
        let is_shared = SHARED.split_whitespace().any(|name| name == command.get_name());
        match USAGES.iter().find(|(name, _)| *name == command.get_name()) {
            Some((_, forms)) => command.override_usage(forms.join("\n       ")),
            None => command.hide(!is_shared),
        }
    })
}

pub fn defaults(verb: &str, given: &ArgMatches) -> Defaults {
    let flag = match verb {
        "receive" if given.get_flag("force") => "prune",
        "create" => "load_key",
        "mount" => "needs_loaded_key",
        "change-key" => "use_loaded_key",
        _ => return Vec::new(),
    };
    vec![(flag, "true".into())]
}
