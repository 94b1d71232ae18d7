//! Where a snapshot of a stream goes, or why it is refused.
//!
//! The write lock is let go during a receive, so this is decided anew in every transaction.

use std::collections::BTreeSet;

use super::destination::Stage;
use super::invalid;
use super::options::{NEVER_REKEYS, Naming, ReceiveOptions};
use super::properties::copies_among;
use crate::dataset::catalog::Catalog;
use crate::dataset::destroy::Doomed;
use crate::dataset::property::{Native, value_of};
use crate::dataset::{fips, inherited, log, partial, rebuild, received, volume};
use crate::format::catalog::{Dataset, Partial, Standing};
use crate::format::ids::{Guid, ObjectId};
use crate::format::pointer::Copies;
use crate::format::stream::{Base, Begin, Position};
use crate::format::{Malformed, Mode};
use crate::{Condition, DatasetName, DestroyOptions, Error, Name, Property, Result, SnapshotName};

/// Where a snapshot goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Target {
    /// The dataset if it exists, and else its parent.
    pub nearest: ObjectId,
    pub exists: bool,
    pub base: Option<ObjectId>,
    /// The snapshot whose records the stream may borrow.
    pub lender: Option<ObjectId>,
}

/// One snapshot of a stream, and what its receiver was asked to do.
pub(super) struct Incoming<'a> {
    /// Its name at the sender, and here.
    pub source: SnapshotName,
    pub name: SnapshotName,
    pub begin: Begin,
    pub options: &'a ReceiveOptions,
    /// The dataset that the caller named, and the one that is the stream's top.
    operand: DatasetName,
    top: DatasetName,
    /// Whether part of it was received before a server took over.
    pub is_under_way: bool,

    /// Whether the stream is recursive and has a manifest. The fields below follow from that.
    pub is_followed: bool,
    /// The guid that its dataset has at the sender.
    pub identity: Option<Guid>,
    /// Its base, which a promotion may have given to another dataset.
    pub base: Option<ObjectId>,
    pub is_spare: bool,
    pub lender: Option<ObjectId>,
    /// Whether forcing may roll back a snapshot that has its name.
    pub may_reuse_name: bool,
    /// The datasets that are to be pruned, and so do not keep forcing from destroying their origins.
    pub expendable: BTreeSet<ObjectId>,
    /// The `copies` that the stream's properties give its dataset, and how many levels up that is set.
    pub sent_copies: Option<(usize, Copies)>,
}

/// The parent of a dataset that is to be received, if that can take it.
pub(super) fn check_takes_child(catalog: Catalog<'_>, name: &DatasetName) -> Result<ObjectId> {
    let above = name.parent().ok_or_else(|| Error::refused(name, format!("no such pool '{name}'")))?;
    let missing = || Error::refused(name, format!("its parent '{above}' does not exist; create that first"));
    let parent = catalog.try_find(&above)?.ok_or_else(missing)?;
    volume::check_takes_children(catalog, parent).map(|()| parent)
}

/// Makes the datasets between the caller's and the stream's top, if the naming calls for them. True if it has made any.
pub(super) fn make_parents(stage: &mut dyn Stage, incoming: &Incoming<'_>) -> Result<bool> {
    let (catalog, operand) = (stage.catalog(), &incoming.operand);
    if incoming.options.naming == Naming::Exact {
        return Ok(false);
    }
    catalog.find(operand)?;
    let mut missing = Vec::new();
    for name in std::iter::successors(incoming.top.parent(), DatasetName::parent) {
        missing.extend(catalog.try_find(&name)?.is_none().then_some(name));
    }
    for name in missing.iter().rev() {
        let parent = check_takes_child(stage.catalog(), name)?;
        partial::check_complete(stage.catalog(), parent)?;
        fips::check_beneath(stage.catalog(), parent, name, Mode::Standard)?;
        if stage.catalog().dataset(parent)?.encryption.is_some() && !incoming.options.allows_plain() {
            return Err(Error::refused(
                name,
                format!(
                    "'{name}' would have to be made under an encrypted parent, which takes the key; create it first"
                ),
            ));
        }
        stage.create(parent, name)?;
    }
    Ok(!missing.is_empty())
}

impl<'a> Incoming<'a> {
    /// `target` is what the caller named, and `top` where the stream goes because of that.
    pub(super) fn new(
        target: &Name,
        top: &DatasetName,
        begin: Begin,
        options: &'a ReceiveOptions,
    ) -> Result<Self> {
        let source: SnapshotName =
            begin.position.source.parse().map_err(|_| invalid(Malformed("snapshot name")))?;
        let is_below = begin.path.is_empty() || (begin.is_package && begin.path.starts_with('/'));
        if !is_below || (begin.position.blocks > 0 && !begin.is_resumed) {
            return Err(invalid(Malformed("header")));
        }
        let short = match target {
            Name::Dataset(_) => source.short(),
            Name::Snapshot(name) if !begin.is_package => name.short(),
            _ => {
                return Err(Error::refused(
                    target,
                    "this stream can only be received into a dataset; leave out the snapshot's name",
                ));
            }
        };
        if begin.sealing.is_some() && options.allows_plain() && !begin.is_package {
            return Err(Property::from(Native::Encryption).invalid(NEVER_REKEYS));
        }
        if begin.path.is_empty() {
            options.settings.iter().try_for_each(|setting| setting.check_applies(begin.volume.is_some()))?;
        }
        let dataset: DatasetName = format!("{top}{}", begin.path).parse()?;
        Ok(Self {
            name: dataset.snapshot(short)?,
            source,
            sent_copies: copies_among(&begin.properties).map(|copies| (0, copies)),
            begin,
            options,
            operand: target.dataset().clone(),
            top: top.clone(),
            is_under_way: false,
            is_followed: false,
            identity: None,
            base: None,
            is_spare: false,
            lender: None,
            may_reuse_name: false,
            expendable: BTreeSet::new(),
        })
    }

    /// Its entry in the pool's history.
    pub(super) fn command(&self) -> String {
        format!("receive {}{}", if self.options.force { "-F " } else { "" }, self.name)
    }

    /// What a cut receive has kept in the target.
    pub(super) fn partial(&self, catalog: Catalog<'_>) -> Result<Option<Partial>> {
        catalog.try_find(self.name.dataset())?.map_or(Ok(None), |id| partial::of(catalog, id))
    }

    /// A resumed stream must go on from `saved`. Any other stream must find none.
    pub(super) fn check_resumes(&self, saved: Option<&Partial>) -> Result<()> {
        // The source may have been renamed since.
        let point = |position: &Position| (position.guid, position.txg, position.base, position.blocks);
        let reason = match (saved, self.begin.is_resumed) {
            (None, false) => return Ok(()),
            (Some(own), true) if point(&own.position()) == point(&self.begin.position) => return Ok(()),
            (Some(_), true) => {
                "stopped at another point than this stream resumes from; send again with its present receive_resume_token"
            }
            (Some(_), false) => Condition::HoldsPartialReceive.text(),
            (None, true) => {
                "has no partial state for this stream to resume; send the snapshot from its start"
            }
        };
        Err(self.refusal(format!("destination '{}' {reason}", self.name.dataset())))
    }

    /// A dataset's lineage, without the quotas that are the sender's own. A stream with properties brings the
    /// limits that its data fits, and the replica may keep more snapshots than those allow for.
    pub(super) fn limited_lineage(
        &self,
        catalog: Catalog<'_>,
        id: ObjectId,
    ) -> Result<Vec<(ObjectId, Dataset)>> {
        let mut lineage = catalog.lineage(id)?;
        // A resumed stream does not say where the top was.
        let above_top = if self.begin.is_resumed { 0 } else { self.top.components().count() - 1 };
        let within = lineage.len().saturating_sub(above_top);
        for (id, dataset) in lineage.iter_mut().take(within).filter(|_| self.begin.position.has_properties) {
            for (native, limit) in
                [(Native::Quota, &mut dataset.quota), (Native::RefQuota, &mut dataset.refquota)]
            {
                if limit.is_some() && received::is_in_force(catalog, *id, native.definition().name)? {
                    *limit = None;
                }
            }
        }
        Ok(lineage)
    }

    pub(super) fn refusal(&self, reason: impl Into<String>) -> Error {
        Error::refused(self.name.dataset(), reason)
    }

    /// Whether `dedup` is on for the target, by `-o` or as it stands.
    pub(super) fn dedups(&self, catalog: Catalog<'_>, target: Target) -> Result<bool> {
        match self.options.settings.iter().find(|setting| setting.native() == Some(Native::Dedup)) {
            Some(setting) => Ok(setting.value == "on"),
            None => Ok(inherited::Settings::of(catalog, &catalog.lineage(target.nearest)?)?.reduction.dedup),
        }
    }

    /// The `copies` that the target will have once the stream's properties, and the caller's, are set.
    pub(super) fn copies(&self, catalog: Catalog<'_>, target: Target) -> Result<Copies> {
        if let Some(copies) = value_of(&self.options.settings, Native::Copies).and_then(Copies::parse) {
            return Ok(copies);
        }
        let lineage = catalog.lineage(target.nearest)?;
        let (present, property) = (inherited::copies(catalog, &lineage)?, Property::from(Native::Copies));
        let Some((levels, sent)) = self.sent_copies.filter(|_| !self.options.excluded.contains(&property))
        else {
            return Ok(present);
        };
        // A local value wins over what is received at its own level or above.
        for (id, _) in lineage.iter().take(levels + usize::from(target.exists)) {
            let is_local = match received::get(catalog, *id, property.name())? {
                Some(received) => received.standing == Standing::Overridden,
                None => catalog.local_property(*id, property.name())?.is_some(),
            };
            if is_local {
                return Ok(present);
            }
        }
        Ok(sent)
    }

    /// Whether the pool has this very snapshot, under this name.
    pub(super) fn is_present(&self, catalog: Catalog<'_>) -> Result<bool> {
        match catalog.find_snapshot(&self.name) {
            Err(Error::NoSuchDataset { .. }) => Ok(false),
            found => Ok(catalog.snapshot(found?)?.guid == self.begin.position.guid),
        }
    }

    /// Refuses a stream whose key slots break its own mode, or whose mode breaks that of its new parent.
    fn check_mode(&self, catalog: Catalog<'_>) -> Result<()> {
        let (name, sealing) = (self.name.dataset(), self.begin.sealing.as_ref());
        let mode = sealing.map_or(Mode::Standard, |sealing| sealing.suite.mode());
        let sets =
            sealing.into_iter().flat_map(|sealing| [&sealing.slots].into_iter().chain(&sealing.waiting));
        fips::check_slots(name, mode, sets.flat_map(|set| &set.slots))?;
        let parent = name.parent().map(|parent| catalog.try_find(&parent)).transpose()?.flatten();
        parent.map_or(Ok(()), |parent| fips::check_beneath(catalog, parent, name, mode))
    }

    pub(super) fn target(&self, catalog: Catalog<'_>) -> Result<Target> {
        self.check_mode(catalog)?;
        let Some(id) = catalog.try_find(self.name.dataset())? else { return self.new_dataset(catalog) };
        rebuild::check_idle(catalog, id)?;
        let dataset = catalog.dataset(id)?;
        let base = match self.begin.position.base {
            _ if partial::is_placeholder(catalog, id)? => {
                // What has been let in once may be resumed.
                if partial::of(catalog, id)?.is_none() {
                    dataset.parent.map_or(Ok(()), |parent| self.check_not_exposed(catalog, parent))?;
                }
                if self.begin.volume.is_some() && catalog.subtree(id, self.name.dataset(), 1)?.len() > 1 {
                    return Err(
                        self.refusal("the stream holds a volume, which cannot have datasets beneath it")
                    );
                }
                self.origin(catalog)?
            }
            _ if dataset.volume.is_some() != self.begin.volume.is_some() => {
                let (name, types) = (self.name.dataset(), ["file system", "volume"]);
                let [own, sent] =
                    [dataset.volume, self.begin.volume].map(|it| types[usize::from(it.is_some())]);
                return Err(self.refusal(format!(
                    "destination '{name}' is a {own}, and the stream holds a {sent}; receive it under a new name"
                )));
            }
            Some(_) if dataset.previous.is_none() && self.known_base(catalog)?.is_some() => {
                self.check_overwrite(catalog, &dataset).and_then(|()| self.origin(catalog))?
            }
            Some(base) => Some(self.check_increment(catalog, id, &dataset, base)?),
            None => self.check_overwrite(catalog, &dataset).map(|()| None)?,
        };
        Ok(Target { nearest: id, exists: true, base, lender: self.lender(catalog, base)? })
    }

    fn new_dataset(&self, catalog: Catalog<'_>) -> Result<Target> {
        let parent = check_takes_child(catalog, self.name.dataset())?;
        // Within a replica, a dataset can come before its parent.
        if !self.is_followed || self.begin.path.is_empty() {
            partial::check_complete(catalog, parent)?;
        }
        let base = self.origin(catalog)?;
        self.check_not_exposed(catalog, parent)?;
        Ok(Target { nearest: parent, exists: false, base, lender: self.lender(catalog, base)? })
    }

    /// Refuses to store a plain stream beneath an encrypted dataset unasked. A placeholder does not count as a parent.
    fn check_not_exposed(&self, catalog: Catalog<'_>, parent: ObjectId) -> Result<()> {
        if self.begin.sealing.is_some() || self.options.allows_plain() {
            return Ok(());
        }
        for (id, dataset) in catalog.lineage(parent)? {
            if dataset.encryption.is_some() {
                let above = catalog.name_of(id)?;
                return Err(self.refusal(Condition::PlainStreamUnderEncryption.with(&[&above])));
            } else if !partial::is_placeholder(catalog, id)? {
                break;
            }
        }
        Ok(())
    }

    /// A snapshot, if it still exists and its blocks can be the stream's.
    fn usable(&self, catalog: Catalog<'_>, id: Option<ObjectId>) -> Result<Option<ObjectId>> {
        let Some(snapshot) = id.map(|id| catalog.try_snapshot(id)).transpose()?.flatten() else {
            return Ok(None);
        };
        rebuild::check_idle(catalog, snapshot.dataset)?;
        Ok(id.filter(|_| catalog.dataset(snapshot.dataset).is_ok_and(|it| self.has_same_blocks(&it))))
    }

    fn lender(&self, catalog: Catalog<'_>, base: Option<ObjectId>) -> Result<Option<ObjectId>> {
        base.map_or_else(|| self.usable(catalog, self.lender), |base| Ok(Some(base)))
    }

    /// The base as the manifest has led to it, now or before the stream was cut.
    fn known_base(&self, catalog: Catalog<'_>) -> Result<Option<ObjectId>> {
        let saved =
            if self.begin.is_resumed { self.partial(catalog)?.and_then(|saved| saved.base) } else { None };
        self.usable(catalog, self.base.or(saved))
    }

    /// The snapshot that a new dataset is to be a clone of, if any.
    fn origin(&self, catalog: Catalog<'_>) -> Result<Option<ObjectId>> {
        let (name, Some(base)) = (self.name.dataset(), self.begin.position.base) else { return Ok(None) };
        if let Some(known) = self.known_base(catalog)? {
            return Ok(Some(known));
        } else if !base.is_origin {
            return Err(self.refusal(Condition::NeedsFullStream.with(&[&name])));
        }
        let mut datasets = catalog.find_all(&catalog.pool_name()?, true)?;
        // A pool may hold several replicas of the origin. The one that is meant is the closest.
        let shared = |other: &DatasetName| {
            other.components().zip(name.components()).take_while(|(a, b)| a == b).count()
        };
        datasets.sort_by_key(|(other, _)| std::cmp::Reverse(shared(other)));
        for (_, id) in datasets {
            let dataset = catalog.dataset(id)?;
            if self.has_same_blocks(&dataset)
                && let Some(origin) = find_guid(catalog, &dataset, base.guid)?
            {
                return rebuild::check_idle(catalog, id).map(|()| Some(origin));
            }
        }
        Err(self
            .refusal("the stream is of a clone whose origin is not in this pool; receive the origin first"))
    }

    fn has_same_blocks(&self, dataset: &Dataset) -> bool {
        let sealed = self.begin.sealing.as_ref().map(|sealing| (sealing.slots.key, sealing.suite));
        dataset.lineage == self.begin.lineage && dataset.encryption.map(|own| (own.key, own.suite)) == sealed
    }

    fn check_overwrite(&self, catalog: Catalog<'_>, dataset: &Dataset) -> Result<()> {
        let name = self.name.dataset();
        let obstacle = match dataset.previous {
            Some(id) if dataset.origin == Some(id) => "is a clone".into(),
            Some(id) => format!("has snapshots, such as '{}'", catalog.snapshot_name(id)?),
            None if dataset.encryption.is_some() || self.begin.sealing.is_some() => {
                "receive never changes a dataset's encryption".into()
            }
            None if self.options.force => return Ok(()),
            None => return Err(self.refusal(Condition::DestinationExists.with(&[&name]))),
        };
        Err(self.refusal(format!("destination '{name}' exists, and {obstacle}; receive a full stream under a new name, or send an increment")))
    }

    fn check_increment(
        &self,
        catalog: Catalog<'_>,
        id: ObjectId,
        dataset: &Dataset,
        base: Base,
    ) -> Result<ObjectId> {
        let name = self.name.dataset();
        let Some(base) = find_guid(catalog, dataset, base.guid)?
            .map_or_else(|| self.known_base(catalog), |it| Ok(Some(it)))?
        else {
            let remedy = match dataset.previous {
                Some(newest) => format!(
                    "send from one that both sides have (the newest here is '{}')",
                    catalog.snapshot_name(newest)?
                ),
                None => "receive a full stream first".into(),
            };
            return Err(self.refusal(Condition::NoCommonSnapshot.with(&[&name, &remedy])));
        };
        if !self.has_same_blocks(dataset) {
            let remedy = match self.begin.path.is_empty() {
                true => "receive a full stream under a new name",
                false => "rename it here, and then send it in full to its present name",
            };
            return Err(
                self.refusal(format!("one side has been re-encrypted since they were the same; {remedy}"))
            );
        }
        // This is refused even with force, so that running an old stream again cannot
        // destroy later snapshots. But a sender that has rolled back may use a name again.
        if let Some(namesake) = catalog.snapshot_called(id, self.name.short())?
            && !(self.may_reuse_name
                && later(catalog, id, base)?.contains(&namesake)
                && catalog.snapshot(namesake)?.created <= self.begin.created)
        {
            return Err(self.refusal(Condition::SnapshotReceivedAlready.with(&[&self.name])));
        }
        let change = match dataset.previous {
            Some(newest) if newest != base && dataset.previous != dataset.origin => {
                format!("has the snapshot '{}', which is later than", catalog.snapshot_name(newest)?)
            }
            previous
                if dataset.version.root != catalog.snapshot(previous.unwrap_or(base))?.version.root
                    || log::is_pending(catalog, id)? =>
            {
                "has been modified since".into()
            }
            _ => return Ok(base),
        };
        if !self.options.force {
            let base = catalog.snapshot_name(base)?;
            return Err(self.refusal(Condition::DestinationChanged.with(&[&name, &change, &base])));
        }
        self.later_snapshots(catalog, id, base).map(|_| base)
    }

    /// What rolling a dataset back to `base` destroys. Holds forbid it, and so do clones that are to stay.
    pub(super) fn later_snapshots(
        &self,
        catalog: Catalog<'_>,
        id: ObjectId,
        base: ObjectId,
    ) -> Result<Doomed> {
        let options = DestroyOptions { dependents: true, ..Default::default() };
        let doomed = Doomed::these(catalog, [], later(catalog, id, base)?, &options)?;
        let Some(clone) = doomed.datasets().filter(|clone| !self.expendable.contains(clone)).last() else {
            return Ok(doomed);
        };
        let (clone, base) = (catalog.name_of(clone)?, catalog.snapshot_name(base)?);
        Err(self.refusal(match self.may_reuse_name && !self.options.prune {
            true => Condition::DestinationHasStaleClones.with(&[&base, &clone]),
            false => Condition::DestinationHasClones.with(&[&base, &clone]),
        }))
    }
}

/// The snapshot with `guid` among a dataset's own and its origin. The search starts at the newest.
fn find_guid(catalog: Catalog<'_>, dataset: &Dataset, guid: Guid) -> Result<Option<ObjectId>> {
    let mut next = dataset.previous;
    while let Some(id) = next {
        let snapshot = catalog.snapshot(id)?;
        if snapshot.guid == guid {
            break;
        }
        next = snapshot.previous.filter(|_| next != dataset.origin);
    }
    Ok(next)
}

/// A dataset's snapshots after `base`. If that is another dataset's, they all are.
fn later(catalog: Catalog<'_>, id: ObjectId, base: ObjectId) -> Result<BTreeSet<ObjectId>> {
    let is_own = catalog.snapshot(base)?.dataset == id;
    catalog.snapshots(id, is_own.then_some(base)).collect()
}
