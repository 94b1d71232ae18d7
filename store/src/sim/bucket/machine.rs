//! A simulated host: its link and its cache on hostile disks, its connection, and what may befall it.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};
use tempfile::NamedTempFile;

use super::service::{Change, Service};
use crate::bucket::{Answer, Bucket, Condition, ETag, Host, Objects, Persistence, Refusal};
use crate::device::{Device, Locking};
use crate::format::geometry::Geometry;
use crate::format::layout::Layout;
use crate::format::link::Settings;
use crate::sim::disk::Disk;
use crate::sim::image::Image;
use crate::sim::model::ROOT;
use crate::tree::Limits;
use crate::{BucketOptions, BucketUrl, Pool, PoolOptions, Result};

const LINKS: &str = "/links";
/// The bucket key of a site that has one.
pub(in crate::sim) const BUCKET_KEY: [u8; 32] = [9; 32];

/// What the machines of one run have in common.
pub(in crate::sim) struct Site {
    pub service: Mutex<Service>,
    pub options: BucketOptions,
    limits: Limits,
    _key: NamedTempFile,
}

impl Site {
    pub(in crate::sim) fn new(rng: &mut Rng, cache_bytes: u64, is_keyed: bool) -> Arc<Self> {
        let key = NamedTempFile::new().expect("a temporary file");
        std::fs::write(&key, BUCKET_KEY).expect("a temporary file");
        let options = BucketOptions {
            cache_directory: Some("/caches".into()),
            cache_bytes: Some(cache_bytes),
            key_file: is_keyed.then(|| key.path().into()),
            ..Default::default()
        };
        let limits = Limits {
            node_bytes: 800 << rng.u32(..4),
            dirty_bytes: 8192 << rng.u32(..6),
            cache_bytes: 8192 << rng.u32(..6),
        };
        let service = Mutex::new(Service::new(rng.fork(), [0, 5, 20][rng.usize(..3)]));
        Arc::new(Self { service, options, limits, _key: key })
    }
}

pub(in crate::sim) enum Mishap {
    /// Each file is left with some of what was not flushed.
    PowerCut(Rng),
    /// The process dies, and the host's page cache lives on.
    Kill,
    /// The bucket goes out of reach, for longer than a command waits.
    Outage,
    /// The machine stands still while this runs.
    Stall(Box<dyn FnOnce() + Send>),
}

type Files = BTreeMap<PathBuf, Arc<Disk>>;

#[derive(Default)]
struct State {
    files: Files,
    /// What is to happen, and how many calls pass before that. Only a crash counts calls to disks.
    coming: Option<(Mishap, u32)>,
    is_cut_off: bool,
    /// The files as a crash has left them. The threads of the dead process go on with `files`.
    remains: Option<Files>,
}

impl State {
    /// Counts a call, and returns what the machine is to stand still for.
    fn tick(&mut self, is_request: bool) -> Option<Box<dyn FnOnce() + Send>> {
        let counts = |mishap: &Mishap| is_request || matches!(mishap, Mishap::PowerCut(_) | Mishap::Kill);
        let (_, calls) = self.coming.as_mut().filter(|(mishap, _)| counts(mishap))?;
        if *calls > 0 {
            *calls -= 1;
            return None;
        }
        let (mishap, _) = self.coming.take()?;
        self.suffer(mishap)
    }

    fn suffer(&mut self, mut mishap: Mishap) -> Option<Box<dyn FnOnce() + Send>> {
        let left = |(path, disk): (&PathBuf, &Arc<Disk>)| match &mut mishap {
            Mishap::PowerCut(rng) => Some((path.clone(), Disk::new(disk.take_points().1.crash(rng)))),
            Mishap::Kill => Some((path.clone(), disk.fork())),
            Mishap::Outage | Mishap::Stall(_) => None,
        };
        self.remains = self.files.iter().map(left).collect();
        match mishap {
            Mishap::Stall(meanwhile) => return Some(meanwhile),
            _ => self.is_cut_off = true,
        }
        None
    }
}

#[derive(Clone)]
pub(in crate::sim) struct Machine {
    pub site: Arc<Site>,
    name: &'static str,
    state: Arc<Mutex<State>>,
}

fn url() -> BucketUrl {
    "s3://simulated/pool".parse().expect("a URL")
}

fn single_threaded(mut pool: Pool) -> Pool {
    pool.set_threads(1);
    pool
}

impl Machine {
    pub(in crate::sim) fn new(site: &Arc<Site>, name: &'static str) -> Self {
        Self { site: site.clone(), name, state: Arc::default() }
    }

    pub(in crate::sim) fn create(&self) -> Result<Pool> {
        // The cache never drops its first table, so the reserve pushes the data out of that.
        let geometry = Geometry::with_units(Layout::MIRROR, 1024, 512);
        let options = PoolOptions { settings: vec!["recordsize=4K".parse()?], ..Default::default() };
        let create =
            || Bucket::create(Arc::new(self.clone()), &url(), LINKS.as_ref(), ROOT, &self.site.options);
        Pool::create_in(create, geometry, self.site.limits, &ROOT.parse()?, &options, None)
            .map(single_threaded)
    }

    pub(in crate::sim) fn import(&self, change: impl FnOnce(&mut BucketOptions)) -> Result<Pool> {
        let mut options = self.site.options.clone();
        change(&mut options);
        self.pool(Bucket::import(Arc::new(self.clone()), &url(), LINKS.as_ref(), &options, |_, _| Ok(()))?)
    }

    /// Opens the pool that it has created or imported, as each command does.
    pub(in crate::sim) fn open_pool(&self) -> Result<Pool> {
        let link = self.state.lock().files.keys().find(|path| path.starts_with(LINKS)).cloned();
        let link = self.open(&link.expect("the machine has a link"), false).expect("the link exists");
        self.pool(Bucket::open(Arc::new(self.clone()), link)?)
    }

    fn pool(&self, bucket: Arc<Bucket>) -> Result<Pool> {
        Pool::open_across(vec![bucket], self.site.limits).map(single_threaded)
    }

    pub(super) fn expect(&self, mishap: Mishap, after_calls: u32) {
        self.state.lock().coming = Some((mishap, after_calls));
    }

    /// Calls off the mishap that was expected, and returns whether it has struck already.
    pub(super) fn call_off(&self) -> bool {
        self.state.lock().coming.take().is_none()
    }

    pub(in crate::sim) fn suffer(&self, mishap: Mishap) {
        self.state.lock().suffer(mishap);
    }

    pub(super) fn has_crashed(&self) -> bool {
        self.state.lock().remains.is_some()
    }

    /// Ends an outage, or starts the machine again after a crash.
    pub(in crate::sim) fn recover(&mut self) {
        let mut state = self.state.lock();
        let Some(files) = state.remains.take() else { return state.is_cut_off = false };
        drop(state);
        self.state = Arc::new(Mutex::new(State { files, ..State::default() }));
    }

    /// A machine at `site` that starts from what this one has written.
    pub(in crate::sim) fn copy_to(&self, site: &Arc<Site>) -> Self {
        let files = self.state.lock().files.iter().map(|(path, disk)| (path.clone(), disk.fork())).collect();
        Self {
            site: site.clone(),
            name: self.name,
            state: Arc::new(Mutex::new(State { files, ..State::default() })),
        }
    }

    /// Its link, and the first file of its cache.
    pub(in crate::sim) fn link_and_cache(&self) -> Option<(Arc<Disk>, Arc<Disk>)> {
        let state = self.state.lock();
        let find = |is_link| state.files.iter().find(|(path, _)| path.starts_with(LINKS) == is_link);
        Some((find(true)?.1.clone(), find(false)?.1.clone()))
    }

    pub(super) fn delete_cache(&self) {
        self.state.lock().files.retain(|path, _| path.starts_with(LINKS));
    }

    /// Overwrites about one unit in `one_in` of its cache.
    pub(super) fn damage_cache(&self, rng: &mut Rng, one_in: u32) {
        for (_, disk) in self.state.lock().files.iter().filter(|(path, _)| !path.starts_with(LINKS)) {
            let after = |&at: &u64| disk.next_data(at + crate::format::bytes_in(1));
            let held: Vec<_> = std::iter::successors(disk.next_data(0), after).collect();
            for at in held.into_iter().filter(|_| rng.u32(..one_in) == 0) {
                disk.write(at, &[0x55; crate::format::UNIT]).expect("the disk is sound");
            }
        }
    }

    /// Counts a call that changes a disk. No crash comes between two files while the guard is held.
    fn enter(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.tick(false);
        state
    }

    /// A mishap may strike before the request leaves, or before its reply comes.
    fn request<T>(&self, send: impl FnOnce(&mut Service) -> Answer<T>) -> Answer<T> {
        let pass = || {
            let stall = self.state.lock().tick(true);
            stall.into_iter().for_each(|meanwhile| meanwhile());
            if self.state.lock().is_cut_off { Err(Refusal::Lasting("cut off".into())) } else { Ok(()) }
        };
        pass()?;
        let answer = send(&mut self.site.service.lock());
        pass().and(answer)
    }
}

impl Objects for Machine {
    fn get(&self, key: &str, range: Range<u64>, _: Duration) -> Answer<(Vec<u8>, Option<ETag>)> {
        self.request(|service| service.get(key, range))
    }

    fn put(&self, key: &str, bytes: Bytes, condition: Condition, _: Duration) -> Answer<()> {
        self.request(|service| service.change(Change::Put { key: key.into(), bytes, condition }))
    }

    fn delete(&self, keys: &[String], _: Duration) -> Answer<()> {
        self.request(|service| service.change(Change::Delete(keys.into())))
    }

    fn list(&self, folder: &str, after: Option<&str>, _: Duration) -> Answer<Vec<String>> {
        self.request(|service| service.list(folder, after))
    }

    fn server(&self) -> String {
        "simulated".into()
    }
}

impl Host for Machine {
    fn connect(&self, _: &Settings) -> Result<(Box<dyn Objects>, Persistence), String> {
        let patience = Duration::from_secs(3600);
        Ok((
            Box::new(self.clone()),
            Persistence { patience, first_pause: Duration::from_micros(10), uploads: 2 },
        ))
    }

    fn name(&self) -> String {
        self.name.into()
    }

    fn min_cache_bytes(&self) -> u64 {
        0
    }

    fn create_directory(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn remove_directory(&self, path: &Path) -> io::Result<()> {
        self.enter().files.retain(|own, _| !own.starts_with(path));
        Ok(())
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.remove_directory(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        let state = self.state.lock();
        let names = state.files.keys().filter_map(|path| path.strip_prefix(directory).ok());
        Ok(names.map(|name| name.to_string_lossy().into()).collect())
    }

    fn open(&self, path: &Path, creates: bool) -> io::Result<Arc<dyn Device>> {
        let mut state = self.state.lock();
        if creates {
            state.files.entry(path.into()).or_insert_with(|| Disk::new(Image::default()));
        }
        let disk = state.files.get(path).ok_or(ErrorKind::NotFound)?.share();
        Ok(Arc::new(File { machine: self.clone(), disk, path: path.into() }))
    }
}

/// One handle on one of a machine's files.
struct File {
    machine: Machine,
    disk: Arc<Disk>,
    path: PathBuf,
}

impl File {
    fn change<T>(&self, call: impl FnOnce(&Disk) -> T) -> T {
        let (_whole, outcome) = (self.machine.enter(), call(&self.disk));
        self.disk.state().points.clear();
        outcome
    }
}

impl Device for File {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.disk.read(offset, buffer)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.change(|disk| disk.write(offset, bytes))
    }

    fn write_durably(&self, offset: u64, parts: &[&[u8]]) -> io::Result<bool> {
        let bytes = parts.concat();
        self.write(offset, &bytes)?;
        self.change(|disk| disk.flush_range(offset..offset + bytes.len() as u64)).map(|()| true)
    }

    fn flush(&self) -> io::Result<()> {
        self.change(Disk::flush)
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        self.change(|disk| disk.resize(bytes))
    }

    fn discard(&self, range: Range<u64>) -> io::Result<()> {
        self.change(|disk| disk.discard(range))
    }

    fn length(&self) -> io::Result<u64> {
        self.disk.length()
    }

    fn next_data(&self, offset: u64) -> Option<u64> {
        self.disk.next_data(offset)
    }

    fn held_bytes(&self) -> u64 {
        self.disk.held_bytes()
    }

    fn set_ballast(&self, bytes: u64, sharers: u64) -> bool {
        self.disk.set_ballast(bytes, sharers)
    }

    fn path(&self) -> &Path {
        &self.path
    }

    fn locking(&self) -> &dyn Locking {
        self.disk.locking()
    }
}
