//! The cache: sparse files that hold some units of the image, each at a fixed place.
//!
//! Tables say what each unit is, and give its checksum. A unit that fails that counts as absent, so
//! readers need no lock, and neither a power cut nor damage can make a table claim more than is true.
//! Each table has two slots, and the one that was last flushed is never overwritten.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, RwLock};

use super::host::Host;
use super::ranges::{cut_at, length};
use crate::device::Device;
use crate::format::ids::Serial;
use crate::format::link::{Cached, TABLE_UNITS, Table, UnitSum, cache_header, serial_in_cache_header};
use crate::format::{UNIT, bytes_in};
use crate::{Error, Result};

/// A file covers about 64 GiB of the image, since a host's file system limits the length of one.
const FILE_TABLES: u64 = 1 << 15;
const FILE_UNITS: u64 = FILE_TABLES * TABLE_UNITS;
/// A file starts with a header, which only the first file uses. Its tables follow, and then its units.
const FIRST_TABLE: u64 = 2;
const FIRST_UNIT: u64 = FIRST_TABLE + 2 * FILE_TABLES;

pub(crate) fn table_offset(number: u64) -> u64 {
    bytes_in(FIRST_TABLE + 2 * (number % FILE_TABLES))
}

fn unit_offset(unit: u64) -> u64 {
    bytes_in(FIRST_UNIT + unit % FILE_UNITS)
}

/// The units that a table describes.
pub(super) fn units_of(table: u64) -> Range<u64> {
    table * TABLE_UNITS..(table + 1) * TABLE_UNITS
}

pub(super) struct Cache {
    host: Arc<dyn Host>,
    pub directory: PathBuf,
    files: RwLock<BTreeMap<u64, Arc<dyn Device>>>,
    /// The tables whose newer slot has not been flushed. It is locked while a table is written, and during a flush.
    unflushed_tables: Mutex<HashSet<u64>>,
    unflushed_files: Mutex<BTreeSet<u64>>,
    /// Held during a flush, because the host reports a lost write to only one of two flushes that overlap.
    flushing: Mutex<()>,
    /// Set once a flush has failed. A second one could succeed although the data is gone.
    has_failed: AtomicBool,
}

impl Cache {
    fn new(host: Arc<dyn Host>, directory: PathBuf) -> Self {
        let (files, unflushed_tables, unflushed_files, flushing, has_failed) = Default::default();
        Self { host, directory, files, unflushed_tables, unflushed_files, flushing, has_failed }
    }

    /// `None` if it has been deleted.
    pub(super) fn open(host: Arc<dyn Host>, directory: PathBuf) -> Result<Option<Self>> {
        let cache = Self::new(host, directory);
        Ok(cache.file(0, false)?.map(|_| cache))
    }

    pub(super) fn create(host: Arc<dyn Host>, directory: PathBuf, serial: Serial) -> Result<Self> {
        host.create_directory(&directory).map_err(|source| Error::of_device(&directory, source))?;
        let cache = Self::new(host, directory);
        cache.set_serial(serial).and_then(|()| cache.flush()).map(|()| cache)
    }

    /// Whether its files are still in its directory.
    pub(super) fn exists(&self) -> bool {
        self.host.list(&self.directory).is_ok_and(|names| names.iter().any(|name| name == "0"))
    }

    fn error(&self, source: io::Error) -> Error {
        Error::of_device(&self.directory, source)
    }

    fn file(&self, number: u64, creates: bool) -> Result<Option<Arc<dyn Device>>> {
        if let Some(file) = self.files.read().get(&number) {
            return Ok(Some(file.clone()));
        }
        match self.host.open(&self.directory.join(Path::new(&number.to_string())), creates) {
            Ok(file) => Ok(Some(self.files.write().entry(number).or_insert(file).clone())),
            Err(error) if !creates && error.kind() == ErrorKind::NotFound => Ok(None),
            Err(source) => Err(self.error(source)),
        }
    }

    /// Runs a call that changes a file.
    fn change<T>(&self, number: u64, call: impl FnOnce(&dyn Device) -> io::Result<T>) -> Result<T> {
        let file = self.file(number, true)?.ok_or(Error::Aborted)?;
        let outcome = call(&*file);
        self.unflushed_files.lock().insert(number);
        outcome.map_err(|source| self.error(source))
    }

    /// Every file, also those that other processes have made.
    pub(super) fn files(&self) -> Vec<(u64, Arc<dyn Device>)> {
        // The files that are open go on working if their directory is deleted.
        for number in self.host.list(&self.directory).unwrap_or_default().iter().flat_map(|name| name.parse())
        {
            let _ = self.file(number, false);
        }
        self.files.read().iter().map(|(number, file)| (*number, file.clone())).collect()
    }

    /// Fills `buffer` from a file, with zeros wherever that fails.
    fn read_or_zero(&self, number: u64, offset: u64, buffer: &mut [u8]) {
        let Ok(Some(file)) = self.file(number, false) else { return buffer.fill(0) };
        if file.read(offset, buffer).is_err() {
            for (unit, at) in buffer.chunks_mut(UNIT).zip((offset..).step_by(UNIT)) {
                file.read(at, unit).unwrap_or_else(|_| unit.fill(0));
            }
        }
    }

    /// The newest head that it agrees with, unless its header is damaged.
    pub(super) fn serial(&self) -> Option<Serial> {
        let mut unit = [0; UNIT];
        self.read_or_zero(0, 0, &mut unit);
        serial_in_cache_header(&unit)
    }

    pub(super) fn set_serial(&self, serial: Serial) -> Result<()> {
        self.change(0, |file| file.write(0, &cache_header(serial)))
    }

    /// A table's newest revision, and the slot that it is in.
    fn read_table(&self, number: u64) -> (Table, u64) {
        let mut slots = [0; 2 * UNIT];
        self.read_or_zero(number / FILE_TABLES, table_offset(number), &mut slots);
        let tables = slots
            .as_chunks()
            .0
            .iter()
            .zip(0..)
            .filter_map(|(unit, slot)| Some((Table::from_unit(number, unit)?, slot)));
        tables.max_by_key(|(table, _)| table.revision()).unwrap_or((Table::EMPTY, 1))
    }

    /// What its table says of one unit.
    pub(super) fn entry(&self, unit: u64) -> Cached {
        self.table(unit / TABLE_UNITS).get(unit)
    }

    pub(super) fn table(&self, number: u64) -> Table {
        self.read_table(number).0
    }

    /// The numbers of the tables within `numbers` that take space, in order.
    pub(super) fn tables(&self, numbers: Range<u64>) -> impl Iterator<Item = u64> + use<> {
        self.files().into_iter().flat_map(move |(file_number, file)| {
            let first = file_number * FILE_TABLES;
            let (mut next, end) = (numbers.start.max(first), numbers.end.min(first + FILE_TABLES));
            std::iter::from_fn(move || {
                let offset = (next < end).then(|| file.next_data(table_offset(next)))??;
                next = first + (offset / UNIT as u64 - FIRST_TABLE) / 2 + 1;
                Some(next - 1).filter(|&found| found < end)
            })
        })
    }

    fn write_table(&self, number: u64, table: &mut Table, newest_slot: u64) -> Result<u64> {
        let mut unflushed = self.unflushed_tables.lock();
        let slot = if unflushed.contains(&number) { newest_slot } else { 1 - newest_slot };
        let offset = table_offset(number) + bytes_in(slot);
        self.change(number / FILE_TABLES, |file| file.write(offset, table.revise(number)))?;
        unflushed.insert(number);
        Ok(slot)
    }

    /// Changes what the tables say of some units.
    /// Only one thread of one process may do this at a time.
    pub(super) fn edit(
        &self,
        units: Range<u64>,
        mut change: impl FnMut(u64, Cached) -> Cached,
    ) -> Result<()> {
        for part in cut_at(units, TABLE_UNITS) {
            let number = part.start / TABLE_UNITS;
            let ((mut table, slot), mut differs, mut ends_log) = (self.read_table(number), false, false);
            for unit in part {
                let (old, new) = (table.get(unit), change(unit, table.get(unit)));
                (differs, ends_log) =
                    (differs || old != new, ends_log || (old != new && old == Cached::Logged));
                table.set(unit, new);
            }
            if differs {
                let slot = self.write_table(number, &mut table, slot)?;
                // `Logged` has no checksum, so it would be believed if the older slot ever came back into use.
                if ends_log {
                    self.flush()?;
                    self.write_table(number, &mut table, slot)?;
                    self.flush()?;
                }
            }
        }
        Ok(())
    }

    /// Fills `buffer` from unit `first` on, and says what each unit is. One that fails its checksum is absent.
    pub(super) fn read(&self, first: u64, buffer: &mut [u8]) -> Vec<Cached> {
        let mut found = Vec::with_capacity(buffer.len() / UNIT);
        for part in cut_at(first..first + (buffer.len() / UNIT) as u64, TABLE_UNITS) {
            let table = self.table(part.start / TABLE_UNITS);
            let bytes = &mut buffer[found.len() * UNIT..][..length(&part) as usize * UNIT];
            if part.clone().any(|unit| table.get(unit) != Cached::Absent) {
                self.read_or_zero(part.start / FILE_UNITS, unit_offset(part.start), bytes);
            }
            found.extend(part.zip(bytes.chunks(UNIT)).map(|(unit, bytes)| match table.get(unit) {
                Cached::Clean(sum) | Cached::Dirty(sum) if sum != UnitSum::of(bytes) => Cached::Absent,
                cached => cached,
            }));
        }
        found
    }

    /// Writes the contents of units, and leaves the tables alone. With `is_durable`, it returns once they are.
    pub(super) fn write(&self, first: u64, mut bytes: &[u8], is_durable: bool) -> Result<()> {
        for part in cut_at(first..first + (bytes.len() / UNIT) as u64, FILE_UNITS) {
            let own = bytes.split_off(..length(&part) as usize * UNIT).expect("the parts make up the bytes");
            let (number, offset) = (part.start / FILE_UNITS, unit_offset(part.start));
            if !is_durable || !self.change(number, |file| file.write_durably(offset, &[own]))? {
                self.change(number, |file| file.write(offset, own))?;
                is_durable.then(|| self.flush()).transpose()?;
            }
        }
        Ok(())
    }

    /// Starts writing units out, so that the next flush has less to wait for.
    pub(super) fn start_flush(&self, units: Range<u64>) {
        if let Ok(Some(file)) = self.file(units.start / FILE_UNITS, false) {
            file.start_flush(unit_offset(units.start)..unit_offset(units.start) + bytes_in(length(&units)));
        }
    }

    /// Gives the host the space of those units of one table that `is_unwanted` picks, and leaves nothing of them.
    /// The same rule holds as for [`Self::edit`].
    pub(super) fn remove(&self, number: u64, is_unwanted: impl Fn(u64, Cached) -> bool) -> Result<()> {
        let table = self.table(number);
        let picked: Vec<_> = units_of(number).filter(|&unit| is_unwanted(unit, table.get(unit))).collect();
        // The checksums see to it that units which are gone count as absent, even if a full disk fails the edit.
        let runs = || picked.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len() as u64);
        let forget = || {
            self.edit(units_of(number), |unit, old| {
                if picked.binary_search(&unit).is_ok() { Cached::Absent } else { old }
            })
        };
        let punch = |bytes: Range<u64>| self.change(number / FILE_TABLES, |file| file.discard(bytes));
        if picked.iter().any(|&unit| table.get(unit) == Cached::Logged) {
            forget()?;
        }
        runs().try_for_each(|run| punch(unit_offset(run.start)..unit_offset(run.end - 1) + bytes_in(1)))?;
        if units_of(number)
            .all(|unit| table.get(unit) == Cached::Absent || picked.binary_search(&unit).is_ok())
        {
            self.unflushed_tables.lock().remove(&number);
            return punch(table_offset(number)..table_offset(number) + bytes_in(2));
        }
        forget()
    }

    /// Flushes the files that have changed. The tables may go on changing meanwhile.
    pub(super) fn flush_ahead(&self) -> Result<()> {
        let _alone = self.flushing.lock();
        let numbers = std::mem::take(&mut *self.unflushed_files.lock());
        for file in numbers.iter().flat_map(|&number| self.file(number, false)).flatten() {
            file.flush()
                .inspect_err(|_| self.has_failed.store(true, Relaxed))
                .map_err(|source| self.error(source))?;
        }
        if self.has_failed.load(Relaxed) { Err(Error::Aborted) } else { Ok(()) }
    }

    /// Makes all earlier writes durable.
    pub(super) fn flush(&self) -> Result<()> {
        let mut tables = self.unflushed_tables.lock();
        self.flush_ahead().map(|()| tables.clear())
    }

    /// Flushes also what other processes have written.
    pub(super) fn flush_all(&self) -> Result<()> {
        let numbers: Vec<_> = self.files().into_iter().map(|(number, _)| number).collect();
        self.unflushed_files.lock().extend(numbers);
        self.flush()
    }

    /// The space that it takes on the host.
    pub(super) fn held_bytes(&self) -> u64 {
        self.files().iter().map(|(_, file)| file.held_bytes()).sum()
    }

    /// As [`Device::set_ballast`].
    pub(super) fn set_ballast(&self, bytes: u64) -> bool {
        self.file(0, false).is_ok_and(|file| file.is_some_and(|file| file.set_ballast(bytes, 1)))
    }
}
