//! Types of file as the host has them.

use rustix::fs as sys;

use crate::format::inode::FileType;
use crate::{Error, Result};

const TYPES: [(FileType, sys::FileType); 7] = [
    (FileType::File, sys::FileType::RegularFile),
    (FileType::Directory, sys::FileType::Directory),
    (FileType::Symlink, sys::FileType::Symlink),
    (FileType::Fifo, sys::FileType::Fifo),
    (FileType::CharDevice, sys::FileType::CharacterDevice),
    (FileType::BlockDevice, sys::FileType::BlockDevice),
    (FileType::Socket, sys::FileType::Socket),
];

impl FileType {
    /// The type that a host's `st_mode` gives.
    pub(crate) fn of_mode(mode: u32) -> Result<Self> {
        let known = TYPES.iter().find(|(_, host)| *host == sys::FileType::from_raw_mode(mode));
        known.map(|(own, _)| *own).ok_or(Error::InvalidPath { reason: "its type of file is unknown" })
    }

    pub(crate) fn on_host(self) -> sys::FileType {
        TYPES.iter().find(|(own, _)| *own == self).map_or(sys::FileType::Unknown, |(_, host)| *host)
    }
}
