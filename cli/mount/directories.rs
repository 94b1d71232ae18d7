//! Making, checking and removing the directories of automatic mounts.
//!
//! Each directory that is made here gets an extended attribute, so that it can be told from one that the user has made.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use cenote_store::MountPoint;
use rustix::fs::XattrFlags;

use crate::failure::{About, Failure, Result};

const MARK: &str = "user.cenote.mountpoint";
const FUSE_MAGIC: u32 = 0x6573_5546;

fn is_marked(directory: &Path) -> bool {
    rustix::fs::lgetxattr(directory, MARK, &mut [0u8; 0][..]).is_ok()
}

/// The path by which the kernel would list a mount on `directory`, which need not exist. It enters no cenote mount, as
/// that may be dead or stopped.
pub fn resolve(directory: &Path, points: &[MountPoint]) -> PathBuf {
    let (mut resolved, mut parts) = (PathBuf::new(), directory.components());
    for part in parts.by_ref() {
        resolved.push(part);
        if points.iter().any(|point| point.directory == resolved) {
            break;
        } else if resolved.is_symlink() {
            resolved = resolved.canonicalize().unwrap_or(resolved);
        }
    }
    resolved.extend(parts);
    resolved
}

/// Removes the empty directories that earlier mounts have left inside one.
pub fn tidy(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let inner = entry.path();
        if entry.file_type().is_ok_and(|it| it.is_dir()) && is_marked(&inner) {
            tidy(&inner);
            let _ = fs::remove_dir(inner);
        }
    }
}

/// Whether a directory holds nothing but `mounts`, and directories that were made here and hold no more.
fn is_vacant(directory: &Path, mounts: &[&Path]) -> io::Result<bool> {
    for entry in fs::read_dir(directory)? {
        let (entry, is_mount) =
            (entry?, |path: &Path| path.canonicalize().is_ok_and(|it| mounts.contains(&&*it)));
        let inner = entry.path();
        if !entry.file_type()?.is_dir()
            || !(is_mount(&inner) || (is_marked(&inner) && is_vacant(&inner, mounts)?))
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Refuses a directory in which a mount would hide anything but `mounts`. One that is missing passes.
pub fn check_empty(directory: &Path, mounts: &[&Path]) -> Result {
    match is_vacant(directory, mounts) {
        Ok(false) => Err(Failure::other("directory is not empty")
            .with_hint("a mount would hide what is in it; move that away, or choose another mountpoint")),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
    .about("mount", directory.display())
}

/// Makes a directory and its missing parents.
pub fn make(directory: &Path) -> Result {
    let failed = |cause: &dyn std::fmt::Display| {
        Failure::other(format_args!("failed to create mountpoint: {cause}"))
            .about("mount", directory.display())
    };
    let mut path = PathBuf::new();
    for part in directory.components() {
        let is_in_mount = || rustix::fs::statfs(&path).is_ok_and(|it| it.f_type as u32 == FUSE_MAGIC);
        // Whoever may write to a dataset could otherwise send the mounts of its children anywhere.
        if path.join(part).is_symlink() && is_in_mount() {
            return Err(failed(&format_args!("'{}' is a symbolic link", path.join(part).display())));
        }
        path.push(part);
        if !path.exists() {
            match DirBuilder::new().mode(0o755).create(&path) {
                // Without the mark, the directory only stays behind.
                Ok(()) => drop(rustix::fs::lsetxattr(&path, MARK, &[], XattrFlags::empty())),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(failed(&crate::failure::host(error))),
            }
        }
    }
    Ok(())
}

/// Removes a directory, and then its parents, while they are empty and were made here.
pub fn remove(directory: &Path) {
    for path in directory.ancestors() {
        if !is_marked(path) || fs::remove_dir(path).is_err() {
            return;
        }
    }
}
