//! The store's types as FUSE has them, and back.

use std::io::IoSlice;
use std::time::Duration;

use fuser::{
    Errno, FileAttr, Generation, INodeNo, Owner, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyLseek,
    ReplyXattr, Request, TimeOrNow,
};

use crate::engine::Seek;
use crate::format::inode::{FileType, Timestamp};
use crate::vfs::{Caller, Creation, Node, Stat};
use crate::{Error, Result};

/// The kernel is told of every change that it has not made itself.
const FOR_EVER: Duration = Duration::from_secs(365 * 24 * 3600);

pub(super) fn node(number: INodeNo) -> Node {
    Node(number.0)
}

pub(super) fn errno(error: Error) -> Errno {
    Errno::from_i32(error.errno())
}

/// How long the kernel may cache a file's attributes and name. Snapshots come and go unannounced.
pub(super) fn lifetime(stat: &Stat) -> &'static Duration {
    if stat.node.is_live() { &FOR_EVER } else { &Duration::ZERO }
}

pub(super) fn timestamp(time: TimeOrNow) -> Timestamp {
    match time {
        TimeOrNow::SpecificTime(time) => time.into(),
        TimeOrNow::Now => Timestamp::for_files(),
    }
}

/// Where an `lseek` starts, and what it looks for.
pub(super) fn search(offset: i64, whence: i32) -> Result<(u64, Seek)> {
    match (whence, u64::try_from(offset)) {
        (libc::SEEK_DATA, Ok(offset)) => Ok((offset, Seek::Data)),
        (libc::SEEK_HOLE, Ok(offset)) => Ok((offset, Seek::Hole)),
        _ => Err(rustix::io::Errno::NXIO.into()),
    }
}

/// Replies with the bytes that `read` delivers, or with its error.
pub(super) fn reply_data(reply: ReplyData, read: impl FnOnce(&mut dyn FnMut(&[IoSlice<'_>])) -> Result<()>) {
    let mut reply = Some(reply);
    let read = read(&mut |slices| reply.take().into_iter().for_each(|reply| reply.data_vectored(slices)));
    if let (Some(reply), Err(error)) = (reply, read) {
        reply.error(errno(error));
    }
}

pub(super) fn kind(stat: &Stat) -> fuser::FileType {
    match stat.inode.file_type {
        FileType::File => fuser::FileType::RegularFile,
        FileType::Directory => fuser::FileType::Directory,
        FileType::Symlink => fuser::FileType::Symlink,
        FileType::Fifo => fuser::FileType::NamedPipe,
        FileType::CharDevice => fuser::FileType::CharDevice,
        FileType::BlockDevice => fuser::FileType::BlockDevice,
        FileType::Socket => fuser::FileType::Socket,
    }
}

pub(super) fn attributes(stat: &Stat) -> FileAttr {
    let (inode, own) = (&stat.inode, &stat.inode.attributes);
    FileAttr {
        ino: INodeNo(stat.node.0),
        size: inode.size,
        blocks: inode.allocated_bytes.div_ceil(512),
        atime: own.accessed.into(),
        mtime: own.modified.into(),
        ctime: inode.changed.into(),
        crtime: inode.changed.into(),
        kind: kind(stat),
        perm: own.mode as u16,
        nlink: inode.links,
        uid: own.uid,
        gid: own.gid,
        rdev: rustix::fs::makedev(inode.device().0, inode.device().1) as u32,
        blksize: inode.record_bytes,
        flags: 0,
    }
}

pub(super) fn caller(request: &Request) -> Caller {
    Caller {
        uid: request.uid().unwrap_or(u32::MAX),
        gid: request.gid().unwrap_or(u32::MAX),
        process: request.pid(),
    }
}

pub(super) fn creation(file_type: FileType, mode: u32, umask: u32, owner: Owner) -> Creation<'static> {
    Creation {
        file_type,
        mode: mode & 0o7777,
        umask,
        uid: owner.uid,
        gid: owner.gid,
        device: (0, 0),
        target: &[],
    }
}

pub(super) fn reply_entry(reply: ReplyEntry, outcome: Result<Stat>) {
    match outcome {
        Ok(stat) => reply.entry(lifetime(&stat), &attributes(&stat), Generation(stat.generation)),
        Err(error) => reply.error(errno(error)),
    }
}

pub(super) fn reply_empty(reply: ReplyEmpty, outcome: Result<()>) {
    match outcome {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(errno(error)),
    }
}

/// A `size` of 0 asks for the length alone.
pub(super) fn reply_xattr(reply: ReplyXattr, size: u32, outcome: Result<Vec<u8>>) {
    match outcome {
        Ok(bytes) if size == 0 => reply.size(bytes.len() as u32),
        Ok(bytes) if bytes.len() <= size as usize => reply.data(&bytes),
        Ok(_) => reply.error(Errno::ERANGE),
        Err(error) => reply.error(errno(error)),
    }
}

pub(super) fn reply_attributes(reply: ReplyAttr, outcome: Result<Stat>) {
    match outcome {
        Ok(stat) => reply.attr(lifetime(&stat), &attributes(&stat)),
        Err(error) => reply.error(errno(error)),
    }
}

pub(super) fn reply_offset(reply: ReplyLseek, outcome: Result<u64>) {
    match outcome {
        Ok(offset) => reply.offset(offset as i64),
        Err(error) => reply.error(errno(error)),
    }
}
