//! The options that the reports on pools share: how often they are printed, and what members are called in them.

use std::io::{self, Write};
use std::path::Path;
use std::thread;
use std::time::Duration;

use cenote_store::{MemberStatus, Members};
use clap::{Args, ValueEnum};

use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::text::local_time;
use crate::{dialect, io_counts};

#[derive(Clone, Copy, ValueEnum)]
enum Stamp {
    /// Seconds since the epoch
    #[value(name = "u")]
    Unix,
    /// The local date and time
    #[value(name = "d")]
    Date,
}

#[derive(Args)]
pub struct Schedule {
    /// Print the time before each report
    #[arg(short = 'T', value_name = "u|d", conflicts_with = "json")]
    stamp: Option<Stamp>,
    /// The pools, then the seconds between reports, and then how many to print
    #[arg(value_name = "NAME... [INTERVAL [COUNT]]")]
    operands: Vec<String>,
}

/// The operands of a report.
pub struct Plan<'a> {
    pub names: &'a [String],
    /// Zero if there is to be one report.
    pub interval: Duration,
    pub count: u64,
}

impl Schedule {
    /// No pool's name begins with a digit.
    pub fn plan(&self) -> Result<Plan<'_>> {
        let is_name =
            |word: &&String| !word.starts_with(|first: char| first.is_ascii_digit() || first == '.');
        let (names, numbers) = self.operands.split_at(self.operands.iter().take_while(is_name).count());
        let usage = |cause| Failure::new(Exit::Usage, cause);
        let interval = |word: &String| {
            let seconds = word.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            seconds
                .filter(|seconds| !seconds.is_zero())
                .ok_or(usage("the interval must be a number of seconds above 0"))
        };
        let count = |word: &String| {
            word.parse().ok().filter(|&it| it > 0).ok_or(usage("the count must be a whole number, 1 or more"))
        };
        let (interval, count) = match numbers {
            [] => (Duration::ZERO, 1),
            [seconds] => (interval(seconds)?, u64::MAX),
            [seconds, reports] => (interval(seconds)?, count(reports)?),
            _ => return Err(usage("give the pools first, and then at most an interval and a count")),
        };
        Ok(Plan { names, interval, count })
    }

    /// Prints the time, if that was asked for.
    pub fn stamp(&self) -> io::Result<()> {
        let now = io_counts::now().as_secs() as i64;
        match self.stamp {
            Some(Stamp::Unix) => writeln!(io::stdout(), "{now}"),
            Some(Stamp::Date) => writeln!(io::stdout(), "{}", local_time(now, "%a %b %e %H:%M:%S %Z %Y")),
            None => Ok(()),
        }
    }

    /// Prints each report, of the pools that were named.
    pub fn repeat(&self, context: &Context, mut report: impl FnMut(&[String]) -> Result) -> Result {
        let Plan { names, interval, count } = self.plan()?;
        for number in (0..count).take_while(|_| !context.is_stopping()) {
            if number > 0 {
                // Members may come and go meanwhile.
                context.close_pools();
                thread::sleep(interval);
            }
            self.stamp()?;
            report(names)?;
        }
        Ok(())
    }
}

#[derive(Args, Clone, Copy, Default)]
pub struct Naming {
    /// Show members by their guids
    #[arg(short = 'g')]
    by_guid: bool,
    /// Follow the symbolic links in members' paths
    #[arg(short = 'L')]
    follows_links: bool,
    /// Show whole paths, which zpool otherwise shortens for devices
    #[arg(short = 'P')]
    is_whole: bool,
}

impl Naming {
    pub fn of_member(self, member: &MemberStatus) -> String {
        if self.by_guid { member.guid.to_string() } else { self.of_path(&member.path) }
    }

    pub fn of_path(self, path: &Path) -> String {
        let real = self.follows_links.then(|| path.canonicalize().ok()).flatten();
        let path = real.as_deref().unwrap_or(path);
        let is_shortened = dialect::is_zfs() && !self.is_whole && super::disks::is_device_name(path);
        path.file_name().filter(|_| is_shortened).unwrap_or(path.as_os_str()).to_string_lossy().into()
    }

    /// The members, each with its name in the place of its path.
    pub fn rename(self, members: &Members) -> Members {
        let mut renamed = members.clone();
        renamed.members.iter_mut().for_each(|member| member.path = self.of_member(member).into());
        renamed
    }
}
