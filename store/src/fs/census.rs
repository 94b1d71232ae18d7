//! Counting a file system's inodes. The format stores no count, so it is taken in steps, and kept up to date.

use super::{Fs, keys_of};
use crate::Result;
use crate::format::ids::Ino;
use crate::format::inode::Kind;
use crate::format::node::Key;

/// How many inodes there are below a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Census {
    below: Ino,
    count: u64,
}

impl Census {
    pub(super) const START: Self = Self { below: Ino::ROOT, count: 0 };
    const END: Ino = Ino(u64::MAX);

    /// Notes that an inode has been added or removed.
    pub(super) fn note(&mut self, ino: Ino, change: i64) {
        if (Ino::ROOT..self.below).contains(&ino) {
            self.count = self.count.saturating_add_signed(change);
        }
    }
}

impl Fs {
    /// Counts up to `most` more inodes. False once all are counted. An unreadable leaf counts for none.
    pub(crate) fn count_inodes(&mut self, most: usize) -> bool {
        let mut census = self.census;
        for _ in 0..most {
            if census.below == Census::END {
                break;
            }
            census = match self.tree.range(keys_of(census.below).start..Key::MAX).flatten().next() {
                Some(item) => Census {
                    below: Ino(item.key.object.saturating_add(1)),
                    count: census.count + u64::from(item.key.kind == Kind::Inode as u64),
                },
                None => Census { below: Census::END, ..census },
            };
            if crate::tree::has_missed() {
                return true;
            }
            self.census = census;
        }
        census.below != Census::END
    }

    /// The number of inodes. Numbers that the count has yet to reach are all taken to be in use.
    pub(crate) fn inode_count(&self) -> Result<u64> {
        Ok(self.census.count + self.next_ino()?.0.saturating_sub(self.census.below.0))
    }
}
