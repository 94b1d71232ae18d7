//! Creating, opening, measuring and destroying a pool.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Pool;
use crate::crypto::random_guid;
use crate::dataset::create::{self, Choice};
use crate::dataset::keyring::{self, Unlocked};
use crate::dataset::{accounting, history};
use crate::device::{Device, FileDevice, Volume};
use crate::format::UNIT;
use crate::format::geometry::{Geometry, label_offsets};
use crate::format::label::Label;
use crate::format::layout::Layout;
use crate::space::Priority;
use crate::tree::Limits;
use crate::txn::{Store, Txn};
use crate::{DatasetName, Error, KeyRequest, Result, Secret, Setting, format_size};

const MIN_POOL_BYTES: u64 = 8 << 20;

/// How a pool is to be made.
#[derive(Clone, Debug, Default)]
pub struct PoolOptions {
    /// Overwrite a file that is not empty.
    pub force: bool,
    /// The length that the file may grow to. Without it, the host's disk is the limit.
    pub size: Option<u64>,
    /// The properties of its root dataset.
    pub settings: Vec<Setting>,
}

/// A pool's size and state.
#[derive(Debug)]
#[non_exhaustive]
pub struct PoolStatus {
    /// Its random identity.
    pub guid: u64,
    /// The bytes that it can hold, within its cap and the host's disk.
    pub size: u64,
    /// The bytes in use.
    pub allocated: u64,
    /// The rest of `size`.
    pub free: u64,
    /// What deduplicated records would take if none shared a block, over what they take.
    pub dedup_ratio: f64,
    /// Its `size` property.
    pub cap: Option<u64>,
    /// Its files.
    pub members: Vec<PathBuf>,
    /// Set if a member has lost its tail.
    pub truncated: Option<Error>,
}

/// One administrative command in a pool's log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HistoryEntry {
    /// Seconds since the Unix epoch.
    pub time: i64,
    /// The command that has the same effect.
    pub command: String,
}

fn device_error(path: &Path) -> impl FnOnce(std::io::Error) -> Error {
    |source| Error::Device { path: path.into(), source }
}

fn check_size(size: Option<u64>) -> Result<()> {
    match size {
        Some(..MIN_POOL_BYTES) => {
            Err(Error::InvalidProperty { property: "size".into(), reason: "must be at least 8M".into() })
        }
        _ => Ok(()),
    }
}

/// A file is empty if it has no bytes; a block device, if it starts with zeros.
fn is_empty(device: &dyn Device) -> std::io::Result<bool> {
    if device.fixed_length().is_none() {
        return Ok(device.length()? == 0);
    }
    let mut start = vec![0; label_offsets()[1] as usize + UNIT];
    device.read(0, &mut start).map(|()| start.iter().all(|&byte| byte == 0))
}

/// Settings as they would be typed after `flag`.
pub(super) fn spell(flag: &str, settings: &[Setting]) -> String {
    settings.iter().map(|setting| format!("{flag}{setting} ")).collect()
}

impl Pool {
    /// The secret that [`Pool::create`] will need, if `settings` encrypt the root dataset.
    pub fn key_needed(name: &DatasetName, settings: &[Setting]) -> Result<Option<KeyRequest>> {
        Ok(Choice::new(None, settings)?.key_request(name))
    }

    /// Makes a pool in a file or on a block device.
    pub fn create(
        path: impl AsRef<Path>,
        name: &DatasetName,
        options: &PoolOptions,
        secret: Option<&Secret>,
    ) -> Result<Self> {
        let path = path.as_ref();
        let existed = path.symlink_metadata().is_ok();
        let open = || {
            let device = FileDevice::create(path).map_err(device_error(path))?;
            if !options.force && !is_empty(&device).map_err(device_error(path))? {
                return Err(Error::NotEmpty { path: path.into() });
            }
            Ok(Arc::new(device) as Arc<dyn Device>)
        };
        let created = Self::create_on(
            open,
            Geometry::new(Layout::MIRROR, options.size),
            Limits::default(),
            name,
            options,
            secret,
        );
        if !existed && !matches!(created, Ok(_) | Err(Error::NotEmpty { .. } | Error::Refused { .. })) {
            let _ = std::fs::remove_file(path);
        }
        created
    }

    /// Checks everything that it can before `open` is called and the device is touched.
    pub(crate) fn create_on(
        open: impl FnOnce() -> Result<Arc<dyn Device>>,
        geometry: Geometry,
        limits: Limits,
        name: &DatasetName,
        options: &PoolOptions,
        secret: Option<&Secret>,
    ) -> Result<Self> {
        if name.parent().is_some() {
            return Err(Error::InvalidName {
                name: name.to_string(),
                reason: "invalid character '/' in pool name".into(),
            });
        }
        check_size(options.size)?;
        let unlocked = Unlocked::default();
        let new_key = Choice::new(None, &options.settings)?.make_key(name, secret, &unlocked)?;
        let device = open()?;
        check_size(device.fixed_length())?;

        let store = Store::new(Volume::new(device, Label { pool: random_guid(), geometry }), limits);
        let lock = store.lock_unshared(name)?;
        store.volume.format()?;
        let mut txn = Txn::create(lock, options.size)?;
        create::create(&mut txn, None, name, &options.settings, new_key.as_ref(), &unlocked)?;
        let size = options.size.map(|size| format!("-o size={size} ")).unwrap_or_default();
        history::record(
            &mut txn.catalog,
            &format!("pool create {size}{}{name}", spell("-O ", &options.settings)),
        )?;
        txn.commit_new_pool()?;
        Self::from_store(store, unlocked)
    }

    /// Opens the pool in a file. If that cannot be written, the pool can still be read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let device = FileDevice::open(path.as_ref()).map_err(device_error(path.as_ref()))?;
        Self::open_on(Arc::new(device), Limits::default())
    }

    pub(crate) fn open_on(device: Arc<dyn Device>, limits: Limits) -> Result<Self> {
        Self::from_store(Store::new(Volume::open(device)?, limits), Unlocked::default())
    }

    /// The pool's size and state.
    pub fn status(&self) -> Result<PoolStatus> {
        let (volume, root) = (&self.store.volume, self.store.view()?.root);
        let (size, free) = accounting::capacity(volume, &root);
        Ok(PoolStatus {
            guid: root.pool.number(),
            size,
            allocated: size - free,
            free,
            dedup_ratio: root.sharing.listed.ratio(),
            cap: root.size,
            members: volume.members().map(|member| member.path().into()).collect(),
            truncated: volume.check_length(root.space.end).err(),
        })
    }

    /// Changes the length that the file may grow to. It cannot go below the present length.
    pub fn set_size(&self, size: Option<u64>) -> Result<()> {
        check_size(size)?;
        let command =
            format!("pool set size={} {}", size.map_or("none".into(), |size| size.to_string()), self.name);
        self.change(Priority::Remove, &command, |txn| {
            let length = self.store.volume.geometry().member_bytes(txn.root.space.end);
            if size.is_some_and(|size| size < length) {
                let reason = format!("is less than the pool's file already spans ({})", format_size(length));
                return Err(Error::InvalidProperty { property: "size".into(), reason });
            }
            txn.root.size = size;
            txn.blocks.allocator().set_size(size);
            Ok(())
        })
    }

    /// The command that made the pool, and the latest that changed its datasets.
    pub fn history(&self) -> Result<Vec<HistoryEntry>> {
        let entries = self.inspect(|catalog, _| history::entries(catalog))?;
        Ok(entries
            .into_iter()
            .map(|entry| HistoryEntry { time: entry.time, command: entry.command })
            .collect())
    }

    /// Overwrites the pool's key slots and labels, and removes its file. A pool
    /// that is being read or written is refused.
    pub fn destroy(self) -> Result<()> {
        let (volume, _lock) = (&self.store.volume, self.store.lock_unshared(&self.name)?);
        // A pool too damaged to list its keys can be destroyed all the same.
        let keyrings =
            self.inspect(|catalog, _| Ok(keyring::keyrings().all(catalog.0).flatten().collect::<Vec<_>>()));
        volume.wipe_labels()?;
        for slots in keyrings.unwrap_or_default().iter().flat_map(|keyring| keyring.value.blocks()) {
            keyring::overwrite(volume, &slots.placement)?;
        }
        volume.flush()?;
        self.unload_all_keys()?;
        let mut files = volume.members().filter(|member| member.fixed_length().is_none());
        files.try_for_each(|file| {
            file.path().canonicalize().and_then(std::fs::remove_file).map_err(device_error(file.path()))
        })
    }
}
