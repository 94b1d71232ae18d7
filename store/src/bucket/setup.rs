//! Creating a pool's link: for a new pool, or for one that is imported. And giving one up.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

use super::client::Client;
use super::link::Link;
use super::objects::{Condition, ETag};
use super::ownership::MAX_SWAPS;
use super::s3;
use super::{Bucket, BucketUrl, Credentials, Host, cache_directory};
use crate::crypto::{ObjectSeal, random, random_guid};
use crate::device::Device;
use crate::error::as_path;
use crate::format::bucket::{Head, ObjectName};
use crate::format::ids::{Guid, Serial};
use crate::format::link::{Erasures, LinkState, Role, Settings};
use crate::{Error, Result, Secret, format_size};

const DEFAULT_CACHE_BYTES: u64 = 8 << 30;

/// How a host is to use a pool in a bucket.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BucketOptions {
    /// Where the cache makes a directory of its own. Without it, that is beside the link.
    pub cache_directory: Option<PathBuf>,
    /// The most that the cache may take. Without it, 8 GiB.
    pub cache_bytes: Option<u64>,
    /// A raw key file, under which every object is sealed. It is read whenever the pool is opened.
    pub key_file: Option<PathBuf>,
    /// Where the credentials come from.
    pub credentials: Credentials,
    /// The server's URL. Without it, that is `AWS_ENDPOINT_URL`, the profile's, or Amazon's.
    pub endpoint: Option<String>,
    /// The bucket's region. Without it, that is `AWS_REGION` or the profile's.
    pub region: Option<String>,
    /// Import the pool only to read it, beside whichever host writes it.
    pub read_only: bool,
    /// Create a pool beside other objects, or import one that another host has not exported.
    pub force: bool,
}

pub(super) fn check_cache_bytes(host: &dyn Host, bytes: u64) -> Result<()> {
    let reason = format!("must be at least {}", format_size(host.min_cache_bytes()));
    let too_small = Error::InvalidProperty { property: "cachesize".into(), reason };
    if bytes < host.min_cache_bytes() { Err(too_small) } else { Ok(()) }
}

fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).map_err(|source| Error::of_device(path, source))
}

impl BucketOptions {
    fn settings(&self, host: &dyn Host, url: &BucketUrl, links: &Path) -> Result<Settings> {
        let failed = |reason| Error::Bucket { url: url.to_string(), reason };
        let bytes = |path: &Path| Ok::<Box<[u8]>, Error>(absolute(path)?.as_os_str().as_bytes().into());
        if self.key_file.as_ref().is_some_and(|path| path.metadata().is_ok_and(|it| !it.is_file())) {
            let reason = "must be a regular file, since every command reads it".into();
            return Err(Error::InvalidProperty { property: "bucketkey".into(), reason });
        }
        let (endpoint, region) = s3::locate(self).map_err(failed)?;
        let settings = Settings {
            url: url.to_string(),
            endpoint,
            region,
            credentials: self.credentials.to_string(),
            key_file: self.key_file.as_deref().map(bytes).transpose()?,
            cache_directory: bytes(self.cache_directory.as_deref().unwrap_or(links))?,
            cache_bytes: self.cache_bytes.unwrap_or(DEFAULT_CACHE_BYTES),
        };
        check_cache_bytes(host, settings.cache_bytes).map(|()| settings)
    }
}

pub(super) fn connect(host: &dyn Host, settings: &Settings) -> Result<Arc<Client>> {
    let key = settings.key_file.as_deref().map(|path| Secret::from_file(as_path(path))).transpose()?;
    let seal = key.as_ref().map_or(Ok(ObjectSeal::PLAIN), ObjectSeal::keyed)?;
    let connected =
        host.connect(settings).map_err(|reason| Error::Bucket { url: settings.url.clone(), reason });
    connected.map(|(objects, persistence)| Arc::new(Client::new(objects, seal, &settings.url, persistence)))
}

/// Refuses a server on which two hosts could both believe that they had replaced the head.
fn probe(client: &Client) -> Result<()> {
    // With such a name, the first sweep deletes it if this process does not.
    let key = ObjectName { serial: Serial(0), segment: None, salt: random() }.to_string();
    let put = |text: &'static str, condition| client.put(&key, &Bytes::from(text), &condition);
    let fault = || {
        put("first", Condition::None)?;
        let Some((_, Some(tag))) = client.get_small(&key)? else {
            return Ok(Some("gives new objects no ETag"));
        };
        if put("second", Condition::Absent)? {
            return Ok(Some("ignores If-None-Match"));
        } else if put("third", Condition::Matches(ETag(format!("\"{:032}\"", 0))))? {
            return Ok(Some("ignores If-Match"));
        }
        put("fourth", Condition::Matches(tag))?;
        let is_replaced = client.get_small(&key)?.is_some_and(|(bytes, _)| bytes == b"fourth");
        Ok::<_, Error>((!is_replaced).then_some("refuses an If-Match that holds"))
    };
    let fault = fault()?;
    client.delete(std::slice::from_ref(&key))?;
    fault.map_or(Ok(()), |fault| {
        Err(client.error(format!(
            "the server {} {fault}; a pool needs conditional writes, to keep two hosts from writing it",
            client.server()
        )))
    })
}

/// Opens or makes a pool's link, as its keeper and only user.
fn claim_link(host: &dyn Host, links: &Path, head: &Head) -> Result<Link> {
    let links = absolute(links)?;
    host.create_directory(&links).map_err(|source| Error::of_device(&links, source))?;
    let path = links.join(format!("{:016x}", head.bucket_pool.number()));
    claim(host.open(&path, true).map_err(|source| Error::of_device(&path, source))?, &head.name)
}

fn claim(file: Arc<dyn Device>, name: &str) -> Result<Link> {
    let link = Link::new(file);
    let busy = Error::refused(name, "pool is busy: it is mounted, or another command is using it");
    if !link.is_used() && link.try_keep()? { Ok(link) } else { Err(busy) }
}

fn new_state(settings: Settings, role: Role, head: Head, is_tidy: bool) -> LinkState {
    LinkState {
        settings,
        role,
        cache: Guid::default(),
        syncs_to_bucket: head.syncs_to_bucket,
        head,
        attempts: Vec::new(),
        work: None,
        erasures: Erasures::default(),
        needs_free_space: !is_tidy,
        swept: is_tidy.then(|| crate::format::inode::Timestamp::now().seconds),
        trouble: None,
    }
}

impl Bucket {
    /// Begins an empty image, with its link in the directory `links`. The first round claims the prefix.
    pub(crate) fn create(
        host: Arc<dyn Host>,
        url: &BucketUrl,
        links: &Path,
        name: &str,
        options: &BucketOptions,
    ) -> Result<Arc<Self>> {
        let settings = options.settings(&*host, url, links)?;
        let client = connect(&*host, &settings)?;
        if options.read_only {
            return Err(Error::InvalidProperty {
                property: "readonly".into(),
                reason: "can only be given to an import".into(),
            });
        } else if client.get_small(super::client::HEAD)?.is_some() {
            return Err(client.prefix_in_use());
        }
        // Objects with the pool's own kind of name are what a killed command has left, and are swept up.
        let check_unused = |keys: Vec<String>| match keys.iter().find(|key| ObjectName::parse(key).is_none())
        {
            Some(key) => Err(client.error(format!("the prefix is in use: it is not empty, but has '{key}'"))),
            None => Ok(()),
        };
        (!options.force).then(|| client.list("", check_unused)).transpose()?;
        probe(&client)?;
        let head = Head {
            bucket_pool: random_guid(),
            name: name.into(),
            owner: Some(host.name()),
            ..Head::default()
        };
        let link = claim_link(&*host, links, &head)?;
        link.begin(LinkState { swept: None, ..new_state(settings, Role::Owner, head, true) })?;
        link.stop_keeping();
        Ok(Self::new(host, link, client))
    }

    /// Removes the cache and the link of a pool that has been destroyed, or could not be created.
    pub(crate) fn unlink(&self) -> Result<()> {
        self.remove_cache()?;
        self.host.remove_file(self.path()).map_err(|source| Error::of_device(self.path(), source))
    }

    /// Links this host to the pool at `url`, if `accept` agrees to the pool's name and the link's path.
    pub(crate) fn import(
        host: Arc<dyn Host>,
        url: &BucketUrl,
        links: &Path,
        options: &BucketOptions,
        accept: impl FnOnce(&str, &Path) -> Result<()>,
    ) -> Result<Arc<Self>> {
        let settings = options.settings(&*host, url, links)?;
        let client = connect(&*host, &settings)?;
        let found = client.head()?.ok_or_else(|| client.missing_head())?;
        let link = claim_link(&*host, links, &found.0)?;
        accept(&found.0.name, link.file.path())?;
        let (old, caches) = (link.try_state()?, as_path(&settings.cache_directory));
        host.create_directory(caches).map_err(|source| Error::of_device(caches, source))?;
        old.iter().try_for_each(|old| client.check_succession(&old.head, &found.0))?;

        let is_own = old.as_ref().is_some_and(|old| old.role == Role::Owner && old.has_sent(&found.0));
        let has_work = old.as_ref().is_some_and(|old| old.work.is_some());
        let new = match old.as_deref() {
            Some(_) if is_own && options.read_only => {
                return Err(client.error("this host has imported the pool for writing; export it first"));
            }
            Some(old) if is_own && has_work && old.settings.cache_directory != settings.cache_directory => {
                return Err(client.error(crate::Condition::CacheUnpublished.text()));
            }
            Some(old) if is_own => LinkState { settings, ..old.clone() },
            Some(_) if has_work && !options.force => {
                let reason = crate::Condition::TakenOver.text();
                return Err(client.error(reason));
            }
            _ if options.read_only => new_state(settings, Role::Follower, found.0, true),
            _ => {
                let (head, was_exported) = Self::take_ownership(&*host, &client, found, options.force)?;
                new_state(settings, Role::Owner, head, was_exported)
            }
        };
        if let Some(directory) =
            old.map(|old| cache_directory(&old)).filter(|old| !is_own || *old != cache_directory(&new))
        {
            host.remove_directory(&directory).map_err(|source| Error::of_device(&directory, source))?;
        }
        link.begin(new)?;
        let bucket = Self::new(host, link, client);
        bucket.ensure_cache()?;
        bucket.link.stop_keeping();
        bucket.refresh().map(|()| bucket)
    }

    /// Replaces the head by one that names this host. Also says whether the pool had been exported.
    fn take_ownership(
        host: &dyn Host,
        client: &Client,
        mut found: (Head, Condition),
        force: bool,
    ) -> Result<(Head, bool)> {
        for _ in 0..MAX_SWAPS {
            let (old, condition) = &found;
            if let Some(owner) = old.owner.as_ref().filter(|_| !force) {
                return Err(client.error(crate::Condition::OwnedByAnotherHost.with(&[&owner])));
            }
            let head = Head {
                serial: old.serial.next(),
                attempt: random_guid(),
                owner: Some(host.name()),
                ..old.clone()
            };
            let newest = (!client.put_head(&head, condition)?)
                .then(|| client.head()?.ok_or_else(|| client.missing_head()));
            match newest.transpose()? {
                Some(newest) if newest.0 != head => {
                    found = client.check_succession(old, &newest.0).map(|()| newest)?
                }
                _ => return Ok((head, old.owner.is_none())),
            }
        }
        Err(client.error("the host that writes the pool keeps replacing its head; try again"))
    }

    /// Whether a link says that its host may write the pool.
    pub(crate) fn is_owner(link: Arc<dyn Device>) -> Result<bool> {
        Ok(Link::new(link).state()?.role == Role::Owner)
    }

    /// Gives a pool up without a word to the bucket. Unless that is forced, it must not be this host's to write.
    pub(crate) fn abandon(host: &dyn Host, file: Arc<dyn Device>, force: bool) -> Result<()> {
        let name = Link::new(file.clone()).state()?.head.name.clone();
        let link = claim(file, &name)?;
        let state = link.state()?;
        if !force && (state.role == Role::Owner || state.work.is_some()) {
            let reason = crate::Condition::ExportLosesChanges.text();
            return Err(Error::refused(name, reason));
        }
        link.update(|state| (state.role, state.work) = (Role::Exported, None))?;
        let directory = cache_directory(&state);
        host.remove_directory(&directory).map_err(|source| Error::of_device(&directory, source))
    }
}
