//! Using a volume as a disk, with neither NBD nor FUSE.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::Pool;
use crate::engine::Engine;
use crate::format::inode::Inode;
use crate::server::{self, Client};
use crate::session::{Reply, TRANSFER_BYTES, VolumeRequest, VolumeSession, expect_reply};
use crate::space::Priority;
use crate::txn::Holder;
use crate::{Condition, DatasetName, Error, Result, scrub};

enum Route {
    Here(VolumeSession),
    There(Client),
}

/// A volume that is open as a disk. From [`Pool::open_volume`].
///
/// A write is seen at once by later reads and snapshots, and is durable after [`Volume::flush`] or [`Volume::close`].
/// Dropping it closes it, and cannot say whether that has worked. Its threads take turns.
///
/// A volume has one user at a time, so it cannot be mounted or shared meanwhile. Without a server, it keeps other
/// handles and processes from writing the pool, [as a writer does](crate::Writer#other-calls-meanwhile).
pub struct Volume {
    route: Mutex<Route>,
    holder: Arc<Holder>,
    engine: Arc<Engine>,
}

impl Pool {
    /// Opens a volume, which is a dataset that was created with `volsize`. An encrypted one must be unlocked.
    ///
    /// For a snapshot of one, or in a pool that cannot be written, use [`Pool::read`] and open the path `/`.
    pub fn open_volume(&self, name: &DatasetName) -> Result<Volume> {
        if !self.is_volume(&name.clone().into())? {
            return Err(Error::refused(name, Condition::NotAVolume.text()));
        }
        let ((dataset, _), process) = (self.unsealed_files(&name.clone().into())?, std::process::id());
        let here = || {
            // The deferred clean-up makes room, and the lock keeps others from leaving more.
            let _lock = self.store.lock_file()?;
            drop(self.begin(Priority::Remove)?);
            VolumeSession::open(&self.engine, dataset.clone(), process).map(Route::Here)
        };
        let route = self.here_or_there(here, |mut client| {
            client.ask(&server::Request::OpenVolume { dataset: (&dataset).into(), process })?;
            Ok(Route::There(client))
        })?;
        Ok(Volume {
            route: route.into(),
            holder: self.store.register_holder(dataset.id),
            engine: self.engine.clone(),
        })
    }
}

impl Volume {
    fn ask(&self, request: VolumeRequest) -> Result<Reply> {
        let mut route = self.route.lock();
        self.holder.during(|| match &mut *route {
            Route::Here(session) => session.answer(request),
            Route::There(client) => {
                expect_reply!(client.ask(&server::Request::Volume(request))?, server::Reply::Session(reply) => reply)
            }
        })
    }

    fn image(&self) -> Result<Inode> {
        expect_reply!(self.ask(VolumeRequest::Image)?, Reply::Inode(_, image) => image)
    }

    /// Its present size in bytes. Setting `volsize`, or a rollback, changes that.
    pub fn size(&self) -> Result<u64> {
        Ok(self.image()?.size)
    }

    /// Its `volblocksize`. A write of part of a block has to read the rest.
    pub fn block_size(&self) -> Result<u32> {
        Ok(self.image()?.record_bytes)
    }

    /// Fills `buffer` from `offset` on. Beyond the volume's end, the [`errno`](Error::errno) is `EINVAL`.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        for (at, piece) in (0..).step_by(TRANSFER_BYTES).zip(buffer.chunks_mut(TRANSFER_BYTES)) {
            let reply = self.ask(VolumeRequest::Read { offset: offset + at, length: piece.len() as u64 })?;
            expect_reply!(reply, Reply::Bytes(bytes) if bytes.len() == piece.len() => piece.copy_from_slice(&bytes))?;
        }
        Ok(())
    }

    /// Writes all of `bytes` at `offset`. If they would pass the volume's end, none is written, and the [`errno`](Error::errno) is `ENOSPC`.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        if bytes.len() > TRANSFER_BYTES && offset.saturating_add(bytes.len() as u64) > self.size()? {
            return Err(Errno::NOSPC.into());
        }
        for (at, piece) in (0..).step_by(TRANSFER_BYTES).zip(bytes.chunks(TRANSFER_BYTES)) {
            self.ask(VolumeRequest::Write { offset: offset + at, bytes: piece.into() })?;
        }
        Ok(())
    }

    /// Makes a range read as zeros, and frees the blocks that lie wholly within it.
    pub fn trim(&self, offset: u64, length: u64) -> Result<()> {
        self.ask(VolumeRequest::Trim { offset, length }).map(drop)
    }

    /// Makes every write and trim that has returned durable, as `fsync` does on a mount.
    pub fn flush(&self) -> Result<()> {
        self.ask(VolumeRequest::Flush).map(drop)
    }

    /// Commits, and lets others use the volume. If the pool is in a bucket, it returns when that has everything.
    pub fn close(mut self) -> Result<()> {
        self.ask(VolumeRequest::Close)?;
        match self.route.get_mut() {
            Route::Here(_) => scrub::recount_if_due(&self.engine),
            Route::There(_) => self.engine.store.has_committed.store(true, Relaxed),
        }
        super::routing::publish(&self.engine.store)
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        // A server would close it when the connection ends, but the next call could get there first.
        if let Route::There(client) = self.route.get_mut() {
            let _ = client.ask(&server::Request::Volume(VolumeRequest::Close));
        }
    }
}
