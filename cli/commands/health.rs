//! `cenote pool status`: whether a pool is sound, and what is damaged if not.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime};

use cenote_store::{
    Activity, Damaged, DatasetName, Health, Loss, MemberState, MemberStatus, Members, Placement, Pool,
    PoolStatus, ScrubSummary, format_size,
};
use clap::Args;
use serde_json::json;

use super::bucket;
use super::each_pool::for_each_pool_or_faulted;
use super::pool_parts::{self, size};
use super::pool_reports::{Naming, Schedule};
use crate::context::Context;
use crate::dialect;
use crate::failure::{Exit, Failure, Result};
use crate::scans::{Outcome, Scan};
use crate::text::{self, PROPERTY_DATE, escape, escape_bytes, local_time};
use crate::zfs::pool_json::JsonOptions;
use crate::zfs::pool_status::{LastScan, Report};
use crate::zfs::pool_vdevs::{self, Vdev};

pub const REMEDY: &str = "Restore or remove the damaged files, and destroy the snapshots that have them.";
/// For this long after a scrub, `pool status` does not advise another for a member's errors.
const RECENT_SCRUB: Duration = Duration::from_secs(24 * 60 * 60);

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
    #[command(flatten)]
    json_options: JsonOptions,
    /// With -j, list all vdevs side by side, and none within another
    #[arg(long, requires = "json", hide = !dialect::is_zfs())]
    json_flat_vdevs: bool,
    /// Show only the members that are not online or have had errors
    #[arg(short = 'e')]
    only_unsound_members: bool,
    /// Print exact counts of errors, which zpool otherwise abbreviates
    #[arg(short = 'p')]
    exact: bool,
    #[command(flatten)]
    naming: Naming,
    #[command(flatten)]
    schedule: Schedule,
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
    match pool.members().map(|members| pool_parts::state(&members)) {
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
pub fn damage_lines(context: &Context, pool: &Pool, damaged: &Damaged) -> Vec<String> {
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

pub fn unlisted(blocks: u64) -> Option<String> {
    (blocks > 0)
        .then(|| format!("{blocks} more damaged blocks are not listed; scrub again once these are gone"))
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
    } else if state(pool, status, health) != "ONLINE" || !pool_parts::troubles("", members, false).is_empty()
    {
        Exit::Failure
    } else {
        Exit::Success
    }
}

fn print_advice(out: &mut impl Write, name: &str, members: &Members, health: &Health) -> io::Result<()> {
    let mut troubles = pool_parts::troubles(name, members, is_just_scrubbed(health)).into_iter();
    troubles.try_for_each(|(what, remedy)| {
        writeln!(out, "status: {}\naction: {}", escape(&what), escape(&remedy))
    })
}

fn member_advice(name: &str, members: &Members, health: &Health) -> serde_json::Value {
    let troubles = pool_parts::troubles(name, members, is_just_scrubbed(health)).into_iter();
    troubles.map(|(what, remedy)| json!({ "status": what, "action": remedy })).collect()
}

fn faulted_object(name: &str, members: &Members) -> serde_json::Value {
    json!({
        "name": name, "state": pool_parts::state(members), "layout": members.layout.to_string(),
        "groups": pool_parts::groups_to_json(members),
        "members": pool_parts::to_json(members), "status": member_advice(name, members, &Health::default()),
    })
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

impl Status {
    pub fn run(&self, context: &Context) -> Result {
        if self.json_flat_vdevs && !dialect::is_zfs() {
            return Err(Failure::new(Exit::Usage, "--json-flat-vdevs applies only to zpool"));
        }
        self.schedule.repeat(context, |names| self.report(context, names))
    }

    /// What `zpool status` says of a pool, which is `open` unless it lacks the members for that.
    fn zfs_report<'a>(
        &self,
        context: &Context,
        name: &str,
        open: Option<(&Pool, &PoolStatus, &Health)>,
        members: &'a Members,
    ) -> Result<Report<'a>> {
        let state =
            open.map_or(pool_parts::state(members), |(pool, status, health)| state(pool, status, health));
        let mut report = Report {
            tree: Vdev::root(name, pool_vdevs::state(state), members, self.naming),
            troubles: pool_parts::troubles(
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
        if self.only_unsound_members {
            report.tree.drop_sound();
        }
        Ok(report)
    }

    /// Prints the members that are asked for.
    fn print_members(&self, out: &mut impl Write, members: &Members) -> io::Result<()> {
        let is_shown = |it: &MemberStatus| {
            !self.only_unsound_members || it.state != MemberState::Online || !it.errors.is_zero()
        };
        pool_parts::print(out, &self.naming.rename(members), self.verbose, is_shown)
    }

    fn report(&self, context: &Context, names: &[String]) -> Result {
        let (mut objects, mut separator) = (Vec::new(), "");
        let mut document = self.json_options.document(self.json, self.exact)?;
        for_each_pool_or_faulted(context, names, |name, pool| {
            if let (true, Ok(pool)) = (self.only_unhealthy, &pool)
                && state(pool, &pool.status()?, &pool.health()?) == "ONLINE"
                && pool_parts::troubles(name, &pool.members()?, false).is_empty()
            {
                return Ok(());
            }
            if !self.json {
                write!(io::stdout(), "{}", std::mem::replace(&mut separator, "\n"))?;
            }
            let mut show_as_zfs = |open: Option<(&Pool, &PoolStatus, &Health)>, members: &Members| {
                let report = self.zfs_report(context, name, open, members)?;
                let Some(document) = &mut document else {
                    return Ok(report.print(self.verbose, self.exact)?);
                };
                let status = open.map(|(_, status, _)| status);
                document.add_status(&report, (status, members), self.verbose, self.json_flat_vdevs);
                Ok(())
            };
            let pool = match pool {
                Ok(pool) => pool,
                Err(members) if dialect::is_zfs() => {
                    context.raise(if self.check { Exit::Failure } else { Exit::Success });
                    return show_as_zfs(None, members);
                }
                Err(members) if self.json => {
                    objects.push(faulted_object(name, members));
                    return Ok(());
                }
                Err(members) => return Ok(self.print_faulted(name, members)?),
            };
            let (status, health, members) = (pool.status()?, pool.health()?, pool.members()?);
            if status.truncated.is_some() && !dialect::is_zfs() {
                context.raise(Exit::Damage);
            }
            if self.check {
                context.raise(verdict(pool, &status, &health, &members));
            }
            if dialect::is_zfs() {
                return show_as_zfs(Some((pool, &status, &health)), &members);
            } else if self.json {
                objects.push(self.object(context, pool, &status, &health, &members));
                return Ok(());
            }
            Ok(self.print(context, pool, &status, &health, &members)?)
        })?;
        if let Some(document) = document {
            document.print("status")?;
        } else if self.json {
            writeln!(io::stdout(), "{:#}", json!(objects))?;
        } else if dialect::is_zfs() && names.is_empty() && context.pool_names()?.is_empty() {
            text::say("no pools available");
        } else if self.only_unhealthy && separator.is_empty() && context.exit() == Exit::Success {
            if names.is_empty() {
                writeln!(io::stdout(), "all pools are healthy")?;
            }
            names.iter().try_for_each(|name| writeln!(io::stdout(), "pool '{name}' is healthy"))?;
        }
        Ok(())
    }

    fn print_faulted(&self, name: &str, members: &Members) -> io::Result<()> {
        let mut out = io::stdout().lock();
        writeln!(out, "  pool: {name}\n state: {}", pool_parts::state(members))?;
        print_advice(&mut out, name, members, &Health::default())?;
        self.print_members(&mut out, members)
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
            "guid_string": status.guid.to_string(), "groups": pool_parts::groups_to_json(members),
            "size": size(status, members), "allocated": status.allocated, "free": status.free,
            "layout": members.layout.to_string(), "members": pool_parts::to_json(members),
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
        self.print_members(&mut out, members)?;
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
