//! Sending snapshots and receiving them. Neither needs a key.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::sync::OnceLock;

use super::Pool;
use super::operations::Operation;
use crate::dataset::catalog::Catalog;
use crate::dataset::destroy::Doomed;
use crate::dataset::partial;
use crate::send::{self, Handover, Input, Plan, PoolWriter, Receiver, Rehearsal};
use crate::server::{self, Context, Job, Piece};
use crate::sharing::Table;
use crate::space::Priority;
use crate::tree::Tree;
use crate::txn::View;
use crate::{
    Condition, DatasetName, DestroyOptions, Error, Name, Progress, ReceiveEvent, ReceiveOptions, Result,
    ResumeToken, SendOptions, SnapshotName, Transfer,
};

/// A stream of more snapshots than this pins all of the pool as it was, since each pin is a lock.
const MAX_PINNED_SNAPSHOTS: usize = 256;

/// A stream that is ready to be written. Like a [`Reader`](crate::Reader), it
/// sees the pool as of one commit, and neither waits for writers nor holds them up.
pub struct Outgoing {
    catalog: Tree,
    counts: Table,
    plan: Plan,
    threads: usize,
    measured_bytes: OnceLock<u64>,
    _view: View,
}

impl Outgoing {
    /// The descendants that are left out, with all beneath them, because they lack the snapshot.
    pub fn skipped(&self) -> &[DatasetName] {
        self.plan.skipped()
    }

    /// Visits each snapshot of the stream, and returns the stream's exact size. It reads only metadata.
    pub fn measure(&self, mut visit: impl FnMut(&Transfer) -> Result<()>) -> Result<u64> {
        let bytes = send::measure(Catalog(&self.catalog), &self.counts, &self.plan, &mut visit)?;
        Ok(*self.measured_bytes.get_or_init(|| bytes))
    }

    /// Writes the stream, in large vectored writes. It stops at the first damaged block.
    /// `progress` gets a total only if the stream has been measured.
    pub fn write_to(&self, stream: &mut dyn Write, progress: &Progress) -> Result<()> {
        progress.expect_bytes(self.measured_bytes.get().copied().unwrap_or(0));
        send::write(Catalog(&self.catalog), &self.counts, &self.plan, self.threads, stream, progress)
    }
}

impl Pool {
    fn outgoing(&self, plan: impl FnOnce(Catalog<'_>, bool) -> Result<Plan>) -> Result<Outgoing> {
        let mut view = self.store.view()?;
        let catalog = self.store.pool_tree(view.root.catalog.clone());
        let plan = plan(Catalog(&catalog), view.root.sharing.counts.is_some())?;
        // A stream that nobody reads then keeps the space of its own snapshots, and no other.
        if let Some(snapshots) = plan.snapshots(Catalog(&catalog), MAX_PINNED_SNAPSHOTS)? {
            view.narrow(&self.store, &catalog, &snapshots)?;
        }
        Ok(Outgoing {
            plan,
            catalog,
            counts: self.store.sharing_table(&view.root.sharing),
            threads: self.threads,
            measured_bytes: OnceLock::new(),
            _view: view,
        })
    }

    /// Prepares the stream of a snapshot. Its blocks go as they are stored, so encrypted ones stay so.
    pub fn send(&self, snapshot: &SnapshotName, options: &SendOptions) -> Result<Outgoing> {
        self.outgoing(|catalog, has_shared| Plan::new(catalog, snapshot, options, has_shared))
    }

    /// Prepares the rest of a snapshot whose resumable receive was cut.
    pub fn resume_send(&self, token: &ResumeToken) -> Result<Outgoing> {
        self.resume_send_with(token, &SendOptions::default())
    }

    /// The same, with the options that a token does not record: `holds` and `received_properties`.
    pub fn resume_send_with(&self, token: &ResumeToken, options: &SendOptions) -> Result<Outgoing> {
        self.outgoing(|catalog, has_shared| Plan::resume(catalog, token, options, has_shared))
    }

    /// Receives a stream into a dataset, or as a snapshot of another name, and
    /// calls `received` for each snapshot once it is durable.
    ///
    /// A snapshot appears whole or not at all. The write lock is held only while
    /// data arrives. `stream` is read to its end by another thread, which after
    /// a failure lives on until the read that it is in returns.
    ///
    /// If some datasets of a recursive stream cannot be received, the others still are, and the first error is returned.
    pub fn receive(
        &self,
        target: &Name,
        options: &ReceiveOptions,
        stream: impl Read + Send + 'static,
        progress: &Progress,
        mut received: impl FnMut(&SnapshotName),
    ) -> Result<()> {
        let mut first = None;
        let outcome = self.receive_reporting(target, options, stream, progress, |event| match event {
            ReceiveEvent::Received { name, .. } => received(&name),
            ReceiveEvent::Failed { error, .. } => drop(first.get_or_insert(error)),
            _ => {}
        });
        first.map_or(outcome, Err)
    }

    /// As [`Self::receive`], and tells `report` of all that it does. A dataset of a recursive stream
    /// that fails is reported, and the error that is returned in the end only counts those.
    pub fn receive_reporting(
        &self,
        target: &Name,
        options: &ReceiveOptions,
        stream: impl Read + Send + 'static,
        progress: &Progress,
        report: impl FnMut(ReceiveEvent),
    ) -> Result<()> {
        options.check()?;
        if options.dry_run {
            return self.rehearse(target, options, &Input::new(Box::new(stream), progress)?, report);
        }
        // A mount's cached writes count as a modification, and must not land on what is received.
        self.gather_writes(|catalog| {
            let below = catalog
                .try_find(target.dataset())?
                .map(|_| catalog.find_all(target.dataset(), true))
                .transpose()?;
            Ok(below.into_iter().flatten().map(|(_, id)| id).collect())
        })?;
        let (input, report) = (Input::new(Box::new(stream), progress)?, RefCell::new(report));
        // A receive that has begun here keeps its claims while the server goes on with it.
        let writer = PoolWriter::new(&self.engine, |txn| self.finish(txn));
        let receiver = RefCell::new(Receiver::new(target, options, &writer, Handover::default()));
        let here = || receiver.borrow_mut().run(&input, &mut *report.borrow_mut());
        let outcome = self.here_or_there(here, |client| {
            let handover = Box::new(std::mem::take(&mut receiver.borrow_mut().state));
            let operation = Operation::Receive { target: target.clone(), options: options.clone(), handover };
            let mut next = || {
                let (event, is_last) = input.next_to_forward();
                Piece { bytes: event.map(|event| server::encode(&event)), is_last }
            };
            let mut notice =
                |bytes: &[u8]| server::decode(bytes).into_iter().for_each(&mut *report.borrow_mut());
            self.call(
                client,
                &operation,
                None,
                Some(Job { progress, input: Some(&mut next), notice: &mut notice }),
            )
            .map(drop)
        });
        match outcome {
            Ok(()) => self.publish(),
            // The datasets that have arrived belong in the bucket, whatever became of the others.
            Err(error @ Error::Refused { .. }) => self.publish().and(Err(error)),
            failed => failed,
        }
    }

    fn rehearse(
        &self,
        target: &Name,
        options: &ReceiveOptions,
        input: &Input<'_>,
        mut report: impl FnMut(ReceiveEvent),
    ) -> Result<()> {
        let (in_use, view) = (self.mounted().into_iter().map(|mount| mount.id).collect(), self.store.view()?);
        let rehearsal =
            Rehearsal::new(self.store.pool_tree(view.root.catalog.clone()), view.root.txg, in_use);
        Receiver::dry(target, options, &rehearsal).run(input, &mut report)
    }

    pub(super) fn receive_from_client(
        &self,
        target: &Name,
        options: &ReceiveOptions,
        handover: Handover,
        context: &Context<'_>,
    ) -> Result<()> {
        options.check()?;
        let input = Input::forwarded(
            context.input.clone(),
            |bytes| server::decode(bytes).map_err(Error::host),
            context.progress,
        );
        let writer = PoolWriter::new(&self.engine, |txn| self.finish(txn));
        Receiver::new(target, options, &writer, handover)
            .run(&input, &mut |event| (context.notice)(server::encode(&event)))
    }

    /// Discards what a resumable receive has kept, and the dataset if it was the first into it.
    pub fn abort_receive(&self, name: &DatasetName) -> Result<()> {
        self.perform(&Operation::AbortReceive { name: name.clone() })
    }

    pub(super) fn abort_receive_here(&self, name: &DatasetName) -> Result<()> {
        self.change(Priority::Destroy, &format!("receive -A {name}"), |txn| {
            let catalog = Catalog(&txn.catalog);
            let saved = partial::any_of(catalog, catalog.find(name)?)?;
            let saved = saved.ok_or_else(|| Error::refused(name, Condition::NoPartialReceive.text()))?;
            if txn.store().claim(saved.id)?.is_none() {
                return Err(Error::refused(name, "dataset is busy: the receive is still running"));
            } else if saved.is_placeholder && catalog.find_all(name, true)?.len() > 1 {
                // What has been received beneath it stays, and it waits for its stream to come again.
                let id = catalog.find(name)?;
                if saved.is_awaiting() {
                    let remedy = "receive its stream again, or destroy it with them";
                    return Err(Error::refused(
                        name,
                        format!("it only holds the datasets beneath it; {remedy}"),
                    ));
                }
                partial::await_stream(&mut txn.catalog, id)?;
            } else if saved.is_placeholder {
                Doomed::dataset(catalog, name, &DestroyOptions::default())?.remove(txn)?;
            }
            partial::discard(txn, &saved)
        })
    }
}
