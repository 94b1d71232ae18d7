//! The effective values of a dataset's inherited properties.

use super::catalog::Catalog;
use super::property::Native;
use crate::Result;
use crate::block::{Compression, Encoding};
use crate::crypto::Seal;
use crate::format::Malformed;
use crate::format::catalog::Dataset;
use crate::format::ids::ObjectId;
use crate::format::pointer::Copies;
use crate::format::volume::VolumeSize;

/// The value of an inherited property along a lineage, and how many levels up
/// it is set, if it is. A stored value is input, so it is parsed again.
pub(crate) fn resolve(
    catalog: Catalog<'_>,
    lineage: &[(ObjectId, Dataset)],
    native: Native,
) -> Result<(String, Option<usize>)> {
    let definition = native.definition();
    let Some(default) = definition.default() else { unreachable!("{} has no default", definition.name) };
    let lineage = if native.is_inherited() { lineage } else { &lineage[..1] };
    let has_mountpoint = || catalog.inherited_property(lineage, Native::Mountpoint.definition().name);
    match catalog.inherited_property(lineage, definition.name)? {
        Some((levels, value)) => Ok((definition.parse(&value).or(Err(Malformed("property")))?, Some(levels))),
        // These are on as in ZFS, but not in a dataset that is only ever mounted by hand.
        None if matches!(native, Native::SetUid | Native::Devices) && has_mountpoint()?.is_some() => {
            Ok(("on".into(), None))
        }
        None => Ok((default.into(), None)),
    }
}

/// When a read changes a file's access time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Atime {
    Never,
    /// If the file has changed since that time, or the time is a day old.
    Relative,
    Always,
}

impl Atime {
    pub(crate) fn of(catalog: Catalog<'_>, lineage: &[(ObjectId, Dataset)]) -> Result<Self> {
        let is_on = |native| resolve(catalog, lineage, native).map(|(value, _)| value == "on");
        Ok(match is_on(Native::Atime)? {
            false => Self::Never,
            true if is_on(Native::Relatime)? => Self::Relative,
            true => Self::Always,
        })
    }
}

/// The `sync` property: when changes are made durable ahead of their commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SyncMode {
    Standard,
    Always,
    Disabled,
}

/// The `snapdir` property: how a mount shows its dataset's snapshots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SnapDir {
    Hidden,
    Visible,
    Disabled,
}

pub(crate) fn copies(catalog: Catalog<'_>, lineage: &[(ObjectId, Dataset)]) -> Result<Copies> {
    Ok(Copies::parse(&resolve(catalog, lineage, Native::Copies)?.0).ok_or(Malformed("property"))?)
}

/// The properties that decide how much space new blocks take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reduction {
    pub compression: Compression,
    pub dedup: bool,
    pub copies: Copies,
}

impl Reduction {
    /// For a tree that is only read.
    pub(crate) const NONE: Self = Self { compression: Compression::Off, dedup: false, copies: Copies::ONE };

    pub(crate) fn with(self, seal: Seal) -> Encoding {
        Encoding { seal, compression: self.compression, dedup: self.dedup, copies: self.copies }
    }
}

/// The properties that govern an open dataset.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub reduction: Reduction,
    pub record_bytes: u32,
    pub is_read_only: bool,
    pub sync: SyncMode,
    pub atime: Atime,
    pub snapdir: SnapDir,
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
                copies: copies(catalog, lineage)?,
            },
            record_bytes: match volume {
                Some(size) => size.block_bytes,
                None => value(Native::RecordSize)?.parse().map_err(|_| Malformed("property"))?,
            },
            volume,
            is_reserved: volume.zip(refreservation).is_some_and(|(size, own)| own.bytes >= size.bytes),
            is_read_only: value(Native::ReadOnly)? == "on",
            sync: match value(Native::Sync)?.as_str() {
                "always" => SyncMode::Always,
                "disabled" => SyncMode::Disabled,
                _ => SyncMode::Standard,
            },
            atime: Atime::of(catalog, lineage)?,
            snapdir: match value(Native::SnapDir)?.as_str() {
                "visible" => SnapDir::Visible,
                "disabled" => SnapDir::Disabled,
                _ => SnapDir::Hidden,
            },
        })
    }
}
