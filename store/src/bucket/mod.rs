//! Pools in a bucket: a [`Device`] whose durable copy is a set of objects, with a cache on this host.
//!
//! The pool above sees one member, the *image*. Writes go to the cache, and a flush makes them durable there.
//! The writer *publishes* them in rounds: it uploads new segments and pages of the map, and then replaces the head.
//!
//! Invariants:
//!
//! 1. Every head describes the image as it stood at one instant, but for intent logs that it may leave out.
//! 2. The head is only ever replaced on condition that it is the one that the writer has read.
//! 3. No other object is written twice with different contents, or deleted while the newest head reaches it.
//! 4. The cache drops a unit only after a head that has it is recorded in the link.
//! 5. Only the link's keeper changes the cache. Readers take no lock.

mod cache;
mod changes;
mod client;
mod collection;
mod credentials;
mod eviction;
mod fetch;
mod following;
mod host;
mod link;
mod map;
mod map_update;
mod objects;
mod ownership;
#[cfg(feature = "buckets")]
mod profiles;
mod publisher;
mod ranges;
mod reading;
mod round;
#[cfg_attr(not(feature = "buckets"), path = "left_out.rs")]
mod s3;
mod segments;
mod setup;
mod status;
mod url;
mod verification;
mod writing;

use std::any::Any;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Condvar, Mutex, RwLock};

pub use credentials::Credentials;
pub(crate) use host::{Host, ThisHost};
pub(crate) use link::is_link;
#[cfg(any(test, fuzzing))]
pub(crate) use objects::{Answer, Condition, ETag, Objects, Refusal};
pub use setup::BucketOptions;
pub use status::BucketStatus;
pub(crate) use status::Watch;
pub use url::BucketUrl;
#[cfg(any(test, fuzzing))]
pub(crate) use {cache::table_offset, client::Persistence, link::SLOT_OFFSETS};

use self::cache::Cache;
use self::changes::Changes;
use self::client::Client;
use self::eviction::{Eviction, Recent};
use self::fetch::Fetcher;
use self::following::Followed;
use self::link::Link;
use self::map::Map;
use self::publisher::Queue;
use crate::crypto::random_guid;
use crate::device::{Device, Locking, Vdev};
use crate::error::as_path;
use crate::format::bucket::IMAGE_UNITS;
use crate::format::ids::Guid;
use crate::format::link::{LinkState, Role};
use crate::format::{UNIT, bytes_in};
use crate::{Error, Result};

static ON_RETRY: OnceLock<fn(&str)> = OnceLock::new();

/// Has `notify` called, with the cause, when this process begins to retry a bucket's requests.
#[doc(hidden)]
pub fn on_bucket_retry(notify: fn(&str)) {
    let _ = ON_RETRY.set(notify);
}

fn tell_of_retry(url: &str, cause: &str) {
    log::warn!("{url}: {cause}; retrying");
    ON_RETRY.get().inspect(|notify| notify(&format!("{url}: {cause}; retrying")));
}

/// What belongs to whichever thread is changing the cache.
#[derive(Default)]
struct Keeper {
    /// Set while this handle has the pool's write lock, and with it the link's.
    is_writer: bool,
    /// Whether this handle has ever found the bucket's head to be this host's.
    has_checked_head: bool,
    changes: Changes,
    eviction: Eviction,
    queue: Queue,
    /// What a scrub has mended without the write lock, by first unit.
    repairs: Vec<(u64, Vec<u8>)>,
}

/// One handle's access to a pool in a bucket.
pub(crate) struct Bucket {
    this: Weak<Self>,
    id: Guid,
    host: Arc<dyn Host>,
    link: Link,
    client: Arc<Client>,
    map: Map,
    fetcher: Fetcher,
    /// `None` if it has been deleted, and cannot be made anew while another process uses the old one.
    cache: RwLock<Option<Arc<Cache>>>,
    recent: Recent,
    followed: Mutex<Followed>,
    /// Shared by each write, and taken whole for a cut. It comes before `keeper`.
    writes: RwLock<()>,
    keeper: Mutex<Keeper>,
    /// Notified when there is something to publish, and when a round has made room or has ended.
    progress: Condvar,
    /// Why a read was given up. What has been decided since may rest on that, so no commit may follow.
    failed_read: Mutex<Option<Error>>,
}

fn cache_directory(state: &LinkState) -> PathBuf {
    let name = format!("{:016x}-{:016x}", state.head.bucket_pool.number(), state.cache.number());
    as_path(&state.settings.cache_directory).join(name)
}

/// The units of a transfer.
fn units_at(offset: u64, bytes: u64) -> Range<u64> {
    offset / UNIT as u64..offset.saturating_add(bytes) / UNIT as u64
}

impl Bucket {
    /// Opens the pool that a link stands for.
    pub(crate) fn open(host: Arc<dyn Host>, link: Arc<dyn Device>) -> Result<Arc<Self>> {
        let link = Link::new(link);
        let state = link.state()?;
        let client = setup::connect(&*host, &state.settings)?;
        if state.role == Role::Exported {
            return Err(client.error(crate::Condition::Exported.text()));
        }
        let bucket = Self::new(host, link, client);
        bucket.refresh().map(|()| bucket)
    }

    fn new(host: Arc<dyn Host>, link: Link, client: Arc<Client>) -> Arc<Self> {
        let (cache, recent, followed, writes, keeper, progress, failed_read) = Default::default();
        let bucket = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            id: random_guid(),
            map: Map::new(client.clone()),
            fetcher: Fetcher::new(client.clone()),
            host,
            link,
            client,
            cache,
            recent,
            followed,
            writes,
            keeper,
            progress,
            failed_read,
        });
        let this = bucket.this.clone();
        let _ = bucket.client.observer.set(Box::new(move |trouble| {
            this.upgrade().inspect(|bucket| bucket.record_trouble(trouble));
        }));
        bucket
    }

    fn cache(&self) -> Option<Arc<Cache>> {
        self.cache.read().clone()
    }

    /// Runs `work` as the link's keeper. `None` if another process is that, or is about to be.
    fn as_keeper<T>(&self, work: impl FnOnce(&mut Keeper) -> Result<T>) -> Result<Option<T>> {
        let mut keeper = self.keeper.lock();
        if keeper.is_writer {
            return work(&mut keeper).map(Some);
        } else if self.link.has_writer() || !self.link.try_keep()? {
            return Ok(None);
        }
        keeper.eviction.forget_size();
        let outcome = work(&mut keeper);
        self.link.stop_keeping();
        outcome.map(Some)
    }

    /// Takes up the cache that the link names, and returns whether that is fit for use.
    fn find_cache(&self) -> Result<bool> {
        let state = self.link.state()?;
        let directory = cache_directory(&state);
        let cache = match self.cache().filter(|cache| cache.directory == directory && cache.exists()) {
            Some(cache) => Some(cache),
            None => Cache::open(self.host.clone(), directory)?.map(Arc::new),
        };
        // An older copy has been put in its place. A follower's cache is brought up to date instead.
        let is_old = |cache: &Cache| cache.serial().is_some_and(|serial| serial < state.head.serial);
        let cache = cache.filter(|cache| state.role == Role::Follower || !is_old(cache));
        *self.cache.write() = cache.clone();
        Ok(cache.is_some())
    }

    /// Begins an empty cache, unless there is one. The caller must be the keeper.
    fn ensure_cache(&self) -> Result<()> {
        if self.find_cache()? {
            return Ok(());
        }
        let old = self.link.state()?;
        if old.role == Role::Owner && !old.attempts.is_empty() {
            // A head that is still on its way would change the image beneath the new cache.
            self.replace_head(|_| {})?;
        }
        self.remove_cache()?;
        let mut new = LinkState { cache: random_guid(), ..LinkState::clone(&*self.link.state()?) };
        if new.work.take().is_some() {
            (new.needs_free_space, new.swept) = (true, None);
        }
        // The link names the directory first, so that a crash leaves none that nothing will remove.
        self.link.update(|state| state.clone_from(&new))?;
        let cache = Cache::create(self.host.clone(), cache_directory(&new), new.head.serial)?;
        *self.cache.write() = Some(Arc::new(cache));
        Ok(())
    }

    fn remove_cache(&self) -> Result<()> {
        let directory = cache_directory(&*self.link.state()?);
        *self.cache.write() = None;
        self.host.remove_directory(&directory).map_err(|source| Error::of_device(&directory, source))
    }

    /// Takes up what has happened since the last call: a new cache, or on a follower a new head.
    /// The handle must be in the middle of no read that depends on the image staying as it is.
    pub(crate) fn refresh(&self) -> Result<()> {
        if self.keeper.lock().is_writer {
            return Ok(());
        }
        *self.failed_read.lock() = None;
        if !self.find_cache()? {
            // Without a cache the pool can still be read, and a writer says why there is none.
            let _ = self.as_keeper(|_| self.ensure_cache());
        }
        self.follow_if_due()
    }

    /// Fails if a read has been given up since the handle last began to read or write.
    pub(crate) fn check_reads(&self) -> Result<()> {
        self.failed_read.lock().as_ref().map_or(Ok(()), |error| Err(error.duplicate()))
    }

    /// Gives back memory that has not been used lately.
    pub(crate) fn rest(&self) {
        self.fetcher.rest();
    }

    pub(crate) fn cache_directory(&self) -> PathBuf {
        cache_directory(&self.link.last_state())
    }
}

impl Vdev {
    /// The bucket that the pool is in, if it is in one.
    pub(crate) fn bucket(&self) -> Option<Arc<Bucket>> {
        let member: Arc<dyn Any + Send + Sync> = self.member_set().open.first()?.device.clone();
        member.downcast().ok()
    }
}

impl Device for Bucket {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        Ok(self.read_units(units_at(offset, buffer.len() as u64), buffer)?)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        Ok(self.write_units(units_at(offset, bytes.len() as u64), bytes, false)?)
    }

    /// Only intent logs are written in this way.
    fn write_durably(&self, offset: u64, parts: &[&[u8]]) -> io::Result<bool> {
        let joined = (parts.len() != 1).then(|| parts.concat());
        let bytes = joined.as_deref().unwrap_or_else(|| parts[0]);
        self.write_units(units_at(offset, bytes.len() as u64), bytes, true)?;
        Ok(true)
    }

    fn flush(&self) -> io::Result<()> {
        Ok(self.flush_cache()?)
    }

    fn resize(&self, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn discard(&self, range: Range<u64>) -> io::Result<()> {
        Ok(self.free(units_at(range.start, range.end - range.start))?)
    }

    /// The units read as zeros once that has been published.
    fn zero(&self, range: Range<u64>) -> io::Result<()> {
        Ok(self.purge(units_at(range.start, range.end - range.start))?)
    }

    fn erase(&self, range: Range<u64>) -> io::Result<()> {
        Ok(self.erase_units(units_at(range.start, range.end - range.start))?)
    }

    fn length(&self) -> io::Result<u64> {
        Ok(bytes_in(IMAGE_UNITS))
    }

    fn fixed_length(&self) -> Option<u64> {
        Some(bytes_in(IMAGE_UNITS))
    }

    fn path(&self) -> &Path {
        self.link.file.path()
    }

    fn locking(&self) -> &dyn Locking {
        self.link.file.locking()
    }

    fn owner(&self) -> Option<u32> {
        self.link.file.owner()
    }

    fn identity(&self) -> Option<(u64, u64)> {
        self.link.file.identity()
    }

    fn is_writable(&self) -> bool {
        self.link.file.is_writable() && self.why_read_only().is_none()
    }

    fn why_read_only(&self) -> Option<String> {
        match &self.link.last_state().role {
            Role::Owner => None,
            Role::Follower => Some("it was imported with readonly=on".into()),
            Role::Fenced { by: Some(host) } => Some(format!("the host '{host}' has taken it over")),
            Role::Fenced { by: None } => Some("another host has taken it over".into()),
            Role::Exported => Some("it has been exported".into()),
        }
    }

    fn excuse(&self) -> Option<Error> {
        self.check_reads().err().or_else(|| self.overtaken())
    }

    fn set_ballast(&self, bytes: u64, _: u64) -> bool {
        self.cache().is_some_and(|cache| cache.set_ballast(bytes))
    }
}
