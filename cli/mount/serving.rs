//! Mounting, and being a pool's server.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cenote_store::{MountOptions, Name, Servers};

use super::daemon::{self, Role};
use super::logging;
use crate::context::Context;
use crate::failure::{About, Result};
use crate::{signals, text};

/// Takes this process's mounts off their directories. Programs that are using them may go on.
fn detach_own_mounts() {
    Servers::in_this_process().mounts().for_each(|(point, _)| drop(point.detach(true)));
}

/// Mounts. If the pool has no server, this process becomes it, in the background unless `foreground`.
pub fn mount(
    context: &Context,
    name: &Name,
    directory: &Path,
    options: &MountOptions,
    foreground: bool,
) -> Result {
    let parent = match if foreground { None } else { Some(daemon::fork()?) } {
        Some(Role::Parent(child)) => return child.await_ready(),
        Some(Role::Child(parent)) => Some(parent),
        None => None,
    };
    drop(context.unlocked(name)?);
    // The server holds a key for as long as a mount needs it, and this handle would hold it longer.
    let pool = context.take_pool(name.dataset().pool())?;
    logging::to_file(pool.name().as_str());
    let mount = pool.mount(name, directory, options)?;
    drop(pool);
    let mount = match parent {
        Some(parent) => {
            let Some(mount) = mount.leave() else { return Ok(()) };
            signals::on_termination(detach_own_mounts)?;
            parent.release()?;
            mount
        }
        None => {
            let (point, has_detached) = (mount.point().clone(), AtomicBool::new(false));
            signals::on_termination(move || {
                if has_detached.swap(true, SeqCst) {
                    return detach_own_mounts();
                }
                let has_others = Servers::in_this_process().mounts().any(|(other, _)| other != point);
                drop(point.detach(true));
                if has_others {
                    text::say(
                        "this process goes on serving the pool's other mounts; a second signal unmounts them",
                    );
                }
            })?;
            mount
        }
    };
    mount.serve_until_exit().about("commit", name)
}

/// Serves a pool from this process until a signal comes, and then until its mounts have ended.
pub fn serve(context: &Context, pool: &str, memory_bytes: Option<u64>) -> Result {
    let (signalled, signal) = std::sync::mpsc::channel();
    let pool = context.take_pool(pool)?;
    logging::to_stderr();
    let serving = pool.serve(memory_bytes)?;
    signals::on_termination(move || {
        detach_own_mounts();
        let _ = signalled.send(());
    })?;
    let _ = signal.recv();
    serving.finish();
    Ok(())
}
