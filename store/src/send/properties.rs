//! Putting properties into a stream, and taking them from one.

use super::options::ReceiveOptions;
use crate::dataset::catalog::{Catalog, names};
use crate::dataset::property::{DEFAULT, Native, value_of};
use crate::dataset::received::{self, Treatment};
use crate::dataset::{local, settings, users};
use crate::format::catalog::Kind;
use crate::format::ids::ObjectId;
use crate::format::pointer::Copies;
use crate::format::stream::SentProperty;
use crate::txn::Txn;
use crate::{Property, Result, Setting};

/// Which properties a stream carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Carriage {
    None,
    /// The values that each dataset and snapshot has of its own, local or received.
    InForce,
    /// The received values, where a dataset is a replica.
    Received,
}

impl Carriage {
    /// The properties to send of a dataset or snapshot.
    pub(super) fn of(self, catalog: Catalog<'_>, object: ObjectId) -> Result<Vec<SentProperty>> {
        if self == Self::None {
            return Ok(Vec::new());
        }
        let dataset = users::dataset_of(catalog, object)?;
        let sent =
            |name: &str, value| SentProperty { name: name.into(), value, is_on_snapshot: dataset != object };
        let mut all = Vec::new();
        if self == Self::Received && received::is_replica(catalog, dataset)? {
            all.extend(
                received::all(catalog, object)?.into_iter().map(|it| sent(it.property.name(), it.value)),
            );
        } else {
            for set in names::<String>(Kind::Property, object).all(catalog.0) {
                let set = set?;
                all.push(sent(&String::from_utf8_lossy(&set.name), set.value));
            }
            for limit in Native::LIMITS.into_iter().filter(|_| dataset == object).map(Property::from) {
                all.extend(
                    settings::own_value(catalog, object, &limit)?.map(|value| sent(limit.name(), value)),
                );
            }
        }
        all.retain(|property| setting_of(property).is_some());
        Ok(all)
    }
}

/// A property as a setting, if it is one that may travel. What concerns keys never does, and nor does
/// `sharenbd`, with which a sender could have the receiver expose a disk.
fn setting_of(property: &SentProperty) -> Option<Setting> {
    let setting = Setting::new(property.name.parse().ok()?, &property.value).ok()?;
    // A replica takes its place from its own pool, unless the sender's was chosen.
    let is_default_site = setting.native() == Some(Native::Mountpoint) && setting.value == DEFAULT;
    let is_share = setting.native() == Some(Native::ShareNbd);
    (!setting.is_about_keys() && !is_default_site && !is_share).then_some(setting)
}

fn settings_of(properties: &[SentProperty], is_on_snapshot: bool) -> Vec<Setting> {
    properties.iter().filter(|it| it.is_on_snapshot == is_on_snapshot).filter_map(setting_of).collect()
}

/// The `copies` among a dataset's properties.
pub(super) fn copies_among(properties: &[SentProperty]) -> Option<Copies> {
    value_of(&settings_of(properties, false), Native::Copies).and_then(Copies::parse)
}

impl ReceiveOptions {
    /// `inherits` is true for a descendant, which takes from the target what is set on that.
    fn treatment(&self, property: &Property, inherits: bool) -> Treatment {
        match self.settings.iter().any(|own| own.property == *property) {
            true if inherits && !property.is_limit() => Treatment::Inherit,
            false if !self.excluded.contains(property) => Treatment::Take,
            _ => Treatment::Exclude,
        }
    }

    /// Sets on the target what the caller has asked for.
    pub(super) fn set_own(&self, txn: &mut Txn, target: ObjectId) -> Result<()> {
        let mut own = self.settings.iter().filter(|setting| setting.native() != Some(Native::Encryption));
        own.try_for_each(|setting| local::set(txn, target, setting))
    }

    /// Makes `sent` the received properties of a dataset.
    pub(super) fn apply_to_dataset(
        &self,
        txn: &mut Txn,
        id: ObjectId,
        sent: &[SentProperty],
        is_top: bool,
    ) -> Result<()> {
        received::replace(txn, id, &settings_of(sent, false), |property| self.treatment(property, !is_top))?;
        received::mark_replica(txn, id)
    }

    /// Applies those of `sent` that can make room for a stream's data: quotas, and the clearing of reservations.
    pub(super) fn apply_limits(&self, txn: &mut Txn, id: ObjectId, sent: &[SentProperty]) -> Result<()> {
        let sent = settings_of(sent, false);
        received::replace(txn, id, &sent, |property| {
            let is_quota = [Native::Quota, Native::RefQuota].map(Property::from).contains(property);
            let is_cleared = property.is_limit() && sent.iter().all(|it| it.property != *property);
            if is_quota || is_cleared { self.treatment(property, false) } else { Treatment::Postpone }
        })
    }

    pub(super) fn apply_to_snapshot(&self, txn: &mut Txn, id: ObjectId, sent: &[SentProperty]) -> Result<()> {
        received::replace(txn, id, &settings_of(sent, true), |property| self.treatment(property, false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_cannot_bring_a_share() {
        let sent = [("sharenbd", "127.0.0.1:10809"), ("SHARENBD", "/run/disk.sock"), ("readonly", "on")].map(
            |(name, value)| SentProperty { name: name.into(), value: value.into(), is_on_snapshot: false },
        );
        assert_eq!(settings_of(&sent, false), ["readonly=on".parse().unwrap()]);
    }
}
