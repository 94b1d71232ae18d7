//! A writer's changes before its commit, which nobody else sees and which hold nobody up.
//!
//! New files are written at once, as orphans. Writes to an existing file go to an orphan too, its *shadow*.
//! Changes to names and attributes are tried on a fork of the tree, and listed. The commit makes the listed changes and
//! moves the shadows' records, all in one step, or fails because another change has come in between.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::attributes::AttributeChange;
use super::names::{NameChange, create_orphan};
use crate::engine::{Handle, Need, Origin, Shared, Source, State, end_of, file_of};
use crate::format::UNIT;
use crate::format::ids::Ino;
use crate::format::inode::{Attributes, FileType, Inode, Kind, MAX_FILE_BYTES};
use crate::fs::{DEFAULT_ACL, Follow, Fs};
use crate::tree::Value;
use crate::txn::{Txn, View};
use crate::{Error, Result};

/// About the space that a name and its inode take, in all copies.
pub(super) const NAME_BYTES: u64 = 512;

/// What a writer takes off the mode of a new file, unless its directory has a default access control list.
pub(super) const UMASK: u32 = 0o022;

/// The uncommitted writes to a file that existed before.
struct Shadow {
    ino: Ino,
    /// The records that the shadow has, holes included. The others are the file's own.
    written: BTreeSet<u64>,
    /// The shortest that the file has been cut to, if it has been.
    cut_to: Option<u64>,
}

enum Change {
    Name(NameChange),
    Attribute(Ino, AttributeChange),
}

pub(super) struct Draft {
    handle: Arc<Handle>,
    /// The names and attributes as they will be.
    pub fs: Fs,
    changes: Vec<Change>,
    /// About the space that the changes take, besides that of the orphans.
    added_bytes: u64,
    /// The files whose modification time has been set since they were last written, with the changes that set it.
    dated: BTreeMap<Ino, Vec<usize>>,
    /// The orphans that it has made, and holds.
    own: BTreeSet<Ino>,
    shadows: BTreeMap<Ino, Shadow>,
    /// Keeps the fork's nodes readable.
    view: Option<View>,
}

impl Draft {
    pub(super) fn new(handle: &Arc<Handle>) -> Result<Self> {
        let (fs, view) = handle.fork()?;
        Ok(Self {
            handle: handle.clone(),
            fs,
            changes: Vec::new(),
            added_bytes: 0,
            dated: BTreeMap::new(),
            own: BTreeSet::new(),
            shadows: BTreeMap::new(),
            view: Some(view),
        })
    }

    pub(super) fn change_name(&mut self, change: NameChange) -> Result<()> {
        let bytes = if matches!(change, NameChange::HardLink { .. }) { NAME_BYTES } else { 0 };
        self.check_room(bytes)?;
        change.make(&mut self.fs)?;
        self.added_bytes += bytes;
        self.changes.push(Change::Name(change));
        Ok(())
    }

    pub(super) fn change_attribute(&mut self, path: &Path, change: AttributeChange) -> Result<()> {
        let ino = self.fs.resolve(path, Follow::No)?.ino;
        self.check_room(change.bytes())?;
        change.make(&mut self.fs, ino)?;
        if matches!(change, AttributeChange::Times { modified: Some(_), .. }) {
            self.dated.entry(ino).or_default().push(self.changes.len());
        }
        self.added_bytes += change.bytes();
        self.changes.push(Change::Attribute(ino, change));
        Ok(())
    }

    /// Fails at once if the commit would find no room for `bytes` more.
    fn check_room(&self, bytes: u64) -> Result<()> {
        match bytes {
            0 => Ok(()),
            _ => self.handle.change(|state| state.admit(Need::bytes(self.added_bytes + bytes))),
        }
    }

    /// Notes a write to a file, whose time then outdates any that has been set.
    fn undate(&mut self, ino: Ino) {
        for at in self.dated.remove(&ino).unwrap_or_default() {
            if let Change::Attribute(_, AttributeChange::Times { modified, .. }) = &mut self.changes[at] {
                *modified = None;
            }
        }
    }

    /// Makes an empty file or directory, or a symlink to `target`, in the place of any file that has the name.
    pub(super) fn create(
        &mut self,
        path: &Path,
        file_type: FileType,
        attributes: Attributes,
        target: &[u8],
    ) -> Result<(Ino, Inode)> {
        let dirent = self.fs.resolve_dirent(path)?;
        self.fs.occupant(&dirent, file_type)?;
        let default = self.fs.xattr(dirent.directory, DEFAULT_ACL)?;
        let fill = |fs: &mut Fs, ino: Ino, inode: &mut Inode| {
            fs.inherit_list(default.clone(), ino, inode, UMASK)?;
            if file_type == FileType::Symlink {
                fs.tree.insert(Kind::Record.of(ino), Value::Bytes(target.into()))?;
            }
            Ok(())
        };
        let new = |state: &State| Inode {
            size: target.len() as u64,
            ..Inode::new(file_type, attributes, state.settings.record_bytes)
        };
        let (ino, mut inode) = self.create_orphan(new, fill)?;
        fill(&mut self.fs, ino, &mut inode)?;
        self.fs.put_inode(ino, &inode)?;
        self.change_name(NameChange::Link { dirent, ino }).map(|()| (ino, inode))
    }

    fn create_orphan(
        &mut self,
        new: impl Fn(&State) -> Inode,
        fill: impl Fn(&mut Fs, Ino, &mut Inode) -> Result<()>,
    ) -> Result<(Ino, Inode)> {
        let (ino, inode) = self.handle.change(|state| {
            let new = new(state);
            let target_bytes = if new.file_type == FileType::Symlink { 2 * new.size } else { 0 };
            state.admit(Need::bytes(UNIT as u64 + target_bytes))?;
            let ino = create_orphan(&self.handle.head, state, new, &fill)?;
            Ok((ino, state.files.fs.inode(ino)?))
        })?;
        self.own.insert(ino);
        Ok((ino, inode))
    }

    /// The inode at a path, as it will be.
    pub(super) fn inode_at(&self, path: &Path, follow: Follow) -> Result<(Ino, Inode)> {
        let ino = self.fs.resolve(path, follow)?.ino;
        let mut inode = self.fs.inode(ino)?;
        if inode.file_type == FileType::File {
            let holder = self.shadows.get(&ino).map_or(ino, |shadow| shadow.ino);
            let now = self.handle.read(|state| file_of(&state.files.fs, holder))?;
            inode.size = now.size;
            if !self.dated.contains_key(&ino) {
                inode.attributes.modified = now.attributes.modified;
            }
            inode.allocated_bytes =
                now.allocated_bytes.max(if holder == ino { 0 } else { inode.allocated_bytes });
        }
        Ok((ino, inode))
    }

    /// The bytes of one record, less any zeros at its end that the file's size does not cover.
    pub(super) fn read_record(&self, ino: Ino, number: u64) -> Result<Vec<u8>> {
        let record = u64::from(self.fs.regular_file(ino)?.record_bytes);
        let (source, end) = match self.shadows.get(&ino) {
            Some(shadow) if shadow.written.contains(&number) => (shadow.ino, u64::MAX),
            shadow => (ino, shadow.and_then(|shadow| shadow.cut_to).unwrap_or(u64::MAX)),
        };
        let (offset, mut bytes) = (number.saturating_mul(record), Vec::new());
        self.handle.read_at(
            Source::Head,
            source,
            offset,
            end.saturating_sub(offset).min(record),
            |slices| {
                slices.iter().for_each(|slice| bytes.extend_from_slice(slice));
            },
        )?;
        Ok(bytes)
    }

    /// The inode that takes the writes to a file.
    fn holder_of(&mut self, ino: Ino) -> Result<Ino> {
        if self.own.contains(&ino) {
            return Ok(ino);
        } else if !self.shadows.contains_key(&ino) {
            let file = self.handle.read(|state| file_of(&state.files.fs, ino))?;
            self.fs.check_unprotected(ino)?;
            let new = |_: &State| Inode {
                size: file.size,
                ..Inode::new(FileType::File, file.attributes, file.record_bytes)
            };
            let shadow = Shadow {
                ino: self.create_orphan(new, |_, _, _| Ok(()))?.0,
                written: BTreeSet::new(),
                cut_to: None,
            };
            self.shadows.insert(ino, shadow);
        }
        Ok(self.shadows[&ino].ino)
    }

    /// Replaces the start of a record. `bytes` must hold all of the record that is not zero.
    pub(super) fn write_record(&mut self, ino: Ino, number: u64, bytes: &[u8]) -> Result<()> {
        let record = u64::from(self.fs.regular_file(ino)?.record_bytes);
        if bytes.len() as u64 > record {
            return Err(Error::Limit { what: "the record", limit: "the file's record size" });
        }
        let holder = self.holder_of(ino)?;
        self.handle.write(holder, number.saturating_mul(record), bytes, Origin::Program, |_, _| Ok(()))?;
        self.undate(ino);
        self.shadows.entry(ino).and_modify(|shadow| _ = shadow.written.insert(number));
        Ok(())
    }

    pub(super) fn set_length(&mut self, ino: Ino, size: u64) -> Result<()> {
        let (record, holder) = (u64::from(self.fs.regular_file(ino)?.record_bytes), self.holder_of(ino)?);
        self.handle.clear(holder, end_of(size, 0)?..MAX_FILE_BYTES, Origin::Program, |_, inode| {
            inode.size = size;
            inode.touch();
            Ok(())
        })?;
        self.undate(ino);
        if let Some(shadow) = self.shadows.get_mut(&ino) {
            shadow.written.split_off(&size.div_ceil(record));
            shadow.cut_to = Some(shadow.cut_to.map_or(size, |cut| cut.min(size)));
        }
        Ok(())
    }

    /// Makes all of its changes in the dataset, or none.
    pub(super) fn apply(mut self) -> Result<()> {
        // What the changes free must not be held back by the pin.
        self.view = None;
        if self.changes.is_empty() && self.shadows.is_empty() {
            return Ok(());
        }
        let links = self
            .changes
            .iter()
            .filter(|change| matches!(change, Change::Name(NameChange::Link { .. })))
            .count() as u64;
        let records: u64 = self.shadows.values().map(|shadow| shadow.written.len() as u64).sum();
        let edges: u64 = self.shadows.keys().filter_map(|&ino| self.cut_edge(ino)).sum();
        let need = Need {
            quota_bytes: self.added_bytes,
            ..Need::bytes(NAME_BYTES * (links + records) + edges + self.added_bytes)
        };
        let _gate = self.handle.pass_gate();
        self.handle.check_writable()?;
        let _room = (need.pool_bytes > 0).then(|| self.handle.make_room(need)).transpose()?;
        let txn = self.handle.engine.join()?;
        self.handle.change_in(&txn, |state| {
            let mut trial = state.files.fs.fork();
            self.shadows
                .keys()
                .try_for_each(|&ino| file_of(&trial, ino).and_then(|_| trial.check_unprotected(ino)))?;
            self.changes.iter().try_for_each(|change| match change {
                Change::Name(change) => change.make(&mut trial).map(drop),
                Change::Attribute(ino, change) => change.make(&mut trial, *ino),
            })?;
            drop(trial);
            state.all_or_nothing(|state| {
                self.shadows.iter().try_for_each(|(&ino, shadow)| self.merge(state, &txn, ino, shadow))?;
                self.changes.iter().try_for_each(|change| match change {
                    Change::Name(change) => change.apply(&self.handle.head, state),
                    Change::Attribute(ino, change) => change.apply(&self.handle.head, state, *ino),
                })
            })
        })
    }

    /// The length of the record that is rewritten when a file is cut, if one is.
    fn cut_edge(&self, ino: Ino) -> Option<u64> {
        let record = u64::from(self.handle.read(|state| file_of(&state.files.fs, ino)).ok()?.record_bytes);
        self.shadows[&ino].cut_to.map(|size| size % record)
    }

    fn merge(&self, state: &mut State, txn: &Txn, ino: Ino, shadow: &Shadow) -> Result<()> {
        let (file, new) = (state.files.fs.inode(ino)?, state.files.fs.inode(shadow.ino)?);
        if let Some(size) = shadow.cut_to.filter(|&size| size < file.size) {
            let hole = state.files.plan_hole(ino, &file, size..MAX_FILE_BYTES)?;
            state.edit_contents(ino, |files| files.make_hole(&hole, &[]))?;
        }
        state.edit(|fs| {
            fs.update_inode(ino, |inode| {
                inode.size = if shadow.cut_to.is_some() { new.size } else { inode.size.max(new.size) };
                inode.touch();
            })
        })?;
        for numbers in runs(&shadow.written) {
            Shared::of(&state.files, shadow.ino, numbers.clone())?.give_to(state, txn, ino, numbers)?;
        }
        self.handle.head.inodes.lock().expire_contents(ino, state.files.fs.names_of(ino)?);
        Ok(())
    }
}

/// The runs of consecutive numbers in a set.
fn runs(numbers: &BTreeSet<u64>) -> Vec<Range<u64>> {
    let numbers: Vec<_> = numbers.iter().copied().collect();
    numbers.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[run.len() - 1] + 1).collect()
}

/// The orphans that have not been given a name are removed.
impl Drop for Draft {
    fn drop(&mut self) {
        let mut inodes = self.handle.head.inodes.lock();
        self.own.iter().for_each(|&ino| inodes.release(ino, 1));
    }
}
