//! Keeping automatic mounts in step with a change to their datasets.
//!
//! The mounts that a change is known to move are taken off before it, so that a busy one leaves everything as it was.
//! Afterwards each file system's place is compared with the one that it had.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use cenote_store::{CanMount, DatasetName, MountPoint, Name, Placement, Pool, Site, Urgency};

use super::automatic::{Lifted, Mounter};
use super::placed::{Identity, Placed, managed_on, mounts_inside, remove_homes};
use crate::context::Context;
use crate::failure::{About, Failure, Result};
use crate::text::warn;

/// A change that is about to be made.
pub struct Following<'a> {
    context: &'a Context,
    pool: Rc<Pool>,
    /// The file systems that it concerns, and those with a `mountpoint` that are mounted inside them.
    before: BTreeMap<Identity, Placed>,
    /// The other mounts inside them.
    guests: Vec<MountPoint>,
    lifted: Lifted,
    /// Whether file systems that are new, or have just been given a place, are mounted.
    pub mounts_new: bool,
    /// Whether the change is a stream's. A mount that fails is then only warned of, and none goes beneath a stranger's.
    pub is_received: bool,
}

impl<'a> Following<'a> {
    /// Notes how the file systems at and beneath `top` stand.
    pub fn begin(context: &'a Context, pool: &Rc<Pool>, top: &DatasetName) -> Result<Self> {
        Self::begin_if(context, pool, top, pool.has_mount_properties()?)
    }

    /// The same, even in a pool that has had no mount properties so far.
    pub fn begin_anyway(context: &'a Context, pool: &Rc<Pool>, top: &DatasetName) -> Result<Self> {
        Self::begin_if(context, pool, top, true)
    }

    fn begin_if(context: &'a Context, pool: &Rc<Pool>, top: &DatasetName, looks: bool) -> Result<Self> {
        let mut all = if looks { Placed::within(pool, top, usize::MAX)? } else { Vec::new() };
        let mut guests = mounts_inside(&all)?;
        all.extend(managed_on(context, &guests)?);
        guests.retain(|guest| all.iter().all(|it| it.placement.mounted.as_ref() != Some(guest)));
        all.iter().try_for_each(Placed::keep_key)?;
        let before = all.into_iter().map(|it| (it.identity(), it)).collect();
        Ok(Self {
            context,
            pool: pool.clone(),
            before,
            guests,
            lifted: Lifted::default(),
            mounts_new: true,
            is_received: false,
        })
    }

    /// Unmounts those that the change would move or remove.
    pub fn lift(&mut self, urgency: Urgency, is_affected: impl Fn(&Placed) -> bool) -> Result {
        let picked = self.before.values().filter(|it| it.directory().is_some() && is_affected(it)).cloned();
        self.lifted = Lifted::lift(self.context, picked.collect(), urgency)?;
        Ok(())
    }

    /// Makes the change, after which the file systems are at and beneath `top`, and has the mounts follow. They do so
    /// after a failure too, since a change may be made in part.
    pub fn through<T>(self, top: &DatasetName, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = change();
        if !self.context.is_stopping() && self.pool.has_mount_properties().unwrap_or(false) {
            self.context.check(self.follow(top).about("mount", top));
        }
        outcome
    }

    fn report(&self, failure: Failure) {
        if self.is_received { warn(failure.first_line()) } else { self.context.report(failure) }
    }

    fn after(&self, top: &DatasetName) -> Result<BTreeMap<Identity, Placed>> {
        let within = Placed::within(&self.pool, top, usize::MAX)?;
        let mut after: BTreeMap<_, _> = within.into_iter().map(|it| (it.identity(), it)).collect();
        let others: Vec<_> = self.before.values().filter(|it| !after.contains_key(&it.identity())).collect();
        for group in others.chunk_by(|one, other| one.pool.name() == other.pool.name()) {
            let (pool, ids) = (&group[0].pool, Vec::from_iter(group.iter().map(|it| it.placement.id)));
            let found = pool
                .placements_of(&ids)?
                .into_iter()
                .map(|placement| Placed { pool: pool.clone(), placement });
            after.extend(found.map(|it| (it.identity(), it)));
        }
        Ok(after)
    }

    /// Takes off the mounts that the change has left in the wrong place, or with the wrong options or name.
    fn lift_outdated(&self, after: &BTreeMap<Identity, Placed>) -> Result<Vec<Lifted>> {
        let mut mounted: Vec<_> = after.values().filter(|it| it.directory().is_some()).collect();
        mounted.sort_by(|one, other| one.directory().cmp(&other.directory()));
        let mut lifted: Vec<Lifted> = Vec::new();
        for new in mounted {
            let is_lifted = lifted.iter().flat_map(|it| &it.all).any(|it| it.identity() == new.identity());
            let Some(old) = self.before.get(&new.identity()).filter(|_| !is_lifted) else { continue };
            let Some(need) = need_to_remount(old, new)? else { continue };
            match (Lifted::lift(self.context, vec![new.clone()], Urgency::IfIdle), need) {
                (Ok(more), _) => lifted.push(more),
                (Err(failure), Need::Place) => {
                    self.report(failure.with_hint("it stays there until it is unmounted"))
                }
                (Err(_), Need::Options) => warn_of_delay(new),
                (Err(_), Need::Name) => {}
            }
        }
        Ok(lifted)
    }

    fn follow(&self, top: &DatasetName) -> Result {
        let after = self.after(top)?;
        let outdated = self.lift_outdated(&after)?;
        let taken_off: BTreeSet<_> =
            outdated.iter().chain([&self.lifted]).flat_map(|it| &it.all).map(Placed::identity).collect();

        // The kernel ends a mount whose directory is taken away, as a rollback or a stream can do in its parent.
        let points = MountPoint::all()?;
        let is_uprooted = |point: &MountPoint| !points.contains(point) && !point.directory.exists();
        for MountPoint { name, directory, .. } in self.guests.iter().filter(|guest| is_uprooted(guest)) {
            warn(format_args!("'{name}' is no longer mounted, since '{}' has gone", directory.display()));
        }
        let is_due = |new: &&Placed| {
            let old = self.before.get(&new.identity());
            let has_fallen = new.directory().is_none()
                && old.is_some_and(|old| old.placement.mounted.as_ref().is_some_and(is_uprooted));
            match has_fallen || taken_off.contains(&new.identity()) {
                true => new.home().is_some() && new.placement.can_mount != CanMount::Off,
                false => self.mounts_new && new.is_due() && old.is_none_or(|old| old.home().is_none()),
            }
        };
        let due = after.values().filter(is_due).cloned().collect();

        let has_left = |old: &&Placed| after.get(&old.identity()).is_none_or(|new| new.home() != old.home());
        remove_homes(self.before.values().filter(has_left));
        let mut mounter = Mounter::new(self.context);
        mounter.goes_beneath_any = !self.is_received;
        mounter.mount_each(due, |_, outcome| outcome.unwrap_or_else(|it| self.report(it)));
        Ok(())
    }
}

/// Why a file system is to be mounted again.
enum Need {
    Place,
    Options,
    /// The kernel's list shows the name that it was mounted under.
    Name,
}

fn warn_of_delay(placed: &Placed) {
    warn(format_args!("'{}' gets its new mount options when it is next mounted", placed.name()));
}

/// Changes a mount's options where the kernel allows that, and says whether it still has to come off.
fn need_to_remount(old: &Placed, new: &Placed) -> Result<Option<Need>> {
    let (Placement { site, can_mount, options, mounted, .. }, is_automatic) =
        (&new.placement, old.is_at_home());
    let has_moved = *site != old.placement.site && (is_automatic || matches!(site, Site::At(_)));
    if (has_moved && !new.is_at_home())
        || (*can_mount == CanMount::Off && *can_mount != old.placement.can_mount)
    {
        return Ok(Some(Need::Place));
    }
    let point = mounted.as_ref().expect("it is mounted");
    if *options != old.placement.options
        && !point.change_options(old.placement.options, *options, is_automatic)?
    {
        if is_automatic {
            return Ok(Some(Need::Options));
        }
        warn_of_delay(new);
    }
    Ok((is_automatic && new.name() != old.name()).then_some(Need::Name))
}

/// The highest dataset that is missing on the way to `name`, or else `name` itself.
pub fn first_missing(pool: &Pool, name: &DatasetName) -> Result<DatasetName> {
    match name.parent() {
        Some(parent) if !pool.exists(&parent.clone().into())? => first_missing(pool, &parent),
        _ => Ok(name.clone()),
    }
}

/// Runs a change that destroys the datasets among `doomed`, once those that have a `mountpoint` are unmounted. If it
/// is forced, the others are unmounted too.
pub fn destroying<T>(
    context: &Context,
    pool: &Rc<Pool>,
    urgency: Urgency,
    doomed: impl FnOnce() -> Result<Vec<Name>>,
    change: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if urgency == Urgency::IfIdle && !pool.has_mount_properties()? {
        return change();
    }
    let doomed = doomed()?;
    let doomed: BTreeSet<_> =
        doomed.iter().filter(|it| matches!(it, Name::Dataset(_))).map(Name::dataset).collect();
    let Some(&first) = doomed.first() else { return change() };
    let top = if doomed.iter().all(|it| it.is_within(first)) { first } else { pool.name() };
    let mut following = Following { mounts_new: false, ..Following::begin_anyway(context, pool, top)? };
    following.lift(urgency, |it| {
        doomed.contains(it.name()) && (urgency == Urgency::Forced || it.placement.site != Site::Unset)
    })?;
    following.through(top, change)
}
