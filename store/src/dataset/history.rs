//! The pool's log of administrative commands. File names and secrets never enter it.

use super::catalog::Catalog;
use super::property::Setting;
use crate::Result;
use crate::format::catalog::{HistoryEntry, Kind, POOL};
use crate::format::inode::Timestamp;
use crate::tree::Tree;

/// The log keeps its first entry, and this many of the latest.
const KEPT_ENTRIES: u64 = 4096;
const MAX_COMMAND_BYTES: usize = 512;

/// The index after the last one of `kind` that the pool holds.
pub(crate) fn next_index(catalog: &Tree, kind: Kind) -> Result<u64> {
    Ok(catalog.last(kind.of(POOL).onwards())?.map_or(0, |item| item.key.index.saturating_add(1)))
}

/// Logs `command`, which is spelled as it would follow `cenote`.
pub(crate) fn record(catalog: &mut Tree, command: &str) -> Result<()> {
    let kept = command.floor_char_boundary(MAX_COMMAND_BYTES);
    let command = format!("cenote {}{}", &command[..kept], if kept < command.len() { "..." } else { "" });
    let index = next_index(catalog, Kind::History)?;
    if index > KEPT_ENTRIES {
        catalog.remove(Kind::History.of(POOL).at(index - KEPT_ENTRIES))?;
    }
    catalog.put(Kind::History.of(POOL).at(index), &HistoryEntry { time: Timestamp::now().seconds, command })
}

pub(crate) fn entries(catalog: Catalog<'_>) -> Result<Vec<HistoryEntry>> {
    catalog.0.range(Kind::History.of(POOL).onwards()).map(|item| item?.value.decode()).collect()
}

/// Settings as they would be typed after `flag`.
pub(crate) fn spell(flag: &str, settings: &[Setting]) -> String {
    settings.iter().map(|setting| format!("{flag}{setting} ")).collect()
}
