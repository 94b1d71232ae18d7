//! Whom a call is made for.

use serde::{Deserialize, Serialize};

/// A user and a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct UserIds {
    pub uid: u32,
    pub gid: u32,
}

impl UserIds {
    /// The effective ids of this process.
    pub(crate) fn own() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() }
    }
}
