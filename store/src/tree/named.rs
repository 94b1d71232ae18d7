//! Items that are found by name.
//!
//! The index is a hash of the name, with its low byte left for collisions; the
//! value is the name and then the payload. Indexes are below 2^63 and never
//! move, so they serve as directory offsets.

use std::marker::PhantomData;

use super::{Item, Tree, Value};
use crate::crypto::NameHasher;
use crate::format::Wire;
use crate::format::node::Key;
use crate::format::wire::{ensure, put_string, take_string};
use crate::{Error, Result};

const COLLISIONS: u64 = 256;

#[cfg(test)]
thread_local! {
    /// The bits of a hash that count, so that a test can make names collide.
    pub(crate) static HASH_MASK: std::cell::Cell<u64> = const { std::cell::Cell::new(u64::MAX) };
}

/// A named item.
#[derive(Clone, Debug)]
pub(crate) struct Named<T> {
    pub index: u64,
    pub name: Box<[u8]>,
    pub value: T,
}

impl<T: Wire> Named<T> {
    pub(crate) fn decode(item: &Item) -> Result<Self> {
        ensure(item.key.index >> 63 == 0, "index of a name")?;
        let mut bytes = item.value.bytes()?;
        Ok(Self { index: item.key.index, name: take_string(&mut bytes)?.into(), value: T::decode(bytes)? })
    }
}

/// The named items of one object and kind, which hold a `T` each.
pub(crate) struct Names<T> {
    base: Key,
    hasher: NameHasher,
    holds: PhantomData<T>,
}

impl<T: Wire> Names<T> {
    pub(crate) fn new(base: Key, hasher: NameHasher) -> Self {
        Self { base, hasher, holds: PhantomData }
    }

    /// The first index that `name` may have.
    pub(crate) fn bucket(&self, name: &[u8]) -> u64 {
        let hash = self.hasher.hash(self.base.object, self.base.kind, name) >> 1;
        #[cfg(test)]
        let hash = hash & HASH_MASK.get();
        hash & !(COLLISIONS - 1)
    }

    /// The item called `name`, or else the index that it would get.
    fn probe(&self, tree: &Tree, name: &[u8]) -> Result<std::result::Result<Named<T>, Option<u64>>> {
        let bucket = self.bucket(name);
        let mut vacant = bucket;
        for item in tree.range(self.base.at(bucket)..self.base.at(bucket + COLLISIONS)) {
            let named = Named::decode(&item?)?;
            if *named.name == *name {
                return Ok(Ok(named));
            }
            vacant += u64::from(named.index == vacant);
        }
        Ok(Err(Some(vacant).filter(|&index| index < bucket + COLLISIONS)))
    }

    pub(crate) fn find(&self, tree: &Tree, name: &[u8]) -> Result<Option<Named<T>>> {
        Ok(self.probe(tree, name)?.ok())
    }

    pub(crate) fn get(&self, tree: &Tree, name: &[u8]) -> Result<Option<T>> {
        Ok(self.find(tree, name)?.map(|named| named.value))
    }

    /// Adds or replaces an item, and returns its index.
    pub(crate) fn set(&self, tree: &mut Tree, name: &[u8], value: &T) -> Result<u64> {
        let index = self.probe(tree, name)?.map_or_else(|vacant| vacant, |named| Some(named.index));
        let index = index.ok_or(Error::Limit { what: "the number of names with one hash", limit: "256" })?;
        let mut bytes = Vec::with_capacity(name.len() + 16);
        put_string(name, &mut bytes);
        value.put(&mut bytes);
        tree.insert(self.base.at(index), Value::Bytes(bytes.into()))?;
        Ok(index)
    }

    pub(crate) fn remove(&self, tree: &mut Tree, name: &[u8]) -> Result<Option<Named<T>>> {
        let found = self.find(tree, name)?;
        if let Some(named) = &found {
            tree.remove(self.base.at(named.index))?;
        }
        Ok(found)
    }

    /// The items from `index` on, in index order.
    pub(crate) fn from<'a>(
        &self,
        tree: &'a Tree,
        index: u64,
    ) -> impl Iterator<Item = Result<Named<T>>> + use<'a, T> {
        tree.range(self.base.at(index).onwards()).map(|item| Named::decode(&item?))
    }

    pub(crate) fn all<'a>(&self, tree: &'a Tree) -> impl Iterator<Item = Result<Named<T>>> + use<'a, T> {
        self.from(tree, 0)
    }
}
