//! Which snapshots a stream holds, in what order, and on which bases.

use std::collections::HashMap;
use std::str::FromStr;

use crate::dataset::catalog::{Catalog, names};
use crate::dataset::property::{AUTO, Native};
use crate::dataset::{keyring, refreservation, snapshots};
use crate::format::Malformed;
use crate::format::catalog::{Kind, Snapshot, Version};
use crate::format::ids::{ObjectId, Txg};
use crate::format::stream::{Base, Begin, Position, Sealing, SentProperty};
use crate::{DatasetName, Error, Name, Result, Setting, SnapshotName};

/// What is sent along with a snapshot.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SendOptions {
    /// An earlier snapshot or bookmark that the receiver has. Only what has changed since is sent.
    pub from: Option<Name>,
    /// Send the snapshots between `from` and this one too.
    pub intermediates: bool,
    /// Send descendants and properties too, and without `from` all earlier snapshots.
    pub replicate: bool,
    /// Send the properties that are set on the dataset and the snapshot.
    pub properties: bool,
}

/// Where an interrupted receive stopped, parsed from `receive_resume_token`.
#[derive(Clone, Debug)]
pub struct ResumeToken {
    snapshot: SnapshotName,
    position: Position,
}

impl ResumeToken {
    /// The snapshot that was being sent, by the name that it had then.
    pub fn snapshot(&self) -> &SnapshotName {
        &self.snapshot
    }
}

impl FromStr for ResumeToken {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let token = Position::from_token(text.trim())
            .and_then(|position| Some(Self { snapshot: position.source.parse().ok()?, position }));
        token.ok_or_else(|| {
            Error::refused(text, "the resume token is corrupt; get it again from receive_resume_token")
        })
    }
}

/// One snapshot of a stream.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfer {
    /// Its name.
    pub snapshot: SnapshotName,
    /// What it is an increment from, if it is one and that still exists.
    pub from: Option<Name>,
    /// Its exact share of the stream.
    pub bytes: u64,
}

/// All that sending one snapshot takes.
pub(super) struct Step {
    pub snapshot: SnapshotName,
    pub from: Option<Name>,
    pub begin: Begin,
    pub version: Version,
    pub is_last: bool,
}

/// The snapshots that are sent of one dataset.
struct Leg {
    path: String,
    base: Option<(Base, Option<Name>)>,
    last: ObjectId,
    /// Whether those between the base and `last` go too.
    has_intermediates: bool,
}

/// A stream's contents. Snapshots are looked up as they are sent, so there may be any number.
pub(crate) struct Plan {
    legs: Vec<Leg>,
    has_properties: bool,
    is_package: bool,
    resumes_after: Option<u64>,
}

/// `from` as the base of an increment to the snapshot `id`.
fn base_of(catalog: Catalog<'_>, from: &Name, id: ObjectId) -> Result<(Base, Option<Name>)> {
    let (mark, owner) = (snapshots::mark_of(catalog, from)?, catalog.find(from.dataset())?);
    let dataset = catalog.snapshot(id)?.dataset;
    if mark.txg == id.txg() || !snapshots::is_in_history(catalog, owner, mark.txg, dataset, id.txg())? {
        let reason = format!("'{from}' is not an earlier snapshot of the same dataset or of its origin");
        return Err(Error::refused(catalog.snapshot_name(id)?, reason));
    }
    Ok((Base { guid: mark.guid, txg: mark.txg, is_origin: owner != dataset }, Some(from.clone())))
}

impl Leg {
    /// The snapshots that it sends, oldest first, with the hidden ones that lie among them.
    fn snapshots<'a>(
        &self,
        catalog: Catalog<'a>,
    ) -> Result<impl Iterator<Item = Result<ObjectId>> + use<'a>> {
        let (last, after) = match self.has_intermediates {
            true => (self.last, self.base.as_ref().map(|(base, _)| ObjectId(base.txg.0))),
            false => (self.last, Some(ObjectId(self.last.0.saturating_sub(1)))),
        };
        let all = catalog.snapshots(catalog.snapshot(last)?.dataset, after);
        Ok(all.take_while(move |id| !id.as_ref().is_ok_and(|id| *id > last)))
    }
}

impl Plan {
    pub(crate) fn new(catalog: Catalog<'_>, name: &SnapshotName, options: &SendOptions) -> Result<Self> {
        let last = catalog.find_snapshot(name)?;
        let is_package = options.replicate || options.intermediates;
        if options.replicate && matches!(options.from, Some(Name::Bookmark(_))) {
            return Err(Error::refused(
                name,
                "a recursive send cannot start from a bookmark; name a snapshot",
            ));
        }
        let base = options.from.as_ref().map(|from| base_of(catalog, from, last)).transpose()?;
        let has_intermediates = options.intermediates || (options.replicate && base.is_none());
        let mut plan = Self {
            legs: vec![Leg { path: String::new(), base, last, has_intermediates }],
            has_properties: options.properties || options.replicate,
            is_package,
            resumes_after: None,
        };
        if options.replicate {
            plan.add_descendants(catalog, name, options)?;
        }
        Ok(plan)
    }

    pub(crate) fn resume(catalog: Catalog<'_>, token: &ResumeToken) -> Result<Self> {
        let Position { guid, txg, base, has_properties, blocks, .. } = token.position;
        let last = ObjectId(txg.0);
        if catalog.0.get_as::<Snapshot>(Kind::Snapshot.of(last))?.is_none_or(|snapshot| snapshot.guid != guid)
        {
            let reason = "the snapshot that was being sent no longer exists; discard the partial state with 'receive -A'";
            return Err(Error::refused(&token.snapshot, reason));
        }
        let named = |base: Base| (base, catalog.snapshot_name(ObjectId(base.txg.0)).ok().map(Name::from));
        let leg = Leg { path: String::new(), base: base.map(named), last, has_intermediates: false };
        Ok(Self { legs: vec![leg], has_properties, is_package: false, resumes_after: Some(blocks) })
    }

    /// Adds a leg for each descendant: after its parent's, and where possible after its origin's.
    fn add_descendants(
        &mut self,
        catalog: Catalog<'_>,
        top: &SnapshotName,
        options: &SendOptions,
    ) -> Result<()> {
        let mut due = catalog.find_all(top.dataset(), true)?;
        let mut sent = HashMap::from([(due.remove(0).1, self.legs[0].last)]);
        let mut is_stuck = false;
        while !due.is_empty() {
            let (before, mut waiting) = (due.len(), Vec::new());
            for (name, id) in due {
                let dataset = catalog.dataset(id)?;
                let origin = dataset
                    .origin
                    .map(|origin| catalog.snapshot_name(origin).map(|name| (origin, name)))
                    .transpose()?;
                let origin = origin.filter(|(_, name)| name.dataset().is_within(top.dataset()));
                let reached = origin
                    .as_ref()
                    .map(|(_, name)| catalog.find(name.dataset()))
                    .transpose()?
                    .map(|id| sent.get(&id).copied());
                let has_parent = dataset.parent.is_some_and(|parent| sent.contains_key(&parent));
                if !has_parent || (reached == Some(None) && !std::mem::take(&mut is_stuck)) {
                    waiting.push((name, id));
                    continue;
                }
                let origin = origin
                    .filter(|(origin, _)| reached.flatten() >= Some(*origin))
                    .map(|(_, name)| name.into());
                let leg = descendant(catalog, top, &name, id, origin, options)?;
                sent.insert(id, leg.last);
                self.legs.push(leg);
            }
            // A dataset can be the clone of its own descendant. It then goes in full.
            if waiting.len() == before && std::mem::replace(&mut is_stuck, true) {
                return Err(Malformed("dataset hierarchy").into());
            }
            due = waiting;
        }
        Ok(())
    }

    /// Every snapshot whose blocks the stream may read, or `None` if there are more than `limit`.
    pub(crate) fn snapshots(&self, catalog: Catalog<'_>, limit: usize) -> Result<Option<Vec<ObjectId>>> {
        let mut all = Vec::new();
        for leg in &self.legs {
            for id in leg.snapshots(catalog)? {
                all.push(id?);
                if all.len() > limit {
                    return Ok(None);
                }
            }
        }
        Ok(Some(all))
    }

    pub(super) fn for_each(
        &self,
        catalog: Catalog<'_>,
        mut visit: impl FnMut(Step) -> Result<()>,
    ) -> Result<()> {
        for (at, leg) in self.legs.iter().enumerate() {
            let mut base = leg.base.clone();
            for id in leg.snapshots(catalog)? {
                let id = id?;
                if id < leg.last && catalog.snapshot(id)?.is_hidden {
                    continue;
                }
                let step = self.step(catalog, leg, id, base, at + 1 == self.legs.len())?;
                let next = Base { guid: step.begin.position.guid, txg: id.txg(), is_origin: false };
                base = Some((next, Some(step.snapshot.clone().into())));
                visit(step)?;
            }
        }
        Ok(())
    }

    fn step(
        &self,
        catalog: Catalog<'_>,
        leg: &Leg,
        id: ObjectId,
        base: Option<(Base, Option<Name>)>,
        is_last_leg: bool,
    ) -> Result<Step> {
        let (name, snapshot) = (catalog.snapshot_name(id)?, catalog.snapshot(id)?);
        let dataset = catalog.dataset(snapshot.dataset)?;
        let mut properties = Vec::new();
        if self.has_properties {
            add_properties(catalog, id, true, &mut properties)?;
        }
        // Properties go with the last snapshot, since a quota that fits the dataset now may not
        // fit its earlier snapshots.
        if self.has_properties && id == leg.last {
            add_properties(catalog, snapshot.dataset, false, &mut properties)?;
            for (name, limit) in [
                ("quota", dataset.quota),
                ("refquota", dataset.refquota),
                ("reservation", dataset.reservation),
            ] {
                properties.extend(limit.map(|bytes| SentProperty {
                    name: name.into(),
                    value: bytes.to_string(),
                    is_on_snapshot: false,
                }));
            }
            // What covers a volume depends on the pool's layout.
            let is_auto = refreservation::is_auto(&catalog.0.vdev().groups(), &dataset);
            properties.extend(dataset.refreservation.map(|own| SentProperty {
                name: Native::RefReservation.definition().name.into(),
                value: if is_auto { AUTO.into() } else { own.bytes.to_string() },
                is_on_snapshot: false,
            }));
        }
        let sealing = dataset.encryption.map(|encryption| {
            let sets = keyring::current_sets(catalog, encryption.key)?;
            let (slots, waiting) = (sets.own()?.clone(), sets.waiting);
            Ok::<_, Error>(Sealing {
                cipher: encryption.cipher,
                is_default: encryption.is_default,
                slots,
                waiting,
            })
        });
        let (base, from) = base.unzip();
        let begin = Begin {
            position: Position {
                source: name.to_string(),
                guid: snapshot.guid,
                txg: id.txg(),
                base,
                has_properties: self.has_properties,
                blocks: self.resumes_after.unwrap_or(0),
            },
            is_resumed: self.resumes_after.is_some(),
            is_package: self.is_package,
            path: leg.path.clone(),
            created: snapshot.created,
            lineage: dataset.lineage,
            sealing: sealing.transpose()?,
            properties,
            volume: snapshot.volume,
        };
        Ok(Step {
            snapshot: name,
            from: from.flatten(),
            begin,
            version: snapshot.version,
            is_last: is_last_leg && id == leg.last,
        })
    }
}

impl Step {
    /// The receiver already has the references that were born by this txg.
    pub(super) fn base_txg(&self) -> Txg {
        self.begin.position.base.map_or(Txg(0), |base| base.txg)
    }
}

/// A descendant that lacks the snapshot to start from is sent with its whole history, from `origin` on.
fn descendant(
    catalog: Catalog<'_>,
    top: &SnapshotName,
    name: &DatasetName,
    id: ObjectId,
    origin: Option<Name>,
    options: &SendOptions,
) -> Result<Leg> {
    let last = catalog.snapshot_called(id, top.short())?.ok_or_else(|| {
        Error::refused(
            top,
            format!(
                "snapshot '{name}@{}' does not exist; take snapshots to replicate with 'snapshot -r'",
                top.short()
            ),
        )
    })?;
    let from = match &options.from {
        Some(Name::Snapshot(from)) if catalog.snapshot_called(id, from.short())?.is_some() => {
            Some(name.snapshot(from.short())?.into())
        }
        _ => None,
    };
    Ok(Leg {
        path: name.as_str()[top.dataset().as_str().len()..].into(),
        has_intermediates: options.intermediates || from.is_none(),
        base: from.or(origin).map(|from| base_of(catalog, &from, last)).transpose()?,
        last,
    })
}

fn add_properties(
    catalog: Catalog<'_>,
    object: ObjectId,
    is_on_snapshot: bool,
    properties: &mut Vec<SentProperty>,
) -> Result<()> {
    for set in names::<String>(Kind::Property, object).all(catalog.0) {
        let set = set?;
        let property = SentProperty {
            name: String::from_utf8_lossy(&set.name).into(),
            value: set.value,
            is_on_snapshot,
        };
        properties.extend(setting_of(&property).map(|_| property));
    }
    Ok(())
}

/// A property as a setting, if it is one that may travel. What concerns keys never does.
pub(super) fn setting_of(property: &SentProperty) -> Option<Setting> {
    let setting = Setting::new(property.name.parse().ok()?, &property.value).ok()?;
    (!setting.is_about_keys()).then_some(setting)
}
