//! Finding the place of one snapshot of a recursive stream, and readying the replica for it.

use super::arrange::Arranger;
use super::manifest::{Position, TOP};
use crate::Result;
use crate::dataset::partial;
use crate::format::ids::{Guid, ObjectId};
use crate::send::properties::copies_among;
use crate::send::target::{Incoming, make_parents};

impl Arranger<'_> {
    pub(super) fn find(&self, at: Position, guid: Guid) -> Result<Option<ObjectId>> {
        self.survey.find(self.stage.catalog(), self.sender, at, guid)
    }

    /// The place, among the sender's, of the newest snapshot up to a dataset's last in the stream that is here already.
    pub(super) fn newest_present(&self, at: Position) -> Result<Option<usize>> {
        let last = self.sender.carried(at).and_then(|carried| self.sender.rank(at, carried.last));
        for rank in last.into_iter().flat_map(|last| (0..=last).rev()) {
            if self.find(at, self.sender.snapshots(at)[rank].guid)?.is_some() {
                return Ok(Some(rank));
            }
        }
        Ok(None)
    }

    /// Aims `incoming` at its dataset and its base, wherever those are here. False if it is not needed.
    pub(super) fn admit(
        &mut self,
        at: Position,
        present: Option<usize>,
        incoming: &mut Incoming<'_>,
    ) -> Result<bool> {
        let (sender, position) = (self.sender, incoming.begin.position.clone());
        // A spare is of another dataset, and comes before all of this one's.
        let rank = sender.rank(at, position.guid);
        if (present.is_some() && rank <= present) || self.find(at, position.guid)?.is_some() {
            return Ok(false);
        }
        let lender =
            sender.carried(at).and_then(|carried| carried.lender).filter(|_| position.base.is_none());
        incoming.is_spare = lender.is_some();
        incoming.lender = lender.map(|guid| self.find(at, guid)).transpose()?.flatten();
        incoming.base = position.base.map(|base| self.find(at, base.guid)).transpose()?.flatten();
        incoming.identity = Some(sender.guid(at));
        incoming.is_followed = true;
        let mut upwards = std::iter::successors(Some(at), |&at| Some(sender.place(at)?.0)).enumerate();
        incoming.sent_copies =
            upwards.find_map(|(levels, at)| Some((levels, copies_among(&sender.carried(at)?.properties)?)));
        incoming.may_reuse_name = self.may_displace;
        if self.prunes && self.may_displace {
            incoming.expendable = self.survey.strays().collect();
        }

        make_parents(self.stage, incoming)?;
        let can_start = position.base.is_none() || incoming.base.is_some();
        let name = match self.survey.counterpart(at) {
            Some(id)
                if at != TOP && can_start && self.may_displace && self.has_diverged(id, incoming.base)? =>
            {
                let new = self.replace(at, id)?;
                self.stage.catalog().name_of(new)?
            }
            Some(id) => self.stage.catalog().name_of(id)?,
            None if can_start && !self.is_overwritten(at)? => self.make_way(at)?,
            None => self.due_name(at)?,
        };
        incoming.name = name.snapshot(incoming.name.short())?;
        self.free_name(incoming)?;
        // What has been changed for it stays only if it can be received.
        if !incoming.is_under_way {
            incoming.check_resumes(incoming.partial(self.stage.catalog())?.as_ref())?;
        }
        incoming.target(self.stage.catalog()).map(|_| true)
    }

    /// Whether a dataset has a history that a stream from `base` neither continues nor may roll back.
    fn has_diverged(&self, id: ObjectId, base: Option<ObjectId>) -> Result<bool> {
        let catalog = self.stage.catalog();
        let dataset = catalog.dataset(id)?;
        let Some(base) = base else { return Ok(dataset.previous.is_some()) };
        if dataset.origin == Some(base)
            || catalog.snapshot(base)?.dataset == id
            || partial::is_placeholder(catalog, id)?
        {
            return Ok(false);
        }
        for snapshot in catalog.snapshots(id, None) {
            let snapshot = snapshot?;
            if self.sender.has(catalog.snapshot(snapshot)?.guid) || catalog.clones(snapshot).next().is_some()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the name of a new dataset belongs to one without snapshots that was made here, which forcing overwrites.
    fn is_overwritten(&mut self, at: Position) -> Result<bool> {
        let name = self.due_name(at)?;
        let Some(id) = self.stage.catalog().try_find(&name)? else { return Ok(false) };
        Ok(self.stage.catalog().dataset(id)?.previous.is_none() && !self.can_displace(id)?)
    }

    /// Sets aside an earlier snapshot that has the incoming one's name. A later one is for forcing to roll back.
    fn free_name(&mut self, incoming: &Incoming<'_>) -> Result<()> {
        let catalog = self.stage.catalog();
        let (Some(id), Some(base)) = (catalog.try_find(incoming.name.dataset())?, incoming.base) else {
            return Ok(());
        };
        let is_own = catalog.snapshot(base)?.dataset == id;
        match catalog.snapshot_called(id, incoming.name.short())? {
            Some(occupant) if self.may_displace && is_own && occupant <= base => {
                self.set_snapshot_aside(occupant)
            }
            _ => Ok(()),
        }
    }
}
