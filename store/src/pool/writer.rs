//! Changing the files of a dataset.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::Pool;
use super::channel::{Channel, Route};
use super::file::FileWriter;
use super::reader::{DirEntry, Metadata, to_names};
use crate::copy::{self, Copier, Destination, Image};
use crate::crypto::NameHasher;
use crate::engine::Engine;
use crate::format::ids::Ino;
use crate::format::inode::{Attributes, Inode};
use crate::format::volume::VolumeSize;
use crate::fs::Follow;
use crate::session::{AttributeChange, Reply, Request, Session, expect_reply};
use crate::space::Priority;
use crate::txn::LONG_WAIT;
use crate::{DatasetName, Error, Result, scrub, server};

/// A dataset that is open for writing.
///
/// Its changes appear all at once, and are durable, at [`Writer::commit`]. Dropping it discards them.
/// Copies and [`Writer::remove_all`] are different: they make the changes so far part of the dataset,
/// and go on file by file, and any of that may be committed along the way.
///
/// A dataset's writers take turns, until one begins a copy. Without a server, a writer also keeps other
/// processes from writing the pool. It never holds up a mount, so its commit fails if it conflicts with
/// what has been done through one. A call that fails changes nothing, unless it leaves every later
/// call failing with [`Error::Aborted`].
///
/// It sees its own changes. It checks no permissions, but obeys quotas and the flags of `chattr`. Only
/// [`Writer::open`] and [`Writer::read_dir`] follow a symlink at the end of a path.
///
/// # Other calls meanwhile
///
/// The pool can be used while a writer is open, from any thread. A call that would take the dataset from under the
/// writer, such as a rollback, fails at once with [`Condition::BeingWritten`](crate::Condition::BeingWritten).
/// Two kinds of call wait for the writer: opening a second writer of its dataset and, if the pool has no server, any
/// change through another [`Pool`] handle. They wait while the writer is in use. Once it has lain idle through five
/// seconds of the wait, or thirty if another thread was the last to use it, they fail with
/// [`Condition::WouldDeadlock`](crate::Condition::WouldDeadlock).
pub struct Writer {
    channel: Mutex<Channel>,
    engine: Arc<Engine>,
    hasher: NameHasher,
    /// Set when a file has failed to store what it was given, and could not say so.
    is_broken: bool,
}

impl Pool {
    /// Opens a dataset for writing, once other writers are done. An encrypted one must be unlocked.
    pub fn write(&self, name: &DatasetName) -> Result<Writer> {
        let (dataset, process) =
            (self.inspect(|catalog, _| self.unsealed(catalog, catalog.find(name)?))?, std::process::id());
        let here = || {
            // The deferred clean-up makes room, and the lock keeps others from leaving more.
            let _lock = self.store.lock_file()?;
            drop(self.begin(Priority::Remove)?);
            Session::open(&self.engine, dataset.clone(), process, self.threads)
                .map(|session| Route::Here(session.into()))
        };
        let mut route = self.here_or_there(here, |mut client| {
            client.ask(&server::Request::Write {
                dataset: (&dataset).into(),
                process,
                threads: self.threads,
            })?;
            Ok(Route::There { client, buffers: Vec::new(), current: 0 })
        })?;
        let start = Instant::now();
        let mut since = Some(start);
        while let Some(holder) =
            expect_reply!(route.ask(Request::TakeWriteGuard)?, Reply::WriteGuard { holder } => holder)?
        {
            // Another process may in turn be waiting for any writer of this one.
            self.store.check_holders(start, (holder == process).then_some(dataset.id))?;
            if since.take_if(|since| since.elapsed() >= LONG_WAIT).is_some() {
                self.store.tell_of_wait(&format!("process {holder}, which is changing '{name}'"));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(Writer {
            channel: Mutex::new(Channel { route, holder: self.store.register_holder(dataset.id) }),
            engine: self.engine.clone(),
            hasher: dataset.seal.name_hasher(),
            is_broken: false,
        })
    }

    /// The same as [`Pool::write`]. With either, removing and renaming work in a pool that is full.
    pub fn write_to_remove(&self, name: &DatasetName) -> Result<Writer> {
        self.write(name)
    }
}

impl Writer {
    fn channel(&mut self) -> Result<&mut Channel> {
        if self.is_broken { Err(Error::Aborted) } else { Ok(self.channel.get_mut()) }
    }

    fn ask_for_inode(&mut self, request: Request) -> Result<(Ino, Inode)> {
        expect_reply!(self.channel()?.ask(request)?, Reply::Inode(ino, inode) => (ino, inode))
    }

    /// Asks for something that changes nothing.
    fn look(&self, request: Request) -> Result<Reply> {
        if self.is_broken { Err(Error::Aborted) } else { self.channel.lock().ask(request) }
    }

    fn set_attribute(&mut self, path: &Path, change: AttributeChange) -> Result<()> {
        self.channel()?.ask(Request::SetAttribute { path: path.into(), change }).map(drop)
    }

    fn volume_size(&mut self) -> Result<Option<VolumeSize>> {
        expect_reply!(self.channel()?.ask(Request::VolumeSize)?, Reply::VolumeSize(size) => size)
    }

    fn open_file(&mut self, request: Request) -> Result<FileWriter<'_>> {
        let (ino, inode) = self.ask_for_inode(request)?;
        Ok(FileWriter::new(self.channel.get_mut(), &mut self.is_broken, ino, inode))
    }

    /// The attributes of a file. A symlink at the end of the path is not followed.
    pub fn metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        let reply = self.look(Request::Metadata { path: path.as_ref().into() })?;
        expect_reply!(reply, Reply::Inode(ino, inode) => Metadata::of(ino, &inode))
    }

    /// A directory's entries, in no order.
    pub fn read_dir(&self, path: impl AsRef<Path>) -> Result<Vec<DirEntry>> {
        let found =
            self.look(Request::Resolve { path: path.as_ref().join("").into(), follow: Follow::Yes })?;
        let directory = expect_reply!(found, Reply::Entry(Some(entry)) => entry.ino)?;
        let (mut all, mut from) = (Vec::new(), 0);
        loop {
            let some = expect_reply!(self.look(Request::Entries { directory, from })?, Reply::Entries(some) => some)?;
            let Some((last, ..)) = some.last() else { return Ok(all) };
            from = last + 1;
            all.extend(
                some.into_iter().map(|(_, name, file_type)| DirEntry {
                    name: OsString::from_vec(name.into()),
                    file_type,
                }),
            );
        }
    }

    /// A symlink's target.
    pub fn read_link(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let reply = self.look(Request::ReadLink { path: path.as_ref().into() })?;
        expect_reply!(reply, Reply::Bytes(target) => OsString::from_vec(target).into())
    }

    /// The names of a file's extended attributes, in order.
    pub fn xattr_names(&self, path: impl AsRef<Path>) -> Result<Vec<OsString>> {
        expect_reply!(self.look(Request::XattrNames { path: path.as_ref().into() })?, Reply::Names(names) => to_names(names))
    }

    /// An extended attribute's value, if the file has it.
    pub fn xattr(&self, path: impl AsRef<Path>, name: impl AsRef<OsStr>) -> Result<Option<Vec<u8>>> {
        let reply =
            self.look(Request::Xattr { path: path.as_ref().into(), name: name.as_ref().as_bytes().into() })?;
        expect_reply!(reply, Reply::Xattr(value) => value.map(Into::into))
    }

    /// Makes a symlink to `target` at `path`, where nothing may be yet.
    pub fn symlink(&mut self, target: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<()> {
        let (target, path) = (target.as_ref().into(), path.as_ref().into());
        self.ask_for_inode(Request::CreateSymlink { path, target, attributes: Attributes::own(0o777) })
            .map(drop)
    }

    /// Gives a file that is not a directory the further name `path`, where nothing may be yet.
    pub fn hard_link(&mut self, original: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<()> {
        self.channel()?
            .ask(Request::HardLink { original: original.as_ref().into(), path: path.as_ref().into() })
            .map(drop)
    }

    /// Sets a file's permission bits, of which the most is `0o7777`. A symlink has none.
    pub fn set_mode(&mut self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        self.set_attribute(path.as_ref(), AttributeChange::Mode(mode))
    }

    /// Sets a file's owner, its group, or both. Unlike `chown(2)`, it leaves the set-ID bits as they are.
    pub fn set_owner(&mut self, path: impl AsRef<Path>, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
        self.set_attribute(path.as_ref(), AttributeChange::Owner { uid, gid })
    }

    /// Sets when a file was last read, when it was last modified, or both.
    ///
    /// Through a mount, a new modification time counts as new contents: a program that has the file open must open it again.
    pub fn set_times(
        &mut self,
        path: impl AsRef<Path>,
        accessed: Option<SystemTime>,
        modified: Option<SystemTime>,
    ) -> Result<()> {
        let (accessed, modified) = (accessed.map(Into::into), modified.map(Into::into));
        self.set_attribute(path.as_ref(), AttributeChange::Times { accessed, modified })
    }

    /// Sets an extended attribute of at most 64 KiB, such as `user.origin`.
    ///
    /// Its name starts with `user.`, `trusted.` or `security.`, or is that of a POSIX access control list in Linux's encoding.
    pub fn set_xattr(&mut self, path: impl AsRef<Path>, name: impl AsRef<OsStr>, value: &[u8]) -> Result<()> {
        let (name, value) = (name.as_ref().as_bytes().into(), Some(value.into()));
        self.set_attribute(path.as_ref(), AttributeChange::Xattr { name, value })
    }

    /// Removes an extended attribute. If the file lacks it, the [`errno`](Error::errno) is `ENODATA`.
    pub fn remove_xattr(&mut self, path: impl AsRef<Path>, name: impl AsRef<OsStr>) -> Result<()> {
        self.set_attribute(
            path.as_ref(),
            AttributeChange::Xattr { name: name.as_ref().as_bytes().into(), value: None },
        )
    }

    /// Makes a directory.
    pub fn create_dir(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.ask_for_inode(Request::CreateDirectory {
            path: path.as_ref().into(),
            attributes: Attributes::own(0o777),
        })
        .map(drop)
    }

    /// Makes a directory, and those above it, where they are missing.
    pub fn create_dir_all(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let mut missing = Vec::new();
        for ancestor in path.as_ref().ancestors() {
            match (self.channel()? as &mut dyn Destination).resolve(&ancestor.join("")) {
                Ok(_) => break,
                Err(Error::NotFound) => missing.push(ancestor),
                Err(error) => return Err(error),
            }
        }
        missing.iter().rev().filter(|path| !path.ends_with("..")).try_for_each(|path| self.create_dir(path))
    }

    /// Makes an empty regular file, in the place of any file that has the name.
    pub fn create(&mut self, path: impl AsRef<Path>) -> Result<FileWriter<'_>> {
        self.open_file(Request::CreateFile { path: path.as_ref().into(), attributes: Attributes::own(0o666) })
    }

    /// Opens a regular file, to read and write it in place.
    pub fn open(&mut self, path: impl AsRef<Path>) -> Result<FileWriter<'_>> {
        self.open_file(Request::OpenFile { path: path.as_ref().into() })
    }

    /// Removes a name that is not a directory's.
    pub fn remove(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.channel()?.ask(Request::Remove { path: path.as_ref().into() }).map(drop)
    }

    /// Removes a file, or a directory and all beneath it, damaged or not.
    pub fn remove_all(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.channel()?.ask(Request::RemoveAll { path: path.as_ref().into() }).map(drop)
    }

    /// Gives a file or directory another name, replacing what has it, as `rename(2)` does.
    pub fn rename(&mut self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.channel()?.ask(Request::Rename { from: from.as_ref().into(), to: to.as_ref().into() }).map(drop)
    }

    /// Copies files and trees from the host, as `cp -a` would. Each file is replaced whole or not at all.
    ///
    /// A volume takes one raw image, which replaces all of it, and `destination` must be `/`.
    pub fn copy_in(
        &mut self,
        sources: &[PathBuf],
        destination: impl AsRef<Path>,
        copy: &mut Copier<'_>,
    ) -> Result<()> {
        let (vdev, hasher) = (self.engine.store.vdev.clone(), self.hasher.clone());
        if let Some(size) = self.volume_size()? {
            let image = Image::open(&vdev, sources)?;
            return copy::import_image(self.channel()?, size, image, destination.as_ref(), copy);
        }
        copy::import(self.channel()?, (&vdev, hasher), sources, destination.as_ref(), copy)
    }

    /// Stores all that a stream yields as one file, or as the image of a volume.
    pub fn copy_from_stream(
        &mut self,
        stream: &mut dyn Read,
        destination: impl AsRef<Path>,
        copy: &mut Copier<'_>,
    ) -> Result<()> {
        if let Some(size) = self.volume_size()? {
            return copy::import_image(
                self.channel()?,
                size,
                Image::Stream(stream),
                destination.as_ref(),
                copy,
            );
        }
        copy::import_stream(self.channel()?, stream, destination.as_ref(), copy)
    }

    /// Makes every change durable, and lets the next writer begin.
    pub fn commit(mut self) -> Result<()> {
        self.channel()?.ask(Request::Commit)?;
        let is_here = matches!(self.channel.get_mut().route, Route::Here(_));
        drop(self.channel);
        if is_here {
            scrub::recount_if_due(&self.engine);
        } else {
            self.engine.store.has_committed.store(true, Relaxed);
        }
        super::routing::publish(&self.engine.store)
    }
}
