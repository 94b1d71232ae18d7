//! Walking host files and trees into a dataset.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self as sys, AtFlags, CWD, Dir, Stat};
use rustix::io::Errno;

use super::host::{self, Handle};
use super::import_batches::{self, Batches, Destination, SMALL_FILE_BYTES};
use super::{Copier, NEEDS_RECURSIVE, base_name, ends_in_slash};
use crate::crypto::NameHasher;
use crate::device::Vdev;
use crate::error::as_path;
use crate::format::ids::Ino;
use crate::format::inode::{Attributes, Entry, FileType, Inode, MAX_TARGET_BYTES};
use crate::fs::{DirEntry, Follow, check_depth, entry_order};
use crate::session::{Identity, Incoming, Reply, Request, Step, Target, expect_reply};
use crate::{Error, Result};

/// A directory is read, and put in the tree's order, this many names at a time.
const NAMES_PER_PASS: usize = 128 << 10;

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

struct Importer<'s, 'i, 'c> {
    batches: &'s mut Batches<'i, 'c>,
    hasher: NameHasher,
    members: Vec<Identity>,
    /// Host files that are queued, and how many more names each has.
    seen: HashMap<Identity, u64>,
    /// The source that is being copied.
    path: PathBuf,
}

impl dyn Destination + '_ {
    pub(crate) fn resolve(&mut self, path: &Path) -> Result<Entry> {
        let reply = self.ask(Request::Resolve { path: path.into(), follow: Follow::Yes })?;
        expect_reply!(reply, Reply::Entry(Some(entry)) => entry)
    }

    fn resolve_dirent(&mut self, path: &Path) -> Result<DirEntry> {
        expect_reply!(self.ask(Request::ResolveDirent { path: path.into() })?, Reply::DirEntry(dirent) => dirent)
    }

    /// What has a name. It fails if a `replacement` cannot take its place.
    fn lookup(&mut self, dirent: &DirEntry, replacement: Option<FileType>) -> Result<Option<Entry>> {
        expect_reply!(self.ask(Request::Lookup { dirent: dirent.clone(), replacement })?, Reply::Entry(entry) => entry)
    }
}

/// Copies files and trees into a dataset of the pool on `vdev`, whose names `hasher` hashes.
pub(crate) fn import(
    session: &mut dyn Destination,
    (vdev, hasher): (&Vdev, NameHasher),
    sources: &[PathBuf],
    destination: &Path,
    copy: &mut Copier<'_>,
) -> Result<()> {
    let directory = match session.resolve(destination) {
        Ok(entry) if entry.file_type == FileType::Directory => Some(entry.ino),
        Ok(_) if sources.len() > 1 => return Err(Error::NotADirectory),
        Ok(_) => None,
        Err(Error::NotFound) if sources.len() == 1 => None,
        Err(error) => return Err(error),
    };
    let (members, dirent) =
        (host::members(vdev), directory.is_none().then(|| session.resolve_dirent(destination)).transpose()?);
    let depth = destination.iter().filter(|name| *name != "/").count();
    import_batches::run(session, copy, |batches| {
        let mut importer = Importer { batches, hasher, members, seen: HashMap::new(), path: PathBuf::new() };
        let mut names = HashSet::new();
        for source in sources {
            // Where two sources may bring one name, the second must find the first.
            if !names.insert(base_name(source)) || names.contains(&None) {
                importer.batches.drain()?;
            }
            let target = match (&dirent, directory.unwrap_or(Ino::ROOT), base_name(source)) {
                (Some(_), ..) if ends_in_slash(destination) && source.exists() && !source.is_dir() => {
                    return Err(Error::NotFound);
                }
                (Some(dirent), ..) => Ok(Target::At(dirent.clone())),
                (None, directory, Some(name)) => DirEntry::new(directory, name).map(Target::At),
                (None, directory, None) => Ok(Target::Within(directory)),
            };
            let depth = depth + usize::from(dirent.is_none() && base_name(source).is_some());
            let copied = target.and_then(|target| importer.tree(source, target, depth));
            importer.batches.tolerate(source, copied)?;
        }
        Ok(())
    })
}

pub(crate) fn import_stream(
    session: &mut dyn Destination,
    stream: &mut dyn Read,
    destination: &Path,
    copy: &mut Copier<'_>,
) -> Result<()> {
    if ends_in_slash(destination) || session.resolve(&destination.join("")).is_ok() {
        return Err(Error::InvalidPath {
            reason: "a stream has no name of its own; give the file's full path",
        });
    }
    let dirent = session.resolve_dirent(destination)?;
    let occupant = session
        .lookup(&dirent, Some(FileType::File))?
        .filter(|old| old.file_type == FileType::File || copy.no_clobber);
    if occupant.is_some() && copy.no_clobber {
        return Ok(());
    }

    import_batches::run(session, copy, |batches| {
        let inode = Inode::new(FileType::File, Attributes::own(0o666), batches.record_bytes);
        batches.push(Step::Begin(Box::new(Incoming {
            path: destination.into(),
            dirent,
            inode,
            xattrs: Vec::new(),
            is_stream: true,
            links: None,
        })));
        let size = batches.add_stream(stream)?.map_err(Error::host)?;
        batches.end_file(Ok(size));
        Ok(())
    })
}

impl Importer<'_, '_, '_> {
    fn tree(&mut self, source: &Path, target: Target, depth: usize) -> Result<()> {
        self.path = source.into();
        let mut levels = Vec::from_iter(self.entry(CWD, source.as_os_str().as_bytes(), false, target)?);
        // Popping a name off a path would also drop a trailing `.`, so each level keeps its own.
        let mut paths = host::PathStack::new(&self.path);
        while let (level_count, Some(level), Some(path)) = (levels.len(), levels.last_mut(), paths.last()) {
            if level.names.is_empty() && !level.is_read {
                let read = self.read_names(level);
                level.is_read |= read.is_err();
                self.batches.tolerate(path, read)?;
            }
            let Some((_, name, is_regular)) = level.names.pop() else {
                if let Some(attributes) = level.attributes {
                    self.batches.push(Step::Close { ino: level.ino, attributes });
                }
                levels.pop();
                paths.pop();
                continue;
            };
            self.path.clone_from(path);
            self.path.push(as_path(&name));
            let dirent = check_depth(depth + level_count).and_then(|()| DirEntry::new(level.ino, &name));
            match dirent
                .and_then(|dirent| self.entry(level.directory.fd()?, &name, is_regular, Target::At(dirent)))
            {
                Ok(Some(below)) => {
                    levels.push(below);
                    paths.push(self.path.clone());
                }
                outcome => self.batches.tolerate(&self.path, outcome.map(drop))?,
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
        level
            .names
            .iter_mut()
            .for_each(|(order, name, _)| *order = entry_order(&self.hasher, level.ino, name));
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
        self.batches.between_files()?;
        let named =
            (!is_regular).then(|| sys::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)).transpose()?;
        let fd = match named.as_ref().map_or(Ok(FileType::File), |stat| FileType::of_mode(stat.st_mode))? {
            FileType::Directory if !self.batches.copy.recursive => return Err(NEEDS_RECURSIVE),
            FileType::Directory => {
                return self.directory(host::open_directory(parent, name)?, target).map(Some);
            }
            FileType::File => Some(host::open_source(parent, name)?),
            _ => None,
        };
        let Target::At(dirent) = target else { return Err(Error::NotADirectory) };
        let stat = fd.as_ref().map(sys::fstat).transpose()?.or(named).ok_or(Errno::NOENT)?;
        if FileType::of_mode(stat.st_mode)? == FileType::Directory {
            return Err(Error::IsADirectory);
        }
        self.file(parent, name, fd, &stat, dirent).map(|()| None)
    }

    fn directory(&mut self, fd: OwnedFd, target: Target) -> Result<Level> {
        let (attributes, xattrs) = (host::attributes(&sys::fstat(&fd)?), Handle::Open(fd.as_fd()).xattrs()?);
        let no_clobber = self.batches.copy.no_clobber;
        let reply = self.batches.destination.ask(Request::EnterDirectory {
            target,
            attributes,
            xattrs,
            no_clobber,
        })?;
        let (ino, attributes) = expect_reply!(reply, Reply::Directory { ino, takes_attributes } => (ino, takes_attributes.then_some(attributes)))?;
        Ok(Level { directory: Dir::new(fd)?, ino, attributes, names: Vec::new(), is_read: false })
    }

    fn file(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &[u8],
        fd: Option<OwnedFd>,
        stat: &Stat,
        dirent: DirEntry,
    ) -> Result<()> {
        let (file_type, identity, path) =
            (FileType::of_mode(stat.st_mode)?, host::identity(stat), self.path.clone());
        if file_type == FileType::File && self.members.contains(&identity) {
            if !self.batches.copy.recursive {
                return Err(Error::InvalidPath { reason: "it is the pool's own file" });
            }
            self.batches.copy.warn(&path, "skipped: it is the pool's own file");
            return Ok(());
        }
        if self.batches.copy.no_clobber && self.batches.destination.lookup(&dirent, None)?.is_some() {
            return Ok(());
        }
        // Finding out now spares reading a large file that cannot be given its name.
        if stat.st_size as u64 > SMALL_FILE_BYTES {
            self.batches.destination.lookup(&dirent, Some(file_type))?;
        }
        if let Some(more) = self.seen.remove(&identity) {
            self.seen.extend((more > 1).then_some((identity, more - 1)));
            self.batches.push(Step::Link { path: path.into(), dirent, identity });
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
        let mut inode = Inode::new(file_type, host::attributes(stat), self.batches.record_bytes);
        (inode.device_major, inode.device_minor) = (sys::major(stat.st_rdev), sys::minor(stat.st_rdev));
        let links = (stat.st_nlink > 1).then(|| (identity, (stat.st_nlink - 1) as _));
        self.seen.extend(links);
        // It is all but certain to end with this size, which then need not be stored again.
        inode.size = if file_type == FileType::File { stat.st_size as u64 } else { 0 };
        self.batches.push(Step::Begin(Box::new(Incoming {
            path: path.into(),
            dirent,
            inode,
            xattrs,
            is_stream: false,
            links,
        })));

        let size = match (fd, target) {
            (Some(fd), _) if file_type == FileType::File => self.batches.add_file(fd.into(), stat)?,
            (_, Some(target)) => {
                self.batches.push(Step::Inline(target.as_bytes().into()));
                Ok(target.as_bytes().len() as u64)
            }
            _ => Ok(0),
        };
        self.batches.end_file(size);
        Ok(())
    }
}
