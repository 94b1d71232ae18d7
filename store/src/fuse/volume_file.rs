//! The kernel's requests to a volume that is mounted as one file.
//!
//! Every read and write bypasses the kernel's cache. A loop device above it has a cache of its own.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FallocateFlags, FileHandle, Filesystem, FopenFlags, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenAccMode, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyLseek, ReplyOpen,
    ReplyStatfs, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use parking_lot::Mutex;

use super::convert::{attributes, errno, reply_data, reply_empty, reply_offset, search};
use super::requests::MAX_REQUEST_BYTES;
use crate::Result;
use crate::format::UNIT;
use crate::format::inode::{Attributes, MAX_NAME_BYTES};
use crate::user::UserIds;
use crate::vfs::{Node, Stat};
use crate::volume::Volume;

pub(super) struct VolumeFile {
    volume: Arc<Volume>,
    /// The file's mode, user and group. They belong to this mount, as a device node's belong to the host.
    access: Mutex<(u32, u32, u32)>,
}

impl VolumeFile {
    /// The file starts as `owner`'s alone.
    pub(super) fn new(volume: Arc<Volume>, owner: UserIds) -> Self {
        Self { volume, access: Mutex::new((0o600, owner.uid, owner.gid)) }
    }

    /// The kernel is not to keep these, since `set volsize` and `rollback` change them.
    fn reply_attributes(&self, reply: ReplyAttr) {
        match self.volume.image() {
            Ok(mut inode) => {
                let (mode, uid, gid) = *self.access.lock();
                inode.attributes = Attributes { mode, uid, gid, ..inode.attributes };
                // Blocks in memory are not counted yet, and programs take a file without any for one big hole.
                inode.allocated_bytes = inode.allocated_bytes.max(UNIT as u64);
                reply.attr(&Duration::ZERO, &attributes(&Stat { node: Node::ROOT, generation: 0, inode }));
            }
            Err(error) => reply.error(errno(error)),
        }
    }

    /// The part of a range that lies within the volume.
    fn clamp(&self, offset: u64, length: u64) -> Result<(u64, u64)> {
        let size = self.volume.image()?.size;
        Ok((offset.min(size), length.min(size.saturating_sub(offset))))
    }
}

impl Filesystem for VolumeFile {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let wanted = InitFlags::FUSE_ASYNC_DIO | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = config.set_max_write(MAX_REQUEST_BYTES);
        Ok(())
    }

    fn getattr(&self, _: &Request, _: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.reply_attributes(reply);
    }

    /// Only `volsize` changes the size. A program that truncates a file counts on finding zeros, so that is refused.
    fn setattr(
        &self,
        _: &Request,
        _: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        if size.is_some_and(|size| self.volume.image().is_ok_and(|image| image.size != size)) {
            return reply.error(Errno::EPERM);
        }
        let mut access = self.access.lock();
        *access = (mode.unwrap_or(access.0) & 0o666, uid.unwrap_or(access.1), gid.unwrap_or(access.2));
        drop(access);
        self.reply_attributes(reply);
    }

    fn open(&self, _: &Request, _: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let is_for_writing = flags.acc_mode() != OpenAccMode::O_RDONLY;
        match is_for_writing.then(|| self.volume.check_writable()) {
            Some(Err(error)) => reply.error(errno(error)),
            _ => reply.opened(
                FileHandle(0),
                FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES,
            ),
        }
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        reply_data(reply, |deliver| {
            let (offset, length) = self.clamp(offset, size.into())?;
            self.volume.read(offset, length, deliver)
        });
    }

    /// As on a disk, a write that crosses the end is cut short, and one beyond it finds no space.
    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let written = self.clamp(offset, bytes.len() as u64).and_then(|(_, length)| {
            let part = if length == 0 { bytes } else { &bytes[..length as usize] };
            self.volume.write(offset, part).map(|()| part.len() as u32)
        });
        match written {
            Ok(length) => reply.written(length),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn fallocate(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let Some(mode) = FallocateFlags::from_bits(mode) else { return reply.error(Errno::EOPNOTSUPP) };
        let keeps_size = mode.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE);
        if (mode - FallocateFlags::FALLOC_FL_KEEP_SIZE).is_empty() {
            // Only `refreservation` sets space aside.
            return reply.error(Errno::EOPNOTSUPP);
        }
        let range = if keeps_size { self.clamp(offset, length) } else { Ok((offset, length)) };
        reply_empty(
            reply,
            range.and_then(|(offset, length)| self.volume.zero(offset, length, rustix::io::Errno::NOSPC)),
        );
    }

    fn lseek(&self, _: &Request, _: INodeNo, _: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        reply_offset(
            reply,
            search(offset, whence).and_then(|(offset, sought)| self.volume.seek(offset, sought)),
        );
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.ok();
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply_empty(reply, self.volume.flush());
    }

    /// A loop device takes its granularity of discards from the block size here.
    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.volume.image() {
            Ok(image) => {
                let unit = UNIT as u32;
                let [all, free] = [image.size, image.size.saturating_sub(image.allocated_bytes)]
                    .map(|bytes| bytes / u64::from(unit));
                reply.statfs(all, free, free, 1, 0, unit, MAX_NAME_BYTES as u32, unit);
            }
            Err(error) => reply.error(errno(error)),
        }
    }
}
