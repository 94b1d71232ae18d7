//! `cenote unmount`, and finding the mounts that it is asked to end.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use cenote_store::{Error, MountPoint, MountState, Name, Pool, Servers, Site, Urgency};
use clap::Args;

use super::automatic::put_back;
use super::placed::{Placed, clear_dead, remove_homes, with_inner_mounts};
use crate::context::Context;
use crate::dialect;
use crate::failure::{About, Failure, Result};

#[derive(Args)]
pub struct Unmount {
    /// Unmount every file system that has a path as its mountpoint
    #[arg(short, conflicts_with = "targets")]
    all: bool,
    /// Unmount even while programs use it; what they have written is kept, and their later calls fail
    #[arg(short)]
    force: bool,
    /// Also unload the keys of what is unmounted
    #[arg(short)]
    unloads_keys: bool,
    #[arg(required_unless_present = "all", value_name = "DIR|DATASET")]
    targets: Vec<PathBuf>,
}

/// The server of a mount, if that answers in this network namespace.
pub fn server_nearby(point: &MountPoint) -> Servers {
    Servers::of_mount(point, |what| crate::text::say(format_args!("waiting for {what}")))
}

/// The server of a mount, if that is alive. One that is stopped, or in another network namespace, is found through its pool.
pub fn server_of(context: &Context, point: &MountPoint) -> Servers {
    let nearby = server_nearby(point);
    if nearby.serves(point) {
        return nearby;
    }
    let pool = point.name.parse::<Name>().ok().and_then(|name| context.pool(name.dataset()).ok());
    pool.map_or(nearby, |pool| Servers::of(&pool))
}

/// The absolute path of a directory, which may be a mount that no longer answers.
fn locate(path: &Path, points: &[MountPoint]) -> Option<PathBuf> {
    let absolute = std::path::absolute(path).ok()?;
    let unentered = || Some(absolute.parent()?.canonicalize().ok()?.join(absolute.file_name()?));
    // Looking at a mount whose server is stopped would wait in silence.
    let listed = unentered().filter(|directory| points.iter().any(|point| point.directory == *directory));
    listed.or_else(|| absolute.canonicalize().ok())
}

/// The mounts that an operand stands for: the one on a directory, else those of a dataset or snapshot.
fn find(context: &Context, target: &Path, all: &[MountPoint]) -> Vec<MountPoint> {
    let on = |directory: Option<PathBuf>| {
        all.iter().rfind(|point| Some(&point.directory) == directory.as_ref()).cloned()
    };
    if let Some(point) = on(locate(target, all)) {
        return vec![point];
    }
    // A dataset may have been renamed since, or have a namesake in another pool file.
    let name = target.to_str().and_then(|text| text.parse::<Name>().ok());
    let served = name.as_ref().and_then(|name| context.pool_holding(name).ok()?.mount_point(name).ok()?);
    let named = all.iter().filter(|point| Path::new(&point.name) == target);
    match (on(served), name) {
        (Some(point), Some(Name::Dataset(_))) => vec![point],
        (Some(_), _) => named.cloned().collect(),
        (None, _) => {
            named.filter(|point| server_nearby(point).state_of(point) == MountState::Dead).cloned().collect()
        }
    }
}

/// The file system that a mount shows, if its pool has mount properties or it `is_needed`.
fn placed_on(context: &Context, point: &MountPoint, is_needed: bool) -> Option<Placed> {
    let name = point.name.parse().ok()?;
    let pool =
        context.pool(&name).ok().filter(|pool| is_needed || pool.has_mount_properties().unwrap_or(false))?;
    let is_it = |it: &Placed| it.placement.mounted.as_ref() == Some(point);
    // It may have been renamed since it was mounted.
    [(&name, 0), (pool.name(), usize::MAX)]
        .into_iter()
        .find_map(|(top, depth)| Placed::within(&pool, top, depth).ok()?.into_iter().find(is_it))
}

impl Unmount {
    pub fn run(&self, context: &Context) -> Result {
        if self.all {
            let mut all = Placed::everywhere(context)?;
            let mut points = MountPoint::all()?;
            points
                .retain(|point| all.iter().any(|it| it.home().is_some() && it.name().as_str() == point.name));
            context.open_pools().iter().for_each(|pool| clear_dead(pool, points.clone()));
            all.retain(|it| it.home().is_some());
            return self.unmount_each(context, all, |failure| {
                context.report(failure);
                Ok(())
            });
        }
        for target in &self.targets {
            context.check(self.unmount(context, target).about("unmount", target.display()));
        }
        Ok(())
    }

    fn unmount(&self, context: &Context, target: &Path) -> Result {
        let all = MountPoint::all()?;
        let points = find(context, target, &all);
        if points.is_empty() {
            return Err(Failure::other("not currently mounted"));
        }
        for point in &points {
            // Opening a pool is left out where nothing can come of it, as that may be slow or fail.
            let has_inner = all.iter().any(|it| it != point && it.directory.starts_with(&point.directory));
            match (has_inner || self.unloads_keys)
                .then(|| placed_on(context, point, self.unloads_keys))
                .flatten()
            {
                Some(placed) => self.unmount_each(context, vec![placed], Err)?,
                None => {
                    let subject = if dialect::is_zfs() { &point.directory } else { target };
                    server_of(context, point)
                        .unmount(point, Urgency::forced_if(self.force))
                        .about("unmount", subject.display())?
                }
            }
        }
        Ok(())
    }

    /// Unmounts file systems and the automatic mounts inside them, for as long as `on_failure` succeeds.
    fn unmount_each(
        &self,
        context: &Context,
        all: Vec<Placed>,
        on_failure: impl Fn(Failure) -> Result,
    ) -> Result {
        let mut unmounted = Vec::new();
        for placed in with_inner_mounts(context, all)?.into_iter().take_while(|_| !context.is_stopping()) {
            match placed.unmount(Urgency::forced_if(self.force)) {
                Ok(()) => unmounted.push(placed),
                Err(failure) => on_failure(failure)?,
            }
        }
        if self.unloads_keys { unload_keys(context, &unmounted) } else { Ok(()) }
    }
}

/// Unloads the keys of file systems that have been unmounted. One that another mount holds is an error only if its root is among them.
fn unload_keys(context: &Context, unmounted: &[Placed]) -> Result {
    let mut roots = BTreeMap::new();
    for placed in unmounted {
        roots.extend(placed.pool.encryption_root(placed.name())?.map(|root| (root, &placed.pool)));
    }
    for (root, pool) in roots {
        match pool.unload_key(&root) {
            // Without a keyring, the key has gone with its last mount.
            Ok(_) | Err(Error::NoKeyring { .. }) => {}
            Err(Error::Busy { .. }) if unmounted.iter().all(|it| *it.name() != root) => {}
            Err(error) => context.report(Failure::from(error).about("unload key for", root)),
        }
    }
    Ok(())
}

/// Ends a pool's shares, unmounts all that it has mounted here, innermost first, and removes the directories that were made
/// for that. It fails if the pool is still served afterwards, and then brings the automatic mounts back.
pub fn unmount_all(context: &Context, pool: &Rc<Pool>, urgency: Urgency) -> Result {
    super::sharing::unshare_idle(pool)?;
    // A pool that is too damaged to say where its datasets belong can be unmounted all the same.
    let placed = Placed::of_pool(pool).unwrap_or_default();
    if !placed.is_empty() {
        clear_dead(pool, MountPoint::all()?);
    }
    // A key that cannot be had only keeps its mount from coming back.
    placed.iter().for_each(|it| drop(it.keep_key()));
    let mut unmounted = Vec::new();
    let note = |point: &MountPoint| {
        unmounted.extend(placed.iter().find(|it| it.placement.mounted.as_ref() == Some(point)).cloned())
    };
    let outcome = end_serving(pool, urgency, note);
    unmounted.retain(Placed::is_at_home);
    if outcome.is_ok() {
        remove_homes(placed.iter())
    } else {
        put_back(context, &unmounted)
    }
    outcome
}

fn end_serving(pool: &Pool, urgency: Urgency, mut on_unmount: impl FnMut(&MountPoint)) -> Result {
    let mut points: Vec<_> =
        Servers::of(pool).mounts().filter(|(_, is_here)| *is_here).map(|(point, _)| point).collect();
    points.sort_by(|one, other| other.directory.cmp(&one.directory));
    for point in points {
        Servers::of(pool).unmount(&point, urgency).about("unmount", point.directory.display())?;
        on_unmount(&point);
    }
    let Some(process) = pool.server_process()? else { return Ok(()) };
    let reason = match Servers::of(pool).mounts().next() {
        Some((point, _)) => format!(
            "'{}' is still in use, through a bind mount, another namespace or an open file",
            point.name
        ),
        None => format!("process {process} serves the pool; stop that first"),
    };
    Err(Error::Busy { reason }.into())
}

/// Unmounts what it can of the automatic mounts that one of several pools has inside another's.
pub fn unmount_nested(context: &Context, pools: &[String]) {
    let pools = pools.iter().filter(|_| pools.len() > 1).filter_map(|name| context.pool_named(name).ok());
    let all = pools.flat_map(|pool| Placed::of_pool(&pool).unwrap_or_default()).filter(Placed::is_at_home);
    let all: Vec<_> = all.collect();
    let is_guest = |inner: &&Placed| {
        let is_around = |outer: &Placed| {
            inner.directory().zip(outer.directory()).is_some_and(|(inner, outer)| inner.starts_with(outer))
        };
        all.iter().any(|outer| outer.pool.name() != inner.pool.name() && is_around(outer))
    };
    // The export of each pool says what is wrong with it.
    for placed in with_inner_mounts(context, all.iter().filter(is_guest).cloned()).unwrap_or_default() {
        match placed.unmount(Urgency::IfIdle) {
            Ok(()) => remove_homes([&placed].into_iter()),
            Err(failure) if !failure.parts().cause.contains("is busy") => context.report(failure),
            Err(_) => {}
        }
    }
}

/// Readies a pool for its destruction. Unless that is forced, a share, or a mount without a `mountpoint`, stands in its way.
pub fn unmount_doomed(context: &Context, pool: &Rc<Pool>, urgency: Urgency) -> Result {
    if urgency == Urgency::Forced {
        pool.shares()?.iter().try_for_each(|share| pool.unshare(&share.name))?;
    } else {
        let mut managed = Placed::of_pool(pool).unwrap_or_default();
        managed.retain(|it| it.placement.site != Site::Unset);
        let is_managed = |(point, _): (MountPoint, bool)| {
            managed.iter().any(|it| it.placement.mounted.as_ref() == Some(&point))
        };
        if managed.is_empty() || !Servers::of(pool).mounts().all(is_managed) || !pool.shares()?.is_empty() {
            return Ok(());
        }
    }
    unmount_all(context, pool, urgency)
}
