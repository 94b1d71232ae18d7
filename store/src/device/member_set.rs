//! The member set: the members that a handle has open, and what the newest root says of each.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Device;
use super::meter::Counters;
use crate::format::UNIT;
use crate::format::frame::Rejected;
use crate::format::geometry::label_offsets;
use crate::format::group::{Group, Groups};
use crate::format::ids::{Generation, Guid};
use crate::format::label::Label;
use crate::format::members::{ErrorCounts, MemberEntry};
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
                error = Error::of_device(&path, source);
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
    /// Set while this handle resilvers the member, which then takes writes but is not trusted for reads.
    pub(super) is_joining: AtomicBool,
    /// The errors that are not yet counted in the notes.
    pub(super) errors: Mutex<ErrorCounts>,
    pub(super) io: Arc<Counters>,
}

impl Member {
    pub(crate) fn new(guid: Guid, device: Arc<dyn Device>) -> Arc<Self> {
        let (has_failed, is_joining, errors, io) = Default::default();
        Arc::new(Self { guid, device, has_failed, is_joining, errors, io })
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
        source.downcast().unwrap_or_else(|source| Error::Device { path: self.path().into(), source })
    }

    pub(super) fn damage(&self, fault: Fault, offset: u64) -> Error {
        self.device
            .excuse()
            .unwrap_or_else(|| Error::Damaged(Damage { fault, location: Some((self.path().into(), offset)) }))
    }

    pub(super) fn read_error(&self, error: &std::io::Error, offset: u64) -> Error {
        if let Some(own) = error.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) {
            return own.duplicate();
        }
        let is_short = error.kind() == ErrorKind::UnexpectedEof;
        self.damage(if is_short { Fault::Truncated } else { Fault::Unreadable }, offset)
    }

    /// Fills `buffer`, and verifies nothing.
    pub(crate) fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.io.count_read(buffer.len());
        self.device.read(offset, buffer).map_err(|error| self.read_error(&error, offset))
    }

    pub(super) fn write(&self, offset: u64, bytes: &[u8]) -> std::io::Result<()> {
        self.io.count_write(bytes.len());
        self.device.write(offset, bytes)
    }
}

/// One state of the membership. It is replaced, never changed.
pub(crate) struct MemberSet {
    /// The generation of the root that `entries` came from.
    pub(super) generation: Generation,
    pub groups: Groups,
    /// The members that the root says are offline. They are never open.
    pub offline: Vec<Guid>,
    /// The root's member entries, each with its member if that is open. Empty until a root has been read.
    pub entries: Vec<(MemberEntry, Option<Arc<Member>>)>,
    /// In the order of their guids, which is the order that locks are taken in.
    pub open: Vec<Arc<Member>>,
}

impl MemberSet {
    pub(super) fn new(groups: Groups, entries: &[MemberEntry], mut open: Vec<Arc<Member>>) -> Self {
        open.sort_by_key(|member| member.guid.0);
        let with_member =
            |&entry: &MemberEntry| (entry, open.iter().find(|member| member.guid == entry.member).cloned());
        let entries = entries.iter().map(with_member).collect();
        Self { generation: Generation(0), groups, offline: Vec::new(), entries, open }
    }

    /// The same state, with other members open.
    pub(super) fn with_open(&self, open: Vec<Arc<Member>>) -> Self {
        let (generation, offline) = (self.generation, self.offline.clone());
        Self { generation, offline, ..Self::new(self.groups.clone(), &self.table(), open) }
    }

    pub(crate) fn table(&self) -> Vec<MemberEntry> {
        self.entries.iter().map(|(entry, _)| *entry).collect()
    }

    pub(crate) fn member(&self, guid: Guid) -> Option<&Arc<Member>> {
        self.open.iter().find(|member| member.guid == guid)
    }

    /// The members that are here, whatever their state.
    pub(crate) fn present(&self) -> impl Iterator<Item = (&MemberEntry, &Arc<Member>)> + Clone {
        self.entries.iter().filter_map(|(entry, member)| Some((entry, member.as_ref()?)))
    }

    /// The members that reads go to: those that are current and have not failed.
    pub(crate) fn sources(&self) -> impl Iterator<Item = (&MemberEntry, &Arc<Member>)> + Clone {
        self.present().filter(|(entry, member)| entry.is_current() && !member.has_failed())
    }

    /// The members that writes go to: the sources, and those that are being resilvered.
    pub(super) fn targets(&self) -> impl Iterator<Item = (&MemberEntry, &Arc<Member>)> + Clone {
        self.present()
            .filter(|(entry, member)| (entry.is_current() || member.is_joining()) && !member.has_failed())
    }

    /// The sources that are in `group`.
    pub(crate) fn sources_in(
        &self,
        group: &Group,
    ) -> impl Iterator<Item = (&MemberEntry, &Arc<Member>)> + Clone {
        self.sources().filter(|(entry, _)| group.has_column(entry.column))
    }

    pub(super) fn targets_in(
        &self,
        group: &Group,
    ) -> impl Iterator<Item = (&MemberEntry, &Arc<Member>)> + Clone {
        self.targets().filter(|(entry, _)| group.has_column(entry.column))
    }

    /// What a group is called, such as `mirror-1`.
    pub(crate) fn name_of_group(&self, group: &Group) -> String {
        let members = self.entries.iter().filter(|(entry, _)| group.has_column(entry.column));
        match group.parity() {
            0 if members.count() == 1 => format!("single-{}", group.number),
            0 => format!("mirror-{}", group.number),
            parity => format!("raidz{parity}-{}", group.number),
        }
    }

    /// The members of a column that may hold a block: its sources, then the rest.
    pub(super) fn candidates(&self, column: u32) -> impl Iterator<Item = &Arc<Member>> {
        let rest = self.present().filter(|(entry, member)| !entry.is_current() || member.has_failed());
        self.sources().chain(rest).filter(move |(entry, _)| entry.column == column).map(|(_, member)| member)
    }

    /// Whether the current members, less `without`, still hold all of `group`.
    pub(crate) fn holds(&self, group: &Group, without: Option<Guid>) -> bool {
        let kept = self.sources_in(group).filter(|(entry, _)| Some(entry.member) != without);
        kept.fold(0u64, |columns, (entry, _)| columns | 1 << entry.column).count_ones()
            >= group.geometry.layout.data_columns()
    }

    /// Whether they still hold all of the pool.
    pub(crate) fn suffices(&self, without: Option<Guid>) -> bool {
        self.groups.iter().all(|group| self.holds(group, without))
    }
}
