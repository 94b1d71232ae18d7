//! Reading the map, which says where each unit of the image is stored, and the table of segments.
//!
//! Both are trees of two levels beneath the head. Their pages never change, and are read as they are needed.

use std::ops::Range;
use std::sync::Arc;

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::client::Client;
use super::ranges::clip;
use crate::Result;
use crate::format::bucket::{
    Child, Extents, Head, INDEX_LEAVES, LEAF_SEGMENTS, LEAF_UNITS, MAX_PAGE_BYTES, ObjectName, Page, Segment,
};
use crate::format::{Malformed, Wire};

const CACHE_BYTES: u64 = 16 << 20;

/// Consecutive units of the image that are consecutive in one segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Mapping {
    pub units: Range<u64>,
    pub segment: ObjectName,
    /// Where the first of them is in the segment.
    pub offset: u64,
}

impl Mapping {
    /// The part of it within `bounds`, which it must overlap.
    pub(super) fn within(&self, bounds: &Range<u64>) -> Self {
        let units = clip(&self.units, bounds);
        Self { offset: self.offset + units.start - self.units.start, units, segment: self.segment }
    }
}

impl Page {
    fn children(&self) -> Result<&[Child]> {
        if let Self::Index { index } = self { Ok(&index.leaves) } else { Err(Malformed("map page").into()) }
    }

    pub(super) fn extents(&self) -> Result<&Extents> {
        if let Self::Extents { leaf } = self { Ok(leaf) } else { Err(Malformed("map page").into()) }
    }

    pub(super) fn rows(&self) -> Result<&[Segment]> {
        if let Self::Segments { rows } = self { Ok(rows) } else { Err(Malformed("map page").into()) }
    }
}

impl Extents {
    /// Its mappings that overlap `bounds`, given that it is the leaf numbered `key`.
    pub(super) fn mappings(&self, key: u64, bounds: Range<u64>) -> impl Iterator<Item = Mapping> {
        let base = key * LEAF_UNITS;
        let first = self.extents.partition_point(|extent| base + extent.range().end <= bounds.start);
        let mappings = self.extents[first..].iter().map(move |extent| Mapping {
            units: base + extent.range().start..base + extent.range().end,
            segment: self.segments[extent.segment as usize],
            offset: extent.offset.into(),
        });
        mappings.take_while(move |mapping| mapping.units.start < bounds.end)
    }
}

/// The keys of the pages that cover `range`, if each covers `step`.
pub(super) fn keys_over(range: &Range<u64>, step: u64) -> Range<u64> {
    range.start / step..range.end.div_ceil(step)
}

fn within(children: &[Child], keys: Range<u64>) -> &[Child] {
    let position = |key| children.partition_point(|child| child.key < key);
    &children[position(keys.start)..position(keys.end)]
}

#[derive(Clone)]
struct ByMemory;

impl Weighter<ObjectName, Arc<Page>> for ByMemory {
    fn weight(&self, _: &ObjectName, page: &Arc<Page>) -> u64 {
        let bytes = match &**page {
            Page::Index { index } => size_of_val(&index.leaves[..]),
            Page::Extents { leaf } => size_of_val(&leaf.extents[..]) + size_of_val(&leaf.segments[..]),
            Page::Segments { rows } => {
                rows.iter().map(|row| size_of_val(row) + size_of_val(&row.leaves[..])).sum()
            }
        };
        bytes as u64 + 128
    }
}

pub(super) struct Map {
    client: Arc<Client>,
    pages: Cache<ObjectName, Arc<Page>, ByMemory>,
}

impl Map {
    pub(super) fn new(client: Arc<Client>) -> Self {
        // With so few items expected, the cache is not split into shards that are too small for a large leaf.
        Self { client, pages: Cache::with_weighter(32, CACHE_BYTES, ByMemory) }
    }

    pub(super) fn page(&self, Child { name, bytes, .. }: &Child) -> Result<Arc<Page>> {
        self.pages.get_or_insert_with(name, || {
            let stored = self.client.get(name, 0..u64::from(*bytes).clamp(1, MAX_PAGE_BYTES))?;
            let contents = self.client.chunks(name).open_whole(stored);
            let page = contents.and_then(|contents| Page::decode(&contents).ok());
            page.map(Arc::new).ok_or_else(|| self.client.altered(name, 0))
        })
    }

    /// Keeps a page that has just been written.
    pub(super) fn remember(&self, name: ObjectName, page: Page) {
        self.pages.insert(name, Arc::new(page));
    }

    pub(super) fn forget(&self, name: &ObjectName) {
        self.pages.remove(name);
    }

    pub(super) fn forget_all(&self) {
        self.pages.clear();
    }

    /// The leaves beneath one index page.
    pub(super) fn children(&self, index: &Child) -> Result<Vec<Child>> {
        Ok(self.page(index)?.children()?.to_vec())
    }

    /// The leaves with `keys`, in the tree whose index pages are `top`.
    pub(super) fn leaves(&self, top: &[Child], keys: Range<u64>) -> Result<Vec<Child>> {
        let mut leaves = Vec::new();
        for index in within(top, keys_over(&keys, INDEX_LEAVES)) {
            leaves.extend_from_slice(within(self.page(index)?.children()?, keys.clone()));
        }
        Ok(leaves)
    }

    pub(super) fn leaf(&self, top: &[Child], key: u64) -> Result<Option<(Child, Arc<Page>)>> {
        self.leaves(top, key..key + 1)?.pop().map(|leaf| Ok((leaf, self.page(&leaf)?))).transpose()
    }

    /// Where those of `units` that are not zeros are stored, in order.
    pub(super) fn lookup(&self, head: &Head, units: Range<u64>) -> Result<Vec<Mapping>> {
        let mut mappings = Vec::new();
        for leaf in self.leaves(&head.extents, keys_over(&units, LEAF_UNITS))? {
            let page = self.page(&leaf)?;
            mappings.extend(page.extents()?.mappings(leaf.key, units.clone()).map(|it| it.within(&units)));
        }
        Ok(mappings)
    }

    /// A segment's row in the table, while any of it is live.
    pub(super) fn segment(&self, head: &Head, number: u64) -> Result<Option<Segment>> {
        let Some((_, page)) = self.leaf(&head.segments, number / LEAF_SEGMENTS)? else { return Ok(None) };
        Ok(page.rows()?.iter().find(|row| row.number() == number).cloned())
    }
}
