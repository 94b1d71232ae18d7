//! Deciding which of a snapshot's records need not cross the wire, because the receiver has their bytes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::base::BaseTree;
use super::plan::Step;
use crate::device::Vdev;
use crate::format::ids::{Address, Txg};
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::format::sharing::{Count, Hint};
use crate::format::stream::Borrow;
use crate::sharing::Table;
use crate::tree::{Flow, NodeReader, Place, Visitor, walk};
use crate::{Error, Result};

/// The most records of one snapshot that are looked for in its base.
const MAX_WANTED: usize = 1 << 21;
/// A search of the base reads this much of its nodes, and as much again as there is of the records that it wants.
const SEARCH_BYTES: u64 = 256 << 20;

/// How one record goes.
pub(super) enum Form {
    /// Its bytes are sent. `recurs` is true if they may be referred to later.
    Whole {
        hint: Option<Hint>,
        recurs: bool,
    },
    Repeat(Hint),
    Borrow(Borrow),
}

/// The shared blocks that a stream has carried so far, as a sparse bitmap of their addresses.
#[derive(Default)]
pub(super) struct Carried(HashMap<u64, u64>);

impl Carried {
    fn contains(&self, Address(unit): Address) -> bool {
        self.0.get(&(unit / 64)).is_some_and(|bits| bits >> (unit % 64) & 1 == 1)
    }

    fn insert(&mut self, Address(unit): Address) {
        *self.0.entry(unit / 64).or_default() |= 1 << (unit % 64);
    }
}

/// Chooses the forms of one snapshot's records.
pub(super) struct Chooser<'a> {
    counts: &'a Table,
    carried: &'a mut Carried,
    lender: Option<BaseTree>,
    is_spare: bool,
    /// Where the lender has the deduplicated records that the snapshot has gained references to.
    found: HashMap<Address, Key>,
}

impl<'a> Chooser<'a> {
    pub(super) fn new(
        vdev: &Arc<Vdev>,
        counts: &'a Table,
        carried: &'a mut Carried,
        step: &Step,
    ) -> Result<Self> {
        let lender = step.lender.clone().map(|root| BaseTree::new(vdev.clone(), root));
        let mut chooser = Self { counts, carried, lender, is_spare: step.is_spare, found: HashMap::new() };
        if let Some(root) = step.lender.as_ref().filter(|_| !step.is_spare) {
            chooser.search(&NodeReader::new(vdev.clone(), None), step, root)?;
        }
        Ok(chooser)
    }

    /// If its count cannot be read, a record is still sent, and merely arrives unshared.
    fn count(&self, pointer: &Pointer) -> Option<Count> {
        self.counts.get(pointer.local.placement.address()).ok().flatten()
    }

    fn is_lent(&mut self, key: Key, pointer: &Pointer) -> bool {
        let lent = self.lender.as_mut().and_then(|lender| lender.record(key).ok().flatten());
        lent.is_some_and(|it| {
            it.portable == pointer.portable && it.local.placement == pointer.local.placement
        })
    }

    /// A count does not say where its references are, so those in the base are found by walking it.
    fn search(&mut self, reader: &NodeReader, step: &Step, base_root: &Pointer) -> Result<()> {
        let (base, mut wanted) = (step.base_txg(), HashSet::new());
        let (mut oldest, mut budget_bytes) = (base, SEARCH_BYTES);
        let mut note = |_, pointer: &Pointer| {
            let address = pointer.local.placement.address();
            if let Some(count) = self.count(pointer).filter(|it| it.written <= base && it.references > 1)
                && !self.carried.contains(address)
                && !count.source.is_some_and(|key| self.is_lent(key, pointer))
                && wanted.insert(address)
            {
                oldest = oldest.min(count.written);
                budget_bytes += pointer.local.placement.allocated_bytes();
            }
            wanted.len() < MAX_WANTED
        };
        Scan { born_from: base.next(), budget_bytes: u64::MAX, visit: &mut note }
            .run(reader, &step.version.root)?;
        if wanted.is_empty() {
            return Ok(());
        }
        let mut find = |key, pointer: &Pointer| {
            let address = pointer.local.placement.address();
            self.found.extend(wanted.take(&address).map(|address| (address, key)));
            !wanted.is_empty()
        };
        Scan { born_from: oldest, budget_bytes, visit: &mut find }.run(reader, base_root)
    }

    /// Call it for every record of the snapshot in turn, even for those that a resumed stream skips.
    pub(super) fn choose(&mut self, key: Key, pointer: &Pointer) -> Form {
        let (address, count) = (pointer.local.placement.address(), self.count(pointer));
        let source = count.as_ref().and_then(|count| count.source);
        let places = [self.is_spare.then_some(key), self.found.get(&address).copied(), source];
        let recurs = count.as_ref().is_some_and(|count| count.references > 1);
        let hint = count.map(Hint::from);
        if let Some(key) = places.into_iter().flatten().find(|&key| self.is_lent(key, pointer)) {
            return Form::Borrow(Borrow { key, portable: pointer.portable.clone(), hint });
        }
        match hint {
            Some(hint) if self.carried.contains(address) => Form::Repeat(hint),
            hint => {
                if recurs {
                    self.carried.insert(address);
                }
                Form::Whole { hint, recurs }
            }
        }
    }
}

/// Visits the records that were born from a txg on, until `visit` returns false or the budget for nodes is spent.
struct Scan<'a> {
    born_from: Txg,
    budget_bytes: u64,
    visit: &'a mut dyn FnMut(Key, &Pointer) -> bool,
}

impl Scan<'_> {
    fn run(mut self, reader: &NodeReader, root: &Pointer) -> Result<()> {
        walk(reader, root, &mut self).map(drop)
    }
}

impl Visitor for Scan<'_> {
    fn enter(&mut self, pointer: &Pointer, _: &Place) -> Result<Flow> {
        if self.budget_bytes == 0 {
            return Ok(Flow::Stop);
        } else if pointer.birth() < self.born_from {
            return Ok(Flow::Skip);
        }
        self.budget_bytes = self.budget_bytes.saturating_sub(pointer.local.placement.bytes.into());
        Ok(Flow::Descend)
    }

    fn record(&mut self, key: Key, pointer: &Pointer) -> Result<()> {
        if pointer.birth() >= self.born_from && !(self.visit)(key, pointer) {
            self.budget_bytes = 0;
        }
        Ok(())
    }

    fn leave(&mut self, _: &Pointer, _: &[u8]) -> Result<()> {
        Ok(())
    }

    /// What is not found is sent.
    fn lost(&mut self, _: &Pointer, _: &Place, error: Error) -> Result<()> {
        if error.is_damage() { Ok(()) } else { Err(error) }
    }
}
