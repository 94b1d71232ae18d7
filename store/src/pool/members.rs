//! A pool's groups, and the state of each of its members.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::Pool;
use super::devices::{open_all_to_read, open_to_read};
use super::operations::Operation;
use crate::dataset::losses;
use crate::device::{Vdev, read_label};
use crate::format::group::Group;
use crate::format::ids::Guid;
use crate::format::layout::{self, MAX_MEMBERS};
use crate::space::Priority;
use crate::txn::survey;
use crate::{DatasetName, Error, ErrorCounts, Result};

/// How the members of a group share its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// One member.
    Single,
    /// Every member holds everything.
    Mirror,
    /// Striped, with parity that makes up for any one member.
    Raidz1,
    /// The same for any two.
    Raidz2,
    /// The same for any three.
    Raidz3,
}

impl Layout {
    /// The layouts by how many parity columns they have.
    const BY_PARITY: [Self; 4] = [Self::Mirror, Self::Raidz1, Self::Raidz2, Self::Raidz3];

    pub(super) fn of(layout: layout::Layout, members: usize) -> Self {
        if members == 1 { Self::Single } else { Self::BY_PARITY[layout.parity as usize] }
    }

    /// The columns that it makes of so many members.
    pub(super) fn over(self, members: usize, pool: &DatasetName) -> Result<layout::Layout> {
        let parity = Self::BY_PARITY.iter().position(|layout| *layout == self).unwrap_or(0);
        let reason = match (self, (parity + 1).max(2)) {
            (Self::Single, _) if members == 1 => return Ok(layout::Layout::MIRROR),
            (Self::Single, _) => {
                "several members need a layout: put mirror, raidz1, raidz2 or raidz3 before them".into()
            }
            (_, least) if members < least => {
                format!("{self} needs at least {least} members, and was given {members}")
            }
            _ if members > MAX_MEMBERS => return Err(TOO_MANY_MEMBERS),
            (Self::Mirror, _) => return Ok(layout::Layout::MIRROR),
            _ => return Ok(layout::Layout { columns: members as u32, parity: parity as u32 }),
        };
        Err(Error::refused(pool, reason))
    }
}

pub(super) const TOO_MANY_MEMBERS: Error = Error::Limit { what: "the number of members", limit: "32" };

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Takes the words of `pool create`, where `raidz` is `raidz1`.
impl FromStr for Layout {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        let spelt = if word == "raidz" { "raidz1" } else { word };
        Self::BY_PARITY.into_iter().find(|layout| layout.to_string() == spelt).ok_or_else(|| {
            Error::InvalidName {
                name: word.into(),
                reason: "a layout is mirror, raidz1, raidz2 or raidz3".into(),
            }
        })
    }
}

/// What a member's label says.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// The name of its pool.
    pub name: String,
    /// The guid of its pool.
    pub pool: u64,
    /// Its own guid.
    pub member: u64,
}

/// Whether a member does its part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemberState {
    /// It is here, and up to date.
    Online,
    /// It is here, and awaits [`Pool::resilver`].
    Stale,
    /// A write to it has failed, and this handle has stopped using it.
    Failed,
    /// It was not among the files that were opened.
    Missing,
    /// It is left alone until [`Pool::online`].
    Offline,
}

/// One member of a pool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemberStatus {
    /// Where it is. If it is missing, where it was last written, or else its guid as text.
    pub path: PathBuf,
    /// Its random identity.
    pub guid: u64,
    /// Whether it does its part.
    pub state: MemberState,
    /// Its errors since it joined, or since [`Pool::clear_errors`].
    pub errors: ErrorCounts,
    /// The guid of the member that it is to replace.
    pub replaces: Option<u64>,
    /// The index of its group in [`Members::groups`].
    pub group: usize,
}

impl MemberStatus {
    /// Whether the handle has it open.
    #[doc(hidden)]
    pub fn is_open(&self) -> bool {
        !matches!(self.state, MemberState::Missing | MemberState::Offline)
    }
}

/// One mirror, raidz set or single member of a pool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupStatus {
    /// Its layout and its index, such as `mirror-1`.
    pub name: String,
    /// How its members share its data.
    pub layout: Layout,
    /// How many members' worth of room it has, parity and copies aside.
    pub data_members: u32,
    /// How many of its members it can lose when all are online.
    pub redundancy: u32,
    /// How many more could be lost, whichever they were. `None` if too many are already.
    pub spare: Option<u32>,
    /// The bytes in use.
    pub allocated: u64,
    /// The bytes that it has room for, within the pool's cap and the host's disk.
    pub free: u64,
}

/// A pool's members.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Members {
    /// How the first group shares its data.
    pub layout: Layout,
    /// How many members' worth of room the pool has, parity and copies aside.
    pub data_members: u32,
    /// The groups, in the order in which they were added.
    pub groups: Vec<GroupStatus>,
    /// Each member.
    pub members: Vec<MemberStatus>,
    /// How many more could be lost, whichever they were. `None` if too many are already.
    pub spare: Option<u32>,
    /// Files that were opened as members, and have been detached or replaced.
    pub strangers: Vec<PathBuf>,
}

impl Members {
    fn of(vdev: &Vdev) -> Result<Self> {
        let newest = survey(vdev, false)?;
        let (member_set, notes) = (vdev.member_set(), vdev.notes());
        let mut online = vec![0; member_set.groups.columns() as usize];
        let members = member_set.entries.iter().map(|(entry, member)| {
            let state = match member {
                _ if member_set.offline.contains(&entry.member) => MemberState::Offline,
                None => MemberState::Missing,
                Some(member) if member.has_failed() && !member.errors(&notes).is_zero() => {
                    MemberState::Failed
                }
                Some(member) if member.has_failed() || !entry.is_current() => MemberState::Stale,
                Some(member)
                    if (newest.behind.contains(&member.guid)
                        || member_set.check_member_length(entry, member, &newest.root).is_err())
                        && member_set
                            .holds(member_set.groups.with_column(entry.column), Some(member.guid)) =>
                {
                    MemberState::Stale
                }
                Some(_) => MemberState::Online,
            };
            online[entry.column as usize] += u32::from(state == MemberState::Online);
            MemberStatus {
                path: member_set.name_of(entry.member, &notes),
                guid: entry.member.number(),
                state,
                errors: member.as_ref().map_or(notes.of(entry.member).errors, |member| member.errors(&notes)),
                replaces: entry.replaces.map(|other| other.number()),
                group: member_set.groups.with_column(entry.column).number,
            }
        });
        let members: Vec<_> = members.collect();
        let describe = |group: &Group| {
            let (layout, (size, free)) = (group.geometry.layout, vdev.capacity(group, &newest.root));
            let own = || members.iter().filter(|member| member.group == group.number);
            // A group is lost with one column more than its parity, and the thinnest go first.
            let mut online: Vec<u32> = group.columns().map(|column| online[column as usize]).collect();
            online.sort_unstable();
            let fatal: u32 = online[..=layout.parity as usize].iter().sum();
            let lasting = own().filter(|member| member.replaces.is_none()).count() as u32;
            GroupStatus {
                name: member_set.name_of_group(group),
                layout: Layout::of(layout, own().count()),
                data_members: layout.data_columns(),
                redundancy: if layout.parity > 0 { layout.parity } else { lasting.saturating_sub(1) },
                spare: member_set.holds(group, None).then(|| fatal.saturating_sub(1)),
                allocated: size - free,
                free,
            }
        };
        let groups: Vec<_> = member_set.groups.iter().map(describe).collect();
        Ok(Self {
            layout: groups[0].layout,
            data_members: groups.iter().map(|group| group.data_members).sum(),
            spare: groups.iter().map(|group| group.spare).min().flatten(),
            groups,
            members,
            strangers: vdev.strangers(),
        })
    }

    /// Stands for a pool of which no member can be read. Its layout is unknown, so each path is a group.
    #[doc(hidden)]
    pub fn all_missing(paths: Vec<PathBuf>) -> Self {
        let layout = Layout::Single;
        let group = |number| {
            let name = format!("{layout}-{number}");
            GroupStatus { name, layout, data_members: 1, redundancy: 0, spare: None, allocated: 0, free: 0 }
        };
        let member = |(group, path)| {
            let (state, errors) = (MemberState::Missing, ErrorCounts::default());
            MemberStatus { path, guid: 0, state, errors, replaces: None, group }
        };
        Self {
            layout,
            data_members: paths.len() as u32,
            groups: (0..paths.len()).map(group).collect(),
            members: paths.into_iter().enumerate().map(member).collect(),
            spare: None,
            strangers: Vec::new(),
        }
    }

    /// Those that are in `state`.
    pub fn in_state(&self, state: MemberState) -> impl Iterator<Item = &MemberStatus> {
        self.members.iter().filter(move |member| member.state == state)
    }

    /// Whether any is not online.
    pub fn is_degraded(&self) -> bool {
        self.in_state(MemberState::Online).count() < self.members.len()
    }
}

impl Pool {
    /// Reads the label of a file or block device.
    pub fn identify(path: impl AsRef<Path>) -> Result<Identity> {
        let label = read_label(&*open_to_read(path.as_ref())?)?;
        Ok(Identity { name: label.name, pool: label.pool.number(), member: label.member.number() })
    }

    /// The members of the pool that these files belong to, even if they are too few to open it.
    pub fn examine(paths: &[impl AsRef<Path>]) -> Result<Members> {
        Members::of(&Vdev::open(open_all_to_read(paths)?)?)
    }

    /// The pool's members and their states.
    pub fn members(&self) -> Result<Members> {
        Members::of(&self.store.vdev)
    }

    /// Whether nothing can be written through this handle.
    pub fn is_read_only(&self) -> bool {
        !self.store.vdev.is_writable()
    }

    /// Whether it has several members, as of this handle's last look.
    pub fn is_redundant(&self) -> bool {
        self.store.vdev.is_redundant()
    }

    /// Sets every member's error counts back to zero, and forgets the [losses](crate::Health::losses).
    pub fn clear_errors(&self) -> Result<()> {
        self.perform(&Operation::ClearErrors)
    }

    /// Sets one member's error counts back to zero.
    #[doc(hidden)]
    pub fn clear_member_errors(&self, member: impl AsRef<Path>) -> Result<()> {
        self.perform(&Operation::ClearMemberErrors { member: self.find_member(member.as_ref())? })
    }

    pub(super) fn clear_member_errors_here(&self, member: Guid) -> Result<()> {
        let (vdev, _lock) = (&self.store.vdev, self.engine.lock()?);
        vdev.rewrite_notes_by_member(
            true,
            |guid, errors| if guid == member { ErrorCounts::default() } else { errors },
        )?;
        vdev.flush()
    }

    pub(super) fn clear_errors_here(&self) -> Result<()> {
        // Error counts alone take no commit, which would make an absent member stale.
        let mut newest = self.store.view()?.root;
        if losses::clear(&mut newest) {
            let mut txn = self.begin(Priority::Destroy)?;
            losses::clear(&mut txn.root);
            txn.commit()?;
        }
        let _lock = self.engine.lock()?;
        self.store.vdev.rewrite_notes(true, |_| ErrorCounts::default())?;
        self.store.vdev.flush()
    }

    /// Whether the next transaction would make a member stale.
    pub(super) fn would_leave_members_behind(&self) -> Result<bool> {
        let mut root = self.store.view()?.root;
        let txg = root.txg;
        Ok(self.store.vdev.mark_absent(&mut root, txg))
    }
}
