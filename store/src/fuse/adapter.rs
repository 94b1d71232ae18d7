//! What the answers to the kernel's requests have in common.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use fuser::{Generation, INodeNo, ReplyCreate};
use parking_lot::Mutex;

use super::convert::{attributes, errno, lifetime, node};
use super::open_files::OpenFiles;
use crate::Result;
use crate::format::ids::Ino;
use crate::vfs::{Creation, Node, Stat, Vfs};

pub(super) struct Adapter {
    pub vfs: Arc<Vfs>,
    pub files: Arc<OpenFiles>,
    /// The unlisted directory that each of these threads is about to search the root for.
    sought: Mutex<HashMap<u32, Node>>,
}

impl Adapter {
    pub(super) fn new(files: Arc<OpenFiles>) -> Self {
        Self { vfs: files.vfs.clone(), files, sought: Mutex::default() }
    }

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
        if node.is_live() { self.vfs.handle.known_generations(&[node.ino()]).map(drop) } else { Ok(()) }
    }

    /// Makes a change that hands the kernel a file. `finish` runs while the inodes are still pinned.
    pub(super) fn add_name<T, const N: usize>(
        &self,
        numbers: [INodeNo; N],
        change: impl FnOnce(&Vfs) -> Result<Stat>,
        finish: impl FnOnce(Stat) -> T,
    ) -> Result<T> {
        self.pinned(numbers, |vfs| {
            let stat = change(vfs)?;
            vfs.handle.sync_if_always().inspect_err(|_| vfs.forget(stat.node, 1))?;
            Ok(finish(stat))
        })
    }

    pub(super) fn make<T>(
        &self,
        parent: INodeNo,
        name: Option<&OsStr>,
        new: &Creation<'_>,
        finish: impl FnOnce(Stat) -> T,
    ) -> Result<T> {
        self.add_name([parent], |vfs| vfs.create(node(parent), name.map(OsStr::as_bytes), new), finish)
    }

    pub(super) fn create_open(
        &self,
        parent: INodeNo,
        name: Option<&OsStr>,
        new: &Creation<'_>,
        reply: ReplyCreate,
    ) {
        match self.make(parent, name, new, |stat| (self.files.open(stat.node.ino(), 0, false), stat)) {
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

    /// Notes that a thread has asked for a directory's parent. The kernel does so only to find the path of a
    /// file handle, and then lists the parent for the directory's name. That one listing must show a hidden name.
    pub(super) fn expect_search(&self, directory: Node, thread: u32) {
        if Vfs::unlisted_name(directory).is_some() {
            self.sought.lock().insert(thread, directory);
        }
    }

    /// Lists entries while `add` has room. Those before a failure are returned, and the next call meets it first.
    pub(super) fn list(
        &self,
        thread: u32,
        directory: INodeNo,
        offset: u64,
        hands_out: bool,
        mut add: impl FnMut(u64, &OsStr, &Stat) -> bool,
    ) -> Result<()> {
        if (node(directory), offset) == (Node::ROOT, 0)
            && let Some(sought) = { self.sought.lock().remove(&thread) }
            && let Some(name) = Vfs::unlisted_name(sought)
        {
            // It takes the place of `.`, and the search ends at it.
            return self.vfs.stat(sought).map(|stat| _ = add(1, OsStr::from_bytes(name), &stat));
        }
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
