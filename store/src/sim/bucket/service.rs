//! An object store in memory, which drops, delays and repeats requests, and loses replies.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use fastrand::Rng;

use crate::bucket::{Answer, Condition, ETag, Refusal};
use crate::format::UNIT;

/// A listing is this short, so that a small pool needs several.
const KEYS_PER_LISTING: usize = 5;

/// A request that changes the bucket.
#[derive(Clone)]
pub(super) enum Change {
    Put { key: String, bytes: Bytes, condition: Condition },
    Delete(Vec<String>),
}

pub(in crate::sim) struct Service {
    pub objects: BTreeMap<String, Bytes>,
    /// How many requests go wrong. Conditional writes do so three times as often.
    pub fault_percent: u32,
    /// Sabotage: takes every write, whatever its condition.
    pub ignores_conditions: bool,
    /// How many heads have taken effect after their sender had stopped waiting.
    pub late_heads: u64,
    /// The bytes of all the objects that it has been given, whether or not it still has them.
    pub uploaded_bytes: u64,
    /// Requests that are still on their way.
    late: Vec<Change>,
    rng: Rng,
}

/// As on S3, equal contents have equal tags.
fn tag(bytes: &[u8]) -> ETag {
    ETag(twox_hash::XxHash3_64::oneshot(bytes).to_string())
}

fn no_reply<T>() -> Answer<T> {
    Err(Refusal::Passing("no reply".into()))
}

impl Service {
    pub(super) fn new(rng: Rng, fault_percent: u32) -> Self {
        let (objects, late) = Default::default();
        Self {
            objects,
            fault_percent,
            ignores_conditions: false,
            late_heads: 0,
            uploaded_bytes: 0,
            late,
            rng,
        }
    }

    fn apply(&mut self, change: Change) -> Answer<()> {
        match change {
            Change::Delete(keys) => keys.iter().for_each(|key| drop(self.objects.remove(key))),
            Change::Put { key, bytes, condition } => {
                let holds = match (condition, self.objects.get(&key)) {
                    (Condition::None, _) => true,
                    (Condition::Absent, old) => old.is_none(),
                    (Condition::Matches(wanted), old) => old.is_some_and(|old| tag(old) == wanted),
                };
                if !holds && !self.ignores_conditions {
                    return Err(Refusal::Conflict);
                }
                self.uploaded_bytes += bytes.len() as u64;
                self.objects.insert(key, bytes);
            }
        }
        Ok(())
    }

    /// Lets each request that is still on its way arrive, with this chance.
    pub(super) fn deliver(&mut self, percent: u32) {
        self.rng.shuffle(&mut self.late);
        let arriving: Vec<_> = self.late.extract_if(.., |_| self.rng.u32(..100) < percent).collect();
        for change in arriving {
            let is_head = matches!(&change, Change::Put { key, .. } if key == "head");
            self.late_heads += u64::from(self.apply(change).is_ok() && is_head);
        }
    }

    /// Late requests arrive only here and between operations, so that a reader's view stands still.
    pub(super) fn change(&mut self, change: Change) -> Answer<()> {
        self.deliver(self.fault_percent.min(10));
        let is_conditional =
            matches!(&change, Change::Put { condition, .. } if *condition != Condition::None);
        if self.rng.u32(..100) >= self.fault_percent * if is_conditional { 3 } else { 1 } {
            return self.apply(change);
        }
        let (arrives_now, arrives_later) = (self.rng.bool(), self.rng.bool());
        self.late.extend(arrives_later.then(|| change.clone()));
        match arrives_now.then(|| self.apply(change)) {
            Some(answer) if arrives_later && self.rng.bool() => answer,
            _ => no_reply(),
        }
    }

    fn answer<T>(&mut self, read: impl FnOnce(&BTreeMap<String, Bytes>) -> Answer<T>) -> Answer<T> {
        if self.rng.u32(..100) < self.fault_percent { no_reply() } else { read(&self.objects) }
    }

    pub(super) fn get(&mut self, key: &str, range: Range<u64>) -> Answer<(Vec<u8>, Option<ETag>)> {
        self.answer(|objects| {
            let bytes =
                objects.get(key).filter(|it| range.start < it.len() as u64).ok_or(Refusal::Missing)?;
            Ok((bytes[range.start as usize..bytes.len().min(range.end as usize)].into(), Some(tag(bytes))))
        })
    }

    pub(super) fn list(&mut self, folder: &str, after: Option<&str>) -> Answer<Vec<String>> {
        self.answer(|objects| {
            let keys = objects.keys().filter(|key| key.starts_with(folder) && Some(key.as_str()) > after);
            Ok(keys.take(KEYS_PER_LISTING).cloned().collect())
        })
    }

    /// What all segments hold, without their tags, which come to less than a unit in each.
    pub(super) fn segment_bytes(&self) -> u64 {
        let segments = self.objects.iter().filter(|(key, _)| key.starts_with("data/"));
        segments.map(|(_, bytes)| (bytes.len() / UNIT * UNIT) as u64).sum()
    }

    pub(super) fn holds(&self, bytes: &[u8]) -> bool {
        self.objects.values().any(|object| object.windows(bytes.len()).any(|it| it == bytes))
    }

    pub(super) fn total_bytes(&self) -> u64 {
        self.objects.values().map(|bytes| bytes.len() as u64).sum()
    }
}
