//! The list of writes that the pool accepted and could not keep.
//!
//! The list lies in the root record, so adding to it allocates nothing and works in a full pool.
//! It names files by inode number alone.

use crate::format::health::{LossCause, LossEntry, LossList, MAX_LOSSES};
use crate::format::ids::{Ino, ObjectId};
use crate::format::root::Root;

/// Once the list is this long, new entries name only their dataset, so that one dataset's files
/// cannot crowd out the other datasets.
const MAX_FILES: usize = MAX_LOSSES - 8;

/// Lists a loss, unless it is listed already. Without a `file`, unknown files are affected.
pub(crate) fn record(root: &mut Root, dataset: ObjectId, file: Option<Ino>, cause: LossCause) {
    let mut list = LossList::of(root);
    let exact = LossEntry { dataset, file, cause };
    let entry = LossEntry { file: file.filter(|_| list.entries.len() < MAX_FILES), ..exact };
    if list.entries.contains(&exact) || list.entries.contains(&entry) {
        return;
    }
    if list.entries.len() < MAX_LOSSES {
        list.entries.push(entry);
    } else {
        list.has_overflowed = true;
    }
    list.store_in(root);
}

/// Forgets every loss. Returns true if there were any.
pub(crate) fn clear(root: &mut Root) -> bool {
    let before = root.write_features.all.len();
    LossList::default().store_in(root);
    root.write_features.all.len() < before
}

/// Whether a loss is listed for `dataset`.
#[cfg(test)]
pub(crate) fn of(root: &Root, dataset: ObjectId) -> bool {
    LossList::of(root).entries.iter().any(|entry| entry.dataset == dataset)
}
