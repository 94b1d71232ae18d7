//! Following the owner's heads, on a host that only reads.
//!
//! The owner knows nothing of such hosts. So each process keeps to one head for as long as it can, and
//! moves on only between reads, or when an object that its head reaches has been deleted.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rangemap::RangeMap;

use super::Bucket;
use super::cache::Cache;
use super::map::keys_over;
use super::map_update::place;
use super::ranges::Units;
use crate::format::bucket::{Head, IMAGE_UNITS, INDEX_LEAVES, LEAF_UNITS};
use crate::format::ids::Serial;
use crate::format::link::{LinkState, Role, TABLE_UNITS};
use crate::{Error, Result};

/// The head is read at most this often.
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Followed {
    /// The link's state, with the head that this handle reads by. `None` unless the host is a follower.
    pub state: Option<Arc<LinkState>>,
    checked: Option<Instant>,
    /// Set once the handle has had to move on in the middle of a read.
    is_overtaken: bool,
}

impl Bucket {
    pub(crate) fn is_follower(&self) -> bool {
        self.link.last_state().role == Role::Follower
    }

    fn is_check_due(&self) -> bool {
        self.is_follower() && self.followed.lock().checked.is_none_or(|time| time.elapsed() >= INTERVAL)
    }

    pub(super) fn follow_if_due(&self) -> Result<()> {
        self.followed.lock().is_overtaken = false;
        if self.is_check_due() { self.follow(self.client.head()?.map(|(head, _)| head)) } else { Ok(()) }
    }

    /// The same for a server, which goes on with the head that it has while the bucket does not answer.
    /// Returns which head that is.
    pub(crate) fn poll(&self, at_once: bool) -> Result<Serial> {
        if (at_once && self.is_follower()) || self.is_check_due() {
            self.followed.lock().checked = Some(Instant::now());
            self.client.try_head().map(|head| self.follow(head?.map(|(head, _)| head))).transpose()?;
        }
        Ok(self.published()?.head.serial)
    }

    fn follow(&self, head: Option<Head>) -> Result<()> {
        let (head, own) = (head.ok_or_else(|| self.client.missing_head())?, self.published()?);
        self.followed.lock().checked = Some(Instant::now());
        let mut state = self.link.state()?;
        if state.head.serial > head.serial {
            // Another process may have read a newer head since this one was sent.
            let (again, _) = self.client.head()?.ok_or_else(|| self.client.missing_head())?;
            self.client.check_succession(&state.head, &again)?;
            return self.follow(Some(again));
        }
        self.client.check_succession(&state.head, &head)?;
        if own.head.serial <= head.serial {
            // A cache that cannot be brought up to date is passed by.
            let _ = self.as_keeper(|_| self.advance_cache(&head));
            Arc::make_mut(&mut state).head = head;
            self.followed.lock().state = Some(state);
        }
        Ok(())
    }

    /// Removes from the cache what `head` has changed, and records it in the link. The caller is the keeper.
    fn advance_cache(&self, head: &Head) -> Result<()> {
        let old = self.link.state()?;
        if old.role != Role::Follower || old.head.serial > head.serial {
            return Ok(());
        }
        if let Some(cache) = self.cache().filter(|cache| cache.serial() != Some(head.serial)) {
            let known = (cache.serial() == Some(old.head.serial))
                .then(|| self.differences(&cache, &old.head, head).ok());
            let changed = known.flatten().unwrap_or_else(|| std::iter::once(0..IMAGE_UNITS).collect());
            cache.set_serial(Serial(0)).and_then(|()| cache.flush())?;
            let tables = changed.iter().flat_map(|units| cache.tables(keys_over(&units, TABLE_UNITS)));
            for table in tables.collect::<BTreeSet<_>>() {
                cache.remove(table, |unit, _| changed.contains(unit))?;
            }
            cache.flush_all().and_then(|()| cache.set_serial(head.serial))?;
        }
        self.link.update(|state| state.head.clone_from(head))
    }

    /// The units that two heads store in different places, as far as the cache may have them.
    fn differences(&self, cache: &Cache, old: &Head, new: &Head) -> Result<Units> {
        let mut keys = BTreeSet::new();
        let indexes = old.extents.iter().chain(&new.extents);
        for index in indexes.filter(|it| !(old.extents.contains(it) && new.extents.contains(it))) {
            let own = index.key * INDEX_LEAVES..(index.key + 1) * INDEX_LEAVES;
            let (before, after) =
                (self.map.leaves(&old.extents, own.clone())?, self.map.leaves(&new.extents, own)?);
            keys.extend(
                before
                    .iter()
                    .chain(&after)
                    .filter(|it| !(before.contains(it) && after.contains(it)))
                    .map(|it| it.key),
            );
        }
        let mut changed = Units::default();
        for units in keys.into_iter().map(|key| key * LEAF_UNITS..(key + 1) * LEAF_UNITS) {
            if cache.tables(keys_over(&units, TABLE_UNITS)).next().is_some() {
                // The owner may have deleted the old leaf.
                changed.extend(self.differences_within(old, new, &units).unwrap_or(vec![units]));
            }
        }
        Ok(changed)
    }

    fn differences_within(&self, old: &Head, new: &Head, units: &Range<u64>) -> Result<Vec<Range<u64>>> {
        let (before, after) = (self.map.lookup(old, units.clone())?, self.map.lookup(new, units.clone())?);
        let places: RangeMap<_, _> = before.iter().map(|it| (it.units.clone(), place(it))).collect();
        let mut changed: Units = before.iter().chain(&after).map(|it| it.units.clone()).collect();
        for mapping in &after {
            let same = places.overlapping(&mapping.units).filter(|(_, own)| **own == place(mapping));
            same.for_each(|(units, _)| changed.remove(mapping.within(units).units));
        }
        Ok(changed.iter().collect())
    }

    /// Looks for a newer head than that of `state`, which reaches an object that is gone.
    pub(super) fn catch_up(&self, state: &LinkState) -> Result<bool> {
        if self.published()?.head.serial == state.head.serial {
            let found = self.client.head()?.map(|(head, _)| head);
            if self.is_follower() {
                self.follow(found)?;
            } else if let Some(head) = found.filter(|head| head.serial > state.head.serial)
                && !self.link.state().is_ok_and(|own| own.has_sent(&head) || own.head.serial >= head.serial)
            {
                return Err(self.client.error(
                    "another host has taken the pool over, and has since moved this data; import it again",
                ));
            }
        }
        let has_moved = self.published()?.head.serial != state.head.serial;
        self.followed.lock().is_overtaken |= has_moved && self.is_follower();
        Ok(has_moved)
    }

    /// Why a block may fail its checksum although nothing is damaged.
    pub(super) fn overtaken(&self) -> Option<Error> {
        let reason =
            "the host that writes the pool has replaced this data meanwhile; try again, or read a snapshot";
        self.followed.lock().is_overtaken.then(|| self.client.error(reason))
    }
}
