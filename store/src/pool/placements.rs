//! Where a pool's file systems belong and where they are, for a program that keeps the two in step.

use std::path::{Path, PathBuf};

use super::{Pool, Servers};
use crate::dataset::catalog::Catalog;
use crate::dataset::mounting::{CanMount, Site, StoredOptions};
use crate::dataset::partial;
use crate::format::feature::MOUNT_PROPERTIES;
use crate::format::ids::ObjectId;
use crate::server::{Client, Patience};
use crate::{DatasetName, MountOptions, MountPoint, Name, Result};

/// One file system, with the properties that concern its mount.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Placement {
    /// Its name.
    pub name: DatasetName,
    /// Its `createtxg`, which stays the same through a rename.
    pub id: u64,
    /// Where it belongs.
    pub site: Site,
    /// The dataset that `mountpoint` is set on, unless its value is `default`.
    pub set_on: Option<DatasetName>,
    /// Whether it may be mounted.
    pub can_mount: CanMount,
    /// The options that it is to be mounted with.
    pub options: StoredOptions,
    /// Its mount in this namespace, if a server that this user may ask has one.
    pub mounted: Option<MountPoint>,
}

/// Keeps a pool's server from ending.
#[doc(hidden)]
pub struct ServerGuard(#[expect(dead_code, reason = "it is held, not read")] Client);

impl Pool {
    /// Has this handle put every `mountpoint` beneath a directory.
    #[doc(hidden)]
    pub fn set_alternate_root(&mut self, root: Option<PathBuf>) {
        self.alternate_root = root;
    }

    /// The directory that was given to [`Self::set_alternate_root`].
    #[doc(hidden)]
    pub fn alternate_root(&self) -> Option<&Path> {
        self.alternate_root.as_deref()
    }

    /// Whether any dataset has ever had a `mountpoint`, or another property that concerns its mount.
    #[doc(hidden)]
    pub fn has_mount_properties(&self) -> Result<bool> {
        Ok(self.store.view()?.root.write_features.all.iter().any(|it| it.name == MOUNT_PROPERTIES))
    }

    /// The file systems at `top` and down to `depth` levels beneath it. There are none if it does not exist.
    #[doc(hidden)]
    pub fn placements(&self, top: &DatasetName, depth: usize) -> Result<Vec<Placement>> {
        self.place(|catalog| {
            catalog.try_find(top)?.map_or(Ok(Vec::new()), |id| catalog.subtree(id, top, depth))
        })
    }

    /// Those that have these ids, and still exist.
    #[doc(hidden)]
    pub fn placements_of(&self, ids: &[u64]) -> Result<Vec<Placement>> {
        self.place(|catalog| {
            // A destroyed dataset keeps its record until its space has been freed, but not its name.
            let named =
                ids.iter().filter_map(|&id| Some((catalog.name_of(ObjectId(id)).ok()?, ObjectId(id))));
            Ok(named.filter(|(name, id)| catalog.try_find(name).is_ok_and(|it| it == Some(*id))).collect())
        })
    }

    fn place(
        &self,
        find: impl FnOnce(Catalog<'_>) -> Result<Vec<(DatasetName, ObjectId)>>,
    ) -> Result<Vec<Placement>> {
        let mounts = std::cell::LazyCell::new(|| self.ask_for_mounts(Patience::Endless));
        self.inspect(|catalog, _| {
            let mut placements = Vec::new();
            for (name, id) in find(catalog)? {
                let lineage = catalog.lineage(id)?;
                // A dataset whose first stream has not all arrived has no files yet.
                if lineage[0].1.volume.is_some() || partial::is_placeholder(catalog, id)? {
                    continue;
                }
                let (site, levels) = Site::of(catalog, &lineage, self.alternate_root())?;
                let mounted = mounts.iter().find(|mount| mount.id == id && mount.is_here);
                placements.push(Placement {
                    name,
                    id: id.0,
                    site,
                    set_on: levels.map(|levels| catalog.name_of(lineage[levels].0)).transpose()?,
                    can_mount: CanMount::of(catalog, &lineage)?,
                    options: StoredOptions::of(catalog, &lineage)?,
                    mounted: mounted.map(MountPoint::from),
                });
            }
            Ok(placements)
        })
    }

    /// Gives a mount of `name` other options, as far as they can change in place. One that becomes read-only is committed.
    #[doc(hidden)]
    pub fn remount(&self, name: &Name, point: &MountPoint, options: &MountOptions) -> Result<()> {
        let (stored, snapshot) = self.inspect(|catalog, _| {
            let (id, snapshot) = catalog.find_files(name)?;
            Ok((StoredOptions::of(catalog, &catalog.lineage(id)?)?, snapshot))
        })?;
        let is_fixed = stored.is_read_only || snapshot.is_some() || !self.store.vdev.is_writable();
        point.remount(&options.over(stored, is_fixed || options.is_read_only), options.atime.is_some())?;
        if let Some(bytes) = options.memory_bytes {
            Servers::of(self).set_memory(point, bytes)?;
        }
        if options.is_read_only && !is_fixed { self.sync() } else { Ok(()) }
    }

    /// A hold on the server that a new mount would go to, if one is running.
    #[doc(hidden)]
    pub fn hold_server(&self) -> Result<Option<ServerGuard>> {
        Ok(self.find_server()?.map(ServerGuard))
    }

    /// Connects to the server that is to have a new mount, if one is running.
    pub(super) fn find_server(&self) -> Result<Option<Client>> {
        let is_writable = self.store.vdev.is_writable();
        for id in self.store.servers()?.into_iter().filter(|id| id.is_read_only() != is_writable) {
            match Client::to_server(&self.store, id, Patience::Endless) {
                Ok(Some(client)) => return Ok(Some(client)),
                // A pool that is only read can have a server for each user.
                Err(error) if is_writable => return Err(error),
                Ok(None) | Err(_) => {}
            }
        }
        Ok(None)
    }
}
