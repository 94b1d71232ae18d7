//! Replication: snapshots into a stream of their stored bytes, and back. None of it needs a key.
//!
//! A stream holds each tree in post-order, without what was born by its base.
//! The receiver builds the tree out of sight, and publishes it at the end marker.

mod base;
mod builder;
mod destination;
mod follow;
mod input;
mod leg;
mod options;
mod output;
mod plan;
mod properties;
mod publish;
mod receiver;
mod recursion;
mod references;
mod rehearsal;
mod session;
mod target;
#[cfg(test)]
mod tests;
mod transactions;
mod writer;

pub(crate) use input::Input;
pub use options::{Naming, ReceiveEvent, ReceiveOptions, SendOptions};
pub(crate) use output::{measure, write};
pub(crate) use plan::Plan;
pub use plan::{ResumeToken, Transfer};
pub(crate) use receiver::{Handover, Receiver};
pub(crate) use rehearsal::Rehearsal;
pub(crate) use writer::PoolWriter;

use crate::format::Malformed;
use crate::{Condition, Error};

/// The error for a stream whose checksums hold, and whose contents break the format.
fn invalid(Malformed(part): Malformed) -> Error {
    Error::InvalidStream { reason: Condition::MalformedStream.with(&[&part]) }
}

fn out_of_order() -> Error {
    invalid(Malformed("order of frames"))
}

/// Whether the next dataset may well escape an error.
fn is_of_one_dataset(error: &Error) -> bool {
    use Error::{Busy, Damaged, DatasetExists, InvalidName, InvalidProperty, Limit, Refused};
    error.is_out_of_space()
        || matches!(
            error,
            Refused { .. }
                | Busy { .. }
                | DatasetExists { .. }
                | InvalidName { .. }
                | InvalidProperty { .. }
                | Limit { .. }
                | Damaged(_)
        )
}
