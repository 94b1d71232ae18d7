//! The link and the cache that a host keeps of a pool in a bucket.

use std::sync::LazyLock;

use super::buckets::{Objects, filled_pool, forge_list, site, use_pool};
use super::exercise::Exercise;
use super::labels::forge_frame;
use super::specimen::store;
use super::{Choices, prepare};
use crate::bucket::{SLOT_OFFSETS, table_offset};
use crate::device::Device;
use crate::format::ids::Serial;
use crate::format::link::{Cached, LinkState, Role, Table, UnitRange, UnitSum, cache_header};
use crate::format::{UNIT, padded};
use crate::sim::Verdict;
use crate::sim::bucket::{Machine, Mishap};
use crate::sim::disk::Disk;
use crate::sim::model::ROOT;

/// The tables that describe the simulated pool.
const TABLES: usize = 4;

/// A host whose bucket has all that it wrote, and one that was killed in an outage.
static HOSTS: LazyLock<[Machine; 2]> =
    LazyLock::new(|| [false, true].map(|is_behind| prepare(|| host(is_behind))));

fn host(is_behind: bool) -> Verdict<Machine> {
    let mut machine = Machine::new(&site(Objects::new(), false), "host");
    let pool = filled_pool(&machine)?;
    if is_behind {
        machine.suffer(Mishap::Outage);
        store(&pool, ROOT, "unpublished", &[1; 20_000]).err().ok_or("the outage has failed no write")?;
        machine.suffer(Mishap::Kill);
    }
    drop(pool);
    machine.recover();
    Ok(machine)
}

fn unit_at(disk: &Disk, offset: u64) -> Verdict<[u8; UNIT]> {
    let mut unit = [0; UNIT];
    disk.read(offset, &mut unit)?;
    Ok(unit)
}

fn forge_link(choices: &mut Choices<'_>, link: &Disk) -> Verdict<()> {
    let claims = SLOT_OFFSETS.iter().filter_map(|&at| Some((LinkState::peek(&unit_at(link, at).ok()?), at)));
    let ((revision, length), offset) = claims.max().ok_or("no slot")?;
    let mut slot = vec![0; padded(length)];
    link.read(offset, &mut slot)?;
    let (_, mut state) = LinkState::from_slot(&slot[..length]).or(Err("no state"))?;
    let kind = choices.below(8);
    match kind {
        // The settings stay, since they name a file on the real host.
        0 | 1 => state = LinkState { settings: state.settings.clone(), ..choices.mutated(&state) },
        2 => state.head = choices.mutated(&state.head),
        3 => forge_list(choices, &mut state.head.extents),
        4 => {
            state.erasures.units.push(choices.mutated(&UnitRange { start: 512, end: 600 }));
            state.erasures.below = choices.number(0) as u32;
        }
        5 => state.role = choices.pick(&[Role::Follower, Role::Fenced { by: None }, Role::Exported]).clone(),
        6 => state.settings.cache_bytes = choices.number(state.settings.cache_bytes),
        _ => {}
    }
    let mut slot = state.to_slot(revision);
    if kind == 7 {
        let frame = &mut slot[LinkState::PREFIX_BYTES..length];
        let forged = forge_frame(choices, frame, true);
        frame.copy_from_slice(&forged);
        if LinkState::from_slot(&slot[..length]).is_ok_and(|(_, new)| new.settings.key_file.is_some()) {
            return Ok(());
        }
    }
    Ok(link.write(offset, &slot)?)
}

fn forge_cache(choices: &mut Choices<'_>, cache: &Disk) -> Verdict<()> {
    if choices.one_in(6) {
        return Ok(cache.write(0, &cache_header(Serial(choices.number(4))))?);
    }
    let number = choices.below(TABLES) as u64;
    let offsets = [0, UNIT as u64].map(|slot| table_offset(number) + slot);
    let tables = offsets.iter().filter_map(|&at| Table::from_unit(number, &unit_at(cache, at).ok()?));
    let mut table = tables.max_by_key(Table::revision).unwrap_or(Table::EMPTY);
    let (first, zeros) = (choices.below(512) as u64, UnitSum::of(&[0; UNIT]));
    let (count, kind) = (1 << choices.below(10), choices.below(4));
    for unit in first..first + count {
        let sum = match table.get(unit) {
            Cached::Clean(sum) | Cached::Dirty(sum) => sum,
            Cached::Absent | Cached::Logged => zeros,
        };
        table.set(unit, [Cached::Absent, Cached::Clean(sum), Cached::Dirty(sum), Cached::Logged][kind]);
    }
    Ok(cache.write(*choices.pick(&offsets), table.revise(number))?)
}

pub(super) fn run(input: &[u8]) -> Verdict<()> {
    let choices = &mut Choices(input);
    let (host, ending, exercise) = (choices.pick(&*HOSTS), choices.below(3), Exercise::choose(choices));
    let machine = host.copy_to(&site(host.site.service.lock().objects.clone(), false));
    let (link, cache) = machine.link_and_cache().ok_or("no link or cache")?;
    choices.repeat(4, |choices| {
        if choices.one_in(3) { forge_cache(choices, &cache) } else { forge_link(choices, &link) }
    })?;
    use_pool(machine.open_pool()?, &exercise, ending)
}
