//! Keeping automatic mounts in step with a change to their datasets.
//!
//! The mounts that a change is known to move are taken off before it, so that a busy one leaves everything as it was.
//! Afterwards each file system's place is compared with the one that it had.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use cenote_store::{CanMount, DatasetName, Name, Placement, Pool, Site, Urgency};

use super::automatic::{Lifted, Mounter, Placed, remove_homes};
use crate::context::Context;
use crate::failure::{About, Failure, Result};
use crate::text::warn;

/// A change that is about to be made.
pub struct Following<'a> {
    context: &'a Context,
    pool: Rc<Pool>,
    /// By id.
    before: BTreeMap<u64, Placed>,
    lifted: Lifted,
    /// Whether file systems that are new, or have just been given a place, are mounted.
    pub mounts_new: bool,
    /// Whether a mount that fails is only warned of.
    pub is_lenient: bool,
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
        let all = if looks { Placed::within(pool, top, usize::MAX)? } else { Vec::new() };
        all.iter().try_for_each(Placed::keep_key)?;
        let before = all.into_iter().map(|it| (it.placement.id, it)).collect();
        Ok(Self {
            context,
            pool: pool.clone(),
            before,
            lifted: Lifted::default(),
            mounts_new: true,
            is_lenient: false,
        })
    }

    /// Unmounts those that the change would move or remove.
    pub fn lift(&mut self, urgency: Urgency, is_affected: impl Fn(&Placed) -> bool) -> Result {
        let picked = self.before.values().filter(|it| it.directory().is_some() && is_affected(it)).cloned();
        self.lifted = Lifted::lift(self.context, picked.collect(), urgency)?;
        self.before.extend(self.lifted.all.iter().map(|it| (it.placement.id, it.clone())));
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
        if self.is_lenient { warn(failure.first_line()) } else { self.context.report(failure) }
    }

    fn after(&self, top: &DatasetName) -> Result<BTreeMap<u64, Placed>> {
        let mut after: BTreeMap<_, _> = Placed::within(&self.pool, top, usize::MAX)?
            .into_iter()
            .map(|it| (it.placement.id, it))
            .collect();
        let strayed: Vec<_> = self.before.keys().filter(|id| !after.contains_key(id)).copied().collect();
        let strayed = self.pool.placements_of(&strayed)?.into_iter();
        after.extend(strayed.map(|placement| (placement.id, Placed { pool: self.pool.clone(), placement })));
        Ok(after)
    }

    fn follow(mut self, top: &DatasetName) -> Result {
        let mut after = self.after(top)?;
        let mut lifted = vec![std::mem::take(&mut self.lifted)];
        let mut mounted: Vec<_> = after.values().filter(|it| it.directory().is_some()).collect();
        mounted.sort_by(|one, other| one.directory().cmp(&other.directory()));
        for new in mounted {
            let is_lifted =
                lifted.iter().flat_map(|it| &it.all).any(|it| it.placement.id == new.placement.id);
            let Some(old) = self.before.get(&new.placement.id).filter(|_| !is_lifted) else { continue };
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
        let taken_off: BTreeMap<_, _> =
            lifted.iter().flat_map(|it| &it.all).map(|it| (it.placement.id, it)).collect();
        if lifted.len() > 1 {
            taken_off.iter().for_each(|(id, it)| _ = self.before.entry(*id).or_insert((*it).clone()));
            after = self.after(top)?;
        }

        let has_left =
            |old: &&Placed| after.get(&old.placement.id).is_none_or(|new| new.home() != old.home());
        remove_homes(self.before.values().filter(has_left));

        let is_due = |new: &Placed| {
            let old = self.before.get(&new.placement.id);
            // The kernel ends a mount whose directory is taken away, as a rollback or a stream can do in its parent.
            let is_uprooted = new.directory().is_none()
                && old.is_some_and(|old| old.is_at_home() && old.directory().is_some_and(|it| !it.exists()));
            match is_uprooted || taken_off.contains_key(&new.placement.id) {
                true => new.home().is_some() && new.placement.can_mount != CanMount::Off,
                false => self.mounts_new && new.is_due() && old.is_none_or(|old| old.home().is_none()),
            }
        };
        let due = after.into_values().filter(is_due).collect();
        Mounter::new(self.context).mount_each(due, |_, outcome| outcome.unwrap_or_else(|it| self.report(it)));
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
