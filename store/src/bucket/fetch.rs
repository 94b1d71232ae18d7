//! Reading segments: in windows that are kept in memory for a moment, and ahead of a reader that goes in order.
//!
//! A window is known by its segment, which never changes, so none is ever out of date.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::client::Client;
use super::map::Mapping;
use super::ranges::{cut_at, length};
use crate::Result;
use crate::format::bucket::{CHUNK_UNITS, ObjectName, STORED_CHUNK_BYTES, TAG_BYTES};
use crate::format::{UNIT, bytes_in};

/// What a scattered read fetches. Blocks that were written together are often read together.
const SMALL_UNITS: u64 = 64;
/// What a long read fetches with each request.
const LARGE_UNITS: u64 = 1024;
/// The most that is read ahead. Replies come in bursts, so this is twice what 800 MB/s takes over 30 ms.
const AHEAD_UNITS: u64 = 12 * LARGE_UNITS;
const BUDGET_UNITS: u64 = AHEAD_UNITS + 5 * LARGE_UNITS;
/// A read goes on from an earlier one if it starts this near its end, since several threads share a long read.
const NEAR_UNITS: u64 = 2 * LARGE_UNITS;
const MAX_STREAMS: usize = 8;
const LIFETIME: Duration = Duration::from_secs(10);

/// How much of a segment to fetch, beside what is needed now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    Small = SMALL_UNITS as isize,
    Large = LARGE_UNITS as isize,
}

impl Reach {
    /// Large for units that may be part of a long run.
    pub(super) fn for_run(units: &Range<u64>) -> Self {
        if length(units) >= SMALL_UNITS { Self::Large } else { Self::Small }
    }
}

struct Window {
    segment: ObjectName,
    /// Positions in the segment, which may end sooner.
    units: Range<u64>,
    /// The stored chunks, opened, and which of them are good.
    loaded: OnceLock<Result<(Vec<u8>, Vec<bool>)>>,
    read_units: AtomicU64,
    made: Instant,
}

impl Window {
    fn load(&self, client: &Client) -> &Result<(Vec<u8>, Vec<bool>)> {
        self.loaded.get_or_init(|| {
            let offset = |unit| unit / CHUNK_UNITS * STORED_CHUNK_BYTES as u64;
            let mut bytes = client.get(&self.segment, offset(self.units.start)..offset(self.units.end))?;
            let are_good = client.chunks(&self.segment).open(self.units.start / CHUNK_UNITS, &mut bytes);
            Ok((bytes, are_good))
        })
    }

    /// Copies `units`, which lie in one chunk.
    fn copy(&self, client: &Client, units: Range<u64>, buffer: &mut [u8]) -> Result<()> {
        let (bytes, are_good) = self.load(client).as_ref().map_err(|error| error.duplicate())?;
        let chunk = ((units.start - self.units.start) / CHUNK_UNITS) as usize;
        let stored = bytes.chunks(STORED_CHUNK_BYTES).nth(chunk).filter(|_| are_good[chunk]);
        let contents = stored.map(|stored| &stored[..stored.len() - TAG_BYTES]);
        let wanted = contents
            .and_then(|it| it.get((units.start % CHUNK_UNITS) as usize * UNIT..)?.get(..buffer.len()));
        buffer.copy_from_slice(wanted.ok_or_else(|| client.altered(&self.segment, bytes_in(units.start)))?);
        self.read_units.fetch_add(length(&units), Relaxed);
        Ok(())
    }

    fn is_used_up(&self) -> bool {
        length(&self.units) == LARGE_UNITS && self.read_units.load(Relaxed) >= LARGE_UNITS
    }
}

pub(super) struct Fetcher {
    client: Arc<Client>,
    /// Oldest first.
    windows: Mutex<VecDeque<Arc<Window>>>,
    /// For each recent run of reads: where it has got to, and how much it has read.
    streams: Mutex<VecDeque<(u64, u64)>>,
}

impl Fetcher {
    pub(super) fn new(client: Arc<Client>) -> Self {
        Self { client, windows: Mutex::default(), streams: Mutex::default() }
    }

    /// The window that holds a unit of a segment, and whether it is new.
    fn window(&self, segment: &ObjectName, unit: u64, reach: Reach) -> (Arc<Window>, bool) {
        let mut windows = self.windows.lock();
        if let Some(known) = windows.iter().rfind(|it| it.segment == *segment && it.units.contains(&unit)) {
            return (known.clone(), false);
        }
        let first = unit - unit % reach as u64;
        let window = Arc::new(Window {
            segment: *segment,
            units: first..first + reach as u64,
            loaded: OnceLock::new(),
            read_units: 0.into(),
            made: Instant::now(),
        });
        windows.retain(|window| !window.is_used_up());
        windows.push_back(window.clone());
        while windows.iter().map(|window| length(&window.units)).sum::<u64>() > BUDGET_UNITS {
            windows.pop_front();
        }
        (window, true)
    }

    /// Fills `buffer` with the units of a mapping.
    pub(super) fn read(&self, mapping: &Mapping, reach: Reach, mut buffer: &mut [u8]) -> Result<()> {
        let mut window: Option<Arc<Window>> = None;
        for part in cut_at(mapping.offset..mapping.offset + length(&mapping.units), CHUNK_UNITS) {
            let known = window.take().filter(|window| window.units.contains(&part.start));
            let window =
                window.insert(known.unwrap_or_else(|| self.window(&mapping.segment, part.start, reach).0));
            let own =
                buffer.split_off_mut(..length(&part) as usize * UNIT).expect("the buffer holds the mapping");
            // The next read asks the server again.
            let forget = |_: &_| self.windows.lock().retain(|other| !Arc::ptr_eq(other, window));
            window.copy(&self.client, part, own).inspect_err(forget)?;
        }
        Ok(())
    }

    /// Notes a read that the cache could not answer, and returns what is worth reading ahead of it.
    pub(super) fn note_miss(&self, units: &Range<u64>) -> Range<u64> {
        let mut streams = self.streams.lock();
        let own = streams.iter().position(|(end, _)| end.abs_diff(units.start) <= NEAR_UNITS);
        let (end, read) = own.and_then(|at| streams.remove(at)).unwrap_or_default();
        let (end, read) = (end.max(units.end), read + length(units));
        streams.truncate(MAX_STREAMS - 1);
        streams.push_front((end, read));
        end..end + if read < 2 * SMALL_UNITS { 0 } else { (8 * read).min(AHEAD_UNITS) }
    }

    /// Starts fetching the windows of these mappings, as far as there is memory for them.
    pub(super) fn prefetch(&self, mappings: impl IntoIterator<Item = Mapping>, reach: Reach) {
        let unread = |windows: &VecDeque<Arc<Window>>| -> u64 {
            let is_waiting =
                |it: &&Arc<Window>| it.read_units.load(Relaxed) == 0 && it.made.elapsed() < LIFETIME;
            windows.iter().filter(is_waiting).map(|window| length(&window.units)).sum()
        };
        for mapping in mappings {
            for part in cut_at(mapping.offset..mapping.offset + length(&mapping.units), reach as u64) {
                if unread(&self.windows.lock()) >= AHEAD_UNITS {
                    return;
                }
                if let (window, true) = self.window(&mapping.segment, part.start, reach) {
                    let client = self.client.clone();
                    // Without the thread, whoever needs the window fetches it.
                    drop(thread::Builder::new().name("fetch".into()).spawn(move || _ = window.load(&client)));
                }
            }
        }
    }

    /// Drops the windows that nobody is likely to want any more.
    pub(super) fn rest(&self) {
        self.windows.lock().retain(|window| window.made.elapsed() < LIFETIME);
    }

    pub(super) fn forget_all(&self) {
        self.windows.lock().clear();
    }
}
