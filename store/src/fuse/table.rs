//! The kernel's list of mounts.

use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use procfs::process::MountInfo;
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

/// Undoes the kernel's octal escapes of spaces and the like, which `procfs` leaves in.
fn unescape(field: &Path) -> PathBuf {
    let (mut field, mut bytes) = (field.as_os_str().as_encoded_bytes(), Vec::new());
    while let Some((&byte, rest)) = field.split_first() {
        let digits = rest.get(..3).filter(|_| byte == b'\\').and_then(|digits| str::from_utf8(digits).ok());
        let escaped = digits.and_then(|digits| u8::from_str_radix(digits, 8).ok());
        bytes.push(escaped.unwrap_or(byte));
        field = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    std::ffi::OsString::from_vec(bytes).into()
}

/// Every mount in this process's namespace, oldest first.
fn mounts() -> Result<Vec<MountInfo>> {
    let table = std::fs::read("/proc/self/mountinfo").map_err(Error::host)?;
    // `procfs` parses only text, so the bytes of a path that may not be text get the kernel's escapes too.
    let as_text = |line: &[u8]| {
        let mut text = String::with_capacity(line.len());
        line.iter().for_each(|&byte| {
            if byte.is_ascii() { text.push(byte.into()) } else { text += &format!("\\{byte:o}") }
        });
        text
    };
    let parsed =
        table.split(|&byte| byte == b'\n').filter_map(|line| MountInfo::from_line(&as_text(line)).ok());
    Ok(parsed.map(|mount| MountInfo { mount_point: unescape(&mount.mount_point), ..mount }).collect())
}

impl MountPoint {
    /// Those of every pool that this process can see, oldest first.
    pub fn all() -> Result<Vec<Self>> {
        let own = mounts()?.into_iter().filter(|mount| mount.fs_type == "fuse.cenote" && mount.root == "/");
        let point = |mount: MountInfo| {
            let (major, minor) = mount.majmin.split_once(':')?;
            let device = rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?);
            let name = unescape(mount.mount_source?.as_ref()).into_os_string().into_string().ok()?;
            Some(Self { name, directory: mount.mount_point, device })
        };
        Ok(own.filter_map(point).collect())
    }

    /// The user and group that mounted it.
    pub(crate) fn owner(&self) -> Option<(Uid, Gid)> {
        let mount = mounts().ok()?.into_iter().rfind(|mount| mount.mount_point == self.directory)?;
        let id = |option| mount.super_options.get(option)?.as_ref()?.parse().ok();
        Some((Uid::from_raw(id("user_id")?), Gid::from_raw(id("group_id")?)))
    }

    /// The innermost directory beneath it that something else is mounted on.
    pub(super) fn mount_beneath(&self) -> Option<PathBuf> {
        let directories = mounts().ok()?.into_iter().map(|mount| mount.mount_point);
        directories.filter(|inner| inner.starts_with(&self.directory) && *inner != self.directory).max()
    }
}
