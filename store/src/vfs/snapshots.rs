//! The hidden `.snapshots` directory.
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
use crate::dataset::inherited::Reduction;
use crate::dataset::ledger::open_fs;
use crate::engine::{Source, Unsealed};
use crate::format::catalog::Snapshot;
use crate::format::ids::{Guid, Ino, ObjectId};
use crate::format::inode::{Attributes, Inode};
use crate::fs::Staged;
use crate::tree::Tree;
use crate::txn::View;
use crate::{Error, Result};

pub(super) const DIRECTORY: &[u8] = b".snapshots";
const LIFETIME: Duration = Duration::from_secs(1);
const MAX_OPEN: usize = 8;

#[derive(Default)]
pub(super) struct Snapshots {
    /// Those that have been met, by name and guid, since `recrypt` gives them new ids. A node's view is a position here, from 1.
    met: Vec<(ObjectId, String, Guid)>,
    views: HashMap<Guid, u64>,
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

    fn root_of(&mut self, id: ObjectId, snapshot: Snapshot) -> Result<Node> {
        if !self.views.contains_key(&snapshot.guid) && self.met.len() as u64 + 1 >= Node::VIEWS {
            return Err(Errno::OVERFLOW.into());
        }
        let view = *self.views.entry(snapshot.guid).or_insert(self.met.len() as u64 + 1);
        self.met.resize_with(self.met.len().max(view as usize), Default::default);
        self.met[view as usize - 1] = (id, snapshot.name, snapshot.guid);
        Node::new(view, Ino::ROOT)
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
            self.snapshots.lock().met.get(node.view() as usize - 1).cloned().ok_or(Errno::NODATA)?;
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

    pub(super) fn stat_snapshots(&self) -> Result<Stat> {
        let root = self.handle.read(|state| state.files.fs.inode(Ino::ROOT))?;
        let attributes = Attributes { mode: 0o555, ..root.attributes };
        // One link tells `find` that the number of subdirectories is not known.
        Ok(Stat {
            node: Node::SNAPSHOTS,
            generation: 0,
            inode: Inode { attributes, links: 1, size: 0, ..root },
        })
    }

    /// The root directory of the snapshot called `name`.
    pub(super) fn find_snapshot(&self, name: &[u8]) -> Result<Node> {
        let (recent, name) = (self.recent(true)?, str::from_utf8(name).map_err(|_| Error::NotFound)?);
        let id = Catalog(&recent.catalog).snapshot_called(recent.dataset.id, name)?.ok_or(Error::NotFound)?;
        let snapshot = Catalog(&recent.catalog).snapshot(id)?;
        self.snapshots.lock().root_of(id, snapshot)
    }

    /// Visits the snapshots whose ids are `first` or more, oldest first, until `visit` returns false.
    pub(super) fn list_snapshots(
        &self,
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
            let root = self.snapshots.lock().root_of(id, snapshot.clone())?;
            if !visit(id.0, snapshot.name.as_bytes(), root)? {
                break;
            }
        }
        Ok(())
    }
}
