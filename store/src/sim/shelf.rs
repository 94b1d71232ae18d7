//! Several simulated disks on one power supply.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::disk::Disk;
use super::image::{CrashPoint, Image};
use crate::device::{Device, Locking, read_label};

#[derive(Default)]
pub(super) struct Shelf {
    /// Every disk that there has been. A member's path is its number here.
    disks: Mutex<Vec<Arc<Disk>>>,
    /// All of them, at the moment before each flush of any.
    points: Mutex<Vec<Vec<CrashPoint>>>,
    /// Set if the moment after each write, resize and discard is kept too.
    pub notes_writes: AtomicBool,
}

impl Shelf {
    pub(super) fn new(images: impl IntoIterator<Item = Image>) -> Arc<Self> {
        Arc::new(Self { disks: Mutex::new(images.into_iter().map(Disk::new).collect()), ..Self::default() })
    }

    /// Adds a blank disk, and returns its number.
    pub(super) fn add(&self) -> usize {
        let mut disks = self.disks.lock();
        disks.push(Disk::new(Image::default()));
        disks.len() - 1
    }

    pub(super) fn disk(&self, number: usize) -> Arc<Disk> {
        self.disks.lock()[number].clone()
    }

    /// False for a disk that is yet to be given its labels, or has been stripped of them.
    pub(super) fn is_labelled(&self, number: usize) -> bool {
        self.disks.lock().get(number).is_some_and(|disk| read_label(&**disk).is_ok())
    }

    /// One process's handles on some of the disks.
    pub(super) fn devices(
        self: &Arc<Self>,
        numbers: impl IntoIterator<Item = usize>,
    ) -> Vec<Arc<dyn Device>> {
        let bay = |number: usize| Bay {
            disk: self.disk(number).share(),
            path: number.to_string().into(),
            shelf: self.clone(),
        };
        numbers.into_iter().map(|number| Arc::new(bay(number)) as Arc<dyn Device>).collect()
    }

    pub(super) fn now(&self) -> Vec<CrashPoint> {
        self.disks.lock().iter().map(|disk| disk.take_points().1).collect()
    }

    /// The moments since the last call.
    pub(super) fn take_points(&self) -> Vec<Vec<CrashPoint>> {
        std::mem::take(&mut self.points.lock())
    }
}

/// The number of the disk at a member's path.
pub(super) fn number_of(path: &Path) -> Option<usize> {
    path.file_name()?.to_str()?.parse().ok()
}

struct Bay {
    disk: Arc<Disk>,
    path: PathBuf,
    shelf: Arc<Shelf>,
}

impl Bay {
    fn note_write(&self) {
        if self.shelf.notes_writes.load(Relaxed) {
            let point = self.shelf.now();
            self.shelf.points.lock().push(point);
        }
    }
}

impl Device for Bay {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.disk.read(offset, buffer)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.disk.write(offset, bytes).map(|()| self.note_write())
    }

    fn flush(&self) -> io::Result<()> {
        let point = self.shelf.now();
        self.shelf.points.lock().push(point);
        self.disk.flush()
    }

    fn write_durably(&self, offset: u64, parts: &[&[u8]]) -> io::Result<bool> {
        let bytes = parts.concat();
        self.write(offset, &bytes)?;
        let point = self.shelf.now();
        self.shelf.points.lock().push(point);
        self.disk.flush_range(offset..offset + bytes.len() as u64).map(|()| true)
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        self.disk.resize(bytes).map(|()| self.note_write())
    }

    fn discard(&self, range: Range<u64>) -> io::Result<()> {
        self.disk.discard(range).map(|()| self.note_write())
    }

    fn length(&self) -> io::Result<u64> {
        self.disk.length()
    }

    fn path(&self) -> &Path {
        &self.path
    }

    fn preallocate(&self, range: Range<u64>) -> io::Result<()> {
        self.disk.preallocate(range)
    }

    fn set_ballast(&self, bytes: u64, sharers: u64) -> bool {
        self.disk.set_ballast(bytes, sharers)
    }

    fn locking(&self) -> &dyn Locking {
        self.disk.locking()
    }
}
