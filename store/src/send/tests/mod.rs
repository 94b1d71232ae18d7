//! Pools in memory that replicate to each other.

mod bad_streams;
mod changes;
mod keys;
mod resuming;
mod sharing;
mod transfers;

use std::collections::BTreeMap;
use std::io::{Cursor, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;

use crate::device::memory::MemoryDevice;
use crate::format::Wire;
use crate::format::geometry::Geometry;
use crate::format::layout::Layout;
use crate::format::stream::{HEADER_BYTES, Message, PREAMBLE_BYTES};
use crate::sim::fuzz::{framed, frames};
use crate::tree::Limits;
use crate::{
    DatasetOptions, DestroyOptions, Entry, FileType, Name, Outgoing, Pool, PoolOptions, Progress,
    PropertyValue, ReceiveOptions, Result, Secret, Selection, SendOptions, Setting, SnapshotSelector, Writer,
};

/// A few files make a deep tree, and a receive commits every 64 KiB.
const LIMITS: Limits = Limits { node_bytes: 1024, dirty_bytes: 256, cache_bytes: 64 << 10 };
const ENCRYPTED: &[&str] = &["encryption=on", "keyformat=raw"];
const PLAINLY: ReceiveOptions = ReceiveOptions {
    force: false,
    prune: false,
    resumable: false,
    dry_run: false,
    skip_holds: false,
    naming: crate::Naming::Exact,
    settings: Vec::new(),
    excluded: Vec::new(),
};

fn forced() -> ReceiveOptions {
    ReceiveOptions { force: true, ..PLAINLY }
}

fn resumable() -> ReceiveOptions {
    ReceiveOptions { resumable: true, ..PLAINLY }
}

fn with(own: &[&str]) -> ReceiveOptions {
    ReceiveOptions { settings: settings(own), ..PLAINLY }
}

fn since(from: &str) -> SendOptions {
    SendOptions { from: Some(from.parse().unwrap()), ..Default::default() }
}

fn settings(settings: &[&str]) -> Vec<Setting> {
    settings.iter().map(|setting| setting.parse().unwrap()).collect()
}

fn secret() -> Secret {
    Secret::new([7; 32])
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, cause: &str) {
    let message = outcome.err().expect("a refusal").to_string();
    assert!(message.contains(cause), "'{message}' does not say '{cause}'");
}

fn written(outgoing: &Outgoing) -> Vec<u8> {
    let mut stream = Vec::new();
    outgoing.write_to(&mut stream, &Progress::default()).unwrap();
    assert_eq!(outgoing.measure(|_| Ok(())).unwrap(), stream.len() as u64);
    stream
}

fn rewritten(stream: &[u8], mut change: impl FnMut(&mut Message)) -> Vec<u8> {
    let mut frames = frames(stream);
    for (_, body) in frames.iter_mut().filter(|(is_record, _)| !is_record) {
        let mut message = Message::decode(body).unwrap();
        change(&mut message);
        *body = message.encode();
    }
    framed(&frames)
}

/// Lengths that end before each frame, inside its header and inside its body.
fn cuts(stream: &[u8]) -> Vec<usize> {
    let (mut cuts, mut at) = (vec![0, 5], PREAMBLE_BYTES);
    for (_, body) in frames(stream) {
        cuts.extend([at, at + 6, at + HEADER_BYTES + body.len() / 2]);
        at += HEADER_BYTES + body.len();
    }
    cuts
}

struct Site {
    device: Arc<MemoryDevice>,
    pool: Pool,
}

impl Site {
    fn new(name: &str) -> Self {
        Self::with_limits(name, Limits { dirty_bytes: 64 << 10, ..LIMITS }, &["recordsize=4K"])
    }

    fn with_limits(name: &str, limits: Limits, own: &[&str]) -> Self {
        let (device, geometry) =
            (Arc::new(MemoryDevice::default()), Geometry::with_units(Layout::MIRROR, 512, 64));
        let options = PoolOptions { settings: settings(own), ..Default::default() };
        let pool =
            Pool::create_on(|| Ok(device.clone()), geometry, limits, &name.parse().unwrap(), &options, None)
                .unwrap();
        Self { device, pool }
    }

    /// `tank/a` with the snapshots `1`, `2` and `3`, between which files come, change and go.
    fn source(own: &[&str]) -> Self {
        let site = Self::new("tank");
        site.create("tank/a", own);
        site.put("tank/a", &[("one", 70_000), ("two", 9_000), ("small", 100), ("four", 30_000)]);
        site.snapshot("tank/a@1");
        site.put("tank/a", &[("two", 20_000), ("five", 60_000)]);
        site.snapshot("tank/a@2");
        site.edit("tank/a", |writer| writer.remove("one"));
        site.snapshot("tank/a@3");
        site
    }

    /// A copy of the pool file, opened without any key.
    fn copy(&self) -> Self {
        let device = Arc::new(MemoryDevice::default());
        *device.bytes.lock() = self.device.bytes.lock().clone();
        Self { pool: Pool::open_on(device.clone(), LIMITS).unwrap(), device }
    }

    fn create(&self, name: &str, own: &[&str]) {
        let options = DatasetOptions { settings: settings(own), ..Default::default() };
        self.pool.create_dataset(&name.parse().unwrap(), &options, Some(&secret())).unwrap();
    }

    fn edit(&self, name: &str, edit: impl FnOnce(&mut Writer) -> Result<()>) {
        let mut writer = self.pool.write(&name.parse().unwrap()).unwrap();
        edit(&mut writer).unwrap();
        writer.commit().unwrap();
    }

    fn put(&self, name: &str, files: &[(&str, usize)]) {
        self.edit(name, |writer| {
            for &(path, length) in files {
                let mut bytes = vec![0; length];
                fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
                writer.create(path)?.write_all(&bytes).unwrap();
            }
            Ok(())
        });
    }

    fn snapshot(&self, name: &str) {
        self.pool.snapshot(&[name.parse().unwrap()], true, &[]).unwrap();
    }

    fn destroy_snapshot(&self, dataset: &str, short: &str) {
        let selector = SnapshotSelector::One(short.into());
        self.pool
            .destroy_snapshots(&dataset.parse().unwrap(), &[selector], &DestroyOptions::default())
            .unwrap();
    }

    fn send(&self, name: &str, options: &SendOptions) -> Vec<u8> {
        written(&self.pool.send(&name.parse().unwrap(), options).unwrap())
    }

    fn full(&self, name: &str) -> Vec<u8> {
        self.send(name, &SendOptions::default())
    }

    fn receive(&self, name: &str, options: &ReceiveOptions, stream: &[u8]) -> Result<()> {
        self.pool.receive(
            &name.parse().unwrap(),
            options,
            Cursor::new(stream.to_vec()),
            &Progress::default(),
            |_| {},
        )
    }

    /// A pool `safe` that has received a stream as `safe/a`.
    fn replica(stream: &[u8]) -> Self {
        let site = Self::with_limits("safe", LIMITS, &[]);
        site.receive("safe/a", &PLAINLY, stream).unwrap();
        site
    }

    fn get(&self, name: &str, property: &str) -> String {
        let mut value = String::new();
        let visit = |entry: &Entry<'_>| {
            value = match entry.get(&property.parse()?)?.0 {
                PropertyValue::Text(text) => text,
                PropertyValue::Bytes(number) | PropertyValue::Number(number) => number.to_string(),
                _ => "-".into(),
            };
            Ok(())
        };
        self.pool
            .list(&[name.parse().unwrap()], &Selection { datasets: true, ..Default::default() }, visit)
            .unwrap();
        value
    }

    /// Every dataset and snapshot, and what it takes.
    fn listing(&self) -> Vec<(String, PropertyValue)> {
        let (mut rows, all) =
            (Vec::new(), Selection { depth: 99, datasets: true, snapshots: true, bookmarks: false });
        let visit = |entry: &Entry<'_>| {
            entry.get(&"used".parse()?).map(|(used, _)| rows.push((entry.name().to_string(), used)))
        };
        self.pool.list(&[self.pool.name().clone().into()], &all, visit).unwrap();
        rows
    }

    fn names(&self) -> String {
        self.listing().into_iter().map(|(name, _)| name).collect::<Vec<_>>().join(" ")
    }

    /// The files at the top of a dataset or snapshot, read through a handle that knows only the secret.
    fn files(&self, name: &str) -> std::io::Result<BTreeMap<PathBuf, Vec<u8>>> {
        let (pool, name) = (Pool::open_on(self.device.clone(), LIMITS)?, name.parse::<Name>()?);
        if pool.key_request(name.dataset())?.is_some() {
            pool.unlock(name.dataset(), &secret())?;
        }
        let (reader, mut files) = (pool.read(&name)?, BTreeMap::new());
        for entry in reader.read_dir("/")? {
            let (entry, mut bytes) = (entry?, Vec::new());
            if entry.file_type == FileType::File {
                reader.open(&entry.name)?.take(1 << 24).read_to_end(&mut bytes)?;
            }
            files.insert(entry.name.into(), bytes);
        }
        Ok(files)
    }

    #[track_caller]
    fn assert_sound(&self) {
        let report = self.pool.check().unwrap();
        assert!(report.is_clean(), "{report:#?}");
    }

    #[track_caller]
    fn assert_has(&self, name: &str, source: &Self, original: &str) {
        assert!(
            self.files(name).unwrap() == source.files(original).unwrap(),
            "{name} differs from {original}"
        );
        self.assert_sound();
    }
}
