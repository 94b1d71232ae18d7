//! The kernel's list of mounts.

use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::mount::MountFlags;
use rustix::process::{Gid, Uid};

use crate::{Error, Result};

/// A directory that a dataset or snapshot is mounted on. Its server may have died.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MountPoint {
    /// The name that it was mounted under.
    pub name: String,
    /// Where it is.
    pub directory: PathBuf,
    /// The `st_dev` of its files.
    pub device: u64,
}

/// Undoes the kernel's octal escapes of spaces and the like.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    while let Some((&byte, rest)) = field.split_first() {
        let digits = rest.get(..3).filter(|_| byte == b'\\').and_then(|digits| str::from_utf8(digits).ok());
        let escaped = digits.and_then(|digits| u8::from_str_radix(digits, 8).ok());
        bytes.push(escaped.unwrap_or(byte));
        field = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    std::ffi::OsString::from_vec(bytes).into()
}

/// The fields of a line of `mountinfo`. The `procfs` crate would refuse paths that are not text,
/// and take most of the time of a `mount` beside a thousand others.
struct Line<'a> {
    device: &'a [u8],
    root: &'a [u8],
    directory: &'a [u8],
    /// The options of this one mount of the file system.
    flags: &'a [u8],
    file_system: &'a [u8],
    source: &'a [u8],
    options: &'a [u8],
}

impl<'a> Line<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ');
        let (device, root, directory) = (fields.nth(2)?, fields.next()?, fields.next()?);
        let flags = fields.next()?;
        let (options, source, file_system) = (fields.next_back()?, fields.next_back()?, fields.next_back()?);
        Some(Self { device, root, directory, flags, file_system, source, options })
    }
}

/// What `pick` makes of each mount in this thread's namespace, oldest first.
fn mounts<T>(pick: impl Fn(Line<'_>) -> Option<T>) -> Result<Vec<T>> {
    let table = std::fs::read("/proc/thread-self/mountinfo").map_err(Error::host)?;
    Ok(table.split(|&byte| byte == b'\n').filter_map(Line::parse).filter_map(pick).collect())
}

impl MountPoint {
    /// Those of every pool that this process can see, oldest first.
    pub fn all() -> Result<Vec<Self>> {
        mounts(|line| {
            (line.file_system == b"fuse.cenote" && line.root == b"/").then_some(())?;
            let (major, minor) = str::from_utf8(line.device).ok()?.split_once(':')?;
            let device = rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?);
            let name = unescape(line.source).into_os_string().into_string().ok()?;
            Some(Self { name, directory: unescape(line.directory), device })
        })
    }

    /// Whether a dataset or snapshot is mounted on a canonical directory.
    pub(crate) fn is_on(directory: &Path) -> Result<bool> {
        // The whole list is slow to read beside many mounts, and since Linux 5.8 `statx` can rule a directory out.
        let is_plain = rustix::fs::statx(CWD, directory, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())
            .is_ok_and(|status| {
                (status.stx_attributes_mask - status.stx_attributes).contains(StatxAttributes::MOUNT_ROOT)
            });
        Ok(!is_plain && Self::all()?.iter().any(|point| point.directory == directory))
    }

    /// The options that its file system was made with.
    pub(super) fn fixed_options(&self) -> Option<String> {
        let own = |line: Line<'_>| {
            str::from_utf8(line.options)
                .ok()
                .filter(|_| unescape(line.directory) == self.directory)
                .map(Into::into)
        };
        mounts(own).ok()?.pop()
    }

    /// A mount that a canonical directory lies inside, and that other users may not enter.
    pub(super) fn closed_around(directory: &Path) -> Option<Self> {
        let mut all = Self::all().ok()?.into_iter();
        all.find(|point| directory.starts_with(&point.directory) && !point.has_option("allow_other"))
    }

    /// Whether the kernel lists an option for it, such as `ro` or `allow_other`.
    #[doc(hidden)]
    pub fn has_option(&self, option: &str) -> bool {
        let has_it = |line: Line<'_>| {
            let mut all =
                [line.flags, line.options].into_iter().flat_map(|list| list.split(|&byte| byte == b','));
            (unescape(line.directory) == self.directory).then(|| all.any(|it| it == option.as_bytes()))
        };
        mounts(has_it).is_ok_and(|found| found.last() == Some(&true))
    }

    /// The user and group that mounted it.
    pub(crate) fn owner(&self) -> Option<(Uid, Gid)> {
        let options = self.fixed_options()?;
        let id = |key| options.split(',').find_map(|option| option.strip_prefix(key)?.parse().ok());
        Some((Uid::from_raw(id("user_id=")?), Gid::from_raw(id("group_id=")?)))
    }

    /// The flags that it has now.
    pub(super) fn flags(&self) -> Result<MountFlags> {
        let flag = |word: &[u8]| match word {
            b"ro" => MountFlags::RDONLY,
            b"noexec" => MountFlags::NOEXEC,
            b"nosuid" => MountFlags::NOSUID,
            b"nodev" => MountFlags::NODEV,
            b"noatime" => MountFlags::NOATIME | MountFlags::RELATIME,
            b"relatime" => MountFlags::RELATIME,
            _ => MountFlags::empty(),
        };
        let own = |line: Line<'_>| {
            (unescape(line.directory) == self.directory)
                .then(|| line.flags.split(|&byte| byte == b',').map(flag).collect())
        };
        let flags: MountFlags = mounts(own)?.pop().ok_or(Error::NotFound)?;
        Ok(if flags.contains(MountFlags::RELATIME) { flags } else { flags | MountFlags::STRICTATIME })
    }

    /// The innermost directory beneath it that something else is mounted on.
    pub(crate) fn mount_beneath(&self) -> Option<PathBuf> {
        let directories = mounts(|line| Some(unescape(line.directory))).ok()?.into_iter();
        directories.filter(|inner| inner.starts_with(&self.directory) && *inner != self.directory).max()
    }
}
