//! Dead lists: the references that a snapshot has and its successor has dropped.

use std::ops::Range;

use crate::Result;
use crate::format::catalog::Dead;
use crate::format::ids::{Address, ListId, Txg};
use crate::format::node::Key;
use crate::format::pointer::{Pointer, Usage};
use crate::tree::Tree;

/// The keys of a list's references that were born after `txg`.
pub(crate) fn born_after(list: ListId, txg: Txg) -> Range<Key> {
    Dead::key(list, txg.next(), Address(0))..Key::object(list.0).end
}

/// The keys of a list's references that were born after `after`, and by `through`.
pub(crate) fn born_between(list: ListId, after: Txg, through: Txg) -> Range<Key> {
    born_after(list, after).start..born_after(list, through).start
}

/// Puts one reference on a list.
pub(crate) fn add(lists: &mut Tree, list: ListId, pointer: &Pointer) -> Result<()> {
    let dead = Dead { count: 1, usage: pointer.usage(), placement: pointer.local.placement.clone() };
    add_entry(lists, Dead::key(list, pointer.birth(), dead.placement.address()), dead)
}

/// Adds to a dead list. If the list has this key already, the counts are added up.
pub(crate) fn add_entry(lists: &mut Tree, key: Key, mut dead: Dead) -> Result<()> {
    dead.count = dead.count.saturating_add(lists.get_as::<Dead>(key)?.map_or(0, |old| old.count));
    lists.put(key, &dead)
}

/// The space that the references in `range` are charged.
pub(crate) fn total(lists: &Tree, range: Range<Key>) -> Result<Usage> {
    lists.range(range).try_fold(Usage::default(), |sum, item| Ok(sum + item?.value.decode::<Dead>()?.total()))
}
