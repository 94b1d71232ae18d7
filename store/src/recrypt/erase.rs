//! Getting rid of what the shadows hold: the old contents, or those of an abandoned job.
//!
//! Old bytes may also lie in space that was freed long before, so all free space is zeroed.

use super::members::{self, Member};
use crate::dataset::catalog::Catalog;
use crate::dataset::{destroy, rebuild, reclaim, snapshots};
use crate::format::catalog::Kind;
use crate::format::ids::{Address, ObjectId};
use crate::format::recrypt::{Rebuild, Recrypt, Stage};
use crate::txn::Txn;
use crate::{Condition, Error, Result};

/// The outcome of one step of erasing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Erased {
    /// More is left to erase after this transaction is committed.
    Partly,
    /// Nothing was erased, since a reader may still reach the old blocks.
    Blocked,
    /// The job is finished once this transaction is committed.
    Wholly,
}

/// Ends the converting. What has been built is then for [`erase`] to remove.
pub(crate) fn abandon(txn: &mut Txn, top: ObjectId) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let (job, name) = (rebuild::job(catalog, top)?, catalog.name_of(top)?);
    match job {
        Some(job) if job.stage == Stage::Converting => txn
            .catalog
            .put(Kind::Recrypt.of(top), &Recrypt { options: None, stage: Stage::Discarding, ..job }),
        Some(Recrypt { options: None, .. }) => Ok(()),
        Some(_) => Err(Error::refused(&name, Condition::RecryptAwaitsErasure.with(&[&name]))),
        None => {
            rebuild::check_idle(catalog, top).and(Err(Error::refused(name, "it has no unfinished recrypt")))
        }
    }
}

/// Destroys the shadows and hidden snapshots of a job that is past converting, and
/// removes its progress records.
pub(crate) fn discard(txn: &mut Txn, top: ObjectId) -> Result<()> {
    let is_marked = |member: &Member| member.mark.as_ref().is_some_and(|mark| mark.top == top);
    let marked: Vec<_> =
        members::subtree(Catalog(&txn.catalog), top)?.into_iter().filter(is_marked).collect();
    for Member { id, .. } in &marked {
        let catalog = Catalog(&txn.catalog);
        let hidden = catalog
            .snapshots(*id, None)
            .filter_map(|id| id.and_then(|id| Ok(catalog.snapshot(id)?.is_hidden.then_some(id))).transpose());
        for snapshot in hidden.collect::<Result<Vec<_>>>()? {
            reclaim::drain(txn)?;
            snapshots::remove(txn, snapshot)?;
        }
    }
    // Shadows can be clones of each other, so they go in one commit.
    for Member { id, mark, .. } in marked {
        if let Some(Rebuild { shadow: Some(shadow), .. }) = mark {
            destroy::detach(txn, shadow)?;
        }
        txn.catalog.remove(Kind::Rebuild.of(id))?;
    }
    Ok(())
}

/// Does one commit's worth, in a transaction that has no deferred clean-up and has changed nothing yet.
///
/// The job's record keeps only the region that is being zeroed, and `zeroed` keeps the place within it between calls.
pub(crate) fn erase(txn: &mut Txn, top: ObjectId, zeroed: &mut Option<Address>) -> Result<Erased> {
    let job = rebuild::job(Catalog(&txn.catalog), top)?;
    let Some(job) = job.filter(|job| job.stage != Stage::Converting) else { return Ok(Erased::Wholly) };
    let next = match job.stage {
        Stage::Converting | Stage::Discarding => {
            discard(txn, top)?;
            // An abandoned job has left nothing worth erasing, unless it was decrypting.
            (job.options.is_some() || job.goal.encryption.is_none()).then_some(Stage::Releasing)
        }
        Stage::Releasing => {
            txn.retire_fallback()?;
            if txn.blocks.allocator().pending_bytes() > 0 || txn.root.sharing.backlog > 0 {
                return Ok(Erased::Blocked);
            }
            // From here on an old block is free, or has been overwritten by its next user.
            Some(Stage::Zeroing { region: 0 })
        }
        Stage::Zeroing { region } => {
            let mut allocator = txn.blocks.allocator();
            let from = zeroed.or(allocator.start_of(region));
            *zeroed = from.map_or(Ok(None), |from| allocator.zero_free(from, &mut txn.slice()))?;
            zeroed.map(|next| Stage::Zeroing { region: allocator.region_of(next) })
        }
    };
    match next {
        Some(stage) => {
            txn.catalog.put(Kind::Recrypt.of(top), &Recrypt { stage, ..job }).map(|()| Erased::Partly)
        }
        None => txn.catalog.remove(Kind::Recrypt.of(top)).map(|_| Erased::Wholly),
    }
}
