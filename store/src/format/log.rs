//! The intent log: what a mount has made durable since its dataset's last commit.
//!
//! A log is a chain of frames, each starting a unit. A frame is its CRC-32 and its body's length,
//! both 4 bytes little-endian, and then the body: a list of portable halves and their payloads,
//! which joined and opened are a run of [`Edit`]s. A [`Stamp`] ends the padding of its last unit.

use super::UNIT;
use super::ids::{Checksum, Guid, Txg};
use super::inode::{Kind, RECORD_BYTES};
use super::node::Key;
use super::pointer::{Codec, Extent, Portable};
use super::wire::{Decoded, Wire, ensure, take_bytes, wire_enum, wire_struct};

/// The most bytes of edits in one frame.
pub(crate) const MAX_FRAME_BYTES: usize = 16 << 20;
/// The most payloads that a frame is cut into.
pub(crate) const MAX_PARTS: usize = 16;
/// The most that the records which a log changes may add up to. Replay holds them in memory.
pub(crate) const MAX_REPLAY_BYTES: usize = 256 << 20;
pub(crate) const PREFIX_BYTES: usize = 8;
pub(crate) const MAX_BODY_BYTES: usize = MAX_FRAME_BYTES + 4096;
const STAMP_BYTES: usize = 24;

/// No node's shape starts with this, so a frame's payload never opens as a node's.
const MAGIC: [u8; 8] = *b"CENOTE\0I";

wire_struct! {
    /// The catalog's record of a dataset's log.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Log {
        /// Random, so that nothing an earlier log left in the same place can pass for a frame.
        pub guid: Guid,
        /// The free space that writers must leave after a crash, so that the log can be replayed.
        pub promised_bytes: u64,
        pub area: Vec<Extent>,
    }
    valid = |log| log.area.iter().map(|extent| u64::from(extent.units)).sum::<u64>() <= 1 << 24;
}

wire_struct! {
    /// A frame's place in its chain. It is not stored: the checksum and the cipher cover it.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Link {
        pub log: Guid,
        /// The tag and birth of the root that the edits apply to.
        pub base_tag: [u8; 16],
        pub base_birth: Txg,
        pub sequence: u64,
        /// The tag of the previous frame's last payload; zeros for the first frame.
        pub previous: [u8; 16],
    }
}

impl Link {
    /// The associated data of payload number `part`, in a frame that has `parts` payloads.
    pub(crate) fn associated(&self, part: usize, parts: usize) -> Vec<u8> {
        [&MAGIC[..], &self.encode(), &[part as u8, parts as u8]].concat()
    }

    pub(crate) fn checksum(&self, body: &[u8]) -> u32 {
        let mut crc = crc32fast::Hasher::new();
        crc.update(&self.encode());
        crc.update(body);
        crc.finalize()
    }

    /// The link of the frame that follows the one with `parts`.
    pub(crate) fn next(&self, parts: &[Portable]) -> Self {
        let previous = parts.last().map_or(self.previous, |last| last.tag);
        Self { sequence: self.sequence + 1, previous, ..self.clone() }
    }
}

/// What the last bytes of a unit say about a chain. They can be read without any earlier frame,
/// so they show whether a chain went on past a frame that does not verify.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stamp {
    /// The chain's frames with lower numbers than `sequence` were durable when the unit was written.
    Own { sequence: u64 },
    /// The unit was written for the same log when its dataset had another root.
    Other,
}

fn short_hash(bytes: &[u8]) -> [u8; 8] {
    *Checksum::of(bytes).0.first_chunk().expect("a checksum has 16 bytes")
}

impl Link {
    fn base_hash(&self) -> [u8; 8] {
        short_hash(&[&self.base_tag[..], &self.base_birth.encode()].concat())
    }

    fn stamp_check(&self, unit_number: u32, fields: &[u8]) -> [u8; 8] {
        short_hash(&[&MAGIC[..], &self.log.0, &unit_number.to_le_bytes(), fields].concat())
    }

    /// Writes this link's stamp over the end of `units`, the last of which is the log's unit `unit_number`.
    pub(crate) fn stamp(&self, unit_number: u32, units: &mut [u8]) {
        let fields = [self.base_hash(), self.sequence.to_le_bytes()].concat();
        let start = units.len() - STAMP_BYTES;
        units[start..].copy_from_slice(&[&fields[..], &self.stamp_check(unit_number, &fields)].concat());
    }

    /// The stamp at the end of `unit`, if it has one for this log.
    pub(crate) fn read_stamp(&self, unit_number: u32, unit: &[u8]) -> Option<Stamp> {
        let (fields, check) = unit.last_chunk::<STAMP_BYTES>()?.split_last_chunk()?;
        let (base, sequence) = fields.split_last_chunk()?;
        (*check == self.stamp_check(unit_number, fields)).then(|| match base == self.base_hash() {
            true => Stamp::Own { sequence: u64::from_le_bytes(*sequence) },
            false => Stamp::Other,
        })
    }
}

/// Whether the padding of a frame of `stored_bytes` can hold a stamp.
pub(crate) fn has_room_for_stamp(stored_bytes: usize) -> bool {
    stored_bytes.next_multiple_of(UNIT) - stored_bytes >= STAMP_BYTES
}

/// A frame whose payloads are sealed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    pub parts: Vec<Portable>,
    pub payloads: Vec<u8>,
}

impl Frame {
    /// The stored form, without padding.
    pub(crate) fn to_bytes(&self, link: &Link) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.payloads.len() + 8192);
        bytes.resize(PREFIX_BYTES, 0);
        self.parts.put(&mut bytes);
        bytes.extend_from_slice(&self.payloads);
        let (prefix, body) = bytes.split_at_mut(PREFIX_BYTES);
        prefix[..4].copy_from_slice(&link.checksum(body).to_le_bytes());
        prefix[4..].copy_from_slice(&(body.len() as u32).to_le_bytes());
        bytes
    }

    /// The length, without padding, of a frame that starts with `start`, if one could.
    pub(crate) fn stored_bytes(start: &[u8]) -> Option<usize> {
        let body = u32::from_le_bytes(*start.get(4..)?.first_chunk()?) as usize;
        (1..=MAX_BODY_BYTES).contains(&body).then_some(PREFIX_BYTES + body)
    }

    /// `None` unless `bytes` start with the frame at `link`.
    pub(crate) fn from_bytes(bytes: &[u8], link: &Link) -> Option<Decoded<Self>> {
        let body = bytes.get(PREFIX_BYTES..Self::stored_bytes(bytes)?)?;
        (bytes[..4] == link.checksum(body).to_le_bytes()).then(|| Self::from_body(body))
    }

    /// The parts of a frame that starts with `start`, if one could. Nothing has verified them.
    pub(crate) fn unverified_parts(start: &[u8]) -> Option<Vec<Portable>> {
        Self::take_parts(&mut start.get(PREFIX_BYTES..)?).ok()
    }

    /// The length, without padding, of a frame with these `parts`.
    pub(crate) fn length_with(parts: &[Portable]) -> usize {
        let each = parts.iter().map(|part| part.encode().len() + part.payload_bytes as usize);
        PREFIX_BYTES + 1 + each.sum::<usize>()
    }

    fn take_parts(body: &mut &[u8]) -> Decoded<Vec<Portable>> {
        ensure(body.first().is_some_and(|&parts| (1..=MAX_PARTS).contains(&parts.into())), "log frame")?;
        Wire::take(body)
    }

    fn from_body(mut body: &[u8]) -> Decoded<Self> {
        let parts = Self::take_parts(&mut body)?;
        let length = parts.iter().map(|part| part.payload_bytes as usize).sum();
        let payloads = take_bytes(&mut body, length)?.to_vec();
        ensure(body.is_empty() && parts.iter().all(|part| part.codec == Codec::None), "log frame")?;
        Ok(Self { parts, payloads })
    }
}

wire_enum! {
    /// One change to a dataset's tree.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) enum Edit {
        /// Sets an item. An inode keeps the allocated bytes that it has.
        0 => Put { key: Key, value: Box<[u8]> },
        1 => Delete { key: Key },
        /// Overwrites part of a record, which grows with zeros as it must.
        2 => Write { key: Key, start: u32, bytes: Box<[u8]> },
        /// Shortens a record.
        3 => Cut { key: Key, length: u32 },
        /// Removes a file's records from `key` up to the one numbered `end`.
        4 => Punch { key: Key, end: u64 },
    }
}

impl Edit {
    /// Checks what the encoding cannot express.
    pub(crate) fn check(&self) -> Decoded<()> {
        let is_record = |key: &Key| key.kind == Kind::Record as u64 && key.index < u64::MAX;
        let limit = *RECORD_BYTES.end() as usize;
        let holds = match self {
            Self::Put { key, value } => *key < Key::MAX && value.len() <= 128 << 10,
            Self::Delete { key } => *key < Key::MAX,
            Self::Write { key, start, bytes } => is_record(key) && *start as usize + bytes.len() <= limit,
            Self::Cut { key, .. } => is_record(key),
            Self::Punch { key, end } => is_record(key) && key.index <= *end,
        };
        ensure(holds, "log edit")
    }
}
