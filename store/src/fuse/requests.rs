//! The kernel's requests, passed on to the file system.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, CopyFileRangeFlags, Errno, FallocateFlags, FileHandle, Filesystem, FopenFlags, Generation,
    INodeNo, InitFlags, IoctlFlags, KernelConfig, LockOwner, OpenAccMode, OpenFlags, Owner, RenameFlags,
    ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry,
    ReplyIoctl, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, TimeOrNow, WriteFlags,
    XattrFlags,
};

use super::adapter::Adapter;
use super::convert::{
    attributes, caller, creation, errno, kind, lifetime, node, reply_attributes, reply_data, reply_empty,
    reply_entry, reply_offset, reply_xattr, search, timestamp,
};
use crate::engine::Origin;
use crate::format::UNIT;
use crate::format::inode::{FileType, MAX_NAME_BYTES};
use crate::vfs::{Cause, Changes, Creation, Existence, Rename, Vfs};

pub(super) const MAX_REQUEST_BYTES: u32 = 1 << 20;
/// The least that an empty file takes, from which `df -i` is told how many more would fit.
const INODE_BYTES: u64 = 512;

/// Whether making the kernel drop a file's pages also waits for the writes that are on their way, as it does from Linux 6.16 on.
static EVICTION_WAITS: LazyLock<bool> = LazyLock::new(|| {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    release.split(|c: char| !c.is_ascii_digit()).map_while(|number| number.parse::<u32>().ok()).ge([6, 16])
});

/// Whether reads through a handle count as accesses. The kernel also reads to fill in a page that is partly written.
fn sets_atime(flags: OpenFlags) -> bool {
    flags.acc_mode() != OpenAccMode::O_WRONLY && flags.0 & libc::O_NOATIME == 0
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
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP
            // Without this, the kernel asks for an extended attribute before every write.
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2;
        self.files
            .can_bypass
            .store(config.capabilities().contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP), SeqCst);
        // The kernel enforces access control lists, and leaves the umask to whoever knows the default list.
        config
            .add_capabilities(InitFlags::FUSE_POSIX_ACL | InitFlags::FUSE_DONT_MASK)
            .map_err(|_| io::Error::other("the kernel's FUSE has no access control lists"))?;
        // With this, the kernel looks up the node of a file handle that it has forgotten.
        let _ = config.add_capabilities(InitFlags::FUSE_EXPORT_SUPPORT);
        // Each of these only makes the mount faster.
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = config.set_max_write(MAX_REQUEST_BYTES);
        let _ = config.set_max_background(256);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        if name == ".." {
            self.expect_search(node(parent), request.pid());
        }
        reply_entry(
            reply,
            self.check_known(node(parent))
                .and_then(|()| self.vfs.lookup(node(parent), name.as_bytes()))
                .inspect(|stat| self.withhold(stat.node)),
        );
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.vfs.forget(node(ino), lookups);
    }

    fn getattr(&self, _: &Request, ino: INodeNo, handle: Option<FileHandle>, reply: ReplyAttr) {
        let node = node(ino);
        match handle.map_or(Ok(false), |handle| self.files.needs_leave(handle)) {
            Ok(true) => self.files.aside(move |files| {
                reply_attributes(reply, files.give_leave(node.ino()).and_then(|()| files.vfs.stat(node)))
            }),
            Ok(false) if handle.is_none() && self.files.needs_counting(node) => {
                self.files.aside(move |files| reply_attributes(reply, files.count_blocks(node)))
            }
            Ok(false) => {
                if self.files.is_asking(node) {
                    self.files.expire_attributes(node.ino());
                }
                reply_attributes(reply, self.vfs.stat(node).map(|stat| self.files.hand_out(stat)));
            }
            Err(lost) => reply.error(lost),
        }
    }

    fn setattr(
        &self,
        request: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        changed: Option<SystemTime>,
        handle: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        drops_privileges: bool,
        reply: ReplyAttr,
    ) {
        // For a file whose writes it caches, the kernel fills in the present time itself.
        let is_touch = matches!(accessed, Some(TimeOrNow::Now))
            && modified
                .is_some_and(|it| it == TimeOrNow::Now || Some(it) == changed.map(TimeOrNow::SpecificTime));
        let (accessed, modified, changed) =
            (accessed.map(timestamp), modified.map(timestamp), changed.map(Into::into));
        // A request that sets nothing is how the kernel asks for the set-ID bits to be cleared before `fallocate` or a range copy.
        let sets_only_times = (mode, uid, gid, size) == (None, None, None, None);
        let is_empty = sets_only_times && (accessed, modified) == (None, None);
        let (node, caller) = (node(ino), caller(request));
        let unprivileged = (drops_privileges || (is_empty && changed.is_none())).then_some(&caller);
        let cause = match sets_only_times {
            // A program that sets times names no handle, and the kernel does when it passes on those of a write.
            true if is_empty || (handle.is_some() && accessed.is_none()) => Cause::Write,
            true if is_touch => Cause::Touch,
            _ => Cause::Choice,
        };
        let changes = Changes { mode, uid, gid, size, accessed, modified, changed, unprivileged, cause };
        let changed = self.change([ino], |vfs| vfs.set_attributes(node, &changes));
        size.filter(|_| changed.is_ok()).inspect(|&size| self.files.note_size(node.ino(), size));
        reply_attributes(reply, changed.map(|stat| self.files.hand_out(stat)));
        if self.files.is_asking(node) {
            self.files.expire_attributes_soon(node.ino());
        }
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        self.vfs.note_access(node(ino));
        match self.vfs.read_link(node(ino)) {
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
        umask: u32,
        device: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let device = (rustix::fs::major(device.into()), rustix::fs::minor(device.into()));
        let new = FileType::of_mode(mode)
            .map(|file_type| Creation { device, ..creation(file_type, mode, umask, owner) });
        reply_entry(reply, new.and_then(|new| self.make(parent, Some(name), &new, |stat| stat)));
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let new = creation(FileType::Directory, mode, umask, owner);
        reply_entry(reply, self.make(parent, Some(name), &new, |stat| stat));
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
        let new = Creation {
            target: target.as_os_str().as_bytes(),
            ..creation(FileType::Symlink, 0o777, 0, owner)
        };
        reply_entry(reply, self.make(parent, Some(name), &new, |stat| stat));
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        self.create_open(parent, Some(name), &creation(FileType::File, mode, umask, owner), reply);
    }

    fn tmpfile(
        &self,
        _: &Request,
        parent: INodeNo,
        mode: u32,
        umask: u32,
        _: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        self.create_open(parent, None, &creation(FileType::File, mode, umask, owner), reply);
    }

    fn link(&self, _: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        reply_entry(
            reply,
            self.add_name(
                [ino, parent],
                |vfs| vfs.link(node(ino), node(parent), name.as_bytes()),
                |stat| stat,
            ),
        );
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        reply_empty(reply, self.change([parent], |vfs| vfs.remove(node(parent), name.as_bytes(), false)));
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        reply_empty(reply, self.change([parent], |vfs| vfs.remove(node(parent), name.as_bytes(), true)));
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        whiteout: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let how = match flags - RenameFlags::RENAME_WHITEOUT {
            RenameFlags::RENAME_NOREPLACE => Rename::Refuse,
            RenameFlags::RENAME_EXCHANGE => Rename::Exchange,
            flags if flags.is_empty() => Rename::Replace,
            _ => return reply.error(Errno::EINVAL),
        };
        let (from, to) = ((node(parent), name.as_bytes()), (node(new_parent), new_name.as_bytes()));
        let whiteout = whiteout.map(|owner| creation(FileType::CharDevice, 0, 0, owner));
        reply_empty(
            reply,
            self.change([parent, new_parent], |vfs| vfs.rename(from, to, how, whiteout.as_ref())),
        );
    }

    fn open(&self, _: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let node = node(ino);
        // Only a read that reaches the server can change an access time.
        let drops_cache = sets_atime(flags) && self.vfs.awaits_access(node);
        let opened = match flags.acc_mode() {
            OpenAccMode::O_RDONLY => {
                let known = self.check_known(node).and_then(|()| self.vfs.check_present(node));
                known.map(|()| (FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE))
            }
            _ => self.pinned([ino], |vfs| {
                let size = node
                    .writable()
                    .and_then(|_| vfs.check_writable())
                    .and_then(|()| vfs.stat(node))?
                    .inode
                    .size;
                let only_appends = vfs.check_may_open(node, flags.0 & libc::O_APPEND != 0)?;
                let opened = self.files.open(node.ino(), size, only_appends);
                if size == 0 || self.files.is_asking(node) {
                    self.files.expire_attributes(node.ino());
                }
                Ok(opened)
            }),
        };
        match opened {
            Ok((handle, flags)) if drops_cache => reply.opened(handle, flags - FopenFlags::FOPEN_KEEP_CACHE),
            Ok((handle, flags)) => reply.opened(handle, flags),
            Err(error) => reply.error(errno(error)),
        }
    }

    /// The kernel has written the file's cache back by now.
    fn flush(&self, _: &Request, _: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        match self.files.check(handle) {
            Ok(()) => reply.ok(),
            Err(lost) => reply.error(lost),
        }
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.files.release(handle);
        reply.ok();
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        if sets_atime(flags) {
            self.vfs.note_access(node(ino));
        }
        reply_data(reply, |deliver| {
            self.check_known(node(ino)).and_then(|()| self.vfs.read(node(ino), offset, size.into(), deliver))
        });
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        flags: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (node, caller) = (node(ino), caller(request));
        let unprivileged = flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID).then_some(&caller);
        // The handle knows its file's generation, which must not change before the write is made.
        let _pinned = self.vfs.handle.pin_inodes(&[]);
        let written = if flags.contains(WriteFlags::FUSE_WRITE_CACHE) {
            self.files.write_back(node.ino(), handle, offset, bytes)
        } else {
            self.files.check(handle).and_then(|()| {
                let is_set_id =
                    || self.vfs.stat(node).is_ok_and(|stat| stat.inode.attributes.mode & 0o6000 != 0);
                let drops_set_id = unprivileged.is_some() && is_set_id();
                self.vfs.write(node, offset, bytes, Origin::Program, unprivileged).map_err(errno)?;
                self.files.note_written(node.ino(), offset, bytes.len() as u64);
                if drops_set_id {
                    self.files.expire_attributes(node.ino());
                }
                self.vfs.handle.sync_if_always().map_err(errno)
            })
        };
        match written {
            Ok(()) => reply.written(bytes.len() as u32),
            Err(errno) => reply.error(errno),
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
            if (mode - FallocateFlags::FALLOC_FL_KEEP_SIZE).is_empty() { Vfs::allocate } else { Vfs::zero };
        reply_empty(reply, self.change([ino], |vfs| change(vfs, node(ino), offset, length, keeps_size)));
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
        match self.change([from, to], |vfs| vfs.share((node(from), start), (node(to), at), length)) {
            // The kernel then copies the bytes itself.
            Ok(0) => reply.error(Errno::EOPNOTSUPP),
            Ok(bytes) => reply.written(bytes as u32),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn lseek(&self, _: &Request, ino: INodeNo, _: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        let Ok((offset, sought)) = search(offset, whence) else { return reply.error(Errno::ENXIO) };
        let node = node(ino);
        if !self.files.is_open_for_writing(node) {
            reply_offset(reply, self.vfs.seek(node, offset, sought));
        } else if *EVICTION_WAITS {
            // The kernel asks without passing on its cached writes, and a hole reported over one would make `cp` drop it.
            self.files.aside(move |files| {
                files.evict(node.ino());
                reply_offset(reply, files.vfs.seek(node, offset, sought));
            });
        } else {
            // The kernel then answers this and all later searches itself, as if no file had holes.
            reply.error(Errno::ENOSYS);
        }
    }

    fn fsync(&self, _: &Request, ino: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        let (node, size) = (node(ino), self.vfs.stat(node(ino)).map(|stat| stat.inode.size));
        match (self.vfs.handle.sync(), self.files.check_sync(node, handle)) {
            (_, Err(lost)) => reply.error(lost),
            (synced, Ok(())) => {
                reply_empty(reply, synced.and(size).map(|size| self.files.note_size(node.ino(), size)))
            }
        }
    }

    fn fsyncdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply_empty(reply, self.vfs.handle.sync());
    }

    fn readdir(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        match self.list(request.pid(), ino, offset, false, |offset, name, stat| {
            reply.add(INodeNo(stat.node.0), offset, kind(stat), name)
        }) {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn readdirplus(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let listed = self.list(request.pid(), ino, offset, true, |offset, name, stat| {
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

    fn ioctl(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        command: u32,
        input: &[u8],
        output_bytes: u32,
        reply: ReplyIoctl,
    ) {
        self.control(ino, command, input, output_bytes, caller(request), reply);
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.vfs.usage() {
            Ok(usage) => {
                let (used, available, unit) = (usage.used_bytes, usage.available_bytes, UNIT as u64);
                let (free, files) =
                    (available / unit, (usage.files + available / INODE_BYTES, available / INODE_BYTES));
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
        reply_xattr(reply, size, self.vfs.xattr(node(ino), name.as_bytes()).map(Into::into));
    }

    fn listxattr(&self, request: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        reply_xattr(reply, size, self.vfs.xattr_names(node(ino), request.uid() == Some(0)));
    }

    fn setxattr(
        &self,
        request: &Request,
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
        let set =
            |vfs: &Vfs| vfs.set_xattr(node(ino), name.as_bytes(), Some(value), existence, &caller(request));
        reply_empty(reply, self.change([ino], set));
    }

    fn removexattr(&self, request: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let remove =
            |vfs: &Vfs| vfs.set_xattr(node(ino), name.as_bytes(), None, Existence::Present, &caller(request));
        reply_empty(reply, self.change([ino], remove));
    }
}
