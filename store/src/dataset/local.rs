//! Setting properties locally, and clearing them so that they are inherited. Either wins over what is received.

use super::catalog::Catalog;
use super::property::{Native, Property, Setting};
use super::{received, refreservation, settings};
use crate::Result;
use crate::format::ids::ObjectId;
use crate::txn::Txn;

pub(crate) fn set(txn: &mut Txn, id: ObjectId, setting: &Setting) -> Result<()> {
    settings::write(txn, id, setting)?;
    conclude(txn, id, &setting.property)
}

/// Follows a local change to a property.
fn conclude(txn: &mut Txn, object: ObjectId, property: &Property) -> Result<()> {
    if *property == Native::Copies.into() && Catalog(&txn.catalog).try_dataset(object)?.is_some() {
        refreservation::cover_copies(txn, object)?;
    }
    received::override_locally(txn, object, property)
}

pub(crate) fn set_on_snapshot(txn: &mut Txn, id: ObjectId, setting: &Setting) -> Result<()> {
    match setting.native() {
        Some(_) => Err(setting.property.invalid("cannot be set on a snapshot; only user properties can")),
        None => set(txn, id, setting),
    }
}

/// Takes away the value that a dataset or snapshot has of its own.
pub(crate) fn inherit(txn: &mut Txn, object: ObjectId, property: &Property) -> Result<()> {
    settings::check_inheritable(property)?;
    settings::clear(txn, object, property)?;
    conclude(txn, object, property)
}
