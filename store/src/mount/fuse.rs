//! The kernel's requests, passed on to the live file system.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use crossbeam_channel::Sender;
use fuser::{
    BsdFileFlags, CopyFileRangeFlags, Errno, FallocateFlags, FileHandle, Filesystem, FopenFlags, Generation,
    INodeNo, InitFlags, KernelConfig, LockOwner, Notifier, OpenAccMode, OpenFlags, Owner, RenameFlags,
    ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry,
    ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, TimeOrNow, WriteFlags, XattrFlags,
};

use super::convert::{
    attributes, creation, errno, kind, lifetime, node, reply_empty, reply_entry, reply_xattr, timestamp,
};
use super::losses::{Losses, is_for_writing};
use super::seek::Search;
use crate::Result;
use crate::format::UNIT;
use crate::format::inode::{FileType, MAX_NAME_BYTES};
use crate::live::{Changes, Creation, Existence, Live, Origin, Rename, Seek, Stat};

const MAX_REQUEST_BYTES: u32 = 1 << 20;
/// The least that an empty file takes, from which `df -i` is told how many more would fit.
const INODE_BYTES: u64 = 512;

pub(super) struct Adapter {
    pub live: Arc<Live>,
    pub searches: Sender<Search>,
    pub kernel: Arc<OnceLock<Notifier>>,
    pub losses: Losses,
}

impl Adapter {
    fn create_open(&self, parent: INodeNo, name: Option<&OsStr>, new: &Creation<'_>, reply: ReplyCreate) {
        match self.live.create(node(parent), name.map(OsStr::as_bytes), new) {
            Ok(stat) => {
                let handle = self.losses.new_handle(self.live.open_for_writing(stat.node).is_ok());
                reply.created(
                    lifetime(&stat),
                    &attributes(&stat),
                    Generation(stat.generation),
                    handle,
                    FopenFlags::FOPEN_KEEP_CACHE,
                );
            }
            Err(error) => reply.error(errno(error)),
        }
    }

    /// Lists entries while `add` has room. Those before a failure are returned, and the next call meets it first.
    fn list(
        &self,
        directory: INodeNo,
        offset: u64,
        hands_out: bool,
        mut add: impl FnMut(u64, &OsStr, &Stat) -> bool,
    ) -> Result<()> {
        let mut has_any = false;
        let listed = self.live.list(node(directory), offset, hands_out, |offset, name, stat| {
            has_any = true;
            !add(offset, OsStr::from_bytes(name), stat)
        });
        if has_any { Ok(()) } else { listed }
    }

    fn reply_attributes(&self, ino: INodeNo, reply: ReplyAttr, outcome: Result<Stat>) {
        match outcome {
            Ok(stat) if self.losses.is_untold(ino) => reply.attr(&Duration::ZERO, &attributes(&stat)),
            Ok(stat) => reply.attr(lifetime(&stat), &attributes(&stat)),
            Err(error) => reply.error(errno(error)),
        }
    }
}

/// Locks are left to the kernel, which is the only one to know of the mount.
impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let wanted = InitFlags::FUSE_WRITEBACK_CACHE
            | InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_READDIRPLUS_AUTO
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_ASYNC_DIO
            | InitFlags::FUSE_CACHE_SYMLINKS
            // Without this, the kernel asks for an extended attribute before every write.
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2;
        // Each of these only makes the mount faster.
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = config.set_max_write(MAX_REQUEST_BYTES);
        let _ = config.set_max_background(256);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        reply_entry(reply, self.live.lookup(node(parent), name.as_bytes()));
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        if self.live.forget(node(ino), lookups) {
            self.losses.clear(ino);
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, handle: Option<FileHandle>, reply: ReplyAttr) {
        match handle.map_or(Ok(()), |handle| self.losses.on_write(ino, handle)) {
            Ok(()) => self.reply_attributes(ino, reply, self.live.stat(node(ino))),
            Err(lost) => reply.error(lost),
        }
    }

    fn setattr(
        &self,
        _: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        changed: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        drops_privileges: bool,
        reply: ReplyAttr,
    ) {
        let (accessed, modified, changed) =
            (accessed.map(timestamp), modified.map(timestamp), changed.map(Into::into));
        let changes = Changes { mode, uid, gid, size, accessed, modified, changed, drops_privileges };
        if size == Some(0) {
            self.losses.clear(ino);
        }
        self.reply_attributes(ino, reply, self.live.set_attributes(node(ino), &changes));
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        match self.live.read_link(node(ino)) {
            Ok(target) => reply.data(&target),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn mknod(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        device: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let device = (rustix::fs::major(device.into()), rustix::fs::minor(device.into()));
        let new =
            FileType::of_mode(mode).map(|file_type| Creation { device, ..creation(file_type, mode, owner) });
        reply_entry(reply, new.and_then(|new| self.live.create(node(parent), Some(name.as_bytes()), &new)));
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let new = creation(FileType::Directory, mode, owner);
        reply_entry(reply, self.live.create(node(parent), Some(name.as_bytes()), &new));
    }

    fn symlink(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let new =
            Creation { target: target.as_os_str().as_bytes(), ..creation(FileType::Symlink, 0o777, owner) };
        reply_entry(reply, self.live.create(node(parent), Some(name.as_bytes()), &new));
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        _: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        self.create_open(parent, Some(name), &creation(FileType::File, mode, owner), reply);
    }

    fn tmpfile(
        &self,
        _: &Request,
        parent: INodeNo,
        mode: u32,
        _: u32,
        _: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        self.create_open(parent, None, &creation(FileType::File, mode, owner), reply);
    }

    fn link(&self, _: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        reply_entry(reply, self.live.link(node(ino), node(parent), name.as_bytes()));
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        reply_empty(reply, self.live.remove(node(parent), name.as_bytes(), false));
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        reply_empty(reply, self.live.remove(node(parent), name.as_bytes(), true));
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let how = match flags {
            RenameFlags::RENAME_NOREPLACE => Rename::Refuse,
            RenameFlags::RENAME_EXCHANGE => Rename::Exchange,
            _ if flags.is_empty() => Rename::Replace,
            _ => return reply.error(Errno::EINVAL),
        };
        reply_empty(
            reply,
            self.live.rename((node(parent), name.as_bytes()), (node(new_parent), new_name.as_bytes()), how),
        );
    }

    fn open(&self, _: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let opened = match flags.acc_mode() {
            OpenAccMode::O_RDONLY => Ok(false),
            _ => self.live.open_for_writing(node(ino)).map(|()| true),
        };
        match opened {
            Ok(writes) => reply.opened(self.losses.new_handle(writes), FopenFlags::FOPEN_KEEP_CACHE),
            Err(error) => reply.error(errno(error)),
        }
    }

    /// The kernel has written the file's cache back by now.
    fn flush(&self, _: &Request, ino: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        match self.losses.on_close(ino, handle) {
            Ok(()) => reply.ok(),
            Err(lost) => reply.error(lost),
        }
    }

    fn release(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        if is_for_writing(handle) {
            self.live.close_for_writing(node(ino));
        }
        reply.ok();
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let mut reply = Some(reply);
        let read = self.live.read(node(ino), offset, size.into(), |slices| {
            reply.take().into_iter().for_each(|reply| reply.data_vectored(slices))
        });
        if let (Some(reply), Err(error)) = (reply, read) {
            reply.error(errno(error));
        }
    }

    fn write(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        flags: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let origin = match flags.contains(WriteFlags::FUSE_WRITE_CACHE) {
            true => Origin::Cache,
            false => {
                Origin::Program { drops_privileges: flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID) }
            }
        };
        match self.live.write(node(ino), offset, bytes, origin) {
            Ok(()) => reply.written(bytes.len() as u32),
            Err(error)
                if origin == Origin::Cache
                    && matches!(error.errno(), libc::ENOSPC | libc::EDQUOT | libc::EROFS) =>
            {
                self.losses.note(ino, errno(error));
                // Without this, only `fsync` and `close` hear of it.
                let _ = self.kernel.get().map(|kernel| kernel.inval_inode(ino, -1, 0));
                reply.written(bytes.len() as u32);
            }
            Err(error) => reply.error(errno(error)),
        }
    }

    fn fallocate(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let Some(mode) = FallocateFlags::from_bits(mode) else { return reply.error(Errno::EOPNOTSUPP) };
        let keeps_size = mode.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE);
        let change =
            if (mode - FallocateFlags::FALLOC_FL_KEEP_SIZE).is_empty() { Live::allocate } else { Live::zero };
        reply_empty(reply, change(&self.live, node(ino), offset, length, keeps_size));
    }

    fn copy_file_range(
        &self,
        _: &Request,
        from: INodeNo,
        _: FileHandle,
        start: u64,
        to: INodeNo,
        _: FileHandle,
        at: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        match self.live.share((node(from), start), (node(to), at), length) {
            // The kernel then copies the bytes itself.
            Ok(0) => reply.error(Errno::EOPNOTSUPP),
            Ok(bytes) => reply.written(bytes as u32),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn lseek(&self, _: &Request, ino: INodeNo, _: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        let (sought, offset) = match (whence, u64::try_from(offset)) {
            (libc::SEEK_DATA, Ok(offset)) => (Seek::Data, offset),
            (libc::SEEK_HOLE, Ok(offset)) => (Seek::Hole, offset),
            _ => return reply.error(Errno::ENXIO),
        };
        let search = Search { node: node(ino), offset, sought, reply };
        if self.live.is_open_for_writing(search.node) {
            drop(self.searches.send(search));
        } else {
            search.answer(&self.live);
        }
    }

    fn fsync(&self, _: &Request, ino: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        match (self.live.sync(), self.losses.on_sync(ino, handle)) {
            (_, Err(lost)) => reply.error(lost),
            (synced, Ok(())) => reply_empty(reply, synced),
        }
    }

    fn fsyncdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply_empty(reply, self.live.sync());
    }

    fn readdir(&self, _: &Request, ino: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        match self.list(ino, offset, false, |offset, name, stat| {
            reply.add(INodeNo(stat.node.0), offset, kind(stat), name)
        }) {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn readdirplus(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let listed = self.list(ino, offset, true, |offset, name, stat| {
            reply.add(
                INodeNo(stat.node.0),
                offset,
                name,
                lifetime(stat),
                &attributes(stat),
                Generation(stat.generation),
            )
        });
        match listed {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.live.space() {
            Ok((used, available)) => {
                let (unit, total) = (UNIT as u64, used.saturating_add(available));
                let (free, files) = (available / unit, (total / INODE_BYTES, available / INODE_BYTES));
                reply.statfs(
                    used.div_ceil(unit) + free,
                    free,
                    free,
                    files.0,
                    files.1,
                    UNIT as u32,
                    MAX_NAME_BYTES as u32,
                    UNIT as u32,
                );
            }
            Err(error) => reply.error(errno(error)),
        }
    }

    fn getxattr(&self, _: &Request, ino: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        reply_xattr(reply, size, self.live.xattr(node(ino), name.as_bytes()).map(Into::into));
    }

    fn listxattr(&self, request: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        reply_xattr(reply, size, self.live.xattr_names(node(ino), request.uid() == Some(0)));
    }

    fn setxattr(
        &self,
        _: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let existence = match XattrFlags::from_bits_truncate(flags) {
            XattrFlags::XATTR_CREATE => Existence::Absent,
            XattrFlags::XATTR_REPLACE => Existence::Present,
            _ => Existence::Either,
        };
        reply_empty(reply, self.live.set_xattr(node(ino), name.as_bytes(), Some(value), existence));
    }

    fn removexattr(&self, _: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        reply_empty(reply, self.live.set_xattr(node(ino), name.as_bytes(), None, Existence::Present));
    }
}
