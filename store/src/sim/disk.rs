//! A device with a volatile cache, injected failures and a host that fills up.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::image::{Change, CrashPoint, Image};
use crate::device::{Device, Lock, Locking};
use crate::format::geometry::{RING_SLOTS, root_offsets};
use crate::format::ids::Generation;
use crate::format::{UNIT, bytes_in};

/// No simulated pool is large enough to need this many calls, so it is a loop.
const MAX_CALLS: u64 = 2_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Call {
    Read,
    Write,
    Flush,
}

/// Fails one call, after letting `after` of its kind pass.
#[derive(Clone, Copy, Debug)]
pub(super) struct Failure {
    pub call: Call,
    pub after: u32,
}

#[derive(Clone, Default)]
pub(super) struct State {
    /// What reads see.
    pub cache: Image,
    pub now: CrashPoint,
    /// The moment before each flush. An earlier crash keeps a subset of the same changes.
    pub points: Vec<CrashPoint>,
    /// Every unit read since this was set.
    pub units_read: Option<Vec<u64>>,
    /// Taken when it strikes.
    pub failure: Option<Failure>,
    /// Whether that failure is a panic, which stands for a bug in the middle of whatever made the call.
    pub fails_by_panic: bool,
    /// The units that the host has room for.
    pub host_units: Option<u64>,
    /// Sabotage: acknowledges, and skips, a flush that has no root record to write.
    pub skips_flush_before_root: bool,
    /// Each lock's number, and the handle that holds it.
    locks: BTreeSet<(u64, u64)>,
    handles: u64,
    calls: u64,
}

impl State {
    fn enter(&mut self, call: Call) -> io::Result<()> {
        self.calls += 1;
        assert!(self.calls < MAX_CALLS, "the store does not stop calling its device");
        if self.failure.take_if(|failure| failure.call == call && failure.after == 0).is_some() {
            if self.fails_by_panic {
                std::panic::resume_unwind(Box::new(()));
            }
            return Err(io::Error::other("injected failure"));
        }
        if let Some(failure) = self.failure.as_mut().filter(|failure| failure.call == call) {
            failure.after -= 1;
        }
        Ok(())
    }

    fn change(&mut self, change: Change) {
        self.cache.apply(&change);
        self.now.unflushed.push(change);
    }

    fn claim(&self, units: Range<u64>) -> io::Result<()> {
        let needed = units.filter(|&number| self.cache.is_hole(number)).count() as u64;
        match self.host_units {
            Some(room) if needed > 0 && self.cache.held_units + needed > room => {
                Err(ErrorKind::StorageFull.into())
            }
            _ => Ok(()),
        }
    }

    fn has_unflushed_root(&self) -> bool {
        let ring = || (0..RING_SLOTS).flat_map(|slot| root_offsets(Generation(slot)));
        let is_root = |number: u64| ring().any(|offset| offset == bytes_in(number));
        self.now.unflushed.iter().any(|change| matches!(change, Change::Write(at, _) if is_root(*at)))
    }
}

fn units(bytes: Range<u64>) -> Range<u64> {
    let unit = UNIT as u64;
    assert!(bytes.start.is_multiple_of(unit) && bytes.end.is_multiple_of(unit), "unaligned I/O");
    bytes.start / unit..bytes.end / unit
}

/// One process's handle on a disk.
pub(super) struct Disk {
    state: Arc<Mutex<State>>,
    handle: u64,
}

impl Disk {
    /// A disk that has just been powered on.
    pub(super) fn new(image: Image) -> Arc<Self> {
        let now = CrashPoint { durable: image.clone(), unflushed: Vec::new() };
        Self::with(State { cache: image, now, ..State::default() })
    }

    fn with(state: State) -> Arc<Self> {
        Arc::new(Self { state: Arc::new(Mutex::new(state)), handle: 0 })
    }

    /// An independent copy, cache and all.
    pub(super) fn fork(&self) -> Arc<Self> {
        Self::with(State { locks: BTreeSet::new(), ..self.state().clone() })
    }

    /// The handle of another process.
    pub(super) fn share(&self) -> Arc<Self> {
        let mut state = self.state();
        state.handles += 1;
        Arc::new(Self { state: self.state.clone(), handle: state.handles })
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Makes the writes to a range durable, and no others.
    pub(super) fn flush_range(&self, bytes: Range<u64>) -> io::Result<()> {
        let (state, units) = (&mut *self.state(), units(bytes));
        state.points.push(state.now.clone());
        let is_within = |change: &mut Change| matches!(change, Change::Write(at, _) if units.contains(at));
        let changes: Vec<_> = state.now.unflushed.extract_if(.., is_within).collect();
        state.enter(Call::Flush)?;
        changes.iter().for_each(|change| state.now.durable.apply(change));
        Ok(())
    }

    /// The moments since the last call, and the present one.
    pub(super) fn take_points(&self) -> (Vec<CrashPoint>, CrashPoint) {
        let mut state = self.state();
        (std::mem::take(&mut state.points), state.now.clone())
    }
}

/// Closing a file releases its locks.
impl Drop for Disk {
    fn drop(&mut self) {
        self.state().locks.retain(|(_, handle)| *handle != self.handle);
    }
}

impl Device for Disk {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let (mut state, units) = (self.state(), units(offset..offset + buffer.len() as u64));
        state.enter(Call::Read)?;
        state.units_read.iter_mut().for_each(|log| log.extend(units.clone()));
        if units.end > state.cache.length_units {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        units.zip(buffer.chunks_mut(UNIT)).for_each(|(at, part)| part.copy_from_slice(state.cache.unit(at)));
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.state();
        let outcome = state.enter(Call::Write);
        // A write that fails may have got part of the way.
        let done = if outcome.is_ok() { bytes.len() } else { bytes.len() / 2 };
        let (parts, _) = bytes[..done].as_chunks();
        for (number, part) in units(offset..offset + bytes.len() as u64).zip(parts) {
            if let Err(full) = state.claim(number..number + 1) {
                return outcome.and(Err(full));
            }
            state.change(Change::Write(number, Arc::new(*part)));
        }
        outcome
    }

    fn flush(&self) -> io::Result<()> {
        let state = &mut *self.state();
        if state.skips_flush_before_root && !state.has_unflushed_root() {
            return Ok(());
        }
        state.points.push(state.now.clone());
        // As on Linux, a failure leaves the pages clean: readable, and never written.
        let changes = std::mem::take(&mut state.now.unflushed);
        state.enter(Call::Flush)?;
        changes.iter().for_each(|change| state.now.durable.apply(change));
        Ok(())
    }

    /// As a direct write with `O_DSYNC` does, it leaves every other change in the volatile cache.
    fn write_durably(&self, offset: u64, parts: &[&[u8]]) -> io::Result<bool> {
        let bytes = parts.concat();
        self.write(offset, &bytes)?;
        self.flush_range(offset..offset + bytes.len() as u64).map(|()| true)
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        let mut state = self.state();
        state.enter(Call::Write).map(|()| state.change(Change::Resize(units(0..bytes).end)))
    }

    fn discard(&self, range: Range<u64>) -> io::Result<()> {
        self.state().change(Change::Discard(units(range)));
        Ok(())
    }

    /// As on a host's file system, what is a hole already takes no space to zero.
    fn zero(&self, range: Range<u64>) -> io::Result<()> {
        let is_zero = |at: &u64| self.state().cache.unit(*at) == &[0; UNIT];
        units(range).filter(|at| !is_zero(at)).try_for_each(|at| self.write(at * UNIT as u64, &[0; UNIT]))
    }

    fn length(&self) -> io::Result<u64> {
        Ok(bytes_in(self.state().cache.length_units))
    }

    fn next_data(&self, offset: u64) -> Option<u64> {
        self.state().cache.next_held(offset / UNIT as u64).map(bytes_in)
    }

    fn held_bytes(&self) -> u64 {
        bytes_in(self.state().cache.held_units)
    }

    fn path(&self) -> &Path {
        Path::new("simulated")
    }

    fn host_capacity(&self, _sharers: u64) -> Option<u64> {
        self.state().host_units.map(bytes_in)
    }

    fn preallocate(&self, range: Range<u64>) -> io::Result<()> {
        let (mut state, units) = (self.state(), units(range));
        state.claim(units.clone()).map(|()| state.change(Change::Preallocate(units)))
    }

    /// The simulated host sets nothing aside, and only says whether it has the room now.
    fn set_ballast(&self, bytes: u64, _sharers: u64) -> bool {
        let state = self.state();
        state.host_units.is_none_or(|room| bytes <= bytes_in(room.saturating_sub(state.cache.held_units)))
    }

    fn locking(&self) -> &dyn Locking {
        self
    }
}

impl Locking for Disk {
    /// Only one simulated process writes at a time, so no lock is ever contended.
    fn try_lock(&self, number: u64, lock: Lock) -> io::Result<bool> {
        match lock {
            Lock::Released => self.state().locks.remove(&(number, self.handle)),
            Lock::Shared | Lock::Exclusive => self.state().locks.insert((number, self.handle)),
        };
        Ok(true)
    }

    fn wait_lock(&self, number: u64) -> io::Result<()> {
        self.try_lock(number, Lock::Exclusive).map(drop)
    }

    fn lowest_lock(&self, numbers: Range<u64>) -> io::Result<Option<u64>> {
        let state = self.state();
        let mut held = state.locks.range((numbers.start, 0)..(numbers.end, 0));
        Ok(held.find(|(_, handle)| *handle != self.handle).map(|(number, _)| *number))
    }
}
