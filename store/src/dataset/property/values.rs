//! Parsing the values of properties. Each function gives a value's stored form, or `None` if it is invalid.

use crate::block::Compression;
use crate::format::inode::RECORD_BYTES;
use crate::format::slot::{KDF_MEMORY_KIB, KDF_PASSES, KeyFormat, PBKDF2_ITERATIONS};
use crate::format::volume::MAX_VOLUME_BYTES;
use crate::{Cipher, parse_size};

/// What precedes the path in the stored form of a `keylocation` that names a file.
pub(crate) const FILE_SCHEME: &str = "file://";

/// The `refreservation` that covers a whole volume.
pub(crate) const AUTO: &str = "auto";

/// The `mountpoint` of a file system that has no place.
pub(crate) const NONE: &str = "none";

/// The `mountpoint` that is a slash and the dataset's name, as in ZFS when nothing is set.
pub(crate) const DEFAULT: &str = "default";

/// The `mountpoint` of a file system that is left to `mount(8)`.
pub(crate) const LEGACY: &str = "legacy";

pub(super) fn on_off(value: &str) -> Option<String> {
    Some(value.to_ascii_lowercase()).filter(|value| value == "on" || value == "off")
}

pub(super) fn one_of(value: &str, words: &[&str]) -> Option<String> {
    Some(value.to_ascii_lowercase()).filter(|value| words.contains(&value.as_str()))
}

/// A path is stored without needless slashes. One with `..` could lead out of an alternate root.
pub(super) fn mountpoint(value: &str) -> Option<String> {
    let Some(path) = value.strip_prefix('/') else { return one_of(value, &[NONE, LEGACY, DEFAULT]) };
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let is_sound = |part: &&str| *part != ".." && part.len() <= 255 && !part.contains(char::is_control);
    (parts.iter().all(is_sound) && value.len() < 4096).then(|| format!("/{}", parts.join("/")))
}

/// What parts the address in a `sharenbd` from its directory of certificates.
pub(crate) const TLS_OPTION: &str = ",tls=";

/// Paths must be absolute, since the volume will be shared from another working directory.
pub(super) fn share_place(value: &str) -> Option<String> {
    let is_path = |path: &str| path.starts_with('/') && path.len() < 4096;
    let is_address = |address: &str| {
        let (host, port) = address.rsplit_once(':').unwrap_or_default();
        (1..256).contains(&host.len()) && !host.contains([' ', ',', '/']) && port.parse::<u16>().is_ok()
    };
    let is_valid = match value.split_once(TLS_OPTION) {
        _ if is_path(value) => !value.ends_with('/'),
        Some((address, directory)) => is_address(address) && is_path(directory),
        None => is_address(value),
    };
    if is_valid && !value.contains(char::is_control) { Some(value.into()) } else { one_of(value, &["off"]) }
}

pub(super) fn compression(value: &str) -> Option<String> {
    Some(value.to_ascii_lowercase()).filter(|value| Compression::parse(value).is_some())
}

pub(super) fn record_size(value: &str) -> Option<String> {
    let bytes = u32::try_from(parse_size(value)?).ok()?;
    (RECORD_BYTES.contains(&bytes) && bytes.is_power_of_two()).then(|| bytes.to_string())
}

pub(super) fn encryption(value: &str) -> Option<String> {
    let suite = Cipher::ALL.iter().find(|cipher| cipher.name().eq_ignore_ascii_case(value));
    on_off(value).or(suite.map(Cipher::to_string))
}

pub(super) fn key_format(value: &str) -> Option<String> {
    KeyFormat::ALL.iter().find(|format| format.name().eq_ignore_ascii_case(value)).map(KeyFormat::to_string)
}

pub(super) fn key_location(value: &str) -> Option<String> {
    if value.eq_ignore_ascii_case("prompt") {
        return Some("prompt".into());
    } else if value.eq_ignore_ascii_case("none") {
        // `none` is the `keylocation` that a dataset without a key shows. A file of that name
        // must be given as `./none`.
        return None;
    }
    let path = match value.split_once("://") {
        Some((scheme, path)) if !scheme.contains('/') => {
            scheme.eq_ignore_ascii_case("file").then_some(path)?
        }
        _ => value,
    };
    let path = std::path::absolute(path).ok().filter(|path| path.as_os_str().len() < 4096)?;
    Some(format!("{FILE_SCHEME}{}", path.to_str()?))
}

pub(super) fn key_source(value: &str) -> Option<String> {
    let (format, location) = value.split_once(',')?;
    Some(format!("{},{}", key_format(format)?, key_location(location)?))
}

pub(super) fn kdf_memory(value: &str) -> Option<String> {
    let kib = u32::try_from(parse_size(value)? >> 10).ok()?;
    KDF_MEMORY_KIB.contains(&kib).then(|| (u64::from(kib) << 10).to_string())
}

pub(super) fn kdf_passes(value: &str) -> Option<String> {
    value.parse().ok().filter(|passes| KDF_PASSES.contains(passes)).map(|passes| passes.to_string())
}

pub(super) fn pbkdf2_iterations(value: &str) -> Option<String> {
    value.parse().ok().filter(|count| PBKDF2_ITERATIONS.contains(count)).map(|count| count.to_string())
}

pub(super) fn limit(value: &str) -> Option<String> {
    let bytes = if value.eq_ignore_ascii_case("none") { 0 } else { parse_size(value)? };
    Some(if bytes == 0 { "none".into() } else { bytes.to_string() })
}

pub(super) fn limit_or_auto(value: &str) -> Option<String> {
    if value.eq_ignore_ascii_case(AUTO) { Some(AUTO.into()) } else { limit(value) }
}

pub(super) fn volume_size(value: &str) -> Option<String> {
    parse_size(value).filter(|bytes| (1..=MAX_VOLUME_BYTES).contains(bytes)).map(|bytes| bytes.to_string())
}

/// One of `words`, each of which is a value followed by its other spellings, such as `posix|posixacl`.
pub(super) fn spelling_of(value: &str, words: &[&'static str]) -> Option<&'static str> {
    let word = words.iter().find(|word| word.split('|').any(|it| it.eq_ignore_ascii_case(value)))?;
    word.split('|').next()
}
