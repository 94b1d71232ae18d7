//! The values of properties, and the paths of files, as OpenZFS spells them.

use std::fmt::Write;
use std::path::PathBuf;

use cenote_store::{DatasetName, Entry, Error, MountPoint, Name, Pool, Property, Site, Source};

use crate::dialect;
use crate::failure::Result;
use crate::table::{Cell, text};

/// A property's value and source, in the dialect of this run.
pub fn get(entry: &Entry<'_>, property: &Property) -> Result<(Cell, Source), Error> {
    let (value, source) = entry.get(property)?;
    if !dialect::is_zfs() {
        return Ok((value, source));
    }
    if let Some(actual) = in_mount(entry, property).filter(|actual| *actual != value) {
        return Ok((actual, Source::Temporary));
    }
    let is_file_system = matches!(entry.name(), Name::Dataset(_)) && !entry.is_volume();
    Ok(match (property.name(), value, source) {
        ("encryption", value, _) if value == text("off") => (value, Source::Default),
        ("encryption", ..) => (entry.get(&"cipher".parse()?)?.0, Source::None),
        ("keylocation", _, Source::Inherited(_)) => (text("none"), Source::Default),
        ("mountpoint", Cell::Absent, _) if is_file_system => (text("none"), Source::Default),
        ("mountpoint", ..) if !is_file_system => (Cell::Absent, Source::None),
        (_, value, source) => (value, source),
    })
}

/// A property as the options of a file system's mount have it, if it is one of those.
fn in_mount(entry: &Entry<'_>, property: &Property) -> Option<Cell> {
    let (option, means_on) = match property.name() {
        // The server enforces `readonly=on`, whatever the kernel shows.
        "readonly" if entry.get(property).ok()?.0 == text("off") => ("ro", true),
        "exec" => ("noexec", false),
        "setuid" => ("nosuid", false),
        "devices" => ("nodev", false),
        _ => return None,
    };
    let directory = entry.directory().filter(|_| !entry.is_volume())?;
    let point = MountPoint::all().ok()?.into_iter().rfind(|point| point.directory == directory)?;
    Some(text(if point.has_option(option) == means_on { "on" } else { "off" }))
}

/// What `zfs diff` puts before each path: the directory that the dataset is on, or belongs on.
pub fn root_of_paths(pool: &Pool, name: &DatasetName) -> Result<PathBuf> {
    let root =
        pool.placements(name, 0)?.pop().and_then(|placement| match (placement.mounted, placement.site) {
            (Some(point), _) => Some(point.directory),
            (None, Site::At(directory)) => Some(directory),
            _ => None,
        });
    Ok(root.filter(|root| root.parent().is_some()).unwrap_or_default())
}

/// Writes each byte that is a space, a backslash or not printable ASCII as four octal digits.
pub fn escape_path(path: &[u8]) -> String {
    path.iter().fold(String::new(), |mut text, &byte| {
        match byte {
            b'!'..=b'~' if byte != b'\\' => text.push(byte.into()),
            _ => write!(text, "\\{byte:04o}").expect("a string takes any write"),
        }
        text
    })
}
