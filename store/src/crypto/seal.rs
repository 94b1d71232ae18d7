//! Sealing and opening one dataset's blocks.
//!
//! Salts and nonces are random, never counted: a pool file can be copied or
//! restored, and any counter in it would then repeat.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use subtle::ConstantTimeEq;

use super::aead::{Aead, Message};
use super::{Domain, MasterKey, NameHasher, random};
use crate::format::ids::{Checksum, Salt};
use crate::format::pointer::Portable;
use crate::format::{Suite, Wire};

/// The first byte of a root MAC's message. It is apart from the pool's and the stream's format versions,
/// because a replica keeps the MAC that it was sent.
const ROOT_MAC_KIND: u8 = 1;
const BLOCKS_PER_SALT: usize = 1 << 24;
const GROUP_BYTES: usize = 128 << 10;
const CACHED_SUBKEYS: usize = 256;

/// A payload to seal or open in place, with its pointer's portable half.
pub(crate) struct Envelope<'a> {
    pub portable: &'a mut Portable,
    /// The associated data: a node's shape, or nothing for a record, so that neither can pass for the other.
    pub associated: &'a [u8],
    pub payload: &'a mut [u8],
}

impl Envelope<'_> {
    fn message(&mut self) -> Message<'_> {
        Message {
            nonce: self.portable.nonce,
            aad: self.associated,
            data: self.payload,
            tag: self.portable.tag,
        }
    }
}

/// How a tree's blocks are protected: not at all, or by a key and suite.
#[derive(Clone, Default)]
pub(crate) struct Seal(Option<Arc<Keyed>>);

struct Keyed {
    master: Arc<MasterKey>,
    suite: Suite,
    lanes: usize,
    /// The salt that new blocks are sealed under, and how many blocks have used it.
    writing: Mutex<(Salt, usize)>,
    subkeys: Mutex<HashMap<Salt, Arc<Aead>>>,
}

impl Keyed {
    fn subkey(&self, salt: Salt) -> Arc<Aead> {
        let mut subkeys = self.subkeys.lock();
        if subkeys.len() >= CACHED_SUBKEYS {
            subkeys.clear();
        }
        let derive = || Arc::new(self.master.block_cipher(self.suite, salt));
        subkeys.entry(salt).or_insert_with(derive).clone()
    }

    fn salt_for(&self, blocks: usize) -> Salt {
        let mut writing = self.writing.lock();
        if writing.1 + blocks > BLOCKS_PER_SALT {
            *writing = (Salt(random()), 0);
        }
        writing.1 += blocks;
        writing.0
    }
}

impl Seal {
    pub(crate) const PLAIN: Self = Self(None);

    pub(crate) fn keyed(master: Arc<MasterKey>, suite: Suite) -> Self {
        let writing = Mutex::new((Salt(random()), 0));
        Self(Some(Arc::new(Keyed {
            master,
            suite,
            lanes: Aead::lanes(suite.cipher()),
            writing,
            subkeys: Mutex::default(),
        })))
    }

    pub(crate) fn master(&self) -> Option<Arc<MasterKey>> {
        self.0.as_ref().map(|keyed| keyed.master.clone())
    }

    /// How many of `lengths` to take through every stage together, from the first on: enough to
    /// fill the cipher and be worth a call, and otherwise few, so that they stay in the core's cache.
    pub(crate) fn group(&self, lengths: impl Iterator<Item = usize>) -> usize {
        let (lanes, mut bytes) = (self.0.as_ref().map_or(1, |keyed| keyed.lanes), 0);
        let is_wanted = |&(at, length): &(usize, usize)| {
            let is_full = at % lanes == 0 && bytes >= GROUP_BYTES;
            bytes += length;
            !is_full
        };
        lengths.enumerate().take_while(is_wanted).count()
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.0.is_none()
    }

    /// What stands in for the tag in a plain dataset. It identifies the block's
    /// content in any pool; for a record it equals the checksum.
    pub(crate) fn plain_tag(associated: &[u8], payload: &[u8]) -> [u8; 16] {
        match associated {
            [] => Checksum::of(payload).0,
            _ => Checksum::of(&[associated, payload].concat()).0,
        }
    }

    /// Encrypts each payload, and fills in its salt, nonce and tag.
    pub(crate) fn seal(&self, batch: &mut [Envelope<'_>]) {
        let Some(keyed) = &self.0 else {
            for envelope in batch {
                envelope.portable.tag = Self::plain_tag(envelope.associated, envelope.payload);
            }
            return;
        };
        let salt = keyed.salt_for(batch.len());
        let mut messages: Vec<_> = batch.iter_mut().map(Envelope::message).collect();
        keyed.subkey(salt).seal_afresh(&mut messages);
        let sealed: Vec<_> = messages.iter().map(|message| (message.nonce, message.tag)).collect();
        for (Envelope { portable, .. }, (nonce, tag)) in batch.iter_mut().zip(sealed) {
            (portable.salt, portable.nonce, portable.tag) = (salt, nonce, tag);
        }
    }

    /// Decrypts each payload, and says which were authentic. A plain block has
    /// only its checksum, which the caller has verified.
    pub(crate) fn open(&self, batch: &mut [Envelope<'_>]) -> Vec<bool> {
        let Some(keyed) = &self.0 else {
            return vec![true; batch.len()];
        };
        let runs = batch.chunk_by_mut(|a, b| a.portable.salt == b.portable.salt);
        runs.flat_map(|run| {
            let subkey = keyed.subkey(run[0].portable.salt);
            subkey.open(&mut run.iter_mut().map(Envelope::message).collect::<Vec<_>>())
        })
        .collect()
    }

    /// The MAC that makes `root` the root of a tree under this key and suite.
    pub(crate) fn root_mac(&self, root: &Portable) -> [u8; 32] {
        let Some(keyed) = &self.0 else { return [0; 32] };
        let mut message = vec![ROOT_MAC_KIND];
        keyed.master.id().put(&mut message);
        keyed.suite.put(&mut message);
        root.put(&mut message);
        keyed.master.mac("root", &message)
    }

    pub(crate) fn is_root(&self, root: &Portable, mac: &[u8; 32]) -> bool {
        self.root_mac(root).ct_eq(mac).into()
    }

    /// The records that may share blocks with those that it seals.
    pub(crate) fn domain(&self) -> Domain {
        self.0.as_ref().map_or_else(Domain::plain, |keyed| Domain::keyed(&keyed.master, keyed.suite))
    }

    pub(crate) fn name_hasher(&self) -> NameHasher {
        match &self.0 {
            Some(keyed) => NameHasher::keyed(&keyed.master, keyed.suite.mode()),
            None => NameHasher::public(),
        }
    }
}
