//! Opening the files and block devices that are, or are to become, a pool's members.

use std::path::Path;
use std::sync::Arc;

use crate::device::{Device, FileDevice, read_label};
use crate::format::UNIT;
use crate::format::geometry::label_offsets;
use crate::{Error, Result};

pub(super) fn device_error(path: &Path) -> impl FnOnce(std::io::Error) -> Error {
    |source| Error::Device { path: path.into(), source }
}

/// A file is empty if it has no bytes; a block device, if it starts with zeros.
fn is_empty(device: &dyn Device) -> std::io::Result<bool> {
    if device.fixed_length().is_none() {
        return Ok(device.length()? == 0);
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
        reason: format!("is not empty: it is a member of the pool '{}'; use -f to overwrite it", label.name),
    }))
}

/// Opens a file or block device that is to become a member, and creates the file if it is missing.
pub(super) fn open_new_member(path: &Path) -> Result<Arc<dyn Device>> {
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
    let mut opened: Vec<(usize, Arc<dyn Device>)> = Vec::new();
    for (at, &path) in order {
        let device = open_new_member(path)?;
        if let Some((_, twin)) = opened.iter().find(|(_, other)| other.identity() == device.identity()) {
            let reason = format!("is the same file as '{}'; give each member once", twin.path().display());
            return Err(Error::InvalidMember { path: path.into(), reason });
        }
        if !force {
            check_empty(&*device)?;
        }
        opened.push((at, device));
    }
    opened.sort_by_key(|(at, _)| *at);
    Ok(opened.into_iter().map(|(_, device)| device).collect())
}

pub(super) fn open_devices(paths: &[impl AsRef<Path>]) -> Result<Vec<Arc<dyn Device>>> {
    let open =
        |path: &Path| Ok(Arc::new(FileDevice::open(path).map_err(device_error(path))?) as Arc<dyn Device>);
    paths.iter().map(|path| open(path.as_ref())).collect()
}
