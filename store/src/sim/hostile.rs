//! Pools whose checksums all hold, and whose contents are wrong.
//!
//! Any error is a fine answer. A panic, a loop or a huge allocation is not.

use std::io::Read;
use std::path::Path;

use fastrand::Rng;

use super::Verdict;
use super::disk::Disk;
use super::memory::LARGEST_BYTES;
use super::model::open_reader;
use super::operation::Operation;
use super::tests::{number_from_env, run_seed, seeds};
use super::world::World;
use crate::block::{Contents, read_block};
use crate::crypto::{Envelope, Seal};
use crate::dataset::catalog::Catalog;
use crate::dataset::destroy::Doomed;
use crate::dataset::inherited::Reduction;
use crate::dataset::ledger::{Ledger, open_fs};
use crate::format::catalog::Kind;
use crate::format::geometry::{label_offsets, root_offsets};
use crate::format::label::Label;
use crate::format::node::{Key, StoredNode};
use crate::format::pointer::Copies;
use crate::format::pointer::Pointer;
use crate::format::spacemap::{PageId, page_checksum};
use crate::format::tests::mutate;
use crate::format::{UNIT, Wire, padded};
use crate::space::Priority;
use crate::tree::{Item, Tree, Value};
use crate::txn::Txn;
use crate::{Copier, DestroyOptions, Name, Pool, Progress, Reader, Result, Selection, SendOptions};

const POOLS_PER_SEED: usize = 80;
const MAX_ALLOCATION_BYTES: usize = 32 << 20;

/// A mutation that still decodes.
fn mutated<T: Wire>(rng: &mut Rng, value: &T) -> T {
    std::iter::repeat_with(|| T::decode(&mutate(rng, &value.encode()))).flatten().next().expect("endless")
}

/// Changes, moves or removes one item.
fn forge_item(rng: &mut Rng, tree: &mut Tree) -> Result<()> {
    let items = tree.range(Key::MIN..Key::MAX).collect::<Result<Vec<_>>>()?;
    let items: Vec<_> = items.into_iter().filter(|item| item.key.kind != Kind::History as u64).collect();
    let (Some(Item { key, value }), Some(other)) = (rng.choice(&items), rng.choice(&items)) else {
        return Ok(());
    };
    let (key, value) = match (rng.u32(..10), value) {
        (0, _) => return tree.remove(*key).map(drop),
        (1, _) => (mutated(rng, key), value.clone()),
        (2, _) => (other.key, value.clone()),
        (3, _) => (key.at([u64::MAX, u64::MAX - 1, 1 << 60, 1][rng.usize(..4)]), value.clone()),
        (_, Value::Bytes(bytes)) => (*key, Value::Bytes(mutate(rng, bytes).into())),
        (_, Value::Record(pointer)) => (*key, Value::Record(Box::new(mutated(rng, &**pointer)))),
    };
    tree.insert(key, value).map(drop)
}

/// Stores a mutation of a plain node, with its checksum and tag made to fit.
fn forge_node(rng: &mut Rng, txn: &Txn, node: &Pointer) -> Result<Pointer> {
    let mut block = mutate(rng, &read_block(&txn.store().vdev, &node.local)?);
    let mut portable = node.portable.clone();
    if let Ok(StoredNode { shape, payload, .. }) = StoredNode::decode(&block, &portable) {
        let payload = &mut payload.to_vec();
        Seal::PLAIN.seal(&mut [Envelope { portable: &mut portable, associated: shape, payload }]);
    }
    let size = block.len().max(portable.payload_bytes as usize + 1);
    block.resize(padded(size), 0);
    let local =
        txn.blocks.write_blocks(Contents::DatasetNode, Copies::TWO, txn.txg(), &block, &[size])?.remove(0);
    Ok(Pointer { portable, local })
}

/// Mutates something that is reached through a pointer.
fn forge_trees(world: &mut World) -> Result<()> {
    let (rng, mut txn) = (&mut world.rng, world.pool.begin(Priority::Destroy)?);
    let datasets: Vec<_> = world.model.datasets().collect();
    let name = datasets[rng.usize(..datasets.len())].parse()?;
    let id = Catalog(&txn.catalog).find(&name)?;
    let mut dataset = Catalog(&txn.catalog).dataset(id)?;
    match rng.u32(..14) {
        12 => forge_item(rng, txn.blocks.table().trees()[0])?,
        13 => forge_item(rng, txn.blocks.table().trees()[1])?,
        0..3 => forge_item(rng, &mut txn.catalog)?,
        3 => forge_item(rng, &mut txn.dead_lists)?,
        4 => {
            // Leaves jobs in the reclaim queue, for the forgery to hit or mislead.
            let options = DestroyOptions { dependents: true, ..Default::default() };
            Doomed::dataset(Catalog(&txn.catalog), &name, &options)?.remove(&mut txn)?;
            forge_item(rng, &mut txn.catalog)?;
        }
        5..9 => {
            let seal = world.pool.unlocked.seal(Catalog(&txn.catalog), id, &dataset)?;
            let mut fs = open_fs(txn.store(), &dataset.version, seal, Reduction::NONE)?;
            forge_item(rng, &mut fs.tree)?;
            Ledger::open(Catalog(&txn.catalog), id)?.store(&mut txn, &mut fs)?;
        }
        9 => txn.catalog.put(Kind::Dataset.of(id), &mutated(rng, &dataset))?,
        10 => {
            dataset.version.root = forge_node(rng, &txn, &dataset.version.root)?;
            txn.catalog.put(Kind::Dataset.of(id), &dataset)?;
        }
        _ => {
            let root = txn.root.catalog.as_ref().map(|root| forge_node(rng, &txn, root)).transpose()?;
            txn.catalog = txn.store().pool_tree(root);
        }
    }
    txn.commit()
}

/// Mutates the label, the newest root or the top of the space map.
fn forge_fixed(world: &mut World) -> Result<()> {
    let (mut root, label) = (world.pool.store.view()?.root, world.pool.store.vdev.label());
    let (rng, image) = (&mut world.rng, &mut world.disk.state().cache);
    match rng.u32(..6) {
        0 => {
            let geometry = mutated(rng, &label.geometry);
            image.overwrite(&label_offsets(), &Label { geometry, ..label.clone() }.to_unit());
        }
        1 | 2 => {
            let offsets = label.geometry.page_offsets(PageId::top(root.space.regions), root.space.top.slot);
            let (start, rest) = image.unit(offsets[0] / UNIT as u64).split_at(80);
            let mut page = [&mutate(rng, start), rest].concat();
            page.resize(UNIT, 0);
            image.overwrite(&offsets, &page);
            root.space.top.checksum = page_checksum(&page);
        }
        3 => root.space = mutated(rng, &root.space),
        _ => root = mutated(rng, &root),
    }
    image.overwrite(&root_offsets(root.generation), &root.to_unit().expect("it is small"));
    Ok(())
}

/// Reads to a bounded depth and length, since a forged tree may be endless.
fn browse(reader: &Reader, path: &Path, depth: u32) {
    let _ = (reader.metadata(path), reader.read_link(path), reader.blocks(path, |_| Ok(())));
    let _ = reader.open(path).map(|file| file.take(1 << 18).read_to_end(&mut Vec::new()));
    let (progress, report) = (&Progress::default(), &mut |_| {});
    let mut copy = Copier { recursive: false, no_clobber: false, progress, report };
    let _ = reader.copy_to_stream(path, &mut vec![0; 1 << 16].as_mut_slice(), &mut copy);
    for entry in reader.read_dir(path).into_iter().flatten().flatten().filter(|_| depth > 0) {
        browse(reader, &path.join(entry.name), depth - 1);
    }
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
    for round in 0..POOLS_PER_SEED {
        let mut world = original.fork()?;
        world.rng = original.rng.fork();
        let operations: Vec<_> = (0..5).map(|_| world.random_operation()).collect();
        LARGEST_BYTES.set(0);
        // The store may refuse to commit a forgery, and then the pool is simply sound.
        let _ = if round % 4 == 0 { forge_fixed(&mut world) } else { forge_trees(&mut world) };
        let opened = Pool::open_on(Disk::new(world.disk.state().cache.clone()), world.limits);
        noticed += usize::from(opened.map_or(true, |mut pool| {
            pool.set_threads(1);
            exercise(&pool, &operations)
        }));
        assert!(LARGEST_BYTES.get() <= MAX_ALLOCATION_BYTES, "{} bytes were allocated", LARGEST_BYTES.get());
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
