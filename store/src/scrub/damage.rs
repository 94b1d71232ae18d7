//! The stored list of damaged blocks, and finding the datasets that have them now.
//!
//! The list names each block and its key in a tree, not a dataset. Looking the key up afresh
//! finds every snapshot and clone that shares the block, under its present name, and finds
//! nothing once the damaged file is gone.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;

use super::inventory::{Inventory, Owner};
use super::scan::{Found, MAX_LISTED};
use crate::dataset::catalog::Catalog;
use crate::dataset::partial;
use crate::error::as_path;
use crate::format::catalog::{Kind, POOL};
use crate::format::health::{DamagedBlock, LastScrub, LossCause, LossEntry, LossList};
use crate::format::ids::Ino;
use crate::format::inode::{FileType, Timestamp};
use crate::format::node::Key;
use crate::format::pointer::{Local, Pointer};
use crate::format::root::Root;
use crate::fs::{Fs, keys_of};
use crate::tree::{Flow, NodeReader, Place, Tree, Visitor, walk};
use crate::txn::Store;
use crate::{DatasetName, Error, Name, Result};

/// A dataset, a snapshot or a part of the pool itself that has blocks with no good copy.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Damaged {
    /// Its name. That of a part of the pool is in angle brackets.
    pub name: String,
    /// Set for a dataset or snapshot.
    pub dataset: Option<Name>,
    /// The keys that each of its damaged blocks covers.
    ranges: Vec<Range<Key>>,
}

/// How the last scrub went.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScrubSummary {
    /// When it ended, in seconds since the Unix epoch.
    pub finished: i64,
    /// The bytes that it verified.
    pub scanned_bytes: u64,
    /// The bytes that it rewrote from a good copy.
    pub repaired_bytes: u64,
    /// The blocks that it found no good copy of.
    pub damaged_blocks: u64,
    /// Whether it was asked to verify tags and codecs.
    pub decrypted: bool,
}

/// Writes that the pool accepted and could not keep.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loss {
    /// The dataset that they were made to.
    pub dataset: DatasetName,
    /// The file that they were made to. `None` if it is not known which files are affected.
    pub inode: Option<u64>,
    /// Why they were not kept.
    pub cause: LossCause,
}

/// What is known of a pool's health, without reading all of it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Health {
    /// `None` if it has never been scrubbed.
    pub last_scrub: Option<ScrubSummary>,
    /// What still has blocks that the last scrub found damaged.
    pub damaged: Vec<Damaged>,
    /// Damaged blocks that the last scrub had no room to list. Only another scrub clears them.
    pub unlisted_blocks: u64,
    /// The writes that were lost since [`Pool::clear_errors`](crate::Pool::clear_errors), in datasets that still exist.
    pub losses: Vec<Loss>,
    /// Whether more writes were lost than the pool had room to list.
    pub has_unlisted_losses: bool,
}

impl Damaged {
    fn new(catalog: Catalog<'_>, owner: Owner, ranges: Vec<Range<Key>>) -> Self {
        let name = owner.name(catalog);
        Self { dataset: name.parse().ok(), name, ranges }
    }

    pub(super) fn space_map(catalog: Catalog<'_>) -> Self {
        Self::new(catalog, Owner::SpaceMap, Vec::new())
    }

    /// The ranges of inode numbers that the damage touches. This needs no key. A range that ends at
    /// `u64::MAX` has no known end.
    pub fn inodes(&self) -> Vec<RangeInclusive<u64>> {
        let last = |end: Key| end.object - u64::from(end == Key::object(end.object).start && end.object > 0);
        let ranges = self.ranges.iter().filter(|_| self.dataset.is_some());
        let mut inodes: Vec<_> = ranges.map(|range| range.start.object..=last(range.end)).collect();
        inodes.dedup();
        inodes
    }

    /// One path of each file that the damage touches. A damaged directory stands for what it hides.
    pub(crate) fn files(&self, fs: &Fs) -> Vec<PathBuf> {
        let by_link = |inodes: RangeInclusive<u64>| {
            (inodes.start() == inodes.end()).then(|| fs.path_of(Ino(*inodes.start())).ok()).flatten()
        };
        let paths: Option<BTreeSet<PathBuf>> = self.inodes().into_iter().map(by_link).collect();
        paths.unwrap_or_else(|| self.search(fs)).into_iter().collect()
    }

    /// Finds the damaged files' paths by walking down from the root, since a lost node takes
    /// its inodes' links with it.
    fn search(&self, fs: &Fs) -> BTreeSet<PathBuf> {
        let (mut paths, mut seen) = (BTreeSet::new(), BTreeSet::from([Ino::ROOT]));
        let mut due = vec![(PathBuf::from("/"), Ino::ROOT, FileType::Directory)];
        while let Some((path, ino, file_type)) = due.pop() {
            if file_type == FileType::Directory {
                for entry in fs.entries(ino, 0).flatten() {
                    if entry.value.file_type != FileType::Directory || seen.insert(entry.value.ino) {
                        due.push((path.join(as_path(&entry.name)), entry.value.ino, entry.value.file_type));
                    }
                }
            }
            let keys = keys_of(ino);
            if self.ranges.iter().any(|range| range.start < keys.end && keys.start < range.end) {
                paths.insert(path);
            }
        }
        paths
    }
}

fn stored(catalog: Catalog<'_>) -> impl Iterator<Item = Result<DamagedBlock>> {
    catalog.0.range(Kind::Damage.of(POOL).onwards()).take(MAX_LISTED).map(|item| item?.value.decode())
}

/// Keeps the damage that an earlier scrub found with a key, which a scrub without the key cannot find again.
pub(super) fn carry_over(catalog: Catalog<'_>, damaged: &mut Vec<DamagedBlock>) {
    for block in stored(catalog).flatten().filter(|block| block.has_checksum) {
        if damaged.len() < MAX_LISTED && !damaged.contains(&block) {
            damaged.push(block);
        }
    }
}

/// Replaces the stored outcome.
pub(super) fn save(catalog: &mut Tree, found: &Found, decrypted: bool) -> Result<()> {
    catalog.remove_range(Kind::Damage.of(POOL).onwards())?;
    for (index, block) in (0..).zip(&found.damaged) {
        catalog.put(Kind::Damage.of(POOL).at(index), block)?;
    }
    let last = LastScrub {
        finished: Timestamp::now().seconds,
        scanned_bytes: found.scanned_bytes,
        repaired_bytes: found.repair.repaired_bytes,
        unlisted_blocks: found.unlisted,
        decrypted,
    };
    catalog.put(Kind::Scrub.of(POOL), &last)
}

/// An entry of the list of losses under its dataset's present name, unless that dataset is destroyed.
fn named(catalog: Catalog<'_>, entry: &LossEntry) -> Result<Option<Loss>> {
    if catalog.try_dataset(entry.dataset)?.is_none() {
        return Ok(None);
    }
    // A destroyed dataset keeps its record until its blocks are freed, but its name no longer leads to it.
    let dataset = catalog.name_of(entry.dataset)?;
    let exists = catalog.try_find(&dataset)? == Some(entry.dataset);
    Ok(exists.then(|| Loss { dataset, inode: entry.file.map(|ino| ino.0), cause: entry.cause }))
}

/// The health of the pool at a pinned `root`.
pub(crate) fn health(store: &Store, root: &Root) -> Result<Health> {
    let tree = store.pool_tree(root.catalog.clone());
    let LossList { entries, has_overflowed } = LossList::of(root);
    let named: Vec<_> = entries.iter().map(|entry| named(Catalog(&tree), entry)).collect();
    let has_unlisted_losses = has_overflowed || named.iter().any(Result::is_err);
    let losses = named.into_iter().flatten().flatten().collect();
    let read = || {
        Ok((
            tree.get_as::<LastScrub>(Kind::Scrub.of(POOL))?,
            stored(Catalog(&tree)).collect::<Result<Vec<_>>>()?,
        ))
    };
    let (last, blocks) = match read() {
        Err(Error::Damaged(_)) => {
            let damaged = vec![Damaged::new(Catalog(&tree), Owner::Catalog, Vec::new())];
            return Ok(Health { damaged, losses, has_unlisted_losses, ..Health::default() });
        }
        read => read?,
    };
    let addresses: BTreeSet<_> = blocks.iter().map(|block| block.address).collect();
    Ok(Health {
        losses,
        has_unlisted_losses,
        damaged: if blocks.is_empty() { Vec::new() } else { holders(store, root, &blocks)? },
        unlisted_blocks: last.as_ref().map_or(0, |last| last.unlisted_blocks),
        last_scrub: last.map(|last| ScrubSummary {
            finished: last.finished,
            scanned_bytes: last.scanned_bytes,
            repaired_bytes: last.repaired_bytes,
            damaged_blocks: last.unlisted_blocks.saturating_add(addresses.len() as u64),
            decrypted: last.decrypted,
        }),
    })
}

fn is_at(block: &DamagedBlock, local: &Local) -> bool {
    block.checksum == local.checksum && block.address == local.placement.address()
}

/// All that refers to any of `blocks` at a pinned `root`, by name.
pub(super) fn holders(store: &Store, root: &Root, blocks: &[DamagedBlock]) -> Result<Vec<Damaged>> {
    let tree = store.pool_tree(root.catalog.clone());
    let (catalog, reader) = (Catalog(&tree), NodeReader::new(store.vdev.clone(), None));
    let (inventory, mut holders) = (Inventory::read(catalog, root), Vec::new());
    if inventory.gap.is_some() {
        holders.push(Damaged::new(catalog, Owner::Catalog, Vec::new()));
    }
    let mut slots = inventory.keyrings.iter().flat_map(|keyring| keyring.value.blocks());
    if slots.any(|slots| blocks.iter().any(|block| is_at(block, slots))) {
        holders.push(Damaged::new(catalog, Owner::KeySlots, Vec::new()));
    }
    for receive in &inventory.partials {
        let mut is_hit = false;
        let walked = partial::for_each_block(catalog, receive, &mut |local| {
            is_hit |= blocks.iter().any(|block| is_at(block, local));
        });
        match walked {
            Err(error) if !error.is_damage() => return Err(error),
            Ok(()) if !is_hit => {}
            _ => holders.push(Damaged::new(catalog, Owner::Receive, Vec::new())),
        }
    }
    inventory.for_each_tree(|tree| {
        let wanted = blocks.iter().filter(|block| block.lineage == tree.lineage()).collect();
        let mut probe = Probe { wanted, hits: Vec::new() };
        walk(&reader, tree.root, &mut probe)?;
        holders.extend((!probe.hits.is_empty()).then(|| Damaged::new(catalog, tree.owner, probe.hits)));
        Ok(())
    })?;
    holders.sort_by(|a, b| a.name.cmp(&b.name));
    holders.dedup_by(|a, b| a.name == b.name);
    Ok(holders)
}

/// Walks only the paths of a tree that lead to the keys of damaged blocks.
struct Probe<'a> {
    wanted: Vec<&'a DamagedBlock>,
    hits: Vec<Range<Key>>,
}

impl Probe<'_> {
    fn is_hit(&mut self, pointer: &Pointer, keys: Range<Key>) -> bool {
        let is_hit = self.wanted.iter().any(|block| is_at(block, &pointer.local));
        self.hits.extend(is_hit.then_some(keys));
        is_hit
    }
}

impl Visitor for Probe<'_> {
    fn enter(&mut self, pointer: &Pointer, place: &Place) -> Result<Flow> {
        let keys = place.first..place.end;
        let is_on_the_way = self.wanted.iter().any(|block| keys.contains(&block.key));
        Ok(if !self.is_hit(pointer, keys) && is_on_the_way { Flow::Descend } else { Flow::Skip })
    }

    fn record(&mut self, key: Key, pointer: &Pointer) -> Result<()> {
        self.is_hit(pointer, key..key.successor());
        Ok(())
    }

    fn leave(&mut self, _: &Pointer, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn lost(&mut self, _: &Pointer, place: &Place, _: Error) -> Result<()> {
        self.hits.push(place.first..place.end);
        Ok(())
    }
}
