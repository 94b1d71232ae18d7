//! The errors of `zfs`, whose first lines scripts match.

use crate::failure::Failure;

/// OpenZFS's words and exit status for a failure, where they differ from cenote's.
pub fn reword(_failure: &Failure) -> Option<(String, u8)> {
    None
}
