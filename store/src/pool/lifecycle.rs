//! Creating, opening, measuring and destroying a pool.

use std::path::Path;
use std::sync::Arc;

use super::devices::{device_error, open_devices, open_new_members};
use super::operations::Operation;
use super::{Layout, Pool};
use crate::crypto::random_guid;
use crate::dataset::create::{self, Choice};
use crate::dataset::history::spell;
use crate::dataset::keyring::{self, Unlocked};
use crate::dataset::{accounting, history};
use crate::device::{Device, Member, Vdev};
use crate::format::geometry::Geometry;
use crate::format::label::Label;
use crate::format::members::MemberEntry;
use crate::space::Priority;
use crate::tree::Limits;
use crate::txn::{Store, Txn};
use crate::{DatasetName, Error, KeyRequest, Result, Secret, Setting, format_size};

const MIN_POOL_BYTES: u64 = 8 << 20;

/// How a pool is to be made.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PoolOptions {
    /// Overwrite a file that is not empty.
    pub force: bool,
    /// The length that each file may grow to. Without it, the host's disk is the limit.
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
    /// Set if a member that it cannot do without has lost its tail.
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

pub(super) fn check_size(size: Option<u64>) -> Result<()> {
    match size {
        Some(..MIN_POOL_BYTES) => {
            Err(Error::InvalidProperty { property: "size".into(), reason: "must be at least 8M".into() })
        }
        _ => Ok(()),
    }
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
        Self::create_over(Layout::Single, &[path], name, options, secret)
    }

    /// Makes a pool over several files or block devices. If one is refused, none is changed.
    pub fn create_over(
        layout: Layout,
        paths: &[impl AsRef<Path>],
        name: &DatasetName,
        options: &PoolOptions,
        secret: Option<&Secret>,
    ) -> Result<Self> {
        let paths: Vec<&Path> = paths.iter().map(AsRef::as_ref).collect();
        let geometry = Geometry::new(layout.over(paths.len(), name)?, options.size);
        let new_files: Vec<_> = paths.iter().filter(|path| path.symlink_metadata().is_err()).collect();
        let open = || open_new_members(&paths, options.force);
        let created = Self::create_across(open, geometry, Limits::default(), name, options, secret);
        // These mean that another command has made a pool there meanwhile.
        let is_taken = |file: &Path| match &created {
            Err(Error::NotEmpty { .. } | Error::InvalidMember { .. }) => {
                file.metadata().is_ok_and(|it| it.len() > 0)
            }
            outcome => matches!(outcome, Ok(_) | Err(Error::Refused { .. })),
        };
        new_files
            .into_iter()
            .filter(|file| !is_taken(file))
            .for_each(|file| drop(std::fs::remove_file(file)));
        created
    }

    #[cfg(test)]
    pub(crate) fn create_on(
        open: impl FnOnce() -> Result<Arc<dyn Device>>,
        geometry: Geometry,
        limits: Limits,
        name: &DatasetName,
        options: &PoolOptions,
        secret: Option<&Secret>,
    ) -> Result<Self> {
        Self::create_across(|| Ok(vec![open()?]), geometry, limits, name, options, secret)
    }

    /// Checks everything that it can before `open` is called and the devices are touched.
    pub(crate) fn create_across(
        open: impl FnOnce() -> Result<Vec<Arc<dyn Device>>>,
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
        let members: Vec<_> = open()?.into_iter().map(|device| Member::new(random_guid(), device)).collect();
        members.iter().try_for_each(|member| check_size(member.device.fixed_length()))?;
        let entry = |(member, at): (&Arc<Member>, u32)| {
            MemberEntry::founding(member.guid, at % geometry.layout.columns, member.device.fixed_length())
        };
        let entries: Vec<_> = members.iter().zip(0..).map(entry).collect();
        let paths = members.iter().map(|member| format!(" {}", member.path().display()));
        let spelt = match Layout::of(geometry.layout, &entries) {
            Layout::Single => String::new(),
            layout => format!(" {layout}{}", paths.collect::<String>()),
        };

        let label = Label { pool: random_guid(), member: members[0].guid, name: name.to_string(), geometry };
        let store = Store::new(Vdev::new(label, &entries, members), limits);
        let lock = store.lock_unshared(name)?;
        store.vdev.format()?;
        let mut txn = Txn::create(lock, options.size)?;
        create::create(&mut txn, None, name, &options.settings, new_key.as_ref(), &unlocked)?;
        let size = options.size.map(|size| format!("-o size={size} ")).unwrap_or_default();
        history::record(
            &mut txn.catalog,
            &format!("pool create {size}{}{name}{spelt}", spell("-O ", &options.settings)),
        )?;
        txn.commit_new_pool()?;
        store.vdev.check_none_failed()?;
        Self::from_store(store, unlocked)
    }

    /// Opens the pool in a file. If that cannot be written, the pool can still be read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_over(&[path])
    }

    /// Opens a pool from its members, in any order. Some may be left out, up to its redundancy:
    /// the first change then makes those stale, until [`Pool::resilver`] has them again.
    pub fn open_over(paths: &[impl AsRef<Path>]) -> Result<Self> {
        Self::open_across(open_devices(paths)?, Limits::default())
    }

    #[cfg(test)]
    pub(crate) fn open_on(device: Arc<dyn Device>, limits: Limits) -> Result<Self> {
        Self::open_across(vec![device], limits)
    }

    pub(crate) fn open_across(devices: Vec<Arc<dyn Device>>, limits: Limits) -> Result<Self> {
        Self::from_store(Store::new(Vdev::open(devices)?, limits), Unlocked::default())
    }

    /// The pool's size and state.
    pub fn status(&self) -> Result<PoolStatus> {
        let (vdev, root) = (&self.store.vdev, self.store.view()?.root);
        let (size, free) = accounting::capacity(vdev, &root);
        Ok(PoolStatus {
            guid: root.pool.number(),
            size,
            allocated: size - free,
            free,
            dedup_ratio: root.sharing.listed.ratio(),
            cap: root.size,
            truncated: vdev.check_length(root.space.end).err(),
        })
    }

    /// Changes the length that each file may grow to. It cannot go below the present length.
    pub fn set_size(&self, size: Option<u64>) -> Result<()> {
        self.perform(&Operation::SetSize { size })
    }

    pub(super) fn set_size_here(&self, size: Option<u64>) -> Result<()> {
        check_size(size)?;
        let command =
            format!("pool set size={} {}", size.map_or("none".into(), |size| size.to_string()), self.name);
        let (_pause, txn) = self.engine.begin_shrinking(Priority::Remove)?;
        self.conclude(txn, Priority::Remove, &command, |txn| {
            let length = self.store.vdev.geometry().member_bytes(txn.root.space.end);
            if size.is_some_and(|size| size < length) {
                let reason = format!("is less than the pool's file already spans ({})", format_size(length));
                return Err(Error::InvalidProperty { property: "size".into(), reason });
            }
            accounting::check_size_keeps_reservations(txn, size)?;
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

    /// Overwrites the pool's key slots and labels, and removes its files. A pool
    /// that is being read or written is refused.
    pub fn destroy(self) -> Result<()> {
        self.server_process()?;
        let (vdev, _lock) = (&self.store.vdev, self.store.lock_unshared(&self.name)?);
        if let Some(bucket) = vdev.bucket() {
            // The names of the loaded keys are in the pool.
            let _ = self.unload_all_keys();
            return bucket.destroy().and_then(|()| bucket.unlink());
        }
        // A pool too damaged to list its keys can be destroyed all the same.
        let keyrings =
            self.inspect(|catalog, _| Ok(keyring::keyrings().all(catalog.0).flatten().collect::<Vec<_>>()));
        vdev.wipe_labels()?;
        for slots in keyrings.unwrap_or_default().iter().flat_map(|keyring| keyring.value.blocks()) {
            keyring::overwrite(vdev, &slots.placement)?;
        }
        vdev.flush()?;
        self.unload_all_keys()?;
        let mut files = vdev.members().filter(|member| member.fixed_length().is_none());
        files.try_for_each(|file| {
            file.path().canonicalize().and_then(std::fs::remove_file).map_err(device_error(file.path()))
        })
    }
}
