//! One round of publishing: cut, upload, replace the head, and delete what it no longer reaches.

use std::collections::{BTreeMap, HashSet};

use super::Bucket;
use super::changes::Cut;
use super::map::keys_over;
use super::map_update::MapUpdate;
use super::objects::Condition;
use super::ranges::{Units, cut_at, length};
use super::segments::{Packer, Uploads};
use crate::format::UNIT;
use crate::format::bucket::{Chore, FULL, Head, Retired, Segment};
use crate::format::ids::Serial;
use crate::format::inode::Timestamp;
use crate::format::link::{Cached, LinkState, TABLE_UNITS, UnitSum};
use crate::format::wire::ensure;
use crate::{Error, Result};

/// A round repacks this much, or twice what it uploads if that is more.
const REPACKED_UNITS: u64 = 16384;
/// Freed runs of this length leave the cache at once. Shorter ones are likely to be used again.
const HOLE_UNITS: u64 = 256;
/// A host that has lost the pool may still have been uploading, so the bucket is searched for such objects
/// this often. A large pool is searched less often, in proportion to the units beyond the second figure.
const SWEEP_SECONDS: u64 = 24 * 60 * 60;
const SWEPT_UNITS: u64 = 1 << 28;
/// How often a round is begun again because one of this host's earlier heads has arrived late.
const MAX_TRIES: usize = 8;

/// What a round has left to later ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Left {
    #[default]
    Nothing,
    /// Repacking, which nobody has asked for.
    Collection,
    /// Part of an erasure, of a trim, or of what has been freed.
    Chore,
}

/// A head that is ready to be sent.
struct Draft {
    head: Head,
    expired: Vec<Retired>,
    /// The checksums of the units of logs, which the cache's tables lack.
    log_sums: BTreeMap<u64, UnitSum>,
    /// The units of the cut that failed their checksums: a power cut tore them, or the cache is damaged.
    lost: Units,
    has_repacked: bool,
}

impl Bucket {
    pub(super) fn check_not_abandoned(&self) -> Result<()> {
        if self.keeper.lock().queue.is_abandoned { Err(Error::Interrupted) } else { Ok(()) }
    }

    pub(super) fn round(&self, takes_logs: bool) -> Result<Left> {
        for _ in 0..MAX_TRIES {
            let condition = self.confirm_head()?;
            let alone = self.writes.write();
            let (cut, now) = (self.keeper.lock().changes.cut(takes_logs), Timestamp::now().seconds);
            drop(alone);
            let state = self.link.state();
            match state.and_then(|state| self.send(&state, &cut, &condition, now)) {
                Ok(Some(draft)) => return self.conclude(&cut, &draft, now),
                outcome => {
                    self.keeper.lock().changes.take_back(&*self.own_cache()?, cut);
                    self.progress.notify_all();
                    let noted = self.link.update(|state| state.swept = None);
                    outcome.and(noted)?;
                }
            }
        }
        Err(self.client.error(format!("{} keeps refusing to replace the pool's head", self.client.server())))
    }

    /// Publishes a cut. `None` if the head was not the one that it was to replace.
    fn send(&self, state: &LinkState, cut: &Cut, condition: &Condition, now: i64) -> Result<Option<Draft>> {
        let mut draft = self.draft(state, cut, now)?;
        if draft.head == (Head { serial: draft.head.serial, ..state.head.clone() }) {
            draft.head.serial = state.head.serial;
            return Ok(Some(draft));
        }
        Ok(self.swap_head(&mut draft.head, condition)?.then_some(draft))
    }

    fn draft(&self, state: &LinkState, cut: &Cut, now: i64) -> Result<Draft> {
        let (base, mut uploads) = (&state.head, Uploads::new(self.client.clone()));
        let head =
            Head { serial: base.serial.next(), syncs_to_bucket: state.syncs_to_bucket, ..base.clone() };
        let mut draft = Draft {
            head,
            expired: Vec::new(),
            log_sums: BTreeMap::new(),
            lost: Units::default(),
            has_repacked: false,
        };
        let mut packer = Packer::new(&mut uploads, draft.head.serial, base.next_segment);
        let mut replaced = self.keeper.lock().changes.in_cut.clone();
        self.pack(cut, &replaced, &mut packer, &mut draft)?;

        let budget = REPACKED_UNITS.max(2 * replaced.count());
        let due = base
            .chore
            .as_ref()
            .map(|chore| self.due_for_chore(base, chore, budget))
            .transpose()?
            .unwrap_or_default();
        let is_for_chore = !due.is_empty();
        let segments = if is_for_chore { due } else { self.emptiest(base, budget)? };
        let must_go = |row: &Segment| {
            base.chore
                .as_ref()
                .is_some_and(|chore| chore.below == FULL || chore.segments.contains(&row.number()))
        };
        draft.lost.iter().for_each(|units| replaced.remove(units));
        replaced.extend(cut.freed.iter());
        let mut unmoved = self.repack(base, &segments, &replaced, must_go, &mut packer)?;
        let unreadable = unmoved.segments.clone();
        draft.has_repacked =
            segments.iter().any(|row| !(row.is_damaged && unmoved.segments.contains(&row.number())));
        unmoved
            .segments
            .retain(|&number| segments.iter().any(|row| row.number() == number && !row.is_damaged));
        unmoved.units.extend(cut.freed.iter());

        let packed = packer.finish()?;
        let update = MapUpdate { map: &self.map, uploads: &mut uploads, head: &mut draft.head, now };
        update.apply(&unmoved.units, packed, &unmoved.segments)?;
        // A row that disagrees with the map would outlive its repacking, and be chosen again in every round.
        let retired: HashSet<_> = draft.head.retired.iter().map(|retired| retired.name).collect();
        for row in &segments {
            let is_settled = match unreadable.contains(&row.number()) {
                true => self.map.segment(base, row.number())?.as_ref() == Some(row),
                false => retired.contains(&row.name),
            };
            ensure(is_settled, "segment table")?;
        }
        draft.head.chore.take_if(|_| !(is_for_chore && draft.has_repacked));
        self.add_erasures(base, cut, draft.head.serial, &mut draft.head.chore)?;
        draft.expired = draft.head.expire(now, base.chore.is_some() || draft.head.chore.is_some());
        // The cache is flushed before the head is sent. Most of that can be done while the uploads end.
        self.own_cache()?.flush_ahead()?;
        uploads.finish().map(|()| draft)
    }

    fn pack(&self, cut: &Cut, units: &Units, packer: &mut Packer<'_>, draft: &mut Draft) -> Result<()> {
        let (cache, mut buffer) = (self.own_cache()?, vec![0; TABLE_UNITS as usize * UNIT]);
        for part in units.iter().flat_map(|range| cut_at(range, TABLE_UNITS)) {
            self.check_not_abandoned()?;
            let bytes = &mut buffer[..length(&part) as usize * UNIT];
            let mut are_good: Vec<_> =
                cache.read(part.start, bytes).into_iter().map(Cached::is_unpublished).collect();
            self.keeper.lock().changes.restore(part.start, bytes, &mut are_good);
            for ((unit, bytes), is_good) in part.zip(bytes.chunks(UNIT)).zip(are_good) {
                if !is_good {
                    draft.lost.insert(unit..unit + 1);
                    continue;
                }
                draft.log_sums.extend(cut.logged.contains(unit).then(|| (unit, UnitSum::of(bytes))));
                packer.add(unit, bytes)?;
            }
        }
        Ok(())
    }

    /// Adds the cut's erasures to a chore. The rounds that follow carry them out.
    fn add_erasures(&self, base: &Head, cut: &Cut, serial: Serial, chore: &mut Option<Chore>) -> Result<()> {
        if cut.erasures.is_empty() {
            return Ok(());
        }
        let chore = chore.get_or_insert_default();
        if cut.erasures.below > 0 {
            (chore.through, chore.below) = (serial, chore.below.max(cut.erasures.below));
        }
        for units in &cut.erasures.units {
            chore.segments.extend(
                self.map.lookup(base, units.start..units.end)?.iter().flat_map(|it| it.segment.segment),
            );
        }
        chore.segments.sort_unstable();
        chore.segments.dedup();
        Ok(())
    }

    /// Takes up a head that has been published.
    fn conclude(&self, cut: &Cut, draft: &Draft, now: i64) -> Result<Left> {
        let settled = self.settle(cut, draft, now);
        self.keeper.lock().changes.end_cut();
        self.progress.notify_all();
        settled?;

        let (head, state) = (&draft.head, self.link.state()?);
        let keys: Vec<_> = draft.expired.iter().map(|retired| retired.name.to_string()).collect();
        self.client.delete(&keys).inspect_err(|_| drop(self.link.update(|state| state.swept = None)))?;
        let interval = SWEEP_SECONDS * (1 + head.stored_units / SWEPT_UNITS);
        if head.chore.is_none() && state.swept.is_none_or(|time| now.abs_diff(time) > interval) {
            self.sweep(head)?;
            self.link.update(|state| state.swept = Some(now))?;
        }

        let keeper = self.keeper.lock();
        let has_grown = !cut.dirty.is_empty() || !cut.freed.is_empty() || !cut.logged.is_empty();
        if head.chore.is_some() || cut.is_partial {
            return Ok(Left::Chore);
        } else if head.needs_repacking() && (has_grown || draft.has_repacked) {
            return Ok(Left::Collection);
        } else if keeper.changes.is_empty() && self.syncs_to_bucket() == head.syncs_to_bucket {
            self.link.update(|state| state.work = None)?;
        }
        Ok(Left::Nothing)
    }

    /// Records the head in the link, and only then lets the cache drop what it has.
    fn settle(&self, cut: &Cut, draft: &Draft, now: i64) -> Result<()> {
        let (cache, mut keeper) = (self.own_cache()?, self.keeper.lock());
        let recorded = self.link.update(|state| {
            if state.head.chore.is_some() && draft.head.chore.is_none() {
                state.swept = None;
            }
            if state.head.serial != draft.head.serial {
                state.attempts.clear();
            }
            (state.head, state.erasures) = (draft.head.clone(), keeper.changes.erasures.clone());
            state.work.iter_mut().for_each(|work| work.since = now);
        });
        recorded.inspect_err(|_| keeper.changes.take_back(&cache, cut.clone()))?;
        let published = keeper.changes.in_cut.clone();
        drop(keeper);

        let ranges: Vec<_> = published.iter().flat_map(|range| cut_at(range, TABLE_UNITS)).collect();
        for parts in ranges.chunk_by(|a, b| a.start / TABLE_UNITS == b.start / TABLE_UNITS) {
            let changes = &self.keeper.lock().changes;
            cache.edit(parts[0].start..parts[parts.len() - 1].end, |unit, old| match old {
                _ if !published.contains(unit) || !changes.is_unchanged(unit) => old,
                _ if draft.lost.contains(unit) => Cached::Absent,
                Cached::Dirty(sum) => Cached::Clean(sum),
                Cached::Logged => draft.log_sums.get(&unit).map_or(Cached::Absent, |sum| Cached::Clean(*sum)),
                _ => old,
            })?;
        }
        for units in cut.freed.iter().filter(|units| length(units) >= HOLE_UNITS) {
            for table in cache.tables(keys_over(&units, TABLE_UNITS)) {
                let _keeper = self.keeper.lock();
                cache.remove(table, |unit, cached| units.contains(&unit) && !cached.is_unpublished())?;
            }
        }
        Ok(())
    }
}
