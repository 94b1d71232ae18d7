//! Deferred clean-up: the freeing and erasing that a commit leaves to later ones.

use super::catalog::Catalog;
use super::{deferred, keyring, log, partial, reclaim};
use crate::Result;
use crate::space::Priority;
use crate::txn::Txn;

/// Does one commit's worth, in a transaction that has changed nothing yet.
pub(crate) fn step(mut txn: Txn) -> Result<()> {
    txn.set_priority(Priority::Destroy);
    keyring::erase(&mut txn)?;
    if let Some(abandoned) = partial::abandoned(&txn)? {
        partial::discard(&mut txn, &abandoned)?;
    }
    while let Some(id) = log::abandoned(txn.store(), Catalog(&txn.catalog))? {
        log::discard(&mut txn, id)?;
    }
    if !reclaim::has_jobs(Catalog(&txn.catalog))?
        && let Some(id) = deferred::due(&txn)?
    {
        deferred::carry_out(&mut txn, id)?;
    }
    reclaim::work(&mut txn)?;
    txn.commit()
}

/// Whether nothing is left to free or to erase.
pub(crate) fn is_done(txn: &Txn) -> Result<bool> {
    let catalog = Catalog(&txn.catalog);
    Ok(!reclaim::has_jobs(catalog)?
        && !keyring::has_erasures(catalog)?
        && partial::abandoned(txn)?.is_none()
        && deferred::due(txn)?.is_none()
        && log::abandoned(txn.store(), catalog)?.is_none())
}
