//! The hidden directories `.snapshots` and `.zfs/snapshot`.
//!
//! The kernel lets a directory have one path, so each snapshot has a *view*, with nodes of its own, beneath each.
//!
//! Browsing must not keep a snapshot from being destroyed, nor its space from coming back. So
//! snapshots are read through a pinned state of the pool that is let go of after a second.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;

use super::{Node, Stat, Vfs};
use crate::dataset::catalog::Catalog;
use crate::dataset::inherited::{Reduction, SnapDir};
use crate::dataset::ledger::open_fs;
use crate::engine::{Source, Unsealed};
use crate::format::catalog::Snapshot;
use crate::format::ids::{Guid, Ino, ObjectId};
use crate::format::inode::{Attributes, Inode};
use crate::fs::Staged;
use crate::tree::Tree;
use crate::txn::View;
use crate::{Error, Result};

const SNAPSHOTS: &[u8] = b".snapshots";
pub(super) const ZFS: &[u8] = b".zfs";
pub(super) const ZFS_SNAPSHOTS: &[u8] = b"snapshot";
/// Each snapshot has a slot, from 1 up to this. Its two views are twice that, and one more.
const SLOTS: u64 = Node::VIEWS / 2 - 1;
const LIFETIME: Duration = Duration::from_secs(1);
const MAX_OPEN: usize = 8;

#[derive(Default)]
pub(super) struct Snapshots {
    /// Those that have been met, by slot. Each has its name and guid, since `recrypt` gives them new ids.
    met: HashMap<u64, (ObjectId, String, Guid)>,
    recent: Option<Arc<Recent>>,
}

struct Recent {
    catalog: Tree,
    open: Mutex<HashMap<u64, Arc<Staged>>>,
    since: Instant,
    /// How the dataset was sealed at that time.
    dataset: Unsealed,
    _view: View,
}

impl Snapshots {
    /// Lets go of the pinned state, at once or if it is old. True if one is still held.
    pub(super) fn expire(&mut self, at_once: bool) -> bool {
        self.recent.take_if(|recent| at_once || recent.since.elapsed() >= LIFETIME);
        self.recent.is_some()
    }

    /// A snapshot's root beneath a directory of snapshots. Its slot follows from its guid, so that a file handle outlives the mount.
    fn root_of(&mut self, directory: Node, id: ObjectId, snapshot: Snapshot) -> Result<Node> {
        let first = snapshot.guid.number() % SLOTS;
        let mut slots = (first..first + SLOTS).map(|number| number % SLOTS + 1);
        let slot = slots.find(|slot| self.met.get(slot).is_none_or(|(.., guid)| *guid == snapshot.guid));
        let slot = slot.ok_or(Errno::OVERFLOW)?;
        self.met.insert(slot, (id, snapshot.name, snapshot.guid));
        Node::new(2 * slot + u64::from(directory == Node::ZFS_SNAPSHOTS), Ino::ROOT)
    }

    /// What tells a node from that of another snapshot, which may have had the slot in an earlier mount.
    pub(super) fn generation(&self, node: Node) -> u64 {
        self.met.get(&(node.view() / 2)).map_or(0, |(.., guid)| guid.number() >> 32)
    }
}

impl Vfs {
    /// A pinned state; with `is_exact`, the newest.
    fn recent(&self, is_exact: bool) -> Result<Arc<Recent>> {
        let (store, dataset) = (&self.handle.engine.store, self.handle.head.state()?.dataset.clone());
        let mut snapshots = self.snapshots.lock();
        snapshots.recent.take_if(|recent| recent.dataset.suite != dataset.suite);
        if let Some(recent) = snapshots.recent.as_ref().filter(|_| !is_exact) {
            return Ok(recent.clone());
        }
        let view = store.view()?;
        if let Some(recent) = snapshots.recent.as_ref().filter(|recent| recent._view.root == view.root) {
            return Ok(recent.clone());
        }
        let catalog = store.pool_tree(view.root.catalog.clone());
        let recent = Recent { catalog, open: Mutex::default(), since: Instant::now(), dataset, _view: view };
        Ok(snapshots.recent.insert(Arc::new(recent)).clone())
    }

    /// The id and the record of the snapshot that a node is in.
    fn find_met(&self, recent: &Recent, node: Node) -> Result<(ObjectId, Snapshot)> {
        let (id, name, guid) =
            self.snapshots.lock().met.get(&(node.view() / 2)).cloned().ok_or(Errno::STALE)?;
        let catalog = Catalog(&recent.catalog);
        for id in [Some(id), catalog.snapshot_called(recent.dataset.id, &name)?].into_iter().flatten() {
            if let Some(snapshot) =
                catalog.try_snapshot(id)?.filter(|it| it.guid == guid && it.dataset == recent.dataset.id)
            {
                return Ok((id, snapshot));
            }
        }
        Err(Errno::STALE.into())
    }

    /// The snapshot that a node is in, if it is in one.
    pub(super) fn snapshot_of(&self, node: Node) -> Result<Option<ObjectId>> {
        (!node.is_live()).then(|| Ok(self.find_met(&*self.recent(false)?, node)?.0)).transpose()
    }

    /// Runs `read` on the files that `node` is one of.
    pub(super) fn with_source<T>(&self, node: Node, read: impl FnOnce(Source<'_>) -> Result<T>) -> Result<T> {
        if node.is_live() {
            return read(Source::Head);
        }
        let recent = self.recent(false)?;
        let known = recent.open.lock().get(&node.view()).cloned();
        let files = match known {
            Some(files) => files,
            None => {
                let (version, seal) = (self.find_met(&recent, node)?.1.version, recent.dataset.seal.clone());
                let mut fs = open_fs(&self.handle.engine.store, &version, seal, Reduction::NONE)?;
                fs.tree.use_cache(self.handle.head.cache());
                let mut open = recent.open.lock();
                if open.len() == MAX_OPEN {
                    open.clear();
                }
                open.entry(node.view()).or_insert(Arc::new(Staged::new(fs))).clone()
            }
        };
        read(Source::Snapshot(&files))
    }

    /// Looks something up in those files, as [`Handle::read`](crate::engine::Handle::read) does.
    pub(super) fn with_files<T>(&self, node: Node, read: impl FnMut(&Staged) -> Result<T>) -> Result<T> {
        self.with_source(node, |source| self.handle.read_files(source, read))
    }

    /// How the mount shows its dataset's snapshots. The mount of a snapshot shows none.
    pub(super) fn snapdir(&self) -> Result<SnapDir> {
        if self.handle.head.is_snapshot { Ok(SnapDir::Disabled) } else { Ok(self.handle.settings()?.snapdir) }
    }

    /// The hidden directory that a name stands for, if no file has that name.
    pub(super) fn find_hidden(&self, directory: Node, name: &[u8]) -> Result<Stat> {
        let node = match (directory, name) {
            (Node::ROOT, SNAPSHOTS) => Node::SNAPSHOTS,
            (Node::ROOT, ZFS) => Node::ZFS,
            (Node::ZFS, ZFS_SNAPSHOTS) => Node::ZFS_SNAPSHOTS,
            _ => return Err(Error::NotFound),
        };
        if self.snapdir()? == SnapDir::Disabled { Err(Error::NotFound) } else { self.stat_hidden(node) }
    }

    /// Makes a node that comes from a file handle usable, although no path has led to it yet.
    fn meet(&self, node: Node) -> Result<()> {
        if node.is_live() {
            return Ok(());
        } else if self.snapdir()? == SnapDir::Disabled {
            return Err(Errno::STALE.into());
        }
        // The snapshot may have been destroyed a moment ago.
        self.recent(true)?;
        let is_met = || node.is_hidden() || self.snapshots.lock().met.contains_key(&(node.view() / 2));
        if is_met() { Ok(()) } else { self.list_snapshots(Node::SNAPSHOTS, 0, |_, _, _| Ok(!is_met())) }
    }

    /// Fails for a node in a snapshot that has been destroyed or hidden, which the kernel may still know.
    pub(crate) fn check_present(&self, node: Node) -> Result<()> {
        self.meet(node)?;
        if node.is_hidden() { Ok(()) } else { self.snapshot_of(node).map(drop) }
    }

    /// The name of a directory that the root has and does not list.
    pub(crate) fn unlisted_name(node: Node) -> Option<&'static [u8]> {
        match node {
            Node::SNAPSHOTS => Some(SNAPSHOTS),
            Node::ZFS => Some(ZFS),
            _ => None,
        }
    }

    /// The directory that holds a hidden directory, or a snapshot's root.
    pub(super) fn hidden_parent(node: Node) -> Node {
        match node {
            Node::ZFS_SNAPSHOTS => Node::ZFS,
            _ if node.is_hidden() || node.is_live() => Node::ROOT,
            _ if node.view() % 2 == 1 => Node::ZFS_SNAPSHOTS,
            _ => Node::SNAPSHOTS,
        }
    }

    pub(super) fn stat_hidden(&self, node: Node) -> Result<Stat> {
        let root = self.handle.read(|state| state.files.fs.inode(Ino::ROOT))?;
        let attributes = Attributes { mode: 0o555, ..root.attributes };
        // One link tells `find` that the number of subdirectories is not known.
        Ok(Stat { node, generation: 0, inode: Inode { attributes, links: 1, size: 0, ..root } })
    }

    /// The root directory of the snapshot called `name`.
    pub(super) fn find_snapshot(&self, directory: Node, name: &[u8]) -> Result<Node> {
        let (recent, name) = (self.recent(true)?, str::from_utf8(name).map_err(|_| Error::NotFound)?);
        let id = Catalog(&recent.catalog).snapshot_called(recent.dataset.id, name)?.ok_or(Error::NotFound)?;
        let snapshot = Catalog(&recent.catalog).snapshot(id)?;
        self.snapshots.lock().root_of(directory, id, snapshot)
    }

    /// Visits the snapshots whose ids are `first` or more, oldest first, until `visit` returns false.
    pub(super) fn list_snapshots(
        &self,
        directory: Node,
        first: u64,
        mut visit: impl FnMut(u64, &[u8], Node) -> Result<bool>,
    ) -> Result<()> {
        let recent = self.recent(true)?;
        let catalog = Catalog(&recent.catalog);
        for id in catalog.snapshots(recent.dataset.id, first.checked_sub(1).map(ObjectId)) {
            let id = id?;
            let snapshot = catalog.snapshot(id)?;
            if snapshot.is_hidden {
                continue;
            }
            let root = self.snapshots.lock().root_of(directory, id, snapshot.clone())?;
            if !visit(id.0, snapshot.name.as_bytes(), root)? {
                break;
            }
        }
        Ok(())
    }
}
