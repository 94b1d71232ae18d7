//! Replication: snapshots into a stream of their stored bytes, and back. None of it needs a key.
//!
//! A stream holds each tree in post-order, without what was born by its base.
//! The receiver builds the tree out of sight, and publishes it at the end marker.

mod base;
mod builder;
mod input;
mod output;
mod plan;
mod publish;
mod receiver;
mod target;
#[cfg(test)]
mod tests;

pub(crate) use input::Input;
pub(crate) use output::{measure, write};
pub(crate) use plan::Plan;
pub use plan::{ResumeToken, SendOptions, Transfer};
pub(crate) use receiver::{Handover, Receiver};
pub use target::ReceiveOptions;

use crate::Error;
use crate::format::Malformed;

/// The error for a stream whose checksums hold, and whose contents break the format.
fn invalid(Malformed(part): Malformed) -> Error {
    Error::InvalidStream {
        reason: format!("the stream has an invalid {part}; make it again with 'cenote send'"),
    }
}
