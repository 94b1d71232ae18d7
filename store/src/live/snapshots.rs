//! The hidden `.snapshots` directory.
//!
//! Browsing must not keep a snapshot from being destroyed, nor its space from coming back. So
//! snapshots are read through a pinned state of the pool that is let go of after a second.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;

use super::{Live, Node, Stat};
use crate::dataset::books::open_fs;
use crate::dataset::catalog::Catalog;
use crate::dataset::settings::Reduction;
use crate::format::ids::{Ino, ObjectId};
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
    /// Those that have been met. A node's view is a position here, from 1.
    ids: Vec<ObjectId>,
    views: HashMap<ObjectId, u64>,
    recent: Option<Arc<Recent>>,
}

struct Recent {
    catalog: Tree,
    open: Mutex<HashMap<ObjectId, Arc<Staged>>>,
    since: Instant,
    _view: View,
}

impl Snapshots {
    /// Lets go of the pinned state, at once or if it is old. True if one is still held.
    pub(super) fn expire(&mut self, at_once: bool) -> bool {
        self.recent.take_if(|recent| at_once || recent.since.elapsed() >= LIFETIME);
        self.recent.is_some()
    }

    /// Goes over to the ids that `recrypt` has given a dataset's snapshots, so that open files stay valid.
    pub(super) fn follow(&mut self, old: Catalog<'_>, new: Catalog<'_>, dataset: ObjectId) -> Result<()> {
        for (id, view) in self.ids.iter_mut().zip(1..) {
            let name = old.try_snapshot(*id)?.map(|snapshot| snapshot.name);
            if let Some(successor) =
                name.map(|name| new.snapshot_called(dataset, &name)).transpose()?.flatten()
            {
                self.views.remove(id);
                self.views.insert(successor, view);
                *id = successor;
            }
        }
        Ok(())
    }

    fn root_of(&mut self, id: ObjectId) -> Result<Node> {
        if !self.views.contains_key(&id) {
            if self.ids.len() as u64 + 1 >= Node::VIEWS {
                return Err(Errno::OVERFLOW.into());
            }
            self.ids.push(id);
            self.views.insert(id, self.ids.len() as u64);
        }
        Node::new(self.views[&id], Ino::ROOT)
    }
}

impl Live {
    /// A pinned state; with `is_exact`, the newest.
    fn recent(&self, is_exact: bool) -> Result<Arc<Recent>> {
        let mut snapshots = self.snapshots.lock();
        if let Some(recent) = snapshots.recent.as_ref().filter(|_| !is_exact) {
            return Ok(recent.clone());
        }
        let view = self.store.view()?;
        if let Some(recent) = snapshots.recent.as_ref().filter(|recent| recent._view.root == view.root) {
            return Ok(recent.clone());
        }
        let catalog = self.store.pool_tree(view.root.catalog.clone());
        let recent = Recent { catalog, open: Mutex::default(), since: Instant::now(), _view: view };
        Ok(snapshots.recent.insert(Arc::new(recent)).clone())
    }

    /// Runs `read` on the files that `node` is one of.
    pub(super) fn with_files<T>(&self, node: Node, read: impl FnOnce(&Staged) -> Result<T>) -> Result<T> {
        if node.is_live() {
            return read(&self.state()?.files);
        }
        let id = *self.snapshots.lock().ids.get(node.view() as usize - 1).ok_or(Errno::NODATA)?;
        let (seal, recent) = (self.state()?.dataset.seal.clone(), self.recent(false)?);
        let mut open = recent.open.lock();
        if !open.contains_key(&id) {
            let snapshot = Catalog(&recent.catalog).try_snapshot(id)?.ok_or(Errno::STALE)?;
            if open.len() == MAX_OPEN {
                open.clear();
            }
            open.insert(
                id,
                Arc::new(Staged::new(open_fs(&self.store, &snapshot.version, seal, Reduction::NONE)?)),
            );
        }
        let files = open[&id].clone();
        drop(open);
        read(&files)
    }

    pub(super) fn stat_snapshots(&self) -> Result<Stat> {
        let root = self.state()?.files.fs.inode(Ino::ROOT)?;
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
        let id = Catalog(&recent.catalog).snapshot_called(self.dataset, name)?.ok_or(Error::NotFound)?;
        self.snapshots.lock().root_of(id)
    }

    /// Visits the snapshots whose ids are `first` or more, oldest first, until `visit` returns false.
    pub(super) fn list_snapshots(
        &self,
        first: u64,
        mut visit: impl FnMut(u64, &[u8], Node) -> Result<bool>,
    ) -> Result<()> {
        let recent = self.recent(true)?;
        let catalog = Catalog(&recent.catalog);
        for id in catalog.snapshots(self.dataset, first.checked_sub(1).map(ObjectId)) {
            let id = id?;
            let snapshot = catalog.snapshot(id)?;
            if snapshot.is_hidden {
                continue;
            }
            let root = self.snapshots.lock().root_of(id)?;
            if !visit(id.0, snapshot.name.as_bytes(), root)? {
                break;
            }
        }
        Ok(())
    }
}
