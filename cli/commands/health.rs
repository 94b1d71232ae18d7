//! `cenote pool scrub`, `check` and `status`: whether a pool is sound, and what is damaged if not.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant, SystemTime};

use cenote_store::{
    Damaged, DatasetName, Health, Loss, Members, Pool, PoolStatus, ScrubOptions, ScrubReport, ScrubSummary,
    format_size,
};
use clap::Args;
use serde_json::json;

use super::each_pool::for_each_pool_or_faulted;
use super::members::size;
use super::{bucket, members};
use crate::context::Context;
use crate::failure::{About, Exit, Failure, Result};
use crate::progress::Job;
use crate::text::{self, PROPERTY_DATE, escape, escape_bytes, local_time};

const REMEDY: &str = "Restore or remove the damaged files, and destroy the snapshots that have them.";
/// For this long after a scrub, `pool status` does not advise another for a member's errors.
const RECENT_SCRUB: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Args)]
pub struct Scrub {
    /// Also verify authentication tags and compression; takes every dataset's key
    #[arg(long)]
    decrypt: bool,
    /// Return when the scrub has ended, as it always does; for scripts written for zpool
    #[arg(short = 'w')]
    _waits: bool,
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

#[derive(Args)]
pub struct Status {
    /// List what is damaged; by file, where the key is in --key-file or a keylocation file
    #[arg(short)]
    verbose: bool,
    /// Show only pools that are not healthy
    #[arg(short = 'x')]
    only_unhealthy: bool,
    /// Exit with 1 if a member is not online or has had errors, and with 4 if data is damaged or writes were lost
    #[arg(long)]
    check: bool,
    /// Print a JSON array with an object for each pool
    #[arg(short, long)]
    json: bool,
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

fn bucket_trouble(pool: &Pool) -> Option<(String, &'static str)> {
    bucket::trouble(&pool.bucket_status().ok()??)
}

/// A pool's `health` property.
pub fn state(pool: &Pool, status: &PoolStatus, health: &Health) -> &'static str {
    let is_damaged = !health.damaged.is_empty()
        || health.unlisted_blocks > 0
        || !health.losses.is_empty()
        || health.has_unlisted_losses
        || bucket_trouble(pool).is_some();
    match pool.members().map(|members| members::state(&members)) {
        Ok(state) if !is_damaged && status.truncated.is_none() && pool.warning().is_none() => state,
        _ => "DEGRADED",
    }
}

/// The damaged files of a dataset, if its key is at hand.
fn files(context: &Context, pool: &Pool, damaged: &Damaged) -> Option<Vec<String>> {
    context.keys.unlock_unasked(pool, damaged.dataset.as_ref()?.dataset());
    let paths = pool.damaged_files(damaged).ok().filter(|paths| !paths.is_empty())?;
    Some(paths.iter().map(|path| escape_bytes(path.as_os_str().as_bytes())).collect())
}

/// A line for each damaged file, or for the dataset where files cannot be named.
fn damage_lines(context: &Context, pool: &Pool, damaged: &Damaged) -> Vec<String> {
    let name = &damaged.name;
    if let Some(files) = files(context, pool, damaged) {
        return files.iter().map(|file| format!("{name}:{file}")).collect();
    }
    let inodes = damaged.inodes().into_iter().map(|inodes| match inodes.into_inner() {
        (first, last) if first == last => first.to_string(),
        (first, u64::MAX) => format!("{first} and up"),
        (first, last) => format!("{first} to {last}"),
    });
    match inodes.collect::<Vec<_>>().join(", ") {
        inodes if inodes.is_empty() => vec![name.clone()],
        inodes => vec![format!("{name} (inode {inodes})")],
    }
}

/// The path of a file that has lost writes, if its key is at hand.
fn lost_file(context: &Context, pool: &Pool, loss: &Loss) -> Option<String> {
    loss.inode?;
    context.keys.unlock_unasked(pool, &loss.dataset);
    Some(escape_bytes(pool.lost_file(loss).ok()??.as_os_str().as_bytes()))
}

fn loss_line(context: &Context, pool: &Pool, loss: &Loss) -> String {
    let Loss { dataset, inode, cause, .. } = loss;
    match (lost_file(context, pool, loss), inode) {
        (Some(file), _) => format!("{dataset}:{file}: {cause}"),
        (None, Some(inode)) => format!("{dataset} (inode {inode}): {cause}"),
        (None, None) => format!("{dataset} (unknown files): {cause}"),
    }
}

/// Warns of the lost writes of the datasets that `is_covered` picks, which a snapshot of them lacks.
pub fn warn_of_losses(pool: &Pool, is_covered: impl Fn(&DatasetName) -> bool) {
    let losses = pool.health().map(|health| health.losses).unwrap_or_default();
    let names: BTreeSet<_> =
        losses.iter().filter(|loss| is_covered(&loss.dataset)).map(|loss| loss.dataset.as_str()).collect();
    for name in names {
        text::warn(format_args!(
            "'{name}' has lost writes, which the snapshot lacks; 'cenote pool status {}' lists them",
            pool.name()
        ));
    }
}

fn is_just_scrubbed(health: &Health) -> bool {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
    health.last_scrub.as_ref().is_some_and(|scrub| now.abs_diff(scrub.finished) < RECENT_SCRUB.as_secs())
}

fn unlisted(blocks: u64) -> Option<String> {
    (blocks > 0)
        .then(|| format!("{blocks} more damaged blocks are not listed; scrub again once these are gone"))
}

impl Scrub {
    pub fn run(&self, context: &Context) -> Result {
        context.for_each("scrub", &self.names, |name| self.scrub(context, &*context.pool_named(name)?));
        Ok(())
    }

    fn scrub(&self, context: &Context, pool: &Pool) -> Result {
        members::catch_up(context, pool);
        let failures = if self.decrypt { unlock_all(context, pool)? } else { Vec::new() };
        failures.into_iter().for_each(|failure| context.report(failure));
        let (job, start) = (Job::with_grace(context, "scrubbing", Duration::from_secs(5))?, Instant::now());
        let mut options = ScrubOptions::default();
        options.decrypt = self.decrypt;
        let report = pool.scrub(&options, job.progress())?;
        drop(job);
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
    let mut roots = super::keys::roots_within(pool, pool.name())?;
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
        context.raise(Exit::Damage);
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
        text::warn(format_args!("the outcome is not stored in the pool: {error}"));
    }
}

pub fn check(context: &Context, pool: &Pool) -> Result {
    let report = pool.check()?;
    if report.is_clean() {
        return Ok(writeln!(io::stdout(), "{}: no problems found", pool.name())?);
    }
    context.raise(Exit::Damage);
    report.problems.iter().for_each(|problem| text::say(escape(problem)));
    for (name, error) in report.damage {
        context.report(Failure::from(error).about("check", name));
    }
    Ok(())
}

fn describe(scrub: &ScrubSummary) -> String {
    format!(
        "scanned {}{}, repaired {}, with {} errors on {}",
        format_size(scrub.scanned_bytes),
        if scrub.decrypted { " and decrypted it" } else { "" },
        format_size(scrub.repaired_bytes),
        scrub.damaged_blocks,
        local_time(scrub.finished, PROPERTY_DATE),
    )
}

/// What is wrong with a pool, each with what to do about it.
fn troubles(pool: &Pool, status: &PoolStatus, health: &Health) -> Vec<(String, &'static str)> {
    let mut troubles = Vec::from_iter(bucket_trouble(pool));
    let restore = "Put a whole copy of the file in its place, or copy the data out to a new pool.";
    troubles.extend(status.truncated.as_ref().map(|error| (error.to_string(), restore)));
    troubles.extend(
        pool.warning().map(|warning| (warning, "Run 'cenote pool scrub', and repeat the last change.")),
    );
    let (datasets, own): (Vec<_>, Vec<_>) =
        health.damaged.iter().partition(|damaged| damaged.dataset.is_some());
    troubles.extend(own.iter().map(|damaged| {
        let remedy = match damaged.name.as_str() {
            "<unfinished receive>" => "Discard it with 'cenote receive -A', and send the stream again.",
            _ => restore,
        };
        (format!("the pool's {} is damaged", damaged.name), remedy)
    }));
    if !datasets.is_empty() {
        let count = datasets.len();
        troubles.push((format!("datasets and snapshots with damaged data: {count} (listed by -v)"), REMEDY));
    }
    let remedy = match health.damaged.is_empty() {
        true => "Run 'cenote pool scrub'.",
        false => "Deal with the listed damage first.",
    };
    troubles.extend(unlisted(health.unlisted_blocks).map(|text| (text, remedy)));
    troubles
}

/// The same for lost writes.
fn loss_trouble(health: &Health) -> Option<(String, &'static str)> {
    let more = if health.has_unlisted_losses { ", and not all of them are listed" } else { "" };
    (!health.losses.is_empty() || health.has_unlisted_losses).then(|| {
        let remedy = "Check the files or write them again, and then run 'cenote pool clear'.";
        (format!("writes that had been accepted were lost{more}"), remedy)
    })
}

/// The exit status of `pool status --check`.
fn verdict(pool: &Pool, status: &PoolStatus, health: &Health, members: &Members) -> Exit {
    if !health.damaged.is_empty() || health.unlisted_blocks > 0 || loss_trouble(health).is_some() {
        Exit::Damage
    } else if state(pool, status, health) != "ONLINE" || !members::troubles("", members, false).is_empty() {
        Exit::Failure
    } else {
        Exit::Success
    }
}

fn print_advice(out: &mut impl Write, name: &str, members: &Members, health: &Health) -> io::Result<()> {
    let mut troubles = members::troubles(name, members, is_just_scrubbed(health)).into_iter();
    troubles.try_for_each(|(what, remedy)| {
        writeln!(out, "status: {}\naction: {}", escape(&what), escape(&remedy))
    })
}

fn member_advice(name: &str, members: &Members, health: &Health) -> serde_json::Value {
    let troubles = members::troubles(name, members, is_just_scrubbed(health)).into_iter();
    troubles.map(|(what, remedy)| json!({ "status": what, "action": remedy })).collect()
}

fn faulted_object(name: &str, members: &Members) -> serde_json::Value {
    json!({
        "name": name, "state": members::state(members), "layout": members.layout.to_string(),
        "groups": members::groups_to_json(members),
        "members": members::to_json(members), "status": member_advice(name, members, &Health::default()),
    })
}

impl Status {
    pub fn run(&self, context: &Context) -> Result {
        let (mut objects, mut separator) = (Vec::new(), "");
        for_each_pool_or_faulted(context, &self.names, |name, pool| {
            if let (true, Ok(pool)) = (self.only_unhealthy, &pool)
                && state(pool, &pool.status()?, &pool.health()?) == "ONLINE"
                && members::troubles(name, &pool.members()?, false).is_empty()
            {
                return Ok(());
            }
            if !self.json {
                write!(io::stdout(), "{}", std::mem::replace(&mut separator, "\n"))?;
            }
            let pool = match pool {
                Ok(pool) => pool,
                Err(members) if self.json => {
                    objects.push(faulted_object(name, members));
                    return Ok(());
                }
                Err(members) => return Ok(self.print_faulted(name, members)?),
            };
            let (status, health, members) = (pool.status()?, pool.health()?, pool.members()?);
            if status.truncated.is_some() {
                context.raise(Exit::Damage);
            }
            if self.check {
                context.raise(verdict(pool, &status, &health, &members));
            }
            if self.json {
                objects.push(self.object(context, pool, &status, &health, &members));
                return Ok(());
            }
            Ok(self.print(context, pool, &status, &health, &members)?)
        })?;
        if self.json {
            writeln!(io::stdout(), "{:#}", json!(objects))?;
        } else if self.only_unhealthy && separator.is_empty() && context.exit() == Exit::Success {
            if self.names.is_empty() {
                writeln!(io::stdout(), "all pools are healthy")?;
            }
            self.names.iter().try_for_each(|name| writeln!(io::stdout(), "pool '{name}' is healthy"))?;
        }
        Ok(())
    }

    fn print_faulted(&self, name: &str, members: &Members) -> io::Result<()> {
        let mut out = io::stdout().lock();
        writeln!(out, "  pool: {name}\n state: {}", members::state(members))?;
        print_advice(&mut out, name, members, &Health::default())?;
        members::print(&mut out, members, self.verbose)
    }

    fn object(
        &self,
        context: &Context,
        pool: &Pool,
        status: &PoolStatus,
        health: &Health,
        members: &Members,
    ) -> serde_json::Value {
        let troubles = troubles(pool, status, health).into_iter().chain(loss_trouble(health));
        let errors: Vec<_> = troubles.map(|(trouble, _)| trouble).collect();
        let losses = health.losses.iter().map(|loss| {
            json!({
                "name": loss.dataset.as_str(), "inode": loss.inode, "file": lost_file(context, pool, loss),
                "cause": loss.cause.to_string(),
            })
        });
        let scrub = health.last_scrub.as_ref().map(|scrub| {
            json!({
                "finished": scrub.finished, "scanned": scrub.scanned_bytes, "repaired": scrub.repaired_bytes,
                "errors": scrub.damaged_blocks, "decrypt": scrub.decrypted,
            })
        });
        let damaged = health.damaged.iter().map(|damaged| {
            json!({ "name": damaged.name, "files": self.verbose.then(|| files(context, pool, damaged)) })
        });
        let mut object = json!({
            "name": pool.name().as_str(), "state": state(pool, status, health), "guid": status.guid,
            "guid_string": status.guid.to_string(), "groups": members::groups_to_json(members),
            "size": size(status, members), "allocated": status.allocated, "free": status.free,
            "layout": members.layout.to_string(), "members": members::to_json(members),
            "status": member_advice(pool.name().as_str(), members, health),
            "errors": errors, "scrub": scrub, "damaged": damaged.collect::<Vec<_>>(),
            "losses": losses.collect::<Vec<_>>(),
        });
        if let Ok(Some(bucket)) = pool.bucket_status() {
            object["bucket"] = bucket::to_json(&bucket);
        }
        object
    }

    fn print(
        &self,
        context: &Context,
        pool: &Pool,
        status: &PoolStatus,
        health: &Health,
        members: &Members,
    ) -> io::Result<()> {
        let mut out = io::stdout().lock();
        writeln!(out, "  pool: {}", pool.name())?;
        writeln!(out, " state: {}", state(pool, status, health))?;
        print_advice(&mut out, pool.name().as_str(), members, health)?;
        if self.verbose {
            writeln!(out, "  guid: {}", status.guid)?;
        }
        writeln!(
            out,
            " space: {} allocated, {} free",
            format_size(status.allocated),
            format_size(status.free)
        )?;
        pool.bucket_status()?.iter().try_for_each(|status| bucket::print(&mut out, status))?;
        members::print(&mut out, members, self.verbose)?;
        writeln!(out, " scrub: {}", health.last_scrub.as_ref().map_or("never".into(), describe))?;
        let troubles = troubles(pool, status, health);
        let lost = loss_trouble(health);
        if troubles.is_empty() && lost.is_none() {
            writeln!(out, "errors: No known data errors")?;
        }
        for (trouble, remedy) in troubles {
            writeln!(out, "errors: {}\naction: {remedy}", escape(&trouble))?;
        }
        let listed = health.damaged.iter().filter(|_| self.verbose);
        listed
            .flat_map(|damaged| damage_lines(context, pool, damaged))
            .try_for_each(|line| writeln!(out, "        {line}"))?;
        if let Some((trouble, remedy)) = lost {
            writeln!(out, "errors: {trouble}\naction: {remedy}")?;
        }
        health.losses.iter().try_for_each(|loss| writeln!(out, "        {}", loss_line(context, pool, loss)))
    }
}
