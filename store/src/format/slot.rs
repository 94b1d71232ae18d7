//! Key slots: a master key wrapped under each of its secrets.

use std::fmt;
use std::ops::{Range, RangeInclusive};

use super::Mode;
use super::feature::{FIPS, Features};
use super::frame::{Rejected, frame_unpadded_with, unframe};
use super::ids::{KeyId, SlotId};
use super::wire::{Wire, wire_enum, wire_struct};

pub(crate) const MAX_SLOTS: usize = 8;
pub(crate) const MAX_LABEL_BYTES: usize = 255;
/// How many retired slots a set remembers.
pub(crate) const MAX_RETIRED: usize = 256;
/// How many slot sets of one key may wait for an unlock to verify them.
pub(crate) const MAX_WAITING: usize = 256;
const BACKUP_MAGIC: &[u8; 8] = b"CENOTE\0K";
pub(crate) const KDF_MEMORY_KIB: RangeInclusive<u32> = 8 << 10..=4 << 20;
pub(crate) const KDF_PASSES: RangeInclusive<u32> = 1..=64;
pub(crate) const PBKDF2_ITERATIONS: RangeInclusive<u32> = 100_000..=100_000_000;

wire_enum! {
    /// How a secret is written.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[non_exhaustive]
    pub enum KeyFormat {
        /// A line of text, stretched with Argon2id, or with PBKDF2 under `fips=on`.
        #[default]
        0 => Passphrase,
        /// A line of 64 hexadecimal digits.
        1 => Hex,
        /// The bytes of a whole file.
        2 => Raw,
        /// A line that cenote generated, to be typed back from paper.
        3 => Recovery,
    }
}

impl KeyFormat {
    /// The formats that `keyformat` may be set to.
    pub(crate) const ALL: [Self; 3] = [Self::Passphrase, Self::Hex, Self::Raw];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Passphrase => "passphrase",
            Self::Hex => "hex",
            Self::Raw => "raw",
            Self::Recovery => "recovery",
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

wire_struct! {
    /// What PBKDF2-HMAC-SHA-256 is made to spend.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Pbkdf2Cost {
        pub iterations: u32,
    }
    valid = |c| PBKDF2_ITERATIONS.contains(&c.iterations);
}

impl Default for Pbkdf2Cost {
    /// OWASP's figure for this hash.
    fn default() -> Self {
        Self { iterations: 600_000 }
    }
}

wire_enum! {
    /// How a secret becomes the key that wraps the master key.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) enum Kdf {
        0 => HkdfSha256,
        1 => Argon2id { cost: KdfCost },
        2 => Pbkdf2 { cost: Pbkdf2Cost },
    }
}

impl Kdf {
    /// Whether a key in `mode` may have a slot with it.
    pub(crate) fn suits(self, mode: Mode) -> bool {
        match self {
            Self::HkdfSha256 => true,
            Self::Argon2id { .. } => mode == Mode::Standard,
            Self::Pbkdf2 { .. } => mode == Mode::Fips,
        }
    }

    pub(crate) fn argon2id_cost(self) -> Option<KdfCost> {
        if let Self::Argon2id { cost } = self { Some(cost) } else { None }
    }

    pub(crate) fn pbkdf2_cost(self) -> Option<Pbkdf2Cost> {
        if let Self::Pbkdf2 { cost } = self { Some(cost) } else { None }
    }
}

wire_struct! {
    /// The part of a slot that its wrapping authenticates.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct SlotHeader {
        pub format: KeyFormat,
        pub kdf: Kdf,
        pub salt: [u8; 32],
        /// Seconds since the epoch.
        pub created: i64,
        pub label: String,
    }
    valid = |h| h.label.len() <= MAX_LABEL_BYTES;
}

wire_struct! {
    /// The master key under AES-256-GCM, with the key id and header as associated data.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Slot {
        /// The id and the number are not authenticated by the wrapping, so that a merge can change
        /// them without the secret.
        pub id: SlotId,
        pub number: u32,
        pub header: SlotHeader,
        pub nonce: [u8; 12],
        pub wrapped: [u8; 32],
        pub tag: [u8; 16],
    }
    valid = |s| (s.number as usize) < MAX_SLOTS;
}

impl Slot {
    /// Whether two slots hold the same wrapped key, whatever their ids and numbers.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        (self.tag, self.wrapped, self.nonce) == (other.tag, other.wrapped, other.nonce)
            && self.header == other.header
    }
}

wire_struct! {
    /// Every slot of one master key. It fills a block of its own.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct SlotSet {
        pub key: KeyId,
        /// Rises with every change.
        pub generation: u64,
        pub slots: Vec<Slot>,
        /// The slots that were replaced or removed, oldest first.
        pub retired: Vec<SlotId>,
        /// Covers the fields above, under the master key.
        pub mac: [u8; 32],
    }
    valid = |s| (1..=MAX_SLOTS).contains(&s.slots.len()) && s.retired.len() <= MAX_RETIRED;
}

impl SlotSet {
    pub(crate) fn has(&self, id: SlotId) -> bool {
        self.slots.iter().any(|slot| slot.id == id)
    }

    /// Each slot's number, and where its bytes are in the set's encoding.
    pub(crate) fn slot_ranges(&self) -> impl Iterator<Item = (u32, Range<u64>)> {
        let before = [self.key.encode(), self.generation.encode(), (self.slots.len() as u64).encode()];
        self.slots.iter().scan(before.concat().len() as u64, |end, slot| {
            let start = std::mem::replace(end, *end + slot.encode().len() as u64);
            Some((slot.number, start..*end))
        })
    }
}

wire_struct! {
    /// What `backup-key` saves: the pool's own slot set, and the sets that wait to be verified.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Backup {
        pub sets: Vec<SlotSet>,
    }
    valid = |b| (1..=1 + MAX_WAITING).contains(&b.sets.len()) && b.sets.iter().all(|set| set.key == b.sets[0].key);
}

impl Backup {
    pub(crate) fn to_file(&self) -> Vec<u8> {
        let mut features = Features::default();
        if self.sets.iter().flat_map(|set| &set.slots).any(|slot| !slot.header.kdf.suits(Mode::Standard)) {
            features.add(FIPS);
        }
        frame_unpadded_with(BACKUP_MAGIC, &features, self)
    }

    /// The error says what is wrong with the file.
    pub(crate) fn from_file(file: &[u8]) -> Result<Self, String> {
        unframe(BACKUP_MAGIC, file).map_err(|rejected| match rejected {
            Rejected::Foreign => "the file is not a key backup".into(),
            Rejected::Damaged | Rejected::Malformed => "the key backup is damaged".into(),
            Rejected::Newer(newer) => format!("the key backup {newer}"),
        })
    }
}
