//! Space that the host has set aside for a pool file, and that others cannot fill.
//!
//! The ballast is an unnamed file beside the pool file, so it goes when its process does. The pool
//! file cannot be preallocated instead, because nobody knows yet where the next writes will land.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::fs::FallocateFlags;

use super::host;

/// A failed write first gets this much of the ballast. Other programs can take whatever it leaves over.
const FIRST_PIECE_BYTES: u64 = 256 << 10;

#[derive(Default)]
enum Holder {
    #[default]
    Unopened,
    Open(File),
    /// The directory or its file system does not allow a ballast.
    Impossible,
}

#[derive(Default)]
pub(super) struct Ballast {
    holder: Mutex<Holder>,
    /// This changes only while `holder` is locked.
    bytes: AtomicU64,
}

fn is_out_of_room(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// The free bytes of a file's file system. Some, such as an unbounded tmpfs, report no size at all.
pub(super) fn free_bytes(file: &File) -> Option<u64> {
    let host = rustix::fs::fstatvfs(file).ok().filter(|host| host.f_blocks > 0)?;
    Some(host.f_bavail.saturating_mul(host.f_frsize))
}

/// Makes an unnamed file in the directory and the file system of `member`, which was opened at `path`.
fn open_beside(member: &File, path: &Path) -> io::Result<File> {
    let path = host::present_path(member).map_or_else(|| path.canonicalize(), Ok)?;
    let directory = path.parent().ok_or(ErrorKind::NotFound)?;
    let file = File::options().write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(directory)?;
    let is_beside = file.metadata()?.dev() == member.metadata()?.dev();
    is_beside.then_some(file).ok_or(ErrorKind::CrossesDevices.into())
}

impl Ballast {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Grows or shrinks to `bytes`. Returns false, and stays as it is, if the host has no room.
    /// Where a ballast is impossible, it says whether the host has that room now for each of `sharers`.
    pub(super) fn set(&self, member: &File, path: &Path, bytes: u64, sharers: u64) -> bool {
        if self.bytes() == bytes {
            return true;
        }
        let mut holder = self.holder.lock();
        let has_room = |wanted: u64| free_bytes(member).is_none_or(|free| free >= wanted);
        if bytes <= self.bytes() {
            self.shrink(&holder, bytes);
            return true;
        }
        // An allocation that is bound to fail would fill the host's disk for a moment.
        if !has_room(bytes - self.bytes()) {
            return false;
        }
        match self.grow(&mut holder, member, path, bytes) {
            Ok(()) => true,
            Err(error) if is_out_of_room(&error) => false,
            Err(_) => {
                if self.bytes() == 0 {
                    *holder = Holder::Impossible;
                }
                has_room((bytes - self.bytes()).saturating_mul(sharers))
            }
        }
    }

    fn grow(&self, holder: &mut Holder, member: &File, path: &Path, bytes: u64) -> io::Result<()> {
        if let Holder::Unopened = holder {
            *holder = Holder::Open(open_beside(member, path)?);
        }
        let (Holder::Open(file), old) = (&*holder, self.bytes()) else {
            return Err(ErrorKind::Unsupported.into());
        };
        let allocate = || rustix::fs::fallocate(file, FallocateFlags::empty(), old, bytes - old);
        // An allocation that fails may have got part of the way.
        rustix::io::retry_on_intr(allocate).inspect_err(|_| drop(file.set_len(old)))?;
        self.bytes.store(bytes, Relaxed);
        Ok(())
    }

    fn shrink(&self, holder: &Holder, bytes: u64) {
        if matches!(holder, Holder::Open(file) if file.set_len(bytes).is_ok()) {
            self.bytes.store(bytes, Relaxed);
        }
    }

    /// Runs `change` again, giving up more ballast each time, for as long as the host has no room for it.
    pub(super) fn spend_on<T>(&self, change: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let mut piece = FIRST_PIECE_BYTES;
        loop {
            let before = self.bytes();
            let outcome = change();
            if !outcome.as_ref().is_err_and(is_out_of_room) {
                return outcome;
            }
            let holder = self.holder.lock();
            // If another thread has just given some up, that may be enough.
            if self.bytes() >= before {
                let held = self.bytes();
                self.shrink(&holder, held.saturating_sub(piece));
                if self.bytes() == held {
                    return outcome;
                }
                piece = piece.saturating_mul(2);
            }
        }
    }
}
