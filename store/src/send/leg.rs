//! The part of a stream that holds one dataset's snapshots.

use std::collections::BTreeSet;

use crate::dataset::catalog::Catalog;
use crate::dataset::snapshots;
use crate::format::ids::ObjectId;
use crate::format::stream::Base;
use crate::{Error, Name, Result};

/// The snapshots that are sent of one dataset.
pub(super) struct Leg {
    pub dataset: ObjectId,
    pub path: String,
    /// What its first snapshot is an increment from, and the name of that if it still has one.
    pub base: Option<(Base, Option<Name>)>,
    pub spare: Option<Spare>,
    pub earlier: Earlier,
    pub last: ObjectId,
}

/// Which of the snapshots between a leg's base and its last one are sent.
pub(super) enum Earlier {
    All,
    Only(BTreeSet<ObjectId>),
}

/// A leg's base, sent ahead of it in case the receiver does not have that.
#[derive(Clone, Copy)]
pub(super) struct Spare {
    pub snapshot: ObjectId,
    /// A later snapshot that the receiver has. The records that the two have in common are not sent.
    pub lender: Option<ObjectId>,
}

/// `from` as the base of an increment to the snapshot `id`.
pub(super) fn base_of(catalog: Catalog<'_>, from: &Name, id: ObjectId) -> Result<(Base, Option<Name>)> {
    let (mark, owner) = (snapshots::mark_of(catalog, from)?, catalog.find(from.dataset())?);
    let dataset = catalog.snapshot(id)?.dataset;
    if mark.txg == id.txg() || !snapshots::is_in_history(catalog, owner, mark.txg, dataset, id.txg())? {
        let reason = format!("'{from}' is not an earlier snapshot of the same dataset or of its origin");
        return Err(Error::refused(catalog.snapshot_name(id)?, reason));
    }
    Ok((Base { guid: mark.guid, txg: mark.txg, is_origin: owner != dataset }, Some(from.clone())))
}

/// The snapshot that is `base`, unless it has been destroyed.
pub(super) fn snapshot_of(catalog: Catalog<'_>, base: Base) -> Result<Option<ObjectId>> {
    let id = ObjectId(base.txg.0);
    Ok(catalog.try_snapshot(id)?.filter(|snapshot| snapshot.guid == base.guid).map(|_| id))
}

impl Leg {
    /// The leg of the dataset that was named to `send`.
    pub(super) fn of_top(
        catalog: Catalog<'_>,
        base: Option<(Base, Option<Name>)>,
        last: ObjectId,
        has_intermediates: bool,
    ) -> Result<Self> {
        let earlier = if has_intermediates { Earlier::All } else { Earlier::Only(BTreeSet::new()) };
        Ok(Self {
            dataset: catalog.snapshot(last)?.dataset,
            path: String::new(),
            base,
            spare: None,
            earlier,
            last,
        })
    }

    /// The snapshots that it sends after its spare, oldest first.
    pub(super) fn snapshots<'a>(
        &'a self,
        catalog: Catalog<'a>,
    ) -> impl Iterator<Item = Result<ObjectId>> + 'a {
        let earlier: Box<dyn Iterator<Item = Result<ObjectId>>> = match &self.earlier {
            Earlier::All => {
                let after = self.base.as_ref().map(|(base, _)| ObjectId(base.txg.0));
                Box::new(listed_snapshots(catalog, self.dataset, after))
            }
            Earlier::Only(chosen) => Box::new(chosen.iter().copied().map(Ok)),
        };
        earlier.take_while(|id| !id.as_ref().is_ok_and(|id| *id >= self.last)).chain([Ok(self.last)])
    }
}

/// A dataset's snapshots after an optional one, without the hidden ones.
pub(super) fn listed_snapshots(
    catalog: Catalog<'_>,
    dataset: ObjectId,
    after: Option<ObjectId>,
) -> impl Iterator<Item = Result<ObjectId>> {
    let unless_hidden = move |id| Ok((!catalog.snapshot(id)?.is_hidden).then_some(id));
    catalog.snapshots(dataset, after).filter_map(move |id| id.and_then(unless_hidden).transpose())
}
