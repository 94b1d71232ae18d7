//! Writing the pages of the map, and of the segment table, that a round changes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rangemap::RangeMap;

use super::map::{Map, Mapping};
use super::ranges::{Units, cut_at, length};
use super::segments::{Packed, Uploads};
use crate::Result;
use crate::crypto::{random, with_room_for_tags};
use crate::format::bucket::{
    Child, Extents, FULL, Head, INDEX_LEAVES, Index, LEAF_SEGMENTS, LEAF_UNITS, MapExtent, ObjectName, Page,
    Retired, Segment,
};
use crate::format::{Malformed, UNIT, Wire};

/// A segment, and what to add to a unit's position in the image to get its position there.
/// Neighbouring extents are one if these are equal.
type Place = (ObjectName, u64);

pub(super) fn place(mapping: &Mapping) -> Place {
    (mapping.segment, mapping.offset.wrapping_sub(mapping.units.start))
}

fn to_leaf(key: u64, places: &RangeMap<u64, Place>) -> Extents {
    let segments: BTreeSet<_> = places.iter().map(|(_, (segment, _))| *segment).collect();
    let segments: Vec<_> = segments.into_iter().collect();
    let extents = places.iter().map(|(units, (segment, shift))| MapExtent {
        first: (units.start - key * LEAF_UNITS) as u32,
        units: length(units) as u32,
        segment: segments.partition_point(|other| other < segment) as u32,
        offset: units.start.wrapping_add(*shift) as u32,
    });
    Extents { extents: extents.collect(), segments }
}

/// The leaves that have been replaced, or with `None` removed.
type NewLeaves = BTreeMap<u64, Option<Child>>;

/// Turns a head into its successor.
pub(super) struct MapUpdate<'a> {
    pub map: &'a Map,
    pub uploads: &'a mut Uploads,
    /// It has its new serial already. What it no longer reaches is added to its `retired`.
    pub head: &'a mut Head,
    pub now: i64,
}

impl MapUpdate<'_> {
    /// Forgets the `freed` units, enters what has been packed, and marks the `damaged` segments.
    pub(super) fn apply(mut self, freed: &Units, packed: Packed, damaged: &[u64]) -> Result<()> {
        let mut changes: BTreeMap<u64, (Vec<Range<u64>>, Vec<Mapping>)> = BTreeMap::new();
        for part in freed.iter().chain(packed.zeros.iter()).flat_map(|range| cut_at(range, LEAF_UNITS)) {
            changes.entry(part.start / LEAF_UNITS).or_default().0.push(part);
        }
        for mapping in packed.mappings {
            self.head.end = self.head.end.max(mapping.units.end);
            changes.entry(mapping.units.start / LEAF_UNITS).or_default().1.push(mapping);
        }
        // How many live units each segment gains or loses.
        let mut gains: BTreeMap<u64, i64> = damaged.iter().map(|&number| (number, 0)).collect();
        let mut leaves = NewLeaves::new();
        for (key, (freed, mappings)) in changes {
            leaves.extend(self.update_extents(key, &freed, &mappings, &mut gains)?.map(|leaf| (key, leaf)));
        }
        self.head.extents = self.update_indexes(&self.head.extents.clone(), leaves)?;
        gains.retain(|number, gain| *gain != 0 || damaged.contains(number));
        let leaves = self.update_rows(gains, packed.segments, damaged)?;
        self.head.segments = self.update_indexes(&self.head.segments.clone(), leaves)?;
        self.head.next_segment = packed.next_segment;
        Ok(())
    }

    fn retire(&mut self, name: ObjectName, bytes: u32) {
        self.head.retired.push(Retired { name, bytes, time: self.now });
        self.map.forget(&name);
    }

    fn write_page(&mut self, key: u64, page: Page, emptiest: u32) -> Result<Child> {
        let name = ObjectName { serial: self.head.serial, segment: None, salt: random() };
        let stored = with_room_for_tags(&page.encode());
        let child = Child { key, name, bytes: stored.len() as u32, emptiest };
        self.map.remember(name, page);
        self.uploads.start(name, stored).map(|()| child)
    }

    /// Returns the new leaf, or `None` if it has not changed.
    fn update_extents(
        &mut self,
        key: u64,
        freed: &[Range<u64>],
        mappings: &[Mapping],
        gains: &mut BTreeMap<u64, i64>,
    ) -> Result<Option<Option<Child>>> {
        let (old, empty) = (self.map.leaf(&self.head.extents, key)?, Extents::default());
        let before = old.as_ref().map_or(Ok(&empty), |(_, page)| page.extents())?;
        let mut places: RangeMap<_, _> =
            before.mappings(key, 0..u64::MAX).map(|it| (it.units.clone(), place(&it))).collect();
        freed.iter().for_each(|units| places.remove(units.clone()));
        places.extend(mappings.iter().map(|mapping| (mapping.units.clone(), place(mapping))));
        let after = to_leaf(key, &places);
        if after == *before {
            return Ok(None);
        }
        for (leaf, sign) in [(before, -1), (&after, 1)] {
            for extent in &leaf.extents {
                let number = leaf.segments[extent.segment as usize].segment.unwrap_or_default();
                *gains.entry(number).or_default() += sign * i64::from(extent.units);
            }
        }
        old.inspect(|(child, _)| self.retire(child.name, child.bytes));
        let is_empty = after.extents.is_empty();
        (!is_empty).then(|| self.write_page(key, Page::Extents { leaf: after }, FULL)).transpose().map(Some)
    }

    fn update_rows(
        &mut self,
        gains: BTreeMap<u64, i64>,
        new: Vec<Segment>,
        damaged: &[u64],
    ) -> Result<NewLeaves> {
        self.head.stored_units += new.iter().map(|row| u64::from(row.units)).sum::<u64>();
        let (gains, mut leaves) = (Vec::from_iter(gains), NewLeaves::new());
        for group in gains.chunk_by(|a, b| a.0 / LEAF_SEGMENTS == b.0 / LEAF_SEGMENTS) {
            let key = group[0].0 / LEAF_SEGMENTS;
            let old = self.map.leaf(&self.head.segments, key)?;
            let own = new.iter().filter(|row| row.number() / LEAF_SEGMENTS == key);
            let rows = old.as_ref().map_or(Ok(&[][..]), |(_, page)| page.rows())?.iter().chain(own);
            let mut rows: BTreeMap<_, _> = rows.map(|row| (row.number(), row.clone())).collect();
            for &(number, gain) in group {
                let row = rows.get_mut(&number).ok_or(Malformed("segment table"))?;
                let live = u32::try_from(i64::from(row.live) + gain).ok().filter(|&live| live <= row.units);
                (row.live, row.is_damaged) =
                    (live.ok_or(Malformed("segment table"))?, row.is_damaged || damaged.contains(&number));
                self.head.live_units = self.head.live_units.saturating_add_signed(gain);
            }
            let (dead, rows): (Vec<_>, Vec<_>) = rows.into_values().partition(|row| row.live == 0);
            for row in dead {
                self.head.stored_units = self.head.stored_units.saturating_sub(row.units.into());
                self.retire(row.name, row.units * UNIT as u32);
            }
            old.inspect(|(child, _)| self.retire(child.name, child.bytes));
            let emptiest = rows.iter().map(Segment::fullness).min();
            leaves.insert(
                key,
                emptiest.map(|it| self.write_page(key, Page::Segments { rows }, it)).transpose()?,
            );
        }
        Ok(leaves)
    }

    /// The index pages of a tree, once it has its new leaves.
    fn update_indexes(&mut self, top: &[Child], leaves: NewLeaves) -> Result<Vec<Child>> {
        let by_key =
            |children: &[Child]| children.iter().map(|child| (child.key, *child)).collect::<BTreeMap<_, _>>();
        let (mut top, leaves) = (by_key(top), Vec::from_iter(leaves));
        for group in leaves.chunk_by(|a, b| a.0 / INDEX_LEAVES == b.0 / INDEX_LEAVES) {
            let key = group[0].0 / INDEX_LEAVES;
            let old = top.remove(&key);
            let mut children =
                by_key(&old.map(|index| self.map.children(&index)).transpose()?.unwrap_or_default());
            for &(key, leaf) in group {
                children.remove(&key);
                children.extend(leaf.map(|leaf| (key, leaf)));
            }
            old.inspect(|index| self.retire(index.name, index.bytes));
            if let Some(emptiest) = children.values().map(|child| child.emptiest).min() {
                let index = Index { leaves: children.into_values().collect() };
                top.insert(key, self.write_page(key, Page::Index { index }, emptiest)?);
            }
        }
        Ok(top.into_values().collect())
    }
}
