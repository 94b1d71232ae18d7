//! `cenote pool scrub` and `check`: verifying a pool.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use cenote_store::{Pool, ScrubOptions, ScrubReport, format_size};
use clap::Args;

use super::health::{REMEDY, damage_lines, unlisted};
use super::members;
use crate::context::Context;
use crate::dialect;
use crate::failure::{About, Exit, Failure, Result};
use crate::progress::Job;
use crate::scans::Scan;
use crate::text::{self, escape};

#[derive(Args)]
pub struct Scrub {
    /// Also verify authentication tags and compression; takes every dataset's key
    #[arg(long)]
    decrypt: bool,
    /// Return when the scrub has ended, as it always does; for scripts written for zpool
    #[arg(short = 'w')]
    _waits: bool,
    /// Scrub every pool
    #[arg(short, conflicts_with = "names")]
    all: bool,
    #[arg(required_unless_present = "all", value_name = "NAME")]
    names: Vec<String>,
}

impl Scrub {
    pub fn run(&self, context: &Context) -> Result {
        let names = if self.all { &context.pool_names()? } else { &self.names };
        context.for_each("scrub", names, |name| self.scrub(context, &*context.pool_named(name)?));
        Ok(())
    }

    fn scrub(&self, context: &Context, pool: &Pool) -> Result {
        members::catch_up(context, pool);
        let failures = if self.decrypt { unlock_all(context, pool)? } else { Vec::new() };
        failures.into_iter().for_each(|failure| context.report(failure));
        let (job, start) = (Job::with_grace(context, "scrubbing", Duration::from_secs(5))?, Instant::now());
        let mut options = ScrubOptions::default();
        options.decrypt = self.decrypt;
        let scan = members::is_imported(pool)?.then(|| Scan::starting(false));
        scan.inspect(|scan| scan.note(pool));
        let report = pool.scrub(&options, job.progress())?;
        drop(job);
        if report.unsaved.is_none() {
            let errors = pool.health().ok().and_then(|it| it.last_scrub).map_or(0, |it| it.damaged_blocks);
            scan.inspect(|scan| scan.ended(report.repaired_bytes, errors).note(pool));
            // OpenZFS leaves the outcome to `zpool status`. That cannot show a damaged log.
            if dialect::is_zfs() && report.damaged_logs.is_empty() && report.locked.is_empty() {
                return Ok(());
            }
        }
        writeln!(
            io::stdout(),
            "{}: scanned {} in {:.1} s, repaired {}{}",
            pool.name(),
            format_size(report.scanned_bytes),
            start.elapsed().as_secs_f64(),
            format_size(report.repaired_bytes),
            if report.has_damage() { "" } else { ", no errors" },
        )?;
        report_findings(context, pool, report);
        Ok(())
    }
}

/// Unlocks every encryption root that it can, and says why not for the others.
fn unlock_all(context: &Context, pool: &Pool) -> Result<Vec<Failure>> {
    let mut roots = crate::commands::keys::roots_within(pool, pool.name())?;
    // Lost key slots are for the scrub to report.
    roots.retain(|root| pool.key_request(root).is_ok());
    let unlock = |root| match context.keys.unlock_unasked(pool, root) {
        true => None,
        false => context.keys.unlock(pool, root).about("unlock", root).err(),
    };
    Ok(roots.iter().filter_map(unlock).collect())
}

fn report_findings(context: &Context, pool: &Pool, report: ScrubReport) {
    if report.has_damage() {
        context.raise(if dialect::is_zfs() { Exit::Failure } else { Exit::Damage });
    }
    for loss in report.damaged.iter().flat_map(|damaged| damage_lines(context, pool, damaged)) {
        text::say(format_args!("damaged beyond repair: {loss}"));
    }
    unlisted(report.unlisted_blocks).into_iter().for_each(text::say);
    if report.damaged.iter().any(|damaged| damaged.dataset.is_some()) {
        text::say(REMEDY);
    }
    for name in &report.damaged_logs {
        text::say(format_args!(
            "damaged beyond repair: the intent log of '{name}'; the writes before the damage are kept, \
             and the next mount or write drops the rest"
        ));
    }
    if report.unrepaired_bytes > 0 {
        let size = format_size(report.unrepaired_bytes);
        text::say(format_args!(
            "{size} in bad copies could be repaired if the pool's files were whole and writable"
        ));
    }
    for name in &report.locked {
        text::warn(format_args!("'{name}' is locked, so only its checksums were verified"));
    }
    if let Some(error) = report.unsaved {
        text::warn(format_args!("the outcome is not stored in the pool: {}", crate::advice::cause(&error)));
    }
}

pub fn check(context: &Context, pool: &Pool) -> Result {
    let report = pool.check()?;
    if report.is_clean() {
        return Ok(writeln!(io::stdout(), "{}: no problems found", pool.name())?);
    }
    context.raise(Exit::Damage);
    report.problems.iter().for_each(|problem| text::say(escape(&crate::advice::advised(problem))));
    for (name, error) in report.damage {
        context.report(Failure::from(error).about("check", name));
    }
    Ok(())
}
