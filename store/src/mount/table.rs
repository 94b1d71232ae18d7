//! The kernel's list of mounts.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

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

/// Undoes the octal escapes of spaces and the like.
fn unescape(mut field: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let Some((&byte, rest)) = field.split_first() {
        let digits = rest.get(..3).filter(|_| byte == b'\\').and_then(|digits| str::from_utf8(digits).ok());
        let escaped = digits.and_then(|digits| u8::from_str_radix(digits, 8).ok());
        bytes.push(escaped.unwrap_or(byte));
        field = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    bytes
}

impl MountPoint {
    /// Those of every pool that this process can see, oldest first.
    pub fn all() -> Result<Vec<Self>> {
        let table = std::fs::read("/proc/self/mountinfo").map_err(Error::host)?;
        Ok(table.split(|&byte| byte == b'\n').filter_map(Self::parse).collect())
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let [_, _, device, b"/", directory, .., b"-", b"fuse.cenote", name, _] = fields[..] else {
            return None;
        };
        let (major, minor) = str::from_utf8(device).ok()?.split_once(':')?;
        Some(Self {
            name: String::from_utf8(unescape(name)).ok()?,
            directory: std::ffi::OsString::from_vec(unescape(directory)).into(),
            device: rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_mounts_of_ours_are_listed() {
        let parse = |line: &str| MountPoint::parse(line.as_bytes());
        let ours = parse(r"51 22 0:45 / /my\040mnt\134 rw shared:3 - fuse.cenote tank/a\040b rw,user_id=0");
        assert_eq!(
            ours,
            Some(MountPoint { name: "tank/a b".into(), directory: r"/my mnt\".into(), device: 45 })
        );
        assert_eq!(parse("52 22 0:45 /sub /bound rw - fuse.cenote tank rw"), None);
        assert_eq!(parse("53 22 0:46 / /other rw - fuse.sshfs host: rw"), None);
    }
}
