//! `cenote send` and `receive`.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::rc::Rc;

use cenote_store::{
    DatasetName, DestroyOptions, Error, Name, Naming, Outgoing, Pool, ReceiveEvent, ReceiveOptions,
    ResumeToken, SendOptions, SnapshotName, SnapshotSelector, Transfer, Urgency, format_size,
};
use clap::{Args, Subcommand};

use super::dataset::unmount_and_destroy;
use super::parse_settings;
use crate::context::Context;
use crate::failure::{About, Failure, Result, host};
use crate::mount::following::{Following, first_missing};
use crate::progress::Job;
use crate::text::{say, warn};
use crate::{dialect, help_flag, output, zfs};

/// With the default of 64 KiB, the two ends of a pipe spend their time waking each other.
const PIPE_BYTES: usize = 1 << 20;

#[derive(Subcommand)]
pub enum Command {
    /// Write a snapshot, or the changes up to it, to standard output; needs no key
    Send(Send),
    /// Make snapshots from a stream on standard input; needs no key
    #[command(visible_alias = "recv")]
    Receive(Receive),
}

#[derive(Args)]
#[command(disable_help_flag = true, arg = help_flag::long())]
pub struct Send {
    /// Send only the changes since this snapshot or bookmark; @NAME or #NAME is enough
    #[arg(short = 'i', value_name = "FROM")]
    from: Option<String>,
    /// As -i, with every snapshot in between
    #[arg(short = 'I', value_name = "FROM", conflicts_with = "from")]
    all_from: Option<String>,
    /// Send descendants and properties too, and without -i all earlier snapshots
    #[arg(short = 'R', long)]
    replicate: bool,
    /// Send properties too
    #[arg(short, long = "props")]
    properties: bool,
    /// As -p, but of a replica send the properties that it received, and not its local ones
    #[arg(short, long)]
    backup: bool,
    /// Send the snapshots' holds too
    #[arg(short, long)]
    holds: bool,
    /// With -R, leave out these descendants, and all beneath them; may be repeated
    #[arg(
        short = 'X',
        long = "exclude",
        value_name = "DATASET,...",
        value_delimiter = ',',
        requires = "replicate"
    )]
    excluded: Vec<String>,
    /// With -R, leave out a descendant that lacks the snapshot, with a warning
    #[arg(short, long, requires = "replicate")]
    skip_missing: bool,
    /// Send blocks as they are stored, which is always done
    #[arg(short = 'w', long, short_aliases = ['c', 'L', 'e'], aliases = ["compressed", "large-block", "embed"], action = clap::ArgAction::Count)]
    raw: u8,
    /// Write no stream
    #[arg(short = 'n', long = "dryrun")]
    dry_run: bool,
    /// Print the size of each snapshot's stream; to standard output with -n
    #[arg(short, long)]
    verbose: bool,
    /// As -v, with tabs and exact numbers
    #[arg(short = 'P', long)]
    parsable: bool,
    /// Resume a cut transfer from its target's receive_resume_token
    #[arg(short, long = "resume", conflicts_with_all = ["snapshot", "from", "all_from", "replicate", "properties"])]
    token: Option<String>,
    #[arg(required_unless_present = "token", value_name = "DATASET@SNAPSHOT")]
    snapshot: Option<String>,
}

#[derive(Args)]
#[command(disable_help_flag = true, arg = help_flag::long())]
pub struct Receive {
    /// Roll the target back to the stream's base, destroying later snapshots
    #[arg(short = 'F')]
    force: bool,
    /// After a -R stream, destroy the datasets and snapshots that the sender does not have, unless they are held
    #[arg(long)]
    prune: bool,
    /// Add the sender's name, without its pool, to DATASET
    #[arg(short = 'd')]
    without_pool: bool,
    /// Add the last component of the sender's name to DATASET
    #[arg(short = 'e', conflicts_with = "without_pool")]
    last_component: bool,
    /// Verify the whole stream, and change nothing
    #[arg(short = 'n')]
    dry_run: bool,
    /// Place none of the stream's holds
    #[arg(short = 'h')]
    skip_holds: bool,
    /// If the stream is cut, keep what has arrived, for send -t
    #[arg(short = 's')]
    resumable: bool,
    /// Mount none of the file systems that arrive
    #[arg(short)]
    unmounted: bool,
    /// Say what is received, renamed and destroyed; to standard output with -n
    #[arg(short)]
    verbose: bool,
    /// Set a property on the target; may be repeated
    #[arg(short = 'o', value_name = "PROPERTY=VALUE")]
    settings: Vec<String>,
    /// Ignore a property of the stream; may be repeated
    #[arg(short = 'x', value_name = "PROPERTY")]
    excluded: Vec<String>,
    /// Discard what a cut receive -s has kept
    #[arg(short = 'A', conflicts_with_all = ["force", "prune", "without_pool", "last_component", "dry_run", "skip_holds", "resumable", "settings", "excluded"])]
    abort: bool,
    #[arg(value_name = "DATASET[@SNAPSHOT]")]
    target: String,
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Send(send) => send.run(context),
            Self::Receive(receive) if receive.abort => {
                receive.abort(context).about("abort the receive into", &receive.target)
            }
            Self::Receive(receive) => receive.run(context).about("receive", &receive.target),
        }
    }
}

/// A standard stream without the library's buffer, which would copy every byte once more.
fn unbuffered(stream: impl AsFd) -> io::Result<File> {
    // It fails if this is no pipe, or the system allows less.
    let _ = rustix::pipe::fcntl_setpipe_size(&stream, PIPE_BYTES);
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}

/// Completes `@NAME`, `#NAME` or a bare snapshot name with a dataset's.
pub(super) fn relative_to(dataset: &DatasetName, name: &str) -> Result<Name> {
    let full = match name.find(['@', '#']) {
        Some(0) => format!("{dataset}{name}"),
        None if !name.contains('/') => format!("{dataset}@{name}"),
        _ => name.into(),
    };
    Ok(full.parse()?)
}

impl Send {
    fn run(&self, context: &Context) -> Result {
        if let Some(token) = &self.token {
            let token: ResumeToken = token.parse().about("resume the send of", token)?;
            let resume = || {
                let pool = context.pool(token.snapshot().dataset())?;
                self.write(context, &pool.resume_send_with(&token, &self.extras())?)
            };
            return resume().about("resume the send of", token.snapshot());
        }
        let name = self.snapshot.as_deref().unwrap_or_default();
        self.prepare(context, name).and_then(|outgoing| self.write(context, &outgoing)).about("send", name)
    }

    /// The options that a resumed stream takes too.
    fn extras(&self) -> SendOptions {
        let mut options = SendOptions::default();
        options.received_properties = self.backup;
        options.holds = self.holds;
        options
    }

    fn prepare(&self, context: &Context, name: &str) -> Result<Outgoing> {
        let snapshot: SnapshotName = name.parse()?;
        let from = self.from.as_ref().or(self.all_from.as_ref());
        let mut options = self.extras();
        options.from = from.map(|from| relative_to(snapshot.dataset(), from)).transpose()?;
        options.intermediates = self.all_from.is_some();
        options.replicate = self.replicate;
        options.properties = self.properties;
        options.skip_missing = self.skip_missing;
        options.excluded = self
            .excluded
            .iter()
            .map(|name| name.trim().parse().about("exclude", name))
            .collect::<Result<_>>()?;
        let outgoing = context.pool_holding(&snapshot.clone().into())?.send(&snapshot, &options)?;
        for name in outgoing.skipped() {
            warn(format_args!(
                "skipping '{name}' and all beneath it: it has no snapshot '{}'",
                snapshot.short()
            ));
        }
        Ok(outgoing)
    }

    fn write(&self, context: &Context, outgoing: &Outgoing) -> Result {
        if !self.dry_run && io::stdout().is_terminal() {
            return Err(Failure::other(
                "a stream cannot be written to a terminal; redirect standard output to a file or a pipe",
            ));
        }
        match (self.verbose || self.parsable, self.dry_run) {
            (true, true) => self.describe(outgoing, &mut io::stdout())?,
            (true, false) => self.describe(outgoing, &mut io::stderr())?,
            // A progress bar needs the total.
            (false, false) if !context.quiet && io::stderr().is_terminal() => {
                outgoing.measure(|_| Ok(())).map(drop)?
            }
            (false, _) => {}
        }
        if !self.dry_run {
            let mut stream = unbuffered(io::stdout())?;
            outgoing.write_to(&mut stream, Job::start(context, "sending")?.progress())?;
            // Whoever has saved a stream may go on to destroy its source.
            output::sync_and_close(stream)?;
        }
        Ok(())
    }

    /// Prints sizes in the words of `zfs send`, which scripts parse.
    fn describe(&self, outgoing: &Outgoing, out: &mut dyn Write) -> Result {
        let total = outgoing.measure(|Transfer { snapshot, from, bytes, .. }| {
            let size = format_size(*bytes);
            let printed = match (from, self.parsable) {
                (None, true) => writeln!(out, "full\t{snapshot}\t{bytes}"),
                (Some(from), true) => writeln!(out, "incremental\t{from}\t{snapshot}\t{bytes}"),
                (None, false) => writeln!(out, "full send of {snapshot} estimated size is {size}"),
                (Some(from), false) => {
                    writeln!(out, "send from {from} to {snapshot} estimated size is {size}")
                }
            };
            printed.map_err(host)
        })?;
        match self.parsable {
            true => Ok(writeln!(out, "size\t{total}")?),
            false => Ok(writeln!(out, "total estimated size is {}", format_size(total))?),
        }
    }
}

/// What the user is told of an event.
enum Line {
    Silent,
    Action(String),
    Warning(String),
    Failure(Failure),
}

fn with_remedy(error: Error) -> Failure {
    let Error::QuotaExceeded { property, .. } = error else { return error.into() };
    Failure::from(error).with_hint(format_args!("raise it there, or follow the sender's with 'cenote inherit -S {property}' and a stream from send -p or -R"))
}

impl Receive {
    fn abort(&self, context: &Context) -> Result {
        let name = self.target.parse()?;
        Ok(context.pool(&name)?.abort_receive(&name)?)
    }

    fn run(&self, context: &Context) -> Result {
        let target: Name = self.target.parse()?;
        let mut options = ReceiveOptions::default();
        options.force = self.force;
        options.prune = self.prune;
        options.dry_run = self.dry_run;
        options.skip_holds = self.skip_holds;
        options.naming = match (self.without_pool, self.last_component) {
            (true, _) => Naming::WithoutPool,
            (_, true) => Naming::LastComponent,
            _ => Naming::Exact,
        };
        options.resumable = self.resumable;
        options.settings = parse_settings(&self.settings)?;
        options.excluded = self.excluded.iter().map(|property| property.parse()).collect::<Result<_, _>>()?;
        let pool = context.pool_for_new(target.dataset())?;
        if io::stdin().is_terminal() {
            return Err(Failure::other(
                "a stream cannot be read from a terminal; redirect standard input from a file or a pipe",
            ));
        }
        let verb = if self.dry_run { "verifying" } else { "receiving" };
        let (job, mut printed) =
            (Job::with_grace(context, verb, std::time::Duration::from_secs(30))?, Ok(()));
        let (mut spared, mut lap) = (Vec::new(), zfs::reports::ReceiveLap::start());
        let mut print = |line| match line {
            Line::Silent => {}
            Line::Action(line) if self.dry_run || dialect::is_zfs() => {
                if printed.is_ok() {
                    printed = job.suspend(|| writeln!(io::stdout(), "{line}"));
                }
            }
            Line::Action(line) => job.suspend(|| say(line)),
            Line::Warning(line) => job.suspend(|| warn(line)),
            Line::Failure(failure) => job.suspend(|| context.report(failure)),
        };
        let top = first_missing(&pool, target.dataset())?;
        let mut following = Following::begin(context, &pool, &top)?;
        // The data is safe whether or not it can be mounted, and that is what the exit status tells a backup.
        (following.mounts_new, following.is_lenient) = (!self.unmounted, true);
        following.through(&top, || {
            let report = |event| match event {
                ReceiveEvent::KeptByMount { name, .. } => spared.push(name),
                ReceiveEvent::Received { source, name, is_incremental }
                    if self.verbose && !self.dry_run && dialect::is_zfs() =>
                {
                    print(Line::Action(lap.finish(&source, &name, is_incremental, job.progress().bytes())))
                }
                event => print(self.describe(event)),
            };
            let received =
                pool.receive_reporting(&target, &options, unbuffered(io::stdin())?, job.progress(), report);
            self.prune_mounted(context, &pool, spared)
                .into_iter()
                .for_each(|event| print(self.describe(event)));
            received.map_err(with_remedy)
        })?;
        Ok(printed?)
    }

    /// Unmounts and destroys what pruning has spared only for its mounts.
    fn prune_mounted(&self, context: &Context, pool: &Rc<Pool>, mut names: Vec<Name>) -> Vec<ReceiveEvent> {
        let destroy = |name: &Name| {
            let mut options = DestroyOptions::default();
            options.recursive = matches!(name, Name::Dataset(_));
            match name {
                _ if self.dry_run || !pool.exists(name)? => Ok(()),
                Name::Snapshot(name) => {
                    let selector = SnapshotSelector::One(name.short().into());
                    Ok(pool.destroy_snapshots(name.dataset(), &[selector], &options).map(drop)?)
                }
                _ => unmount_and_destroy(context, pool, (options, Urgency::IfIdle), |options| {
                    pool.destroy_dataset(name.dataset(), options)
                })
                .map(drop),
            }
        };
        let mut events = Vec::new();
        // An origin can go only after its clones.
        loop {
            let tried: Vec<(Name, Result)> =
                names.drain(..).rev().map(|name| (name.clone(), destroy(&name))).collect();
            let has_advanced = tried.iter().any(|(_, outcome)| outcome.is_ok());
            for (name, outcome) in tried {
                match outcome {
                    Ok(()) => events.push(ReceiveEvent::Destroyed { name }),
                    Err(_) if has_advanced => names.push(name),
                    Err(failure) => {
                        events.push(ReceiveEvent::Kept { name, reason: failure.parts().cause.into() })
                    }
                }
            }
            if names.is_empty() {
                return events;
            }
        }
    }

    fn describe(&self, event: ReceiveEvent) -> Line {
        let verb = |done: &'static str, planned: &str| {
            if self.dry_run { format!("would {planned}") } else { done.into() }
        };
        let action = match event {
            ReceiveEvent::Received { source, name, is_incremental } if self.dry_run => {
                let kind = if is_incremental { "incremental" } else { "full" };
                format!("would receive {kind} stream of {source} into {name}")
            }
            ReceiveEvent::Received { name, .. } => format!("received {name}"),
            ReceiveEvent::Renamed { old, new } => format!("{} {old} to {new}", verb("renamed", "rename")),
            ReceiveEvent::Promoted { name } => format!("{} {name}", verb("promoted", "promote")),
            ReceiveEvent::Destroyed { name } => format!("{} {name}", verb("destroyed", "destroy")),
            // What is set aside is pruned next.
            ReceiveEvent::SetAside { old, new } if self.prune => {
                format!("{} {old} to {new}", verb("renamed", "rename"))
            }
            ReceiveEvent::SetAside { old, new } => {
                let renamed = verb("renamed", "rename");
                return Line::Warning(format!(
                    "{renamed} '{old}' to '{new}', since the sender has given its name to another"
                ));
            }
            ReceiveEvent::Kept { name, reason } => {
                return Line::Warning(format!(
                    "{} '{name}', which the sender does not have: {reason}",
                    verb("kept", "keep")
                ));
            }
            ReceiveEvent::Outdated { name } => {
                return Line::Warning(format!(
                    "the stream does not go on from the state of '{name}', so nothing is renamed or pruned"
                ));
            }
            // `zfs receive -F` prunes where it can, and is given with every kind of stream.
            ReceiveEvent::Unprunable { .. } if dialect::is_zfs() => return Line::Silent,
            ReceiveEvent::Unprunable { name } => {
                return Line::Warning(format!(
                    "nothing is pruned from '{name}': that takes a stream from 'send -R' of this version"
                ));
            }
            ReceiveEvent::Failed { name, error } => {
                return Line::Failure(with_remedy(error).about("receive", name));
            }
            _ => return Line::Silent,
        };
        if self.verbose { Line::Action(action) } else { Line::Silent }
    }
}
