//! `cenote pool status`.

use std::io::{self, Write};

use cenote_store::{Health, MemberState, MemberStatus, Members, Pool, PoolStatus, ScrubSummary, format_size};
use clap::Args;
use serde_json::json;

use super::bucket;
use super::each::for_each_pool_or_faulted;
use super::health::{
    damage_lines, files, is_just_scrubbed, loss_line, loss_trouble, lost_file, state, troubles,
};
use super::parts::{self, size};
use super::reports::{Naming, Schedule};
use crate::context::Context;
use crate::dialect;
use crate::failure::{Exit, Failure, Result};
use crate::text::{self, PROPERTY_DATE, escape, local_time};
use crate::zfs::pool_json::JsonOptions;
use crate::zfs::pool_status::Report;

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

/// A pool that could be opened, and what it says of itself.
struct Findings<'a> {
    pool: &'a Pool,
    status: PoolStatus,
    health: Health,
    members: Members,
}

impl<'a> Findings<'a> {
    fn of(pool: &'a Pool) -> Result<Self> {
        Ok(Self { pool, status: pool.status()?, health: pool.health()?, members: pool.members()? })
    }
}

/// The exit status of `pool status --check`.
fn verdict(Findings { pool, status, health, members }: &Findings<'_>) -> Exit {
    if !health.damaged.is_empty() || health.unlisted_blocks > 0 || loss_trouble(health).is_some() {
        Exit::Damage
    } else if state(pool, status, health) != "ONLINE" || !parts::troubles("", members, false).is_empty() {
        Exit::Failure
    } else {
        Exit::Success
    }
}

fn print_advice(out: &mut impl Write, name: &str, members: &Members, health: &Health) -> io::Result<()> {
    let mut troubles = parts::troubles(name, members, is_just_scrubbed(health)).into_iter();
    troubles.try_for_each(|(what, remedy)| {
        writeln!(out, "status: {}\naction: {}", escape(&what), escape(&remedy))
    })
}

fn member_advice(name: &str, members: &Members, health: &Health) -> serde_json::Value {
    let troubles = parts::troubles(name, members, is_just_scrubbed(health)).into_iter();
    troubles.map(|(what, remedy)| json!({ "status": what, "action": remedy })).collect()
}

fn faulted_object(name: &str, members: &Members) -> serde_json::Value {
    json!({
        "name": name, "state": parts::state(members), "layout": members.layout.to_string(),
        "groups": parts::groups_to_json(members),
        "members": parts::to_json(members), "status": member_advice(name, members, &Health::default()),
    })
}

impl Status {
    pub fn run(&self, context: &Context) -> Result {
        if self.json_flat_vdevs && !dialect::is_zfs() {
            return Err(Failure::new(Exit::Usage, "--json-flat-vdevs applies only to zpool"));
        }
        self.schedule.repeat(context, |names| self.report(context, names))
    }

    /// Prints the members that are asked for.
    fn print_members(&self, out: &mut impl Write, members: &Members) -> io::Result<()> {
        let is_shown = |it: &MemberStatus| {
            !self.only_unsound_members || it.state != MemberState::Online || !it.errors.is_zero()
        };
        parts::print(out, &self.naming.rename(members), self.verbose, is_shown)
    }

    fn report(&self, context: &Context, names: &[String]) -> Result {
        let (mut objects, mut separator) = (Vec::new(), "");
        let mut document = self.json_options.document(self.json, self.exact)?;
        for_each_pool_or_faulted(context, names, |name, pool| {
            if let (true, Ok(pool)) = (self.only_unhealthy, &pool)
                && state(pool, &pool.status()?, &pool.health()?) == "ONLINE"
                && parts::troubles(name, &pool.members()?, false).is_empty()
            {
                return Ok(());
            }
            if !self.json {
                write!(io::stdout(), "{}", std::mem::replace(&mut separator, "\n"))?;
            }
            let mut show_as_zfs = |open: Option<(&Pool, &PoolStatus, &Health)>, members: &Members| {
                let mut report = Report::new(context, name, open, members, self.naming)?;
                if self.only_unsound_members {
                    report.tree.drop_sound();
                }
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
            let found = Findings::of(pool)?;
            if found.status.truncated.is_some() && !dialect::is_zfs() {
                context.raise(Exit::Damage);
            }
            if self.check {
                context.raise(verdict(&found));
            }
            if dialect::is_zfs() {
                return show_as_zfs(Some((pool, &found.status, &found.health)), &found.members);
            } else if self.json {
                objects.push(self.object(context, &found));
                return Ok(());
            }
            Ok(self.print(context, &found)?)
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
        writeln!(out, "  pool: {name}\n state: {}", parts::state(members))?;
        print_advice(&mut out, name, members, &Health::default())?;
        self.print_members(&mut out, members)
    }

    fn object(
        &self,
        context: &Context,
        Findings { pool, status, health, members }: &Findings<'_>,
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
            "guid_string": status.guid.to_string(), "groups": parts::groups_to_json(members),
            "size": size(status, members), "allocated": status.allocated, "free": status.free,
            "layout": members.layout.to_string(), "members": parts::to_json(members),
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
        Findings { pool, status, health, members }: &Findings<'_>,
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
