//! `cenote receive`.

use std::io::{self, IsTerminal, Write};
use std::rc::Rc;

use cenote_store::{
    DestroyOptions, Error, Name, Naming, Pool, ReceiveEvent, ReceiveOptions, SnapshotSelector, Urgency,
};
use clap::Args;

use super::destroy::unmount_and_destroy;
use super::parse_settings;
use crate::context::Context;
use crate::failure::{About, Failure, Result};
use crate::mount::following::{Following, first_missing};
use crate::output::unbuffered;
use crate::progress::Job;
use crate::text::{say, warn};
use crate::{dialect, help_flag, zfs};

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
    pub fn run(&self, context: &Context) -> Result {
        match self.abort {
            true => self.abort(context).about("abort the receive into", &self.target),
            false => self.receive(context).about("receive", &self.target),
        }
    }

    fn abort(&self, context: &Context) -> Result {
        let name = self.target.parse()?;
        Ok(context.pool(&name)?.abort_receive(&name)?)
    }

    fn receive(&self, context: &Context) -> Result {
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
        (following.mounts_new, following.is_received) = (!self.unmounted, true);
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
                    "{} '{name}', which the sender does not have: {}",
                    verb("kept", "keep"),
                    crate::advice::advised(&reason)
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
