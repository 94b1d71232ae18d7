//! Check agrees with correct space accounting, and catches what is wrong.

use super::*;
use crate::DestroyOptions;
use crate::dataset::{accounting, dead, keyring};
use crate::format::catalog::{Dead, Kind};
use crate::format::ids::{ListId, ObjectId};
use crate::space::{Priority, Stream};
use crate::txn::Txn;

/// Snapshots that each drop something, a clone and a reservation.
pub(super) fn with_history() -> Fixture {
    let fixture = Fixture::new();
    fixture.put("tank/vault", &[("/a", 20 * RECORD), ("/b", 9 * RECORD), ("/small", 100)]);
    fixture.snapshot("tank/vault@one");
    fixture.put("tank/vault", &[("/a", 7 * RECORD), ("/c", 12 * RECORD)]);
    fixture.snapshot("tank/vault@two");
    fixture.remove("tank/vault", "/c");
    fixture
        .pool
        .clone_snapshot(&"tank/vault@one".parse().unwrap(), &dataset("tank/clone"), &Default::default())
        .unwrap();
    fixture.remove("tank/clone", "/b");
    fixture.pool.set(&name("tank/clone"), &["reservation=1M".parse().unwrap()]).unwrap();
    fixture
}

#[test]
fn the_accounting_holds_through_promote_rollback_and_destroy() {
    let fixture = with_history();
    let (pool, all) = (&fixture.pool, DestroyOptions { dependents: true, ..Default::default() });
    fixture.assert_sound();
    pool.promote(&dataset("tank/clone")).unwrap();
    fixture.assert_sound();
    pool.rollback(&"tank/vault@two".parse().unwrap(), &all).unwrap();
    fixture.assert_sound();
    pool.destroy_dataset(&dataset("tank/clone"), &all).unwrap();
    fixture.assert_sound();
}

#[test]
fn each_planted_fault_is_found() {
    type Plant = fn(&mut Txn, ObjectId, &Pointer) -> Result<()>;
    fn head_list(txn: &Txn, id: ObjectId) -> Result<ListId> {
        Ok(Catalog(&txn.catalog).dataset(id)?.dead.id)
    }
    let plants: [(&str, Plant); 10] = [
        ("leaked units", |txn, _, _| {
            txn.blocks.allocator().allocate(&[], 3, Stream::Copy(0), Priority::Data).map(drop)
        }),
        ("not marked so", |txn, _, record| txn.blocks.free(&record.local.placement, record.birth())),
        ("tank/vault: referenced", |txn, id, _| {
            accounting::update(txn, id, |it| it.version.referenced.logical += 1)
        }),
        ("usedbysnapshots", |txn, id, _| {
            accounting::update(txn, id, |it| it.used_by_snapshots.allocated += 4096)
        }),
        ("tank: what its children reserve", |txn, _, _| {
            accounting::update(txn, ObjectId::ROOT, |it| it.reserved_by_children = 0)
        }),
        ("tank/vault@two: used", |txn, id, _| {
            let id = Catalog(&txn.catalog).dataset(id)?.previous.unwrap();
            let mut snapshot = Catalog(&txn.catalog).snapshot(id)?;
            snapshot.unique_bytes = 0;
            txn.catalog.put(Kind::Snapshot.of(id), &snapshot)
        }),
        // The same totals, at another birth.
        ("its dead list is not", |txn, id, _| {
            let item = txn.dead_lists.first(Key::object(head_list(txn, id)?.0))?.unwrap();
            txn.dead_lists.remove(item.key)?;
            txn.dead_lists.put(Key { kind: 1, ..item.key }, &item.value.decode::<Dead>()?)
        }),
        ("belongs to nothing", |txn, _, record| dead::add(&mut txn.dead_lists, ListId(9999), record)),
        ("matches no record", |txn, id, _| txn.catalog.put(Kind::SnapshotOrder.of(id).at(9999), &())),
        ("a key counts 3 datasets, and 2 use it", |txn, id, _| {
            keyring::retain(txn, Catalog(&txn.catalog).dataset(id)?.encryption.unwrap().key)
        }),
    ];
    let sound = with_history();
    let record = sound.blocks_of("tank/vault").records.remove(0).1;
    for (expected, plant) in plants {
        let pool = sound.copy().pool;
        let plant = |txn: &mut Txn| plant(txn, Catalog(&txn.catalog).find(&dataset("tank/vault"))?, &record);
        pool.change(Priority::Grow, "plant", plant).unwrap();
        let problems = pool.check().unwrap().problems;
        assert!(problems.iter().any(|problem| problem.contains(expected)), "{expected}: {problems:#?}");
    }
}
