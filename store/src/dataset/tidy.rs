//! Starting a transaction on a pool that earlier writers have left nothing undone in.

use std::sync::Arc;

use super::catalog::Catalog;
use super::{keyring, log, partial, reclaim};
use crate::Result;
use crate::space::Priority;
use crate::txn::{Freed, Store, Txn};

/// Takes the write lock, and first finishes the freeing and erasing that an earlier writer left.
pub(crate) fn begin(store: &Arc<Store>, priority: Priority, freed: Freed) -> Result<Txn> {
    loop {
        let mut txn = Txn::begin(store.lock()?, priority, freed)?;
        if is_tidy(&txn)? {
            return Ok(txn);
        }
        txn.set_priority(Priority::Destroy);
        keyring::erase(&mut txn)?;
        if let Some(abandoned) = partial::abandoned(&txn)? {
            partial::discard(&mut txn, &abandoned)?;
        }
        if let Some(id) = log::abandoned(store, Catalog(&txn.catalog))? {
            log::discard(&mut txn, id)?;
        }
        reclaim::work(&mut txn)?;
        txn.commit()?;
    }
}

/// Whether nothing is left to free or to erase.
pub(crate) fn is_tidy(txn: &Txn) -> Result<bool> {
    let catalog = Catalog(&txn.catalog);
    Ok(!reclaim::has_jobs(catalog)?
        && !keyring::has_erasures(catalog)?
        && partial::abandoned(txn)?.is_none()
        && log::abandoned(txn.store(), catalog)?.is_none())
}
