//! The send stream: a preamble, then frames. `docs/stream.md` describes it.

use super::Suite;
use super::feature::Features;
use super::ids::{Checksum, Guid, Txg};
use super::manifest::{ListedDataset, ListedSnapshot, Scope};
use super::node::{Key, Shape};
use super::pointer::Portable;
use super::sharing::Hint;
use super::slot::{MAX_WAITING, SlotSet};
use super::volume::VolumeSize;
use super::wire::{Decoded, Wire, ensure, wire_enum, wire_struct};

pub(crate) const MAGIC: [u8; 8] = *b"\x89cenote\n";
/// The version of the stream format that this build reads and writes.
pub(crate) const VERSION: u32 = 1;
pub(crate) const PREAMBLE_BYTES: usize = 12;
pub(crate) const HEADER_BYTES: usize = 13;
pub(crate) const MAX_BODY_BYTES: usize = 4 << 20;

/// Tags from 128 on are of messages that a receiver may do without. It passes over those after this one.
pub(crate) const LAST_KNOWN_TAG: u8 = 131;

pub(crate) fn preamble() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

/// What precedes the body of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// True if the body is a record's stored bytes, and false if it is a [`Message`].
    pub is_record: bool,
    pub body_bytes: u32,
    pub body_crc: u32,
}

impl Header {
    pub(crate) fn of(is_record: bool, body: &[u8]) -> Self {
        Self { is_record, body_bytes: body.len() as u32, body_crc: crc32fast::hash(body) }
    }
}

/// The CRC-32 of the fields of every header so far. Each header ends with it,
/// so a frame that is dropped, repeated or moved is noticed.
#[derive(Default)]
pub(crate) struct Chain(crc32fast::Hasher);

impl Chain {
    fn extend(&mut self, fields: &[u8]) -> [u8; 4] {
        self.0.update(fields);
        self.0.clone().finalize().to_le_bytes()
    }

    pub(crate) fn encode(&mut self, header: Header) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        bytes[0] = header.is_record.into();
        bytes[1..5].copy_from_slice(&header.body_bytes.to_le_bytes());
        bytes[5..9].copy_from_slice(&header.body_crc.to_le_bytes());
        let link = self.extend(&bytes[..9]);
        bytes[9..].copy_from_slice(&link);
        bytes
    }

    pub(crate) fn decode(&mut self, bytes: &[u8; HEADER_BYTES]) -> Decoded<Header> {
        let (mut fields, link) = bytes.split_at(9);
        ensure(self.extend(fields) == link, "checksum")?;
        let header = Header {
            is_record: bool::take(&mut fields)?,
            body_bytes: u32::from_le_bytes(Wire::take(&mut fields)?),
            body_crc: u32::from_le_bytes(Wire::take(&mut fields)?),
        };
        let most = if header.is_record { super::pointer::MAX_LOGICAL_BYTES } else { MAX_BODY_BYTES };
        ensure((1..=most).contains(&(header.body_bytes as usize)), "frame size")?;
        Ok(header)
    }
}

wire_struct! {
    /// The snapshot that an increment builds on.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Base {
        pub guid: Guid,
        /// The snapshot's txg in the sender's pool.
        pub txg: Txg,
        /// Whether it belongs to another dataset, so that the increment can start a clone.
        pub is_origin: bool,
    }
}

wire_struct! {
    /// A point in the transfer of one snapshot: all that its sender needs to go on from there.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Position {
        /// The snapshot's full name in the sender's pool.
        pub source: String,
        pub guid: Guid,
        /// The snapshot's txg in the sender's pool.
        pub txg: Txg,
        pub base: Option<Base>,
        pub has_properties: bool,
        /// How many records and nodes come before this point.
        pub blocks: u64,
    }
    valid = |p| p.source.len() <= 1024 && p.blocks < 1 << 60;
}

impl Position {
    /// The value of `receive_resume_token`.
    pub(crate) fn token(&self) -> String {
        let bytes = self.encode();
        let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{VERSION}-{:08x}-{digits}", crc32fast::hash(&bytes))
    }

    pub(crate) fn from_token(token: &str) -> Option<Self> {
        let pairs = token.rsplit('-').next()?.as_bytes().chunks(2);
        let bytes = pairs.map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok());
        let position = Self::decode(&bytes.collect::<Option<Vec<_>>>()?).ok()?;
        (position.token() == token).then_some(position)
    }
}

wire_struct! {
    /// How the blocks of an encrypted snapshot are sealed.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Sealing {
        pub suite: Suite,
        pub is_default: bool,
        pub slots: SlotSet,
        /// The slot sets that wait to be verified in the sender's pool. The newest
        /// secret may be in these alone.
        pub waiting: Vec<SlotSet>,
    }
    valid = |s| s.waiting.len() <= MAX_WAITING && s.waiting.iter().all(|set| set.key == s.slots.key);
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct SentProperty {
        pub name: String,
        pub value: String,
        /// Whether it is set on the snapshot, and not on its dataset.
        pub is_on_snapshot: bool,
    }
}

wire_struct! {
    /// The message that starts a snapshot.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Begin {
        pub position: Position,
        /// Whether the stream was made from a resume token.
        pub is_resumed: bool,
        /// Whether the stream may hold several snapshots.
        pub is_package: bool,
        /// The dataset's name below the target, with its leading slash; or empty.
        pub path: String,
        /// Seconds since the epoch.
        pub created: i64,
        pub lineage: Guid,
        pub sealing: Option<Sealing>,
        pub properties: Vec<SentProperty>,
    }
    added {
        /// `None` for a snapshot of a file system.
        pub volume: Option<VolumeSize>,
    }
}

wire_struct! {
    /// A node without its local halves.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct SentNode {
        pub portable: Portable,
        pub shape: Shape,
        /// For each pointer in the shape, whether its block is in the stream or in the base.
        pub is_sent: Vec<bool>,
        pub payload: Box<[u8]>,
    }
    valid = |n| n.payload.len() == n.portable.payload_bytes as usize
        && n.is_sent.len() == n.shape.entries.iter().filter(|(_, portable)| portable.is_some()).count();
}

wire_struct! {
    /// The message that ends a snapshot.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct End {
        pub root: Portable,
        /// The level and first key of the tree's root. A root that was not sent is found in the base by them.
        pub level: u32,
        pub first: Key,
        pub mac: [u8; 32],
        /// Whether the stream ends with it.
        pub is_last: bool,
    }
}

wire_struct! {
    /// Stands for a record that came earlier in the stream, after [`Message::Recurs`].
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Repeat {
        pub hint: Hint,
        /// The length, checksum and BLAKE3 hash of its stored bytes.
        pub bytes: u32,
        pub checksum: Checksum,
        pub digest: [u8; 32],
    }
    valid = |r| (1..=super::pointer::MAX_LOGICAL_BYTES).contains(&(r.bytes as usize));
}

impl Repeat {
    pub(crate) fn digest(stored: &[u8]) -> [u8; 32] {
        blake3::hash(stored).into()
    }
}

wire_struct! {
    /// Stands for a record that an earlier snapshot has: the base, or the lender of a spare.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Borrow {
        /// Where that snapshot has it.
        pub key: Key,
        pub portable: Portable,
        /// Set if the record has a count in the sender's pool.
        pub hint: Option<Hint>,
    }
    valid = |b| b.portable.payload_bytes > 0;
}

wire_enum! {
    /// The body of a frame that is not a record.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) enum Message {
        0 => Begin { begin: Begin },
        1 => Node { node: SentNode },
        2 => End { end: End },
        /// Describes the record in the next frame.
        3 => Shared { hint: Hint },
        /// Names the features that a receiver must know to read the rest of the stream.
        4 => Requires { features: Features },
        5 => Repeat { repeat: Repeat },
        6 => Borrow { borrow: Borrow },
        128 => Manifest { scope: Scope },
        129 => Dataset { dataset: ListedDataset },
        130 => Snapshot { snapshot: ListedSnapshot },
        /// The record in the next frame has other references, which may come as a [`Repeat`].
        131 => Recurs,
    }
}
