//! What a receive asks of the pool. A dry run has the same done to a copy of the catalog in memory.

use super::input::Input;
use super::options::ReceiveEvent;
use super::target::Incoming;
use crate::dataset::catalog::Catalog;
use crate::dataset::destroy::Doomed;
use crate::format::ids::{ObjectId, Txg};
use crate::format::stream::{Begin, End};
use crate::space::Priority;
use crate::tree::Tree;
use crate::txn::Txn;
use crate::{DatasetName, Result};

/// A catalog that is being changed.
pub(super) trait Stage {
    fn catalog(&self) -> Catalog<'_>;

    /// For changes that concern nothing but the catalog.
    fn tree(&mut self) -> &mut Tree;

    /// `None` in a dry run, which leaves out properties and holds.
    fn txn(&mut self) -> Option<&mut Txn>;

    /// Every dataset and snapshot has an earlier txg.
    fn now(&self) -> Txg;

    /// Whether a dataset or snapshot is mounted, shared or being written.
    fn is_in_use(&self, id: ObjectId) -> bool;

    /// Makes an empty, plain file system.
    fn create(&mut self, parent: ObjectId, name: &DatasetName) -> Result<ObjectId>;

    fn promote(&mut self, clone: ObjectId) -> Result<()>;

    fn destroy(&mut self, doomed: Doomed) -> Result<()>;
}

/// A change to a stage, which lists what it has done.
pub(super) type Edit<'a> = &'a mut dyn FnMut(&mut dyn Stage, &mut Vec<ReceiveEvent>) -> Result<()>;

/// A snapshot that has been received.
pub(super) struct Taken {
    pub dataset: ObjectId,
    pub snapshot: ObjectId,
    /// Whether its base is another dataset's snapshot.
    pub has_other_origin: bool,
    pub end: End,
    pub events: Vec<ReceiveEvent>,
}

pub(super) trait Destination {
    /// Makes a change that is logged as `command`, and returns its events once it is durable.
    fn edit(&self, priority: Priority, command: &str, edit: Edit<'_>) -> Result<Vec<ReceiveEvent>>;

    /// Receives a snapshot's frames. After a failure, `input` is still before their `End`.
    ///
    /// `saved` is the state that an earlier call has left in the catalog, when a server took over the pool.
    fn take(&self, incoming: &Incoming<'_>, input: &Input<'_>, saved: &mut Option<ObjectId>)
    -> Result<Taken>;

    /// Reads what is left of the frames of a snapshot that is not received.
    fn pass_over(&self, begin: &Begin, input: &Input<'_>) -> Result<End>;

    /// Lets go of whatever was kept for the stream's later references.
    fn end_stream(&self);
}
