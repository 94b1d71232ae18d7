//! AES-CCM (NIST SP 800-38C), several messages at a time.
//!
//! This file is the mode: block formats, padding and tags. Each stage sweeps the whole
//! batch before the next begins, so that even single blocks of different messages
//! overlap in the CPU. Runs of whole blocks go through [`lanes`] to [`kernel`].

mod kernel;
mod lanes;

pub(in crate::crypto) use self::kernel::max_lanes;
use self::kernel::{Chain, Lane};
use super::keys::RoundKeys;
use super::text::{Absorb, Open, Seal};
use super::{Block, Isa, is_same_tag, xor};
use crate::crypto::aead::{Engine, Message};

/// In the flags of every formatted block: a length or counter field of three bytes.
const FLAG_FIELD_BYTES: u8 = 3 - 1;
const FLAG_TAG_BYTES: u8 = ((16 - 2) / 2) << 3;
const FLAG_HAS_AAD: u8 = 1 << 6;

pub(in crate::crypto) struct Ccm {
    keys: RoundKeys,
}

impl Ccm {
    pub(in crate::crypto) fn new(isa: Isa, key: &[u8]) -> Self {
        Self { keys: RoundKeys::new(isa, key) }
    }

    /// Each message's MAC and counter state just before its first block of data.
    fn begin(&self, batch: &[Message<'_>]) -> Vec<Chain> {
        let mut chains: Vec<_> = batch.iter().map(|message| self.chain(message)).collect();
        let mut unread = Vec::with_capacity(batch.len());
        for (chain, message) in chains.iter_mut().zip(batch) {
            let (first, rest) = split_aad(message.aad);
            if !message.aad.is_empty() {
                self.absorb(chain, &first);
            }
            unread.push(rest.as_chunks());
        }
        let runs = chains.iter_mut().zip(&unread);
        lanes::run(&self.keys, runs.map(|(chain, (blocks, _))| Lane::new(chain, Absorb(blocks))));
        for (chain, (_, tail)) in chains.iter_mut().zip(&unread) {
            self.absorb(chain, tail);
        }
        chains
    }

    fn chain(&self, message: &Message<'_>) -> Chain {
        let aad_flag = if message.aad.is_empty() { 0 } else { FLAG_HAS_AAD };
        let first = format_block(aad_flag | FLAG_TAG_BYTES, &message.nonce, message.data.len());
        let counter = format_block(0, &message.nonce, 1);
        Chain {
            mac: self.keys.encrypt(first),
            keystream: self.keys.encrypt(counter),
            counter: u128::from_be_bytes(counter).to_le_bytes(),
        }
    }

    /// Adds up to one block to the MAC, padded with zeros. No bytes make no block.
    fn absorb(&self, chain: &mut Chain, bytes: &[u8]) {
        if !bytes.is_empty() {
            xor(&mut chain.mac, bytes);
            chain.mac = self.keys.encrypt(chain.mac);
        }
    }

    fn tag(&self, chain: &Chain, nonce: &[u8; 12]) -> Block {
        let mut tag = self.keys.encrypt(format_block(0, nonce, 0));
        xor(&mut tag, &chain.mac);
        tag
    }
}

impl Engine for Ccm {
    fn seal(&self, batch: &mut [Message<'_>]) {
        let mut chains = self.begin(batch);
        let runs = chains.iter_mut().zip(batch.iter_mut());
        lanes::run(
            &self.keys,
            runs.map(|(chain, message)| Lane::new(chain, Seal(message.data.as_chunks_mut().0))),
        );
        for (chain, message) in chains.iter_mut().zip(batch) {
            let (_, tail) = message.data.as_chunks_mut::<16>();
            self.absorb(chain, tail);
            xor(tail, &chain.keystream);
            message.tag = self.tag(chain, &message.nonce);
        }
    }

    fn open(&self, batch: &mut [Message<'_>]) -> Vec<bool> {
        let mut chains = self.begin(batch);
        let runs = chains.iter_mut().zip(batch.iter_mut());
        lanes::run(
            &self.keys,
            runs.map(|(chain, message)| Lane::new(chain, Open(message.data.as_chunks_mut().0))),
        );
        let verify = |(chain, message): (&mut Chain, &mut Message<'_>)| {
            let (_, tail) = message.data.as_chunks_mut::<16>();
            xor(tail, &chain.keystream);
            self.absorb(chain, tail);
            is_same_tag(self.tag(chain, &message.nonce), message.tag)
        };
        chains.iter_mut().zip(batch).map(verify).collect()
    }
}

/// The layout that the MAC's first block and the counter blocks share.
fn format_block(flags: u8, nonce: &[u8; 12], field: usize) -> Block {
    debug_assert!(field < 1 << 24);
    let mut block = (field as u128).to_be_bytes();
    block[0] = flags | FLAG_FIELD_BYTES;
    block[1..13].copy_from_slice(nonce);
    block
}

/// The block that holds the encoded length and the start of `aad`, and the bytes left over.
fn split_aad(aad: &[u8]) -> (Block, &[u8]) {
    let length = aad.len() as u64;
    let (marker, length_bytes): (&[u8], usize) = match length {
        0..0xFF00 => (&[], 2),
        0xFF00..0x1_0000_0000 => (&[0xFF, 0xFE], 4),
        _ => (&[0xFF, 0xFF], 8),
    };
    let mut block = [0; 16];
    let (prefix, room) = block.split_at_mut(marker.len() + length_bytes);
    prefix[..marker.len()].copy_from_slice(marker);
    prefix[marker.len()..].copy_from_slice(&length.to_be_bytes()[8 - length_bytes..]);
    let (start, rest) = aad.split_at(room.len().min(aad.len()));
    room[..start.len()].copy_from_slice(start);
    (block, rest)
}
