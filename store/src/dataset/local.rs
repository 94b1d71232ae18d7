//! Setting properties locally, and clearing them so that they are inherited. Either wins over what is received.

use super::property::{Property, Setting};
use super::{received, settings};
use crate::Result;
use crate::format::ids::ObjectId;
use crate::txn::Txn;

pub(crate) fn set(txn: &mut Txn, id: ObjectId, setting: &Setting) -> Result<()> {
    settings::write(txn, id, setting)?;
    received::override_locally(txn, id, &setting.property)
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
    received::override_locally(txn, object, property)
}
