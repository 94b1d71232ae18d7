//! The label that marks a member, and the framing that it shares with roots.

use super::geometry::Geometry;
use super::ids::Guid;
use super::wire::{Decoded, Wire, ensure, wire_struct};
use super::{VERSION, bytes_in};

const LABEL_MAGIC: &[u8; 8] = b"CENOTE\0L";

/// Frames `body` as whole units: magic, CRC-32 of all that follows, format
/// version, body, zeros. `None` if the body does not fit.
pub(super) fn frame(magic: &[u8; 8], body: &impl Wire, units: u64) -> Option<Vec<u8>> {
    let length = bytes_in(units) as usize;
    let mut unit = [magic.as_slice(), &[0; 4], &VERSION.to_le_bytes()].concat();
    body.put(&mut unit);
    if unit.len() > length {
        return None;
    }
    unit.resize(length, 0);
    let crc = crc32fast::hash(&unit[12..]);
    unit[8..12].copy_from_slice(&crc.to_le_bytes());
    Some(unit)
}

/// The version and body of a framed unit.
pub(super) fn unframe<'a>(magic: &[u8; 8], mut unit: &'a [u8]) -> Decoded<(u32, &'a [u8])> {
    ensure(<[u8; 8]>::take(&mut unit)? == *magic, "magic")?;
    let crc = u32::from_le_bytes(Wire::take(&mut unit)?);
    ensure(crc == crc32fast::hash(unit), "checksum")?;
    Ok((u32::from_le_bytes(Wire::take(&mut unit)?), unit))
}

/// The body of a framed unit of this version.
pub(super) fn decode_framed<T: Wire>(magic: &[u8; 8], unit: &[u8]) -> Decoded<T> {
    let (version, mut body) = unframe(magic, unit)?;
    ensure(version == VERSION, "version")?;
    T::take(&mut body)
}

wire_struct! {
    /// What a member says about itself. Written once.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Label {
        pub pool: Guid,
        pub member: Guid,
        /// The pool's, so that it can be named when too few members are here to open it.
        pub name: String,
        pub geometry: Geometry,
    }
    valid = |l| l.name.len() <= 255;
}

/// What stands where a label belongs.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum LabelUnit {
    Valid(Label),
    /// Intact, and of another format version.
    Version(u32),
    /// Has the magic, and nothing else is right.
    Damaged,
    Foreign,
}

impl Label {
    /// The label of another member of the same pool.
    pub(crate) fn for_member(&self, member: Guid) -> Self {
        Self { member, ..self.clone() }
    }

    pub(crate) fn to_unit(&self) -> Vec<u8> {
        frame(LABEL_MAGIC, self, 1).expect("a label is far smaller than a unit")
    }

    pub(crate) fn from_unit(unit: &[u8]) -> LabelUnit {
        match (decode_framed(LABEL_MAGIC, unit), unframe(LABEL_MAGIC, unit)) {
            (Ok(label), _) => LabelUnit::Valid(label),
            (_, Ok((version, _))) if version != VERSION => LabelUnit::Version(version),
            _ if unit.starts_with(LABEL_MAGIC) => LabelUnit::Damaged,
            _ => LabelUnit::Foreign,
        }
    }
}
