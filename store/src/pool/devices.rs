//! Opening the files and block devices that are, or are to become, a pool's members.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::bucket::{Bucket, ThisHost, is_link};
use crate::device::{Device, FileDevice, is_stored_in, read_label};
use crate::format::UNIT;
use crate::format::geometry::label_offsets;
use crate::{Condition, Error, Result};

pub(super) fn device_error(path: &Path) -> impl FnOnce(std::io::Error) -> Error {
    |source| Error::Device { path: path.into(), source }
}

/// A file is empty if it has nothing but zeros; a block device, if it starts with zeros.
fn is_empty(device: &dyn Device) -> std::io::Result<bool> {
    if device.fixed_length().is_none() {
        let (length, mut offset, mut buffer) = (device.length()?, 0, vec![0; 1 << 20]);
        while let Some(start) = device.next_data(offset).filter(|&start| start < length) {
            offset = length.min(start + buffer.len() as u64);
            let part = &mut buffer[..(offset - start) as usize];
            device.read(start, part)?;
            if part.iter().any(|&byte| byte != 0) {
                return Ok(false);
            }
        }
        return Ok(true);
    }
    let mut start = vec![0; label_offsets()[1] as usize + UNIT];
    device.read(0, &mut start).map(|()| start.iter().all(|&byte| byte == 0))
}

/// Refuses to overwrite a device that holds anything.
pub(super) fn check_empty(device: &dyn Device) -> Result<()> {
    let path = device.path();
    if is_empty(device).map_err(device_error(path))? {
        return Ok(());
    }
    Err(read_label(device).map_or(Error::NotEmpty { path: path.into() }, |label| Error::InvalidMember {
        path: path.into(),
        reason: Condition::MemberOfAnotherPool.with(&[&label.name]),
    }))
}

/// Refuses a member that is, or would be created, in one of the pool's own mounts, whose `st_dev` numbers
/// are `mount_devices`. Writing to such a member would wait for the pool itself.
pub(super) fn check_outside_mounts(path: &Path, mount_devices: &[u64]) -> Result<()> {
    // A missing file is created where its last symlink points. The kernel follows at most 40.
    let absolute = std::path::absolute(path).map_err(device_error(path))?;
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let place = path
        .metadata()
        .ok()
        .or_else(|| std::iter::successors(Some(absolute), follow).take(41).last()?.parent()?.metadata().ok());
    if place.is_some_and(|place| is_stored_in(&place, mount_devices)) {
        let reason = "is stored in a mount of this pool, which cannot hold its own member".into();
        return Err(Error::InvalidMember { path: path.into(), reason });
    }
    Ok(())
}

/// Opens a file or block device that is to become a member, and creates the file if it is missing.
pub(super) fn open_new_member(path: &Path) -> Result<Arc<FileDevice>> {
    let device = FileDevice::create(path).map_err(device_error(path))?;
    if device.is_claimed() {
        return Err(Error::InvalidMember {
            path: path.into(),
            reason: "is mounted, or otherwise in use".into(),
        });
    }
    Ok(Arc::new(device))
}

/// Opens the members of a new pool. It creates no file until all that exist have passed.
pub(super) fn open_new_members(paths: &[&Path], force: bool) -> Result<Vec<Arc<dyn Device>>> {
    let mut order: Vec<_> = paths.iter().enumerate().collect();
    order.sort_by_cached_key(|(_, path)| !path.exists());
    let mut opened: Vec<(usize, Arc<FileDevice>)> = Vec::new();
    for (at, &path) in order {
        let device = open_new_member(path)?;
        if let Some((_, twin)) =
            opened.iter().find(|(_, other)| other.disk_identity() == device.disk_identity())
        {
            let reason = format!("is the same file as '{}'; give each member once", twin.path().display());
            return Err(Error::InvalidMember { path: path.into(), reason });
        }
        if !force {
            check_empty(&*device)?;
        }
        opened.push((at, device));
    }
    opened.sort_by_key(|(at, _)| *at);
    Ok(opened.into_iter().map(|(_, device)| device as Arc<dyn Device>).collect())
}

/// Fails as [`open_new_members`] would for the files that exist, and creates none.
pub(super) fn check_new_members<L>(groups: &[(L, Vec<PathBuf>)], force: bool) -> Result<()> {
    let paths = groups.iter().flat_map(|(_, paths)| paths).filter(|path| path.exists());
    open_new_members(&paths.map(AsRef::as_ref).collect::<Vec<_>>(), force).map(drop)
}

/// A member that a client has opened for the pool's server.
pub(super) fn from_client(path: &Path, file: std::os::fd::OwnedFd) -> Result<Arc<dyn Device>> {
    Ok(Arc::new(FileDevice::from_file(file.into(), path).map_err(device_error(path))?))
}

/// Opens a member, or the bucket that a link stands for.
pub(super) fn open_device(path: &Path) -> Result<Arc<dyn Device>> {
    let file = Arc::new(FileDevice::open(path).map_err(device_error(path))?);
    Ok(if is_link(&*file) { Bucket::open(Arc::new(ThisHost), file)? } else { file })
}

/// Opens a member so that nothing can be written to it. A bucket's link is opened as ever, and decides that itself.
pub(super) fn open_to_read(path: &Path) -> Result<Arc<dyn Device>> {
    let file = FileDevice::open_read_only(path).map_err(device_error(path))?;
    if is_link(&file) { open_device(path) } else { Ok(Arc::new(file)) }
}

pub(super) fn open_all_to_read(paths: &[impl AsRef<Path>]) -> Result<Vec<Arc<dyn Device>>> {
    paths.iter().map(|path| open_to_read(path.as_ref())).collect()
}

pub(super) fn open_devices(paths: &[impl AsRef<Path>]) -> Result<Vec<Arc<dyn Device>>> {
    paths.iter().map(|path| open_device(path.as_ref())).collect()
}
