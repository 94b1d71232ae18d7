//! Pools in memory, and ways to damage them.

mod accounting;
mod limited;
mod logs;
mod loss;
mod lost_writes;
mod repair;
mod sharing;
mod tampering;

use std::io::{Read, Write};
use std::sync::Arc;

use crate::dataset::catalog::Catalog;
use crate::device::memory::MemoryDevice;
use crate::format::geometry::Geometry;
use crate::format::layout::Layout;
use crate::format::node::Key;
use crate::format::pointer::{Placement, Pointer};
use crate::tree::{Flow, Limits, NodeReader, Place, Visitor, walk};
use crate::{
    DatasetName, DatasetOptions, Name, Pool, PoolOptions, Progress, Result, ScrubOptions, ScrubReport, Secret,
};

/// Small nodes and regions, so that a few files make deep trees and a map of several pages.
const LIMITS: Limits = Limits { node_bytes: 1024, dirty_bytes: 64 << 10, cache_bytes: 64 << 10 };
const GEOMETRY: Geometry = Geometry::with_units(Layout::MIRROR, 512, 128);
const RECORD: usize = 8192;

struct Fixture {
    device: Arc<MemoryDevice>,
    pool: Pool,
}

fn dataset(name: &str) -> DatasetName {
    name.parse().unwrap()
}

fn name(name: &str) -> Name {
    name.parse().unwrap()
}

fn secret() -> Secret {
    Secret::new([7; 32])
}

/// Incompressible bytes that follow from a file's path.
fn contents(path: &str, length: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(crc32fast::hash(path.as_bytes()).into());
    (0..length).map(|_| rng.u8(..)).collect()
}

impl Fixture {
    /// A pool `tank`, with an encrypted dataset `tank/vault` that is unlocked.
    fn new() -> Self {
        let device = Arc::new(MemoryDevice::default());
        let options = PoolOptions { settings: vec!["recordsize=8K".parse().unwrap()], ..Default::default() };
        let pool = Pool::create_on(|| Ok(device.clone()), GEOMETRY, LIMITS, &dataset("tank"), &options, None)
            .unwrap();
        let settings = ["encryption=on", "keyformat=raw"].map(|setting| setting.parse().unwrap()).into();
        pool.create_dataset(
            &dataset("tank/vault"),
            &DatasetOptions { settings, ..Default::default() },
            Some(&secret()),
        )
        .unwrap();
        Self { device, pool }
    }

    /// A copy of the pool file, opened without its key.
    fn try_copy(&self) -> Result<Self> {
        Self::open(self.device.bytes.lock().clone())
    }

    fn open(bytes: Vec<u8>) -> Result<Self> {
        let device = Arc::new(MemoryDevice::default());
        *device.bytes.lock() = bytes;
        Ok(Self { pool: Pool::open_on(device.clone(), LIMITS)?, device })
    }

    fn copy(&self) -> Self {
        self.try_copy().unwrap()
    }

    fn unlocked(self) -> Self {
        self.pool.unlock(&dataset("tank/vault"), &secret()).unwrap();
        self
    }

    fn put(&self, into: &str, files: &[(&str, usize)]) {
        let mut writer = self.pool.write(&dataset(into)).unwrap();
        for &(path, length) in files {
            writer.create(path).unwrap().write_all(&contents(path, length)).unwrap();
        }
        writer.commit().unwrap();
    }

    fn remove(&self, from: &str, path: &str) {
        let mut writer = self.pool.write_to_remove(&dataset(from)).unwrap();
        writer.remove_all(path).unwrap();
        writer.commit().unwrap();
    }

    fn snapshot(&self, name: &str) {
        self.pool.snapshot(&[name.parse().unwrap()], false, &[]).unwrap();
    }

    /// Whether a file can be read. If it can, it must be right.
    fn reads(&self, from: &str, (path, length): (&str, usize)) -> bool {
        let read = || -> std::io::Result<Vec<u8>> {
            let mut bytes = Vec::new();
            self.pool.read(&name(from))?.open(path)?.read_to_end(&mut bytes)?;
            Ok(bytes)
        };
        match read() {
            Ok(bytes) => assert!(bytes == contents(path, length), "{from}:{path} has other bytes"),
            Err(error) => {
                assert!(error.to_string().contains("damaged"), "{from}:{path}: {error}");
                return false;
            }
        }
        true
    }

    fn scrub(&self, decrypt: bool) -> ScrubReport {
        self.pool.scrub(&ScrubOptions { decrypt }, &Progress::default()).unwrap()
    }

    #[track_caller]
    fn assert_sound(&self) {
        let check = self.pool.check().unwrap();
        assert!(check.is_clean(), "{check:#?}");
        let scrub = self.scrub(true);
        assert!(!scrub.has_damage() && scrub.repaired_bytes == 0 && scrub.unsaved.is_none(), "{scrub:#?}");
    }

    fn blocks_under(&self, root: &Pointer) -> Blocks {
        let mut blocks = Blocks::default();
        walk(&NodeReader::new(self.pool.store.vdev.clone(), None), root, &mut blocks).unwrap();
        blocks
    }

    fn blocks_of(&self, name: &str) -> Blocks {
        let root = |catalog: Catalog<'_>| Ok(catalog.dataset(catalog.find(&dataset(name))?)?.version.root);
        self.blocks_under(&self.pool.inspect(|catalog, _| root(catalog)).unwrap())
    }

    fn zero_unit(&self, offset: u64) {
        self.device.bytes.lock()[offset as usize..][..4096].fill(0);
    }

    /// Spoils every copy of a block.
    fn lose(&self, placement: &Placement) {
        placement.copies().for_each(|copy| self.zero_unit(GEOMETRY.offset(copy[0].address)));
    }
}

/// A tree's blocks, in key order.
#[derive(Default)]
struct Blocks {
    nodes: Vec<(Place, Pointer)>,
    records: Vec<(Key, Pointer)>,
}

impl Visitor for Blocks {
    fn enter(&mut self, pointer: &Pointer, place: &Place) -> Result<Flow> {
        self.nodes.push((*place, pointer.clone()));
        Ok(Flow::Descend)
    }

    fn record(&mut self, key: Key, pointer: &Pointer) -> Result<()> {
        self.records.push((key, pointer.clone()));
        Ok(())
    }

    fn leave(&mut self, _: &Pointer, _: &[u8]) -> Result<()> {
        Ok(())
    }
}
