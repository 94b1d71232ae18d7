//! Packing units into segments, and uploading objects side by side.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use bytes::Bytes;

use super::client::Client;
use super::map::Mapping;
use super::objects::Condition;
use super::ranges::Units;
use crate::Result;
use crate::block::Pipeline;
use crate::crypto::random;
use crate::format::UNIT;
use crate::format::bucket::{
    CHUNK_UNITS, LEAF_UNITS, ObjectName, SEGMENT_UNITS, STORED_CHUNK_BYTES, Segment, TAG_BYTES,
};
use crate::format::ids::Serial;
use crate::format::link::UnitSum;

const STORED_SEGMENT_BYTES: usize = (SEGMENT_UNITS / CHUNK_UNITS) as usize * STORED_CHUNK_BYTES;
/// The most copies that the pool keeps of anything.
const LANES: usize = 3;

/// The uploads of one round.
pub(super) struct Uploads {
    client: Arc<Client>,
    /// Each hands its buffer back.
    pipeline: Pipeline<Result<Bytes>>,
    under_way: usize,
    spare: Option<Vec<u8>>,
}

impl Uploads {
    pub(super) fn new(client: Arc<Client>) -> Self {
        Self { pipeline: Pipeline::new(client.persistence.uploads), client, under_way: 0, spare: None }
    }

    fn finish_one(&mut self) -> Result<()> {
        let done = self.pipeline.next().transpose()?;
        self.under_way -= 1;
        let buffer = done.filter(Bytes::is_unique).map(Vec::from);
        self.spare = buffer.filter(|it| it.capacity() >= STORED_SEGMENT_BYTES).or(self.spare.take());
        Ok(())
    }

    /// Seals and uploads an object that has room for its tags.
    pub(super) fn start(&mut self, name: ObjectName, mut stored: Vec<u8>) -> Result<()> {
        if self.under_way == self.client.persistence.uploads {
            self.finish_one()?;
        }
        let client = self.client.clone();
        self.under_way += 1;
        self.pipeline.submit(move || {
            client.chunks(&name).seal(&mut stored);
            let bytes = Bytes::from(stored);
            client.put(&name.to_string(), &bytes, &Condition::None).map(|_| bytes)
        });
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<()> {
        (0..self.under_way).try_for_each(|_| self.finish_one())
    }
}

/// A segment that is being filled.
struct Open {
    name: ObjectName,
    stored: Vec<u8>,
    units: u64,
    sums: HashSet<UnitSum>,
    mappings: Vec<Mapping>,
}

/// What a round has stored.
#[derive(Default)]
pub(super) struct Packed {
    pub mappings: Vec<Mapping>,
    pub segments: Vec<Segment>,
    /// Units that hold zeros, and so are not stored.
    pub zeros: Units,
    pub next_segment: u64,
}

/// The copies of a block have equal units. So a unit goes to the first of a few open segments that
/// has none like it, and no single segment that is lost takes all copies with it.
pub(super) struct Packer<'a> {
    uploads: &'a mut Uploads,
    serial: Serial,
    lanes: [Option<Open>; LANES],
    packed: Packed,
}

impl<'a> Packer<'a> {
    pub(super) fn new(uploads: &'a mut Uploads, serial: Serial, next_segment: u64) -> Self {
        Self {
            uploads,
            serial,
            lanes: Default::default(),
            packed: Packed { next_segment, ..Packed::default() },
        }
    }

    pub(super) fn add(&mut self, unit: u64, bytes: &[u8]) -> Result<()> {
        if bytes == [0; UNIT] {
            self.packed.zeros.insert(unit..unit + 1);
            return Ok(());
        }
        let sum = UnitSum::of(bytes);
        let lacks = |lane: &Option<Open>| lane.as_ref().is_none_or(|open| !open.sums.contains(&sum));
        let lane = self.lanes.iter().position(lacks).unwrap_or(0);
        let open = self.lanes[lane].get_or_insert_with(|| {
            let name =
                ObjectName { serial: self.serial, segment: Some(self.packed.next_segment), salt: random() };
            self.packed.next_segment += 1;
            let mut stored =
                self.uploads.spare.take().unwrap_or_else(|| Vec::with_capacity(STORED_SEGMENT_BYTES));
            stored.clear();
            Open { name, stored, units: 0, sums: HashSet::new(), mappings: Vec::new() }
        });
        match open
            .mappings
            .last_mut()
            .filter(|last| last.units.end == unit && !unit.is_multiple_of(LEAF_UNITS))
        {
            Some(last) => last.units.end += 1,
            None => {
                open.mappings.push(Mapping { units: unit..unit + 1, segment: open.name, offset: open.units })
            }
        }
        open.sums.insert(sum);
        open.stored.extend_from_slice(bytes);
        open.units += 1;
        if open.units.is_multiple_of(CHUNK_UNITS) {
            open.stored.extend([0; TAG_BYTES]);
        }
        if open.units == SEGMENT_UNITS { self.close(lane) } else { Ok(()) }
    }

    fn close(&mut self, lane: usize) -> Result<()> {
        let Some(Open { name, mut stored, units, mappings, .. }) = self.lanes[lane].take() else {
            return Ok(());
        };
        if !units.is_multiple_of(CHUNK_UNITS) {
            stored.extend([0; TAG_BYTES]);
        }
        let leaves: BTreeSet<_> = mappings.iter().map(|mapping| mapping.units.start / LEAF_UNITS).collect();
        let leaves = leaves.into_iter().collect();
        self.packed.segments.push(Segment { name, units: units as u32, live: 0, leaves, is_damaged: false });
        self.packed.mappings.extend(mappings);
        self.uploads.start(name, stored)
    }

    /// No mapping crosses from one leaf to the next. The segments' `live` is for the map's update to count.
    pub(super) fn finish(mut self) -> Result<Packed> {
        (0..LANES).try_for_each(|lane| self.close(lane)).map(|()| self.packed)
    }
}
