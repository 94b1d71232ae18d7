//! The properties that say where a file system is mounted, and with which options.

use std::path::{Path, PathBuf};

use super::catalog::Catalog;
use super::inherited::{Atime, resolve};
use super::property::{DEFAULT, LEGACY, NONE, Native};
use crate::Result;
use crate::format::catalog::Dataset;
use crate::format::ids::ObjectId;

/// Where the `mountpoint` property puts a file system.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Site {
    /// Neither it nor any ancestor has the property.
    Unset,
    /// The property is `none`.
    Nowhere,
    /// The property is `legacy`, which leaves it to `mount(8)`.
    Legacy,
    /// On this directory.
    At(PathBuf),
}

impl Site {
    /// A dataset's site beneath an alternate root, if there is one, and how many levels up that is set.
    /// The value `default` counts as set nowhere.
    pub(crate) fn of(
        catalog: Catalog<'_>,
        lineage: &[(ObjectId, Dataset)],
        alternate_root: Option<&Path>,
    ) -> Result<(Self, Option<usize>)> {
        let (value, Some(levels)) = resolve(catalog, lineage, Native::Mountpoint)? else {
            return Ok((Self::Unset, None));
        };
        let (path, named_levels, source) = match value.as_str() {
            NONE => return Ok((Self::Nowhere, Some(levels))),
            LEGACY => return Ok((Self::Legacy, Some(levels))),
            DEFAULT => ("", lineage.len(), None),
            path => (path, levels, Some(levels)),
        };
        // The name is checked as a whole, so that no stored component can lead out of the directory.
        let name = catalog.name_of(lineage[0].0)?;
        let below = name.components().skip(lineage.len() - named_levels);
        let mut directory = alternate_root.unwrap_or(Path::new("/")).to_owned();
        directory.extend(path.split('/').filter(|part| !part.is_empty()).chain(below));
        Ok((Self::At(directory), source))
    }
}

/// The `canmount` property.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CanMount {
    /// It is mounted without being asked for by name.
    On,
    /// It is mounted only when it is asked for by name.
    NoAuto,
    /// It is never mounted.
    Off,
}

impl CanMount {
    pub(crate) fn of(catalog: Catalog<'_>, lineage: &[(ObjectId, Dataset)]) -> Result<Self> {
        Ok(match resolve(catalog, lineage, Native::CanMount)?.0.as_str() {
            "on" => Self::On,
            "noauto" => Self::NoAuto,
            _ => Self::Off,
        })
    }
}

/// The mount options that a file system's properties ask for.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredOptions {
    pub(crate) allows_programs: bool,
    pub(crate) allows_set_id: bool,
    pub(crate) allows_devices: bool,
    pub(crate) atime: Atime,
    /// Whether other users may enter, or `None` for `auto`.
    pub allows_others: Option<bool>,
    /// The `readonly` property.
    pub is_read_only: bool,
}

impl StoredOptions {
    /// For a volume, which has none of the properties.
    pub(crate) const NONE: Self = Self {
        allows_programs: true,
        allows_set_id: false,
        allows_devices: false,
        atime: Atime::Never,
        allows_others: None,
        is_read_only: false,
    };

    pub(crate) fn of(catalog: Catalog<'_>, lineage: &[(ObjectId, Dataset)]) -> Result<Self> {
        if lineage[0].1.volume.is_some() {
            return Ok(Self::NONE);
        }
        let value = |native| resolve(catalog, lineage, native).map(|(value, _)| value);
        Ok(Self {
            allows_programs: value(Native::Exec)? == "on",
            allows_set_id: value(Native::SetUid)? == "on",
            allows_devices: value(Native::Devices)? == "on",
            atime: Atime::of(catalog, lineage)?,
            allows_others: Some(value(Native::AllowOther)?).filter(|it| it != "auto").map(|it| it == "on"),
            is_read_only: value(Native::ReadOnly)? == "on",
        })
    }
}
