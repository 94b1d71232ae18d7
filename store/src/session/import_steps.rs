//! Applying the steps of an import: entering stored records in the tree, and naming each file once it is whole.

use std::collections::HashMap;
use std::ffi::OsString;
use std::sync::Arc;

use super::draft::UMASK;
use super::names::{NameChange, create_orphan};
use super::request::{Identity, Incoming, Report, Step};
use crate::engine::{Handle, Joined};
use crate::format::ids::Ino;
use crate::format::inode::{Attributes, FileType, Inode, Kind, MAX_FILE_BYTES};
use crate::format::pointer::Pointer;
use crate::fs::{ACCESS_ACL, DirEntry, Fs, Xattr};
use crate::tree::Value;
use crate::{Error, Result};

/// The space that extended attributes take, in all copies.
pub(super) fn xattr_bytes(xattrs: &[Xattr]) -> u64 {
    xattrs.iter().map(|(name, value)| 2 * (name.len() + value.len()) as u64).sum()
}

/// Gives a file that has no source the permissions that a shell's redirection would: those
/// of the file that it replaces, or else those of a new file in its directory.
fn take_permissions(fs: &mut Fs, dirent: &DirEntry, ino: Ino, inode: &mut Inode) -> Result<()> {
    let old = fs.lookup(dirent.directory, &dirent.name)?.filter(|old| old.file_type == FileType::File);
    let Some((old, Attributes { mode, uid, gid, .. })) =
        old.and_then(|old| Some((old.ino, fs.inode(old.ino).ok()?.attributes)))
    else {
        return fs.inherit_acls(dirent.directory, ino, inode, UMASK);
    };
    inode.attributes = Attributes { mode: mode & 0o777, uid, gid, ..inode.attributes };
    fs.xattr(old, ACCESS_ACL)?.map_or(Ok(()), |list| fs.set_xattr(ino, &(ACCESS_ACL.into(), list)))
}

/// The file that steps apply to. It is an orphan until its end.
struct Current {
    file: Box<Incoming>,
    ino: Ino,
    failure: Option<Error>,
    /// Where its last record ends.
    end: u64,
}

pub(super) struct Applier {
    handle: Arc<Handle>,
    current: Option<Current>,
    /// Files that have more names to come, and how many.
    linked: HashMap<Identity, (Ino, u64)>,
    pub report: Report,
    /// Set once a batch has been lost or half applied, after which no later one may be.
    pub is_halted: bool,
}

/// A batch's records: each one's pointer, unless it is a hole, and its length.
pub(super) type Records = std::iter::Zip<std::vec::IntoIter<Option<Pointer>>, std::vec::IntoIter<usize>>;

impl Applier {
    pub(super) fn new(handle: Arc<Handle>) -> Self {
        Self { handle, current: None, linked: HashMap::new(), report: Report::default(), is_halted: false }
    }

    pub(super) fn halt(&mut self, error: Error) {
        if !std::mem::replace(&mut self.is_halted, true) {
            self.report.halt = Some(error);
        }
    }

    /// Applies a batch, and frees those of its records that are not used.
    pub(super) fn apply(&mut self, txn: &Joined, steps: Vec<Step>, records: Result<Records>) {
        let mut records = match records {
            Ok(records) => records,
            Err(error) => return self.halt(error),
        };
        for step in steps {
            if !self.is_halted
                && let Err(error) = self.step(txn, step, &mut records)
            {
                self.halt(error);
            }
        }
        records.filter_map(|(pointer, _)| pointer).for_each(|pointer| self.free(txn, &pointer));
    }

    fn free(&self, txn: &Joined, pointer: &Pointer) {
        if txn.blocks.free(&pointer.local.placement, pointer.birth()).is_err() {
            self.handle.engine.note_leak();
        }
    }

    /// Notes one file's failure, unless it is the kind that ends the whole copy.
    fn tolerate(&mut self, path: OsString, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if !error.ends_copy() => self.report.failures.push((path, error)),
            outcome => self.report.files += outcome.map(|()| 1)?,
        }
        Ok(())
    }

    fn step(&mut self, txn: &Joined, step: Step, records: &mut Records) -> Result<()> {
        let handle = self.handle.clone();
        match step {
            Step::Begin(file) => {
                self.drop_current();
                let inode = Inode { links: 0, first_link: None, allocated_bytes: 0, ..file.inode.clone() };
                let ino = handle.change_in(txn, |state| {
                    create_orphan(&handle.head, state, inode.clone(), |fs, ino, inode| match file.is_stream {
                        true => take_permissions(fs, &file.dirent, ino, inode),
                        false => file.xattrs.iter().try_for_each(|xattr| fs.set_xattr(ino, xattr)),
                    })
                })?;
                self.current = Some(Current { file, ino, failure: None, end: 0 });
            }
            Step::Records { first, count } => {
                for (number, (pointer, length)) in (first..).zip(records.take(count)) {
                    let value = pointer.clone().map(|pointer| Value::Record(pointer.into()));
                    let outcome = self.put_record(txn, number, value, length);
                    outcome.inspect_err(|_| {
                        pointer
                            .iter()
                            .filter(|_| handle.head.check().is_ok())
                            .for_each(|pointer| self.free(txn, pointer))
                    })?;
                }
            }
            Step::Inline(bytes) => {
                let length = bytes.len();
                self.put_record(txn, 0, Some(Value::Bytes(bytes)), length)?;
            }
            Step::Unreadable(error) => {
                if let Some(current) = &mut self.current {
                    current.failure.get_or_insert(error);
                }
            }
            Step::End(size) => self.end(txn, size)?,
            Step::Link { path, dirent, identity } => {
                let linked = self.link(txn, dirent, identity);
                self.tolerate(path, linked)?;
            }
            Step::Close { ino, attributes } => handle.change_in(txn, |state| {
                let Some(inode) = state.files.fs.try_inode(ino)? else { return Ok(()) };
                state.edit(|fs| {
                    fs.put_inode(ino, &Inode { attributes, ..inode })
                        .and_then(|()| fs.chmod_acl(ino, attributes.mode))
                })?;
                handle.head.inodes.lock().expire_attributes(ino);
                Ok(())
            })?,
        }
        Ok(())
    }

    fn put_record(&mut self, txn: &Joined, number: u64, value: Option<Value>, length: usize) -> Result<()> {
        let out_of_order = || Error::InvalidPath { reason: "a copy's records are out of order" };
        let current = self.current.as_mut().ok_or_else(out_of_order)?;
        let (record, ino) = (u64::from(current.file.inode.record_bytes), current.ino);
        let start = number
            .checked_mul(record)
            .filter(|&start| start >= current.end.next_multiple_of(record) && length as u64 <= record);
        current.end = start
            .map(|start| start.saturating_add(length as u64))
            .filter(|&end| end <= MAX_FILE_BYTES)
            .ok_or_else(out_of_order)?;
        self.report.bytes += length as u64;
        let Some(value) = value else { return Ok(()) };
        self.handle.change_in(txn, |state| {
            state.all_or_nothing(|state| state.files.adopt(Kind::Record.of(ino).at(number), value.clone()))
        })
    }

    fn end(&mut self, txn: &Joined, size: u64) -> Result<()> {
        let Some(Current { file, ino, failure, end }) = self.current.take() else { return Ok(()) };
        let (head, link) = (&self.handle.head, NameChange::Link { dirent: file.dirent, ino });
        let named = failure.map_or(Ok(()), Err).and_then(|()| {
            let size = size.clamp(end, MAX_FILE_BYTES);
            self.handle.change_in(txn, |state| {
                if state.files.fs.inode(ino)?.size != size {
                    state.edit(|fs| fs.update_inode(ino, |inode| inode.size = size))?;
                }
                link.apply(head, state)
            })
        });
        head.inodes.lock().release(ino, 1);
        self.linked
            .extend(file.links.filter(|_| named.is_ok()).map(|(identity, more)| (identity, (ino, more))));
        self.tolerate(file.path, named)
    }

    fn link(&mut self, txn: &Joined, dirent: DirEntry, identity: Identity) -> Result<()> {
        let missing = Error::InvalidPath { reason: "it is a hard link to a file that could not be copied" };
        let (ino, more) = self.linked.remove(&identity).ok_or(missing)?;
        self.linked.extend((more > 1).then(|| (identity, (ino, more - 1))));
        let link = NameChange::Link { dirent, ino };
        self.handle.change_in(txn, |state| {
            state.files.fs.named_inode(ino).and_then(|_| link.apply(&self.handle.head, state))
        })
    }

    /// Lets go of the file that is half made, which is then removed with the other orphans.
    fn drop_current(&mut self) {
        if let Some(current) = self.current.take() {
            self.handle.head.inodes.lock().release(current.ino, 1);
        }
    }
}

impl Drop for Applier {
    fn drop(&mut self) {
        self.drop_current();
    }
}
