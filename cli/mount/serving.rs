//! Being a pool's server.

use cenote_store::{Pool, Servers};

use super::logging;
use crate::context::Context;
use crate::failure::Result;
use crate::signals;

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

/// Readies this process to become the server of a pool, and opens that.
pub fn pool_to_serve(context: &Context, name: &str) -> Result<Pool> {
    map_large_buffers();
    context.take_pool(name)
}

/// Serves a pool from this process until a signal comes, and then until its mounts have ended.
pub fn serve(context: &Context, pool: &str, memory_bytes: Option<u64>) -> Result {
    let (signalled, signal) = std::sync::mpsc::channel();
    let pool = pool_to_serve(context, pool)?;
    logging::to_stderr();
    // One whose last mount has just ended may still be answering a command.
    pool.server_process()?;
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
