//! FUSE: mounting a directory, and answering the kernel's requests from a [`Vfs`](crate::vfs::Vfs).
//!
//! Whoever asks for a mount makes it, in its own namespace and with its own rights, and
//! hands the open `/dev/fuse` to the pool's server, which answers the requests.

mod adapter;
mod convert;
mod device;
mod open_files;
mod options;
mod requests;
mod table;
mod written;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use fuser::{Config, Session, SessionACL};

pub(crate) use device::mount;
pub(crate) use open_files::OpenFiles;
pub use options::MountOptions;
pub use table::MountPoint;

use self::adapter::Adapter;
use crate::{Error, Result};

/// Greets the kernel, and returns the work of answering it until the file system's last mount has gone.
pub(crate) fn serve(
    files: &Arc<OpenFiles>,
    device: OwnedFd,
    threads: usize,
) -> Result<impl FnOnce() -> Result<()> + use<>> {
    let mut config = Config::default();
    config.n_threads = Some(threads);
    // The kernel itself keeps other users out unless the mount has `allow_other`.
    let adapter = Adapter { vfs: files.vfs.clone(), files: files.clone() };
    let session = Session::from_fd(adapter, device, SessionACL::All, config).map_err(Error::host)?;
    files.connect(session.notifier());
    Ok(move || session.run().map_err(Error::host))
}
