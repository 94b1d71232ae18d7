//! Mounting, and being a pool's server.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cenote_store::{Error, Mount, MountOptions, MountPoint, Name, Pool, Servers};

use super::daemon::{self, Parent, Role};
use super::logging;
use crate::context::Context;
use crate::failure::{About, Exit, Result};
use crate::{signals, text};

/// Keeps glibc mapping the FUSE library's buffers, which have 16 MiB for each thread and are mostly
/// never touched. Once one has been freed, it would take them from the heap and write zeros to them.
#[cfg_attr(target_env = "gnu", expect(unsafe_code, reason = "mallopt has no safe wrapper"))]
fn map_large_buffers() {
    // SAFETY: these calls only set numbers, and no other thread is running.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 8 << 20);
        // Setting that also stops glibc from raising this, and records would be faulted in again and again.
        libc::mallopt(libc::M_TRIM_THRESHOLD, 15 << 20);
    }
}

/// Takes this process's mounts off their directories, and ends its shares. Programs that are using the mounts may go on.
pub fn stop_serving() {
    let servers = Servers::in_this_process();
    let mut points: Vec<_> = servers.mounts().filter(|(_, is_here)| *is_here).collect();
    // A mount that lies inside another goes first.
    points.reverse();
    points.iter().for_each(|(point, _)| drop(point.detach(true)));
    servers.unshare_all();
}

/// Readies this process to become the server of a pool, and opens that with `name` unlocked.
pub fn pool_to_serve(context: &Context, name: &Name) -> Result<Pool> {
    map_large_buffers();
    drop(context.unlocked(name)?);
    // The server holds a key for as long as a mount or share needs it, and the context's handle would hold it longer.
    let pool = context.take_pool(name.dataset().pool())?;
    logging::to_file(pool.name().as_str());
    Ok(pool)
}

/// Mounts from a child process, which becomes the pool's server if that has none.
/// In the `foreground`, the command returns only when the mount has ended.
pub fn mount(
    context: &Context,
    name: &Name,
    directory: &Path,
    options: &MountOptions,
    foreground: bool,
) -> Result {
    let parent = match daemon::fork()? {
        Role::Parent(child) => {
            foreground.then(|| child.forward_signals()).transpose()?;
            return child.await_release();
        }
        Role::Child(parent) => parent,
    };
    foreground.then(|| parent.share_fate()).transpose()?;
    let mount = pool_to_serve(context, name)?.mount(name, directory, options)?;
    if foreground {
        return stay_with(mount, parent, name);
    }
    let Some(mount) = mount.leave() else { return Ok(()) };
    signals::on_termination(stop_serving)?;
    parent.release(Exit::Success)?;
    // Whoever unmounts hears how that went, and so does the log.
    mount.serve_until_exit(drop).about("commit", name)
}

/// Keeps the command waiting until its mount has ended, which a signal makes it do.
fn stay_with(mount: Mount, parent: Parent, name: &Name) -> Result {
    static IS_RELEASED: AtomicBool = AtomicBool::new(false);
    let point = mount.point().clone();
    signals::on_termination(move || {
        if IS_RELEASED.load(SeqCst) {
            stop_serving();
        } else if MountPoint::all().is_ok_and(|all| all.contains(&point)) {
            drop(point.detach(true));
        }
    })?;
    let go_to_background = |outcome: Result<(), Error>| {
        let exit = outcome
            .about("commit", name)
            .inspect_err(|failure| text::say(failure))
            .map_or_else(|failure| failure.exit(), |()| Exit::Success);
        IS_RELEASED.store(parent.release(exit).is_ok(), SeqCst);
    };
    mount.serve_until_exit(go_to_background).about("commit", name)
}

/// Serves a pool from this process until a signal comes, and then until its mounts have ended.
pub fn serve(context: &Context, pool: &str, memory_bytes: Option<u64>) -> Result {
    map_large_buffers();
    let (signalled, signal) = std::sync::mpsc::channel();
    let pool = context.take_pool(pool)?;
    logging::to_stderr();
    let serving = pool.serve(memory_bytes)?;
    signals::on_termination(move || {
        stop_serving();
        let _ = signalled.send(());
    })?;
    // A service manager starts what depends on the server only after this.
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    let _ = signal.recv();
    serving.finish();
    Ok(())
}
