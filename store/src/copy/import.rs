//! Walking host files and trees into a dataset.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self as sys, AtFlags, CWD, Dir, SeekFrom, Stat};
use rustix::io::Errno;

use super::host::{self, Handle, Identity};
use super::ingest::{Ingest, ingest};
use super::intake::{Incoming, Step};
use super::{Copier, NEEDS_RECURSIVE, base_name, ends_in_slash};
use crate::dataset::lease::Lease;
use crate::error::as_path;
use crate::format::ids::Ino;
use crate::format::inode::{Attributes, FileType, Inode, MAX_TARGET_BYTES};
use crate::fs::{Follow, Slot, check_depth};
use crate::{Error, Result};

/// Up to this size a file is read at once, so that few are ever open.
const SMALL_FILE_BYTES: u64 = 128 << 10;
/// A directory is read, and put in the tree's order, this many names at a time.
const NAMES_PER_PASS: usize = 128 << 10;

/// Where a source goes.
enum Target {
    /// A directory's contents go into this one.
    Within(Ino),
    At(Slot),
}

/// A host directory that is being walked.
struct Level {
    directory: Dir,
    ino: Ino,
    /// What the copy of it ends up with, unless it is to be left alone.
    attributes: Option<Attributes>,
    /// Names that are read and not yet copied, the next one last, and whether each is a regular file.
    names: Vec<(u64, Box<[u8]>, bool)>,
    is_read: bool,
}

struct Importer<'s, 'i, 'a, 'c> {
    ingest: &'s mut Ingest<'i, 'a, 'c>,
    members: Vec<Identity>,
    /// Host files that are queued, and how many more names each has.
    seen: HashMap<Identity, u64>,
    /// The source that is being copied.
    path: PathBuf,
}

pub(crate) fn import(
    lease: &mut Lease,
    threads: usize,
    sources: &[PathBuf],
    destination: &Path,
    copy: &mut Copier<'_>,
) -> Result<()> {
    let head = lease.head()?;
    let directory = match head.fs.resolve(destination, Follow::Yes) {
        Ok(entry) if entry.file_type == FileType::Directory => Some(entry.ino),
        Ok(_) if sources.len() > 1 => return Err(Error::NotADirectory),
        Ok(_) => None,
        Err(Error::NotFound) if sources.len() == 1 => None,
        Err(error) => return Err(error),
    };
    let (members, slot) = (
        host::members(head.fs.tree.volume()),
        directory.is_none().then(|| head.fs.resolve_slot(destination)).transpose()?,
    );
    let depth = destination.iter().filter(|name| *name != "/").count();
    ingest(lease, threads, copy, |ingest| {
        let mut importer = Importer { ingest, members, seen: HashMap::new(), path: PathBuf::new() };
        let mut names = HashSet::new();
        for source in sources {
            // Where two sources may bring one name, the second must find the first.
            if !names.insert(base_name(source)) || names.contains(&None) {
                importer.ingest.drain()?;
            }
            let target = match (&slot, directory.unwrap_or(Ino::ROOT), base_name(source)) {
                (Some(_), ..) if ends_in_slash(destination) && source.exists() && !source.is_dir() => {
                    return Err(Error::NotFound);
                }
                (Some(slot), ..) => Ok(Target::At(slot.clone())),
                (None, directory, Some(name)) => Slot::new(directory, name).map(Target::At),
                (None, directory, None) => Ok(Target::Within(directory)),
            };
            let depth = depth + usize::from(slot.is_none() && base_name(source).is_some());
            let copied = target.and_then(|target| importer.tree(source, target, depth));
            importer.ingest.tolerate(source, copied)?;
        }
        Ok(())
    })
}

pub(crate) fn import_stream(
    lease: &mut Lease,
    threads: usize,
    stream: &mut dyn Read,
    destination: &Path,
    copy: &mut Copier<'_>,
) -> Result<()> {
    let head = lease.head()?;
    if ends_in_slash(destination) || head.fs.resolve(&destination.join(""), Follow::Yes).is_ok() {
        return Err(Error::InvalidPath {
            reason: "a stream has no name of its own; give the file's full path",
        });
    }
    let slot = head.fs.resolve_slot(destination)?;
    let occupant = head
        .fs
        .occupant(&slot, FileType::File)?
        .filter(|old| old.file_type == FileType::File || copy.no_clobber);
    if occupant.is_some() && copy.no_clobber {
        return Ok(());
    }
    // As with a shell's redirection, a file that is replaced keeps its mode and owner.
    let mut attributes = Attributes::own(0o644);
    if let Some(old) = occupant.and_then(|old| head.fs.inode(old.ino).ok()) {
        (attributes.mode, attributes.uid, attributes.gid) =
            (old.attributes.mode & 0o777, old.attributes.uid, old.attributes.gid);
    }
    let (ino, inode) =
        (head.fs.allocate_ino()?, Inode::new(FileType::File, attributes, head.books.settings.record_bytes));
    ingest(lease, threads, copy, |ingest| {
        ingest.push(Step::Begin(Box::new(Incoming {
            path: destination.into(),
            slot,
            ino,
            inode,
            xattrs: Vec::new(),
            links: None,
        })));
        let size = ingest.add_stream(stream)?.map_err(Error::host)?;
        ingest.push(Step::End(Ok(size)));
        Ok(())
    })
}

impl Importer<'_, '_, '_, '_> {
    fn tree(&mut self, source: &Path, target: Target, depth: usize) -> Result<()> {
        self.path = source.into();
        let mut levels = Vec::from_iter(self.entry(CWD, source.as_os_str().as_bytes(), false, target)?);
        // Popping a name off a path would also drop a trailing `.`, so each level keeps its own.
        let mut paths = host::PathStack::new(&self.path);
        while let (level_count, Some(level), Some(path)) = (levels.len(), levels.last_mut(), paths.last()) {
            if level.names.is_empty() && !level.is_read {
                let read = self.read_names(level);
                level.is_read |= read.is_err();
                self.ingest.tolerate(path, read)?;
            }
            let Some((_, name, is_regular)) = level.names.pop() else {
                if let Some(attributes) = level.attributes {
                    self.ingest.push(Step::Close { ino: level.ino, attributes });
                }
                levels.pop();
                paths.pop();
                continue;
            };
            self.path.clone_from(path);
            self.path.push(as_path(&name));
            let slot = check_depth(depth + level_count).and_then(|()| Slot::new(level.ino, &name));
            match slot.and_then(|slot| self.entry(level.directory.fd()?, &name, is_regular, Target::At(slot)))
            {
                Ok(Some(below)) => {
                    levels.push(below);
                    paths.push(self.path.clone());
                }
                outcome => self.ingest.tolerate(&self.path, outcome.map(drop))?,
            }
        }
        Ok(())
    }

    fn read_names(&mut self, level: &mut Level) -> Result<()> {
        while level.names.len() < NAMES_PER_PASS && !level.is_read {
            let entry = level.directory.read().transpose()?;
            level.is_read = entry.is_none();
            if let Some(entry) = entry.filter(|entry| !matches!(entry.file_name().to_bytes(), b"." | b"..")) {
                let (name, is_regular) =
                    (entry.file_name().to_bytes(), entry.file_type() == sys::FileType::RegularFile);
                level.names.push((0, name.into(), is_regular));
            }
        }
        self.ingest.with_head(|head| {
            level.names.iter_mut().for_each(|(order, name, _)| *order = head.fs.entry_order(level.ino, name));
            Ok(())
        })?;
        level.names.sort_unstable_by(|a, b| b.cmp(a));
        Ok(())
    }

    /// Copies one name. For a directory, returns the level that walks it.
    fn entry(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &[u8],
        is_regular: bool,
        target: Target,
    ) -> Result<Option<Level>> {
        self.ingest.between_files()?;
        let named =
            (!is_regular).then(|| sys::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)).transpose()?;
        let fd = match named.as_ref().map_or(Ok(FileType::File), |stat| FileType::of_mode(stat.st_mode))? {
            FileType::Directory if !self.ingest.copy.recursive => return Err(NEEDS_RECURSIVE),
            FileType::Directory => {
                return self.directory(host::open_directory(parent, name)?, target).map(Some);
            }
            FileType::File => Some(host::open_source(parent, name)?),
            _ => None,
        };
        let Target::At(slot) = target else { return Err(Error::NotADirectory) };
        let stat = fd.as_ref().map(sys::fstat).transpose()?.or(named).ok_or(Errno::NOENT)?;
        if FileType::of_mode(stat.st_mode)? == FileType::Directory {
            return Err(Error::IsADirectory);
        }
        self.file(parent, name, fd, &stat, slot).map(|()| None)
    }

    fn directory(&mut self, fd: OwnedFd, target: Target) -> Result<Level> {
        let (attributes, xattrs) = (host::attributes(&sys::fstat(&fd)?), Handle::Open(fd.as_fd()).xattrs()?);
        let no_clobber = self.ingest.copy.no_clobber;
        let (ino, attributes) = self.ingest.with_head(|head| {
            let (ino, is_new) = match target {
                Target::Within(ino) => (ino, false),
                Target::At(slot) => match head.fs.occupant(&slot, FileType::Directory)? {
                    Some(existing) => (existing.ino, false),
                    None => (head.create(&slot, FileType::Directory, attributes)?, true),
                },
            };
            let attributes = (is_new || !no_clobber).then_some(attributes);
            if attributes.is_some() && !xattrs.is_empty() {
                head.fs.named_inode(ino)?;
                head.change(|fs| xattrs.iter().try_for_each(|xattr| fs.set_xattr(ino, xattr)))?;
            }
            Ok((ino, attributes))
        })?;
        Ok(Level { directory: Dir::new(fd)?, ino, attributes, names: Vec::new(), is_read: false })
    }

    fn file(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &[u8],
        fd: Option<OwnedFd>,
        stat: &Stat,
        slot: Slot,
    ) -> Result<()> {
        let (file_type, identity, path) =
            (FileType::of_mode(stat.st_mode)?, host::identity(stat), self.path.clone());
        if file_type == FileType::File && self.members.contains(&identity) {
            if !self.ingest.copy.recursive {
                return Err(Error::InvalidPath { reason: "it is the pool's own file" });
            }
            self.ingest.copy.warn(&path, "skipped: it is the pool's own file");
            return Ok(());
        }
        if self.ingest.copy.no_clobber
            && self.ingest.with_head(|head| head.fs.lookup(slot.directory, &slot.name))?.is_some()
        {
            return Ok(());
        }
        // Finding out now spares reading a large file that cannot be given its name.
        if stat.st_size as u64 > SMALL_FILE_BYTES {
            self.ingest.with_head(|head| head.fs.occupant(&slot, file_type))?;
        }
        if let Some(more) = self.seen.remove(&identity) {
            self.seen.extend((more > 1).then_some((identity, more - 1)));
            self.ingest.push(Step::Link { path, slot, identity });
            return Ok(());
        }

        let xattrs =
            fd.as_ref().map_or(Handle::Named(parent, name), |fd| Handle::Open(fd.as_fd())).xattrs()?;
        let target = (file_type == FileType::Symlink)
            .then(|| sys::readlinkat(parent, name, Vec::new()))
            .transpose()?;
        if target.as_ref().is_some_and(|target| target.as_bytes().len() > MAX_TARGET_BYTES) {
            return Err(Error::Limit { what: "the link's target", limit: "4095 bytes" });
        }
        let mut inode = Inode::new(file_type, host::attributes(stat), self.ingest.record_bytes);
        (inode.device_major, inode.device_minor) = (sys::major(stat.st_rdev), sys::minor(stat.st_rdev));
        let links = (stat.st_nlink > 1).then(|| (identity, (stat.st_nlink - 1) as _));
        self.seen.extend(links);
        let ino = self.ingest.with_head(|head| head.fs.allocate_ino())?;
        self.ingest.push(Step::Begin(Box::new(Incoming { path, slot, ino, inode, xattrs, links })));

        let size = match (fd, target) {
            (Some(fd), _) if file_type == FileType::File => self.contents(fd.into(), stat)?,
            (_, Some(target)) => {
                self.ingest.push(Step::Inline(target.as_bytes().into()));
                Ok(target.as_bytes().len() as u64)
            }
            _ => Ok(0),
        };
        self.ingest.push(Step::End(size));
        Ok(())
    }

    /// Queues a regular file's contents. The inner result is its size, or why it could not be read.
    fn contents(&mut self, file: File, stat: &Stat) -> Result<Result<u64>> {
        let size = stat.st_size as u64;
        self.ingest.copy.progress.expect_bytes(size);
        if size <= SMALL_FILE_BYTES {
            // Files such as those in /proc claim to be empty, and are not.
            let mut file = file.take(if size == 0 { u64::MAX } else { size });
            return Ok(self.ingest.add_stream(&mut file)?.map_err(Error::host));
        }
        // It may be a mount of this very pool.
        self.ingest.reads_here |= sys::fstatfs(&file).is_ok_and(|host| host.f_type == libc::FUSE_SUPER_MAGIC);
        let (file, record) = (Arc::new(file), u64::from(self.ingest.record_bytes));
        let is_sparse = (stat.st_blocks as u64) < size / 512;
        let mut done = 0;
        while done < size {
            let seek = |to| if is_sparse { sys::seek(&*file, to) } else { Err(Errno::NOTSUP) };
            let (start, end) = match seek(SeekFrom::Data(done)) {
                Ok(data) => (
                    data / record * record,
                    seek(SeekFrom::Hole(data))
                        .map_or(size, |hole| hole.max(data + 1).next_multiple_of(record)),
                ),
                Err(Errno::NXIO) => (size, size),
                Err(_) => (done, size),
            };
            self.ingest.copy.progress.add_bytes(start.min(size) - done);
            done = end.min(size);
            self.ingest.add_range(&file, start..done)?;
        }
        Ok(Ok(size))
    }
}
