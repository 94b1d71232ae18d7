//! Shared records: their counts, damage to them and to their table, and deleting them in a full pool.

use std::path::PathBuf;

use super::*;
use crate::DestroyOptions;
use crate::format::ids::Address;
use crate::format::sharing::{Count, SharingRoot};
use crate::scrub::recount::recount;
use crate::sharing::Table;
use crate::space::Priority;
use crate::txn::Txn;

const FILE: (&str, usize) = ("/file", 40 * RECORD);
const ALL: DestroyOptions =
    DestroyOptions { recursive: true, dependents: true, dry_run: false, defer: false };

impl Fixture {
    /// With `dedup=on`, and the same file in `tank/vault` and in its child `tank/vault/twin`.
    fn with_twins() -> Self {
        let fixture = Self::new();
        fixture.pool.set(&name("tank"), &["dedup=on".parse().unwrap()]).unwrap();
        fixture.pool.create_dataset(&dataset("tank/vault/twin"), &Default::default(), None).unwrap();
        fixture.put("tank/vault", &[FILE]);
        fixture.put("tank/vault/twin", &[("/other", 3 * RECORD), FILE]);
        fixture
    }

    fn sharing(&self) -> SharingRoot {
        self.pool.store.view().unwrap().root.sharing
    }

    fn addresses(&self, name: &str) -> Vec<Address> {
        self.blocks_of(name).records.iter().map(|(_, record)| record.local.placement.address()).collect()
    }

    /// Changes the count of the first record of [`FILE`].
    fn cook(&self, change: impl FnOnce(&mut Table, Count) -> Result<()>) {
        let address = self.addresses("tank/vault")[0];
        let cook = |txn: &mut Txn| {
            let mut table = txn.blocks.table();
            let count = table.get(address)?.unwrap();
            change(&mut table, count)
        };
        self.pool.change(Priority::Grow, "cook", cook).unwrap();
    }

    #[track_caller]
    fn assert_empties(&self) {
        self.pool.destroy_dataset(&dataset("tank/vault"), &ALL).unwrap();
        assert_eq!(self.sharing(), SharingRoot::default());
        self.assert_sound();
    }
}

#[test]
fn a_scrub_reads_a_shared_record_once() {
    let fixture = Fixture::with_twins();
    assert_eq!(fixture.addresses("tank/vault"), fixture.addresses("tank/vault/twin")[3..]);
    assert_eq!(fixture.pool.status().unwrap().dedup_ratio, 83.0 / 43.0);
    let allocated = fixture.pool.status().unwrap().allocated;
    assert!(fixture.copy().scrub(false).scanned_bytes <= allocated);
    fixture.copy().assert_empties();
}

#[test]
fn a_damaged_record_is_named_in_every_file_and_is_not_shared_again() {
    let fixture = Fixture::with_twins();
    fixture.lose(&fixture.blocks_of("tank/vault").records[7].1.local.placement);
    let damaged = fixture.copy().scrub(false).damaged;
    assert_eq!(damaged.iter().map(|it| &it.name).collect::<Vec<_>>(), ["tank/vault", "tank/vault/twin"]);
    for damaged in &damaged {
        assert_eq!(fixture.pool.damaged_files(damaged).unwrap(), [PathBuf::from(FILE.0)]);
    }

    for into in ["tank/vault", "tank/vault/twin"] {
        fixture.put(into, &[FILE]);
        assert!(fixture.reads(into, FILE));
    }
    assert_eq!(fixture.addresses("tank/vault"), fixture.addresses("tank/vault/twin")[3..]);
    fixture.assert_sound();
}

#[test]
fn a_count_that_is_pointed_at_another_block_gives_no_hit() {
    let fixture = Fixture::with_twins();
    let other = fixture.blocks_of("tank/vault/twin").records.remove(0).1.local;
    fixture.cook(|table, count| {
        let old = table.get(other.placement.address())?.unwrap();
        let mut listing = count.listing.clone();
        listing.as_mut().unwrap().checksum = other.checksum;
        table.replace(Some(&old), Some(&Count { listing, ..old.clone() }))?;
        table.replace(Some(&count), Some(&Count { listing: None, ..count.clone() }))
    });
    fixture.put("tank/vault", &[FILE]);
    assert!(fixture.reads("tank/vault", FILE));
    fixture.assert_sound();
}

#[test]
fn wrong_counts_are_found_by_check_and_mended_by_a_recount() {
    type Cook = fn(&mut Table, Count) -> Result<()>;
    let cooks: [(&str, Cook); 4] = [
        ("has 2 references, and a count of 1", |table, count| table.replace(Some(&count), None)),
        ("has 2 references, and a count of 1", |table, count| {
            table.replace(Some(&count), Some(&Count { references: 1, ..count.clone() }))
        }),
        ("too high", |table, count| {
            table.replace(Some(&count), Some(&Count { references: 3, ..count.clone() }))
        }),
        ("disagree", |table, count| table.trees()[1].remove(count.index_key().unwrap()).map(drop)),
    ];
    let sound = Fixture::with_twins();
    for (expected, cook) in cooks {
        let fixture = sound.copy();
        fixture.cook(cook);
        let problems = fixture.pool.check().unwrap().problems;
        assert!(problems.iter().any(|problem| problem.contains(expected)), "{expected}: {problems:#?}");
        assert!(recount(&fixture.pool.engine).unwrap());
        fixture.assert_sound();
        assert!(fixture.sharing().listed.blocks >= 42);
        fixture.assert_empties();
    }
}

#[test]
fn losing_any_node_of_the_table_loses_no_data_and_no_space() {
    let sound = Fixture::with_twins();
    let SharingRoot { counts, index, .. } = sound.sharing();
    let nodes = [counts, index].map(|root| sound.blocks_under(&root.unwrap()).nodes).concat();
    assert!(nodes.len() > 4);
    for (at, (_, node)) in nodes.iter().enumerate() {
        let fixture = sound.copy().unlocked();
        fixture.lose(&node.local.placement);
        if at % 2 == 0 {
            assert!(fixture.scrub(false).recounted);
        }
        fixture.put("tank/vault", &[("/new", 5 * RECORD)]);
        fixture.remove("tank/vault", FILE.0);
        fixture.put("tank/vault", &[("/newer", 60 * RECORD)]);
        assert!(fixture.reads("tank/vault/twin", FILE));
        fixture.assert_sound();
        fixture.assert_empties();
    }
}

#[test]
fn references_beneath_a_lost_node_are_discounted() {
    let fixture = Fixture::with_twins();
    fixture.lose(&fixture.blocks_of("tank/vault/twin").nodes.pop().unwrap().1.local.placement);
    fixture.pool.destroy_dataset(&dataset("tank/vault/twin"), &ALL).unwrap();
    fixture.assert_sound();
    let status = fixture.pool.status().unwrap();
    assert_eq!((fixture.sharing().listed.blocks, status.dedup_ratio), (40, 1.0));
    assert!(fixture.reads("tank/vault", FILE));
}

#[test]
fn a_full_pool_removes_a_file_whose_counts_outweigh_its_reserve() {
    const LARGE: (&str, usize) = ("/large", 1500 * RECORD);
    let fixture = Fixture::with_twins();
    fixture.pool.set_size(Some(24 << 20)).unwrap();
    fixture.put("tank/vault", &[LARGE]);
    fixture.put("tank/vault/twin", &[LARGE]);
    let fits = |path: &str, length| -> std::io::Result<()> {
        let mut writer = fixture.pool.write(&dataset("tank/vault"))?;
        writer.create(path)?.write_all(&contents(path, length))?;
        Ok(writer.commit()?)
    };
    for records in [256, 16, 1] {
        (0..).find(|number| fits(&format!("/filler-{records}-{number}"), records * RECORD).is_err());
    }
    assert!(fixture.pool.status().unwrap().free < 256 << 10);

    // A reader keeps old nodes from coming back, so most releases have to wait.
    let reader = fixture.pool.read(&name("tank/vault")).unwrap();
    fixture.remove("tank/vault/twin", LARGE.0);
    assert!(fixture.sharing().backlog > 0 && fixture.pool.check().unwrap().is_clean());
    drop(reader);
    assert!(fixture.reads("tank/vault", LARGE));
    fixture.remove("tank/vault", LARGE.0);
    assert_eq!(fixture.sharing().backlog, 0);
    assert!(fixture.pool.status().unwrap().free > LARGE.1 as u64);
    fixture.assert_sound();
}
