//! Opening the host's files, and what `/proc` and `/sys` say about its disks.
//!
//! Where those are not mounted, a device seems to have no other name and nothing beneath it.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, major, minor};

use crate::error::as_path;

/// Block devices and file systems that are stacked deeper than this are not followed.
const MAX_DEPTH: usize = 8;

/// Opens a file without waiting for a FIFO that was given by mistake. It does wait
/// for the holder of a lease to give that up, which the kernel enforces within a minute.
pub(super) fn open_with(options: &mut OpenOptions, path: &Path) -> io::Result<File> {
    match options.read(true).custom_flags(libc::O_NONBLOCK).open(path) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => options.custom_flags(0).open(path),
        opened => opened,
    }
}

/// Opens a file for writing where that is allowed, and otherwise for reading.
pub(super) fn open(path: &Path) -> io::Result<File> {
    match open_with(File::options().write(true), path) {
        Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => {
            open_with(&mut File::options(), path)
        }
        opened => opened,
    }
}

pub(super) fn is_open_for_writing(file: &File) -> io::Result<bool> {
    Ok(rustix::fs::fcntl_getfl(file)? & OFlags::ACCMODE == OFlags::RDWR)
}

/// The device and inode numbers of a file.
pub(super) fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// The path under which this process sees an open descriptor.
pub(crate) fn descriptor_path(descriptor: impl AsFd) -> PathBuf {
    match descriptor.as_fd().as_raw_fd() {
        libc::AT_FDCWD => ".".into(),
        number => format!("/proc/self/fd/{number}").into(),
    }
}

/// Where an open file is now.
pub(super) fn present_path(file: &File) -> Option<PathBuf> {
    fs::read_link(descriptor_path(file)).ok()
}

/// Opens `file` once more, with `open`. Without `/proc` it must still be at `path`.
pub(super) fn reopen(file: &File, path: &Path, open: impl Fn(&Path) -> io::Result<File>) -> io::Result<File> {
    let again = match open(&descriptor_path(file)) {
        Err(error) if error.kind() == ErrorKind::NotFound => open(path)?,
        again => again?,
    };
    let is_same = identity(&again.metadata()?) == identity(&file.metadata()?);
    is_same.then_some(again).ok_or_else(|| io::Error::other("another file has taken its place"))
}

/// A block device's directory in `/sys`.
struct Sysfs(PathBuf);

impl Sysfs {
    fn of(device: u64) -> Self {
        Self(format!("/sys/dev/block/{}:{}", major(device), minor(device)).into())
    }

    fn read(&self, attribute: &str) -> Option<PathBuf> {
        let bytes = fs::read(self.0.join(attribute)).ok()?;
        Some(as_path(bytes.strip_suffix(b"\n")?).into())
    }

    fn is_zero(&self, attribute: &str) -> bool {
        self.read(attribute).is_some_and(|value| value.as_os_str() == "0")
    }

    fn entries(&self, directory: &str) -> impl Iterator<Item = Self> + use<> {
        fs::read_dir(self.0.join(directory)).into_iter().flatten().flatten().map(|entry| Self(entry.path()))
    }

    /// The node that the kernel gives the device.
    fn node(&self) -> Option<PathBuf> {
        let uevent = fs::read_to_string(self.0.join("uevent")).ok()?;
        Some(Path::new("/dev").join(uevent.lines().find_map(|line| line.strip_prefix("DEVNAME="))?))
    }

    /// The backing file of a loop device that starts where that file does.
    fn same_file(&self) -> Option<PathBuf> {
        self.read("loop/backing_file").filter(|_| self.is_zero("loop/offset"))
    }

    /// The backing files of the loop devices that this one is, is a partition of, or is built on.
    fn backing_files(&self, depth: usize) -> Vec<PathBuf> {
        let own = self.read("loop/backing_file").or_else(|| self.read("../loop/backing_file"));
        let lower = self.entries("slaves").filter(|_| depth < MAX_DEPTH);
        own.into_iter().chain(lower.flat_map(|lower| lower.backing_files(depth + 1))).collect()
    }
}

fn block_number(metadata: &Metadata) -> Option<u64> {
    metadata.file_type().is_block_device().then(|| metadata.rdev())
}

/// Opens the other files that reach the same bytes as `file`, outermost first: the node that the
/// kernel gives a block device, and the backing file of a loop device.
pub(super) fn open_aliases(file: &File) -> io::Result<Vec<File>> {
    let (mut aliases, mut last) = (Vec::new(), file.metadata()?);
    let open_described = |path: PathBuf| open(&path).and_then(|file| Ok((file.metadata()?, file))).ok();
    for _ in 0..MAX_DEPTH {
        let Some(number) = block_number(&last) else { break };
        let device = Sysfs::of(number);
        let is_other_node =
            |it: &Metadata| block_number(it) == Some(number) && identity(it) != identity(&last);
        let node = device.node().filter(|node| node.metadata().is_ok_and(|it| is_other_node(&it)));
        aliases.extend(node.and_then(|node| open(&node).ok()));
        let Some((metadata, backing)) = device.same_file().and_then(open_described) else { break };
        aliases.push(backing);
        last = metadata;
    }
    Ok(aliases)
}

/// Another writable loop device that shows the same bytes as `file`, and caches them separately.
///
/// Paths are compared as the kernel spells them. Following them could hang on an unrelated file system.
pub(super) fn rival_loop(file: &File) -> Option<PathBuf> {
    let own = block_number(&file.metadata().ok()?).map(Sysfs::of);
    let backing = own.as_ref().and_then(Sysfs::same_file).or_else(|| present_path(file))?;
    let own_node = own.and_then(|own| own.node());
    let devices = Sysfs("/sys".into()).entries("block");
    let rivals = devices.filter(|it| it.same_file().as_ref() == Some(&backing) && it.is_zero("ro"));
    rivals.filter_map(|rival| rival.node()).find(|node| Some(node) != own_node.as_ref())
}

/// Whether the kernel has a block device mounted, or has built another device on it.
pub(super) fn is_used_by_kernel(device: u64) -> bool {
    let number = format!("{}:{}", major(device), minor(device));
    let table = fs::read("/proc/thread-self/mountinfo").unwrap_or_default();
    String::from_utf8_lossy(&table).lines().any(|line| line.split(' ').nth(2) == Some(&number))
        || Sysfs::of(device).entries("holders").next().is_some()
}

/// Whether a file or block device is stored, through any loop devices, in one of the `file_systems`.
pub(crate) fn is_stored_in(metadata: &Metadata, file_systems: &[u64]) -> bool {
    let mut level = vec![metadata.clone()];
    for _ in 0..MAX_DEPTH {
        let devices: Vec<u64> = level.iter().map(|it| block_number(it).unwrap_or(it.dev())).collect();
        if devices.iter().any(|device| file_systems.contains(device)) {
            return true;
        }
        let files = devices.into_iter().flat_map(|device| Sysfs::of(device).backing_files(0));
        level = files.flat_map(fs::metadata).collect();
    }
    false
}
