//! What the answers to the kernel's requests have in common.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use fuser::{Generation, INodeNo, ReplyCreate};

use super::convert::{attributes, errno, lifetime, node};
use super::open_files::OpenFiles;
use crate::Result;
use crate::format::ids::Ino;
use crate::vfs::{Creation, Node, Stat, Vfs};

pub(super) struct Adapter {
    pub vfs: Arc<Vfs>,
    pub files: Arc<OpenFiles>,
}

impl Adapter {
    /// Makes a change to the live inodes among `numbers`, unless a command has replaced one.
    pub(super) fn change<T, const N: usize>(
        &self,
        numbers: [INodeNo; N],
        change: impl FnOnce(&Vfs) -> Result<T>,
    ) -> Result<T> {
        let outcome = self.pinned(numbers, change)?;
        self.vfs.handle.sync_if_always().map(|()| outcome)
    }

    /// The same, for a request that has nothing to make durable.
    pub(super) fn pinned<T, const N: usize>(
        &self,
        numbers: [INodeNo; N],
        change: impl FnOnce(&Vfs) -> Result<T>,
    ) -> Result<T> {
        let inos = numbers.map(|number| node(number).writable().unwrap_or(Ino::ROOT));
        self.vfs.handle.pin_inodes(&inos).and_then(|_pinned| change(&self.vfs))
    }

    /// Fails if a command has replaced the inode that the kernel means.
    pub(super) fn check_known(&self, node: Node) -> Result<()> {
        let is_stale =
            node.is_live() && self.vfs.handle.head.inodes.lock().known_generation(node.ino()).is_none();
        if is_stale { Err(rustix::io::Errno::STALE.into()) } else { Ok(()) }
    }

    pub(super) fn make(&self, parent: INodeNo, name: Option<&OsStr>, new: &Creation<'_>) -> Result<Stat> {
        self.change([parent], |vfs| vfs.create(node(parent), name.map(OsStr::as_bytes), new))
    }

    pub(super) fn create_open(
        &self,
        parent: INodeNo,
        name: Option<&OsStr>,
        new: &Creation<'_>,
        reply: ReplyCreate,
    ) {
        let created = self.pinned([parent], |vfs| {
            let stat = vfs.create(node(parent), name.map(OsStr::as_bytes), new)?;
            vfs.handle.sync_if_always().inspect_err(|_| vfs.forget(stat.node, 1))?;
            Ok((self.files.open(stat.node.ino(), 0, false), stat))
        });
        match created {
            Ok(((handle, flags), stat)) => {
                let stat = self.files.hand_out(stat);
                reply.created(
                    lifetime(&stat),
                    &attributes(&stat),
                    Generation(stat.generation),
                    handle,
                    flags,
                );
                if self.files.is_asking(stat.node) {
                    self.files.expire_attributes_soon(stat.node.ino());
                }
            }
            Err(error) => reply.error(errno(error)),
        }
    }

    /// Lists entries while `add` has room. Those before a failure are returned, and the next call meets it first.
    pub(super) fn list(
        &self,
        directory: INodeNo,
        offset: u64,
        hands_out: bool,
        mut add: impl FnMut(u64, &OsStr, &Stat) -> bool,
    ) -> Result<()> {
        let mut has_any = false;
        if offset == 0 {
            self.vfs.note_access(node(directory));
        }
        let listed = self.vfs.list(node(directory), offset, hands_out, |offset, name, stat| {
            has_any = true;
            self.withhold(stat.node);
            !add(offset, OsStr::from_bytes(name), stat)
        });
        if has_any { Ok(()) } else { listed }
    }

    /// Has the kernel ignore the attributes that it is about to be given, if the file is open for writing.
    pub(super) fn withhold(&self, node: Node) {
        if self.files.is_open_for_writing(node) {
            self.files.expire_attributes(node.ino());
        }
    }
}
