//! The I/O of each imported pool, summed over all the processes that use it.
//!
//! Every process adds what it has done to one small file for each pool, a few times a second and as it ends. The
//! counts are not in the pool, since readers write nothing there. They are only statistics, so no failure is reported.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once, PoisonError};
use std::thread;
use std::time::{Duration, SystemTime};

use cenote_store::{IoMeter, Pool};
use rustix::fs::FlockOperation;
use serde_json::json;

use crate::registry;

const PUBLISH_INTERVAL: Duration = Duration::from_millis(100);

/// The meters of this process, each with its pool's file and what could not be added to that yet.
static METERS: Mutex<Vec<(IoMeter, PathBuf, ByMember)>> = Mutex::new(Vec::new());

/// For each member's guid: reads, writes, bytes read and bytes written.
type ByMember = BTreeMap<u64, [u64; 4]>;

pub struct Counts {
    /// When the counting began, since the epoch.
    pub since: Duration,
    by_member: ByMember,
}

impl Counts {
    /// What has been added since `before`, or else since the counting began, for each second up to `now`.
    pub fn rates(&self, before: Option<&Self>, now: Duration) -> Rates {
        let mut by_member = self.by_member.clone();
        for (guid, counts) in &mut by_member {
            let old = before.and_then(|before| before.by_member.get(guid)).copied().unwrap_or_default();
            counts.iter_mut().zip(old).for_each(|(count, old)| *count = count.saturating_sub(old));
        }
        let seconds = now.saturating_sub(before.unwrap_or(self).since).as_secs_f64().max(0.001);
        Rates { seconds, by_member }
    }
}

/// The I/O of an interval.
pub struct Rates {
    seconds: f64,
    by_member: ByMember,
}

impl Rates {
    /// The reads, writes, bytes read and bytes written of some members together, for each second.
    pub fn of(&self, guids: impl Iterator<Item = u64>) -> [u64; 4] {
        let mut sum = [0; 4];
        guids.filter_map(|guid| self.by_member.get(&guid)).for_each(|counts| add(&mut sum, *counts));
        sum.map(|count| (count as f64 / self.seconds).round() as u64)
    }
}

pub fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn add(sum: &mut [u64; 4], counts: [u64; 4]) {
    sum.iter_mut().zip(counts).for_each(|(sum, count)| *sum = sum.saturating_add(count));
}

fn path_of(name: &str) -> Option<PathBuf> {
    Some(std::path::absolute(registry::home()?).ok()?.join("iostat").join(name))
}

/// Reads a file once it is locked. `None` if the lock stays taken, as it does while its holder is stopped.
fn load(mut file: &File) -> Option<Counts> {
    let try_lock = || rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive).is_ok();
    let mut tries = 0..20;
    while !try_lock() {
        tries.next()?;
        thread::sleep(Duration::from_millis(1));
    }
    let mut text = Vec::new();
    file.read_to_end(&mut text).ok()?;
    let (seconds, by_member): (f64, ByMember) =
        serde_json::from_slice(&text).unwrap_or((now().as_secs_f64(), ByMember::new()));
    Some(Counts { since: Duration::try_from_secs_f64(seconds).unwrap_or_default(), by_member })
}

fn add_to(path: &Path, news: &ByMember) -> io::Result<()> {
    let open = || File::options().read(true).write(true).create(true).truncate(false).open(path);
    let file =
        open().or_else(|error| std::fs::create_dir(path.parent().ok_or(error)?).and_then(|()| open()))?;
    let mut counts = load(&file).ok_or(io::ErrorKind::WouldBlock)?;
    news.iter().for_each(|(guid, new)| add(counts.by_member.entry(*guid).or_default(), *new));
    let text = json!([counts.since.as_secs_f64(), counts.by_member]).to_string();
    file.write_all_at(text.as_bytes(), 0).and_then(|()| file.set_len(text.len() as u64))
}

/// Adds what this process has done since the last call to the pools' files.
pub fn publish() {
    for (meter, path, unpublished) in METERS.lock().unwrap_or_else(PoisonError::into_inner).iter_mut() {
        meter.take().into_iter().for_each(|(guid, counts)| add(unpublished.entry(guid).or_default(), counts));
        if !unpublished.is_empty() && add_to(path, unpublished).is_ok() {
            unpublished.clear();
        }
    }
}

/// Counts the I/O of a handle on an imported pool.
pub fn watch(pool: &Pool) {
    static PUBLISHER: Once = Once::new();
    let Some(path) = path_of(pool.name().as_str()) else { return };
    METERS.lock().unwrap_or_else(PoisonError::into_inner).push((pool.io_meter(), path, ByMember::new()));
    let keep_publishing = || loop {
        thread::sleep(PUBLISH_INTERVAL);
        publish();
    };
    PUBLISHER.call_once(|| drop(thread::Builder::new().name("iostat".into()).spawn(keep_publishing)));
}

/// What all processes have published of a pool.
pub fn read(name: &str) -> Option<Counts> {
    match File::open(path_of(name)?) {
        Ok(file) => load(&file),
        Err(_) => Some(Counts { since: now(), by_member: ByMember::new() }),
    }
}

/// Drops a pool's counts.
pub fn remove(name: &str) {
    METERS
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .retain(|(_, path, _)| Some(path) != path_of(name).as_ref());
    let _ = path_of(name).map(std::fs::remove_file);
}

/// Begins a pool's counts afresh.
pub fn reset(name: &str) {
    remove(name);
    let _ = path_of(name).map(|path| add_to(&path, &ByMember::new()));
}
