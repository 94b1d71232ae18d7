//! A volume as a disk of the library's, with and without a server.

use std::io::Read;

use cenote_store::{Condition, DatasetName, DestroyOptions, Error, Pool, Volume};

use crate::support::{Sandbox, noise};

const SIZE: usize = 12 << 20;

fn contents(volume: &Volume) -> Vec<u8> {
    let mut bytes = vec![1; SIZE];
    volume.read_at(&mut bytes, 0).unwrap();
    bytes
}

fn check_volume(sandbox: &Sandbox) {
    sandbox.run("cenote create -V 12M tank/disk");
    let (pool, name) =
        (Pool::open(sandbox.path("tank.pool")).unwrap(), "tank/disk".parse::<DatasetName>().unwrap());
    assert_eq!(pool.open_volume(pool.name()).err().unwrap().condition(), Some(Condition::NotAVolume));
    let volume = pool.open_volume(&name).unwrap();
    assert_eq!((volume.size().unwrap(), volume.block_size().unwrap()), (SIZE as u64, 16 << 10));
    assert_eq!(pool.open_volume(&name).err().unwrap().condition(), Some(Condition::VolumeOpen));
    assert_eq!(
        pool.destroy_dataset(&name, &Default::default()).unwrap_err().condition(),
        Some(Condition::VolumeOpen)
    );

    let (mut expected, data) = (vec![0; SIZE], noise(5 << 20, 1));
    volume.write_at(&data, 777).unwrap();
    expected[777..][..data.len()].copy_from_slice(&data);
    volume.trim(1000, 100_000).unwrap();
    expected[1000..101_000].fill(0);
    for (length, offset) in [(2, SIZE as u64 - 1), (data.len(), 8 << 20), (1, u64::MAX)] {
        assert_eq!(volume.write_at(&data[..length], offset).unwrap_err().errno(), libc::ENOSPC);
        assert_eq!(volume.read_at(&mut vec![0; length], offset).unwrap_err().errno(), libc::EINVAL);
    }
    assert!(contents(&volume) == expected);

    // A snapshot has what is not flushed yet, and a rollback shows at once.
    let snapshot = name.snapshot("a").unwrap();
    pool.snapshot(std::slice::from_ref(&snapshot), false, &[]).unwrap();
    let mut image = Vec::new();
    pool.read(&snapshot.clone().into()).unwrap().open("/").unwrap().read_to_end(&mut image).unwrap();
    assert!(image == expected);
    volume.write_at(b"undone", 0).unwrap();
    pool.rollback(&snapshot, &DestroyOptions::default()).unwrap();
    assert!(contents(&volume) == expected);

    // A copy of the pool's file is what a crash would leave. The second flush goes to the log.
    for text in [b"first", b"again"] {
        volume.write_at(text, 0).unwrap();
        volume.flush().unwrap();
        sandbox.run("cp tank.pool crashed; cenote --pool crashed cp-out tank/disk:/ - > image");
        assert_eq!(&sandbox.read("image")[..5], text);
    }
    volume.write_at(b"close", 0).unwrap();
    volume.close().unwrap();
    sandbox.run("cenote cp-out tank/disk:/ - > image; cenote set readonly=on tank/disk");
    expected[..5].copy_from_slice(b"close");
    assert!(sandbox.read("image") == expected);
    assert!(matches!(pool.open_volume(&name).unwrap().write_at(b"no", 0), Err(Error::ReadOnly { .. })));
}

#[test]
fn a_volume_is_read_and_written_at_offsets() {
    check_volume(&Sandbox::with_pool());
}

#[test]
fn a_volume_is_read_and_written_through_a_server() {
    Sandbox::with_mount().inspect(check_volume);
}

#[test]
fn dropping_a_volume_keeps_its_writes_and_frees_it_at_once() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.run("cenote create -V 12M tank/disk");
    let (pool, name) = (Pool::open(sandbox.path("tank.pool")).unwrap(), "tank/disk".parse().unwrap());
    for round in 1..6 {
        let volume = pool.open_volume(&name).unwrap();
        assert_eq!(contents(&volume)[0], round - 1);
        volume.write_at(&[round], 0).unwrap();
    }
}
