//! How much of what a dataset or snapshot references was written after an earlier snapshot. It needs no key.

use crate::dataset::catalog::Catalog;
use crate::dataset::snapshots;
use crate::format::catalog::{Dataset, DeadList, Snapshot, Version};
use crate::format::ids::{ObjectId, Txg};
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::tree::{Flow, NodeReader, Place, Visitor, walk};
use crate::{Error, Name, Result};

/// The files of a dataset or snapshot, and their place in its history.
pub(super) struct State<'a> {
    pub version: &'a Version,
    dataset: ObjectId,
    /// `None` for the dataset itself.
    snapshot: Option<ObjectId>,
    previous: Option<ObjectId>,
    dead: &'a DeadList,
}

impl<'a> State<'a> {
    pub(super) fn of_dataset(id: ObjectId, dataset: &'a Dataset) -> Self {
        let Dataset { version, previous, dead, .. } = dataset;
        Self { version, dataset: id, snapshot: None, previous: *previous, dead }
    }

    pub(super) fn of_snapshot(id: ObjectId, snapshot: &'a Snapshot) -> Self {
        let Snapshot { version, dataset, previous, dead, .. } = snapshot;
        Self { version, dataset: *dataset, snapshot: Some(id), previous: *previous, dead }
    }

    /// The bytes that it references, less those that it has kept of the snapshot before it.
    pub(super) fn written(&self, catalog: Catalog<'_>) -> Result<u64> {
        let previous = self.previous.map(|id| catalog.snapshot(id)).transpose()?;
        let kept = previous.map(|snapshot| snapshot.version.referenced - self.dead.total).unwrap_or_default();
        Ok((self.version.referenced - kept).allocated)
    }

    /// The bytes that it references and `base` did not. `None` unless that snapshot or bookmark is in its past.
    pub(super) fn written_since(&self, catalog: Catalog<'_>, base: &Name) -> Result<Option<u64>> {
        let txg = match snapshots::mark_of(catalog, base) {
            Err(Error::NoSuchDataset { .. }) => return Ok(None),
            mark => mark?.txg,
        };
        let until = self.snapshot.map_or(Txg(u64::MAX), ObjectId::txg);
        if !snapshots::is_in_history(catalog, catalog.find(base.dataset())?, txg, self.dataset, until)? {
            return Ok(None);
        } else if txg == Txg::of(self.previous) {
            return self.written(catalog).map(Some);
        }
        // A bookmark has no dead list, so the nodes that have changed are read instead.
        let mut newer = Newer { than: txg, bytes: 0 };
        walk(&NodeReader::new(catalog.0.vdev().clone(), None), &self.version.root, &mut newer)?;
        Ok(Some(newer.bytes))
    }
}

/// Adds up the references in a tree that were born after a txg.
struct Newer {
    than: Txg,
    bytes: u64,
}

impl Newer {
    fn count(&mut self, pointer: &Pointer) {
        if pointer.birth() > self.than {
            self.bytes = self.bytes.saturating_add(pointer.usage().allocated);
        }
    }
}

impl Visitor for Newer {
    fn enter(&mut self, pointer: &Pointer, _: &Place) -> Result<Flow> {
        self.count(pointer);
        Ok(if pointer.birth() > self.than { Flow::Descend } else { Flow::Skip })
    }

    fn record(&mut self, _: Key, pointer: &Pointer) -> Result<()> {
        self.count(pointer);
        Ok(())
    }

    fn leave(&mut self, _: &Pointer, _: &[u8]) -> Result<()> {
        Ok(())
    }
}
