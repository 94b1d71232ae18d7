//! Receiving the snapshots of a stream, each over as many transactions as it takes.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use super::base::BaseTree;
use super::builder::Builder;
use super::input::{Event, Input};
use super::invalid;
use super::publish::{Arrived, make_placeholder, publish};
use super::target::{Incoming, ReceiveOptions, Target};
use crate::dataset::accounting::{self, Allowance};
use crate::dataset::catalog::Catalog;

use crate::dataset::partial;
use crate::engine::{Engine, Pause};
use crate::format::Malformed;
use crate::format::catalog::{Partial, Received};
use crate::format::ids::ObjectId;
use crate::format::stream::{Begin, End, Message, Position};
use crate::space::Priority;
use crate::txn::{Claim, Freed, TIME_SLICE, Txn};
use crate::{Error, Name, Result, SnapshotName};

/// The longest that other writers wait, and the most work that a crash can undo.
const COMMIT_INTERVAL: Duration = Duration::from_secs(5);
/// A commit is also due after this many times the bytes that a tree may keep in memory.
const BUDGETS_PER_COMMIT: u64 = 256;

/// Receives streams into one dataset and those below it.
pub(crate) struct Receiver<'a> {
    pub top: &'a Name,
    pub options: &'a ReceiveOptions,
    pub engine: &'a Engine,
    /// Commits, and finishes whatever freeing is left.
    pub commit: Box<dyn Fn(Txn) -> Result<()> + 'a>,
    /// Set if a server has started in the middle of a snapshot, which must go on there.
    pub handed_over: RefCell<Option<(Handover, Claim)>>,
}

/// A snapshot that is partly received, and whose state is saved in the catalog.
#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Handover {
    begin: Begin,
    saved: ObjectId,
}

fn out_of_order() -> Error {
    invalid(Malformed("order of frames"))
}

impl Receiver<'_> {
    fn begin(&self) -> Result<Txn> {
        self.engine.begin(Priority::Grow, Freed::GoesBack)
    }

    /// If this fails with [`Error::Served`], `input` is at the event that a server must go on with.
    pub(crate) fn run(
        &self,
        input: &Input<'_>,
        handover: Option<Handover>,
        received: &mut dyn FnMut(&SnapshotName),
    ) -> Result<()> {
        // The server that it was handed over to may have ended again.
        let (own, claim) = self.handed_over.take().unzip();
        if let Some(Handover { begin, saved }) = handover.or(own) {
            let (incoming, txn) = (Incoming::new(self.top, begin, self.options)?, self.begin()?);
            let saved = partial::all(Catalog(&txn.catalog)).flatten().find(|partial| partial.id == saved);
            let saved = saved.ok_or_else(|| {
                incoming.refusal("what had been received was discarded in the meantime; start again")
            })?;
            Session::start(self, &incoming, txn, Some((saved, claim)))?.run(input)?;
            received(&incoming.name);
        }
        loop {
            let begin = match input.next()? {
                Event::Stalled => continue,
                Event::Finished => return Ok(()),
                Event::Message(message) => match *message {
                    Message::Begin { begin } => begin,
                    _ => return Err(out_of_order()),
                },
                Event::Records(_) => return Err(out_of_order()),
            };
            let incoming = Incoming::new(self.top, begin, self.options)?;
            let txn = self.begin().inspect_err(|_| {
                input.put_back(Event::Message(Message::Begin { begin: incoming.begin.clone() }.into()))
            })?;
            // Snapshots that have already arrived are skipped, so a stream of several can
            // be run again after a cut.
            if incoming.begin.is_package && incoming.is_present(Catalog(&txn.catalog))? {
                drop(txn);
                skip(input)?;
            } else {
                let saved = resumed_state(&txn, &incoming)?.map(|(saved, claim)| (saved, Some(claim)));
                Session::start(self, &incoming, txn, saved)?.run(input)?;
                received(&incoming.name);
            }
        }
    }
}

fn skip(input: &Input<'_>) -> Result<()> {
    loop {
        match input.next()? {
            Event::Records(records) => input.recycle(records),
            Event::Message(message) if matches!(*message, Message::End { .. }) => return Ok(()),
            Event::Message(message) if matches!(*message, Message::Begin { .. }) => {
                return Err(out_of_order());
            }
            _ => {}
        }
    }
}

/// A transaction in which the target has been checked.
struct Open {
    txn: Txn,
    target: Target,
    quota: Option<Allowance>,
    reserved_by_others: u64,
    since: Instant,
    commit_at_bytes: u64,
}

/// The receive of one snapshot.
struct Session<'a> {
    receiver: &'a Receiver<'a>,
    incoming: &'a Incoming<'a>,
    base: Option<ObjectId>,
    builder: Builder,
    open: Option<Open>,
    /// Its state in the catalog, which nobody else touches while the claim is held. After a handover, the client holds it.
    saved: Option<(Partial, Option<Claim>)>,
}

impl<'a> Session<'a> {
    fn start(
        receiver: &'a Receiver<'a>,
        incoming: &'a Incoming<'a>,
        txn: Txn,
        saved: Option<(Partial, Option<Claim>)>,
    ) -> Result<Self> {
        let catalog = Catalog(&txn.catalog);
        let base = saved.as_ref().map_or_else(
            || incoming.target(catalog).map(|target| target.base),
            |(saved, _)| Ok(saved.base),
        )?;
        let (pieces, received) = match &saved {
            Some((saved, _)) => (partial::pieces(catalog, saved.id).collect::<Result<_>>()?, saved.received),
            None => (Vec::new(), Received::default()),
        };
        let builder = Builder::new(pieces, received, incoming.begin.sealing.as_ref());
        let mut session = Self { receiver, incoming, base, builder, open: None, saved };
        let open = session.enter(txn)?;
        let root = base
            .map(|base| Catalog(&open.txn.catalog).snapshot(base))
            .transpose()?
            .map(|base| base.version.root);
        session.builder.base = root.map(|root| BaseTree::new(open.txn.store().vdev.clone(), root));
        session.builder.dedup = incoming.dedups(Catalog(&open.txn.catalog), open.target)?;
        session.open = Some(open);
        Ok(session)
    }

    fn enter(&self, txn: Txn) -> Result<Open> {
        let catalog = Catalog(&txn.catalog);
        let target = self.incoming.target(catalog)?;
        let resumable = if target.exists { partial::of(catalog, target.nearest)? } else { None };
        let own = self.saved.as_ref().map(|(saved, _)| saved).filter(|saved| saved.dataset.is_some());
        if target.base != self.base || resumable.as_ref() != own {
            return Err(self.incoming.refusal("the destination was changed during the receive; start again, after 'receive -A' if -s was used"));
        }
        let lineage = catalog.lineage(target.nearest)?;
        let budget = txn.store().limits.dirty_bytes as u64;
        Ok(Open {
            target,
            quota: accounting::quota_allowance(&lineage),
            reserved_by_others: accounting::reserved_by_others(&lineage),
            since: Instant::now(),
            commit_at_bytes: self
                .builder
                .received
                .allocated_bytes
                .saturating_add(budget * BUDGETS_PER_COMMIT),
            txn,
        })
    }

    fn take_open(&mut self) -> Result<Open> {
        self.open.take().map_or_else(|| self.enter(self.receiver.begin()?), Ok)
    }

    fn is_resumable(&self) -> bool {
        self.saved.as_ref().map_or(self.incoming.options.resumable, |(saved, _)| saved.dataset.is_some())
    }

    fn run(mut self, input: &Input<'_>) -> Result<()> {
        let Err(error) = self.take_frames(input).and_then(|end| self.finish(&end)) else { return Ok(()) };
        if matches!(error, Error::Served { .. })
            && let Some((saved, Some(claim))) = self.saved.take()
        {
            let handover = Handover { begin: self.incoming.begin.clone(), saved: saved.id };
            self.receiver.handed_over.replace(Some((handover, claim)));
            return Err(error);
        }
        // The first error is the one to report. What these leave undone, the next writer does.
        if self.is_resumable() {
            let _ = self.save();
        } else {
            self.open = None;
            if self.saved.take().is_some() {
                let _ = self.receiver.begin();
            }
        }
        Err(error)
    }

    fn take_frames(&mut self, input: &Input<'_>) -> Result<End> {
        loop {
            let event = input.next()?;
            if !matches!(event, Event::Stalled) {
                match self.take_open() {
                    Ok(open) => self.open = Some(open),
                    Err(error) => {
                        input.put_back(event);
                        return Err(error);
                    }
                }
            }
            match event {
                Event::Stalled => self.save()?,
                Event::Records(records) => {
                    self.store(|builder, txn| builder.add_records(txn, &records))?;
                    input.recycle(records);
                }
                Event::Message(message) => match *message {
                    Message::Node { node } => self.store(|builder, txn| builder.add_node(txn, &node))?,
                    Message::End { end } => return Ok(end),
                    Message::Begin { .. } | Message::Shared { .. } | Message::Requires { .. } => {
                        return Err(out_of_order());
                    }
                },
                Event::Finished => return Err(out_of_order()),
            }
        }
    }

    fn store(&mut self, add: impl FnOnce(&mut Builder, &Txn) -> Result<()>) -> Result<()> {
        let open = self.take_open()?;
        let open = self.open.insert(open);
        if open.txn.room_bytes(Priority::Data) <= open.reserved_by_others {
            return Err(Error::PoolFull);
        }
        add(&mut self.builder, &open.txn)?;
        open.txn.settle()?;
        let bytes = self.builder.received.allocated_bytes;
        open.check_quota(bytes)?;
        if bytes >= open.commit_at_bytes || open.is_overdue() { self.save() } else { Ok(()) }
    }

    /// Commits what has arrived, and lets go of the write lock.
    fn save(&mut self) -> Result<()> {
        let Some(Open { mut txn, target, .. }) = self.open.take() else { return Ok(()) };
        if self.saved.is_none() {
            let is_placeholder = self.is_resumable() && !target.exists;
            let dataset = if is_placeholder {
                make_placeholder(&mut txn, self.incoming, target.nearest)?
            } else {
                target.nearest
            };
            let saved = Partial {
                id: ObjectId(txn.take_txg().0),
                dataset: self.is_resumable().then_some(dataset),
                is_placeholder,
                base: self.base,
                start: self.incoming.begin.position.clone(),
                received: Received::default(),
            };
            self.saved = Some(claim(&txn, self.incoming, saved).map(|(saved, claim)| (saved, Some(claim)))?);
        }
        if let Some((saved, _)) = &mut self.saved {
            saved.received = self.builder.received;
            partial::save(&mut txn, saved, &self.builder.pieces, self.builder.unchanged)?;
            self.builder.unchanged = self.builder.pieces.len();
        }
        txn.commit()
    }

    /// The transaction, with the target's mount paused if it has one.
    fn take_paused(&mut self) -> Result<(Option<Pause<'a>>, Open)> {
        let open = self.take_open()?;
        let (engine, id) = (self.receiver.engine, open.target.nearest);
        if !open.target.exists || engine.head(id).is_none() {
            return Ok((None, open));
        }
        self.open = Some(open);
        self.save()?;
        let (pause, txn) = engine.begin_paused(Priority::Grow, &[id])?;
        match self.enter(txn)? {
            open if open.target.nearest == id => Ok((Some(pause), open)),
            _ => Err(self.incoming.refusal("it was replaced in the meantime; try again")),
        }
    }

    fn finish(&mut self, end: &End) -> Result<()> {
        let (_pause, mut open) = self.take_paused()?;
        open.check_quota(self.builder.received.allocated_bytes)?;
        let tree =
            Arrived { root: self.builder.finish(end)?, mac: end.mac, born: self.builder.received.adopted };
        publish(
            &mut open.txn,
            self.incoming,
            open.target,
            self.saved.as_ref().map(|(saved, _)| saved.id),
            tree,
        )?;
        (self.receiver.commit)(open.txn)
    }
}

impl Open {
    fn is_overdue(&self) -> bool {
        let held = self.since.elapsed();
        held >= COMMIT_INTERVAL || (held >= TIME_SLICE && self.txn.store().is_writer_waiting())
    }

    fn check_quota(&self, received_bytes: u64) -> Result<()> {
        let exceeded = self.quota.as_ref().filter(|quota| received_bytes > quota.bytes);
        exceeded.map_or(Ok(()), |quota| Err(quota.exceeded(Catalog(&self.txn.catalog))))
    }
}

fn claim(txn: &Txn, incoming: &Incoming<'_>, partial: Partial) -> Result<(Partial, Claim)> {
    let claim = txn.store().claim(partial.id)?;
    Ok((
        partial,
        claim.ok_or_else(|| incoming.refusal("dataset is busy: another receive into it is running"))?,
    ))
}

/// The saved state that a resumed stream goes on from. Any other stream must find none.
fn resumed_state(txn: &Txn, incoming: &Incoming<'_>) -> Result<Option<(Partial, Claim)>> {
    let (catalog, name) = (Catalog(&txn.catalog), incoming.name.dataset());
    let saved = catalog.try_find(name)?.map(|id| partial::of(catalog, id)).transpose()?.flatten();
    let saved = saved.map(|saved| claim(txn, incoming, saved)).transpose()?;
    // The source may have been renamed since.
    let point = |position: &Position| (position.guid, position.txg, position.base, position.blocks);
    let reason = match (&saved, incoming.begin.is_resumed) {
        (None, false) => return Ok(None),
        (Some((own, _)), true) if point(&own.position()) == point(&incoming.begin.position) => {
            return Ok(saved);
        }
        (Some(_), true) => {
            "stopped at another point than this stream resumes from; send again with its present receive_resume_token"
        }
        (Some(_), false) => {
            "holds the partial state of a 'receive -s'; resume that with 'send -t', or discard it with 'receive -A'"
        }
        (None, true) => "has no partial state for this stream to resume; send the snapshot from its start",
    };
    Err(incoming.refusal(format!("destination '{name}' {reason}")))
}
