//! The numbers by which the kernel knows files, and what it is told of them.

use rustix::io::Errno;

use super::Vfs;
use crate::Result;
use crate::engine::inode_of;
use crate::format::UNIT;
use crate::format::ids::Ino;
use crate::format::inode::{Inode, Kind};
use crate::fs::Staged;

const INO_BITS: u32 = 40;
/// The records in memory that a `stat` counts, at most.
const COUNTED_RECORDS: usize = 1024;

/// An inode number, and above it the view of a snapshot that it is in, or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Node(pub u64);

impl Node {
    pub(crate) const ROOT: Self = Self(Ino::ROOT.0);
    /// The `.snapshots` directory.
    pub(super) const SNAPSHOTS: Self = Self(1 << 62);
    /// The `.zfs` directory, and `snapshot` in it.
    pub(super) const ZFS: Self = Self(Self::SNAPSHOTS.0 + 1);
    pub(super) const ZFS_SNAPSHOTS: Self = Self(Self::SNAPSHOTS.0 + 2);
    /// How many views can be told apart.
    pub(super) const VIEWS: u64 = Self::SNAPSHOTS.0 >> INO_BITS;

    pub(super) fn new(view: u64, ino: Ino) -> Result<Self> {
        if ino.0 >> INO_BITS == 0 { Ok(Self(view << INO_BITS | ino.0)) } else { Err(Errno::OVERFLOW.into()) }
    }

    pub(super) fn view(self) -> u64 {
        self.0 >> INO_BITS
    }

    pub(crate) fn ino(self) -> Ino {
        Ino(self.0 & ((1 << INO_BITS) - 1))
    }

    /// Whether it is one of the mounted files, and not in or at `.snapshots`.
    pub(crate) fn is_live(self) -> bool {
        self.view() == 0
    }

    /// Whether it is one of the directories that lead to the snapshots, which have no inode.
    pub(super) fn is_hidden(self) -> bool {
        matches!(self, Self::SNAPSHOTS | Self::ZFS | Self::ZFS_SNAPSHOTS)
    }

    /// Whether it is a directory of snapshots.
    pub(super) fn lists_snapshots(self) -> bool {
        self == Self::SNAPSHOTS || self == Self::ZFS_SNAPSHOTS
    }

    /// Its inode, for changing.
    pub(crate) fn writable(self) -> Result<Ino> {
        if self.is_live() { Ok(self.ino()) } else { Err(Errno::ROFS.into()) }
    }
}

/// What `stat` shows.
#[derive(Clone, Debug)]
pub(crate) struct Stat {
    pub node: Node,
    /// A file handle holds this beside the node. It rises when another command changes the file's
    /// contents, so that the kernel forgets its length.
    pub generation: u64,
    pub inode: Inode,
}

impl Stat {
    pub(super) fn of(files: &Staged, node: Node) -> Result<Self> {
        let (ino, mut inode) = (node.ino(), inode_of(&files.fs, node.ino())?);
        let in_memory = files.records(Kind::Record.of(ino).onwards()).take(COUNTED_RECORDS);
        // Their lengths are not looked at, which would cost a database a cache miss for each at every `fsync`.
        let in_memory = (in_memory.count() as u64 * u64::from(inode.record_bytes))
            .min(inode.size.next_multiple_of(UNIT as u64));
        // Programs take a file with too few blocks for a sparse one, and with none for one big hole.
        inode.allocated_bytes =
            inode.allocated_bytes.saturating_add(in_memory).max(inode.size.min(UNIT as u64));
        if inode.first_link.is_none() && ino != Ino::ROOT {
            inode.links = 0;
        }
        Ok(Self { node, generation: 0, inode })
    }
}

impl Vfs {
    /// Counts one more reference by the kernel. The caller has the dataset locked, so the inode cannot go meanwhile.
    pub(super) fn hand_out(&self, stat: Stat) -> Stat {
        if !stat.node.is_live() {
            return Stat { generation: self.snapshots.lock().generation(stat.node), ..stat };
        }
        // The kernel has chosen the root's generation itself.
        let own = if stat.node == Node::ROOT { 0 } else { self.generation_salt ^ stat.inode.generation() };
        Stat { generation: u64::from(own) + self.handle.head.inodes.lock().hold(stat.node.ino()), ..stat }
    }

    /// Takes back references that `lookup`, `create`, `link` and `list` have handed out.
    pub(crate) fn forget(&self, node: Node, lookups: u64) {
        if node.is_live() {
            self.handle.head.inodes.lock().release(node.ino(), lookups);
        }
    }
}
