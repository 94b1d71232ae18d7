//! Applying the difference between two versions of a dataset to its shadow.
//!
//! Directory entries and extended attributes are stored at a keyed hash of their names, so they move under
//! the new key. An inode's links, which point back to its directory entries by that hash, must be rewritten
//! to match. Every other item keeps its key.

use std::mem::take;

use super::reseal::{Change, Resealer};
use crate::block::Pipeline;
use crate::crypto::aead::BATCH_RECORDS;
use crate::dataset::catalog::Catalog;
use crate::dataset::inherited::Reduction;
use crate::dataset::ledger::{Ledger, open_fs};
use crate::format::catalog::Version;
use crate::format::ids::{Ino, ObjectId};
use crate::format::inode::{Entry, Inode, Kind, Link};
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::format::recrypt::Rebuild;
use crate::fs::Fs;
use crate::tree::{Difference, Item, Named, NodeReader, Side, Value, diff_from};
use crate::txn::{Store, Txn};
use crate::{Progress, Result};

/// The work of one item, beside its bytes, as if it were this many more.
const ITEM_COST: u64 = 1024;
/// A batch fills the widest cipher kernel with records of the default size.
const BATCH_COST: u64 = (BATCH_RECORDS as u64) << 17;

/// The work that a transaction may still do, in bytes.
pub(super) struct Budget {
    left: u64,
    /// Once no more than this much work is left, the transaction ends early if another writer is waiting.
    polite_below: u64,
}

impl Budget {
    pub(super) fn unlimited() -> Self {
        Self { left: u64::MAX, polite_below: 0 }
    }

    /// 256 MiB with the usual limits. An eighth of it is done even if a writer is waiting, so
    /// that the job makes progress, and up to three eighths once the job has fallen behind a number of times.
    pub(super) fn of_one_commit(store: &Store, lags: u32) -> Self {
        let left = (store.limits.dirty_bytes * store.limits.node_bytes.div_ceil(1024)) as u64;
        Self { left, polite_below: left - left / 8 * u64::from(1 + lags.min(2)) }
    }

    pub(super) fn spend(&mut self, cost: u64) {
        self.left = self.left.saturating_sub(cost);
    }

    pub(super) fn is_spent(&self) -> bool {
        self.left == 0
    }

    pub(super) fn give_way(&mut self, store: &Store) {
        if self.left <= self.polite_below && store.is_writer_waiting() {
            self.left = 0;
        }
    }
}

/// One step of a shadow, from one version of its dataset to the next.
pub(super) struct Conversion<'a> {
    pub shadow: ObjectId,
    pub old: Option<&'a Version>,
    pub new: &'a Version,
    pub resealer: Resealer,
    pub threads: usize,
    pub progress: &'a Progress,
}

impl Conversion<'_> {
    /// Goes on from where `mark` says, until `budget` is spent. True if the shadow is then like the new version.
    pub(super) fn run(self, txn: &mut Txn, mark: &mut Rebuild, budget: &mut Budget) -> Result<bool> {
        let (store, Resealer { old: old_seal, new: new_seal, reduction }) =
            (txn.store().clone(), &self.resealer);
        let open = |version| open_fs(&store, version, old_seal.clone(), Reduction::NONE);
        self.old.map(open).transpose()?;
        let ledger = Ledger::open(Catalog(&txn.catalog), self.shadow)?;
        let reduction = Reduction { dedup: false, ..*reduction };
        let mut shadow = Shadow {
            source: open(self.new)?,
            fs: open_fs(&store, &ledger.record.version, new_seal.clone(), reduction)?,
            has_collisions: mark.has_collisions,
            entries: Vec::new(),
            relinked: None,
            ledger,
            txn,
        };
        let mut feed = Feed {
            pipeline: Pipeline::new(self.threads),
            batch: Vec::new(),
            cost: 0,
            resealer: &self.resealer,
        };

        let (reader, mut resume) = (NodeReader::new(store.vdev.clone(), Some(old_seal.clone())), None);
        let old = self.old.map(|version| &version.root);
        diff_from(&reader, old, Some(&self.new.root), mark.resume, |side, difference| {
            let charge =
                difference.pointer().filter(|_| side == Side::New).map(Pointer::usage).unwrap_or_default();
            if let Difference::Item(item) = difference {
                if feed.batch.last().is_none_or(|last| last.key != item.key) {
                    if budget.is_spent() {
                        resume = Some(item.key);
                        return Ok(false);
                    } else if feed.cost >= BATCH_COST {
                        self.progress.check_cancelled()?;
                        feed.submit(&mut shadow, false)?;
                        budget.give_way(&store);
                    }
                }
                budget.spend(feed.add(side, item, shadow.txn));
            }
            self.progress.add_bytes(charge.allocated);
            Ok(true)
        })?;
        feed.submit(&mut shadow, true)?;
        shadow.store()?;
        (mark.resume, mark.has_collisions) = (resume.unwrap_or(Key::MIN), shadow.has_collisions);
        Ok(resume.is_none())
    }
}

/// Gathers changes into batches for the workers, and hands what they return to the shadow in order.
struct Feed<'a> {
    pipeline: Pipeline<Result<Vec<Change>>>,
    batch: Vec<Change>,
    cost: u64,
    resealer: &'a Resealer,
}

impl Feed<'_> {
    /// Returns what the item costs.
    fn add(&mut self, side: Side, Item { key, value }: &Item, txn: &Txn) -> u64 {
        let last = self.batch.pop_if(|last| last.key == *key);
        let mut change = last.unwrap_or(Change { key: *key, old: None, new: None, is_shared: false });
        let mut cost = ITEM_COST + value.bytes().map_or(0, |bytes| bytes.len() as u64);
        *if side == Side::Old { &mut change.old } else { &mut change.new } = Some(value.clone());
        if let Some(pointer) = value.pointer().filter(|_| side == Side::New) {
            change.is_shared = txn.blocks.table().is_counted(&pointer.local.placement);
            cost += u64::from(pointer.portable.logical_bytes);
        }
        self.batch.push(change);
        self.cost += cost;
        cost
    }

    fn submit(&mut self, shadow: &mut Shadow<'_>, is_last: bool) -> Result<()> {
        let (resealer, blocks, birth) = (self.resealer.clone(), shadow.txn.blocks.clone(), shadow.txn.txg());
        let (batch, _) = (take(&mut self.batch), take(&mut self.cost));
        let is_light = is_last || batch.iter().all(|change| change.record().is_none());
        let job = move || resealer.run(&blocks, birth, batch);
        if is_light {
            self.pipeline.run_here(job)
        } else {
            self.pipeline.submit(job)
        }
        while (is_last || self.pipeline.is_full())
            && let Some(changes) = self.pipeline.next()
        {
            changes?.into_iter().try_for_each(|change| shadow.apply(change))?;
        }
        Ok(())
    }
}

/// A name that a directory gains, or with `None` loses.
type EntryChange = (Ino, Box<[u8]>, Option<Entry>);

/// The shadow's tree, open for writing.
struct Shadow<'a> {
    txn: &'a mut Txn,
    fs: Fs,
    ledger: Ledger,
    /// The version of the dataset that the shadow is to become.
    source: Fs,
    has_collisions: bool,
    /// The changes to the current directory's entries. They wait to be sorted, so that
    /// each leaf is touched once.
    entries: Vec<EntryChange>,
    /// The last inode whose links were rewritten.
    relinked: Option<Ino>,
}

impl Shadow<'_> {
    fn apply(&mut self, Change { key, old, new, .. }: Change) -> Result<()> {
        let (ino, is) = (Ino(key.object), |kind: Kind| key.object > 0 && key.kind == kind as u64);
        if !is(Kind::Entry) || self.entries.last().is_some_and(|last| last.0 != ino) {
            self.place_entries()?;
        }
        let item = |value| Item { key, value };
        if is(Kind::Entry) {
            // A name can move to another index between two versions, so it is looked up in
            // the new version by name.
            let named =
                |value: Option<Value>| value.map(|value| Named::<Entry>::decode(&item(value))).transpose();
            let (old, new) = (named(old)?, named(new)?);
            if let Some((old, new)) = old.as_ref().zip(new.as_ref())
                && old.name != new.name
            {
                // A rename to a name with the same hash leaves the source's link unchanged, but the
                // shadow's link must change.
                self.retranslate(new.value.ino)?;
            }
            if let Some(Named { name, .. }) = old
                && self.source.lookup(ino, &name)?.is_none()
            {
                self.entries.push((ino, name, None));
            }
            self.entries.extend(new.map(|entry| (ino, entry.name, Some(entry.value))));
        } else if is(Kind::Xattr) {
            for value in [old, new].into_iter().flatten() {
                let Named::<Box<[u8]>> { name, .. } = Named::decode(&item(value))?;
                match self.source.xattr_names(ino).get(&self.source.tree, &name)? {
                    Some(bytes) => self.fs.set_xattr(ino, &(name, bytes))?,
                    None => drop(self.fs.xattr_names(ino).remove(&mut self.fs.tree, &name)?),
                }
            }
        } else if is(Kind::Link) {
            if self.relinked.replace(ino) != Some(ino) {
                self.relink(ino)?;
            }
        } else if let Some(inode) = new.as_ref().filter(|_| key == Kind::Inode.of(ino) && key.object > 0) {
            self.put_inode(ino, inode.decode()?)?;
        } else {
            let gained = new.as_ref().map_or(0, Value::allocated_bytes);
            let replaced = match new {
                Some(value) => self.fs.tree.insert(key, value)?,
                None => self.fs.tree.remove(key)?,
            };
            let lost = replaced.as_ref().map_or(0, Value::allocated_bytes);
            if is(Kind::Record)
                && gained != lost
                && let Some(mut inode) = self.fs.tree.get_as::<Inode>(Kind::Inode.of(ino))?
            {
                inode.allocated_bytes = inode.allocated_bytes.saturating_add(gained).saturating_sub(lost);
                self.fs.put_inode(ino, &inode)?;
            }
        }
        self.keep_up()
    }

    fn put_inode(&mut self, ino: Ino, mut inode: Inode) -> Result<()> {
        inode.first_link = inode.first_link.map(|link| self.translate(link)).transpose()?;
        // The allocated bytes are those of the shadow's own records, which may have been
        // stored before their inode.
        inode.allocated_bytes = match self.fs.tree.get_as::<Inode>(Kind::Inode.of(ino))? {
            Some(present) => present.allocated_bytes,
            None => {
                let records = self.fs.tree.range(Kind::Record.of(ino).onwards());
                records.map(|item| Ok(item?.value.allocated_bytes())).sum::<Result<u64>>()?
            }
        };
        self.fs.put_inode(ino, &inode)
    }

    /// Turns a link of the source into the link to the same directory entry in the shadow.
    ///
    /// Unless names have collided, that entry is at the first index for its name, so the
    /// shadow need not be read.
    fn translate(&mut self, Link { directory, index }: Link) -> Result<Link> {
        let key = Kind::Entry.of(directory).at(index);
        // The directory entry may have been lost to damage. Keeping its old index would give
        // away the hash of its name.
        let Some(value) = self.source.tree.get(key)? else { return Ok(Link { directory, index: 0 }) };
        let (entry, names) = (Named::<Entry>::decode(&Item { key, value })?, self.fs.directory(directory));
        let index = match self.has_collisions {
            true => names.set(&mut self.fs.tree, &entry.name, &entry.value)?,
            false => names.bucket(&entry.name),
        };
        Ok(Link { directory, index })
    }

    /// Rewrites the links of an inode beyond its first.
    fn relink(&mut self, ino: Ino) -> Result<()> {
        let all = Kind::Link.of(ino).onwards();
        self.fs.tree.remove_range(all.clone())?;
        let mut from = all.start;
        while let Some(item) = self.source.tree.first(from..all.end)? {
            let link = self.translate(item.value.decode()?)?;
            self.fs.tree.put(self.fs.link_key(ino, link), &link)?;
            self.keep_up()?;
            from = item.key.successor();
        }
        Ok(())
    }

    /// Rewrites all the links of an inode.
    fn retranslate(&mut self, ino: Ino) -> Result<()> {
        self.put_inode(ino, self.source.inode(ino)?)?;
        self.relink(ino)
    }

    fn place_entries(&mut self) -> Result<()> {
        let mut entries = take(&mut self.entries);
        entries.sort_by_cached_key(|(directory, name, _)| self.fs.entry_order(*directory, name));
        for (directory, name, entry) in entries {
            let names = self.fs.directory(directory);
            match entry {
                None => drop(names.remove(&mut self.fs.tree, &name)?),
                Some(entry) if names.set(&mut self.fs.tree, &name, &entry)? == names.bucket(&name) => {}
                // The name has collided with another, and its inode may already have a link to the
                // first index for the name.
                Some(Entry { ino, .. }) => {
                    self.has_collisions = true;
                    self.retranslate(ino)?;
                }
            }
            self.keep_up()?;
        }
        Ok(())
    }

    fn keep_up(&mut self) -> Result<()> {
        self.ledger.keep_up(self.txn, &mut self.fs)
    }

    /// Puts the tree's new root in the catalog.
    fn store(&mut self) -> Result<()> {
        self.place_entries()?;
        self.ledger.store(self.txn, &mut self.fs)
    }
}
