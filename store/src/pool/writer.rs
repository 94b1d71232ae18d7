//! Changing the files of a dataset.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Pool;
use super::channel::Channel;
use super::file::FileWriter;
use super::reader::Metadata;
use crate::copy::{self, Copier, Destination, Image};
use crate::crypto::NameHasher;
use crate::engine::Engine;
use crate::format::ids::Ino;
use crate::format::inode::{Attributes, Inode};
use crate::format::volume::VolumeSize;
use crate::session::{Reply, Request, Session, expect_reply};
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
                .map(|session| Channel::Here(session.into()))
        };
        let mut channel = self.here_or_there(here, |mut client| {
            client.ask(&server::Request::Write {
                dataset: (&dataset).into(),
                process,
                threads: self.threads,
            })?;
            Ok(Channel::There { client, buffers: Vec::new(), current: 0 })
        })?;
        let mut since = Some(Instant::now());
        while let Some(holder) =
            expect_reply!(channel.ask(Request::TakeWriteGuard)?, Reply::WriteGuard { holder } => holder)?
        {
            if since.take_if(|since| since.elapsed() >= LONG_WAIT).is_some() {
                self.store.tell_of_wait(&format!("process {holder}, which is changing '{name}'"));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(Writer {
            channel: Mutex::new(channel),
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

    fn volume_size(&mut self) -> Result<Option<VolumeSize>> {
        expect_reply!(self.channel()?.ask(Request::VolumeSize)?, Reply::VolumeSize(size) => size)
    }

    fn open_file(&mut self, request: Request) -> Result<FileWriter<'_>> {
        let (ino, inode) = self.ask_for_inode(request)?;
        Ok(FileWriter::new(self.channel.get_mut(), &mut self.is_broken, ino, inode))
    }

    /// The attributes of a file. A symlink at the end of the path is not followed.
    pub fn metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        let reply = self.channel.lock().ask(Request::Metadata { path: path.as_ref().into() })?;
        expect_reply!(reply, Reply::Inode(ino, inode) => Metadata::of(ino, &inode))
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
        match self.channel.into_inner() {
            Channel::Here(session) => {
                drop(session);
                scrub::recount_if_due(&self.engine);
            }
            Channel::There { .. } => self.engine.store.has_committed.store(true, Relaxed),
        }
        super::routing::publish(&self.engine.store)
    }
}
