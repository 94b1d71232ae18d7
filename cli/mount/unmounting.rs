//! Finding mounts and their servers, to list them or to end them.

use std::path::{Path, PathBuf};

use cenote_store::{Error, MountPoint, MountState, Name, Pool, Servers};

use crate::context::Context;
use crate::failure::{About, Failure, Result};
use crate::table::{Column, Style, Table, text};

/// The servers in this network namespace that answer.
fn servers_nearby() -> Servers {
    Servers::in_namespace(|what| crate::text::say(format_args!("no answer from {what}")))
}

/// The server of a mount, if that is alive. One that is stopped, or in another network namespace, is found through its pool.
fn server_of(context: &Context, point: &MountPoint) -> Servers {
    let nearby = servers_nearby();
    if nearby.serves(point) {
        return nearby;
    }
    let pool = point.name.parse::<Name>().ok().and_then(|name| context.pool(name.dataset()).ok());
    pool.map_or(nearby, |pool| Servers::of(&pool))
}

/// Lists the mounts. Scripts that read two fields get two, and only the mounts that are on a directory, unless `is_verbose`.
pub fn list(style: Style, is_verbose: bool) -> Result {
    let (servers, has_state) = (servers_nearby(), is_verbose || !style.scripted);
    let columns = &["name", "mountpoint", "state"][..2 + usize::from(has_state)];
    let mut table = Table::new(style, columns.iter().copied().map(Column::left));
    let attached = MountPoint::all()?.into_iter().map(|point| (servers.state_of(&point), point));
    let lingering =
        servers.mounts().filter(|(_, is_here)| !is_here && (is_verbose || (has_state && !style.json)));
    for (state, point) in attached.chain(lingering.map(|(point, _)| (MountState::Lingering, point))) {
        let state = match state {
            MountState::Live => "live",
            MountState::Lingering => "lingering",
            MountState::Dead => "dead",
        };
        table.row(&[text(point.name), text(point.directory.display()), text(state)][..columns.len()])?;
    }
    Ok(table.finish()?)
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
fn find(context: &Context, target: &Path) -> Result<Vec<MountPoint>> {
    let all = MountPoint::all()?;
    let on = |directory: Option<PathBuf>| {
        all.iter().rfind(|point| Some(&point.directory) == directory.as_ref()).cloned()
    };
    if let Some(point) = on(locate(target, &all)) {
        return Ok(vec![point]);
    }
    // A dataset may have been renamed since, or have a namesake in another pool file.
    let name = target.to_str().and_then(|text| text.parse::<Name>().ok());
    let served = name.as_ref().and_then(|name| context.pool_holding(name).ok()?.mount_point(name).ok()?);
    let named = all.iter().filter(|point| Path::new(&point.name) == target);
    Ok(match (on(served), name) {
        (Some(point), Some(Name::Dataset(_))) => vec![point],
        (Some(_), _) => named.cloned().collect(),
        (None, _) => {
            let servers = servers_nearby();
            named.filter(|point| servers.state_of(point) == MountState::Dead).cloned().collect()
        }
    })
}

pub fn unmount(context: &Context, target: &Path) -> Result {
    let points = find(context, target)?;
    if points.is_empty() {
        return Err(Failure::other("not currently mounted"));
    }
    points.iter().try_for_each(|point| Ok(server_of(context, point).unmount(point, false)?))
}

/// Ends a pool's shares, and unmounts all that it has mounted here, innermost first. It fails if the pool is still served after that.
pub fn unmount_all(pool: &Pool) -> Result {
    super::sharing::unshare_idle(pool)?;
    let mut points: Vec<_> =
        Servers::of(pool).mounts().filter(|(_, is_here)| *is_here).map(|(point, _)| point).collect();
    points.sort_by(|one, other| other.directory.cmp(&one.directory));
    for point in points {
        Servers::of(pool).unmount(&point, false).about("unmount", point.directory.display())?;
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
