//! Getting space back: repacking segments that are mostly dead, and deleting objects that no head reaches.

use std::collections::{BTreeSet, HashSet};

use super::Bucket;
use super::fetch::Reach;
use super::map::Mapping;
use super::ranges::{Units, cut_at, length, runs};
use super::reading::bytes_of;
use super::segments::Packer;
use crate::format::bucket::{CHUNK_UNITS, Child, Chore, FULL, Head, ObjectName, Retired, Segment};
use crate::format::link::Cached;
use crate::format::{UNIT, bytes_in};
use crate::{Damage, Error, Fault, Result};

/// Repacking begins when segments take this many tenths of what is live, and goes on down to the second figure.
const BEGIN_TENTHS: u64 = 15;
const END_TENTHS: u64 = 14;
/// Dead units that are not worth a request.
const SLACK_UNITS: u64 = 256;
/// The emptiest segments are looked for beneath this many index pages, and in this many leaves.
const SEARCHED_PAGES: usize = 8;

/// Retired objects are kept for this many seconds, unless they pass either limit.
const RETIREMENT_SECONDS: i64 = 600;
const MAX_RETIRED: usize = 512;
const LIVE_PER_RETIRED_BYTE: u64 = 5;

impl Head {
    pub(super) fn needs_repacking(&self) -> bool {
        self.stored_units > self.live_units * BEGIN_TENTHS / 10 + SLACK_UNITS
    }

    /// Takes out the retired objects that are to be deleted once this head is published.
    pub(super) fn expire(&mut self, now: i64, keeps_none: bool) -> Vec<Retired> {
        let mut room = bytes_in((self.live_units / LIVE_PER_RETIRED_BYTE).max(SLACK_UNITS));
        let newest_first = self.retired.iter().rev().take(if keeps_none { 0 } else { MAX_RETIRED });
        let kept = newest_first.take_while(|retired| {
            let left = room.checked_sub(retired.bytes.into()).inspect(|&left| room = left);
            left.is_some() && now.abs_diff(retired.time) < RETIREMENT_SECONDS as u64
        });
        let expired = self.retired.len() - kept.count();
        self.retired.drain(..expired).collect()
    }
}

/// Takes rows until their live units reach `budget`. One that is known to be damaged costs nothing.
fn take_rows(rows: impl IntoIterator<Item = Segment>, budget: &mut u64, taken: &mut Vec<Segment>) {
    for row in rows {
        if *budget > 0 && taken.iter().all(|other| other.name != row.name) {
            *budget =
                budget.saturating_sub(if row.is_damaged { 0 } else { u64::from(row.live).max(CHUNK_UNITS) });
            taken.push(row);
        }
    }
}

/// What repacking could not move.
#[derive(Default)]
pub(super) struct Unmoved {
    /// The segments that stay, since they cannot be read.
    pub segments: Vec<u64>,
    /// Damaged units that are given up, since their segment must be erased.
    pub units: Units,
}

impl Bucket {
    /// Some of the segments that a chore has yet to repack.
    pub(super) fn due_for_chore(&self, head: &Head, chore: &Chore, mut budget: u64) -> Result<Vec<Segment>> {
        let mut taken = Vec::new();
        for &number in &chore.segments {
            take_rows(self.map.segment(head, number)?, &mut budget, &mut taken);
        }
        for index in head.segments.iter().filter(|index| index.emptiest < chore.below) {
            for leaf in self.map.children(index)?.iter().filter(|leaf| leaf.emptiest < chore.below) {
                if budget == 0 {
                    return Ok(taken);
                }
                let is_due =
                    |row: &&Segment| row.fullness() < chore.below && row.name.serial <= chore.through;
                take_rows(
                    self.map.page(leaf)?.rows()?.iter().filter(is_due).cloned(),
                    &mut budget,
                    &mut taken,
                );
            }
        }
        Ok(taken)
    }

    /// Some of the emptiest segments, if too much of the bucket is dead.
    pub(super) fn emptiest(&self, head: &Head, mut budget: u64) -> Result<Vec<Segment>> {
        let emptiest = |mut pages: Vec<Child>| {
            pages.sort_by_key(|page| page.emptiest);
            pages.into_iter().take(if head.needs_repacking() { SEARCHED_PAGES } else { 0 })
        };
        let (mut leaves, mut rows, mut taken) = (Vec::new(), Vec::new(), Vec::new());
        for index in emptiest(head.segments.clone()) {
            leaves.extend(self.map.children(&index)?);
        }
        for leaf in emptiest(leaves) {
            let is_worth_it = |row: &&Segment| u64::from(row.fullness()) < u64::from(FULL) * 10 / END_TENTHS;
            rows.extend(self.map.page(&leaf)?.rows()?.iter().filter(is_worth_it).cloned());
        }
        rows.sort_by_key(Segment::fullness);
        let mut excess = head.stored_units.saturating_sub(head.live_units * END_TENTHS / 10);
        let is_needed = |row: &Segment| {
            let before = excess;
            excess = excess.saturating_sub((row.units - row.live).into());
            before > 0
        };
        take_rows(rows.into_iter().take_while(is_needed), &mut budget, &mut taken);
        Ok(taken)
    }

    /// Packs anew what is live in `segments`, but for the units that the round has `replaced`.
    pub(super) fn repack(
        &self,
        head: &Head,
        segments: &[Segment],
        replaced: &Units,
        must_go: impl Fn(&Segment) -> bool,
        packer: &mut Packer<'_>,
    ) -> Result<Unmoved> {
        let names: HashSet<_> = segments.iter().map(|row| row.name).collect();
        let mut live = Vec::new();
        for key in segments.iter().flat_map(|row| &row.leaves).collect::<BTreeSet<_>>() {
            let Some((_, page)) = self.map.leaf(&head.extents, *key)? else { continue };
            for mapping in
                page.extents()?.mappings(*key, 0..u64::MAX).filter(|it| names.contains(&it.segment))
            {
                live.extend(replaced.gaps(&mapping.units).map(|part| mapping.within(&part)));
            }
        }
        live.sort_by_key(|mapping| (mapping.segment, mapping.offset));
        let mut unmoved = Unmoved::default();
        for mappings in live.chunk_by(|a, b| a.segment == b.segment) {
            let row = segments.iter().find(|row| row.name == mappings[0].segment).ok_or(Error::Aborted)?;
            self.check_not_abandoned()?;
            let lost = must_go(row).then_some(&mut unmoved.units);
            match self.move_units(mappings, lost, packer) {
                Err(error) if error.is_damage() => {
                    log::warn!("a segment cannot be repacked: {error}");
                    unmoved.segments.push(row.number());
                }
                moved => moved?,
            }
        }
        Ok(unmoved)
    }

    /// With `lost`, it goes on past damaged chunks and adds their units to that.
    fn move_units(
        &self,
        mappings: &[Mapping],
        mut lost: Option<&mut Units>,
        packer: &mut Packer<'_>,
    ) -> Result<()> {
        let (cache, mut buffer) = (self.own_cache()?, Vec::new());
        for mapping in mappings {
            let first = mapping.units.start;
            buffer.resize(length(&mapping.units) as usize * UNIT, 0);
            let (cached, mut damaged) = (cache.read(first, &mut buffer), Units::default());
            for part in runs(first, &cached, |unit| !matches!(unit, Cached::Clean(_))) {
                let offset = mapping.within(&part).offset;
                for chunk in cut_at(offset..offset + length(&part), CHUNK_UNITS) {
                    let units = part.start + chunk.start - offset..part.start + chunk.end - offset;
                    match self.fetcher.read(
                        &mapping.within(&units),
                        Reach::Large,
                        bytes_of(&mut buffer, first, &units),
                    ) {
                        Err(Error::Damaged(Damage { fault, .. }))
                            if lost.is_some() && fault != Fault::MissingObject =>
                        {
                            damaged.insert(units);
                        }
                        read => read?,
                    }
                }
            }
            let mut units =
                mapping.units.clone().zip(buffer.chunks(UNIT)).filter(|(unit, _)| !damaged.contains(*unit));
            units.try_for_each(|(unit, bytes)| packer.add(unit, bytes))?;
            lost.iter_mut().for_each(|lost| lost.extend(damaged.iter()));
        }
        Ok(())
    }

    /// Deletes the objects that were written for `head` or an earlier one, and that `head` does not reach. No later head
    /// can reach them, so this is safe even if another host has taken the pool over meanwhile.
    pub(super) fn sweep(&self, head: &Head) -> Result<()> {
        let mut kept: HashSet<_> = head.retired.iter().map(|retired| retired.name).collect();
        for index in head.extents.iter().chain(&head.segments) {
            kept.extend(self.map.children(index)?.iter().chain([index]).map(|page| page.name));
        }
        let is_garbage = |name: ObjectName| {
            let row = name.segment.map(|number| self.map.segment(head, number)).transpose()?.flatten();
            Ok::<_, Error>(
                name.serial <= head.serial && !kept.contains(&name) && row.is_none_or(|row| row.name != name),
            )
        };
        self.delete_where(is_garbage)
    }

    /// Deletes the segments and pages that `is_garbage` picks. Other objects beneath the prefix are not the pool's.
    pub(super) fn delete_where(&self, is_garbage: impl Fn(ObjectName) -> Result<bool>) -> Result<()> {
        ObjectName::FOLDERS.into_iter().try_for_each(|folder| {
            self.client.list(folder, |keys| {
                let mut garbage = Vec::new();
                for key in keys {
                    garbage.extend(ObjectName::parse(&key).map_or(Ok(false), &is_garbage)?.then_some(key));
                }
                self.client.delete(&garbage)
            })
        })
    }
}
