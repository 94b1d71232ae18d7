//! Building a tree from its blocks in post-order, and checking its structure.
//!
//! A block waits on a stack until its parent arrives and adopts it. A step that
//! fails leaves the stack as it was, so the stack can be saved at any time.

use super::base::{BaseTree, predecessor};
use super::input::{Blocks, Note, Records};
use super::invalid;
use crate::block::Contents;
use crate::crypto::Seal;
use crate::dataset::catalog::Catalog;
use crate::format::catalog::{Piece, Received};
use crate::format::ids::{Address, Checksum, ObjectId, Txg};
use crate::format::node::{Key, StoredNode};
use crate::format::pointer::{Copies, Extent, Local, Placement, Pointer, Portable};
use crate::format::sharing::Hint;
use crate::format::stream::{Begin, Borrow, End, Repeat, SentNode};
use crate::format::wire::ensure;
use crate::format::{Malformed, Wire, padded, units_for};
use crate::sharing::Kinship;
use crate::txn::Txn;
use crate::{Condition, Error, Result};

/// Far more than a node's worth for each level of any tree.
pub(super) const MAX_PIECES: usize = 1 << 15;

pub(super) struct Builder {
    pub pieces: Vec<Piece>,
    /// How many pieces at the bottom of the stack are unchanged since it was last saved.
    pub unchanged: usize,
    pub received: Received,
    base: Option<BaseTree>,
    /// The snapshot whose records the stream may borrow.
    pub lender: Option<BaseTree>,
    /// In a dry run: whether to believe what the stream says of snapshots that are not in the pool.
    pub trusts_stream: bool,
    /// Whether every record is shared where it can be, and not only those that the sender shared.
    pub dedup: bool,
    /// How often each record is stored.
    pub copies: Copies,
    /// The sender's name of the snapshot.
    source: String,
    /// Names the key and suite, and is empty for a plain tree.
    domain: Vec<u8>,
    is_plain: bool,
}

fn check(holds: bool, part: &'static str) -> Result<()> {
    ensure(holds, part).map_err(invalid)
}

fn not_in_base() -> Error {
    let reason = "the stream leaves out data that its base snapshot does not have here; send from another snapshot, or in full";
    Error::InvalidStream { reason: reason.into() }
}

pub(super) fn no_lender(source: &str) -> Error {
    let reason = "the replica has neither this origin of a clone, nor the snapshot that the stream starts from; send the clone in full";
    Error::refused(source, reason)
}

/// The local half of a pointer to a block that a dry run has not stored.
fn nowhere(bytes: usize, checksum: Checksum) -> Local {
    let extents = [Extent { address: Address(0), units: units_for(bytes) }].into_iter().collect();
    Local { birth: Txg(0), checksum, placement: Placement { bytes: bytes as u32, extents, is_record: true } }
}

/// A pointer to a block that a dry run has not seen, and takes to be as the stream says.
fn assumed(portable: &Portable) -> Pointer {
    let local = nowhere(portable.payload_bytes.max(1) as usize, Checksum(portable.tag));
    Pointer { portable: portable.clone(), local }
}

impl Builder {
    pub(super) fn new(pieces: Vec<Piece>, received: Received, begin: &Begin) -> Self {
        let (sealing, source) = (begin.sealing.as_ref(), begin.position.source.clone());
        let domain = sealing.map_or_else(Vec::new, |it| [it.slots.key.encode(), it.suite.encode()].concat());
        let is_plain = sealing.is_none();
        Self {
            unchanged: pieces.len(),
            pieces,
            received,
            base: None,
            lender: None,
            trusts_stream: false,
            dedup: false,
            copies: Copies::ONE,
            source,
            domain,
            is_plain,
        }
    }

    /// Has it find what the stream leaves out in these snapshots.
    pub(super) fn open_trees(
        &mut self,
        catalog: Catalog<'_>,
        base: Option<ObjectId>,
        lender: Option<ObjectId>,
    ) -> Result<()> {
        let open =
            |id| Ok::<_, Error>(BaseTree::new(catalog.0.vdev().clone(), catalog.snapshot(id)?.version.root));
        (self.base, self.lender) = (base.map(open).transpose()?, lender.map(open).transpose()?);
        Ok(())
    }

    /// Without a transaction, it only checks the blocks, and stores nothing.
    pub(super) fn add(&mut self, txn: Option<&Txn>, blocks: &Blocks) -> Result<()> {
        let count = if let Blocks::Records(records) = blocks { records.sizes.len() } else { 1 };
        check(
            matches!(blocks, Blocks::Node(_)) || self.pieces.len() + count <= MAX_PIECES,
            "tree structure",
        )?;
        match blocks {
            Blocks::Records(records) => self.add_records(txn, &records.buffer, records.each().collect()),
            Blocks::Node(node) => self.add_node(txn, node),
            Blocks::Repeat(repeat) => self.add_repeat(txn, repeat),
            Blocks::Borrow(borrow) => self.add_borrowed(txn, borrow),
        }
    }

    /// Stores those of `records` that the stream may refer to again.
    pub(super) fn add_recurring(&mut self, txn: &Txn, records: &Records) -> Result<()> {
        let mut recurring = records.each().filter(|(_, _, note)| note.recurs);
        recurring.try_for_each(|record| self.add_records(Some(txn), record.1, vec![record]))
    }

    fn push_record(&mut self, local: Local) {
        self.received.allocated_bytes =
            self.received.allocated_bytes.saturating_add(local.placement.allocated_bytes());
        self.received.blocks += 1;
        self.pieces.push(Piece::Record { local });
    }

    /// `records` lie in `buffer` from its start.
    fn add_records(
        &mut self,
        txn: Option<&Txn>,
        buffer: &[u8],
        records: Vec<(usize, &[u8], &Note)>,
    ) -> Result<()> {
        let Some(txn) = txn else {
            records
                .iter()
                .for_each(|&(size, bytes, _)| self.push_record(nowhere(size, Checksum::of(&bytes[..size]))));
            return Ok(());
        };
        let kinships = records.iter().map(|&(size, bytes, note)| {
            let hint = note.hint.clone().or_else(|| self.dedup.then(Hint::default))?;
            let relative =
                hint.source.and_then(|key| Some((self.base.as_mut()?.record(key).ok()??.local, key)));
            let listing = hint.listing(&self.domain, Checksum::of(&bytes[..size]), size);
            Some(Kinship { listing, relative, recurs: note.recurs })
        });
        let kinships: Vec<_> = kinships.collect();
        let sizes: Vec<_> = records.iter().map(|(size, ..)| *size).collect();
        txn.blocks.store_received(txn.txg(), self.copies, buffer, &sizes, &kinships, &mut |local| {
            self.push_record(local)
        })
    }

    fn add_repeat(&mut self, txn: Option<&Txn>, repeat: &Repeat) -> Result<()> {
        let (size, checksum) = (repeat.bytes as usize, repeat.checksum);
        let local = txn.map_or(Ok(Some(nowhere(size, checksum))), |txn| {
            let listing = repeat.hint.listing(&self.domain, checksum, size);
            txn.blocks.repeat_listed(&listing, txn.txg(), self.copies, |stored| {
                Repeat::digest(stored) == repeat.digest
            })
        })?;
        let reason = Condition::RecordNotKept.text();
        local.map(|local| self.push_record(local)).ok_or_else(|| Error::refused(&self.source, reason))
    }

    fn add_borrowed(&mut self, txn: Option<&Txn>, Borrow { key, portable, hint }: &Borrow) -> Result<()> {
        let lent = match &mut self.lender {
            Some(lender) => {
                lender.record(*key)?.filter(|lent| lent.portable == *portable).ok_or_else(not_in_base)?
            }
            None if self.trusts_stream => assumed(portable),
            None => return Err(no_lender(&self.source)),
        };
        let Local { checksum, placement, .. } = &lent.local;
        let listing =
            hint.as_ref().map(|hint| hint.listing(&self.domain, *checksum, placement.bytes as usize));
        let shared = txn
            .map(|txn| txn.blocks.borrow(&lent.local, *key, listing, txn.txg(), self.copies))
            .transpose()?;
        self.push_record(shared.unwrap_or(lent.local));
        Ok(())
    }

    fn add_node(&mut self, txn: Option<&Txn>, node: &SentNode) -> Result<()> {
        let (level, entries, shape) = (node.shape.level, &node.shape.entries, node.shape.encode());
        check(
            !self.is_plain || node.portable.tag == Seal::plain_tag(&shape, &node.payload),
            "node checksum",
        )?;
        let kept = self.pieces.len().checked_sub(node.is_sent.iter().filter(|&&is_sent| is_sent).count());
        let kept =
            kept.filter(|&kept| kept < MAX_PIECES).ok_or_else(|| invalid(Malformed("tree structure")))?;

        let (mut locals, mut adopted, mut next_piece) = (Vec::new(), self.received.adopted, kept);
        let mut last = entries[entries.len() - 1].0;
        let pointed = entries
            .iter()
            .enumerate()
            .filter_map(|(at, (key, portable))| Some((at, *key, portable.as_ref()?)));
        for ((at, key, portable), &is_sent) in pointed.zip(&node.is_sent) {
            let next = entries.get(at + 1).map(|(next, _)| *next);
            let (pointer, beneath) = match is_sent {
                true => self.sent(next_piece, level, key, portable)?,
                false if self.trusts_stream && self.base.is_none() => (assumed(portable), key),
                false => self.unsent(level, key, next)?,
            };
            if pointer.portable != *portable {
                return Err(if is_sent { invalid(Malformed("tree structure")) } else { not_in_base() });
            }
            check(next.is_none_or(|next| beneath < next), "key order")?;
            if is_sent {
                adopted += pointer.usage();
                next_piece += 1;
            }
            last = last.max(beneath);
            locals.push(pointer.local);
        }

        let mut block = Vec::new();
        StoredNode::put(&shape, &locals, &node.payload, &mut block);
        let size = block.len();
        block.resize(padded(size), 0);
        let local = match txn {
            Some(txn) => txn
                .blocks
                .write_blocks(Contents::DatasetNode, self.copies, txn.txg(), &block, &[size])?
                .remove(0),
            None => nowhere(size, Checksum::default()),
        };
        let allocated_bytes = self.received.allocated_bytes.saturating_add(local.placement.allocated_bytes());
        self.received = Received { blocks: self.received.blocks + 1, allocated_bytes, adopted };
        self.pieces.truncate(kept);
        self.unchanged = self.unchanged.min(kept);
        self.pieces.push(Piece::Node {
            pointer: Pointer { portable: node.portable.clone(), local },
            level,
            first: entries[0].0,
            last,
        });
        Ok(())
    }

    /// The pointer to a block on the stack, and the last key beneath that block. It checks that the block
    /// fits at `key` in a node that has `level`.
    fn sent(&self, piece: usize, level: u32, key: Key, portable: &Portable) -> Result<(Pointer, Key)> {
        match &self.pieces[piece] {
            Piece::Record { local } if level == 0 && local.placement.bytes == portable.payload_bytes => {
                check(!self.is_plain || local.checksum.0 == portable.tag, "record checksum")?;
                Ok((Pointer { portable: portable.clone(), local: local.clone() }, key))
            }
            Piece::Node { pointer, level: own, first, last }
                if level.checked_sub(1) == Some(*own) && *first == key =>
            {
                Ok((pointer.clone(), *last))
            }
            _ => Err(invalid(Malformed("tree structure"))),
        }
    }

    /// As [`Self::sent`], for a block of the base. The second value may be an upper bound instead of the
    /// exact last key, if that bound is less than `next`.
    fn unsent(&mut self, level: u32, key: Key, next: Option<Key>) -> Result<(Pointer, Key)> {
        let base = self.base.as_mut().ok_or_else(not_in_base)?;
        if level == 0 {
            return Ok((base.record(key)?.ok_or_else(not_in_base)?, key));
        }
        let (pointer, end) = base.node(level - 1, key)?.ok_or_else(not_in_base)?;
        Ok((pointer, if next >= Some(end) { predecessor(end) } else { base.last_before(end)? }))
    }

    /// The root of the finished tree, which then counts as adopted.
    pub(super) fn finish(&mut self, end: &End) -> Result<Pointer> {
        check(!self.is_plain || end.mac == [0; 32], "root")?;
        match (&self.pieces[..], &mut self.base) {
            ([Piece::Node { pointer, .. }], _) if pointer.portable == end.root => {
                self.received.adopted += pointer.usage();
                Ok(pointer.clone())
            }
            ([], Some(base)) => {
                let root = base.node(end.level, end.first)?.map(|(pointer, _)| pointer);
                root.filter(|root| root.portable == end.root).ok_or_else(not_in_base)
            }
            ([], None) if self.trusts_stream => Ok(assumed(&end.root)),
            _ => Err(invalid(Malformed("root"))),
        }
    }
}
