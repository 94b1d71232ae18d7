//! Changes made on purpose, with every keyless checksum put right.

use std::collections::HashSet;

use super::*;
use crate::Error;
use crate::block::read_block;
use crate::dataset::accounting;
use crate::format::catalog::Version;
use crate::format::geometry::label_offsets;
use crate::format::ids::{Checksum, ObjectId};
use crate::format::node::StoredNode;
use crate::format::pointer::Local;
use crate::format::{Wire, padded};
use crate::space::Priority;

const FILE: (&str, usize) = ("/file", 3 * RECORD);

impl Fixture {
    fn stored(&self, pointer: &Pointer) -> Vec<u8> {
        read_block(&self.pool.store.vdev, &pointer.local).unwrap()
    }

    /// Overwrites every copy of a block, and returns a local half that matches.
    fn overwrite(&self, local: &Local, mut bytes: Vec<u8>) -> Local {
        assert_eq!(bytes.len(), local.placement.bytes as usize);
        let checksum = Checksum::of(&bytes);
        bytes.resize(padded(bytes.len()), 0);
        local.placement.copies().for_each(|copy| {
            self.pool.store.vdev.write_extents(copy, &bytes, crate::device::Route::Fastest).unwrap()
        });
        Local { checksum, ..local.clone() }
    }

    fn edit_version(&self, edit: impl FnOnce(&mut Version)) {
        let edit =
            |txn: &mut _| accounting::update(txn, self.vault_id(), |dataset| edit(&mut dataset.version));
        self.pool.change(Priority::Grow, "edit", edit).unwrap();
    }

    fn vault_id(&self) -> ObjectId {
        self.pool.inspect(|catalog, _| catalog.find(&dataset("tank/vault"))).unwrap()
    }

    /// Gives the first record of a one-node tree other bytes and, with `portable`, their nonce and tag too.
    fn replace_record(&self, bytes: Vec<u8>, portable: Option<&Pointer>) {
        self.repoint_record(|local| self.overwrite(local, bytes), portable);
    }

    /// Changes the pointer to the first record of a one-node tree.
    fn repoint_record(&self, change: impl FnOnce(&Local) -> Local, portable: Option<&Pointer>) {
        let Blocks { nodes, records } = self.blocks_of("tank/vault");
        let ([(_, root)], (_, record)) = (&nodes[..], &records[0]) else { panic!("the tree is one node") };
        let mut node = self.stored(root);
        let mut splice = |old: Vec<u8>, new: Vec<u8>| {
            let at = node.windows(old.len()).position(|window| window == old).unwrap();
            node[at..at + old.len()].copy_from_slice(&new);
        };
        splice(record.local.encode(), change(&record.local).encode());
        portable.inspect(|other| splice(record.portable.encode(), other.portable.encode()));
        assert!(StoredNode::decode(&node, &root.portable).is_ok());
        let local = self.overwrite(&root.local, node);
        self.edit_version(|version| version.root.local = local);
    }

    #[track_caller]
    fn assert_only_the_key_tells(&self) {
        assert!(!self.scrub(false).has_damage());
        assert!(!self.reads("tank/vault", FILE));
        assert_eq!(self.copy().scrub(true).locked, ["tank/vault"]);
        assert_eq!(self.scrub(true).damaged[0].name, "tank/vault");
        assert!(self.scrub(false).has_damage(), "a keyless scrub cannot clear what it cannot see");
    }
}

#[test]
fn a_swapped_zeroed_or_earlier_record_is_an_error() {
    let sound = Fixture::new();
    sound.put("tank/vault", &[("/file", 2 * RECORD)]);
    let earlier = sound.blocks_of("tank/vault").records.remove(0).1;
    let earlier_bytes = sound.stored(&earlier);
    sound.put("tank/vault", &[FILE]);
    let second = sound.blocks_of("tank/vault").records.remove(1).1;
    for (bytes, portable) in [
        (vec![0; RECORD], None),
        (sound.stored(&second), None),
        (sound.stored(&second), Some(&second)),
        (earlier_bytes.clone(), None),
        (earlier_bytes, Some(&earlier)),
    ] {
        let forged = sound.copy().unlocked();
        forged.replace_record(bytes, portable);
        forged.assert_only_the_key_tells();
    }
}

#[test]
fn a_record_that_opens_is_read_and_every_scrub_finds_its_wrong_checksum() {
    let sound = Fixture::new();
    sound.put("tank/vault", &[FILE]);
    for decrypt in [false, true] {
        let forged = sound.copy().unlocked();
        forged.repoint_record(|local| Local { checksum: Checksum::of(b"other"), ..local.clone() }, None);
        assert!(forged.reads("tank/vault", FILE));
        assert!(forged.scrub(decrypt).has_damage());
    }
}

#[test]
fn an_earlier_root_node_under_the_present_mac_is_an_error() {
    let fixture = Fixture::new();
    fixture.put("tank/vault", &[FILE]);
    fixture.snapshot("tank/vault@one");
    let earlier = fixture.blocks_of("tank/vault").nodes.remove(0).1;
    fixture.put("tank/vault", &[("/other", 10)]);
    fixture.edit_version(|version| version.root = earlier);
    fixture.assert_only_the_key_tells();
}

#[test]
fn a_pool_image_stored_as_a_file_is_never_adopted() {
    let (outer, inner) = (Fixture::new(), Fixture::new());
    let mut writer = outer.pool.write(&dataset("tank")).unwrap();
    writer.create("/image").unwrap().write_all(&inner.device.bytes.lock()).unwrap();
    writer.commit().unwrap();
    let guid = outer.pool.status().unwrap().guid;

    outer.zero_unit(label_offsets()[0]);
    assert_eq!(outer.copy().pool.status().unwrap().guid, guid);
    outer.zero_unit(label_offsets()[1]);
    assert!(matches!(outer.try_copy(), Err(Error::NotAPool { .. })));
}

#[test]
fn no_nonce_repeats_after_an_aborted_write_or_in_a_copied_pool() {
    let original = Fixture::new();
    let (twin, mut seen) = (original.copy().unlocked(), HashSet::new());
    let mut aborted = original.pool.write(&dataset("tank/vault")).unwrap();
    aborted.create(FILE.0).unwrap().write_all(&contents(FILE.0, 600 * RECORD)).unwrap();
    let left_behind: HashSet<Vec<u8>> = original.device.bytes.lock().chunks(4096).map(Vec::from).collect();
    drop(aborted);
    assert!(left_behind.len() > 1000);

    // The same bytes, key, txg and addresses: a keystream used twice would show as equal ciphertext.
    for fixture in [original, twin] {
        fixture.put("tank/vault", &[(FILE.0, 100 * RECORD)]);
        let Blocks { nodes, records } = fixture.blocks_of("tank/vault");
        assert!(records.iter().all(|(_, record)| !left_behind.contains(&fixture.stored(record)[..4096])));
        let pointers =
            nodes.into_iter().map(|(_, node)| node).chain(records.into_iter().map(|(_, record)| record));
        pointers.for_each(|pointer| assert!(seen.insert(pointer.portable.nonce)));
    }
}
