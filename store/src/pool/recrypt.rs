//! Changing how a dataset is encrypted.

use std::time::Duration;

use super::Pool;
use crate::dataset::catalog::Catalog;
use crate::dataset::lease::begin_paused_for;
use crate::dataset::slots::Search;
use crate::dataset::{history, keyring, tidy};
use crate::format::catalog::{Encryption, Trust};
use crate::format::ids::ObjectId;
use crate::format::recrypt::{Goal, Rekey};
use crate::recrypt::{self, Course, Erased, Follower, Plan};
use crate::space::Priority;
use crate::txn::protocol::Request;
use crate::txn::{Claim, Freed, NextKey};
use crate::{DatasetName, Error, Progress, RecryptOptions, RecryptPlan, Result, Secret};

const COPY_POLL: Duration = Duration::from_millis(200);

impl Pool {
    fn plan(&self, name: &DatasetName, options: &RecryptOptions) -> Result<(Plan, Option<Encryption>)> {
        self.inspect(|catalog, view| {
            let plan = Plan::new(&self.store, &view.root, catalog, name, options)?;
            let before = catalog.dataset(plan.top)?.encryption;
            Ok((plan, before))
        })
    }

    /// The right to work on a dataset's job.
    fn claim_recrypt(&self, name: &DatasetName) -> Result<(ObjectId, Claim)> {
        let top = self.inspect(|catalog, _| catalog.find(name))?;
        // Without this, a file that cannot be locked for writing would pass for a busy one.
        self.store.volume.check_writable()?;
        let busy = || Error::Busy { reason: "another recrypt of it is running".into() };
        Ok((top, self.store.claim(top)?.ok_or_else(busy)?))
    }

    /// Checks that a dataset could be re-encrypted and that there is room, and says which keys that takes.
    pub fn plan_recrypt(&self, name: &DatasetName, options: &RecryptOptions) -> Result<RecryptPlan> {
        self.claim_recrypt(name)?;
        self.plan(name, options).map(|(plan, _)| plan.summary)
    }

    /// Rewrites a dataset, its snapshots and its inheriting descendants under another key or cipher,
    /// while others use them. `secret` is the new one that [`Pool::plan_recrypt`] asks for, if it does.
    ///
    /// If it is cut short the datasets are as they were, and the same call goes on with it.
    /// Once it returns they have changed, and [`Pool::erase_after_recrypt`] is due.
    pub fn recrypt(
        &self,
        name: &DatasetName,
        options: &RecryptOptions,
        secret: Option<&Secret>,
        progress: &Progress,
    ) -> Result<()> {
        let (top, _claim) = self.claim_recrypt(name)?;
        let (plan, before) = self.plan(name, options)?;
        let secret = || secret.ok_or_else(|| Error::KeyUnavailable { root: name.to_string() });
        let (goal, is_new, new_key) = match plan.course {
            Course::Erase => return Ok(()),
            Course::Start { goal, choice: None } => (goal, true, None),
            Course::Start { goal, choice: Some(choice) } => {
                let set = choice.make_key(secret()?, &self.unlocked)?;
                let encryption = goal.encryption.map(|encryption| Encryption { key: set.key, ..encryption });
                (Goal { encryption, ..goal }, true, Some(set))
            }
            Course::Resume { goal } => {
                if let Some(new) = goal.encryption.filter(|_| goal.rekey == Rekey::Fresh) {
                    let sets = self.inspect(|catalog, _| keyring::current_sets(catalog, new.key))?;
                    let opened = sets.open(secret()?, Search::First)?;
                    self.unlocked
                        .insert(opened.ok_or_else(|| Error::WrongKey { root: name.to_string() })?.master);
                }
                (goal, false, None)
            }
        };
        let (command, after) = (format!("recrypt {}{name}", options.spell()), goal.encryption);
        let mut follower = Follower::new((top, before), goal, &self.unlocked, self.threads, progress);

        let mut txn = self.begin(Priority::Grow)?;
        if is_new {
            // An earlier job may have been cut short while it was erasing. This one will erase for both.
            recrypt::discard(&mut txn, top)?;
            new_key.map_or(Ok(()), |set| keyring::add(&mut txn, &set, Trust::Verified))?;
            follower.begin(&mut txn, options.spell())?;
        }
        follower.measure(Catalog(&txn.catalog))?;
        let mut has_asked = false;
        loop {
            let is_close = follower.step(&mut txn)?;
            self.finish(txn)?;
            progress.check_cancelled()?;
            // What mounts have in memory is part of the lead, so it is judged again once they have committed.
            has_asked = is_close && !has_asked && self.have_mounts_commit(top)?;
            if is_close && !has_asked {
                if self.switch(&follower, top, after, &command)? {
                    break;
                }
                follower.postpone();
            }
            txn = self.begin(Priority::Grow)?;
        }
        self.unlocked.pass_on_loading(before, after);
        Ok(())
    }

    fn member_ids(&self, top: ObjectId) -> Result<Vec<ObjectId>> {
        self.inspect(|catalog, _| {
            Ok(recrypt::members(catalog, top)?.iter().map(|member| member.id).collect())
        })
    }

    /// False if no member is mounted.
    fn have_mounts_commit(&self, top: ObjectId) -> Result<bool> {
        let tell = |any, id| Ok(self.store.tell_server(id, &Request::Commit)?.is_some() || any);
        self.member_ids(top)?.into_iter().try_fold(false, tell)
    }

    /// The one step that pauses mounts, which then go on under the new key. False if it is to be tried again.
    fn switch(
        &self,
        follower: &Follower<'_>,
        top: ObjectId,
        after: Option<Encryption>,
        command: &str,
    ) -> Result<bool> {
        let ids = self.member_ids(top)?;
        // A copy that has stepped aside will come back with the old key.
        let is_copied_into =
            || ids.iter().try_fold(false, |any, &id| Ok::<_, Error>(any || self.store.is_copied_into(id)?));
        if is_copied_into()? {
            std::thread::sleep(COPY_POLL);
            return Ok(false);
        }
        let master = after.and_then(|after| self.unlocked.get(after.key));
        let next =
            || master.as_ref().map_or(NextKey::Plain, |master| NextKey::Master { bytes: *master.to_bytes() });
        let (txn, _pauses) = begin_paused_for(&self.store, Priority::Grow, &ids, next)?;
        // Bound after the pauses, so that on any path the write lock goes before they do.
        let mut txn = txn;
        if is_copied_into()?
            || !recrypt::members(Catalog(&txn.catalog), top)?.iter().map(|it| &it.id).eq(&ids)
        {
            return Ok(false);
        }
        self.absorb_logs(&mut txn, &ids)?;
        follower.switch(&mut txn)?;
        history::record(&mut txn.catalog, command)?;
        // Giving space back to the host can wait until the mounts have gone on.
        txn.freed = Freed::Stays;
        txn.commit().map(|()| true)
    }

    /// Frees the blocks that a `recrypt` has replaced or abandoned, and zeroes all free space. It takes no key.
    ///
    /// False means that a reader may still reach old blocks, and that it is to be called again later.
    pub fn erase_after_recrypt(&self, name: &DatasetName, progress: &Progress) -> Result<bool> {
        let (top, _claim) = self.claim_recrypt(name)?;
        loop {
            // Zeroing gives the space back to the host in short steps. All at once, that would hold up mounts.
            let mut txn = tidy::begin(&self.store, Priority::Destroy, Freed::Stays)?;
            self.unlocked.unload_unused(Catalog(&txn.catalog))?;
            match recrypt::erase(&mut txn, top)? {
                Erased::Blocked => return Ok(false),
                Erased::Partly => txn.commit().and_then(|()| progress.check_cancelled())?,
                Erased::Wholly => {
                    txn.freed = Freed::GoesBack;
                    return self.finish(txn).map(|()| true);
                }
            }
        }
    }

    /// Gives up a `recrypt` that was cut short. It takes no key. [`Pool::erase_after_recrypt`] is then due.
    pub fn abandon_recrypt(&self, name: &DatasetName) -> Result<()> {
        let (top, _claim) = self.claim_recrypt(name)?;
        self.change(Priority::Destroy, &format!("recrypt -A {name}"), |txn| recrypt::abandon(txn, top))
    }
}
