//! `cenote pool attach`, `detach`, `replace` and `resilver`, and how members are shown.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use cenote_store::{Error, Layout, MemberState, MemberStatus, Members, Pool, ResilverReport, format_size};
use clap::Subcommand;
use serde_json::json;

use crate::context::Context;
use crate::discovery::quoted;
use crate::failure::{About, Exit, Result};
use crate::progress::Job;
use crate::text::{self, escape};
use crate::{registry, signals};

#[derive(Subcommand)]
pub enum Command {
    /// Add a copy of a member, so that a single file becomes a mirror
    Attach {
        /// Overwrite a file that is not empty
        #[arg(short)]
        force: bool,
        name: String,
        /// A member of the pool
        old: PathBuf,
        /// The file or block device to add
        new: PathBuf,
    },
    /// Take a member out of a mirror, or call off a replacement
    Detach {
        name: String,
        /// The member's path or, if it is missing, its last path or its guid
        file: PathBuf,
    },
    /// Copy a member's data to a new one, and then detach it
    Replace {
        /// Overwrite a file that is not empty
        #[arg(short)]
        force: bool,
        name: String,
        /// The member's path or, if it is missing, its last path or its guid
        old: PathBuf,
        /// The file or block device to take its place [default: OLD]
        new: Option<PathBuf>,
    },
    /// Bring stale members up to date, and finish an interrupted attach or replace
    Resilver { name: String },
    /// Set the error counts of a pool's members back to zero, and forget its lost writes
    Clear { name: String },
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Attach { force, name, old, new } => {
                change(context, &name, |pool| pool.attach(old, &new, force)).about("attach", new.display())
            }
            Self::Replace { force, name, old, new } => {
                let new = new.as_ref().unwrap_or(&old);
                change(context, &name, |pool| pool.replace(&old, new, force)).about("replace", old.display())
            }
            Self::Detach { name, file } => {
                change(context, &name, |pool| pool.detach(&file)).about("detach", file.display())
            }
            Self::Resilver { name } => change(context, &name, |_| Ok(())).about("resilver", &name),
            Self::Clear { name } => context.pool_named(&name)?.clear_errors().about("clear", &name),
        }
    }
}

/// Changes the membership, and fills whichever members need it.
fn change(context: &Context, name: &str, change: impl FnOnce(&Pool) -> cenote_store::Result<()>) -> Result {
    // Taken, so that a resilver that fails is not tried again as the command ends.
    let pool = context.take_pool(name)?;
    let is_imported = is_imported(&pool)?;
    change(&pool)?;
    if is_imported {
        record(&pool)?;
    }
    Ok(resilver(context, &pool, true)?.iter().try_for_each(|summary| writeln!(io::stdout(), "{summary}"))?)
}

/// Whether the registry's pool of that name is this one, and not a copy or a namesake.
fn is_imported(pool: &Pool) -> Result<bool> {
    let (recorded, members) = (registry::find(pool.name().as_str())?, pool.members()?.members);
    let mut here = members.iter().filter(|member| member.state != MemberState::Missing);
    Ok(here.any(|member| recorded.iter().any(|file| registry::is_same(file, &member.path))))
}

/// Records where a pool's members are, and where the missing ones were.
pub fn record(pool: &Pool) -> Result {
    let members = pool.members()?.members;
    let (gone, here): (Vec<_>, Vec<_>) =
        members.iter().partition(|member| member.state == MemberState::Missing);
    let paths =
        |members: Vec<&MemberStatus>| members.iter().map(|member| member.path.clone()).collect::<Vec<_>>();
    // The last path of a missing member may lead to the original of a pool that was copied.
    let mut gone = paths(gone);
    let recorded = registry::find(pool.name().as_str())?;
    gone.retain(|path| {
        path.is_absolute() && (!path.exists() || recorded.iter().any(|it| registry::is_same(it, path)))
    });
    registry::add(pool.name().as_str(), &paths(here), &gone)
}

/// Resilvers, with progress. Returns a line that sums it up, if there was anything to do.
/// If another command is at it, that one is left to it, unless this one `waits`.
fn resilver(context: &Context, pool: &Pool, waits: bool) -> Result<Option<String>> {
    let (job, start) = (Job::with_grace(context, "resilvering", Duration::from_secs(5))?, Instant::now());
    let is_imported = is_imported(pool)?;
    let ResilverReport { resilvered, copied_bytes, lost_blocks, replaced, .. } = loop {
        match pool.resilver(job.progress()) {
            Err(Error::Resilvering) if signals::is_interrupted() => return Err(Error::Interrupted.into()),
            Err(Error::Resilvering) if waits => thread::sleep(Duration::from_millis(200)),
            Err(Error::Resilvering) => return Ok(None),
            report => break report?,
        }
    };
    drop(job);
    if is_imported && !replaced.is_empty() {
        record(pool)?;
    }
    if lost_blocks > 0 {
        context.raise(Exit::Damage);
        text::say(format_args!(
            "{lost_blocks} blocks are damaged beyond repair, so no member was detached; 'cenote pool scrub {}' names the files",
            pool.name()
        ));
    }
    let (size, seconds) = (format_size(copied_bytes), start.elapsed().as_secs_f64());
    let summary = format!("{}: resilvered {size} to {} in {seconds:.1} s", pool.name(), quoted(&resilvered));
    Ok((!resilvered.is_empty()).then(|| escape(&summary).into()))
}

/// Ends a command, by bringing members up to date that have come back to a pool which it has changed.
pub fn finish(context: &Context) {
    let changed = context.open_pools().into_iter().filter(|pool| pool.has_committed() && pool.is_redundant());
    changed.take_while(|_| !context.is_stopping()).for_each(|pool| catch_up(context, &pool));
}

/// Brings members that have come back up to date, beside a command's own work, which has succeeded either way.
pub fn catch_up(context: &Context, pool: &Pool) {
    let Ok(members) = pool.members() else { return };
    for member in members.in_state(MemberState::Failed) {
        let (path, name) = (member.path.display(), pool.name());
        text::warn(format_args!("writing to '{path}' has failed, and '{name}' goes on without it"));
    }
    let is_due = |member: &MemberStatus| match member.state {
        MemberState::Online => member.replaces.is_some(),
        state => state == MemberState::Stale,
    };
    if members.members.iter().any(is_due) {
        match resilver(context, pool, false).about("resilver", pool.name()) {
            Ok(summary) => summary.filter(|_| !context.quiet).into_iter().for_each(text::say),
            Err(failure) if failure.exit() == Exit::Interrupted => {}
            Err(failure) => text::warn(failure),
        }
    }
}

fn word(state: MemberState) -> &'static str {
    match state {
        MemberState::Online => "ONLINE",
        MemberState::Stale => "STALE",
        MemberState::Missing => "UNAVAIL",
        _ => "FAULTED",
    }
}

/// The state of a pool, as far as its members decide it.
pub fn state(members: &Members) -> &'static str {
    match members.spare {
        None => "FAULTED",
        Some(_) if members.is_degraded() => "DEGRADED",
        Some(_) => "ONLINE",
    }
}

/// What is wrong with the members, each with what to do about it. No scrub is advised if the pool `is_just_scrubbed`.
pub fn troubles(name: &str, members: &Members, is_just_scrubbed: bool) -> Vec<(String, String)> {
    let replace = |path: &Path| format!("run 'cenote pool replace {name} {} NEW'", path.display());
    let trouble = |member: &MemberStatus| {
        let (path, is_faulted) = (&member.path, members.spare.is_none());
        let (what, remedy) = match member.state {
            MemberState::Online if member.errors.is_zero() => return None,
            MemberState::Online if Pool::is_link(path) => (
                "has had errors in its bucket",
                format!("Run 'cenote pool scrub {name}', and then 'cenote pool clear {name}'."),
            ),
            MemberState::Online if is_just_scrubbed => (
                "has had errors",
                format!("Run 'cenote pool clear {name}' or, if they go on, {}.", replace(path)),
            ),
            MemberState::Online => (
                "has had errors",
                format!(
                    "Run 'cenote pool scrub {name}'. Then 'cenote pool clear {name}' or, if they go on, {}.",
                    replace(path)
                ),
            ),
            MemberState::Missing if is_faulted => {
                ("is missing", "Put it back, or import it where it is.".into())
            }
            MemberState::Missing => {
                ("is missing", format!("Put it back, import it where it is, or {}.", replace(path)))
            }
            _ if is_faulted => ("is stale", "It cannot stand in for the members that are missing.".into()),
            _ => (
                "is stale",
                format!("Run 'cenote pool resilver {name}' or, if that fails, {}.", replace(path)),
            ),
        };
        Some((format!("'{}' {what}", path.display()), remedy))
    };
    members.members.iter().filter_map(trouble).collect()
}

/// Prints the layout, and a row for each member.
pub fn print(out: &mut impl Write, members: &Members, shows_guids: bool) -> io::Result<()> {
    match members.spare.filter(|_| members.layout != Layout::Single) {
        None => writeln!(out, "layout: {}", members.layout)?,
        Some(0) => writeln!(out, "layout: {}, and no member can be lost", members.layout)?,
        Some(1) => writeln!(out, "layout: {}, and any one member can be lost", members.layout)?,
        Some(spare) => writeln!(out, "layout: {}, and any {spare} members can be lost", members.layout)?,
    }
    let paths: Vec<String> =
        members.members.iter().map(|member| escape(&member.path.to_string_lossy()).into()).collect();
    let width = paths.iter().map(|path| path.chars().count()).fold("MEMBER".len(), usize::max);
    let guid = if shows_guids { "  GUID" } else { "" };
    writeln!(out, "config: {:width$}  STATE    READ WRITE CKSUM{guid}", "MEMBER")?;
    for (MemberStatus { state, errors, guid, replaces, .. }, path) in members.members.iter().zip(paths) {
        let (state, guid) = (word(*state), if shows_guids { format!("  {guid}") } else { String::new() });
        let (read, write, checksum) = (errors.read, errors.write, errors.checksum);
        let role = if replaces.is_some() { "  (replacing the one above)" } else { "" };
        writeln!(out, "        {path:width$}  {state:7} {read:5} {write:5} {checksum:5}{guid}{role}")?;
    }
    Ok(())
}

pub fn to_json(members: &Members) -> serde_json::Value {
    let objects =
        members.members.iter().map(|MemberStatus { path, guid, state, errors, replaces, .. }| {
            json!({
                "path": path.to_string_lossy(), "guid": guid, "state": word(*state), "replaces": replaces,
                "read_errors": errors.read, "write_errors": errors.write, "checksum_errors": errors.checksum,
            })
        });
    objects.collect()
}
