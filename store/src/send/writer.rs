//! The pool as the destination of a receive.

use std::time::Instant;

use super::builder::{Builder, MAX_PIECES};
use super::destination::{Destination, Edit, Taken};
use super::input::{Blocks, Input, Part};
use super::options::ReceiveEvent;
use super::session::Session;
use super::target::Incoming;
use super::transactions::{Transactions, is_overdue};
use crate::Result;
use crate::dataset::{history, partial};
use crate::engine::Engine;
use crate::format::catalog::{Partial, Received};
use crate::format::ids::ObjectId;
use crate::format::stream::{Begin, End};
use crate::space::{Freed, Priority};
use crate::txn::Txn;

pub(crate) struct PoolWriter<'a>(Transactions<'a>);

/// Records of a snapshot that is passed over, which the stream may refer to later. They are stored as an
/// unfinished receive that cannot be resumed, and so are freed once its claim ends, even by a crash.
struct Kept {
    txn: Txn,
    builder: Builder,
    since: Instant,
}

impl<'a> PoolWriter<'a> {
    /// `commit` commits, and finishes whatever freeing is left.
    pub(crate) fn new(engine: &'a Engine, commit: impl Fn(Txn) -> Result<()> + 'a) -> Self {
        Self(Transactions { engine, commit: Box::new(commit), claims: Default::default() })
    }

    fn start_keeping(&self, begin: &Begin) -> Result<Kept> {
        let builder = Builder::new(Vec::new(), Received::default(), begin);
        Ok(Kept { txn: self.0.begin()?, builder, since: Instant::now() })
    }

    fn save(&self, begin: &Begin, kept: Option<Kept>) -> Result<()> {
        let Some(Kept { mut txn, builder, .. }) = kept else { return Ok(()) };
        let (id, start, received) = (ObjectId(txn.take_txg().0), begin.position.clone(), builder.received);
        self.0.claim(&txn, id)?;
        let state = Partial { id, dataset: None, is_placeholder: false, base: None, start, received };
        unless_full(partial::save(&mut txn, &state, &builder.pieces, 0).and_then(|()| txn.commit()))
    }
}

/// A record that cannot be kept fails only the datasets that turn out to need it.
fn unless_full(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if error.is_out_of_space() { Ok(()) } else { Err(error) })
}

impl Destination for PoolWriter<'_> {
    fn edit(&self, priority: Priority, command: &str, edit: Edit<'_>) -> Result<Vec<ReceiveEvent>> {
        let (mut txn, mut events) = (self.0.engine.begin(priority, Freed::GoesBack)?, Vec::new());
        let before = (txn.base().generation, txn.catalog.edits());
        edit(&mut txn, &mut events)?;
        if before != (txn.base().generation, txn.catalog.edits()) {
            history::record(&mut txn.catalog, command)?;
            (self.0.commit)(txn)?;
        }
        Ok(events)
    }

    fn take(
        &self,
        incoming: &Incoming<'_>,
        input: &Input<'_>,
        saved: &mut Option<ObjectId>,
    ) -> Result<Taken> {
        Session::start(&self.0, incoming, *saved)?.run(input, saved)
    }

    fn pass_over(&self, begin: &Begin, input: &Input<'_>) -> Result<End> {
        let mut kept: Option<Kept> = None;
        loop {
            let part = input.next_part()?;
            let recurs =
                matches!(&part, Part::Blocks(Blocks::Records(it)) if it.notes.iter().any(|note| note.recurs));
            if recurs && kept.is_none() {
                match self.start_keeping(begin) {
                    Ok(new) => kept = Some(new),
                    Err(error) => {
                        input.put_back(part);
                        return Err(error);
                    }
                }
            }
            match part {
                Part::End(end) => return self.save(begin, kept).map(|()| end),
                Part::Stalled => self.save(begin, kept.take())?,
                Part::Blocks(blocks) => {
                    if let (Blocks::Records(records), Some(Kept { txn, builder, .. })) = (&blocks, &mut kept)
                    {
                        unless_full(builder.add_recurring(txn, records).and_then(|()| txn.settle()))?;
                    }
                    input.recycle(blocks);
                    let is_due = |it: &mut Kept| {
                        it.builder.pieces.len() > MAX_PIECES / 2 || is_overdue(&it.txn, it.since)
                    };
                    self.save(begin, kept.take_if(is_due))?;
                }
            }
        }
    }

    fn end_stream(&self) {
        if !self.0.claims.take().is_empty() {
            // A transaction begins by freeing them. Should this one fail, the next writer does.
            let _ = self.0.begin();
        }
    }
}
