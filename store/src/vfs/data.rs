//! Reading and changing a file's contents.

use std::io::IoSlice;

use super::{Caller, Changes, Node, Vfs};
use crate::Result;
use crate::dataset::catalog::Catalog;
use crate::engine::{Need, Origin, RECORDS_PER_STEP, Seek, Shared, Source, end_of, file_of};
use crate::format::ids::Ino;
use crate::format::inode::{Inode, MAX_FILE_BYTES};
use crate::fs::Fs;

/// The most that one call of [`Vfs::share`] does.
const MAX_SHARED_BYTES: u64 = 1 << 30;

impl Vfs {
    /// Gives `deliver` up to `length` bytes.
    pub(crate) fn read(
        &self,
        node: Node,
        offset: u64,
        length: u64,
        deliver: impl FnOnce(&[IoSlice<'_>]),
    ) -> Result<()> {
        self.with_source(node, |source| self.handle.read_at(source, node.ino(), offset, length, deliver))
    }

    /// The first offset from `offset` on that is in a record, or in none.
    pub(crate) fn seek(&self, node: Node, offset: u64, sought: Seek) -> Result<u64> {
        self.with_source(node, |source| self.handle.seek(source, node.ino(), offset, sought))
    }

    /// Writes bytes. A write that does not come from the kernel's cache takes the file's capabilities
    /// away, and with `unprivileged`, who made it, its set-ID bits.
    pub(crate) fn write(
        &self,
        node: Node,
        offset: u64,
        bytes: &[u8],
        origin: Origin,
        unprivileged: Option<&Caller>,
    ) -> Result<()> {
        let ino = node.writable()?;
        self.handle.write(ino, offset, bytes, origin, |fs, inode| match origin {
            Origin::Program => {
                fs.check_may_write(ino, offset)?;
                super::attributes::drop_privileges(fs, ino, inode, unprivileged)
            }
            _ => fs.check_mutable(ino),
        })
    }

    pub(super) fn resize(&self, ino: Ino, size: u64, changes: &Changes<'_>) -> Result<()> {
        self.handle.clear(ino, end_of(size, 0)?..MAX_FILE_BYTES, Origin::Program, |fs, inode| {
            changes.apply(fs, ino, inode)
        })
    }

    /// Cuts a file short whose later bytes could not be kept. It works in a dataset that has no room.
    pub(crate) fn cut_lost(&self, ino: Ino, size: u64) -> Result<()> {
        self.handle.clear(ino, size..MAX_FILE_BYTES, Origin::CacheFlush, |_, inode| {
            inode.size = inode.size.min(size);
            Ok(())
        })
    }

    /// Makes a range read as zeros, and gives up its space.
    pub(crate) fn zero(&self, node: Node, offset: u64, length: u64, keeps_size: bool) -> Result<()> {
        let (ino, end) = (node.writable()?, end_of(offset, length)?);
        self.handle.read(|state| state.files.fs.check_unprotected(ino))?;
        // A range up to the largest size would be taken for a truncation.
        self.handle.clear(ino, offset..end.min(MAX_FILE_BYTES - 1), Origin::Program, |_, inode| {
            inode.size = inode.size.max(if keeps_size { 0 } else { end });
            inode.touch();
            Ok(())
        })
    }

    /// Checks that a range could be written now. Every write takes new space, so none can be set aside.
    pub(crate) fn allocate(&self, node: Node, offset: u64, length: u64, keeps_size: bool) -> Result<()> {
        let (ino, end) = (node.writable()?, end_of(offset, length)?);
        self.change(|state| {
            let mut inode = file_of(&state.files.fs, ino)?;
            state.files.fs.check_mutable(ino)?;
            let bytes = length.min(end.saturating_sub(inode.allocated_bytes));
            state.admit(Need { is_estimate: true, ..Need::bytes(bytes) })?;
            if keeps_size || end <= inode.size {
                return Ok(());
            }
            inode.size = end;
            inode.touch();
            state.edit(|fs| fs.put_inode(ino, &inode))
        })
    }

    /// Copies the start of a range by sharing its records, and says how many bytes that was. It is
    /// none where the records do not line up. The source may be in one of the dataset's snapshots.
    pub(crate) fn share(
        &self,
        (from, start): (Node, u64),
        (to, at): (Node, u64),
        length: u64,
    ) -> Result<u64> {
        let (handle, target) = (&self.handle, to.writable()?);
        self.check_writable()?;
        handle.read(|state| state.files.fs.check_unprotected(target))?;
        let shareable = |from: &Inode, to: &Inode| -> Result<u64> {
            let record = u64::from(from.record_bytes);
            let length = length
                .min(from.size.saturating_sub(start))
                .min(MAX_SHARED_BYTES.min(RECORDS_PER_STEP as u64 * record));
            let has_tail = start + length == from.size && end_of(at, length)? >= to.size;
            let lines_up = from.record_bytes == to.record_bytes
                && start % record == 0
                && at % record == 0
                && length >= record;
            Ok(if lines_up { length - if has_tail { 0 } else { length % record } } else { 0 })
        };
        let _gate = handle.pass_gate();
        self.with_source(from, |source| {
            // The records to share, and how many bytes they hold.
            let find = |own: &Fs, files: &crate::fs::Staged| {
                let (file, new) = (file_of(&files.fs, from.ino())?, file_of(own, target)?);
                let (length, record) = (shareable(&file, &new)?, u64::from(file.record_bytes));
                Ok::<_, crate::Error>((
                    Shared::of(files, from.ino(), start / record..(start + length).div_ceil(record))?,
                    length,
                ))
            };
            let find_in = |state: &crate::engine::State| match source {
                Source::Head => find(&state.files.fs, &state.files),
                Source::Snapshot(files) => find(&state.files.fs, files),
            };
            let inodes = (
                handle.read_files(source, |files| file_of(&files.fs, from.ino()))?,
                handle.read(|state| file_of(&state.files.fs, target))?,
            );
            if shareable(&inodes.0, &inodes.1)? == 0 {
                return Ok(0);
            }
            handle.store_records()?;
            let _room = handle.make_room(handle.read(|state| Ok(find_in(state)?.0.need(state)))?)?;
            let txn = handle.engine.join()?;
            // The records of a snapshot that has been destroyed are still readable, but no longer counted.
            if self
                .snapshot_of(from)?
                .is_some_and(|id| !matches!(Catalog(&txn.catalog).try_snapshot(id), Ok(Some(_))))
            {
                return Ok(0);
            }
            handle.change_in(&txn, |state| {
                let ((shared, length), mut inode) = (find_in(state)?, file_of(&state.files.fs, target)?);
                if length == 0 || !shared.has_enough_copies(state) {
                    return Ok(0);
                }
                let record = u64::from(inode.record_bytes);
                inode.size = inode.size.max(end_of(at, length)?);
                inode.touch();
                state.all_or_nothing(|state| {
                    state.edit(|fs| fs.put_inode(target, &inode))?;
                    shared
                        .give_to(state, &txn, target, at / record..(at + length).div_ceil(record))
                        .map(|()| length)
                })
            })
        })
    }
}
