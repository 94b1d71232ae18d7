//! Adding groups to a pool.
//!
//! The new members are labelled, and given their empty space map and the pool's ring, before any root
//! mentions them. One commit then adds the groups, so a crash leaves the pool with all of them or with none.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::devices::{check_new_members, check_outside_mounts, device_error, from_client, open_new_members};
use super::members::TOO_MANY_MEMBERS;
use super::operations::Operation;
use super::{Layout, Pool};
use crate::crypto::random_guid;
use crate::dataset::history;
use crate::device::{Device, Member, Vdev, read_label};
use crate::format::geometry::Geometry;
use crate::format::group::MAX_GROUPS;
use crate::format::label::Label;
use crate::format::layout::{self, MAX_MEMBERS};
use crate::format::members::MemberEntry;
use crate::format::root::Root;
use crate::format::spacemap::SpaceRoot;
use crate::space::{Allocator, Priority};
use crate::txn::{Txn, copy_ring};
use crate::{DatasetName, Error, Result};

const TOO_MANY_GROUPS: Error = Error::Limit { what: "the number of groups", limit: "16" };

/// The dimensions of a group that is to be made.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Shape {
    columns: u32,
    parity: u32,
    members: usize,
}

impl Shape {
    pub(super) fn of_all(groups: &[(Layout, Vec<PathBuf>)], pool: &DatasetName) -> Result<Vec<Self>> {
        let shape = |(layout, paths): &(Layout, Vec<PathBuf>)| {
            let layout::Layout { columns, parity } = layout.over(paths.len(), pool)?;
            Ok(Self { columns, parity, members: paths.len() })
        };
        let shapes = groups.iter().map(shape).collect::<Result<Vec<_>>>()?;
        if shapes.is_empty() {
            return Err(Error::InvalidPath { reason: "no member was given" });
        }
        check_limits(shapes.len(), shapes.iter().map(|shape| shape.members).sum()).map(|()| shapes)
    }

    pub(super) fn of_new_pool(
        groups: &[(Layout, Vec<PathBuf>)],
        pool: &DatasetName,
        force: bool,
    ) -> Result<Vec<Self>> {
        let shapes = Self::of_all(groups, pool)?;
        if !force {
            check_evenness(&shapes, shapes.iter().map(Self::redundancy).max().unwrap_or(0))?;
        }
        Ok(shapes)
    }

    fn layout(&self) -> layout::Layout {
        layout::Layout { columns: self.columns, parity: self.parity }
    }

    /// How many of its members can be lost.
    pub(super) fn redundancy(&self) -> u32 {
        self.parity + self.members as u32 - self.columns
    }

    /// Gives each shape its share of `devices`, in order.
    pub(super) fn deal(shapes: &[Self], devices: Vec<Arc<dyn Device>>) -> Vec<NewGroup> {
        let mut devices = devices.into_iter();
        let group = |shape: &Self| NewGroup {
            geometry: Geometry::without_reserve(shape.layout()),
            devices: devices.by_ref().take(shape.members).collect(),
        };
        shapes.iter().map(group).collect()
    }
}

fn check_limits(groups: usize, members: usize) -> Result<()> {
    if groups > MAX_GROUPS {
        return Err(TOO_MANY_GROUPS);
    }
    if members > MAX_MEMBERS { Err(TOO_MANY_MEMBERS) } else { Ok(()) }
}

/// Refuses a group that survives the loss of fewer members than `others`, since the pool is lost with any one group.
fn check_evenness(shapes: &[Shape], others: u32) -> Result<()> {
    shapes.iter().find(|shape| shape.redundancy() < others).map_or(Ok(()), |shape| {
        let group = Layout::of(shape.layout(), shape.members);
        Err(Error::LessRedundant { group: group.to_string(), survives: shape.redundancy(), others })
    })
}

/// A group that is to be made, with its devices open.
pub(crate) struct NewGroup {
    pub geometry: Geometry,
    pub devices: Vec<Arc<dyn Device>>,
}

impl NewGroup {
    /// Makes its devices members, of the columns from `first_column` on.
    pub(super) fn members(&self, first_column: u32) -> Vec<(MemberEntry, Arc<Member>)> {
        let member = |(device, at): (&Arc<dyn Device>, u32)| {
            let (member, column) =
                (Member::new(random_guid(), device.clone()), at % self.geometry.layout.columns);
            (MemberEntry::founding(member.guid, first_column + column, device.fixed_length()), member)
        };
        self.devices.iter().zip(0..).map(member).collect()
    }

    /// Its words in a command, each after a space.
    pub(super) fn spell(&self) -> String {
        let paths: String =
            self.devices.iter().map(|device| format!(" {}", device.path().display())).collect();
        match Layout::of(self.geometry.layout, self.devices.len()) {
            Layout::Single => paths,
            layout => format!(" {layout}{paths}"),
        }
    }
}

impl Pool {
    /// Adds groups, each a layout and its members, while the pool is in use. Later writes are spread
    /// over all the groups. A group can never be removed, and the pool is lost if any one is.
    ///
    /// Without `force`, the members must be empty or missing, and no group may have less redundancy than the others.
    pub fn add_groups(&self, groups: &[(Layout, Vec<PathBuf>)], force: bool) -> Result<()> {
        let shapes = self.shapes_to_add(groups, force)?;
        let paths: Vec<&Path> = groups.iter().flat_map(|(_, paths)| paths).map(AsRef::as_ref).collect();
        let new_files: Vec<_> = paths.iter().filter(|path| path.symlink_metadata().is_err()).collect();
        // What the files hold is looked at under the write lock.
        let added =
            open_new_members(&paths, true).and_then(|devices| self.add_opened(shapes, devices, force));
        let unused = new_files
            .into_iter()
            .filter(|file| added.is_err() && file.metadata().is_ok_and(|it| it.len() == 0));
        unused.for_each(|file| drop(std::fs::remove_file(file)));
        added
    }

    /// Fails as [`Pool::add_groups`] would, as far as can be told without changing anything.
    #[doc(hidden)]
    pub fn check_addition(&self, groups: &[(Layout, Vec<PathBuf>)], force: bool) -> Result<()> {
        self.shapes_to_add(groups, force).and_then(|_| check_new_members(groups, force))
    }

    fn shapes_to_add(&self, groups: &[(Layout, Vec<PathBuf>)], force: bool) -> Result<Vec<Shape>> {
        self.check_not_in_bucket("it grows by itself, and has no groups")?;
        self.store.vdev.check_writable()?;
        let (shapes, present) = (Shape::of_all(groups, &self.name)?, self.members()?);
        let paths: Vec<&Path> = groups.iter().flat_map(|(_, paths)| paths).map(AsRef::as_ref).collect();
        check_limits(present.groups.len() + shapes.len(), present.members.len() + paths.len())?;
        if !force {
            check_evenness(&shapes, present.groups.iter().map(|group| group.redundancy).min().unwrap_or(0))?;
            check_evenness(&shapes, shapes.iter().map(Shape::redundancy).max().unwrap_or(0))?;
        }
        let mounts: Vec<_> = self.mounted().iter().map(|mount| mount.device).collect();
        paths.iter().try_for_each(|path| check_outside_mounts(path, &mounts))?;
        Ok(shapes)
    }

    fn add_opened(&self, shapes: Vec<Shape>, devices: Vec<Arc<dyn Device>>, force: bool) -> Result<()> {
        let here = || self.add_groups_here(&Shape::deal(&shapes, devices.clone()), force);
        self.here_or_there(here, |client| {
            let pass = |device: &Arc<dyn Device>| {
                let (path, reason) = (device.path(), "cannot be opened a second time".into());
                let file = device.reopen().ok_or(Error::InvalidMember { path: path.into(), reason })?;
                Ok((
                    std::path::absolute(path).map_err(device_error(path))?.into_os_string(),
                    OwnedFd::from(file),
                ))
            };
            let (paths, files) = devices.iter().map(pass).collect::<Result<(Vec<_>, Vec<_>)>>()?;
            self.call_with(
                client,
                &Operation::AddGroups { shapes: shapes.clone(), paths, force },
                files,
                None,
            )?;
            for device in &devices {
                self.store.vdev.welcome(Member::new(read_label(&**device)?.member, device.clone()));
            }
            Ok(())
        })
    }

    /// Adds, in a server, the groups whose members a client has opened.
    pub(super) fn add_groups_from_client(
        &self,
        shapes: &[Shape],
        members: Vec<(OsString, OwnedFd)>,
        force: bool,
    ) -> Result<()> {
        let devices = members.into_iter().map(|(path, file)| from_client(path.as_ref(), file));
        let groups = Shape::deal(shapes, devices.collect::<Result<_>>()?);
        let is_sound = |group: &NewGroup| {
            let (layout, count) = (group.geometry.layout, group.devices.len());
            layout.parity <= layout::MAX_PARITY
                && Layout::of(layout, count).over(count, &self.name).is_ok_and(|it| it == layout)
        };
        if !groups.iter().all(is_sound) {
            return Err(Error::InvalidPath { reason: "the request lacks its input" });
        }
        self.add_groups_here(&groups, force)
    }

    pub(crate) fn add_groups_here(&self, groups: &[NewGroup], force: bool) -> Result<()> {
        let (vdev, txn) = (&self.store.vdev, self.begin(Priority::Destroy)?);
        let devices = || groups.iter().flat_map(|group| &group.devices);
        check_limits(vdev.groups().len() + groups.len(), txn.root.members.len() + devices().count())?;
        devices().try_for_each(|device| self.vet(&txn, device, None, force).map(drop))?;
        let mut members = Vec::new();
        let added = self.commit_groups(txn, groups, &mut members);
        added.inspect_err(|_| members.iter().for_each(|member| vdev.let_go(member)))
    }

    /// It puts each member in `members` before that is locked.
    fn commit_groups(&self, mut txn: Txn, groups: &[NewGroup], members: &mut Vec<Arc<Member>>) -> Result<()> {
        let (vdev, mut first_column) = (&self.store.vdev, self.store.vdev.groups().columns());
        for group in groups {
            let (entries, own): (Vec<_>, Vec<_>) = group.members(0).into_iter().unzip();
            members.extend(own.iter().cloned());
            own.iter().try_for_each(|member| vdev.format_member(member))?;
            // On its own, the group is laid out as a pool's first would be.
            let alone = Vdev::new(Label { geometry: group.geometry, ..vdev.label().clone() }, &entries, own);
            let space = prepare(vdev, Arc::new(alone), txn.base())?;
            txn.root.add_group(group.geometry, space);
            let since = txn.root.generation;
            let placed = entries.iter().map(|entry| MemberEntry {
                column: first_column + entry.column,
                since,
                ..*entry
            });
            txn.root.members.extend(placed);
            first_column += group.geometry.layout.columns;
        }
        members.iter().for_each(|member| vdev.welcome(member.clone()));
        // Whoever sees the new root, also after a crash, finds its members by the notes.
        vdev.rewrite_notes(true, |errors| errors)?;
        let spelt: String = groups.iter().map(NewGroup::spell).collect();
        history::record(&mut txn.catalog, &format!("pool add {}{spelt}", self.name))?;
        txn.checkpoint()?;
        vdev.rewrite_notes(true, |errors| errors)
    }

    pub(super) fn check_not_in_bucket(&self, consequence: &str) -> Result<()> {
        let refusal =
            |_| Err(Error::refused(&self.name, format!("the pool is in a bucket, so {consequence}")));
        self.store.vdev.bucket().map_or(Ok(()), refusal)
    }
}

/// Gives the members of a new group, which `alone` has, an empty space map and the ring of `pool`, durably.
fn prepare(pool: &Vdev, alone: Arc<Vdev>, base: &Root) -> Result<SpaceRoot> {
    let space = Allocator::create(alone.clone(), base.size)?.save()?[0];
    copy_ring(pool, &alone)?;
    alone.fit(&Root { space, ..base.clone() })?;
    alone.flush()?;
    alone.check_none_failed().map(|()| space)
}
