//! The numbers by which the kernel knows files, and which of them it still holds.

use std::collections::HashMap;
use std::path::PathBuf;

use rustix::io::Errno;

use super::Live;
use crate::Result;
use crate::format::UNIT;
use crate::format::ids::Ino;
use crate::format::inode::{Inode, Kind};
use crate::fs::Staged;

const INO_BITS: u32 = 40;
/// The records in memory that a `stat` counts, at most.
const COUNTED_RECORDS: usize = 1024;

/// An inode number, and above it the number of the snapshot that it is in, or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Node(pub u64);

impl Node {
    pub(crate) const ROOT: Self = Self(Ino::ROOT.0);
    /// The `.snapshots` directory.
    pub(super) const SNAPSHOTS: Self = Self(1 << 62);
    /// How many snapshots can be told apart.
    pub(super) const VIEWS: u64 = Self::SNAPSHOTS.0 >> INO_BITS;

    pub(super) fn new(view: u64, ino: Ino) -> Result<Self> {
        if ino.0 >> INO_BITS == 0 { Ok(Self(view << INO_BITS | ino.0)) } else { Err(Errno::OVERFLOW.into()) }
    }

    pub(super) fn view(self) -> u64 {
        self.0 >> INO_BITS
    }

    pub(super) fn ino(self) -> Ino {
        Ino(self.0 & ((1 << INO_BITS) - 1))
    }

    /// Whether it is one of the mounted files, and not in or at `.snapshots`.
    pub(crate) fn is_live(self) -> bool {
        self.view() == 0
    }

    /// Its inode, for changing.
    pub(super) fn writable(self) -> Result<Ino> {
        if self.is_live() { Ok(self.ino()) } else { Err(Errno::ROFS.into()) }
    }
}

/// What `stat` shows.
#[derive(Clone, Debug)]
pub(crate) struct Stat {
    pub node: Node,
    /// Rises when another command changes the file's contents, so that the kernel forgets its length.
    pub generation: u64,
    pub inode: Inode,
}

/// An inode that the kernel has named. Only another command can have removed it.
pub(super) fn inode_of(files: &Staged, ino: Ino) -> Result<Inode> {
    Ok(files.fs.try_inode(ino)?.ok_or(Errno::STALE)?)
}

impl Stat {
    pub(super) fn of(files: &Staged, node: Node) -> Result<Self> {
        let (ino, mut inode) = (node.ino(), inode_of(files, node.ino())?);
        let in_memory = files.records(Kind::Record.of(ino).onwards()).take(COUNTED_RECORDS);
        let in_memory: usize = in_memory.map(|(_, bytes)| bytes.len().next_multiple_of(UNIT)).sum();
        // Programs take a file with too few blocks for a sparse one, and with none for one big hole.
        inode.allocated_bytes =
            inode.allocated_bytes.saturating_add(in_memory as u64).max(inode.size.min(UNIT as u64));
        if inode.first_link.is_none() && ino != Ino::ROOT {
            inode.links = 0;
        }
        Ok(Self { node, generation: 0, inode })
    }
}

#[derive(Default)]
pub(super) struct Known {
    lookups: u64,
    pub generation: u64,
    /// Handles that are open for writing.
    writers: u32,
    pub is_orphan: bool,
}

#[derive(Default)]
pub(super) struct Nodes {
    pub known: HashMap<Ino, Known>,
    /// Orphans that nothing holds any more.
    pub due: Vec<Ino>,
    /// Whether the tree may list orphans that a crash or another command has left.
    pub has_strays: bool,
}

impl Nodes {
    /// Has an orphan removed, once the kernel has let go of it.
    pub(super) fn orphan(&mut self, ino: Ino) {
        match self.known.get_mut(&ino) {
            Some(known) => known.is_orphan = true,
            None => self.due.push(ino),
        }
    }

    /// Counts one more reference by the kernel. The caller holds the state, so the inode cannot go meanwhile.
    pub(super) fn hand_out(&mut self, stat: Stat) -> Stat {
        if !stat.node.is_live() {
            return stat;
        }
        let known = self.known.entry(stat.node.ino()).or_default();
        known.lookups += 1;
        Stat { generation: known.generation, ..stat }
    }

    pub(super) fn forget_all(&mut self) {
        self.due.extend(self.known.drain().filter(|(_, known)| known.is_orphan).map(|(ino, _)| ino));
    }
}

impl Live {
    /// Takes back references that `lookup`, `create`, `link` and `list` have handed out. True with the last.
    pub(crate) fn forget(&self, node: Node, lookups: u64) -> bool {
        let nodes = &mut *self.nodes.lock();
        let Some(known) = nodes.known.get_mut(&node.ino()).filter(|_| node.is_live()) else { return false };
        known.lookups = known.lookups.saturating_sub(lookups);
        if known.lookups > 0 || node == Node::ROOT {
            return false;
        }
        nodes.due.extend(known.is_orphan.then_some(node.ino()));
        nodes.known.remove(&node.ino()).is_some()
    }

    /// Notes a handle through which the kernel may cache writes.
    pub(crate) fn open_for_writing(&self, node: Node) -> Result<()> {
        let ino = node.writable()?;
        if self.is_read_only() {
            return Err(Errno::ROFS.into());
        }
        self.nodes.lock().known.entry(ino).or_default().writers += 1;
        Ok(())
    }

    pub(crate) fn close_for_writing(&self, node: Node) {
        if let Some(known) = self.nodes.lock().known.get_mut(&node.ino()) {
            known.writers = known.writers.saturating_sub(1);
        }
    }

    pub(crate) fn is_open_for_writing(&self, node: Node) -> bool {
        node.is_live() && self.nodes.lock().known.get(&node.ino()).is_some_and(|known| known.writers > 0)
    }

    /// The files that are open for writing and have a name, each with its path from the root.
    pub(crate) fn open_files(&self) -> Vec<(Ino, PathBuf)> {
        let Ok(state) = self.state() else { return Vec::new() };
        let nodes = self.nodes.lock();
        let open: Vec<_> =
            nodes.known.iter().filter(|(_, known)| known.writers > 0).map(|(ino, _)| *ino).collect();
        drop(nodes);
        open.into_iter().filter_map(|ino| Some((ino, state.files.fs.path_of(ino).ok()?))).collect()
    }
}
