//! Sending snapshots and receiving them. Neither needs a key.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::sync::OnceLock;

use super::Pool;
use super::operations::Operation;
use crate::dataset::catalog::Catalog;
use crate::dataset::destroy::Doomed;
use crate::dataset::partial;
use crate::send::{self, Handover, Input, Plan, Receiver};
use crate::server::{self, Context, Job, Piece};
use crate::sharing::Table;
use crate::space::Priority;
use crate::tree::Tree;
use crate::txn::View;
use crate::{
    DatasetName, DestroyOptions, Error, Name, Progress, ReceiveOptions, Result, ResumeToken, SendOptions,
    SnapshotName, Transfer,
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
    fn outgoing(&self, plan: impl FnOnce(Catalog<'_>) -> Result<Plan>) -> Result<Outgoing> {
        let mut view = self.store.view()?;
        let catalog = self.store.pool_tree(view.root.catalog.clone());
        let plan = plan(Catalog(&catalog))?;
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
        self.outgoing(|catalog| Plan::new(catalog, snapshot, options))
    }

    /// Prepares the rest of a snapshot whose resumable receive was cut.
    pub fn resume_send(&self, token: &ResumeToken) -> Result<Outgoing> {
        self.outgoing(|catalog| Plan::resume(catalog, token))
    }

    /// Receives a stream into a dataset, or as a snapshot of another name, and
    /// calls `received` for each snapshot once it is durable.
    ///
    /// A snapshot appears whole or not at all. The write lock is held only while
    /// data arrives. `stream` is read to its end by another thread, which after
    /// a failure lives on until the read that it is in returns.
    pub fn receive(
        &self,
        target: &Name,
        options: &ReceiveOptions,
        stream: impl Read + Send + 'static,
        progress: &Progress,
        received: impl FnMut(&SnapshotName),
    ) -> Result<()> {
        options.check()?;
        // A mount's cached writes count as a modification, and must not land on what is received.
        self.gather_writes(|catalog| {
            let below = catalog
                .try_find(target.dataset())?
                .map(|_| catalog.find_all(target.dataset(), true))
                .transpose()?;
            Ok(below.into_iter().flatten().map(|(_, id)| id).collect())
        })?;
        let (input, received) = (Input::new(Box::new(stream), progress)?, RefCell::new(received));
        let receiver = self.receiver(target, options);
        let here = || receiver.run(&input, None, &mut *received.borrow_mut());
        self.here_or_there(here, |client| {
            // A receive that has begun here keeps its claim while the server goes on with it.
            let (handover, _claim) = receiver.handed_over.take().unzip();
            let operation = Operation::Receive { target: target.clone(), options: options.clone(), handover };
            let mut next = || {
                let (event, is_last) = input.next_to_forward();
                Piece { bytes: event.map(|event| server::encode(&event)), is_last }
            };
            let mut notice =
                |bytes: &[u8]| server::decode(bytes).iter().for_each(&mut *received.borrow_mut());
            self.call(
                client,
                &operation,
                None,
                Some(Job { progress, input: Some(&mut next), notice: &mut notice }),
            )
            .map(drop)
        })?;
        self.publish()
    }

    fn receiver<'a>(&'a self, top: &'a Name, options: &'a ReceiveOptions) -> Receiver<'a> {
        Receiver {
            top,
            options,
            engine: &self.engine,
            commit: Box::new(|txn| self.finish(txn)),
            handed_over: Default::default(),
        }
    }

    pub(super) fn receive_from_client(
        &self,
        target: &Name,
        options: &ReceiveOptions,
        handover: Option<Handover>,
        context: &Context<'_>,
    ) -> Result<()> {
        options.check()?;
        let input = Input::forwarded(
            context.input.clone(),
            |bytes| server::decode(bytes).map_err(Error::host),
            context.progress,
        );
        self.receiver(target, options)
            .run(&input, handover, &mut |name| (context.notice)(server::encode(name)))
    }

    /// Discards what a resumable receive has kept, and the dataset if it was the first into it.
    pub fn abort_receive(&self, name: &DatasetName) -> Result<()> {
        self.perform(&Operation::AbortReceive { name: name.clone() })
    }

    pub(super) fn abort_receive_here(&self, name: &DatasetName) -> Result<()> {
        self.change(Priority::Destroy, &format!("receive -A {name}"), |txn| {
            let catalog = Catalog(&txn.catalog);
            let saved = partial::of(catalog, catalog.find(name)?)?;
            let saved =
                saved.ok_or_else(|| Error::refused(name, "it has no resumable receive state to abort"))?;
            if txn.store().claim(saved.id)?.is_none() {
                return Err(Error::refused(name, "dataset is busy: the receive is still running"));
            } else if saved.is_placeholder {
                Doomed::dataset(catalog, name, &DestroyOptions::default())?.remove(txn)?;
            }
            partial::discard(txn, &saved)
        })
    }
}
