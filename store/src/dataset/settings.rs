//! The values that datasets and snapshots have of their own, whether those are local or received.

use super::catalog::{Catalog, names};
use super::property::{AUTO, Access, Native, Property, Setting, Which};
use super::{accounting, refreservation};
use crate::format::catalog::Kind;
use crate::format::feature::{COPIES, MOUNT_PROPERTIES};
use crate::format::ids::ObjectId;
use crate::format::pointer::Copies;
use crate::txn::Txn;
use crate::{Condition, Result, format_size};

pub(crate) fn check_distinct(settings: &[Setting]) -> Result<()> {
    let repeated = |(at, setting): &(usize, &Setting)| {
        settings[..*at].iter().any(|earlier| earlier.property == setting.property)
    };
    settings
        .iter()
        .enumerate()
        .find(repeated)
        .map_or(Ok(()), |(_, setting)| Err(setting.property.invalid("is given more than once")))
}

/// Stores a property's text on a dataset or snapshot.
pub(crate) fn store(txn: &mut Txn, object: ObjectId, setting: &Setting) -> Result<()> {
    if setting.native().is_some_and(|native| native.concerns_mounts() || native == Native::ShareNbd) {
        txn.root.write_features.add(MOUNT_PROPERTIES);
    } else if setting.native() == Some(Native::Copies) && Copies::parse(&setting.value) > Some(Copies::ONE) {
        txn.root.write_features.add(COPIES);
    }
    names(Kind::Property, object)
        .set(&mut txn.catalog, setting.property.name().as_bytes(), &setting.value)
        .map(drop)
}

/// Gives a dataset a value of its own, whatever its source.
pub(crate) fn write(txn: &mut Txn, id: ObjectId, setting: &Setting) -> Result<()> {
    let Some(native) = setting.native() else { return store(txn, id, setting) };
    let catalog = Catalog(&txn.catalog);
    let volume = catalog.dataset(id)?.volume;
    setting.check_applies(volume.is_some())?;
    match native {
        Native::RefReservation if setting.value == AUTO => refreservation::set_auto(txn, id),
        Native::RefReservation => refreservation::set(txn, id, setting.value.parse().ok()),
        Native::VolSize => {
            Err(setting.property.invalid("is that of the snapshot; change it afterwards, with set"))
        }
        Native::VolBlockSize => Err(setting.property.invalid("is fixed when the volume is created")),
        Native::Quota | Native::RefQuota | Native::Reservation => {
            set_limit(txn, id, native, setting.value.parse().ok())
        }
        Native::KeyLocation => match catalog.encryption_root(id, &catalog.dataset(id)?)? {
            Some(root) if root == id => store(txn, id, setting),
            Some(root) => Err(setting
                .property
                .invalid(format!("can be set only on the encryption root, '{}'", catalog.name_of(root)?))),
            None => Err(setting.property.invalid("applies only to an encrypted dataset")),
        },
        _ if setting.names_suite() => Err(setting
            .property
            .invalid("is set at creation; changing it means rewriting the data, with recrypt")),
        _ if setting.is_about_keys() => Err(setting.property.invalid(Condition::SetWithKey.text())),
        _ => store(txn, id, setting),
    }
}

fn set_limit(txn: &mut Txn, id: ObjectId, native: Native, bytes: Option<u64>) -> Result<()> {
    let lineage = Catalog(&txn.catalog).lineage(id)?;
    let mut dataset = lineage[0].1.clone();
    let taken = dataset.used_bytes().max(dataset.reservation.unwrap_or(0));
    let refusal = match native {
        Native::Quota => {
            dataset.quota = bytes;
            bytes
                .filter(|&quota| quota < taken)
                .map(|_| ("less than the space that is used or reserved", taken))
        }
        Native::RefQuota => {
            dataset.refquota = bytes;
            let referenced = dataset.version.referenced.allocated;
            let reserved = dataset.refreservation.map_or(0, |own| own.bytes);
            [
                ("less than the space that is referenced", referenced),
                ("less than the refreservation", reserved),
            ]
            .into_iter()
            .find(|(_, least)| bytes.is_some_and(|quota| quota < *least))
        }
        _ => {
            let (_, free) = accounting::capacity(&txn.store().vdev, &txn.root);
            let free = free.saturating_sub(accounting::reserved_by_others(&lineage));
            let room =
                accounting::quota_allowance(&lineage).map_or(free, |allowance| allowance.bytes.min(free));
            let most = dataset.used_bytes().saturating_add(room);
            dataset.reservation = bytes;
            bytes
                .filter(|&reservation| reservation > most)
                .map(|_| ("more than the space that is available", most))
        }
    };
    match refusal {
        Some((problem, bytes)) => {
            Err(Property::from(native).invalid(format!("is {problem} ({})", format_size(bytes))))
        }
        None => accounting::save(txn, id, &dataset),
    }
}

pub(crate) fn check_inheritable(property: &Property) -> Result<()> {
    if let Which::WrittenSince(_) = property.0 {
        return Err(property.invalid("is read-only"));
    } else if let Which::Native(native) = property.0 {
        match native.definition().access {
            _ if native.is_inherited() => {}
            Access::ReadOnly => return Err(property.invalid("is read-only")),
            Access::Limit(_) => {
                return Err(property.invalid(format!("cannot be inherited; set {property}=none instead")));
            }
            _ => {
                return Err(property.invalid("cannot be inherited"));
            }
        }
    }
    Ok(())
}

/// Removes the value that a dataset or snapshot has of its own.
pub(super) fn clear(txn: &mut Txn, object: ObjectId, property: &Property) -> Result<()> {
    if own_value(Catalog(&txn.catalog), object, property)?.is_none() {
        Ok(())
    } else if property.is_limit() {
        write(txn, object, &Setting::new(property.clone(), "none")?)
    } else {
        names::<String>(Kind::Property, object).remove(&mut txn.catalog, property.name().as_bytes()).map(drop)
    }
}

/// The value, local or received, that a dataset or snapshot has of its own, in its stored form.
pub(crate) fn own_value(
    catalog: Catalog<'_>,
    object: ObjectId,
    property: &Property,
) -> Result<Option<String>> {
    let (Which::Native(native), true) = (&property.0, property.is_limit()) else {
        return catalog.local_property(object, property.name());
    };
    let Some(dataset) = catalog.try_dataset(object)? else { return Ok(None) };
    let bytes = match native {
        Native::Quota => dataset.quota,
        Native::RefQuota => dataset.refquota,
        Native::Reservation => dataset.reservation,
        // What covers a volume depends on the pool's layout.
        _ if refreservation::is_auto(&catalog.0.vdev().groups(), &dataset) => return Ok(Some(AUTO.into())),
        _ => dataset.refreservation.map(|own| own.bytes),
    };
    Ok(bytes.map(|bytes| bytes.to_string()))
}
