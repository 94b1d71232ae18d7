//! The tree against a map.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;

use super::{Difference, Limits, NodeReader, Side, Tree, Value, diff};
use crate::block::{BlockWriter, Compression, Contents, Encoding};
use crate::crypto::{MasterKey, Seal};
use crate::device::Vdev;
use crate::device::memory::small_vdev;
use crate::format::ids::Txg;
use crate::format::node::Key;
use crate::format::pointer::{Pointer, Usage};
use crate::space::{Allocator, Priority};
use crate::{Cipher, Error, Fault};

const LIMITS: Limits = Limits { node_bytes: 600, dirty_bytes: 20_000, cache_bytes: 4_000 };

type Model = BTreeMap<Key, Value>;

struct Bench {
    vdev: Arc<Vdev>,
    writer: BlockWriter,
    seal: Seal,
}

impl Bench {
    fn new() -> Self {
        let vdev = small_vdev();
        let allocator = Allocator::create(vdev.clone(), None).unwrap();
        let seal = Seal::keyed(Arc::new(MasterKey::generate()), Cipher::Aes256Ccm.into());
        Self { writer: BlockWriter::new(vdev.clone(), allocator, Priority::Grow, Txg(1)), vdev, seal }
    }

    fn open(&self, root: Option<Pointer>) -> Tree {
        let encoding = Encoding::new(self.seal.clone(), Compression::Lz4);
        Tree::open(self.vdev.clone(), root, encoding, Contents::DatasetNode, LIMITS)
    }
}

fn key(rng: &mut Rng) -> Key {
    Key::new(rng.u64(..20), rng.u64(..2), rng.u64(..40))
}

/// Makes one random edit to both, mostly inserts if `grow`.
fn edit(rng: &mut Rng, tree: &mut Tree, model: &mut Model, grow: bool) {
    let (key, other) = (key(rng), key(rng));
    if rng.u32(..100) < if grow { 85 } else { 20 } {
        let length = if rng.u32(..50) == 0 { 2000 } else { rng.usize(..60) };
        let value = Value::Bytes((0..length).map(|_| rng.u8(..)).collect());
        assert_eq!(tree.insert(key, value.clone()).unwrap(), model.insert(key, value));
    } else if rng.u32(..if grow { 200 } else { 20 }) == 0 {
        tree.remove_range(key..other).unwrap();
        model.retain(|held, _| !(key..other).contains(held));
    } else {
        assert_eq!(tree.remove(key).unwrap(), model.remove(&key));
    }
}

fn items(tree: &Tree, range: std::ops::Range<Key>) -> Model {
    tree.range(range).map(|item| item.map(|item| (item.key, item.value)).unwrap()).collect()
}

#[test]
fn behaves_as_a_map_and_accounts_for_every_node() {
    for seed in 0..12 {
        let (mut rng, bench, mut model) = (Rng::with_seed(seed), Bench::new(), Model::new());
        let (mut tree, mut live) = (bench.open(None), Usage::default());
        for step in 0..3000 {
            edit(&mut rng, &mut tree, &mut model, step % 1500 < 1000);
            let (a, b) = (key(&mut rng), key(&mut rng));
            assert_eq!(tree.get(a).unwrap().as_ref(), model.get(&a), "seed {seed}");
            let range = a.min(b)..a.max(b);
            let last = model.range(range.clone()).next_back().map(|(key, _)| *key);
            assert_eq!(tree.last(range.clone()).unwrap().map(|item| item.key), last, "seed {seed}");
            if step % 100 != 99 {
                continue;
            }
            assert!(items(&tree, range.clone()).iter().eq(model.range(range)), "seed {seed}");

            let root = tree.flush(&bench.writer, Txg(1)).unwrap();
            assert_eq!(tree.flush_cost_bytes(), 0, "seed {seed}");
            let changes = tree.take_changes();
            live = changes.released.iter().fold(live + changes.born, |live, old| live - old.usage());
            let (reader, mut reached) = (NodeReader::new(tree.vdev().clone(), None), Usage::default());
            let count = |_, found: Difference<'_>| {
                reached += found.pointer().map(Pointer::usage).unwrap_or_default();
                Ok(())
            };
            diff(&reader, None, root.as_ref(), count).unwrap();
            assert_eq!(live, reached, "seed {seed}");
            if rng.bool() {
                tree = bench.open(root);
            }
            assert_eq!(items(&tree, Key::MIN..Key::MAX), model, "seed {seed}");
        }
    }
}

#[test]
fn a_diff_turns_the_old_items_into_the_new_and_reads_only_what_changed() {
    let (mut rng, bench, mut model) = (Rng::with_seed(1), Bench::new(), Model::new());
    let mut tree = bench.open(None);
    (0..2000).for_each(|_| edit(&mut rng, &mut tree, &mut model, true));
    let reader = NodeReader::new(tree.vdev().clone(), Some(bench.seal.clone()));
    for round in 0..40 {
        let (old, mut patched) = (tree.flush(&bench.writer, Txg(1)).unwrap(), model.clone());
        (0..2).for_each(|_| edit(&mut rng, &mut tree, &mut model, true));
        let (new, mut new_nodes) = (tree.flush(&bench.writer, Txg(1)).unwrap(), 0);
        let patch = |side, found: Difference<'_>| {
            match (side, found) {
                (Side::Old, Difference::Item(item)) => {
                    assert_eq!(patched.remove(&item.key), Some(item.value.clone()))
                }
                (Side::New, Difference::Item(item)) => {
                    assert_eq!(patched.insert(item.key, item.value.clone()), None)
                }
                (side, Difference::Node(_)) => new_nodes += usize::from(side == Side::New),
            }
            Ok(())
        };
        diff(&reader, old.as_ref(), new.as_ref(), patch).unwrap();
        assert_eq!(patched, model, "round {round}");
        assert!(new_nodes <= 20, "round {round}: {new_nodes} nodes");
    }
}

#[test]
fn a_node_does_not_open_under_another_key() {
    let (bench, other) = (Bench::new(), Bench::new());
    let mut tree = bench.open(None);
    tree.put(Key::MIN, &7u64).unwrap();
    let root = tree.flush(&bench.writer, Txg(1)).unwrap();
    assert_eq!(bench.open(root.clone()).get_as(Key::MIN).unwrap(), Some(7u64));
    let error = Bench { seal: other.seal, ..bench }.open(root).get(Key::MIN).unwrap_err();
    assert!(matches!(error, Error::Damaged(damage) if damage.fault == Fault::Authentication));
}
