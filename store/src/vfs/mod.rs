//! A mounted dataset or snapshot as a POSIX file system: its calls, by node, on top of the engine.

mod access_times;
mod attributes;
mod data;
mod flags;
mod names;
mod nodes;
mod snapshots;
mod usage;

use parking_lot::Mutex;
use rustix::io::Errno;

pub(crate) use attributes::{Caller, Cause, Changes, Existence};
pub(crate) use names::{Creation, Rename};
pub(crate) use nodes::{Node, Stat};

use self::snapshots::Snapshots;
use crate::Result;
use crate::dataset::catalog::Catalog;
use crate::dataset::inherited::Atime;
use crate::engine::{Handle, State};

pub(crate) struct Vfs {
    pub handle: Handle,
    snapshots: Mutex<Snapshots>,
    /// Whether it was mounted read-only. The `readonly` property is apart from this.
    is_read_only: bool,
    /// What a mount option has put in the place of the `atime` and `relatime` properties.
    atime: Option<Atime>,
    /// Mixed into its inodes' generations. It comes from the dataset's guid, so that a file handle fits no other dataset.
    generation_salt: u32,
}

impl Vfs {
    pub(crate) fn new(handle: Handle, is_read_only: bool, atime: Option<Atime>) -> Result<Self> {
        // If there is no room for that yet, the log stays, and the mount shows what it holds.
        handle.recover()?;
        let is_read_only = is_read_only || handle.check_writable().is_err();
        let (store, id) = (&handle.engine.store, handle.head.state()?.dataset.id);
        let view = store.view()?;
        let guid = Catalog(&store.pool_tree(view.root.catalog.clone())).dataset(id)?.guid;
        let generation_salt = guid.number() as u32;
        Ok(Self { handle, snapshots: Mutex::default(), is_read_only, atime, generation_salt })
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.is_read_only { Err(Errno::ROFS.into()) } else { self.handle.check_writable() }
    }

    fn change<T>(&self, change: impl FnMut(&mut State) -> Result<T>) -> Result<T> {
        if self.is_read_only { Err(Errno::ROFS.into()) } else { self.handle.change(change) }
    }

    /// Lets go of what is kept only for a while. A background thread calls this now and then.
    pub(crate) fn tick(&self) {
        self.snapshots.lock().expire(false);
    }

    /// Commits for the last time. The kernel must have let go of the mount.
    pub(crate) fn close(&self) -> Result<()> {
        self.snapshots.lock().expire(true);
        self.handle.close()
    }
}
