//! Which of a dataset's snapshots were taken before it came to lie beneath one of its present ancestors.
//!
//! A replica of that ancestor lacks such snapshots, whatever they are called, so `send` does not start from them.

use super::catalog::Catalog;
use crate::Result;
use crate::format::catalog::Kind;
use crate::format::ids::{ObjectId, Txg};
use crate::format::node::Key;
use crate::tree::Tree;

fn key(dataset: ObjectId, ancestor: ObjectId) -> Key {
    Kind::Arrival.of(dataset).at(ancestor.0)
}

/// The txg up to which the snapshots of `dataset` were taken outside `ancestor`.
pub(crate) fn arrival(catalog: Catalog<'_>, dataset: ObjectId, ancestor: ObjectId) -> Result<Txg> {
    Ok(catalog.0.get_as(key(dataset, ancestor))?.unwrap_or_default())
}

/// Notes that `moved`, a dataset and its descendants, have gone from beneath one parent to beneath another.
pub(crate) fn note_move(
    catalog: &mut Tree,
    moved: &[ObjectId],
    parents: [ObjectId; 2],
    now: Txg,
) -> Result<()> {
    let [old, new] = parents.map(|parent| Catalog(catalog).ancestry(parent));
    let (old, new) = (old?, new?);
    for &dataset in moved {
        for &left in old.iter().filter(|id| !new.contains(id)) {
            catalog.remove(key(dataset, left))?;
        }
        for &joined in new.iter().filter(|id| !old.contains(id)) {
            catalog.put(key(dataset, joined), &now)?;
        }
    }
    Ok(())
}

/// Notes that `clone` has taken over the snapshots of `source` up to `pivot`.
pub(crate) fn note_promotion(
    catalog: &mut Tree,
    clone: ObjectId,
    source: ObjectId,
    pivot: ObjectId,
) -> Result<()> {
    let above_source = Catalog(catalog).ancestry(source)?;
    for ancestor in Catalog(catalog).ancestry(clone)?.into_iter().skip(1) {
        let until = match above_source.contains(&ancestor) {
            true => arrival(Catalog(catalog), source, ancestor)?.min(pivot.txg()),
            false => pivot.txg(),
        };
        if until > arrival(Catalog(catalog), clone, ancestor)? {
            catalog.put(key(clone, ancestor), &until)?;
        }
    }
    Ok(())
}
