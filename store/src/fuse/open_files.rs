//! The files that are open for writing, and the kernel's cache of writes to them.
//!
//! With its write-back cache, the kernel tells a program that a write has succeeded before cenote has
//! seen it. So a mount lets it cache freely only while room is kept for all that it may hold. Otherwise:
//!
//! - A file that is opened bypasses the cache, and each write is admitted or refused as it is made.
//! - A file that is open already cannot be changed to that. But before a cached write the kernel fetches
//!   the file's mode if that is out of date, and fails the write if the request fails. The mount keeps the
//!   mode out of date, and answers each such request once it has the earlier writes, and room for another.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::Duration;

use fuser::{Errno, FileHandle, FopenFlags, INodeNo, Notifier};
use parking_lot::Mutex;

use super::convert::errno;
use super::written::Written;
use crate::Result;
use crate::engine::{Admission, Kernel, Need, Origin, Stale};
use crate::format::health::LossCause;
use crate::format::ids::Ino;
use crate::vfs::{Node, Stat, Vfs};

/// The least that must be free for a cached write of unknown length to be let through.
const MIN_WRITE_BYTES: u64 = 128 << 10;

/// Once this much of a file's growth has arrived from the kernel's cache, the kernel's count of its blocks is renewed at once.
const UNCOUNTED_BYTES: u64 = 128 << 10;

/// The most that the kernel is taken to cache of one mount's writes. Linux limits a FUSE mount to
/// 1% of its threshold for dirty pages. This is twice that, since the limit is not exact.
static CACHE_BYTES: LazyLock<u64> = LazyLock::new(|| {
    let pages = procfs::vmstat().ok().and_then(|figures| figures.get("nr_dirty_threshold").copied());
    (pages.map_or(0, |pages| pages.max(0) as u64) * procfs::page_size() / 50).max(16 << 20)
});

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Caching {
    /// Room is kept for the kernel's cache.
    Free,
    /// The kernel is passing on what it has cached.
    Stopping,
    /// Each cached write needs leave.
    #[default]
    Asking,
}

/// One handle that is open for writing.
#[derive(Clone, Copy)]
struct Writer {
    ino: Ino,
    /// The file's generation when it was opened. Writes to an earlier generation are dropped.
    generation: u64,
    is_cached: bool,
    /// Whether the file was append-only when it was opened.
    only_appends: bool,
}

/// A file that has such handles.
struct File {
    writers: u32,
    /// How many of those may only append.
    appenders: u32,
    /// Whether it has been made immutable since. Its attributes are then kept out of date, so that writes can be refused.
    is_immutable: bool,
    written: Written,
    /// The bytes that have arrived since the last write was given leave.
    burst_bytes: u64,
    /// The room that is kept for that write until it arrives.
    leave: Option<Admission>,
    /// Set while the kernel trusts its count of the file's blocks, to the bytes that have arrived since it was given that.
    uncounted_bytes: Option<u64>,
    /// Whether its cached appends have been fetched since the last tick.
    is_counted: bool,
}

#[derive(Default)]
struct State {
    caching: Caching,
    last_handle: u64,
    writers: HashMap<FileHandle, Writer>,
    cached_writers: usize,
    /// Set once the kernel is about to be cut off, and must cache no more writes.
    is_closing: bool,
    files: HashMap<Ino, File>,
    /// Why files have lost writes, and whether an `fsync` has said so.
    losses: HashMap<Ino, (Errno, bool)>,
}

pub(crate) struct OpenFiles {
    pub vfs: Arc<Vfs>,
    state: Mutex<State>,
    kernel: OnceLock<Notifier>,
    /// Whether the kernel keeps files that bypass its cache coherent, and lets them be mapped.
    pub(super) can_bypass: AtomicBool,
    has_lost: AtomicBool,
    this: Weak<Self>,
}

impl OpenFiles {
    pub(crate) fn new(vfs: Vfs) -> Arc<Self> {
        let (state, kernel, can_bypass, has_lost) = Default::default();
        Arc::new_cyclic(|this| Self {
            vfs: Arc::new(vfs),
            state,
            kernel,
            can_bypass,
            has_lost,
            this: this.clone(),
        })
    }

    pub(super) fn connect(self: &Arc<Self>, kernel: Notifier) {
        self.kernel.get_or_init(|| kernel);
        if self.vfs.handle.head.is_writable() {
            self.vfs.handle.head.set_kernel(Some(self.clone()));
        }
    }

    /// Whether any write that a program was told had succeeded has been lost.
    pub(crate) fn has_lost_writes(&self) -> bool {
        self.has_lost.load(SeqCst) || self.vfs.handle.head.resets() > 0
    }

    /// Runs work that waits for the kernel, which may wait for the threads that answer it.
    pub(super) fn aside(&self, work: impl FnOnce(&Self) + Send + 'static) {
        if let Some(this) = self.this.upgrade() {
            drop(std::thread::Builder::new().spawn(move || work(&this)));
        }
    }

    /// Makes the kernel write a file's cached pages, and drop them. It must not be called while a request is being answered.
    pub(crate) fn evict(&self, ino: Ino) -> bool {
        self.kernel.get().is_some_and(|kernel| kernel.inval_inode(INodeNo(ino.0), 0, 0).is_ok())
    }

    /// Makes the kernel fetch a file's attributes again, and ignore those that are on their way to it.
    pub(super) fn expire_attributes(&self, ino: Ino) {
        // The kernel refuses to forget what it has forgotten already.
        let _ = self.kernel.get().map(|kernel| kernel.inval_inode(INodeNo(ino.0), -1, 0));
    }

    /// Notes a handle that is open for writing, and says how the kernel is to treat it.
    pub(super) fn open(&self, ino: Ino, size: u64, only_appends: bool) -> (FileHandle, FopenFlags) {
        let generation = self.vfs.handle.head.inodes.lock().generation(ino);
        let mut state = self.state.lock();
        if state.caching == Caching::Asking
            && !state.is_closing
            && self.vfs.handle.start_caching(*CACHE_BYTES)
        {
            state.caching = Caching::Free;
        }
        // The cache would hide where in a file a write begins, and when it is made.
        let must_bypass = only_appends || self.vfs.handle.syncs_always();
        let is_cached = !must_bypass && (state.caching == Caching::Free || !self.can_bypass.load(SeqCst));
        state.last_handle += 1;
        state.cached_writers += usize::from(is_cached);
        let handle = FileHandle(state.last_handle);
        state.writers.insert(handle, Writer { ino, generation, is_cached, only_appends });
        let has_lost = state.losses.contains_key(&ino);
        let file = state.files.entry(ino).or_insert(File {
            writers: 0,
            appenders: 0,
            is_immutable: false,
            written: Written::new(size),
            burst_bytes: 0,
            leave: None,
            uncounted_bytes: Some(0),
            is_counted: false,
        });
        file.writers += 1;
        file.appenders += u32::from(only_appends);
        if has_lost {
            file.written = Written::new(size);
        }
        (
            handle,
            if is_cached {
                FopenFlags::FOPEN_KEEP_CACHE
            } else {
                FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_DIRECT_IO
            },
        )
    }

    pub(super) fn release(&self, handle: FileHandle) {
        let mut state = self.state.lock();
        let Some(Writer { ino, is_cached, only_appends, .. }) = state.writers.remove(&handle) else { return };
        state.cached_writers -= usize::from(is_cached);
        state.files.entry(ino).and_modify(|file| {
            file.writers -= 1;
            file.appenders -= u32::from(only_appends);
        });
        if state.files.get(&ino).is_some_and(|file| file.writers == 0) {
            state.files.remove(&ino);
        }
        if state.cached_writers == 0 && state.caching == Caching::Free {
            state.caching = Caching::Asking;
            self.vfs.handle.stop_caching();
        }
    }

    pub(super) fn is_open_for_writing(&self, node: Node) -> bool {
        node.is_live() && self.state.lock().files.contains_key(&node.ino())
    }

    /// The files that are open for writing, each with its path from the root if it has a name.
    pub(crate) fn all(&self) -> Vec<(Ino, Option<PathBuf>)> {
        let open: Vec<_> = self.state.lock().files.keys().copied().collect();
        open.into_iter()
            .map(|ino| (ino, self.vfs.handle.read(|state| state.files.fs.path_of(ino)).ok()))
            .collect()
    }

    /// Whether cached writes to a file need leave, so that the kernel must not trust its attributes.
    pub(super) fn is_asking(&self, node: Node) -> bool {
        let state = self.state.lock();
        let needs_leave = |file: &File| state.caching != Caching::Free || file.is_immutable;
        state.cached_writers > 0 && node.is_live() && state.files.get(&node.ino()).is_some_and(needs_leave)
    }

    pub(super) fn note_immutable(&self, ino: Ino, is_immutable: bool) {
        self.state.lock().files.entry(ino).and_modify(|file| file.is_immutable = is_immutable);
        self.expire_attributes(ino);
    }

    /// Notes that the kernel is about to be given a file's attributes, and to trust them.
    ///
    /// The kernel counts no blocks for the writes that it caches, and `tar` takes a file without any for
    /// one big hole. So a file that is open for writing has a block, and its count is renewed at each tick.
    pub(super) fn hand_out(&self, mut stat: Stat) -> Stat {
        let mut state = self.state.lock();
        if let Some(file) = state.files.get_mut(&stat.node.ino()).filter(|_| stat.node.is_live()) {
            file.uncounted_bytes = Some(0);
            stat.inode.allocated_bytes = stat.inode.allocated_bytes.max(1);
        }
        stat
    }

    /// Whether a `stat` should fetch the file's cached appends first. It says so once between two ticks.
    pub(super) fn needs_counting(&self, node: Node) -> bool {
        let mut state = self.state.lock();
        let is_cached = node.is_live() && state.cached_writers > 0;
        let file = state.files.get_mut(&node.ino()).filter(|_| is_cached);
        file.is_some_and(|file| !std::mem::replace(&mut file.is_counted, true))
    }

    /// A file's attributes, once the kernel has passed on what it has cached beyond the file's end.
    /// It must not be called while a request is being answered. The kernel does not keep the answer.
    pub(super) fn count_blocks(&self, node: Node) -> Result<Stat> {
        let end = self.vfs.stat(node)?.inode.size;
        let _ = self.kernel.get().map(|kernel| kernel.inval_inode(INodeNo(node.0), end as i64, 0));
        self.vfs.stat(node)
    }

    /// Has the kernel ask again for the block counts of the files that may have been written.
    pub(crate) fn tick(&self) {
        let mut state = self.state.lock();
        state.files.values_mut().for_each(|file| file.is_counted = false);
        let trusted =
            state.files.iter_mut().filter_map(|(ino, file)| file.uncounted_bytes.take().map(|_| *ino));
        let trusted: Vec<_> = trusted.collect();
        drop(state);
        trusted.into_iter().for_each(|ino| self.expire_attributes(ino));
        self.vfs.tick();
    }

    /// Has the kernel distrust attributes that it is about to be given, and that it would not ignore.
    pub(super) fn expire_attributes_soon(&self, ino: Ino) {
        self.aside(move |this| {
            for delay in [1, 10, 100] {
                std::thread::sleep(Duration::from_millis(delay));
                this.expire_attributes(ino);
            }
        });
    }

    /// The handle, unless its file has since lost writes or been replaced.
    fn current(&self, handle: FileHandle) -> Result<Option<Writer>, Errno> {
        let state = self.state.lock();
        match state.writers.get(&handle).copied() {
            Some(writer)
                if writer.generation != self.vfs.handle.head.inodes.lock().generation(writer.ino) =>
            {
                Err(state.losses.get(&writer.ino).map_or(Errno::ESTALE, |(errno, _)| *errno))
            }
            writer => Ok(writer),
        }
    }

    /// Fails if a handle's writes have been lost, or would be.
    pub(super) fn check(&self, handle: FileHandle) -> Result<(), Errno> {
        self.current(handle).map(drop)
    }

    /// Whether a request for attributes through this handle stands for a cached write that needs leave.
    pub(super) fn needs_leave(&self, handle: FileHandle) -> Result<bool, Errno> {
        match self.current(handle)?.filter(|writer| writer.is_cached) {
            Some(writer) if self.vfs.is_immutable(Node(writer.ino.0)) => Err(Errno::EPERM),
            writer => Ok(writer.is_some() && self.state.lock().caching != Caching::Free),
        }
    }

    /// Has every later write fail that the kernel would cache.
    pub(crate) fn refuse_cached_writes(&self) {
        self.state.lock().is_closing = true;
        self.stop_caching();
    }

    /// Decides on such a write, once the earlier ones have arrived. It must not be called while a request is being answered.
    pub(super) fn give_leave(&self, ino: Ino) -> Result<()> {
        self.evict(ino);
        let mut state = self.state.lock();
        if state.is_closing {
            return Err(rustix::io::Errno::NOTCONN.into());
        } else if state.caching == Caching::Asking && self.vfs.handle.start_caching(*CACHE_BYTES) {
            state.caching = Caching::Free;
            return Ok(());
        }
        // The next write is taken to be as long as the last.
        let burst_bytes = state.files.get_mut(&ino).map_or(0, |file| {
            file.leave = None;
            std::mem::take(&mut file.burst_bytes)
        });
        drop(state);
        self.vfs.check_writable()?;
        // The records at its two ends may have to be stored again whole.
        let edges = 2 * u64::from(self.vfs.stat(Node(ino.0))?.inode.record_bytes);
        let leave = self
            .vfs
            .handle
            .make_room(Need { quota_bytes: 1, ..Need::bytes(burst_bytes.max(MIN_WRITE_BYTES) + edges) })?;
        self.state.lock().files.entry(ino).and_modify(|file| file.leave = Some(leave));
        Ok(())
    }

    /// Takes a write from the kernel's cache. If it cannot be kept, the kernel is not told: it would
    /// turn the cause into `EIO`, and give it to one program. It is reported from here instead.
    pub(super) fn write_back(
        &self,
        ino: Ino,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), Errno> {
        match self.current(handle) {
            Err(Errno::ESTALE) => return Err(Errno::ESTALE),
            Err(_) => return Ok(()),
            Ok(_) => {}
        }
        let write = |origin| self.vfs.write(Node(ino.0), offset, bytes, origin, None);
        let mut state = self.state.lock();
        if let Some(file) = state.files.get_mut(&ino) {
            file.leave = None;
            // It can only be a store to a mapping of an append-only file, which the kernel has no way to refuse.
            if file.appenders == file.writers {
                self.aside(move |this| _ = this.evict(ino));
                return Err(Errno::EPERM);
            }
        }
        let is_free = state.caching == Caching::Free;
        drop(state);
        let written = match write(if is_free { Origin::Cache } else { Origin::CacheFlush }) {
            Err(error) if is_free && error.is_out_of_space() => {
                self.stop_caching();
                write(Origin::CacheFlush)
            }
            written => written,
        };
        match written {
            Err(error) if error.is_out_of_space() => self.lose(ino, errno(error)),
            Err(error) => {
                // The rest of the file is sound, so its handles go on working.
                if error.is_damage() {
                    self.has_lost.store(true, SeqCst);
                    self.vfs.handle.engine.note_loss(
                        self.vfs.handle.head.id,
                        Some(ino),
                        LossCause::DamagedRecord,
                    );
                }
                // The kernel must not go on showing what has been refused.
                if error.is_damage() || error.errno() == libc::EPERM {
                    self.aside(move |this| _ = this.evict(ino));
                }
                return Err(errno(error));
            }
            // Another thread may have lost a write meanwhile, and cut the file before this one landed.
            Ok(()) if self.current(handle).is_err() => self.cut_at_gap(ino),
            Ok(()) => self.note_written(ino, offset, bytes.len() as u64),
        }
        self.vfs.handle.sync_if_always().map_err(errno)
    }

    pub(super) fn note_written(&self, ino: Ino, offset: u64, length: u64) {
        let mut state = self.state.lock();
        let Some(file) = state.files.get_mut(&ino) else { return };
        let gained_bytes = file.written.add(offset..offset + length);
        file.burst_bytes += length;
        file.uncounted_bytes = file.uncounted_bytes.map(|bytes| bytes + gained_bytes);
        if file.uncounted_bytes.take_if(|bytes| *bytes >= UNCOUNTED_BYTES).is_some() {
            drop(state);
            self.expire_attributes(ino);
        }
    }

    /// Notes that a file has been given this size on purpose, or has been made durable at it.
    pub(super) fn note_size(&self, ino: Ino, size: u64) {
        self.state.lock().files.entry(ino).and_modify(|file| file.written = Written::new(size));
    }

    /// Lists a file as having lost a write, and makes the mount show only what is stored of it.
    fn lose(&self, ino: Ino, cause: Errno) {
        let (handle, head) = (&self.vfs.handle, &self.vfs.handle.head);
        self.has_lost.store(true, SeqCst);
        self.state.lock().losses.insert(ino, (cause, false));
        let names = handle.read(|state| state.files.fs.names_of(ino)).unwrap_or_default();
        head.inodes.lock().expire_contents(ino, names);
        self.cut_at_gap(ino);
        handle.engine.note_loss(head.id, Some(ino), LossCause::NoSpace);
        head.tell_kernel_soon();
    }

    fn cut_at_gap(&self, ino: Ino) {
        let state = self.state.lock();
        let prefix = state
            .files
            .get(&ino)
            .filter(|_| state.losses.contains_key(&ino))
            .and_then(|file| file.written.prefix());
        drop(state);
        if let Some(size) = prefix
            && self.vfs.cut_lost(ino, size).is_err()
            && let Ok(stat) = self.vfs.stat(Node(ino.0))
        {
            // There is no room to rewrite the last record, so that goes too.
            let _ = self.vfs.cut_lost(ino, size - size % u64::from(stat.inode.record_bytes));
        }
    }

    /// Fails for a handle that was open when writes were lost, and for a later one if no `fsync` has failed yet.
    pub(super) fn check_sync(&self, node: Node, handle: FileHandle) -> Result<(), Errno> {
        let own = self.check(handle);
        let mut state = self.state.lock();
        let loss = state.losses.get_mut(&node.ino()).filter(|_| node.is_live());
        loss.and_then(|(errno, is_reported)| (!std::mem::replace(is_reported, true)).then_some(*errno))
            .map_or(own, Err)
    }
}

impl Kernel for OpenFiles {
    fn invalidate(&self, Stale { attributes, contents, names }: Stale) {
        let Some(kernel) = self.kernel.get() else { return };
        // Names go first, so that nothing more is opened under a file's old generation.
        names.iter().for_each(|dirent| {
            drop(kernel.inval_entry(INodeNo(dirent.directory.0), OsStr::from_bytes(&dirent.name)))
        });
        contents.into_iter().for_each(|ino| _ = self.evict(ino));
        attributes.into_iter().for_each(|ino| self.expire_attributes(ino));
    }

    fn stop_caching(&self) {
        let mut state = self.state.lock();
        if state.caching != Caching::Free {
            return;
        }
        state.caching = Caching::Stopping;
        let open: Vec<_> = state.files.keys().copied().collect();
        drop(state);
        open.iter().for_each(|&ino| self.expire_attributes(ino));
        self.aside(move |this| {
            open.into_iter().for_each(|ino| _ = this.evict(ino));
            let mut state = this.state.lock();
            this.vfs.handle.stop_caching();
            state.caching = Caching::Asking;
        });
    }
}
