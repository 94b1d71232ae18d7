//! A device in memory, for tests.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Device, Lock, Locking, Member, Vdev};
use crate::format::geometry::Geometry;
use crate::format::ids::Guid;
use crate::format::label::Label;
use crate::format::layout::Layout;
use crate::format::members::MemberEntry;

#[derive(Default)]
pub(crate) struct MemoryDevice {
    pub bytes: Mutex<Vec<u8>>,
}

impl Device for MemoryDevice {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let bytes = self.bytes.lock();
        let held = bytes.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer.copy_from_slice(held.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write(&self, offset: u64, new: &[u8]) -> io::Result<()> {
        let (mut bytes, start) = (self.bytes.lock(), offset as usize);
        let length = bytes.len().max(start + new.len());
        bytes.resize(length, 0);
        bytes[start..][..new.len()].copy_from_slice(new);
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn resize(&self, length: u64) -> io::Result<()> {
        self.bytes.lock().resize(length as usize, 0);
        Ok(())
    }

    fn discard(&self, range: Range<u64>) -> io::Result<()> {
        let mut bytes = self.bytes.lock();
        let end = bytes.len().min(range.end as usize);
        bytes[end.min(range.start as usize)..end].fill(0);
        Ok(())
    }

    fn length(&self) -> io::Result<u64> {
        Ok(self.bytes.lock().len() as u64)
    }

    fn path(&self) -> &Path {
        Path::new("memory")
    }

    fn locking(&self) -> &dyn Locking {
        self
    }
}

/// A device in memory is a single handle, so no other handle's lock is ever in its way.
impl Locking for MemoryDevice {
    fn try_lock(&self, _: u64, _: Lock) -> io::Result<bool> {
        Ok(true)
    }

    fn wait_lock(&self, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn lowest_lock(&self, _: Range<u64>) -> io::Result<Option<u64>> {
        Ok(None)
    }
}

/// An empty vdev with regions so small that a test fills many.
pub(crate) fn small_vdev() -> Arc<Vdev> {
    let (guid, geometry) = (Guid::default(), Geometry::with_units(Layout::MIRROR, 128, 16));
    let label = Label { pool: guid, member: guid, name: "small".into(), geometry };
    let member = Member::new(guid, Arc::new(MemoryDevice::default()));
    Arc::new(Vdev::new(label, &[MemberEntry::founding(guid, 0, None)], vec![member]))
}
