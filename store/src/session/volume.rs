//! The part of a [`Volume`](crate::Volume) that runs in the engine's process.

use std::sync::Arc;

use rustix::io::Errno;

use super::{Reply, VolumeRequest};
use crate::engine::{Access, Engine, Unsealed};
use crate::format::ids::Ino;
use crate::txn::User;
use crate::volume::Volume;
use crate::{Error, Result};

/// The most that one request reads or writes.
pub(crate) const TRANSFER_BYTES: usize = 4 << 20;

/// `None` once it has been closed. Dropping it closes it too, so a client that dies loses nothing that has been answered.
pub(crate) struct VolumeSession(Option<Volume>);

impl VolumeSession {
    /// Opens a volume for a program in `process`.
    pub(crate) fn open(engine: &Arc<Engine>, dataset: Unsealed, process: u32) -> Result<Self> {
        let handle = engine.open_dataset(dataset, Access::Write, User::Disk(process))?;
        Volume::new(handle, false).map(|volume| Self(Some(volume)))
    }

    pub(crate) fn answer(&mut self, request: VolumeRequest) -> Result<Reply> {
        let volume = self.0.as_ref().ok_or(Error::Aborted)?;
        match request {
            VolumeRequest::Image => return Ok(Reply::Inode(Ino::ROOT, volume.image()?)),
            VolumeRequest::Read { length, .. } if length > TRANSFER_BYTES as u64 => Err(Errno::INVAL.into()),
            VolumeRequest::Read { offset, length } => {
                let mut bytes = Vec::new();
                volume.read(offset, length, |slices| {
                    slices.iter().for_each(|it| bytes.extend_from_slice(it))
                })?;
                return Ok(Reply::Bytes(bytes));
            }
            VolumeRequest::Write { offset, bytes } => volume.write(offset, &bytes),
            VolumeRequest::Trim { offset, length } => volume.zero(offset, length, Errno::INVAL),
            VolumeRequest::Flush => volume.flush(),
            VolumeRequest::Close => self.close(),
        }
        .map(|()| Reply::Done)
    }

    fn close(&mut self) -> Result<()> {
        self.0
            .take()
            .map_or(Ok(()), |volume| volume.handle.close().and_then(|()| volume.check_nothing_lost()))
    }
}

impl Drop for VolumeSession {
    fn drop(&mut self) {
        if !std::thread::panicking()
            && let Err(error) = self.close()
        {
            log::error!("a volume was closed, and writes that were not flushed are lost: {error}");
        }
    }
}
