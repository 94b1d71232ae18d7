//! The two things that can be mounted: the files of a file system, and a volume as one file.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use fuser::{Config, Filesystem, Session, SessionACL};

use super::adapter::Adapter;
use super::open_files::OpenFiles;
use super::options::MountOptions;
use super::volume_file::VolumeFile;
use crate::engine::Handle;
use crate::user::UserIds;
use crate::vfs::Vfs;
use crate::volume::Volume;
use crate::{Error, Result};

/// What a mount shows.
pub(crate) enum Contents {
    Files(Arc<OpenFiles>),
    Volume(Arc<Volume>),
}

/// The work of answering the kernel until the file system's last mount has gone.
type Answering = Box<dyn FnOnce() -> Result<()> + Send>;

fn greet<F: Filesystem>(file_system: F, device: OwnedFd, threads: usize) -> Result<Session<F>> {
    let mut config = Config::default();
    config.n_threads = Some(threads);
    // The kernel itself keeps other users out unless the mount has `allow_other`.
    Session::from_fd(file_system, device, SessionACL::All, config).map_err(Error::host)
}

impl Contents {
    pub(crate) fn new(handle: Handle, options: &MountOptions) -> Result<Self> {
        let is_volume = handle.head.state()?.settings.volume.is_some();
        Ok(match is_volume {
            true => Self::Volume(Arc::new(Volume::new(handle, options.is_read_only)?)),
            false => Self::Files(OpenFiles::new(Vfs::new(handle, options.is_read_only, options.atime)?)),
        })
    }

    pub(crate) fn handle(&self) -> &Handle {
        match self {
            Self::Files(files) => &files.vfs.handle,
            Self::Volume(volume) => &volume.handle,
        }
    }

    /// The files that the kernel may cache writes to. It caches none to a volume.
    pub(crate) fn files(&self) -> Option<&OpenFiles> {
        if let Self::Files(files) = self { Some(files) } else { None }
    }

    pub(crate) fn is_read_only(&self) -> bool {
        match self {
            Self::Files(files) => files.vfs.is_read_only(),
            Self::Volume(volume) => volume.check_writable().is_err(),
        }
    }

    /// Whether any write that a program was told had succeeded has been lost.
    pub(crate) fn has_lost_writes(&self) -> bool {
        match self {
            Self::Files(files) => files.has_lost_writes(),
            Self::Volume(volume) => volume.has_lost_writes(),
        }
    }

    /// Greets the kernel. A volume's file belongs to `owner`, a user and group.
    pub(crate) fn serve(&self, device: OwnedFd, threads: usize, owner: UserIds) -> Result<Answering> {
        match self {
            Self::Files(files) => {
                let session = greet(Adapter::new(files.clone()), device, threads)?;
                files.connect(session.notifier());
                Ok(Box::new(move || session.run().map_err(Error::host)))
            }
            Self::Volume(volume) => {
                let session = greet(VolumeFile::new(volume.clone(), owner), device, threads)?;
                Ok(Box::new(move || session.run().map_err(Error::host)))
            }
        }
    }

    /// Commits for the last time. The kernel must have let go of the mount.
    pub(crate) fn close(&self) -> Result<()> {
        self.handle().head.set_kernel(None);
        self.handle().stop_caching();
        self.files().map_or_else(|| self.handle().close(), |files| files.vfs.close())
    }
}
