//! `cenote pool iostat` and `wait`: what is going on in a pool.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use cenote_store::Activity;
use clap::{Args, ValueEnum};

use super::parts::{Part, parts};
use super::reports::{Naming, Plan, Schedule};
use crate::context::Context;
use crate::dialect;
use crate::failure::{About, Exit, Failure, Result};
use crate::io_counts::{self, Counts};
use crate::table::{Cell, Column, Style, Table, text};
use crate::zfs::pool_iostat::Printer;
use crate::zfs::pool_vdevs::Vdev;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Args)]
pub struct Iostat {
    /// Also show each group and member
    #[arg(short)]
    verbose: bool,
    /// Leave out the first report, which covers the time since the pool was imported
    #[arg(short = 'y')]
    skips_first: bool,
    /// Print the heading only once
    #[arg(short = 'n')]
    has_one_heading: bool,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    naming: Naming,
    #[command(flatten)]
    schedule: Schedule,
}

impl Iostat {
    pub fn run(&self, context: &Context) -> Result {
        let Plan { names, interval, count } = self.schedule.plan()?;
        if self.skips_first && interval.is_zero() {
            return Err(Failure::new(Exit::Usage, "-y needs an interval"));
        }
        let names = if names.is_empty() { &context.pool_names()? } else { names };
        if names.is_empty() {
            return crate::commands::list::finish(context, self.table(), self.style, "no pools available");
        }
        context.stop_counting_io();
        // For each pool, the time of the last report and the counts then.
        let mut last = BTreeMap::new();
        let Self { style, verbose, has_one_heading, .. } = *self;
        let mut printer = Printer { style, verbose, has_one_heading, is_first: true };
        let mut only_table = (has_one_heading && !style.json).then(|| self.table());
        for report in 0..count.saturating_add(self.skips_first.into()) {
            thread::sleep(if report == 0 { Duration::ZERO } else { interval });
            let mut pools = Vec::new();
            for name in names {
                pools.push(self.rows(context, name, last.entry(name).or_default()).about("read", name)?);
            }
            if report == 0 && self.skips_first {
                continue;
            }
            self.schedule.stamp()?;
            if dialect::is_zfs() && !style.json {
                printer.print(&pools)?;
            } else if let Some(table) = &mut only_table {
                pools.iter().flatten().try_for_each(|row| table.row(row))?;
                table.flush()?;
            } else {
                let mut table = self.table();
                pools.iter().flatten().try_for_each(|row| table.row(row))?;
                table.finish()?;
                let is_spaced = !interval.is_zero() && !style.scripted && !style.json;
                write!(io::stdout(), "{}", if is_spaced { "\n" } else { "" })?;
            }
        }
        Ok(())
    }

    fn table(&self) -> Table {
        let figures = [
            ("allocated", "ALLOC"),
            ("free", "FREE"),
            ("reads", "READS/S"),
            ("writes", "WRITES/S"),
            ("read_bytes", "READ/S"),
            ("written_bytes", "WRITTEN/S"),
        ];
        let figures = figures.map(|(key, heading)| Column { heading: heading.into(), ..Column::right(key) });
        Table::new(self.style, [Column::left("name")].into_iter().chain(figures))
    }

    /// A pool's rates since `last`, which it brings up to now.
    fn rows(&self, context: &Context, name: &str, last: &mut Option<Counts>) -> Result<Vec<Vec<Cell>>> {
        let members = context.pool_named(name)?.members()?;
        if context.is_given(name)? {
            return Err(Failure::other(
                "I/O is counted only for a pool that is imported, and not given with --pool",
            ));
        }
        let mut counts =
            io_counts::read(name).ok_or(Failure::other("a stopped process has locked its counts"))?;
        let now = io_counts::now();
        let rates = counts.rates(last.as_ref(), now);
        let row = |(label, part): (String, Part<'_>)| {
            let own = members.members.iter().filter(|member| part.has(member));
            let [reads, writes, read, written] = rates.of(own.map(|member| member.guid));
            let [allocated, free] = part
                .space(&members)
                .map_or([Cell::Absent, Cell::Absent], |(used, free)| [used, free].map(Cell::Bytes));
            vec![
                text(label),
                allocated,
                free,
                Cell::Number(reads),
                Cell::Number(writes),
                Cell::Bytes(read),
                Cell::Bytes(written),
            ]
        };
        let shown = if self.verbose { usize::MAX } else { 1 };
        let renamed = self.naming.rename(&members);
        let parts = match dialect::is_zfs() {
            true => Vdev::root(name, "", &members, self.naming).parts(self.style.scripted),
            false => parts(name, &renamed, self.style),
        };
        let rows = parts.into_iter().take(shown).map(row).collect();
        counts.since = now;
        *last = Some(counts);
        Ok(rows)
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Awaited {
    Free,
    #[value(alias = "replace")]
    Resilver,
    Scrub,
}

#[derive(Args)]
pub struct Wait {
    /// What to wait for
    #[arg(short = 't', value_name = "ACTIVITY,...", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "free,resilver,scrub")]
    activities: Vec<Awaited>,
    name: String,
}

impl Wait {
    pub fn run(&self, context: &Context) -> Result {
        let pool = context.pool_named(&self.name)?;
        let is_busy = |awaited: &Awaited| {
            pool.is_busy_with(match awaited {
                Awaited::Free => Activity::Free,
                Awaited::Resilver => Activity::Resilver,
                Awaited::Scrub => Activity::Scrub,
            })
        };
        while self
            .activities
            .iter()
            .map(is_busy)
            .collect::<Result<Vec<_>, _>>()
            .about("wait for", &self.name)?
            .contains(&true)
        {
            thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }
}
