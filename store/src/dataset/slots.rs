//! The slot sets that a pool has of one key, and how they are merged into one.
//!
//! Two pools can change the slots of one key, and send each other streams. A set therefore lists the slots
//! that were retired from it, and a merge takes every slot that no set has retired. Only the holder of the
//! master key can tell a set from a forgery, so all sets are kept until an unlock.

use std::collections::HashSet;

use crate::crypto::{MasterKey, Secret, random, slots};
use crate::format::catalog::Trust;
use crate::format::ids::{KeyId, SlotId};
use crate::format::slot::{MAX_RETIRED, MAX_SLOTS, Slot, SlotSet};
use crate::{Damage, Error, Fault, Result};

/// All the sets that a pool has of one key.
#[derive(Clone)]
pub(crate) struct Sets {
    pub key: KeyId,
    /// The pool's own set, or the damage if every copy of it is lost.
    pub own: Result<SlotSet, Damage>,
    pub trust: Trust,
    /// The sets from streams that wait to be verified, oldest first.
    pub waiting: Vec<SlotSet>,
}

/// What a secret has opened.
pub(crate) struct Opened {
    pub master: MasterKey,
    /// The slots that the secret opens. There is at least one.
    pub slots: Vec<Slot>,
}

/// Whether a search ends at the first slot that opens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Search {
    First,
    All,
}

impl Sets {
    pub(crate) fn all(&self) -> impl Iterator<Item = &SlotSet> {
        self.own.iter().chain(&self.waiting)
    }

    pub(crate) fn own(&self) -> Result<&SlotSet> {
        self.own.as_ref().map_err(|damage| Error::Damaged(damage.clone()))
    }

    /// Every slot once: the pool's own, and then the others, newest first. Never empty.
    pub(crate) fn slots(&self) -> Result<Vec<&Slot>> {
        let mut found: Vec<&Slot> = Vec::new();
        for slot in self.own.iter().chain(self.waiting.iter().rev()).flat_map(|set| &set.slots) {
            let is_revoked = self.is_certain() && self.bars(slot);
            if !is_revoked && !found.iter().any(|other| other.is_same(slot)) {
                found.push(slot);
            }
        }
        if found.is_empty() { self.own().map(|_| found) } else { Ok(found) }
    }

    fn is_certain(&self) -> bool {
        self.trust == Trust::Verified
    }

    /// Whether the pool's own set has retired a slot, so that an old stream must not bring it back.
    fn bars(&self, slot: &Slot) -> bool {
        self.own.as_ref().is_ok_and(|own| {
            own.retired.contains(&slot.id) && !own.slots.iter().any(|kept| kept.is_same(slot))
        })
    }

    /// Whether a set from a stream has anything to add, as far as can be told without the key.
    pub(crate) fn lacks(&self, set: &SlotSet) -> bool {
        let is_covered = |own: &SlotSet| {
            let is_known = |slot: &Slot| own.retired.contains(&slot.id) || own.has(slot.id);
            set.slots.iter().all(is_known) && set.retired.iter().all(|id| own.retired.contains(id))
        };
        let is_old_news = self.is_certain() && self.own.as_ref().is_ok_and(is_covered);
        !is_old_news && !self.all().any(|held| held == set)
    }

    /// Whether an unlock may find something to merge or to retire.
    pub(crate) fn is_unsettled(&self) -> bool {
        !self.waiting.is_empty()
            || self.trust == Trust::Restored
            || self.own.as_ref().is_ok_and(|own| own.retired.iter().any(|&id| own.has(id)))
    }

    /// The sets that the holder of `master` made.
    fn authentic(&self, master: &MasterKey) -> Self {
        let is_authentic = |set: &SlotSet| slots::is_authentic(master, set);
        let forged = Damage { fault: Fault::Authentication, location: None };
        Self {
            key: self.key,
            own: self.own.clone().and_then(|own| if is_authentic(&own) { Ok(own) } else { Err(forged) }),
            trust: self.trust,
            waiting: self.waiting.iter().filter(|set| is_authentic(set)).cloned().collect(),
        }
    }

    /// Tries a secret against the slots, each in its own format. `None` means that it opens none.
    ///
    /// A secret that is valid in no slot's format is an error that says why.
    pub(crate) fn open(&self, secret: &Secret, search: Search) -> Result<Option<Opened>> {
        let (all, mut opened, mut failure) = (self.slots()?, None::<Opened>, None);
        let fits = |slot: &&&Slot| secret.check(slot.header.format).is_ok();
        if !all.iter().any(|slot| fits(&slot)) {
            secret.check(all[0].header.format)?;
        }
        for &slot in all.iter().filter(fits) {
            // A slot whose cost is beyond this machine must not hide those after it.
            let outcome = slots::unwrap(self.key, slot, secret);
            let Ok(Some(master)) = outcome.map_err(|error| failure = Some(error)) else { continue };
            let sets = self.authentic(&master);
            let mut copies = sets.all().flat_map(|set| &set.slots).filter(|copy| copy.is_same(slot));
            if copies.any(|copy| !sets.bars(copy)) {
                opened.get_or_insert(Opened { master, slots: Vec::new() }).slots.push(slot.clone());
                if search == Search::First {
                    break;
                }
            } else if sets.all().next().is_none() {
                failure = Some(Fault::Authentication.into());
            }
        }
        match (opened, failure) {
            (None, Some(error)) => Err(error),
            (None, None) => self.own().map(|_| None),
            (opened, _) => Ok(opened),
        }
    }

    /// As [`Self::merge`], for a caller that does not know which secrets its user has.
    pub(crate) fn merge_keeping_own(&self, master: &MasterKey) -> Draft {
        self.merge(master, |slot| self.own.as_ref().is_ok_and(|own| own.slots.contains(slot)))
    }

    /// Merges the authentic sets, and drops every slot that one of them has retired. A slot that `is_in_use`,
    /// such as the one that the user's secret has just opened, is kept even if another pool has retired it.
    /// Otherwise a stream could take away the only secret that this pool's owner has.
    pub(crate) fn merge(&self, master: &MasterKey, is_in_use: impl Fn(&Slot) -> bool) -> Draft {
        let mut sets = self.authentic(master);
        let mut by_age: Vec<_> = sets.all().collect();
        by_age.sort_by_key(|set| set.generation);
        let generation = by_age.last().map_or(0, |set| set.generation);
        let mut seen = HashSet::new();
        let retired = by_age.iter().flat_map(|set| &set.retired).copied();
        let retired: Vec<SlotId> = retired.filter(|&id| seen.insert(id)).collect();

        if let (Ok(own), Trust::Restored) = (&mut sets.own, self.trust) {
            // A retired slot that was restored from a backup gets a new id, so that no set, here or in a
            // replica, retires it again.
            for slot in own.slots.iter_mut().filter(|slot| seen.contains(&slot.id)) {
                slot.id = SlotId(random());
            }
        }
        let mut draft = Draft { generation, slots: Vec::new(), retired };
        let candidates = || sets.all().flat_map(|set| &set.slots).filter(|slot| !sets.bars(slot));
        candidates()
            .filter(|slot| !seen.contains(&slot.id) || is_in_use(slot))
            .for_each(|slot| draft.take(slot));
        // A restored slot and its retired original differ only in id. The draft must keep
        // the id that is not retired.
        for live in candidates().filter(|slot| !seen.contains(&slot.id)) {
            let stale = draft.slots.iter_mut().filter(|slot| slot.is_same(live) && seen.contains(&slot.id));
            stale.for_each(|slot| slot.id = live.id);
        }
        if draft.slots.is_empty() {
            candidates().for_each(|slot| draft.take(slot));
        }
        draft
    }
}

/// The slots of a key while they are being changed. The pool's own come first.
pub(crate) struct Draft {
    generation: u64,
    pub slots: Vec<Slot>,
    retired: Vec<SlotId>,
}

impl Draft {
    fn take(&mut self, slot: &Slot) {
        if !self.slots.iter().any(|taken| taken.is_same(slot)) {
            self.slots.push(slot.clone());
        }
    }

    /// Takes slots out for good, and returns the place and the number of the first.
    pub(crate) fn retire(&mut self, is_doomed: impl Fn(&Slot) -> bool) -> Option<(usize, u32)> {
        let first = self.slots.iter().position(&is_doomed).map(|at| (at, self.slots[at].number));
        for slot in self.slots.extract_if(.., |slot| is_doomed(slot)) {
            self.retired.retain(|&id| id != slot.id);
            self.retired.push(slot.id);
        }
        first
    }

    /// Signs the slots as sets. The first is the pool's own, and slots beyond the
    /// eighth go into waiting sets.
    pub(crate) fn sign(mut self, master: &MasterKey) -> Vec<SlotSet> {
        self.retired.drain(..self.retired.len().saturating_sub(MAX_RETIRED));
        let sign = |slots: &mut [Slot]| {
            // A slot keeps its number unless one before it has that.
            let mut is_taken = [false; MAX_SLOTS];
            let displaced = slots.iter_mut();
            let displaced: Vec<_> = displaced
                .filter(|slot| std::mem::replace(&mut is_taken[slot.number as usize], true))
                .collect();
            let free = (0..).zip(is_taken).filter(|(_, is_taken)| !is_taken);
            displaced.into_iter().zip(free).for_each(|(slot, (number, _))| slot.number = number);
            slots.sort_by_key(|slot| slot.number);
            slots::sign(master, self.generation.saturating_add(1), slots.to_vec(), self.retired.clone())
        };
        self.slots.chunks_mut(MAX_SLOTS).map(sign).collect()
    }
}
