//! Verifying the intent logs, which needs no key.

use super::scan::{Found, Verifier};
use crate::Result;
use crate::dataset::catalog::Catalog;
use crate::dataset::log;
use crate::engine::Engine;
use crate::format::ids::ObjectId;
use crate::txn::Txn;

/// Gives every current member the good copy of each frame. A member that has failed just before a crash
/// lacks frames without being marked as stale, so this must come before any copy is trusted alone.
pub(crate) fn heal_logs(engine: &Engine, txn: &Txn) -> Result<()> {
    let verifier = Verifier { vdev: engine.store.vdev.clone(), may_repair: true };
    engine.with_logs_idle(|| verify(Catalog(&txn.catalog), &verifier, &mut Found::default()))?;
    engine.store.vdev.flush()
}

/// Verifies every copy of every frame, and rewrites the bad copies of frames that have a good one.
/// Returns the datasets whose logs are damaged beyond repair.
///
/// The caller must hold the write lock, and no mount should append to a log meanwhile.
pub(super) fn verify(catalog: Catalog<'_>, verifier: &Verifier, found: &mut Found) -> Result<Vec<ObjectId>> {
    let mut damaged = Vec::new();
    // A log that a lost node of the catalog hides is reported with that node.
    for (id, _) in log::all(catalog).flatten() {
        let Ok(Some(mut cursor)) = log::cursor(catalog, id) else { continue };
        let verified = cursor.verify(verifier.may_repair, &mut |bytes, repair| {
            found.scanned_bytes += bytes;
            found.add_repair(repair);
        });
        match verified {
            Ok(true) => {}
            Err(error) if !error.is_damage() => return Err(error),
            Ok(false) | Err(_) => damaged.push(id),
        }
    }
    Ok(damaged)
}
