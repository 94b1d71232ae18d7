//! `cenote pool attach`, `detach`, `replace`, `offline`, `online` and `resilver`, and how members are shown.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use cenote_store::{
    Error, GroupStatus, Layout, MemberState, MemberStatus, Members, Pool, PoolStatus, ResilverReport,
    format_size,
};
use clap::Subcommand;
use serde_json::json;

use crate::context::Context;
use crate::discovery::quoted;
use crate::failure::{About, Exit, Result};
use crate::progress::Job;
use crate::table::Style;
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
    /// Stop using members, so that their disks can be taken away
    Offline {
        name: String,
        /// A member's path or guid
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Take members back, and give them what has changed since they left
    Online {
        name: String,
        /// A member's guid, or its path, which may be a new one
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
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
                change(context, &name, |pool| Ok(pool.attach(old, &new, force)?))
                    .about("attach", new.display())
            }
            Self::Replace { force, name, old, new } => {
                let new = new.as_ref().unwrap_or(&old);
                change(context, &name, |pool| Ok(pool.replace(&old, new, force)?))
                    .about("replace", old.display())
            }
            Self::Detach { name, file } => {
                change(context, &name, |pool| Ok(pool.detach(&file)?)).about("detach", file.display())
            }
            Self::Offline { name, files } => change(context, &name, |pool| {
                files
                    .iter()
                    .for_each(|file| _ = context.check(pool.offline(file).about("offline", file.display())));
                Ok(())
            })
            .about("offline", files[0].display()),
            Self::Online { name, files } => change(context, &name, |pool| {
                files
                    .iter()
                    .for_each(|file| _ = context.check(pool.online(file).about("online", file.display())));
                Ok(())
            })
            .about("online", files[0].display()),
            Self::Resilver { name } => change(context, &name, |_| Ok(())).about("resilver", &name),
            Self::Clear { name } => context.pool_named(&name)?.clear_errors().about("clear", &name),
        }
    }
}

/// Changes the membership, and fills whichever members need it.
pub fn change(context: &Context, name: &str, change: impl FnOnce(&Pool) -> Result) -> Result {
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
    let mut here = members.iter().filter(|member| member.is_open());
    Ok(here.any(|member| recorded.iter().any(|file| registry::is_same(file, &member.path))))
}

/// Records where a pool's members are, and where the missing ones were.
pub fn record(pool: &Pool) -> Result {
    let members = pool.members()?.members;
    let (gone, here): (Vec<_>, Vec<_>) = members.iter().partition(|member| !member.is_open());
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

pub fn word(state: MemberState) -> &'static str {
    match state {
        MemberState::Online => "ONLINE",
        MemberState::Stale => "STALE",
        MemberState::Missing => "UNAVAIL",
        MemberState::Offline => "OFFLINE",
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

/// A pool's `size` property: what its files hold at their cap, copies and parity aside, or without a cap what it has room for.
pub fn size(status: &PoolStatus, members: &Members) -> u64 {
    status.cap.map_or(status.size, |cap| cap.saturating_mul(members.data_members.into()))
}

/// The state of one group.
pub fn group_state(members: &Members, number: usize) -> &'static str {
    let is_whole =
        members.members.iter().all(|member| member.group != number || member.state == MemberState::Online);
    match members.groups[number].spare {
        None => "FAULTED",
        Some(_) if is_whole => "ONLINE",
        Some(_) => "DEGRADED",
    }
}

/// What a row of a listing is about.
pub enum Part<'a> {
    Pool,
    Group(usize),
    Member(&'a MemberStatus),
}

impl Part<'_> {
    pub fn has(&self, member: &MemberStatus) -> bool {
        match self {
            Self::Pool => true,
            Self::Group(number) => member.group == *number,
            Self::Member(own) => own.guid == member.guid,
        }
    }
}

/// A pool, and then each group with its members. The names are indented unless they are for a script.
pub fn parts<'a>(name: &str, members: &'a Members, style: Style) -> Vec<(String, Part<'a>)> {
    let indent = if style.scripted || style.json { "" } else { "  " };
    let mut parts = vec![(name.to_owned(), Part::Pool)];
    for (number, group) in members.groups.iter().enumerate() {
        parts.push((format!("{indent}{}", group.name), Part::Group(number)));
        let own = members.members.iter().filter(|member| member.group == number);
        parts.extend(
            own.map(|member| (format!("{indent}{indent}{}", member.path.display()), Part::Member(member))),
        );
    }
    parts
}

/// What is wrong with the members, each with what to do about it. No scrub is advised if the pool `is_just_scrubbed`.
pub fn troubles(name: &str, members: &Members, is_just_scrubbed: bool) -> Vec<(String, String)> {
    let replace = |path: &Path| format!("run 'cenote pool replace {name} {} NEW'", path.display());
    let trouble = |member: &MemberStatus| {
        let (path, is_faulted) = (&member.path, members.groups[member.group].spare.is_none());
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
            MemberState::Offline if !is_faulted => (
                "is offline",
                format!("Once it is back, run 'cenote pool online {name} {}'.", path.display()),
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
    let lost = members.groups.iter().filter(|group| members.groups.len() > 1 && group.spare.is_none());
    let lost = lost.map(|group| {
        (
            format!("the group {} is lost", group.name),
            "The pool cannot be used until enough of its members are back.".into(),
        )
    });
    lost.chain(members.members.iter().filter_map(trouble)).collect()
}

fn describe_layout(name: &dyn std::fmt::Display, group: &GroupStatus) -> String {
    match group.spare.filter(|_| group.layout != Layout::Single) {
        None => name.to_string(),
        Some(0) => format!("{name}, and no member can be lost"),
        Some(1) => format!("{name}, and any one member can be lost"),
        Some(spare) => format!("{name}, and any {spare} members can be lost"),
    }
}

/// Prints the layout, and a row for each member. With several groups, each has a line and a row too.
pub fn print(out: &mut impl Write, members: &Members, shows_guids: bool) -> io::Result<()> {
    let mut rows = Vec::new();
    if let [group] = &members.groups[..] {
        writeln!(out, "layout: {}", describe_layout(&group.layout, group))?;
        rows.extend(
            members.members.iter().map(|member| (member.path.display().to_string(), Part::Member(member))),
        );
    } else {
        members
            .groups
            .iter()
            .try_for_each(|group| writeln!(out, "layout: {}", describe_layout(&group.name, group)))?;
        let beneath_pool = parts("", members, Style::default()).into_iter().skip(1);
        rows.extend(beneath_pool.map(|(name, part)| (name[2..].to_owned(), part)));
    }
    let width = rows.iter().map(|(name, _)| escape(name).chars().count()).fold("MEMBER".len(), usize::max);
    let guid = if shows_guids { "  GUID" } else { "" };
    writeln!(out, "config: {:width$}  STATE    READ WRITE CKSUM{guid}", "MEMBER")?;
    for (name, part) in &rows {
        let name = escape(name);
        match part {
            Part::Member(MemberStatus { state, errors, guid, replaces, .. }) => {
                let (state, guid) =
                    (word(*state), if shows_guids { format!("  {guid}") } else { String::new() });
                let (read, write, checksum) = (errors.read, errors.write, errors.checksum);
                let role = if replaces.is_some() { "  (replacing the one above)" } else { "" };
                writeln!(
                    out,
                    "        {name:width$}  {state:7} {read:5} {write:5} {checksum:5}{guid}{role}"
                )?;
            }
            Part::Group(number) => writeln!(out, "        {name:width$}  {}", group_state(members, *number))?,
            Part::Pool => {}
        }
    }
    Ok(())
}

pub fn to_json(members: &Members) -> serde_json::Value {
    let objects = members.members.iter().map(|MemberStatus { path, guid, state, errors, replaces, group, .. }| {
                json!({
                    "path": path.to_string_lossy(), "guid": guid, "guid_string": guid.to_string(), "state": word(*state),
                    "group": members.groups[*group].name,
                    "replaces": replaces, "replaces_string": replaces.map(|guid| guid.to_string()),
                    "read_errors": errors.read, "write_errors": errors.write, "checksum_errors": errors.checksum,
                })
});
    objects.collect()
}

pub fn groups_to_json(members: &Members) -> serde_json::Value {
    let objects = members.groups.iter().enumerate().map(|(number, group)| {
        json!({
            "name": group.name, "layout": group.layout.to_string(), "state": group_state(members, number),
            "can_lose": group.spare, "allocated": group.allocated, "free": group.free,
        })
    });
    objects.collect()
}
