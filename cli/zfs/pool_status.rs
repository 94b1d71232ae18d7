//! The text of `zpool status`, and of the listing of `zpool import`.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use cenote_store::{Activity, Health, Members, Placement, Pool, PoolStatus, format_size};

use super::pool_vdevs::{self, ErrorView, Vdev};
use crate::commands::pool::health::{
    damage_lines, is_just_scrubbed, loss_line, loss_trouble, state, troubles, unlisted,
};
use crate::commands::pool::parts;
use crate::commands::pool::reports::Naming;
use crate::context::Context;
use crate::failure::Result;
use crate::scans::{Outcome, Scan};
use crate::text::{escape, escape_bytes, local_time};

pub const SCAN_DATE: &str = "%a %b %e %H:%M:%S %Y";

/// What `zpool status` says of a pool.
pub struct Report<'a> {
    pub tree: Vdev<'a>,
    /// What is wrong, each with what to do about it.
    pub troubles: Vec<(String, String)>,
    pub scan: Option<LastScan>,
    /// What is damaged or has lost writes. `None` if the pool cannot be opened to find out.
    pub errors: Option<Vec<String>>,
}

/// The scrub or resilver that is under way, or else the last one.
pub struct LastScan {
    pub is_resilver: bool,
    /// Only the registry of the user who ran it knows this.
    pub started: Option<i64>,
    /// `None` while it runs.
    pub outcome: Option<Outcome>,
}

impl LastScan {
    /// Puts together what is `running` (true for a resilver), the pool's record of its last `scrub`, and the `noted` scan.
    fn new(running: Option<bool>, scrub: Option<Outcome>, noted: Option<Scan>) -> Option<Self> {
        if let Some(is_resilver) = running {
            let own = noted.filter(|it| it.outcome.is_none());
            return Some(Self { is_resilver, started: own.map(|it| it.started), outcome: None });
        }
        let is_latest =
            |it: &Scan| it.outcome.is_some_and(|own| scrub.is_none_or(|it| it.finished <= own.finished));
        match noted.filter(is_latest) {
            Some(Scan { is_resilver, started, outcome }) => {
                Some(Self { is_resilver, started: Some(started), outcome })
            }
            None => scrub.map(|_| Self { is_resilver: false, started: None, outcome: scrub }),
        }
    }

    fn describe(&self) -> String {
        let Some(Outcome { finished, bytes, errors }) = self.outcome else {
            let since = self.started.map(|time| format!(" since {}", local_time(time, SCAN_DATE)));
            let what = if self.is_resilver { "resilver" } else { "scrub" };
            return format!("{what} in progress{}", since.unwrap_or_default());
        };
        let took = self.started.map(|started| {
            let seconds = (finished - started).max(0);
            let days = if seconds >= 86_400 { format!("{} days ", seconds / 86_400) } else { String::new() };
            format!(" in {days}{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
        });
        format!(
            "{} {}{} with {errors} errors on {}",
            if self.is_resilver { "resilvered" } else { "scrub repaired" },
            format_size(bytes),
            took.unwrap_or_default(),
            local_time(finished, SCAN_DATE)
        )
    }
}

/// The scrub or resilver that is under way, or else the last one.
fn last_scan(pool: &Pool, status: &PoolStatus, health: &Health) -> Result<Option<LastScan>> {
    let is_resilvering = pool.is_busy_with(Activity::Resilver)?;
    let running = (is_resilvering || pool.is_busy_with(Activity::Scrub)?).then_some(is_resilvering);
    let scrub = health.last_scrub.as_ref().map(|it| Outcome {
        finished: it.finished,
        bytes: it.repaired_bytes,
        errors: it.damaged_blocks,
    });
    Ok(LastScan::new(running, scrub, Scan::last(pool.name().as_str(), status.guid)))
}

/// A line that begins with `DATASET:/PATH`, with the path by which the mounted dataset has that file.
fn within_mount(places: &[Placement], line: &str) -> Option<String> {
    let (name, path) = line.split_once(":/")?;
    let mount = places.iter().find(|place| place.name.as_str() == name)?.mounted.as_ref()?;
    Some(escape_bytes(mount.directory.join(path).as_os_str().as_bytes()))
}

impl<'a> Report<'a> {
    /// The report on a pool, which is `open` unless it lacks the members for that.
    pub fn new(
        context: &Context,
        name: &str,
        open: Option<(&Pool, &PoolStatus, &Health)>,
        members: &'a Members,
        naming: Naming,
    ) -> Result<Self> {
        let state = open.map_or(parts::state(members), |(pool, status, health)| state(pool, status, health));
        let mut report = Self {
            tree: Vdev::root(name, pool_vdevs::state(state), members, naming),
            troubles: parts::troubles(
                name,
                members,
                open.is_some_and(|(.., health)| is_just_scrubbed(health)),
            ),
            scan: None,
            errors: None,
        };
        if let Some((pool, status, health)) = open {
            let own = troubles(pool, status, health).into_iter().chain(loss_trouble(health));
            report.troubles.extend(own.map(|(what, remedy)| (what, remedy.into())));
            report.scan = last_scan(pool, status, health)?;
            let damaged = health.damaged.iter().flat_map(|damaged| damage_lines(context, pool, damaged));
            let lost = health.losses.iter().map(|loss| loss_line(context, pool, loss));
            let places = pool.placements(pool.name(), usize::MAX).unwrap_or_default();
            let listed = damaged.chain(lost).map(|line| within_mount(&places, &line).unwrap_or(line));
            report.errors = Some(listed.chain(unlisted(health.unlisted_blocks)).collect());
            let scrub = health.last_scrub.as_ref().filter(|_| !health.damaged.is_empty());
            report.tree.count_damage(members, scrub.map_or(0, |scrub| scrub.damaged_blocks));
        }
        Ok(report)
    }

    /// The lines of `status:` and those of `action:`.
    pub fn advice(&self) -> [Vec<String>; 2] {
        let (mut status, mut action): (Vec<_>, Vec<_>) = self
            .troubles
            .iter()
            .map(|(what, remedy)| {
                (format!("{}.", escape(what)), super::pool_errors::respell(&escape(remedy)))
            })
            .unzip();
        status.dedup();
        action.dedup();
        [status, action]
    }

    pub fn print(&self, verbose: bool, exact: bool) -> io::Result<()> {
        // In one piece, so that `grep -q` does not close the pipe on the rest.
        let mut text = Vec::new();
        self.write(&mut text, verbose, exact).and_then(|()| io::stdout().write_all(&text))
    }

    fn write(&self, out: &mut impl Write, verbose: bool, exact: bool) -> io::Result<()> {
        writeln!(out, "  pool: {}\n state: {}", self.tree.name, self.tree.state)?;
        if !self.troubles.is_empty() {
            let [status, action] = self.advice().map(|lines| lines.join("\n\t"));
            writeln!(out, "status: {status}\naction: {action}")?;
        }
        self.scan.iter().try_for_each(|scan| writeln!(out, "  scan: {}", scan.describe()))?;
        writeln!(out, "config:\n")?;
        let is_resilvering =
            self.scan.as_ref().is_some_and(|scan| scan.is_resilver && scan.outcome.is_none());
        self.tree.print(out, Some(ErrorView { exact, is_resilvering }))?;
        match self.errors.as_deref() {
            None => Ok(()),
            Some([]) => writeln!(out, "\nerrors: No known data errors"),
            Some(errors) if !verbose => {
                writeln!(out, "\nerrors: {} data errors, use '-v' for a list", errors.len())
            }
            Some(errors) => {
                writeln!(out, "\nerrors: Permanent errors have been detected in the following files:\n")?;
                errors.iter().try_for_each(|error| writeln!(out, "        {error}"))
            }
        }
    }
}

/// Prints a pool that `zpool import` has found: its members and what can be done, or why they cannot be read.
pub fn print_importable(name: &str, guid: u64, found: Result<(&Members, &str), String>) -> io::Result<()> {
    let mut out = Vec::new();
    writeln!(out, "   pool: {}\n     id: {guid}", escape(name))?;
    match found {
        Err(cause) => writeln!(out, "  state: UNAVAIL\n status: {}", escape(&cause))?,
        Ok((members, action)) => {
            let state = pool_vdevs::state(parts::state(members));
            writeln!(out, "  state: {state}\n action: {action}\n config:\n")?;
            Vdev::root(name, state, members, Naming::default()).print(&mut out, None)?;
        }
    }
    io::stdout().write_all(&out)
}
