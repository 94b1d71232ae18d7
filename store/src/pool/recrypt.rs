//! Changing how a dataset is encrypted.

use super::Pool;
use super::operations::{Operation, RecryptJob};
use crate::dataset::catalog::Catalog;

use crate::dataset::slots::Search;
use crate::dataset::{history, keyring, rebuild};
use crate::engine::Cut;
use crate::format::catalog::{Encryption, Trust};
use crate::format::ids::ObjectId;
use crate::format::recrypt::{Goal, Rekey, Stage};
use crate::recrypt::{self, Course, Erased, Follower, Plan};
use crate::space::{Freed, Priority};

use crate::txn::Claim;
use crate::{DatasetName, Error, Progress, RecryptOptions, RecryptPlan, Result, Secret};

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
        self.store.vdev.check_writable()?;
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
        let (goal, new_key) = match plan.course {
            Course::Erase => return Ok(()),
            Course::Start { goal, choice: None } => (goal, None),
            Course::Start { goal, choice: Some(choice) } => {
                let set = choice.make_key(secret()?, &self.unlocked)?;
                let encryption = goal.encryption.map(|encryption| Encryption { key: set.key, ..encryption });
                (Goal { encryption, ..goal }, Some(set))
            }
            Course::Resume { goal } => {
                if let Some(new) = goal.encryption.filter(|_| goal.rekey == Rekey::Fresh) {
                    let sets = self.inspect(|catalog, _| keyring::current_sets(catalog, new.key))?;
                    let opened = sets.open(secret()?, Search::First)?;
                    self.unlocked
                        .insert(opened.ok_or_else(|| Error::WrongKey { root: name.to_string() })?.master);
                }
                (goal, None)
            }
        };
        let (after, options) = (goal.encryption, options.spell());
        let job = RecryptJob { name: name.clone(), top, before, goal, new_key, options };
        self.perform_job::<()>(&Operation::Recrypt(job.into()), Some(progress))?;
        self.unlocked.pass_on_loading(before, after);
        Ok(())
    }

    pub(super) fn recrypt_here(&self, job: &RecryptJob, progress: &Progress) -> Result<()> {
        let RecryptJob { name, top, before, goal, new_key, options } = job;
        let mut follower =
            Follower::new((*top, *before), goal.clone(), &self.unlocked, self.threads, progress);
        let mut txn = self.engine.begin(Priority::Grow, self.engine.freed_space())?;
        if rebuild::job(Catalog(&txn.catalog), *top)?.is_none_or(|job| job.stage != Stage::Converting) {
            // An earlier job may have been cut short while it was erasing. This one will erase for both.
            recrypt::discard(&mut txn, *top)?;
            new_key.as_ref().map_or(Ok(()), |set| keyring::add(&mut txn, set, Trust::Verified))?;
            follower.begin(&mut txn, options.clone())?;
        }
        follower.measure(Catalog(&txn.catalog))?;
        let (mut has_asked, mut pace) = (false, self.engine.pace(progress));
        loop {
            let is_close = follower.step(&mut txn)?;
            self.finish(txn)?;
            progress.check_cancelled()?;
            // What mounts have in memory is part of the lead, so it is judged again once they have committed.
            has_asked = is_close && !has_asked && self.have_mounts_commit(*top)?;
            if is_close && !has_asked {
                if self.switch(&follower, *top, goal.encryption, &format!("recrypt {options}{name}"))? {
                    return Ok(());
                }
                follower.postpone();
            }
            pace.hurry(follower.lags);
            if !is_close {
                pace.rest()?;
            }
            txn = self.engine.begin(Priority::Grow, self.engine.freed_space())?;
        }
    }

    fn member_ids(&self, top: ObjectId) -> Result<Vec<ObjectId>> {
        self.inspect(|catalog, _| {
            Ok(recrypt::members(catalog, top)?.iter().map(|member| member.id).collect())
        })
    }

    /// False if no member is open.
    fn have_mounts_commit(&self, top: ObjectId) -> Result<bool> {
        let heads: Vec<_> = self.member_ids(top)?.into_iter().filter_map(|id| self.engine.head(id)).collect();
        Ok(!heads.is_empty() && self.engine.commit(&heads, Cut::Any).map(|()| true)?)
    }

    /// The one step that pauses mounts and writers, which then go on under the new key. False if it is to be tried again.
    fn switch(
        &self,
        follower: &Follower<'_>,
        top: ObjectId,
        after: Option<Encryption>,
        command: &str,
    ) -> Result<bool> {
        let ids = self.member_ids(top)?;
        // No other process may leave a log between its replay and the switch.
        let _lock = self.store.lock_file()?;
        self.replay_logs(&ids)?;
        let (mut pause, mut txn) = self.engine.begin_paused(Priority::Grow, &ids)?;
        if !recrypt::members(Catalog(&txn.catalog), top)?.iter().map(|it| &it.id).eq(&ids) {
            return Ok(false);
        }
        pause.new_key = Some(after.and_then(|after| self.unlocked.get(after.key)));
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
        self.perform_job(&Operation::EraseAfterRecrypt { top }, Some(progress))
    }

    pub(super) fn erase_here(&self, top: ObjectId, progress: &Progress) -> Result<bool> {
        let (mut pace, mut zeroed) = (self.engine.pace(progress), None);
        loop {
            // Zeroing gives the space back to the host in short steps. All at once, that would hold up mounts.
            let mut txn = self.engine.begin(Priority::Destroy, Freed::Stays)?;
            self.unlocked.unload_unused(Catalog(&txn.catalog))?;
            match recrypt::erase(&mut txn, top, &mut zeroed)? {
                Erased::Blocked => return Ok(false),
                Erased::Partly => {
                    txn.commit().and_then(|()| progress.check_cancelled()).and_then(|()| pace.rest())?
                }
                Erased::Wholly => {
                    txn.freed = self.engine.beside_syncs(Freed::GoesBack);
                    return self.finish(txn).map(|()| true);
                }
            }
        }
    }

    /// The options that a dataset's unfinished `recrypt` was begun with, as the pool's history spells them.
    #[doc(hidden)]
    pub fn unfinished_recrypt_options(&self, name: &DatasetName) -> Result<Option<String>> {
        self.inspect(|catalog, _| Ok(rebuild::job(catalog, catalog.find(name)?)?.and_then(|job| job.options)))
    }

    /// Gives up a `recrypt` that was cut short. It takes no key. [`Pool::erase_after_recrypt`] is then due.
    pub fn abandon_recrypt(&self, name: &DatasetName) -> Result<()> {
        let (top, _claim) = self.claim_recrypt(name)?;
        self.perform(&Operation::AbandonRecrypt { name: name.clone(), top })
    }

    pub(super) fn abandon_recrypt_here(&self, name: &DatasetName, top: ObjectId) -> Result<()> {
        self.change(Priority::Destroy, &format!("recrypt -A {name}"), |txn| recrypt::abandon(txn, top))
    }
}
