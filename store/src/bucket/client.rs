//! A pool's objects: requests that are retried through an outage, and contents that are checked.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::objects::{Answer, Condition, ETag, Objects, Refusal};
use crate::crypto::{Chunks, ObjectSeal, random};
use crate::format::bucket::{Head, HeadEnvelope, MAX_PAGE_BYTES, ObjectName};
use crate::format::frame::Rejected;
use crate::{Damage, Error, Fault, Result};

pub(super) const HEAD: &str = "head";

/// A first try may take this long, and a second more for each `SLOWEST_RATE` bytes. Each later try may take twice as long.
const FIRST_TIME: Duration = Duration::from_secs(10);
const SLOWEST_RATE: u64 = 256 << 10;
const MAX_DOUBLINGS: u32 = 4;
/// A request that has failed this often is trouble. A single failure is routine.
const ROUTINE_FAILURES: u32 = 2;
/// What is taken to be the size of a head or a page, to time its request.
const SMALL_BYTES: u64 = 256 << 10;

/// How hard a request is tried.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Persistence {
    /// How long failures may go on before a command gives up.
    pub patience: Duration,
    /// The wait before the second try. It doubles, up to 32 times this.
    pub first_pause: Duration,
    /// How many objects are uploaded at a time.
    pub uploads: usize,
}

/// Hears why requests have begun to fail, and `None` when one succeeds again.
type Observer = Box<dyn Fn(Option<&str>) + Send + Sync>;

pub(super) struct Client {
    objects: Box<dyn Objects>,
    seal: ObjectSeal,
    url: String,
    pub persistence: Persistence,
    /// Set in a server, whose requests are tried for as long as it takes.
    pub is_tireless: AtomicBool,
    pub observer: OnceLock<Observer>,
    /// When requests began to fail, and when one last did.
    outage: Mutex<Option<Range<Instant>>>,
}

impl Client {
    pub(super) fn new(
        objects: Box<dyn Objects>,
        seal: ObjectSeal,
        url: &str,
        persistence: Persistence,
    ) -> Self {
        let (is_tireless, observer, outage) = Default::default();
        Self { objects, seal, url: url.into(), persistence, is_tireless, observer, outage }
    }

    pub(super) fn error(&self, reason: impl Into<String>) -> Error {
        Error::Bucket { url: self.url.clone(), reason: reason.into() }
    }

    pub(super) fn server(&self) -> String {
        self.objects.server()
    }

    fn damage(&self, fault: Fault, key: &str, offset: u64) -> Error {
        Error::Damaged(Damage { fault, location: Some((format!("{}/{key}", self.url).into(), offset)) })
    }

    /// The error for a part of an object that fails its tag.
    pub(super) fn altered(&self, name: &ObjectName, offset: u64) -> Error {
        let fault = if self.seal.is_keyed() { Fault::Authentication } else { Fault::Checksum };
        self.damage(fault, &name.to_string(), offset)
    }

    fn tell(&self, trouble: Option<&str>) {
        self.observer.get().inspect(|observe| observe(trouble));
    }

    /// Notes a failure, and returns how long requests have been failing.
    fn note_failure(&self, cause: &str) -> Duration {
        let (mut outage, now) = (self.outage.lock(), Instant::now());
        // A handle that gave up long ago is patient again.
        let known = outage.take().filter(|outage| now - outage.end < 2 * self.persistence.patience);
        if known.is_none() {
            super::tell_of_retry(&self.url, cause);
        }
        let since = known.map_or(now, |outage| outage.start);
        *outage = Some(since..now);
        drop(outage);
        self.tell(Some(cause));
        now - since
    }

    /// Makes a request that moves about `bytes`. The inner error is `Missing` or `Conflict`.
    fn ask<T>(&self, bytes: u64, request: impl Fn(&dyn Objects, Duration) -> Answer<T>) -> Result<Answer<T>> {
        let (first_time, start) = (FIRST_TIME + Duration::from_secs(bytes / SLOWEST_RATE), Instant::now());
        let (mut failures, mut timeouts) = (0, 0);
        loop {
            let (time, began) = (first_time * (1 << timeouts), Instant::now());
            let cause = match request(&*self.objects, time) {
                Err(Refusal::Lasting(cause)) if !self.is_tireless.load(Relaxed) => {
                    return Err(self.error(cause));
                }
                Err(Refusal::Lasting(cause) | Refusal::Passing(cause)) => cause,
                answer => {
                    let outage = self.outage.lock().take();
                    outage.inspect(|_| self.tell(None));
                    return Ok(answer);
                }
            };
            failures += 1;
            // Only a transfer can be too slow for its time. A small request that takes so long is lost.
            timeouts =
                (timeouts + u32::from(began.elapsed() >= time && bytes > SMALL_BYTES)).min(MAX_DOUBLINGS);
            if failures > ROUTINE_FAILURES || began.elapsed() >= FIRST_TIME || self.outage.lock().is_some() {
                let failing = self.note_failure(&cause).max(start.elapsed());
                if failing >= self.persistence.patience && !self.is_tireless.load(Relaxed) && timeouts != 1 {
                    return Err(self.error(format!("gave up after {} s: {cause}", failing.as_secs())));
                }
            }
            std::thread::sleep(self.persistence.first_pause * (1 << (failures - 1).min(5)));
        }
    }

    /// A whole small object and its version, if it exists.
    pub(super) fn get_small(&self, key: &str) -> Result<Option<(Vec<u8>, Option<ETag>)>> {
        Ok(self.ask(SMALL_BYTES, |objects, time| objects.get(key, 0..MAX_PAGE_BYTES, time))?.ok())
    }

    /// As much of `range` as a segment or page has, still sealed.
    pub(super) fn get(&self, name: &ObjectName, range: Range<u64>) -> Result<Vec<u8>> {
        let key = name.to_string();
        let answer =
            self.ask(range.end - range.start, |objects, time| objects.get(&key, range.clone(), time))?;
        answer.map(|(bytes, _)| bytes).map_err(|_| self.damage(Fault::MissingObject, &key, range.start))
    }

    /// Returns false if the condition did not hold. An earlier try of the same write may be the reason.
    pub(super) fn put(&self, key: &str, bytes: &Bytes, condition: &Condition) -> Result<bool> {
        let put = |objects: &dyn Objects, time| objects.put(key, bytes.clone(), condition.clone(), time);
        match self.ask(bytes.len() as u64, put)? {
            Ok(()) => Ok(true),
            Err(_) if *condition != Condition::None => Ok(false),
            Err(_) => Err(self.error(format!("{} has refused to store '{key}'", self.server()))),
        }
    }

    pub(super) fn delete(&self, keys: &[String]) -> Result<()> {
        const KEYS_PER_REQUEST: usize = 1000;
        keys.chunks(KEYS_PER_REQUEST).try_for_each(|keys| {
            self.ask(keys.len() as u64 * SMALL_BYTES / 16, |objects, time| objects.delete(keys, time))
                .map(drop)
        })
    }

    /// Shows `visit` all keys in a folder, some at a time.
    pub(super) fn list(&self, folder: &str, mut visit: impl FnMut(Vec<String>) -> Result<()>) -> Result<()> {
        let mut after: Option<String> = None;
        loop {
            let keys = self.ask(SMALL_BYTES, |objects, time| objects.list(folder, after.as_deref(), time))?;
            let keys = keys.map_err(|_| self.error(format!("{} cannot list the bucket", self.server())))?;
            match keys.iter().max().filter(|last| Some(*last) > after.as_ref()) {
                Some(last) => after = Some(last.clone()),
                None => return Ok(()),
            }
            visit(keys)?;
        }
    }

    pub(super) fn chunks(&self, name: &ObjectName) -> Chunks {
        self.seal.object(&name.to_string(), &name.salt)
    }

    /// The head, with the condition under which it is still the head.
    pub(super) fn head(&self) -> Result<Option<(Head, Condition)>> {
        self.get_small(HEAD)?.map(|stored| self.open_head(stored)).transpose()
    }

    /// The same with one request. `None` if that has failed.
    pub(super) fn try_head(&self) -> Option<Result<Option<(Head, Condition)>>> {
        match self.objects.get(HEAD, 0..MAX_PAGE_BYTES, FIRST_TIME) {
            Ok(stored) => Some(self.open_head(stored).map(Some)),
            Err(refusal) => (refusal == Refusal::Missing).then_some(Ok(None)),
        }
    }

    fn open_head(&self, (bytes, tag): (Vec<u8>, Option<ETag>)) -> Result<(Head, Condition)> {
        let rejected = |rejected| match rejected {
            Rejected::Newer(newer) => newer.into(),
            Rejected::Foreign => self.error("its object 'head' is not that of a cenote pool"),
            Rejected::Damaged | Rejected::Malformed => self.damage(Fault::Malformed("head"), HEAD, 0),
        };
        let envelope = HeadEnvelope::from_bytes(&bytes).map_err(rejected)?;
        let bad_key = |reason: &str| Error::InvalidSecret { reason: format!("{}: {reason}", self.url) };
        let contents = self.seal.object(HEAD, &envelope.salt).open_whole(envelope.chunks.into());
        let contents = match (contents, envelope.is_keyed, self.seal.is_keyed()) {
            (_, true, false) => return Err(bad_key("the pool is sealed, and needs its bucketkey")),
            (_, false, true) => {
                return Err(bad_key("a bucketkey was given, but the pool is not sealed with one"));
            }
            (None, true, _) => return Err(bad_key("wrong bucketkey, or the pool's head has been altered")),
            (contents, ..) => contents.ok_or_else(|| rejected(Rejected::Damaged))?,
        };
        let tag = tag.ok_or_else(|| self.error(format!("{} gives its objects no ETag", self.server())))?;
        Ok((Head::from_bytes(&contents).map_err(rejected)?, Condition::Matches(tag)))
    }

    /// As [`Self::put`].
    pub(super) fn put_head(&self, head: &Head, condition: &Condition) -> Result<bool> {
        let salt = random();
        let chunks = self.seal.object(HEAD, &salt).seal_whole(&head.to_bytes()).into();
        let envelope = HeadEnvelope { is_keyed: self.seal.is_keyed(), salt, chunks };
        self.put(HEAD, &envelope.to_bytes().into(), condition)
    }
}
