//! `cenote send`.

use std::io::{self, IsTerminal, Write};

use cenote_store::{
    DatasetName, Name, Outgoing, ResumeToken, SendOptions, SnapshotName, Transfer, format_size,
};
use clap::Args;

use crate::context::Context;
use crate::failure::{About, Failure, Result, host};
use crate::output::{self, unbuffered};
use crate::progress::Job;
use crate::text::warn;
use crate::{dialect, help_flag, zfs};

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
    pub fn run(&self, context: &Context) -> Result {
        if let Some(token) = &self.token {
            let token: ResumeToken = token.parse().about("resume the send of", token)?;
            let resume = || {
                let pool = context.pool(token.snapshot().dataset())?;
                if dialect::is_zfs() && (self.verbose || self.parsable) {
                    let root = pool.encryption_root(token.snapshot().dataset());
                    let contents = zfs::reports::describe_token(&token, root.is_ok_and(|it| it.is_some()));
                    if self.dry_run {
                        write!(io::stdout(), "{contents}")
                    } else {
                        write!(io::stderr(), "{contents}")
                    }?;
                }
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
