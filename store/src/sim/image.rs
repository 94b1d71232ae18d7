//! The bytes of a simulated disk: sparse, and cheap to fork.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use fastrand::Rng;

use crate::format::UNIT;

const SECTOR: usize = 512;
const CHUNK_UNITS: u64 = 64;

pub(super) type Unit = Arc<[u8; UNIT]>;
type Chunk = [Option<Unit>; CHUNK_UNITS as usize];

static ZEROS: LazyLock<Unit> = LazyLock::new(|| Arc::new([0; UNIT]));

/// One effect of a device call. Positions and lengths count units.
#[derive(Clone)]
pub(super) enum Change {
    Write(u64, Unit),
    Resize(u64),
    Discard(Range<u64>),
    Preallocate(Range<u64>),
}

#[derive(Clone, Default)]
pub(super) struct Image {
    pub length_units: u64,
    /// The units that take space on the host.
    pub held_units: u64,
    chunks: BTreeMap<u64, Arc<Chunk>>,
}

impl Image {
    fn get(&self, number: u64) -> Option<&Unit> {
        self.chunks.get(&(number / CHUNK_UNITS))?[(number % CHUNK_UNITS) as usize].as_ref()
    }

    pub(super) fn is_hole(&self, number: u64) -> bool {
        self.get(number).is_none()
    }

    /// The first unit, from `number` on, that is no hole.
    pub(super) fn next_held(&self, number: u64) -> Option<u64> {
        let chunks = self.chunks.range(number / CHUNK_UNITS..).map(|(chunk, _)| chunk * CHUNK_UNITS);
        chunks.flat_map(|first| first.max(number)..first + CHUNK_UNITS).find(|&at| !self.is_hole(at))
    }

    pub(super) fn unit(&self, number: u64) -> &[u8; UNIT] {
        self.get(number).unwrap_or(&ZEROS)
    }

    pub(super) fn agrees_with(&self, other: &Self, numbers: &[u64]) -> bool {
        let mut pairs = numbers.iter().map(|&number| (self.unit(number), other.unit(number)));
        pairs.all(|(own, other)| std::ptr::eq(own, other) || own == other)
    }

    fn set(&mut self, number: u64, unit: Option<Unit>) {
        let empty = || Arc::new([const { None }; CHUNK_UNITS as usize]);
        let chunk = Arc::make_mut(self.chunks.entry(number / CHUNK_UNITS).or_insert_with(empty));
        let place = &mut chunk[(number % CHUNK_UNITS) as usize];
        self.held_units = self.held_units + u64::from(unit.is_some()) - u64::from(place.is_some());
        *place = unit;
    }

    fn punch(&mut self, units: Range<u64>) {
        let held = std::iter::successors(self.next_held(units.start), |at| self.next_held(at + 1));
        let held: Vec<_> = held.take_while(|&at| at < units.end).collect();
        held.into_iter().for_each(|number| self.set(number, None));
    }

    pub(super) fn apply(&mut self, change: &Change) {
        match change {
            Change::Write(number, unit) => {
                self.set(*number, Some(unit.clone()));
                self.length_units = self.length_units.max(number + 1);
            }
            Change::Resize(units) => {
                self.punch(*units..u64::MAX);
                self.length_units = *units;
            }
            Change::Discard(units) => self.punch(units.clone()),
            Change::Preallocate(units) => {
                for number in units.clone() {
                    if self.is_hole(number) {
                        self.apply(&Change::Write(number, ZEROS.clone()));
                    }
                }
            }
        }
    }

    /// Replaces whole units, as damage or an intruder would.
    pub(super) fn overwrite(&mut self, offsets: &[u64], unit: &[u8]) {
        let unit: Unit = Arc::new(unit.try_into().expect("a whole unit"));
        offsets.iter().for_each(|offset| self.set(offset / UNIT as u64, Some(unit.clone())));
    }
}

/// A moment at which the power may fail.
#[derive(Clone, Default)]
pub(super) struct CrashPoint {
    pub durable: Image,
    pub unflushed: Vec<Change>,
}

impl CrashPoint {
    /// One state that the disk could be found in.
    pub(super) fn crash(&self, rng: &mut Rng) -> Image {
        // Losing almost nothing and losing almost everything find different bugs.
        let kept_percent = [10, 50, 50, 90, 100][rng.usize(..5)];
        let mut kept: Vec<_> = self.unflushed.iter().filter(|_| rng.u32(..100) < kept_percent).collect();
        rng.shuffle(&mut kept);
        let mut image = self.durable.clone();
        for change in kept {
            match change {
                Change::Write(number, new) if rng.u32(..8) == 0 => {
                    let torn = tear(image.unit(*number), new, rng);
                    image.apply(&Change::Write(*number, torn));
                }
                _ => image.apply(change),
            }
        }
        image
    }
}

/// Each sector is old or new, and the one under the head may be neither.
fn tear(old: &[u8; UNIT], new: &[u8; UNIT], rng: &mut Rng) -> Unit {
    let mut torn = *old;
    for (sector, new) in torn.chunks_mut(SECTOR).zip(new.chunks(SECTOR)) {
        if rng.bool() {
            sector.copy_from_slice(new);
        }
    }
    if rng.bool() {
        rng.fill(&mut torn[rng.clone().usize(..UNIT / SECTOR) * SECTOR..][..SECTOR]);
    }
    Arc::new(torn)
}
