//! The layer of properties that streams have brought.
//!
//! A property's value in force is kept where it always is, so nothing that only reads one needs this layer.
//! Beside it lies what the sender last had, and whether that is the value in force.

use super::catalog::{Catalog, names};
use super::property::{Native, Property, Setting};
use super::{accounting, refreservation, settings};
use crate::format::catalog::{Kind, ReceivedProperty, Standing};
use crate::format::feature::RECEIVED_PROPERTIES;
use crate::format::ids::ObjectId;
use crate::tree::Names;
use crate::txn::Txn;
use crate::{Error, Result};

fn layer(object: ObjectId) -> Names<ReceivedProperty> {
    names(Kind::ReceivedProperty, object)
}

pub(crate) fn get(catalog: Catalog<'_>, object: ObjectId, name: &str) -> Result<Option<ReceivedProperty>> {
    layer(object).get(catalog.0, name.as_bytes())
}

pub(crate) fn is_in_force(catalog: Catalog<'_>, object: ObjectId, name: &str) -> Result<bool> {
    Ok(get(catalog, object, name)?.is_some_and(|it| it.standing == Standing::InForce))
}

/// The values that a dataset or snapshot has received, in force or not.
pub(crate) fn all(catalog: Catalog<'_>, object: ObjectId) -> Result<Vec<Setting>> {
    let items = layer(object).all(catalog.0).collect::<Result<Vec<_>>>()?;
    let settings = items.into_iter().filter_map(|item| {
        Setting::new(str::from_utf8(&item.name).ok()?.parse().ok()?, &item.value.value?).ok()
    });
    Ok(settings.collect())
}

/// Whether a receive has made the dataset, or has brought it properties.
pub(crate) fn is_replica(catalog: Catalog<'_>, dataset: ObjectId) -> Result<bool> {
    Ok(catalog.0.get(Kind::Replica.of(dataset))?.is_some())
}

pub(crate) fn mark_replica(txn: &mut Txn, dataset: ObjectId) -> Result<()> {
    if is_replica(Catalog(&txn.catalog), dataset)? {
        return Ok(());
    }
    txn.catalog.put(Kind::Replica.of(dataset), &())
}

fn record(
    txn: &mut Txn,
    object: ObjectId,
    property: &Property,
    value: Option<&str>,
    standing: Standing,
) -> Result<()> {
    let new = ReceivedProperty { value: value.map(Into::into), standing };
    if get(Catalog(&txn.catalog), object, property.name())?.as_ref() != Some(&new) {
        txn.root.write_features.add(RECEIVED_PROPERTIES);
        layer(object).set(&mut txn.catalog, property.name().as_bytes(), &new)?;
    }
    Ok(())
}

fn forget(txn: &mut Txn, object: ObjectId, property: &Property) -> Result<()> {
    layer(object).remove(&mut txn.catalog, property.name().as_bytes()).map(drop)
}

/// Notes that the user has set or cleared a property, so that what is received no longer counts.
pub(crate) fn override_locally(txn: &mut Txn, object: ObjectId, property: &Property) -> Result<()> {
    let Some(old) = get(Catalog(&txn.catalog), object, property.name())? else { return Ok(()) };
    let is_set = settings::own_value(Catalog(&txn.catalog), object, property)?.is_some();
    if old.value.is_none() && !is_set && !property.is_limit() {
        return forget(txn, object, property);
    }
    record(txn, object, property, old.value.as_deref(), Standing::Overridden)
}

/// Puts a received value in force. False if it is a reservation that this pool has no room for.
fn enforce(txn: &mut Txn, object: ObjectId, setting: &Setting) -> Result<bool> {
    let bytes = setting.value.parse().ok();
    let outcome = match setting.native() {
        // A replica that keeps more snapshots than its sender may be over the sender's quota.
        Some(Native::Quota) => accounting::update(txn, object, |dataset| dataset.quota = bytes),
        Some(Native::RefQuota) => accounting::update(txn, object, |dataset| dataset.refquota = bytes),
        Some(Native::Copies) => settings::write(txn, object, setting).and_then(|()| {
            // A volume whose reservation has no room to grow keeps the one that it has.
            unless_refused(refreservation::cover_copies(txn, object)).map(drop)
        }),
        _ => settings::write(txn, object, setting),
    };
    unless_refused(outcome)
}

/// False if a value was refused.
fn unless_refused(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(Error::InvalidProperty { .. }) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

/// Drops a local value, and goes back to the received one if there is one.
pub(crate) fn revert(txn: &mut Txn, object: ObjectId, property: &Property) -> Result<()> {
    if !property.is_limit() {
        settings::check_inheritable(property)?;
    }
    let value = get(Catalog(&txn.catalog), object, property.name())?.and_then(|it| it.value);
    let Some(value) = value else {
        settings::clear(txn, object, property)?;
        return forget(txn, object, property);
    };
    if !enforce(txn, object, &Setting::new(property.clone(), &value)?)? {
        return Err(
            property.invalid("was received with a value that is more than the space that is available")
        );
    }
    record(txn, object, property, Some(&value), Standing::InForce)
}

/// What a receive does with one of the sender's properties.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Treatment {
    /// It takes effect, unless a local value wins.
    Take,
    /// It is remembered, and the value in force stays.
    Exclude,
    /// It is remembered, and the property is inherited unless it is set locally.
    Inherit,
    /// It is left for later.
    Postpone,
}

/// Brings the layer of a dataset or snapshot in line with `sent`, which is all that is set at the sender.
pub(crate) fn replace(
    txn: &mut Txn,
    object: ObjectId,
    sent: &[Setting],
    treatment: impl Fn(&Property) -> Treatment,
) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let dataset = catalog.try_dataset(object)?;
    // The first release stored what it received as local values. Those that the sender still has are taken over.
    let adopts = !is_replica(catalog, super::users::dataset_of(catalog, object)?)?;
    for Setting { property, .. } in all(catalog, object)? {
        let is_due = matches!(treatment(&property), Treatment::Take | Treatment::Inherit);
        if is_due && sent.iter().all(|setting| setting.property != property) {
            withdraw(txn, object, &property)?;
        }
    }
    let applies = |setting: &&Setting| match &dataset {
        Some(dataset) => setting.check_applies(dataset.volume.is_some()).is_ok(),
        None => setting.native().is_none(),
    };
    sent.iter().filter(applies).try_for_each(|it| take(txn, object, it, treatment(&it.property), adopts))
}

/// Follows a sender that has cleared a property.
fn withdraw(txn: &mut Txn, object: ObjectId, property: &Property) -> Result<()> {
    match get(Catalog(&txn.catalog), object, property.name())?.map(|old| old.standing) {
        Some(Standing::Overridden) => record(txn, object, property, None, Standing::Overridden),
        Some(Standing::InForce) => {
            settings::clear(txn, object, property).and_then(|()| forget(txn, object, property))
        }
        _ => forget(txn, object, property),
    }
}

fn take(txn: &mut Txn, object: ObjectId, sent: &Setting, treatment: Treatment, adopts: bool) -> Result<()> {
    let (catalog, property) = (Catalog(&txn.catalog), &sent.property);
    let old = get(catalog, object, property.name())?;
    let own = settings::own_value(catalog, object, property)?;
    let is_same = own.as_ref() == Some(&sent.value);
    let before = match old {
        Some(old) => old.standing,
        None if own.is_none() || (adopts && is_same && treatment == Treatment::Take) => Standing::Dormant,
        None => Standing::Overridden,
    };
    let standing = match (treatment, before) {
        (Treatment::Postpone, _) | (Treatment::Exclude, Standing::InForce) => return Ok(()),
        (_, Standing::Overridden) => Standing::Overridden,
        (Treatment::Inherit, _) => settings::clear(txn, object, property).map(|()| Standing::Dormant)?,
        (Treatment::Exclude, _) => Standing::Dormant,
        (Treatment::Take, _) if is_same || enforce(txn, object, sent)? => Standing::InForce,
        // A reservation that does not fit is no reason to lose a backup. The next receive tries it again.
        (Treatment::Take, _) => settings::clear(txn, object, property).map(|()| Standing::Dormant)?,
    };
    record(txn, object, property, Some(&sent.value), standing)
}
