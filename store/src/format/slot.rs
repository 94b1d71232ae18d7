//! Key slots: a master key wrapped under each of its secrets.

use std::fmt;
use std::ops::RangeInclusive;

use super::ids::KeyId;
use super::wire::{wire_enum, wire_struct};

pub(crate) const MAX_SLOTS: usize = 8;
pub(crate) const KDF_MEMORY_KIB: RangeInclusive<u32> = 8 << 10..=4 << 20;
pub(crate) const KDF_PASSES: RangeInclusive<u32> = 1..=64;

wire_enum! {
    /// How a secret is written.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[non_exhaustive]
    pub enum KeyFormat {
        /// A line of text, stretched with Argon2id.
        #[default]
        0 => Passphrase,
        /// A line of 64 hexadecimal digits.
        1 => Hex,
        /// The bytes of a whole file.
        2 => Raw,
    }
}

impl KeyFormat {
    pub(crate) const ALL: [Self; 3] = [Self::Passphrase, Self::Hex, Self::Raw];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Passphrase => "passphrase",
            Self::Hex => "hex",
            Self::Raw => "raw",
        }
    }
}

impl fmt::Display for KeyFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

wire_struct! {
    /// What Argon2id is made to spend. It always runs 4 lanes.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct KdfCost {
        pub memory_kib: u32,
        pub passes: u32,
    }
    valid = |c| KDF_MEMORY_KIB.contains(&c.memory_kib) && KDF_PASSES.contains(&c.passes);
}

impl Default for KdfCost {
    fn default() -> Self {
        Self { memory_kib: 64 << 10, passes: 3 }
    }
}

wire_enum! {
    /// How a secret becomes the key that wraps the master key.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) enum Kdf {
        0 => HkdfSha256,
        1 => Argon2id { cost: KdfCost },
    }
}

wire_struct! {
    /// The part of a slot that its wrapping authenticates.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct SlotHeader {
        pub number: u32,
        pub format: KeyFormat,
        pub kdf: Kdf,
        pub salt: [u8; 32],
        /// Seconds since the epoch.
        pub created: i64,
        pub label: String,
    }
    valid = |h| (h.number as usize) < MAX_SLOTS && h.label.len() <= 255;
}

wire_struct! {
    /// The master key under AES-256-GCM, with the key id and header as associated data.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Slot {
        pub header: SlotHeader,
        pub nonce: [u8; 12],
        pub wrapped: [u8; 32],
        pub tag: [u8; 16],
    }
}

wire_struct! {
    /// Every slot of one master key. It fills a block of its own.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct SlotSet {
        pub key: KeyId,
        /// Rises with every change, so the newer of two sets is known.
        pub generation: u64,
        pub slots: Vec<Slot>,
        /// Covers the fields above, under the master key.
        pub mac: [u8; 32],
    }
    valid = |s| (1..=MAX_SLOTS).contains(&s.slots.len());
}
