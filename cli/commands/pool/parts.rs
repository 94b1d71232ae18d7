//! The parts of a pool, which are its groups and their members: their states, and how they are shown.

use std::io::{self, Write};
use std::path::Path;

use cenote_store::{GroupStatus, Layout, MemberState, MemberStatus, Members, Pool, PoolStatus};
use serde_json::json;

use crate::dialect;
use crate::table::Style;
use crate::text::escape;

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
#[derive(Clone, Copy)]
pub enum Part<'a> {
    Pool,
    Group(usize),
    Member(&'a MemberStatus),
}

impl Part<'_> {
    /// The bytes that are allocated and those that are free. A member has no such figures of its own.
    pub fn space(&self, members: &Members) -> Option<(u64, u64)> {
        let groups = match self {
            Self::Pool => &members.groups[..],
            Self::Group(number) => &members.groups[*number..=*number],
            Self::Member(_) => return None,
        };
        Some((groups.iter().map(|group| group.allocated).sum(), groups.iter().map(|group| group.free).sum()))
    }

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
    // To `zpool`, a group of one member is only that member.
    let lost = lost.filter(|group| !dialect::is_zfs() || group.layout != Layout::Single).map(|group| {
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

/// Prints the layout, and a row for each member that `is_shown`. With several groups, each has a line and a row too.
pub fn print(
    out: &mut impl Write,
    members: &Members,
    shows_guids: bool,
    is_shown: impl Fn(&MemberStatus) -> bool,
) -> io::Result<()> {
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
    rows.retain(|(_, part)| members.members.iter().any(|member| part.has(member) && is_shown(member)));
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
