//! How a pool in a bucket stands, as any process on its host can tell.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::changes::Changes;
use super::host::patience;
use super::link::Link;
use super::{Bucket, Credentials, Host, ThisHost, tell_of_retry};
use crate::device::Device;
use crate::error::as_path;
use crate::format::bytes_in;
use crate::format::inode::Timestamp;
use crate::format::link::Role;
use crate::{Error, Result};

/// Where a pool in a bucket is, and how far the bucket is behind.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BucketStatus {
    /// `s3://BUCKET/PREFIX`.
    pub url: String,
    /// The server, unless it is Amazon's.
    pub endpoint: Option<String>,
    /// Where the credentials come from.
    pub credentials: Credentials,
    /// The file of the bucket key, if the pool has one.
    pub key_file: Option<PathBuf>,
    /// The directory within which the cache has one of its own.
    pub cache_directory: PathBuf,
    /// The most that the cache may take.
    pub cache_bytes: u64,
    /// What it takes now.
    pub cached_bytes: u64,
    /// Whether `fsync` waits for the bucket.
    pub syncs_to_bucket: bool,
    /// Whether it was imported read-only.
    pub is_follower: bool,
    /// Why this host can no longer write it, if another has taken it over.
    pub fenced: Option<String>,
    /// The number of the newest publication that this host has seen.
    pub generation: u64,
    /// What the pool's objects hold, dead parts included.
    pub stored_bytes: u64,
    /// What only the cache has.
    pub unpublished_bytes: u64,
    /// How long the oldest of that has been waiting, at most.
    pub lag: Duration,
    /// Why the writer's requests are failing, if they are.
    pub trouble: Option<String>,
}

/// Lets a client that is waiting for the pool's server see whether that is waiting for the bucket.
pub(crate) struct Watch {
    link: Link,
    patience: Duration,
    /// When the client first saw the present outage.
    since: Option<Instant>,
}

impl Watch {
    pub(crate) fn of_link(path: &Path) -> Option<Self> {
        let link = Link::new(ThisHost.open(path, false).ok()?);
        Some(Self { link, patience: patience().ok()?, since: None })
    }

    /// Says so when the server is retrying, and fails once that has gone on for as long as a command retries.
    pub(crate) fn check(&mut self) -> Result<()> {
        let state = self.link.state()?;
        let (Some(cause), url) = (&state.trouble, &state.settings.url) else {
            self.since = None;
            return Ok(());
        };
        let since = self.since.get_or_insert_with(|| {
            tell_of_retry(url, cause);
            Instant::now()
        });
        if since.elapsed() < self.patience {
            return Ok(());
        }
        let reason = format!(
            "gave up after {} s, and the pool's server goes on trying: {cause}",
            since.elapsed().as_secs()
        );
        Err(Error::Bucket { url: url.clone(), reason })
    }
}

impl Bucket {
    pub(crate) fn status(&self) -> Result<BucketStatus> {
        let (state, cache) = (self.link.state()?, self.cache());
        let (settings, head) = (&state.settings, &self.published()?.head);
        let changes = state.work.and(cache.as_deref()).map(Changes::in_cache).unwrap_or_default();
        let unpublished_bytes = bytes_in(changes.dirty.count() + changes.logged.count());
        let since = state.work.filter(|_| unpublished_bytes > 0).map(|work| work.since);
        let retired_bytes: u64 = head.retired.iter().map(|retired| u64::from(retired.bytes)).sum();
        Ok(BucketStatus {
            url: settings.url.clone(),
            endpoint: settings.endpoint.clone(),
            credentials: settings.credentials.parse()?,
            key_file: settings.key_file.as_deref().map(|path| as_path(path).into()),
            cache_directory: as_path(&settings.cache_directory).into(),
            cache_bytes: settings.cache_bytes,
            cached_bytes: cache.map_or(0, |cache| cache.held_bytes()),
            syncs_to_bucket: if self.is_follower() { head.syncs_to_bucket } else { state.syncs_to_bucket },
            is_follower: self.is_follower(),
            fenced: self.fenced(),
            generation: head.serial.0,
            stored_bytes: bytes_in(head.stored_units) + retired_bytes,
            unpublished_bytes,
            lag: Duration::from_secs(
                since.map_or(0, |since| (Timestamp::now().seconds - since).max(0) as u64),
            ),
            trouble: state.trouble.clone().filter(|_| self.link.is_kept() || self.link.has_writer()),
        })
    }

    pub(crate) fn fenced(&self) -> Option<String> {
        self.why_read_only().filter(|_| matches!(self.link.last_state().role, Role::Fenced { .. }))
    }

    /// Has a server's clients find, in the link, why its requests are failing.
    pub(super) fn record_trouble(&self, trouble: Option<&str>) {
        // Clients then only wait for longer.
        if self.is_serving() && self.link.is_kept() {
            let _ = self.link.update(|state| state.trouble = trouble.map(Into::into));
        }
    }

    pub(crate) fn watch(&self) -> Watch {
        Watch {
            link: Link::new(self.link.file.clone()),
            patience: self.client.persistence.patience,
            since: None,
        }
    }
}
