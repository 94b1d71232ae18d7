//! Creating, opening, measuring and destroying a pool.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::devices::{check_new_members, device_error, open_all_to_read, open_devices, open_new_members};
use super::growth::{NewGroup, Shape};
use super::operations::Operation;
use super::{Layout, Pool};
use crate::crypto::random_guid;
use crate::dataset::create::{self, Choice};
use crate::dataset::history::spell;
use crate::dataset::keyring::{self, Unlocked};
use crate::dataset::{accounting, history};
use crate::device::{Device, Vdev};
use crate::format::geometry::Geometry;
use crate::format::group::Groups;
use crate::format::label::Label;
use crate::space::Priority;
use crate::tree::Limits;
use crate::txn::{Store, Txn};
use crate::{DatasetName, Error, KeyRequest, Result, Secret, Setting, format_size};

const MIN_POOL_BYTES: u64 = 8 << 20;

/// How a pool is to be made.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PoolOptions {
    /// Overwrite a file that is not empty, and accept groups that differ in redundancy.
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
    /// The length that each member may grow to.
    pub cap: Option<u64>,
    /// Set if a member that it cannot do without has lost its tail.
    pub truncated: Option<Error>,
    /// The number of its latest transaction.
    #[doc(hidden)]
    pub txg: u64,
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
        let paths = paths.iter().map(|path| path.as_ref().into()).collect();
        Self::create_in_groups(&[(layout, paths)], name, options, secret)
    }

    /// Makes a pool of one or more groups, each a layout and its members. If one member is refused, none is changed.
    pub fn create_in_groups(
        groups: &[(Layout, Vec<PathBuf>)],
        name: &DatasetName,
        options: &PoolOptions,
        secret: Option<&Secret>,
    ) -> Result<Self> {
        let shapes = Shape::of_new_pool(groups, name, options.force)?;
        let paths: Vec<&Path> = groups.iter().flat_map(|(_, paths)| paths).map(AsRef::as_ref).collect();
        let new_files: Vec<_> = paths.iter().filter(|path| path.symlink_metadata().is_err()).collect();
        let open = || {
            let mut groups = Shape::deal(&shapes, open_new_members(&paths, options.force)?);
            groups[0].geometry = Geometry::new(groups[0].geometry.layout, options.size);
            Ok(groups)
        };
        let created = Self::create_from(open, Limits::default(), name, options, secret);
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

    /// Fails as [`Pool::create_in_groups`] would for its groups and its size, and changes nothing.
    #[doc(hidden)]
    pub fn check_creation(
        groups: &[(Layout, Vec<PathBuf>)],
        name: &DatasetName,
        options: &PoolOptions,
    ) -> Result<()> {
        Shape::of_new_pool(groups, name, options.force)?;
        check_size(options.size)?;
        check_new_members(groups, options.force)
    }

    #[cfg(any(test, fuzzing))]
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

    /// Makes a pool of one group.
    pub(crate) fn create_across(
        open: impl FnOnce() -> Result<Vec<Arc<dyn Device>>>,
        geometry: Geometry,
        limits: Limits,
        name: &DatasetName,
        options: &PoolOptions,
        secret: Option<&Secret>,
    ) -> Result<Self> {
        Self::create_from(|| Ok(vec![NewGroup { geometry, devices: open()? }]), limits, name, options, secret)
    }

    /// Checks everything that it can before `open` is called and the devices are touched.
    pub(crate) fn create_from(
        open: impl FnOnce() -> Result<Vec<NewGroup>>,
        limits: Limits,
        name: &DatasetName,
        options: &PoolOptions,
        secret: Option<&Secret>,
    ) -> Result<Self> {
        name.check_is_pool()?;
        check_size(options.size)?;
        let unlocked = Unlocked::default();
        let new_key = Choice::new(None, &options.settings)?.make_key(name, secret, &unlocked)?;
        let new = open()?;
        let groups = Groups::new(new.iter().map(|group| group.geometry));
        let each = new.iter().zip(groups.iter()).flat_map(|(new, group)| new.members(group.first_column));
        let (entries, members): (Vec<_>, Vec<_>) = each.unzip();
        members.iter().try_for_each(|member| check_size(member.device.fixed_length()))?;
        let spelt: String = new.iter().filter(|_| members.len() > 1).map(NewGroup::spell).collect();

        let label = Label {
            pool: random_guid(),
            member: members[0].guid,
            name: name.to_string(),
            geometry: groups[0].geometry,
        };
        let store = Store::new(Vdev::with_groups(label, groups, &entries, members), limits);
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

    /// As [`Pool::open_over`], and nothing is ever written through the handle: no repair, no error count and no replay of a log.
    pub fn open_read_only(paths: &[impl AsRef<Path>]) -> Result<Self> {
        Self::open_across(open_all_to_read(paths)?, Limits::default())
    }

    #[cfg(any(test, fuzzing))]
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
            truncated: vdev.check_length(&root).err(),
            txg: root.txg.0,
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
            let groups = self.store.vdev.groups();
            let lengths =
                groups.with_spaces(&txn.root).map(|(group, space)| group.geometry.member_bytes(space.end));
            let length = lengths.max().unwrap_or(0);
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
        self.erase(true)
    }

    /// As [`Pool::destroy`], and the files stay.
    #[doc(hidden)]
    pub fn destroy_in_place(self) -> Result<()> {
        self.erase(false)
    }

    fn erase(self, removes_files: bool) -> Result<()> {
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
        let mut files = vdev.members().filter(|member| removes_files && member.fixed_length().is_none());
        files.try_for_each(|file| {
            file.path().canonicalize().and_then(std::fs::remove_file).map_err(device_error(file.path()))
        })
    }
}
