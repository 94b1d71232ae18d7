//! A pool's groups and members as OpenZFS's tree of vdevs.
//!
//! The tree has no node for a group of one member, and has one for each replacement that is under way.

use std::io::{self, Write};
use std::path::PathBuf;

use cenote_store::{ErrorCounts, Layout, MemberState, MemberStatus, Members, format_size};

use crate::commands::pool::disks;
use crate::commands::pool::parts::{self, Part};
use crate::commands::pool::reports::Naming;
use crate::text::escape;

pub struct Vdev<'a> {
    pub name: String,
    /// Its `vdev_type`.
    pub kind: &'static str,
    pub state: &'static str,
    /// What its figures of space and I/O are those of. A replacement within a group has none.
    pub part: Option<Part<'a>>,
    /// Set for a leaf.
    pub member: Option<&'a MemberStatus>,
    /// Above the leaves, only the errors that no other member could make up for.
    pub errors: ErrorCounts,
    pub children: Vec<Self>,
}

/// OpenZFS's word for a state. A pool or group that lacks members is unavailable there, and not faulted.
pub fn state(own: &'static str) -> &'static str {
    if own == "FAULTED" { "UNAVAIL" } else { own }
}

/// The same for a member. OpenZFS has no word for one that is stale.
pub fn member_state(member: &MemberStatus) -> &'static str {
    if member.state == MemberState::Stale { "DEGRADED" } else { parts::word(member.state) }
}

/// A count as OpenZFS abbreviates it.
pub fn count(number: u64, exact: bool) -> String {
    if exact { number.to_string() } else { format_size(number).trim_end_matches('B').into() }
}

impl<'a> Vdev<'a> {
    fn leaf(member: &'a MemberStatus, naming: Naming) -> Self {
        let is_disk = disks::is_device_name(&member.path) || disks::is_block_device(&member.path);
        Self {
            name: naming.of_member(member),
            kind: if is_disk { "disk" } else { "file" },
            state: member_state(member),
            part: Some(Part::Member(member)),
            member: Some(member),
            errors: member.errors,
            children: Vec::new(),
        }
    }

    fn above(children: Vec<Self>, name: String, kind: &'static str, state: &'static str) -> Self {
        Self { name, kind, state, part: None, member: None, errors: ErrorCounts::default(), children }
    }

    fn group(members: &'a Members, number: usize, naming: Naming) -> Self {
        let group = &members.groups[number];
        let is_raidz = !matches!(group.layout, Layout::Single | Layout::Mirror);
        let lasting: Vec<_> =
            members.members.iter().filter(|it| it.group == number && it.replaces.is_none()).collect();
        let column = |(at, old): (usize, &&'a MemberStatus)| {
            let Some(new) = members.members.iter().find(|it| it.replaces == Some(old.guid)) else {
                return Self::leaf(old, naming);
            };
            let is_whole = old.state == MemberState::Online && new.state == MemberState::Online;
            let name = format!("replacing-{}", if lasting.len() == 1 { number } else { at });
            let pair = vec![Self::leaf(old, naming), Self::leaf(new, naming)];
            Self::above(pair, name, "replacing", if is_whole { "ONLINE" } else { "DEGRADED" })
        };
        let mut columns: Vec<_> = lasting.iter().enumerate().map(column).collect();
        let top = if columns.len() == 1 {
            columns.remove(0)
        } else {
            let kind = if is_raidz { "raidz" } else { "mirror" };
            Self::above(columns, group.name.clone(), kind, state(parts::group_state(members, number)))
        };
        Self { part: Some(Part::Group(number)), ..top }
    }

    /// The tree of a pool that is in `state`.
    pub fn root(name: &str, state: &'static str, members: &'a Members, naming: Naming) -> Self {
        let groups = (0..members.groups.len()).map(|number| Self::group(members, number, naming)).collect();
        Self { part: Some(Part::Pool), ..Self::above(groups, name.into(), "root", state) }
    }

    /// Counts `blocks` that are beyond repair against the pool, and against the groups in which more members
    /// have had errors than can be made up for. The pool does not record which group each block is in.
    pub fn count_damage(&mut self, members: &Members, blocks: u64) {
        self.errors.checksum = blocks;
        for (number, top) in self.children.iter_mut().enumerate().filter(|(_, top)| top.member.is_none()) {
            let own = members.members.iter().filter(|member| member.group == number);
            let counts: Vec<_> =
                own.map(|it| it.errors.read + it.errors.checksum).filter(|&it| it > 0).collect();
            if counts.len() > members.groups[number].spare.unwrap_or(0) as usize {
                top.errors.checksum = blocks.min(counts.iter().sum());
            }
        }
    }

    /// Itself and all beneath it, each with its depth.
    pub fn walk(&self) -> Vec<(usize, &Self)> {
        let beneath = self.children.iter().flat_map(Self::walk).map(|(depth, vdev)| (depth + 1, vdev));
        [(0, self)].into_iter().chain(beneath).collect()
    }

    pub fn is_sound(&self) -> bool {
        self.walk().iter().all(|(_, vdev)| vdev.state == "ONLINE" && vdev.errors.is_zero())
    }

    /// Drops all beneath it that is online and has had no errors.
    pub fn drop_sound(&mut self) {
        self.children.retain(|child| !child.is_sound());
        self.children.iter_mut().for_each(Self::drop_sound);
    }

    /// The rows of `list -v` and `iostat -v`. The names are indented unless they are for a script.
    pub fn parts(&self, is_scripted: bool) -> Vec<(String, Part<'a>)> {
        let row = |(depth, vdev): (usize, &Self)| {
            Some((format!("{}{}", "  ".repeat(if is_scripted { 0 } else { depth }), vdev.name), vdev.part?))
        };
        self.walk().into_iter().filter_map(row).collect()
    }

    fn remark(&self, is_resilvering: bool) -> &'static str {
        match self.member.map(|member| member.state) {
            Some(MemberState::Stale) if is_resilvering => "  (resilvering)",
            Some(MemberState::Stale) => "  (awaiting resilver)",
            Some(MemberState::Missing) => "  cannot open",
            Some(MemberState::Failed) => "  too many errors",
            None if self.state == "UNAVAIL" => "  insufficient replicas",
            _ => "",
        }
    }

    /// Prints the lines under `config:`, with the counts of errors if there is a `view` of them.
    pub fn print(&self, out: &mut impl Write, view: Option<ErrorView>) -> io::Result<()> {
        let indented =
            |(depth, vdev): (usize, &Self)| format!("{}{}", "  ".repeat(depth), escape(&vdev.name));
        let names: Vec<_> = self.walk().into_iter().map(indented).collect();
        let width = names.iter().map(|name| name.chars().count()).fold(10, usize::max);
        if view.is_some() {
            writeln!(out, "\t{:width$}  STATE     READ WRITE CKSUM", "NAME")?;
        }
        for (name, (_, vdev)) in names.iter().zip(self.walk()) {
            let Some(ErrorView { exact, is_resilvering }) = view else {
                writeln!(out, "\t{name:width$}  {}{}", vdev.state, vdev.remark(false))?;
                continue;
            };
            let ErrorCounts { read, write, checksum, .. } = vdev.errors;
            let [read, write, checksum] = [read, write, checksum].map(|number| count(number, exact));
            let (state, remark) = (vdev.state, vdev.remark(is_resilvering));
            writeln!(out, "\t{name:width$}  {state:8} {read:>5} {write:>5} {checksum:>5}{remark}")?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub struct ErrorView {
    pub exact: bool,
    pub is_resilvering: bool,
}

/// Prints what a dry run would leave: the groups that the pool has, if it has any, and then the `new` ones.
pub fn print_plan(
    name: &str,
    present: Option<&Members>,
    new: &[(Layout, Vec<PathBuf>)],
    naming: Naming,
) -> io::Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "\t{}", escape(name))?;
    let present = present.map(|members| Vdev::root(name, "", members, naming));
    let mut line = |depth: usize, name: &str| writeln!(out, "\t{}{}", "  ".repeat(depth), escape(name));
    present.iter().flat_map(Vdev::walk).skip(1).try_for_each(|(depth, vdev)| line(depth, &vdev.name))?;
    for (layout, files) in new {
        let has_row = *layout != Layout::Single;
        if has_row {
            line(1, &layout.to_string())?;
        }
        files.iter().try_for_each(|file| line(1 + usize::from(has_row), &naming.of_path(file)))?;
    }
    Ok(())
}
