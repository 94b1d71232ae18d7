//! A writer's session: the part of a [`Writer`](crate::Writer) that runs in the engine's process.
//!
//! A session holds nothing between two requests that anybody else waits for, but the write guard among
//! the dataset's writers. So a client that is stopped holds up no mount, snapshot or commit.

mod attributes;
mod draft;
mod import;
mod import_steps;
mod names;
mod request;
mod volume;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

pub(crate) use attributes::AttributeChange;
pub(crate) use import::{Fetch, WINDOW_BYTES};
pub(crate) use request::{
    Identity, Incoming, Reply, Report, Request, Step, Target, VolumeRequest, expect_reply,
};
pub(crate) use volume::{TRANSFER_BYTES, VolumeSession};

use self::draft::{Draft, NAME_BYTES};
use self::import::Import;
use self::names::{NameChange, create_orphan};
use crate::device::Buffer;
use crate::engine::{Access, Engine, Handle, Need, Unsealed};
use crate::format::Malformed;
use crate::format::ids::Ino;
use crate::format::inode::{Attributes, FileType, Inode, MAX_TARGET_BYTES};
use crate::fs::{ACCESS_ACL, DEFAULT_ACL, DirEntry, Follow, Fs, PROTECTIVE_FLAGS, Xattr, check_xattr};
use crate::txn::User;
use crate::{Error, Result};

/// Renames can nest directories deeper than any one path may be, but a forged tree must not make a removal endless.
const MAX_REMOVAL_DEPTH: usize = 1 << 16;

/// The most directory entries in one reply.
const ENTRIES_PER_REPLY: usize = 1024;

/// Makes the buffers of an import, given their number and size.
pub(crate) type MakeBuffers<'a> = &'a mut dyn FnMut(usize, usize) -> Result<Vec<Buffer>>;

pub(crate) struct Session {
    import: Option<Import>,
    draft: Option<Draft>,
    handle: Arc<Handle>,
    process: u32,
    threads: usize,
    has_write_guard: bool,
    is_volume: bool,
    /// The head's count of resets, and the pool's of group commits, when the session began.
    resets: u64,
    commits: u64,
}

fn check_target(target: &[u8]) -> Result<()> {
    if target.len() > MAX_TARGET_BYTES {
        Err(Error::Limit { what: "the link's target", limit: "4095 bytes" })
    } else if target.is_empty() || target.contains(&0) {
        Err(Error::InvalidPath { reason: "the link's target is empty, or holds a zero byte" })
    } else {
        Ok(())
    }
}

impl Session {
    /// Opens a dataset for the writer in `process`.
    pub(crate) fn open(
        engine: &Arc<Engine>,
        dataset: Unsealed,
        process: u32,
        threads: usize,
    ) -> Result<Self> {
        let handle = Arc::new(engine.open_dataset(dataset, Access::Write, User::Writer(process))?);
        handle.check_writable()?;
        // What a crash has left is dealt with first, whatever becomes of the writer's own changes.
        handle.recover()?;
        let (resets, commits) = (handle.head.resets(), handle.head.commits());
        let is_volume = handle.head.state()?.settings.volume.is_some();
        Ok(Self {
            import: None,
            draft: None,
            is_volume,
            handle,
            process,
            threads,
            has_write_guard: false,
            resets,
            commits,
        })
    }

    /// The buffer that the next batch of an import is to be put in.
    pub(crate) fn buffer(&mut self) -> Result<&mut [u8]> {
        Ok(self.import()?.buffer())
    }

    fn import(&mut self) -> Result<&mut Import> {
        self.import.as_mut().ok_or(Error::InvalidPath { reason: "no copy is under way" })
    }

    fn draft(&mut self) -> Result<&mut Draft> {
        match &mut self.draft {
            Some(draft) => Ok(draft),
            empty => Ok(empty.insert(Draft::new(&self.handle)?)),
        }
    }

    /// Looks something up in the draft, or else in the dataset.
    fn look<T>(&self, read: impl Fn(&Fs) -> Result<T>) -> Result<T> {
        match &self.draft {
            Some(draft) => read(&draft.fs),
            None => self.handle.read(|state| read(&state.files.fs)),
        }
    }

    /// Answers a request. `fetches` are reads that fill the current buffer of a batch.
    pub(crate) fn answer(
        &mut self,
        request: Request,
        fetches: Vec<Fetch>,
        make_buffers: MakeBuffers<'_>,
    ) -> Result<Reply> {
        self.handle.head.check()?;
        if self.handle.head.resets() != self.resets {
            return Err(Error::Aborted);
        }
        if self.is_volume && !request.applies_to_volumes() {
            return Err(Error::NO_FILES);
        }
        let done = |()| Reply::Done;
        let inode = |(ino, inode)| Reply::Inode(ino, inode);
        match request {
            Request::TakeWriteGuard => Ok(Reply::WriteGuard { holder: self.take_write_guard() }),
            Request::VolumeSize => Ok(Reply::VolumeSize(self.handle.head.state()?.settings.volume)),
            Request::Metadata { path } => self.draft()?.inode_at(path.as_ref(), Follow::No).map(inode),
            Request::CreateDirectory { path, attributes } => {
                self.check_vacant(path.as_ref())?;
                self.draft()?.create(path.as_ref(), FileType::Directory, attributes, &[]).map(inode)
            }
            Request::CreateFile { path, attributes } => {
                self.draft()?.create(path.as_ref(), FileType::File, attributes, &[]).map(inode)
            }
            Request::CreateSymlink { path, target, attributes } => {
                check_target(target.as_bytes()).and_then(|()| self.check_vacant(path.as_ref()))?;
                self.draft()?
                    .create(path.as_ref(), FileType::Symlink, attributes, target.as_bytes())
                    .map(inode)
            }
            Request::HardLink { original, path } => {
                let draft = self.draft()?;
                let ino = draft.fs.resolve(original.as_ref(), Follow::No)?.ino;
                let dirent = draft.fs.resolve_dirent(path.as_ref())?;
                draft.change_name(NameChange::HardLink { dirent, ino }).map(done)
            }
            Request::SetAttribute { path, change } => {
                self.draft()?.change_attribute(path.as_ref(), change).map(done)
            }
            Request::Entries { directory, from } => self.look(|fs| {
                let entries = fs.entries(directory, from).take(ENTRIES_PER_REPLY);
                let entries = entries.map(|entry| entry.map(|it| (it.index, it.name, it.value.file_type)));
                entries.collect::<Result<_>>().map(Reply::Entries)
            }),
            Request::ReadLink { path } => {
                self.look(|fs| fs.read_link(path.as_ref())).map(|it| Reply::Bytes(it.into()))
            }
            Request::XattrNames { path } => {
                self.look(|fs| fs.xattr_names_at(path.as_ref())).map(Reply::Names)
            }
            Request::Xattr { path, name } => {
                self.look(|fs| fs.xattr_at(path.as_ref(), &name)).map(Reply::Xattr)
            }
            Request::OpenFile { path } => {
                let (ino, file) = self.draft()?.inode_at(path.as_ref(), Follow::Yes)?;
                self.look(|fs| fs.regular_file(ino)).map(|_| Reply::Inode(ino, file))
            }
            Request::ReadRecord { ino, number } => self.draft()?.read_record(ino, number).map(Reply::Bytes),
            Request::WriteRecord { ino, number, bytes } => {
                self.draft()?.write_record(ino, number, &bytes).map(done)
            }
            Request::SetLength { ino, size } => self.draft()?.set_length(ino, size).map(done),
            Request::Remove { path } => match self.occupied(path.as_ref())? {
                (_, FileType::Directory) => Err(Error::IsADirectory),
                (dirent, _) => {
                    self.draft()?.change_name(NameChange::Unlink { dirent, is_forced: false }).map(done)
                }
            },
            Request::Rename { from, to } => {
                let (from, to) =
                    (self.occupied(from.as_ref())?.0, self.look(|fs| fs.resolve_dirent(to.as_ref()))?);
                self.draft()?.change_name(NameChange::Rename { from, to }).map(done)
            }
            Request::Resolve { path, follow } => {
                self.look(|fs| fs.resolve(path.as_ref(), follow)).map(|entry| Reply::Entry(Some(entry)))
            }
            Request::ResolveDirent { path } => {
                self.look(|fs| fs.resolve_dirent(path.as_ref())).map(Reply::DirEntry)
            }
            Request::Lookup { dirent, replacement } => self.look(|fs| {
                replacement
                    .map_or_else(
                        || fs.lookup(dirent.directory, &dirent.name),
                        |new| fs.occupant(&dirent, new),
                    )
                    .map(Reply::Entry)
            }),
            Request::RemoveAll { path } => self.remove_all(path.as_ref()).map(done),
            Request::BeginImport => {
                self.end_draft()?;
                let import = self.import.insert(Import::new(&self.handle, self.threads, make_buffers)?);
                Ok(Reply::Import { record_bytes: import.record_bytes, buffers: import.buffer_count })
            }
            Request::EnterDirectory { target, attributes, xattrs, no_clobber } => {
                self.enter_directory(&target, attributes, &xattrs, no_clobber)
            }
            Request::Batch { steps, lengths } => {
                self.import()?.submit(steps, lengths, fetches).map(Reply::Report)
            }
            Request::Drain => Ok(Reply::Report(self.import()?.drain())),
            Request::EndImport => {
                self.import = None;
                self.handle.head.tell_kernel();
                self.handle.drop_orphans().map(done)
            }
            Request::Commit => {
                self.import = None;
                self.end_draft()?;
                let closed = self.handle.close();
                self.handle.head.tell_kernel();
                closed.map(done)
            }
        }
    }

    /// Takes the dataset's write guard, or returns the process that has it.
    fn take_write_guard(&mut self) -> Option<u32> {
        let mut holder = self.handle.head.write_guard.lock();
        if holder.is_none() {
            (*holder, self.has_write_guard) = (Some(self.process), true);
        }
        holder.filter(|_| !self.has_write_guard)
    }

    fn drop_write_guard(&mut self) {
        if std::mem::take(&mut self.has_write_guard) {
            *self.handle.head.write_guard.lock() = None;
        }
    }

    /// Applies the draft, and lets the dataset's next writer begin.
    fn end_draft(&mut self) -> Result<()> {
        let applied = self.draft.take().map_or(Ok(()), Draft::apply);
        self.drop_write_guard();
        // The caller has been told that those changes were made, so the rest must not be committed without them.
        applied.inspect_err(|_| self.resets = u64::MAX)
    }

    fn check_vacant(&self, path: &Path) -> Result<()> {
        match self.look(|fs| fs.resolve(path, Follow::No)) {
            Ok(_) => Err(Error::Exists),
            Err(Error::NotFound) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// A name that exists, and the type of what it names.
    fn occupied(&self, path: &Path) -> Result<(DirEntry, FileType)> {
        self.look(|fs| {
            fs.resolve(path, Follow::No)?;
            let dirent = fs.resolve_dirent(path)?;
            let entry = fs.lookup(dirent.directory, &dirent.name)?.ok_or(Error::NotFound)?;
            Ok((dirent, entry.file_type))
        })
    }

    /// Removes a file, or a directory and all beneath it, damaged or not.
    fn remove_all(&mut self, path: &Path) -> Result<()> {
        // Each name on the way down, with the index of its next entry if it is a directory.
        let mut stack = vec![(self.occupied(path)?.0, 0)];
        self.end_draft()?;
        let handle = &self.handle;
        while let Some((dirent, from)) = stack.last_mut() {
            let below = handle.change(|state| {
                let fs = &state.files.fs;
                // Somebody else may have removed it meanwhile.
                let Some(entry) = fs.lookup(dirent.directory, &dirent.name)? else { return Ok(None) };
                let next = match entry.file_type {
                    // A directory whose own inode is lost cannot be emptied name by name.
                    FileType::Directory => fs.inode(entry.ino).and_then(|_| {
                        // An entry may have been added behind the one that was removed last.
                        let next =
                            fs.entries(entry.ino, *from).next().or_else(|| fs.entries(entry.ino, 0).next());
                        let Some(next) = next.transpose()? else { return Ok(None) };
                        // An entry that its name does not lead to would never be removed, and be listed for ever.
                        fs.lookup(entry.ino, &next.name)?.ok_or(Malformed("directory entry"))?;
                        Ok(Some(next))
                    }),
                    _ => Ok(None),
                };
                match next {
                    Ok(Some(next)) => {
                        return Ok(Some((DirEntry { directory: entry.ino, name: next.name }, next.index)));
                    }
                    Ok(None) => {}
                    // What it named is left without a name, and is swept up with the orphans.
                    Err(error) if error.is_damage() => state.met_damage = true,
                    Err(error) => return Err(error),
                }
                NameChange::Unlink { dirent: dirent.clone(), is_forced: true }
                    .apply(&handle.head, state)
                    .map(|()| None)
            })?;
            match below {
                Some((dirent, index)) => {
                    *from = index + 1;
                    if stack.len() > MAX_REMOVAL_DEPTH {
                        return Err(Error::Limit { what: "the tree's depth", limit: "65536 levels" });
                    }
                    stack.push((dirent, 0));
                }
                None => {
                    stack.pop();
                    handle.engine.remove_unused(&handle.head)?;
                }
            }
        }
        Ok(())
    }

    fn enter_directory(
        &self,
        target: &Target,
        attributes: Attributes,
        xattrs: &[Xattr],
        no_clobber: bool,
    ) -> Result<Reply> {
        xattrs.iter().try_for_each(check_xattr)?;
        let head = &self.handle.head;
        self.handle.change(|state| {
            let existing = match target {
                Target::Within(ino) => Some(*ino),
                Target::At(dirent) => {
                    state.files.fs.occupant(dirent, FileType::Directory)?.map(|entry| entry.ino)
                }
            };
            if let Some(ino) = existing
                && (no_clobber || state.files.fs.flags(ino)?.intersects(PROTECTIVE_FLAGS))
            {
                return Ok(Reply::Directory { ino, takes_attributes: false });
            }
            state.admit(Need::bytes(
                import_steps::xattr_bytes(xattrs) + if existing.is_none() { NAME_BYTES } else { 0 },
            ))?;
            let set_xattrs =
                |fs: &mut Fs, ino: Ino| xattrs.iter().try_for_each(|xattr| fs.set_xattr(ino, xattr));
            let ino = match (existing, target) {
                (None, Target::At(dirent)) => {
                    state.files.fs.named_inode(dirent.directory)?;
                    let new = Inode::new(FileType::Directory, attributes, state.settings.record_bytes);
                    let ino = create_orphan(head, state, new, |fs, ino, _| set_xattrs(fs, ino))?;
                    let linked = NameChange::Link { dirent: dirent.clone(), ino }.apply(head, state);
                    head.inodes.lock().release(ino, 1);
                    linked.map(|()| ino)?
                }
                (existing, _) => {
                    let ino = existing.ok_or(Error::NotFound)?;
                    state.files.fs.named_inode(ino)?;
                    // The mode that it is about to be given says nothing about the lists that it had before.
                    let drop_lists = |fs: &mut Fs| {
                        [ACCESS_ACL, DEFAULT_ACL].into_iter().try_for_each(|name| fs.remove_xattr(ino, name))
                    };
                    state.edit(|fs| drop_lists(fs).and_then(|()| set_xattrs(fs, ino))).map(|()| ino)?
                }
            };
            Ok(Reply::Directory { ino, takes_attributes: true })
        })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        (self.import, self.draft) = (None, None);
        self.drop_write_guard();
        // Once anything has been committed, half-made files may be in the pool, and only a commit removes them.
        if self.handle.head.commits() != self.commits && !std::thread::panicking() {
            let _ = self.handle.close();
        }
        self.handle.head.tell_kernel_soon();
    }
}
