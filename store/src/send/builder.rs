//! Building a tree from its blocks in post-order, and checking its structure.
//!
//! A block waits on a stack until its parent arrives and adopts it. A step that
//! fails leaves the stack as it was, so the stack can be saved at any time.

use super::base::{BaseTree, predecessor};
use super::input::Records;
use super::invalid;
use crate::block::Contents;
use crate::crypto::Seal;
use crate::format::catalog::{Piece, Received};
use crate::format::node::{Key, StoredNode};
use crate::format::pointer::{Pointer, Portable};
use crate::format::sharing::Hint;
use crate::format::stream::{End, Sealing, SentNode};
use crate::format::wire::ensure;
use crate::format::{Malformed, Wire, padded};
use crate::sharing::Kinship;
use crate::txn::Txn;
use crate::{Error, Result};

/// Far more than a node's worth for each level of any tree.
const MAX_PIECES: usize = 1 << 15;

pub(super) struct Builder {
    pub pieces: Vec<Piece>,
    /// How many pieces at the bottom of the stack are unchanged since it was last saved.
    pub unchanged: usize,
    pub received: Received,
    pub base: Option<BaseTree>,
    /// Whether every record is shared where it can be, and not only those that the sender shared.
    pub dedup: bool,
    /// Names the key and cipher, and is empty for a plain tree.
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

impl Builder {
    pub(super) fn new(pieces: Vec<Piece>, received: Received, sealing: Option<&Sealing>) -> Self {
        let domain = sealing.map_or_else(Vec::new, |it| [it.slots.key.encode(), it.suite.encode()].concat());
        let is_plain = sealing.is_none();
        Self { unchanged: pieces.len(), pieces, received, base: None, dedup: false, domain, is_plain }
    }

    pub(super) fn add_records(&mut self, txn: &Txn, records: &Records) -> Result<()> {
        check(self.pieces.len() + records.sizes.len() <= MAX_PIECES, "tree structure")?;
        let mut offset = 0;
        let kinships = records.sizes.iter().zip(&records.hints).map(|(&size, hint)| {
            let stored = &records.buffer[offset..][..size];
            offset += padded(size);
            let hint = hint.clone().or_else(|| self.dedup.then(Hint::default))?;
            let relative =
                hint.source.and_then(|key| Some((self.base.as_mut()?.record(key).ok()??.local, key)));
            Some(Kinship { listing: hint.listing(&self.domain, stored), relative })
        });
        let kinships: Vec<_> = kinships.collect();
        txn.blocks.store_received(txn.txg(), &records.buffer, &records.sizes, &kinships, &mut |local| {
            self.received.allocated_bytes =
                self.received.allocated_bytes.saturating_add(local.placement.allocated_bytes());
            self.received.blocks += 1;
            self.pieces.push(Piece::Record { local });
        })
    }

    pub(super) fn add_node(&mut self, txn: &Txn, node: &SentNode) -> Result<()> {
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
        let local = txn.blocks.write_blocks(Contents::DatasetNode, txn.txg(), &block, &[size])?.remove(0);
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
            _ => Err(invalid(Malformed("root"))),
        }
    }
}
