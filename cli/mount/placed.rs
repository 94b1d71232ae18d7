//! Finding out where file systems belong, and where they are mounted.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use cenote_store::{CanMount, DatasetName, MountPoint, MountState, Placement, Pool, Servers, Site, Urgency};

use super::directories;
use crate::context::Context;
use crate::failure::{About, Result};

/// A file system, with its pool.
#[derive(Clone)]
pub struct Placed {
    pub pool: Rc<Pool>,
    pub placement: Placement,
}

/// A pool's name, and an id within that.
pub type Identity = (DatasetName, u64);

impl Placed {
    /// The file systems at `top`, and down to `depth` levels beneath it.
    pub fn within(pool: &Rc<Pool>, top: &DatasetName, depth: usize) -> Result<Vec<Self>> {
        Ok(pool
            .placements(top, depth)?
            .into_iter()
            .map(|placement| Self { pool: pool.clone(), placement })
            .collect())
    }

    /// All of a pool's, unless none of them has ever had a property that concerns its mount.
    pub fn of_pool(pool: &Rc<Pool>) -> Result<Vec<Self>> {
        if pool.has_mount_properties()? {
            Self::within(pool, pool.name(), usize::MAX)
        } else {
            Ok(Vec::new())
        }
    }

    /// Those of every pool that opens.
    pub fn everywhere(context: &Context) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        context.for_each("open", &context.pool_names()?, |name| {
            Self::of_pool(&context.pool_named(name)?).map(|found| all.extend(found))
        });
        Ok(all)
    }

    /// What tells it from every other file system, through a rename too.
    pub fn identity(&self) -> Identity {
        (self.pool.name().clone(), self.placement.id)
    }

    pub fn name(&self) -> &DatasetName {
        &self.placement.name
    }

    /// The directory that it belongs on.
    pub fn home(&self) -> Option<&Path> {
        if let Site::At(directory) = &self.placement.site { Some(directory) } else { None }
    }

    /// The directory that it is on.
    pub fn directory(&self) -> Option<&Path> {
        self.placement.mounted.as_ref().map(|point| point.directory.as_path())
    }

    pub fn is_at_home(&self) -> bool {
        self.home().zip(self.directory()).is_some_and(|(home, directory)| {
            home == directory
                || directories::resolve(home, &MountPoint::all().unwrap_or_default()) == directory
        })
    }

    /// Whether it is one that `mount -a` mounts.
    pub fn is_due(&self) -> bool {
        let Placement { can_mount, mounted, .. } = &self.placement;
        self.home().is_some() && *can_mount == CanMount::On && mounted.is_none()
    }

    /// Takes its key from its mount, which may be all that holds it, so that it can be mounted again.
    pub fn keep_key(&self) -> Result {
        if self.directory().is_some() && !self.pool.is_unlocked(self.name())? {
            self.pool.unlock_with_loaded_key(self.name())?;
        }
        Ok(())
    }

    pub fn unmount(&self, urgency: Urgency) -> Result {
        let Some(point) = &self.placement.mounted else { return Ok(()) };
        Servers::of(&self.pool).unmount(point, urgency).about("unmount", point.directory.display())
    }
}

/// Removes the directories that file systems belong on, where those were made for them and are empty.
pub fn remove_homes<'a>(all: impl Iterator<Item = &'a Placed>) {
    let homes: BTreeSet<_> = all.filter_map(Placed::home).collect();
    homes.into_iter().rev().for_each(directories::remove);
}

fn pool_of(point: &MountPoint) -> &str {
    point.name.split(['/', '@']).next().unwrap_or_default()
}

/// The file systems of any pool that have a `mountpoint`, and are mounted on `points`.
pub fn managed_on(context: &Context, points: &[MountPoint]) -> Result<Vec<Placed>> {
    let mut all = Vec::new();
    for name in points.iter().map(pool_of).collect::<BTreeSet<_>>() {
        // The mounts of a pool that this user has not imported are nobody's to move.
        all.extend(context.pool_named(name).map_or(Ok(Vec::new()), |pool| Placed::of_pool(&pool))?);
    }
    all.retain(|it| {
        it.home().is_some() && it.placement.mounted.as_ref().is_some_and(|own| points.contains(own))
    });
    Ok(all)
}

/// The mounts that lie inside those of `outer`, and are none of them.
pub fn mounts_inside(outer: &[Placed]) -> Result<Vec<MountPoint>> {
    let directories: BTreeSet<_> = outer.iter().filter_map(Placed::directory).collect();
    let mut points = if directories.is_empty() { Vec::new() } else { MountPoint::all()? };
    points.retain(|point| {
        !directories.contains(&*point.directory)
            && point.directory.ancestors().any(|it| directories.contains(it))
    });
    Ok(points)
}

/// The mounted ones among `picked`, with the automatic mounts inside them, innermost first.
pub fn with_inner_mounts(context: &Context, picked: impl IntoIterator<Item = Placed>) -> Result<Vec<Placed>> {
    let mut all: Vec<_> = picked.into_iter().filter(|it| it.directory().is_some()).collect();
    all.extend(managed_on(context, &mounts_inside(&all)?)?);
    all.sort_by(|one, other| other.directory().cmp(&one.directory()));
    Ok(all)
}

/// Those of `points` that a dead server of the pool has left, outermost first.
pub fn dead_among(pool: &Pool, mut points: Vec<MountPoint>) -> Vec<MountPoint> {
    points.retain(|point| pool_of(point) == pool.name().as_str());
    let servers = std::cell::LazyCell::new(|| Servers::of(pool));
    points.retain(|point| servers.state_of(point) == MountState::Dead);
    points.sort_by(|one, other| one.directory.cmp(&other.directory));
    points
}

/// Takes those off their directories. The mounts inside one go with it.
pub fn clear_dead(pool: &Pool, points: Vec<MountPoint>) {
    dead_among(pool, points).iter().for_each(|point| drop(point.detach(true)));
}
