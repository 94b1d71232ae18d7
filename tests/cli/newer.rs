//! Pools, streams and key backups that a newer cenote has written. They are forged from docs/format.md.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::support::{Sandbox, noise};

const UNIT: usize = 4096;
/// Where a frame has its version, and the features that it takes to read it.
const VERSION_AT: usize = 12;
const FEATURES_AT: usize = 16;
/// A list of one feature, with three bytes of data.
const FEATURES: &[u8] = b"\x01\x07example\x03abc";

fn reseal(frame: &mut [u8]) {
    let crc = crc32fast::hash(&frame[VERSION_AT..]);
    frame[8..VERSION_AT].copy_from_slice(&crc.to_le_bytes());
}

/// Changes both copies of one of the first units of a member.
fn forge(sandbox: &Sandbox, member: &str, number: usize, change: impl FnOnce(&mut [u8])) {
    let file = File::options().read(true).write(true).open(sandbox.path(member)).unwrap();
    let mut unit = [0; UNIT];
    file.read_exact_at(&mut unit, (number * UNIT) as u64).unwrap();
    change(&mut unit);
    reseal(&mut unit);
    for copy in [number, number + 256] {
        file.write_all_at(&unit, (copy * UNIT) as u64).unwrap();
    }
}

/// Changes the newest root alone, so that there are older ones to fall back to.
fn forge_root(sandbox: &Sandbox, member: &str, change: impl FnOnce(&mut [u8])) {
    // The low bits of a generation are in its first byte, which follows the pool's guid.
    let witnessed = sandbox.read(member)[5 * UNIT + FEATURES_AT + 1 + 8];
    forge(sandbox, member, 1 + usize::from(witnessed % 4), change);
}

fn with_version(frame: &mut [u8]) {
    frame[VERSION_AT] = 2;
}

/// The features overwrite the start of the body, which they are free to redefine.
fn with_read_feature(frame: &mut [u8]) {
    frame[FEATURES_AT..][..FEATURES.len()].copy_from_slice(FEATURES);
}

/// A root ends with a pointer's last extent, and in a pool that shares nothing, 9 empty fields of which the
/// last is the list of features. The first of them says that there are no dead lists.
fn with_write_feature(root: &mut [u8]) {
    let last = root.iter().rposition(|&byte| byte != 0).unwrap() + 9;
    root[last..][..FEATURES.len()].copy_from_slice(FEATURES);
}

#[test]
fn a_pool_that_cannot_be_read_is_refused_by_name_and_left_alone() {
    let version = "the pool has format version 2, and this cenote reads version 1; use a newer cenote";
    let feature = "the pool uses the feature 'example', which this cenote lacks; use a newer cenote";
    for (change, cause) in [(with_version as fn(&mut [u8]), version), (with_read_feature, feature)] {
        for is_in_label in [false, true] {
            let sandbox = Sandbox::with_pool();
            match is_in_label {
                true => forge(&sandbox, "tank.pool", 0, change),
                false => forge_root(&sandbox, "tank.pool", change),
            }
            let before = sandbox.read("tank.pool");
            for command in ["list tank", "create tank/new", "pool scrub tank", "pool import tank.pool"] {
                let (status, printed) = sandbox.outcome(&format!("cenote {command}"));
                assert!(status == 1 && printed.contains(cause), "{command}: {status}, {printed}");
            }
            assert!(sandbox.read("tank.pool") == before);
        }
    }
}

#[test]
fn a_newer_root_on_one_member_is_enough() {
    let sandbox = Sandbox::new();
    sandbox.run("cenote pool create tank mirror a b");
    forge_root(&sandbox, "b", with_read_feature);
    let (status, printed) = sandbox.outcome("cenote create tank/new");
    assert!(status == 1 && printed.contains("uses the feature 'example'"), "{printed}");
}

#[test]
fn an_intact_root_that_makes_no_sense_is_not_overwritten() {
    let sandbox = Sandbox::with_pool().left_damaged();
    forge_root(&sandbox, "tank.pool", |root| root[FEATURES_AT + 1..].fill(0xff));
    let before = sandbox.read("tank.pool");
    sandbox.run("cenote list tank");
    let (status, printed) = sandbox.outcome("cenote create tank/new");
    assert!(status == 1 && printed.contains("the pool is read-only"), "{printed}");
    assert!(sandbox.read("tank.pool") == before);
}

#[test]
fn a_feature_for_writers_leaves_the_pool_readable_and_untouched() {
    let (sandbox, contents) = (Sandbox::new(), noise(50_000, 1));
    sandbox.write("file", &contents);
    sandbox.run("cenote pool create tank mirror a b; cenote cp-in file tank; cenote snapshot tank@1");
    for member in ["a", "b"] {
        forge_root(&sandbox, member, with_write_feature);
    }
    // Damage that a read or a scrub would otherwise repair.
    let mut damaged = sandbox.read("a");
    let record = damaged.windows(32).position(|window| window == &contents[..32]).unwrap();
    damaged[record] ^= 1;
    sandbox.write("a", &damaged);
    let other = sandbox.read("b");

    let cause =
        "the pool is read-only: it uses the feature 'example', which this cenote lacks; use a newer cenote";
    let printed = sandbox.run("cenote cp-out tank:/file - | cmp - file");
    assert_eq!(printed, format!("warning: 'tank': {cause}\n"));
    sandbox.run("cenote send tank@1 > stream; cenote pool check tank");
    let (_, printed) = sandbox.outcome("cenote pool scrub tank");
    assert!(printed.contains("repaired 0") && printed.contains("could be repaired"), "{printed}");
    for command in ["create tank/new", "rm tank:/file", "receive tank/new < stream", "pool destroy tank"] {
        let (status, printed) = sandbox.outcome(&format!("cenote {command}"));
        let is_named = printed.lines().any(|line| line.starts_with("cannot") && line.ends_with(cause));
        assert!(status == 1 && is_named, "{command}: {printed}");
    }
    assert!(sandbox.read("a") == damaged && sandbox.read("b") == other);
}

/// A stream with one more message, before its frame `at`.
fn with_message(stream: &[u8], at: usize, message: &[u8]) -> Vec<u8> {
    let (mut frames, mut rest) = (Vec::new(), &stream[12..]);
    while let Some((header, after)) = rest.split_first_chunk::<13>() {
        let body;
        (body, rest) = after.split_at(u32::from_le_bytes(header[1..5].try_into().unwrap()) as usize);
        frames.push((header[0], body));
    }
    frames.insert(at, (0, message));
    let (mut forged, mut chain) = (stream[..12].to_vec(), crc32fast::Hasher::new());
    for (kind, body) in frames {
        let fields =
            [&[kind][..], &(body.len() as u32).to_le_bytes(), &crc32fast::hash(body).to_le_bytes()].concat();
        chain.update(&fields);
        forged.extend([&fields, &chain.clone().finalize().to_le_bytes()[..], body].concat());
    }
    forged
}

#[test]
fn streams_and_key_backups_are_refused_by_name() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("file", noise(50_000, 1));
    sandbox.run(
        "cenote cp-in file tank/plain; cenote snapshot tank/plain@1; cenote send tank/plain@1 > stream
         cenote backup-key tank/vault backup",
    );
    let (stream, requires) = (sandbox.read("stream"), [&[4], FEATURES].concat());
    sandbox.write("version", [&stream[..8], &[2], &stream[9..]].concat());
    sandbox.write("first", with_message(&stream, 0, &requires));
    sandbox.write("midway", with_message(&stream, 2, &requires));
    sandbox.write("optional", with_message(&stream, 2, b"\xffanything"));
    let mut backup = sandbox.read("backup");
    with_read_feature(&mut backup);
    reseal(&mut backup);
    sandbox.write("backup", backup);
    for (command, cause) in [
        ("receive tank/new < version", "the stream has format version 2, and this cenote reads version 1"),
        ("receive tank/new < first", "the stream uses the feature 'example'"),
        ("receive tank/new < midway", "the stream uses the feature 'example'"),
        ("restore-key tank/vault backup", "the key backup uses the feature 'example'"),
    ] {
        let (status, printed) = sandbox.outcome(&format!("cenote {command}"));
        assert!(status == 1 && printed.contains(cause), "{command}: {printed}");
    }
    sandbox.run("cenote receive tank/new < optional; cenote cp-out tank/new:/file - | cmp - file");
}
