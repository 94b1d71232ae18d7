//! Walking a dataset's files and trees out to the host.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::OpenOptions;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self as sys, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::export_batches::{Batches, Consumer, Run};
use super::host::{self, Handle, PathStack};
use super::publish::{Draft, Spot};
use super::{Copier, NEEDS_RECURSIVE, base_name, ends_in_slash, export_stream};
use crate::error::as_path;
use crate::format::ids::Ino;
use crate::format::inode::{Entry, FileType, Inode, Link};
use crate::format::wire::ensure;
use crate::fs::{Follow, Fs, Xattr, check_depth};
use crate::session::Identity;
use crate::tree::{Named, Value};
use crate::{Error, Result};

/// The most directory entries that wait in memory.
const MAX_SORTED_ENTRIES: usize = 256 << 10;

const ONTO_POOL: Error = Error::InvalidPath { reason: "the destination is the pool's own file" };

/// A file's path in the dataset, and on the host.
#[derive(Default)]
struct Paths {
    source: PathBuf,
    host: PathBuf,
}

/// What is made on the host once all that was queued before it is written.
enum Making {
    /// A regular file, and whether reading its records has failed.
    File(Draft, Result<()>),
    Symlink(Spot, Box<[u8]>),
    Special(Spot),
    /// A directory whose entries are all in, so that its times will stay.
    Directory(Arc<OwnedFd>),
    /// Another name for a file that came earlier.
    Link(Spot),
}

struct Step {
    paths: Paths,
    ino: Ino,
    inode: Inode,
    xattrs: Vec<Xattr>,
    making: Making,
}

/// Finishes files, in order.
struct Finisher<'a, 'c> {
    copy: &'a mut Copier<'c>,
    /// What has gone wrong with the records of the file that comes next.
    failure: Option<Error>,
    /// Where files with more names to come are on the host, and how many more.
    linked: HashMap<Ino, (PathBuf, u32)>,
}

impl Consumer for Finisher<'_, '_> {
    type Step = Box<Step>;

    fn run(&mut self, _: &Run, bytes: Result<&[u8]>) -> Result<()> {
        match bytes {
            Ok(bytes) => self.copy.progress.add_bytes(bytes.len() as u64),
            Err(error) => drop(self.failure.get_or_insert(error)),
        }
        self.copy.progress.check_cancelled()
    }

    fn step(&mut self, step: Box<Step>) -> Result<()> {
        let source = step.paths.source.clone();
        let made = self.failure.take().map_or_else(|| self.make(*step), Err);
        self.copy.tolerate(&source, made)
    }
}

impl Finisher<'_, '_> {
    fn make(&mut self, Step { paths, ino, inode, xattrs, making }: Step) -> Result<()> {
        let restore = |handle: Handle<'_>| handle.restore(inode.file_type, &inode.attributes, &xattrs);
        let restore_at = |spot: &Spot| restore(Handle::Named(spot.directory.as_fd(), &spot.name));
        let mut more = inode.links.saturating_sub(1);
        let warnings = match making {
            Making::File(draft, read) => {
                read?;
                host::check_close(&draft.file)?;
                let warnings = restore(Handle::Open(draft.file.as_fd()))?;
                draft.publish().map(|()| warnings)?
            }
            Making::Symlink(spot, target) => {
                spot.publish(|directory, name| sys::symlinkat(&*target, directory, name))?;
                restore_at(&spot)?
            }
            Making::Special(spot) => {
                let (kind, device) =
                    (inode.file_type.on_host(), sys::makedev(inode.device().0, inode.device().1));
                spot.publish(|directory, name| {
                    sys::mknodat(directory, name, kind, Mode::RUSR | Mode::WUSR, device)
                })?;
                restore_at(&spot)?
            }
            Making::Directory(fd) => restore(Handle::Open(fd.as_fd()))?,
            Making::Link(spot) => {
                let missing =
                    Error::InvalidPath { reason: "it is a hard link to a file that could not be copied" };
                let (first, left) = self.linked.get(&ino).ok_or(missing)?;
                more = left - 1;
                spot.publish(|directory, name| host::link(first, directory, name))?;
                self.linked.remove(&ino);
                Vec::new()
            }
        };
        warnings.into_iter().for_each(|warning| self.copy.warn(&paths.source, warning));
        if inode.file_type != FileType::Directory {
            self.linked.extend((more > 0).then_some((ino, (paths.host, more))));
            self.copy.progress.add_file();
        }
        Ok(())
    }
}

/// A dataset directory that is being walked.
struct Level<'a> {
    entries: Box<dyn Iterator<Item = Result<Named<Entry>>> + 'a>,
    /// The entries that come next, the first of them last.
    sorted: Vec<Result<Named<Entry>>>,
    directory: Arc<OwnedFd>,
    /// Whether this copy made it, so that nothing can be in the way.
    is_new: bool,
    ino: Ino,
    /// The step that finishes it. Its paths are left empty until then, as a deep tree's would fill the memory.
    closing: Option<Box<Step>>,
}

impl Level<'_> {
    /// Entries are stored in the order of a hash. Copying them in that order would read a leaf of inodes for each,
    /// so they are sorted by inode. `held` counts those that wait, in this directory and the ones above.
    fn next_entry(&mut self, held: &mut usize) -> Option<Result<Named<Entry>>> {
        if self.sorted.is_empty() {
            let room = (MAX_SORTED_ENTRIES.saturating_sub(*held) / 2).max(1);
            self.sorted.extend(self.entries.by_ref().take(room));
            self.sorted.sort_unstable_by_key(|entry| {
                Reverse(entry.as_ref().ok().map(|it| (it.value.ino, it.index)))
            });
            *held += self.sorted.len();
        }
        self.sorted.pop().inspect(|_| *held -= 1)
    }
}

struct Exporter<'a, 'c> {
    fs: &'a Fs,
    batches: Batches<'a, Finisher<'a, 'c>>,
    members: Vec<Identity>,
    /// Files that are queued, and how many more names each has.
    seen: HashMap<Ino, u32>,
}

fn open_destination(path: &Path) -> rustix::io::Result<Arc<OwnedFd>> {
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    sys::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).map(Arc::new)
}

pub(crate) fn export(
    fs: &Fs,
    threads: usize,
    sources: &[PathBuf],
    destination: &Path,
    copy: &mut Copier<'_>,
) -> Result<()> {
    let members = host::members(fs.tree.vdev());
    let only = match sources {
        [only] => fs.resolve(only, Follow::No).ok(),
        _ => None,
    };
    // The destination itself is the user's word, so a symlink there is followed, as by `cp`.
    let existing = match sys::stat(destination) {
        Err(Errno::NOENT) => None,
        stat => Some(
            stat.map_err(Error::from)
                .and_then(|stat| Ok((FileType::of_mode(stat.st_mode)?, host::identity(&stat))))?,
        ),
    };
    let is_only = |file_type| only.is_some_and(|entry| entry.file_type == file_type);
    let (directory, name) = match existing {
        Some((FileType::Directory, _)) => (destination.to_owned(), None),
        Some((_, identity)) if members.contains(&identity) => return Err(ONTO_POOL),
        Some((file_type @ (FileType::CharDevice | FileType::BlockDevice | FileType::Fifo), _))
            if let Some(only) = only.filter(|_| is_only(FileType::File)) =>
        {
            let mut stream = OpenOptions::new().write(true).open(destination).map_err(Error::host)?;
            export_stream(fs, threads, only.ino, &fs.inode(only.ino)?, &mut stream, copy.progress)?;
            // A disk reports a failed write only to `fsync`.
            if file_type == FileType::BlockDevice {
                stream.sync_all().map_err(Error::host)?;
            }
            return host::check_close(&stream);
        }
        None if ends_in_slash(destination)
            && !is_only(FileType::Directory)
            && sources.iter().any(|source| fs.resolve(source, Follow::No).is_ok()) =>
        {
            std::fs::create_dir(destination).map_err(Error::host)?;
            (destination.to_owned(), None)
        }
        _ if sources.len() > 1 => {
            return Err(Error::host(if existing.is_some() { Errno::NOTDIR } else { Errno::NOENT }));
        }
        _ => {
            let real = destination.canonicalize().unwrap_or(destination.into());
            (
                real.parent().unwrap_or(&real).to_owned(),
                Some(real.file_name().ok_or(Errno::NOENT)?.as_bytes().to_owned()),
            )
        }
    };
    let fd = open_destination(&directory)?;
    let batches = Batches::new(fs, threads, Finisher { copy, failure: None, linked: HashMap::new() });
    let mut exporter = Exporter { fs, batches, members, seen: HashMap::new() };
    for source in sources {
        let name = name.as_deref().or(base_name(source)).unwrap_or(b".");
        let paths = Paths { source: source.clone(), host: directory.join(as_path(name)) };
        let copied = exporter.tree(Spot { directory: fd.clone(), name: name.into() }, paths);
        exporter.batches.consumer.copy.tolerate(source, copied)?;
        exporter.batches.drain()?;
    }
    Ok(())
}

impl<'a> Exporter<'a, '_> {
    fn tree(&mut self, spot: Spot, paths: Paths) -> Result<()> {
        let entry = self.fs.resolve(&paths.source, Follow::No)?;
        // The mode of a dataset's root says nothing about a directory such as /tmp that receives its files.
        let keeps_attributes =
            *spot.name == *b"." && paths.source.as_os_str().as_bytes().iter().all(|&byte| byte == b'/');
        let (mut sources, mut hosts) = (PathStack::new(&paths.source), PathStack::new(&paths.host));
        let mut levels = Vec::from_iter(self.entry(entry.ino, None, spot, false, paths)?);
        let mut held = 0;
        if keeps_attributes {
            levels.iter_mut().for_each(|level| level.closing = None);
        }
        while let (depth, Some(level), Some(source), Some(host)) =
            (levels.len(), levels.last_mut(), sources.last(), hosts.last())
        {
            let entry = match level.next_entry(&mut held) {
                Some(Ok(entry)) => entry,
                Some(Err(error)) => {
                    self.batches.consumer.copy.fail(source, error);
                    continue;
                }
                None => {
                    if let Some(mut step) = levels.pop().and_then(|level| level.closing) {
                        step.paths = Paths { source: source.clone(), host: host.clone() };
                        self.batches.add_step(step)?;
                    }
                    sources.pop();
                    hosts.pop();
                    continue;
                }
            };
            let name = as_path(&entry.name);
            let (source, host) = (source.join(name), host.join(name));
            let paths = Paths { source: source.clone(), host: host.clone() };
            let link = Link { directory: level.ino, index: entry.index };
            let spot = Spot { directory: level.directory.clone(), name: entry.name };
            match check_depth(depth)
                .and_then(|()| self.entry(entry.value.ino, Some(link), spot, level.is_new, paths))
            {
                Ok(Some(below)) => {
                    levels.push(below);
                    sources.push(source);
                    hosts.push(host);
                }
                outcome => self.batches.consumer.copy.tolerate(&source, outcome.map(drop))?,
            }
        }
        Ok(())
    }

    /// Copies one inode, which was reached through `link`. For a directory, returns the level that walks it.
    fn entry(
        &mut self,
        ino: Ino,
        link: Option<Link>,
        spot: Spot,
        is_vacant: bool,
        paths: Paths,
    ) -> Result<Option<Level<'a>>> {
        let copy = &*self.batches.consumer.copy;
        copy.progress.check_cancelled()?;
        let (inode, xattrs) = (self.fs.inode(ino)?, self.fs.xattrs(ino)?);
        if inode.file_type == FileType::Directory {
            // A directory has one name, so a forged tree cannot make this walk loop.
            ensure(link.is_none() || link == inode.first_link, "directory link")?;
            if !copy.recursive {
                return Err(NEEDS_RECURSIVE);
            }
            let is_new = match sys::mkdirat(&spot.directory, &*spot.name, Mode::RWXU) {
                Err(Errno::EXIST) => false,
                made => made.map(|()| true)?,
            };
            let directory = match host::open_directory(&spot.directory, &spot.name) {
                Err(Errno::LOOP | Errno::NOTDIR) => {
                    return Err(Error::InvalidPath {
                        reason: "a file or symbolic link is in the way of this directory",
                    });
                }
                opened => Arc::new(opened?),
            };
            let making = Making::Directory(directory.clone());
            let closing = (is_new || !copy.no_clobber)
                .then(|| Box::new(Step { paths: Paths::default(), ino, inode, xattrs, making }));
            return Ok(Some(Level {
                entries: Box::new(self.fs.entries(ino, 0)),
                sorted: Vec::new(),
                directory,
                is_new,
                ino,
                closing,
            }));
        }

        match (!is_vacant).then(|| sys::statat(&spot.directory, &*spot.name, AtFlags::SYMLINK_NOFOLLOW)) {
            None | Some(Err(Errno::NOENT)) => {}
            Some(Ok(_)) if copy.no_clobber => return Ok(None),
            Some(Ok(stat)) if self.members.contains(&host::identity(&stat)) => return Err(ONTO_POOL),
            Some(Ok(stat)) if FileType::of_mode(stat.st_mode)? == FileType::Directory => {
                return Err(Error::InvalidPath { reason: "a directory is in the way of this file" });
            }
            Some(other) => drop(other?),
        }
        let more = self.seen.remove(&ino);
        let making = match inode.file_type {
            _ if more.is_some() => Making::Link(spot),
            FileType::File => self.contents(ino, &inode, Draft::new(spot)?)?,
            FileType::Symlink => Making::Symlink(spot, self.fs.symlink_target(ino)?),
            _ => Making::Special(spot),
        };
        self.seen.extend(
            more.unwrap_or(inode.links).checked_sub(1).filter(|&more| more > 0).map(|more| (ino, more)),
        );
        self.batches.add_step(Box::new(Step { paths, ino, inode, xattrs, making })).map(|()| None)
    }

    /// Queues a regular file's records.
    fn contents(&mut self, ino: Ino, inode: &Inode, draft: Draft) -> Result<Making> {
        let progress = self.batches.consumer.copy.progress;
        progress.expect_bytes(inode.size);
        let (mut end, mut queued) = (0, 0);
        for record in self.fs.records(ino, inode) {
            let written = record.and_then(|record| {
                end = record.offset + record.length as u64;
                match record.value {
                    Value::Bytes(bytes) => {
                        draft.file.write_all_at(&bytes, record.offset).map(|()| None).map_err(Error::host)
                    }
                    Value::Record(pointer) => Ok(Some((record.offset, pointer))),
                }
            });
            match written {
                Ok(Some((offset, pointer))) => {
                    queued += end - offset;
                    self.batches.add_record(Some(&draft.file), offset, *pointer, inode.record_bytes)?;
                }
                Ok(None) => {}
                Err(error) => return Ok(Making::File(draft, Err(error))),
            }
        }
        progress.add_bytes(inode.size - queued);
        let sized =
            if end < inode.size { draft.file.set_len(inode.size).map_err(Error::host) } else { Ok(()) };
        Ok(Making::File(draft, sized))
    }
}
