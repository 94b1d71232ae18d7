//! The effective values of a dataset's inherited properties.

use super::catalog::Catalog;
use super::property::{Access, Native};
use crate::Result;
use crate::block::{Compression, Encoding};
use crate::crypto::Seal;
use crate::format::Malformed;
use crate::format::catalog::Dataset;
use crate::format::ids::ObjectId;
use crate::format::volume::VolumeSize;

/// The value of an inherited property along a lineage, and how many levels up
/// it is set, if it is. A stored value is input, so it is parsed again.
pub(crate) fn resolve(
    catalog: Catalog<'_>,
    lineage: &[(ObjectId, Dataset)],
    native: Native,
) -> Result<(String, Option<usize>)> {
    let definition = native.definition();
    let Access::Inherited(parse, default) = definition.access else {
        unreachable!("{} is not inherited", definition.name)
    };
    match catalog.inherited_property(lineage, definition.name)? {
        Some((levels, value)) => Ok((parse(&value).ok_or(Malformed("property"))?, Some(levels))),
        None => Ok((default.into(), None)),
    }
}

/// How new blocks are made smaller.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reduction {
    pub compression: Compression,
    pub dedup: bool,
}

impl Reduction {
    /// For a tree that is only read.
    pub(crate) const NONE: Self = Self { compression: Compression::Off, dedup: false };

    pub(crate) fn with(self, seal: Seal) -> Encoding {
        Encoding { seal, compression: self.compression, dedup: self.dedup }
    }
}

/// The properties that govern writing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub reduction: Reduction,
    pub record_bytes: u32,
    pub is_read_only: bool,
    pub volume: Option<VolumeSize>,
    /// Whether it is a volume whose `refreservation` covers its size.
    pub is_reserved: bool,
}

impl Settings {
    pub(crate) fn of(catalog: Catalog<'_>, lineage: &[(ObjectId, Dataset)]) -> Result<Self> {
        let value = |native| resolve(catalog, lineage, native).map(|(value, _)| value);
        let Dataset { volume, refreservation, .. } = lineage[0].1;
        Ok(Self {
            reduction: Reduction {
                compression: Compression::parse(&value(Native::Compression)?).ok_or(Malformed("property"))?,
                dedup: value(Native::Dedup)? == "on",
            },
            record_bytes: match volume {
                Some(size) => size.block_bytes,
                None => value(Native::RecordSize)?.parse().map_err(|_| Malformed("property"))?,
            },
            volume,
            is_reserved: volume.zip(refreservation).is_some_and(|(size, own)| own.bytes >= size.bytes),
            is_read_only: value(Native::ReadOnly)? == "on",
        })
    }
}
