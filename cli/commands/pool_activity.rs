//! `cenote pool iostat` and `wait`: what is going on in a pool.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use cenote_store::{Activity, Members};
use clap::{Args, ValueEnum};

use super::members::{Part, parts};
use crate::context::Context;
use crate::failure::{About, Exit, Failure, Result};
use crate::io_counts::{self, Counts};
use crate::table::{Cell, Column, Style, Table, text};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Args)]
pub struct Iostat {
    /// Also show each group and member
    #[arg(short)]
    verbose: bool,
    /// Leave out the first report, which covers the time since the pool was imported
    #[arg(short = 'y')]
    skips_first: bool,
    #[command(flatten)]
    style: Style,
    /// The pools, then the seconds between reports, and then how many to print
    #[arg(value_name = "NAME... [INTERVAL [COUNT]]")]
    operands: Vec<String>,
}

impl Iostat {
    /// The names, the interval and the count. No pool's name begins with a digit.
    fn parse(&self) -> Result<(&[String], Duration, u64), &'static str> {
        let is_name =
            |word: &&String| !word.starts_with(|first: char| first.is_ascii_digit() || first == '.');
        let (names, numbers) = self.operands.split_at(self.operands.iter().take_while(is_name).count());
        let interval = |word: &String| {
            let seconds = word.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            seconds
                .filter(|seconds| !seconds.is_zero())
                .ok_or("the interval must be a number of seconds above 0")
        };
        let count = |word: &String| {
            word.parse().ok().filter(|&it| it > 0).ok_or("the count must be a whole number, 1 or more")
        };
        match numbers {
            [] if self.skips_first => Err("-y needs an interval"),
            [] => Ok((names, Duration::ZERO, 1)),
            [seconds] => Ok((names, interval(seconds)?, u64::MAX)),
            [seconds, reports] => Ok((names, interval(seconds)?, count(reports)?)),
            _ => Err("give the pools first, and then at most an interval and a count"),
        }
    }

    pub fn run(&self, context: &Context) -> Result {
        let (names, interval, count) = self.parse().map_err(|cause| Failure::new(Exit::Usage, cause))?;
        let names = if names.is_empty() { &context.pool_names()? } else { names };
        if names.is_empty() {
            return super::list::finish(context, self.table(), self.style, "no pools available");
        }
        context.stop_counting_io();
        // For each pool, the time of the last report and the counts then.
        let mut last = BTreeMap::new();
        for report in 0..count.saturating_add(self.skips_first.into()) {
            thread::sleep(if report == 0 { Duration::ZERO } else { interval });
            let mut rows = Vec::new();
            for name in names {
                rows.extend(self.rows(context, name, last.entry(name).or_default()).about("read", name)?);
            }
            if report > 0 || !self.skips_first {
                let mut table = self.table();
                rows.iter().try_for_each(|row| table.row(row))?;
                table.finish()?;
                let is_spaced = !interval.is_zero() && !self.style.scripted && !self.style.json;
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
            let [allocated, free] = space(&members, &part);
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
        let rows = parts(name, &members, self.style).into_iter().take(shown).map(row).collect();
        counts.since = now;
        *last = Some(counts);
        Ok(rows)
    }
}

fn space(members: &Members, part: &Part<'_>) -> [Cell; 2] {
    let groups = match part {
        Part::Pool => &members.groups[..],
        Part::Group(number) => &members.groups[*number..=*number],
        Part::Member(_) => return [Cell::Absent, Cell::Absent],
    };
    [groups.iter().map(|group| group.allocated).sum(), groups.iter().map(|group| group.free).sum()]
        .map(Cell::Bytes)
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
