//! The head decides which host may write. Whoever has replaced it last owns the pool, and any other is fenced off.

use super::Bucket;
use super::client::{Client, HEAD};
use super::objects::Condition;
use crate::crypto::random_guid;
use crate::format::bucket::Head;
use crate::format::ids::Serial;
use crate::format::link::{LinkState, Role};
use crate::{Error, Result};

/// How often a head is sent before the host concludes that it cannot win against another's.
pub(super) const MAX_SWAPS: usize = 50;

impl Client {
    pub(super) fn prefix_in_use(&self) -> Error {
        self.error("the prefix is in use: it holds a pool already")
    }

    /// Fails unless `found` is `seen`, or may have come after it.
    pub(super) fn check_succession(&self, seen: &Head, found: &Head) -> Result<()> {
        if found.bucket_pool != seen.bucket_pool {
            Err(self.error(format!("the prefix now holds another pool, '{}'", found.name)))
        } else if found.serial < seen.serial || (found.serial == seen.serial && found != seen) {
            Err(self.error(format!(
                "the bucket has been rolled back: it offers generation {}, {} generation {} that this host has seen",
                found.serial.0,
                if found.serial == seen.serial { "which differs from the" } else { "older than the" },
                seen.serial.0
            )))
        } else {
            Ok(())
        }
    }

    pub(super) fn missing_head(&self) -> Error {
        self.error(format!("the object '{HEAD}' is missing, so there is no pool there"))
    }
}

impl LinkState {
    /// Whether this host has written `head`.
    pub(super) fn has_sent(&self, head: &Head) -> bool {
        *head == self.head
            || (head.serial == self.head.serial.next() && self.attempts.contains(&head.attempt))
    }
}

impl Bucket {
    /// Makes sure that the bucket's head is the link's, and returns the condition for replacing it. The caller is the keeper.
    pub(super) fn confirm_head(&self) -> Result<Condition> {
        self.check_owner()?;
        self.take_up(self.client.head()?)
    }

    fn take_up(&self, found: Option<(Head, Condition)>) -> Result<Condition> {
        let state = self.link.state()?;
        let is_new = state.head.serial == Serial(0);
        match found {
            None if is_new => Ok(Condition::Absent),
            None => Err(self.client.missing_head()),
            Some((head, condition)) if head == state.head => Ok(condition),
            Some((head, condition)) if state.has_sent(&head) => {
                // Its round was given up, so the cache still counts all that it holds as unpublished.
                self.link
                    .update(|state| (state.head, state.attempts, state.swept) = (head, Vec::new(), None))?;
                Ok(condition)
            }
            Some(_) if is_new => Err(self.client.prefix_in_use()),
            Some((head, _)) => {
                self.client.check_succession(&state.head, &head)?;
                self.link.update(|state| state.role = Role::Fenced { by: head.owner })?;
                self.check_owner().and(Err(Error::Aborted))
            }
        }
    }

    /// Sends the successor of the link's head, and returns whether that is now the bucket's head.
    pub(super) fn swap_head(&self, head: &mut Head, condition: &Condition) -> Result<bool> {
        head.attempt = random_guid();
        // After a power cut the cache must not be behind the bucket, and the host must know its own head.
        if let Some(cache) = self.cache() {
            cache.set_serial(head.serial).and_then(|()| cache.flush())?;
        }
        self.link.update(|state| state.attempts.push(head.attempt))?;
        if self.client.put_head(head, condition)? {
            return Ok(true);
        }
        // An earlier try may have arrived although its reply did not.
        match self.client.head()? {
            Some((found, _)) if found == *head => Ok(true),
            found => self.take_up(found).map(|_| false),
        }
    }

    /// Publishes a head that differs only by `change`. The caller is the keeper, and no round is under way.
    pub(super) fn replace_head(&self, change: impl Fn(&mut Head)) -> Result<()> {
        for _ in 0..MAX_SWAPS {
            let condition = self.confirm_head()?;
            let mut head = self.link.state()?.head.clone();
            head.serial = head.serial.next();
            change(&mut head);
            if self.swap_head(&mut head, &condition)? {
                return self.link.update(|state| (state.head, state.attempts) = (head, Vec::new()));
            }
        }
        Err(self.client.error(format!("{} keeps refusing to replace the pool's head", self.client.server())))
    }

    /// Lets any host import the pool. The caller holds the write lock, and has published everything.
    pub(crate) fn release(&self) -> Result<()> {
        self.abort_publisher();
        self.replace_head(|head| head.owner = None)?;
        self.forget()
    }

    /// Removes the cache. The link goes on to remember the newest head. The caller is the keeper.
    pub(super) fn forget(&self) -> Result<()> {
        self.link.update(|state| (state.role, state.work) = (Role::Exported, None))?;
        self.remove_cache()
    }

    /// Deletes the pool's objects and its cache. The caller holds the write lock.
    pub(crate) fn destroy(&self) -> Result<()> {
        self.abort_publisher();
        // This wins or loses against a host that is importing the pool, and fences off this host's own late heads.
        self.replace_head(|_| {})?;
        // The head goes last, so that a destroy which is cut short can be repeated from the cache.
        self.delete_where(|_| Ok(true))?;
        self.client.delete(&[HEAD.into()])?;
        self.forget()
    }
}
