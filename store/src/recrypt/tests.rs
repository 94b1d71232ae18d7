//! What a conversion does to the parts of a tree that only its key gives meaning to.

use std::collections::BTreeMap;
use std::fs;

use fastrand::Rng;

use crate::format::ids::Ino;
use crate::format::inode::{Entry, Inode, Kind, Link};
use crate::format::node::Key;
use crate::tree::{HASH_MASK, Named};
use crate::{Copier, DatasetName, Notice, Pool, PoolOptions, Progress, RecryptOptions, Secret};

/// A directory, and a name in it.
type Place = (Ino, Box<[u8]>);

/// The place and inode of every name. It checks that links and entries agree, and that sizes add up.
fn audit(pool: &Pool, name: &str) -> BTreeMap<Place, (Ino, Inode)> {
    let fs = pool.read(&name.parse().unwrap()).unwrap().fs;
    let (mut found, mut further_links) = (BTreeMap::new(), 0);
    for item in fs.tree.range(Key::object(1).start..Key::MAX).map(Result::unwrap) {
        further_links += i32::from(item.key.kind == Kind::Link as u64);
        if item.key.kind != Kind::Entry as u64 {
            continue;
        }
        let (directory, Named { index, name, value }) =
            (Ino(item.key.object), Named::<Entry>::decode(&item).unwrap());
        assert_eq!(fs.lookup(directory, &name).unwrap(), Some(value));
        let (link, inode) = (Link { directory, index }, fs.inode(value.ino).unwrap());
        if inode.first_link != Some(link) {
            assert_eq!(fs.tree.get_as(fs.link_key(value.ino, link)).unwrap(), Some(link));
            further_links -= 1;
        }
        let records = fs.records(value.ino, &inode).map(|record| record.unwrap().value);
        let allocated: u64 = records.filter_map(|value| Some(value.pointer()?.usage().allocated)).sum();
        assert_eq!(inode.allocated_bytes, allocated);
        found.insert((directory, name), (value.ino, Inode { first_link: None, ..inode }));
    }
    assert_eq!(further_links, 0, "a link names no entry");
    found
}

fn links_and_entries_agree(seed: u64) {
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(seed));
    let (tree, name): (_, DatasetName) = (directory.path().join("tree"), "tank".parse().unwrap());
    fs::create_dir_all(tree.join("sub")).unwrap();
    let path = |rng: &mut Rng| format!("{}{}", if rng.bool() { "sub/" } else { "" }, rng.u32(..24));
    for file in 0..6 {
        let first = tree.join(format!("first{file}"));
        fs::write(&first, vec![file + 1; rng.usize(..300_000)]).unwrap();
        (0..5).for_each(|_| drop(fs::hard_link(&first, tree.join(path(&mut rng)))));
    }
    let mut pool = Pool::create(directory.path().join("pool"), &name, &PoolOptions::default(), None).unwrap();
    // The mask that makes hashes collide is this thread's alone, so no worker may hash a name.
    pool.set_threads(1);
    let (mut writer, progress) = (pool.write(&name).unwrap(), Progress::default());
    let mut fail = |notice: Notice| panic!("{notice:?}");
    let mut copy = Copier { recursive: true, no_clobber: false, progress: &progress, report: &mut fail };
    writer.copy_in(&[tree.join(".")], "/", &mut copy).unwrap();
    writer.commit().unwrap();
    let mut versions = vec![name.to_string()];
    for number in 0..6 {
        versions.push(format!("tank@{number}"));
        pool.snapshot(&[versions[number + 1].parse().unwrap()], false, &[]).unwrap();
        let mut writer = pool.write(&name).unwrap();
        for _ in 0..12 {
            // Most of these names do not exist.
            let _ = if rng.u32(..6) == 0 {
                writer.remove(path(&mut rng))
            } else {
                writer.rename(path(&mut rng), path(&mut rng))
            };
        }
        writer.commit().unwrap();
    }

    let audit_all = || versions.iter().map(|version| audit(&pool, version)).collect::<Vec<_>>();
    let before = audit_all();
    for settings in [&["encryption=on", "keyformat=raw"][..], &[], &["encryption=off"]] {
        let settings = settings.iter().map(|setting| setting.parse().unwrap()).collect();
        let options = RecryptOptions { inherit: false, settings };
        pool.recrypt(&name, &options, Some(&Secret::new([7; 32])), &progress).unwrap();
        assert!(pool.erase_after_recrypt(&name, &progress).unwrap());
        assert_eq!(audit_all(), before);
    }
    assert!(pool.check().unwrap().is_clean());
}

#[test]
fn names_are_rehashed_and_their_links_follow() {
    links_and_entries_agree(0);
}

#[test]
fn so_they_do_where_hashes_collide() {
    for (seed, mask) in (1..).zip([0x300, 0xf00, 0x7f00, 0x1ff00]) {
        HASH_MASK.set(mask);
        links_and_entries_agree(seed);
    }
    HASH_MASK.set(u64::MAX);
}
