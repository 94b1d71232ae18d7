//! What unfinished receives have stored, and disposing of it.
//!
//! Their blocks belong to no dataset. A block that is born after the receive's
//! base is reached from exactly one of its pieces.

use super::catalog::Catalog;
use super::reclaim;
use crate::format::catalog::{Job, Kind, POOL, Partial, Piece};
use crate::format::ids::{ObjectId, Txg};
use crate::format::node::Key;
use crate::format::pointer::{Local, Pointer};
use crate::format::wire::ensure;
use crate::tree::{Flow, NodeReader, Place, Tree, Visitor, walk};
use crate::txn::Txn;
use crate::{Condition, Error, Result};

pub(crate) fn all<'a>(catalog: Catalog<'a>) -> impl Iterator<Item = Result<Partial>> + use<'a> {
    catalog.0.range(Kind::Partial.of(POOL).onwards()).map(|item| {
        let item = item?;
        let partial: Partial = item.value.decode()?;
        // It is removed by its id, so clean-up would find one under any other key for ever.
        ensure(partial.id.0 == item.key.index, "unfinished receive")?;
        Ok(partial)
    })
}

pub(crate) fn pieces<'a>(
    catalog: Catalog<'a>,
    partial: ObjectId,
) -> impl Iterator<Item = Result<Piece>> + use<'a> {
    catalog.0.range(Kind::Piece.of(partial).onwards()).map(|item| item?.value.decode())
}

/// The receive into a dataset that can be resumed.
pub(crate) fn of(catalog: Catalog<'_>, dataset: ObjectId) -> Result<Option<Partial>> {
    Ok(any_of(catalog, dataset)?.filter(|partial| !partial.is_awaiting()))
}

/// The same, or the record of a placeholder whose stream has not begun.
pub(crate) fn any_of(catalog: Catalog<'_>, dataset: ObjectId) -> Result<Option<Partial>> {
    all(catalog)
        .find(|partial| !partial.as_ref().is_ok_and(|partial| partial.dataset != Some(dataset)))
        .transpose()
}

pub(crate) fn is_placeholder(catalog: Catalog<'_>, dataset: ObjectId) -> Result<bool> {
    Ok(any_of(catalog, dataset)?.is_some_and(|partial| partial.is_placeholder))
}

/// Makes an empty dataset a placeholder for one whose stream is yet to come. The record takes the dataset's id.
pub(crate) fn await_stream(catalog: &mut Tree, dataset: ObjectId) -> Result<()> {
    let (start, received) = Default::default();
    let partial =
        Partial { id: dataset, dataset: Some(dataset), is_placeholder: true, base: None, start, received };
    catalog.put(Kind::Partial.of(POOL).at(dataset.0), &partial)
}

/// Undoes [`await_stream`]. False if the dataset was not awaiting its stream.
pub(crate) fn stop_awaiting(catalog: &mut Tree, dataset: ObjectId) -> Result<bool> {
    Ok(catalog.remove(Kind::Partial.of(POOL).at(dataset.0))?.is_some())
}

/// Refuses a dataset that is only a placeholder for one that is still being received.
pub(crate) fn check_complete(catalog: Catalog<'_>, dataset: ObjectId) -> Result<()> {
    let Some(partial) = any_of(catalog, dataset)?.filter(|partial| partial.is_placeholder) else {
        return Ok(());
    };
    let name = catalog.name_of(dataset)?;
    let reason = match partial.is_awaiting() {
        true => Condition::AwaitsStream.with(&[&name]),
        false => Condition::PartlyReceived.with(&[&name]),
    };
    Err(Error::refused(&name, reason))
}

/// Stores a receive's state. Its first `unchanged` pieces are stored already.
pub(crate) fn save(txn: &mut Txn, partial: &Partial, pieces: &[Piece], unchanged: usize) -> Result<()> {
    let key = |at: usize| Kind::Piece.of(partial.id).at(at as u64);
    txn.catalog.remove_range(key(unchanged).onwards())?;
    pieces.iter().enumerate().skip(unchanged).try_for_each(|(at, piece)| txn.catalog.put(key(at), piece))?;
    txn.catalog.put(Kind::Partial.of(POOL).at(partial.id.0), partial)
}

/// Removes a receive's state, and frees nothing.
pub(crate) fn forget(catalog: &mut Tree, partial: ObjectId) -> Result<()> {
    catalog.remove(Kind::Partial.of(POOL).at(partial.0))?;
    catalog.remove_range(Kind::Piece.of(partial).onwards())
}

/// Removes a receive's state, and frees its blocks or queues that.
pub(crate) fn discard(txn: &mut Txn, partial: &Partial) -> Result<()> {
    let born_after = Txg::of(partial.base);
    for piece in pieces(Catalog(&txn.catalog), partial.id).collect::<Result<Vec<_>>>()? {
        match piece {
            Piece::Record { local } => txn.blocks.free(&local.placement, local.birth)?,
            Piece::Node { pointer, .. } => {
                reclaim::queue(txn, &Job::FreeTree { root: pointer, born_after, resume: Key::MIN })?
            }
        }
    }
    forget(&mut txn.catalog, partial.id)
}

/// A receive that is not running and cannot be resumed.
pub(crate) fn abandoned(txn: &Txn) -> Result<Option<Partial>> {
    let catalog = Catalog(&txn.catalog);
    for partial in all(catalog) {
        let partial = partial?;
        let dataset = partial.dataset.map(|id| catalog.try_dataset(id)).transpose()?.flatten();
        if dataset.is_none() && txn.store().claim(partial.id)?.is_some() {
            return Ok(Some(partial));
        }
    }
    Ok(None)
}

/// Visits the blocks that a receive owns. It reads none of its base's, which may be gone.
pub(crate) fn for_each_block(
    catalog: Catalog<'_>,
    partial: &Partial,
    visit: &mut dyn FnMut(&Local),
) -> Result<()> {
    let reader = NodeReader::new(catalog.0.vdev().clone(), None);
    let mut owned = Owned { born_after: Txg::of(partial.base), visit };
    for piece in pieces(catalog, partial.id) {
        match piece? {
            Piece::Record { local } => (owned.visit)(&local),
            Piece::Node { pointer, .. } => drop(walk(&reader, &pointer, &mut owned)?),
        }
    }
    Ok(())
}

struct Owned<'a> {
    born_after: Txg,
    visit: &'a mut dyn FnMut(&Local),
}

impl Visitor for Owned<'_> {
    fn enter(&mut self, pointer: &Pointer, _: &Place) -> Result<Flow> {
        Ok(if pointer.birth() > self.born_after { Flow::Descend } else { Flow::Skip })
    }

    fn record(&mut self, _: Key, pointer: &Pointer) -> Result<()> {
        self.leave(pointer, &[])
    }

    fn leave(&mut self, pointer: &Pointer, _: &[u8]) -> Result<()> {
        if pointer.birth() > self.born_after {
            (self.visit)(&pointer.local);
        }
        Ok(())
    }
}
