//! Receiving one snapshot, over as many transactions as it takes.

use std::time::Instant;

use super::builder::Builder;
use super::destination::Taken;
use super::input::{Blocks, Input, Part};
use super::publish::{Arrived, make_placeholder, publish};
use super::target::{Incoming, Target};
use super::transactions::{Transactions, is_overdue};
use crate::dataset::accounting::{self, Allowance};
use crate::dataset::catalog::Catalog;
use crate::dataset::partial;
use crate::engine::Pause;
use crate::format::catalog::{Partial, Received};
use crate::format::feature::COPIES;
use crate::format::ids::ObjectId;
use crate::format::pointer::Copies;
use crate::format::stream::End;
use crate::space::Priority;
use crate::txn::Txn;
use crate::{Condition, Error, Result};

/// A commit is also due after this many times the bytes that a tree may keep in memory.
const BUDGETS_PER_COMMIT: u64 = 256;

/// A transaction in which the target has been checked.
struct Open {
    txn: Txn,
    target: Target,
    quota: Option<Allowance>,
    reserved_by_others: u64,
    since: Instant,
    commit_at_bytes: u64,
}

pub(super) struct Session<'a> {
    pool: &'a Transactions<'a>,
    incoming: &'a Incoming<'a>,
    base: Option<ObjectId>,
    builder: Builder,
    open: Option<Open>,
    /// Its state in the catalog, which is claimed.
    saved: Option<Partial>,
    /// Whether it has stored records that later datasets of the stream may refer to.
    is_relied_on: bool,
}

fn claim(pool: &Transactions<'_>, txn: &Txn, incoming: &Incoming<'_>, id: ObjectId) -> Result<()> {
    let busy = || incoming.refusal("dataset is busy: another receive into it is running");
    pool.claim(txn, id)?.then_some(()).ok_or_else(busy)
}

impl<'a> Session<'a> {
    /// `handed_over` is the state of a session that was under way when a server started.
    pub(super) fn start(
        pool: &'a Transactions<'a>,
        incoming: &'a Incoming<'a>,
        handed_over: Option<ObjectId>,
    ) -> Result<Self> {
        let txn = pool.begin()?;
        let catalog = Catalog(&txn.catalog);
        let saved = match handed_over {
            Some(id) => {
                Some(partial::all(catalog).flatten().find(|partial| partial.id == id).ok_or_else(|| {
                    incoming.refusal("what had been received was discarded in the meantime; start again")
                })?)
            }
            None => {
                let found = incoming.partial(catalog)?;
                found.iter().try_for_each(|found| claim(pool, &txn, incoming, found.id))?;
                incoming.check_resumes(found.as_ref()).map(|()| found)?
            }
        };
        let base = saved
            .as_ref()
            .map_or_else(|| incoming.target(catalog).map(|it| it.base), |saved| Ok(saved.base))?;
        let (pieces, received) = match &saved {
            Some(saved) => (partial::pieces(catalog, saved.id).collect::<Result<_>>()?, saved.received),
            None => (Vec::new(), Received::default()),
        };
        let builder = Builder::new(pieces, received, &incoming.begin);
        let mut session = Self { pool, incoming, base, builder, open: None, saved, is_relied_on: false };
        let mut open = session.enter(txn)?;
        let catalog = Catalog(&open.txn.catalog);
        session.builder.open_trees(catalog, base, open.target.lender)?;
        session.builder.dedup = incoming.dedups(catalog, open.target)?;
        session.builder.copies = incoming.copies(catalog, open.target)?;
        if session.builder.copies > Copies::ONE {
            // Blocks are committed before the property that asks for their copies.
            open.txn.root.write_features.add(COPIES);
        }
        session.open = Some(open);
        Ok(session)
    }

    fn enter(&self, txn: Txn) -> Result<Open> {
        let catalog = Catalog(&txn.catalog);
        let target = self.incoming.target(catalog)?;
        let resumable = if target.exists { partial::of(catalog, target.nearest)? } else { None };
        let own = self.saved.as_ref().filter(|saved| saved.dataset.is_some());
        let has_lost_lender = self.builder.lender.is_some() && target.lender.is_none();
        if target.base != self.base || resumable.as_ref() != own || has_lost_lender {
            return Err(self.incoming.refusal(Condition::ChangedDuringReceive.text()));
        }
        let lineage = self.incoming.limited_lineage(catalog, target.nearest)?;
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
        self.open.take().map_or_else(|| self.enter(self.pool.begin()?), Ok)
    }

    fn is_resumable(&self) -> bool {
        self.saved.as_ref().map_or(self.incoming.options.resumable, |saved| saved.dataset.is_some())
    }

    /// If a server has started, it leaves in `handed_over` the state that the server must go on from.
    pub(super) fn run(mut self, input: &Input<'_>, handed_over: &mut Option<ObjectId>) -> Result<Taken> {
        let outcome = self.take_frames(input);
        if let Err(error) = &outcome {
            if matches!(error, Error::Served { .. }) {
                *handed_over = self.saved.map(|saved| saved.id);
                return outcome;
            }
            // The first error is the one to report. What these leave undone, the next writer does.
            if self.is_resumable() || self.is_relied_on {
                let _ = self.save();
            }
            self.open = None;
            if self.is_relied_on && !self.is_resumable() {
                // The claim keeps its records until the stream ends.
                return outcome;
            }
        }
        if let Some(saved) = &self.saved {
            self.pool.release(saved.id);
            if outcome.is_err() && !self.is_resumable() {
                let _ = self.pool.begin();
            }
        }
        outcome
    }

    fn take_frames(&mut self, input: &Input<'_>) -> Result<Taken> {
        loop {
            match input.next_part()? {
                Part::Stalled => self.save()?,
                Part::Blocks(blocks) => match self.take_open() {
                    Ok(open) => self.store(open, &blocks).map(|()| input.recycle(blocks))?,
                    Err(error) => {
                        input.put_back(Part::Blocks(blocks));
                        return Err(error);
                    }
                },
                Part::End(end) => return self.finish(&end).inspect_err(|_| input.put_back(Part::End(end))),
            }
        }
    }

    fn store(&mut self, open: Open, blocks: &Blocks) -> Result<()> {
        let open = self.open.insert(open);
        if open.txn.room_bytes(Priority::Data) <= open.reserved_by_others {
            return Err(Error::PoolFull);
        }
        self.is_relied_on |= self.incoming.is_followed
            && matches!(blocks, Blocks::Records(records) if records.notes.iter().any(|note| note.recurs));
        self.builder.add(Some(&open.txn), blocks)?;
        open.txn.settle()?;
        let bytes = self.builder.received.allocated_bytes;
        open.check_quota(bytes)?;
        if bytes >= open.commit_at_bytes || is_overdue(&open.txn, open.since) { self.save() } else { Ok(()) }
    }

    /// Commits what has arrived, and lets go of the write lock.
    fn save(&mut self) -> Result<()> {
        let Some(Open { mut txn, target, .. }) = self.open.take() else { return Ok(()) };
        if self.saved.is_none() {
            let (dataset, is_placeholder) = match (self.is_resumable(), target.exists) {
                (false, _) => (None, false),
                (true, false) => (Some(make_placeholder(&mut txn, self.incoming, target.nearest)?), true),
                (true, true) => {
                    (Some(target.nearest), partial::stop_awaiting(&mut txn.catalog, target.nearest)?)
                }
            };
            let (id, start) = (ObjectId(txn.take_txg().0), self.incoming.begin.position.clone());
            claim(self.pool, &txn, self.incoming, id)?;
            self.saved = Some(Partial {
                id,
                dataset,
                is_placeholder,
                base: self.base,
                start,
                received: Received::default(),
            });
        }
        if let Some(saved) = &mut self.saved {
            saved.received = self.builder.received;
            partial::save(&mut txn, saved, &self.builder.pieces, self.builder.unchanged)?;
            self.builder.unchanged = self.builder.pieces.len();
        }
        txn.commit()
    }

    /// The transaction, with the target's mount paused if it has one.
    fn take_paused(&mut self) -> Result<(Option<Pause<'a>>, Open)> {
        if self.is_relied_on {
            // If publishing fails, its transaction is lost.
            self.save()?;
        }
        let open = self.take_open()?;
        let (engine, id) = (self.pool.engine, open.target.nearest);
        if !open.target.exists || engine.head(id).is_none() {
            return Ok((None, open));
        }
        self.open = Some(open);
        self.save()?;
        let (pause, txn) = engine.begin_paused(Priority::Grow, &[id])?;
        match self.enter(txn)? {
            open if open.target.nearest == id => Ok((Some(pause), open)),
            _ => Err(self.incoming.refusal(Condition::ReplacedMeanwhile.text())),
        }
    }

    fn finish(&mut self, end: &End) -> Result<Taken> {
        let (_pause, mut open) = self.take_paused()?;
        open.check_quota(self.builder.received.allocated_bytes)?;
        let tree =
            Arrived { root: self.builder.finish(end)?, mac: end.mac, born: self.builder.received.adopted };
        let saved = self.saved.as_ref().map(|saved| saved.id);
        let (dataset, snapshot) = publish(&mut open.txn, self.incoming, open.target, saved, tree)?;
        let has_other_origin =
            self.base.is_some() && Catalog(&open.txn.catalog).dataset(dataset)?.origin == self.base;
        (self.pool.commit)(open.txn)?;
        Ok(Taken { dataset, snapshot, has_other_origin, end: end.clone(), events: Vec::new() })
    }
}

impl Open {
    fn check_quota(&self, received_bytes: u64) -> Result<()> {
        let exceeded = self.quota.as_ref().filter(|quota| received_bytes > quota.bytes);
        exceeded.map_or(Ok(()), |quota| Err(quota.exceeded(Catalog(&self.txn.catalog))))
    }
}
