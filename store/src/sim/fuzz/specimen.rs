//! Small pools that have one of everything, for the targets to forge.

use std::io::{Cursor, Write};
use std::sync::{Arc, LazyLock};

use fastrand::Rng;

use super::prepare;
use crate::dataset::rebuild;
use crate::device::Device;
use crate::engine::{Budget, Origin};
use crate::format::geometry::Geometry;
use crate::format::inode::FileType;
use crate::format::layout::Layout;
use crate::sim::disk::{Call, Disk, Failure};
use crate::sim::image::Image;
use crate::sim::model::{ROOT, secret};
use crate::sim::mount::{EMPTY_FILE, create, mount};
use crate::sim::rig::{RECORD, noise};
use crate::sim::{Verdict, open_volume};
use crate::tree::Limits;
use crate::vfs::{Caller, Changes, Creation, Existence, Node, Vfs};
use crate::{
    DatasetOptions, Pool, PoolOptions, Progress, ReceiveOptions, RecryptOptions, Result, ScrubOptions,
    SendOptions,
};

/// Nodes are small, so that a few files make a deep tree.
const LIMITS: Limits = Limits { node_bytes: 1000, dirty_bytes: 64 << 10, cache_bytes: 256 << 10 };

/// Has files of every kind, two snapshots, a hold, a bookmark and deduplicated records.
pub(super) const FILES: &str = "tank/a";
pub(super) const ENCRYPTED: &str = "tank/a/secret";
pub(super) const VOLUME: &str = "tank/a/disk";
/// Each of these has an intent log that a crash has left.
pub(super) const LOGGED: [&str; 3] = ["tank/logged", "tank/a/secret/logged", "tank/logged/disk"];
const CLONE: &str = "tank/a/clone";
const HALF_RECEIVED: &str = "tank/partial";
const HALF_RECRYPTED: &str = "tank/recrypt";
pub(super) const DATASETS: [&str; 10] =
    [FILES, ROOT, ENCRYPTED, VOLUME, CLONE, LOGGED[0], LOGGED[1], LOGGED[2], HALF_RECEIVED, HALF_RECRYPTED];

/// The members of a pool.
#[derive(Clone)]
pub(super) struct Specimen(pub Vec<Image>);

/// One member with one region, a mirror with many, and raidz.
pub(super) static SPECIMENS: [LazyLock<Specimen>; 3] = [
    LazyLock::new(|| prepare(|| Specimen::full(Geometry::with_units(Layout::MIRROR, 2048, 32), 1))),
    LazyLock::new(|| prepare(|| Specimen::full(Geometry::with_units(Layout::MIRROR, 128, 32), 2))),
    LazyLock::new(|| {
        prepare(|| Specimen::full(Geometry::with_units(Layout { columns: 3, parity: 1 }, 510, 33), 3))
    }),
];

/// A pool that is open, and its disks.
pub(super) struct Running {
    pub pool: Pool,
    pub disks: Vec<Arc<Disk>>,
}

fn devices(disks: &[Arc<Disk>]) -> Vec<Arc<dyn Device>> {
    disks.iter().map(|disk| disk.share() as Arc<dyn Device>).collect()
}

impl Running {
    pub(super) fn empty(geometry: Geometry, members: usize) -> Result<Self> {
        let disks: Vec<_> = (0..members).map(|_| Disk::new(Image::default())).collect();
        let settings = vec!["recordsize=4K".parse()?, "compression=off".parse()?];
        let options = PoolOptions { settings, ..Default::default() };
        Pool::create_across(|| Ok(devices(&disks)), geometry, LIMITS, &ROOT.parse()?, &options, None)?;
        Self::on(disks)
    }

    pub(super) fn on(disks: Vec<Arc<Disk>>) -> Result<Self> {
        let mut pool = Pool::open_across(devices(&disks), LIMITS)?;
        pool.set_threads(1);
        Ok(Self { pool, disks })
    }

    /// What its disks hold, as if its process had been killed.
    pub(super) fn freeze(&self) -> Specimen {
        Specimen(self.disks.iter().map(|disk| disk.state().cache.clone()).collect())
    }
}

/// Mounts a dataset as a server with little memory does.
pub(super) fn small_mount(pool: &Pool, name: &str) -> Result<Vfs> {
    pool.engine.serve_within(Budget(128 << 10));
    mount(pool, &name.parse()?)
}

pub(super) fn create_dataset(pool: &Pool, name: &str, settings: &[&str]) -> Result<()> {
    let settings = settings.iter().map(|it| it.parse()).collect::<Result<_>>()?;
    pool.create_dataset(&name.parse()?, &DatasetOptions { settings, ..Default::default() }, Some(&secret()))
}

pub(super) fn store(pool: &Pool, dataset: &str, path: &str, bytes: &[u8]) -> Verdict<()> {
    let mut writer = pool.write(&dataset.parse()?)?;
    writer.create(path)?.write_all(bytes)?;
    Ok(writer.commit()?)
}

pub(super) fn send(pool: &Pool, snapshot: &str, options: &SendOptions) -> Result<Vec<u8>> {
    let mut stream = Vec::new();
    pool.send(&snapshot.parse()?, options)?.write_to(&mut stream, &Progress::default()).map(|()| stream)
}

pub(super) fn receive(pool: &Pool, target: &str, options: &ReceiveOptions, stream: &[u8]) -> Result<()> {
    pool.receive(&target.parse()?, options, Cursor::new(stream.to_vec()), &Progress::default(), |_| {})
}

/// Makes each kind of item that a dataset's tree has. With `syncs`, each change becomes a frame of the log.
fn make_files(vfs: &Vfs, rng: &mut Rng, syncs: bool) -> Result<()> {
    let sync = || if syncs { vfs.handle.sync() } else { Ok(()) };
    let make = |name: &[u8], file_type, target| {
        let new = Creation { file_type, mode: 0o755, target, ..EMPTY_FILE };
        vfs.create(Node::ROOT, Some(name), &new).map(|stat| stat.node)
    };
    let file = create(vfs, "file")?;
    vfs.write(file, 0, &noise(rng, 3 * RECORD), Origin::Program, None)?;
    sync()?;
    let (directory, small) = (make(b"directory", FileType::Directory, b"")?, create(vfs, "small")?);
    make(b"symlink", FileType::Symlink, b"directory/link")?;
    vfs.link(file, directory, b"link")?;
    vfs.write(small, 0, b"in the leaf", Origin::Program, None)?;
    let root = Caller { uid: 0, gid: 0, process: 0 };
    vfs.set_xattr(file, b"user.note", Some(b"value"), Existence::Either, &root)?;
    // The entries are the owner, user 7, the group, the mask and others, each with its rights and id.
    let entries = [0x01, 0x02, 0x04, 0x10, 0x20].map(|tag| [tag, 0, 5, 0, 7, 0, 0, 0]);
    let acl = [&[2, 0, 0, 0], entries.as_flattened()].concat();
    vfs.set_xattr(directory, crate::fs::DEFAULT_ACL, Some(&acl), Existence::Either, &root)?;
    sync()?;
    vfs.write(file, 100, b"changed", Origin::Program, None)?;
    vfs.zero(file, RECORD as u64, RECORD as u64, true)?;
    vfs.set_attributes(file, &Changes { size: Some(2 * RECORD as u64 + 900), ..Default::default() })?;
    create(vfs, "orphan")?;
    vfs.remove(Node::ROOT, b"orphan", false)?;
    sync()
}

/// Gives a pool the tree of datasets beneath [`FILES`], with the snapshots `@1` and `@2`.
pub(super) fn populate(running: Running) -> Verdict<Running> {
    let (pool, rng) = (&running.pool, &mut Rng::with_seed(0));
    create_dataset(pool, FILES, &["dedup=on", "quota=64M", "org:note=text"])?;
    create_dataset(
        pool,
        ENCRYPTED,
        &["encryption=aes-128-gcm", "keyformat=raw", "compression=lz4", "copies=2"],
    )?;
    create_dataset(pool, VOLUME, &["volsize=64K", "volblocksize=4K", "compression=zstd-1"])?;
    let (shared, text) = (noise(rng, RECORD).repeat(2), b"compressible ".repeat(900));
    for name in [FILES, ENCRYPTED] {
        let vfs = small_mount(pool, name)?;
        make_files(&vfs, rng, false).and_then(|()| vfs.close())?;
    }
    let volume = open_volume(pool, VOLUME)?;
    volume.write(5000, &text).and_then(|()| volume.handle.close())?;
    drop(volume);
    store(pool, FILES, "shared", &shared)?;
    pool.snapshot(&[format!("{FILES}@1").parse()?], true, &["org:why=first".parse()?])?;
    pool.hold("keep", &format!("{ENCRYPTED}@1").parse()?, false)?;
    pool.bookmark(&format!("{FILES}@1").parse()?, &format!("{FILES}#mark").parse()?)?;
    pool.clone_snapshot(&format!("{FILES}@1").parse()?, &CLONE.parse()?, &DatasetOptions::default())?;
    store(pool, FILES, "file", &shared)?;
    store(pool, ENCRYPTED, "file", &text)?;
    pool.snapshot(&[format!("{FILES}@2").parse()?], true, &[])?;
    store(pool, FILES, "directory/latest", &noise(rng, 5000))?;
    Ok(running.freeze().open()?)
}

impl Specimen {
    pub(super) fn open(&self) -> Result<Running> {
        Running::on(self.0.iter().cloned().map(Disk::new).collect())
    }

    /// A populated pool in which a receive, a `recrypt` and three mounts have been cut short.
    fn full(geometry: Geometry, members: usize) -> Verdict<Self> {
        let running = populate(Running::empty(geometry, members)?)?;
        let (pool, progress, rng) = (&running.pool, &Progress::default(), &mut Rng::with_seed(1));
        pool.unlock(&ENCRYPTED.parse()?, &secret())?;
        let stream = send(pool, &format!("{FILES}@1"), &SendOptions::default())?;
        let resumable = ReceiveOptions { resumable: true, ..Default::default() };
        receive(pool, HALF_RECEIVED, &resumable, &stream[..stream.len() - 200]).err().ok_or("not cut")?;
        create_dataset(pool, LOGGED[0], &[])?;
        create_dataset(pool, LOGGED[1], &[])?;
        create_dataset(pool, LOGGED[2], &["volsize=64K", "volblocksize=4K", "refreservation=none"])?;
        create_dataset(pool, HALF_RECRYPTED, &[])?;
        for snapshot in ["1", "2"] {
            store(pool, HALF_RECRYPTED, snapshot, &noise(rng, 5000))?;
            pool.snapshot(&[format!("{HALF_RECRYPTED}@{snapshot}").parse()?], false, &[])?;
        }
        pool.scrub(&ScrubOptions::default(), progress)?;
        running
            .disks
            .iter()
            .for_each(|disk| disk.state().failure = Some(Failure { call: Call::Flush, after: 2 }));
        let cut = pool.recrypt(&HALF_RECRYPTED.parse()?, &encrypt()?, Some(&secret()), progress);
        cut.err().ok_or("the recrypt has finished")?;

        let running = running.freeze().open()?;
        let job =
            running.pool.inspect(|catalog, _| rebuild::job(catalog, catalog.find(&HALF_RECRYPTED.parse()?)?));
        job?.ok_or("the recrypt has not begun")?;
        let mounts = [small_mount(&running.pool, LOGGED[0])?, small_mount(&running.pool, LOGGED[1])?];
        let volume = open_volume(&running.pool, LOGGED[2])?;
        // The first `fsync` commits, and makes the log.
        mounts.iter().try_for_each(|vfs| create(vfs, "first").and_then(|_| vfs.handle.sync()))?;
        volume.write(0, &noise(rng, 9000)).and_then(|()| volume.flush())?;
        mounts.iter().try_for_each(|vfs| make_files(vfs, rng, true))?;
        volume.write(3000, &noise(rng, 2000)).and_then(|()| volume.flush())?;
        Ok(running.freeze())
    }
}

pub(super) fn encrypt() -> Result<RecryptOptions> {
    Ok(RecryptOptions { inherit: false, settings: vec!["encryption=on".parse()?, "keyformat=raw".parse()?] })
}
