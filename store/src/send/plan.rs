//! What a stream holds: its manifest, and its snapshots with their bases.

use std::collections::HashMap;
use std::str::FromStr;

use super::leg::{Leg, base_of, listed_snapshots, snapshot_of};
use super::options::SendOptions;
use super::properties::Carriage;
use super::recursion::Recursion;
use crate::dataset::catalog::Catalog;
use crate::dataset::{keyring, snapshots};
use crate::format::Malformed;
use crate::format::catalog::Version;
use crate::format::ids::{Guid, ObjectId, Txg};
use crate::format::manifest::{Carried, ListedDataset, ListedSnapshot, Origin, Scope};
use crate::format::pointer::Pointer;
use crate::format::stream::{Base, Begin, Message, Position, Sealing};
use crate::{Condition, DatasetName, Error, Name, Result, SnapshotName};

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

    /// That snapshot's guid, and the guid of the base if the stream was an increment.
    #[doc(hidden)]
    pub fn guids(&self) -> (u64, Option<u64>) {
        (self.position.guid.number(), self.position.base.map(|base| base.guid.number()))
    }
}

impl FromStr for ResumeToken {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let token = Position::from_token(text.trim())
            .and_then(|position| Some(Self { snapshot: position.source.parse().ok()?, position }));
        token.ok_or_else(|| Error::refused(text, Condition::CorruptResumeToken.text()))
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
    /// The root of a snapshot that the receiver has, and whose records may be referred to.
    pub lender: Option<Pointer>,
    pub is_spare: bool,
    pub is_last: bool,
}

impl Step {
    /// The receiver already has the references that were born by this txg.
    pub(super) fn base_txg(&self) -> Txg {
        self.begin.position.base.map_or(Txg(0), |base| base.txg)
    }
}

/// A stream's contents. Snapshots are looked up as they are sent, so there may be any number.
pub(crate) struct Plan {
    legs: Vec<Leg>,
    /// The datasets of the manifest. The first is the one that was named.
    listed: Vec<ObjectId>,
    skipped: Vec<DatasetName>,
    from: Option<Guid>,
    properties: Carriage,
    has_holds: bool,
    is_recursive: bool,
    is_package: bool,
    /// Whether the pool has shared records, so that an increment may refer to those of its base.
    reads_bases: bool,
    resumes_after: Option<u64>,
}

impl Plan {
    fn of_one(leg: Leg, options: &SendOptions, has_shared_records: bool) -> Self {
        let properties = match options {
            SendOptions { received_properties: true, .. } => Carriage::Received,
            SendOptions { properties: true, .. } | SendOptions { replicate: true, .. } => Carriage::InForce,
            _ => Carriage::None,
        };
        Self {
            listed: vec![leg.dataset],
            skipped: Vec::new(),
            from: leg.base.as_ref().map(|(base, _)| base.guid),
            legs: vec![leg],
            properties,
            has_holds: options.holds,
            is_recursive: options.replicate,
            is_package: options.replicate || options.intermediates,
            reads_bases: has_shared_records,
            resumes_after: None,
        }
    }

    pub(crate) fn new(
        catalog: Catalog<'_>,
        name: &SnapshotName,
        options: &SendOptions,
        has_shared_records: bool,
    ) -> Result<Self> {
        let last = catalog.find_snapshot(name)?;
        if options.replicate {
            let Recursion { legs, listed, skipped, from } = Recursion::new(catalog, name, options)?;
            let from = from.map(|id| catalog.snapshot(id)).transpose()?.map(|from| from.guid);
            let top = Self::of_one(Leg::of_top(catalog, None, last, false)?, options, has_shared_records);
            return Ok(Self { legs, listed, skipped, from, ..top });
        } else if options.skip_missing || !options.excluded.is_empty() {
            return Err(Error::refused(name, "only a recursive send has descendants to leave out"));
        }
        let base = options.from.as_ref().map(|from| base_of(catalog, from, last)).transpose()?;
        Ok(Self::of_one(
            Leg::of_top(catalog, base, last, options.intermediates)?,
            options,
            has_shared_records,
        ))
    }

    /// Of `options`, it heeds those that a token does not record: `holds` and `received_properties`.
    pub(crate) fn resume(
        catalog: Catalog<'_>,
        token: &ResumeToken,
        options: &SendOptions,
        has_shared_records: bool,
    ) -> Result<Self> {
        let Position { guid, txg, base, has_properties, blocks, .. } = token.position;
        let Some(last) = snapshot_of(catalog, Base { guid, txg, is_origin: false })? else {
            let reason = Condition::ResumedSnapshotGone.text();
            return Err(Error::refused(&token.snapshot, reason));
        };
        let named = |base: Base| (base, catalog.snapshot_name(ObjectId(base.txg.0)).ok().map(Name::from));
        let options = SendOptions {
            properties: has_properties,
            received_properties: options.received_properties,
            holds: options.holds,
            ..SendOptions::default()
        };
        let leg = Leg::of_top(catalog, base.map(named), last, false)?;
        Ok(Self { resumes_after: Some(blocks), ..Self::of_one(leg, &options, has_shared_records) })
    }

    pub(crate) fn skipped(&self) -> &[DatasetName] {
        &self.skipped
    }

    /// The base of an increment, if its records may be referred to.
    fn lender(&self, catalog: Catalog<'_>, base: Option<Base>) -> Result<Option<ObjectId>> {
        base.filter(|_| self.reads_bases).map_or(Ok(None), |base| snapshot_of(catalog, base))
    }

    /// Every snapshot whose blocks the stream may read, or `None` if there are more than `limit`.
    pub(crate) fn snapshots(&self, catalog: Catalog<'_>, limit: usize) -> Result<Option<Vec<ObjectId>>> {
        let mut all = Vec::new();
        for leg in &self.legs {
            all.extend(self.lender(catalog, leg.base.as_ref().map(|(base, _)| *base))?);
            all.extend(leg.spare.iter().flat_map(|spare| spare.lender.into_iter().chain([spare.snapshot])));
            for id in leg.snapshots(catalog) {
                all.push(id?);
                if all.len() > limit {
                    return Ok(None);
                }
            }
        }
        Ok(Some(all))
    }

    /// Visits the messages of the manifest. A stream of one snapshot needs one only for holds.
    pub(super) fn manifest(
        &self,
        catalog: Catalog<'_>,
        mut emit: impl FnMut(Message) -> Result<()>,
    ) -> Result<()> {
        if !self.is_package && !self.has_holds {
            return Ok(());
        }
        let (source, has_properties) =
            (catalog.name_of(self.listed[0])?.to_string(), self.properties != Carriage::None);
        let scope = Scope { source, is_recursive: self.is_recursive, has_properties, from: self.from };
        emit(Message::Manifest { scope })?;
        let legs: HashMap<_, _> = self.legs.iter().map(|leg| (leg.dataset, leg)).collect();
        let positions: HashMap<_, _> = self.listed.iter().copied().zip(0..).collect();
        let guid_of = |id| catalog.snapshot(id).map(|snapshot| snapshot.guid);
        for &id in &self.listed {
            let (dataset, leg) = (catalog.dataset(id)?, legs.get(&id));
            let origin = dataset.origin.filter(|_| self.is_recursive).map(|origin| {
                let origin = catalog.snapshot(origin)?;
                let dataset = *positions.get(&origin.dataset).ok_or(Malformed("origin"))?;
                Ok::<_, Error>(Origin { dataset, guid: origin.guid })
            });
            let carried = leg.map(|leg| {
                Ok::<_, Error>(Carried {
                    path: leg.path.clone(),
                    last: guid_of(leg.last)?,
                    lender: leg.spare.and_then(|spare| spare.lender).map(guid_of).transpose()?,
                    properties: self.properties.of(catalog, id)?,
                })
            });
            let dataset = ListedDataset {
                guid: dataset.guid,
                origin: origin.transpose()?,
                carried: carried.transpose()?,
            };
            emit(Message::Dataset { dataset })?;
            let mut list = |id: Result<ObjectId>| {
                emit(Message::Snapshot { snapshot: self.listing(catalog, id?, leg.is_some())? })
            };
            match leg.filter(|_| !self.is_recursive) {
                Some(leg) => leg.snapshots(catalog).try_for_each(&mut list)?,
                None => listed_snapshots(catalog, id, None).try_for_each(&mut list)?,
            }
        }
        Ok(())
    }

    fn listing(&self, catalog: Catalog<'_>, id: ObjectId, is_carried: bool) -> Result<ListedSnapshot> {
        let snapshot = catalog.snapshot(id)?;
        let mut listed = ListedSnapshot {
            guid: snapshot.guid,
            name: String::new(),
            properties: Vec::new(),
            holds: Vec::new(),
        };
        if is_carried {
            (listed.name, listed.properties) = (snapshot.name, self.properties.of(catalog, id)?);
        }
        if is_carried && self.has_holds {
            let tags = snapshots::holds(id)
                .all(catalog.0)
                .map(|hold| Ok(String::from_utf8_lossy(&hold?.name).into()));
            listed.holds = tags.collect::<Result<_>>()?;
        }
        Ok(listed)
    }

    pub(super) fn for_each(
        &self,
        catalog: Catalog<'_>,
        mut visit: impl FnMut(Step) -> Result<()>,
    ) -> Result<()> {
        for (at, leg) in self.legs.iter().enumerate() {
            if let Some(spare) = leg.spare {
                visit(Step {
                    is_spare: true,
                    ..self.step(catalog, leg, spare.snapshot, None, spare.lender)?
                })?;
            }
            let mut base = leg.base.clone();
            for id in leg.snapshots(catalog) {
                let (id, lender) = (id?, self.lender(catalog, base.as_ref().map(|(base, _)| *base))?);
                let step = self.step(catalog, leg, id, base, lender)?;
                let next = Base { guid: step.begin.position.guid, txg: id.txg(), is_origin: false };
                base = Some((next, Some(step.snapshot.clone().into())));
                visit(Step { is_last: at + 1 == self.legs.len() && id == leg.last, ..step })?;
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
        lender: Option<ObjectId>,
    ) -> Result<Step> {
        let (name, snapshot) = (catalog.snapshot_name(id)?, catalog.snapshot(id)?);
        let dataset = catalog.dataset(snapshot.dataset)?;
        let mut properties = self.properties.of(catalog, id)?;
        // Properties go with the last snapshot, since a quota that fits the dataset now may not
        // fit its earlier snapshots.
        if id == leg.last {
            properties.extend(self.properties.of(catalog, snapshot.dataset)?);
        }
        let sealing = dataset.encryption.map(|encryption| {
            let sets = keyring::current_sets(catalog, encryption.key)?;
            let (slots, waiting) = (sets.own()?.clone(), sets.waiting);
            Ok::<_, Error>(Sealing {
                suite: encryption.suite,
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
                has_properties: self.properties != Carriage::None,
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
            lender: lender.map(|id| catalog.snapshot(id)).transpose()?.map(|lender| lender.version.root),
            is_spare: false,
            is_last: false,
        })
    }
}
