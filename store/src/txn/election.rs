//! Choosing among the roots that the members hold.
//!
//! A member that was away holds an older root, and one that a crash caught may hold
//! a newer root that was never acknowledged. Either may be overwritten. A member that
//! was written apart from the others holds acknowledged changes, and must not be.

use std::sync::Arc;

use crate::device::Member;
use crate::format::ids::{Generation, Guid};
use crate::format::root::Root;
use crate::{Error, Result};

/// A member and the newest root in its own ring.
#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub member: &'a Arc<Member>,
    pub root: &'a Root,
}

impl Candidate<'_> {
    fn guid(&self) -> Guid {
        self.member.guid
    }

    /// The root that made it current, if by its own account it is. Otherwise its root is only a copy of another's.
    fn joined(&self) -> Option<Generation> {
        self.root.entry(self.guid()).filter(|entry| entry.is_current()).map(|entry| entry.since)
    }

    /// Whether it has gone on without `other`, and that is not just old news.
    fn has_left(&self, other: &Self) -> bool {
        !self.root.counts_on(other.guid())
            && other.joined().is_some_and(|joined| self.root.generation >= joined)
    }

    /// Whether `other` has gone on without it, and it has committed nothing since.
    fn is_idle_since_left_by(&self, other: &Self) -> bool {
        let left = other.root.entry(self.guid()).map_or(other.root.generation, |entry| entry.since);
        other.has_left(self) && Some(self.root.generation) <= self.joined().max(Some(left))
    }

    /// Whether a member that it relies on has gone on without it. That one never
    /// got whatever is new in its root, so nobody was told of it.
    fn is_superseded_by(&self, other: &Self) -> bool {
        self.root.counts_on(other.guid()) && self.is_idle_since_left_by(other)
    }

    fn has_diverged_from(&self, winner: &Self) -> bool {
        let is_explained = || self.is_idle_since_left_by(winner) || winner.root.descends_from(self.root);
        self.joined().is_some() && self.root != winner.root && (self.has_left(winner) || !is_explained())
    }
}

/// The root that the pool goes on from, if there is any.
pub(super) fn elect<'a>(candidates: &[Candidate<'a>]) -> Result<Option<&'a Root>> {
    let is_standing = |it: &&Candidate<'_>| !candidates.iter().any(|other| it.is_superseded_by(other));
    let mut standing: Vec<_> = candidates.iter().filter(is_standing).collect();
    if standing.is_empty() {
        standing.extend(candidates);
    }
    let Some(winner) = standing.iter().max_by_key(|it| (it.root.generation, it.joined().is_some())) else {
        return Ok(None);
    };
    match standing.iter().find(|it| it.has_diverged_from(winner)) {
        Some(loser) => {
            Err(Error::Diverged { newer: winner.member.path().into(), older: loser.member.path().into() })
        }
        None => Ok(Some(winner.root)),
    }
}
