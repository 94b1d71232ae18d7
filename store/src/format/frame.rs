//! The framing of what is found without a pointer: labels, roots, commit markers, notes and key backups.
//!
//! A frame is its magic, the CRC-32 of all that follows, the format version, the features that it
//! takes to read it, and its body. Any build can get as far as the features, and so can tell what a
//! newer one wrote from what a crash tore.

use super::feature::{Features, Newer};
use super::wire::{Malformed, Wire};
use super::{VERSION, bytes_in};

const CHECKED_FROM: usize = 12;

/// Why a frame cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Rejected {
    /// It lacks the magic.
    Foreign,
    /// It fails its CRC.
    Damaged,
    Newer(Newer),
    /// It passes its CRC, so it is not torn, but its contents break the format.
    Malformed,
}

impl From<Malformed> for Rejected {
    fn from(_: Malformed) -> Self {
        Self::Malformed
    }
}

fn begun(magic: &[u8; 8], features: &Features, body: &impl Wire) -> Vec<u8> {
    [magic.as_slice(), &[0; 4], &VERSION.to_le_bytes(), &features.encode(), &body.encode()].concat()
}

fn finished(mut frame: Vec<u8>) -> Vec<u8> {
    let crc = crc32fast::hash(&frame[CHECKED_FROM..]);
    frame[8..CHECKED_FROM].copy_from_slice(&crc.to_le_bytes());
    frame
}

/// Frames `body` as whole units, padded with zeros. `None` if it does not fit.
pub(super) fn frame(magic: &[u8; 8], body: &impl Wire, units: u64) -> Option<Vec<u8>> {
    frame_with(magic, &Features::default(), body, units)
}

/// The same, for a body that it takes `features` to read.
pub(super) fn frame_with(
    magic: &[u8; 8],
    features: &Features,
    body: &impl Wire,
    units: u64,
) -> Option<Vec<u8>> {
    let (mut frame, length) = (begun(magic, features, body), bytes_in(units) as usize);
    (frame.len() <= length).then(|| {
        frame.resize(length, 0);
        finished(frame)
    })
}

pub(super) fn frame_unpadded(magic: &[u8; 8], body: &impl Wire) -> Vec<u8> {
    frame_unpadded_with(magic, &Features::default(), body)
}

pub(super) fn frame_unpadded_with(magic: &[u8; 8], features: &Features, body: &impl Wire) -> Vec<u8> {
    finished(begun(magic, features, body))
}

/// The body of a frame.
pub(super) fn unframe<T: Wire>(magic: &[u8; 8], frame: &[u8]) -> Result<T, Rejected> {
    let rest = frame.strip_prefix(magic).ok_or(Rejected::Foreign)?;
    let (crc, mut rest) = rest.split_first_chunk().ok_or(Rejected::Damaged)?;
    if u32::from_le_bytes(*crc) != crc32fast::hash(rest) {
        return Err(Rejected::Damaged);
    }
    match u32::from_le_bytes(Wire::take(&mut rest)?) {
        VERSION => Features::take(&mut rest)?.check().map_err(Rejected::Newer)?,
        found => return Err(Rejected::Newer(Newer::Version { found, supported: VERSION })),
    }
    Ok(T::take(&mut rest)?)
}
