//! Mounting file systems where their `mountpoint` puts them, and taking them off again.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use cenote_store::{
    CanMount, DatasetName, MountOptions, MountPoint, MountState, Placement, Pool, ServerGuard, Servers, Site,
    Urgency,
};

use super::unlocking::{KeyPolicy, Unlocker};
use super::{directories, mounting};
use crate::context::Context;
use crate::failure::{About, Exit, Failure, Result};
use crate::registry;

/// A file system, with its pool.
#[derive(Clone)]
pub struct Placed {
    pub pool: Rc<Pool>,
    pub placement: Placement,
}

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

    /// The automatic mounts of its pool that lie beneath `directory`.
    fn managed_beneath(&self, directory: &Path) -> Result<Vec<Self>> {
        let is_inside = |inner: &Path| inner.starts_with(directory) && inner != directory;
        if !MountPoint::all()?.iter().any(|point| is_inside(&point.directory)) {
            return Ok(Vec::new());
        }
        let mut all = Self::of_pool(&self.pool)?;
        all.retain(|it| it.directory().is_some_and(is_inside) && it.is_at_home());
        Ok(all)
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
    let is_derived = |it: &Placed| it.placement.set_on.as_ref().is_some_and(|top| top != it.name());
    let homes: BTreeSet<_> = all.filter_map(|it| Some((it.home()?, is_derived(it)))).collect();
    homes.into_iter().rev().for_each(|(home, is_derived)| directories::remove(home, is_derived));
}

/// The mounted ones among `picked`, with the automatic mounts inside them, innermost first.
pub fn with_inner_mounts(picked: impl IntoIterator<Item = Placed>) -> Result<Vec<Placed>> {
    let mut picked: Vec<_> = picked.into_iter().filter(|it| it.directory().is_some()).collect();
    picked.sort_by(|one, other| one.directory().cmp(&other.directory()));
    let (mut all, mut outer) = (Vec::new(), None::<PathBuf>);
    for placed in picked {
        let directory = placed.directory().expect("it is mounted");
        if !outer.as_ref().is_some_and(|outer| directory.starts_with(outer)) {
            all.extend(placed.managed_beneath(directory)?);
            outer = Some(directory.into());
        }
        all.push(placed);
    }
    all.sort_by(|one, other| other.directory().cmp(&one.directory()));
    all.dedup_by(|one, other| one.placement.mounted == other.placement.mounted);
    Ok(all)
}

/// Mounts that have been taken off their directories, and are to come back.
#[derive(Default)]
pub struct Lifted {
    pub all: Vec<Placed>,
    /// The server would otherwise end with its last mount, and have to be started again.
    _server: Option<ServerGuard>,
}

impl Lifted {
    /// Unmounts file systems of one pool. If any is busy, the others are put back.
    pub fn lift(context: &Context, picked: Vec<Placed>, urgency: Urgency) -> Result<Self> {
        let picked = with_inner_mounts(picked)?;
        let server = picked.first().map(|it| it.pool.hold_server()).transpose()?.flatten();
        let mut lifted = Self { all: Vec::new(), _server: server };
        for placed in picked {
            placed.keep_key()?;
            if let Err(failure) = placed.unmount(urgency) {
                lifted.put_back(context);
                return Err(failure);
            }
            lifted.all.push(placed);
        }
        Ok(lifted)
    }

    /// Mounts each where it was.
    pub fn put_back(self, context: &Context) {
        for placed in self.all.iter().rev() {
            let outcome = match placed.directory().filter(|_| !placed.is_at_home()) {
                Some(directory) => {
                    let name = placed.name().clone().into();
                    mounting::attach(context, &placed.pool, &name, directory, &MountOptions::default())
                }
                None => Mounter::new(context).attach(placed),
            };
            context.check(outcome.about("mount", placed.name()));
        }
    }
}

/// Mounts file systems at their `mountpoint`.
pub struct Mounter<'a> {
    context: &'a Context,
    pub options: MountOptions,
    pub keys: Unlocker<'a>,
    /// Whether a directory that has files in it may be covered.
    pub overlays: bool,
}

impl<'a> Mounter<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self {
            context,
            options: MountOptions::default(),
            keys: Unlocker::new(context, KeyPolicy::AtHand),
            overlays: false,
        }
    }

    /// Mounts one that was asked for by name.
    pub fn mount(&self, placed: &Placed) -> Result {
        let refusal = match &placed.placement {
            Placement { mounted: Some(_), .. } => Failure::other("filesystem already mounted"),
            Placement { site: Site::Legacy, .. } => {
                Failure::other("legacy mountpoint").with_hint("use mount(8) to mount this filesystem")
            }
            Placement { site: Site::Nowhere | Site::Unset, .. } => {
                Failure::other("no mountpoint set").with_hint("name a directory to mount it on, or set one")
            }
            Placement { can_mount: CanMount::Off, .. } => {
                Failure::other("'canmount' property is set to 'off'")
            }
            _ if !self.keys.unlock(&placed.pool, placed.name())? => {
                Failure::new(Exit::Key, "encryption key not loaded").with_hint("use -l, or load-key first")
            }
            _ => return self.attach_in_turn(placed),
        };
        Err(refusal)
    }

    /// Mounts all that have a key, outermost first, and tells `report` how each went.
    pub fn mount_each(&self, mut all: Vec<Placed>, mut report: impl FnMut(&Placed, Result)) {
        all.sort_by(|one, other| one.home().cmp(&other.home()));
        for placed in all.iter().take_while(|_| !self.context.is_stopping()) {
            match self.keys.unlock(&placed.pool, placed.name()) {
                Ok(false) => {}
                unlocked => report(
                    placed,
                    unlocked.and_then(|_| self.attach_in_turn(placed)).about("mount", placed.name()),
                ),
            }
        }
    }

    /// Two commands that mount the same tree must take turns, or a child could get ahead of its parent.
    fn attach_in_turn(&self, placed: &Placed) -> Result {
        let _turn = registry::await_turn();
        self.attach(placed)
    }

    fn attach(&self, placed: &Placed) -> Result {
        let (home, points) = (placed.home().ok_or(Failure::other("no mountpoint set"))?, MountPoint::all()?);
        let directory = directories::resolve(home, &points);
        let is_near = |point: &MountPoint| {
            point.directory.starts_with(&directory) || directory.starts_with(&point.directory)
        };
        clear_dead(&placed.pool, points.into_iter().filter(is_near).collect());
        if let Some(other) = MountPoint::all()?.iter().find(|point| point.directory == directory) {
            if other.name == placed.name().as_str()
                && placed.pool.mount_point(&placed.name().clone().into())?.is_some()
            {
                return Ok(());
            }
            return Err(Failure::other(format_args!(
                "'{}' is mounted on '{}' already",
                other.name,
                home.display()
            )));
        }
        // Children may have been mounted while it could not be, and it must not hide them.
        let inner = Lifted::lift(self.context, placed.managed_beneath(&directory)?, Urgency::IfIdle)?;
        let outcome = directories::make(home)
            .and_then(|()| if self.overlays { Ok(()) } else { directories::check_empty(home) })
            .and_then(|()| {
                let (name, options) = (placed.name().clone().into(), self.options.clone().automatic());
                mounting::attach(self.context, &placed.pool, &name, home, &options)
            });
        inner.put_back(self.context);
        outcome
    }
}

/// Takes those of `points` off their directories that a dead server of the pool has left.
pub fn clear_dead(pool: &Pool, mut points: Vec<MountPoint>) {
    points.retain(|point| point.name.split(['/', '@']).next() == Some(pool.name().as_str()));
    if points.is_empty() {
        return;
    }
    let servers = Servers::of(pool);
    // Nothing can be reached through a dead mount, and those inside one go with it.
    points.sort_by(|one, other| one.directory.cmp(&other.directory));
    for point in points.iter().filter(|point| servers.state_of(point) == MountState::Dead) {
        let _ = point.detach(true);
    }
}

/// Mounts what is due of pools that have just been made or imported.
pub fn mount_pools(context: &Context, pools: &[Rc<Pool>], keys: KeyPolicy) {
    let mut all = Vec::new();
    for pool in pools {
        all.extend(context.check(Placed::of_pool(pool).about("mount", pool.name())).into_iter().flatten());
    }
    all.retain(Placed::is_due);
    Mounter { keys: Unlocker::new(context, keys), ..Mounter::new(context) }
        .mount_each(all, |_, outcome| _ = context.check(outcome));
}
