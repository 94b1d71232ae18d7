//! The progress records that a `recrypt` keeps on its datasets, and the commands that those rule out.

use super::catalog::Catalog;
use crate::format::catalog::Kind;
use crate::format::ids::ObjectId;
use crate::format::recrypt::{Rebuild, Recrypt, Stage};
use crate::{Condition, Error, Result};

pub(crate) fn job(catalog: Catalog<'_>, top: ObjectId) -> Result<Option<Recrypt>> {
    catalog.0.get_as(Kind::Recrypt.of(top))
}

pub(crate) fn of(catalog: Catalog<'_>, dataset: ObjectId) -> Result<Option<Rebuild>> {
    catalog.0.get_as(Kind::Rebuild.of(dataset))
}

/// The `recrypt` property.
pub(crate) fn status(catalog: Catalog<'_>, dataset: ObjectId) -> Result<Option<&'static str>> {
    let top = of(catalog, dataset)?.map_or(dataset, |rebuild| rebuild.top);
    Ok(job(catalog, top)?.map(|job| if job.stage == Stage::Converting { "converting" } else { "erasing" }))
}

/// Refuses to change the history or the place of a dataset that a `recrypt` is following.
pub(crate) fn check_idle(catalog: Catalog<'_>, dataset: ObjectId) -> Result<()> {
    let Some(Rebuild { top, .. }) = of(catalog, dataset)? else { return Ok(()) };
    let (name, top) = (catalog.name_of(dataset)?, catalog.name_of(top)?);
    Err(Error::Busy { reason: Condition::BeingRecrypted.with(&[&name, &top]) })
}
