//! All that a root leads to: nodes, the items of every tree, records, key slots and the space map.

use super::Choices;
use super::exercise::Exercise;
use super::labels::{newest_root, write_root};
use super::specimen::{DATASETS, SPECIMENS, Specimen};
use crate::block::{Contents, read_block};
use crate::crypto::{Envelope, Seal};
use crate::dataset::catalog::Catalog;
use crate::dataset::destroy::Doomed;
use crate::dataset::inherited::Reduction;
use crate::dataset::keyring;
use crate::dataset::ledger::{Ledger, open_fs};
use crate::format::catalog::Kind;
use crate::format::geometry::Geometry;
use crate::format::label::Label;
use crate::format::node::{Key, Shape, StoredNode};
use crate::format::pointer::{Copies, Local, Pointer};
use crate::format::slot::SlotSet;
use crate::format::spacemap::{FANOUT, PageId, Summary, index_from_unit, index_to_unit, page_checksum};
use crate::format::{UNIT, Wire, padded};
use crate::sim::Verdict;
use crate::sim::image::Image;
use crate::sim::keys::try_secrets;
use crate::space::Priority;
use crate::tree::{Item, Tree, Value};
use crate::txn::Txn;
use crate::{DatasetName, DestroyOptions, Pool, Result};

pub(super) fn run(input: &[u8]) -> Verdict<()> {
    let choices = &mut Choices(input);
    let running = choices.pick(&SPECIMENS).open()?;
    let (dataset, exercise) = (choices.pick(&DATASETS), Exercise::choose(choices));
    let images = forge_metadata(choices, &running.pool, &dataset.parse()?, || running.freeze().0)?;
    exercise.run(&Specimen(images).open()?.pool, dataset)
}

/// Forges a pool's trees, or else its space map, and returns its members as they are then.
pub(in crate::sim) fn forge_metadata(
    choices: &mut Choices<'_>,
    pool: &Pool,
    dataset: &DatasetName,
    freeze: impl FnOnce() -> Vec<Image>,
) -> Verdict<Vec<Image>> {
    if choices.one_in(8) {
        let mut images = freeze();
        let mut root = newest_root(&images[0])?;
        let geometry = Label::from_unit(images[0].unit(0)).or(Err("no label"))?.geometry;
        forge_page(choices, &mut images, &geometry, PageId::top(root.space.regions), &mut root.space.top);
        return write_root(&mut images, &root).map(|()| images);
    }
    let _ = try_secrets(pool, dataset);
    let mut txn = pool.begin(Priority::Destroy)?;
    choices.repeat(3, |choices| forge_tree(choices, pool, &mut txn, dataset))?;
    txn.commit()?;
    Ok(freeze())
}

/// Mutates a page of the space map or one beneath it, and makes its `summary` fit.
fn forge_page(
    choices: &mut Choices<'_>,
    images: &mut [Image],
    geometry: &Geometry,
    id: PageId,
    summary: &mut Summary,
) {
    let offsets = geometry.page_offsets(id, summary.slot);
    let mut page = images[0].unit(offsets[0] / UNIT as u64).to_vec();
    match index_from_unit(&page) {
        Ok(mut below) if id.level > 0 && !below.is_empty() => {
            let at = choices.below(below.len());
            let child = PageId { level: id.level - 1, number: id.number * FANOUT + at as u64 };
            match choices.below(3) {
                0 => forge_page(choices, images, geometry, child, &mut below[at]),
                _ => choices.mutate_list(&mut below, |choices, summary| *summary = choices.mutated(summary)),
            }
            page = index_to_unit(&below);
        }
        _ => {
            // A bitmap is words: two generations, then its low bits, and from word 257 on its high bits.
            for _ in 0..=choices.below(3) {
                let word =
                    &mut page.as_chunks_mut().0[*choices.pick(&[0, 1, 2, 3, 4, 8, 256, 257, 258, 259, 511])];
                *word = choices.number(u64::from_le_bytes(*word)).to_le_bytes();
            }
        }
    }
    images.iter_mut().for_each(|image| image.overwrite(&offsets, &page));
    summary.checksum = page_checksum(&page);
}

/// Changes, moves or removes one item. Each kind of item is as likely as any other.
fn forge_item(choices: &mut Choices<'_>, tree: &mut Tree) -> Result<()> {
    let all = tree.range(Key::MIN..Key::MAX).collect::<Result<Vec<_>>>()?;
    let mut kinds: Vec<_> = all.iter().map(|item| item.key.kind).collect();
    kinds.sort_unstable();
    kinds.dedup();
    let Some(&kind) = kinds.get(choices.below(kinds.len())) else { return Ok(()) };
    let items: Vec<_> = all.iter().filter(|item| item.key.kind == kind).collect();
    let Item { key, value } = *choices.pick(&items);
    let (key, value) = match (choices.below(16), value) {
        (0, _) => return tree.remove(*key).map(drop),
        (1, _) => (choices.mutated(key).min(Key { index: u64::MAX - 1, ..Key::MAX }), value.clone()),
        (2, _) => (choices.pick(&items).key, value.clone()),
        (3, _) => (choices.pick(&all).key, value.clone()),
        (4, _) => (key.at(choices.number(key.index)), value.clone()),
        (_, Value::Bytes(bytes)) => (*key, Value::Bytes(choices.mutate(bytes).into())),
        (_, Value::Record(pointer)) => (*key, Value::Record(Box::new(choices.mutated(&**pointer)))),
    };
    tree.insert(key, value).map(drop)
}

fn write_block(
    txn: &Txn,
    contents: Contents,
    copies: Copies,
    mut block: Vec<u8>,
    size: usize,
) -> Result<Local> {
    block.resize(padded(size), 0);
    Ok(txn.blocks.write_blocks(contents, copies, txn.txg(), &block, &[size])?.remove(0))
}

/// Stores a mutation of a plain node or of one beneath it, with the checksums and tags made to fit.
fn forge_node(choices: &mut Choices<'_>, txn: &Txn, node: &Pointer) -> Result<Pointer> {
    let (old, mut portable) = (read_block(&txn.store().vdev, &node.local)?, node.portable.clone());
    let StoredNode { level, mut entries, payload, .. } = StoredNode::decode(&old, &portable)?;
    let at = choices.below(entries.len());
    let block = match &mut entries[at].1 {
        Some(child) if choices.below(3) > 0 => {
            **child =
                if level > 0 { forge_node(choices, txn, child)? } else { forge_record(choices, txn, child)? };
            let portables = entries.iter().map(|(key, it)| (*key, it.as_ref().map(|it| it.portable.clone())));
            let (shape, mut block) = (Shape { level, entries: portables.collect() }.encode(), Vec::new());
            StoredNode::put(
                &shape,
                entries.iter().filter_map(|it| Some(&it.1.as_ref()?.local)),
                payload,
                &mut block,
            );
            block
        }
        _ => choices.mutate(&old),
    };
    if let Ok(StoredNode { shape, payload, .. }) = StoredNode::decode(&block, &portable) {
        let payload = &mut payload.to_vec();
        Seal::PLAIN.seal(&mut [Envelope { portable: &mut portable, associated: shape, payload }]);
    }
    let size = block.len().max(portable.payload_bytes as usize + 1);
    Ok(Pointer { portable, local: write_block(txn, Contents::DatasetNode, Copies::TWO, block, size)? })
}

/// The same for a record, whose start is where a codec has its header.
fn forge_record(choices: &mut Choices<'_>, txn: &Txn, record: &Pointer) -> Result<Pointer> {
    let (old, mut portable) = (read_block(&txn.store().vdev, &record.local)?, record.portable.clone());
    let (start, rest) = old.split_at(old.len().min(64));
    let mut block = [&choices.mutate(start), rest].concat();
    block.resize(old.len(), 0);
    Seal::PLAIN.seal(&mut [Envelope { portable: &mut portable, associated: &[], payload: &mut block }]);
    Ok(Pointer { portable, local: write_block(txn, Contents::Record, Copies::ONE, block, old.len())? })
}

fn forge_tree(choices: &mut Choices<'_>, pool: &Pool, txn: &mut Txn, name: &DatasetName) -> Result<()> {
    let id = Catalog(&txn.catalog).find(name)?;
    let mut dataset = Catalog(&txn.catalog).dataset(id)?;
    match choices.below(20) {
        0..5 => forge_item(choices, &mut txn.catalog),
        5..11 => {
            let seal = pool.unlocked.seal(Catalog(&txn.catalog), id, &dataset)?;
            let mut fs = open_fs(txn.store(), &dataset.version, seal, Reduction::NONE)?;
            forge_item(choices, &mut fs.tree)?;
            Ledger::open(Catalog(&txn.catalog), id)?.store(txn, &mut fs)
        }
        11 => forge_item(choices, &mut txn.dead_lists),
        12 => forge_item(choices, txn.blocks.table().trees()[0]),
        13 => forge_item(choices, txn.blocks.table().trees()[1]),
        14 => {
            // Leaves jobs in the reclaim queue, for a later forgery to hit or mislead.
            let options = DestroyOptions { dependents: true, ..Default::default() };
            Doomed::dataset(Catalog(&txn.catalog), name, &options)?.remove(txn)?;
            forge_item(choices, &mut txn.catalog)
        }
        15 | 16 => txn.catalog.put(Kind::Dataset.of(id), &choices.mutated(&dataset)),
        17 | 18 if let Some(encryption) = &dataset.encryption => {
            let set = keyring::sets(Catalog(&txn.catalog), encryption.key)?.own()?.clone();
            keyring::replace(txn, &[SlotSet { key: set.key, ..choices.mutated(&set) }])
        }
        17 | 18 => {
            dataset.version.root = forge_node(choices, txn, &dataset.version.root)?;
            txn.catalog.put(Kind::Dataset.of(id), &dataset)
        }
        _ => {
            let root = txn.root.catalog.as_ref().map(|root| forge_node(choices, txn, root)).transpose()?;
            txn.catalog = txn.store().pool_tree(root);
            Ok(())
        }
    }
}
