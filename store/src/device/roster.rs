//! The members that a handle has open, and the seats that the newest root gives them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Device;
use crate::format::UNIT;
use crate::format::frame::Rejected;
use crate::format::geometry::label_offsets;
use crate::format::ids::{Generation, Guid};
use crate::format::label::Label;
use crate::format::layout::Layout;
use crate::format::members::{ErrorCounts, Seat};
use crate::{Damage, Error, Fault, Result};

/// Recognises a device by the first of its labels that is whole.
pub(crate) fn read_label(device: &dyn Device) -> Result<Label> {
    let path = PathBuf::from(device.path());
    let mut error = Error::NotAPool { path: path.clone() };
    for offset in label_offsets() {
        let mut unit = vec![0; UNIT];
        match device.read(offset, &mut unit).map(|()| Label::from_unit(&unit)) {
            Ok(Ok(label)) => return Ok(label),
            Ok(Err(Rejected::Newer(newer))) => return Err(newer.into()),
            Ok(Err(Rejected::Damaged | Rejected::Malformed)) => {
                let location = Some((path.clone(), offset));
                error = Error::Damaged(Damage { fault: Fault::Malformed("label"), location });
            }
            Err(source) if source.kind() != ErrorKind::UnexpectedEof => {
                error = Error::Device { path: path.clone(), source };
            }
            Ok(Err(Rejected::Foreign)) | Err(_) => {}
        }
    }
    Err(error)
}

/// An open member.
pub(crate) struct Member {
    pub guid: Guid,
    pub device: Arc<dyn Device>,
    /// Set once this handle has given up on it, and before any root says so.
    pub(super) has_failed: AtomicBool,
    /// Set while this handle brings it up to date. It is written, and not yet trusted.
    pub(super) is_joining: AtomicBool,
    /// Those that are not in the notes yet.
    pub(super) errors: Mutex<ErrorCounts>,
}

impl Member {
    pub(crate) fn new(guid: Guid, device: Arc<dyn Device>) -> Arc<Self> {
        let (has_failed, is_joining, errors) = Default::default();
        Arc::new(Self { guid, device, has_failed, is_joining, errors })
    }

    pub(crate) fn path(&self) -> &Path {
        self.device.path()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    pub(super) fn is_joining(&self) -> bool {
        self.is_joining.load(Relaxed)
    }

    pub(super) fn error(&self, source: std::io::Error) -> Error {
        Error::Device { path: self.path().into(), source }
    }

    pub(super) fn damage(&self, fault: Fault, offset: u64) -> Error {
        Error::Damaged(Damage { fault, location: Some((self.path().into(), offset)) })
    }

    pub(super) fn read_error(&self, error: &std::io::Error, offset: u64) -> Error {
        let is_short = error.kind() == ErrorKind::UnexpectedEof;
        self.damage(if is_short { Fault::Truncated } else { Fault::Unreadable }, offset)
    }

    /// Fills `buffer`, and verifies nothing.
    pub(crate) fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.device.read(offset, buffer).map_err(|error| self.read_error(&error, offset))
    }
}

/// One state of the membership. It is replaced, never changed.
#[derive(Default)]
pub(crate) struct Roster {
    /// That of the root which the seats came from.
    pub(super) generation: Generation,
    /// Empty until a root has been read.
    pub seats: Vec<(Seat, Option<Arc<Member>>)>,
    /// In the order of their guids, which is the order that locks are taken in.
    pub open: Vec<Arc<Member>>,
}

impl Roster {
    pub(super) fn new(generation: Generation, seats: &[Seat], mut open: Vec<Arc<Member>>) -> Self {
        open.sort_by_key(|member| member.guid.0);
        let seated = |&seat: &Seat| (seat, open.iter().find(|member| member.guid == seat.member).cloned());
        Self { generation, seats: seats.iter().map(seated).collect(), open }
    }

    pub(crate) fn table(&self) -> Vec<Seat> {
        self.seats.iter().map(|(seat, _)| *seat).collect()
    }

    pub(crate) fn member(&self, guid: Guid) -> Option<&Arc<Member>> {
        self.open.iter().find(|member| member.guid == guid)
    }

    /// The members that are here, whatever their state.
    pub(crate) fn present(&self) -> impl Iterator<Item = (&Seat, &Arc<Member>)> + Clone {
        self.seats.iter().filter_map(|(seat, member)| Some((seat, member.as_ref()?)))
    }

    /// The members that hold everything, and are read.
    pub(crate) fn sources(&self) -> impl Iterator<Item = (&Seat, &Arc<Member>)> + Clone {
        self.present().filter(|(seat, member)| seat.is_current() && !member.has_failed())
    }

    /// The members that are written.
    pub(super) fn targets(&self) -> impl Iterator<Item = (&Seat, &Arc<Member>)> + Clone {
        self.present()
            .filter(|(seat, member)| (seat.is_current() || member.is_joining()) && !member.has_failed())
    }

    /// The members of a column that may hold a block: its sources, then the rest.
    pub(super) fn candidates(&self, column: u32) -> impl Iterator<Item = &Arc<Member>> {
        let rest = self.present().filter(|(seat, member)| !seat.is_current() || member.has_failed());
        self.sources().chain(rest).filter(move |(seat, _)| seat.column == column).map(|(_, member)| member)
    }

    /// Whether its sources, less `without`, still hold all of the pool.
    pub(crate) fn suffices(&self, layout: Layout, without: Option<Guid>) -> bool {
        let kept = self.sources().filter(|(seat, _)| Some(seat.member) != without);
        kept.fold(0u64, |columns, (seat, _)| columns | 1 << seat.column).count_ones() >= layout.data_columns()
    }
}
