//! Reading and extending a chain of log frames.
//!
//! A frame is written only after the one before it is durable, and never in a unit that an earlier
//! one uses. So the chain ends at the first frame that does not verify, and nothing follows it.

use std::sync::Arc;

use crate::crypto::{Envelope, Seal};
use crate::device::Volume;
use crate::format::ids::Salt;
use crate::format::log::{Frame, Link, Log, MAX_FRAME_BYTES, MAX_PARTS};
use crate::format::pointer::{Codec, Extent, Pointer, Portable};
use crate::format::{UNIT, bytes_in, padded, units_for};
use crate::{Fault, Result};

/// Below this, another payload costs more than sealing side by side gains.
const MIN_PART_BYTES: usize = 2048;

/// A position in a log: past the frames that have been read or written.
pub(crate) struct Chain {
    volume: Arc<Volume>,
    area: Vec<Extent>,
    link: Link,
    position_units: u32,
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

impl Chain {
    /// The start of the log that continues the tree at `base`.
    pub(crate) fn new(volume: Arc<Volume>, log: &Log, base: &Pointer) -> Self {
        let link = Link {
            log: log.guid,
            base_tag: base.portable.tag,
            base_birth: base.birth(),
            sequence: 0,
            previous: [0; 16],
        };
        Self { volume, area: log.area.clone(), link, position_units: 0 }
    }

    pub(crate) fn capacity_bytes(&self) -> u64 {
        bytes_in(self.volume.mirrored_units(&self.area).into())
    }

    fn has_room(&self, bytes: usize) -> bool {
        bytes_in(self.position_units.into()) + bytes as u64 <= self.capacity_bytes()
    }

    fn read(&self, copy: usize, bytes: usize) -> Result<Option<Vec<u8>>> {
        if !self.has_room(bytes) {
            return Ok(None);
        }
        let mut buffer = vec![0; padded(bytes)];
        self.volume.read_mirrored(&self.area, self.position_units, copy, &mut buffer).map(|()| Some(buffer))
    }

    fn peek_copy(&self, copy: usize) -> Result<Option<(Frame, usize)>> {
        let Some(length) = self.read(copy, UNIT)?.and_then(|unit| Frame::stored_bytes(&unit)) else {
            return Ok(None);
        };
        let frame = self.read(copy, length)?.and_then(|bytes| Frame::from_bytes(&bytes, &self.link));
        Ok(frame.transpose()?.map(|frame| (frame, length)))
    }

    /// The next frame and its stored length, from any copy that has it. This much needs no key.
    fn peek(&self) -> Result<Option<(Frame, usize)>> {
        let mut outcome = None;
        for copy in 0..self.volume.mirrored_copies() {
            match self.peek_copy(copy) {
                Ok(Some(found)) => return Ok(Some(found)),
                Err(_) if outcome.is_some() => {}
                other => outcome = Some(other),
            }
        }
        outcome.unwrap_or(Ok(None))
    }

    pub(crate) fn is_at_end(&self) -> Result<bool> {
        Ok(self.peek()?.is_none())
    }

    fn advance(&mut self, frame: &Frame, stored_bytes: usize) {
        self.link = self.link.next(&frame.parts);
        self.position_units += units_for(stored_bytes);
    }

    /// The edits of the next frame.
    pub(crate) fn next(&mut self, seal: &Seal) -> Result<Option<Vec<u8>>> {
        let Some((mut frame, length)) = self.peek()? else { return Ok(None) };
        if with_envelopes(&mut frame, &self.link, |parts| seal.open(parts)).contains(&false) {
            return Err(Fault::Authentication.into());
        }
        self.advance(&frame, length);
        Ok(Some(frame.payloads))
    }

    /// Makes `edits` durable, with one write and one flush. False if they do not fit.
    pub(crate) fn append(&mut self, seal: &Seal, edits: Vec<u8>) -> Result<bool> {
        if edits.len() > MAX_FRAME_BYTES {
            return Ok(false);
        }
        let part_bytes = edits.len().div_ceil(MAX_PARTS).next_multiple_of(16).max(MIN_PART_BYTES);
        let parts = edits.chunks(part_bytes).map(|part| Portable {
            codec: Codec::None,
            logical_bytes: part.len() as u32,
            payload_bytes: part.len() as u32,
            salt: Salt::default(),
            nonce: [0; 12],
            tag: [0; 16],
        });
        let mut frame = Frame { parts: parts.collect(), payloads: edits };
        with_envelopes(&mut frame, &self.link, |parts| seal.seal(parts));
        let mut bytes = frame.to_bytes(&self.link);
        if !self.has_room(bytes.len()) {
            return Ok(false);
        }
        bytes.resize(padded(bytes.len()), 0);
        self.volume.write_mirrored(&self.area, self.position_units, &bytes)?;
        self.advance(&frame, bytes.len());
        self.volume.flush().map(|()| true)
    }
}
