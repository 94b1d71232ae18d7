//! Keeping mounts up to date on a host that reads a pool which another host writes.

use std::sync::Arc;

use super::Engine;
use super::head::Head;
use crate::dataset::catalog::Catalog;
use crate::{Error, Result};

impl Engine {
    /// Takes up the commits that the bucket has been given. Unless it is to look `at_once`, it asks only now and then.
    pub(crate) fn follow(&self, at_once: bool) {
        let Some(bucket) = self.store.vdev.bucket() else { return };
        bucket.rest();
        if !bucket.is_follower() {
            return;
        }
        let mut followed = self.followed.lock();
        let outcome = bucket.poll(at_once).and_then(|serial| {
            let heads: Vec<_> =
                self.heads.lock().values().filter(|head| !head.is_snapshot).cloned().collect();
            let mut due = heads.iter().filter(|head| serial != *followed && head.check().is_ok());
            due.try_for_each(|head| self.catch_up(head)).map(|()| *followed = serial)
        });
        if let Err(error) = outcome {
            log::debug!("the mounts stay as they are for the moment: {error}");
        }
    }

    fn catch_up(&self, head: &Arc<Head>) -> Result<()> {
        let view = self.store.view()?;
        let record = Catalog(&self.store.pool_tree(view.root.catalog.clone())).try_dataset(head.id)?;
        let Some(record) = record else {
            head.fail(&"the host that writes the pool has destroyed it");
            return Ok(());
        };
        if record.version.root == head.state()?.base {
            return Ok(());
        }
        let gates = (head.requests.write(), head.gate.write());
        let reloaded = self.reload(head, None);
        drop(gates);
        match reloaded {
            Err(error @ Error::Busy { .. }) => head.fail(&error),
            reloaded => reloaded?,
        }
        head.tell_kernel_soon();
        Ok(())
    }
}
