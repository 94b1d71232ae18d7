//! Members that are real files and loop devices.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::source::is_cached;
use super::{Buffer, Device, FileDevice, Lock, Source, WRITER_LOCK};
use crate::format::UNIT;
use crate::skip::requires;
use crate::{Copier, Pool, PoolOptions, Progress};

/// A scratch directory, and a script that undoes what was set up in it.
struct Scratch {
    directory: TempDir,
    undo: &'static str,
}

impl Scratch {
    fn new(set_up: &str, undo: &'static str) -> Option<Self> {
        let scratch = Self { directory: TempDir::new().unwrap(), undo };
        let is_ready = scratch.succeeds(set_up);
        requires(is_ready, format!("the right and the tools to run: {set_up}")).then_some(scratch)
    }

    /// The file `disk`, a link `loop` to a loop device over it, and a second `node` for that device.
    fn with_loop() -> Option<Self> {
        let set_up = "truncate -s 16M disk && device=$(losetup -f --show disk) && ln -s $device loop &&
            cp -a $device node && head -c 1 node";
        Self::new(set_up, "umount m; losetup -d $(readlink loop)")
    }

    fn succeeds(&self, script: &str) -> bool {
        Command::new("sh")
            .args(["-c", script])
            .current_dir(&self.directory)
            .output()
            .unwrap()
            .status
            .success()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn open(&self, name: &str) -> FileDevice {
        FileDevice::open(&self.path(name)).unwrap()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.succeeds(self.undo);
    }
}

fn try_write_lock(device: &FileDevice) -> io::Result<bool> {
    device.locking().try_lock(WRITER_LOCK, Lock::Exclusive)
}

#[test]
fn locks_show_through_every_way_to_reach_a_disk() {
    let Some(scratch) = Scratch::with_loop() else { return };
    let devices = ["loop", "node", "disk"].map(|name| scratch.open(name));
    for (holder, number) in devices.iter().zip(1..) {
        assert!(holder.locking().try_lock(number, Lock::Shared).unwrap());
        for other in devices.iter().filter(|other| other.path() != holder.path()) {
            assert_eq!(other.locking().lowest_lock(number..number + 1).unwrap(), Some(number));
            assert!(!other.locking().try_lock(number, Lock::Exclusive).unwrap());
            assert_eq!(other.disk_identity(), holder.disk_identity());
        }
        assert_eq!(holder.locking().lowest_lock(number..number + 1).unwrap(), None);
    }
}

#[test]
fn a_block_device_has_one_writer() {
    let Some(scratch) = Scratch::with_loop() else { return };
    let (first, second) = (scratch.open("loop"), scratch.open("node"));
    let claim = || {
        let flags = rustix::fs::OFlags::EXCL | rustix::fs::OFlags::CLOEXEC;
        rustix::fs::open(scratch.path("node"), flags, rustix::fs::Mode::empty())
    };
    assert!(try_write_lock(&first).unwrap() && !try_write_lock(&second).unwrap());
    assert_eq!(claim().unwrap_err(), rustix::io::Errno::BUSY);
    first.locking().try_lock(WRITER_LOCK, Lock::Released).unwrap();

    // A process that another test is starting can keep the old claim for a moment.
    let other_program = (0..5000).find_map(|_| {
        std::thread::sleep(std::time::Duration::from_millis(1));
        claim().ok()
    });
    assert!(other_program.is_some() && !try_write_lock(&second).unwrap());
    assert_eq!(first.locking().lowest_lock(WRITER_LOCK..WRITER_LOCK + 1).unwrap(), None);
    drop(other_program);
    second.locking().wait_lock(WRITER_LOCK).unwrap();
    assert_eq!(claim().unwrap_err(), rustix::io::Errno::BUSY);
}

#[test]
fn what_the_kernel_has_attached_or_mounted_is_not_written() {
    let Some(scratch) = Scratch::with_loop() else { return };
    let refusal = |name| try_write_lock(&scratch.open(name)).unwrap_err().to_string();
    assert!(refusal("disk").contains("loop device over the same file"));
    assert!(scratch.succeeds("mkdir m && mkfs.ext4 -q loop && mount loop m"));
    assert!(refusal("node").contains("mounted"));
}

#[test]
fn a_block_device_that_grows_is_followed() {
    let Some(scratch) = Scratch::with_loop() else { return };
    let pool = Pool::create(scratch.path("loop"), &"tank".parse().unwrap(), &PoolOptions::default(), None);
    let pool = pool.unwrap();
    assert!(pool.status().unwrap().size < 16 << 20);
    assert!(scratch.succeeds("truncate -s 64M disk && losetup -c $(readlink loop)"));
    assert!(pool.status().unwrap().size > 48 << 20);

    // The root keeps the new length for the time when this member is away.
    pool.snapshot(&["tank@grown".parse().unwrap()], false, &[]).unwrap();
    assert_eq!(pool.store.view().unwrap().root.members[0].fixed_length, Some(64 << 20));
}

#[test]
fn ballast_lets_a_write_succeed_on_a_host_that_others_have_filled() {
    let Some(scratch) = Scratch::new("mkdir h && mount -t tmpfs -o size=32M none h", "umount -l h") else {
        return;
    };
    let pool = Pool::create(scratch.path("h/pool"), &"tank".parse().unwrap(), &PoolOptions::default(), None);
    let vdev = pool.unwrap().store.vdev.clone();
    let limit = vdev.host_limit(&vdev.groups()[0]);
    let holds = |bytes| vdev.set_ballast(bytes, &[]) > 0;
    assert!(!holds(64 << 20) && holds(8 << 20) && holds(4 << 20));
    assert_eq!(vdev.host_limit(&vdev.groups()[0]), limit);
    assert_eq!(fs::read_dir(scratch.path("h")).unwrap().count(), 1);

    assert!(!scratch.succeeds("cat /dev/zero > h/junk"));
    assert!(holds(4 << 20) && !holds(5 << 20));
    let (device, bytes) = (vdev.members().next().unwrap(), vec![1; 1 << 20]);
    device.write(40 << 20, &bytes).unwrap();
    device.write_vectored(41 << 20, &bytes.chunks(4096).collect::<Vec<_>>()).unwrap();
    device.preallocate(42 << 20..44 << 20).unwrap();
    assert_eq!(device.write(44 << 20, &bytes).unwrap_err().kind(), ErrorKind::StorageFull);
}

#[test]
fn a_reopened_descriptor_has_locks_of_its_own() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let reading = FileDevice::from_file(File::open(&file).unwrap(), file.path()).unwrap();
    let writing = FileDevice::from_file(file.reopen().unwrap(), Path::new("elsewhere")).unwrap();
    let reopened =
        |device: &FileDevice| FileDevice::from_file(device.reopen().unwrap(), file.path()).unwrap();
    assert!(!reading.is_writable() && !reopened(&reading).is_writable());
    assert!(try_write_lock(&writing).unwrap() && !try_write_lock(&reopened(&writing)).unwrap());
}

/// A file system with direct I/O, mounted on `m`.
fn with_ext4() -> Option<Scratch> {
    let set_up = "truncate -s 64M disk && mkfs.ext4 -q disk && mkdir m && mount -o loop disk m";
    let scratch = Scratch::new(set_up, "umount m")?;
    fs::write(scratch.path("m/probe"), [0; UNIT]).unwrap();
    // Without it the tests still run, on the page cache alone.
    requires(scratch.open("m/probe").has_direct_io(), "direct I/O on ext4");
    Some(scratch)
}

#[test]
fn direct_and_buffered_writes_are_seen_by_every_kind_of_read() {
    let Some(scratch) = with_ext4() else { return };
    let writer = FileDevice::create(&scratch.path("m/member")).unwrap();
    let reader = FileDevice::open(&scratch.path("m/member")).unwrap();
    let (mut model, mut rng) = (vec![0; 8 << 20], fastrand::Rng::with_seed(1));
    let mut buffer = Buffer::new(4 << 20).unwrap();
    writer.resize(model.len() as u64).unwrap();
    for step in 0..60 {
        let (start, length) = (rng.usize(..1024) * UNIT, rng.usize(1..1024) * UNIT);
        let (offset, bytes) = (start as u64, &mut buffer[..length]);
        bytes.chunks_mut(512).for_each(|sector| sector.fill(rng.u8(..)));
        let is_done = match step % 3 {
            0 => writer.write_direct(offset, bytes).unwrap(),
            1 => writer.write_durably(offset, &[&bytes[..UNIT], &bytes[UNIT..]]).unwrap(),
            _ => false,
        };
        assert_eq!(is_done, step % 3 < 2 && writer.has_direct_io());
        if !is_done {
            writer.write(offset, bytes).unwrap();
        }
        model[start..][..length].copy_from_slice(bytes);
        let start = rng.usize(..1024) * UNIT;
        if step % 2 == 0 || !reader.read_direct(start as u64, &mut buffer).unwrap() {
            reader.read(start as u64, &mut buffer).unwrap();
        }
        assert!(buffer[..] == model[start..][..buffer.len()], "step {step}");
    }
    assert!(
        !writer.write_direct(0, &buffer[1..=UNIT]).unwrap(),
        "unaligned memory is left to the page cache"
    );
    writer.flush().unwrap();
}

#[test]
fn a_source_reads_the_same_whatever_is_cached_and_long_reads_cache_nothing() {
    const PIECE: usize = 1 << 20;
    let Some(scratch) = with_ext4() else { return };
    let (path, mut model) = (scratch.path("m/source"), vec![0; 4 * PIECE + 100]);
    fastrand::Rng::with_seed(3).fill(&mut model);
    fs::write(&path, &model).unwrap();
    assert!(scratch.succeeds("umount m && mount -o loop disk m"));
    let (source, mut buffer) = (Source::new(File::open(&path).unwrap()), Buffer::new(2 * PIECE).unwrap());
    let member = FileDevice::open(&path).unwrap();

    source.read(0, &mut buffer[..PIECE]).unwrap();
    assert!(buffer[..PIECE] == model[..PIECE]);
    assert_eq!(is_cached(&source.file, PIECE as u64 / 2).unwrap(), !member.has_direct_io());

    // This change is only in the page cache, within a piece whose end is not.
    model[PIECE..][..UNIT].fill(7);
    member.write(PIECE as u64, &[7; UNIT]).unwrap();
    assert!(is_cached(&source.file, PIECE as u64 + 1).unwrap());
    for (start, length) in [(PIECE, PIECE), (2 * PIECE + 1, PIECE), (3 * PIECE, PIECE + 100)] {
        source.read(start as u64, &mut buffer[..length]).unwrap();
        assert!(buffer[..length] == model[start..][..length], "{length} bytes at {start}");
    }
    assert_eq!(source.read(3 * PIECE as u64, &mut buffer).unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

#[test]
fn a_copy_that_fills_the_host_between_direct_writes_keeps_the_files_before() {
    let Some(scratch) = with_ext4() else { return };
    let name = "tank".parse().unwrap();
    let pool = Pool::create(scratch.path("m/pool"), &name, &PoolOptions::default(), None).unwrap();
    let mut noise = vec![0; 80 << 20];
    fastrand::Rng::with_seed(2).fill(&mut noise);
    let sources = [("fits", &noise[..9 << 20]), ("too-large", &noise[..])]
        .map(|(name, bytes)| fs::write(scratch.path(name), bytes).map(|()| scratch.path(name)).unwrap());
    let (progress, mut report) = (Progress::default(), |_| {});
    let mut writer = pool.write(&name).unwrap();
    let refusal = writer.copy_in(&sources, "/", &mut Copier::new(&progress, &mut report)).unwrap_err();
    assert!(refusal.is_out_of_space(), "{refusal}");
    writer.commit().unwrap();
    let (reader, mut kept) = (pool.read(&name.into()).unwrap(), Vec::new());
    reader.copy_to_stream("/fits", &mut kept, &mut Copier::new(&progress, &mut report)).unwrap();
    assert!(kept == noise[..9 << 20] && reader.metadata("/too-large").is_err());
}
