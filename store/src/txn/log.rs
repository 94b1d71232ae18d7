//! Reading, extending and verifying a chain of log frames.
//!
//! A frame is written only after the one before it is durable, and never in a unit that an earlier
//! one uses. So a frame that does not verify is a torn end if the chain stops there, and is damaged
//! if anything shows that the chain went on.

use std::sync::Arc;

use super::peek_at_catalog;
use crate::Result;
use crate::crypto::{Envelope, Seal};
use crate::device::{Repair, Vdev};
use crate::format::catalog::{Dataset, Kind, POOL};
use crate::format::ids::{ObjectId, Salt};
use crate::format::log::{
    Frame, Link, Log, MAX_BODY_BYTES, MAX_FRAME_BYTES, MAX_PARTS, Stamp, has_room_for_stamp,
};
use crate::format::pointer::{Codec, Extent, MAX_LOGICAL_BYTES, Pointer, Portable};
use crate::format::wire::Decoded;
use crate::format::{UNIT, bytes_in, padded, units_for};
use crate::tree::Tree;

/// Below this, another payload costs more than sealing side by side gains.
const MIN_PART_BYTES: usize = 2048;
/// The search for stamps reads this many units at a time.
const SEARCH_STEP_UNITS: u32 = 32;
/// The search goes no further than the end of two frames of the greatest length.
const SEARCH_UNITS: u32 = 2 * (MAX_BODY_BYTES / UNIT + 1) as u32;

/// What comes next in a log.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Next {
    /// The edits of one frame.
    Edits(Vec<u8>),
    /// The log ends here, perhaps with a frame that a crash tore before it was acknowledged.
    End,
    /// A frame that was durable has no good copy, or is not authentic. Nothing after it can be replayed.
    Damaged,
}

/// What a position holds, as far as can be told without a key.
enum Stored {
    /// A frame, and its length without padding.
    Frame(Frame, usize),
    End,
    Damaged,
}

/// A position in a log: past the frames that have been read or written.
#[derive(Clone)]
pub(crate) struct LogCursor {
    vdev: Arc<Vdev>,
    area: Vec<Extent>,
    link: Link,
    position_units: u32,
    /// True while nothing in the log shows that the last frame which was appended is durable.
    is_unconfirmed: bool,
}

/// Cuts `bytes` of edits into the payloads of a frame, so that its padding has room for a stamp.
fn parts_for(bytes: usize) -> Vec<Portable> {
    let cut = |count: usize| -> Vec<Portable> {
        let each = bytes.div_ceil(count).next_multiple_of(16).max(MIN_PART_BYTES);
        let lengths = (0..bytes).step_by(each).map(|start| each.min(bytes - start) as u32);
        let part = |length| Portable {
            codec: Codec::None,
            logical_bytes: length,
            payload_bytes: length,
            salt: Salt::default(),
            nonce: [0; 12],
            tag: [0; 16],
        };
        lengths.map(part).collect()
    };
    let parts = cut(MAX_PARTS);
    // Doing without one payload saves more bytes than a stamp takes.
    let fewer = parts.len().saturating_sub(1);
    let is_cramped = !has_room_for_stamp(Frame::length_with(&parts));
    if is_cramped && fewer > 0 && bytes <= fewer * MAX_LOGICAL_BYTES { cut(fewer) } else { parts }
}

/// Runs `cipher` over a frame's payloads.
fn with_envelopes<T>(frame: &mut Frame, link: &Link, cipher: impl FnOnce(&mut [Envelope<'_>]) -> T) -> T {
    let count = frame.parts.len();
    let associated: Vec<_> = (0..count).map(|part| link.associated(part, count)).collect();
    let mut rest = &mut frame.payloads[..];
    let envelopes = frame.parts.iter_mut().zip(&associated).map(|(portable, associated)| {
        let payload =
            rest.split_off_mut(..portable.payload_bytes as usize).expect("the parts fill the frame");
        Envelope { portable, associated, payload }
    });
    cipher(&mut envelopes.collect::<Vec<_>>())
}

impl LogCursor {
    /// The start of the log that continues the tree at `base`.
    pub(crate) fn new(vdev: Arc<Vdev>, log: &Log, base: &Pointer) -> Self {
        let link = Link {
            log: log.guid,
            base_tag: base.portable.tag,
            base_birth: base.birth(),
            sequence: 0,
            previous: [0; 16],
        };
        Self { vdev, area: log.area.clone(), link, position_units: 0, is_unconfirmed: false }
    }

    pub(crate) fn capacity_bytes(&self) -> u64 {
        bytes_in(self.vdev.mirrored_units(&self.area).into())
    }

    fn has_room(&self, bytes: usize) -> bool {
        bytes_in(self.position_units.into()) + bytes as u64 <= self.capacity_bytes()
    }

    fn read(&self, copy: usize, bytes: usize) -> Result<Option<Vec<u8>>> {
        if !self.has_room(bytes) {
            return Ok(None);
        }
        let mut buffer = vec![0; padded(bytes)];
        self.vdev.read_mirrored(&self.area, self.position_units, copy, &mut buffer).map(|()| Some(buffer))
    }

    fn read_frame_copy(&self, copy: usize) -> Result<Option<(Decoded<Frame>, usize)>> {
        let Some(length) = self.read(copy, UNIT)?.and_then(|unit| Frame::stored_bytes(&unit)) else {
            return Ok(None);
        };
        let frame = self.read(copy, length)?.and_then(|bytes| Frame::from_bytes(&bytes, &self.link));
        Ok(frame.map(|frame| (frame, length)))
    }

    /// The frame at this position, from any copy that passes its checksum. It fails if no copy can be read.
    fn read_frame(&self) -> Result<Option<Stored>> {
        let mut outcome = None;
        for copy in 0..self.vdev.mirrored_copies(&self.area) {
            match self.read_frame_copy(copy) {
                Ok(Some((Ok(frame), length))) => return Ok(Some(Stored::Frame(frame, length))),
                Ok(Some((Err(_), _))) => return Ok(Some(Stored::Damaged)),
                Ok(None) => outcome = Some(Ok(None)),
                Err(error) => outcome = outcome.or(Some(Err(error))),
            }
        }
        outcome.unwrap_or(Ok(None))
    }

    /// The stamps in every replica of some `units`, from unit `first` on.
    fn stamps(&self, first: u32, units: u32) -> Result<Vec<Stamp>> {
        let mut stamps = Vec::new();
        self.vdev.scan_mirrored(&self.area, first, units, |replica| {
            let units = replica.chunks(UNIT).zip(first..);
            stamps.extend(units.filter_map(|(unit, number)| self.link.read_stamp(number, unit)));
        })?;
        Ok(stamps)
    }

    /// Whether a stamp further on says that the frame at this position was durable.
    fn has_later_stamp(&self) -> Result<bool> {
        let end = self.vdev.mirrored_units(&self.area).min(self.position_units + SEARCH_UNITS);
        for first in (self.position_units..end).step_by(SEARCH_STEP_UNITS as usize) {
            let stamps = self.stamps(first, SEARCH_STEP_UNITS.min(end - first))?;
            if stamps.iter().any(|it| matches!(*it, Stamp::Own { sequence } if sequence > self.link.sequence))
            {
                return Ok(true);
            }
            // A chain is written without gaps, so it has not passed a unit that another chain wrote.
            if stamps.contains(&Stamp::Other) {
                break;
            }
        }
        Ok(false)
    }

    /// Whether the header at this position leads to a good frame. This finds damage among frames without stamps.
    fn has_successor(&self) -> bool {
        let headers =
            (0..self.vdev.mirrored_copies(&self.area)).filter_map(|copy| self.read(copy, UNIT).ok()?);
        headers.filter_map(|unit| Frame::unverified_parts(&unit)).any(|parts| {
            let mut after = self.clone();
            after.advance(&parts, Frame::length_with(&parts));
            matches!(after.read_frame(), Ok(Some(_)))
        })
    }

    /// Whether a commit has retired this chain, so that a mount may have written another over it.
    fn is_retired(&self) -> Result<bool> {
        Ok(peek_at_catalog(&self.vdev, |catalog| self.is_missing_from(catalog)).unwrap_or(false))
    }

    fn is_missing_from(&self, catalog: &Tree) -> Result<bool> {
        for item in catalog.range(Kind::Log.of(POOL).onwards()) {
            let item = item?;
            if item.value.decode::<Log>()?.guid == self.link.log {
                let dataset = catalog.get_as::<Dataset>(Kind::Dataset.of(ObjectId(item.key.index)))?;
                let base = dataset.map(|it| (it.version.root.portable.tag, it.version.root.birth()));
                return Ok(base != Some((self.link.base_tag, self.link.base_birth)));
            }
        }
        Ok(true)
    }

    fn peek(&self) -> Result<Stored> {
        if let Some(stored) = self.read_frame()? {
            return Ok(stored);
        }
        if !self.has_later_stamp()? && !self.has_successor() {
            return Ok(Stored::End);
        }
        // A mount may have written this frame and the next since the first look, or have begun a new chain.
        match self.read_frame()? {
            Some(stored) => Ok(stored),
            None => Ok(if self.is_retired()? { Stored::End } else { Stored::Damaged }),
        }
    }

    /// Whether nothing follows, not even a damaged frame. It needs no key.
    pub(crate) fn is_at_end(&self) -> Result<bool> {
        Ok(matches!(self.peek()?, Stored::End))
    }

    fn advance(&mut self, parts: &[Portable], stored_bytes: usize) {
        self.link = self.link.next(parts);
        self.position_units += units_for(stored_bytes);
    }

    /// Reads the next frame. The position moves only past a good one.
    ///
    /// A chain that a commit retires meanwhile may end early, so a reader
    /// without the write lock must check afterwards that its dataset's root is the same.
    pub(crate) fn next(&mut self, seal: &Seal) -> Result<Next> {
        let (mut frame, length) = match self.peek()? {
            Stored::Frame(frame, length) => (frame, length),
            Stored::End => return Ok(Next::End),
            Stored::Damaged => return Ok(Next::Damaged),
        };
        if with_envelopes(&mut frame, &self.link, |parts| seal.open(parts)).contains(&false) {
            return Ok(Next::Damaged);
        }
        self.advance(&frame.parts, length);
        Ok(Next::Edits(frame.payloads))
    }

    /// The whole units that hold `frame` at this position.
    fn units_of(&self, frame: &Frame, is_stamped: bool) -> Vec<u8> {
        let mut bytes = frame.to_bytes(&self.link);
        let length = bytes.len();
        bytes.resize(padded(length), 0);
        if is_stamped && has_room_for_stamp(length) {
            self.link.stamp(self.position_units + units_for(length) - 1, &mut bytes);
        }
        bytes
    }

    /// Makes `edits` durable, with one write. False if they do not fit.
    pub(crate) fn append(&mut self, seal: &Seal, edits: Vec<u8>) -> Result<bool> {
        if edits.len() > MAX_FRAME_BYTES {
            return Ok(false);
        }
        let mut frame = Frame { parts: parts_for(edits.len()), payloads: edits };
        with_envelopes(&mut frame, &self.link, |parts| seal.seal(parts));
        let bytes = self.units_of(&frame, true);
        if !self.has_room(bytes.len()) {
            return Ok(false);
        }
        self.vdev.write_mirrored_durably(&self.area, self.position_units, &bytes)?;
        self.advance(&frame.parts, bytes.len());
        self.is_unconfirmed = true;
        Ok(true)
    }

    /// Notes in the log that the last frame is durable, so that damage to it cannot pass for a torn end.
    /// It writes one unit after an append, and never flushes. Call it when the log falls idle.
    pub(crate) fn confirm_end(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_unconfirmed) || !self.has_room(UNIT) {
            return Ok(());
        }
        let mut unit = vec![0; UNIT];
        self.link.stamp(self.position_units, &mut unit);
        match self.vdev.bucket() {
            // A bucket is given what was written durably all together, and must not get the stamp without the frames.
            Some(_) => self.vdev.write_mirrored_durably(&self.area, self.position_units, &unit),
            None => self.vdev.write_mirrored(&self.area, self.position_units, &unit),
        }
    }

    /// Verifies the remaining frames without a key, and tells `tally` the length of each and what it
    /// repaired. Returns false if it ends at a damaged frame. A caller that `may_repair` holds the write lock.
    pub(crate) fn verify(&mut self, may_repair: bool, tally: &mut dyn FnMut(u64, Repair)) -> Result<bool> {
        let mut stored = self.peek()?;
        while let Stored::Frame(frame, length) = stored {
            let first = self.position_units;
            let own = Stamp::Own { sequence: self.link.sequence };
            let good = self.units_of(&frame, self.stamps(first + units_for(length) - 1, 1)?.contains(&own));
            self.advance(&frame.parts, length);
            stored = self.peek()?;
            let was_flushed = !matches!(stored, Stored::End);
            let repair = may_repair.then(|| self.vdev.repair_mirrored(&self.area, first, &good, was_flushed));
            tally(good.len() as u64, repair.transpose()?.unwrap_or_default());
        }
        Ok(matches!(stored, Stored::End))
    }
}
