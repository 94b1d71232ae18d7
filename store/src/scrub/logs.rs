//! Verifying the intent logs, which needs no key.

use super::scan::{Found, Verifier};
use crate::Result;
use crate::dataset::catalog::Catalog;
use crate::dataset::log;
use crate::format::ids::ObjectId;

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
