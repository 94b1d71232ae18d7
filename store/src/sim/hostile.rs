//! Pools whose checksums all hold, and whose contents are wrong.
//!
//! Any error is a fine answer. A panic, a loop or a huge allocation is not.

use std::path::Path;

use super::disk::Disk;
use super::fuzz::{Choices, browse, forge_label_or_root, forge_metadata};
use super::image::Image;
use super::model::open_reader;
use super::operation::Operation;
use super::tests::{number_from_env, run_seed, seeds};
use super::world::World;
use super::{Verdict, memory};
use crate::crypto::Seal;
use crate::dataset::catalog::Catalog;
use crate::dataset::inherited::Reduction;
use crate::dataset::ledger::{Ledger, open_fs};
use crate::format::catalog;
use crate::format::ids::{Ino, ObjectId};
use crate::format::inode::Kind;
use crate::format::node::Key;
use crate::space::Priority;
use crate::{DestroyOptions, Name, Pool, Progress, Selection, SendOptions};

const POOLS_PER_SEED: usize = 80;

/// Makes random forgeries as the fuzz targets do, in a pool with a random history, and returns its member.
fn forge(world: &mut World) -> Verdict<Image> {
    let datasets: Vec<_> = world.model.datasets().collect();
    let freeze = || vec![world.disk.state().cache.clone()];
    Choices::random(&mut world.rng, |choices| {
        if choices.one_in(5) {
            let mut images = freeze();
            return forge_label_or_root(choices, &mut images).map(|()| images.remove(0));
        }
        let dataset = choices.pick(&datasets).parse()?;
        Ok(forge_metadata(choices, &world.pool, &dataset, freeze)?.remove(0))
    })
}

/// Lists, reads, sends, scrubs, writes and checks. True if the check had a complaint.
fn exercise(pool: &Pool, operations: &[Operation]) -> bool {
    let is_noticed = !pool.check().is_ok_and(|report| report.is_clean());
    let _ = (pool.status(), pool.history());
    let everything = Selection { depth: usize::MAX, datasets: true, snapshots: true, bookmarks: true };
    let _ = pool.list(&[pool.name().clone().into()], &everything, |entry| {
        entry.properties().iter().flatten().for_each(|property| drop(entry.get(property)));
        let _ = open_reader(pool, entry.name()).map(|reader| browse(&reader, Path::new("/"), 3));
        if let Name::Snapshot(name) = entry.name() {
            let outgoing = pool.send(name, &SendOptions::default());
            let _ = outgoing.and_then(|it| it.write_to(&mut std::io::sink(), &Progress::default()));
        }
        Ok(())
    });
    let _ = (Operation::Scrub.run(pool), pool.health());
    operations.iter().for_each(|operation| drop(operation.run(pool)));
    let _ = pool.destroy_dataset(pool.name(), &DestroyOptions { dependents: true, ..Default::default() });
    let _ = pool.check();
    is_noticed
}

/// Returns how many of the forgeries were noticed.
fn forge_and_exercise(seed: u64) -> Verdict<usize> {
    let (mut original, mut noticed) = (World::new(seed)?, 0);
    original.crashes_per_flush = 0;
    (0..30).try_for_each(|_| original.step())?;
    for _ in 0..POOLS_PER_SEED {
        let mut world = original.fork()?;
        world.rng = original.rng.fork();
        let operations: Vec<_> = (0..5).map(|_| world.random_operation()).collect();
        noticed += usize::from(memory::bounded(|| {
            // The store may refuse to commit a forgery.
            let Ok(image) = forge(&mut world) else { return false };
            Pool::open_on(Disk::new(image), world.limits).map_or(true, |mut pool| {
                pool.set_threads(1);
                exercise(&pool, &operations)
            })
        }));
    }
    Ok(noticed)
}

#[test]
fn forged_pools_cause_only_errors() {
    for seed in seeds(number_from_env("CENOTE_SIM_FORGED_SEEDS").unwrap_or(8)) {
        let noticed = run_seed("sim::hostile", seed, || forge_and_exercise(seed));
        assert!(noticed > 0, "no forgery of seed {seed} had any effect");
    }
}

#[test]
fn a_directory_with_an_entry_that_its_name_does_not_lead_to_can_be_removed() -> Verdict<()> {
    let pool = World::roomy(0)?.pool;
    let mut writer = pool.write(pool.name())?;
    writer.create_dir_all("outer/inner")?;
    writer.commit()?;

    let mut txn = pool.begin(Priority::Destroy)?;
    let mut ledger = Ledger::open(Catalog(&txn.catalog), ObjectId::ROOT)?;
    let mut fs = open_fs(txn.store(), &ledger.record.version, Seal::PLAIN, Reduction::NONE)?;
    let outer = fs.lookup(Ino::ROOT, b"outer")?.ok_or("no directory")?.ino;
    let entry = fs.tree.first(Kind::Entry.of(outer).onwards())?.ok_or("no entry")?;
    fs.tree.remove(entry.key)?;
    fs.tree.insert(entry.key.at(7), entry.value)?;
    ledger.store(&mut txn, &mut fs)?;
    txn.commit()?;

    let mut writer = pool.write_to_remove(pool.name())?;
    writer.remove_all("outer")?;
    writer.commit()?;
    assert_eq!(pool.read(&pool.name().clone().into())?.read_dir("/")?.count(), 0);
    super::mount::check(&pool)
}

#[test]
fn a_dataset_or_snapshot_with_a_huge_id_is_noticed() -> Verdict<()> {
    for kind in [catalog::Kind::Dataset, catalog::Kind::Snapshot] {
        let pool = World::roomy(0)?.pool;
        pool.snapshot(&["tank@one".parse()?], false, &[])?;
        let mut txn = pool.begin(Priority::Destroy)?;
        let item = txn.catalog.range(Key::MIN..Key::MAX).flatten().find(|item| item.key.kind == kind as u64);
        txn.catalog.insert(kind.of(ObjectId(u64::MAX)), item.ok_or("no item")?.value)?;
        txn.commit()?;
        assert!(exercise(&pool, &[]));
    }
    Ok(())
}
