//! Creating, importing, publishing and exporting a pool that is in a bucket.

use std::cell::OnceCell;
use std::path::Path;
use std::sync::Arc;

use super::devices::{device_error, open_device};
use super::operations::Operation;
use super::{Pool, PoolOptions};
use crate::bucket::{Bucket, Host, ThisHost, is_link};
use crate::device::{Device, FileDevice};
use crate::format::geometry::Geometry;
use crate::format::ids::Address;
use crate::format::layout::Layout;
use crate::space::{Freed, Priority};
use crate::tree::Limits;
use crate::{
    BucketOptions, BucketStatus, BucketUrl, Condition, DatasetName, Error, Progress, Result, Secret,
};

impl Pool {
    /// Makes a pool in a bucket.
    ///
    /// A small file in the directory `links` stands for it on this host. That *link* is the pool's one
    /// [member](Pool::members), and [`Pool::open`] takes it. Calls that change the pool return once the bucket has the change.
    pub fn create_in_bucket(
        url: &BucketUrl,
        links: impl AsRef<Path>,
        name: &DatasetName,
        bucket_options: &BucketOptions,
        options: &PoolOptions,
        secret: Option<&Secret>,
    ) -> Result<Self> {
        let geometry = Geometry::new(Layout::MIRROR, options.size);
        let create =
            || Bucket::create(Arc::new(ThisHost), url, links.as_ref(), name.as_str(), bucket_options);
        Self::create_in(create, geometry, Limits::default(), name, options, secret)
    }

    pub(crate) fn create_in(
        create: impl FnOnce() -> Result<Arc<Bucket>>,
        geometry: Geometry,
        limits: Limits,
        name: &DatasetName,
        options: &PoolOptions,
        secret: Option<&Secret>,
    ) -> Result<Self> {
        let made = OnceCell::new();
        let open = || create().map(|bucket| vec![made.get_or_init(|| bucket).clone() as Arc<dyn Device>]);
        let pool = Self::create_across(open, geometry, limits, name, options, secret);
        let publish = |pool: Self| pool.with_bucket(Bucket::publish).map(|()| pool);
        pool.and_then(publish).inspect_err(|_| drop(made.get().map(|it| it.unlink())))
    }

    /// Opens a pool in a bucket, and makes or renews its link in the directory `links`.
    ///
    /// Unless it is read-only, this host becomes the only one that can write the pool. Before
    /// anything is changed, `accept` is shown the pool's name and its link, and may refuse.
    pub fn import_bucket(
        url: &BucketUrl,
        links: impl AsRef<Path>,
        options: &BucketOptions,
        accept: impl FnOnce(&str, &Path) -> Result<()>,
    ) -> Result<Self> {
        let bucket = Bucket::import(Arc::new(ThisHost), url, links.as_ref(), options, accept)?;
        Self::open_across(vec![bucket], Limits::default())
    }

    /// Whether a file is the link of a pool in a bucket.
    #[doc(hidden)]
    pub fn is_link(path: impl AsRef<Path>) -> bool {
        FileDevice::open(path.as_ref()).is_ok_and(|file| is_link(&file))
    }

    /// Publishes everything, lets any host import the pool, and removes its cache.
    ///
    /// With `force` it gives the pool up even if that fails. What is unpublished is then lost, and the next import takes force too.
    pub fn export_bucket(link: impl AsRef<Path>, force: bool) -> Result<()> {
        let path = link.as_ref();
        let file = || ThisHost.open(path, false).map_err(device_error(path));
        if Bucket::is_owner(file()?)? {
            match open_device(path)
                .and_then(|it| Self::open_across(vec![it], Limits::default())?.release_bucket())
            {
                Err(Error::PoolReadOnly { .. }) if !Bucket::is_owner(file()?)? => {}
                Err(_) if force => {}
                released => return released,
            }
        }
        Bucket::abandon(&ThisHost, file()?, force)
    }

    pub(crate) fn release_bucket(self) -> Result<()> {
        let bucket = self.own_bucket()?;
        self.server_process()?;
        // This gives the bucket the free space that a killed writer has not.
        bucket.needs_free_space().then(|| self.begin(Priority::Destroy)).transpose()?;
        let _lock = self.store.lock_unshared(&self.name)?;
        bucket.publish().and_then(|()| bucket.release())
    }

    fn own_bucket(&self) -> Result<Arc<Bucket>> {
        self.store.vdev.bucket().ok_or_else(|| Error::refused(&self.name, Condition::NotInBucket.text()))
    }

    /// Whether the pool is in a bucket.
    pub fn is_in_bucket(&self) -> bool {
        self.store.vdev.bucket().is_some()
    }

    /// Why this host can no longer write the pool, if it has found that another has taken it over.
    #[doc(hidden)]
    pub fn fenced(&self) -> Option<String> {
        self.store.vdev.bucket()?.fenced()
    }

    /// Where the pool is and how far the bucket is behind, if it is in one.
    pub fn bucket_status(&self) -> Result<Option<BucketStatus>> {
        self.store.vdev.bucket().map(|bucket| bucket.status()).transpose()
    }

    /// Commits all that has been written to the pool's mounts. If the pool is in a bucket, it returns when that has everything.
    pub fn sync(&self) -> Result<()> {
        if !self.store.vdev.is_writable() {
            let has_work = self.store.vdev.bucket().map_or(Ok(false), |bucket| bucket.has_work())?;
            return if has_work { self.store.vdev.check_writable() } else { Ok(()) };
        }
        if let Some(mut client) = self.client()? {
            let mounted = client.mounts()?.into_iter().map(|mount| mount.id).collect();
            client.gather_writes(mounted)?;
        }
        self.perform(&Operation::Sync)
    }

    pub(super) fn sync_here(&self) -> Result<()> {
        self.engine.commit_all()?;
        // Beginning a transaction finds out whether the pool is still this host's, and tidies up after a killed writer.
        self.store.vdev.bucket().map(|_| self.begin(Priority::Destroy)).transpose().map(drop)
    }

    /// Gives unused space back now: to the host's file system, or in a bucket by repacking and deleting objects.
    pub fn trim(&self) -> Result<()> {
        self.perform(&Operation::Trim)
    }

    pub(super) fn trim_here(&self) -> Result<()> {
        self.engine.commit_all()?;
        let mut txn = self.engine.begin(Priority::Destroy, Freed::Stays)?;
        txn.retire_fallback().and_then(|()| txn.commit())?;
        let (progress, mut from) = (Progress::default(), Address(0));
        let mut pace = self.engine.pace(&progress);
        loop {
            let txn = self.engine.begin(Priority::Destroy, Freed::Stays)?;
            let Some(next) = txn.blocks.allocator().trim(from, &mut txn.slice())? else {
                return self.store.vdev.bucket().map_or(Ok(()), |bucket| bucket.trim());
            };
            drop(txn);
            from = next;
            pace.rest()?;
        }
    }

    /// Changes the most that the cache of a pool in a bucket may take on this host.
    pub fn set_cache_size(&self, bytes: u64) -> Result<()> {
        self.own_bucket().and_then(|_| self.perform(&Operation::SetCacheSize { bytes }))
    }

    /// Says whether `fsync` on a mount waits until the bucket has the data, and not only the cache.
    pub fn set_syncs_to_bucket(&self, is_on: bool) -> Result<()> {
        self.own_bucket().and_then(|_| self.perform(&Operation::SetSyncsToBucket { is_on }))
    }

    /// Runs a call on the pool's bucket, as its writer.
    pub(super) fn with_bucket(&self, call: impl FnOnce(&Bucket) -> Result<()>) -> Result<()> {
        let _lock = self.store.lock_file()?;
        call(&*self.own_bucket()?)
    }

    /// Publishes what a call that has failed, or a writer that was dropped, has left in the cache.
    #[doc(hidden)]
    pub fn publish_leftovers(&self) -> Result<()> {
        if self.store.vdev.bucket().is_some_and(|bucket| bucket.has_own_work()) {
            self.publish()
        } else {
            Ok(())
        }
    }

    /// Returns once the bucket, if the pool is in one, has all that has been committed.
    pub(super) fn publish(&self) -> Result<()> {
        if self.client_ids.is_some() { Ok(()) } else { super::routing::publish(&self.store) }
    }
}
