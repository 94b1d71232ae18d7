//! Mounting file systems where their `mountpoint` puts them, and taking them off again.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use cenote_store::{
    CanMount, DatasetName, MountOptions, MountPoint, Placement, Pool, ServerGuard, Site, Urgency,
};

use super::placed::{Placed, clear_dead, dead_among, managed_on, with_inner_mounts};
use super::unlocking::{KeyPolicy, Unlocker};
use super::{directories, mounting};
use crate::context::Context;
use crate::failure::{About, Exit, Failure, Result};
use crate::registry;
use crate::text::warn;

/// Mounts that have been taken off their directories, and are to come back.
#[derive(Default)]
pub struct Lifted {
    pub all: Vec<Placed>,
    /// A pool's server would otherwise end with its last mount, and have to be started again.
    servers: BTreeMap<DatasetName, Option<ServerGuard>>,
}

impl Lifted {
    /// Unmounts file systems, and the automatic mounts inside them. If any is busy, the others are put back.
    pub fn lift(context: &Context, picked: Vec<Placed>, urgency: Urgency) -> Result<Self> {
        let mut lifted = Self::default();
        for placed in with_inner_mounts(context, picked)? {
            if let Err(failure) = lifted.add(placed, urgency) {
                lifted.put_back(context);
                return Err(failure);
            }
        }
        Ok(lifted)
    }

    fn add(&mut self, placed: Placed, urgency: Urgency) -> Result {
        if !self.servers.contains_key(placed.pool.name()) {
            self.servers.insert(placed.pool.name().clone(), placed.pool.hold_server()?);
        }
        placed.keep_key().and_then(|()| placed.unmount(urgency)).map(|()| self.all.push(placed))
    }

    pub fn put_back(self, context: &Context) {
        put_back(context, &self.all);
    }
}

/// Mounts a file system where it was.
fn restore(context: &Context, placed: &Placed) -> Result {
    match placed.directory().filter(|_| !placed.is_at_home()) {
        Some(directory) => mounting::attach(
            context,
            &placed.pool,
            &placed.name().clone().into(),
            directory,
            &MountOptions::default(),
        )
        .map(drop),
        None => Mounter::new(context).attach(placed),
    }
    .about("mount", placed.name())
}

/// The same for each of several, which were unmounted in this order.
pub fn put_back(context: &Context, unmounted: &[Placed]) {
    unmounted.iter().rev().for_each(|placed| _ = context.check(restore(context, placed)));
}

/// Mounts file systems at their `mountpoint`.
pub struct Mounter<'a> {
    context: &'a Context,
    pub options: MountOptions,
    pub keys: Unlocker<'a>,
    /// Whether a directory that has files in it may be covered.
    pub overlays: bool,
    /// Whether a file system may be put beneath the mounts of others than its descendants.
    pub goes_beneath_any: bool,
}

impl<'a> Mounter<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self {
            context,
            options: MountOptions::default(),
            keys: Unlocker::new(context, KeyPolicy::AtHand),
            overlays: false,
            goes_beneath_any: true,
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
        let (within, mut around): (Vec<_>, _) =
            points.into_iter().partition(|it| it.directory.starts_with(&directory));
        around.retain(|point| directory.starts_with(&point.directory));
        // Were a dead parent taken away here, what is meant for it would be written to the directory beneath it.
        if let Some(dead) = dead_among(&placed.pool, around).first() {
            let cause = format!("it belongs inside '{}', whose server has died", dead.name);
            return Err(Failure::other(cause).with_hint("mount that again first, with 'mount -a -l'"));
        }
        clear_dead(&placed.pool, within);
        let mut within = MountPoint::all()?;
        within.retain(|point| point.directory.starts_with(&directory));
        let Some(other) = within.iter().find(|point| point.directory == directory) else {
            return self.attach_beneath(placed, home, managed_on(self.context, &within)?);
        };
        if other.name == placed.name().as_str()
            && placed.pool.mount_point(&placed.name().clone().into())?.is_some()
        {
            return Ok(());
        }
        Err(Failure::other(format_args!("'{}' is mounted on '{}' already", other.name, home.display())))
    }

    /// Mounts it so that it hides none of the `inner` mounts, which were made while it could not be.
    fn attach_beneath(&self, placed: &Placed, home: &Path, mut inner: Vec<Placed>) -> Result {
        inner.retain(|it| it.is_at_home() && (self.goes_beneath_any || it.name().is_within(placed.name())));
        if !self.overlays {
            directories::check_empty(home, &Vec::from_iter(inner.iter().filter_map(Placed::directory)))?;
        }
        let lifted = Lifted::lift(self.context, inner, Urgency::IfIdle)?;
        let mut attached = Vec::new();
        let outcome = self.cover(placed, home).and_then(|()| {
            attached.push(placed);
            lifted.all.iter().rev().try_for_each(|it| restore(self.context, it).map(|()| attached.push(it)))
        });
        if outcome.is_err() {
            // It has files where an inner one belongs. That one was there first.
            for undone in attached.into_iter().rev() {
                Placed::within(&undone.pool, undone.name(), 0)?
                    .iter()
                    .try_for_each(|it| it.unmount(Urgency::Forced))?;
            }
            lifted.put_back(self.context);
        }
        outcome
    }

    fn cover(&self, placed: &Placed, home: &Path) -> Result {
        directories::make(home)?;
        if !self.overlays {
            directories::tidy(home);
            directories::check_empty(home, &[])?;
        }
        let (name, options) = (placed.name().clone().into(), self.options.clone().automatic());
        let point = mounting::attach(self.context, &placed.pool, &name, home, &options)?;
        let mut stored = placed.placement.options;
        stored.is_read_only |= placed.pool.is_read_only();
        if !options.holds_in(&point, stored) {
            warn(format_args!(
                "'{name}' is in use elsewhere, and keeps its old allow_other and ro until that has ended"
            ));
        }
        Ok(())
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
