//! Mounting one dataset, snapshot or volume on a given directory or file.

use std::path::Path;

use cenote_store::{MountOptions, MountPoint, Name, Pool};

use super::background::{Server, with_server};
use crate::context::Context;
use crate::failure::{About, Result};
use crate::signals;

/// Mounts what is unlocked already, and leaves it to the pool's server.
pub fn attach(
    context: &Context,
    pool: &Pool,
    name: &Name,
    directory: &Path,
    options: &MountOptions,
) -> Result<MountPoint> {
    with_server(context, pool, || Ok(pool.mount(name, directory, options)?.leave()?))
}

/// Mounts, and asks for a secret if one is needed.
pub fn mount(context: &Context, name: &Name, directory: &Path, options: &MountOptions) -> Result {
    attach(context, &*context.unlocked(name)?, name, directory, options).map(drop)
}

/// The same, and returns only when the mount has ended, which a signal makes it do.
pub fn mount_in_foreground(
    context: &Context,
    name: &Name,
    directory: &Path,
    options: &MountOptions,
) -> Result {
    drop(context.unlocked(name)?);
    // The server holds the key for as long as the mount needs it, and this process need not.
    let pool = context.take_pool(name.dataset().pool())?;
    let mut server = Server::hold(context, &pool, true)?;
    let mounted = pool.mount(name, directory, options);
    drop(pool);
    server.let_go();
    let outcome = mounted.map_err(Into::into).and_then(|mount| {
        let point = mount.point().clone();
        signals::on_termination(move || {
            if MountPoint::all().is_ok_and(|all| all.contains(&point)) {
                drop(point.detach(true));
            }
        })?;
        mount.serve().about("commit", name)
    });
    context.hide_pool_warnings();
    server.leave(context.pool(name.dataset()).ok().as_deref());
    outcome
}
