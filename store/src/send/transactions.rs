//! The transactions of a receive, and its claims on what it has saved in the catalog.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::destination::Stage;
use super::publish::make_empty;
use crate::dataset::catalog::Catalog;
use crate::dataset::clones;
use crate::dataset::destroy::Doomed;
use crate::engine::Engine;
use crate::format::ids::{ObjectId, Txg};
use crate::space::{Freed, Priority};
use crate::tree::Tree;
use crate::txn::{Claim, TIME_SLICE, Txn};
use crate::{DatasetName, Result};

/// The longest that other writers wait, and the most work that a crash can undo.
const COMMIT_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Transactions<'a> {
    pub engine: &'a Engine,
    /// Commits, and finishes whatever freeing is left.
    pub commit: Box<dyn Fn(Txn) -> Result<()> + 'a>,
    /// Nobody else touches an unfinished receive that is claimed here. After a handover, the client keeps its claims.
    pub claims: RefCell<HashMap<ObjectId, Claim>>,
}

impl Transactions<'_> {
    pub(super) fn begin(&self) -> Result<Txn> {
        self.engine.begin(Priority::Grow, Freed::GoesBack)
    }

    /// False if another receive has it.
    pub(super) fn claim(&self, txn: &Txn, partial: ObjectId) -> Result<bool> {
        let claim = txn.store().claim(partial)?;
        Ok(claim.map(|claim| self.claims.borrow_mut().insert(partial, claim)).is_some())
    }

    pub(super) fn release(&self, partial: ObjectId) {
        self.claims.borrow_mut().remove(&partial);
    }
}

/// Whether a transaction that began at `since` should give up the write lock.
pub(super) fn is_overdue(txn: &Txn, since: Instant) -> bool {
    let held = since.elapsed();
    held >= COMMIT_INTERVAL || (held >= TIME_SLICE && txn.store().is_writer_waiting())
}

impl Stage for Txn {
    fn catalog(&self) -> Catalog<'_> {
        Catalog(&self.catalog)
    }

    fn tree(&mut self) -> &mut Tree {
        &mut self.catalog
    }

    fn txn(&mut self) -> Option<&mut Txn> {
        Some(self)
    }

    fn now(&self) -> Txg {
        self.txg()
    }

    fn is_in_use(&self, id: ObjectId) -> bool {
        !self.store().users.of(id).is_empty()
    }

    fn create(&mut self, parent: ObjectId, name: &DatasetName) -> Result<ObjectId> {
        make_empty(self, parent, name)
    }

    fn promote(&mut self, clone: ObjectId) -> Result<()> {
        clones::promote_beyond_quota(self, clone)
    }

    fn destroy(&mut self, doomed: Doomed) -> Result<()> {
        doomed.remove(self)
    }
}
