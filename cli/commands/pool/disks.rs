//! `--as-disks`: treating the files that a pool is given as disks, which exist and have a size.
//!
//! A member's file is only as long as its contents. So the length that it had when it was given lives on as the
//! pool's `filesize`, and the file gets that length back when it leaves.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use cenote_store::{Layout, Pool, format_size};
use clap::Args;

use crate::failure::{About, Failure, Result};
use crate::registry;

/// Where devices are looked for. The names that last come first, since a device is recorded as it is first found.
const DIRECTORIES: [&str; 9] = [
    "/dev/disk/by-vdev",
    "/dev/mapper",
    "/dev/disk/by-partlabel",
    "/dev/disk/by-partuuid",
    "/dev/disk/by-label",
    "/dev/disk/by-uuid",
    "/dev/disk/by-id",
    "/dev/disk/by-path",
    "/dev",
];

/// Those of the directories of devices that exist. `ZPOOL_IMPORT_PATH` lists others to use instead.
pub fn directories() -> Vec<PathBuf> {
    let mut directories = match std::env::var_os("ZPOOL_IMPORT_PATH") {
        Some(list) => std::env::split_paths(&list).collect(),
        None => DIRECTORIES.map(PathBuf::from).to_vec(),
    };
    directories.retain(|directory| directory.is_dir());
    directories
}

/// Whether the last part of a path is enough to name it.
pub fn is_device_name(path: &Path) -> bool {
    DIRECTORIES.iter().any(|directory| path.parent() == Some(directory.as_ref()))
}

pub fn is_block_device(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| it.file_type().is_block_device())
}

fn is_bare(word: &Path) -> bool {
    word.parent() == Some("".as_ref())
}

/// The member that an operand names. A device's bare name stands for its path, even while the device is missing.
pub fn member_named(pool: &Pool, word: &Path) -> PathBuf {
    let paths = pool.members().into_iter().flat_map(|it| it.members).map(|member| member.path);
    let is_named = |path: &PathBuf| {
        is_device_name(path)
            && (path.ends_with(word) || registry::is_same(path, &Path::new("/dev").join(word)))
    };
    paths.filter(|_| is_bare(word)).find(is_named).unwrap_or(word.into())
}

/// The size of a file as a disk. That of a member is the `filesize` of its pool.
fn size_of(file: &Path) -> Option<u64> {
    let length = file.metadata().ok().filter(|it| it.is_file() && it.len() > 0)?.len();
    match Pool::identify(file) {
        Ok(_) => Pool::open_read_only(&Pool::locate(&[file])).ok()?.status().ok()?.cap,
        Err(_) => Some(length),
    }
}

/// Refuses a member of an imported pool, other than the pool `own`.
fn check_unused(file: &Path, own: Option<&str>) -> Result {
    let Ok(label) = Pool::identify(file) else { return Ok(()) };
    if Some(label.name.as_str()) != own
        && registry::find(&label.name)?.iter().any(|it| registry::is_same(it, file))
    {
        let cause = format_args!("'{}' is part of active pool '{}'", file.display(), label.name);
        return Err(Failure::other(cause).with_hint("export or destroy that pool first"));
    }
    Ok(())
}

#[derive(Args, Clone, Copy)]
pub struct AsDisks {
    /// Treat files as disks: a new member must exist, and its length is its size; one that leaves is emptied to that length
    #[arg(long)]
    pub as_disks: bool,
}

impl AsDisks {
    /// The path of a new member of the pool `own`, or of a new pool.
    pub fn find(self, word: &Path, own: Option<&str>) -> Result<PathBuf> {
        if !self.as_disks {
            return Ok(word.into());
        }
        let path = if is_bare(word) {
            let missing = || {
                Failure::other("no such device in /dev")
                    .about("open", word.display())
                    .with_hint("give a device's name, or a path such as ./FILE")
            };
            let mut paths = directories().into_iter().map(|directory| directory.join(word));
            paths.find(|path| path.exists()).ok_or_else(missing)?
        } else {
            word.metadata().about("resolve path", word.display())?;
            word.into()
        };
        check_unused(&path, own).map(|()| path)
    }

    pub fn find_all(self, groups: &mut [(Layout, Vec<PathBuf>)], own: Option<&str>) -> Result {
        for word in groups.iter_mut().flat_map(|(_, words)| words) {
            *word = self.find(word, own)?;
        }
        Ok(())
    }

    /// The `filesize` of a new pool over these files.
    pub fn filesize(self, files: &[PathBuf]) -> Option<u64> {
        files.iter().filter(|_| self.as_disks).filter_map(|file| size_of(file)).min()
    }

    /// A warning for each file that will not hold what its length suggests, in a pool with this `filesize`.
    pub fn misfits(self, files: &[PathBuf], filesize: Option<u64>) -> Vec<String> {
        let is_misfit = |file: &&PathBuf| match size_of(file) {
            None => filesize.is_some() && is_block_device(file),
            size => size != filesize,
        };
        let filesize = filesize.map_or("none".into(), format_size);
        let warning = |file: &PathBuf| {
            format!(
                "'{}' takes the pool's filesize, {filesize}, which is the same for all members",
                file.display()
            )
        };
        files.iter().filter(|_| self.as_disks).filter(is_misfit).map(warning).collect()
    }

    /// Refuses a file that is too short to be a copy of a member. One that is replaced in its own place has shrunk before.
    pub fn check_fits(self, pool: &Pool, file: &Path) -> Result {
        if pool.members()?.members.iter().any(|member| registry::is_same(&member.path, file)) {
            return Ok(());
        }
        match (self.as_disks.then(|| size_of(file)).flatten(), pool.status()?.cap) {
            (Some(size), Some(cap)) if size < cap => Err(Failure::other("device is too small").with_hint(
                format_args!("it has {}, and the pool's filesize is {}", format_size(size), format_size(cap)),
            )),
            _ => Ok(()),
        }
    }

    /// Makes files that have left a pool fit to be given to another: all zeros, and `filesize` long.
    pub fn release(self, files: &[PathBuf], filesize: Option<u64>) -> Result {
        let has_left = |file: &&PathBuf| self.as_disks && file.is_file() && Pool::identify(file).is_err();
        files.iter().filter(has_left).try_for_each(|path| {
            let emptied = File::create(path).and_then(|file| file.set_len(filesize.unwrap_or(0)));
            emptied.about("empty", path.display())
        })
    }
}
