//! What a server's mounts and shares have in common.

use std::sync::Arc;

use crate::dataset::listing::Mounted;
use crate::engine::{Handle, Head};
use crate::{Condition, Result};

/// A dataset or snapshot that is mounted or shared.
pub(super) struct Served {
    pub info: Mounted,
    /// The user who asked for that, and who may be given its key.
    pub user: u32,
    pub head: Arc<Head>,
}

/// What a commit that has ended with `committed` has failed to keep, or was lost before it, if anything.
pub(super) fn loss(handle: &Handle, committed: Result<()>, has_lost_writes: bool) -> Option<String> {
    match committed {
        Err(error) => Some(handle.head.failure().map_or_else(|| error.to_string(), Into::into)),
        Ok(()) => has_lost_writes.then(|| Condition::LossesListed.text().into()),
    }
}
