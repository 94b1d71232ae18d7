//! Advisory locks that stand for the whole pool.
//!
//! A lock is taken on every member that the handle has open, in the order of their
//! guids. Two processes so exclude each other if they have any member in common.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::member_set::{Member, MemberSet};
use super::{Lock, Vdev};
use crate::{Error, Result};

/// The locks of all members as one.
pub(crate) struct PoolLocks<'a>(&'a Vdev);

/// A file that is open for reading takes no exclusive lock, and nothing is written to it.
fn lockable(member_set: &MemberSet, lock: Lock) -> impl Iterator<Item = &Arc<Member>> {
    member_set.open.iter().filter(move |member| lock != Lock::Exclusive || member.device.is_writable())
}

fn release(member_set: &MemberSet, number: u64) -> io::Result<()> {
    let mut outcome = Ok(());
    for member in &member_set.open {
        outcome = outcome.and(member.device.locking().try_lock(number, Lock::Released).map(drop));
    }
    outcome
}

impl PoolLocks<'_> {
    /// As [`Locking::try_lock`](super::Locking::try_lock).
    pub(crate) fn try_lock(&self, number: u64, lock: Lock) -> io::Result<bool> {
        let (mut held, member_set) = (self.0.held.lock(), self.0.member_set());
        if lock == Lock::Released {
            held.locks.remove(&number);
            return release(&member_set, number).map(|()| true);
        }
        for member in lockable(&member_set, lock) {
            let outcome = member.device.locking().try_lock(number, lock);
            if !matches!(outcome, Ok(true)) {
                if !held.locks.contains_key(&number) {
                    release(&member_set, number)?;
                }
                return outcome;
            }
        }
        held.locks.insert(number, lock);
        Ok(true)
    }

    /// As [`Locking::wait_lock`](super::Locking::wait_lock).
    pub(crate) fn wait_lock(&self, number: u64) -> io::Result<()> {
        loop {
            let member_set = self.0.member_set();
            let outcome = lockable(&member_set, Lock::Exclusive)
                .try_for_each(|member| member.device.locking().wait_lock(number));
            let mut held = self.0.held.lock();
            if outcome.is_ok() && Arc::ptr_eq(&member_set, &self.0.member_set()) {
                held.locks.insert(number, Lock::Exclusive);
                return Ok(());
            }
            release(&member_set, number).and(outcome)?;
        }
    }

    /// As [`Locking::lowest_lock`](super::Locking::lowest_lock).
    pub(crate) fn lowest_lock(&self, numbers: Range<u64>) -> io::Result<Option<u64>> {
        self.0.member_set().open.iter().try_fold(None, |lowest: Option<u64>, member| {
            Ok(member.device.locking().lowest_lock(numbers.start..lowest.unwrap_or(numbers.end))?.or(lowest))
        })
    }
}

impl Vdev {
    /// Runs a call on the pool's locks.
    pub(crate) fn locks<T>(&self, call: impl FnOnce(&PoolLocks<'_>) -> io::Result<T>) -> Result<T> {
        call(&PoolLocks(self)).map_err(|source| {
            let path = self.member_set().open.first().map(|member| member.path().into()).unwrap_or_default();
            Error::Device { path, source }
        })
    }

    /// Whether a member was opened, since the last call, that another process has locked
    /// against this one. A writer must then let go and queue again.
    pub(crate) fn take_lock_gap(&self) -> bool {
        std::mem::take(&mut self.held.lock().has_gap)
    }
}
