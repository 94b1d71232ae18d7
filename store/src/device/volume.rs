//! A pool's members as one address space.
//!
//! Layers above speak of extents and of fixed units, and say how to tell good
//! bytes from bad. Which member holds what is known only here.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Device;
use crate::format::geometry::{Geometry, LABEL_AREA_UNITS, label_offsets};
use crate::format::ids::Address;
use crate::format::label::{Label, LabelUnit};
use crate::format::pointer::{Extent, Placement};
use crate::format::{UNIT, VERSION, bytes_in, padded};
use crate::{Damage, Error, Fault, Result};

/// Writes at least this long have their space allocated in one step, and are sent
/// on their way at once, to keep the disk busy.
const BULK_BYTES: usize = 256 << 10;

/// What verifying every copy of something found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Repair {
    /// Bytes in copies that were bad, and have been rewritten from a good one.
    pub repaired_bytes: u64,
    /// Bytes in copies that were bad, on a volume that cannot be written.
    pub unrepaired_bytes: u64,
}

pub(crate) struct Volume {
    device: Arc<dyn Device>,
    label: Label,
    /// Set once a write or flush has failed. A retried flush can succeed
    /// although the data is gone, so nothing is written or flushed after that.
    failed: AtomicBool,
}

impl Volume {
    pub(crate) fn new(device: Arc<dyn Device>, label: Label) -> Self {
        Self { device, label, failed: AtomicBool::new(false) }
    }

    /// Empties the members, and backs their fixed areas. They are no pool until [`Self::write_labels`].
    pub(crate) fn format(&self) -> Result<()> {
        self.mutate(|device| device.resize(0))?;
        self.wipe_labels()
    }

    /// Recognises `device` by its label.
    pub(crate) fn open(device: Arc<dyn Device>) -> Result<Self> {
        let path = PathBuf::from(device.path());
        let mut error = Error::NotAPool { path: path.clone() };
        for offset in label_offsets() {
            let mut unit = vec![0; UNIT];
            match device.read(offset, &mut unit).map(|()| Label::from_unit(&unit)) {
                Ok(LabelUnit::Valid(label)) => return Ok(Self::new(device, label)),
                Ok(LabelUnit::Version(found)) => {
                    return Err(Error::UnsupportedVersion { found, supported: VERSION });
                }
                Ok(LabelUnit::Damaged) => {
                    let location = Some((path.clone(), offset));
                    error = Error::Damaged(Damage { fault: Fault::Malformed("label"), location });
                }
                Err(source) if source.kind() != ErrorKind::UnexpectedEof => {
                    error = Error::Device { path: path.clone(), source };
                }
                Ok(LabelUnit::Foreign) | Err(_) => {}
            }
        }
        Err(error)
    }

    pub(crate) fn label(&self) -> &Label {
        &self.label
    }

    pub(crate) fn geometry(&self) -> &Geometry {
        &self.label.geometry
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = &dyn Device> {
        std::iter::once(&*self.device)
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.device.is_writable()
    }

    /// Runs a call on the device whose locks stand for the whole pool's.
    pub(crate) fn locks<T>(&self, call: impl FnOnce(&dyn Device) -> io::Result<T>) -> Result<T> {
        call(&*self.device).map_err(|source| self.device_error(source))
    }

    fn device_error(&self, source: io::Error) -> Error {
        Error::Device { path: self.device.path().into(), source }
    }

    fn damage(&self, fault: Fault, offset: u64) -> Error {
        Error::Damaged(Damage { fault, location: Some((self.device.path().into(), offset)) })
    }

    /// The error for a fault in the block at `placement`.
    pub(crate) fn damaged(&self, fault: Fault, placement: &Placement) -> Error {
        self.damage(fault, self.geometry().offset(placement.address()))
    }

    /// Runs a call that changes the device. Running out of space spoils nothing
    /// that was there, so only other failures are final.
    fn mutate(&self, call: impl FnOnce(&dyn Device) -> io::Result<()>) -> Result<()> {
        self.check_usable()?;
        call(&*self.device).map_err(|source| match source.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                Error::HostFull { path: self.device.path().into() }
            }
            _ => {
                self.fail();
                self.device_error(source)
            }
        })
    }

    /// Refuses all further writes, as after a failed one.
    pub(crate) fn fail(&self) {
        self.failed.store(true, Relaxed);
    }

    /// Fails if an earlier write or flush has.
    pub(crate) fn check_usable(&self) -> Result<()> {
        if self.failed.load(Relaxed) { Err(Error::Aborted) } else { Ok(()) }
    }

    pub(crate) fn flush(&self) -> Result<()> {
        self.mutate(|device| device.flush()).inspect_err(|_| self.fail())
    }

    pub(crate) fn write_labels(&self) -> Result<()> {
        self.write_fixed(&label_offsets(), &self.label.to_unit())
    }

    /// Zeroes the labels and rings, durably.
    pub(crate) fn wipe_labels(&self) -> Result<()> {
        self.write_fixed(&label_offsets(), &[0; LABEL_AREA_UNITS as usize * UNIT])?;
        self.flush()
    }

    /// Writes the same bytes at each of `offsets`, on every member.
    pub(crate) fn write_fixed(&self, offsets: &[u64], bytes: &[u8]) -> Result<()> {
        offsets.iter().try_for_each(|&offset| self.mutate(|device| device.write(offset, bytes)))
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.device.read(offset, buffer).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => self.damage(Fault::Truncated, offset),
            _ => self.damage(Fault::Unreadable, offset),
        })
    }

    /// The unit at each of `offsets`, on every member, read as they are asked for.
    pub(crate) fn read_fixed(&self, offsets: &[u64]) -> impl Iterator<Item = Result<Vec<u8>>> {
        offsets.iter().map(|&offset| {
            let mut unit = vec![0; UNIT];
            self.read_at(offset, &mut unit).map(|()| unit)
        })
    }

    /// The first copy of a fixed unit that `is_good` accepts.
    pub(crate) fn read_good_fixed(
        &self,
        offsets: &[u64],
        is_good: impl Fn(&[u8]) -> bool,
    ) -> Result<Vec<u8>> {
        let good = self.read_fixed(offsets).flatten().find(|unit| is_good(unit));
        good.ok_or_else(|| self.damage(Fault::Checksum, offsets[0]))
    }

    /// Rewrites each copy of a fixed unit that differs from `good`.
    pub(crate) fn repair_fixed(&self, offsets: &[u64], good: &[u8]) -> Result<Repair> {
        let mut repair = Repair::default();
        for (&offset, unit) in offsets.iter().zip(self.read_fixed(offsets)) {
            if unit.ok().as_deref() != Some(good) {
                self.mend(&mut repair, good.len(), || self.write_fixed(&[offset], good))?;
            }
        }
        Ok(repair)
    }

    fn mend(&self, repair: &mut Repair, bytes: usize, rewrite: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.is_writable() {
            rewrite()?;
            repair.repaired_bytes += bytes as u64;
        } else {
            repair.unrepaired_bytes += bytes as u64;
        }
        Ok(())
    }

    /// Joins neighbouring extents into byte ranges of the member.
    fn runs(&self, extents: &[Extent]) -> Result<Vec<Range<u64>>> {
        let geometry = self.geometry();
        let mut runs: Vec<Range<u64>> = Vec::new();
        for extent in extents {
            let (_, unit) = geometry.split(extent.address);
            if unit + extent.units > geometry.region_units || extent.address >= geometry.end_within(u64::MAX)
            {
                return Err(Fault::Malformed("address").into());
            }
            let start = geometry.offset(extent.address);
            let end = start + bytes_in(extent.units.into());
            match runs.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => runs.push(start..end),
            }
        }
        Ok(runs)
    }

    /// Writes `bytes`, which fill `extents` exactly.
    pub(crate) fn write_extents(&self, extents: &[Extent], mut bytes: &[u8]) -> Result<()> {
        for run in self.runs(extents)? {
            let part;
            (part, bytes) = bytes.split_at((run.end - run.start) as usize);
            let is_bulk = part.len() >= BULK_BYTES;
            if is_bulk {
                self.back(run.clone())?;
            }
            self.mutate(|device| device.write(run.start, part))?;
            if is_bulk {
                self.device.start_flush(run);
            }
        }
        Ok(())
    }

    /// Fills `buffer` from `extents` by the cheapest route, and verifies nothing.
    pub(crate) fn read_extents(&self, extents: &[Extent], mut buffer: &mut [u8]) -> Result<()> {
        for run in self.runs(extents)? {
            let part;
            (part, buffer) = buffer.split_at_mut((run.end - run.start) as usize);
            self.read_at(run.start, part)?;
        }
        Ok(())
    }

    fn read_copy(&self, copy: &[Extent], buffer: &mut [u8], is_good: &dyn Fn(&[u8]) -> bool) -> Result<()> {
        self.read_extents(copy, buffer)?;
        match is_good(buffer) {
            true => Ok(()),
            false => Err(self.damage(Fault::Checksum, self.geometry().offset(copy[0].address))),
        }
    }

    /// Fills `buffer`, which has the block's padded length, with a version of the
    /// block that `is_good` accepts.
    pub(crate) fn read_block(
        &self,
        placement: &Placement,
        buffer: &mut [u8],
        is_good: &dyn Fn(&[u8]) -> bool,
    ) -> Result<()> {
        let mut first_error = None;
        for copy in placement.copies() {
            match self.read_copy(copy, buffer, is_good) {
                Ok(()) => return Ok(()),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| Fault::Malformed("extents").into()))
    }

    /// Verifies every copy of a block, and rewrites the bad ones from a good one.
    /// The caller must have pinned a root that reaches the block.
    pub(crate) fn repair_block(
        &self,
        placement: &Placement,
        is_good: &dyn Fn(&[u8]) -> bool,
    ) -> Result<Repair> {
        let mut good = vec![0; padded(placement.bytes as usize)];
        self.read_block(placement, &mut good, is_good)?;
        let (mut repair, mut scratch) = (Repair::default(), vec![0; good.len()]);
        for copy in placement.copies() {
            if self.read_copy(copy, &mut scratch, is_good).is_err() {
                self.mend(&mut repair, good.len(), || self.write_extents(copy, &good))?;
            }
        }
        Ok(repair)
    }

    /// The member, byte offset and length of each stored piece of an extent's content.
    pub(crate) fn locate(&self, extent: Extent) -> Vec<(PathBuf, u64, u64)> {
        vec![(
            self.device.path().into(),
            self.geometry().offset(extent.address),
            bytes_in(extent.units.into()),
        )]
    }

    /// Has the host set a byte range of every member aside.
    pub(crate) fn back(&self, range: Range<u64>) -> Result<()> {
        self.mutate(|device| device.back(range))
    }

    /// Gives addresses of one region back to the host. Failure costs only space.
    pub(crate) fn discard(&self, addresses: Range<Address>) {
        let geometry = self.geometry();
        let range = geometry.offset(addresses.start)..geometry.member_bytes(addresses.end);
        if self.check_usable().is_ok() {
            let _ = self.device.discard(range);
        }
    }

    /// Fails if a member is too short to hold every address below `end`.
    pub(crate) fn check_length(&self, end: Address) -> Result<()> {
        let expected_bytes = self.geometry().member_bytes(end);
        let actual_bytes = self.device.length().map_err(|source| self.device_error(source))?;
        if actual_bytes < expected_bytes {
            return Err(Error::Truncated { path: self.device.path().into(), actual_bytes, expected_bytes });
        }
        Ok(())
    }

    /// Makes every member just long enough for the addresses below `end`.
    pub(crate) fn fit(&self, end: Address) -> Result<()> {
        let bytes = self.geometry().member_bytes(end);
        self.mutate(|device| if device.length()? == bytes { Ok(()) } else { device.resize(bytes) })
    }

    /// The first address that members capped at `size` bytes cannot hold.
    pub(crate) fn limit(&self, size: Option<u64>) -> Address {
        let bytes = size.into_iter().chain(self.device.fixed_length()).min();
        self.geometry().end_within(bytes.unwrap_or(u64::MAX))
    }

    /// How many addresses the host's disk has room for, used ones included.
    pub(crate) fn host_limit(&self) -> Address {
        self.geometry().end_within(self.device.host_capacity().unwrap_or(u64::MAX))
    }
}
