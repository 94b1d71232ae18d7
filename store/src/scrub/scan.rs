//! Verifying every copy of every block that a pinned root reaches.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use super::inventory::{Inventory, Stored};
use crate::block::{Pipeline, matches_checksum, read_erasable_block, verify_records};
use crate::crypto::Seal;
use crate::dataset::partial;
use crate::device::{Buffer, Repair, Vdev};
use crate::engine::Pace;
use crate::format::catalog::Piece;
use crate::format::health::DamagedBlock;
use crate::format::ids::{Guid, Txg};
use crate::format::node::{Key, StoredNode};
use crate::format::padded;
use crate::format::pointer::{Extent, Local, Pointer};
use crate::space::Reachable;
use crate::tree::{Flow, NodeReader, Place, Visitor, walk};
use crate::{Damage, Error, Fault, Progress, Result};

/// Records are read this much at a time.
const BATCH_BYTES: usize = 2 << 20;
/// The most damaged blocks that are listed in all, and for one file, so that one file
/// cannot crowd out the rest.
pub(super) const MAX_LISTED: usize = 1024;
const MAX_LISTED_PER_FILE: usize = 64;

thread_local! {
    static BUFFER: RefCell<Option<Buffer>> = const { RefCell::new(None) };
}

/// What a scrub has found so far.
#[derive(Default)]
pub(super) struct Found {
    pub scanned_bytes: u64,
    /// The bytes of the nodes that were read on the way, whether or not they were verified.
    pub walked_bytes: u64,
    pub repair: Repair,
    pub damaged: Vec<DamagedBlock>,
    pub unlisted: u64,
    per_file: HashMap<(Option<Guid>, u64), usize>,
}

impl Found {
    pub(super) fn add_repair(&mut self, repair: Repair) {
        self.repair.repaired_bytes += repair.repaired_bytes;
        self.repair.unrepaired_bytes += repair.unrepaired_bytes;
    }

    /// Takes in how one block fared. Any error but damage is passed on.
    pub(super) fn note(
        &mut self,
        lineage: Option<Guid>,
        key: Key,
        local: &Local,
        outcome: Result<Repair>,
    ) -> Result<()> {
        let fault = match outcome {
            Ok(repair) => {
                self.add_repair(repair);
                return Ok(());
            }
            Err(Error::Damaged(Damage { fault, .. })) => fault,
            Err(error) => return Err(error),
        };
        let has_checksum = matches!(fault, Fault::Authentication | Fault::Malformed(_));
        let (address, checksum) = (local.placement.address(), local.checksum);
        self.list(DamagedBlock { lineage, key, address, checksum, has_checksum });
        Ok(())
    }

    pub(super) fn list(&mut self, block: DamagedBlock) {
        let in_file = (self.damaged.len() < MAX_LISTED)
            .then(|| self.per_file.entry((block.lineage, block.key.object)).or_default());
        match in_file.filter(|listed| **listed < MAX_LISTED_PER_FILE) {
            Some(listed) => {
                *listed += 1;
                self.damaged.push(block);
            }
            None => self.unlisted += 1,
        }
    }
}

/// Reads blocks, and mends them where that is allowed.
#[derive(Clone)]
pub(super) struct Verifier {
    pub vdev: Arc<Vdev>,
    /// False where a repair would do harm: it would hide that a file is truncated, or overwrite blocks that a
    /// newer, lost root has put there.
    pub may_repair: bool,
}

impl Verifier {
    pub(super) fn block(&self, local: &Local) -> Result<Repair> {
        match self.may_repair {
            true => self.vdev.repair_block(&local.placement, &|bytes| matches_checksum(local, bytes)),
            false => read_erasable_block(&self.vdev, local).map(|_| Repair::default()),
        }
    }

    /// Whether each record's first copy is sound, from as few reads as their places allow.
    fn first_copies(&self, pointers: &[Pointer], mut buffer: &mut [u8]) -> Vec<bool> {
        let copies = pointers.iter().filter_map(|pointer| pointer.local.placement.copies().next());
        let extents: Vec<Extent> = copies.flatten().copied().collect();
        let is_read = self.vdev.read_extents(&extents, buffer).is_ok();
        let is_sound = |Pointer { local, .. }: &Pointer| {
            let bytes = buffer.split_off_mut(..padded(local.placement.bytes as usize));
            is_read && bytes.is_some_and(|bytes| matches_checksum(local, bytes))
        };
        pointers.iter().map(is_sound).collect()
    }

    fn records(&self, batch: &Batch) -> Vec<Result<Repair>> {
        let is_redundant = self.vdev.is_redundant();
        let first_look: Vec<Result<bool>> = BUFFER.with_borrow_mut(|buffer| {
            let Ok(buffer) = Buffer::reuse(buffer, batch.bytes) else {
                return batch.pointers.iter().map(|_| Err(rustix::io::Errno::NOMEM.into())).collect();
            };
            match &batch.seal {
                Some(seal) => {
                    let opened = verify_records(&self.vdev, seal, &batch.pointers, buffer);
                    opened.into_iter().map(|outcome| outcome.map(|()| true)).collect()
                }
                None if is_redundant => batch.pointers.iter().map(|_| Ok(false)).collect(),
                None => self.first_copies(&batch.pointers, buffer).into_iter().map(Ok).collect(),
            }
        });
        let finish = |(is_sound, Pointer { local, .. }): (Result<bool>, &Pointer)| {
            if is_sound? && !is_redundant && local.placement.copies().count() == 1 {
                Ok(Repair::default())
            } else {
                self.block(local)
            }
        };
        first_look.into_iter().zip(&batch.pointers).map(finish).collect()
    }
}

/// Records of one tree.
#[derive(Default)]
struct Batch {
    lineage: Option<Guid>,
    seal: Option<Seal>,
    keys: Vec<Key>,
    pointers: Vec<Pointer>,
    /// What they take in memory, expanded.
    bytes: usize,
}

/// Walks trees on the caller's thread, while workers verify their records.
pub(super) struct Scan<'a> {
    verifier: Verifier,
    progress: &'a Progress,
    found: &'a mut Found,
    /// The blocks that have been verified. Skipping blocks by their birth instead would miss a shared block
    /// if the first tree that has it has lost the node above it.
    seen: Reachable,
    born_from: Txg,
    is_wanted: &'a dyn Fn(&Local) -> bool,
    pace: Option<Pace<'a>>,
    batch: Batch,
    pipeline: Pipeline<(Batch, Vec<Result<Repair>>)>,
}

impl<'a> Scan<'a> {
    pub(super) fn new(
        inventory: &Inventory<'_>,
        verifier: Verifier,
        threads: usize,
        progress: &'a Progress,
        found: &'a mut Found,
    ) -> Self {
        let seen = Reachable::new(verifier.vdev.groups(), inventory.root);
        let (batch, pipeline) = (Batch::default(), Pipeline::for_reading(threads));
        Self {
            verifier,
            progress,
            found,
            seen,
            born_from: Txg(0),
            is_wanted: &|_| true,
            pace: None,
            batch,
            pipeline,
        }
    }

    /// Has it yield to mounts. The caller must hold no lock.
    pub(super) fn at(self, pace: Option<Pace<'a>>) -> Self {
        Self { pace, ..self }
    }

    /// Passes over what was born before `txg`.
    pub(super) fn born_from(self, txg: Txg) -> Self {
        Self { born_from: txg, ..self }
    }

    /// Verifies only the blocks that `is_wanted` picks. It still reads the nodes above them.
    pub(super) fn only(self, is_wanted: &'a dyn Fn(&Local) -> bool) -> Self {
        Self { is_wanted, ..self }
    }

    /// Verifies the blocks that no earlier tree had. With a seal, it also verifies the
    /// tree's MAC, tags and codecs.
    pub(super) fn tree(&mut self, tree: &Stored<'_>, seal: Option<Seal>) -> Result<()> {
        self.submit()?;
        (self.batch.lineage, self.batch.seal) = (tree.lineage(), seal.clone());
        if let (Some(seal), Some(chained)) = (&seal, &tree.chained)
            && !seal.is_root(&tree.root.portable, &chained.version.mac)
        {
            self.found.note(tree.lineage(), Key::MIN, &tree.root.local, Err(Fault::Authentication.into()))?;
        }
        walk(&NodeReader::new(self.verifier.vdev.clone(), seal), tree.root, self).map(drop)
    }

    /// Verifies the blocks that unfinished receives have stored. Those of a receive's base may be gone.
    pub(super) fn receives(&mut self, inventory: &Inventory<'_>) -> Result<()> {
        self.submit()?;
        (self.batch.lineage, self.batch.seal) = (None, None);
        let (reader, born_from) = (NodeReader::new(self.verifier.vdev.clone(), None), self.born_from);
        for receive in &inventory.partials {
            self.born_from = born_from.max(Txg::of(receive.base).next());
            // What a lost node of the catalog hides is reported with that node.
            for piece in partial::pieces(inventory.catalog, receive.id).flatten() {
                match piece {
                    Piece::Node { pointer, .. } => drop(walk(&reader, &pointer, self)?),
                    Piece::Record { local } if local.birth >= born_from && (self.is_wanted)(&local) => {
                        self.note(None, Key::MAX, &local, self.verifier.block(&local))?
                    }
                    Piece::Record { .. } => {}
                }
            }
        }
        self.born_from = born_from;
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.submit()?;
        self.drain()
    }

    fn drain(&mut self) -> Result<()> {
        while !self.pipeline.is_empty() {
            self.collect()?;
        }
        Ok(())
    }

    fn is_new(&mut self, pointer: &Pointer) -> bool {
        pointer.birth() >= self.born_from && self.seen.mark(pointer.local.placement.extents[0])
    }

    fn note(
        &mut self,
        lineage: Option<Guid>,
        key: Key,
        local: &Local,
        outcome: Result<Repair>,
    ) -> Result<()> {
        let bytes = local.placement.allocated_bytes();
        self.found.scanned_bytes += bytes;
        self.progress.add_bytes(bytes);
        self.found.note(lineage, key, local, outcome)
    }

    fn yield_to_mounts(&mut self) -> Result<()> {
        if self.pace.as_mut().is_some_and(Pace::is_slice_over) {
            self.drain()?;
            self.pace.as_mut().map(Pace::rest).transpose()?;
        }
        Ok(())
    }

    fn submit(&mut self) -> Result<()> {
        self.progress.check_cancelled()?;
        self.yield_to_mounts()?;
        if self.batch.keys.is_empty() {
            return Ok(());
        }
        if self.pipeline.is_full() {
            self.collect()?;
        }
        let next = Batch { lineage: self.batch.lineage, seal: self.batch.seal.clone(), ..Batch::default() };
        let (batch, verifier) = (std::mem::replace(&mut self.batch, next), self.verifier.clone());
        self.pipeline.submit(move || {
            let outcomes = verifier.records(&batch);
            (batch, outcomes)
        });
        Ok(())
    }

    fn collect(&mut self) -> Result<()> {
        let Some((batch, outcomes)) = self.pipeline.next() else { return Ok(()) };
        let mut records = batch.keys.iter().zip(&batch.pointers).zip(outcomes);
        records
            .try_for_each(|((&key, pointer), outcome)| self.note(batch.lineage, key, &pointer.local, outcome))
    }
}

impl Visitor for Scan<'_> {
    fn enter(&mut self, pointer: &Pointer, _: &Place) -> Result<Flow> {
        self.progress.check_cancelled()?;
        self.yield_to_mounts()?;
        Ok(if self.is_new(pointer) { Flow::Descend } else { Flow::Skip })
    }

    fn record(&mut self, key: Key, pointer: &Pointer) -> Result<()> {
        if (self.is_wanted)(&pointer.local) && self.is_new(pointer) {
            self.batch.keys.push(key);
            self.batch.pointers.push(pointer.clone());
            self.batch.bytes += padded(pointer.portable.logical_bytes as usize);
        }
        if self.batch.bytes >= BATCH_BYTES { self.submit() } else { Ok(()) }
    }

    fn leave(&mut self, pointer: &Pointer, block: &[u8]) -> Result<()> {
        self.found.walked_bytes += block.len() as u64;
        if !(self.is_wanted)(&pointer.local) {
            return Ok(());
        }
        let outcome = self.verifier.block(&pointer.local);
        let key = if outcome.is_ok() {
            Key::MIN
        } else {
            StoredNode::decode(block, &pointer.portable)?.entries[0].0
        };
        self.note(self.batch.lineage, key, &pointer.local, outcome)
    }

    fn lost(&mut self, pointer: &Pointer, place: &Place, error: Error) -> Result<()> {
        self.note(self.batch.lineage, place.first, &pointer.local, Err(error))
    }
}
