//! What `statfs` shows.

use super::Vfs;
use crate::Result;
use crate::dataset::catalog::Catalog;
use crate::dataset::{accounting, inherited};
use crate::engine::Cut;

/// With more than this in memory, a dataset is committed first, since only then is its size known.
const COMMIT_FIRST_BYTES: u64 = 1 << 20;

pub(crate) struct Usage {
    pub used_bytes: u64,
    /// The bytes that are sure to fit besides.
    pub available_bytes: u64,
    pub files: u64,
}

impl Vfs {
    pub(crate) fn usage(&self) -> Result<Usage> {
        let (engine, head) = (&self.handle.engine, &self.handle.head);
        if head.is_writable()
            && (head.has_orphans()? || self.handle.uncommitted_bytes()? >= COMMIT_FIRST_BYTES)
        {
            // If there is no room for this, that is what the figures will say.
            let _ = engine
                .remove_orphans(head)
                .and_then(|()| engine.commit(std::slice::from_ref(head), Cut::Any));
        }
        let (files, due_bytes) = (self.handle.count_files()?, self.handle.uncommitted_bytes()?);
        let view = engine.store.view()?;
        let tree = engine.store.pool_tree(view.root.catalog.clone());
        let catalog = Catalog(&tree);
        if let Some(snapshot) = catalog.try_snapshot(head.id)? {
            return Ok(Usage {
                used_bytes: snapshot.version.referenced.allocated,
                available_bytes: 0,
                files,
            });
        }
        let lineage = catalog.lineage(head.id)?;
        let available =
            accounting::Free::of(&engine.store, &view.root)?
                .available(catalog, &lineage, |id| engine.head(id).is_some())?;
        let copies = inherited::copies(catalog, &lineage)?;
        Ok(Usage {
            used_bytes: lineage[0].1.version.referenced.allocated.saturating_add(due_bytes),
            available_bytes: available.saturating_sub(copies.each(due_bytes)),
            files,
        })
    }
}
