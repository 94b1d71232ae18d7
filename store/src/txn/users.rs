//! Who is using a dataset while holding no write lock: a mount's server, or a copy that has stepped aside.
//!
//! Each dataset and snapshot has a range of lock numbers. A copy marks the first. A server marks
//! another, at random, and that number names its socket.

use std::num::NonZero;
use std::ops::Range;
use std::sync::Arc;

use super::Store;
use super::locks::{MOUNT_WAITING, Mark, USERS};
use crate::Result;
use crate::crypto::random_guid;
use crate::format::ids::ObjectId;

/// The longest that a job keeps a mount waiting, its commit aside.
pub(crate) const TURN: std::time::Duration = std::time::Duration::from_millis(100);

const TOKEN_BITS: u32 = 24;
const OBJECTS: u64 = 1 << 36;

/// Tells one server from all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token(pub NonZero<u32>);

impl Token {
    pub(crate) fn random() -> Self {
        let number = random_guid().number() as u32 >> (32 - TOKEN_BITS);
        Self(NonZero::new(number).unwrap_or(NonZero::<u32>::MIN))
    }
}

fn numbers(id: ObjectId) -> Range<u64> {
    let first = USERS + ((id.0 % OBJECTS) << TOKEN_BITS);
    first..first + (1 << TOKEN_BITS)
}

impl Store {
    /// Says that a copy will come back to a dataset, and that the orphans there may be its own.
    pub(crate) fn mark_copying(self: &Arc<Self>, id: ObjectId) -> Result<Mark> {
        self.mark(numbers(id).start)
    }

    pub(crate) fn is_copied_into(&self, id: ObjectId) -> Result<bool> {
        let first = numbers(id).start;
        Ok(self.lowest_mark(first..first + 1)?.is_some())
    }

    /// Where the pool can be written, only the holder of the write lock may call this.
    pub(crate) fn mark_mounted(self: &Arc<Self>, id: ObjectId, token: Token) -> Result<Mark> {
        self.mark(numbers(id).start + u64::from(token.0.get()))
    }

    /// A server that has a dataset or snapshot mounted.
    pub(crate) fn server_of(&self, id: ObjectId) -> Result<Option<Token>> {
        let Range { start, end } = numbers(id);
        Ok(self
            .lowest_mark(start + 1..end)?
            .and_then(|number| NonZero::new((number - start) as u32))
            .map(Token))
    }

    /// The datasets and snapshots that are mounted or being copied into, by id.
    pub(crate) fn in_use(&self) -> Result<Vec<ObjectId>> {
        let (mut found, mut rest) = (Vec::new(), USERS..numbers(ObjectId(OBJECTS - 1)).end);
        while let Some(number) = self.lowest_mark(rest.clone())? {
            let id = ObjectId((number - USERS) >> TOKEN_BITS);
            found.push(id);
            rest.start = numbers(id).end;
        }
        Ok(found)
    }

    /// Asks a long job to let go of the write lock, and of any mount that it has paused.
    pub(crate) fn mark_mount_waiting(self: &Arc<Self>) -> Result<Mark> {
        self.mark(MOUNT_WAITING)
    }

    pub(crate) fn is_mount_waiting(&self) -> bool {
        self.lowest_mark(MOUNT_WAITING..MOUNT_WAITING + 1).is_ok_and(|mark| mark.is_some())
    }
}
