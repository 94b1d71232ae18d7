//! `SEEK_DATA` and `SEEK_HOLE` in a file that is open for writing.
//!
//! The kernel asks without passing on its cached writes, and a hole reported over one of them would
//! make `cp` drop it. Evicting the file's pages fetches those writes, through the threads that serve
//! requests, so it is done on another.

use crossbeam_channel::Receiver;
use fuser::{Errno, INodeNo, Notifier, ReplyLseek};

use super::convert::errno;
use crate::live::{Live, Node, Seek};

/// Before this version of Linux, an eviction does not wait for writes that are already on their way.
const WAITS_FOR_WRITES: [u32; 2] = [6, 16];

pub(super) struct Search {
    pub node: Node,
    pub offset: u64,
    pub sought: Seek,
    pub reply: ReplyLseek,
}

impl Search {
    pub(super) fn answer(self, live: &Live) {
        match live.seek(self.node, self.offset, self.sought) {
            Ok(offset) => self.reply.offset(offset as i64),
            Err(error) => self.reply.error(errno(error)),
        }
    }
}

/// Makes the kernel write a file's cached pages, and drop them.
pub(super) fn evict(kernel: &Notifier, node: Node) -> std::io::Result<()> {
    kernel.inval_inode(INodeNo(node.0), 0, 0)
}

/// Answers searches until the mount ends.
pub(super) fn serve(live: &Live, kernel: &Notifier, searches: &Receiver<Search>) {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let version = release.split(|c: char| !c.is_ascii_digit()).map_while(|number| number.parse::<u32>().ok());
    let is_exact = version.ge(WAITS_FOR_WRITES);
    for search in searches {
        if is_exact && evict(kernel, search.node).is_ok() {
            search.answer(live);
        } else {
            // Programs take this to mean that holes cannot be found, and read everything.
            search.reply.error(Errno::EINVAL);
        }
    }
}
