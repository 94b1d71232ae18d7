//! Temporary directories that are checked for room, and removed however a benchmark ends.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use cenote_store::format_size;
use tempfile::TempDir;

const SHARED_MEMORY: &str = "/dev/shm";

pub struct Scratch(TempDir);

/// Puts the name of the file that an error is about in front of it.
pub fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        io::Error::new(error.kind(), format!("'{}': {}", path.display(), crate::failure::host(error)))
    }
}

fn free_bytes(directory: &Path) -> io::Result<u64> {
    let status = rustix::fs::statvfs(directory).map_err(io::Error::from).map_err(about(directory))?;
    Ok(status.f_bavail.saturating_mul(status.f_frsize))
}

/// The room that `bytes` of content take, with an allowance for metadata and a pool's reserve.
fn with_slack(bytes: u64) -> u64 {
    bytes.saturating_add(bytes / 8).saturating_add(64 << 20)
}

/// What the kernel can hand out without swapping. A tmpfs may promise more than that.
fn available_memory_bytes() -> Option<u64> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    line.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
}

/// A directory in memory, if `files` files of `bytes` in all fit there and leave as much again for caches.
pub fn in_memory(bytes: u64, files: u64) -> Option<&'static Path> {
    let (directory, needed) = (Path::new(SHARED_MEMORY), with_slack(bytes));
    let inodes = rustix::fs::statvfs(directory).ok()?;
    let fits = free_bytes(directory).ok()? >= needed
        && available_memory_bytes()? / 2 >= needed
        && (inodes.f_files == 0 || inodes.f_favail > files.saturating_add(files / 16));
    fits.then_some(directory)
}

impl Scratch {
    /// Makes a directory in `parent`, unless `bytes` would not fit there.
    pub fn new(parent: &Path, bytes: u64) -> io::Result<Self> {
        let (needed, free) = (with_slack(bytes), free_bytes(parent)?);
        if free < needed {
            return Err(io::Error::other(format!(
                "it needs {} in '{}', which has {} free; choose another directory or less data",
                format_size(needed),
                parent.display(),
                format_size(free)
            )));
        }
        let parent = parent.canonicalize().map_err(about(parent))?;
        tempfile::Builder::new().prefix("cenote-bench-").tempdir_in(&parent).map(Self).map_err(about(&parent))
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The directory that it was made in.
    pub fn parent(&self) -> &Path {
        self.0.path().parent().unwrap_or(self.0.path())
    }

    /// Writes out all that is dirty on its file system.
    pub fn sync(&self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(File::open(self.0.path())?)?)
    }
}

/// Removes a file or tree, if it is there.
pub fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => std::fs::remove_dir_all(path),
        Ok(_) => std::fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
